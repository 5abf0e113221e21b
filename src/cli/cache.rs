//! The flag that says where stores in object storage have their local copies.

use std::path::{Path, PathBuf};

use hopfeed_bucket::{Cache, ObjectUrl, RemoteStore};

use super::Outcome;

#[derive(Debug, clap::Args)]
pub struct CacheFlag {
    /// For the local copy of a store in object storage [default: ~/.cache/hopfeed]
    #[arg(long, value_name = "FOLDER", env = "HOPFEED_CACHE_DIR")]
    pub cache_dir: Option<PathBuf>,
}

impl CacheFlag {
    pub fn cache(&self) -> Cache {
        Cache::at(self.cache_dir.as_deref())
    }
}

/// `None` for a store in a folder.
pub fn remote_store(store: &Path) -> Outcome<Option<RemoteStore>> {
    let url = ObjectUrl::of_path(store)?;
    Ok(url.as_ref().map(RemoteStore::at).transpose()?)
}
