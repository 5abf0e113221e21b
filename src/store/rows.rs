//! Equal-sized rows, cut into one mapped file a partition, with those of appends laid over them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memmap2::{Advice, MmapMut};

use super::StoreError;
use super::appended::{Found, Layer};
use super::error::require;
use super::manifest::FileEntry;
use super::mapped::{Mapped, Mapping, nothing};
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
pub struct Rows<Part = Mapped> {
    row_bytes: usize,
    /// Of the parts.
    bounds: Bounds,
    parts: Vec<Part>,
    /// The lowest first.
    layers: Vec<Arc<Layer>>,
    is_on_disk: AtomicBool,
    /// `None` if all rows are here.
    sharding: Option<Sharding>,
}

impl Clone for Rows {
    fn clone(&self) -> Self {
        Self {
            row_bytes: self.row_bytes,
            bounds: self.bounds.clone(),
            parts: self.parts.clone(),
            layers: self.layers.clone(),
            is_on_disk: self.is_on_disk().into(),
            sharding: self.sharding.clone(),
        }
    }
}

impl Rows {
    pub(super) fn open(
        files: &[FileEntry],
        bounds: &Bounds,
        row_bytes: usize,
        (opening, name): (Opening, RowsName),
    ) -> Result<Self, StoreError> {
        let parts = opening.parts(files, bounds.sizes(), row_bytes)?;
        Ok(Self {
            sharding: opening.sharding(bounds, name),
            ..Self::new(row_bytes, bounds.clone(), parts)
        })
    }

    /// Rows that are in no store, of which each shard has its own in memory.
    pub(super) fn sharded(
        (own, row_bytes): (Mapped, usize),
        owners: Owners,
        name: RowsName,
    ) -> Self {
        let bounds = owners.around_own();
        Self {
            sharding: Some(Sharding { owners, name }),
            ..Self::new(row_bytes, bounds, vec![nothing(), own, nothing()])
        }
    }

    /// [`Rows::sharded`] where there are owners, and else [`Rows::whole`].
    pub(super) fn in_memory(own: (Mapped, usize), owners: Option<&Owners>, name: RowsName) -> Self {
        match owners {
            Some(owners) => Self::sharded(own, owners.clone(), name),
            None => Self::whole(own.0, own.1),
        }
    }

    /// `owners` are those of the rows with the layer.
    pub(super) fn lay(&mut self, layer: Arc<Layer>, owners: Option<&Owners>) {
        self.layers.push(layer);
        if let (Some(sharding), Some(owners)) = (&mut self.sharding, owners) {
            sharding.owners = owners.clone();
        }
    }

    pub(super) fn layers(&self) -> &[Arc<Layer>] {
        &self.layers
    }
}

impl Rows<MmapMut> {
    /// It is only for rows that are in no partition.
    pub(super) fn row_mut(&mut self, index: u64) -> &mut [u8] {
        &mut self.parts[0][index as usize * self.row_bytes..][..self.row_bytes]
    }
}

impl<Part: Mapping> Rows<Part> {
    fn new(row_bytes: usize, bounds: Bounds, parts: Vec<Part>) -> Self {
        Self {
            row_bytes,
            bounds,
            parts,
            layers: Vec::new(),
            is_on_disk: AtomicBool::new(false),
            sharding: None,
        }
    }

    /// Rows that are in no partition.
    pub(super) fn whole(memory: Part, row_bytes: usize) -> Self {
        let count = memory.len().checked_div(row_bytes).unwrap_or(0) as u64;
        Self::new(row_bytes, Bounds(vec![0, count]), vec![memory])
    }

    pub fn has_layers(&self) -> bool {
        !self.layers.is_empty()
    }

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    pub fn count(&self) -> u64 {
        self.bounds.total() + self.layers.iter().map(|of| of.num_added()).sum::<u64>()
    }

    /// Of the rows in the partitions' files.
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

    /// Consecutive rows, as the runs in which they lie.
    #[inline(always)]
    pub fn runs(&self, mut rows: Range<u64>) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || {
            let (run, count) = (!rows.is_empty()).then(|| self.first_run(rows.clone()))?;
            rows.start += count;
            Some(run)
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
        if self.layers.is_empty() {
            return self.stored_run(index, 1);
        }
        match self.find(index).0 {
            Found::Here(rows) => &rows[..self.row_bytes],
            Found::Beneath(index) => self.stored_run(index, 1),
        }
    }

