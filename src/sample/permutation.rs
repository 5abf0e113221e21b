//! A keyed permutation of `0..len` that is evaluated one index at a time, in constant memory.
//!
//! An index is a cell of the smallest square that holds `len`. A Feistel network permutes the
//! square, and is applied again until it lands below `len` (cycle walking). The Python client has
//! the same function in `_seeds/permutation.py`.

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
                // 32 bits of the hash, so that numpy can do the same without 128-bit products.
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

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::sample::Purpose;

    fn order(seed: u64, len: u64) -> Vec<u64> {
        let permutation = Permutation::new(Key::new(Purpose::Shuffle).with(seed), len);
        (0..len).map(|index| permutation.at(index)).collect()
    }

    #[test]
    fn visits_every_index_once() {
        for len in (0..130).chain([9_999, 10_000, 10_001]) {
            let mut seen = order(len, len);
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn all_orders_of_four_are_equally_likely() {
        let mut counts = HashMap::new();
        for seed in 0..48_000 {
            *counts.entry(order(seed, 4)).or_insert(0.0) += 1.0;
        }
        assert_eq!(counts.len(), 24);
        let chi_squared: f64 = (counts.values())
            .map(|count: &f64| (count - 2000.0).powi(2) / 2000.0)
            .sum();
        // The 99.99th percentile at 23 degrees of freedom is 57.
        assert!(chi_squared < 57.0, "{chi_squared}");
    }
}
