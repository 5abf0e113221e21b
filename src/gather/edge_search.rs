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
use serde::{Deserialize, Serialize};

use crate::store::shards::{PeerError, Topic, raw};
use crate::store::{Edge, EdgeType};

/// Sort keys are counted in blocks of this many.
const BLOCK: u64 = 1 << 14;

/// One entry for each row asked for.
#[derive(Debug)]
pub struct FoundEdges {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    pub positions: Vec<u64>,
}

/// `None` if cancelled, or if no edge has one of the ids.
type Found<T> = Result<Option<T>, PeerError>;

/// What a pass over the edges looks for, and what it lists.
#[derive(Serialize, Deserialize)]
enum Scan {
    /// For each edge with one of these ascending keys: the key's rank, the ends, the position.
    Keys(#[serde(with = "raw")] Vec<u64>),
    /// Their ids.
    Loops,
    /// For each block, its edges.
    Counts,
    /// The sort keys in these blocks.
    Blocks(Range<u64>),
}

#[derive(Serialize, Deserialize)]
pub struct ScanAsked {
    pub edge_type: String,
    scan: Scan,
}

impl ScanAsked {
    fn new(edges: &EdgeType, scan: Scan) -> Self {
        let edge_type = edges.name.clone();
        Self { edge_type, scan }
    }

    /// The lists of all shards, one after another.
    fn everywhere(&self, edges: &EdgeType, cancelled: &AtomicBool) -> Result<Vec<u64>, PeerError> {
        let owners = edges.adjacency.owners();
        let calls = owners.map_or(Vec::new(), |owners| owners.group.ask_all(Topic::Scan, self));
        let mut all = self.run(edges, edges.adjacency.held_targets(), cancelled);
        for call in calls {
            all.extend(call.decoded::<Vec<u64>>(cancelled)?);
        }
        Ok(all)
    }

