//! Finds edges by id, for reading `edge_index` and edge columns outside a batch.
//!
//! Edges lie by target and there is no index by id: it would add half to the size of the topology
//! for something that training never does. One scan finds any number of ids.
//!
//! Row `r` is the edge with id `r`. In an undirected type that is the direction whose source is
//! not above its target, and the opposite directions follow after the last id, in order of id.
//! Where ids have gaps, listed rows are still ids, and a range counts the edges in that order.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use rayon::prelude::*;

use crate::store::{Edge, EdgeType};

/// One entry for each row asked for.
#[derive(Debug)]
pub struct FoundEdges {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    pub positions: Vec<u64>,
}

/// `None` if cancelled, or if no edge has one of the ids.
pub fn find_edges(edges: &EdgeType, rows: &[u64], cancelled: &AtomicBool) -> Option<FoundEdges> {
    find_keys(edges, keys_of_rows(edges, rows, cancelled), cancelled)
}

/// The range must end by the number of edges.
pub fn find_edge_range(
    edges: &EdgeType,
    rows: Range<u64>,
    cancelled: &AtomicBool,
) -> Option<FoundEdges> {
    match edges.has_gaps {
        true => find_keys(edges, keys_past_gaps(edges, rows, cancelled)?, cancelled),
        false => find_edges(edges, &rows.collect::<Vec<_>>(), cancelled),
    }
}

fn find_keys(edges: &EdgeType, keys: Vec<u64>, cancelled: &AtomicBool) -> Option<FoundEdges> {
    let wanted = KeySet::new(&keys);
    let mut hits = scan(edges, cancelled, |target, position, edge| {
        let opposite = edges.is_opposite(target, edge);
        let rank = wanted.rank(key(edge.id, opposite))?;
        Some((rank, edge.source, target, position))
    });
    hits.par_sort_unstable_by_key(|hit| hit.0);
    if !hits.iter().map(|hit| hit.0).eq(0..wanted.sorted.len()) {
        return None;
    }
    let in_order = || (keys.iter()).filter_map(|&key| wanted.rank(key).map(|rank| hits[rank]));
    Some(FoundEdges {
        sources: in_order().map(|hit| hit.1).collect(),
        targets: in_order().map(|hit| hit.2).collect(),
        positions: in_order().map(|hit| hit.3).collect(),
    })
}

fn key(id: u64, opposite: bool) -> u64 {
    2 * id + u64::from(opposite)
}

fn keys_of_rows(edges: &EdgeType, rows: &[u64], cancelled: &AtomicBool) -> Vec<u64> {
    // A loop has no opposite. For each, this counts the lower ids that do.
    let mut pairs_before_loop = Vec::new();
    if rows.iter().any(|&row| row >= edges.num_ids) {
        pairs_before_loop = scan(edges, cancelled, |target, _, edge| {
            (edge.source == target).then_some(edge.id)
        });
        pairs_before_loop.sort_unstable();
        for (loops_before, id) in pairs_before_loop.iter_mut().enumerate() {
            *id -= loops_before as u64;
        }
    }
    let key_of = |row: u64| match row.checked_sub(edges.num_ids) {
        None => key(row, false),
        Some(pair) => {
            let skipped = pairs_before_loop.partition_point(|&pairs| pairs <= pair);
            key(pair + skipped as u64, true)
        }
    };
    rows.iter().map(|&row| key_of(row)).collect()
}

/// One scan counts the edges in each block of ids, and a second lists those of the blocks in range.
fn keys_past_gaps(edges: &EdgeType, rows: Range<u64>, cancelled: &AtomicBool) -> Option<Vec<u64>> {
    const BLOCK: u64 = 1 << 14;
    let place = |target: u32, edge: Edge| edges.sort_key(target, edge);
    let counts: Vec<AtomicU32> = (0..=2 * edges.num_ids / BLOCK)
        .map(|_| AtomicU32::new(0))
        .collect();
    scan(edges, cancelled, |target, _, edge| {
        counts
            .get((place(target, edge) / BLOCK) as usize)?
            .fetch_add(1, Ordering::Relaxed);
        None::<()>
    });
    let (mut blocks, mut skipped, mut end) = (0..0, 0, 0);
    for (block, count) in (1..).zip(counts) {
        blocks.end = if end < rows.end { block } else { blocks.end };
        end += u64::from(count.into_inner());
        if end <= rows.start {
            (blocks.start, skipped) = (block, end);
        }
    }
    let mut places = scan(edges, cancelled, |target, _, edge| {
        Some(place(target, edge)).filter(|place| blocks.contains(&(place / BLOCK)))
    });
    places.par_sort_unstable();
    let wanted = places.get((rows.start - skipped) as usize..(rows.end - skipped) as usize)?;
    Some(
        (wanted
            .iter()
            .map(|place| key(place % edges.num_ids, *place >= edges.num_ids)))
        .collect(),
    )
}

fn scan<T: Send>(
    edges: &EdgeType,
    cancelled: &AtomicBool,
    select: impl Fn(u32, u64, Edge) -> Option<T> + Sync,
) -> Vec<T> {
    let (adjacency, select) = (&edges.adjacency, &select);
    adjacency.flat_map_targets(cancelled, |target, span| {
        ((span.first..).zip(adjacency.edges(span)))
            .filter_map(move |(position, edge)| select(target, position, edge))
    })
}

/// Sorted keys, with a table of equal-width buckets that makes a search about one step.
struct KeySet {
    sorted: Vec<u64>,
    lowest: u64,
    shift: u32,
    bucket_starts: Vec<u32>,
}

impl KeySet {
    fn new(keys: &[u64]) -> Self {
        let mut sorted = keys.to_vec();
        sorted.par_sort_unstable();
        sorted.dedup();
        let lowest = sorted.first().copied().unwrap_or(0);
        let spread = sorted.last().map_or(0, |highest| highest - lowest);
        let shift = (spread / sorted.len().max(4096) as u64 + 1).ilog2();
        let mut bucket_starts = vec![0; (spread >> shift) as usize + 2];
        for key in &sorted {
            bucket_starts[((key - lowest) >> shift) as usize + 1] += 1;
        }
        for bucket in 1..bucket_starts.len() {
            bucket_starts[bucket] += bucket_starts[bucket - 1];
        }
        Self {
            sorted,
            lowest,
            shift,
            bucket_starts,
        }
    }

    #[inline]
    fn rank(&self, key: u64) -> Option<usize> {
        let bucket = (key.checked_sub(self.lowest)? >> self.shift) as usize;
        let end = *self.bucket_starts.get(bucket + 1)? as usize;
        let start = self.bucket_starts[bucket] as usize;
        Some(start + self.sorted[start..end].binary_search(&key).ok()?)
    }
}
