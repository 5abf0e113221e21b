//! Finds edges by id, for reading `edge_index` and edge columns outside a batch.
//!
//! Edges lie by target and there is no index by id: it would add half to the size of the topology
//! for something that training never does. One scan finds any number of ids.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use hopfeed_store::{EdgeType, SortedKeys};
use rayon::prelude::*;

use crate::source::{GraphSource, PeerError};

/// One entry for each id asked for.
#[derive(Debug)]
pub struct FoundEdges {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    pub positions: Vec<u64>,
}

/// Lists for each in-edge of the targets that has one of the ascending ids: the id's rank, the ends
/// and the position.
pub fn scan_for_ids(
    edges: &EdgeType,
    ids: &[u64],
    targets: Range<u32>,
    cancelled: &AtomicBool,
) -> Vec<u64> {
    let (adjacency, wanted) = (
        &edges.adjacency,
        &SortedKeys::with_buckets(ids.to_vec(), 4096),
    );
    let hits = adjacency.flat_map_targets(targets, cancelled, |target, span| {
        ((span.first..).zip(adjacency.edges(span))).filter_map(move |(position, edge)| {
            let rank = wanted.rank(edge.id)?;
            Some([rank as u64, edge.source.into(), target.into(), position])
        })
    });
    hits.into_flattened()
}

/// `None` if cancelled, or if no edge has one of the ids.
pub fn find_edges(
    source: &dyn GraphSource,
    edges: &EdgeType,
    ids: &[u64],
    cancelled: &AtomicBool,
) -> Result<Option<FoundEdges>, PeerError> {
    let mut sorted = ids.to_vec();
    sorted.par_sort_unstable();
    sorted.dedup();
    let mut found = source.find_ids(edges, &sorted, cancelled)?;
    let hits: &mut [[u64; 4]] = found.as_chunks_mut().0;
    hits.par_sort_unstable_by_key(|hit| hit[0]);
    if !hits.iter().map(|hit| hit[0]).eq(0..sorted.len() as u64) {
        return Ok(None);
    }
    let wanted = SortedKeys::new(sorted);
    let in_order = || (ids.iter()).filter_map(|&id| wanted.rank(id).map(|rank| hits[rank]));
    Ok(Some(FoundEdges {
        sources: in_order().map(|hit| hit[1] as u32).collect(),
        targets: in_order().map(|hit| hit[2] as u32).collect(),
        positions: in_order().map(|hit| hit[3]).collect(),
    }))
}
