//! The connections to one peer, and whether it is up.

use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use bytes::Bytes;
use hopfeed_client::{Endpoint, Error, Kind, Progress};
use hopfeed_engine::metrics::{Metrics, PEER_CALL_KINDS};
use hopfeed_engine::source::PeerError;
use hopfeed_proto::Reason;
use hopfeed_store::locked;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::rpc::{Pending, RpcMethod, decode};
use crate::{HEARTBEAT, Identity, PEER_HEADER, RPC, VERSION};

#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    /// It names the peer.
    pub text: Arc<str>,
    /// Whether it answers, but is not the peer that this shard needs, or refuses this one.
    pub is_mismatch: bool,
}

pub(crate) struct PeerLink {
    peer: usize,
    endpoint: Endpoint,
    patience: Duration,
    runtime: Handle,
    metrics: Arc<Metrics>,
    /// While the peer is up, the token that ends its calls once it is not.
    state: Mutex<Result<(CancellationToken, DropGuard), Trouble>>,
}

impl PeerLink {
    pub fn new(
        peer: usize,
        endpoint: Endpoint,
        patience: Duration,
        runtime: Handle,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let text = format!("shard {peer} ({}) has not answered yet", endpoint.location).into();
        let state = Mutex::new(Err(Trouble {
            text,
            is_mismatch: false,
        }));
        Arc::new(Self {
            peer,
            endpoint,
            patience,
            runtime,
            metrics,
            state,
        })
    }

    fn state(&self) -> MutexGuard<'_, Result<(CancellationToken, DropGuard), Trouble>> {
        locked(&self.state)
    }

    pub fn trouble(&self) -> Option<Trouble> {
        self.state().as_ref().err().cloned()
    }

    async fn call(&self, action: &str, body: &[Bytes]) -> Result<Bytes, Error> {
        (self.endpoint.call_action(
            action,
            body,
            &[(PEER_HEADER, VERSION)],
            &Progress::default(),
        ))
        .await
    }

    /// Returns whether its state has changed.
    pub async fn heartbeat(&self, own: &Identity) -> bool {
        let trouble = match tokio::time::timeout(self.patience, self.call(HEARTBEAT, &[])).await {
            Err(_) => Some(self.trouble_from(&Error::frozen(self.patience))),
            Ok(Err(error)) => Some(self.trouble_from(&error)),
            Ok(Ok(answer)) => match decode(&answer) {
                Ok(theirs) => own.objection_to(&theirs, self.peer),
                Err(error) => Some(format!("cannot be understood: {error}")),
            }
            .map(|objection| self.described(&objection, true)),
        };
        if trouble == self.trouble() {
            return false;
        }
        match &trouble {
            Some(trouble) => tracing::warn!("{}", trouble.text),
            None => tracing::info!("shard {} is up", self.peer),
        }
        // It may come back at another address.
        self.endpoint.close_idle();
        let lost = CancellationToken::new();
        *self.state() = trouble.map_or_else(|| Ok((lost.clone(), lost.drop_guard())), Err);
        true
    }

    fn described(&self, what: &str, is_mismatch: bool) -> Trouble {
        let (peer, location) = (self.peer, &self.endpoint.location);
        let text = match is_mismatch {
            true => format!("shard {peer} ({location}) {what}"),
            false => format!("shard {peer} is down: {location}: {what}"),
        };
        Trouble {
            text: text.into(),
            is_mismatch,
        }
    }

    fn trouble_from(&self, error: &Error) -> Trouble {
        match error.kind {
            Kind::Distrusted => self.described(
                &format!("and this one do not trust each other: {error}"),
                true,
            ),
            Kind::Refused(Reason::Damaged) => self.described(&error.message, false),
            kind if kind.is_retryable() => self.described(&error.message, false),
            _ => self.described(&format!("refuses this one: {error}"), true),
        }
    }

    /// Starts a call without waiting. The parts of `body` are sent one after the other.
    pub fn start(self: &Arc<Self>, method: RpcMethod, body: [Bytes; 2]) -> Pending {
        let (link, mut task) = (self.clone(), JoinSet::new());
        let (sender, answer) = mpsc::sync_channel(1);
        let calling = async move {
            let _ = sender.send(link.rpc(method, &body).await);
        };
        task.spawn_on(calling, &self.runtime);
        Pending {
            answer,
            _task: task,
        }
    }

    async fn rpc(&self, method: RpcMethod, request: &[Bytes]) -> Result<Bytes, PeerError> {
        let lost = match &*self.state() {
            Ok((lost, _)) => lost.clone(),
            Err(trouble) => return Err(PeerError::Down(trouble.text.clone())),
        };
        let [rows, picks, other] = PEER_CALL_KINDS;
        let kind = &[match method {
            RpcMethod::Rows | RpcMethod::QuantizedRows => rows,
            RpcMethod::Picks => picks,
            _ => other,
        }];
        let bytes = self.metrics.peer_bytes.with_label_values(kind);
        self.metrics.peer_calls.with_label_values(kind).inc();
        bytes.inc_by(request.iter().map(|part| part.len() as u64).sum());
        match lost.run_until_cancelled(self.call(RPC, request)).await {
            Some(Ok(answer)) => {
                bytes.inc_by(answer.len() as u64);
                Ok(answer)
            }
            Some(Err(error)) => Err(self.error_from(error)),
            None => Err(PeerError::Down(
                (self
                    .trouble()
                    .unwrap_or_else(|| self.described("it was away", false)))
                .text,
            )),
        }
    }

    /// What the peer says of the request goes on to the client. What concerns the peer may pass.
    fn error_from(&self, error: Error) -> PeerError {
        use Reason::{
            BadCredentials, Broken, Draining, NeedsTls, NotPeer, OtherUser, Stalled, Starting,
        };

        match error.kind {
            Kind::Refused(BadCredentials | NeedsTls | OtherUser | NotPeer)
            | Kind::Refused(Stalled | Draining | Starting | Broken) => {}
            Kind::Refused(reason) => {
                let Error {
                    message, subject, ..
                } = error;
                return PeerError::Refused {
                    peer: self.peer,
                    reason: reason.into(),
                    subject,
                    message,
                };
            }
            _ => {}
        }
        PeerError::Down(self.trouble_from(&error).text)
    }
}
