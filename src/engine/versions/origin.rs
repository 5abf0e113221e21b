//! Where the versions of a store come from.

use std::fmt::Debug;
use std::path::PathBuf;

use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Store, leave_on_disk};

use crate::Graph;

pub type OriginError = Box<dyn std::error::Error + Send + Sync>;

/// Its methods may block.
pub trait Origin: Debug + Send + Sync {
    /// That of the newest version.
    fn manifest(&self) -> Result<Manifest, OriginError>;

    /// By default the newest.
    fn open(&self, version: Option<u64>) -> Result<Graph, OriginError>;
}

/// A folder with all of a store.
impl Origin for PathBuf {
    fn manifest(&self) -> Result<Manifest, OriginError> {
        Ok(Manifest::read(self)?)
    }

    fn open(&self, version: Option<u64>) -> Result<Graph, OriginError> {
        Ok(Store::open_version(self, version)?.into())
    }
}

/// Leaves on disk what does not fit the page cache, in each version that it opens.
#[derive(Debug)]
pub struct Paged<O> {
    origin: O,
    resident_bytes: u64,
}

impl<O: Origin + 'static> Paged<O> {
    pub fn around(origin: O, resident_bytes: u64) -> Box<dyn Origin> {
        Box::new(Self {
            origin,
            resident_bytes,
        })
    }
}

impl<O: Origin> Origin for Paged<O> {
    fn manifest(&self) -> Result<Manifest, OriginError> {
        self.origin.manifest()
    }

    fn open(&self, version: Option<u64>) -> Result<Graph, OriginError> {
        let graph = self.origin.open(version)?;
        leave_on_disk([&*graph.store].into_iter(), self.resident_bytes);
        Ok(graph)
    }
}
