//! The ids that nodes had in the input, searched in place.

use std::cmp::Ordering;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::error::require;
use super::manifest::NodeTypeEntry;
use super::mapped::map_entry;
use super::opening::open_sized;
use super::{Mapped, StoreError};

/// How a node type's ids are kept. An id's **key** is its bytes in that form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdKind {
    Int64,
    Uint64,
    /// Integers that fit neither, in decimal.
    Decimal,
    Text,
}

impl IdKind {
    /// Whether every key is eight bytes.
    pub fn is_fixed(self) -> bool {
        matches!(self, Self::Int64 | Self::Uint64)
    }

    /// For a fixed kind: the key of an integer, if it has one.
    #[inline]
    pub fn fixed_key(self, id: i128) -> Option<[u8; 8]> {
        match self {
            Self::Int64 => i64::try_from(id).ok().map(i64::to_le_bytes),
            _ => u64::try_from(id).ok().map(u64::to_le_bytes),
        }
    }

    pub fn spell(self, key: &[u8]) -> String {
        (self.integer(key)).map_or_else(|| String::from_utf8_lossy(key).into(), |id| id.to_string())
    }

    /// The id that a key stands for, unless ids are text.
    #[inline]
    pub fn integer(self, key: &[u8]) -> Option<i128> {
        match self {
            Self::Int64 => Some(i64::from_le_bytes(key.try_into().ok()?).into()),
            Self::Uint64 => Some(u64::from_le_bytes(key.try_into().ok()?).into()),
            Self::Decimal => integer_id(str::from_utf8(key).ok()?),
            Self::Text => None,
        }
    }
}

/// Text counts as an integer only when spelled the one plain way, so `007` is not `7`.
#[inline]
pub fn integer_id(text: &str) -> Option<i128> {
    let is_padded = text != "0" && text.trim_start_matches('-').starts_with(['0', '+']);
    let short = text.parse::<i64>().map(i128::from);
    short.or_else(|_| text.parse()).ok().filter(|_| !is_padded)
}

/// The index lists nodes by this, which lets a build cut it into even pieces without sampling.
/// No two keys of eight bytes share a hash.
#[inline]
pub fn id_hash(key: &[u8]) -> u64 {
    xxh3_64(key)
}

#[derive(Clone, Debug)]
pub struct OriginalIds {
    kind: IdKind,
    /// Those of the store's files, and then those of each append.
    runs: Vec<Arc<Run>>,
}

#[derive(Debug)]
struct Run {
    numbers: Range<u32>,
    ids: Ids,
}

#[derive(Debug)]
enum Ids {
    /// They count up from this.
    Counted(i64),
    Listed(Listed),
}

#[derive(Debug)]
struct Listed {
    keys: Mapped,
    offsets: Option<Mapped>,
    order: Mapped,
}

impl OriginalIds {
    pub(super) fn open(
        nodes: &NodeTypeEntry,
        count: u32,
        folder: &Path,
    ) -> Result<Self, StoreError> {
        let (mut kind, mut ids) = (IdKind::Int64, Ids::Counted(nodes.first_id));
        if let Some(entry) = &nodes.original_ids {
            require(entry.kind.is_fixed() == entry.offsets.is_none(), || {
                format!("the ids of {:?} do not match their kind", nodes.name)
            })?;
            let (keys, offsets) = match &entry.offsets {
                None => (open_sized(&entry.keys, count.into(), 8, folder)?, None),
                Some(offsets) => {
                    let offsets = open_sized(offsets, u64::from(count) + 1, 8, folder)?;
                    (map_entry(folder, &entry.keys)?, Some(offsets))
                }
            };
            let order = open_sized(&entry.order, count.into(), 4, folder)?;
            (kind, ids) = (
                entry.kind,
                Ids::Listed(Listed {
                    keys,
                    offsets,
                    order,
                }),
            );
        }
        let runs = vec![Arc::new(Run {
            numbers: 0..count,
            ids,
        })];
        Ok(Self { kind, runs })
    }

    /// Adds the ids of an append, which count up from `first_id` or else are listed.
    pub(super) fn extend(
        &mut self,
        count: u32,
        first_id: Option<i64>,
        [keys, offsets, order]: [Mapped; 3],
    ) -> Result<(), StoreError> {
        if count == 0 {
            return Ok(());
        }
        let (last, rows) = (&self.runs[self.runs.len() - 1], count as usize);
        let mut numbers = last.numbers.end..last.numbers.end + count;
        let fits = match (first_id, self.kind.is_fixed()) {
            (Some(_), _) => self.kind == IdKind::Int64,
            (None, true) => keys.len() == 8 * rows && order.len() == 4 * rows,
            (None, false) => offsets.len() == 8 * (rows + 1) && order.len() == 4 * rows,
        };
        require(fits, || {
            "the ids of an append do not match their kind".into()
        })?;
        let ids = match (first_id, &last.ids) {
            (Some(id), &Ids::Counted(first))
                if first.checked_add(last.numbers.len() as i64) == Some(id) =>
            {
                numbers.start = last.numbers.start;
                self.runs.pop();
                Ids::Counted(first)
            }
            (Some(id), _) => Ids::Counted(id),
            (None, _) => {
                let offsets = (!self.kind.is_fixed()).then_some(offsets);
                Ids::Listed(Listed {
                    keys,
                    offsets,
                    order,
                })
            }
        };
        self.runs.push(Arc::new(Run { numbers, ids }));
        Ok(())
    }

