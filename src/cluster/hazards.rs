//! Passes on the hazards of a peer's targets, for finding the nodes that batches hold most often.

use std::sync::atomic::AtomicBool;

use hopfeed_engine::sample::{EdgeConfig, Fanout, HazardStep};
use hopfeed_engine::source::PeerError;
use hopfeed_store::EdgeType;
use serde::{Deserialize, Serialize};

use crate::ShardedSource;
use crate::hops::NamedRules;
use crate::rpc::{RpcMethod, raw};

/// A peer is sent this many targets at a time, and stops early at this many edges.
const TARGETS_PER_CALL: usize = 1 << 15;
const EDGES_PER_ANSWER: usize = 1 << 20;

/// Asks what a peer's targets pass on to their sources.
#[derive(Serialize, Deserialize)]
pub struct HazardsRequest {
    pub rules: NamedRules,
    fanout: Fanout,
    /// Each comes with its chance.
    targets: Vec<(u32, f32)>,
}

/// They are listed edge by edge, so that they add up as they would on one server.
#[derive(Default, Serialize, Deserialize)]
pub struct Hazards {
    targets_done: usize,
    #[serde(with = "raw")]
    sources: Vec<u32>,
    #[serde(with = "raw")]
    hazards: Vec<f32>,
}

impl HazardsRequest {
    pub fn answer(&self, edges: &EdgeType, config: &EdgeConfig) -> Result<Hazards, PeerError> {
        let (mut found, held) = (Hazards::default(), edges.adjacency.held_targets());
        let step = HazardStep {
            edges,
            config,
            fanout: self.fanout,
        };
        for &target in &self.targets {
            PeerError::unless(held.contains(&target.0))?;
            step.pass_on_from(target, |source, hazard| {
                found.sources.push(source);
                found.hazards.push(hazard);
            });
            found.targets_done += 1;
            if found.sources.len() >= EDGES_PER_ANSWER {
                break;
            }
        }
        Ok(found)
    }
}

impl ShardedSource {
    pub fn fetch_hazards(
        &self,
        peer: usize,
        step: HazardStep,
        mut targets: impl Iterator<Item = (u32, f32)>,
        hazards: &mut [f32],
        cancelled: &AtomicBool,
    ) -> Result<(), PeerError> {
        let mut request = HazardsRequest {
            rules: NamedRules::of(step.edges, step.config),
            fanout: step.fanout,
            targets: targets.by_ref().take(TARGETS_PER_CALL).collect(),
        };
        while !request.targets.is_empty() {
            let call = self.call(peer, RpcMethod::Hazards, &request);
            let found: Hazards = call.decoded(cancelled)?;
            for (source, hazard) in found.sources.into_iter().zip(found.hazards) {
                hazards[source as usize] += hazard;
            }
            request.targets.drain(..found.targets_done);
            (request.targets).extend(targets.by_ref().take(found.targets_done));
        }
        Ok(())
    }
}
