//! Fetches a batch's rows from the shards that own them, so that they cross the network once.
//!
//! The shard that has sampled the batch says where the owners are. It gives the rows of an owner
//! that cannot be reached, and is asked to relay whole batches until a probe has reached all.

use std::collections::HashMap;
use std::mem::take;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use hopfeed_proto::request::Kind as RequestKind;
use hopfeed_proto::{Field, Header, Request, RowsRequest, Shard};
use hopfeed_store::locked;
use tokio::sync::watch;

use crate::attempt::Attempt;
use crate::error::Fault;
use crate::failover::call_id;
use crate::remote::Forms;
use crate::replicas::{Backend, Replicas};
use crate::sink::{BufferSink, Share, ShareSink};
use crate::{Batch, Endpoint, Error, Kind, Location, Progress};

/// The first batches wait this long for the first probe. An address that drops packets takes longer.
const FIRST_PROBE_TIME: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The groups that a client's replicas are in, by their shards' addresses.
#[derive(Default)]
pub(crate) struct Groups(Mutex<HashMap<Vec<Shard>, Weak<Group>>>);

pub(crate) struct Group {
    /// The error says why their addresses cannot be used.
    shards: Result<Vec<Arc<Replicas>>, Error>,
    reach: watch::Sender<Reach>,
}

#[derive(Default)]
struct Reach {
    /// `None` until the first probe has ended.
    is_reachable: Option<bool>,
    failures: u32,
    is_being_probed: bool,
    probe_at: Option<Instant>,
    /// It asks for no rows, with the digests of the latest referral.
    probe: Request,
}

impl Groups {
    fn of(&self, shards: Vec<Shard>, answering: &Endpoint) -> Arc<Group> {
        let mut groups = locked(&self.0);
        if let Some(group) = groups.get(&shards).and_then(Weak::upgrade) {
            return group;
        }
        let replicas = |shard: &Shard| {
            let locations = Location::parse_all(&shard.uris.join(","))?;
            // A token must not leave TLS because a server says so.
            match locations[0].is_tls == answering.location.is_tls {
                true => Ok(answering.replicas_at(locations)),
                false => Err(Error::new(
                    Kind::BadSetting,
                    "only one of their URIs and this client's has TLS",
                )),
            }
        };
        let group = Arc::new(Group {
            shards: shards.iter().map(replicas).collect(),
            reach: watch::Sender::default(),
        });
        groups.retain(|_, group| group.strong_count() > 0);
        groups.insert(shards, Arc::downgrade(&group));
        group
    }
}

impl Group {
    /// Whether a batch should be referred to its owners. It starts a probe if one is due.
    pub fn is_worth_asking(self: &Arc<Self>) -> bool {
        let is_due = self.reach.send_if_modified(|reach| {
            reach.is_reachable != Some(true)
                && reach.probe_at.is_none_or(|time| time <= Instant::now())
                && !std::mem::replace(&mut reach.is_being_probed, true)
        });
        if is_due {
            tokio::spawn(self.clone().probe());
        }
        self.reach.borrow().is_reachable == Some(true)
    }

    async fn probe(self: Arc<Self>) {
        let request = self.reach.borrow().probe.clone();
        let (nothing, progress) = (Mutex::new(BufferSink::empty()), Progress::default());
        let fetch = Fetch {
            request: &request,
            batch: &nothing,
            share: &Share::default(),
            id: &call_id(),
            progress: &progress,
        };
        let outcome = match &self.shards {
            Ok(shards) => (join_all(shards.iter().map(|shard| fetch.at_any(shard))).await)
                .into_iter()
                .collect(),
            Err(error) => Err(error.clone()),
        };
        self.reach
            .send_modify(|reach| reach.is_being_probed = false);
        match outcome {
            Ok(()) => self
                .reach
                .send_modify(|reach| reach.is_reachable = Some(true)),
            Err(error) => self.note_failure(&error),
        }
    }

    fn note_failure(&self, error: &Error) {
        self.reach.send_modify(|reach| {
            if reach.is_reachable.replace(false) != Some(false) {
                tracing::info!("shards relay rows, since their owners do not give them: {error}");
            }
            let pause = FIRST_PAUSE * (1 << reach.failures.min(16));
            reach.probe_at = Some(Instant::now() + pause.min(LONGEST_PAUSE));
            reach.failures = reach.failures.saturating_add(1);
        });
    }

    /// Its shards, unless they cannot all be reached.
    async fn reached(self: &Arc<Self>, request: &Request) -> Option<&[Arc<Replicas>]> {
        self.reach
            .send_modify(|reach| reach.probe = request.clone());
        self.is_worth_asking();
        let mut reach = self.reach.subscribe();
        let known = reach.wait_for(|reach| reach.is_reachable.is_some());
        let known = tokio::time::timeout(FIRST_PROBE_TIME, known).await;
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
    async fn at(&self, endpoint: &Endpoint) -> Result<(), Error> {
        let request = Request {
            kind: Some(RequestKind::Rows(self.share.request.clone())),
            ..self.request.clone()
        };
        let sink =
            |fields: &[Field], header| ShareSink::new((self.batch, self.share), fields, header);
        (endpoint.get(request, Forms::Packed, sink, self.id, self.progress)).await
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
            match self.at(&endpoint).await {
                Ok(()) => {
                    replica.note_success();
                    return Ok(());
                }
                Err(error) if error.kind.fault() == Fault::Request => return Err(error),
                Err(error) => {
                    replica.note_failure(&error, Duration::ZERO);
                    failure = Error::new(error.kind, format!("{}: {error}", replica.name));
                    tried.push(replica.clone());
                }
            }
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
            ..
        } = &mut batch.batch.header;
        let (referrals, shards) = (take(referrals), take(shards));
        let request = Request {
            graph: take(graph),
            digests: take(digests),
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
            if let Some(owners) = owners {
                match fetch.at_any(&owners[shard]).await {
                    // Relaying would only add to the load of an owner that is busy.
                    Err(error) if !matches!(error.kind.fault(), Fault::Request | Fault::Busy) => {
                        group.note_failure(&error)
                    }
                    outcome => return outcome.map(|()| false),
                }
            }
            fetch.at(answering).await.map(|()| true)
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
