//! Which partitions and files each shard holds.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::store::StoreError;
use crate::store::manifest::{FileEntry, Manifest};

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
