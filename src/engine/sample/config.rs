//! How to sample, apart from the seeds and the key.

use std::sync::Arc;

use hopfeed_store::Number;
use serde::{Deserialize, Serialize};

use super::{Clock, Fanout, PageRank, TimeBounds, Walks};
use crate::index::{BySource, EdgeWeights, HeldOut};

#[derive(Clone, Debug)]
pub struct SamplerConfig {
    pub hops: usize,
    pub choice: NodeChoice,
    /// Each node has one row, by group and ascending.
    pub sorts_nodes: bool,
    pub layout: Layout,
    pub method: Method,
    pub scope: Scope,
    /// The one time of seeds that share their subgraph.
    pub as_of: Option<(TimeBounds, Number)>,
    /// In a disjoint batch, no subgraph depends on the other seeds.
    pub independent: bool,
    /// The last hop adds no rows or edges. Its sources are only listed, to be summed.
    pub aggregates: bool,
    /// Also list every edge from a seed to a row of the batch.
    pub seed_edges: bool,
    /// One for each edge type of the store.
    pub edge_types: Vec<EdgeConfig>,
}

impl SamplerConfig {
    pub fn time_bounds(&self) -> Option<TimeBounds> {
        match self.scope {
            Scope::Timed(bounds) => Some(bounds),
            Scope::Shared | Scope::Disjoint => self.as_of.map(|(bounds, _)| bounds),
        }
    }

    pub fn has_independent_seeds(&self) -> bool {
        self.independent && !matches!(self.scope, Scope::Shared)
    }

    /// The hops whose nodes and edges are in the batch.
    pub fn kept_hops(&self) -> usize {
        self.hops - usize::from(self.aggregates)
    }
}

/// How a batch's nodes follow from its seeds.
#[derive(Clone, Debug)]
pub enum NodeChoice {
    Hops,
    /// Hops that expand a node as often as it is drawn.
    Revisits,
    Walks(Walks),
    PageRank(PageRank),
}

/// Which nodes a hop expands, and which edges the batch has in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Directional,
    Blocks,
    Bidirectional,
    Induced,
}

impl Layout {
    /// Whether the batch's edges are the drawn ones, hop by hop.
    pub fn is_as_drawn(self) -> bool {
        matches!(self, Self::Directional | Self::Blocks)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// Each target draws by itself.
    Neighbor,
    /// A hop's targets share a random number for each source.
    Labor,
    LaborAcrossHops,
}

/// What the seeds of a batch have in common.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// One subgraph, with a row for each node.
    Shared,
    /// Nothing: each has a subgraph of its own.
    Disjoint,
    /// The same, and each subgraph has its seed's time.
    Timed(TimeBounds),
}

#[derive(Clone, Debug, Default)]
pub struct EdgeConfig {
    /// One for each hop.
    pub fanouts: Vec<Fanout>,
    pub keep_ids: bool,
    /// Positions are what edge columns are gathered by.
    pub keep_positions: bool,
    pub weights: Option<EdgeWeights>,
    pub held_out: Option<Arc<HeldOut>>,
    pub clock: Option<Clock>,
    /// The ways in which this type's edges may not join the ends of a link that is a seed, ascending.
    pub excluded: Vec<Exclusion>,
    pub completion: Completion,
    /// [`Completion::MirrorOf`] needs it, and an induced batch is faster at hubs with it.
    pub by_source: Option<BySource>,
}

impl EdgeConfig {
    /// Whether an induced batch has edges of this type.
    pub fn is_completed(&self) -> bool {
        self.completion != Completion::Nothing
    }

    pub fn depends_on_seeds(&self) -> bool {
        self.clock.is_some() || !self.excluded.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Exclusion {
    /// Its place among the seeds' types.
    pub link_type: usize,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Direction {
    Along,
    Against,
}

/// What an induced or a bidirectional batch adds to a type's edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Completion {
    /// If it is bidirectional, the mirror images of its own edges, where its ends are of one type.
    #[default]
    Own,
    /// If it is bidirectional, those of its edges that mirror the drawn edges of this other type.
    MirrorOf(usize),
    Nothing,
}
