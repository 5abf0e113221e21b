//! Some rows of some columns, as the readers of all formats give them.

use hopfeed_schema::Values;

use crate::Result;

/// Reads the chosen columns of one file.
pub trait BlockReader {
    /// From one to `most` rows, or `None` at the end.
    fn read(&mut self, most: usize) -> Result<Option<Block>>;

    /// The file's rows, where it states them. Such a file can be opened at any row.
    fn stated_rows(&self) -> Option<u64> {
        None
    }

    /// Roughly what the reader holds, however few rows are asked for.
    fn held_bytes(&self) -> u64 {
        0
    }
}

#[derive(Default)]
pub struct Block {
    pub rows: usize,
    pub columns: Vec<Values>,
    /// For text: the line of each row, and the byte at which the first starts.
    pub lines: Vec<u64>,
    pub byte: u64,
}

impl Block {
    /// For a binary file, which has no lines.
    pub fn new(rows: usize, columns: Vec<Values>) -> Self {
        Self {
            rows,
            columns,
            ..Self::default()
        }
    }
}
