//! Keeps the files of stores on the local disk, where servers map them.
//!
//! Each store has a folder, which one process at a time fills and opens. From then on that process
//! needs none of the names there, since a mapping outlives its file's name. So the next one may
//! delete whatever its own manifest does not list.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use hopfeed_store::digest::checksum;
use hopfeed_store::manifest::{FileEntry, MANIFEST_FILE, Manifest};
use hopfeed_store::{Shard, Topology};

use crate::{BucketError, Download, ErrorKind, Head, RemoteStore, Result, refuse_url};

const LOCK_POLL: Duration = Duration::from_millis(50);
const LOCK_FILE: &str = "lock";
/// Keeps the store's name, which is the user's, apart from the lock's.
const COPY: &str = "copy";

#[derive(Clone, Debug)]
pub struct Cache {
    /// `None` if the user has no home.
    folder: Option<PathBuf>,
}

/// No other process uses the folder while this is kept.
#[derive(Debug)]
pub struct LockedFolder {
    pub path: PathBuf,
    lock: File,
}

/// A store's folder in the cache, which stays as it is while this is kept. Drop it once the store is
/// open, because other processes wait for that.
#[derive(Debug)]
pub struct Pinned {
    /// It has the name of the store.
    pub folder: PathBuf,
    lock: LockedFolder,
}

impl Pinned {
    /// Deletes the copy.
    pub fn discard(self) {
        self.lock.remove();
    }
}

impl Cache {
    /// By default `HOPFEED_CACHE_DIR`, or else `hopfeed` in the user's folder for caches.
    pub fn at(given: Option<&Path>) -> Self {
        let variable = |name| (env::var_os(name).filter(|of| !of.is_empty())).map(PathBuf::from);
        let of_user = variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let folder = (given.map(PathBuf::from))
            .or_else(|| variable("HOPFEED_CACHE_DIR"))
            .or_else(|| Some(of_user?.join("hopfeed")));
        Self { folder }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The folder of one store for one purpose. The cache's own is made, and this one is not.
    pub fn place(&self, purpose: &str, store: &RemoteStore) -> Result<PathBuf> {
        let refuse = |cause: &dyn std::fmt::Display| {
            let problem = format!("{cause}; name a cache with --cache-dir or HOPFEED_CACHE_DIR");
            BucketError::new(ErrorKind::Disk, &store.url, problem)
        };
        let folder = (self.folder()).ok_or_else(|| refuse(&"this user has no home folder"))?;
        refuse_url(folder, "the cache is a folder on a disk")?;
        let folder = path::absolute(folder).map_err(|cause| refuse(&cause))?;
        // Other users of the machine may have no right to the bucket.
        (DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder))
        .map_err(|cause| refuse(&format!("cannot make {folder:?}: {cause}")))?;
        let identity = checksum(format!("{} {}", store.bucket.endpoint(), store.url).as_bytes());
        Ok(folder.join(format!("{purpose}-{}", &identity[..16])))
    }

    /// Fetches what a shard needs of a version, by default of the newest, unless it is here already.
    pub fn fetch(
        &self,
        (store, version): (&RemoteStore, Option<u64>),
        shard: Shard,
        topology: Topology,
    ) -> Result<Pinned> {
        let lock = self.lock("store", store)?;
        let folder = fill(&lock, (store, version), shard, topology)?;
        Ok(Pinned { folder, lock })
    }

    /// For a writer, who gets the current manifest with some of its files. The folder is not that
    /// of the readers, since the next manifest is there before it is published.
    pub fn fetch_to_change(
        &self,
        store: &RemoteStore,
        files: &dyn Fn(&Manifest) -> Vec<FileEntry>,
    ) -> Result<(Pinned, Head)> {
        let lock = self.lock("change", store)?;
        let folder = lock.path.join(COPY).join(store.url.name());
        let head = store.with_manifest(|head, manifest| {
            turn_to(&folder, manifest, &head.json)
                .map_err(BucketError::disk(&store.url, &folder))?;
            store.fetch(&Vec::from_iter(&files(manifest)), &folder)?;
            Ok(head.clone())
        })?;
        Ok((Pinned { folder, lock }, head))
    }

