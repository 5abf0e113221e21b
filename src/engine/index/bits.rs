//! A set of numbers as one bit each, which many workers can fill at once.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Debug)]
pub struct Bits {
    first_word: u64,
    words: Vec<AtomicU64>,
}

impl Clone for Bits {
    fn clone(&self) -> Self {
        Self {
            first_word: self.first_word,
            words: (self.words.iter().map(|word| word.load(Relaxed).into())).collect(),
        }
    }
}

impl Bits {
    pub(super) fn within(numbers: Range<u64>) -> Self {
        let words = numbers.start / 64..numbers.end.div_ceil(64);
        Self {
            first_word: words.start,
            words: words.map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// Eight numbers to a byte, the lowest first.
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let word = |part: &[u8]| {
            part.iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte))
        };
        Self {
            first_word: 0,
            words: bytes.chunks(8).map(|part| word(part).into()).collect(),
        }
    }

    pub(super) fn insert(&self, number: u64) {
        self.word(number).fetch_or(1 << (number % 64), Relaxed);
    }

    #[inline(always)]
    pub fn word(&self, number: u64) -> &AtomicU64 {
        &self.words[(number / 64 - self.first_word) as usize]
    }

    /// The nodes that are not in the set, in their order. They may lie beyond it.
    pub fn others_of(&self, nodes: &[u32]) -> Vec<u32> {
        let (mut others, mut count) = (vec![0; nodes.len()], 0);
        for &node in nodes {
            // Whether a node is in it is a coin toss, so write always and advance without a branch.
            others[count] = node;
            let word = self
                .words
                .get((u64::from(node) / 64 - self.first_word) as usize);
            count += usize::from(word.map_or(0, |word| word.load(Relaxed)) >> (node % 64) & 1 == 0);
        }
        others.truncate(count);
        others
    }

    #[inline(always)]
    pub fn contains(&self, number: u64) -> bool {
        self.word(number).load(Relaxed) >> (number % 64) & 1 == 1
    }
}
