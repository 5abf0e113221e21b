//! The keys of a frontier's draws.

use std::sync::Arc;

use hopfeed_store::Key;

use super::filter::Frontier;

/// The keys of a frontier's nodes, which follow from their rows in the batch unless it has others.
#[derive(Clone)]
pub struct RowKeys {
    key: Key,
    first_row: u32,
    /// A copy, since the frontier's type may grow while its edges are drawn.
    listed: Option<Arc<[u32]>>,
}

impl RowKeys {
    pub fn new(key: Key, frontier: Frontier) -> Self {
        Self {
            key,
            first_row: frontier.first_row,
            listed: (!frontier.keys.is_empty()).then(|| frontier.keys.into()),
        }
    }

    #[inline(always)]
    pub fn of(&self, index: usize) -> Key {
        let listed = self.listed.as_ref().map(|keys| keys[index]);
        (self.key).with(listed.unwrap_or(self.first_row + index as u32).into())
    }
}
