//! Every change that a build makes to the file system, so that a test can fail each in turn.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::build::{BuildError, Result};

/// Is asked before each change, and fails it by returning an error.
pub type Fault = Arc<dyn Fn() -> io::Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Disk(pub Option<Fault>);

impl Disk {
    fn change(&self, path: &Path, change: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let allowed = self.0.as_ref().map_or(Ok(()), |fault| fault());
        (allowed.and_then(|()| change())).map_err(BuildError::writing(path))
    }

    /// Never truncates or appends: a task that runs twice writes the same bytes to the same places.
    pub fn write_at(&self, path: &Path, offset: u64, bytes: &[u8]) -> Result<()> {
        self.change(path, || {
            let mut options = File::options();
            let file = options.write(true).create(true).open(path)?;
            file.write_all_at(bytes, offset)?;
            if bytes.len() >= 1 << 20
                && path
                    .parent()
                    .is_some_and(|folder| folder.ends_with(super::folder::DRAFTS))
            {
                start_writeback(&file, offset, bytes.len());
            }
            Ok(())
        })
    }

    /// Makes a small file appear whole.
    pub fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let draft = path.with_extension("draft");
        self.change(&draft, || fs::write(&draft, bytes))?;
        self.rename(&draft, path)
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
        self.change(path, || unless_absent(fs::remove_file(path)))
    }

    pub fn remove_folder(&self, path: &Path) -> Result<()> {
        self.change(path, || unless_absent(fs::remove_dir_all(path)))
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