    /// Looks through the layers. It also says how many rows from there on lie together in them.
    #[inline(always)]
    fn find(&self, mut index: u64) -> (Found<&[u8]>, u64) {
        let mut most = u64::MAX;
        for layer in self.layers.iter().rev() {
            let (found, count) = layer.find(index);
            most = most.min(count);
            match found {
                Found::Here(_) => return (found, most),
                Found::Beneath(beneath) => index = beneath,
            }
        }
        (Found::Beneath(index), most)
    }

    /// [`Rows::row`] for many. Whether a row is an appended one is a coin toss, so the usual case of
    /// one layer over nodes takes all for stored ones, and then corrects the others.
    #[inline(always)]
    pub fn list_rows<'a, I: Copy + Into<u64>>(&'a self, indices: &[I], out: &mut Vec<&'a [u8]>) {
        let only = self
            .layers
            .first()
            .filter(|_| self.layers.len() == 1 && self.sharding.is_none());
        let Some((layer, first)) = only.and_then(|layer| Some((&**layer, layer.follows()?))) else {
            return out.extend(indices.iter().map(|&index| self.row(index.into())));
        };
        let (start, maybe_replaced) = (out.len(), layer.maybe_replaced(indices));
        for indices in indices.chunks(256) {
            let (start, mut places, mut count) = (out.len(), [0u8; 256], 0);
            out.extend(
                indices
                    .iter()
                    .map(|&index| self.stored_run(index.into().min(first - 1), 1)),
            );
            for (place, &index) in indices.iter().enumerate() {
                places[count % 256] = place as u8;
                count += usize::from(index.into() >= first);
            }
            for place in places[..count].iter().map(|&place| usize::from(place)) {
                out[start + place] = layer.added_row(indices[place].into() - first);
            }
        }
        for place in maybe_replaced {
            out[start + place] = self.row(indices[place].into());
        }
    }

    /// Whether no append or request has given or replaced the row.
    #[inline(always)]
    pub fn is_stored(&self, index: u64) -> bool {
        matches!(self.find(index).0, Found::Beneath(_))
    }

    /// The first rows of a range that lie together, and their count.
    fn first_run(&self, rows: Range<u64>) -> (&[u8], u64) {
        let (found, most) = self.find(rows.start);
        let count = most.min(rows.end - rows.start);
        match found {
            Found::Here(rows) => (&rows[..count as usize * self.row_bytes], count),
            Found::Beneath(first) => {
                let count = count.min(self.bounds.start(self.bounds.locate(first).0 + 1) - first);
                (self.stored_run(first, count), count)
            }
        }
    }

    /// Consecutive rows one by one. They must have some bytes.
    #[inline(always)]
    pub fn each(&self, first: u64, count: u64) -> impl Iterator<Item = &[u8]> {
        (self.runs(first..first + count)).flat_map(|run| run.chunks_exact(self.row_bytes))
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
        let stored = |index| match self.find(index).0 {
            Found::Beneath(index) => Some(self.bounds.locate(index)),
            Found::Here(_) => None,
        };
        let mut rows: Vec<_> = indices.filter_map(stored).collect();
        rows.sort_unstable();
        let are_close = |left: &(usize, usize), right: &(usize, usize)| {
            left.0 == right.0 && (right.1 - left.1) * width <= PAGE_BYTES
        };
        for run in rows.chunk_by(are_close) {
            let ((partition, first), (_, last)) = (run[0], run[run.len() - 1]);
            self.parts[partition].hint(Advice::WillNeed, first * width..(last + 1) * width);
        }
    }

    /// `count` consecutive rows of one partition, unless a layer parts them.
    #[inline(always)]
    pub fn run(&self, first: u64, count: u64) -> Option<&[u8]> {
        if self.layers.is_empty() || count == 0 {
            return Some(self.stored_run(first, count));
        }
        let (run, found) = self.first_run(first..first + count);
        (found == count).then_some(run)
    }

    /// The same in the partitions' files, whatever lies over them.
    #[inline(always)]
    pub fn stored_run(&self, first: u64, count: u64) -> &[u8] {
        if count == 0 {
            return &[];
        }
        let (partition, local) = self.bounds.locate(first);
        &self.parts[partition][local * self.row_bytes..][..count as usize * self.row_bytes]
    }
}