    pub fn run(&self, edges: &EdgeType, targets: Range<u32>, cancelled: &AtomicBool) -> Vec<u64> {
        let over = (edges, targets, cancelled);
        match &self.scan {
            Scan::Keys(keys) => {
                let wanted = KeySet::new(keys);
                let hits = scan(over, |target, position, edge| {
                    let rank = wanted.rank(key(edge.id, edges.is_opposite(target, edge)))?;
                    Some([rank as u64, edge.source.into(), target.into(), position])
                });
                hits.into_flattened()
            }
            Scan::Loops => scan(over, |target, _, edge| {
                (edge.source == target).then_some(edge.id)
            }),
            Scan::Counts => {
                let counts = Vec::from_iter((0..num_blocks(edges)).map(|_| AtomicU32::new(0)));
                scan(over, |target, _, edge| {
                    let block = counts.get((edges.sort_key(target, edge) / BLOCK) as usize)?;
                    block.fetch_add(1, Ordering::Relaxed);
                    None::<()>
                });
                (counts.into_iter().map(|count| count.into_inner().into())).collect()
            }
            Scan::Blocks(blocks) => scan(over, |target, _, edge| {
                Some(edges.sort_key(target, edge)).filter(|key| blocks.contains(&(key / BLOCK)))
            }),
        }
    }
}

pub fn find_edges(edges: &EdgeType, rows: &[u64], cancelled: &AtomicBool) -> Found<FoundEdges> {
    find_keys(edges, keys_of_rows(edges, rows, cancelled)?, cancelled)
}

/// The range must end by the number of edges.
pub fn find_edge_range(
    edges: &EdgeType,
    rows: Range<u64>,
    cancelled: &AtomicBool,
) -> Found<FoundEdges> {
    if !edges.has_gaps {
        return find_edges(edges, &rows.collect::<Vec<_>>(), cancelled);
    }
    keys_past_gaps(edges, rows, cancelled)?
        .map_or(Ok(None), |keys| find_keys(edges, keys, cancelled))
}

fn find_keys(edges: &EdgeType, keys: Vec<u64>, cancelled: &AtomicBool) -> Found<FoundEdges> {
    let mut sorted = keys.clone();
    sorted.par_sort_unstable();
    sorted.dedup();
    let asked = ScanAsked::new(edges, Scan::Keys(sorted.clone()));
    let mut found = asked.everywhere(edges, cancelled)?;
    let hits: &mut [[u64; 4]] = found.as_chunks_mut().0;
    hits.par_sort_unstable_by_key(|hit| hit[0]);
    if !hits.iter().map(|hit| hit[0]).eq(0..sorted.len() as u64) {
        return Ok(None);
    }
    let wanted = KeySet::new(&sorted);
    let in_order = || (keys.iter()).filter_map(|&key| wanted.rank(key).map(|rank| hits[rank]));
    Ok(Some(FoundEdges {
        sources: in_order().map(|hit| hit[1] as u32).collect(),
        targets: in_order().map(|hit| hit[2] as u32).collect(),
        positions: in_order().map(|hit| hit[3]).collect(),
    }))
}

fn num_blocks(edges: &EdgeType) -> usize {
    (2 * edges.num_ids / BLOCK + 1) as usize
}

fn key(id: u64, opposite: bool) -> u64 {
    2 * id + u64::from(opposite)
}

fn keys_of_rows(
    edges: &EdgeType,
    rows: &[u64],
    cancelled: &AtomicBool,
) -> Result<Vec<u64>, PeerError> {
    // A loop has no opposite. For each, this counts the lower ids that do.
    let mut pairs_before_loop = Vec::new();
    if rows.iter().any(|&row| row >= edges.num_ids) {
        pairs_before_loop = ScanAsked::new(edges, Scan::Loops).everywhere(edges, cancelled)?;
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
    Ok(rows.iter().map(|&row| key_of(row)).collect())
}

/// One scan counts the edges in each block of ids, and a second lists those of the blocks in range.
fn keys_past_gaps(edges: &EdgeType, rows: Range<u64>, cancelled: &AtomicBool) -> Found<Vec<u64>> {
    let by_shard = ScanAsked::new(edges, Scan::Counts).everywhere(edges, cancelled)?;
    let (mut blocks, mut skipped, mut end) = (0..0, 0, 0);
    for (index, block) in (0..num_blocks(edges)).zip(1..) {
        blocks.end = if end < rows.end { block } else { blocks.end };
        end += by_shard[index..]
            .iter()
            .step_by(num_blocks(edges))
            .sum::<u64>();
        if end <= rows.start {
            (blocks.start, skipped) = (block, end);
        }
    }
    let mut places = ScanAsked::new(edges, Scan::Blocks(blocks)).everywhere(edges, cancelled)?;
    places.par_sort_unstable();
    let wanted = places.get((rows.start - skipped) as usize..(rows.end - skipped) as usize);
    let key_of = |place: &u64| key(place % edges.num_ids, *place >= edges.num_ids);
    Ok(wanted.map(|places| places.iter().map(key_of).collect()))
}

fn scan<T: Send>(
    (edges, targets, cancelled): (&EdgeType, Range<u32>, &AtomicBool),
    select: impl Fn(u32, u64, Edge) -> Option<T> + Sync,
) -> Vec<T> {
    let (adjacency, select) = (&edges.adjacency, &select);
    adjacency.flat_map_targets(targets, cancelled, |target, span| {
        ((span.first..).zip(adjacency.edges(span)))
            .filter_map(move |(position, edge)| select(target, position, edge))
    })
}

/// Sorted keys, with a table of equal-width buckets that makes a search about one step.
struct KeySet<'a> {
    sorted: &'a [u64],
    lowest: u64,
    shift: u32,
    bucket_starts: Vec<u32>,
}

impl<'a> KeySet<'a> {
    fn new(sorted: &'a [u64]) -> Self {
        let lowest = sorted.first().copied().unwrap_or(0);
        let spread = sorted.last().map_or(0, |highest| highest - lowest);
        let shift = (spread / sorted.len().max(4096) as u64 + 1).ilog2();
        let mut bucket_starts = vec![0; (spread >> shift) as usize + 2];
        for key in sorted {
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
