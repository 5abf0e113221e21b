//! Which nodes a batch is likeliest to hold, for a client that caches rows.
//!
//! As in SALIENT++ (Kaler and others, 2023), the chances of the seeds are passed on hop by hop, as
//! if draws were independent. They are kept as hazards, `-ln(1 - chance)`, which add up.

use std::sync::atomic::AtomicBool;

use super::{EdgeRecipe, Fanout, Layout, Recipe, SampleError, Seeds};
use crate::store::{EdgeType, Store};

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
    store: &Store,
    (seeds, recipe): (&Seeds, &Recipe),
    (row_bytes, budget): (&[u64], u64),
    cancelled: &AtomicBool,
) -> Result<Vec<Vec<u32>>, SampleError> {
    let zeros = || -> Vec<Vec<f32>> {
        (store
            .node_types
            .iter()
            .map(|nodes| vec![0.0; nodes.count as usize]))
        .collect()
    };
    let mut expanded = zeros();
    let (mut batches, mut counted) = (0, 0);
    while batches < seeds.epoch.num_batches() && counted < MOST_COUNTED_ROOTS {
        for (node_type, nodes) in seeds
            .roots(store, (batches, recipe.scope), cancelled)?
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

    for hop in 0..recipe.kept_hops() {
        let mut reached = zeros();
        for (edges, wanted) in store.edge_types.iter().zip(&recipe.edge_types) {
            let ends = (&expanded[edges.target][..], &mut reached[edges.source][..]);
            pass_on((edges, wanted), wanted.fanouts[hop], ends, cancelled)?;
        }
        for (total, own) in total.iter_mut().flatten().zip(reached.iter_mut().flatten()) {
            let before = chance(*total);
            *total += *own;
            *own = match recipe.layout {
                Layout::Blocks => chance(*total),
                _ => chance(*own) * (1.0 - before),
            };
        }
        expanded = reached;
    }
    Ok(likeliest(&total, row_bytes, budget))
}

fn pass_on(
    (edges, recipe): (&EdgeType, &EdgeRecipe),
    fanout: Fanout,
    (expanded, reached): (&[f32], &mut [f32]),
    cancelled: &AtomicBool,
) -> Result<(), SampleError> {
    let weight = |position: u64| match (&recipe.held_out, &recipe.weights) {
        (Some(held_out), _) if held_out.positions.contains(position) => 0.0,
        (_, Some(weights)) => weights.column.number(position).float(),
        _ => 1.0,
    };
    let are_alike = recipe.held_out.is_none() && recipe.weights.is_none();
    for (target, &chance) in (0..).zip(expanded).filter(|(_, chance)| **chance > 0.0) {
        SampleError::unless_cancelled(cancelled)?;
        let span = edges.adjacency.span(target);
        let sources = edges.adjacency.edges(span).map(|edge| edge.source as usize);
        let picks = fanout.count(span.degree) as f64;
        let of_share = |share: f64| hazard(chance * (picks * share).min(1.0) as f32);
        if are_alike {
            let each = of_share(1.0 / span.degree as f64);
            sources.for_each(|source| reached[source] += each);
            continue;
        }
        let weights = || (span.first..span.first + span.degree).map(weight);
        let total: f64 = weights().sum();
        for (source, weight) in sources.zip(weights()).filter(|edge| edge.1 > 0.0) {
            reached[source] += of_share(weight / total);
        }
    }
    Ok(())
}

/// A cached byte saves as much as its row is likely, whatever the row's width. Hazards are ranked
/// by their upper 16 bits, which tells them apart to under 1% and needs no sort.
fn likeliest(hazards: &[Vec<f32>], row_bytes: &[u64], budget: u64) -> Vec<Vec<u32>> {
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
