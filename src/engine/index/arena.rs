//! Memory for an index whose size shows only while it is built, and may be that of the edges.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{Allotment, Allotted, Space, locked};

use super::{IndexError, Indexes, LEAST_BYTES, Room};

/// Gives out the indexes' memory while half of that is free, and else scratch files.
pub struct Arena<'a> {
    room: Room<'a>,
    memory: Arc<Space>,
}

impl Indexes {
    /// `build` must not ask for another index of this process. What it has dropped by its end no
    /// longer counts.
    pub fn get_large<T: Any + Send + Sync, Failure: From<IndexError> + Send>(
        &self,
        key: String,
        build: impl FnOnce(&Arena) -> Result<T, Failure> + Send,
    ) -> Result<Arc<T>, Failure> {
        self.get_or_fail(key, |room| {
            let memory = Space::memory(u64::MAX);
            let arena = Arena { room, memory };
            let built = build(&arena)?;
            arena.room.reserve(arena.memory.used())?;
            Ok(built)
        })
    }
}

impl Arena<'_> {
    /// Once it is set, the build may return anything, which is thrown away.
    pub fn abandoned(&self) -> &AtomicBool {
        self.room.abandoned
    }

    pub fn check(&self) -> Result<(), IndexError> {
        self.room.check()
    }

    /// How much may be written at random without waiting for the disk.
    pub fn resident_bytes(&self) -> u64 {
        let indexes = self.room.indexes;
        (indexes.scratch.resident_bytes.max(indexes.limit) / 2).max(self.room.spare_bytes())
    }

    /// For what the build takes from the heap, for as long as the allotment is kept.
    pub fn hold(&self, bytes: u64) -> Result<Allotment, IndexError> {
        let allotment =
            (self.memory.allot(bytes)).ok_or(IndexError::NoScratch { needed: bytes })?;
        self.room.reserve(self.memory.used()).map(|()| allotment)
    }

    /// For this many values of `T`.
    pub fn zeros<T>(&self, count: u64) -> Result<Allotted, IndexError> {
        let (indexes, needed) = (
            self.room.indexes,
            count.saturating_mul(size_of::<T>() as u64),
        );
        let in_use: u64 = (locked(&indexes.entries).iter())
            .filter(|(key, entry)| *key != self.room.key && entry.is_in_use())
            .map(|(_, entry)| entry.bytes)
            .sum();
        let own = self.memory.used().saturating_add(needed);
        let allotment = if own <= LEAST_BYTES || own.saturating_add(in_use) <= indexes.limit / 2 {
            self.hold(needed)?
        } else {
            locked(&indexes.entries)[self.room.key].is_scratch = true;
            (indexes.allot_scratch(needed)).ok_or(IndexError::NoScratch { needed })?
        };
        Ok(Allotted::zeros(allotment)?)
    }
}
