//! Lists in-edges by node number, for the ways of choosing nodes that give no rows as they go.

use super::choose::{Choice, Chooser, Draw, HopRequest, Keep};
use super::filter::{EdgeFilter, Frontier};
use super::{Fanout, Key, Limits, Method, Purpose, SampleError, SampledEdges};
use crate::Graph;

/// A list of fewer edges is not worth a reservation, which takes a lock.
const LEAST_RESERVED_EDGES: u64 = 1 << 14;
/// Its ends, its position and its weight, and its rank while it is picked.
const EDGE_BYTES: u64 = 48;

#[derive(Clone, Copy)]
pub struct Stepper<'a> {
    pub graph: &'a Graph,
    /// One for each edge type.
    pub filters: &'a [EdgeFilter<'a>],
    pub limits: Limits<'a>,
}

/// Nodes of one type, which may repeat.
#[derive(Clone, Default)]
pub struct Visits {
    pub nodes: Vec<u32>,
    /// The seed of each, in a disjoint batch.
    pub groups: Vec<u32>,
    /// What each one's draws are keyed by, unless that is its place.
    pub keys: Vec<u32>,
}

impl Visits {
    pub fn frontier(&self) -> Frontier<'_> {
        Frontier {
            first_row: 0,
            nodes: &self.nodes,
            groups: &self.groups,
            keys: &self.keys,
        }
    }

    pub fn at(&self, places: &[u32]) -> Self {
        let pick = |list: &[u32]| {
            (places
                .iter()
                .filter_map(|&at| list.get(at as usize))
                .copied())
            .collect()
        };
        Self {
            nodes: pick(&self.nodes),
            groups: pick(&self.groups),
            keys: pick(&self.keys),
        }
    }
}

impl Stepper<'_> {
    /// Whether no step waits for another shard, so that many small ones cost no more than a large one.
    pub fn is_local(&self) -> bool {
        (self.filters.iter()).all(|of| of.source.is_local(of.edges.adjacency.records()))
    }

    /// For what a task holds beside the batch. As many tasks run as there are threads.
    pub fn reserve_scratch(&self, bytes: u64) -> Result<(), SampleError> {
        let tasks = if self.is_local() {
            rayon::current_num_threads()
        } else {
            1
        };
        (self.limits.reserve_scratch)(bytes.saturating_mul(tasks as u64))
    }

    /// The sources are node numbers, and the targets are places in the frontier.
    pub fn list(
        &self,
        edge_type: usize,
        frontier: Frontier,
        (choice, keep): (Choice, Keep),
    ) -> Result<SampledEdges, SampleError> {
        let (filter, mut edges) = (&self.filters[edge_type], keep.lists());
        let make_room = |count: u64| match count < LEAST_RESERVED_EDGES {
            true => Ok(()),
            false => (self.limits.check_edges(count))
                .and_then(|()| self.reserve_scratch(count * EDGE_BYTES)),
        };
        let chooser = Chooser {
            make_room: &make_room,
            reserve_scratch: self.limits.reserve_scratch,
            cancelled: self.limits.cancelled,
        };
        let chosen = chooser.choose(HopRequest {
            filter,
            frontier,
            choice,
            keep,
        })?;
        make_room(chosen.num_edges())?;
        let count = self.graph.node_types[filter.edges.source].count;
        chosen.draw(&mut edges, |sources, _| match sources.iter().max() {
            Some(&largest) if largest >= count => Err(filter.damaged()),
            _ => SampleError::unless_cancelled(self.limits.cancelled),
        })?;
        SampleError::unless_cancelled(self.limits.cancelled).map(|()| edges)
    }

    pub fn draw(
        &self,
        edge_type: usize,
        frontier: Frontier,
        (fanout, key): (Fanout, Key),
    ) -> Result<SampledEdges, SampleError> {
        self.list(edge_type, frontier, (drawn(fanout, key), Keep::default()))
    }

    /// Every eligible in-edge, and the weight of each if the type has any.
    pub fn all(
        &self,
        edge_type: usize,
        frontier: Frontier,
    ) -> Result<(SampledEdges, Vec<f64>), SampleError> {
        let weights = self.filters[edge_type].config.weights.as_ref();
        let keep = Keep {
            ids: false,
            positions: weights.is_some(),
        };
        let edges = self.list(
            edge_type,
            frontier,
            (drawn(Fanout::All, Key::new(Purpose::Neighbors)), keep),
        )?;
        let weights = match weights.zip(edges.positions.as_ref()) {
            Some((weights, positions)) => self.graph.source.numbers(&weights.column, positions)?,
            None => Vec::new(),
        };
        Ok((
            edges,
            weights.into_iter().map(|weight| weight.float()).collect(),
        ))
    }
}

fn drawn(fanout: Fanout, key: Key) -> Choice<'static> {
    Choice::Drawn(Draw {
        method: Method::Neighbor,
        last: false,
        fanout,
        key,
    })
}
