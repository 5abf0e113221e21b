//! What an edge type's files leave out, because it follows from the rest.
//!
//! A layout changes no position, id or digest. See `docs/store-format.md`.

use std::hint::select_unpredictable;

use serde::{Deserialize, Serialize};

use super::{Edge, id_from_words};

/// How a partition says where each node's in-edges start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OffsetLayout {
    /// A `u64` for each node, and one for the end.
    #[default]
    Listed,
    /// No node has two in-edges. A [`BitBlock`] marks those of 64 nodes that have one.
    Ranked,
    /// Every node has one in-edge, at the position of its own number. There are no files.
    OneEach,
}

impl OffsetLayout {
    /// The `u64` in the file of a partition with so many nodes.
    pub fn words(self, nodes: u64) -> u64 {
        match self {
            Self::Listed => nodes + 1,
            Self::Ranked => 2 * (nodes / 64 + 1),
            Self::OneEach => 0,
        }
    }
}

/// Part of a ranked bit set: the members before 64 numbers, and a bit for each of those.
pub type BitBlock = [u64; 2];

/// The members below `number`, whose block this is.
#[inline(always)]
pub fn rank_in([before, bits]: BitBlock, number: u64) -> u64 {
    before + u64::from((bits & !(u64::MAX << (number % 64))).count_ones())
}

/// Where an edge's id is. Unless it is stored, a record is only the source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdLayout {
    #[default]
    Stored,
    Source,
    Position,
}

impl IdLayout {
    pub fn record_bytes(self, id_bytes: usize) -> usize {
        match self {
            Self::Stored => 4 + id_bytes,
            Self::Source | Self::Position => 4,
        }
    }

    /// Decodes a record's words. It takes no branch on the layout, so scans call it for each edge.
    #[inline(always)]
    pub fn edge(self, record: &[u32], position: u64) -> Edge {
        let in_record = id_from_words(&record[usize::from(self == Self::Stored)..]);
        Edge {
            source: record[0],
            id: select_unpredictable(self == Self::Position, position, in_record),
        }
    }
}
