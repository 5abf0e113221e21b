//! Buffered writing and reading that hold no file open, since a task has thousands at once.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hopfeed_store::prefetch;

use super::Disk;
use crate::{BuildError, Result};

pub struct Sink<'a> {
    disk: &'a Disk,
    path: PathBuf,
    /// Where the buffer belongs in the file.
    offset: u64,
    buffer: Vec<u8>,
    /// How full the buffer may get. Zero until it is first needed.
    room: usize,
    capacity: usize,
}

impl<'a> Sink<'a> {
    pub fn new(disk: &'a Disk, path: PathBuf, offset: u64, capacity: usize) -> Self {
        Self {
            disk,
            path,
            offset,
            buffer: Vec::new(),
            room: 0,
            capacity,
        }
    }

    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        if self.buffer.len() + bytes.len() > self.room {
            return self.spill(bytes);
        }
        // The processor cannot follow hundreds of buffers that are filled at once.
        prefetch(self.buffer.as_ptr().wrapping_add(self.buffer.len() + 128));
        // The usual records are copied inline, which a length known only at run time prevents.
        match bytes.len() {
            8 => self.buffer.extend_from_slice(&bytes[..8]),
            12 => self.buffer.extend_from_slice(&bytes[..12]),
            _ => self.buffer.extend_from_slice(bytes),
        }
        Ok(())
    }

    /// Writes end at multiples of the capacity, so that the page cache can use huge pages.
    #[cold]
    fn spill(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.buffer.len() == self.room {
                self.flush()?;
                self.room = self.capacity - (self.offset % self.capacity as u64) as usize;
                self.buffer.reserve_exact(self.capacity);
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.room - self.buffer.len()));
            self.buffer.extend_from_slice(now);
            bytes = later;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if !self.buffer.is_empty() {
            self.disk.write_at(&self.path, self.offset, &self.buffer)?;
            self.offset += self.buffer.len() as u64;
            self.buffer.clear();
        }
        Ok(())
    }

    /// A sink that was given nothing leaves no file.
    pub fn finish(mut self) -> Result<()> {
        self.flush()
    }
}

/// The length of a file that a [`Sink`] wrote.
pub fn written_bytes(path: &Path) -> Result<u64> {
    // Without the `open`, NFS could give a length from before another machine wrote.
    match File::open(path).and_then(|file| file.metadata()) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(0),
        found => Ok(found.map_err(BuildError::reading(path))?.len()),
    }
}

pub fn read_at(path: &Path, offset: u64, out: &mut [u8]) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let read = File::open(path).and_then(|file| file.read_exact_at(out, offset));
    read.map_err(BuildError::reading(path))
}

pub struct Cursor {
    path: PathBuf,
    unread: Range<u64>,
    buffer: Vec<u8>,
    at: usize,
    capacity: usize,
}

impl Cursor {
    pub fn new(path: PathBuf, bytes: Range<u64>, capacity: usize) -> Self {
        Self {
            path,
            unread: bytes,
            buffer: Vec::new(),
            at: 0,
            capacity,
        }
    }

    pub fn whole(path: PathBuf, capacity: usize) -> Result<Self> {
        let bytes = written_bytes(&path)?;
        Ok(Self::new(path, 0..bytes, capacity))
    }

    #[inline]
    pub fn remaining(&self) -> u64 {
        self.unread.end - self.unread.start + (self.buffer.len() - self.at) as u64
    }

    #[inline(always)]
    pub fn take(&mut self, count: usize) -> Result<&[u8]> {
        if self.buffer.len() - self.at < count {
            self.refill(count)?;
        }
        self.at += count;
        Ok(&self.buffer[self.at - count..self.at])
    }

    #[inline(always)]
    pub fn value<T: bytemuck::AnyBitPattern>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// The end of what was taken last.
    #[inline(always)]
    pub fn last(&self, count: usize) -> &[u8] {
        &self.buffer[self.at - count..self.at]
    }

    /// About a buffer of whole records, or `None` at the end.
    pub fn records(&mut self, width: usize) -> Result<Option<&[u8]>> {
        let bytes = ((self.capacity / width).max(1) * width) as u64;
        match bytes.min(self.remaining()) {
            0 => Ok(None),
            bytes => self.take(bytes as usize).map(Some),
        }
    }

    #[cold]
    fn refill(&mut self, needed: usize) -> Result<()> {
        if self.remaining() < needed as u64 {
            return Err(BuildError::ScratchLost);
        }
        let kept = self.buffer.len() - self.at;
        self.buffer.copy_within(self.at.., 0);
        // A reader of whole buffers asks for no more than it takes, so nothing is ever moved.
        let wanted = if needed > self.capacity / 2 {
            needed
        } else {
            self.capacity
        };
        let filled = self.remaining().min(wanted as u64) as usize;
        (self.buffer).reserve_exact(filled.saturating_sub(self.buffer.len()));
        self.buffer.resize(filled, 0);
        read_at(&self.path, self.unread.start, &mut self.buffer[kept..])?;
        self.unread.start += (filled - kept) as u64;
        self.at = 0;
        Ok(())
    }
}
