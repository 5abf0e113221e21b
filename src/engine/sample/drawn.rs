//! Lists of all nodes of a type, from which seeds are drawn uniformly or by the edges.

use std::sync::Arc;

use hopfeed_store::EdgeType;

use super::WeightedList;
use crate::Graph;
use crate::index::{IndexError, Indexes, RunningSums};
use crate::source::PeerError;

const NODES_PER_CALL: u32 = 1 << 18;

/// Every one of this many items has the same weight.
#[derive(Debug)]
pub struct Uniform(pub u64);

/// A node's weight is its count of out-edges of this edge type, which has some.
#[derive(Debug)]
pub struct EdgeSources(pub Graph, pub usize);

impl WeightedList for Uniform {
    fn items_at(&self, shares: &[f64]) -> Result<Vec<u64>, PeerError> {
        let item = |share: &f64| ((share * self.0 as f64) as u64).min(self.0 - 1);
        Ok(shares.iter().map(item).collect())
    }
}

impl WeightedList for EdgeSources {
    fn items_at(&self, shares: &[f64]) -> Result<Vec<u64>, PeerError> {
        let (graph, edges) = (&self.0, &self.0.edge_types[self.1]);
        let positions = Uniform(edges.adjacency.num_edges()).items_at(shares)?;
        let drawn = graph.source.read_edges(edges, &positions)?;
        Ok(drawn.into_iter().map(|edge| edge.source.into()).collect())
    }
}

/// A node's weight is the product of its in-degrees in these types, which have the same targets.
pub fn by_degrees(
    graph: &Graph,
    indexes: &Indexes,
    types: &[&EdgeType],
) -> Result<Arc<RunningSums>, IndexError> {
    let count = types[0].adjacency.num_targets();
    let key = format!(
        "degree sums {count} {:?}",
        Vec::from_iter(types.iter().map(|of| &of.digest))
    );
    indexes.get_sized(key, 8 * u64::from(count), |_| {
        let mut weights = vec![1.0; count as usize];
        for (weights, first) in weights
            .chunks_mut(NODES_PER_CALL as usize)
            .zip((0..count).step_by(NODES_PER_CALL as usize))
        {
            let nodes = Vec::from_iter(first..first + weights.len() as u32);
            for edges in types {
                let spans = graph.source.find_spans(edges, &nodes)?;
                (weights.iter_mut().zip(spans))
                    .for_each(|(weight, span)| *weight *= span.degree as f64);
            }
        }
        Ok(RunningSums::of(weights))
    })
}
