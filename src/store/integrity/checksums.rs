//! Compares files with the checksums in their manifest.

use std::fs::File;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::record::Record;
use super::stamp::FileStamp;
use crate::manifest::FileEntry;
use crate::mapped::map_window;
use crate::{StoreError, digest};

/// Up to this much is read in a moment, and so needs no record and no threads.
const SMALL_BYTES: u64 = 16 << 20;
/// Whole huge pages, and few enough to keep a build within its memory.
const WINDOW_BYTES: u64 = 4 << 20;

/// A file of a store, with the stamp under which it is taken to be whole.
#[derive(Debug)]
pub(super) struct StampedFile {
    pub path: PathBuf,
    pub entry: FileEntry,
    pub stamp: FileStamp,
}

impl StampedFile {
    fn find(folder: &Path, entry: &FileEntry) -> Result<Self, StoreError> {
        let path = entry.path_in(folder)?;
        let stamp = FileStamp::from(path.metadata().map_err(StoreError::reading(&path))?);
        entry.require_size(&path, stamp.bytes)?;
        let entry = entry.clone();
        Ok(Self { path, entry, stamp })
    }

    pub fn damaged(&self, problem: &str) -> StoreError {
        StoreError::Damaged {
            what: format!("{:?}", self.path),
            problem: problem.into(),
        }
    }

    /// Reads through mappings, so that the page cache gets the huge pages that sampling wants.
    pub fn compare(&self) -> Result<(), StoreError> {
        let (failed, bytes) = (StoreError::reading(&self.path), self.entry.bytes);
        let (file, mut hasher) = (File::open(&self.path).map_err(&failed)?, Xxh3::new());
        for start in (0..bytes).step_by(WINDOW_BYTES as usize) {
            let window = start..bytes.min(start + WINDOW_BYTES);
            hasher.update(&map_window(&file, window).map_err(&failed)?);
        }
        match digest::in_hex(hasher.digest128()) == self.entry.checksum {
            true => Ok(()),
            false => Err(self.damaged("its checksum is wrong")),
        }
    }
}

/// Reads one file, whatever the record says.
pub fn verify_file(folder: &Path, entry: &FileEntry) -> Result<(), StoreError> {
    StampedFile::find(folder, entry)?.compare()
}

/// Reads all these files, whatever the record says, and leaves a new one.
pub fn verify_files(folder: &Path, entries: &[&FileEntry]) -> Result<(), StoreError> {
    Record::forget(folder);
    check_files(folder, entries).map(drop)
}

/// Checks files as opening their store does, which then need not read them again.
pub fn check_files_once(folder: &Path, entries: &[&FileEntry]) -> Result<(), StoreError> {
    check_files(folder, entries).map(drop)
}

/// Reads those that have not been found whole since they last changed.
pub(super) fn check_files(
    folder: &Path,
    entries: &[&FileEntry],
) -> Result<Vec<StampedFile>, StoreError> {
    let files = entries.iter().map(|entry| StampedFile::find(folder, entry));
    let files = files.collect::<Result<Vec<_>, _>>()?;
    if files.iter().map(|file| file.entry.bytes).sum::<u64>() <= SMALL_BYTES {
        files.iter().try_for_each(StampedFile::compare)?;
        return Ok(files);
    }
    let mut record = Record::read(folder);
    let is_unknown = |file: &&StampedFile| !record.has(&file.entry, &file.stamp);
    let mut unknown = Vec::from_iter(files.iter().filter(is_unknown));
    if unknown.is_empty() {
        return Ok(files);
    }
    let bytes = ByteSize(unknown.iter().map(|file| file.entry.bytes).sum());
    tracing::info!("checking {bytes} of {folder:?}");
    for file in unknown.iter().filter(|file| file.stamp.settle()) {
        record.add(&file.entry, &file.stamp);
    }
    // The largest go first, so that none is left to run alone at the end.
    unknown.sort_by_key(|file| std::cmp::Reverse(file.entry.bytes));
    // The threads of rayon's global pool would stay for the life of the process.
    let threads = rayon::ThreadPoolBuilder::new().build();
    let threads =
        threads.map_err(|error| StoreError::reading(folder)(std::io::Error::other(error)))?;
    threads.install(|| (unknown.into_iter().par_bridge()).try_for_each(StampedFile::compare))?;
    if let Err(cause) = record.write() {
        tracing::warn!(
            "the next start will check {folder:?} again, since no record can be kept: {cause}; set \
             TMPDIR to a folder that can be written"
        );
    }
    Ok(files)
}
