//! A node type's ids by number, as the store keeps them, and as they travel in scratch files.

use std::ops::Range;

use hopfeed_schema::quoted;
use hopfeed_store::IdKind;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::plan::IdFiles;
use crate::work::{Cursor, Sink, Task, read_at};

/// What is known once all ids are written.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Listing {
    pub count: u64,
    pub bytes: u64,
    /// Where the ids start, if they just count up. Then none has to be kept or looked up.
    pub counts_from: Option<i64>,
}

pub struct IdWriter<'a> {
    kind: IdKind,
    keys: Sink<'a>,
    offsets: Sink<'a>,
    listing: Listing,
}

impl<'a> IdWriter<'a> {
    pub fn new(task: &Task<'a>, files: &IdFiles) -> Result<Self> {
        let sink =
            |path: &std::path::PathBuf| task.sink(path.clone(), 0, task.budget.store_buffer(2));
        let mut offsets = sink(&files.offsets);
        if !files.kind.is_fixed() {
            offsets.write(&0u64.to_le_bytes())?;
        }
        Ok(Self {
            kind: files.kind,
            keys: sink(&files.keys),
            offsets,
            listing: Listing {
                counts_from: Some(0),
                ..Listing::default()
            },
        })
    }

    #[inline]
    pub fn push(&mut self, key: &[u8]) -> Result<()> {
        let Listing {
            count,
            bytes,
            counts_from,
        } = &mut self.listing;
        if let Some(first) = *counts_from {
            let start = self
                .kind
                .integer(key)
                .and_then(|id| id.checked_sub((*count).into())?.try_into().ok());
            *counts_from = start.filter(|&start| *count == 0 || start == first);
        }
        *count += 1;
        *bytes += key.len() as u64;
        if !self.kind.is_fixed() {
            self.offsets.write(&bytes.to_le_bytes())?;
        }
        self.keys.write(key)
    }

    pub fn finish(self) -> Result<Listing> {
        self.keys.finish()?;
        self.offsets.finish()?;
        Ok(self.listing)
    }
}

impl IdFiles {
    fn offset(&self, number: u64) -> Result<u64> {
        let mut offset = (8 * number).to_le_bytes();
        if !self.kind.is_fixed() {
            read_at(&self.offsets, 8 * number, &mut offset)?;
        }
        Ok(u64::from_le_bytes(offset))
    }

    pub fn each_key(
        &self,
        task: &Task,
        numbers: Range<u64>,
        mut visit: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (capacity, mut start) = (task.budget.scratch_buffer(4), self.offset(numbers.start)?);
        let mut keys = Cursor::new(
            self.keys.clone(),
            start..self.offset(numbers.end)?,
            capacity,
        );
        let ends = 8 * (numbers.start + 1)..8 * (numbers.end + 1);
        let mut ends = Cursor::new(self.offsets.clone(), ends, capacity);
        numbers.into_iter().try_for_each(|number| {
            let end = if self.kind.is_fixed() {
                start + 8
            } else {
                ends.value()?
            };
            visit(
                number as u32,
                keys.take((end - std::mem::replace(&mut start, end)) as usize)?,
            )
        })
    }

    /// A node's id, for a message.
    pub fn spell(&self, task: &Task, number: u64) -> Result<String> {
        let mut id = String::new();
        self.each_key(task, number..number + 1, |_, key| {
            id = self.kind.spell(key);
            Ok(())
        })?;
        Ok(quoted(&id))
    }
}

/// In scratch files, a key has its length before it unless its kind is fixed.
#[inline(always)]
pub fn write_key(sink: &mut Sink, kind: IdKind, key: &[u8]) -> Result<()> {
    if !kind.is_fixed() {
        sink.write(&(key.len() as u16).to_le_bytes())?;
    }
    sink.write(key)
}

#[inline(always)]
pub fn read_key(cursor: &mut Cursor, kind: IdKind) -> Result<&[u8]> {
    let length = if kind.is_fixed() {
        8
    } else {
        cursor.value::<u16>()?.into()
    };
    cursor.take(length)
}
