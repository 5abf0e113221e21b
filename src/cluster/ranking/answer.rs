//! The peer's side of a call about a ranking.

use std::ops::Range;
use std::sync::Arc;

use hopfeed_engine::Graph;
use hopfeed_engine::index::{IndexError, Indexes};
use hopfeed_engine::source::PeerError;
use serde::Deserialize;

use super::{Asker, EpochSummary, Question, Share};
use crate::ShardedSource;
use crate::handlers::covers;
use crate::rpc::encode;
use crate::source::own_nodes;

/// Its answer is an `Option`, which is `None` if there is no question, or if this replica has to be
/// sent the epoch.
#[derive(Deserialize)]
pub struct RankingRequest {
    key: String,
    epoch: Option<EpochSummary>,
    question: Option<Question>,
}

pub struct RankingPlan {
    share: Share,
    question: Question,
}

impl EpochSummary {
    fn keep(self, key: &str, graph: &Graph, indexes: &Indexes) -> Result<Arc<Self>, IndexError> {
        let types = self.edge_types.iter().zip(&graph.edge_types);
        PeerError::unless(
            self.roots.len() == graph.node_types.len()
                && self.edge_types.len() == graph.edge_types.len()
                && types.into_iter().all(|((rules, fanouts), edges)| {
                    rules.edge_type == edges.name && fanouts.len() >= self.hops
                }),
        )?;
        let bytes = self.roots.iter().map(|of| of.bytes());
        indexes.get_sized(key.into(), bytes.sum(), |_| Ok(self))
    }
}

impl RankingRequest {
    /// Builds this shard's share as far as the question needs it, unless the epoch is missing.
    pub fn plan(self, graph: &Graph, indexes: &Indexes) -> Result<Option<RankingPlan>, IndexError> {
        let Self {
            key,
            epoch,
            question,
        } = self;
        let sent = epoch.map(|epoch| epoch.keep(&key, graph, indexes));
        let epoch = sent.transpose()?.or_else(|| indexes.find(&key));
        let Some((epoch, question)) = epoch.zip(question) else {
            return Ok(None);
        };
        let owns = |node_type: usize, nodes: &Range<u32>| {
            (graph.node_types.get(node_type)).is_some_and(|of| covers(own_nodes(of), nodes))
        };
        let hops = match &question {
            Question::Hazards {
                hop,
                edge_type,
                targets,
                ..
            } => (graph.edge_types.get(*edge_type))
                .filter(|edges| owns(edges.target, targets) && *hop < epoch.hops)
                .map(|_| *hop),
            Question::Tallies => Some(epoch.hops),
            Question::Chosen {
                node_type, nodes, ..
            } => owns(*node_type, nodes).then_some(epoch.hops),
        };
        let (hops, source) = (hops.ok_or(PeerError::Malformed)?, ShardedSource::of(graph)?);
        let share = Share::after(hops, Asker { source, key, epoch }, (graph, indexes))?;
        Ok(Some(RankingPlan { share, question }))
    }
}

impl RankingPlan {
    pub fn answer(&self) -> Vec<u8> {
        let share = &self.share;
        match &self.question {
            Question::Hazards {
                edge_type,
                targets,
                sources,
                ..
            } => encode(&Some(share.page(*edge_type, targets.clone(), sources))),
            Question::Tallies => encode(&Some(share.tallies())),
            Question::Chosen {
                node_type,
                nodes,
                cutoff,
            } => encode(&Some(share.chosen(*node_type, nodes.clone(), *cutoff))),
        }
    }
}
