//! Picks in a graph whose in-edges are divided among shards.
//!
//! A node's picks depend on nothing but its own in-edges, the rules and its row's key. So each
//! owner is sent its nodes with their keys, and the answers are merged back into the frontier's
//! order. That gives the edges that one server would have drawn.

mod answer;
mod merged;
mod request;
mod rules;

use std::sync::atomic::AtomicBool;

use hopfeed_engine::sample::{
    Choice, Chooser, Draw, Expansion, Frontier, HopRequest, Keep, SampleError, SeedRules,
};
use merged::MergedPicks;
pub use rules::NamedRules;
use serde::{Deserialize, Serialize};

use crate::rpc::raw;

#[derive(Deserialize)]
pub struct PicksRequest {
    request: ShardRequest,
    hops: NamedHops,
}

/// The part of the request that differs from peer to peer.
#[derive(Default, Serialize, Deserialize)]
struct ShardRequest {
    /// The most edges that the caller has memory for.
    room: u64,
    /// One for each edge type.
    targets: Vec<Targets>,
}

#[derive(Default, Serialize, Deserialize)]
struct NamedHops {
    seed_rules: SeedRules,
    all: Vec<NamedHop>,
}

/// A [`HopRequest`], without its frontier.
#[derive(Serialize, Deserialize)]
struct NamedHop {
    rules: NamedRules,
    choice: NamedChoice,
    keep: Keep,
}

#[derive(Serialize, Deserialize)]
enum NamedChoice {
    Drawn(Draw),
    Among {
        #[serde(with = "raw")]
        nodes: Vec<u32>,
        #[serde(with = "raw")]
        groups: Vec<u32>,
    },
    From,
}

/// The picks for each edge type, or else the count of edges, which is more than the room.
type PicksAnswer = Result<Vec<Picked>, u64>;

/// Each list has an entry for each node, or none.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Targets {
    #[serde(with = "raw")]
    nodes: Vec<u32>,
    #[serde(with = "raw")]
    keys: Vec<u32>,
    #[serde(with = "raw")]
    groups: Vec<u32>,
    #[serde(with = "raw")]
    sources: Vec<u32>,
    #[serde(with = "raw")]
    ids: Vec<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Picked {
    /// For each node.
    #[serde(with = "raw")]
    counts: Vec<u32>,
    #[serde(with = "raw")]
    sources: Vec<u32>,
    #[serde(with = "raw")]
    id_words: Vec<u32>,
    #[serde(with = "raw")]
    positions: Vec<u64>,
    #[serde(with = "raw")]
    weights: Vec<f32>,
}

impl Targets {
    /// Chooses for these nodes, which are here, in place of the request's own.
    fn choose<'a>(
        &'a self,
        hop_request: HopRequest<'a, '_>,
        chooser: Chooser,
    ) -> Result<Expansion<'a>, SampleError> {
        let Self {
            nodes,
            keys,
            groups,
            sources,
            ids,
        } = self;
        let hop_request = HopRequest {
            frontier: Frontier {
                first_row: 0,
                nodes,
                groups,
                keys,
            },
            choice: match hop_request.choice {
                Choice::From { .. } => Choice::From { sources, ids },
                other => other,
            },
            ..hop_request
        };
        let expansion = chooser.here(hop_request)?;
        (chooser.make_room)(expansion.num_edges()).map(|()| expansion)
    }
}

impl Picked {
    fn read(
        expansion: &Expansion,
        keep: Keep,
        cancelled: &AtomicBool,
    ) -> Result<Self, SampleError> {
        let mut edges = keep.lists();
        expansion.draw(&mut edges, |_, _| SampleError::unless_cancelled(cancelled))?;
        Ok(Self {
            counts: expansion.counts().collect(),
            sources: edges.sources,
            id_words: edges.id_words.unwrap_or_default(),
            positions: edges.positions.unwrap_or_default(),
            weights: edges.weights,
        })
    }
}
