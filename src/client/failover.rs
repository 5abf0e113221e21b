//! Asks for one thing until a replica gives it. A request means the same at any of them.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hopfeed_proto::{Reason, Request};
use tokio::time::{Instant, sleep, timeout_at};

use crate::attempt::{Attempt, Work};
use crate::error::Fault;
use crate::preparing::IndexSet;
use crate::replicas::{Replica, Taken, pause};
use crate::{CallOptions, Client, Error, Kind};

/// Waiting is counted in ticks, which forgives the time that this process was suspended.
pub(crate) const TICK: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(20);
/// Nothing tells when a replica that gives signs of life but no answer is well again.
pub(crate) const TIMEOUTS_OF_REST: u32 = 10;

pub(crate) fn call_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// There is one warning for each loss or refusal. Draining and overload are routine.
pub(crate) fn is_news(replica: &Replica, error: &Error) -> bool {
    let state = replica.state();
    match error.kind.fault() {
        Fault::Refusing => state.trouble != error.message,
        fault if fault == Fault::Lost || error.kind == Kind::Refused(Reason::PeerDown) => {
            state.has_answered && state.trouble.is_empty()
        }
        _ => false,
    }
}

pub(crate) fn log(is_news: bool, text: fmt::Arguments) {
    match is_news {
        true => tracing::warn!("{text}"),
        false => tracing::info!("{text}"),
    }
}

/// How a call has fared at one replica.
struct Failure {
    replica: Arc<Replica>,
    error: Error,
    count: u32,
    not_before: Instant,
}

/// The attempts of one call. It gives up when they have cost its owner the timeout in waiting.
pub(crate) struct Failover<'a> {
    client: &'a Client,
    options: &'a CallOptions,
    request: Option<(&'a Request, IndexSet)>,
    timeout: Duration,
    id: String,
    failures: Vec<Failure>,
    next_tick: Instant,
    /// The owner's waiting: in all, since the last progress, and for attempts that failed.
    waited: Duration,
    idle: Duration,
    lost: Duration,
    steps: u64,
    has_started_again: bool,
}

impl<'a> Failover<'a> {
    pub fn new(client: &'a Client, options: &'a CallOptions, request: Option<&'a Request>) -> Self {
        Self {
            client,
            options,
            request: request.zip(request.and_then(IndexSet::of)),
            timeout: options.timeout.unwrap_or(client.replicas.settings.timeout),
            id: call_id(),
            failures: Vec::new(),
            next_tick: Instant::now() + TICK,
            waited: Duration::ZERO,
            idle: Duration::ZERO,
            lost: Duration::ZERO,
            steps: 0,
            has_started_again: false,
        }
    }

    fn indexes(&self) -> Option<IndexSet> {
        self.request.map(|(_, indexes)| indexes)
    }

    pub async fn run<W: Work>(mut self, work: &W) -> Result<W::Output, Error> {
        let (client, options, id) = (self.client, self.options, self.id.clone());
        client.replicas.look_up_once().await;
        let mut previous: Option<(Arc<Replica>, Kind)> = None;
        loop {
            let taken = self.next_replica().await?;
            let (replica, began) = (&taken.0, self.waited);
            if let Some(((other, kind), observer)) = previous.take().zip(options.on_retry.as_ref())
            {
                observer(kind, !Arc::ptr_eq(&other, replica));
            }
            if let Some((request, indexes)) = self.request {
                if self.has_started_again {
                    // This one too may have restarted unnoticed.
                    replica.state().prepared.remove(&indexes);
                }
                client.prepare_others(replica, request, indexes, options);
            }
            let attempt = Attempt {
                replica,
                options,
                id: &id,
                indexes: self.indexes(),
            };
            let kind = match self.watch(work.run(attempt), Some(replica)).await {
                Some(Ok(output)) => {
                    replica.note_success();
                    return Ok(output);
                }
                Some(Err(error)) if error.kind.fault() == Fault::Request => return Err(error),
                Some(Err(error)) => {
                    // A long attempt was useful work until it broke, so only its end counts as lost.
                    let most = (self.timeout / 4).max(2 * client.replicas.settings.patience);
                    self.lost += most.min(self.waited - began);
                    self.note(replica, error, Duration::ZERO)?
                }
                None => self.after_silence(replica, self.waited - began)?,
            };
            options.progress.is_preparing.store(false, Relaxed);
            previous = Some((replica.clone(), kind));
        }
    }

