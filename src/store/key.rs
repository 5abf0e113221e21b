//! Keyed randomness: a draw is a hash of what it is for, so nothing depends on the order of work.
//!
//! `docs/draws.md` spells out version 1 of the draws. Changing what they compute changes every
//! user's batches.

use serde::{Deserialize, Serialize};

/// The version of the draws that this release makes.
pub const DRAW_VERSION: u32 = 1;

/// Keeps the draws of different jobs apart.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Shuffle = 1,
    Neighbors = 2,
    Demo = 3,
    Split = 4,
    Negatives = 5,
    Seeds = 6,
    LinkSplit = 7,
    Communities = 8,
    Inspection = 9,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(u64);

impl Key {
    pub fn new(purpose: Purpose) -> Self {
        Self(0).with(purpose as u64)
    }

    pub fn of_epoch(purpose: Purpose, seed: u64, epoch: u64) -> Self {
        Self::new(purpose).with(seed).with(epoch)
    }

    /// A seed that follows from these numbers.
    pub fn mixed(words: &[u64]) -> u64 {
        words.iter().fold(Self(0), |key, &word| key.with(word)).0
    }

    /// A key for one more coordinate: output `word` of the SplitMix64 stream that this key seeds.
    #[inline(always)]
    pub fn with(self, word: u64) -> Self {
        let step = word.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut state = self.0.wrapping_add(step);
        state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        Self(state ^ (state >> 31))
    }

    /// The length goes in first, so that lists cannot run into what follows them.
    pub fn with_list<T: Copy + Into<u64>>(self, words: &[T]) -> Self {
        (words.iter()).fold(self.with(words.len() as u64), |key, &word| {
            key.with(word.into())
        })
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    /// A number in `0..bound`. Using all 64 bits keeps the bias under `bound / 2^64`.
    #[inline(always)]
    pub fn below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }

    /// A multiple of 2^-53 from 0 to below 1.
    #[inline(always)]
    pub fn unit(self) -> f64 {
        (self.0 >> 11) as i64 as f64 / (1u64 << 53) as f64
    }

    /// [`Key::below`], and the [`Key::unit`] of the fraction that it leaves.
    #[inline(always)]
    pub fn below_and_unit(self, bound: u64) -> (u64, f64) {
        (self.below(bound), Self(self.0.wrapping_mul(bound)).unit())
    }
}
