//! The servers behind a client's URIs: which there are, which are up, and which is next.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hopfeed_engine::Engine;
use hopfeed_store::locked;

use crate::error::Fault;
use crate::owners::Group;
use crate::preparing::IndexSet;
use crate::{Access, Endpoint, Error, Location};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often names are looked up again: usually, and while no replica is up.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(5);
const URGENT_LOOKUP_INTERVAL: Duration = Duration::from_millis(500);
/// Enough for a round of the servers behind a balancer.
const MOST_UNASKED_UPLOADS: u32 = 32;

/// Gives the addresses of a host's name and a port. It may block.
pub type Resolver = Arc<dyn Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

#[derive(Clone)]
pub struct Settings {
    /// How long a call may keep its owner waiting without progress.
    pub timeout: Duration,
    /// How long a server may take to accept a connection, or to give a sign of life.
    pub patience: Duration,
    /// Whether a server that has gone may come back.
    pub expects_restart: bool,
    /// The name under which its connections have one share of a server.
    pub client_name: String,
    pub resolver: Resolver,
}

impl Settings {
    pub fn new(timeout: Duration, patience: Duration, client_name: String) -> Self {
        let resolver = Arc::new(|host: &str, port| Ok((host, port).to_socket_addrs()?.collect()));
        Self {
            timeout,
            patience,
            expects_restart: true,
            client_name,
            resolver,
        }
    }
}

/// Doubles with each failure. The jitter keeps trainers from coming back together.
pub(crate) fn pause(failures: u32) -> Duration {
    let longest = (FIRST_PAUSE * (1 << failures.saturating_sub(1).min(16))).min(LONGEST_PAUSE);
    longest.mul_f64(1.0 - fastrand::f64() / 2.0)
}

#[derive(Clone)]
pub(crate) enum Backend {
    Remote(Arc<Endpoint>),
    Embedded(Engine),
}

/// One address, or the engine in this process. It is down until it has answered a call or a probe.
pub(crate) struct Replica {
    pub name: String,
    address: Option<SocketAddr>,
    /// Closing takes it, so that an engine's files and threads are let go.
    backend: Mutex<Option<Backend>>,
    state: Mutex<State>,
    pub uploading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(crate) struct State {
    pub is_up: bool,
    pub has_answered: bool,
    /// What went wrong last, unless a call has succeeded since.
    pub trouble: String,
    pub prepared: HashSet<IndexSet>,
    /// The shards that it has last referred to.
    pub group: Option<Arc<Group>>,
    failures: u32,
    probe_at: Option<Instant>,
    is_being_probed: bool,
    is_reported: bool,
    calls: u32,
    last_turn: u64,
    preparations: HashMap<IndexSet, Preparation>,
    /// By the name of an uploaded column.
    lacks: HashMap<String, Lack>,
}

#[derive(Default)]
struct Lack {
    times: u32,
    /// So many more calls bring the column along unasked.
    calls_left: u32,
}

enum Preparation {
    Running { was_wanted: bool },
    NotBefore(Instant),
}

impl State {
    /// As the IPv6 address of a name is, whose server listens on IPv4.
    pub fn is_absent(&self) -> bool {
        self.failures > 0 && !self.has_answered
    }
}

impl Replica {
    fn new(name: String, address: Option<SocketAddr>, backend: Backend) -> Arc<Self> {
        Arc::new(Self {
            name,
            address,
            backend: Mutex::new(Some(backend)),
            state: Mutex::default(),
            uploading: Default::default(),
        })
    }