    /// `None` once the owner has waited for the timeout without progress.
    async fn watch<T>(
        &mut self,
        work: impl Future<Output = T>,
        at: Option<&Arc<Replica>>,
    ) -> Option<T> {
        let (mut work, progress) = (pin!(work), &self.options.progress);
        loop {
            if let Ok(output) = timeout_at(self.next_tick, &mut work).await {
                return Some(output);
            }
            self.next_tick = Instant::now() + TICK;
            if !progress.is_awaited.load(Relaxed) {
                continue;
            }
            let has_deadline = match at.filter(|_| progress.is_preparing.load(Relaxed)) {
                Some(replica) => self.has_prepared_alternative(replica),
                None => !self.options.is_patient,
            };
            let steps = progress.steps.load(Relaxed);
            let is_idle = has_deadline && std::mem::replace(&mut self.steps, steps) == steps;
            self.idle = if is_idle {
                self.idle + TICK
            } else {
                Duration::ZERO
            };
            self.waited += TICK;
            if self.idle >= self.timeout {
                self.idle = Duration::ZERO;
                return None;
            }
        }
    }

    async fn next_replica(&mut self) -> Result<Taken, Error> {
        loop {
            if self.lost >= self.timeout {
                return Err(self.overdue());
            }
            let now = Instant::now();
            let is_due = |replica: &Arc<Replica>| {
                self.failure_at(replica)
                    .is_none_or(|of| of.not_before <= now)
            };
            if let Some(taken) =
                self.client
                    .replicas
                    .take(self.indexes(), |of| self.is_fit(of), is_due)
            {
                return Ok(taken);
            }
            self.require_hope()?;
            let began = self.waited;
            self.watch(sleep(POLL), None)
                .await
                .ok_or_else(|| self.overdue())?;
            self.lost += self.waited - began;
        }
    }

    /// Fails unless another attempt is worth making.
    fn after_silence(&mut self, replica: &Arc<Replica>, waited: Duration) -> Result<Kind, Error> {
        if let Some(indexes) = self
            .indexes()
            .filter(|_| self.options.progress.is_preparing.load(Relaxed))
        {
            // It may only be slow to build them, which it can go on with in the background.
            replica.state().prepared.remove(&indexes);
            tracing::info!(
                "request {} waits no longer for the indexes of {}",
                self.id,
                replica.name
            );
            return Ok(Kind::Frozen);
        }
        if waited <= self.timeout / 2 {
            return Err(self.overdue());
        }
        let has_others = self.others(replica).any(|other| other.state().is_up);
        // After a restart that went unnoticed, it may be building the indexes.
        let may_be_building = self.request.is_some() && !has_others;
        let is_hopeful = has_others || may_be_building && self.failure_at(replica).is_none();
        let rest = if may_be_building {
            Duration::ZERO
        } else {
            TIMEOUTS_OF_REST * self.timeout
        };
        let silence = Error::new(Kind::Frozen, "it sent nothing");
        if !is_hopeful || std::mem::replace(&mut self.has_started_again, true) {
            self.record(replica, silence, rest);
            return Err(self.overdue());
        }
        self.note(replica, silence, rest)
    }

    /// Fails if no replica is worth waiting for now.
    fn note(
        &mut self,
        replica: &Arc<Replica>,
        error: Error,
        rest: Duration,
    ) -> Result<Kind, Error> {
        let is_news = is_news(replica, &error);
        self.record(replica, error.clone(), rest);
        self.require_hope()?;
        log(
            is_news,
            format_args!(
                "asking again, since request {} failed at {}: {error}",
                self.id, replica.name
            ),
        );
        Ok(error.kind)
    }

    fn record(&mut self, replica: &Arc<Replica>, error: Error, rest: Duration) {
        replica.note_failure(&error, rest);
        let count = 1 + self.failure_at(replica).map_or(0, |failure| failure.count);
        self.failures
            .retain(|failure| !Arc::ptr_eq(&failure.replica, replica));
        let not_before = Instant::now() + pause(count);
        self.failures.push(Failure {
            replica: replica.clone(),
            error,
            count,
            not_before,
        });
    }

