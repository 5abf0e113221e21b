//! A keyed permutation of `0..len` that is evaluated one index at a time, in constant memory.
//!
//! An index is a cell of the smallest square that holds `len`. A Feistel network permutes the
//! square, and is applied again until it lands below `len` (cycle walking).

use super::Key;

const ROUNDS: u64 = 8;
/// On a smaller square, eight rounds favour some orders visibly.
const MIN_SIDE: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Permutation {
    key: Key,
    len: u64,
    side: u64,
}

impl Permutation {
    pub fn new(key: Key, len: u64) -> Self {
        let side = (len.saturating_sub(1).isqrt() + 1).max(MIN_SIDE);
        Self { key, len, side }
    }

    pub fn at(&self, index: u64) -> u64 {
        assert!(index < self.len, "a walk from outside might never end");
        let (mut left, mut right) = (index / self.side, index % self.side);
        loop {
            for round in 0..ROUNDS {
                // Version 1 of the draws takes 32 bits of the hash.
                let hash = self.key.with(right * ROUNDS + round).bits() >> 32;
                let sum = left + ((hash * self.side) >> 32);
                (left, right) = (right, sum.min(sum.wrapping_sub(self.side)));
            }
            let cell = left * self.side + right;
            if cell < self.len {
                return cell;
            }
        }
    }
}
