//! The folder that a build writes to. Whenever the build stops, it holds the old store, whole,
//! or the new one: files get new names, and the manifest is renamed into place last.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::BuildError;
use super::write::EXTENSION;
use crate::store::manifest::{MANIFEST_FILE, Manifest};

#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The folder itself, locked against other builds.
    handle: File,
    /// What to take back if the build fails.
    created_folder: bool,
    created_files: Vec<PathBuf>,
}

impl Folder {
    /// Claims the folder, so that a refusal comes before any input is read.
    pub fn claim(path: &Path, overwrite: bool) -> Result<Self, BuildError> {
        let failed = BuildError::writing(path);
        let folder = || path.to_owned();
        let created_folder = !path.exists();
        fs::create_dir_all(path).map_err(&failed)?;
        let handle = File::open(path).map_err(&failed)?;
        match handle.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(BuildError::Busy { folder: folder() }),
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }

        let entries = entries(path).map_err(&failed)?;
        let has_data = entries.iter().any(|entry| is_data_file(entry));
        let is_store = has_data && path.join(MANIFEST_FILE).exists();
        if is_store && !overwrite {
            return Err(BuildError::Exists { folder: folder() });
        }
        // Data files without a manifest are left from a killed build. A fresh volume has the other.
        let is_foreign = |entry: &PathBuf| !is_data_file(entry) && !entry.ends_with("lost+found");
        if !is_store && let Some(entry) = entries.into_iter().find(is_foreign) {
            let folder = folder();
            return Err(BuildError::Foreign { folder, entry });
        }
        Ok(Self {
            path: folder(),
            handle,
            created_folder,
            created_files: Vec::new(),
        })
    }

    pub(super) fn save(&mut self, name: &str, bytes: &[u8]) -> Result<(), BuildError> {
        let (partial, path) = (self.partial(), self.path.join(name));
        if !path.exists() {
            self.created_files.push(path.clone());
        }
        let write = || {
            let mut file = File::create(&partial)?;
            file.write_all(bytes)?;
            file.sync_all()?;
            fs::rename(&partial, &path)
        };
        write().map_err(BuildError::writing(&path))
    }

    pub(super) fn publish(mut self, manifest: &Manifest) -> Result<(), BuildError> {
        let path = self.path.clone();
        let failed = BuildError::writing(&path);
        let json = serde_json::to_vec_pretty(manifest).map_err(|cause| failed(cause.into()))?;
        self.handle.sync_all().map_err(&failed)?;
        self.save(MANIFEST_FILE, &json)?;
        self.created_folder = false;
        self.created_files.clear();
        self.handle.sync_all().map_err(&failed)?;

        // A server that has the old files mapped keeps them until it exits.
        let listed: HashSet<PathBuf> = manifest.files().map(|file| path.join(&file.path)).collect();
        (entries(&path).map_err(&failed)?.iter())
            .filter(|entry| is_data_file(entry) && !listed.contains(*entry))
            .try_for_each(|stale| fs::remove_file(stale).map_err(BuildError::writing(stale)))
    }

    fn partial(&self) -> PathBuf {
        self.path.join("partial").with_extension(EXTENSION)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The error that ended the build is the one to report, not a failure to tidy up.
        for file in self.created_files.iter().chain([&self.partial()]) {
            let _ = fs::remove_file(file);
        }
        if self.created_folder {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}

fn is_data_file(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == EXTENSION)
}
