//! The versions of one store that a process holds open, and the choice among them.
//!
//! A request that pins digests is served by any version that has them. So a view outlasts a
//! compaction, a rebuild with the same data, and replicas that number their versions otherwise.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use hopfeed_proto::{Reason, Refusal};
use hopfeed_store::locked;
use hopfeed_store::manifest::Manifest;

use crate::index::IndexError;
use crate::{Graph, Origin, OriginError, RequestError};

/// An earlier version is closed after this long without a request, if it can be opened again, ...
const IDLE_TIME: Duration = Duration::from_secs(600);
/// ... and after this long if the store has dropped it. Its files take room until then.
const IDLE_TIME_IF_GONE: Duration = Duration::from_secs(3600);
/// Each takes an inotify instance, of which a user has 128.
const MOST_IDLE: usize = 8;
/// A version beyond those is closed after this long, so that a trainer's is not between two batches.
const SHORTEST_IDLE_TIME: Duration = Duration::from_secs(10);
/// A bucket that does not answer would otherwise collect a thread for each caller.
const MOST_RELOADERS: usize = 64;
/// A client that asks for the newest version waits this long for it, and then gets the one before.
const TIME_TO_OPEN: Duration = Duration::from_secs(20);
/// Enough for a shard's peers to hear of a version, open it, and say so.
const TIME_TO_AGREE: Duration = Duration::from_millis(1500);

/// Tells a version from every other, also from what a compaction makes of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct VersionId {
    pub number: u64,
    pub fingerprint: String,
}

impl VersionId {
    pub fn of(manifest: &Manifest) -> Self {
        Self {
            number: manifest.version,
            fingerprint: manifest.fingerprint(),
        }
    }

    /// Ascending.
    fn all_of(manifest: &Manifest) -> Vec<Self> {
        let earlier = manifest.history.earlier.iter().map(|of| Self {
            number: of.summary.version,
            fingerprint: of.fingerprint.clone(),
        });
        earlier.chain([Self::of(manifest)]).collect()
    }
}

/// What a request says of the data that it is for.
#[derive(Clone, Copy)]
pub struct Pin<'a> {
    /// 0 for none.
    pub version: u64,
    pub digests: &'a BTreeMap<String, String>,
}

impl Pin<'_> {
    pub const NEWEST: Pin<'static> = Pin {
        version: 0,
        digests: &BTreeMap::new(),
    };

    /// The first part that the graph does not have as it is pinned.
    fn misfit(&self, graph: &Graph) -> Option<&String> {
        let mut pins = self.digests.iter();
        pins.find_map(|(part, pin)| (graph.digests.get(part) != Some(pin)).then_some(part))
    }
}

const UNUSED: u64 = u64::MAX;

#[derive(Debug)]
struct Held {
    id: VersionId,
    graph: Arc<Graph>,
    opened: Instant,
    /// In milliseconds after that, or `UNUSED`.
    last_used: AtomicU64,
}

impl Held {
    fn new(mut graph: Graph, series: u64) -> Self {
        graph.series = series;
        Self {
            id: VersionId::of(&graph.manifest),
            graph: graph.into(),
            opened: Instant::now(),
            last_used: UNUSED.into(),
        }
    }

    fn take(&self) -> Arc<Graph> {
        (self.last_used).store(self.opened.elapsed().as_millis() as u64, Relaxed);
        self.graph.clone()
    }

    /// `None` while a call or a table has it.
    fn idle_time(&self) -> Option<Duration> {
        let used = self.last_used.load(Relaxed);
        let used = Duration::from_millis(if used == UNUSED { 0 } else { used });
        (Arc::strong_count(&self.graph) == 1).then(|| self.opened.elapsed().saturating_sub(used))
    }
}

#[derive(Debug)]
struct State {
    /// The store's newest comes first, and then the others by how lately they were opened.
    held: Vec<Held>,
    /// What the store had when it was last looked at, ascending.
    listed: Vec<VersionId>,
    /// For a shard: those that all its peers have too.
    shared: Option<HashSet<VersionId>>,
    /// The number of a later version that is being fetched and checked, and since when.
    opening: Option<(u64, Instant)>,
}

fn being_opened(version: u64) -> RequestError {
    Refusal::new(
        Reason::Starting,
        format!("version {version} is being opened; try again"),
    )
    .into()
}

