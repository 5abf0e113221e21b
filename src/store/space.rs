//! Room for rows that a server makes while it runs: in its own memory, or in scratch files.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;
use memmap2::MmapMut;

use super::mapped::{map_memory, map_scratch};

#[derive(Debug)]
pub struct Space {
    pub limit: u64,
    used: AtomicU64,
    /// `None` for memory.
    folder: Option<PathBuf>,
    /// Up to this much is expected in the page cache.
    pub resident_bytes: u64,
}

/// A part of a space, which is given back on drop.
#[derive(Debug)]
pub struct Allotment {
    space: Arc<Space>,
    bytes: u64,
    /// Whether it will mostly not be in the page cache.
    pub is_paged_out: bool,
}

/// Memory that takes up a whole allotment.
#[derive(Debug)]
pub struct Allotted {
    memory: MmapMut,
    _allotment: Allotment,
}

impl Space {
    pub fn memory(limit: u64) -> Arc<Self> {
        Self::new(limit, None, u64::MAX)
    }

    pub fn scratch(folder: PathBuf, limit: u64, resident_bytes: u64) -> Arc<Self> {
        Self::new(limit, Some(folder), resident_bytes)
    }

    fn new(limit: u64, folder: Option<PathBuf>, resident_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: 0.into(),
            folder,
            resident_bytes,
        })
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn free(&self) -> u64 {
        self.limit - self.used()
    }

    pub fn allot(self: &Arc<Self>, bytes: u64) -> Option<Allotment> {
        let with_these = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        let before = self.used.fetch_update(Relaxed, Relaxed, with_these).ok()?;
        Some(Allotment {
            space: self.clone(),
            bytes,
            is_paged_out: before + bytes > self.resident_bytes,
        })
    }
}

impl Allotment {
    pub fn is_scratch(&self) -> bool {
        self.space.folder.is_some()
    }

    /// The caller sees to it that all its mappings fit the allotment, and end before it.
    pub fn zeros(&self, bytes: u64) -> io::Result<MmapMut> {
        match &self.space.folder {
            Some(folder) if bytes > 0 => map_scratch(folder, bytes),
            _ => map_memory(bytes),
        }
    }
}

impl Allotted {
    pub fn zeros(allotment: Allotment) -> io::Result<Self> {
        Ok(Self {
            memory: allotment.zeros(allotment.bytes)?,
            _allotment: allotment,
        })
    }

    pub fn items<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory)
    }

    pub fn items_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        self.space.used.fetch_sub(self.bytes, Relaxed);
    }
}
