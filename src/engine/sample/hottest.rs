//! Which nodes a batch is likeliest to hold, for a client that caches rows.
//!
//! As in SALIENT++ (Kaler and others, 2023), the chances of the seeds are passed on hop by hop, as
//! if draws were independent. They are kept as hazards, `-ln(1 - chance)`, which add up.

use std::sync::atomic::AtomicBool;

use hopfeed_store::EdgeType;

use super::{EdgeConfig, Fanout, Layout, SampleError, SamplerConfig, Seeds, likeliest};
use crate::Graph;

/// The seeds' chances are counted over an epoch, or over this many rows of it.
const MOST_COUNTED_ROOTS: usize = 1 << 22;
/// Keeps hazards finite.
const SUREST: f32 = 0.999_999;

fn hazard(chance: f32) -> f32 {
    -(-chance.min(SUREST)).ln_1p()
}

fn chance(hazard: f32) -> f32 {
    -(-hazard).exp_m1()
}

/// What is known of one node after some hops.
#[derive(Clone, Copy)]
pub struct Reach {
    /// The hazard of being in the batch.
    pub total: f32,
    /// The chance that the next hop expands it.
    pub chance: f32,
}

impl Reach {
    /// For a node that is a seed `count` times in this many batches.
    pub fn of_seed(count: f32, batches: u64) -> Self {
        let chance = (count / batches.max(1) as f32).min(1.0);
        let total = hazard(chance);
        Self { total, chance }
    }

    /// After a hop that passes `reached` on to the node. The hop after it expands all nodes so far
    /// if the batch `is_in_blocks`, and otherwise the new ones.
    pub fn after(total: f32, reached: f32, is_in_blocks: bool) -> Self {
        let (before, total) = (total, total + reached);
        let chance = match is_in_blocks {
            true => chance(total),
            false => chance(reached) * (1.0 - chance(before)),
        };
        Self { total, chance }
    }
}

/// The most roots that [`count_seeds`] visits.
pub fn most_counted_roots(seeds: &Seeds) -> u64 {
    let places = seeds.epoch.places(0).unwrap_or_default();
    let each = seeds.list.num_roots(places.end - places.start);
    (each.saturating_mul(seeds.epoch.num_batches())).min(MOST_COUNTED_ROOTS as u64 + each)
}

/// Hands `visit` the roots of the epoch's first batches, by node type. Returns how many batches.
pub fn count_seeds(
    graph: &Graph,
    (seeds, config): (&Seeds, &SamplerConfig),
    cancelled: &AtomicBool,
    mut visit: impl FnMut(usize, Vec<u32>),
) -> Result<u64, SampleError> {
    let (mut batches, mut counted) = (0, 0);
    while batches < seeds.epoch.num_batches() && counted < MOST_COUNTED_ROOTS {
        SampleError::unless_cancelled(cancelled)?;
        let roots = seeds.roots(graph, (batches, config.scope), cancelled)?;
        for (node_type, nodes) in roots.nodes {
            counted += nodes.len();
            visit(node_type, nodes);
        }
        batches += 1;
    }
    Ok(batches)
}

/// For each node type, ascending: the likeliest nodes whose `row_bytes` fit the budget. A type
/// whose rows cost nothing has none. All edges must be here.
pub fn hottest(
    graph: &Graph,
    (seeds, config): (&Seeds, &SamplerConfig),
    (row_bytes, budget): (&[u64], u64),
    cancelled: &AtomicBool,
) -> Result<Vec<Vec<u32>>, SampleError> {
    let zeros = || -> Vec<Vec<f32>> {
        (graph
            .node_types
            .iter()
            .map(|nodes| vec![0.0; nodes.count as usize]))
        .collect()
    };
    let mut expanded = zeros();
    let batches = count_seeds(graph, (seeds, config), cancelled, |node_type, nodes| {
        (nodes.iter()).for_each(|&node| expanded[node_type][node as usize] += 1.0);
    })?;
    let mut total = zeros();
    for (total, count) in (total.iter_mut().flatten()).zip(expanded.iter_mut().flatten()) {
        let reach = Reach::of_seed(*count, batches);
        (*total, *count) = (reach.total, reach.chance);
    }

    for hop in 0..config.kept_hops() {
        let mut reached = zeros();
        for (edges, config) in graph.edge_types.iter().zip(&config.edge_types) {
            let step = HazardStep {
                edges,
                config,
                fanout: config.fanouts[hop],
            };
            let hazards = &mut reached[edges.source];
            let targets = (0..).zip(expanded[edges.target].iter().copied());
            for target in targets.filter(|(_, chance)| *chance > 0.0) {
                SampleError::unless_cancelled(cancelled)?;
                let add = |source: u32, hazard: f32| hazards[source as usize] += hazard;
                step.pass_on(target, |_| true, add);
            }
        }
        for (total, own) in total.iter_mut().flatten().zip(reached.iter_mut().flatten()) {
            let reach = Reach::after(*total, *own, config.layout == Layout::Blocks);
            (*total, *own) = (reach.total, reach.chance);
        }
        expanded = reached;
    }
    Ok(likeliest(&total, row_bytes, budget))
}

/// One hop along one edge type.
#[derive(Clone, Copy)]
pub struct HazardStep<'a> {
    pub edges: &'a EdgeType,
    pub config: &'a EdgeConfig,
    pub fanout: Fanout,
}

impl HazardStep<'_> {
    /// Hands `add` each wanted source of a target that is here, with the hazard that it gets.
    #[inline(always)]
    pub fn pass_on(
        self,
        (target, chance): (u32, f32),
        is_wanted: impl Fn(&u32) -> bool,
        mut add: impl FnMut(u32, f32),
    ) {
        let Self {
            edges,
            config,
            fanout,
        } = self;
        let span = edges.adjacency.span(target);
        let sources = edges.adjacency.edges(span).map(|edge| edge.source);
        let picks = fanout.count(span.degree) as f64;
        let of_share = |share: f64| hazard(chance * (picks * share).min(1.0) as f32);
        if config.held_out.is_none() && config.weights.is_none() {
            let each = of_share(1.0 / span.degree as f64);
            return (sources.filter(is_wanted)).for_each(|source| add(source, each));
        }
        let weight = |position: u64| match (&config.held_out, &config.weights) {
            (Some(held_out), _) if held_out.contains(position) => 0.0,
            (_, Some(weights)) => weights.column.number(position).float(),
            _ => 1.0,
        };
        let weights = || (span.first..span.first + span.degree).map(weight);
        let total: f64 = weights().sum();
        for (source, weight) in sources.zip(weights()) {
            if weight > 0.0 && is_wanted(&source) {
                add(source, of_share(weight / total));
            }
        }
    }
}
