//! The edges of a type or of a split in order of id, to take links from. Added loops are no links.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use hopfeed_store::{Column, EdgeType, Page, Span};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::{IndexError, Indexes, Room};
use crate::GraphSource;
use crate::sample::{StoredLinks, WeightedList};
use crate::source::{LocalFiles, PeerError};

/// A task that counts has a list of counts of its own, which should serve this many targets.
const LEAST_TARGETS_PER_TASK: usize = 1 << 14;

/// A slot holds an edge's position plus one. There are high words only where those need them.
#[derive(Debug)]
pub struct EdgeList {
    pub(super) key: String,
    low: Vec<AtomicU32>,
    high: Vec<AtomicU32>,
}

/// The listed edges in a range of ids, of which there are at most `count`.
#[derive(Clone, Debug)]
pub struct ListPart {
    pub ids: Range<u64>,
    pub count: u64,
}

/// Selects the ids and the positions of the listed edges in a range of ids.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedQuery {
    pub edge_type: String,
    pub split: Option<String>,
    ids: Range<u64>,
}

impl ListedQuery {
    pub fn new(edges: &EdgeType, split: Option<&Column>, ids: Range<u64>) -> Self {
        Self {
            edge_type: edges.name.clone(),
            split: split.map(|column| column.name.clone()),
            ids,
        }
    }

    /// For each run of `width` ids from 0, how many of these targets' in-edges are selected. It
    /// scans on the current pool, and ends early if cancelled.
    pub fn counts(
        &self,
        (edges, split): (&EdgeType, Option<&Column>),
        (targets, width): (Range<u32>, u64),
        cancelled: &AtomicBool,
    ) -> Vec<u64> {
        let zeros = || vec![0; edges.adjacency.num_edges().div_ceil(width) as usize];
        let count = |mut counts: Vec<u64>, target: u32| {
            if !cancelled.load(Relaxed) {
                (self.at((edges, split), edges.adjacency.span(target)))
                    .for_each(|(id, _)| counts[(id / width) as usize] += 1);
            }
            counts
        };
        let add = |left: Vec<u64>, right: Vec<u64>| {
            Vec::from_iter(left.iter().zip(right).map(|(left, right)| left + right))
        };
        let targets = targets.into_par_iter().with_min_len(LEAST_TARGETS_PER_TASK);
        targets.fold(zeros, count).reduce(zeros, add)
    }

    pub fn page(
        &self,
        (edges, split): (&EdgeType, Option<&Column>),
        targets: Range<u32>,
    ) -> Page<(u64, u64)> {
        (edges.adjacency).page(targets, |_, span| self.at((edges, split), span))
    }

    #[inline(always)]
    fn at<'a>(
        &'a self,
        (edges, split): (&'a EdgeType, Option<&'a Column>),
        span: Span,
    ) -> impl Iterator<Item = (u64, u64)> + 'a {
        let mut flags = split.map(|column| {
            column
                .rows
                .runs(span.first..span.first + span.degree)
                .flatten()
        });
        (edges.adjacency.edges(span).enumerate()).filter_map(move |(rank, edge)| {
            (flags.as_mut().is_none_or(|flags| flags.next() != Some(&0))
                && self.ids.contains(&edge.id)
                && !edges.is_added_loop(edge.id))
            .then_some((edge.id, span.first + rank as u64))
        })
    }
}

impl StoredLinks for EdgeList {
    fn count(&self) -> u64 {
        self.low.len() as u64
    }

    fn positions(&self, places: &[u64]) -> Result<Vec<u64>, PeerError> {
        Ok(places.iter().map(|&place| self.position(place)).collect())
    }

    fn by_weight(
        &self,
        (source, indexes): (&dyn GraphSource, &Indexes),
        weights: &Column,
    ) -> Result<Arc<dyn WeightedList>, IndexError> {
        Ok(indexes.edge_sums(source, weights, self, None)?)
    }
}

impl EdgeList {
    pub fn position(&self, place: u64) -> u64 {
        self.get(place) - 1
    }

