//! Equal-sized rows, cut into one mapped file a partition.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{Advice, Mmap, MmapMut};

use super::StoreError;
use super::error::require;
use super::manifest::FileEntry;
use super::mapped::{Mapping, map_nothing};
use super::opening::Opening;
use super::{Owners, RowsName, Sharding};

/// Rows whose addresses are worked out, or whose pages are asked for, at a time.
pub const ROWS_PER_BLOCK: usize = 4096;
/// Rows this close are asked for in one call. On no system is a page smaller.
const PAGE_BYTES: usize = 4096;

/// Where each partition starts, and where the last one ends.
#[derive(Clone, Debug)]
pub struct Bounds(Vec<u64>);

impl FromIterator<u64> for Bounds {
    fn from_iter<Starts: IntoIterator<Item = u64>>(starts: Starts) -> Self {
        Self(starts.into_iter().collect())
    }
}

impl Bounds {
    pub(super) fn new(bounds: &[u64], partitions: usize) -> Result<Self, StoreError> {
        require(bounds.len() > 1 && bounds.len() - 1 == partitions, || {
            format!("{} bounds for {partitions} partitions", bounds.len())
        })?;
        require(bounds[0] == 0 && bounds.is_sorted(), || {
            "partition bounds do not ascend from 0".into()
        })?;
        Ok(Self(bounds.to_vec()))
    }

    pub fn total(&self) -> u64 {
        self.0[self.0.len() - 1]
    }

    #[inline(always)]
    pub fn start(&self, partition: usize) -> u64 {
        self.0[partition]
    }

    pub fn sizes(&self) -> impl ExactSizeIterator<Item = u64> {
        self.0.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The partition that holds `index`, and the index within it.
    #[inline(always)]
    pub fn locate(&self, index: u64) -> (usize, usize) {
        if self.0.len() == 2 {
            return (0, index as usize);
        }
        let partition = self.0[1..].partition_point(|&end| end <= index);
        (partition, (index - self.0[partition]) as usize)
    }
}

#[derive(Debug)]
pub struct Rows<Part = Mmap> {
    row_bytes: usize,
    bounds: Bounds,
    parts: Vec<Part>,
    is_on_disk: AtomicBool,
    /// `None` if all rows are here.
    sharding: Option<Sharding>,
}

impl Rows {
    pub(super) fn open(
        files: &[FileEntry],
        bounds: &Bounds,
        row_bytes: usize,
        (opening, name): (Opening, RowsName),
    ) -> Result<Self, StoreError> {
        Ok(Self {
            row_bytes,
            bounds: bounds.clone(),
            parts: opening.parts(files, bounds.sizes(), row_bytes)?,
            is_on_disk: AtomicBool::new(false),
            sharding: opening.sharding(bounds, name),
        })
    }

    /// Rows that are in no store, of which each shard has its own in memory.
    pub(super) fn sharded(
        (own, row_bytes): (Mmap, usize),
        owners: Owners,
        name: RowsName,
    ) -> io::Result<Self> {
        let (Range { start, end }, last) = (owners.own(), owners.shard.count - 1);
        Ok(Self {
            row_bytes,
            bounds: Bounds(vec![0, start, end, owners.range(last).end]),
            parts: vec![map_nothing()?, own, map_nothing()?],
            is_on_disk: AtomicBool::new(false),
            sharding: Some(Sharding { owners, name }),
        })
    }
}

impl Rows<MmapMut> {
    /// It is only for rows that are in no partition.
    pub(super) fn row_mut(&mut self, index: u64) -> &mut [u8] {
        &mut self.parts[0][index as usize * self.row_bytes..][..self.row_bytes]
    }
}

impl<Part: Mapping> Rows<Part> {
    /// Rows that are in no partition.
    pub(super) fn whole(memory: Part, row_bytes: usize) -> Self {
        Self {
            row_bytes,
            bounds: Bounds(vec![
                0,
                memory.len().checked_div(row_bytes).unwrap_or(0) as u64,
            ]),
            parts: vec![memory],
            is_on_disk: AtomicBool::new(false),
            sharding: None,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    pub fn count(&self) -> u64 {
        self.bounds.total()
    }

    pub fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    /// All rows of a partition that is here.
    pub fn part(&self, partition: usize) -> &[u8] {
        &self.parts[partition]
    }

    /// `None` if all rows are here.
    pub fn sharding(&self) -> Option<&Sharding> {
        self.sharding.as_ref()
    }

    pub fn owners(&self) -> Option<&Owners> {
        self.sharding().map(|sharding| &sharding.owners)
    }

    /// The rows that are here.
    pub fn held(&self) -> Range<u64> {
        self.owners().map_or(0..self.count(), Owners::own)
    }

    /// Consecutive rows, as a run for each partition.
    pub fn runs(&self, rows: Range<u64>) -> impl Iterator<Item = &[u8]> {
        self.bounds.0.windows(2).map(move |ends| {
            let first = ends[0].max(rows.start);
            self.run(first, ends[1].min(rows.end).saturating_sub(first))
        })
    }

    /// [`Rows::runs`], for reading them all. Rows on disk are otherwise read a page at a time.
    pub fn read_in_order(&self, rows: Range<u64>) -> impl Iterator<Item = &[u8]> {
        if self.is_on_disk() {
            self.start_reading(rows.clone());
        }
        self.runs(rows)
    }

    #[inline(always)]
    pub fn row(&self, index: u64) -> &[u8] {
        self.run(index, 1)
    }

    pub fn held_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.len() as u64).sum()
    }

    /// Whether they are mostly not in the page cache.
    pub fn is_on_disk(&self) -> bool {
        self.is_on_disk.load(Ordering::Relaxed)
    }

    /// For rows that will mostly not be in the page cache.
    pub(super) fn leave_on_disk(&self) {
        self.parts.iter().for_each(Part::read_single_pages);
        self.is_on_disk.store(true, Ordering::Relaxed);
    }

    /// The indices in blocks. Where the rows are on disk, all of a block's reads are started before
    /// it is handed out, since page faults would wait for one at a time.
    pub fn paged_in<'a, I: Copy + Into<u64>>(
        &'a self,
        indices: &'a [I],
    ) -> impl Iterator<Item = &'a [I]> {
        indices.chunks(ROWS_PER_BLOCK).inspect(|block| {
            if self.is_on_disk() {
                self.start_reading(block.iter().map(|&index| index.into()));
            }
        })
    }

    fn start_reading(&self, indices: impl Iterator<Item = u64>) {
        let width = self.row_bytes;
        let mut rows: Vec<_> = indices.map(|index| self.bounds.locate(index)).collect();
        rows.sort_unstable();
        let are_close = |left: &(usize, usize), right: &(usize, usize)| {
            left.0 == right.0 && (right.1 - left.1) * width <= PAGE_BYTES
        };
        for run in rows.chunk_by(are_close) {
            let ((partition, first), (_, last)) = (run[0], run[run.len() - 1]);
            self.parts[partition].hint(Advice::WillNeed, first * width..(last + 1) * width);
        }
    }

    /// `count` consecutive rows of one partition.
    #[inline(always)]
    pub fn run(&self, first: u64, count: u64) -> &[u8] {
        if count == 0 {
            return &[];
        }
        let (partition, local) = self.bounds.locate(first);
        &self.parts[partition][local * self.row_bytes..][..count as usize * self.row_bytes]
    }
}
