//! The ways to choose among in-edges that are not all alike, and the loop that they share.
//!
//! Here a node's count of picks is known only once they are made, so they are listed first.

mod among;
mod labor;
mod latest;
mod low_hashes;
mod priority;
mod rejection;
mod scratch;
mod sum_tree;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use among::{Induced, Joining};
use hopfeed_store::Span;
pub use labor::Labor;
pub use latest::Latest;
pub use priority::Priority;
use rayon::prelude::*;
pub use rejection::Rejection;
pub use scratch::Scratch;

use super::SampleError;
use super::choose::Chooser;
use super::filter::{EdgeFilter, Frontier, InEdges};

const NODES_PER_TASK: usize = 1024;
/// How many nodes ahead a strategy may start its reads.
const LOOKAHEAD: usize = 6;
/// A task adds its picks to the batch's count when it has made this many.
const PICKS_PER_REPORT: usize = 1 << 14;
/// A strategy that wants only a hub's best edges drops the others once it has this many.
const SPARE_CANDIDATES: usize = 2048;
/// A key and a rank, in a list that doubles as it grows.
const CANDIDATE_BYTES: u64 = 32;
/// A rank and a weight, in such lists. A node's picks are reported only once all are made.
const PICK_BYTES: u64 = 24;

/// Each task works with a clone, so a strategy may keep scratch space.
pub trait Strategy: Clone + Send + Sync {
    /// Appends the picks of the frontier's node `index`.
    fn pick(&mut self, index: usize, edges: &InEdges, out: &mut Picks, scratch: &mut Scratch);

    /// May cut down the frontier's spans before any pick.
    fn narrow(&self, _spans: &mut [Span]) {}

    fn prefetch(&self, _index: usize, _edges: &InEdges) {}
}

#[derive(Debug, Default)]
pub struct Picks {
    pub ranks: Vec<u64>,
    /// One for each rank, from a strategy that has them.
    pub weights: Vec<f32>,
    /// For each node, the picks up to and including its own.
    pub ends: Vec<u64>,
}

/// Once cancelled, the picks are incomplete.
pub fn pick_all(
    strategy: impl Strategy,
    filter: &EdgeFilter,
    (frontier, spans): (Frontier, &[Span]),
    chooser: Chooser,
) -> Result<Picks, SampleError> {
    let (make_room, cancelled) = (chooser.make_room, chooser.cancelled);
    let (made, all_scratch) = (AtomicU64::new(0), AtomicU64::new(0));
    let report = |count: usize| make_room(made.fetch_add(count as u64, Relaxed) + count as u64);
    let run = |(task, spans): (usize, &[Span])| {
        let (mut strategy, first) = (strategy.clone(), task * NODES_PER_TASK);
        let nodes: Vec<InEdges> = ((first..).zip(spans))
            .map(|(index, &span)| filter.in_edges(frontier, index, span))
            .collect();
        let (mut picks, mut reported) = (Picks::default(), 0);
        let mut scratch = Scratch::new(&all_scratch, chooser.reserve_scratch);
        for (at, edges) in nodes.iter().enumerate() {
            if let Some(later) = nodes.get(at + LOOKAHEAD) {
                strategy.prefetch(first + at + LOOKAHEAD, later);
            }
            if !cancelled.load(Relaxed) {
                strategy.pick(first + at, edges, &mut picks, &mut scratch);
            }
            if scratch.refusal.is_some() {
                break;
            }
            picks.ends.push(picks.ranks.len() as u64);
            if picks.ranks.len() - reported >= PICKS_PER_REPORT || at + 1 == nodes.len() {
                report(picks.ranks.len() - reported)?;
                reported = picks.ranks.len();
            }
        }
        scratch.refusal.take().map_or(Ok(picks), Err)
    };
    let parts: Result<Vec<Picks>, SampleError> =
        (spans.par_chunks(NODES_PER_TASK).enumerate().map(run)).collect();

    let (parts, mut all) = (parts?, Picks::default());
    all.ranks.reserve(made.into_inner() as usize);
    for part in parts {
        let before = all.ranks.len() as u64;
        all.ends.extend(part.ends.iter().map(|end| before + end));
        all.ranks.extend(part.ranks);
        all.weights.extend(part.weights);
    }
    Ok(all)
}
