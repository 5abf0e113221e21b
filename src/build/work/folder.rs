//! The folder that a build writes to. Whenever the build stops, it holds the old store, whole,
//! or the new one: files get new names, and the manifest is renamed into place last.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::{FileEntry, MANIFEST_FILE, Manifest};
use hopfeed_store::{stem_of, unique_name};
use serde::{Deserialize, Serialize};

use super::orders;
use super::{Disk, Resources};
use crate::{BuildError, Result};

const LOCK_POLL: std::time::Duration = std::time::Duration::from_millis(10);
const CHECKSUM_DIGITS: usize = 16;
/// Holds all that an unfinished build has made, unless its scratch is elsewhere.
const PARTIAL: &str = "partial.hop";
/// Holds the copies of inputs in object storage, likewise.
pub const INPUTS: &str = "inputs.hop";
pub(super) const DRAFTS: &str = "drafts";
/// Says which build a folder of unfinished work belongs to.
const OWNER: &str = "owner";
/// The same file, renamed once the store is in place.
const PUBLISHED: &str = "published";
const ORDERS: &str = "orders";
const WITHDRAWN: &str = "withdrawn";

#[derive(Serialize, Deserialize)]
struct Owner {
    fingerprint: String,
    /// The scratch folder has the same.
    name: String,
    /// What the tasks were cut for.
    resources: Resources,
    /// Work that is not synced can be trusted only while the machine has not restarted.
    unsynced_on: Option<String>,
}

fn boot_id() -> String {
    hopfeed_store::boot_id().unwrap_or_else(|_| std::process::id().to_string())
}

#[derive(Serialize, Deserialize)]
pub struct Paths {
    pub(super) store: PathBuf,
    pub scratch: PathBuf,
    pub drafts: PathBuf,
}

impl Paths {
    /// Fails on a machine that does not see the folders.
    pub fn refresh(&self) -> Result<()> {
        orders::refresh(&self.scratch).and_then(|()| orders::refresh(&self.drafts))
    }
}

pub struct Folder {
    pub disk: Disk,
    path: PathBuf,
    scratch: PathBuf,
    is_new: bool,
    /// The folder itself, locked against other builds.
    _lock: File,
}

impl Folder {
    /// As [`Folder::lock`], but it waits for the folder's other writers.
    pub fn wait_for(path: &Path, scratch: Option<&Path>, disk: Disk) -> Result<Self> {
        let mut has_waited = false;
        loop {
            match Self::lock(path, scratch, disk.clone()) {
                Err(BuildError::Busy { .. }) => std::thread::sleep(LOCK_POLL),
                outcome => return outcome,
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for another writer of {path:?}");
            }
        }
    }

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

    /// Whether a build has left work in the folder `path` that it can go on from.
    pub fn has_unfinished_work(path: &Path) -> bool {
        path.join(PARTIAL).exists()
    }

    fn partial(&self, name: &str) -> PathBuf {
        self.path.join(PARTIAL).join(name)
    }

    fn drafts(&self) -> PathBuf {
        self.partial(DRAFTS)
    }

    pub(super) fn orders(&self) -> PathBuf {
        self.partial(ORDERS)
    }

    pub fn paths(&self) -> Paths {
        Paths {
            store: self.path.clone(),
            scratch: self.scratch.clone(),
            drafts: self.drafts(),
        }
    }

    fn owner(&self, file: &str, fingerprint: &str) -> Option<Owner> {
        (orders::read(&self.partial(file)).ok()).filter(|owner: &Owner| {
            owner.fingerprint == fingerprint
                && (owner.unsynced_on.as_ref()).is_none_or(|boot| *boot == boot_id())
        })
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        (fs::read_dir(&self.path).and_then(|all| all.map(|entry| entry.map(name)).collect()))
            .map_err(BuildError::reading(&self.path))
    }

    /// Whether the build with this fingerprint was stopped after it had published its store.
    pub fn was_published_by(&self, fingerprint: &str) -> bool {
        self.owner(PUBLISHED, fingerprint).is_some()
    }

