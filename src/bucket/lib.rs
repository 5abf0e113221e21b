//! Inputs and stores in object storage. See `docs/object-storage.md`.
//!
//! A [`Bucket`] lists and fetches objects. A [`RemoteStore`] reads a store's manifest, fetches the
//! files that it lists, and publishes another on top of it. A [`Cache`] keeps stores' files for
//! servers. Every call blocks, and so must not be made from an async task.

mod bucket;
mod cache;
mod download;
mod error;
mod place;
mod publish;
mod remote_store;
mod settings;
mod transfer;
mod upload;
mod url;

pub use bucket::{Bucket, Listing, Object};
pub use cache::{Cache, LockedFolder, Pinned};
pub use download::Download;
use error::Result;
pub use error::{BucketError, ErrorKind};
pub use place::Place;
pub use publish::Publication;
pub use remote_store::{Head, RemoteStore};
pub use url::{ObjectUrl, redact_urls, refuse_url};
