//! Picks in a graph whose in-edges are spread over shards.
//!
//! A node's picks depend on nothing but its own in-edges, the rules and its row's key. So each
//! owner is sent its nodes with their rows, and the answers are merged back into the frontier's
//! order. That gives the edges that one server would have drawn.

mod answer;
mod ask;
mod gathered;
mod rules;

use std::sync::atomic::AtomicBool;

use serde::{Deserialize, Serialize};

pub use ask::prepare_peers;
pub use gathered::Gathered;
pub use rules::NamedRules;

use super::SampleError;
use super::choose::{Choice, Chooser, Draw, Keep, Want};
use super::expand::Expansion;
use super::sieve::{Frontier, SeedRules};
use crate::store::shards::raw;

#[derive(Deserialize)]
pub struct PicksAsked {
    errand: Errand,
    wishes: Wishes,
}

/// The part of the question that differs from peer to peer.
#[derive(Default, Serialize, Deserialize)]
struct Errand {
    /// The most edges that the asker has memory for.
    room: u64,
    /// One for each wish.
    targets: Vec<Targets>,
}

#[derive(Default, Serialize, Deserialize)]
struct Wishes {
    seed_rules: SeedRules,
    all: Vec<Wish>,
}

/// A [`Want`], without its frontier.
#[derive(Serialize, Deserialize)]
struct Wish {
    rules: NamedRules,
    how: How,
    keep: Keep,
}

#[derive(Serialize, Deserialize)]
enum How {
    Drawn(Draw),
    Among {
        #[serde(with = "raw")]
        nodes: Vec<u32>,
        #[serde(with = "raw")]
        groups: Vec<u32>,
    },
    From,
}

/// One for each wish, or else the count of edges, which is more than the room.
type PicksAnswer = Result<Vec<Picked>, u64>;

/// Each list has an entry for each node, or none.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Targets {
    #[serde(with = "raw")]
    nodes: Vec<u32>,
    #[serde(with = "raw")]
    rows: Vec<u32>,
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
    /// Chooses for these nodes, which are here, in place of the want's.
    fn choose<'a>(
        &'a self,
        want: Want<'a, '_>,
        chooser: Chooser,
    ) -> Result<Expansion<'a>, SampleError> {
        let Self {
            nodes,
            rows,
            groups,
            sources,
            ids,
        } = self;
        let want = Want {
            frontier: Frontier {
                first_row: 0,
                nodes,
                groups,
            },
            choice: match want.choice {
                Choice::From { .. } => Choice::From { sources, ids },
                other => other,
            },
            ..want
        };
        let expansion = chooser.here(want, rows)?;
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
