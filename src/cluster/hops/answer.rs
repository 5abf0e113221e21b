//! The owner's side of a call for picks.

use hopfeed_engine::Graph;
use hopfeed_engine::index::{IndexError, Indexes};
use hopfeed_engine::sample::{
    Choice, Chooser, EdgeConfig, EdgeFilter, Frontier, HopRequest, Limits, Relabeller, SampleError,
};
use hopfeed_engine::source::{LocalFiles, PeerError};

use super::{NamedChoice, NamedHops, Picked, PicksAnswer, PicksRequest, Targets};
use crate::rpc::encode;

pub struct PicksPlan {
    request: PicksRequest,
    /// One for each edge type.
    configs: Vec<EdgeConfig>,
}

impl NamedHops {
    pub(super) fn need_indexes(&self) -> bool {
        self.all.iter().any(|hop| hop.rules.need_indexes())
    }
}

impl PicksRequest {
    pub fn needs_indexes(&self) -> bool {
        self.hops.need_indexes()
    }

    pub fn plan(self, graph: &Graph, indexes: &Indexes) -> Result<PicksPlan, IndexError> {
        PeerError::unless(self.hops.all.len() <= graph.edge_types.len())?;
        let configs = self
            .hops
            .all
            .iter()
            .map(|hop| hop.rules.config(graph, indexes));
        Ok(PicksPlan {
            configs: configs.collect::<Result<_, _>>()?,
            request: self,
        })
    }
}

impl NamedChoice {
    /// The rows and the groups that its set takes.
    fn num_members(&self) -> u64 {
        match self {
            Self::Among { nodes, groups } => {
                nodes.len() as u64 + u64::from(groups.iter().copied().max().unwrap_or(0))
            }
            _ => 0,
        }
    }
}

impl PicksPlan {
    /// Edges are read only once it is known that the caller has room for them.
    pub fn answer(&self, graph: &Graph, limits: Limits) -> Result<Vec<u8>, SampleError> {
        let PicksRequest { request, hops } = &self.request;
        let mut filters = Vec::new();
        // A call that only prepares has no targets, and no seeds' times to make a filter with.
        for (hop, config) in (hops.all.iter().zip(&self.configs)).take(request.targets.len()) {
            let edges = graph.edge_type(&hop.rules.edge_type)?;
            filters.push(EdgeFilter::new(
                &LocalFiles,
                edges,
                config,
                &hops.seed_rules,
            ));
        }
        let (mut chosen, mut num_edges, mut num_nodes) = (Vec::new(), 0u64, 0);
        for ((hop, filter), targets) in hops.all.iter().zip(&filters).zip(&request.targets) {
            num_nodes += targets.nodes.len() as u64;
            let nodes = num_nodes + hop.choice.num_members();
            let make_room =
                |edges: u64| limits.reserve_picks(num_edges.saturating_add(edges), nodes);
            make_room(0)?;
            targets.check(filter)?;
            let members;
            let choice = match &hop.choice {
                NamedChoice::Drawn(draw) => Choice::Drawn(*draw),
                NamedChoice::From => Choice::From {
                    sources: &[],
                    ids: &[],
                },
                NamedChoice::Among { nodes, groups } => {
                    let count = graph.node_types[filter.edges.source].count;
                    PeerError::unless(nodes.iter().all(|&node| node < count))?;
                    members = Relabeller::of_members(count, nodes, groups);
                    Choice::Among(&members)
                }
            };
            let hop_request = HopRequest {
                filter,
                frontier: Frontier::default(),
                choice,
                keep: hop.keep,
            };
            let chooser = Chooser {
                make_room: &make_room,
                reserve_scratch: limits.reserve_scratch,
                cancelled: limits.cancelled,
            };
            let expansion = targets.choose(hop_request, chooser)?;
            num_edges += expansion.num_edges();
            chosen.push((expansion, hop.keep));
        }
        if num_edges > request.room {
            return Ok(encode(&PicksAnswer::Err(num_edges)));
        }
        let read = chosen
            .iter()
            .map(|(of, keep)| Picked::read(of, *keep, limits.cancelled));
        Ok(encode(&PicksAnswer::Ok(read.collect::<Result<_, _>>()?)))
    }
}

impl Targets {
    fn check(&self, filter: &EdgeFilter) -> Result<(), PeerError> {
        let held = filter.edges.adjacency.held_targets();
        let are_here = self.nodes.iter().all(|node| held.contains(node));
        PeerError::unless(are_here && self.keys.len() == self.nodes.len())
    }
}
