//! Fetches a batch's rows from the shards that own them, so that they cross the network once.
//!
//! The shard that has sampled the batch says where the owners are. It gives the rows of an owner
//! that cannot be reached, and is asked to relay whole batches until a probe has reached all.

use std::collections::HashMap;
use std::mem::take;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use hopfeed_proto::request::Kind as RequestKind;
use hopfeed_proto::{Field, Header, Request, RowsRequest, Shard};
use hopfeed_store::locked;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::attempt::Attempt;
use crate::error::Fault;
use crate::failover::{TICK, TIMEOUTS_OF_REST, call_id};
use crate::remote::Forms;
use crate::replicas::{Backend, Replicas};
use crate::sink::{BufferSink, Share, ShareSink};
use crate::{Batch, Endpoint, Error, Kind, Progress, Settings};

/// The first batches wait this long for the first probe. An address that drops packets takes longer.
const FIRST_PROBE_TIME: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The groups that a client's replicas are in, by their shards' addresses.
pub(crate) struct Groups {
    known: Mutex<HashMap<Vec<Shard>, Weak<Group>>>,
    /// The client's, which ends the probes.
    closed: CancellationToken,
}

pub(crate) struct Group {
    /// The error says why their addresses cannot be used.
    shards: Result<Vec<Arc<Replicas>>, Error>,
    reach: watch::Sender<Reach>,
    closed: CancellationToken,
}

#[derive(Default)]
struct Reach {
    /// `None` until the first probe has ended.
    is_reachable: Option<bool>,
    /// The outages and the failed probes since a batch last came from its owners.
    failures: u32,
    is_being_probed: bool,
    probe_at: Option<Instant>,
}

impl Groups {
    pub fn new(closed: CancellationToken) -> Self {
        let known = Mutex::default();
        Self { known, closed }
    }

    fn of(&self, shards: Vec<Shard>, answering: &Endpoint) -> Arc<Group> {
        let mut known = locked(&self.known);
        if let Some(group) = known.get(&shards).and_then(Weak::upgrade) {
            return group;
        }
        let replicas = |shard: &Shard| answering.replicas_at(&shard.uris.join(","));
        let group = Arc::new(Group {
            shards: shards.iter().map(replicas).collect(),
            reach: watch::Sender::default(),
            closed: self.closed.clone(),
        });
        known.retain(|_, group| group.strong_count() > 0);
        known.insert(shards, Arc::downgrade(&group));
        group
    }
}

impl Reach {
    fn is_probe_due(&self) -> bool {
        let has_rested = self.probe_at.is_none_or(|time| time <= Instant::now());
        self.is_reachable != Some(true) && !self.is_being_probed && has_rested
    }

    fn note_failure(&mut self, error: &Error) {
        if self.is_reachable.replace(false) != Some(false) {
            tracing::info!("shards relay rows, since their owners do not give them: {error}");
        }
        let pause = FIRST_PAUSE * (1 << self.failures.min(16));
        self.probe_at = Some(Instant::now() + pause.min(LONGEST_PAUSE));
        self.failures = self.failures.saturating_add(1);
    }
}

impl Group {
    /// Whether a batch should be referred. A probe needs one too, for today's addresses and digests.
    pub fn is_worth_asking(&self) -> bool {
        let reach = self.reach.borrow();
        reach.is_reachable == Some(true) || reach.is_probe_due()
    }

    /// `request` asks for no rows.
    async fn probe(self: Arc<Self>, request: Request) {
        let fetch = Fetch {
            request: &request,
            batch: &Mutex::new(BufferSink::empty()),
            share: &Share::default(),
            id: &call_id(),
            progress: &Progress::default(),
        };
        let outcome = match &self.shards {
            Ok(shards) => try_join_all(shards.iter().map(|shard| fetch.at_any(shard))).await,
            Err(error) => Err(error.clone()),
        };
        self.reach.send_modify(|reach| {
            reach.is_being_probed = false;
            match outcome {
                Ok(_) => reach.is_reachable = Some(true),
                Err(error) => reach.note_failure(&error),
            }
        });
    }

    /// The calls of all batches in flight fail together, and count as one outage.
    fn note_outage(&self, error: &Error) {
        self.reach.send_modify(|reach| {
            if reach.is_reachable == Some(true) {
                reach.note_failure(error);
            }
        });
    }

    /// Its shards, unless they cannot all be reached. It starts a probe if one is due.
    async fn reached(self: &Arc<Self>, request: &Request) -> Option<&[Arc<Replicas>]> {
        let start = |reach: &mut Reach| {
            reach.is_probe_due() && !std::mem::replace(&mut reach.is_being_probed, true)
        };
        if self.reach.send_if_modified(start) {
            let probe = self.clone().probe(request.clone());
            tokio::spawn(self.closed.clone().run_until_cancelled_owned(probe));
        }
        let mut reach = self.reach.subscribe();
        let known = reach.wait_for(|reach| reach.is_reachable.is_some());
        let known = timeout(FIRST_PROBE_TIME, known).await;
        let is_reachable = matches!(known, Ok(Ok(reach)) if reach.is_reachable == Some(true));
        self.shards.as_deref().ok().filter(|_| is_reachable)
    }
}