impl State {
    fn is_shared(&self, id: &VersionId) -> bool {
        self.shared
            .as_ref()
            .is_none_or(|shared| shared.contains(id))
    }

    /// The number that "newest" stands for, which on a shard is the newest of its whole group.
    fn newest(&self) -> u64 {
        let earlier = self
            .listed
            .iter()
            .rev()
            .chain(self.held.iter().map(|held| &held.id));
        let found = earlier.filter(|id| self.is_shared(id)).map(|id| id.number);
        let newest = self.held[0].id.number;
        found
            .filter(|&number| number <= newest)
            .max()
            .unwrap_or(newest)
    }

    fn lists(&self, number: u64) -> bool {
        (self.listed.binary_search_by_key(&number, |id| id.number)).is_ok()
    }

    /// With digests, another version may stand in for one that is not open.
    fn find(&self, pin: Pin) -> Option<&Held> {
        let number = match pin.version {
            0 if self.shared.is_some() => self.newest(),
            0 => self.held[0].id.number,
            number => number,
        };
        let fitting = self
            .held
            .iter()
            .filter(|held| match pin.digests.is_empty() {
                // Without digests, a number means only what the store lists under it.
                true if self.shared.is_none() => {
                    held.id.number == number && self.listed.contains(&held.id)
                }
                true => held.id.number == number && (pin.version == 0 || self.lists(number)),
                false => pin.misfit(&held.graph).is_none(),
            });
        fitting.min_by_key(|held| (!self.is_shared(&held.id), held.id.number != number))
    }

    fn is_closed(&self, number: u64) -> bool {
        self.lists(number) && self.held.iter().all(|held| held.id.number != number)
    }

    /// Another open version with the same data, which the store lists.
    fn compacted(&self, held: &Held) -> Option<&Held> {
        self.held.iter().find(|other| {
            other.id != held.id
                && other.graph.digests == held.graph.digests
                && self.listed.contains(&other.id)
                && self.is_shared(&other.id)
        })
    }

    /// How long a version other than the newest stays open without a request.
    fn idle_limit(&self, held: &Held) -> Duration {
        let is_compacted = self.compacted(held).is_some();
        let (is_listed, is_unused) = (
            self.listed.contains(&held.id),
            held.last_used.load(Relaxed) == UNUSED,
        );
        match self.shared {
            // A shard's peer may be in the middle of a batch.
            None if is_unused || is_compacted && !is_listed => Duration::ZERO,
            _ if is_listed || is_compacted || is_unused => IDLE_TIME,
            _ => IDLE_TIME_IF_GONE,
        }
    }

    fn take_idle(&mut self) -> Vec<Held> {
        let in_use = self.find(Pin::NEWEST).map(|held| &held.id);
        let others = self.held[1..]
            .iter()
            .filter(|held| Some(&held.id) != in_use);
        let mut idle = Vec::from_iter(others.filter_map(|held| Some((held.idle_time()?, held))));
        idle.sort_by_key(|&(time, held)| (self.listed.contains(&held.id), time));
        let is_over = |&(place, (time, held)): &(usize, (Duration, &Held))| {
            time >= self.idle_limit(held) || place >= MOST_IDLE && time >= SHORTEST_IDLE_TIME
        };
        let closed = idle.into_iter().enumerate().filter(is_over);
        let close = |(_, (_, held)): (usize, (Duration, &Held))| {
            // Its views move to the compacted one, which must stay open for them.
            if held.last_used.load(Relaxed) != UNUSED {
                self.compacted(held).map(Held::take);
            }
            held.id.clone()
        };
        let closed = Vec::from_iter(closed.map(close));
        self.held
            .extract_if(1.., |held| closed.contains(&held.id))
            .collect()
    }

    fn no_version(&self, version: u64) -> RequestError {
        if self
            .opening
            .is_some_and(|(newest, _)| (self.held[0].id.number..=newest).contains(&version))
        {
            return being_opened(version);
        }
        let known = self.listed.iter().map(|id| id.number).collect();
        RequestError::NoVersion { version, known }
    }
}

#[derive(Debug)]
pub struct Versions {
    series: u64,
    /// `None` if it holds one graph for ever.
    origin: Option<Box<dyn Origin>>,
    /// How long a request waits for the store to be looked at. `None` is without end.
    patience: Option<Duration>,
    state: Mutex<State>,
    /// Locked while a version is opened. It has the start of the last look, and what came of it.
    last_look: Mutex<(Instant, Result<(), String>)>,
    reloaders: AtomicUsize,
}

