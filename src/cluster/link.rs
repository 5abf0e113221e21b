//! The connections to one replica of a peer, and whether it is up.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hopfeed_client::{Endpoint, Error, Kind, Progress};
use hopfeed_engine::source::PeerError;
use hopfeed_proto::Reason;
use hopfeed_store::locked;
use tokio_util::sync::CancellationToken;

use crate::identity::Membership;
use crate::rpc::decode;
use crate::{HEARTBEAT, PEER_HEADER, RPC, VERSION};

/// What a replica's last heartbeat has shown. Each text starts with the replica's URI.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Health {
    /// The first heartbeat is still on its way.
    Unknown(Arc<str>),
    Up,
    /// It is about to stop, and answers until then.
    Draining(Arc<str>),
    Down(Arc<str>),
    /// It answers, but is not the peer that this shard needs, or refuses this one.
    Mismatch(Arc<str>),
}

impl Health {
    pub fn trouble(&self) -> Option<&str> {
        match self {
            Self::Up => None,
            Self::Unknown(text)
            | Self::Draining(text)
            | Self::Down(text)
            | Self::Mismatch(text) => Some(text),
        }
    }

    fn answers(&self) -> bool {
        matches!(self, Self::Up | Self::Draining(_))
    }
}

pub(crate) struct Link {
    peer: usize,
    endpoint: Endpoint,
    patience: Duration,
    /// The token ends its calls once it no longer answers.
    state: Mutex<(Health, CancellationToken)>,
    /// This shard's calls in flight there, and the number of the last that was started.
    pub calls: AtomicU64,
    pub last_turn: AtomicU64,
    /// Whether it still works on a call that another replica has answered.
    pub is_behind: AtomicBool,
}

impl Link {
    pub fn new(peer: usize, endpoint: Endpoint, patience: Duration) -> Self {
        let health =
            Health::Unknown(format!("{}: it has not answered yet", endpoint.location).into());
        Self {
            peer,
            endpoint,
            patience,
            state: Mutex::new((health, CancellationToken::new())),
            calls: 0.into(),
            last_turn: 0.into(),
            is_behind: false.into(),
        }
    }

    pub fn uri(&self) -> String {
        self.endpoint.location.to_string()
    }

    pub fn health(&self) -> Health {
        locked(&self.state).0.clone()
    }

    pub fn is_up(&self) -> bool {
        locked(&self.state).0 == Health::Up
    }

    /// Returns whether that is a change.
    pub fn set_health(&self, health: &Health) -> bool {
        let (current, lost) = &mut *locked(&self.state);
        if current == health {
            return false;
        }
        if !health.answers() {
            std::mem::take(lost).cancel();
        }
        // It may come back at another address.
        self.endpoint.close_idle();
        *current = health.clone();
        true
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

    pub async fn heartbeat(&self, own: &Membership) -> Health {
        match tokio::time::timeout(self.patience, self.call(HEARTBEAT, &[])).await {
            Err(_) => self.health_after(&Error::frozen(self.patience)),
            Ok(Err(error)) => self.health_after(&error),
            Ok(Ok(answer)) => match decode(&answer) {
                Ok(theirs) => {
                    let objection = own.identity().objection_to(&theirs, self.peer);
                    own.note((self.peer, self.uri()), objection.is_none(), theirs);
                    objection
                }
                Err(error) => Some(format!("cannot be understood: {error}")),
            }
            .map_or(Health::Up, |objection| self.mismatch(&objection)),
        }
    }

    fn mismatch(&self, objection: &str) -> Health {
        Health::Mismatch(format!("{} {objection}", self.endpoint.location).into())
    }

    fn health_after(&self, error: &Error) -> Health {
        let text = format!("{}: {error}", self.endpoint.location).into();
        match error.kind {
            // A draining server does not say what it holds, so it has to be known from before.
            Kind::Refused(Reason::Draining) if self.health().answers() => Health::Draining(text),
            Kind::Distrusted => {
                self.mismatch(&format!("and this one do not trust each other: {error}"))
            }
            Kind::Refused(Reason::Damaged) => Health::Down(text),
            kind if kind.is_retryable() => Health::Down(text),
            _ => self.mismatch(&format!("refuses this one: {error}")),
        }
    }

    /// One attempt. The parts of `request` are sent one after the other.
    pub async fn rpc(&self, request: &[Bytes]) -> Result<Bytes, PeerError> {
        let (health, lost) = locked(&self.state).clone();
        if !health.answers() {
            return Err(self.down(&health));
        }
        match lost.run_until_cancelled(self.call(RPC, request)).await {
            Some(answer) => answer.map_err(|error| self.error_from(error)),
            None => Err(self.down(&self.health())),
        }
    }

    fn down(&self, health: &Health) -> PeerError {
        let why = health.trouble().unwrap_or("it was away");
        PeerError::Down(format!("shard {} is down: {why}", self.peer).into())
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
        self.down(&self.health_after(&error))
    }
}
