//! Why a store does not open or does not verify.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Shard;
use super::manifest::FORMAT_VERSION;
use super::versions::spell_versions;

const RESTORE: &str = "copy the store again, or rebuild it";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{folder:?} is not a store: it has no manifest.json; make one with `hopfeed build`")]
    NotAStore { folder: PathBuf },

    #[error(
        "{path:?} is of store format {found}, and this hopfeed reads up to {FORMAT_VERSION}; \
         upgrade hopfeed"
    )]
    NewerFormat { path: PathBuf, found: u64 },

    #[error(
        "{folder:?} is of store format 1, and its edge ids are not yet positions in edge_index; \
         run `hopfeed migrate` on it once"
    )]
    NeedsMigration { folder: PathBuf },

    #[error("the store has no version {version}; it has {}", spell_versions(known))]
    NoVersion { version: u64, known: Vec<u64> },
    #[error("the store's manifest is damaged: {problem}; {RESTORE}")]
    BadManifest { problem: String },

    #[error(
        "{path:?} is listed in the manifest but missing; {RESTORE}, unless this is a shard's folder, \
         which only a command with --shard can open"
    )]
    MissingFile { path: PathBuf },

    #[error(
        "{shard} holds the partitions {} to {}, and {path:?} is missing; check the count of \
         shards, and copy this one's files with `hopfeed shard`",
        partitions.start, partitions.end - 1
    )]
    MissingPartition {
        path: PathBuf,
        shard: Shard,
        partitions: Range<usize>,
    },

    #[error("there is no {shard}; shards are counted from 0")]
    NoSuchShard { shard: Shard },

    #[error(
        "{count} shards are more than the store's {partitions} partitions; use fewer, or build it \
         with more --partitions"
    )]
    TooManyShards { count: usize, partitions: usize },

    #[error("{path:?} has {found} bytes, not {expected}: it is truncated or replaced; {RESTORE}")]
    WrongSize {
        path: PathBuf,
        expected: u64,
        found: u64,
    },

    #[error("{what} is damaged: {problem}; {RESTORE}")]
    Damaged { what: String, problem: String },

    #[error("cannot read {path:?}: {cause}")]
    Io { path: PathBuf, cause: io::Error },

    #[error(
        "cannot map {path:?}: the process has too many mappings or too little address space; serve \
         fewer stores, or raise vm.max_map_count or `ulimit -v`"
    )]
    CannotMap { path: PathBuf },
}

impl StoreError {
    /// For a failure to read a file that the manifest lists.
    pub(super) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| match (cause.kind(), path.to_owned()) {
            (io::ErrorKind::NotFound, path) => Self::MissingFile { path },
            (_, path) => Self::Io { path, cause },
        }
    }
}

/// Fails with [`StoreError::BadManifest`] unless the condition holds.
pub(super) fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), StoreError> {
    if holds {
        return Ok(());
    }
    Err(StoreError::BadManifest { problem: problem() })
}
