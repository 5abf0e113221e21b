//! Works for a shard's peers, with threads and memory that no client can take.
//!
//! A client's request holds memory and a thread while it waits for a peer. An answer holds them
//! only once it has its indexes, and from then on waits for no other shard. So waits between shards
//! form no cycle.

use std::sync::Arc;

use bytes::Bytes;

use super::budget::{Budget, Reservation};
use super::flow::Flow;
use super::workers::{Attempt, Workers};
use super::{Account, Needs, Pipeline, PipelineError, Settings, grow};
use crate::metrics::{Metrics, Unavailable};
use crate::sample::Limits;

#[derive(Debug)]
pub(super) struct Answerers {
    workers: Workers,
    budget: Arc<Budget>,
}

/// Its memory is given back once the socket is done with it.
struct Answer {
    bytes: Vec<u8>,
    _memory: Reservation,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Answerers {
    pub fn new(
        settings: &Settings,
        metrics: Arc<Metrics>,
    ) -> Result<Self, rayon::ThreadPoolBuildError> {
        Ok(Self {
            workers: Workers::new("answerer", settings.threads.get(), settings.time_slice)?,
            budget: Budget::for_peers(settings, metrics),
        })
    }
}

impl Pipeline {
    fn answerers(&self) -> &Answerers {
        self.answerers.as_ref().expect("only a shard is asked")
    }

    /// Admits one call of a peer.
    pub fn open_for_peer(&self) -> Result<Account, Unavailable> {
        self.answerers().budget.open("")
    }

    /// `work` may reserve more than `least_bytes`, and runs again if that memory was not free.
    pub async fn run_for_peer(
        &self,
        account: &Account,
        least_bytes: u64,
        work: impl Fn(Limits) -> Result<Vec<u8>, PipelineError> + Clone + Send + Sync + 'static,
    ) -> Result<Bytes, PipelineError> {
        let max_edges = self.settings.max_batch_edges;
        let answer = |attempt: Attempt| {
            let work = work.clone();
            attempt.run(move |reservation, cancelled| {
                let needs = Needs::default();
                let bytes = work(Limits {
                    max_edges,
                    max_nodes: u64::MAX,
                    reserve: &|bytes| grow(&reservation, needs.with_result(bytes)),
                    reserve_scratch: &|bytes| grow(&reservation, needs.with_scratch(bytes)),
                    cancelled,
                })?;
                grow(&reservation, bytes.capacity() as u64)?;
                reservation.shrink(bytes.capacity() as u64);
                Ok(Bytes::from_owner(Answer {
                    bytes,
                    _memory: reservation,
                }))
            })
        };
        let workers = &self.answerers().workers;
        (workers.run(Flow::single(), account, least_bytes, answer)).await
    }
}