    /// Takes over the build with this fingerprint, if it was stopped here and one of its tasks fits
    /// in `most_memory`. Returns what its tasks were cut for.
    pub fn resume(&self, fingerprint: &str, most_memory: u64) -> Result<Option<Resources>> {
        let fits = |owner: &Owner| {
            let name = fs::read(self.scratch.join(OWNER)).unwrap_or_default();
            name == owner.name.as_bytes() && owner.resources.share() <= most_memory
        };
        let Some(mut owner) = self.owner(OWNER, fingerprint).filter(fits) else {
            return Ok(None);
        };
        self.withdraw_orders()?;
        if owner.unsynced_on.is_none() && !self.disk.is_shared() {
            owner.unsynced_on = Some(boot_id());
            orders::write(&self.disk, &self.partial(OWNER), &owner)?;
            self.disk.sync(&self.partial(OWNER))?;
            self.disk.sync(&self.path.join(PARTIAL))?;
        }
        Ok(Some(owner.resources))
    }

    /// Stops any worker that is still running from writing.
    pub fn withdraw_orders(&self) -> Result<()> {
        let (orders, withdrawn) = (self.orders(), self.partial(WITHDRAWN));
        if withdrawn.exists() {
            self.disk.remove_folder(&withdrawn)?;
        }
        if orders.exists() {
            // All at once, so that no worker takes half of them for a fault of its machine.
            self.disk.rename(&orders, &withdrawn)?;
            self.disk.remove_folder(&withdrawn)?;
        }
        Ok(())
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
        let is_own =
            |name: &String| is_data(name) || [PARTIAL, INPUTS, "lost+found"].contains(&&**name);
        match names.into_iter().find(|name| !is_own(name)) {
            Some(entry) => Err(BuildError::Foreign { folder, entry }),
            None => Ok(()),
        }
    }

    pub fn begin(&self, fingerprint: &str, resources: Resources) -> Result<()> {
        self.clear()?;
        self.disk.create_folder(&self.drafts())?;
        self.disk.create_folder(&self.scratch)?;
        let owner = Owner {
            fingerprint: fingerprint.to_owned(),
            name: unique_name(),
            resources,
            unsynced_on: (!self.disk.is_shared()).then(boot_id),
        };
        (self.disk).replace(&self.scratch.join(OWNER), owner.name.as_bytes())?;
        orders::write(&self.disk, &self.partial(OWNER), &owner)
    }

    /// The paths in `kept` are left alone, and need not be in the folder.
    pub fn publish(&self, manifest: &Manifest, kept: &HashSet<&str>) -> Result<()> {
        // The manifest that this one replaces has a draft, unless an earlier one replaced it.
        let has_draft = |file: &&FileEntry| {
            stem_of(&file.path).is_some_and(|stem| self.drafts().join(stem).exists())
        };
        let replaced = (manifest.history.earlier.last().map(|of| &of.manifest)).filter(has_draft);
        for file in manifest
            .files()
            .chain(replaced)
            .filter(|file| !kept.contains(&*file.path))
        {
            let (stem, path) = (stem_of(&file.path), self.path.join(&file.path));
            let draft = stem.map(|stem| self.drafts().join(stem));
            // A worker that has lost its assignment may have left an empty one.
            let is_whole = |draft: &PathBuf| {
                (File::open(draft).and_then(|draft| draft.metadata()))
                    .is_ok_and(|found| found.len() == file.bytes)
            };
            match draft.filter(is_whole) {
                // The stem of a column that `add` leaves alone has no draft.
                Some(draft) => self.disk.rename(&draft, &path)?,
                None if path.exists() => {}
                None => return Err(BuildError::ScratchLost),
            }
        }
        let draft = self.partial(MANIFEST_FILE);
        self.disk.replace(&draft, &manifest.to_json())?;
        self.disk.sync(&draft)?;
        self.disk.sync(&self.path)?;
        self.disk.rename(&draft, &self.path.join(MANIFEST_FILE))?;
        self.disk.sync(&self.path)?;
        (self.disk).rename(&self.partial(OWNER), &self.partial(PUBLISHED))
    }

    /// Deletes the unfinished work, and the data files that no version uses. A server
    /// that has those mapped keeps them until it exits.
    pub fn clear(&self) -> Result<()> {
        self.disk.remove(&self.partial(OWNER))?;
        self.withdraw_orders()?;
        self.disk.remove_folder(&self.scratch)?;
        let listed: Option<HashSet<String>> = match Manifest::read(&self.path) {
            Ok(manifest) => Some(manifest.all_files().map(|file| file.path.clone()).collect()),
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
