//! Why a build stops.

use std::io;
use std::path::{Path, PathBuf};

use bytesize::Display;
use hopfeed_bucket::BucketError;
use hopfeed_store::StoreError;

pub(super) type Result<T> = std::result::Result<T, BuildError>;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },

    #[error("cannot write {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },

    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },

    /// `place` is a line of a text file, or an index of any other.
    #[error("{path:?}, {place}: {problem}")]
    Row {
        path: PathBuf,
        place: String,
        problem: String,
    },

    #[error("{problem}")]
    Invalid { problem: String },

    #[error("{folder:?} holds a store already; pass --overwrite to replace it")]
    Exists { folder: PathBuf },

    #[error("{folder:?} is not a store and holds {entry:?}; build into a new or empty folder")]
    Foreign { folder: PathBuf, entry: String },

    #[error("another build is writing to {folder:?}; wait for it to end")]
    Busy { folder: PathBuf },

    #[error(
        "the build needs about {needed} in {folder:?}, where {free} are free; make room, move the \
         scratch files with --scratch, or pass --skip-disk-check"
    )]
    NoSpace {
        folder: PathBuf,
        needed: Display,
        free: Display,
    },

    #[error("the build's scratch files were changed or removed while it ran; run it again")]
    ScratchLost,

    #[error("the workers did not finish their tasks; run the build again to go on")]
    Interrupted,

    #[error("another build has taken over the store's folder, or the folder was removed")]
    Displaced,

    #[error(
        "cannot find the build's orders at {assignment:?}; unless the build has ended, this machine \
         does not see the store's folder"
    )]
    NoOrders { assignment: PathBuf },

    #[error(
        "this machine has another spec or another hopfeed program than the build was started with"
    )]
    OtherBuild,

    #[error("{path:?} is not the file that the build was started with: its size or time differs")]
    OtherInput { path: PathBuf },

    /// Never reported: the failure of the earlier task is.
    #[error("an earlier task failed")]
    Abandoned,

    #[error(transparent)]
    Bucket(#[from] BucketError),

    #[error(transparent)]
    Store(#[from] StoreError),
}

impl BuildError {
    pub(super) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }

    pub(super) fn line(path: &Path, line: u64, problem: impl Into<String>) -> Self {
        Self::Row {
            path: path.to_owned(),
            place: format!("line {line}"),
            problem: problem.into(),
        }
    }

    pub(super) fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid {
            problem: problem.into(),
        }
    }

    /// Whether the trouble is one machine's or one moment's, so that another attempt may succeed.
    /// A file that is lost from the build's `own` folders stays lost.
    pub(super) fn may_pass(&self, own: [&Path; 2]) -> bool {
        match self {
            Self::Read { path, cause } => {
                let is_own = own.iter().any(|folder| path.starts_with(folder));
                // A decoder's error has no number.
                cause.raw_os_error().is_some()
                    && !(is_own && cause.kind() == io::ErrorKind::NotFound)
            }
            Self::Write { .. } | Self::OtherInput { .. } | Self::Interrupted => true,
            _ => false,
        }
    }

    pub(super) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read {
            path: path.to_owned(),
            cause,
        }
    }

    pub(super) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write {
            path: path.to_owned(),
            cause,
        }
    }
}
