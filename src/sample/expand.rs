//! One hop along one edge type: finds the frontier's in-edges, then draws and reads them.
//!
//! Sampling waits on memory, not on arithmetic, so both passes ask for their cache lines well
//! before they use them. The second pass is cut into tasks of equally many edges.

use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use super::pick::Picker;
use super::{Fanout, Key, SampledEdges};
use crate::store::{Adjacency, Span, prefetch};

/// Tasks are large enough to dwarf a hand-over between threads, and small enough to balance.
const NODES_PER_TASK: usize = 8192;
const EDGES_PER_TASK: usize = 8192;
/// How far the prefetches run ahead of the reads: about what a core can have in flight.
const LOOKAHEAD: usize = 32;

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
            .for_each(|(spans, nodes)| {
                for (index, (span, &node)) in spans.iter_mut().zip(nodes).enumerate() {
                    if let Some(&later) = nodes.get(index + LOOKAHEAD) {
                        adjacency.prefetch_span(later);
                    }
                    *span = adjacency.span(node);
                }
            });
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

    /// Appends the drawn edges, with node numbers as sources. The frontier starts at `first_row`
    /// of the batch. Once `cancelled` is set, what is appended is incomplete.
    pub fn draw(&self, key: Key, first_row: u32, edges: &mut SampledEdges, cancelled: &AtomicBool) {
        let count = self.num_edges() as usize;
        let words_per_id = self.adjacency.id_dtype().size() / 4;
        let mut id_words = grow(edges.id_words.as_mut(), count * words_per_id)
            .chunks_mut(EDGES_PER_TASK * words_per_id);
        let mut positions = grow(edges.positions.as_mut(), count).chunks_mut(EDGES_PER_TASK);
        let tasks: Vec<Task> = (grow(Some(&mut edges.sources), count).chunks_mut(EDGES_PER_TASK))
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
        tasks
            .into_par_iter()
            .for_each_init(Vec::new, |scratch, task| {
                if cancelled.load(Ordering::Relaxed) {
                    return;
                }
                match words_per_id {
                    1 => self.run::<2>(key, first_row, task, scratch),
                    _ => self.run::<3>(key, first_row, task, scratch),
                }
            });
    }

    /// `WORDS` is the size of an edge's record in 32-bit words.
    fn run<const WORDS: usize>(
        &self,
        key: Key,
        first_row: u32,
        task: Task,
        scratch: &mut Vec<u64>,
    ) {
        let len = task.sources.len();
        let positions = if task.positions.is_empty() {
            scratch.resize(len, 0);
            &mut scratch[..]
        } else {
            task.positions
        };
        let records = self.adjacency.records();
        let mut picker = Picker::new(self.fanout);
        let mut node = self.ends.partition_point(|&end| end <= task.first_edge);
        let mut picked = 0;
        while picked < len {
            let Span { first, degree } = self.spans[node];
            let remaining = self.ends[node] - (task.first_edge + picked as u64);
            let stop = (picked + remaining as usize).min(len);
            let row = first_row + node as u32;
            let picks = &mut positions[picked..stop];
            let skipped = self.fanout.count(degree) - remaining;
            picker.pick(key.with(row.into()), degree, skipped, picks);
            for (position, target) in picks.iter_mut().zip(&mut task.targets[picked..stop]) {
                *position += first;
                *target = row;
            }
            picked = stop;
            node += 1;
        }
        for (index, &position) in positions.iter().enumerate() {
            if let Some(&later) = positions.get(index + LOOKAHEAD) {
                prefetch(records.row(later).as_ptr());
            }
            let record: [u32; WORDS] = bytemuck::cast_slice(records.row(position))
                .try_into()
                .expect("WORDS is the size of a record");
            task.sources[index] = record[0];
            if !task.id_words.is_empty() {
                task.id_words[index * (WORDS - 1)..][..WORDS - 1].copy_from_slice(&record[1..]);
            }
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
