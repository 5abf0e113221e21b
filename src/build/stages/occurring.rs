//! Lists the ids that occur in the edges, ascending: each bucket sorts its own, and they are merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::hash::Hash;
use std::path::PathBuf;

use foldhash::HashSet;
use hopfeed_store::IdKind;

use super::id_files::{IdWriter, Listing, read_key, write_key};
use crate::Result;
use crate::plan::IdFiles;
use crate::work::{Cursor, Exchange, Task};

/// What a set holds for each id at worst, besides its text.
pub fn bytes_for_id(kind: IdKind) -> u64 {
    if kind.is_fixed() { 32 } else { 96 }
}

fn sorted_ids(task: &Task, exchange: &Exchange, bucket: usize) -> PathBuf {
    task.scratch(&format!("{}-distinct{bucket}", exchange.name))
}

/// Returns how many there are.
pub fn sort_bucket(
    task: &Task,
    kind: IdKind,
    exchange: &Exchange,
    bucket: usize,
    askers: &[String],
) -> Result<u64> {
    fn of<Key>(
        task: &Task,
        kind: IdKind,
        questions: Vec<PathBuf>,
        out: PathBuf,
        own: impl Fn(&[u8]) -> Key,
    ) -> Result<u64>
    where
        Key: Hash + Eq + std::borrow::Borrow<[u8]>,
    {
        let mut seen = HashSet::<Key>::default();
        for path in questions {
            let mut keys = Cursor::whole(path, task.budget.scratch_buffer(1))?;
            while keys.remaining() > 0 {
                let key = read_key(&mut keys, kind)?;
                if !seen.contains(key) {
                    seen.insert(own(key));
                }
            }
            task.advance(0)?;
        }
        let mut keys: Vec<Key> = seen.into_iter().collect();
        keys.sort_unstable_by(|a, b| rank(kind, a.borrow()).cmp(&rank(kind, b.borrow())));
        let mut sink = task.sink(out, 0, task.budget.scratch_buffer(1));
        (keys.iter()).try_for_each(|key| write_key(&mut sink, kind, key.borrow()))?;
        sink.finish()?;
        Ok(keys.len() as u64)
    }
    let questions = askers
        .iter()
        .map(|asker| exchange.questions(task, asker, bucket))
        .collect();
    let out = sorted_ids(task, exchange, bucket);
    match kind.is_fixed() {
        true => of(task, kind, questions, out, |key| {
            <[u8; 8]>::try_from(key).expect("fixed")
        }),
        false => of(task, kind, questions, out, |key| Box::<[u8]>::from(key)),
    }
}

/// Integers sort by value, and text by its bytes.
#[inline]
fn rank(kind: IdKind, key: &[u8]) -> (Option<i128>, &[u8]) {
    (kind.integer(key), key)
}

pub fn merge(task: &Task, files: &IdFiles, exchange: &Exchange) -> Result<Listing> {
    let capacity = task.budget.scratch_buffer(exchange.buckets);
    let (mut buckets, mut heads) = (Vec::new(), BinaryHeap::new());
    for bucket in 0..exchange.buckets {
        let mut keys = Cursor::whole(task.consume(sorted_ids(task, exchange, bucket)), capacity)?;
        if keys.remaining() > 0 {
            let key = read_key(&mut keys, files.kind)?;
            heads.push(Reverse((files.kind.integer(key), key.to_vec(), bucket)));
        }
        buckets.push(keys);
    }
    let mut ids = IdWriter::new(task, files)?;
    while let Some(mut head) = heads.peek_mut() {
        let Reverse((integer, key, bucket)) = &mut *head;
        ids.push(key)?;
        if buckets[*bucket].remaining() == 0 {
            PeekMut::pop(head);
            continue;
        }
        read_key(&mut buckets[*bucket], files.kind)?.clone_into(key);
        *integer = files.kind.integer(key);
    }
    ids.finish()
}
