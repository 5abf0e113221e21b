//! The edges of a type or of a split in order of id, to take links from. Added loops are no links.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hopfeed_store::{Column, EdgeType, Page, Span};
use serde::{Deserialize, Serialize};

use super::{IndexError, Indexes, Room};
use crate::GraphSource;

/// A slot holds an edge's position plus one. There are high words only where those need them.
#[derive(Debug)]
pub struct EdgeList {
    pub(super) key: String,
    low: Vec<AtomicU32>,
    high: Vec<AtomicU32>,
}

/// Selects the ids and the positions of the listed edges in a range of ids.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListedQuery {
    pub edge_type: String,
    pub split: Option<String>,
    ids: Range<u64>,
}

impl ListedQuery {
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
        let flags = split.map(|column| column.rows.run(span.first, span.degree));
        (edges.adjacency.edges(span).enumerate()).filter_map(move |(rank, edge)| {
            (self.ids.contains(&edge.id)
                && flags.is_none_or(|flags| flags[rank] != 0)
                && !edges.added_loops.iter().any(|ids| ids.contains(&edge.id)))
            .then_some((edge.id, span.first + rank as u64))
        })
    }
}

impl EdgeList {
    pub fn count(&self) -> u64 {
        self.low.len() as u64
    }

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
        most: u64,
    ) -> Result<(), IndexError> {
        let (slots, mut filled, mut first_id) = (self.count(), 0, 0);
        while filled < most && first_id < edges.adjacency.num_edges() {
            room.check()?;
            let query = ListedQuery {
                edge_type: edges.name.clone(),
                split: split.map(|column| column.name.clone()),
                ids: first_id..first_id + slots - filled,
            };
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
    /// The edges at which `split` is true, or all.
    pub fn edge_list(
        &self,
        source: &dyn GraphSource,
        edges: &EdgeType,
        split: Option<&Column>,
    ) -> Result<Arc<EdgeList>, IndexError> {
        self.edge_list_within(source, edges, split, u32::MAX.into())
    }

    /// A test lowers `most_in_one_word`, which also bounds the spare slots, to take the paths of a
    /// graph of billions of edges.
    pub fn edge_list_within(
        &self,
        source: &dyn GraphSource,
        edges: &EdgeType,
        split: Option<&Column>,
        most_in_one_word: u64,
    ) -> Result<Arc<EdgeList>, IndexError> {
        let chosen = split.map_or("all", |column| &column.digest);
        let key = format!("edges {} {chosen}", edges.digest);
        self.get(key.clone(), |room| {
            let total = edges.adjacency.num_edges();
            let count = split.map_or(Ok(total), |split| source.count_true(split))?;
            let is_wide = total > most_in_one_word;
            let slot_bytes = if is_wide { 8 } else { 4 };
            room.reserve(count * slot_bytes)?;
            let slots = (count + most_in_one_word.min(room.spare_bytes() / slot_bytes)).min(total);
            let zeros = |count: u64| (0..count).map(|_| AtomicU32::new(0)).collect();
            let mut list = EdgeList {
                key,
                low: zeros(slots),
                high: zeros(if is_wide { slots } else { 0 }),
            };
            list.fill(&room, source, edges, split, count)?;
            Ok(list)
        })
    }
}
