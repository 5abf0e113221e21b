//! Finds an OGB folder's files, and keeps track of them so that none is left out in silence.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use tracing::warn;

use crate::BuildError;

pub const TEXT_SUFFIXES: [&str; 2] = [".csv.gz", ".csv"];

/// The files that the spec does not use yet.
#[derive(Default)]
pub struct Unclaimed(BTreeSet<PathBuf>);

impl Unclaimed {
    pub fn add_folder(&mut self, folder: &Path) -> Result<(), BuildError> {
        // No layout goes deeper, and the limit ends any circle of links.
        let mut level = vec![folder.to_owned()];
        for _ in 0..3 {
            let listed: Result<Vec<_>, _> = level.iter().map(|path| entries(path)).collect();
            let (folders, files): (_, Vec<_>) =
                (listed?.into_iter().flatten()).partition(|path| path.is_dir());
            self.0.extend(files);
            level = folders;
        }
        self.0.extend(level);
        Ok(())
    }

    pub fn forget(&mut self, folder: &Path) {
        self.0.retain(|path| !path.starts_with(folder));
    }

    pub fn claim(&mut self, folder: &Path, name: &str) -> Option<PathBuf> {
        (spellings(folder, name).iter()).find_map(|path| self.0.take(path))
    }

    pub fn require(&mut self, folder: &Path, name: &str) -> Result<PathBuf, BuildError> {
        self.claim(folder, name).ok_or_else(|| {
            let problem = "is missing; download or save the data set again";
            BuildError::file(&spellings(folder, name)[0], problem)
        })
    }

    /// The names, without their suffix, of the files in `folder` that have one of `suffixes`.
    pub fn stems(&self, folder: &Path, suffixes: &[&str]) -> BTreeSet<String> {
        let inside = self.0.iter().filter(|path| path.parent() == Some(folder));
        let stem = |path: &PathBuf| {
            let name = file_name(path);
            let stem = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix));
            stem.map(str::to_owned)
        };
        inside.filter_map(stem).collect()
    }

    pub fn report(self) {
        for path in self.0 {
            match path.extension().is_some_and(|suffix| suffix == "pt") {
                true => warn!(
                    "{path:?} is left out: it is a pickle, which can run code when opened. Save \
                     node splits beside it as train.csv, valid.csv and test.csv (with several \
                     node types, in a folder named for theirs); load edge splits in the training \
                     script"
                ),
                false => warn!("{path:?} is left out: OGB's loader does not read it either"),
            }
        }
    }
}

/// Where the file `name` may be. A name without a suffix is text, packed or not.
pub fn spellings(folder: &Path, name: &str) -> Vec<PathBuf> {
    let suffixes: &[&str] = match name.ends_with(".npz") {
        true => &[""],
        false => &TEXT_SUFFIXES,
    };
    let path = |suffix: &&str| folder.join(format!("{name}{suffix}"));
    suffixes.iter().map(path).collect()
}

/// Sorted, without hidden files. A folder that is absent has none.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, BuildError> {
    let listing = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        listing => listing.map_err(BuildError::reading(folder))?,
    };
    let paths: io::Result<Vec<_>> = listing.map(|entry| Ok(entry?.path())).collect();
    let mut paths = paths.map_err(BuildError::reading(folder))?;
    paths.retain(|path| !file_name(path).starts_with('.'));
    paths.sort();
    Ok(paths)
}

pub fn file_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}
