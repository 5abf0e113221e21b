//! One hop along one edge type: draws the picks, unless they are listed, and reads their edges.
//!
//! Sampling waits on memory, not on arithmetic, so a task works out its addresses first and then
//! reads them together. Tasks have equally many edges.

use std::ops::Range;

use hopfeed_store::{
    Adjacency, EdgeType, IdLayout, MergedList, Span, prefetch_early, read_scattered,
};
use rayon::prelude::*;

use super::pick::Picker;
use super::row_keys::RowKeys;
use super::strategy::Picks;
use super::{Fanout, SampledEdges};

/// Tasks are large enough to dwarf a hand-over between threads, and small enough to balance.
const EDGES_PER_TASK: usize = 4096;
/// Tasks are drawn in rounds, each beside the relabelling of the round before.
const TASKS_PER_WORKER: usize = 8;
/// Page walks overlap only where prefetches follow each other with no drawing between them.
const PREFETCH_BURST: usize = 128;

pub struct Expansion<'a> {
    adjacency: &'a Adjacency,
    /// The row of the frontier's first node.
    first_row: u32,
    spans: Vec<Span>,
    /// For each frontier node, the picks up to and including its own.
    ends: Vec<u64>,
    ranks: Ranks,
    weights: Vec<f32>,
}

enum Ranks {
    Uniform(Fanout, RowKeys),
    Listed(Vec<u64>),
}

/// The outputs for a run of edges. `id_words` and `positions` are empty unless wanted.
struct Task<'a> {
    first_edge: u64,
    sources: &'a mut [u32],
    targets: &'a mut [u32],
    id_words: &'a mut [u32],
    positions: &'a mut [u64],
}

impl<'a> Expansion<'a> {
    pub fn uniform(
        edges: &'a EdgeType,
        first_row: u32,
        spans: Vec<Span>,
        fanout: Fanout,
        keys: RowKeys,
    ) -> Self {
        let mut total = 0u64;
        let ends = (spans.iter())
            .map(|span| {
                total = total.saturating_add(fanout.count(span.degree));
                total
            })
            .collect();
        Self {
            adjacency: &edges.adjacency,
            first_row,
            spans,
            ends,
            ranks: Ranks::Uniform(fanout, keys),
            weights: Vec::new(),
        }
    }

    pub fn listed(edges: &'a EdgeType, first_row: u32, spans: Vec<Span>, picks: Picks) -> Self {
        Self {
            adjacency: &edges.adjacency,
            first_row,
            spans,
            ends: picks.ends,
            ranks: Ranks::Listed(picks.ranks),
            weights: picks.weights,
        }
    }

