//! Answers a shard's peers, with threads and memory that no client can take.
//!
//! A client's request holds memory and a thread while it waits for a peer. An answer holds them
//! only once it has its indexes, and from then on waits for no other shard. So waits between shards
//! form no cycle.

use std::sync::Arc;

use bytes::Bytes;

use super::budget::{Budget, Claim};
use super::questions::Question;
use super::{
    Account, CancelOnDrop, Pipeline, PipelineError, Settings, grow, received, spawn_on,
    until_it_fits,
};
use crate::metrics::{Metrics, Unavailable};
use crate::sample::Allowance;
use crate::store::Store;
use crate::store::shards::Topic;

#[derive(Debug)]
pub(super) struct Answerers {
    workers: rayon::ThreadPool,
    budget: Arc<Budget>,
}

/// Its memory is given back once the socket is done with it.
struct Answer {
    bytes: Vec<u8>,
    _memory: Claim,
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
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(settings.threads.get())
            .thread_name(|index| format!("answerer-{index}"));
        Ok(Self {
            workers: workers.build()?,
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

    pub async fn answer(
        self: &Arc<Self>,
        store: Arc<Store>,
        (topic, question): (Topic, &[u8]),
        account: &Account,
    ) -> Result<Bytes, PipelineError> {
        let Question {
            needs_indexes,
            plan,
        } = Question::decode(topic, question)?;
        let of_plan = store.clone();
        let work = match needs_indexes {
            false => plan(&store, &self.indexes)?,
            true => (self.with_holdings(move |of| plan(&of_plan, of.indexes))).await??,
        };
        let (guard, max_edges) = (CancelOnDrop::default(), self.settings.max_batch_edges);
        let attempt = |claim: Claim, turn| {
            let (run, store, cancelled) = (work.run.clone(), store.clone(), guard.0.clone());
            let working = spawn_on(&self.answerers().workers, move || {
                let _turn = turn;
                let bytes = run(
                    &store,
                    Allowance {
                        max_edges,
                        max_nodes: u64::MAX,
                        claim: &|bytes| grow(&claim, bytes),
                        cancelled: &cancelled,
                    },
                )?;
                grow(&claim, bytes.capacity() as u64)?;
                claim.shrink(bytes.capacity() as u64);
                Ok(Bytes::from_owner(Answer {
                    bytes,
                    _memory: claim,
                }))
            });
            async { received(working.await)? }
        };
        until_it_fits(account, work.least_bytes, attempt).await
    }
}
