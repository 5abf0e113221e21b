//! Makes one call at a peer's replicas until one answers.
//!
//! A call says all that it needs, so it means the same at any replica and can be made twice. A
//! replica that lacks an uploaded column says so, and one that lacks an index builds it first. One
//! that lacks a ranking's epoch says so too, and is asked again with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, select_all};
use hopfeed_engine::metrics::PEER_CALL_KINDS;
use hopfeed_engine::source::PeerError;
use hopfeed_proto::Reason;
use tokio::sync::MutexGuard;
use tokio::time::sleep;

use crate::HEARTBEAT_PAUSE;
use crate::link::{Health, Link};
use crate::replicas::{Replicas, SECOND_LOOK};
use crate::rpc::RpcMethod;

/// A call is also made at the next replica after this part of `--peer-timeout` without an answer.
const HEDGES_PER_PATIENCE: u32 = 5;
/// Enough for a heartbeat to notice a loss, and for the second look after it.
const WAIT_FOR_HEARTBEATS: Duration = SECOND_LOOK.saturating_mul(2);
/// There is a limit, since the call itself may be what ends the replicas.
const MOST_FRESH_STARTS: u32 = 3;

static TURNS: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Call {
    pub method: RpcMethod,
    /// The parts are sent one after the other.
    pub body: [Bytes; 2],
}

impl Call {
    /// A scan is slow at any replica, so a second one would only double the work.
    fn is_worth_hedging(&self) -> bool {
        use RpcMethod::{Ends, Links, Picks, QuantizedRows, Rows, Spans};
        matches!(
            self.method,
            Rows | QuantizedRows | Picks | Ends | Spans | Links
        )
    }
}

struct Attempt {
    link: Arc<Link>,
    answer: BoxFuture<'static, Result<Bytes, PeerError>>,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.link.calls.fetch_sub(1, Relaxed);
    }
}

impl Attempt {
    /// Lets it end in the background, since a replica drops an index that nobody waits for. That
    /// replica is asked last meanwhile, so one that has restarted catches up and holds up no batch.
    fn leave_behind(mut self) {
        if !self.link.is_behind.swap(true, Relaxed) {
            tokio::spawn(async move {
                let _ = self.answer.as_mut().await;
                self.link.is_behind.store(false, Relaxed);
            });
        }
    }
}

fn reason_of(error: &PeerError) -> Option<Reason> {
    match error {
        PeerError::Refused { reason, .. } => Reason::try_from(*reason).ok(),
        _ => None,
    }
}

/// Whether every replica would say the same.
fn is_the_requests_fault(error: &PeerError) -> bool {
    use Reason::{InvalidRequest, OutOfRange, UnknownName};
    matches!(
        reason_of(error),
        Some(InvalidRequest | OutOfRange | UnknownName)
    )
}

/// Of the replicas' errors, the client gets the one after which it is likeliest to succeed.
fn hope_after(error: &PeerError) -> u8 {
    match reason_of(error) {
        // A client sends a column only a few times, and the busy replica may be the one to have it.
        Some(reason) if reason.is_retryable() => 3,
        Some(Reason::NotSupplied) => 2,
        None => 1,
        Some(_) => 0,
    }
}

impl Replicas {
    /// Those that are up. Failing that, those that drain, so that calls in flight can end.
    fn usable(&self) -> impl Iterator<Item = &Arc<Link>> {
        let is_any_up = self.count_up() > 0;
        self.links.iter().filter(move |link| match link.health() {
            Health::Up => true,
            Health::Draining(_) => !is_any_up,
            Health::Unknown(_) | Health::Down(_) | Health::Mismatch(_) => false,
        })
    }

    /// The least busy that has not been tried, and among equals each in turn.
    fn next(&self, call: &Call, tried: &[Arc<Link>]) -> Option<&Arc<Link>> {
        let mut untried =
            (self.usable()).filter(|link| !tried.iter().any(|of| Arc::ptr_eq(of, link)));
        // Each replica that is asked builds its shard's part, so all shards ask the same one.
        if call.method == RpcMethod::Ranking {
            return untried.next();
        }
        untried.min_by_key(|link| {
            let (calls, turn) = (link.calls.load(Relaxed), link.last_turn.load(Relaxed));
            (link.is_behind.load(Relaxed), calls, turn)
        })
    }