impl Versions {
    pub fn only(graph: Graph) -> Arc<Self> {
        Self::new(graph, None, None)
    }

    /// `newest` is what `origin` has just opened.
    pub fn new(
        newest: Graph,
        origin: Option<Box<dyn Origin>>,
        patience: Option<Duration>,
    ) -> Arc<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let series = COUNT.fetch_add(1, Relaxed);
        let state = State {
            listed: match origin {
                Some(_) => VersionId::all_of(&newest.manifest),
                None => vec![VersionId::of(&newest.manifest)],
            },
            held: vec![Held::new(newest, series)],
            shared: None,
            opening: None,
        };
        Arc::new(Self {
            series,
            origin,
            patience,
            state: state.into(),
            last_look: (Instant::now(), Ok(())).into(),
            reloaders: 0.into(),
        })
    }

    pub fn held(&self) -> Vec<Arc<Graph>> {
        (locked(&self.state)
            .held
            .iter()
            .map(|held| held.graph.clone()))
        .collect()
    }

    /// The open version that a request without a pin gets, if it is open.
    pub fn current(&self) -> Option<Arc<Graph>> {
        (locked(&self.state).find(Pin::NEWEST)).map(|held| held.graph.clone())
    }

    /// What a shard tells its peers: the open versions, and the last few that it could open.
    pub fn on_offer(&self) -> Vec<VersionId> {
        const MOST_LISTED: usize = 32;
        let state = locked(&self.state);
        let listed = state.listed.iter().rev().take(MOST_LISTED);
        (state
            .held
            .iter()
            .map(|held| &held.id)
            .chain(listed)
            .cloned())
        .collect()
    }

    pub fn set_shared(&self, shared: HashSet<VersionId>) {
        locked(&self.state).shared = Some(shared);
    }

    /// Unless it `may_wait`, it fails with [`IndexError::NotReady`] where it would read the store.
    pub fn pinned(self: &Arc<Self>, pin: Pin, may_wait: bool) -> Result<Arc<Graph>, RequestError> {
        // What a request does not pin, such as the schema, should come from its own version too.
        let find = || {
            let state = locked(&self.state);
            state
                .find(pin)
                .filter(|_| !state.is_closed(pin.version))
                .map(Held::take)
        };
        if let Some(graph) = self.after_a_look(find, may_wait)? {
            return Ok(graph);
        }
        let number = match pin.version {
            0 => locked(&self.state).newest(),
            number => number,
        };
        let opened = self.open_listed(number);
        if let Some(held) = locked(&self.state).find(pin) {
            return Ok(held.take());
        }
        let graph = opened?;
        match pin.misfit(&graph) {
            None => Ok(graph),
            Some(part) => Err(RequestError::Changed {
                name: part.as_str().into(),
            }),
        }
    }

    /// A replica may have given the client a version that this one has not yet seen.
    fn after_a_look(
        self: &Arc<Self>,
        find: impl Fn() -> Option<Arc<Graph>>,
        may_wait: bool,
    ) -> Result<Option<Arc<Graph>>, RequestError> {
        match find() {
            None if may_wait => self.look_again().map(|()| find()),
            None => Err(IndexError::NotReady.into()),
            found => Ok(found),
        }
    }

    /// For a shard's peer, whose files have to be those of the very same manifest.
    pub fn exactly(
        self: &Arc<Self>,
        id: &VersionId,
        may_wait: bool,
    ) -> Result<Arc<Graph>, RequestError> {
        let find = || (locked(&self.state).held.iter().find(|held| held.id == *id)).map(Held::take);
        if self.after_a_look(find, may_wait)?.is_none() {
            self.open_listed(id.number)?;
        }
        find().ok_or_else(|| {
            let problem = format!(
                "a shard has other files for version {}; after a compaction or a build, give all \
                 shards theirs",
                id.number
            );
            Refusal::new(Reason::NoSuchVersion, problem).into()
        })
    }

    fn open_listed(&self, number: u64) -> Result<Arc<Graph>, RequestError> {
        let held = || {
            let state = locked(&self.state);
            let id = state.listed.iter().find(|id| id.number == number);
            let id = id.ok_or_else(|| state.no_version(number))?;
            Ok::<_, RequestError>(
                state
                    .held
                    .iter()
                    .find(|held| held.id == *id)
                    .map(Held::take),
            )
        };
        if let Some(graph) = held()? {
            return Ok(graph);
        }
        let _alone = locked(&self.last_look);
        if let Some(graph) = held()? {
            return Ok(graph);
        }
        let origin = self
            .origin
            .as_ref()
            .expect("only an origin lists what is not open");
        let opened = Held::new(
            origin.open(Some(number)).map_err(|cause| {
                Refusal::new(
                    Reason::NoSuchVersion,
                    format!("cannot open version {number}: {cause}"),
                )
            })?,
            self.series,
        );
        let graph = opened.take();
        locked(&self.state).held.insert(1, opened);
        self.close_idle();
        Ok(graph)
    }

    /// For a client that asks what a version holds, by default the newest that the store has.
    pub fn to_describe(self: &Arc<Self>, version: u64) -> Result<Arc<Graph>, RequestError> {
        self.look_again()?;
        let opening = locked(&self.state).opening;
        match opening.filter(|(_, since)| version == 0 && since.elapsed() < TIME_TO_OPEN) {
            Some((newest, _)) => Err(being_opened(newest)),
            None => self.pinned(
                Pin {
                    version,
                    ..Pin::NEWEST
                },
                true,
            ),
        }
    }

    /// Takes up the store's newest version, and waits for that as long as a request may.
    fn look_again(self: &Arc<Self>) -> Result<(), RequestError> {
        let Some(patience) = self.patience else {
            return (self.reload())
                .map_err(|problem| Refusal::new(Reason::Damaged, problem).into());
        };
        let (this, (done, finished)) = (self.clone(), mpsc::channel::<()>());
        if self.reloaders.fetch_add(1, Relaxed) < MOST_RELOADERS {
            // A server goes on with the versions that it has, and its log has the cause.
            std::thread::spawn(move || {
                let _ = (this.reload(), this.reloaders.fetch_sub(1, Relaxed), done);
            });
            let _ = finished.recv_timeout(patience);
        } else {
            self.reloaders.fetch_sub(1, Relaxed);
        }
        let is_being_agreed = || {
            let state = locked(&self.state);
            let is_later = state.held.len() > 1 && state.held[0].opened.elapsed() < TIME_TO_AGREE;
            is_later && !state.is_shared(&state.held[0].id)
        };
        while is_being_agreed() {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    /// Opens the store's newest version unless it is open, and closes those that nobody uses.
    pub fn reload(&self) -> Result<(), String> {
        let Some(origin) = &self.origin else {
            return Ok(());
        };
        let asked = Instant::now();
        let (started, outcome) = &mut *locked(&self.last_look);
        if *started <= asked {
            *started = Instant::now();
            let now = self
                .take_up_newest(&**origin)
                .map_err(|cause| cause.to_string());
            if let Some(problem) = now
                .as_ref()
                .err()
                .filter(|_| now != *outcome && self.patience.is_some())
            {
                tracing::warn!("going on with the versions that are open: {problem}");
            }
            *outcome = now;
            self.close_idle();
        }
        outcome.clone()
    }

    fn take_up_newest(&self, origin: &dyn Origin) -> Result<(), OriginError> {
        let mut listed = VersionId::all_of(&origin.manifest()?);
        let place = |id: &VersionId| {
            locked(&self.state)
                .held
                .iter()
                .position(|held| held.id == *id)
        };
        let known = listed.last().and_then(place);
        let number = listed.last().map_or(0, |id| id.number);
        {
            let mut state = locked(&self.state);
            state.opening = (number > state.held[0].id.number).then(|| (number, Instant::now()));
        }
        let opened = known.is_none().then(|| origin.open(None)).transpose();
        let mut state = locked(&self.state);
        state.opening = None;
        if let Some(graph) = opened? {
            tracing::info!(version = graph.manifest.version, "a new version is open");
            listed = VersionId::all_of(&graph.manifest);
            state.held.insert(0, Held::new(graph, self.series));
        }
        state.held[..=known.unwrap_or(0)].rotate_right(1);
        state.listed = listed;
        Ok(())
    }

    fn close_idle(&self) {
        let closed = locked(&self.state).take_idle();
        // Closing a watch takes milliseconds, which no request should wait for.
        drop(closed);
    }
}