/// The call for one share.
struct Fetch<'a> {
    /// It has the graph and the digests.
    request: &'a Request,
    batch: &'a Mutex<BufferSink>,
    share: &'a Share,
    id: &'a str,
    progress: &'a Progress,
}

impl Fetch<'_> {
    async fn at(&self, endpoint: &Endpoint, progress: &Progress) -> Result<(), Error> {
        let request = Request {
            kind: Some(RequestKind::Rows(self.share.request.clone())),
            ..self.request.clone()
        };
        let sink =
            |fields: &[Field], header| ShareSink::new((self.batch, self.share), fields, header);
        (endpoint.get(request, Forms::Packed, sink, self.id, progress)).await
    }

    /// An owner whose disk hangs still answers pings, and the batch's deadline would blame the shard
    /// that has sampled it.
    async fn unless_stuck(&self, endpoint: &Endpoint, settings: &Settings) -> Result<(), Error> {
        let (own, limit) = (
            Progress::default(),
            settings.patience.max(settings.timeout / 4),
        );
        let (mut call, mut idle) = (pin!(self.at(endpoint, &own)), Duration::ZERO);
        while idle < limit {
            if let Ok(outcome) = timeout(TICK, &mut call).await {
                self.progress.step();
                return outcome;
            }
            idle += TICK;
            if own.steps.swap(0, Relaxed) > 0 {
                self.progress.step();
                idle = Duration::ZERO;
            }
        }
        Err(Error::frozen(limit))
    }

    /// Tries each of a shard's replicas once, those that are up first.
    async fn at_any(&self, shard: &Arc<Replicas>) -> Result<(), Error> {
        shard.look_up_once().await;
        let mut failure = Error::new(Kind::Unreachable, format!("{} has no address", shard.name));
        let mut tried = Vec::new();
        while let Some(taken) = shard.take(
            None,
            |replica| !tried.iter().any(|other| Arc::ptr_eq(other, replica)),
            |_| true,
        ) {
            let (replica, Backend::Remote(endpoint)) = (&taken.0, taken.0.backend()?) else {
                unreachable!("a shard has an address");
            };
            let Err(error) = self.unless_stuck(&endpoint, &shard.settings).await else {
                replica.note_success();
                return Ok(());
            };
            let rest =
                shard.settings.timeout * TIMEOUTS_OF_REST * u32::from(error.kind == Kind::Frozen);
            replica.note_failure(&error, rest);
            if failure.kind.fault() != Fault::Busy {
                failure = Error::new(error.kind, format!("{}: {error}", replica.name));
            }
            tried.push(replica.clone());
        }
        Err(failure)
    }
}

impl Attempt<'_> {
    /// Completes a reply of `answering`, which is this attempt's replica.
    pub async fn with_referred_rows(
        &self,
        mut batch: BufferSink,
        answering: &Endpoint,
        groups: &Groups,
    ) -> Result<Batch, Error> {
        let Header {
            referrals,
            graph,
            digests,
            shards,
            version,
            ..
        } = &mut batch.batch.header;
        let (referrals, shards) = (take(referrals), take(shards));
        let request = Request {
            graph: take(graph),
            digests: take(digests),
            version: take(version),
            kind: Some(RequestKind::Rows(RowsRequest::default())),
            ..Request::default()
        };
        let shares = batch.shares(&referrals, shards.len())?;
        if referrals.is_empty() {
            return batch.into_batch();
        }
        let group = groups.of(shards, answering);
        self.replica.state().group = Some(group.clone());
        let (owners, batch) = (group.reached(&request).await, Mutex::new(batch));
        let fetch = async |shard: usize| {
            let fetch = Fetch {
                request: &request,
                batch: &batch,
                share: &shares[shard],
                id: self.id,
                progress: &self.options.progress,
            };
            let failure = match owners {
                Some(owners) => match fetch.at_any(&owners[shard]).await {
                    Ok(()) => return Ok(false),
                    // Relaying would only add to the load of an owner that is busy.
                    Err(error) if error.kind.fault() == Fault::Busy => return Err(error),
                    Err(error) => Some(error),
                },
                None => None,
            };
            // If the request is at fault, this fails too, and the owner is not blamed.
            fetch.at(answering, fetch.progress).await?;
            failure.inspect(|error| group.note_outage(error));
            Ok(true)
        };
        let owning = (0..shares.len()).filter(|&shard| !shares[shard].request.lists.is_empty());
        let is_relayed = try_join_all(Vec::from_iter(owning.map(&fetch))).await?;
        let is_relayed = is_relayed.contains(&true);
        if !is_relayed {
            group.reach.send_modify(|reach| reach.failures = 0);
        }
        let batch = batch.into_inner().expect("no panic is survived");
        (batch.into_batch()).map(|batch| Batch {
            is_relayed,
            ..batch
        })
    }
}
