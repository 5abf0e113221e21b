//! Picks in a graph whose in-edges are spread over shards.
//!
//! A node's picks depend on nothing but its own in-edges, the rules and its row's key. So each
//! owner is sent its nodes with their rows, and the answers are merged back into the frontier's
//! order. That gives the edges that one server would have drawn.

mod answer;
mod gathered;
mod rules;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub use gathered::Gathered;
pub use rules::NamedRules;

use super::choose::{Choice, Chooser, Draw, Keep, Want};
use super::sieve::{Frontier, SeedRules};
use super::{Fanout, Recipe, SampleError};
use crate::store::Store;
use crate::store::shards::{Owners, PeerError, Topic, raw};

/// Room is tried for this many edges a node where the fan-out does not bound them, ...
const UNBOUNDED_GUESS: u64 = 32;
/// ... and for this many a peer in any case.
const LEAST_GUESS: u64 = 1 << 14;

#[derive(Serialize, Deserialize)]
pub struct PicksAsked<'a> {
    rules: Cow<'a, SeedRules>,
    /// The most edges that the asker has memory for.
    room: u64,
    parts: Cow<'a, [Part]>,
}

/// One for each part, or else the count of edges, which is more than the room.
type PicksAnswer = Result<Vec<Picked>, u64>;

/// One owner's part of a [`Want`].
#[derive(Clone, Serialize, Deserialize)]
struct Part {
    rules: NamedRules,
    how: How,
    keep: Keep,
    targets: Targets,
}

#[derive(Clone, Serialize, Deserialize)]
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
    fn frontier(&self) -> Frontier<'_> {
        Frontier {
            first_row: 0,
            nodes: &self.nodes,
            groups: &self.groups,
        }
    }

    fn choice_from(&self) -> Choice<'_> {
        let Self { sources, ids, .. } = self;
        Choice::From { sources, ids }
    }
}

impl Want<'_, '_> {
    /// The owner of each node, and each shard's targets.
    fn deal(&self, owners: &Owners) -> (Vec<u32>, Vec<Targets>) {
        let Frontier {
            first_row,
            nodes,
            groups,
        } = self.frontier;
        let (sources, ids) = match self.choice {
            Choice::From { sources, ids } => (sources, ids),
            _ => Default::default(),
        };
        let owner_of = Vec::from_iter(nodes.iter().map(|&node| owners.of(node.into()) as u32));
        let mut all = vec![Targets::default(); owners.group.own.count];
        for (index, (&node, &owner)) in nodes.iter().zip(&owner_of).enumerate() {
            let targets = &mut all[owner as usize];
            targets.nodes.push(node);
            targets.rows.push(first_row + index as u32);
            targets.groups.extend(groups.get(index));
            targets.sources.extend(sources.get(index));
            targets.ids.extend(ids.get(index));
        }
        (owner_of, all)
    }

    fn part(&self, targets: Targets) -> Part {
        let how = match self.choice {
            Choice::Drawn(draw) => How::Drawn(draw),
            Choice::Among(members) => How::Among {
                nodes: members.all().nodes.to_vec(),
                groups: members.all().groups.to_vec(),
            },
            Choice::From { .. } => How::From,
        };
        Part {
            rules: NamedRules::of(self.sieve.edges, self.sieve.recipe),
            how,
            keep: self.keep,
            targets,
        }
    }
}

impl Part {
    fn guess_edges(&self) -> u64 {
        let each = match self.how {
            How::Drawn(draw) if draw.fanout != Fanout::All => draw.fanout.count(u64::MAX),
            How::Drawn(_) => UNBOUNDED_GUESS,
            How::Among { .. } => UNBOUNDED_GUESS / 4,
            How::From => 1,
        };
        each.saturating_mul(self.targets.nodes.len() as u64)
    }
}

/// What one peer is asked in a hop.
#[derive(Default)]
struct Errand {
    peer: usize,
    /// The index of each part's want.
    wants: Vec<usize>,
    parts: Vec<Part>,
    room: u64,
}

