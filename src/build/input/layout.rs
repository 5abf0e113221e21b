//! What the first file of a table says about all of them, and a reader for any one.

use hopfeed_schema::{Misfit, Texts, Values};
use serde::{Deserialize, Serialize};

use super::block::{Block, BlockReader};
use super::columnar::ColumnarReader;
use super::fields::Fields;
use super::files::Part;
use super::header::{self, Header};
use super::npy::{NpyFormat, NpyReader};
use super::signature::Signature;
use super::text::{Mark, Preview, TextFormat, TextReader};
use super::{Purpose, Request, matrix_market};
use crate::spec::Role;
use crate::work::written_bytes;
use crate::{BuildError, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Format {
    Text(TextFormat),
    Npy(NpyFormat),
    Parquet,
    Arrow,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub format: Format,
    pub fields: Fields,
    /// The field of each of the request's roles, and the fields of each of its columns.
    pub ids: Vec<usize>,
    pub columns: Vec<Vec<usize>>,
    /// The field of each foreign key.
    pub keys: Vec<usize>,
    /// The fields whose lists may have any length.
    pub ragged: Vec<usize>,
    /// The line of a header that is one only if the ids below it are numbers.
    pub presumed_header: Option<u64>,
    /// The next free field, if the target was taken by position.
    pub runner_up: Option<usize>,
}

impl Layout {
    pub fn read(parts: &[Part], signature: Signature, request: &Request) -> Result<Self> {
        let first = &parts[0];
        let is_edges = request.ids.iter().any(|(role, _)| *role == Role::Source);
        let mut fields = Fields {
            path: first.path.clone(),
            width: 0,
            names: Vec::new(),
            constants: Vec::from_iter(first.constants.iter().map(|(name, _)| name.clone())),
        };
        let mut presumed_header = None;
        let format = match signature {
            Signature::Npy => {
                fields.width = 1 + usize::from(is_edges);
                Format::Npy(NpyFormat {
                    is_edges,
                    layout: request.layout,
                    raw_is_bfloat16: request.raw_is_bfloat16,
                })
            }
            Signature::Parquet | Signature::Arrow => {
                let (format, reader) = match signature {
                    Signature::Parquet => {
                        (Format::Parquet, ColumnarReader::parquet(first, &[], 0, 1))
                    }
                    _ => (Format::Arrow, ColumnarReader::ipc(first, &[])),
                };
                let schema = reader?.schema;
                fields.names = Vec::from_iter(schema.fields().iter().map(|it| it.name().clone()));
                fields.width = fields.names.len();
                format
            }
            Signature::MatrixMarket if !is_edges || parts.len() > 1 => {
                let problem = "a Matrix Market file can only be all the edges of a type";
                return Err(BuildError::file(&first.path, problem));
            }
            Signature::MatrixMarket => {
                let format = matrix_market::read_format(&first.path)?;
                fields.width = format.dialect.width;
                fields.names = matrix_market::COLUMNS.map(String::from)[..fields.width].into();
                Format::Text(format)
            }
            _ => {
                let preview = first_preview(parts, &mut fields, request)?;
                let found = header::detect(&preview, &fields, request)?;
                presumed_header = (found == Header::AboveNumbers).then_some(preview.first_line);
                let header = matches!(found, Header::Present | Header::AboveNumbers)
                    .then(|| preview.rows[0].clone());
                fields.names = match found {
                    Header::Commented(names) => names,
                    _ => header.clone().unwrap_or_default(),
                };
                Format::Text(TextFormat {
                    banner: preview.notes.into_iter().next().unwrap_or_default(),
                    dialect: preview.dialect,
                    header,
                    matrix: None,
                })
            }
        };
        let found = fields.find_ids(request)?;
        let columns: Vec<Vec<usize>> = {
            let select = fields.selector();
            let columns = (request.columns.iter()).map(|column| match &column.selection {
                Some(selection) => select(selection),
                None => fields.others(&found.columns),
            });
            columns.collect::<Result<_>>()?
        };
        let keys = request.keys.iter().map(|key| fields.select_one(key));
        let of_lists = (request.columns.iter().zip(&columns))
            .filter(|(column, _)| column.purpose == Purpose::Lists);
        Ok(Self {
            keys: keys.collect::<Result<_>>()?,
            ragged: super::ascending(of_lists.flat_map(|(_, fields)| fields).copied()),
            columns,
            format,
            fields,
            ids: found.columns,
            presumed_header,
            runner_up: found.runner_up,
        })
    }

    /// The fields of the ids, and then those of the foreign keys.
    pub fn id_fields(&self) -> Vec<usize> {
        [&self.ids[..], &self.keys].concat()
    }

    /// What cannot be read is left for schema inference to report.
    fn first_block(&self, parts: &[Part], fields: &[usize], rows: usize) -> Option<Block> {
        let read = |part: &Part| self.open(part, fields, (0, None), rows)?.read(rows);
        parts.iter().find_map(|part| read(part).transpose())?.ok()
    }

    /// Some cells of the first rows, or none if a field has lists, which may be too large.
    pub fn sample(&self, parts: &[Part], fields: &[usize], rows: usize) -> Vec<Vec<String>> {
        let read = super::ascending(fields.iter().copied());
        let is_list = |values: &Values| matches!(values, Values::Numbers(of) if of.width() != 1);
        let block = (self.first_block(parts, &read, 1))
            .filter(|first| !first.columns.iter().any(is_list))
            .and_then(|_| self.first_block(parts, &read, rows))
            .unwrap_or_default();
        let values = |field: &usize| &block.columns[read.partition_point(|other| other < field)];
        let cells = |row| Vec::from_iter(fields.iter().map(|at| values(at).spell(row).into()));
        (0..block.rows).map(cells).collect()
    }

    /// Roughly what a reader of all chosen columns holds, judged by the largest part.
    pub fn held_bytes(&self, parts: &[Part]) -> Result<u64> {
        let size = |part: &&Part| written_bytes(&part.source).ok();
        let largest = parts.iter().max_by_key(size).unwrap_or(&parts[0]);
        let fields = super::ascending(
            self.columns
                .iter()
                .flatten()
                .copied()
                .chain(self.id_fields()),
        );
        let mut reader = self.open(largest, &fields, (0, None), 1)?;
        if matches!(self.format, Format::Arrow) {
            reader.read(1)?;
        }
        Ok(reader.held_bytes())
    }

    /// Reads `fields`, which ascend. It starts at `row`, or at `mark` or the top if it must.
    pub fn open(
        &self,
        part: &Part,
        fields: &[usize],
        (row, mark): (u64, Option<Mark>),
        block_rows: usize,
    ) -> Result<PartReader> {
        part.check_stamp()?;
        let (own, constant) = fields.split_at(fields.partition_point(|&at| at < self.fields.width));
        let names = || Vec::from_iter(own.iter().map(|&at| self.fields.names[at].clone()));
        let with_lists = |reader: ColumnarReader| {
            let is_ragged = |field| self.ragged.binary_search(field).is_ok();
            Box::new(reader.with_ragged(own.iter().map(is_ragged).collect()))
        };
        let constants = constant.iter().map(|&field| {
            let name = &self.fields.constants[field - self.fields.width];
            let found = part.constants.iter().find(|constant| constant.0 == *name);
            found.map(|constant| constant.1.clone()).ok_or_else(|| {
                BuildError::file(
                    &part.path,
                    format!("is in no folder that gives {name:?} a value"),
                )
            })
        });
        let constants = constants.collect::<Result<_>>()?;
        let (inner, next_row): (Box<dyn BlockReader>, u64) = match &self.format {
            Format::Text(format) => {
                let reader = TextReader::open(&part.path, format, own, mark)?;
                (Box::new(reader), mark.map_or(0, |mark| mark.row))
            }
            Format::Npy(format) => (Box::new(NpyReader::open(part, *format, own, row)?), row),
            Format::Parquet => (
                with_lists(ColumnarReader::parquet(part, &names(), row, block_rows)?),
                row,
            ),
            Format::Arrow => (with_lists(ColumnarReader::ipc(part, &names())?), 0),
        };
        Ok(PartReader {
            rows: inner.stated_rows(),
            inner,
            own_fields: own.len(),
            constants,
            next_row,
        })
    }
}

/// The first file that has rows. Spark leaves empty parts.
fn first_preview(parts: &[Part], fields: &mut Fields, request: &Request) -> Result<Preview> {
    for part in parts {
        let preview = Preview::read(&part.path, request)?;
        if !preview.rows.is_empty() {
            (fields.path, fields.width) = (part.path.clone(), preview.dialect.width);
            return Ok(preview);
        }
    }
    fields.width = request.ids.len();
    match request.may_be_empty {
        true => Preview::read(&fields.path, request),
        false => Err(BuildError::file(&fields.path, "the file has no rows")),
    }
}

pub struct PartReader {
    inner: Box<dyn BlockReader>,
    own_fields: usize,
    constants: Vec<String>,
    pub next_row: u64,
    /// Known beforehand in some formats.
    pub rows: Option<u64>,
}

impl PartReader {
    pub fn held_bytes(&self) -> u64 {
        self.inner.held_bytes()
    }

    pub fn read(&mut self, most: usize) -> Result<Option<Block>> {
        let Some(mut block) = self.inner.read(most)? else {
            return Ok(None);
        };
        block.columns.truncate(self.own_fields);
        let constants = self.constants.iter().map(|cell| Texts::constant(cell));
        block.columns.extend(constants.map(Values::Text));
        self.next_row += block.rows as u64;
        Ok(Some(block))
    }
}

/// An error about a row of a block that ends at the row `end` of its file.
pub fn row_error(
    part: &Part,
    block: &Block,
    end: u64,
    Misfit { row, problem }: Misfit,
) -> BuildError {
    BuildError::Row {
        path: part.path.clone(),
        place: match block.lines.get(row) {
            Some(line) => format!("line {line}"),
            None => format!("index {}", end - block.rows as u64 + row as u64),
        },
        problem,
    }
}
