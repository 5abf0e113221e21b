//! Answers a shard's peers. It does so whether or not the shard itself is ready.

use std::time::Duration;

use bytes::Bytes;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::Account;
use hopfeed_engine::source::PeerError;
use hopfeed_engine::{Engine, RequestError};
use hopfeed_proto::{Reason, Refusal};
use hopfeed_store::{Segment, Shard};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::rpc::{Envelope, encode};
use crate::{HEARTBEAT, Identity, VERSION, handlers};

/// A longer segment would hold up the thread that also answers heartbeats.
const MOST_INLINE_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Answering {
    shard: Shard,
    pub engine: Engine,
    /// The calls that are being answered, heartbeats apart.
    calls: watch::Sender<usize>,
}

/// Counts a call until it is dropped.
struct Counted<'a>(&'a watch::Sender<usize>);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|calls| *calls -= 1);
    }
}

impl Answering {
    pub fn new(shard: Shard, engine: Engine) -> Self {
        Self {
            shard,
            engine,
            calls: watch::Sender::new(0),
        }
    }

    /// Returns once it has had nothing to answer for `quiet`.
    pub async fn until_unasked(&self, quiet: Duration) {
        let mut calls = self.calls.subscribe();
        loop {
            let is_idle = *calls.borrow_and_update() == 0;
            if timeout(quiet, calls.changed()).await.is_err() && is_idle {
                return;
            }
        }
    }

    /// `version` is the value of the header that marks a peer's call.
    pub fn check_version(version: &[u8]) -> Result<(), Refusal> {
        let problem = "the shards speak different protocols; run one release of hopfeed on all";
        (version == VERSION.as_bytes())
            .then_some(())
            .ok_or_else(|| Refusal::new(Reason::NotPeer, problem))
    }

    /// A heartbeat tells a draining shard's peers to ask its other replicas.
    pub async fn answer(
        &self,
        action: &str,
        body: &[u8],
        account: &Account,
        is_draining: bool,
    ) -> Result<Bytes, RequestError> {
        let answer = match action {
            HEARTBEAT if is_draining => Err(Unavailable::Draining.into()),
            HEARTBEAT => Ok(encode(&Identity::new(self.shard, &self.engine.catalog)).into()),
            _ => self.answer_rpc(body, account).await,
        };
        self.engine.catalog.require_whole().await?;
        answer
    }

    async fn answer_rpc(&self, body: &[u8], account: &Account) -> Result<Bytes, RequestError> {
        self.calls.send_modify(|calls| *calls += 1);
        let _counted = Counted(&self.calls);
        let (envelope, request) = Envelope::open(body)?;
        let Engine { catalog, pipeline } = &self.engine;
        let Some(versions) = catalog
            .0
            .get(envelope.graph)
            .filter(|_| envelope.to == self.shard)
        else {
            let problem = "the call is for another shard or another store";
            return Err(Refusal::new(Reason::NotPeer, problem).into());
        };
        let mut graph = match versions.exactly(&envelope.version, false) {
            Ok(graph) => graph,
            Err(_) => {
                let (versions, id) = (versions.clone(), envelope.version);
                pipeline
                    .with_state(move |_| versions.exactly(&id, true))
                    .await??
            }
        };
        if !envelope.segment.is_empty() {
            let (is_short, bytes) = (
                envelope.segment.len() <= MOST_INLINE_BYTES,
                envelope.segment.into(),
            );
            let lay = move || {
                let segment = Segment::parse(bytes).map_err(|_| PeerError::Malformed)?;
                Ok::<_, RequestError>(graph.with_segment(segment.into())?.into())
            };
            graph = match is_short {
                true => lay()?,
                false => pipeline.with_state(|_| lay()).await??,
            };
        }
        if !envelope.derivation.is_empty() {
            let (derivation, at_hand) = (
                envelope.derivation,
                pipeline.state().indexes.without_waiting(),
            );
            graph = match derivation.apply(&graph, &at_hand) {
                Ok(derived) => derived.into(),
                Err(_) => {
                    let deriving =
                        pipeline.with_state(move |of| derivation.apply(&graph, of.indexes));
                    (deriving.await?)
                        .map_err(|error| error.unless_crowded(&pipeline.metrics))?
                        .into()
                }
            };
        }
        let answer = handlers::handle(pipeline, graph, (envelope.method, request), account).await;
        answer.map_err(|error| error.unless_crowded(&pipeline.metrics))
    }
}