    pub fn num_edges(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// For each frontier node. All must fit 32 bits.
    pub fn counts(&self) -> impl Iterator<Item = u32> {
        let starts = [&0].into_iter().chain(&self.ends);
        (self.ends.iter().zip(starts)).map(|(end, start)| (end - start) as u32)
    }

    pub fn num_listed(&self) -> u64 {
        match &self.ranks {
            Ranks::Uniform(..) => 0,
            Ranks::Listed(ranks) => ranks.len() as u64,
        }
    }

    pub fn rows(&self) -> Range<usize> {
        self.first_row as usize..self.first_row as usize + self.spans.len()
    }

    /// Appends the drawn edges.
    ///
    /// `relabel` is given all sources in order, as node numbers and with their targets' rows, while
    /// later ones are still being drawn. Its first error ends the work.
    pub fn draw<E: Send>(
        &self,
        edges: &mut SampledEdges,
        mut relabel: impl FnMut(&mut [u32], &[u32]) -> Result<(), E> + Send,
    ) -> Result<(), E> {
        edges.weights.extend(&self.weights);
        let count = self.num_edges() as usize;
        let words_per_id = self.adjacency.id_dtype().size() / 4;
        let mut id_words = grow(edges.id_words.as_mut(), count * words_per_id)
            .chunks_mut(EDGES_PER_TASK * words_per_id);
        let mut positions = grow(edges.positions.as_mut(), count).chunks_mut(EDGES_PER_TASK);
        let mut tasks: Vec<Task> = (grow(Some(&mut edges.sources), count)
            .chunks_mut(EDGES_PER_TASK))
        .zip(grow(Some(&mut edges.targets), count).chunks_mut(EDGES_PER_TASK))
        .enumerate()
        .map(|(index, (sources, targets))| Task {
            first_edge: (index * EDGES_PER_TASK) as u64,
            sources,
            targets,
            id_words: id_words.next().unwrap_or_default(),
            positions: positions.next().unwrap_or_default(),
        })
        .collect();
        let run = |task: &mut Task| match (self.adjacency.id_layout(), words_per_id) {
            (_, 1) if self.adjacency.layers().len() == 1 => self.run_merged(task),
            _ if !self.adjacency.layers().is_empty() => self.run_through_layers(task),
            (IdLayout::Stored, 1) => self.run::<2>(task),
            (IdLayout::Stored, _) => self.run::<3>(task),
            (layout, _) => self.run_deriving_ids(task, layout),
        };
        let mut relabel_all = |tasks: &mut [Task]| {
            tasks
                .iter_mut()
                .try_for_each(|task| relabel(task.sources, task.targets))
        };
        let mut rounds = tasks.chunks_mut(TASKS_PER_WORKER * rayon::current_num_threads());
        // A join wakes another worker, which takes longer than a small hop.
        let mut drawn = rounds.next().unwrap_or_default();
        drawn.par_iter_mut().for_each(run);
        for round in rounds {
            rayon::join(|| relabel_all(drawn), || round.par_iter_mut().for_each(run)).0?;
            drawn = round;
        }
        relabel_all(drawn)
    }

    /// Hands `visit` each of the task's nodes, by its index, with the picks that fall to the task.
    #[inline(always)]
    fn for_each_node(&self, edges: Range<u64>, mut visit: impl FnMut(usize, NodePicks)) {
        let mut picker = Picker::new(match self.ranks {
            Ranks::Uniform(fanout, _) => fanout,
            Ranks::Listed(_) => Fanout::All,
        });
        let (mut node, mut from) = (self.node_of(edges.start), edges.start);
        let mut start = node.checked_sub(1).map_or(0, |before| self.ends[before]);
        while from < edges.end {
            let to = self.ends[node].min(edges.end);
            visit(
                node,
                NodePicks {
                    of: self,
                    picker: &mut picker,
                    node,
                    edges: from..to,
                    start,
                },
            );
            (start, node, from) = (self.ends[node], node + 1, to);
        }
    }

    fn node_of(&self, edge: u64) -> usize {
        self.ends.partition_point(|&end| end <= edge)
    }

    /// For a type with one layer of appended edges, and ids of 32 bits.
    fn run_merged(&self, task: &mut Task) {
        let (edges, layer) = (task.edges(), &*self.adjacency.layers()[0]);
        let nodes = self.node_of(edges.start)..self.node_of(edges.end - 1) + 1;
        layer.prefetch_runs(&self.spans[nodes.clone()]);
        // The runs arrive meanwhile, and each of the two loops stays short.
        let mut ranks = Vec::with_capacity(task.sources.len());
        self.for_each_node(edges.clone(), |_, picks| {
            picks.for_each(|rank| ranks.push(rank))
        });
        // Behind the records' prefetches, each of these searches would wait.
        let spans = self.spans[nodes.clone()].iter();
        let lists = Vec::from_iter(spans.map(|&span| MergedList::new(self.adjacency, layer, span)));
        let (mut records, mut prefetched) = (Vec::<&[u32]>::with_capacity(ranks.len()), 0);
        for (node, list) in nodes.zip(&lists) {
            let places = records.len()..(self.ends[node].min(edges.end) - edges.start) as usize;
            if places.is_empty() {
                continue;
            }
            let (span, row) = (self.spans[node], self.first_row + node as u32);
            records.extend(places.map(|at| {
                let (record, id) = list.record(ranks[at]);
                task.targets[at] = row;
                if let Some(position) = task.positions.get_mut(at) {
                    *position = span.first + ranks[at];
                }
                if let Some(word) = task.id_words.get_mut(at) {
                    *word = id as u32;
                }
                record
            }));
            prefetch_in_bursts(&records, &mut prefetched);
        }
        let layout = self.adjacency.id_layout();
        read_scattered(&records, 0.., |record, at| {
            task.sources[at] = record[0];
            if let Some(word) = task.id_words.get_mut(at) {
                *word += MergedList::id_in(record, layout);
            }
        });
    }

    /// For any other type with appended edges.
    fn run_through_layers(&self, task: &mut Task) {
        let (len, edges, mut unwanted) = (task.sources.len(), task.edges(), Vec::new());
        let positions = match task.positions.is_empty() {
            true => grow(Some(&mut unwanted), len),
            false => &mut *task.positions,
        };
        let mut places = positions.iter_mut().zip(&mut *task.targets);
        self.for_each_node(edges, |node, picks| {
            picks.for_each(|rank| {
                let (position, target) = places.next().expect("there is a place for each pick");
                (*position, *target) =
                    (self.spans[node].first + rank, self.first_row + node as u32);
            })
        });
        let words_per_id = task.id_words.len() / len;
        self.adjacency.read_edges(positions, |index, edge| {
            task.sources[index] = edge.source;
            match words_per_id {
                0 => {}
                1 => task.id_words[index] = edge.id as u32,
                _ => task.id_words[2 * index..][..2].copy_from_slice(&edge.to_words()[1..]),
            }
        });
    }

    /// For records that are only a source.
    fn run_deriving_ids(&self, task: &mut Task, layout: IdLayout) {
        let is_position = layout == IdLayout::Position;
        let mut unwanted = Vec::new();
        let positions = match is_position && task.positions.is_empty() && !task.id_words.is_empty()
        {
            true => grow(Some(&mut unwanted), task.sources.len()),
            false => &mut *task.positions,
        };
        self.run::<1>(&mut Task {
            first_edge: task.first_edge,
            sources: task.sources,
            targets: task.targets,
            id_words: &mut [],
            positions,
        });
        let out = (task.id_words).chunks_exact_mut(self.adjacency.id_dtype().size() / 4);
        let put = |(words, id): (&mut [u32], u64)| {
            words[0] = id as u32;
            if let Some(high) = words.get_mut(1) {
                *high = (id >> 32) as u32;
            }
        };
        match is_position {
            true => out.zip(positions.iter().copied()).for_each(put),
            false => (out.zip(task.sources.iter().map(|&source| source.into()))).for_each(put),
        }
    }

    /// `WORDS` is the size of an edge's record in 32-bit words.
    fn run<const WORDS: usize>(&self, task: &mut Task) {
        let (edges, mut prefetched) = (task.edges(), 0);
        let mut records: Vec<&[u32; WORDS]> = Vec::with_capacity(task.sources.len());
        let (targets, positions) = (&mut *task.targets, &mut *task.positions);
        self.for_each_node(
            edges,
            #[inline(always)]
            |node, picks| {
                let (span, row) = (self.spans[node], self.first_row + node as u32);
                let in_edges = self.adjacency.stored_words(span).as_chunks().0;
                picks.for_each(|rank| {
                    targets[records.len()] = row;
                    if let Some(position) = positions.get_mut(records.len()) {
                        *position = span.first + rank;
                    }
                    records.push(&in_edges[rank as usize]);
                });
                prefetch_in_bursts(&records, &mut prefetched);
            },
        );

        if task.id_words.is_empty() {
            read_scattered(&records, &mut *task.sources, |record, source| {
                *source = record[0]
            });
        } else {
            let out = task
                .sources
                .iter_mut()
                .zip(task.id_words.chunks_exact_mut(WORDS - 1));
            read_scattered(&records, out, |record, (source, id)| {
                *source = record[0];
                id.copy_from_slice(&record[1..]);
            });
        }
    }
}

impl Task<'_> {
    fn edges(&self) -> Range<u64> {
        self.first_edge..self.first_edge + self.sources.len() as u64
    }
}

