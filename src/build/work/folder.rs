//! The folder that a build writes to. Whenever the build stops, it holds the old store, whole,
//! or the new one: files get new names, and the manifest is renamed into place last.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::Disk;
use crate::build::{BuildError, Result};
use crate::store::digest::checksum;
use crate::store::manifest::{MANIFEST_FILE, Manifest};

const EXTENSION: &str = ".hop";
const CHECKSUM_DIGITS: usize = 16;
/// Holds all that an unfinished build has made, unless its scratch is elsewhere.
const PARTIAL: &str = "partial.hop";
pub(super) const DRAFTS: &str = "drafts";
/// Says which build a folder of unfinished work belongs to.
const OWNER: &str = "owner";
/// The same file, renamed once the store is in place.
const PUBLISHED: &str = "published";

pub struct Folder {
    pub(super) disk: Disk,
    pub(super) path: PathBuf,
    pub(super) scratch: PathBuf,
    is_new: bool,
    /// The folder itself, locked against other builds.
    _lock: File,
}

/// The checksum in the name keeps a rebuild from rewriting a published file.
pub fn published_name(stem: &str, checksum: &str) -> String {
    format!("{stem}-{}{EXTENSION}", &checksum[..CHECKSUM_DIGITS])
}

fn stem_of(name: &str) -> Option<&str> {
    let (stem, digits) = name.strip_suffix(EXTENSION)?.rsplit_once('-')?;
    (digits.len() == CHECKSUM_DIGITS && u64::from_str_radix(digits, 16).is_ok()).then_some(stem)
}

impl Folder {
    pub fn lock(path: &Path, scratch: Option<&Path>, disk: Disk) -> Result<Self> {
        let failed = BuildError::writing(path);
        let is_new = !path.exists();
        disk.create_folder(path)?;
        let lock = File::open(path).map_err(&failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => BuildError::Busy {
                folder: path.to_owned(),
            },
            TryLockError::Error(cause) => failed(cause),
        })?;
        let full_path = path.canonicalize().map_err(&failed)?;
        let is_inside = |scratch: &Path| {
            let mut existing = scratch
                .ancestors()
                .filter_map(|folder| folder.canonicalize().ok());
            existing
                .next()
                .is_some_and(|folder| folder.starts_with(&full_path))
        };
        // That is where it goes anyway, under a name that the next build knows.
        let scratch = scratch.filter(|scratch| !is_inside(scratch));
        let store_hash = checksum(full_path.as_os_str().as_encoded_bytes());
        Ok(Self {
            disk,
            path: path.to_owned(),
            scratch: match scratch {
                Some(parent) => parent.join(format!("hopfeed-{}", &store_hash[..CHECKSUM_DIGITS])),
                None => path.join(PARTIAL).join("scratch"),
            },
            is_new,
            _lock: lock,
        })
    }

    fn partial(&self, name: &str) -> PathBuf {
        self.path.join(PARTIAL).join(name)
    }

    pub(super) fn drafts(&self) -> PathBuf {
        self.partial(DRAFTS)
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        (fs::read_dir(&self.path).and_then(|all| all.map(|entry| entry.map(name)).collect()))
            .map_err(BuildError::reading(&self.path))
    }

    /// Whether the build with this fingerprint was stopped after it had published its store.
    pub fn was_published_by(&self, fingerprint: &str) -> bool {
        holds(&self.partial(PUBLISHED), fingerprint)
    }

    /// Whether the build with this fingerprint was stopped here, and can go on.
    pub fn was_left_by(&self, fingerprint: &str) -> bool {
        holds(&self.partial(OWNER), fingerprint) && holds(&self.scratch.join(OWNER), fingerprint)
    }

    pub fn check(&self, may_replace: bool) -> Result<()> {
        let (names, folder) = (self.names()?, self.path.clone());
        let is_data = |name: &String| stem_of(name).is_some();
        if names.iter().any(is_data) && self.path.join(MANIFEST_FILE).exists() {
            return match may_replace {
                false => Err(BuildError::Exists { folder }),
                true => Ok(()),
            };
        }
        // Data files without a manifest are left from a killed build. A fresh volume has the last.
        let is_own = |name: &String| is_data(name) || [PARTIAL, "lost+found"].contains(&&**name);
        match names.into_iter().find(|name| !is_own(name)) {
            Some(entry) => Err(BuildError::Foreign { folder, entry }),
            None => Ok(()),
        }
    }

    pub fn begin(&self, fingerprint: &str) -> Result<()> {
        self.clear()?;
        self.disk.create_folder(&self.drafts())?;
        self.disk.create_folder(&self.scratch)?;
        [self.scratch.join(OWNER), self.partial(OWNER)]
            .iter()
            .try_for_each(|owner| self.disk.replace(owner, fingerprint.as_bytes()))
    }

    pub fn publish(&self, manifest: &Manifest) -> Result<()> {
        for file in manifest.files() {
            let (stem, path) = (stem_of(&file.path), self.path.join(&file.path));
            let draft = stem.map(|stem| self.drafts().join(stem));
            match draft.filter(|draft| draft.exists()) {
                // The stem of a column that `add` leaves alone has no draft.
                Some(draft) => self.disk.rename(&draft, &path)?,
                None if path.exists() => {}
                None => return Err(BuildError::ScratchLost),
            }
        }
        let draft = self.partial(MANIFEST_FILE);
        let json = serde_json::to_vec_pretty(manifest).expect("a manifest is plain data");
        self.disk.replace(&draft, &json)?;
        self.disk.sync(&draft)?;
        self.disk.sync(&self.path)?;
        self.disk.rename(&draft, &self.path.join(MANIFEST_FILE))?;
        self.disk.sync(&self.path)?;
        (self.disk).rename(&self.partial(OWNER), &self.partial(PUBLISHED))
    }

    /// Deletes the unfinished work, and the data files that the manifest does not list. A server
    /// that has those mapped keeps them until it exits.
    pub fn clear(&self) -> Result<()> {
        self.disk.remove(&self.partial(OWNER))?;
        self.disk.remove_folder(&self.scratch)?;
        let listed: Option<HashSet<String>> = match Manifest::read(&self.path) {
            Ok(manifest) => Some(manifest.files().map(|file| file.path.clone()).collect()),
            // The files of a damaged or newer store stay until another replaces it.
            Err(_) if self.path.join(MANIFEST_FILE).exists() => None,
            Err(_) => Some(HashSet::new()),
        };
        for name in self.names()? {
            if stem_of(&name).is_some() && listed.as_ref().is_some_and(|all| !all.contains(&name)) {
                self.disk.remove(&self.path.join(name))?;
            }
        }
        self.disk.remove_folder(&self.path.join(PARTIAL))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.is_new {
            // This fails, as it should, unless the folder is still empty.
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn holds(path: &Path, fingerprint: &str) -> bool {
    fs::read(path).is_ok_and(|found| found == fingerprint.as_bytes())
}
