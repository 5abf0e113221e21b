//! Every change that a build makes to the file system, so that a test can fail each in turn.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hopfeed_store::unique_name;

use super::orders::stands;
use crate::{BuildError, Result};

/// Is asked before each change, and fails it by returning an error.
pub type Fault = Arc<dyn Fn() -> io::Result<()> + Send + Sync>;

#[derive(Clone)]
pub struct Disk {
    fault: Option<Fault>,
    shared: Option<Arc<Shared>>,
}

/// Where other machines read what this one writes.
struct Shared {
    /// Keeps temporary files apart from those of another attempt at the same task.
    attempt: String,
    /// A worker may write only while this file stands.
    assignment: Option<PathBuf>,
    unsynced: Mutex<HashSet<PathBuf>>,
}

impl Disk {
    pub fn local(fault: Option<Fault>) -> Self {
        Self {
            fault,
            shared: None,
        }
    }

    pub fn shared(fault: Option<Fault>, assignment: Option<&Path>) -> Self {
        let shared = Shared {
            attempt: unique_name(),
            assignment: assignment.map(Path::to_owned),
            unsynced: Mutex::default(),
        };
        Self {
            fault,
            shared: Some(Arc::new(shared)),
        }
    }

    pub fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// A name that no other process uses.
    pub fn own_name(&self, name: &str) -> String {
        match &self.shared {
            Some(shared) => format!("{name}.{}", shared.attempt),
            None => name.to_owned(),
        }
    }

    fn change(&self, path: &Path, change: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let allowed = self.fault.as_ref().map_or(Ok(()), |fault| fault());
        (allowed.and_then(|()| change())).map_err(BuildError::writing(path))
    }

    /// Never truncates or appends: a task that runs twice writes the same bytes to the same places.
    pub fn write_at(&self, path: &Path, offset: u64, bytes: &[u8]) -> Result<()> {
        let is_draft =
            (path.parent()).is_some_and(|folder| folder.ends_with(super::folder::DRAFTS));
        self.change(path, || {
            if let Some(shared) = &self.shared {
                return shared.write_at(path, offset, bytes, is_draft);
            }
            let mut options = File::options();
            let file = options.write(true).create(true).open(path)?;
            file.write_all_at(bytes, offset)?;
            if bytes.len() >= 1 << 20 && is_draft {
                start_writeback(&file, offset, bytes.len());
            }
            Ok(())
        })
    }

    /// Makes a small file appear whole. On a shared disk, all that was written before is safe first.
    pub fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = path.with_extension(self.own_name("draft"));
        let Some(shared) = &self.shared else {
            self.change(&draft, || fs::write(&draft, bytes))?;
            return self.rename(&draft, path);
        };
        let mut unsynced = shared.unsynced.lock().expect("no holder panics");
        let folders: HashSet<&Path> = unsynced.iter().filter_map(|file| file.parent()).collect();
        (unsynced.iter().map(PathBuf::as_path).chain(folders))
            .try_for_each(|written| self.sync(written))?;
        unsynced.clear();
        self.change(&draft, || {
            let mut file = File::create(&draft)?;
            shared.check_assignment()?;
            file.write_all(bytes)?;
            file.sync_all()
        })?;
        self.rename(&draft, path)?;
        self.sync(path.parent().unwrap_or(path))
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.change(to, || fs::rename(from, to))
    }

    pub fn sync(&self, path: &Path) -> Result<()> {
        self.change(path, || File::open(path)?.sync_all())
    }

    pub fn create_folder(&self, path: &Path) -> Result<()> {
        self.change(path, || fs::create_dir_all(path))
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        if let Some(shared) = &self.shared {
            (shared.unsynced.lock().expect("no holder panics")).remove(path);
        }
        self.change(path, || unless_absent(fs::remove_file(path)))
    }

    /// Removes an assignment, which only one of its holders can.
    pub fn hand_in(&self, assignment: &Path) -> Result<()> {
        self.change(assignment, || fs::remove_file(assignment))
    }

    pub fn remove_folder(&self, path: &Path) -> Result<()> {
        self.change(path, || {
            // A worker that has lost its assignment may still make one empty file.
            let remove = || unless_absent(fs::remove_dir_all(path));
            remove().or_else(|cause| match cause.kind() {
                io::ErrorKind::DirectoryNotEmpty => remove(),
                _ => Err(cause),
            })
        })
    }
}

impl Shared {
    fn write_at(&self, path: &Path, offset: u64, bytes: &[u8], is_draft: bool) -> io::Result<()> {
        // Machines write neighbouring ranges of a draft. Without this flag, Linux's NFS client may
        // widen a write to whole pages, and put its own zeros over the neighbour's bytes.
        let flags = if is_draft { libc::O_DSYNC } else { 0 };
        let mut options = File::options();
        let file = (options.write(true).create(true).custom_flags(flags)).open(path)?;
        self.check_assignment()?;
        file.write_all_at(bytes, offset)?;
        // NFS reports a failed write here, which dropping the file would hide.
        nix::unistd::close(file)?;
        (self.unsynced.lock().expect("no holder panics")).insert(path.to_owned());
        Ok(())
    }

    fn check_assignment(&self) -> io::Result<()> {
        match self.assignment.as_deref().map_or(Ok(true), stands)? {
            true => Ok(()),
            false => Err(io::Error::other("the task's assignment was withdrawn")),
        }
    }
}

/// Lets the disk work while the build does. Otherwise the last sync is a quarter of the time.
#[allow(unsafe_code)]
fn start_writeback(file: &File, offset: u64, length: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointer, and the descriptor is open. The later sync reports errors.
    unsafe {
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
        libc::sync_file_range(
            descriptor,
            offset as _,
            length as _,
            libc::SYNC_FILE_RANGE_WRITE,
        );
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (file, offset, length);
}

fn unless_absent(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
