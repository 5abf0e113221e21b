//! A column whose rows are lists of any length.
//!
//! The column's own rows are **spans**: where a node's values start, and the length of each of its
//! lists. The values lie in a column of their own, in the same partition as their node.

use xxhash_rust::xxh3::Xxh3;

/// A span starts with the position of its first value, as two `u32` with the low one first.
pub const START_WORDS: usize = 2;

#[derive(Clone, Copy)]
pub struct ListSpan<'a>(pub &'a [u32]);

impl<'a> ListSpan<'a> {
    #[inline(always)]
    pub fn start(self) -> u64 {
        super::id_from_words(&self.0[..START_WORDS])
    }

    #[inline(always)]
    pub fn lengths(self) -> &'a [u32] {
        &self.0[START_WORDS..]
    }

    pub fn num_values(self) -> u64 {
        self.lengths().iter().copied().map(u64::from).sum()
    }

    /// A node's share of the column's digest.
    pub fn hash(self, values: &[u8], node: u64) -> u128 {
        let mut hasher = Xxh3::new();
        hasher.update(&node.to_le_bytes());
        hasher.update(bytemuck::cast_slice(self.0));
        hasher.update(values);
        hasher.digest128()
    }
}