/// Those of one node's picks that fall to one task.
struct NodePicks<'a> {
    of: &'a Expansion<'a>,
    picker: &'a mut Picker,
    node: usize,
    /// Among all edges of the hop, as is the `start` of the node's own.
    edges: Range<u64>,
    start: u64,
}

impl NodePicks<'_> {
    /// `take` gets their ranks.
    #[inline(always)]
    fn for_each(self, take: impl FnMut(u64)) {
        let (
            Range {
                start: from,
                end: to,
            },
            degree,
        ) = (self.edges, self.of.spans[self.node].degree);
        match &self.of.ranks {
            Ranks::Uniform(_, keys) => self.picker.pick(
                keys.of(self.node),
                degree,
                from - self.start..to - self.start,
                take,
            ),
            Ranks::Listed(ranks) => ranks[from as usize..to as usize]
                .iter()
                .copied()
                .for_each(take),
        }
    }
}

/// The records arrive while the next picks are worked out.
#[inline(always)]
fn prefetch_in_bursts<T: ?Sized>(records: &[&T], prefetched: &mut usize) {
    if records.len() - *prefetched >= PREFETCH_BURST {
        (records[*prefetched..].iter())
            .for_each(|&record| prefetch_early(std::ptr::from_ref(record).cast::<u8>()));
        *prefetched = records.len();
    }
}

/// Lengthens a wanted list and returns the new part.
fn grow<T: Copy + Default>(list: Option<&mut Vec<T>>, extra: usize) -> &mut [T] {
    let Some(list) = list else {
        return &mut [];
    };
    let start = list.len();
    if extra > start {
        // The kernel zeroes new pages as tasks reach them, so a cancelled hop never pays for all.
        let earlier = std::mem::replace(list, vec![T::default(); start + extra]);
        list[..start].copy_from_slice(&earlier);
    } else {
        list.resize(start + extra, T::default());
    }
    &mut list[start..]
}
