//! The replicas of one peer. It is up while any of them is.

use std::sync::Arc;
use std::time::Duration;

use hopfeed_engine::metrics::Metrics;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{sleep, timeout};

use crate::HEARTBEAT_PAUSE;
use crate::identity::Membership;
use crate::link::{Health, Link};

/// How long a peer's replicas get to answer, once the last that was up is lost.
pub(crate) const SECOND_LOOK: Duration = HEARTBEAT_PAUSE.saturating_mul(2);
const PAUSE_IN_SECOND_LOOK: Duration = Duration::from_millis(50);

/// Why a peer cannot be asked.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    /// It names the peer.
    pub text: Arc<str>,
    /// Whether all its replicas answer, and none is the peer that this shard needs.
    pub is_mismatch: bool,
}

pub(crate) struct Replicas {
    pub peer: usize,
    pub links: Vec<Arc<Link>>,
    pub patience: Duration,
    pub metrics: Arc<Metrics>,
    /// Tells of each change in a replica's health.
    pub changed: watch::Sender<()>,
    /// Starts anew the heartbeats to those that are not up, which may hang at a former address.
    pub hurry: Notify,
    /// The call that was hedged last holds it, until it ends or is due to be hedged again.
    pub hedging: Mutex<()>,
}

impl Replicas {
    pub fn count_up(&self) -> usize {
        self.links.iter().filter(|link| link.is_up()).count()
    }

    /// Whether none is up, and one may be as soon as its first heartbeat returns.
    pub fn is_unknown(&self) -> bool {
        let is_unknown = |link: &Arc<Link>| matches!(link.health(), Health::Unknown(_));
        self.count_up() == 0 && self.links.iter().any(is_unknown)
    }

    pub fn trouble(&self) -> Option<Trouble> {
        let all = Vec::from_iter(self.links.iter().map(|link| link.health()));
        let texts: Vec<_> = all.iter().map(Health::trouble).collect::<Option<_>>()?;
        let is_mismatch = all.iter().all(|of| matches!(of, Health::Mismatch(_)));
        let (peer, texts) = (self.peer, texts.join("; "));
        let text = match is_mismatch {
            true => format!("shard {peer} at {texts}"),
            false => format!("shard {peer} is down: {texts}"),
        };
        Some(Trouble {
            text: text.into(),
            is_mismatch,
        })
    }

    /// Returns whether the replicas' health has made `holds` true within the limit.
    pub async fn wait_until(&self, limit: Duration, holds: impl Fn() -> bool) -> bool {
        let mut changes = self.changed.subscribe();
        timeout(limit, changes.wait_for(|()| holds())).await.is_ok()
    }

    /// Sends one replica heartbeats for ever.
    pub async fn follow(self: Arc<Self>, link: Arc<Link>, own: Arc<Membership>) {
        let mut pause = Duration::ZERO;
        loop {
            let in_turn = async {
                sleep(pause).await;
                link.heartbeat(&own).await
            };
            let health = tokio::select! {
                health = in_turn => health,
                () = self.hurry.notified(), if !link.is_up() => link.heartbeat(&own).await,
            };
            pause = HEARTBEAT_PAUSE;
            let is_lost = link.is_up() && health != Health::Up;
            if is_lost && self.links.len() > 1 && self.is_back_first(&link, &own).await {
                continue;
            }
            if link.set_health(&health) {
                self.log(&link, &health);
                self.changed.send_replace(());
            }
        }
    }

    /// The second look: whether a lost replica answers again before another is up.
    ///
    /// In a rolling restart, another may have come back since its last heartbeat. That one may
    /// also be stopped next, once the lost one is back.
    async fn is_back_first(&self, lost: &Link, own: &Membership) -> bool {
        let until_back = async {
            loop {
                sleep(PAUSE_IN_SECOND_LOOK).await;
                if lost.heartbeat(own).await == Health::Up {
                    break;
                }
            }
        };
        self.hurry.notify_waiters();
        tokio::select! {
            _ = self.wait_until(SECOND_LOOK, || self.count_up() > 1) => false,
            () = until_back => true,
        }
    }

    fn log(&self, link: &Link, health: &Health) {
        let peer = self.peer;
        match (health, self.trouble().filter(|_| !self.is_unknown())) {
            (Health::Up, _) => tracing::info!("shard {peer} is up at {}", link.uri()),
            (_, Some(trouble)) => tracing::warn!("{}", trouble.text),
            (Health::Draining(_), None) => {
                tracing::info!("shard {peer} is draining at {}", link.uri())
            }
            (Health::Unknown(text) | Health::Down(text) | Health::Mismatch(text), None) => {
                tracing::warn!("shard {peer} lacks a replica: {text}")
            }
        }
    }
}
