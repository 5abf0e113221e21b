//! Sorts a stream of edges by target and source, with a pass that counts and one that places.

use std::ops::Range;

use hopfeed_store::manifest::EdgeTypeEntry;
use hopfeed_store::{Allotted, id_from_words};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::ScannedEdge;
use crate::index::{Arena, IndexError};

const EDGES_PER_TASK: u64 = 1 << 18;
/// The position of an edge that comes from none of the input's.
pub const NO_ORIGIN: u64 = u64::MAX;

/// Visits the result's edges to a range of targets, each with the position of its origin.
pub type Stream<'a> =
    &'a (dyn Fn(Range<u32>, &mut dyn FnMut(Vec<ScannedEdge>)) -> Result<(), IndexError> + Sync);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Degrees {
    pub total: u64,
    histogram: Vec<u64>,
    max: u64,
}

/// The in-edges of a range of targets.
pub struct Lists {
    pub offsets: Allotted,
    /// Each is the source, and then the id if there are more words.
    pub records: Allotted,
    pub words: usize,
    /// Empty unless wanted.
    pub origins: Allotted,
}

impl Degrees {
    pub(super) fn of(offsets: &[u64]) -> Self {
        let mut degrees = Self::default();
        for degree in offsets.windows(2).map(|pair| pair[1] - pair[0]) {
            degrees.count((u64::BITS - degree.leading_zeros()) as usize, 1);
            (degrees.total, degrees.max) = (degrees.total + degree, degrees.max.max(degree));
        }
        degrees
    }

    pub(super) fn sum<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            (part.histogram.iter().enumerate()).for_each(|(bits, &nodes)| sum.count(bits, nodes));
            (sum.total, sum.max) = (sum.total + part.total, sum.max.max(part.max));
        }
        sum
    }

    fn count(&mut self, bits: usize, nodes: u64) {
        self.histogram.resize(self.histogram.len().max(bits + 1), 0);
        self.histogram[bits] += nodes;
    }

    pub(super) fn describe(&self, entry: &mut EdgeTypeEntry) {
        entry.bounds = vec![0, self.total];
        (entry.degree_histogram, entry.max_degree) = (self.histogram.clone(), self.max);
    }
}

/// Cuts nodes into runs that end with the one at which they have this many edges.
pub fn runs(offsets: &[u64], nodes: Range<usize>, edges: u64) -> Vec<Range<usize>> {
    let (mut runs, mut start) = (Vec::new(), nodes.start);
    while start < nodes.end {
        let enough = offsets[start].saturating_add(edges.max(1));
        let end = start + offsets[start..nodes.end].partition_point(|&first| first < enough);
        runs.push(start..end);
        start = end;
    }
    runs
}

/// The items of each of some consecutive runs of nodes, where an edge has `width` of them.
pub fn cut<'a, T>(
    (items, width): (&'a mut [T], usize),
    offsets: &[u64],
    runs: &[Range<usize>],
) -> Vec<&'a mut [T]> {
    let place = |node: usize| offsets[node] as usize * width;
    let mut rest = &mut items[runs.first().map_or(0, |run| place(run.start))..];
    let part = |run: &Range<usize>| rest.split_off_mut(..place(run.end) - place(run.start));
    runs.iter()
        .map(part)
        .map(|of| of.expect("each edge has its items"))
        .collect()
}

impl Lists {
    /// Each target's edges stay in the stream's order.
    pub fn of(
        stream: Stream,
        targets: Range<u32>,
        (words, has_origins): (usize, bool),
        arena: &Arena,
    ) -> Result<Self, IndexError> {
        let mut offsets = arena.zeros::<u64>(targets.len() as u64 + 1)?;
        let ends = &mut offsets.items_mut::<u64>()[1..];
        let nodes_per_lane = targets.len().div_ceil(rayon::current_num_threads()).max(1);
        stream(targets.clone(), &mut |page| {
            (ends.par_chunks_mut(nodes_per_lane).enumerate()).for_each(|(lane, counts)| {
                let first = targets.start + (lane * nodes_per_lane) as u32;
                for_each_within(&page, first, counts.len(), |node, _| counts[node] += 1);
            });
        })?;
        (1..ends.len()).for_each(|node| ends[node] += ends[node - 1]);
        let count = ends.last().copied().unwrap_or(0);
        let mut lists = Self {
            offsets,
            records: arena.zeros::<u32>(count * words as u64)?,
            words,
            origins: arena.zeros::<u64>(count * u64::from(has_origins))?,
        };
        // Writes fall at random within a window, so that has to fit the page cache.
        let per_window = arena.resident_bytes() / (4 * words as u64 + 8 * u64::from(has_origins));
        for window in runs(lists.offsets.items(), 0..targets.len(), per_window) {
            lists.fill(stream, targets.start, window, arena)?;
        }
        Ok(lists)
    }

