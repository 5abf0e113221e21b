//! Reserves the memory that a strategy takes for one node, which at a hub can dwarf the batch.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::sample::SampleError;
use crate::sample::limits::Reserver;

/// A task takes this much without a reservation.
const FREE_BYTES: u64 = 128 << 10;

/// One task's part of a hop's scratch. A strategy keeps its lists, so this only grows.
pub struct Scratch<'a> {
    bytes: u64,
    of_all_tasks: &'a AtomicU64,
    reserve: Reserver<'a>,
    pub(super) refusal: Option<SampleError>,
}

impl<'a> Scratch<'a> {
    pub(super) fn new(of_all_tasks: &'a AtomicU64, reserve: Reserver<'a>) -> Self {
        Self {
            bytes: FREE_BYTES,
            of_all_tasks,
            reserve,
            refusal: None,
        }
    }

    #[inline(always)]
    pub fn has(&self, bytes: u64) -> bool {
        bytes <= self.bytes
    }

    /// If the memory is not there, the strategy returns at once, and the hop fails.
    #[inline(always)]
    pub fn reserve(&mut self, bytes: u64) -> bool {
        self.has(bytes) || self.grow(bytes)
    }

    #[cold]
    fn grow(&mut self, bytes: u64) -> bool {
        let more = bytes - std::mem::replace(&mut self.bytes, bytes);
        self.refusal = (self.reserve)(self.of_all_tasks.fetch_add(more, Relaxed) + more).err();
        self.refusal.is_none()
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if self.bytes > FREE_BYTES {
            self.of_all_tasks
                .fetch_sub(self.bytes - FREE_BYTES, Relaxed);
        }
    }
}