impl Chooser<'_> {
    /// One for each want, from one call to each peer. None if all in-edges are here.
    ///
    /// An answer may be no larger than the room that has been made for it. Where a guess at that
    /// was too low, or its memory was not free, the peer says how much it needs and is asked again.
    pub fn ask_owners(self, wants: &[Want]) -> Result<Vec<Gathered>, SampleError> {
        let Some((first, Owners { group, .. })) =
            (wants.first()).and_then(|want| Some((want, want.sieve.edges.adjacency.owners()?)))
        else {
            return Ok(Vec::new());
        };
        let errand = |peer| Errand {
            peer,
            ..Errand::default()
        };
        let mut errands: Vec<Errand> = (0..group.own.count).map(errand).collect();
        let (mut all, mut own) = (Vec::new(), Vec::new());
        for (index, want) in wants.iter().enumerate() {
            let owners = want.sieve.edges.adjacency.owners();
            let (owner_of, dealt) = want.deal(owners.expect("all types are spread alike"));
            all.push(Gathered::new(want, owner_of, group.own.count));
            for (errand, targets) in errands.iter_mut().zip(dealt) {
                if errand.peer == group.own.index {
                    own.push(targets);
                } else if !targets.nodes.is_empty() {
                    errand.wants.push(index);
                    errand.parts.push(want.part(targets));
                }
            }
        }
        errands.retain(|errand| !errand.parts.is_empty());

        let total = |errands: &[Errand]| {
            errands
                .iter()
                .map(|of| of.room)
                .fold(0, u64::saturating_add)
        };
        for errand in &mut errands {
            let guesses = errand.parts.iter().map(Part::guess_edges);
            errand.room = guesses.fold(0, u64::saturating_add).max(LEAST_GUESS);
        }
        if (self.make_room)(total(&errands)).is_err() {
            errands.iter_mut().for_each(|errand| errand.room = 0);
        }
        let no_rules = SeedRules::default();
        let rules = match wants
            .iter()
            .any(|want| want.sieve.recipe.depends_on_seeds())
        {
            true => first.sieve.rules,
            false => &no_rules,
        };
        let ask = |errand: &Errand| {
            let question = PicksAsked {
                rules: Cow::Borrowed(rules),
                room: errand.room,
                parts: Cow::Borrowed(&errand.parts),
            };
            group.ask(errand.peer, Topic::Picks, &question)
        };
        let mut calls: Vec<_> = errands.iter().map(ask).collect();

        let (mut held, promised) = (0, total(&errands));
        for ((want, targets), gathered) in wants.iter().zip(&own).zip(&mut all) {
            let make_room = |edges: u64| {
                let needed = edges.saturating_add(held);
                // Beside a guess there may be no room, where there is beside the answers.
                (self.make_room)(needed.saturating_add(promised))
                    .or_else(|_| (self.make_room)(needed))
            };
            let choice = match want.choice {
                Choice::From { .. } => targets.choice_from(),
                other => other,
            };
            let chooser = Chooser {
                make_room: &make_room,
                ..self
            };
            let picked = chooser.pick(Want { choice, ..*want }, targets)?;
            held += picked.sources.len() as u64;
            gathered.add(group.own.index, picked);
        }
        while !errands.is_empty() {
            let mut again = Vec::new();
            for (errand, call) in errands.into_iter().zip(calls) {
                match call.decoded::<PicksAnswer>(self.cancelled)? {
                    Err(room) => {
                        PeerError::unless(room > errand.room)?;
                        again.push(Errand { room, ..errand });
                    }
                    Ok(parts) => {
                        PeerError::unless(parts.len() == errand.wants.len())?;
                        for (want, picked) in errand.wants.into_iter().zip(parts) {
                            held += picked.sources.len() as u64;
                            all[want].add(errand.peer, picked);
                        }
                    }
                }
            }
            errands = again;
            (self.make_room)(total(&errands).saturating_add(held))?;
            calls = errands.iter().map(ask).collect();
        }
        Ok(all)
    }

    fn pick(self, want: Want, targets: &Targets) -> Result<Picked, SampleError> {
        let frontier = targets.frontier();
        let expansion = self.here(Want { frontier, ..want }, &targets.rows)?;
        (self.make_room)(expansion.num_edges())?;
        let mut edges = want.keep.lists();
        expansion.draw(&mut edges, |_, _| {
            SampleError::unless_cancelled(self.cancelled)
        })?;
        Ok(Picked {
            counts: expansion.counts().collect(),
            sources: edges.sources,
            id_words: edges.id_words.unwrap_or_default(),
            positions: edges.positions.unwrap_or_default(),
            weights: edges.weights,
        })
    }
}

/// Has the peers build the indexes that picks by this recipe need, and waits for them.
pub fn prepare_peers(store: &Store, recipe: &Recipe) -> Result<(), PeerError> {
    let Some(group) = store.pickers() else {
        return Ok(());
    };
    let parts = (store.edge_types.iter().zip(&recipe.edge_types)).map(|(edges, wanted)| Part {
        rules: NamedRules::of(edges, wanted),
        how: How::From,
        keep: Keep::default(),
        targets: Targets::default(),
    });
    let question = PicksAsked {
        rules: Cow::default(),
        room: 0,
        parts: parts.collect(),
    };
    match question.needs_indexes() {
        true => group.tell_all(Topic::Picks, &question),
        false => Ok(()),
    }
}
