//! The in-edges of one edge type, in compressed sparse columns.
//!
//! An edge's **position** counts through all edges by (target, time if any, source, id), across
//! partitions. Its source and id lie side by side, so a drawn edge costs one cache miss, not two.
//! An id that follows from the source or the position is not stored.
//!
//! Positions count appended edges too. A **stored** position or span is one in the partitions' files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::appended::Found;
use super::error::require;
use super::manifest::EdgeTypeEntry;
use super::offsets::Offsets;
use super::opening::Opening;
use super::{
    Bounds, Dtype, EdgeOwners, HeldEdges, IdLayout, Insertions, NodeType, Owners, Rows, RowsName,
    StoreError, read_scattered,
};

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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub first: u64,
    pub degree: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub source: u32,
    pub id: u64,
}

#[derive(Clone, Debug)]
pub struct Adjacency {
    pub(super) offsets: Arc<Offsets>,
    records: Arc<Rows>,
    /// The lowest first.
    layers: Vec<Arc<Insertions>>,
    num_targets: u32,
    id_layout: IdLayout,
    id_dtype: Dtype,
    owners: Option<Owners>,
    position_owners: Option<Owners>,
}

/// Records that lie together, and how to read their ids.
#[derive(Clone, Copy)]
struct Run<'a> {
    words: &'a [u32],
    stride: usize,
    layout: IdLayout,
    /// The stored position of the first.
    position: u64,
    /// What its records' ids count from.
    first_id: u64,
}

