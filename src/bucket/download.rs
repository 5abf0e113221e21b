//! Fetches objects to local files, in pieces that survive a kill.
//!
//! A file appears under its name only when it is whole. Until then it is `NAME.partial`, and
//! `NAME.pieces` has a byte for each piece, which is set once that piece is on the disk.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use futures::TryStreamExt;
use object_store::GetOptions;

use crate::bucket::retrying;
use crate::transfer::{PIECE_BYTES, Progress, in_parallel, pieces, size};
use crate::{Bucket, BucketError, ErrorKind, Object, ObjectUrl, Result};

const PARTIAL: &str = ".partial";
const PIECES: &str = ".pieces";
/// Smaller writes would each cost a call, and leave the page cache in small pages.
const WRITE_BYTES: usize = 1 << 20;

/// No other content may ever have been fetched to the same path, since what is there is kept.
pub struct Download {
    url: ObjectUrl,
    bytes: u64,
    /// What the object must still be.
    pin: Option<Object>,
    path: PathBuf,
}

/// A download with pieces left to fetch.
struct Open<'a> {
    download: &'a Download,
    /// One byte for each piece, as far as any is done.
    marks: Vec<u8>,
    pieces_left: AtomicUsize,
}

impl Download {
    /// It fails if the object has changed since it was listed.
    pub fn of(object: &Object, path: PathBuf) -> Self {
        Self {
            pin: Some(object.clone()),
            ..Self::unpinned(object.url.clone(), object.bytes, path)
        }
    }

    /// For content that the caller checks.
    pub(crate) fn unpinned(url: ObjectUrl, bytes: u64, path: PathBuf) -> Self {
        Self {
            url,
            bytes,
            pin: None,
            path,
        }
    }

    /// The name of the file that one in a folder of downloads is, or is to become.
    pub fn final_name(name: &str) -> &str {
        let stripped = [PARTIAL, PIECES].map(|suffix| name.strip_suffix(suffix));
        stripped.into_iter().flatten().next().unwrap_or(name)
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        let mut name = OsString::from(&self.path);
        name.push(suffix);
        name.into()
    }

    fn is_whole(&self) -> bool {
        (self.path.metadata()).is_ok_and(|found| found.len() == self.bytes)
    }

    fn marks(&self) -> Vec<u8> {
        match self.beside(PARTIAL).exists() {
            true => fs::read(self.beside(PIECES)).unwrap_or_default(),
            false => Vec::new(),
        }
    }

    fn finish(&self) -> io::Result<()> {
        fs::rename(self.beside(PARTIAL), &self.path)?;
        remove_if_there(&self.beside(PIECES))
    }

    fn changed(&self) -> BucketError {
        let problem = "it has changed or was deleted while it was read; wait until it is written, \
                       and try again";
        BucketError::new(ErrorKind::Changed, &self.url, problem)
    }
}

impl Open<'_> {
    fn bytes_left(&self) -> u64 {
        let marked = self.marks.iter().filter(|&&mark| mark != 0).count() as u64;
        self.download.bytes.saturating_sub(marked * PIECE_BYTES)
    }
}

pub(crate) fn remove_if_there(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(()),
    }
}

fn open_to_write(path: &Path) -> io::Result<File> {
    (File::options().create(true).write(true).truncate(false)).open(path)
}

impl Bucket {
    /// Fetches some bytes of an object to the same place in a file.
    pub fn fetch_range(&self, object: &Object, range: Range<u64>, path: &Path) -> Result<()> {
        let file = open_to_write(path).map_err(BucketError::disk(&object.url, path))?;
        self.copy_whole_range(&Download::of(object, path.into()), &file, range)
    }

