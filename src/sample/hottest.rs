//! Which nodes a batch is likeliest to hold, for a client that caches rows.
//!
//! As in SALIENT++ (Kaler and others, 2023), the chances of the seeds are passed on hop by hop, as
//! if draws were independent. They are kept as hazards, `-ln(1 - chance)`, which add up.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

use super::spread::NamedRules;
use super::{EdgeRecipe, Fanout, Layout, Recipe, SampleError, Seeds};
use crate::store::shards::{PeerError, Topic, raw};
use crate::store::{EdgeType, Store};

/// The seeds' chances are counted over an epoch, or over this many rows of it.
const MOST_COUNTED_ROOTS: usize = 1 << 22;
/// Keeps hazards finite.
const SUREST: f32 = 0.999_999;

/// A peer is sent this many targets at a time, and stops early at this many edges.
const TARGETS_PER_CALL: usize = 1 << 15;
const EDGES_PER_ANSWER: usize = 1 << 20;

/// For what a peer's targets pass on to their sources.
#[derive(Serialize, Deserialize)]
pub struct HazardsAsked {
    pub rules: NamedRules,
    fanout: Fanout,
    /// With their chances.
    targets: Vec<(u32, f32)>,
}

/// Edge by edge, so that they add up as they would on one server.
#[derive(Default, Serialize, Deserialize)]
pub struct Hazards {
    targets_done: usize,
    #[serde(with = "raw")]
    sources: Vec<u32>,
    #[serde(with = "raw")]
    hazards: Vec<f32>,
}

impl HazardsAsked {
    pub fn answer(&self, of: (&EdgeType, &EdgeRecipe)) -> Result<Hazards, PeerError> {
        let (mut found, held) = (Hazards::default(), of.0.adjacency.held_targets());
        for &target in &self.targets {
            PeerError::unless(held.contains(&target.0))?;
            pass_on_from(of, self.fanout, target, |source, hazard| {
                found.sources.push(source);
                found.hazards.push(hazard);
            });
            found.targets_done += 1;
            if found.sources.len() >= EDGES_PER_ANSWER {
                break;
            }
        }
        Ok(found)
    }
}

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
    let among = |nodes: Range<u64>| {
        let chances =
            (nodes.start as u32..nodes.end as u32).map(|node| (node, expanded[node as usize]));
        chances.filter(|(_, chance)| *chance > 0.0)
    };
    let mut add = |source: u32, hazard: f32| reached[source as usize] += hazard;
    let owners = edges.adjacency.owners();
    for shard in 0..owners.map_or(1, |owners| owners.group.own.count) {
        let mut targets = among(owners.map_or(0..expanded.len() as u64, |of| of.range(shard)));
        let Some(group) = owners
            .map(|of| &of.group)
            .filter(|of| of.own.index != shard)
        else {
            for target in targets {
                SampleError::unless_cancelled(cancelled)?;
                pass_on_from((edges, recipe), fanout, target, &mut add);
            }
            continue;
        };
        let mut asked = HazardsAsked {
            rules: NamedRules::of(edges, recipe),
            fanout,
            targets: targets.by_ref().take(TARGETS_PER_CALL).collect(),
        };
        while !asked.targets.is_empty() {
            let found: Hazards = group
                .ask(shard, Topic::Hazards, &asked)
                .decoded(cancelled)?;
            (found.sources.into_iter().zip(found.hazards)).for_each(|edge| add(edge.0, edge.1));
            asked.targets.drain(..found.targets_done);
            (asked.targets).extend(targets.by_ref().take(found.targets_done));
        }
    }
    Ok(())
}

/// Hands `add` each source of a target that is here, with its hazard.
#[inline(always)]
fn pass_on_from(
    (edges, recipe): (&EdgeType, &EdgeRecipe),
    fanout: Fanout,
    (target, chance): (u32, f32),
    mut add: impl FnMut(u32, f32),
) {
    let span = edges.adjacency.span(target);
    let sources = edges.adjacency.edges(span).map(|edge| edge.source);
    let picks = fanout.count(span.degree) as f64;
    let of_share = |share: f64| hazard(chance * (picks * share).min(1.0) as f32);
    if recipe.held_out.is_none() && recipe.weights.is_none() {
        let each = of_share(1.0 / span.degree as f64);
        return sources.for_each(|source| add(source, each));
    }
    let weight = |position: u64| match (&recipe.held_out, &recipe.weights) {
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
