//! Sorts a bucket by target, time and source, keeping the order of ids among equals.
//!
//! A counting sort groups small keys by target, and each target's keys are then sorted. A bucket
//! that does not fit, as around a hub, is sorted in runs, which are merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::path::PathBuf;

use hopfeed_store::{Dtype, prefetch};

use super::buckets::{source_of, target_of};
use crate::Result;
use crate::work::{Cursor, Replies, Task, read_at, written_bytes};

const LOOKAHEAD: usize = 16;
/// Records are handed on in chunks that stay in the first cache.
const CHUNK_BYTES: usize = 12 << 10;
/// A record of just a target, a source and a `u32` id.
const BARE_WIDTH: usize = 12;

/// Where a record's time is.
pub enum Time {
    None,
    /// At this byte of the record.
    Own(usize, Dtype),
    /// The next of these replies, which is appended to the record.
    Replied(Replies, Dtype),
}

pub struct Sorter<'a> {
    task: &'a Task<'a>,
    /// The width of a record in the files, and in memory.
    stored_width: usize,
    width: usize,
    time: Option<(usize, Dtype)>,
    replies: Option<Replies>,
    /// Reused from bucket to bucket, since fresh pages cost more than sorting.
    records: Vec<u8>,
    keys: Vec<u64>,
    timed_keys: Vec<u128>,
    ends: Vec<u32>,
}

/// Grows without doubling, and without holding the old and the new at once.
fn make_room<T: Clone + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        *buffer = Vec::new();
        *buffer = vec![T::default(); length + (length / 8).min(1 << 20)];
    }
    &mut buffer[..length]
}

impl<'a> Sorter<'a> {
    pub fn new(task: &'a Task<'a>, stored_width: usize, time: Time) -> Self {
        let (width, time, replies) = match time {
            Time::None => (stored_width, None, None),
            Time::Own(at, dtype) => (stored_width, Some((at, dtype)), None),
            Time::Replied(replies, dtype) => (
                stored_width + dtype.size(),
                Some((stored_width, dtype)),
                Some(replies),
            ),
        };
        Self {
            task,
            stored_width,
            width,
            time,
            replies,
            records: Vec::new(),
            keys: Vec::new(),
            timed_keys: Vec::new(),
            ends: Vec::new(),
        }
    }

    /// The width of the records that are handed on.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Hands `emit` the records of `files` in order, some at a time. `name` is the stem of any runs.
    pub fn sort(
        &mut self,
        files: &[PathBuf],
        targets: Range<u64>,
        name: &str,
        mut emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut unread = Vec::new();
        for path in files.iter().rev() {
            unread.push((path, 0..written_bytes(path)? / self.stored_width as u64));
        }
        let mut left: u64 = unread.iter().map(|(_, records)| records.end).sum();
        let key_bytes = if self.time.is_some() { 16 } else { 8 };
        let most =
            (self.task.budget.part_limit() / (self.width + key_bytes) as u64).clamp(1, 1 << 31);
        if left <= most {
            self.load(&mut unread, left as usize)?;
            return self.sort_loaded(left as usize, &targets, emit);
        }

        let (task, mut runs) = (self.task, Vec::new());
        while left > 0 {
            let (count, path) = (
                left.min(most),
                task.temporary(&format!("{name}{}", runs.len())),
            );
            // A longer run from a killed attempt would leave its tail, and hide lost records.
            task.work.disk.remove(&path)?;
            let mut run = task.sink(path.clone(), 0, task.budget.scratch_buffer(4));
            self.load(&mut unread, count as usize)?;
            self.sort_loaded(count as usize, &targets, |records| run.write(records))?;
            run.finish()?;
            runs.push(path);
            left -= count;
            task.advance(0)?;
        }
        (self.records, self.keys, self.timed_keys) = Default::default();
        self.merge(&runs, &mut emit)?;
        runs.iter().try_for_each(|run| task.work.disk.remove(run))
    }

    /// `unread` has the ranges of records that are left in each file, the next one last.
    fn load(&mut self, unread: &mut Vec<(&PathBuf, Range<u64>)>, count: usize) -> Result<()> {
        let (stored, width) = (self.stored_width, self.width);
        let records = make_room(&mut self.records, count * width);
        // Read to the end of the buffer, so that the times can be fitted in from the front.
        let first = count * (width - stored);
        let mut rest = &mut records[first..];
        while let Some((path, left)) = unread.last_mut().filter(|_| !rest.is_empty()) {
            let taken = (left.end - left.start).min((rest.len() / stored) as u64);
            let out = rest
                .split_off_mut(..taken as usize * stored)
                .unwrap_or_default();
            read_at(path, left.start * stored as u64, out)?;
            left.start += taken;
            unread.pop_if(|(_, left)| left.is_empty());
        }
        if let Some(replies) = &mut self.replies {
            for index in 0..count {
                records.copy_within(
                    first + index * stored..first + (index + 1) * stored,
                    index * width,
                );
                let time = replies
                    .next(width - stored)?
                    .expect("every source is asked about");
                records[index * width + stored..(index + 1) * width].copy_from_slice(time);
            }
        }
        Ok(())
    }

