//! Multi-hop neighbour sampling, with the semantics of PyG's `NeighborLoader`.
//!
//! Each hop expands the nodes first seen in the hop before, one edge type after another. The work
//! runs on the current rayon pool, and the result does not depend on the pool's size.

mod expand;
mod key;
mod permutation;
mod pick;
mod relabel;
mod seeds;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use expand::Expansion;
pub use key::{DRAW_VERSION, Key, Purpose};
pub use permutation::Permutation;
pub use pick::Fanout;
use relabel::{NoSuchNode, Relabeller, SpareTables};
pub use seeds::{Epoch, SeedList};

use crate::store::Store;

pub const MAX_SEEDS: u64 = 1 << 24;
/// The highest that [`Sampler::new`] accepts. With the seeds it keeps a batch under 2^31 rows.
pub const MAX_EDGE_LIMIT: u64 = 2_000_000_000;

#[derive(Debug, thiserror::Error)]
pub enum SampleError {
    #[error(
        "the batch would have {edges} edges by hop {hop}, and the limit is {limit}; lower the \
         batch size or the fan-out, or raise the server's --max-batch-edges"
    )]
    TooManyEdges { edges: u64, hop: usize, limit: u64 },

    #[error("the edges of {edge_type:?} are damaged; run `hopfeed verify` on the store")]
    Damaged { edge_type: String },

    #[error(
        "one of these ids has no edge in {edge_type:?}, whose build dropped or merged some; list \
         ids that batches give, or read a range"
    )]
    UnusedId { edge_type: String },

    #[error("the request was cancelled")]
    Cancelled,
}

/// How to sample, apart from the seeds and the key.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub seed_type: usize,
    pub hops: usize,
    /// One for each edge type of the store.
    pub edge_types: Vec<EdgeRecipe>,
}

#[derive(Clone, Debug)]
pub struct EdgeRecipe {
    /// One for each hop.
    pub fanouts: Vec<Fanout>,
    pub keep_ids: bool,
    /// Positions are what edge columns are gathered by.
    pub keep_positions: bool,
}

/// Holds every type of the store, reached or not, in the store's order.
#[derive(Debug, PartialEq, Eq)]
pub struct Subgraph {
    pub nodes: Vec<SampledNodes>,
    pub edges: Vec<SampledEdges>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SampledNodes {
    /// The node of each row: the seeds, then the others as they first appeared.
    pub numbers: Vec<u32>,
    /// The seeds, then the nodes that each hop added.
    pub per_hop: Vec<u32>,
}

/// Edges by hop and then by target. The ends are rows of [`SampledNodes::numbers`].
#[derive(Debug, Default, PartialEq, Eq)]
pub struct SampledEdges {
    pub sources: Vec<u32>,
    pub targets: Vec<u32>,
    /// The ids as stored: one word each, or two with the low one first.
    pub id_words: Option<Vec<u32>>,
    pub positions: Option<Vec<u64>>,
    pub per_hop: Vec<u32>,
}

#[derive(Debug)]
pub struct Sampler {
    max_edges: u64,
    spare_tables: SpareTables,
}

impl Sampler {
    /// A batch of more than `max_edges` edges is refused before their memory is taken.
    pub fn new(max_edges: u64) -> Self {
        Self {
            max_edges: max_edges.min(MAX_EDGE_LIMIT),
            spare_tables: SpareTables::default(),
        }
    }