    /// The same into a folder of its own, so that every byte comes from the bucket. `read` gets that
    /// folder, which is deleted afterwards.
    pub fn with_fresh_copy<T>(
        &self,
        store: &RemoteStore,
        (shard, topology): (Shard, Topology),
        read: impl FnOnce(&Path) -> T,
    ) -> Result<T> {
        let lock = self.lock("verify", store)?;
        let _left_by_a_kill = fs::remove_dir_all(lock.path.join(COPY));
        let with_history = |folder: PathBuf| {
            let manifest = Manifest::read(&folder).map_err(BucketError::of_store(&store.url))?;
            let all = manifest.all_files().filter(|_| shard == Shard::ONLY);
            store.fetch(&Vec::from_iter(all), &folder).map(|()| folder)
        };
        let outcome = fill(&lock, (store, None), shard, topology)
            .and_then(with_history)
            .map(|folder| read(&folder));
        lock.remove();
        outcome
    }

    fn lock(&self, purpose: &str, store: &RemoteStore) -> Result<LockedFolder> {
        let (path, mut has_waited) = (self.place(purpose, store)?, false);
        loop {
            let tried = LockedFolder::try_lock(&path);
            if let Some(lock) = tried.map_err(BucketError::disk(&store.url, &path))? {
                return Ok(lock);
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for another process that fills {path:?}");
            }
            store.bucket.check_cancelled(&store.url)?;
            std::thread::sleep(LOCK_POLL);
        }
    }
}

/// Returns the store's folder.
fn fill(
    lock: &LockedFolder,
    (store, version): (&RemoteStore, Option<u64>),
    shard: Shard,
    of: Topology,
) -> Result<PathBuf> {
    let folder = lock.path.join(COPY).join(store.url.name());
    // The manifest is read under the lock, so the folder never goes back to an older one.
    store.with_manifest(|head, manifest| {
        let failed = || BucketError::of_store(&store.url);
        turn_to(&folder, manifest, &head.json).map_err(BucketError::disk(&store.url, &folder))?;
        if let Some(earlier) = version.filter(|&wanted| wanted != manifest.version) {
            store.fetch(
                &[manifest.file_of_version(earlier).map_err(failed())?],
                &folder,
            )?;
        }
        let manifest = manifest.of_version(&folder, version).map_err(failed())?;
        store.fetch(&shard.files(&manifest, of).map_err(failed())?, &folder)
    })?;
    Ok(folder)
}

/// Puts a manifest into the folder, and deletes the files that it does not list.
fn turn_to(folder: &Path, manifest: &Manifest, json: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let listed: HashSet<&str> = manifest.all_files().map(|file| &*file.path).collect();
    // A rebuild gives every file a new name, and often the same content.
    if let Ok(old) = Manifest::read(folder) {
        let content = |file: &FileEntry| (file.checksum.clone(), file.bytes);
        let dropped = old.files().filter(|file| !listed.contains(&*file.path));
        let dropped = dropped.filter_map(|file| Some((content(file), file.path_in(folder).ok()?)));
        let mut dropped: HashMap<_, _> = dropped.filter(|(_, path)| path.exists()).collect();
        for file in manifest.files() {
            let path = folder.join(&file.path);
            if let Some(same) = dropped.remove(&content(file)).filter(|_| !path.exists()) {
                fs::rename(same, path)?;
            }
        }
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !listed.contains(Download::final_name(&entry.file_name().to_string_lossy())) {
            // A killed writer leaves a folder.
            fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()))?;
        }
    }
    fs::write(folder.join(MANIFEST_FILE), json)
}

impl LockedFolder {
    /// Makes the folder if need be. `None` if another process has it.
    pub fn try_lock(path: &Path) -> io::Result<Option<Self>> {
        fs::create_dir_all(path)?;
        let name = path.join(LOCK_FILE);
        // NFS locks only a file that is open for writing.
        let lock = match File::options().create(true).append(true).open(&name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other?,
        }
        // The last holder may have removed the folder, and another process made it again.
        let held = lock.metadata()?.ino();
        let is_current = name.metadata().is_ok_and(|named| named.ino() == held);
        let path = path.to_owned();
        Ok(is_current.then_some(Self { path, lock }))
    }

    /// Deletes the folder, and its lock last. A failure costs only room.
    pub fn remove(self) {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_name() != LOCK_FILE) {
            let path = entry.path();
            if let Err(cause) = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path)) {
                tracing::warn!("cannot delete {path:?}: {cause}");
            }
        }
        let path = self.path.clone();
        let _ = fs::remove_file(path.join(LOCK_FILE));
        // NFS keeps an open file in its folder under another name.
        drop(self);
        let _ = fs::remove_dir(path);
    }
}

impl Drop for LockedFolder {
    /// A child that was forked meanwhile has the file open too, so closing it would not be enough.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}