    fn sort_loaded(
        &mut self,
        count: usize,
        targets: &Range<u64>,
        emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let loaded = Loaded {
            records: &self.records[..count * self.width],
            width: self.width,
            first_target: targets.start as u32,
        };
        let ends = make_room(&mut self.ends, (targets.end - targets.start) as usize);
        let key = |record: &[u8], index: u32| u64::from(source_of(record)) << 32 | u64::from(index);
        match self.time {
            // The key is all of such a record but its target, so nothing has to be fetched again.
            None if self.width == BARE_WIDTH => {
                let keys = make_room(&mut self.keys, count);
                loaded.sort(ends, keys, |record, _| {
                    key(record, bytemuck::pod_read_unaligned(&record[8..12]))
                });
                loaded.emit_bare(ends, keys, emit)
            }
            None => {
                let keys = make_room(&mut self.keys, count);
                loaded.sort(ends, keys, key);
                loaded.emit(keys, |key| key as u32, emit)
            }
            Some((at, dtype)) => {
                let keys = make_room(&mut self.timed_keys, count);
                loaded.sort(ends, keys, |record, index| {
                    u128::from(dtype.order_key(&record[at..])) << 64
                        | u128::from(key(record, index))
                });
                loaded.emit(keys, |key| key as u32, emit)
            }
        }
    }

    fn merge(&self, runs: &[PathBuf], emit: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let key = |record: &[u8]| {
            let time = self
                .time
                .map_or(0, |(at, dtype)| dtype.order_key(&record[at..]));
            u128::from(target_of(record)) << 96
                | u128::from(time) << 32
                | u128::from(source_of(record))
        };
        let capacity = self.task.budget.scratch_buffer(runs.len());
        let (mut cursors, mut heads) = (Vec::new(), BinaryHeap::new());
        for (run, path) in runs.iter().enumerate() {
            let mut cursor = Cursor::whole(path.clone(), capacity)?;
            // Earlier runs have the lower ids, and win ties.
            heads.push(Reverse((key(cursor.take(self.width)?), run)));
            cursors.push(cursor);
        }
        let mut chunk = Vec::new();
        while let Some(mut head) = heads.peek_mut() {
            if chunk.len() >= CHUNK_BYTES {
                emit(&chunk)?;
                chunk.clear();
            }
            let cursor = &mut cursors[head.0.1];
            chunk.extend_from_slice(cursor.last(self.width));
            match cursor.remaining() {
                0 => _ = PeekMut::pop(head),
                _ => head.0.0 = key(cursor.take(self.width)?),
            }
        }
        emit(&chunk)
    }
}

struct Loaded<'a> {
    records: &'a [u8],
    width: usize,
    first_target: u32,
}

impl Loaded<'_> {
    fn sort<Key: Ord + Copy>(
        &self,
        ends: &mut [u32],
        keys: &mut [Key],
        key: impl Fn(&[u8], u32) -> Key,
    ) {
        let slot = |record: &[u8]| (target_of(record) - self.first_target) as usize;
        let records = || self.records.chunks_exact(self.width);
        ends.fill(0);
        records().for_each(|record| ends[slot(record)] += 1);
        let mut start = 0;
        for end in &mut *ends {
            start += std::mem::replace(end, start);
        }
        for (index, record) in (0..).zip(records()) {
            let end = &mut ends[slot(record)];
            keys[*end as usize] = key(record, index);
            *end += 1;
        }
        let mut start = 0;
        for &end in &*ends {
            keys[std::mem::replace(&mut start, end as usize)..end as usize].sort_unstable();
        }
    }

    fn emit<Key: Copy>(
        &self,
        keys: &[Key],
        index: impl Fn(Key) -> u32,
        mut emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let start = |key: Key| index(key) as usize * self.width;
        let mut chunk = Vec::new();
        for (at, &key) in keys.iter().enumerate() {
            if chunk.len() >= CHUNK_BYTES {
                emit(&chunk)?;
                chunk.clear();
            }
            if let Some(&later) = keys.get(at + LOOKAHEAD) {
                prefetch(self.records.as_ptr().wrapping_add(start(later)));
            }
            chunk.extend_from_slice(&self.records[start(key)..][..self.width]);
        }
        emit(&chunk)
    }

    fn emit_bare(
        &self,
        ends: &[u32],
        keys: &[u64],
        mut emit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        const CHUNK: usize = CHUNK_BYTES / BARE_WIDTH;
        let (mut chunk, mut slot) = ([[0u32; 3]; CHUNK], 0);
        for (first, keys) in (0u32..).step_by(CHUNK).zip(keys.chunks(CHUNK)) {
            for ((record, &key), at) in chunk.iter_mut().zip(keys).zip(first..) {
                while ends[slot] <= at {
                    slot += 1;
                }
                *record = [
                    self.first_target + slot as u32,
                    (key >> 32) as u32,
                    key as u32,
                ];
            }
            emit(bytemuck::cast_slice(&chunk[..keys.len()]))?;
        }
        Ok(())
    }
}
