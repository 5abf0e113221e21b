//! The in-edges of one edge type, in compressed sparse columns.
//!
//! An edge's **position** counts through all edges by (target, source, id), across partitions.
//! Its source and id lie side by side, so a drawn edge costs one cache miss rather than two.

use memmap2::Mmap;

use super::error::require;
use super::manifest::EdgeTypeEntry;
use super::rows::open_parts;
use super::{Bounds, Dtype, OpenFile, Rows, StoreError, prefetch};

/// The positions of one node's in-edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub first: u64,
    pub degree: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub source: u32,
    pub id: u64,
}

#[derive(Debug)]
pub struct Adjacency {
    targets: Bounds,
    offsets: Vec<Mmap>,
    records: Rows,
    id_dtype: Dtype,
}

impl Adjacency {
    pub(super) fn open(
        entry: &EdgeTypeEntry,
        targets: &Bounds,
        open: &mut OpenFile,
    ) -> Result<Self, StoreError> {
        let id_dtype = entry.id_dtype;
        require(matches!(id_dtype, Dtype::Uint32 | Dtype::Uint64), || {
            format!("edge ids cannot be {id_dtype}")
        })?;
        let positions = Bounds::new(&entry.bounds, targets.sizes().len())?;
        let offset_counts = targets.sizes().map(|nodes| nodes + 1);
        Ok(Self {
            targets: targets.clone(),
            offsets: open_parts(&entry.offsets, offset_counts, 8, open)?,
            records: Rows::open(&entry.edges, &positions, 4 + id_dtype.size(), open)?,
            id_dtype,
        })
    }

    pub fn num_targets(&self) -> u32 {
        self.targets.total() as u32
    }

    pub fn num_edges(&self) -> u64 {
        self.records.count()
    }

    pub fn id_dtype(&self) -> Dtype {
        self.id_dtype
    }

    /// One row for each position: the source, then the id.
    pub fn records(&self) -> &Rows {
        &self.records
    }

    /// A partition's offsets, counted from its own first position.
    #[inline(always)]
    pub(super) fn offsets(&self, partition: usize) -> &[u64] {
        bytemuck::cast_slice(&self.offsets[partition])
    }

    #[inline(always)]
    pub fn span(&self, target: u32) -> Span {
        let (partition, local) = self.targets.locate(target.into());
        let offsets = self.offsets(partition);
        let (start, end) = (offsets[local], offsets[local + 1]);
        Span {
            first: self.records.bounds().start(partition) + start,
            degree: end.checked_sub(start).expect("edge offsets ascend"),
        }
    }

    #[inline(always)]
    pub fn prefetch_span(&self, target: u32) {
        let (partition, local) = self.targets.locate(target.into());
        prefetch(self.offsets(partition).as_ptr().wrapping_add(local));
    }

    pub fn in_edges(&self, target: u32) -> impl Iterator<Item = Edge> {
        let Span { first, degree } = self.span(target);
        let records = self.records.run(first, degree);
        records
            .chunks_exact(self.records.row_bytes())
            .map(|record| {
                let word = |index: usize| {
                    (record.as_chunks().0.get(index)).map_or(0, |&bytes| u32::from_le_bytes(bytes))
                };
                Edge {
                    source: word(0),
                    id: u64::from(word(1)) | u64::from(word(2)) << 32,
                }
            })
    }
}
