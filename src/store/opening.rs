//! Maps a store's files: all of them, or those of one shard.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use super::error::require;
use super::manifest::FileEntry;
use super::mapped::{map_entry, map_nothing};
use super::shards::{Away, Group, Owners, TableName, Topology};
use super::{Bounds, StoreError};

#[derive(Clone, Copy)]
pub(super) struct Opening<'a> {
    pub folder: &'a Path,
    /// `None` opens every partition.
    pub group: Option<&'a Arc<Group>>,
    pub topology: Topology,
}

impl Opening<'_> {
    pub fn of_topology(self) -> Self {
        let group = self.group.filter(|_| self.topology == Topology::Own);
        Self { group, ..self }
    }

    pub fn owners(self, bounds: &Bounds) -> Option<Owners> {
        self.group.map(|group| Owners::new(group, bounds))
    }

    pub fn away(self, bounds: &Bounds, table: TableName) -> Option<Away> {
        self.owners(bounds).map(|owners| Away::new(owners, table))
    }

    fn held(self, partitions: usize) -> Range<usize> {
        (self.group).map_or(0..partitions, |group| group.own.partitions(partitions))
    }

    /// One file a partition, each of which must hold its count of items. Another shard's part is
    /// empty, so a read of it panics rather than gives a wrong row.
    pub fn parts(
        self,
        files: &[FileEntry],
        counts: impl ExactSizeIterator<Item = u64>,
        item_bytes: usize,
    ) -> Result<Vec<Mmap>, StoreError> {
        require(files.len() == counts.len(), || {
            format!("{} files for {} partitions", files.len(), counts.len())
        })?;
        let held = self.held(files.len());
        let open = |(partition, (file, count))| match held.contains(&partition) {
            true => open_sized(file, count, item_bytes, self.folder),
            false => map_nothing().map_err(|cause| StoreError::Io {
                path: self.folder.into(),
                cause,
            }),
        };
        files.iter().zip(counts).enumerate().map(open).collect()
    }
}

pub(super) fn open_sized(
    file: &FileEntry,
    count: u64,
    item_bytes: usize,
    folder: &Path,
) -> Result<Mmap, StoreError> {
    require(
        count.checked_mul(item_bytes as u64) == Some(file.bytes),
        || format!("{:?} is not {count} items of {item_bytes} bytes", file.path),
    )?;
    map_entry(folder, file)
}
