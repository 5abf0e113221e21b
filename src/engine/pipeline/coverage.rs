//! How often a sampler's subgraphs hold each node and edge, from which GraphSAINT's norms follow
//! (Zeng and others, 2020). The arithmetic is PyG's.

use hopfeed_store::Allotted;

use super::output::SampledBatch;
use super::{Batch, PipelineError, Settings};
use crate::Graph;
use crate::index::Arena;
use crate::sample::{Limits, SeedRules, sample};

/// Stands for a count of zero.
const NEVER_SEEN: f32 = 0.1;
const MOST_EDGE_NORM: f32 = 1e4;

/// The counts are `u32`, by type, and then by node or by position.
#[derive(Debug)]
pub struct Coverage {
    num_batches: u64,
    nodes: Vec<Allotted>,
    edges: Vec<Allotted>,
}

impl Coverage {
    /// Draws whole epochs until they have `coverage` times the graph's nodes.
    pub fn count(
        (graph, mut batch): (&Graph, Batch),
        coverage: u32,
        (settings, arena): (&Settings, &Arena),
    ) -> Result<Self, PipelineError> {
        let limits = Limits {
            max_edges: settings.max_batch_edges,
            max_nodes: settings.max_batch_nodes,
            cancelled: arena.abandoned(),
            ..Limits::unlimited()
        };
        let sizes = || graph.node_types.iter().map(|of| u64::from(of.count));
        let of_edges =
            (graph.edge_types.iter().zip(&mut batch.config.edge_types)).map(|(edges, config)| {
                config.keep_positions = true;
                arena.zeros::<u32>(if config.is_completed() {
                    edges.adjacency.num_edges()
                } else {
                    0
                })
            });
        let mut counts = Self {
            num_batches: 0,
            edges: of_edges.collect::<Result<_, _>>()?,
            nodes: (sizes().map(|size| arena.zeros::<u32>(size))).collect::<Result<_, _>>()?,
        };
        let (wanted, mut seen) = (sizes().sum::<u64>().saturating_mul(coverage.into()), 0);
        while seen < wanted && batch.seeds.epoch.num_batches() > 0 {
            for index in 0..batch.seeds.epoch.num_batches() {
                arena.check()?;
                batch.index = index;
                let roots = batch.roots(graph, limits.cancelled)?;
                let subgraph = sample(
                    graph,
                    &batch.config,
                    (&roots, &SeedRules::default()),
                    limits,
                )?;
                for (counts, nodes) in counts.nodes.iter_mut().zip(&subgraph.nodes) {
                    add_ones(counts, nodes.numbers.iter().map(|&node| node.into()));
                    seen += nodes.numbers.len() as u64;
                }
                for (counts, edges) in counts.edges.iter_mut().zip(&subgraph.edges) {
                    add_ones(counts, edges.positions.iter().flatten().copied());
                }
                counts.num_batches += 1;
            }
            batch.seeds.epoch.number += 1;
        }
        Ok(counts)
    }

    pub(super) fn node_norms(
        &self,
        graph: &Graph,
        sampled: &SampledBatch,
        node_type: usize,
    ) -> Vec<f32> {
        let (counts, total) = (
            self.nodes[node_type].items::<u32>(),
            graph.node_types[node_type].count,
        );
        let norm = |&node: &u32| {
            self.num_batches as f32 / (counts[node as usize] as f32).max(NEVER_SEEN) / total as f32
        };
        sampled.nodes[node_type].numbers.iter().map(norm).collect()
    }

    pub(super) fn edge_norms(
        &self,
        graph: &Graph,
        sampled: &SampledBatch,
        edge_type: usize,
    ) -> Vec<f32> {
        let (source_type, edges) = (
            graph.edge_types[edge_type].source,
            &sampled.edges[edge_type],
        );
        let (of_nodes, of_edges) = (
            self.nodes[source_type].items::<u32>(),
            self.edges[edge_type].items::<u32>(),
        );
        let of_rows = sampled.nodes[source_type]
            .numbers
            .iter()
            .map(|&node| of_nodes[node as usize] as f32);
        let of_rows = Vec::from_iter(of_rows);
        let norm = |(&row, &position): (&u32, &u64)| match of_rows[row as usize]
            / of_edges[position as usize] as f32
        {
            ratio if ratio.is_nan() => NEVER_SEEN,
            ratio => ratio.min(MOST_EDGE_NORM),
        };
        edges
            .sources
            .iter()
            .zip(&edges.positions)
            .map(norm)
            .collect()
    }
}

fn add_ones(counts: &mut Allotted, places: impl Iterator<Item = u64>) {
    let counts = counts.items_mut::<u32>();
    places.for_each(|place| counts[place as usize] = counts[place as usize].saturating_add(1));
}
