//! Ranks nodes for a loader's cache, with each shard holding the hazards of its own nodes alone.
//!
//! A shard keeps what each hop passes on to its nodes as an index, which it makes from all shards'
//! indexes of the hops before. So waits lead only to earlier hops, and a replica that lacks its
//! indexes builds them when it is asked. The shard that answers the client adds up the shards'
//! tallies, and then collects the nodes above the cutoff.

mod answer;
mod asking;
mod roots;
mod share;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use answer::RankingRequest;
use asking::Asker;
use hopfeed_engine::Graph;
use hopfeed_engine::index::Indexes;
use hopfeed_engine::pipeline::{Hottest, PipelineError};
use hopfeed_engine::sample::{Cutoff, Fanout, Layout, Tally, count_seeds, most_counted_roots};
use hopfeed_engine::source::{PeerError, Ranking};
use hopfeed_store::NEVER;
use roots::RootCounts;
use serde::{Deserialize, Serialize};
use share::Share;

use crate::ShardedSource;
use crate::hops::NamedRules;
use crate::source::nodes_at;

/// A call for the chosen nodes is about this many, which bounds its answer.
const NODES_PER_CALL: usize = 1 << 18;

/// All that the hazards depend on. Its size is bounded, since only so many seeds are counted.
#[derive(Debug, Serialize, Deserialize)]
struct EpochSummary {
    /// By node type, the roots of this many batches.
    roots: Vec<RootCounts>,
    batches: u64,
    hops: usize,
    is_in_blocks: bool,
    /// By edge type, with a fan-out for each hop.
    edge_types: Vec<(NamedRules, Vec<Fanout>)>,
}

#[derive(Serialize, Deserialize)]
enum Question {
    /// What the first of these targets pass on to these sources, in a hop that counts from 0.
    Hazards {
        hop: usize,
        edge_type: usize,
        targets: Range<u32>,
        sources: Range<u32>,
    },
    /// A tally for each node type, after the last hop.
    Tallies,
    /// Those of these nodes that the cutoff takes, and the cutoff after them.
    Chosen {
        node_type: usize,
        nodes: Range<u32>,
        cutoff: Cutoff,
    },
}

#[derive(Debug)]
pub struct GroupRanking {
    share: Share,
    /// By node type, with the count of nodes that it takes.
    cutoffs: Vec<(Cutoff, u64)>,
}

impl EpochSummary {
    fn of(graph: &Graph, wanted: &Hottest, cancelled: &AtomicBool) -> Result<Self, PipelineError> {
        let (seeds, config) = (&wanted.batch.seeds, &wanted.batch.config);
        let mut roots = vec![Vec::new(); graph.node_types.len()];
        let batches = count_seeds(graph, (seeds, config), cancelled, |node_type, nodes| {
            roots[node_type].extend(nodes);
        })?;
        let edge_types = (graph.edge_types.iter().zip(&config.edge_types))
            .map(|(edges, of)| (NamedRules::of(edges, of), of.fanouts.clone()));
        Ok(Self {
            roots: roots.into_iter().map(RootCounts::of).collect(),
            batches,
            hops: config.kept_hops(),
            is_in_blocks: config.layout == Layout::Blocks,
            edge_types: edge_types.collect(),
        })
    }
}

impl ShardedSource {
    /// `digest` is that of the request's epoch.
    pub fn rank_together(
        self: Arc<Self>,
        (graph, indexes): (&Graph, &Indexes),
        wanted: &Hottest,
        digest: &str,
    ) -> Result<GroupRanking, PipelineError> {
        let key = format!("ranking {} {digest}", self.fingerprint);
        let nodes = graph.node_types.iter().map(|of| u64::from(of.count));
        let distinct = most_counted_roots(&wanted.batch.seeds).min(nodes.sum());
        let bytes = wanted.batch.roots_bytes() + distinct * RootCounts::NODE_BYTES;
        let summarize = |cancelled: &AtomicBool| EpochSummary::of(graph, wanted, cancelled);
        let epoch = indexes.get_sized(key.clone(), bytes, summarize)?;
        let asker = Asker {
            source: self,
            key,
            epoch,
        };
        asker.announce()?;
        // The peers work on their shares while this shard does.
        let peers = asker.source.peers();
        let calls = Vec::from_iter(peers.map(|peer| asker.ask(peer, Question::Tallies)));
        let share = Share::after(asker.epoch.hops, asker.clone(), (graph, indexes))?;
        let mut tallies = share.tallies();
        for call in calls {
            let theirs: Vec<Tally> = call.answer(&NEVER)?;
            PeerError::unless(theirs.len() == tallies.len())?;
            for (tally, more) in tallies.iter_mut().zip(theirs) {
                tally.extend(more);
            }
        }
        let cutoffs = Cutoff::of_types(&tallies, &wanted.row_bytes, wanted.budget);
        Ok(GroupRanking { share, cutoffs })
    }
}

impl GroupRanking {
    /// The shards are asked in turn, since ties go to the first nodes.
    fn of_type(&self, node_type: usize, cancelled: &AtomicBool) -> Result<Vec<u32>, PeerError> {
        let (share, (mut cutoff, count)) = (&self.share, self.cutoffs[node_type]);
        let mut chosen = Vec::with_capacity(count as usize);
        for shard in 0..share.asker.source.own.count {
            let owned = nodes_at(&share.store.node_types[node_type], shard);
            for first in owned.clone().step_by(NODES_PER_CALL) {
                let room = count as usize - chosen.len();
                if room == 0 {
                    return Ok(chosen);
                }
                let nodes = first..owned.end.min(first.saturating_add(NODES_PER_CALL as u32));
                let (taken, after) = if shard == share.asker.source.own.index {
                    share.chosen(node_type, nodes, cutoff)
                } else {
                    let question = Question::Chosen {
                        node_type,
                        nodes,
                        cutoff,
                    };
                    share.asker.ask(shard, question).answer(cancelled)?
                };
                // A replica on another kind of machine may round otherwise than the one that tallied.
                chosen.extend(taken.into_iter().take(room));
                cutoff = after;
            }
        }
        Ok(chosen)
    }
}

impl Ranking for GroupRanking {
    fn num_nodes(&self) -> u64 {
        self.cutoffs.iter().map(|(_, count)| count).sum()
    }

    fn nodes(&self, cancelled: &AtomicBool) -> Result<Vec<Vec<u32>>, PeerError> {
        ((0..self.cutoffs.len()).map(|node_type| self.of_type(node_type, cancelled))).collect()
    }
}
