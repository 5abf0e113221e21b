//! Memory mapping and prefetching.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use memmap2::{Advice, Mmap, MmapMut, MmapOptions};

use super::manifest::FileEntry;
use super::{Allotted, StoreError, locked};

/// Mapped memory, writable or not.
pub trait Mapping: Deref<Target = [u8]> + Sync {
    /// A kernel may decline advice, and nothing depends on it.
    fn hint(&self, advice: Advice, bytes: Range<usize>);

    /// With small pages nearly every random read misses the TLB.
    fn use_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        self.hint(Advice::HugePage, 0..self.len());
    }

    /// Stops a fault from reading more than its own page, which would push out wanted pages.
    fn read_single_pages(&self) {
        #[cfg(target_os = "linux")]
        self.hint(Advice::NoHugePage, 0..self.len());
        self.hint(Advice::Random, 0..self.len());
    }
}

impl Mapping for Mmap {
    fn hint(&self, advice: Advice, bytes: Range<usize>) {
        let _ = self.advise_range(advice, bytes.start, bytes.len());
    }
}

impl Mapping for MmapMut {
    fn hint(&self, advice: Advice, bytes: Range<usize>) {
        let _ = self.advise_range(advice, bytes.start, bytes.len());
    }
}

/// Read-only bytes of a file or of memory, or a part of them. Clones share the bytes.
#[derive(Clone, Debug)]
pub struct Mapped {
    owner: Arc<Owner>,
    /// Within the owner's. It is kept here, since every row's address starts from it.
    bytes: *const [u8],
}

#[derive(Debug)]
enum Owner {
    Map(Mmap),
    /// They are words, so that values of any dtype are aligned.
    Words(Vec<u64>),
    Allotted(Allotted),
}

// SAFETY: the bytes are never written, and `owner` keeps them in place.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    fn all_of(owner: Arc<Owner>) -> Self {
        let bytes: *const [u8] = match &*owner {
            Owner::Map(map) => &map[..],
            Owner::Words(words) => bytemuck::cast_slice(words),
            Owner::Allotted(memory) => memory.items(),
        };
        Self { owner, bytes }
    }

    pub fn slice(&self, bytes: Range<usize>) -> Self {
        Self {
            owner: self.owner.clone(),
            bytes: &self[bytes],
        }
    }
}

impl From<Mmap> for Mapped {
    fn from(map: Mmap) -> Self {
        Self::all_of(Arc::new(Owner::Map(map)))
    }
}

impl From<Vec<u64>> for Mapped {
    fn from(words: Vec<u64>) -> Self {
        Self::all_of(Arc::new(Owner::Words(words)))
    }
}

impl From<Allotted> for Mapped {
    fn from(memory: Allotted) -> Self {
        Self::all_of(Arc::new(Owner::Allotted(memory)))
    }
}

impl From<&[u8]> for Mapped {
    fn from(bytes: &[u8]) -> Self {
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self::from(words).slice(0..bytes.len())
    }
}

impl Deref for Mapped {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: `owner` keeps the bytes for as long as `self` lives.
        unsafe { &*self.bytes }
    }
}

impl Mapping for Mapped {
    fn hint(&self, advice: Advice, bytes: Range<usize>) {
        if let Owner::Map(map) = &*self.owner {
            let offset = self.as_ptr().addr() - map.as_ptr().addr();
            map.hint(advice, offset + bytes.start..offset + bytes.end);
        }
    }
}

pub fn map_memory(bytes: u64) -> io::Result<MmapMut> {
    MmapMut::map_anon(bytes as usize).inspect(Mapping::use_huge_pages)
}

pub(super) fn nothing() -> Mapped {
    Vec::<u64>::new().into()
}

/// Zeros in a file without a name, which is gone with the mapping or the process.
pub(super) fn map_scratch(folder: &Path, bytes: u64) -> io::Result<MmapMut> {
    let file = tempfile::tempfile_in(folder)?;
    // A write to a hole would kill the process if the disk were full by then.
    fs4::FileExt::allocate(&file, bytes)?;
    // SAFETY: the file has no name and this is its only mapping, so nobody else can change it.
    unsafe { MmapMut::map_mut(&file) }
}

