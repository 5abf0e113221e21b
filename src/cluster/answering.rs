//! Answers a shard's peers. It does so whether or not the shard itself is ready.

use std::sync::Arc;

use bytes::Bytes;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::Account;
use hopfeed_engine::{Engine, RequestError};
use hopfeed_proto::{Reason, Refusal};

use crate::rpc::{Envelope, encode};
use crate::{HEARTBEAT, Identity, VERSION, handlers};

#[derive(Debug)]
pub struct Answering {
    pub identity: Arc<Identity>,
    pub engine: Engine,
}

impl Answering {
    /// `version` is the value of the header that marks a peer's call.
    pub fn check_version(version: &[u8]) -> Result<(), Refusal> {
        let problem = "the shards speak different protocols; run one release of hopfeed on all";
        (version == VERSION.as_bytes())
            .then_some(())
            .ok_or_else(|| Refusal::new(Reason::NotPeer, problem))
    }

    /// A heartbeat tells a draining shard's peers to stop asking it.
    pub async fn answer(
        &self,
        action: &str,
        body: &[u8],
        account: &Account,
        is_draining: bool,
    ) -> Result<Bytes, RequestError> {
        let answer = match action {
            HEARTBEAT if is_draining => Err(Unavailable::Draining.into()),
            HEARTBEAT => Ok(encode(&*self.identity).into()),
            _ => self.answer_rpc(body, account).await,
        };
        self.engine.catalog.require_whole().await?;
        answer
    }

    async fn answer_rpc(&self, body: &[u8], account: &Account) -> Result<Bytes, RequestError> {
        let (envelope, request) = Envelope::open(body)?;
        let fingerprint = self.identity.graphs.get(envelope.graph).map(String::as_str);
        if envelope.to != self.identity.shard || fingerprint != Some(envelope.fingerprint) {
            let problem = "the call is for another shard or another store";
            return Err(Refusal::new(Reason::NotPeer, problem).into());
        }
        let Engine { catalog, pipeline } = &self.engine;
        let graph = catalog.0[envelope.graph].clone();
        let answer = handlers::handle(pipeline, graph, (envelope.method, request), account).await;
        answer.map_err(|error| RequestError::from(error).unless_crowded(&pipeline.metrics))
    }
}
