//! Looks up a stream of keys in a map that no task can hold.
//!
//! An **asker** shuffles its questions into buckets, and notes the bucket of each. A task for each
//! bucket loads its part of the map and answers every asker in order. The notes then say from which
//! bucket to take each next answer, so nothing is sorted and no row number is written.

use std::path::PathBuf;

use super::{Cursor, Sink, Task};
use crate::Result;

/// Notes a question that has no answer in any bucket.
const NO_BUCKET: u16 = u16::MAX;

#[derive(Clone, Debug)]
pub struct Exchange {
    pub name: String,
    pub buckets: usize,
}

impl Exchange {
    fn file(&self, kind: &str, asker: &str, bucket: usize) -> String {
        format!("{}-{kind}{bucket}-{asker}", self.name)
    }

    fn notes(&self, task: &Task, asker: &str) -> PathBuf {
        task.scratch(&format!("{}-notes-{asker}", self.name))
    }

    pub fn asker<'a>(&self, task: &Task<'a>, asker: &str) -> Asker<'a> {
        let capacity = task.budget.scratch_buffer(8);
        Asker {
            notes: task.sink(self.notes(task, asker), 0, capacity),
            buckets: task.sinks(self.buckets, 1, |bucket| self.file("ask", asker, bucket)),
        }
    }

    pub fn questions(&self, task: &Task, asker: &str, bucket: usize) -> PathBuf {
        task.scratch(&self.file("ask", asker, bucket))
    }

    pub fn answers<'a>(&self, task: &Task<'a>, asker: &str, bucket: usize) -> Sink<'a> {
        let path = task.scratch(&self.file("answer", asker, bucket));
        task.sink(path, 0, task.budget.scratch_buffer(2))
    }

    /// Consumes the asker's answers.
    pub fn replies(&self, task: &Task, asker: &str) -> Result<Replies> {
        let capacity = task.budget.scratch_buffer(2 * self.buckets).min(64 << 10);
        let open = |path: PathBuf| Cursor::whole(task.consume(path), capacity);
        Ok(Replies {
            notes: open(self.notes(task, asker))?,
            buckets: (0..self.buckets)
                .map(|bucket| open(task.scratch(&self.file("answer", asker, bucket))))
                .collect::<Result<_>>()?,
        })
    }
}

pub struct Asker<'a> {
    notes: Sink<'a>,
    buckets: Vec<Sink<'a>>,
}

impl Asker<'_> {
    #[inline(always)]
    pub fn ask(&mut self, bucket: usize, question: &[u8]) -> Result<()> {
        self.notes.write(&(bucket as u16).to_le_bytes())?;
        self.buckets[bucket].write(question)
    }

    pub fn skip(&mut self) -> Result<()> {
        self.notes.write(&NO_BUCKET.to_le_bytes())
    }

    pub fn finish(self) -> Result<()> {
        (self.buckets.into_iter().chain([self.notes])).try_for_each(Sink::finish)
    }
}

pub struct Replies {
    notes: Cursor,
    buckets: Vec<Cursor>,
}

impl Replies {
    /// The answer to the next question, or `None` if that was skipped.
    #[inline(always)]
    pub fn next(&mut self, bytes: usize) -> Result<Option<&[u8]>> {
        match self.notes.value::<u16>()? {
            NO_BUCKET => Ok(None),
            bucket => self.buckets[usize::from(bucket)].take(bytes).map(Some),
        }
    }
}