/// Maps a whole file read-only.
pub fn map_file(path: &Path) -> io::Result<Mmap> {
    let file = File::open(path)?;
    // SAFETY: a mapping is sound while nobody changes the file. A store's files are never
    // rewritten once published, and a build's inputs must be left alone while it runs.
    unsafe { Mmap::map(&file) }
}

/// Maps some bytes of a file read-only.
pub(super) fn map_window(file: &File, bytes: Range<u64>) -> io::Result<Mmap> {
    let mut window = MmapOptions::new();
    window
        .offset(bytes.start)
        .len((bytes.end - bytes.start) as usize);
    // SAFETY: as in `map_file`.
    unsafe { window.map(file) }.inspect(Mapping::use_huge_pages)
}

/// Maps one file of the store in `folder`, for random access.
///
/// The versions of a store share most files, and so they share those mappings. A new version then
/// takes no more address space, and finds its pages in the page table.
pub(super) fn map_entry(folder: &Path, entry: &FileEntry) -> Result<Mapped, StoreError> {
    /// A mapping keeps its file, so no other can have the same device and inode meanwhile.
    static MAPPED: Mutex<BTreeMap<[u64; 3], Weak<Owner>>> = Mutex::new(BTreeMap::new());
    let path = entry.path_in(folder)?;
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::OutOfMemory => StoreError::CannotMap { path: path.clone() },
        _ => StoreError::reading(&path)(cause),
    };
    let file = File::open(&path).map_err(failed)?;
    let about = file.metadata().map_err(failed)?;
    entry.require_size(&path, about.len())?;
    let (key, mut all) = ([about.dev(), about.ino(), about.len()], locked(&MAPPED));
    if let Some(owner) = all.get(&key).and_then(Weak::upgrade) {
        return Ok(Mapped::all_of(owner));
    }
    let mapped = Mapped::from(map_window(&file, 0..about.len()).map_err(failed)?);
    if all.len().is_multiple_of(256) {
        all.retain(|_, owner| owner.strong_count() > 0);
    }
    all.insert(key, Arc::downgrade(&mapped.owner));
    Ok(mapped)
}

/// Hands `read` each scattered item with its place in `out`, prefetching those to come.
///
/// A read that misses the TLB fills the processor's window until its page walk ends, so the fewer
/// instructions lie between reads, the more of them overlap. Hence the addresses are worked out
/// beforehand, and `read` should do little but copy.
#[inline(always)]
pub fn read_scattered<T: ?Sized, Place>(
    items: &[&T],
    out: impl IntoIterator<Item = Place>,
    mut read: impl FnMut(&T, Place),
) {
    const LOOKAHEAD: usize = 16;
    for (index, (item, place)) in items.iter().zip(out).enumerate() {
        if let Some(&later) = items.get(index + LOOKAHEAD) {
            prefetch(std::ptr::from_ref(later).cast::<u8>());
        }
        read(item, place);
    }
}

/// Starts loading the cache line of `value`, so that many misses are in flight at once.
#[inline(always)]
pub fn prefetch<T>(value: *const T) {
    prefetch_into::<true>(value.cast());
}

/// The same into the second-level cache, for a value that is read thousands of steps later.
#[inline(always)]
pub fn prefetch_early<T>(value: *const T) {
    prefetch_into::<false>(value.cast());
}

/// Starts loading all of `bytes` into the second-level cache, which takes more misses at once.
#[inline(always)]
pub fn prefetch_all(bytes: &[u8]) {
    let lines = bytes.iter().step_by(64).chain(bytes.last());
    lines.for_each(|byte| prefetch_into::<false>(byte));
}

#[inline(always)]
fn prefetch_into<const FIRST_LEVEL: bool>(value: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint that cannot fault, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match FIRST_LEVEL {
            true => _mm_prefetch::<_MM_HINT_T0>(value.cast()),
            false => _mm_prefetch::<_MM_HINT_T1>(value.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is a hint that cannot fault and changes no state.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{0}]",
            in(reg) value,
            options(nostack, readonly, preserves_flags)
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = value;
}
