//! The owner's side of a question about picks.

use super::{How, Part, Picked, PicksAnswer, PicksAsked};
use crate::index::{IndexError, Indexes};
use crate::sample::allowance::Size;
use crate::sample::choose::{Choice, Chooser, Want};
use crate::sample::relabel::Relabeller;
use crate::sample::sieve::Sieve;
use crate::sample::{Allowance, EdgeRecipe, Layout, MAX_SEEDS, SampleError};
use crate::store::Store;
use crate::store::shards::{PeerError, encode};

pub struct PicksPlan {
    asked: PicksAsked<'static>,
    /// One for each part.
    recipes: Vec<EdgeRecipe>,
}

impl PicksAsked<'static> {
    pub fn needs_indexes(&self) -> bool {
        self.parts.iter().any(|part| part.rules.need_indexes())
    }

    pub fn plan(self, store: &Store, indexes: &Indexes) -> Result<PicksPlan, IndexError> {
        let recipes = (self
            .parts
            .iter()
            .map(|part| part.rules.recipe(store, indexes)))
        .collect::<Result<_, _>>()?;
        Ok(PicksPlan {
            asked: self,
            recipes,
        })
    }
}

impl PicksPlan {
    pub fn answer(&self, store: &Store, allowance: Allowance) -> Result<Vec<u8>, SampleError> {
        let (mut all, mut held) = (Vec::new(), 0u64);
        for (part, recipe) in self.asked.parts.iter().zip(&self.recipes) {
            let members = match &part.how {
                How::Among { nodes, .. } => nodes.len(),
                _ => 0,
            };
            let make_room = |edges: u64| {
                let edges = held.saturating_add(edges);
                allowance.check_edges(edges)?;
                let size = Size {
                    edges,
                    listed_edges: edges,
                    nodes: (part.targets.nodes.len() + members) as u64,
                };
                allowance.claim_for(size, Layout::Directional)
            };
            make_room(0)?;
            let chooser = Chooser {
                make_room: &make_room,
                cancelled: allowance.cancelled,
            };
            let picked = self.pick(store, (part, recipe), chooser)?;
            held += picked.sources.len() as u64;
            all.push(picked);
        }
        let answer: PicksAnswer = (held <= self.asked.room).then_some(all).ok_or(held);
        Ok(encode(&answer))
    }

    fn pick(
        &self,
        store: &Store,
        (part, recipe): (&Part, &EdgeRecipe),
        chooser: Chooser,
    ) -> Result<Picked, SampleError> {
        let (edges, targets) = (store.edge_type(&part.rules.edge_type)?, &part.targets);
        if targets.nodes.is_empty() {
            return Ok(Picked::default());
        }
        let held = edges.adjacency.held_targets();
        PeerError::unless(targets.nodes.iter().all(|node| held.contains(node)))?;
        PeerError::unless(targets.rows.len() == targets.nodes.len())?;
        let (members, num_sources);
        let choice = match &part.how {
            How::Drawn(draw) => Choice::Drawn(*draw),
            How::From => targets.choice_from(),
            How::Among { nodes, groups } => {
                num_sources = store.node_types[edges.source].count;
                PeerError::unless(nodes.iter().all(|&node| node < num_sources))?;
                PeerError::unless(groups.iter().all(|&group| u64::from(group) < MAX_SEEDS))?;
                members = Relabeller::of_members(num_sources, nodes, groups);
                Choice::Among(&members)
            }
        };
        let want = Want {
            sieve: &Sieve::new(edges, recipe, &self.asked.rules),
            frontier: targets.frontier(),
            choice,
            keep: part.keep,
        };
        chooser.pick(want, targets)
    }
}
