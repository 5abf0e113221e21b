//! Which nodes a batch is likeliest to hold, for a client that caches rows.
//!
//! As in SALIENT++ (Kaler and others, 2023), the chances of the seeds are passed on hop by hop, as
//! if draws were independent. They are kept as hazards, `-ln(1 - chance)`, which add up.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use hopfeed_store::EdgeType;

use super::{EdgeConfig, Fanout, Layout, SampleError, SamplerConfig, Seeds};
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

/// For each node type, ascending: the likeliest nodes whose `row_bytes` fit the budget. A type
/// whose rows cost nothing has none.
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
    let (mut batches, mut counted) = (0, 0);
    while batches < seeds.epoch.num_batches() && counted < MOST_COUNTED_ROOTS {
        for (node_type, nodes) in seeds
            .roots(graph, (batches, config.scope), cancelled)?
            .nodes
        {
            counted += nodes.len();
            (nodes.iter()).for_each(|&node| expanded[node_type][node as usize] += 1.0);
        }
        batches += 1;
    }
    let mut total = zeros();
    for (total, count) in total
        .iter_mut()
        .flatten()
        .zip(expanded.iter_mut().flatten())
    {
        *count = (*count / batches.max(1) as f32).min(1.0);
        *total = hazard(*count);
    }

    for hop in 0..config.kept_hops() {
        let mut reached = zeros();
        for (edges, config) in graph.edge_types.iter().zip(&config.edge_types) {
            let step = HazardStep {
                edges,
                config,
                fanout: config.fanouts[hop],
            };
            let (chances, hazards) = (&expanded[edges.target], &mut reached[edges.source]);
            graph
                .source
                .pass_on_hazards(step, chances, hazards, cancelled)?;
        }
        for (total, own) in total.iter_mut().flatten().zip(reached.iter_mut().flatten()) {
            let before = chance(*total);
            *total += *own;
            *own = match config.layout {
                Layout::Blocks => chance(*total),
                _ => chance(*own) * (1.0 - before),
            };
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

/// The nodes in the range that have any chance, with it.
pub fn with_chances(nodes: Range<u32>, chances: &[f32]) -> impl Iterator<Item = (u32, f32)> {
    (nodes.map(|node| (node, chances[node as usize]))).filter(|(_, chance)| *chance > 0.0)
}

impl HazardStep<'_> {
    /// For targets whose in-edges are here.
    pub fn pass_on(
        self,
        targets: Range<u32>,
        chances: &[f32],
        hazards: &mut [f32],
        cancelled: &AtomicBool,
    ) -> Result<(), SampleError> {
        for target in with_chances(targets, chances) {
            SampleError::unless_cancelled(cancelled)?;
            self.pass_on_from(target, |source, hazard| hazards[source as usize] += hazard);
        }
        Ok(())
    }

    /// Hands `add` each source of a target that is here, with its hazard.
    #[inline(always)]
    pub fn pass_on_from(self, (target, chance): (u32, f32), mut add: impl FnMut(u32, f32)) {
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
            return sources.for_each(|source| add(source, each));
        }
        let weight = |position: u64| match (&config.held_out, &config.weights) {
            (Some(held_out), _) if held_out.positions.contains(position) => 0.0,
            (_, Some(weights)) => weights.column.number(position).float(),
            _ => 1.0,
        };
        let weights = || (span.first..span.first + span.degree).map(weight);
        let total: f64 = weights().sum();
        for (source, weight) in sources.zip(weights()).filter(|edge| edge.1 > 0.0) {
            add(source, of_share(weight / total));
        }
    }
}

/// A cached byte saves as much as its row is likely, whatever the row's width. Hazards are ranked
/// by their upper 16 bits, which tells them apart to under 1% and needs no sort.
pub fn likeliest(hazards: &[Vec<f32>], row_bytes: &[u64], budget: u64) -> Vec<Vec<u32>> {
    let level = |hazard: f32| (hazard.to_bits() >> 16) as usize;
    let candidates = |node_type: usize| {
        let nodes = (0u32..).zip(&hazards[node_type]);
        nodes.filter(move |(_, hazard)| **hazard > 0.0 && row_bytes[node_type] > 0)
    };
    let mut bytes_by_level = vec![0u64; 1 << 15];
    for (node_type, &bytes) in row_bytes.iter().enumerate() {
        for (_, &hazard) in candidates(node_type) {
            bytes_by_level[level(hazard)] = bytes_by_level[level(hazard)].saturating_add(bytes);
        }
    }
    let (mut lowest, mut left) = (bytes_by_level.len() - 1, budget);
    while lowest > 0 && bytes_by_level[lowest] <= left {
        left -= bytes_by_level[lowest];
        lowest -= 1;
    }
    let of_type = |(node_type, &bytes): (usize, &u64)| {
        let mut is_chosen = |hazard: f32| match level(hazard) {
            own if own == lowest && bytes <= left => {
                left -= bytes;
                true
            }
            own => own > lowest,
        };
        let chosen = candidates(node_type).filter(|(_, hazard)| is_chosen(**hazard));
        chosen.map(|(node, _)| node).collect()
    };
    row_bytes.iter().enumerate().map(of_type).collect()
}
