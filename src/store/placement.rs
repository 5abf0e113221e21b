//! Which partitions of a store a process has opened, when it has not opened all.
//!
//! A **shard** holds a run of the partitions. It is the **owner** of their nodes, of those nodes'
//! in-edges, and of the rows of both.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::manifest::{FileEntry, Manifest};
use crate::quantization::Quantization;
use crate::{Bounds, Insertions, NodeType, StoreError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

/// Whose in-edges a shard has on its disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    Own,
    Whole,
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "shard {} of {}", self.index, self.count)
    }
}

impl Shard {
    /// The one that holds all of a store.
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn partitions(self, total: usize) -> Range<usize> {
        self.index * total / self.count..(self.index + 1) * total / self.count
    }

    /// Without the manifest.
    pub fn files(
        self,
        manifest: &Manifest,
        topology: Topology,
    ) -> Result<Vec<&FileEntry>, StoreError> {
        let partitions = manifest.num_partitions;
        if self.index >= self.count {
            return Err(StoreError::NoSuchShard { shard: self });
        }
        if self.count > partitions {
            let count = self.count;
            return Err(StoreError::TooManyShards { count, partitions });
        }
        let own = self.partitions(partitions);
        let of_edges = match topology {
            Topology::Own => own.clone(),
            Topology::Whole => 0..partitions,
        };
        Ok(manifest.files_of(own, of_edges).collect())
    }

    /// The most that the folder has the files for.
    pub fn topology_in(self, folder: &Path) -> Result<Topology, StoreError> {
        let manifest = Manifest::read(folder)?;
        let files = self.files(&manifest, Topology::Whole)?;
        Ok(
            match files.iter().all(|file| folder.join(&file.path).exists()) {
                true => Topology::Whole,
                false => Topology::Own,
            },
        )
    }

    /// Says of a missing file why it is needed.
    pub fn explain(self, error: StoreError, total: usize) -> StoreError {
        match error {
            StoreError::MissingFile { path } => StoreError::MissingPartition {
                path,
                shard: self,
                partitions: self.partitions(total),
            },
            other => other,
        }
    }
}

/// Which shard owns which of a type's nodes or edge positions.
#[derive(Clone, Debug)]
pub struct Owners {
    /// The one that this process has opened.
    pub shard: Shard,
    /// Where each shard's range starts.
    bounds: Bounds,
}

impl Owners {
    pub(crate) fn new(shard: Shard, by_partition: &Bounds) -> Self {
        let (partitions, count) = (by_partition.sizes().len(), shard.count);
        let first = |index| Shard { index, count }.partitions(partitions).start;
        let bounds = Bounds::from_iter((0..=count).map(|index| by_partition.start(first(index))));
        Self { shard, bounds }
    }

    /// For positions, given each shard's count of them.
    pub fn of_counts(shard: Shard, counts: impl Iterator<Item = u64>) -> Self {
        let ends = counts.scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        let bounds = [0].into_iter().chain(ends).collect();
        Self { shard, bounds }
    }

    /// Three parts: those of the shards before this one, its own, and those after it.
    pub(crate) fn around_own(&self) -> Bounds {
        Bounds::from_iter([0, self.own().start, self.own().end, self.bounds.total()])
    }

    /// The last shard owns what is appended.
    pub(crate) fn grown(&self, total: u64) -> Self {
        let starts = (0..self.shard.count).map(|shard| self.bounds.start(shard));
        Self {
            shard: self.shard,
            bounds: starts.chain([total]).collect(),
        }
    }

    /// For positions, among which edges to these targets are inserted.
    pub(crate) fn shifted(&self, edges: &Insertions, targets: &NodeType) -> Self {
        let nodes = &targets.owners.as_ref().expect("it is a shard").bounds;
        let start =
            |shard| self.bounds.start(shard) + edges.of_target(nodes.start(shard) as u32).first;
        let total = self.bounds.total() + edges.count();
        Self {
            shard: self.shard,
            bounds: (0..self.shard.count).map(start).chain([total]).collect(),
        }
    }

    #[inline(always)]
    pub fn of(&self, index: u64) -> usize {
        self.bounds.locate(index).0
    }

    pub fn range(&self, shard: usize) -> Range<u64> {
        self.bounds.start(shard)..self.bounds.start(shard + 1)
    }

    pub fn own(&self) -> Range<u64> {
        self.range(self.shard.index)
    }

    /// [`Owners::range`], where nodes are owned.
    pub fn nodes(&self, shard: usize) -> Range<u32> {
        self.range(shard).start as u32..self.range(shard).end as u32
    }
}

/// Names a column's rows or an edge type's records, alike in every process that opens the store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RowsName {
    /// A node type or an edge type.
    pub owner: String,
    /// `None` for an edge type's records.
    pub column: Option<String>,
    /// For a quantized copy of the column.
    pub copy: Option<Quantization>,
}

/// Describes rows of which this process has only its shard's part.
#[derive(Clone, Debug)]
pub struct Sharding {
    pub owners: Owners,
    pub name: RowsName,
}
