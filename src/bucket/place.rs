//! Where a store is: in a folder, or in a bucket with a copy in the cache.

use std::error::Error;
use std::fmt;
use std::path::{self, Path, PathBuf};

use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Shard, Topology, graph_name};

use crate::{BucketError, Cache, ObjectUrl, RemoteStore};

/// A `StoreError` or a [`BucketError`].
type Failure = Box<dyn Error + Send + Sync>;

pub enum Place {
    Folder(PathBuf),
    Bucket(Box<RemoteStore>, Cache),
}

impl fmt::Debug for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.graph_name())
    }
}

impl Place {
    pub fn at(store: &Path, cache: Cache) -> Result<Self, BucketError> {
        Ok(match ObjectUrl::of_path(store)? {
            Some(url) => Self::Bucket(RemoteStore::at(&url)?.into(), cache),
            // The process may be in another folder by the time it opens the next version.
            None => Self::Folder(path::absolute(store).unwrap_or_else(|_| store.into())),
        })
    }

    pub fn graph_name(&self) -> String {
        match self {
            Self::Folder(folder) => graph_name(folder),
            Self::Bucket(remote, _) => remote.url.name().into(),
        }
    }

    /// That of the newest version.
    pub fn manifest(&self) -> Result<Manifest, Failure> {
        Ok(match self {
            Self::Folder(folder) => Manifest::read(folder)?,
            Self::Bucket(remote, _) => remote.manifest()?,
        })
    }

    /// Gives `open` a folder that has a shard's files of a version, by default of the newest.
    pub fn with_files<T, E: Into<Failure>>(
        &self,
        version: Option<u64>,
        (shard, topology): (Shard, Topology),
        open: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<T, Failure> {
        match self {
            Self::Folder(folder) => open(folder),
            Self::Bucket(remote, cache) => {
                open(&cache.fetch((remote, version), shard, topology)?.folder)
            }
        }
        .map_err(Into::into)
    }
}