    /// Fetches what is not there yet. `url` names them all. With `check_disk`, it first refuses what
    /// cannot fit, and gives that text as the remedy.
    pub fn download(
        &self,
        url: &ObjectUrl,
        downloads: &[Download],
        check_disk: Option<&str>,
    ) -> Result<()> {
        let mut paths = HashSet::new();
        let open = (downloads.iter()).filter(|of| paths.insert(&of.path) && !of.is_whole());
        let open = Vec::from_iter(open.map(|download| Open {
            download,
            marks: download.marks(),
            pieces_left: 0.into(),
        }));
        let Some(folder) = open.first().and_then(|first| first.download.path.parent()) else {
            return Ok(());
        };
        let needed = (open.iter()).fold(0, |sum: u64, of| sum.saturating_add(of.bytes_left()));
        if let Some(remedy) = check_disk {
            let free = fs4::available_space(folder).map_err(BucketError::disk(url, folder))?;
            if needed > free {
                let (needed, free) = (size(needed), size(free));
                let problem = format!(
                    "its copy needs {needed} more in {folder:?}, where {free} are free; make room, \
                     or {remedy}"
                );
                return Err(BucketError::new(ErrorKind::Disk, url, problem));
            }
        }

        let mut jobs = Vec::new();
        for file in &open {
            let (download, before) = (file.download, jobs.len());
            let failed = BucketError::disk(&download.url, &download.path);
            if file.marks.is_empty() {
                remove_if_there(&download.beside(PIECES)).map_err(&failed)?;
                remove_if_there(&download.beside(PARTIAL)).map_err(&failed)?;
            }
            let is_open = |index: &usize| file.marks.get(*index).is_none_or(|&mark| mark == 0);
            let all = pieces(download.bytes, PIECE_BYTES).enumerate();
            jobs.extend((all.filter(|(index, _)| is_open(index))).map(|piece| (file, piece)));
            file.pieces_left.fetch_add(jobs.len() - before, AcqRel);
            if jobs.len() == before {
                download.finish().map_err(failed)?;
            }
        }
        let progress = Progress::start("downloading", url, needed);
        let fetch = |(file, (index, range)): (&Open, (usize, Range<u64>))| {
            self.fetch_piece(file, index, range.clone())?;
            progress.advance(range.end - range.start);
            Ok(())
        };
        in_parallel(url, jobs, fetch).map(drop)
    }

    fn fetch_piece(&self, open: &Open, index: usize, range: Range<u64>) -> Result<()> {
        let download = open.download;
        let failed = BucketError::disk(&download.url, &download.path);
        let file = open_to_write(&download.beside(PARTIAL)).map_err(&failed)?;
        self.copy_whole_range(download, &file, range)?;
        file.sync_data().map_err(&failed)?;
        // A store's watch takes the close of a writer for a sign of damage.
        drop(file);
        if download.bytes > PIECE_BYTES {
            (open_to_write(&download.beside(PIECES)))
                .and_then(|marks| marks.write_all_at(&[1], index as u64))
                .map_err(&failed)?;
        }
        match open.pieces_left.fetch_sub(1, AcqRel) {
            1 => download.finish().map_err(failed),
            _ => Ok(()),
        }
    }

    /// An attempt that has brought some bytes does not count as failed.
    fn copy_whole_range(
        &self,
        download: &Download,
        file: &File,
        mut range: Range<u64>,
    ) -> Result<()> {
        loop {
            let start = range.start;
            match retrying(|| self.copy_range(download, file, &mut range)) {
                Err(error) if error.kind == ErrorKind::Interrupted && range.start > start => {}
                Err(BucketError {
                    kind: ErrorKind::Changed | ErrorKind::NotFound,
                    ..
                }) if download.pin.is_some() => return Err(download.changed()),
                outcome => return outcome,
            }
        }
    }

    /// Moves the start of `range` past what it has written, also where it fails.
    fn copy_range(&self, download: &Download, file: &File, range: &mut Range<u64>) -> Result<()> {
        let (url, pin) = (&download.url, download.pin.as_ref());
        let is_all = *range == (0..download.bytes);
        if range.is_empty() && !is_all {
            return Ok(());
        }
        let options = GetOptions::new()
            .with_range((!is_all).then(|| range.clone()))
            .with_if_match(pin.and_then(|object| object.e_tag.clone()));
        let reply = self.wait(url, self.client().get_opts(&url.key, options))?;
        // A server may ignore the condition.
        let found = Object::new(url, reply.meta.clone());
        if pin.is_some_and(|object| object.identity() != found.identity()) {
            return Err(download.changed());
        }
        if found.bytes != download.bytes {
            let problem = format!("it has {} bytes, not {}", found.bytes, download.bytes);
            return Err(BucketError::new(ErrorKind::Damaged, url, problem));
        }
        let (mut body, mut buffer) = (reply.into_stream(), Vec::new());
        loop {
            let filling = async {
                while buffer.len() < WRITE_BYTES {
                    match body.try_next().await? {
                        Some(bytes) => buffer.extend_from_slice(&bytes),
                        None => return Ok(true),
                    }
                }
                Ok(false)
            };
            let has_ended = self.wait(url, filling);
            buffer.truncate((range.end - range.start) as usize);
            (file.write_all_at(&buffer, range.start))
                .map_err(BucketError::disk(url, &download.path))?;
            range.start += buffer.len() as u64;
            buffer.clear();
            match has_ended? {
                true if range.is_empty() => return Ok(()),
                true => {
                    let problem = "the server has ended its reply early";
                    return Err(BucketError::new(ErrorKind::Interrupted, url, problem));
                }
                false => {}
            }
        }
    }
}
