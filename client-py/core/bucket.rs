//! Stores in object storage, for `hopfeed.open`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_bucket::{BucketError, Cache, ErrorKind, ObjectUrl, Pinned, RemoteStore};
use hopfeed_client::{Error, Kind};
use hopfeed_proto::Reason;
use hopfeed_store::{Shard, Topology};
use pyo3::prelude::*;

#[pyfunction]
pub fn is_url(path: PathBuf) -> bool {
    ObjectUrl::is_url(&path)
}

#[pyfunction]
pub fn redact_urls(text: &str) -> String {
    hopfeed_bucket::redact_urls(text)
}

/// The usual one, if the user has a home.
#[pyfunction]
pub fn cache_folder() -> Option<PathBuf> {
    Cache::at(None).folder().map(PathBuf::from)
}

struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `open` on a thread that may wait, with the store's folder or that of its copy. Dropping the
/// future stops a download.
pub async fn with_local_store<T: Send + 'static>(
    store: PathBuf,
    cache_dir: Option<PathBuf>,
    open: impl FnOnce(&Path) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let guard = CancelOnDrop(Arc::default());
    let cancelled = guard.0.clone();
    let opening = tokio::task::spawn_blocking(move || {
        let copy = fetch(&store, cache_dir.as_deref(), cancelled).map_err(client_error)?;
        open(copy.as_ref().map_or(&store, |copy| &copy.folder))
    });
    opening.await.expect("opening does not panic")
}

fn fetch(
    store: &Path,
    cache_dir: Option<&Path>,
    cancelled: Arc<AtomicBool>,
) -> Result<Option<Pinned>, BucketError> {
    let Some(url) = ObjectUrl::of_path(store)? else {
        return Ok(None);
    };
    let mut remote = RemoteStore::at(&url)?;
    remote.bucket.cancel_with(cancelled);
    (Cache::at(cache_dir).fetch(&remote, Shard::ONLY, Topology::Own)).map(Some)
}

fn client_error(error: BucketError) -> Error {
    let kind = match error.kind {
        ErrorKind::Invalid => Kind::BadSetting,
        ErrorKind::NotFound => Kind::Refused(Reason::UnknownGraph),
        ErrorKind::Denied => Kind::Refused(Reason::BadCredentials),
        ErrorKind::Disk => Kind::TooLarge,
        ErrorKind::Damaged | ErrorKind::Changed => Kind::Refused(Reason::Damaged),
        ErrorKind::Unavailable | ErrorKind::Interrupted | ErrorKind::Cancelled => Kind::Unavailable,
    };
    Error::new(kind, error.to_string())
}
