//! Reduces over whole neighbourhoods, on the current pool. The result does not depend on its size.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_store::quantization::FloatReader;
use hopfeed_store::{Mapping, Rows};
use rayon::prelude::*;

use super::Reduction;
use crate::sample::{Neighbors, SampleError};

/// A task reads about this much, which dwarfs a hand-over between threads.
const TASK_BYTES: u64 = 2 << 20;
const MOST_NODES_PER_TASK: u64 = 2048;
/// Workers take up other streams' chunks only when they run dry, which they do between rounds.
const TASKS_PER_WORKER: usize = 32;

pub struct WholeNeighborhoods<'a> {
    pub neighbors: Neighbors<'a>,
    pub nodes: &'a [u32],
    /// Those of a disjoint batch, or else empty.
    pub groups: &'a [u32],
    pub cancelled: &'a AtomicBool,
}

impl WholeNeighborhoods<'_> {
    pub fn count(&self) -> Result<Vec<i64>, SampleError> {
        let mut counts = vec![0; self.nodes.len()];
        self.in_tasks(&mut counts, 1, 8, |targets, counts| {
            (self.neighbors).for_each_block(targets, self.cancelled, |block| {
                (block.runs.iter()).for_each(|&(node, count)| counts[node] += count as i64);
                Ok(())
            })
        })?;
        Ok(counts)
    }

    /// `sums` holds a row of zeros for each node. Returns whether float32 holds all that was read.
    pub fn reduce<Part: Mapping + 'static>(
        &self,
        (rows, reader): (&Rows<Part>, FloatReader),
        reduction: Reduction,
        sums: &mut [f32],
    ) -> Result<bool, SampleError> {
        let (width, all_fit) = (reader.width(), AtomicBool::new(true));
        // A table's rows are of another type than a column's, and are always here.
        let fetched = ((rows as &dyn Any).downcast_ref::<Rows>())
            .filter(|rows| !self.neighbors.source().is_local(rows));
        self.in_tasks(sums, width, rows.row_bytes(), |targets, sums| {
            let (mut counts, mut addresses) = (vec![0; targets.0.len()], Vec::new());
            let mut reader = reader.clone();
            (self.neighbors).for_each_block(targets, self.cancelled, |block| {
                (block.runs.iter()).for_each(|&(node, count)| counts[node] += count);
                if let Some(rows) = fetched {
                    let mut rows = self.neighbors.source().row_reader(rows, &block.sources);
                    for &(node, count) in &block.runs {
                        let sums = &mut sums[node * width..][..width];
                        for _ in 0..count {
                            reader.add_rows(&[rows.next_row()?], 1, sums);
                        }
                    }
                    return Ok(());
                }
                addresses.clear();
                for sources in rows.paged_in(&block.sources) {
                    rows.list_rows(sources, &mut addresses);
                }
                let mut rest = &addresses[..];
                for &(node, count) in &block.runs {
                    reader.add_rows(rest, count, &mut sums[node * width..][..width]);
                    rest = &rest[count..];
                }
                Ok(())
            })?;
            for (sums, count) in sums.chunks_exact_mut(width).zip(counts) {
                reduction.finish(sums, count);
            }
            all_fit.fetch_and(reader.all_fit, Relaxed);
            Ok(())
        })?;
        Ok(all_fit.into_inner())
    }

    /// Hands `run` some nodes and their groups, with their `width` values each of `out`.
    fn in_tasks<T: Send>(
        &self,
        out: &mut [T],
        width: usize,
        edge_bytes: usize,
        run: impl Fn((&[u32], &[u32]), &mut [T]) -> Result<(), SampleError> + Sync,
    ) -> Result<(), SampleError> {
        if out.is_empty() {
            return Ok(());
        }
        let node_bytes = (self.neighbors.mean_degree() + 1).saturating_mul(edge_bytes as u64);
        let per_task = (TASK_BYTES / node_bytes).clamp(1, MOST_NODES_PER_TASK) as usize;
        let per_round = per_task * TASKS_PER_WORKER * rayon::current_num_threads();
        for (round, out) in out.chunks_mut(per_round * width).enumerate() {
            (out.par_chunks_mut(per_task * width).enumerate()).try_for_each(|(task, out)| {
                let first = round * per_round + task * per_task;
                let rows = first..first + out.len() / width;
                let groups = self.groups.get(rows.clone()).unwrap_or_default();
                run((&self.nodes[rows], groups), out)
            })?;
        }
        Ok(())
    }
}
