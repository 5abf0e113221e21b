//! Requests to one bucket, and what a listing of it says.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use hopfeed_store::digest::checksum;
use object_store::{GetOptions, ObjectMeta};
use tokio::runtime::{Builder, Runtime};

use crate::settings::{Client, Connection, connect};
use crate::transfer::in_parallel;
use crate::{BucketError, ErrorKind, ObjectUrl, Result};

/// Of a request whose connection was lost. The library retries only some of these.
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const CANCEL_POLL: Duration = Duration::from_millis(100);
/// They run the connections' TLS.
const MOST_THREADS: usize = 8;
/// Hadoop's mark for a folder.
const FOLDER_SUFFIX: &str = "_$folder$";

pub struct Bucket {
    connection: Connection,
    /// Taken only when the bucket is dropped.
    runtime: Option<Runtime>,
    cancelled: Arc<AtomicBool>,
}

/// An object as it was at one time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub url: ObjectUrl,
    pub bytes: u64,
    pub(crate) e_tag: Option<String>,
    /// In seconds since 1970.
    modified: i64,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    pub folders: BTreeSet<ObjectUrl>,
}

impl Object {
    pub(crate) fn new(bucket: &ObjectUrl, about: ObjectMeta) -> Self {
        Self {
            url: bucket.with_key(about.location),
            bytes: about.size,
            e_tag: about.e_tag,
            modified: about.last_modified.timestamp(),
        }
    }

    /// Is the same only for the same URL with the same content.
    pub fn identity(&self) -> String {
        // A listing and a header may differ in their quotes.
        let tag = (self.e_tag.as_ref()).map_or(self.modified.to_string(), |of| of.replace('"', ""));
        checksum(format!("{} {tag} {}", self.bytes, self.url).as_bytes())
    }
}

impl Bucket {
    /// The bucket of this URL. No request is sent yet.
    pub fn of(url: &ObjectUrl) -> Result<Self> {
        Self::with_timeout(url, None)
    }

    pub(crate) fn with_timeout(url: &ObjectUrl, timeout: Option<&str>) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let connection = connect(url, timeout)?;
        let runtime = Builder::new_multi_thread()
            .worker_threads(cores.min(MOST_THREADS))
            .thread_name("bucket")
            .enable_all()
            .build()
            .map_err(|cause| BucketError::new(ErrorKind::Unavailable, url, cause))?;
        Ok(Self {
            connection,
            runtime: Some(runtime),
            cancelled: Arc::default(),
        })
    }

    /// Once the flag is set, every call soon fails.
    pub fn cancel_with(&mut self, cancelled: Arc<AtomicBool>) {
        self.cancelled = cancelled;
    }

    pub fn endpoint(&self) -> &str {
        &self.connection.endpoint
    }

    pub(crate) fn client(&self) -> &dyn Client {
        &*self.connection.client
    }

    pub(crate) fn check_cancelled(&self, url: &ObjectUrl) -> Result<()> {
        match self.cancelled.load(Relaxed) {
            true => Err(BucketError::new(ErrorKind::Cancelled, url, "cancelled")),
            false => Ok(()),
        }
    }

    /// Waits for a request about `url`.
    pub(crate) fn wait<T>(
        &self,
        url: &ObjectUrl,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let runtime = self.runtime.as_ref().expect("it is not being dropped");
        runtime.block_on(async {
            let mut request = std::pin::pin!(request);
            loop {
                self.check_cancelled(url)?;
                if let Ok(reply) = tokio::time::timeout(CANCEL_POLL, &mut request).await {
                    return reply
                        .map_err(|error| BucketError::of_request(url, self.endpoint(), error));
                }
            }
        })
    }

    /// The same for a request that may be sent again.
    pub(crate) fn send<T, Request: Future<Output = object_store::Result<T>>>(
        &self,
        url: &ObjectUrl,
        request: impl Fn() -> Request,
    ) -> Result<T> {
        retrying(|| self.wait(url, request()))
    }

    /// `None` if there is no such object, or no such bucket.
    pub fn find(&self, url: &ObjectUrl) -> Result<Option<Object>> {
        if url.key().is_empty() {
            return Ok(None);
        }
        let head = || (self.client()).get_opts(&url.key, GetOptions::new().with_head(true));
        match self.send(url, head) {
            Ok(found) => Ok(Some(Object::new(url, found.meta))),
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The content of a small object.
    pub fn read(&self, url: &ObjectUrl) -> Result<Bytes> {
        let get = || self.client().get_opts(&url.key, GetOptions::new());
        self.send(url, || async { get().await?.bytes().await })
    }

    /// All the objects and folders within a folder, at any depth.
    pub fn list(&self, folder: &ObjectUrl) -> Result<Listing> {
        let list = || self.client().list(Some(&folder.key)).try_collect();
        self.sort_out(folder, self.send(folder, list)?, BTreeSet::new())
    }

    /// The same for several folders at once.
    pub fn list_each(&self, above: &ObjectUrl, folders: Vec<&ObjectUrl>) -> Result<Vec<Listing>> {
        in_parallel(above, folders, |folder| self.list(folder))
    }

    /// Those that lie directly in a folder.
    pub fn list_level(&self, folder: &ObjectUrl) -> Result<Listing> {
        let list = || self.client().list_with_delimiter(Some(&folder.key));
        let found = self.send(folder, list)?;
        let folders = (found.common_prefixes.into_iter()).map(|key| folder.with_key(key));
        self.sort_out(folder, found.objects, folders.collect())
    }

    /// Tools mark a folder by an empty object whose key ends in `/`. The library drops that
    /// character, so only asking for the key without it tells such a marker from an empty file.
    fn sort_out(
        &self,
        folder: &ObjectUrl,
        found: Vec<ObjectMeta>,
        mut folders: BTreeSet<ObjectUrl>,
    ) -> Result<Listing> {
        let is_within = |url: &ObjectUrl| url.below(folder).is_some();
        let objects = found.into_iter().map(|about| Object::new(folder, about));
        let mut objects = Vec::from_iter(objects.filter(|object| is_within(&object.url)));
        for object in &objects {
            let above = std::iter::successors(object.url.parent(), ObjectUrl::parent);
            for above in above.take_while(is_within) {
                if !folders.insert(above) {
                    break;
                }
            }
        }
        objects.retain(|Object { url, bytes, .. }| {
            *bytes > 0 || !folders.contains(url) && !url.key().ends_with(FOLDER_SUFFIX)
        });
        let empty = objects.iter().filter(|object| object.bytes == 0);
        let marker = |of: &Object| Ok(self.find(&of.url)?.is_none().then(|| of.url.clone()));
        let markers = in_parallel(folder, empty.collect(), marker)?;
        folders.extend(markers.into_iter().flatten());
        objects.retain(|object| object.bytes > 0 || !folders.contains(&object.url));
        Ok(Listing { objects, folders })
    }
}

impl Drop for Bucket {
    /// It does not wait for a name that is being resolved.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Makes a few more attempts while connections are lost.
pub(crate) fn retrying<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(error) if error.kind == ErrorKind::Interrupted => {
                tracing::debug!("trying again: {error}");
                std::thread::sleep(FIRST_PAUSE * 2u32.pow(failures));
            }
            outcome => return outcome,
        }
    }
    attempt()
}