    /// The seeds must exist, and be at most [`MAX_SEEDS`].
    pub fn sample(
        &self,
        store: &Store,
        recipe: &Recipe,
        seeds: &[u32],
        batch_key: Key,
        cancelled: &AtomicBool,
    ) -> Result<Subgraph, SampleError> {
        let key = batch_key.with_list(seeds);
        let mut reached: Vec<Relabeller> = (store.node_types.iter())
            .zip(expected_nodes(store, recipe, seeds.len()))
            .map(|(nodes, expected)| Relabeller::new(nodes.count, expected, &self.spare_tables))
            .collect();
        reached[recipe.seed_type].add_seeds(seeds);
        let mut layers = Layers::new(&reached);
        let mut edges: Vec<SampledEdges> = recipe.edge_types.iter().map(no_edges).collect();
        let mut total_edges = 0u64;

        for hop in 0..recipe.hops {
            for ((edge_type, wanted), drawn) in
                (store.edge_types.iter().zip(&recipe.edge_types)).zip(&mut edges)
            {
                let rows = layers.frontier(edge_type.target);
                let frontier = &reached[edge_type.target].nodes()[rows.clone()];
                let expansion = Expansion::new(&edge_type.adjacency, frontier, wanted.fanouts[hop]);
                total_edges = total_edges.saturating_add(expansion.num_edges());
                if total_edges > self.max_edges {
                    return Err(SampleError::TooManyEdges {
                        edges: total_edges,
                        hop: hop + 1,
                        limit: self.max_edges,
                    });
                }

                // Keyed by name, so that adding an edge type leaves the others' draws alone.
                let hop_key = key.with(hop as u64).with_list(edge_type.name.as_bytes());
                let relabeller = &mut reached[edge_type.source];
                relabeller.reserve(expansion.num_edges());
                expansion.draw(hop_key, rows.start as u32, drawn, |sources| {
                    if cancelled.load(Ordering::Relaxed) {
                        return Err(SampleError::Cancelled);
                    }
                    relabeller
                        .relabel(sources)
                        .map_err(|NoSuchNode| SampleError::Damaged {
                            edge_type: edge_type.name.clone(),
                        })
                })?;
                drawn.per_hop.push(expansion.num_edges() as u32);
            }
            layers.close_hop(&reached);
        }

        let nodes = (reached.into_iter().zip(layers.0))
            .map(|(relabeller, ends)| SampledNodes {
                numbers: relabeller.finish(&self.spare_tables),
                per_hop: (ends.windows(2).map(|pair| (pair[1] - pair[0]) as u32)).collect(),
            })
            .collect();
        Ok(Subgraph { nodes, edges })
    }
}

fn no_edges(recipe: &EdgeRecipe) -> SampledEdges {
    SampledEdges {
        id_words: recipe.keep_ids.then(Vec::new),
        positions: recipe.keep_positions.then(Vec::new),
        ..SampledEdges::default()
    }
}

/// For each node type: 0, and the number of rows after the seeds and after each finished hop.
struct Layers(Vec<Vec<usize>>);

impl Layers {
    fn new(seeded: &[Relabeller]) -> Self {
        let mut layers = Self(vec![vec![0]; seeded.len()]);
        layers.close_hop(seeded);
        layers
    }

    fn close_hop(&mut self, reached: &[Relabeller]) {
        for (ends, relabeller) in self.0.iter_mut().zip(reached) {
            ends.push(relabeller.nodes().len());
        }
    }

    fn frontier(&self, node_type: usize) -> Range<usize> {
        let ends = &self.0[node_type];
        ends[ends.len() - 2]..ends[ends.len() - 1]
    }
}

/// A guess at the rows of each type, from mean degrees. It steers speed, never the result.
fn expected_nodes(store: &Store, recipe: &Recipe, seeds: usize) -> Vec<u64> {
    let mut total = vec![0u64; store.node_types.len()];
    total[recipe.seed_type] = seeds as u64;
    let mut frontier = total.clone();
    for hop in 0..recipe.hops {
        let mut next = vec![0u64; total.len()];
        for (edges, wanted) in store.edge_types.iter().zip(&recipe.edge_types) {
            let targets = u64::from(edges.adjacency.num_targets()).max(1);
            let degree = edges.adjacency.num_edges().div_ceil(targets);
            let picks = wanted.fanouts[hop].count(degree).min(degree);
            let added = frontier[edges.target].saturating_mul(picks);
            next[edges.source] = next[edges.source].saturating_add(added);
            total[edges.source] = total[edges.source].saturating_add(added);
        }
        frontier = next;
    }
    total
}
