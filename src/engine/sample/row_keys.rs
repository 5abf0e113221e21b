//! The keys of a frontier's draws.

use hopfeed_store::Key;

/// The keys of a frontier's nodes, which follow from their rows in the batch.
#[derive(Clone, Copy)]
pub struct RowKeys<'a> {
    key: Key,
    first_row: u32,
    /// Empty where the rows are consecutive.
    rows: &'a [u32],
}

impl<'a> RowKeys<'a> {
    pub fn new(key: Key, first_row: u32, rows: &'a [u32]) -> Self {
        Self {
            key,
            first_row,
            rows,
        }
    }

    #[inline(always)]
    pub fn of(&self, index: usize) -> Key {
        let row = self.rows.get(index).copied();
        self.key
            .with(row.unwrap_or(self.first_row + index as u32).into())
    }
}