    /// Each thread reads all of a page, and writes the edges of its own lane of targets.
    fn fill(
        &mut self,
        stream: Stream,
        first_target: u32,
        window: Range<usize>,
        arena: &Arena,
    ) -> Result<(), IndexError> {
        let (offsets, words) = (self.offsets.items::<u64>(), self.words);
        let edges = offsets[window.end] - offsets[window.start];
        let lanes = runs(
            offsets,
            window.clone(),
            edges.div_ceil(rayon::current_num_threads() as u64),
        );
        let mut cursors = Vec::new();
        for lane in &lanes {
            let mut own = arena.zeros::<u64>(lane.len() as u64)?;
            (own.items_mut().iter_mut().zip(&offsets[lane.clone()]))
                .for_each(|(cursor, first): (&mut u64, _)| *cursor = first - offsets[lane.start]);
            cursors.push(own);
        }
        let origin_width = usize::from(!self.origins.items::<u64>().is_empty());
        let mut records = cut((self.records.items_mut::<u32>(), words), offsets, &lanes);
        let mut origins = cut(
            (self.origins.items_mut::<u64>(), origin_width),
            offsets,
            &lanes,
        );
        let targets = first_target + window.start as u32..first_target + window.end as u32;
        stream(targets, &mut |page| {
            let all = (&lanes, &mut cursors, &mut records, &mut origins).into_par_iter();
            all.for_each(|(lane, cursors, records, origins)| {
                let cursors = cursors.items_mut::<u64>();
                for_each_within(
                    &page,
                    first_target + lane.start as u32,
                    lane.len(),
                    |node, edge| {
                        let place = cursors[node] as usize;
                        cursors[node] += 1;
                        write(&mut records[place * words..][..words], edge.source, edge.id);
                        if let Some(origin) = origins.get_mut(place) {
                            *origin = edge.position;
                        }
                    },
                );
            });
        })
    }

    /// By source, id and origin.
    pub fn sort(&mut self) {
        let (offsets, words) = (self.offsets.items::<u64>(), self.words);
        let tasks = runs(offsets, 0..offsets.len() - 1, EDGES_PER_TASK);
        let origin_width = usize::from(!self.origins.items::<u64>().is_empty());
        let records = cut((self.records.items_mut::<u32>(), words), offsets, &tasks);
        let origins = cut(
            (self.origins.items_mut::<u64>(), origin_width),
            offsets,
            &tasks,
        );
        (&tasks, records, origins)
            .into_par_iter()
            .for_each(|(nodes, records, origins)| {
                let (first, mut list) = (offsets[nodes.start], Vec::new());
                for pair in offsets[nodes.start..=nodes.end].windows(2) {
                    let places = (pair[0] - first) as usize..(pair[1] - first) as usize;
                    let keys = places.clone().map(|place| {
                        let record = &records[place * words..][..words];
                        let id = if words > 1 {
                            id_from_words(&record[1..])
                        } else {
                            0
                        };
                        (record[0], id, origins.get(place).copied().unwrap_or(0))
                    });
                    if keys.clone().is_sorted() {
                        continue;
                    }
                    list.clear();
                    list.extend(keys);
                    // A list is mostly one or two sorted runs, which this sort finds.
                    list.sort();
                    for (place, &(source, id, origin)) in places.zip(&list) {
                        write(&mut records[place * words..][..words], source, id);
                        origins
                            .get_mut(place)
                            .into_iter()
                            .for_each(|slot| *slot = origin);
                    }
                }
            });
    }

    /// One edge for each source of each target. The lists must be sorted, and have no ids.
    pub fn merged(&self, arena: &Arena) -> Result<Self, IndexError> {
        let (offsets, sources) = (self.offsets.items::<u64>(), self.records.items::<u32>());
        let distinct = |node: usize| {
            let own = &sources[offsets[node] as usize..offsets[node + 1] as usize];
            own.chunk_by(u32::eq).map(|run| run[0])
        };
        let mut merged = arena.zeros::<u64>(offsets.len() as u64)?;
        let ends = merged.items_mut::<u64>();
        (ends[1..].par_iter_mut().enumerate())
            .for_each(|(node, end)| *end = distinct(node).count() as u64);
        (1..ends.len()).for_each(|node| ends[node] += ends[node - 1]);
        let mut records = arena.zeros::<u32>(ends[ends.len() - 1])?;
        let tasks = runs(ends, 0..ends.len() - 1, EDGES_PER_TASK);
        let parts = cut((records.items_mut::<u32>(), 1), ends, &tasks);
        (tasks, parts).into_par_iter().for_each(|(nodes, out)| {
            (out.iter_mut().zip(nodes.flat_map(distinct)))
                .for_each(|(slot, source)| *slot = source);
        });
        Ok(Self {
            offsets: merged,
            records,
            words: 1,
            origins: arena.zeros::<u64>(0)?,
        })
    }
}

/// Visits the edges to `count` targets from `first` on, each with its target's place among those.
#[inline(always)]
fn for_each_within(
    page: &[ScannedEdge],
    first: u32,
    count: usize,
    mut visit: impl FnMut(usize, &ScannedEdge),
) {
    let node = |edge: &ScannedEdge| edge.target.wrapping_sub(first) as usize;
    for block in page.chunks(256) {
        // Whether an edge is wanted is a coin toss, so they are listed without a branch.
        let (mut places, mut found) = ([0u8; 256], 0);
        for (place, edge) in block.iter().enumerate() {
            places[found % 256] = place as u8;
            found += usize::from(node(edge) < count);
        }
        for edge in places[..found]
            .iter()
            .map(|&place| &block[usize::from(place)])
        {
            visit(node(edge), edge);
        }
    }
}

#[inline(always)]
fn write(record: &mut [u32], source: u32, id: u64) {
    match record {
        [own] => *own = source,
        [own, low] => (*own, *low) = (source, id as u32),
        _ => record.copy_from_slice(&[source, id as u32, (id >> 32) as u32]),
    }
}
