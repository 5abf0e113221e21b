//! Why a build stops.

use std::io;
use std::path::{Path, PathBuf};

use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("cannot read {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },

    #[error("cannot write {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },

    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: String },

    /// `place` is a line of a text file or an index of an array.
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
    Foreign { folder: PathBuf, entry: PathBuf },

    #[error("another build is writing to {folder:?}; wait for it to end")]
    Busy { folder: PathBuf },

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

    pub(super) fn invalid(problem: impl Into<String>) -> Self {
        Self::Invalid {
            problem: problem.into(),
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
