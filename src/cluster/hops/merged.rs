//! The owners' picks for one frontier, merged back into its order.

use std::ops::Range;

use hopfeed_engine::sample::{HopRequest, SampleError, SampledEdges};
use hopfeed_engine::source::{HopEdges, Relabel};

use super::Picked;

/// Edges that are relabelled at a time, while they are still in the cache.
const EDGES_PER_RUN: usize = 4096;

pub struct MergedPicks {
    first_row: u32,
    /// The shard of each node of the frontier.
    owner_of: Vec<u32>,
    by_shard: Vec<Picked>,
    words_per_id: usize,
}

impl MergedPicks {
    pub(super) fn new(hop_request: &HopRequest, owner_of: Vec<u32>, shards: usize) -> Self {
        Self {
            first_row: hop_request.frontier.first_row,
            owner_of,
            by_shard: (0..shards).map(|_| Picked::default()).collect(),
            words_per_id: hop_request.filter.edges.adjacency.id_dtype().size() / 4,
        }
    }

    pub(super) fn add(&mut self, shard: usize, picked: Picked) {
        self.by_shard[shard] = picked;
    }
}

impl HopEdges for MergedPicks {
    fn num_edges(&self) -> u64 {
        (self.by_shard.iter().map(|of| of.sources.len() as u64)).sum()
    }

    fn rows(&self) -> Range<usize> {
        self.first_row as usize..self.first_row as usize + self.owner_of.len()
    }

    fn draw(&self, edges: &mut SampledEdges, relabel: Relabel) -> Result<(), SampleError> {
        let (count, words) = (self.num_edges() as usize, self.words_per_id);
        edges.sources.reserve(count);
        edges.targets.reserve(count);
        (edges.id_words.iter_mut()).for_each(|list| list.reserve(count * words));
        (edges.positions.iter_mut()).for_each(|list| list.reserve(count));
        let mut relabel_from = |edges: &mut SampledEdges, first: usize| {
            (edges.sources[first..].chunks_mut(EDGES_PER_RUN))
                .zip(edges.targets[first..].chunks(EDGES_PER_RUN))
                .try_for_each(|(sources, targets)| relabel(sources, targets))
        };
        // For each shard, its next node and its next edge.
        let mut next = vec![(0, 0); self.by_shard.len()];
        let mut relabelled = edges.sources.len();
        for (row, &shard) in (self.first_row..).zip(&self.owner_of) {
            let (picked, (node, edge)) =
                (&self.by_shard[shard as usize], &mut next[shard as usize]);
            let own = *edge..*edge + picked.counts[*node] as usize;
            (*node, *edge) = (*node + 1, own.end);
            edges
                .sources
                .extend_from_slice(&picked.sources[own.clone()]);
            edges.targets.resize(edges.sources.len(), row);
            if let Some(list) = &mut edges.id_words {
                list.extend_from_slice(&picked.id_words[own.start * words..own.end * words]);
            }
            if let Some(list) = &mut edges.positions {
                list.extend_from_slice(&picked.positions[own.clone()]);
            }
            if !picked.weights.is_empty() {
                edges.weights.extend_from_slice(&picked.weights[own]);
            }
            if edges.sources.len() - relabelled >= EDGES_PER_RUN {
                relabel_from(edges, relabelled)?;
                relabelled = edges.sources.len();
            }
        }
        relabel_from(edges, relabelled)
    }
}
