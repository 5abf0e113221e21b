//! A table whose schema is inferred: rows that run on through its files.

use std::ops::Range;
use std::path::Path;

use hopfeed_schema::{IdFacts, Misfit, ValueFacts, Values, quoted};
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::files::Part;
use super::layout::{Format, Layout, PartReader, row_error};
use super::matrix_market::Matrix;
use super::text::{Mark, TextFormat};
use crate::work::Work;
use crate::{BuildError, Result};

#[derive(Serialize, Deserialize)]
pub struct InputTable {
    pub parts: Vec<Part>,
    pub layout: Layout,
    /// The first row of each part, and the end of the last.
    pub starts: Vec<u64>,
    pub(super) marks: Vec<Vec<Mark>>,
    /// The size of its files.
    pub bytes: u64,
    /// Roughly what the features of a row take.
    pub feature_bytes: u64,
    /// Roughly what a reader holds.
    pub(super) held_bytes: u64,
    /// About each of the layout's ids and keys, and each of its columns.
    pub id_facts: Vec<IdFacts>,
    pub value_facts: Vec<ValueFacts>,
    /// A driver has looked at the doubtful rows, which can take reading all that is before them.
    pub is_vetted: bool,
}

impl InputTable {
    pub fn rows(&self) -> u64 {
        self.starts[self.parts.len()]
    }

    pub fn path(&self) -> &Path {
        match self.parts.len() {
            1 => &self.parts[0].path,
            count => {
                let (first, last) = (&self.parts[0].path, &self.parts[count - 1].path);
                let mut above = first.ancestors().skip(1);
                above
                    .find(|folder| last.starts_with(folder))
                    .unwrap_or(first)
            }
        }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.layout.format, Format::Text(_))
    }

    pub fn text(&self) -> Option<&TextFormat> {
        match &self.layout.format {
            Format::Text(format) => Some(format),
            _ => None,
        }
    }

    pub fn matrix(&self) -> Option<Matrix> {
        self.text()?.matrix
    }

    /// The part that holds a row, the row within it, and the last mark before that.
    fn locate(&self, row: u64) -> (usize, u64, Option<Mark>) {
        let part = self.starts.partition_point(|&start| start <= row) - 1;
        let (local, marks) = (row - self.starts[part], &self.marks[part]);
        let before = &marks[..marks.partition_point(|mark| mark.row <= local)];
        (part, local, before.last().copied())
    }

    /// The last row up to `row` at which a reader can start without reading what comes before.
    pub fn easy_start(&self, row: u64) -> u64 {
        let (part, _, mark) = self.locate(row);
        match self.layout.format {
            Format::Npy(_) | Format::Parquet => row,
            Format::Text(_) | Format::Arrow => self.starts[part] + mark.map_or(0, |mark| mark.row),
        }
    }

    /// Reads `fields`, which ascend, from a row on.
    pub(super) fn reader(
        &self,
        fields: Vec<usize>,
        row: u64,
        block_rows: usize,
    ) -> TableReader<'_> {
        TableReader {
            table: self,
            fields,
            block_rows,
            next_row: row,
            current: None,
        }
    }

    /// Visits some rows as they are read, in blocks, each with the number of its first row.
    pub fn for_each_block(
        &self,
        fields: impl Iterator<Item = usize>,
        rows: Range<u64>,
        block_rows: usize,
        mut visit: impl FnMut(u64, &Cells) -> Result<()>,
    ) -> Result<()> {
        let mut reader = self.reader(super::ascending(fields), rows.start, block_rows);
        while reader.next_row < rows.end {
            let first = reader.next_row;
            let block = reader.read((rows.end - first).min(block_rows as u64) as usize)?;
            visit(
                first,
                &Cells {
                    reader: &reader,
                    block,
                },
            )?;
        }
        Ok(())
    }

    /// An error about a cell, which is read again for its place and its value.
    pub fn explain(&self, row: u64, field: usize, problem: impl Fn(&str) -> String) -> BuildError {
        let mut reader = self.reader(vec![field], row, 1024);
        match reader.read(1) {
            Err(error) => error,
            Ok(block) => {
                let problem = match &*block.columns[0].spell(0) {
                    "" => super::BLANK_ID.into(),
                    cell => problem(&quoted(cell)),
                };
                reader.error(&block, Misfit { row: 0, problem })
            }
        }
    }

    /// An error about a row, which is read again for its place.
    pub fn error_at(&self, row: u64, problem: String) -> BuildError {
        let mut reader = self.reader(
            vec![self.layout.ids.first().copied().unwrap_or(0)],
            row,
            1024,
        );
        match reader.read(1) {
            Ok(block) => reader.error(&block, Misfit { row: 0, problem }),
            Err(_) => BuildError::file(self.path(), format!("in row {row}, {problem}")),
        }
    }

    /// Where a row is, for a message about the row `other`.
    pub fn place(&self, row: u64, field: usize, other: u64) -> String {
        match self.explain(row, field, |_| String::new()) {
            BuildError::Row { place, .. } if self.locate(row).0 == self.locate(other).0 => place,
            BuildError::Row { path, place, .. } => format!("{place} of {path:?}"),
            _ => format!("row {row}"),
        }
    }

    /// Deletes the unpacked copies.
    pub fn release(&self, work: &Work) -> Result<()> {
        let mut copies = self.parts.iter().filter(|part| part.source != part.path);
        copies.try_for_each(|part| work.discard(&part.source))
    }
}

/// A block of a table, whose values are not yet converted.
pub struct Cells<'a> {
    reader: &'a TableReader<'a>,
    block: Block,
}

impl Cells<'_> {
    pub fn rows(&self) -> usize {
        self.block.rows
    }

    pub fn of(&self, field: usize) -> &Values {
        &self.block.columns[self.reader.fields.partition_point(|&other| other < field)]
    }

    pub fn error(&self, misfit: Misfit) -> BuildError {
        self.reader.error(&self.block, misfit)
    }
}

pub(super) struct TableReader<'a> {
    pub table: &'a InputTable,
    pub fields: Vec<usize>,
    block_rows: usize,
    next_row: u64,
    current: Option<(usize, PartReader)>,
}

impl TableReader<'_> {
    /// From one to `most` rows, which the table must have.
    pub fn read(&mut self, most: usize) -> Result<Block> {
        let (index, row, mark) = self.table.locate(self.next_row);
        let part = &self.table.parts[index];
        let reader = match &mut self.current {
            Some((open, reader)) if *open == index => reader,
            current => {
                *current = None;
                let layout = &self.table.layout;
                let reader = layout.open(part, &self.fields, (row, mark), self.block_rows)?;
                &mut current.insert((index, reader)).1
            }
        };
        loop {
            let to_skip = (row - reader.next_row).min(self.block_rows as u64) as usize;
            let left = (self.table.starts[index + 1] - self.next_row) as usize;
            let block = reader.read(if to_skip > 0 { to_skip } else { most.min(left) })?;
            match block.filter(|block| block.rows > 0) {
                None => return Err(BuildError::file(&part.path, "it changed during the build")),
                Some(_) if to_skip > 0 => {}
                Some(block) => {
                    self.next_row += block.rows as u64;
                    return Ok(block);
                }
            }
        }
    }

    /// An error about the block that was read last.
    pub fn error(&self, block: &Block, misfit: Misfit) -> BuildError {
        let (index, reader) = self.current.as_ref().expect("a block was read");
        let part = &self.table.parts[*index];
        row_error(part, block, reader.next_row, misfit)
    }
}
