//! A set of numbers as one bit each, which many workers can fill at once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub struct Bits(Vec<AtomicU64>);

impl Clone for Bits {
    fn clone(&self) -> Self {
        Self((self.0.iter().map(|word| word.load(Relaxed).into())).collect())
    }
}

impl Bits {
    pub(super) fn below(bound: u64) -> Self {
        Self((0..bound.div_ceil(64)).map(|_| AtomicU64::new(0)).collect())
    }

    /// Eight numbers to a byte, the lowest first.
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let word = |part: &[u8]| {
            part.iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        Self(bytes.chunks(8).map(|part| word(part).into()).collect())
    }

    pub(super) fn insert(&self, number: u64) {
        self.word(number).fetch_or(1 << (number % 64), Relaxed);
    }

    #[inline(always)]
    pub fn word(&self, number: u64) -> &AtomicU64 {
        &self.0[(number / 64) as usize]
    }

    #[inline(always)]
    pub fn contains(&self, number: u64) -> bool {
        self.word(number).load(Relaxed) >> (number % 64) & 1 == 1
    }
}
