//! Why object storage has failed, in words that hold no secret.
//!
//! The library's errors quote the request's URL and the reply's body, and servers echo keys and
//! tokens there. So of a reply only the status and the error code are passed on.

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::path::Path;

use hopfeed_store::StoreError;
use object_store::client::{HttpError, HttpErrorKind};

use crate::ObjectUrl;
use crate::settings::without_secrets;

pub(crate) type Result<T> = std::result::Result<T, BucketError>;

/// Where the library asks a cloud's machine for its credentials.
const METADATA_PATHS: [&str; 4] = [
    "/latest/api/token",
    "/latest/meta-data/iam/",
    "/computeMetadata/v1/",
    "/metadata/identity/",
];
const BEFORE_REQUEST: &str = "Error performing ";
const BEFORE_STATUS: &str = "non-2xx status code: ";
const BEFORE_BODY: &str = "returned error response: ";
/// The library's words for S3's `PermanentRedirect`, whose body it drops.
const BARE_REDIRECT: &str = "redirect without LOCATION";
const OTHER_REGION: &str = "the bucket is in another region; set AWS_REGION";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct BucketError {
    pub kind: ErrorKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A URL, a setting or a request cannot be used.
    Invalid,
    NotFound,
    Denied,
    /// No connection could be made, or the server has failed at every attempt.
    Unavailable,
    /// A connection was lost, so that the request may or may not have had its effect.
    Interrupted,
    /// An object is no longer the one that was read.
    Changed,
    Damaged,
    /// The local disk is full, or cannot be written.
    Disk,
    Cancelled,
}

impl BucketError {
    pub fn new(kind: ErrorKind, url: impl Display, problem: impl Display) -> Self {
        let message = format!("{:?}: {problem}", url.to_string());
        Self { kind, message }
    }

    /// Whether the same command may succeed later, so that what it has done is worth keeping.
    pub fn may_pass(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind, Denied | Unavailable | Interrupted | Disk)
    }

    pub(crate) fn adding(mut self, more: &str) -> Self {
        self.message += more;
        self
    }

    pub(crate) fn disk(url: &ObjectUrl, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| {
            let problem = format!("cannot keep its copy at {path:?}: {cause}");
            Self::new(ErrorKind::Disk, url, problem)
        }
    }

    pub(crate) fn of_store(url: &ObjectUrl) -> impl Fn(StoreError) -> Self {
        move |cause| match cause {
            StoreError::NeedsMigration { .. } => Self::new(
                ErrorKind::Invalid,
                url,
                "it is of store format 1; copy it to a folder, run `hopfeed migrate` on that, and \
                 copy it back",
            ),
            StoreError::NoVersion { .. }
            | StoreError::NoSuchShard { .. }
            | StoreError::TooManyShards { .. } => Self::new(ErrorKind::Invalid, url, cause),
            _ => Self::new(ErrorKind::Damaged, url, cause),
        }
    }

    /// `endpoint` is named unless the error tells where the request went.
    pub(crate) fn of_request(url: &ObjectUrl, endpoint: &str, error: object_store::Error) -> Self {
        let text = error.to_string();
        let asked = (text.split_once(BEFORE_REQUEST))
            .and_then(|(_, request)| url::Url::parse(request.split(' ').nth(1)?).ok());
        let origin = asked.as_ref().map(|of| of.origin().ascii_serialization());
        let server = origin.as_deref().unwrap_or(endpoint);
        let asks_machine =
            |asked: &url::Url| (METADATA_PATHS.iter()).any(|start| asked.path().starts_with(start));
        let (kind, problem) = match (text.split_once(BEFORE_STATUS), &error) {
            _ if asked.as_ref().is_some_and(asks_machine) => (
                ErrorKind::Denied,
                format!("no credentials are set, and the metadata service {server} gives none"),
            ),
            (Some((_, reply)), _) => of_reply(reply),
            _ if text.contains(BARE_REDIRECT) => (ErrorKind::Invalid, OTHER_REGION.into()),
            _ if text.contains(BEFORE_BODY) => (
                ErrorKind::Unavailable,
                "the server keeps reporting an internal error".into(),
            ),
            (_, object_store::Error::InvalidPath { .. }) => (
                ErrorKind::Invalid,
                "it holds a key with `.`, `..`, `//` or a control character in its path, which \
                 cannot be read; rename that object"
                    .into(),
            ),
            _ => of_transport(&error, server),
        };
        Self::new(kind, url, without_secrets(&problem))
    }
}

/// `reply` is the status, its name, a colon and the body.
fn of_reply(reply: &str) -> (ErrorKind, String) {
    let status: u16 = (reply.get(..3).and_then(|digits| digits.parse().ok())).unwrap_or_default();
    let code = (reply.split_once("<Code>"))
        .and_then(|(_, rest)| Some(rest.split_once("</Code>")?.0))
        .filter(|code| code.len() <= 50 && code.chars().all(|of| of.is_ascii_alphabetic()));
    let (kind, problem) = match (status, code.unwrap_or_default()) {
        (_, "NoSuchBucket" | "ContainerNotFound") => {
            (ErrorKind::NotFound, "the bucket does not exist")
        }
        (404, _) => (ErrorKind::NotFound, "there is no such object"),
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "InvalidIdentityToken") => (
            ErrorKind::Denied,
            "the credentials were refused, or do not allow this",
        ),
        (_, "AuthorizationHeaderMalformed") => (ErrorKind::Invalid, OTHER_REGION),
        (_, "RequestTimeout" | "IncompleteBody") => {
            (ErrorKind::Interrupted, "the request did not arrive whole")
        }
        (304 | 409 | 412, _) => (ErrorKind::Changed, "it has changed since it was first read"),
        (408 | 429 | 500 | 502.., _) => (ErrorKind::Unavailable, "the server keeps failing"),
        _ => (ErrorKind::Invalid, "the server has refused the request"),
    };
    let code = code.map(|code| format!(" {code}")).unwrap_or_default();
    (kind, format!("{problem} (HTTP {status}{code})"))
}

fn of_transport(error: &object_store::Error, server: &str) -> (ErrorKind, String) {
    let first: &(dyn Error + 'static) = error;
    let causes = || std::iter::successors(Some(first), |&cause| cause.source());
    let root = causes().last().unwrap_or(first);
    match causes().find_map(|cause| cause.downcast_ref::<HttpError>()) {
        Some(http) if http.kind() == HttpErrorKind::Connect => (
            ErrorKind::Unavailable,
            format!("cannot reach {server}: {root}"),
        ),
        Some(_) => (
            ErrorKind::Interrupted,
            format!("the connection to {server} has failed: {root}"),
        ),
        None => (ErrorKind::Invalid, root.to_string()),
    }
}
