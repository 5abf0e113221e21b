//! Equal-sized rows in one file a partition, of which each task writes or reads its own range.

use std::ops::Range;
use std::path::PathBuf;

use super::{Sink, Task, read_at};
use crate::Result;

#[derive(Clone, Debug)]
pub struct RowFiles {
    pub paths: Vec<PathBuf>,
    /// File `p` holds the rows `bounds[p]..bounds[p + 1]`.
    pub bounds: Vec<u64>,
    pub row_bytes: usize,
}

impl RowFiles {
    /// It goes by the bounds, since files may have been left out or dropped.
    pub fn count(&self) -> u64 {
        self.bounds[self.bounds.len() - 1]
    }

    pub fn rows_of(&self, partition: usize) -> Range<u64> {
        self.bounds[partition]..self.bounds[partition + 1]
    }

    /// The partitions that `rows` touch, each with its share counted from its own start.
    pub fn shares(&self, rows: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
        (self.bounds.windows(2).enumerate()).filter_map(move |(partition, held)| {
            let (start, end) = (rows.start.max(held[0]), rows.end.min(held[1]));
            (start < end).then(|| (partition, start - held[0]..end - held[0]))
        })
    }

    pub fn read(&self, rows: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (rows.end - rows.start) as usize * self.row_bytes];
        self.read_into(rows, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_into(&self, rows: Range<u64>, bytes: &mut [u8]) -> Result<()> {
        let mut at = 0;
        for (partition, local) in self.shares(rows) {
            let out = &mut bytes[at..][..(local.end - local.start) as usize * self.row_bytes];
            let offset = local.start * self.row_bytes as u64;
            read_at(&self.paths[partition], offset, out)?;
            at += out.len();
        }
        Ok(())
    }

    /// Writes the rows from `first` on. `sharers` such writers are open at once.
    pub fn writer<'a>(&self, task: &Task<'a>, first: u64, sharers: usize) -> RowWriter<'a> {
        let (capacity, width) = (task.budget.store_buffer(sharers), self.row_bytes as u64);
        let mut later: Vec<_> = (self.shares(first..u64::MAX))
            .map(|(partition, local)| {
                let sink = task.sink(self.paths[partition].clone(), local.start * width, capacity);
                ((local.end - local.start) * width, sink)
            })
            .collect();
        later.reverse();
        RowWriter {
            room: 0,
            sink: task.sink(PathBuf::new(), 0, capacity),
            later,
        }
    }
}

pub struct RowWriter<'a> {
    /// The bytes that still belong in `sink`.
    room: u64,
    sink: Sink<'a>,
    later: Vec<(u64, Sink<'a>)>,
}

impl RowWriter<'_> {
    #[inline(always)]
    pub fn write(&mut self, rows: &[u8]) -> Result<()> {
        if rows.len() as u64 > self.room {
            return self.cross_bounds(rows);
        }
        self.room -= rows.len() as u64;
        self.sink.write(rows)
    }

    #[cold]
    fn cross_bounds(&mut self, mut rows: &[u8]) -> Result<()> {
        while rows.len() as u64 > self.room {
            let (last, rest) = rows.split_at(self.room as usize);
            self.sink.write(last)?;
            let (room, sink) = self.later.pop().expect("no more rows than were counted");
            std::mem::replace(&mut self.sink, sink).finish()?;
            (self.room, rows) = (room, rest);
        }
        self.write(rows)
    }

    pub fn finish(self) -> Result<()> {
        self.sink.finish()
    }
}