    pub fn backend(&self) -> Result<Backend, Error> {
        (locked(&self.backend).clone()).ok_or_else(|| Error::closed(&self.name))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    pub fn has_prepared(&self, indexes: IndexSet) -> bool {
        self.state().prepared.contains(&indexes)
    }

    pub fn note_success(&self) {
        let mut state = self.state();
        if !std::mem::take(&mut state.trouble).is_empty() {
            tracing::info!("{} serves again", self.name);
        }
        (state.is_up, state.has_answered, state.failures) = (true, true, 0);
    }

    /// It is not probed for at least `rest`.
    pub fn note_failure(&self, error: &Error, rest: Duration) {
        let fault = error.kind.fault();
        self.state().has_answered |= fault != Fault::Lost;
        if matches!(fault, Fault::Refusing | Fault::NotServing | Fault::Lost) {
            self.take_down(error.message.clone(), rest);
        }
    }

    fn take_down(&self, trouble: String, rest: Duration) {
        // It may come back as a new process.
        if let Ok(Backend::Remote(endpoint)) = self.backend() {
            endpoint.close_idle();
        }
        let mut state = self.state();
        (state.is_up, state.trouble, state.failures) = (false, trouble, state.failures + 1);
        state.probe_at = Some(Instant::now() + rest.max(pause(state.failures)));
        state.prepared.clear();
        state.lacks.clear();
        state.group = None;
    }

    /// A balancer that takes servers in turn never gives the repeated call to the one that refused
    /// it. So the more often a column is lacking, the more of the next calls bring it along.
    pub fn note_lack(&self, column: &str) {
        let mut state = self.state();
        let lack = state.lacks.entry(column.into()).or_default();
        lack.calls_left = lack.times.min(MOST_UNASKED_UPLOADS);
        lack.times = lack.times.saturating_add(1);
    }

    /// Whether it is this call's turn to bring the column along.
    pub fn takes_unasked(&self, column: &str) -> bool {
        let mut state = self.state();
        let lack = (state.lacks.get_mut(column)).filter(|lack| lack.calls_left > 0);
        lack.map(|lack| lack.calls_left -= 1).is_some()
    }

    /// Whether it is the caller's turn to have these indexes built in the background.
    pub fn start_preparing(&self, indexes: IndexSet) -> bool {
        let mut state = self.state();
        let lacks_them = state.is_up && !state.prepared.contains(&indexes);
        match state.preparations.get_mut(&indexes) {
            Some(Preparation::Running { was_wanted }) => *was_wanted = true,
            Some(Preparation::NotBefore(time)) if *time > Instant::now() => {}
            _ if lacks_them => {
                (state.preparations).insert(indexes, Preparation::Running { was_wanted: false });
                return true;
            }
            _ => {}
        }
        false
    }

    pub fn was_wanted_meanwhile(&self, indexes: IndexSet) -> bool {
        let running = Preparation::Running { was_wanted: false };
        let before = self.state().preparations.insert(indexes, running);
        matches!(before, Some(Preparation::Running { was_wanted: true }))
    }

    pub fn stop_preparing(&self, indexes: IndexSet, until: Instant) {
        (self.state().preparations).insert(indexes, Preparation::NotBefore(until));
    }

    async fn probe(self: Arc<Self>, failures: u32) {
        let Ok(Backend::Remote(endpoint)) = self.backend() else {
            return;
        };
        let reaction = endpoint.probe().await;
        let mut state = self.state();
        state.is_being_probed = false;
        match reaction {
            Ok(()) if state.failures == failures => {
                (state.is_up, state.has_answered) = (true, true)
            }
            Err(error) if !state.is_up => {
                let earlier = Some(state.trouble.clone()).filter(|trouble| !trouble.is_empty());
                drop(state);
                self.take_down(earlier.unwrap_or(error.message), Duration::ZERO);
            }
            _ => {}
        }
    }
}

/// A replica that counts as having one more call, until this is dropped.
pub(crate) struct Taken(pub Arc<Replica>);

impl Drop for Taken {
    fn drop(&mut self) {
        self.0.state().calls -= 1;
    }
}

/// One URI.
#[derive(Clone, Default)]
struct Named {
    uri: String,
    replicas: Vec<Arc<Replica>>,
    /// Why its name has never had an address.
    trouble: Option<String>,
}

#[derive(Default)]
struct Found {
    named: Vec<Named>,
    looked_up_at: Option<Instant>,
    is_looking_up: bool,
}

pub(crate) struct Replicas {
    pub name: String,
    pub settings: Settings,
    /// Empty where the replicas never change.
    locations: Vec<(Location, Arc<Access>)>,
    found: Mutex<Found>,
}

static TURNS: AtomicU64 = AtomicU64::new(1);

impl Replicas {
    pub fn remote(locations: Vec<Location>, access: Arc<Access>, settings: Settings) -> Arc<Self> {
        let uris = Vec::from_iter(locations.iter().map(Location::to_string));
        let named = |uri: &String| Named {
            uri: uri.clone(),
            ..Named::default()
        };
        Arc::new(Self {
            name: uris.join(","),
            settings,
            locations: locations
                .into_iter()
                .map(|location| (location, access.clone()))
                .collect(),
            found: Mutex::new(Found {
                named: uris.iter().map(named).collect(),
                ..Found::default()
            }),
        })
    }

    pub fn embedded(name: String, engine: Engine, settings: Settings) -> Arc<Self> {
        Self::only(
            Replica::new(name, None, Backend::Embedded(engine)),
            settings,
        )
    }

    fn only(replica: Arc<Replica>, settings: Settings) -> Arc<Self> {
        let (name, looked_up_at) = (replica.name.clone(), Some(Instant::now()));
        let named = vec![Named {
            uri: name.clone(),
            replicas: vec![replica],
            trouble: None,
        }];
        let found = Mutex::new(Found {
            named,
            looked_up_at,
            is_looking_up: false,
        });
        Arc::new(Self {
            name,
            settings,
            locations: Vec::new(),
            found,
        })
    }

    pub fn all(&self) -> Vec<Arc<Replica>> {
        let found = locked(&self.found);
        found
            .named
            .iter()
            .flat_map(|named| named.replicas.clone())
            .collect()
    }

    /// Each name that has never had an address, and why not.
    pub fn unknown_names(&self) -> Vec<(String, String)> {
        let found = locked(&self.found);
        (found
            .named
            .iter()
            .filter_map(|of| Some((of.uri.clone(), of.trouble.clone()?))))
        .collect()
    }