    #[inline(always)]
    fn get(&self, slot: u64) -> u64 {
        let high = (self.high.get(slot as usize)).map_or(0, |word| word.load(Relaxed));
        u64::from(self.low[slot as usize].load(Relaxed)) | u64::from(high) << 32
    }

    #[inline(always)]
    fn set(&self, slot: u64, value: u64) {
        self.low[slot as usize].store(value as u32, Relaxed);
        if let Some(high) = self.high.get(slot as usize) {
            high.store((value >> 32) as u32, Relaxed);
        }
    }

    /// Each scan drops a range of ids into the free slots, and the gaps are then closed.
    /// That is several times faster than looking up each edge's place, since no write waits.
    fn fill(
        &mut self,
        room: &Room,
        source: &dyn GraphSource,
        edges: &EdgeType,
        split: Option<&Column>,
        ListPart { ids, count }: ListPart,
    ) -> Result<(), IndexError> {
        let (slots, mut filled, mut first_id) = (self.count(), 0, ids.start);
        while filled < count && first_id < ids.end {
            room.check()?;
            let end = ids.end.min(first_id + slots - filled);
            let query = ListedQuery::new(edges, split, first_id..end);
            let put = |(id, position): (u64, u64)| self.set(filled + id - first_id, position + 1);
            room.scan(edges, |_, span| {
                query.at((edges, split), span).for_each(put)
            });
            let mut put_all = |found: Vec<_>| found.into_iter().for_each(put);
            source.other_listed_edges(edges, &query, room.abandoned, &mut put_all)?;
            let written = filled..slots;
            for slot in written {
                let value = self.get(slot);
                self.set(slot, 0);
                self.set(filled, value);
                filled += u64::from(value > 0);
            }
            first_id = query.ids.end;
        }
        for words in [&mut self.low, &mut self.high] {
            words.truncate(filled as usize);
            words.shrink_to_fit();
        }
        Ok(())
    }
}

impl Indexes {
    /// The edges at which `split` is true, or all. The edges and the split must be whole here.
    pub fn edge_list(
        &self,
        edges: &EdgeType,
        split: Option<&Column>,
    ) -> Result<Arc<EdgeList>, IndexError> {
        self.edge_list_within(&LocalFiles, (edges, split), None, u32::MAX.into())
    }

    /// A part of that list, wherever its edges are.
    pub fn edge_list_part(
        &self,
        source: &dyn GraphSource,
        of: (&EdgeType, Option<&Column>),
        part: ListPart,
    ) -> Result<Arc<EdgeList>, IndexError> {
        self.edge_list_within(source, of, Some(part), u32::MAX.into())
    }

    /// A test lowers `most_in_one_word`, which also bounds the spare slots, to take the paths of a
    /// graph of billions of edges.
    pub fn edge_list_within(
        &self,
        source: &dyn GraphSource,
        (edges, split): (&EdgeType, Option<&Column>),
        part: Option<ListPart>,
        most_in_one_word: u64,
    ) -> Result<Arc<EdgeList>, IndexError> {
        let chosen = split.map_or("all", |column| &column.digest);
        let key = format!("edges {} {chosen} {part:?}", edges.digest);
        self.get(key.clone(), |room| {
            let total = edges.adjacency.num_edges();
            let part = part.unwrap_or_else(|| ListPart {
                ids: 0..total,
                count: split.map_or(total, |split| split.count_true(0..total)),
            });
            let is_wide = total > most_in_one_word;
            let slot_bytes = if is_wide { 8 } else { 4 };
            room.reserve(part.count * slot_bytes)?;
            let spare = most_in_one_word.min(room.spare_bytes() / slot_bytes);
            let slots = (part.count + spare).min(part.ids.end - part.ids.start);
            let zeros = |count: u64| (0..count).map(|_| AtomicU32::new(0)).collect();
            let mut list = EdgeList {
                key,
                low: zeros(slots),
                high: zeros(if is_wide { slots } else { 0 }),
            };
            list.fill(&room, source, edges, split, part)?;
            Ok(list)
        })
    }
}