    /// Ends when a call may also be made at another replica. One call at a time is hedged, since
    /// replicas that are all overloaded would otherwise get twice the load.
    async fn until_hedge(
        &self,
        call: &Call,
        tried: &[Arc<Link>],
        mut last_turn: Option<MutexGuard<'_, ()>>,
    ) -> MutexGuard<'_, ()> {
        loop {
            sleep(self.patience / HEDGES_PER_PATIENCE).await;
            drop(last_turn.take());
            if call.is_worth_hedging() && self.next(call, tried).is_some() {
                return self.hedging.lock().await;
            }
        }
    }

    fn attempt(&self, link: &Arc<Link>, call: &Call) -> Attempt {
        let [rows, picks, other] = PEER_CALL_KINDS;
        let kind = &[match call.method {
            RpcMethod::Rows | RpcMethod::QuantizedRows => rows,
            RpcMethod::Picks => picks,
            _ => other,
        }];
        let bytes = self.metrics.peer_bytes.with_label_values(kind);
        self.metrics.peer_calls.with_label_values(kind).inc();
        bytes.inc_by(call.body.iter().map(|part| part.len() as u64).sum());
        link.calls.fetch_add(1, Relaxed);
        link.last_turn.store(TURNS.fetch_add(1, Relaxed), Relaxed);
        let (to, body) = (link.clone(), call.body.clone());
        let answer = async move {
            let answer = to.rpc(&body).await;
            answer.inspect(|answer| bytes.inc_by(answer.len() as u64))
        };
        Attempt {
            link: link.clone(),
            answer: answer.boxed(),
        }
    }

    /// Asks each replica once, and starts afresh a few times if one of them was lost.
    pub async fn call_any(&self, call: &Call) -> Result<Bytes, PeerError> {
        self.go_on(call, Vec::new(), Vec::new()).await
    }

    /// For a call that leaves something at the replica. It is enough that one of them takes it.
    pub async fn call_each(&self, call: &Call) -> Result<Bytes, PeerError> {
        let tried = Vec::from_iter(self.usable().cloned());
        let mut attempts = Vec::from_iter(tried.iter().map(|link| self.attempt(link, call)));
        let mut errors = Vec::new();
        for outcome in join_all(attempts.iter_mut().map(|of| &mut of.answer)).await {
            match outcome {
                Err(error) if !is_the_requests_fault(&error) => errors.push(error),
                outcome => return outcome,
            }
        }
        drop(attempts);
        self.go_on(call, tried, errors).await
    }

    async fn go_on(
        &self,
        call: &Call,
        mut tried: Vec<Arc<Link>>,
        mut errors: Vec<PeerError>,
    ) -> Result<Bytes, PeerError> {
        let (mut attempts, mut fresh_starts) = (Vec::new(), 0);
        let mut hedge = None;
        loop {
            if let Some(link) = self.next(call, &tried) {
                let is_retry = !(tried.is_empty() && errors.is_empty());
                self.metrics.peer_retries.inc_by(is_retry.into());
                attempts.push(self.attempt(link, call));
                tried.push(link.clone());
            }
            if attempts.is_empty() {
                // The heartbeats may not yet know that one replica has taken another's place.
                let is_lost = |error: &PeerError| matches!(error, PeerError::Down(_));
                let may_find = (tried.is_empty() || errors.iter().any(is_lost))
                    && self.links.len() > tried.len().max(1);
                let has_next = || self.next(call, &tried).is_some();
                if may_find && self.wait_until(WAIT_FOR_HEARTBEATS, has_next).await {
                    continue;
                }
                // A call that waits for an index can outlast the restart of one that it has tried.
                let may_start_afresh = self.links.len() > 1 && fresh_starts < MOST_FRESH_STARTS;
                if errors.iter().any(is_lost) && may_start_afresh && self.usable().count() > 0 {
                    // One that was lost just now still counts as up, and would fail again.
                    sleep(HEARTBEAT_PAUSE).await;
                    tried.clear();
                    fresh_starts += 1;
                    continue;
                }
                let error = errors.into_iter().max_by_key(hope_after);
                return Err(error.unwrap_or_else(|| self.down()));
            }
            let first = select_all(attempts.iter_mut().map(|of| &mut of.answer));
            let (outcome, place) = tokio::select! {
                (outcome, place, _) = first => (outcome, place),
                turn = self.until_hedge(call, &tried, hedge.take()) => {
                    hedge = Some(turn);
                    continue;
                }
            };
            attempts.swap_remove(place);
            match outcome {
                Ok(answer) => {
                    attempts.into_iter().for_each(Attempt::leave_behind);
                    return Ok(answer);
                }
                Err(error) if is_the_requests_fault(&error) => return Err(error),
                Err(error) => {
                    tracing::debug!(%error, "a replica of shard {} failed a call", self.peer);
                    errors.push(error);
                }
            }
        }
    }

    fn down(&self) -> PeerError {
        let was_away = || format!("shard {} is down: it was away", self.peer).into();
        PeerError::Down(self.trouble().map_or_else(was_away, |trouble| trouble.text))
    }
}
