//! How `--memory` is shared out. Nothing here may change a byte of the store.

use std::ops::Range;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use crate::{BuildError, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Under this, the program's own needs and those of its readers are more than the budget.
pub const SMALLEST_HELD_MEMORY: u64 = 64_000_000;
/// A part of this size is sorted or searched within the processor's cache.
const CACHED_BYTES: u64 = 16 << 20;
/// More parts make files too small, so beyond this they grow instead, as far as memory allows.
const USUAL_MOST_PARTS: u64 = 2048;

/// The memory of so many tasks together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resources {
    pub memory: u64,
    pub threads: usize,
}

impl Resources {
    pub fn share(self) -> u64 {
        self.memory / self.threads as u64
    }

    /// How many tasks of a budget can run at once. It may have been made for other machines.
    pub fn threads_for(self, budget: Budget) -> usize {
        ((self.memory / budget.share.max(1)) as usize).clamp(1, self.threads)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub threads: usize,
    /// What one task may hold in all.
    pub share: u64,
    /// What one task may hold, apart from its readers.
    pub task_bytes: usize,
}

impl Budget {
    /// `reader_bytes` is what a task's readers need, however small the budget.
    pub fn new(Resources { memory, threads }: Resources, reader_bytes: u64) -> Self {
        let threads = threads.min((memory / (2 * reader_bytes).max(1)).max(1) as usize);
        let share = memory / threads as u64;
        Self {
            threads,
            share,
            task_bytes: (share - reader_bytes.min(share / 2)).max(KIB as u64) as usize,
        }
    }

    /// The buffer for each of `count` scratch files that together get a quarter of the task's share.
    pub fn scratch_buffer(self, count: usize) -> usize {
        1 << (self.task_bytes / 4 / count.max(1))
            .clamp(64, 128 * KIB)
            .ilog2()
    }

    /// The buffer for each of `count` files of the store.
    pub fn store_buffer(self, count: usize) -> usize {
        1 << (self.task_bytes / 8 / count.max(1))
            .clamp(64, 2 * MIB)
            .ilog2()
    }

    /// How many rows of an input to read at a time.
    pub fn block_rows(self, row_bytes: usize) -> usize {
        ((self.task_bytes / 32).clamp(4 * KIB, MIB) / row_bytes.max(1)).clamp(1, 16_384)
    }

    /// The most that a task loads at once.
    pub fn part_limit(self) -> u64 {
        self.task_bytes as u64 / 8 * 5
    }

    /// Into how many parts to cut `bytes` that tasks load one part at a time.
    pub fn parts(self, bytes: u64) -> u64 {
        // Half the limit leaves room for parts that come out larger than the mean.
        let size = (bytes / USUAL_MOST_PARTS).max(CACHED_BYTES);
        bytes.div_ceil(size.min(self.part_limit() / 2)).max(1)
    }

    /// A task writes to every part at once, and each needs a buffer and a two-byte name.
    pub fn check_parts(self, parts: u64) -> Result<usize> {
        let most = (self.task_bytes / (2 * KIB)).clamp(16_384, usize::from(u16::MAX));
        if parts <= most as u64 {
            return Ok(parts as usize);
        }
        let enough = 2 * (self.task_bytes * self.threads) as u64 * parts.div_ceil(most as u64);
        Err(BuildError::invalid(format!(
            "--memory is too small for this graph; give {} or more",
            ByteSize(enough).display().si()
        )))
    }

    /// Cuts `count` items, of `bytes` in all, into the ranges of streaming tasks.
    pub fn pieces(self, count: u64, bytes: u64) -> Vec<Range<u64>> {
        let for_threads = (bytes / self.task_bytes.min(MIB) as u64).min(4 * self.threads as u64);
        let pieces = (bytes >> 28).min(256).max(for_threads).max(1).min(count);
        let cut = |piece: u64| (u128::from(count) * u128::from(piece) / u128::from(pieces)) as u64;
        (0..pieces)
            .map(|piece| cut(piece)..cut(piece + 1))
            .collect()
    }

    /// The same for rows of one width, each range with its size as a stage takes it.
    pub fn row_pieces(self, count: u64, row_bytes: usize) -> Vec<(Range<u64>, u64)> {
        let pieces = self.pieces(count, count * row_bytes as u64).into_iter();
        Vec::from_iter(pieces.map(|rows| (rows.clone(), rows.end - rows.start)))
    }
}

/// Numbers in equal ranges whose size is a power of two, so that finding one's range is a shift.
#[derive(Clone, Copy, Debug)]
pub struct Ranges {
    total: u64,
    shift: u32,
    pub count: usize,
}

impl Ranges {
    /// Ranges of `0..total`, each of which stands for a loadable part of `bytes`.
    pub fn new(budget: Budget, total: u64, bytes: u64) -> Result<Self> {
        let shift = match budget.parts(bytes) {
            1 => total.next_power_of_two().ilog2(),
            parts => (total / parts).max(1).ilog2(),
        };
        let count = budget.check_parts(total.div_ceil(1 << shift))?;
        Ok(Self {
            total,
            shift,
            count,
        })
    }

    #[inline(always)]
    pub fn index_of(self, number: u64) -> usize {
        (number >> self.shift) as usize
    }

    pub fn range(self, index: usize) -> Range<u64> {
        self.span(index..index + 1)
    }

    pub fn span(self, indices: Range<usize>) -> Range<u64> {
        (indices.start as u64) << self.shift..((indices.end as u64) << self.shift).min(self.total)
    }
}
