//! Opens stores for `hopfeed.open`, in folders and in object storage.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_bucket::{BucketError, Cache, ErrorKind, ObjectUrl, Place};
use hopfeed_client::{EngineOptions, Error, Kind};
use hopfeed_engine::{Engine, Graph, Origin, OriginError};
use hopfeed_proto::Reason;
use hopfeed_store::manifest::Manifest;
use hopfeed_store::{Shard, Store, Topology};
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

/// Stops a download, unless the store is open by then.
struct CancelOnDrop(Option<Arc<AtomicBool>>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(|flag| flag.store(true, Relaxed));
    }
}

#[derive(Debug)]
struct Whole(Place);

impl Origin for Whole {
    fn manifest(&self) -> Result<Manifest, OriginError> {
        self.0.manifest()
    }

    fn open(&self, version: Option<u64>) -> Result<Graph, OriginError> {
        let open = |folder: &Path| Store::open_version(folder, version);
        let store = self
            .0
            .with_files(version, (Shard::ONLY, Topology::Own), open);
        store
            .map(Graph::from)
            .map_err(|cause| match cause.downcast() {
                Ok(of_bucket) => client_error(*of_bucket).into(),
                Err(other) => other,
            })
    }
}

/// Dropping the future stops a download.
pub async fn open_engine(
    store: PathBuf,
    cache_dir: Option<PathBuf>,
    options: EngineOptions,
) -> Result<Engine, Error> {
    let cancelled = Arc::<AtomicBool>::default();
    let mut guard = CancelOnDrop(Some(cancelled.clone()));
    let opening = tokio::task::spawn_blocking(move || {
        let mut place = Place::at(&store, Cache::at(cache_dir.as_deref())).map_err(client_error)?;
        if let Place::Bucket(remote, _) = &mut place {
            remote.bucket.cancel_with(cancelled);
        }
        hopfeed_client::open_engine(place.graph_name(), Whole(place), options)
    });
    let engine = opening.await.expect("opening does not panic");
    guard.0 = None;
    engine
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
