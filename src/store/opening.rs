//! Maps a store's files: all of them, or those of one shard.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use super::error::require;
use super::manifest::FileEntry;
use super::mapped::{map_entry, nothing};
use super::{Bounds, Mapped, Owners, RowsName, Shard, Sharding, StoreError, Topology};

#[derive(Clone, Copy)]
pub(super) struct Opening<'a> {
    pub folder: &'a Path,
    /// `None` opens every partition.
    pub shard: Option<Shard>,
    /// The manifest's fingerprint, which only a shard needs.
    pub fingerprint: &'a str,
    pub topology: Topology,
    /// The paths of parts that are left empty, as another shard's are.
    pub absent: Option<&'a HashSet<String>>,
    pub segments: Segments,
}

/// What to make of a store's appends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Segments {
    Merged,
    /// Merging the edges takes time for every appended one, which the next append can often spare.
    NodesOnly,
    Ignored,
}

impl<'a> Opening<'a> {
    pub fn whole(folder: &'a Path) -> Self {
        Self {
            folder,
            shard: None,
            fingerprint: "",
            topology: Topology::Whole,
            absent: None,
            segments: Segments::Merged,
        }
    }

    pub fn of_topology(self) -> Self {
        let shard = self.shard.filter(|_| self.topology == Topology::Own);
        Self { shard, ..self }
    }

    pub fn owners(self, bounds: &Bounds) -> Option<Owners> {
        self.shard.map(|shard| Owners::new(shard, bounds))
    }

    pub fn sharding(self, bounds: &Bounds, name: RowsName) -> Option<Sharding> {
        self.owners(bounds).map(|owners| Sharding { owners, name })
    }

    fn held(self, partitions: usize) -> Range<usize> {
        (self.shard).map_or(0..partitions, |shard| shard.partitions(partitions))
    }

    /// One file a partition, each of which must hold its count of items. Another shard's part is
    /// empty, so a read of it panics rather than gives a wrong row.
    pub fn parts(
        self,
        files: &[FileEntry],
        counts: impl ExactSizeIterator<Item = u64>,
        item_bytes: usize,
    ) -> Result<Vec<Mapped>, StoreError> {
        require(files.len() == counts.len(), || {
            format!("{} files for {} partitions", files.len(), counts.len())
        })?;
        let held = self.held(files.len());
        let is_held = |partition: usize, file: &FileEntry| {
            held.contains(&partition) && self.absent.is_none_or(|all| !all.contains(&file.path))
        };
        let open = |(partition, (file, count))| match is_held(partition, file) {
            true => open_sized(file, count, item_bytes, self.folder),
            false => Ok(nothing()),
        };
        files.iter().zip(counts).enumerate().map(open).collect()
    }
}

pub(super) fn open_sized(
    file: &FileEntry,
    count: u64,
    item_bytes: usize,
    folder: &Path,
) -> Result<Mapped, StoreError> {
    require(
        count.checked_mul(item_bytes as u64) == Some(file.bytes),
        || format!("{:?} is not {count} items of {item_bytes} bytes", file.path),
    )?;
    map_entry(folder, file)
}
