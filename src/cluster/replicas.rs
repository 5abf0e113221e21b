//! The replicas of one peer. It is up while any of them is.

use std::sync::Arc;
use std::time::Duration;

use hopfeed_engine::metrics::Metrics;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::HEARTBEAT_PAUSE;
use crate::identity::Membership;
use crate::link::{Health, Link};

/// How long a peer's replicas get to answer, once the last that was up is lost.
pub(crate) const SECOND_LOOK: Duration = HEARTBEAT_PAUSE.saturating_mul(2);
/// The same for as long as the lost one drains.
const LONGEST_SECOND_LOOK: Duration = Duration::from_secs(5);
const PAUSE_IN_SECOND_LOOK: Duration = Duration::from_millis(50);

/// Why a peer cannot be asked.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    /// It names the peer.
    pub text: Arc<str>,
    /// Whether all its replicas answer, and none is the peer that this shard needs.
    pub is_mismatch: bool,
    /// Whether one of them may be up as soon as its first heartbeat returns.
    pub is_unknown: bool,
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
            is_unknown: all.iter().any(|of| matches!(of, Health::Unknown(_))),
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
            if is_lost && self.links.len() > 1 && self.is_back_first(&link, &health, &own).await {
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
    async fn is_back_first(&self, lost: &Link, health: &Health, own: &Membership) -> bool {
        let started = Instant::now();
        let until_back = async {
            loop {
                sleep(PAUSE_IN_SECOND_LOOK).await;
                match lost.heartbeat(own).await {
                    Health::Up => break true,
                    Health::Draining(_) => {}
                    _ if started.elapsed() >= SECOND_LOOK => break false,
                    _ => {}
                }
            }
        };
        // One that drains still answers calls, so a busy machine costs only a longer drain.
        let limit = match health {
            Health::Draining(_) => LONGEST_SECOND_LOOK,
            _ => SECOND_LOOK,
        };
        self.hurry.notify_waiters();
        tokio::select! {
            _ = self.wait_until(limit, || self.count_up() > 1) => false,
            is_back = until_back => is_back,
        }
    }

    fn log(&self, link: &Link, health: &Health) {
        let peer = self.peer;
        match (health, self.trouble().filter(|of| !of.is_unknown)) {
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
