//! One hop along one edge type: finds the frontier's in-edges, then draws and reads them.
//!
//! Sampling waits on memory, not on arithmetic, so both passes work out their addresses
//! first and then read them together. The second pass is cut into tasks of equally many edges.

use rayon::prelude::*;

use super::pick::Picker;
use super::{Fanout, Key, SampledEdges};
use crate::store::{Adjacency, Span, read_scattered};

/// Tasks are large enough to dwarf a hand-over between threads, and small enough to balance.
const NODES_PER_TASK: usize = 4096;
const EDGES_PER_TASK: usize = 4096;
/// Tasks are drawn in rounds, each beside the relabelling of the round before.
const TASKS_PER_WORKER: usize = 8;

pub struct Expansion<'a> {
    adjacency: &'a Adjacency,
    fanout: Fanout,
    spans: Vec<Span>,
    /// For each frontier node, the picks up to and including its own.
    ends: Vec<u64>,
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
    pub fn new(adjacency: &'a Adjacency, frontier: &[u32], fanout: Fanout) -> Self {
        let mut spans = vec![Span::default(); frontier.len()];
        (spans.par_chunks_mut(NODES_PER_TASK))
            .zip(frontier.par_chunks(NODES_PER_TASK))
            .for_each(|(spans, nodes)| adjacency.find_spans(nodes, spans));
        let mut total = 0u64;
        let ends = (spans.iter())
            .map(|span| {
                total = total.saturating_add(fanout.count(span.degree));
                total
            })
            .collect();
        Self {
            adjacency,
            fanout,
            spans,
            ends,
        }
    }

    pub fn num_edges(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Appends the drawn edges. The frontier starts at `first_row` of the batch.
    ///
    /// `relabel` is given all sources in order, as node numbers, while later ones are still being
    /// drawn. Its first error ends the work.
    pub fn draw<E: Send>(
        &self,
        key: Key,
        first_row: u32,
        edges: &mut SampledEdges,
        mut relabel: impl FnMut(&mut [u32]) -> Result<(), E> + Send,
    ) -> Result<(), E> {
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
        let run = |task: &mut Task| match words_per_id {
            1 => self.run::<2>(key, first_row, task),
            _ => self.run::<3>(key, first_row, task),
        };
        let mut relabel_all =
            |tasks: &mut [Task]| tasks.iter_mut().try_for_each(|task| relabel(task.sources));
        let mut drawn: &mut [Task] = &mut [];
        for round in tasks.chunks_mut(TASKS_PER_WORKER * rayon::current_num_threads()) {
            rayon::join(|| relabel_all(drawn), || round.par_iter_mut().for_each(run)).0?;
            drawn = round;
        }
        relabel_all(drawn)
    }

    /// `WORDS` is the size of an edge's record in 32-bit words.
    fn run<const WORDS: usize>(&self, key: Key, first_row: u32, task: &mut Task) {
        let (len, targets, positions) =
            (task.sources.len(), &mut *task.targets, &mut *task.positions);
        let mut records: Vec<&[u32; WORDS]> = Vec::with_capacity(len);
        let mut picker = Picker::new(self.fanout);
        let mut node = self.ends.partition_point(|&end| end <= task.first_edge);
        while records.len() < len {
            let span @ Span { first, degree } = self.spans[node];
            let (row, done) = (first_row + node as u32, records.len());
            let count = self.fanout.count(degree);
            let skipped = count - (self.ends[node] - task.first_edge - done as u64);
            let draws = skipped..count.min(skipped + (len - done) as u64);
            let in_edges = self.adjacency.record_words(span).as_chunks().0;
            picker.pick(key.with(row.into()), degree, draws, |rank| {
                targets[records.len()] = row;
                if let Some(position) = positions.get_mut(records.len()) {
                    *position = first + rank;
                }
                records.push(&in_edges[rank as usize]);
            });
            node += 1;
        }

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

/// Lengthens a wanted list and returns the new part.
fn grow<T: Clone + Default>(list: Option<&mut Vec<T>>, extra: usize) -> &mut [T] {
    let Some(list) = list else {
        return &mut [];
    };
    let start = list.len();
    list.resize(start + extra, T::default());
    &mut list[start..]
}
