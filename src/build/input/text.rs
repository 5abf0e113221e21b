//! Reads a table of delimited text, whose dialect and header the first file has settled.

use std::path::Path;

use hopfeed_schema::Cells;
use serde::{Deserialize, Serialize};

use super::block::{Block, BlockReader};
use super::matrix_market::Matrix;
use super::records::Records;
use super::{Request, signature};
use crate::spec::{Dialect, EmptyRows, Marked, is_number};
use crate::{BuildError, Result};

const PREVIEW_ROWS: usize = 1000;
const PREVIEW_CELLS: usize = 50_000;
const BLOCK_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextFormat {
    pub dialect: Dialect,
    pub header: Option<Vec<String>>,
    pub matrix: Option<Matrix>,
    /// The first comment above the rows.
    pub banner: String,
}

/// A row at which reading can start, in a file that is not compressed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub row: u64,
    pub byte: u64,
    pub line: u64,
}

/// The first rows of a file.
pub struct Preview {
    pub dialect: Dialect,
    pub first_line: u64,
    /// The first and the last comment above the rows.
    pub notes: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Preview {
    pub fn read(path: &Path, request: &Request) -> Result<Self> {
        let dialect = Dialect::new(&request.syntax);
        let mut records = Records::new(path, signature::open(path, 0)?, dialect, 0, 1);
        let (mut rows, mut first_line) = (Vec::<Vec<String>>::new(), 0);
        let most = |width: usize| (PREVIEW_CELLS / width.max(1)).clamp(2, PREVIEW_ROWS);
        while rows.len() < most(records.dialect.width) && records.advance()? {
            records.check_width()?;
            if rows.is_empty() {
                first_line = records.line;
            }
            rows.push(records.cells().map(str::to_owned).collect());
        }
        if records.dialect.has_dicts && records.dialect.width != 2 {
            let problem = "expected two ids before networkx's dict; write ids without spaces";
            return Err(BuildError::line(path, first_line, problem));
        }
        // The first row may be a header.
        let mut body = rows.iter().skip(usize::from(rows.len() > 1));
        // The first column of a table without a key holds no ids, whatever it looks like.
        let may_have_numbers = !request.expects_text_ids && request.empty_rows.is_none();
        let has_numbers = may_have_numbers && body.all(|row| is_number(&row[0]));
        let mut dialect = records.dialect;
        dialect.empty_rows = request.empty_rows.unwrap_or(match request.ids.is_empty() {
            true => EmptyRows::Kept,
            false => EmptyRows::Skipped,
        });
        dialect.marked = match request.syntax.comments {
            Some(_) => dialect.marked,
            None if has_numbers => Marked::RowIfNumbers,
            None => Marked::RowIfAsWide,
        };
        Ok(Self {
            dialect,
            first_line,
            notes: records.notes,
            rows,
        })
    }
}

/// The cells of a file of a few rows, with its header if it has one.
pub fn read_small_table(path: &Path) -> Result<Vec<Vec<String>>> {
    Ok(Preview::read(path, &Request::default())?.rows)
}

pub struct TextReader {
    records: Records,
    fields: Vec<usize>,
    /// The header, unless a row of data could equal it.
    header: Option<Vec<String>>,
}

impl TextReader {
    pub fn open(
        path: &Path,
        format: &TextFormat,
        fields: &[usize],
        mark: Option<Mark>,
    ) -> Result<Self> {
        let (byte, line) = mark.map_or((0, 1), |mark| (mark.byte, mark.line));
        let input = signature::open(path, byte)?;
        let mut records = Records::new(path, input, format.dialect.clone(), byte, line);
        // A matrix starts with a line of sizes.
        if mark.is_none()
            && (format.header.is_some() || format.matrix.is_some())
            && records.advance()?
            && let Some(header) = &format.header
            && !records.cells().eq(header)
        {
            let problem = "this is not the header of the table's first file; give all the same one";
            return Err(records.error(problem));
        }
        Ok(Self {
            records,
            fields: fields.to_vec(),
            header: (format.header.clone())
                .filter(|names| !names.iter().all(|name| is_number(name))),
        })
    }
}

impl BlockReader for TextReader {
    /// Its buffers, and a decompressor's.
    fn held_bytes(&self) -> u64 {
        4 << 20
    }

    fn read(&mut self, most: usize) -> Result<Option<Block>> {
        let (records, mut block) = (&mut self.records, Block::default());
        let mut cells = Cells::default();
        while block.rows < most && cells.bytes() < BLOCK_BYTES && records.advance()? {
            records.check_width()?;
            if (self.header.as_ref()).is_some_and(|header| records.cells().eq(header)) {
                let problem = "the header is repeated, as when files are joined; remove this line";
                return Err(records.error(problem));
            }
            if block.rows == 0 {
                block.byte = records.byte;
            }
            (self.fields.iter()).for_each(|&field| cells.push(records.cell(field)));
            block.lines.push(records.line);
            block.rows += 1;
        }
        block.columns = cells.into_columns(self.fields.len());
        Ok((block.rows > 0).then_some(block))
    }
}