    fn failure_at(&self, replica: &Arc<Replica>) -> Option<&Failure> {
        self.failures
            .iter()
            .find(|failure| Arc::ptr_eq(&failure.replica, replica))
    }

    fn first_unfit(&self) -> Option<Error> {
        let mut errors = self.failures.iter().map(|failure| &failure.error);
        errors
            .find(|error| error.kind.fault() == Fault::Unfit)
            .cloned()
    }

    fn is_fit(&self, replica: &Arc<Replica>) -> bool {
        self.failure_at(replica)
            .is_none_or(|failure| failure.error.kind.fault() != Fault::Unfit)
    }

    fn others(&self, replica: &Arc<Replica>) -> impl Iterator<Item = Arc<Replica>> {
        (self.client.replicas.all().into_iter()).filter(move |other| !Arc::ptr_eq(other, replica))
    }

    fn has_prepared_alternative(&self, replica: &Arc<Replica>) -> bool {
        let is_prepared = |other: &Replica| self.indexes().is_some_and(|of| other.has_prepared(of));
        self.others(replica)
            .any(|other| self.is_fit(&other) && is_prepared(&other))
    }

    /// Fails if no replica is worth waiting for.
    fn require_hope(&self) -> Result<(), Error> {
        let (replicas, mut refusal) = (&self.client.replicas, None);
        let expects_restart = replicas.settings.expects_restart && !self.options.fails_fast;
        let all = replicas.all();
        for replica in all.iter().filter(|replica| self.is_fit(replica)) {
            let is_hopeless = match self.failure_at(replica).map(|failure| &failure.error) {
                Some(error) if error.kind.fault() == Fault::Refusing => {
                    refusal.get_or_insert(error);
                    true
                }
                Some(Error { kind, .. }) if !expects_restart => {
                    kind.fault() == Fault::Lost && *kind != Kind::Frozen
                }
                _ => replica.state().is_absent(),
            };
            if !is_hopeless {
                return Ok(());
            }
        }
        match (self.first_unfit(), refusal) {
            (Some(error), _) => Err(error),
            (None, Some(error)) if all.len() == 1 && replicas.unknown_names().is_empty() => {
                Err(error.clone())
            }
            (None, Some(error)) => Err(Error::new(error.kind, self.troubles())),
            (None, None) if expects_restart => Ok(()),
            (None, None) => Err(Error::new(
                Kind::Unavailable,
                format!(
                    "no server answers at {}; start one with `hopfeed serve`, or check the address ({})",
                    replicas.name,
                    self.troubles()
                ),
            )),
        }
    }

    fn overdue(&self) -> Error {
        if let Some(error) = self.first_unfit() {
            return error;
        }
        let is_present = |failure: &&Failure| !failure.replica.state().is_absent();
        let has_present = self.failures.iter().any(|failure| is_present(&failure));
        let mut telling = self
            .failures
            .iter()
            .filter(|failure| !has_present || is_present(failure));
        let (replicas, seconds) = (&self.client.replicas, self.timeout.as_secs_f64());
        if telling.all(|failure| failure.error.kind == Kind::Frozen) && !replicas.all().is_empty() {
            let advice = "check that it is running, or give a longer timeout";
            let text = format!(
                "the server at {} sent nothing for {seconds} seconds; {advice}",
                replicas.name
            );
            return Error::new(Kind::Deadline, text);
        }
        let text = format!(
            "no server has answered in {seconds} seconds of asking again; give a longer timeout to \
             wait for one ({})",
            self.troubles()
        );
        Error::new(Kind::Unavailable, text)
    }

    fn troubles(&self) -> String {
        let trouble = |replica: Arc<Replica>| match self.failure_at(&replica) {
            Some(failure) => (replica.name.clone(), failure.error.message.clone()),
            None => (replica.name.clone(), replica.state().trouble.clone()),
        };
        let replicas = &self.client.replicas;
        let all = replicas
            .all()
            .into_iter()
            .map(trouble)
            .chain(replicas.unknown_names());
        let said = all.filter(|(_, trouble)| !trouble.is_empty());
        Vec::from_iter(said.map(|(name, trouble)| format!("{name}: {trouble}"))).join("; ")
    }
}
