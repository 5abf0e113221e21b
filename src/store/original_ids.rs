//! The ids that nodes had in the input, searched in place.

use std::path::Path;

use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::StoreError;
use super::error::require;
use super::manifest::NodeTypeEntry;
use super::mapped::map_entry;
use super::opening::open_sized;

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

#[derive(Debug)]
pub struct OriginalIds {
    count: u32,
    first: i64,
    /// Absent where ids count up from `first`.
    listed: Option<Listed>,
}

#[derive(Debug)]
struct Listed {
    kind: IdKind,
    keys: Mmap,
    offsets: Option<Mmap>,
    order: Mmap,
}

impl OriginalIds {
    pub(super) fn open(
        nodes: &NodeTypeEntry,
        count: u32,
        folder: &Path,
    ) -> Result<Self, StoreError> {
        let mut listed = None;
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
            listed = Some(Listed {
                kind: entry.kind,
                keys,
                offsets,
                order: open_sized(&entry.order, count.into(), 4, folder)?,
            });
        }
        Ok(Self {
            count,
            first: nodes.first_id,
            listed,
        })
    }

    pub fn is_text(&self) -> bool {
        (self.listed.as_ref()).is_some_and(|listed| listed.kind == IdKind::Text)
    }

    /// The id of a node, which must exist.
    pub fn id(&self, number: u32) -> String {
        let Some(listed) = &self.listed else {
            return (i128::from(self.first) + i128::from(number)).to_string();
        };
        listed.kind.spell(listed.key(number))
    }

    pub fn number(&self, id: &str) -> Option<u32> {
        match &self.listed {
            None => {
                let number = integer_id(id)?.checked_sub(self.first.into())?;
                number.try_into().ok().filter(|&number| number < self.count)
            }
            Some(listed) if listed.kind.is_fixed() => {
                listed.find(&listed.kind.fixed_key(integer_id(id)?)?)
            }
            Some(listed) => listed.find(id.as_bytes()),
        }
    }

    /// Whether the index lists every node once, in order. Reads all of it.
    pub(super) fn is_indexed(&self) -> bool {
        self.listed.as_ref().is_none_or(|listed| {
            let offsets: &[u64] = listed.offsets.as_deref().map_or(&[], bytemuck::cast_slice);
            offsets.is_sorted()
                && (offsets.last()).is_none_or(|&end| end == listed.keys.len() as u64)
                && listed.order().iter().all(|&number| number < self.count)
                && (listed.order().iter().map(|&number| listed.rank(number)))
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

    fn find(&self, key: &[u8]) -> Option<u32> {
        let found =
            (self.order()).binary_search_by_key(&(id_hash(key), key), |&number| self.rank(number));
        found.ok().map(|index| self.order()[index])
    }
}
