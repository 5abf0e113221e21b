//! Remembers which files of a store were found whole, so that a restart need not read them again.
//!
//! The record lies in the temporary folder, because a store may be read-only, and because device
//! numbers mean something only on one machine. A record that is lost or damaged matches no file,
//! and so costs only time.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use tempfile::NamedTempFile;

use super::stamp::FileStamp;
use crate::digest::checksum;
use crate::manifest::FileEntry;

/// Differs each time that a Linux machine starts.
pub fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

pub(super) struct Record<'a> {
    folder: &'a Path,
    /// A crash can lose a file's bytes and keep its stamp, so no mark outlives a boot.
    boot: String,
    /// By a file's path in the manifest.
    marks: HashMap<String, String>,
}

fn place(folder: &Path) -> io::Result<PathBuf> {
    let (device, inode) = FileStamp::from(folder.metadata()?).identity;
    let name = format!("hopfeed-checked-{}-{device}-{inode}.json", geteuid());
    Ok(std::env::temp_dir().join(name))
}

/// Anyone can put a file, a link or a pipe in the temporary folder, so only the user's own counts.
fn read_own(path: &Path) -> io::Result<HashMap<String, String>> {
    let file = (File::options().read(true))
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    let about = file.metadata()?;
    match about.uid() == geteuid().as_raw() && about.mode() & 0o022 == 0 {
        true => Ok(serde_json::from_reader(BufReader::new(file))?),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

impl<'a> Record<'a> {
    pub fn read(folder: &'a Path) -> Self {
        let marks = place(folder).and_then(|path| read_own(&path));
        Self {
            folder,
            boot: boot_id().unwrap_or_default(),
            marks: marks.unwrap_or_default(),
        }
    }

    pub fn forget(folder: &Path) {
        let _ = place(folder).and_then(fs::remove_file);
    }

    fn mark(&self, file: &FileEntry, stamp: &FileStamp) -> String {
        let facts = serde_json::to_vec(&(&self.boot, &file.checksum, stamp));
        checksum(&facts.expect("they are plain data"))
    }

    pub fn has(&self, file: &FileEntry, stamp: &FileStamp) -> bool {
        self.marks.get(&file.path) == Some(&self.mark(file, stamp))
    }

    pub fn add(&mut self, file: &FileEntry, stamp: &FileStamp) {
        self.marks.insert(file.path.clone(), self.mark(file, stamp));
    }

    /// Keeps the marks of other shards that are served from the same folder.
    pub fn write(mut self) -> io::Result<()> {
        self.marks.retain(|path, _| self.folder.join(path).exists());
        let draft = NamedTempFile::new()?;
        fs::write(&draft, serde_json::to_vec(&self.marks)?)?;
        draft.persist(place(self.folder)?)?;
        Ok(())
    }
}
