//! One shard's share of a ranking: the hazards of its own nodes, hop by hop.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hopfeed_engine::Graph;
use hopfeed_engine::index::{IndexError, Indexes};
use hopfeed_engine::sample::{Cutoff, EdgeConfig, HazardStep, Reach, Tally, tally};
use hopfeed_engine::source::PeerError;
use hopfeed_store::Store;
use serde::{Deserialize, Serialize};

use super::{Asker, Question};
use crate::rpc::raw;
use crate::source::{nodes_at, own_nodes};

/// A page ends with the target at which it lists this many edges, or has looked at this many
/// targets and edges.
const EDGES_PER_PAGE: usize = 1 << 17;
const LOOKS_PER_PAGE: u64 = 1 << 22;

/// By node type, a number for each of this shard's nodes.
type OwnValues = Vec<Vec<f32>>;

#[derive(Debug)]
pub struct Share {
    pub(super) asker: Asker,
    pub store: Arc<Store>,
    /// By edge type.
    configs: Vec<EdgeConfig>,
    /// How often each node is a root, and then the hazard that each hop so far passes on to it.
    /// All are held, so that a peer which is a hop behind costs no second build.
    levels: Vec<Arc<OwnValues>>,
}

/// What the targets before `end` pass on, edge by edge.
#[derive(Default, Serialize, Deserialize)]
pub struct HazardPage {
    end: u32,
    #[serde(with = "raw")]
    sources: Vec<u32>,
    #[serde(with = "raw")]
    hazards: Vec<f32>,
}

impl Share {
    /// The share after this many hops. It builds the indexes that are missing.
    pub(super) fn after(
        hops: usize,
        asker: Asker,
        (graph, indexes): (&Graph, &Indexes),
    ) -> Result<Self, IndexError> {
        let configs =
            (asker.epoch.edge_types.iter()).map(|(rules, _)| rules.config(graph, indexes));
        let mut share = Self {
            configs: configs.collect::<Result<_, _>>()?,
            store: graph.store.clone(),
            levels: Vec::new(),
            asker,
        };
        let counts = graph.node_types.iter().map(|of| own_nodes(of).len() as u64);
        let bytes = counts.sum::<u64>() * size_of::<f32>() as u64;
        for level in 0..=hops {
            let build = |cancelled: &AtomicBool| match level.checked_sub(1) {
                None => Ok(share.root_counts()),
                Some(hop) => share.reached(hop, cancelled).map_err(IndexError::from),
            };
            let values = indexes.get_sized(format!("{} {level}", share.asker.key), bytes, build)?;
            share.levels.push(values);
        }
        Ok(share)
    }

    fn own(&self, node_type: usize) -> Range<u32> {
        own_nodes(&self.store.node_types[node_type])
    }

    fn zeros(&self) -> OwnValues {
        let of_type = |node_type| vec![0.0; self.own(node_type).len()];
        (0..self.store.node_types.len()).map(of_type).collect()
    }

    fn root_counts(&self) -> OwnValues {
        let mut counts = self.zeros();
        for (node_type, roots) in self.asker.epoch.roots.iter().enumerate() {
            let own = self.own(node_type);
            for (root, count) in roots.iter().filter(|(root, _)| own.contains(root)) {
                counts[node_type][(root - own.start) as usize] = count as f32;
            }
        }
        counts
    }

    /// Adds the shards' pages up in a fixed order, so that every replica has the same sums.
    fn reached(&self, hop: usize, cancelled: &AtomicBool) -> Result<OwnValues, PeerError> {
        let (mut reached, here) = (self.zeros(), self.asker.source.own);
        for (edge_type, edges) in self.store.edge_types.iter().enumerate() {
            let sources = self.own(edges.source);
            if sources.is_empty() || self.asker.epoch.edge_types[edge_type].1[hop].count(1) == 0 {
                continue;
            }
            let mut add = |page: HazardPage, targets: &mut Range<u32>| {
                PeerError::unless(page.end > targets.start)?;
                targets.start = page.end;
                for (source, hazard) in page.sources.into_iter().zip(page.hazards) {
                    PeerError::unless(sources.contains(&source))?;
                    reached[edges.source][(source - sources.start) as usize] += hazard;
                }
                Ok::<_, PeerError>(())
            };
            let owned = |shard| nodes_at(&self.store.node_types[edges.target], shard);
            let mut left = Vec::from_iter((0..here.count).map(owned));
            while !left.iter().all(Range::is_empty) {
                if cancelled.load(Relaxed) {
                    return Err(PeerError::Cancelled);
                }
                let peers = self
                    .asker
                    .source
                    .peers()
                    .filter(|&peer| !left[peer].is_empty());
                let calls = Vec::from_iter(peers.map(|peer| {
                    let question = Question::Hazards {
                        hop,
                        edge_type,
                        targets: left[peer].clone(),
                        sources: sources.clone(),
                    };
                    (peer, self.asker.ask(peer, question))
                }));
                let targets = &mut left[here.index];
                if targets.start < targets.end {
                    add(self.page(edge_type, targets.clone(), &sources), targets)?;
                }
                for (peer, call) in calls {
                    add(call.answer(cancelled)?, &mut left[peer])?;
                }
            }
        }
        Ok(reached)
    }

    /// For nodes of this shard, after the share's hops.
    fn reaches(&self, node_type: usize, nodes: Range<u32>) -> impl Iterator<Item = (u32, Reach)> {
        let (first, epoch) = (self.own(node_type).start, &self.asker.epoch);
        nodes.map(move |node| {
            let value = |level: &OwnValues| level[node_type][(node - first) as usize];
            let as_root = Reach::of_seed(value(&self.levels[0]), epoch.batches);
            let after = |reach: Reach, level: &Arc<OwnValues>| {
                Reach::after(reach.total, value(level), epoch.is_in_blocks)
            };
            (node, self.levels[1..].iter().fold(as_root, after))
        })
    }

    /// Of the hop that comes after the share's.
    pub fn page(&self, edge_type: usize, targets: Range<u32>, sources: &Range<u32>) -> HazardPage {
        let step = HazardStep {
            edges: &self.store.edge_types[edge_type],
            config: &self.configs[edge_type],
            fanout: self.asker.epoch.edge_types[edge_type].1[self.levels.len() - 1],
        };
        let (mut page, mut looks) = (HazardPage::default(), 0);
        for (target, Reach { chance, .. }) in self.reaches(step.edges.target, targets) {
            if chance > 0.0 {
                let is_wanted = |source: &u32| sources.contains(source);
                step.pass_on((target, chance), is_wanted, |source, hazard| {
                    page.sources.push(source);
                    page.hazards.push(hazard);
                });
                looks += step.edges.adjacency.span(target).degree;
            }
            (page.end, looks) = (target + 1, looks + 1);
            if page.sources.len() >= EDGES_PER_PAGE || looks >= LOOKS_PER_PAGE {
                break;
            }
        }
        page
    }

    pub fn tallies(&self) -> Vec<Tally> {
        let of_type = |node_type| {
            let reaches = self.reaches(node_type, self.own(node_type));
            tally(reaches.map(|(_, reach)| reach.total))
        };
        (0..self.store.node_types.len()).map(of_type).collect()
    }

    /// With the cutoff for the nodes after these.
    pub fn chosen(
        &self,
        node_type: usize,
        nodes: Range<u32>,
        mut cutoff: Cutoff,
    ) -> (Vec<u32>, Cutoff) {
        let taken = (self.reaches(node_type, nodes)).filter(|(_, reach)| cutoff.takes(reach.total));
        (taken.map(|(node, _)| node).collect(), cutoff)
    }
}
