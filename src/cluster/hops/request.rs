//! The caller's side of a call for picks.

use hopfeed_engine::sample::{
    Choice, Chooser, EdgeConfig, Frontier, HopRequest, Keep, SampleError,
};
use hopfeed_engine::source::{HopEdges, PeerError};
use hopfeed_store::Store;

use super::{
    MergedPicks, NamedChoice, NamedHop, NamedHops, NamedRules, Picked, PicksAnswer, ShardRequest,
    Targets,
};
use crate::ShardedSource;
use crate::rpc::{RpcMethod, encode};

/// Room is tried for this many times the mean degree a node, since hubs are reached most often, ...
const DEGREES_GUESSED: u64 = 4;
/// ... for this many edges a node in a sparse type, and for this many a peer in any case.
const LEAST_EACH: u64 = 32;
const LEAST_ROOM: u64 = 1 << 14;
/// Few of a node's edges come from within a batch.
const INDUCED_EACH: u64 = 8;

/// The owner of each node, and each shard's targets.
fn route(hop: &HopRequest) -> (Vec<u32>, Vec<Targets>) {
    let owners = (hop.filter.edges.adjacency.owners()).expect("all types are sharded alike");
    let Frontier {
        first_row,
        nodes,
        groups,
        keys,
    } = hop.frontier;
    let (sources, ids) = match hop.choice {
        Choice::From { sources, ids } => (sources, ids),
        _ => Default::default(),
    };
    let owner_of = Vec::from_iter(nodes.iter().map(|&node| owners.of(node.into()) as u32));
    let mut all = vec![Targets::default(); owners.shard.count];
    for (index, (&node, &owner)) in nodes.iter().zip(&owner_of).enumerate() {
        let targets = &mut all[owner as usize];
        targets.nodes.push(node);
        targets
            .keys
            .push(keys.get(index).copied().unwrap_or(first_row + index as u32));
        targets.groups.extend(groups.get(index));
        targets.sources.extend(sources.get(index));
        targets.ids.extend(ids.get(index));
    }
    (owner_of, all)
}

fn by_name(hop: &HopRequest) -> NamedHop {
    let choice = match hop.choice {
        Choice::Drawn(draw) => NamedChoice::Drawn(draw),
        Choice::Among(members) if !hop.frontier.nodes.is_empty() => NamedChoice::Among {
            nodes: members.all().nodes.to_vec(),
            groups: members.all().groups.to_vec(),
        },
        _ => NamedChoice::From,
    };
    NamedHop {
        rules: NamedRules::of(hop.filter.edges, hop.filter.config),
        choice,
        keep: hop.keep,
    }
}

fn guess_edges_a_node(hop: &HopRequest) -> u64 {
    let degree = DEGREES_GUESSED * hop.filter.edges.adjacency.mean_degree();
    match hop.choice {
        Choice::Drawn(draw) => draw.fanout.count(degree.max(LEAST_EACH)),
        Choice::Among(_) => INDUCED_EACH,
        Choice::From { .. } => 1,
    }
}

fn total_room(requests: &[(usize, ShardRequest)]) -> u64 {
    (requests.iter()).fold(0, |sum, (_, request)| request.room.saturating_add(sum))
}

impl ShardedSource {
    /// Makes one call to each peer for all edge types.
    ///
    /// An answer may be no larger than the room that has been made for it. Where a guess at that
    /// was too low, or its memory was not free, the peer says how much it needs and is asked again.
    pub fn fetch_hop(
        &self,
        hop_requests: &[HopRequest],
        chooser: Chooser,
    ) -> Result<Vec<Box<dyn HopEdges>>, SampleError> {
        let mut requests =
            Vec::from_iter((0..self.own.count).map(|peer| (peer, ShardRequest::default())));
        let (mut all, mut hops) = (Vec::new(), NamedHops::default());
        for hop in hop_requests {
            let (owner_of, routed) = route(hop);
            all.push(MergedPicks::new(hop, owner_of, self.own.count));
            hops.all.push(by_name(hop));
            for ((_, request), targets) in requests.iter_mut().zip(routed) {
                let guess = guess_edges_a_node(hop).saturating_mul(targets.nodes.len() as u64);
                request.room = request.room.saturating_add(guess);
                request.targets.push(targets);
            }
        }
        if hop_requests
            .iter()
            .any(|hop| hop.filter.config.depends_on_seeds())
        {
            hops.seed_rules = hop_requests[0].filter.rules.clone();
        }
        let (_, own) = requests.swap_remove(self.own.index);
        requests.retain(|(_, request)| request.targets.iter().any(|of| !of.nodes.is_empty()));
        (requests.iter_mut()).for_each(|(_, request)| request.room = request.room.max(LEAST_ROOM));
        if (chooser.make_room)(total_room(&requests)).is_err() {
            requests
                .iter_mut()
                .for_each(|(_, request)| request.room = 0);
        }
        let hops = encode(&hops).into();
        let call = |(peer, request): &(usize, ShardRequest)| {
            self.call_with(*peer, RpcMethod::Picks, request, &hops)
        };
        let mut calls: Vec<_> = requests.iter().map(call).collect();

        let (mut held, promised) = (0, total_room(&requests));
        for ((hop, targets), merged) in hop_requests.iter().zip(&own.targets).zip(&mut all) {
            let make_room = |edges: u64| {
                let needed = edges.saturating_add(held);
                // Beside a guess there may be no room, where there is beside the answers.
                (chooser.make_room)(needed.saturating_add(promised))
                    .or_else(|_| (chooser.make_room)(needed))
            };
            let chooser = Chooser {
                make_room: &make_room,
                ..chooser
            };
            let picked =
                Picked::read(&targets.choose(*hop, chooser)?, hop.keep, chooser.cancelled)?;
            held += picked.sources.len() as u64;
            merged.add(self.own.index, picked);
        }
        while !requests.is_empty() {
            let mut again = Vec::new();
            for ((peer, request), call) in requests.into_iter().zip(calls) {
                match call.decoded::<PicksAnswer>(chooser.cancelled)? {
                    Err(room) => {
                        PeerError::unless(room > request.room)?;
                        again.push((peer, ShardRequest { room, ..request }));
                    }
                    Ok(parts) => {
                        PeerError::unless(parts.len() == all.len())?;
                        for (merged, picked) in all.iter_mut().zip(parts) {
                            held += picked.sources.len() as u64;
                            merged.add(peer, picked);
                        }
                    }
                }
            }
            requests = again;
            (chooser.make_room)(total_room(&requests).saturating_add(held))?;
            calls = requests.iter().map(call).collect();
        }
        Ok(all
            .into_iter()
            .map(|merged| Box::new(merged) as _)
            .collect())
    }

    /// Has the peers build the indexes that picks by these configs need, and waits for them.
    pub fn prepare_peers(&self, store: &Store, configs: &[EdgeConfig]) -> Result<(), PeerError> {
        let all = (store.edge_types.iter().zip(configs)).map(|(edges, wanted)| NamedHop {
            rules: NamedRules::of(edges, wanted),
            choice: NamedChoice::From,
            keep: Keep::default(),
        });
        let hops = NamedHops {
            all: all.collect(),
            ..NamedHops::default()
        };
        match hops.need_indexes() || self.is_derived() {
            true => self.tell_all(RpcMethod::Picks, &(ShardRequest::default(), hops)),
            false => Ok(()),
        }
    }
}
