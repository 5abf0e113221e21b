//! The edges among a batch's rows, where they are here: one pass finds them, reads them and gives
//! their sources' rows.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hopfeed_store::Span;
use rayon::prelude::*;

use super::choose::{Chooser, HopRequest};
use super::relabel::Relabeller;
use super::strategy::Induced;
use super::{SampleError, SampledEdges};

/// A task reads about this many edges. A node counts as some more.
const EDGES_PER_TASK: u64 = 1 << 16;
const EDGES_PER_NODE: u64 = 32;
/// How many nodes ahead the first edges are asked for.
const LOOKAHEAD: usize = 4;

/// By target, and then in their stored order.
pub fn induce(
    request: HopRequest,
    sources: &Relabeller,
    chooser: Chooser,
) -> Result<SampledEdges, SampleError> {
    let HopRequest {
        filter,
        frontier,
        keep,
        ..
    } = request;
    let (spans, strategy) = (
        filter.spans(frontier),
        Induced::new(filter, frontier, sources),
    );
    let (adjacency, made) = (&filter.edges.adjacency, AtomicU64::new(0));
    let words_per_id = adjacency.id_dtype().size() / 4;
    let run = |nodes: Range<usize>| {
        SampleError::unless_cancelled(chooser.cancelled)?;
        let (mut strategy, mut found, mut ranks) = (strategy.clone(), keep.lists(), Vec::new());
        let all = Vec::from_iter(
            nodes
                .clone()
                .map(|index| filter.in_edges(frontier, index, spans[index])),
        );
        for (at, (index, edges)) in nodes.zip(&all).enumerate() {
            all.get(at + LOOKAHEAD)
                .inspect(|later| later.prefetch_to_scan());
            ranks.clear();
            strategy.find(index, edges, (&mut ranks, &mut found.sources));
            found
                .targets
                .resize(found.sources.len(), frontier.first_row + index as u32);
            if let Some(positions) = &mut found.positions {
                positions.extend(ranks.iter().map(|rank| edges.span.first + rank));
            }
            match (&mut found.id_words, edges.records()) {
                (None, _) => {}
                (Some(ids), Some((records, 2))) => {
                    ids.extend(ranks.iter().map(|&rank| records[2 * rank as usize + 1]))
                }
                (Some(ids), _) => {
                    for rank in &ranks {
                        ids.extend(
                            &adjacency.edge(edges.span.first + rank).to_words()[1..=words_per_id],
                        );
                    }
                }
            }
        }
        let count = found.sources.len() as u64;
        (chooser.make_room)(made.fetch_add(count, Relaxed) + count).map(|()| found)
    };
    let parts: Vec<SampledEdges> = tasks(&spans)
        .into_par_iter()
        .map(run)
        .collect::<Result<_, _>>()?;
    Ok(SampledEdges {
        sources: joined(&parts, |of| &of.sources),
        targets: joined(&parts, |of| &of.targets),
        id_words: keep
            .ids
            .then(|| joined(&parts, |of| of.id_words.as_deref().unwrap_or_default())),
        positions: keep
            .positions
            .then(|| joined(&parts, |of| of.positions.as_deref().unwrap_or_default())),
        ..SampledEdges::default()
    })
}

fn tasks(spans: &[Span]) -> Vec<Range<usize>> {
    let (mut tasks, mut start, mut edges) = (Vec::new(), 0, 0);
    for (index, span) in spans.iter().enumerate() {
        edges += span.degree + EDGES_PER_NODE;
        if edges >= EDGES_PER_TASK || index + 1 == spans.len() {
            tasks.push(start..index + 1);
            (start, edges) = (index + 1, 0);
        }
    }
    tasks
}

fn joined<T: Copy>(parts: &[SampledEdges], list: impl Fn(&SampledEdges) -> &[T]) -> Vec<T> {
    Vec::from_iter(parts.iter().map(list)).concat()
}
