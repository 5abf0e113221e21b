//! The in-edges of one edge type, in compressed sparse columns.
//!
//! An edge's **position** counts through all edges by (target, time if any, source, id), across
//! partitions. Its source and id lie side by side, so a drawn edge costs one cache miss, not two.
//! An id that follows from the source or the position is not stored.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::error::require;
use super::manifest::EdgeTypeEntry;
use super::offsets::Offsets;
use super::opening::Opening;
use super::{Bounds, Dtype, IdLayout, Owners, Rows, RowsName, StoreError};

const NODES_PER_ROUND: u32 = 1 << 14;
/// A page ends with the target at which it has this many edges.
const EDGES_PER_PAGE: u64 = 1 << 20;

/// The cancellation flag of work that nobody cancels.
pub static NEVER: AtomicBool = AtomicBool::new(false);

/// Part of a scan of a range of targets: what those before `end` have.
#[derive(Debug, Serialize, Deserialize)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub end: u32,
}

/// The positions of one node's in-edges, or of a run of them.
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
    pub(super) offsets: Offsets,
    records: Rows,
    id_layout: IdLayout,
    id_dtype: Dtype,
    owners: Option<Owners>,
}

impl Adjacency {
    pub(super) fn open(
        entry: &EdgeTypeEntry,
        targets: &Bounds,
        opening: Opening,
    ) -> Result<Self, StoreError> {
        let name = RowsName {
            owner: entry.name(),
            column: None,
            copy: None,
        };
        let id_dtype = entry.id_dtype;
        require(matches!(id_dtype, Dtype::Uint32 | Dtype::Uint64), || {
            format!("edge ids cannot be {id_dtype}")
        })?;
        let positions = Bounds::new(&entry.bounds, targets.sizes().len())?;
        Ok(Self {
            offsets: Offsets::open(entry, targets, &positions, opening)?,
            records: Rows::open(
                &entry.edges,
                &positions,
                entry.record_bytes(),
                (opening, name),
            )?,
            id_layout: entry.id_layout,
            id_dtype,
            owners: opening.owners(targets),
        })
    }

    /// The owners of the targets. `None` if all in-edges are here.
    pub fn owners(&self) -> Option<&Owners> {
        self.owners.as_ref()
    }

    /// The targets whose in-edges are here. The methods below are about these alone.
    pub fn held_targets(&self) -> Range<u32> {
        let held = (self.owners()).map_or(0..self.num_targets().into(), Owners::own);
        held.start as u32..held.end as u32
    }

    pub fn num_targets(&self) -> u32 {
        self.offsets.targets.total() as u32
    }

    pub fn num_edges(&self) -> u64 {
        self.records.count()
    }

    /// Rounded up.
    pub fn mean_degree(&self) -> u64 {
        self.num_edges().div_ceil(self.num_targets().max(1).into())
    }

    pub fn id_dtype(&self) -> Dtype {
        self.id_dtype
    }

    pub fn id_layout(&self) -> IdLayout {
        self.id_layout
    }

    /// One row for each position: the source, then the id if that is stored.
    pub fn records(&self) -> &Rows {
        &self.records
    }

    pub fn span(&self, target: u32) -> Span {
        self.offsets.span(target)
    }

    /// [`Adjacency::span`] for many nodes, with their cache misses overlapped.
    pub fn find_spans(&self, targets: &[u32], spans: &mut [Span]) {
        self.offsets.find_spans(targets, spans);
    }

    /// A node's records as 32-bit words: the source, then any id with its low word first.
    #[inline(always)]
    pub fn record_words(&self, span: Span) -> &[u32] {
        match self.records.run(span.first, span.degree) {
            [] => &[],
            bytes => bytemuck::cast_slice(bytes),
        }
    }

    pub fn record(&self, position: u64) -> &[u32] {
        bytemuck::cast_slice(self.records.row(position))
    }

    pub fn edge(&self, position: u64) -> Edge {
        self.id_layout.edge(self.record(position), position)
    }

    /// The source and the target of the edge at a position.
    pub fn ends(&self, position: u64) -> (u32, u32) {
        (self.record(position)[0], self.offsets.target_at(position))
    }

    #[inline]
    pub fn edges(&self, span: Span) -> impl Iterator<Item = Edge> + Send {
        let (words, layout) = (self.record_words(span), self.id_layout);
        (words.chunks_exact(self.records.row_bytes() / 4).enumerate())
            .map(move |(rank, record)| layout.edge(record, span.first + rank as u64))
    }

    pub fn in_edges(&self, target: u32) -> impl Iterator<Item = Edge> {
        self.edges(self.span(target))
    }

    /// Scans on the current pool, until cancelled. The results are in order.
    pub fn flat_map_targets<Items: IntoIterator<Item: Send>>(
        &self,
        targets: Range<u32>,
        cancelled: &AtomicBool,
        visit: impl Fn(u32, Span) -> Items + Sync,
    ) -> Vec<Items::Item> {
        let (end, mut all) = (targets.end, Vec::new());
        // Workers take up other streams' chunks only when they run dry, which they do between rounds.
        for first in targets.step_by(NODES_PER_ROUND as usize) {
            if cancelled.load(Ordering::Relaxed) {
                break;
            }
            let round = (first..first.saturating_add(NODES_PER_ROUND).min(end)).into_par_iter();
            all.par_extend(round.flat_map_iter(|target| visit(target, self.span(target))));
        }
        all
    }

    /// Scans only the first of the targets, so that the result has a bounded size.
    pub fn page<Items: IntoIterator<Item: Send>>(
        &self,
        targets: Range<u32>,
        visit: impl Fn(u32, Span) -> Items + Sync,
    ) -> Page<Items::Item> {
        let (mut end, mut edges) = (targets.start, 0);
        while end < targets.end && edges < EDGES_PER_PAGE {
            edges += self.span(end).degree;
            end += 1;
        }
        let items = self.flat_map_targets(targets.start..end, &NEVER, visit);
        Page { items, end }
    }
}

impl Span {
    pub fn last(self, count: u64) -> Self {
        let degree = count.min(self.degree);
        let first = self.first + self.degree - degree;
        Self { first, degree }
    }
}

impl Edge {
    /// The words of a record with a `u64` id. One with a `u32` id is the first two.
    #[inline(always)]
    pub fn to_words(self) -> [u32; 3] {
        [self.source, self.id as u32, (self.id >> 32) as u32]
    }
}

/// One word, or two with the low one first.
#[inline]
pub fn id_from_words(words: &[u32]) -> u64 {
    u64::from(words[0]) | u64::from(*words.get(1).unwrap_or(&0)) << 32
}