    pub fn kind(&self) -> IdKind {
        self.kind
    }

    pub fn is_text(&self) -> bool {
        self.kind == IdKind::Text
    }

    /// The first id, if all count up from it.
    pub fn counted_from(&self) -> Option<i64> {
        match (&self.runs[0].ids, self.runs.len()) {
            (&Ids::Counted(first), 1) => Some(first),
            _ => None,
        }
    }

    /// Hands `read` the key of a node, which must exist.
    #[inline]
    pub fn with_key<T>(&self, number: u32, read: impl FnOnce(&[u8]) -> T) -> T {
        let run = &self.runs[self.runs.partition_point(|run| run.numbers.end <= number)];
        let row = number - run.numbers.start;
        match &run.ids {
            Ids::Counted(first) => read(&first.wrapping_add(row.into()).to_le_bytes()),
            Ids::Listed(listed) => read(listed.key(row)),
        }
    }

    /// The id of a node, which must exist.
    pub fn id(&self, number: u32) -> String {
        self.with_key(number, |key| self.kind.spell(key))
    }

    pub fn number(&self, id: &str) -> Option<u32> {
        match self.kind.is_fixed() {
            true => self.find(&self.kind.fixed_key(integer_id(id)?)?),
            false => self.find(id.as_bytes()),
        }
    }

    /// The node that has this key.
    #[inline]
    pub fn find(&self, key: &[u8]) -> Option<u32> {
        self.runs.iter().find_map(|run| {
            let row = match &run.ids {
                Ids::Counted(first) => {
                    let row = i64::from_le_bytes(key.try_into().ok()?).checked_sub(*first)?;
                    (row.try_into().ok()).filter(|&row: &u32| (row as usize) < run.numbers.len())
                }
                Ids::Listed(listed) => listed.find(key),
            };
            Some(run.numbers.start + row?)
        })
    }

    /// Whether each index lists each of its nodes once, in order. Reads all of them.
    pub(super) fn is_indexed(&self) -> bool {
        self.runs.iter().all(|run| {
            let Ids::Listed(listed) = &run.ids else {
                return true;
            };
            let offsets: &[u64] = listed.offsets.as_deref().map_or(&[], bytemuck::cast_slice);
            offsets.is_sorted()
                && (offsets.last()).is_none_or(|&end| end == listed.keys.len() as u64)
                && (listed.order().iter()).all(|&row| (row as usize) < run.numbers.len())
                && (listed.order().iter().map(|&row| listed.rank(row)))
                    .is_sorted_by(|low, high| low < high)
        })
    }
}

impl Listed {
    fn key(&self, number: u32) -> &[u8] {
        let number = number as usize;
        let Some(offsets) = &self.offsets else {
            return &self.keys[8 * number..][..8];
        };
        let offsets: &[u64] = bytemuck::cast_slice(offsets);
        &self.keys[offsets[number] as usize..offsets[number + 1] as usize]
    }

    fn order(&self) -> &[u32] {
        bytemuck::cast_slice(&self.order)
    }

    fn rank(&self, number: u32) -> (u64, &[u8]) {
        let key = self.key(number);
        (id_hash(key), key)
    }

    /// Hashes are spread evenly, so interpolating between them takes about four steps at any size.
    fn find(&self, key: &[u8]) -> Option<u32> {
        const MOST_GUESSES: usize = 8;
        let (wanted, mut rows) = ((id_hash(key), key), self.order());
        let (mut low, mut high) = (0, u64::MAX);
        for _ in 0..MOST_GUESSES {
            let share = u128::from(wanted.0 - low) * rows.len() as u128;
            let guess = (share / (u128::from(high - low) + 1)) as usize;
            let found = self.rank(*rows.get(guess)?);
            match found.cmp(&wanted) {
                Ordering::Equal => return Some(rows[guess]),
                Ordering::Less => (rows, low) = (&rows[guess + 1..], found.0.max(low)),
                Ordering::Greater => (rows, high) = (&rows[..guess], found.0.min(high)),
            }
        }
        let found = rows.binary_search_by_key(&wanted, |&row| self.rank(row));
        found.ok().map(|index| rows[index])
    }
}
