//! One file of a table.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{BuildError, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// As the user knows it.
    pub path: PathBuf,
    /// Where it is read: the same, or an unpacked copy.
    pub source: PathBuf,
    /// Columns with one value for the whole file, such as those in the names of Hive's folders.
    pub constants: Vec<(String, String)>,
    /// As a driver found it. Another machine may have another file at the same path.
    pub stamp: Option<Stamp>,
    /// pandas and pyarrow, which put `part.10` before `part.2`, order its folder or glob otherwise.
    pub has_doubtful_order: bool,
}

/// A file's size, and the second of its last change.
type Stamp = (u64, i64);

impl Part {
    /// The file that holds it.
    pub fn file(&self) -> &Path {
        in_archive(&self.path).map_or(&self.path, |(archive, _)| archive)
    }

    pub fn read_stamp(&self) -> Result<Stamp> {
        let found = File::open(self.file()).and_then(|file| file.metadata());
        let found = found.map_err(BuildError::reading(self.file()))?;
        Ok((found.len(), found.mtime()))
    }

    pub(super) fn check_stamp(&self) -> Result<()> {
        match self.stamp {
            Some(stamp) if stamp != self.read_stamp()? => Err(BuildError::OtherInput {
                path: self.file().to_owned(),
            }),
            _ => Ok(()),
        }
    }
}

/// The archive and the name of the array, for a path such as `data.npz/x`.
pub fn in_archive(path: &Path) -> Option<(&Path, &str)> {
    let archive = path.parent().filter(|parent| parent.is_file())?;
    Some((archive, path.file_name()?.to_str()?))
}