    pub async fn each_alone(&self) -> Vec<Arc<Self>> {
        self.look_up().await;
        let alone = |replica| Self::only(replica, self.settings.clone());
        self.all().into_iter().map(alone).collect()
    }

    pub fn close(&self) {
        for replica in self.all() {
            let _dropped_outside_the_lock = locked(&replica.backend).take();
            let _likewise = replica.state().group.take();
        }
    }

    pub async fn look_up_once(&self) {
        if locked(&self.found).looked_up_at.is_none() {
            self.look_up().await;
        }
    }

    /// The least busy of the fit ones that are up with the indexes, or else up, or else of all.
    /// `None` while the call has to pause.
    pub fn take(
        self: &Arc<Self>,
        indexes: Option<IndexSet>,
        is_fit: impl Fn(&Arc<Replica>) -> bool,
        is_due: impl Fn(&Arc<Replica>) -> bool,
    ) -> Option<Taken> {
        // It stays locked, so that calls which start together go to different replicas.
        let mut found = locked(&self.found);
        let rank = |replica: &Arc<Replica>| {
            let state = replica.state();
            let is_prepared = indexes.is_some_and(|indexes| state.prepared.contains(&indexes));
            (
                u8::from(state.is_up) << u8::from(is_prepared),
                state.calls,
                state.last_turn,
            )
        };
        let fit = found
            .named
            .iter()
            .flat_map(|named| &named.replicas)
            .filter(|of| is_fit(of));
        let fit = Vec::from_iter(fit.map(|replica| (rank(replica), replica.clone())));
        let best = fit.iter().map(|(rank, _)| rank.0).max();
        // Calls that are pinned to each replica race, and would shuffle the order of the turns.
        let is_turn = fit.len() > 1;
        let ready = fit
            .into_iter()
            .filter(|(rank, replica)| Some(rank.0) == best && is_due(replica));
        let taken = ready.min_by_key(|(rank, _)| *rank).map(|(_, replica)| {
            let mut state = replica.state();
            state.calls += 1;
            if is_turn {
                state.last_turn = TURNS.fetch_add(1, Relaxed);
            }
            Taken(replica.clone())
        });
        // This comes last, so that a quick probe cannot take the first call from the first URI.
        self.keep_watch(&mut found);
        taken
    }

    fn keep_watch(self: &Arc<Self>, found: &mut Found) {
        let (now, all) = (Instant::now(), || {
            found.named.iter().flat_map(|named| &named.replicas)
        });
        let is_any_up = all().any(|replica| replica.state().is_up);
        for replica in all().filter(|_| all().count() > 1) {
            let mut state = replica.state();
            if !state.is_up
                && !state.is_being_probed
                && state.probe_at.is_none_or(|time| time <= now)
            {
                state.is_being_probed = true;
                tokio::spawn(replica.clone().probe(state.failures));
            }
        }
        for Named { uri, replicas, .. } in found.named.iter().filter(|_| is_any_up) {
            if replicas.iter().all(|replica| replica.state().is_absent())
                && let Some(mut first) = replicas.first().map(|first| first.state())
                && !std::mem::replace(&mut first.is_reported, true)
            {
                tracing::warn!("going on without {uri} for now: {}", first.trouble);
            }
        }
        let interval = if is_any_up {
            LOOKUP_INTERVAL
        } else {
            URGENT_LOOKUP_INTERVAL
        };
        let is_stale = found.looked_up_at.is_some_and(|time| now - time > interval);
        let has_names = self
            .locations
            .iter()
            .any(|(location, _)| location.address().is_none());
        if has_names && is_stale && !std::mem::replace(&mut found.is_looking_up, true) {
            let replicas = self.clone();
            tokio::spawn(async move { replicas.look_up().await });
        }
    }

    /// A name that has no address just now keeps those that it had.
    async fn look_up(&self) {
        for (index, (location, access)) in self.locations.iter().enumerate() {
            let addresses = location.resolve(&self.settings.resolver).await;
            let named = &mut locked(&self.found).named[index];
            let replica = |address: SocketAddr| {
                let known = named.replicas.iter().find(|of| of.address == Some(address));
                known.cloned().unwrap_or_else(|| {
                    let name = match location.address() {
                        Some(_) => named.uri.clone(),
                        None => format!("{location} ({})", address.ip()),
                    };
                    let endpoint =
                        Endpoint::new(location.clone(), access.clone(), self.settings.clone());
                    Replica::new(
                        name,
                        Some(address),
                        Backend::Remote(Arc::new(endpoint.at(address))),
                    )
                })
            };
            match addresses {
                Ok(addresses) => {
                    (named.replicas, named.trouble) =
                        (addresses.into_iter().map(replica).collect(), None)
                }
                Err(error) if named.replicas.is_empty() => named.trouble = Some(error.message),
                Err(_) => {}
            }
        }
        let mut found = locked(&self.found);
        (found.looked_up_at, found.is_looking_up) = (Some(Instant::now()), false);
    }
}
