//! Tells from a job's options alone whether it is too short to be worth a place in the queue.

use super::{Batch, Job, Output, RowsOf, Selection};
use crate::Graph;
use crate::sample::{EdgeConfig, Layout, Method, NodeChoice, SeedList};

/// Sampling and gathering this many take about a millisecond.
const MOST_SMALL_EDGES: u64 = 1 << 14;
/// This many are one task, and take less time than handing them to a worker and back.
const MOST_TINY_EDGES: u64 = 1 << 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    /// It also reads no more than it draws, and waits for nothing.
    Tiny,
    Small,
    Usual,
}

impl Size {
    pub fn of(job: &Job) -> Self {
        let Selection::Batch(batch) = &job.selection else {
            return Self::Usual;
        };
        let is_whole = |output: &Output| match output {
            Output::Column(sent) => matches!(sent.rows, RowsOf::Whole(..)),
            Output::Table(..) | Output::Degrees(..) => true,
            _ => false,
        };
        match most_edges(&job.graph, batch) {
            _ if job.outputs.iter().any(is_whole) => Self::Usual,
            _ if !matches!(batch.config.choice, NodeChoice::Hops) || scans_rows(batch) => {
                Self::Usual
            }
            ..=MOST_TINY_EDGES if only_draws(&job.graph, batch) => Self::Tiny,
            ..=MOST_SMALL_EDGES => Self::Small,
            _ => Self::Usual,
        }
    }
}

/// Without hops, all the work of an induced batch is in its seeds' in-edges, which no option bounds.
fn scans_rows(batch: &Batch) -> bool {
    batch.config.layout == Layout::Induced && batch.config.hops == 0
}

/// With the seeds.
fn most_edges(graph: &Graph, batch: &Batch) -> u64 {
    let places = batch.seeds.epoch.places(batch.index).unwrap_or_default();
    let mut total = batch.seeds.list.num_roots(places.end - places.start);
    let mut frontier = vec![total; graph.node_types.len()];
    if let SeedList::Nodes(own, _) = batch.seeds.list {
        frontier.fill(0);
        frontier[own] = total;
    }
    for hop in 0..batch.config.hops {
        let is_in_blocks = batch.config.layout == Layout::Blocks;
        let mut next = Vec::from_iter(frontier.iter().map(|&rows| rows * u64::from(is_in_blocks)));
        let types = graph.edge_types.iter().zip(&graph.manifest.edge_types);
        for ((edges, entry), config) in types.zip(&batch.config.edge_types) {
            let degree = entry.max_degree + edges.own_edges().map_or(0, |own| own.count());
            let drawn = frontier[edges.target].saturating_mul(config.fanouts[hop].count(degree));
            next[edges.source] = next[edges.source].saturating_add(drawn);
            total = total.saturating_add(drawn);
        }
        if total > MOST_SMALL_EDGES {
            break;
        }
        frontier = next;
    }
    total
}

fn only_draws(graph: &Graph, batch: &Batch) -> bool {
    let config = &batch.config;
    let takes_any = |of: &EdgeConfig| {
        let is_searched = of
            .clock
            .as_ref()
            .is_none_or(|clock| clock.is_sorted && clock.second_at().is_none());
        is_searched && of.weights.is_none() && of.held_out.is_none() && of.excluded.is_empty()
    };
    let mut columns = graph.node_types.iter().flat_map(|nodes| &nodes.columns);
    let is_on_disk = columns.any(|column| column.rows.is_on_disk())
        || (graph.edge_types.iter()).any(|edges| {
            edges.adjacency.records().is_on_disk()
                || edges.columns.iter().any(|of| of.rows.is_on_disk())
        });
    matches!(batch.seeds.list, SeedList::Nodes(..))
        && graph.shard.is_none()
        && config.method == Method::Neighbor
        && config.layout.is_as_drawn()
        && !config.seed_edges
        && !is_on_disk
        && config.edge_types.iter().all(takes_any)
}
