//! Looks up a stream of keys in a map that no task can hold.
//!
//! An **asker** deals its questions out to shards, and notes the shard of each. A task for each
//! shard loads its part of the map and answers every asker in order. The notes then say from which
//! shard to take each next answer, so nothing is sorted and no row number is written.

use std::path::PathBuf;

use super::{Cursor, Sink, Task};
use crate::build::Result;

/// Notes a question that has no answer in any shard.
const NO_SHARD: u16 = u16::MAX;

#[derive(Clone, Debug)]
pub struct Exchange {
    pub name: String,
    pub shards: usize,
}

impl Exchange {
    fn file(&self, kind: &str, asker: &str, shard: usize) -> String {
        format!("{}-{kind}{shard}-{asker}", self.name)
    }

    fn notes(&self, task: &Task, asker: &str) -> PathBuf {
        task.scratch(&format!("{}-notes-{asker}", self.name))
    }

    pub fn asker<'a>(&self, task: &Task<'a>, asker: &str) -> Asker<'a> {
        let capacity = task.budget.scratch_buffer(8);
        Asker {
            notes: task.sink(self.notes(task, asker), 0, capacity),
            shards: task.sinks(self.shards, 1, |shard| self.file("ask", asker, shard)),
        }
    }

    pub fn questions(&self, task: &Task, asker: &str, shard: usize) -> PathBuf {
        task.scratch(&self.file("ask", asker, shard))
    }

    pub fn answers<'a>(&self, task: &Task<'a>, asker: &str, shard: usize) -> Sink<'a> {
        let path = task.scratch(&self.file("answer", asker, shard));
        task.sink(path, 0, task.budget.scratch_buffer(2))
    }

    /// Consumes the asker's answers.
    pub fn replies(&self, task: &Task, asker: &str) -> Result<Replies> {
        let capacity = task.budget.scratch_buffer(2 * self.shards).min(64 << 10);
        let open = |path: PathBuf| Cursor::whole(task.consume(path), capacity);
        Ok(Replies {
            notes: open(self.notes(task, asker))?,
            shards: (0..self.shards)
                .map(|shard| open(task.scratch(&self.file("answer", asker, shard))))
                .collect::<Result<_>>()?,
        })
    }
}

pub struct Asker<'a> {
    notes: Sink<'a>,
    shards: Vec<Sink<'a>>,
}

impl Asker<'_> {
    #[inline(always)]
    pub fn ask(&mut self, shard: usize, question: &[u8]) -> Result<()> {
        self.notes.write(&(shard as u16).to_le_bytes())?;
        self.shards[shard].write(question)
    }

    pub fn skip(&mut self) -> Result<()> {
        self.notes.write(&NO_SHARD.to_le_bytes())
    }

    pub fn finish(self) -> Result<()> {
        (self.shards.into_iter().chain([self.notes])).try_for_each(Sink::finish)
    }
}

pub struct Replies {
    notes: Cursor,
    shards: Vec<Cursor>,
}

impl Replies {
    /// The answer to the next question, or `None` if that was skipped.
    #[inline(always)]
    pub fn next(&mut self, bytes: usize) -> Result<Option<&[u8]>> {
        match self.notes.value::<u16>()? {
            NO_SHARD => Ok(None),
            shard => self.shards[usize::from(shard)].take(bytes).map(Some),
        }
    }
}
