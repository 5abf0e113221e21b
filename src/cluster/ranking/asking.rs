//! The asking side of a call about a ranking.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hopfeed_engine::source::PeerError;
use serde::de::DeserializeOwned;

use super::{EpochSummary, Question};
use crate::ShardedSource;
use crate::rpc::{Pending, RpcMethod};

/// Asks the peers about one epoch.
#[derive(Clone, Debug)]
pub(super) struct Asker {
    pub source: Arc<ShardedSource>,
    /// It names the epoch, alike on every shard.
    pub key: String,
    pub epoch: Arc<EpochSummary>,
}

/// A question that is on its way to a peer.
pub(super) struct Asked<'a> {
    asker: &'a Asker,
    peer: usize,
    question: Question,
    call: Pending,
}

impl Asker {
    /// Sends the epoch ahead of any question. Beside one, it would hold a peer's memory for the
    /// whole build, and every shard that asked that peer sooner would send it again.
    pub fn announce(&self) -> Result<(), PeerError> {
        let request = (&self.key, Some(&*self.epoch), None::<Question>);
        self.source.tell_all(RpcMethod::Ranking, &request)
    }

    pub fn ask(&self, peer: usize, question: Question) -> Asked<'_> {
        let request = (&self.key, None::<&EpochSummary>, Some(&question));
        Asked {
            call: self.source.call(peer, RpcMethod::Ranking, &request),
            asker: self,
            peer,
            question,
        }
    }
}

impl Asked<'_> {
    /// The epoch is sent again to a replica that says it lacks it.
    pub fn answer<T: DeserializeOwned>(self, cancelled: &AtomicBool) -> Result<T, PeerError> {
        if let Some(answer) = self.call.decoded(cancelled)? {
            return Ok(answer);
        }
        let Asker { source, key, epoch } = self.asker;
        let request = (key, Some(&**epoch), Some(self.question));
        let again = source.call(self.peer, RpcMethod::Ranking, &request);
        (again.decoded::<Option<T>>(cancelled)?).ok_or(PeerError::Malformed)
    }
}