impl Run<'_> {
    #[inline(always)]
    fn edge(&self, rank: usize) -> Edge {
        let record = &self.words[rank * self.stride..][..self.stride];
        let edge = self.layout.edge(record, self.position + rank as u64);
        Edge {
            id: edge.id + self.first_id,
            ..edge
        }
    }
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
            offsets: Offsets::open(entry, targets, &positions, opening)?.into(),
            records: Rows::open(
                &entry.edges,
                &positions,
                entry.record_bytes(),
                (opening, name),
            )?
            .into(),
            layers: Vec::new(),
            num_targets: targets.total() as u32,
            position_owners: opening.owners(&positions),
            id_layout: entry.id_layout,
            id_dtype,
            owners: opening.owners(targets),
        })
    }

    pub(super) fn derived(
        entry: &EdgeTypeEntry,
        held: &HeldEdges,
        owners: Option<EdgeOwners>,
    ) -> Self {
        let name = RowsName {
            owner: entry.name(),
            column: None,
            copy: None,
        };
        let offsets = Offsets::derived(held.offsets.clone(), owners.as_ref());
        let (owners, position_owners) = owners.map(|of| (of.targets, of.positions)).unzip();
        let records = (held.records.clone(), entry.record_bytes());
        Self {
            num_targets: offsets.targets.total() as u32,
            offsets: offsets.into(),
            records: Rows::in_memory(records, position_owners.as_ref(), name).into(),
            layers: Vec::new(),
            id_layout: entry.id_layout,
            id_dtype: entry.id_dtype,
            owners,
            position_owners,
        }
    }

    pub(super) fn grow_to(&mut self, targets: &NodeType) {
        self.num_targets = targets.count;
        self.owners = self.owners.take().and(targets.owners.clone());
    }

    pub(super) fn insert(&mut self, edges: Arc<Insertions>, shifted: impl Fn(&Owners) -> Owners) {
        self.position_owners = self.position_owners.as_ref().map(shifted);
        self.layers.push(edges);
    }

    pub fn layers(&self) -> &[Arc<Insertions>] {
        &self.layers
    }

    /// The owners of the positions. `None` if all in-edges are here.
    pub fn position_owners(&self) -> Option<&Owners> {
        self.position_owners.as_ref()
    }

    pub fn held_positions(&self) -> Range<u64> {
        (self.position_owners()).map_or(0..self.num_edges(), Owners::own)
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
        self.num_targets
    }

    pub fn num_edges(&self) -> u64 {
        self.records.count() + self.layers.iter().map(|of| of.count()).sum::<u64>()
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

    /// One row for each stored position: the source, then the id if that is stored.
    pub fn records(&self) -> &Rows {
        &self.records
    }

    #[inline]
    pub fn stored_span(&self, target: u32) -> Span {
        match u64::from(target) < self.offsets.targets.total() {
            true => self.offsets.span(target),
            false => Span {
                first: self.records.count(),
                degree: 0,
            },
        }
    }

    #[inline]
    pub fn span(&self, target: u32) -> Span {
        let layers = self.layers.iter();
        layers.fold(self.stored_span(target), |span, layer| {
            layer.span_over(target, span)
        })
    }

    /// [`Adjacency::span`] for many nodes, with their cache misses overlapped.
    pub fn find_spans(&self, targets: &[u32], spans: &mut [Span]) {
        let count = self.offsets.targets.total() as u32;
        if count == self.num_targets {
            self.offsets.find_spans(targets, spans);
        } else {
            self.offsets.find_any_spans(targets, spans);
        }
        for layer in &self.layers {
            layer.lift_spans(targets, spans);
        }
    }

    /// What is left of a span without its appended edges.
    #[inline(always)]
    pub fn without_layers(&self, span: Span) -> Span {
        (self.layers.iter().rev()).fold(span, |span, layer| layer.split(span).1)
    }

    /// That of the first stored edge from this position on.
    pub fn stored_position(&self, first: u64) -> u64 {
        self.without_layers(Span { first, degree: 0 }).first
    }

    /// A span's records as 32-bit words, unless some of its edges are appended. Each is the source,
    /// and then any id with its low word first.
    #[inline(always)]
    pub fn record_words(&self, span: Span) -> Option<&[u32]> {
        let stored = self.without_layers(span);
        (stored.degree == span.degree).then(|| self.stored_words(stored))
    }

    /// The same for a stored span.
    #[inline(always)]
    pub fn stored_words(&self, span: Span) -> &[u32] {
        self.stored_run(span.first, span.degree).words
    }

    #[inline(always)]
    fn stored_run(&self, position: u64, count: u64) -> Run<'_> {
        Run {
            words: match self.records.stored_run(position, count) {
                [] => &[],
                bytes => bytemuck::cast_slice(bytes),
            },
            stride: self.records.row_bytes() / 4,
            layout: self.id_layout,
            position,
            first_id: 0,
        }
    }

    /// Looks through the layers for up to `most` edges of one target that lie together.
    #[inline(always)]
    fn find(&self, mut position: u64, mut most: u64) -> (Found<Run<'_>>, u64) {
        for layer in self.layers.iter().rev() {
            let (found, count) = layer.find(position);
            most = most.min(count);
            match found {
                Found::Beneath(beneath) => position = beneath,
                Found::Here(edge) => {
                    let run = Run {
                        words: layer.records[edge as usize..][..most as usize].as_flattened(),
                        stride: 2,
                        layout: IdLayout::Stored,
                        position: 0,
                        first_id: layer.first_id,
                    };
                    return (Found::Here(run), most);
                }
            }
        }
        (Found::Beneath(position), most)
    }

    #[inline(always)]
    fn first_run(&self, position: u64, most: u64) -> (Run<'_>, u64) {
        match self.find(position, most) {
            (Found::Here(run), count) => (run, count),
            (Found::Beneath(stored), count) => (self.stored_run(stored, count), count),
        }
    }

    #[inline(always)]
    pub fn edge(&self, position: u64) -> Edge {
        self.first_run(position, 1).0.edge(0)
    }

    /// The edge if it is an appended one, which every shard has, and else its stored position.
    pub fn appended_edge(&self, position: u64) -> Result<Edge, u64> {
        match self.find(position, 1).0 {
            Found::Here(run) => Ok(run.edge(0)),
            Found::Beneath(stored) => Err(stored),
        }
    }

    /// Hands `take` each index of the list with its edge. The cache misses overlap.
    #[inline(always)]
    pub fn read_edges(&self, positions: &[u64], mut take: impl FnMut(usize, Edge)) {
        let runs = Vec::from_iter(positions.iter().map(|&at| self.first_run(at, 1).0));
        let records = Vec::from_iter(runs.iter().map(|run| &run.words[0]));
        read_scattered(&records, runs.iter().enumerate(), |_, (index, run)| {
            take(index, run.edge(0));
        });
    }

    /// The source and the target of the edge at a position.
    pub fn ends(&self, position: u64) -> (u32, u32) {
        let (source, mut position) = (self.edge(position).source, position);
        for layer in self.layers.iter().rev() {
            match layer.find(position).0 {
                Found::Here(edge) => return (source, layer.target_of(edge)),
                Found::Beneath(beneath) => position = beneath,
            }
        }
        (source, self.offsets.target_at(position))
    }

    /// For a span within one target's.
    #[inline]
    pub fn edges(&self, mut span: Span) -> impl Iterator<Item = Edge> + Send {
        let (mut run, mut ranks) = (self.stored_run(0, 0), 0..0);
        std::iter::from_fn(move || {
            if ranks.is_empty() && span.degree > 0 {
                let count;
                (run, count) = self.first_run(span.first, span.degree);
                (ranks, span) = (0..count as usize, span.last(span.degree - count));
            }
            ranks.next().map(|rank| run.edge(rank))
        })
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
