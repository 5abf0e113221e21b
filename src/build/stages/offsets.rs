//! Reads an edge type's offsets in order, as a list, whatever their layout.

use std::path::PathBuf;

use hopfeed_store::{BitBlock, OffsetLayout, rank_in};

use crate::Result;
use crate::work::{Cursor, RowFiles, written_bytes};

pub struct Offsets {
    pub layout: OffsetLayout,
    /// The bounds are those of the targets. There are no paths if the layout has no files.
    pub files: RowFiles,
}

impl Offsets {
    pub fn part(&self, partition: usize) -> OffsetsPart {
        OffsetsPart {
            layout: self.layout,
            path: self.files.paths.get(partition).cloned().unwrap_or_default(),
        }
    }
}

/// The offsets of one partition.
pub struct OffsetsPart {
    layout: OffsetLayout,
    path: PathBuf,
}

impl OffsetsPart {
    /// `node` counts from the partition's first.
    pub fn read_from(&self, node: u64, capacity: usize) -> Result<OffsetReader> {
        let cursor = |first: u64| -> Result<Cursor> {
            let bytes = first..written_bytes(&self.path)?.max(first);
            Ok(Cursor::new(self.path.clone(), bytes, capacity))
        };
        Ok(match self.layout {
            OffsetLayout::Listed => OffsetReader::Listed(cursor(8 * node)?),
            OffsetLayout::Ranked => {
                let mut later = cursor(node / 64 * size_of::<BitBlock>() as u64)?;
                let block = match node % 64 {
                    0 => BitBlock::default(),
                    _ => later.value()?,
                };
                OffsetReader::Ranked { node, block, later }
            }
            OffsetLayout::OneEach => OffsetReader::OneEach { node },
        })
    }
}

/// Gives the offset of each node, and then the end of the last.
pub enum OffsetReader {
    Listed(Cursor),
    Ranked {
        node: u64,
        block: BitBlock,
        later: Cursor,
    },
    OneEach {
        node: u64,
    },
}

impl OffsetReader {
    #[inline(always)]
    pub fn value(&mut self) -> Result<u64> {
        match self {
            Self::Listed(cursor) => cursor.value(),
            Self::Ranked { node, block, later } => {
                if *node % 64 == 0 {
                    *block = later.value()?;
                }
                Ok(rank_in(*block, std::mem::replace(node, *node + 1)))
            }
            Self::OneEach { node } => Ok(std::mem::replace(node, *node + 1)),
        }
    }
}
