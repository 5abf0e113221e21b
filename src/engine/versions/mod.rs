//! The versions of one store that a process holds open, and how it takes up others.
//!
//! A request that pins digests is served by any version that has them. So a view outlasts a
//! compaction, a rebuild with the same data, and replicas that number their versions otherwise.

mod origin;
mod state;

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use hopfeed_proto::{Reason, Refusal};
use hopfeed_store::locked;
pub use origin::{Origin, OriginError, Paged};
use state::{Held, State, being_opened};
pub use state::{Pin, VersionId};

use crate::index::IndexError;
use crate::{Graph, RequestError};

/// A bucket that does not answer would otherwise collect a thread for each caller.
const MOST_RELOADERS: usize = 64;
/// A client that asks for the newest version waits this long for it, and then gets the one before.
const TIME_TO_OPEN: Duration = Duration::from_secs(20);
/// Enough for a shard's peers to hear of a version, open it, and say so.
const TIME_TO_AGREE: Duration = Duration::from_millis(1500);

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
            latest_of_peers: 0,
            opening: None,
            failed: None,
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

    pub fn set_shared(&self, shared: HashSet<VersionId>, latest_of_peers: u64) {
        let mut state = locked(&self.state);
        (state.shared, state.latest_of_peers) = (Some(shared), latest_of_peers);
    }

    /// The highest number of a version that it has heard of, whether or not it can serve that.
    pub fn latest_known(&self) -> u64 {
        let state = locked(&self.state);
        let unopened = state.opening.or(state.failed).map_or(0, |of| of.0);
        (state.held[0].id.number.max(state.latest_of_peers)).max(unopened)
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
            None if may_wait => self.look_again().map(|_| find()),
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
        self.close_idle(Instant::now());
        Ok(graph)
    }

    /// For a client that asks what a version holds, by default the newest that the store has.
    ///
    /// If it asks for the newest and may not get it, the text says why.
    pub fn to_describe(
        self: &Arc<Self>,
        version: u64,
    ) -> Result<(Arc<Graph>, Option<String>), RequestError> {
        let behind = self.look_again()?;
        let (opening, own) = {
            let state = locked(&self.state);
            (state.opening, state.held[0].id.number)
        };
        match (&behind, opening) {
            (Some(_), Some((newest, since))) if version == 0 && since.elapsed() < TIME_TO_OPEN => {
                Err(being_opened(newest))
            }
            // "No such version" would make a short outage look final.
            (Some(why), _) if version > own => {
                let problem = format!("version {version} cannot be served yet: {why}");
                Err(Refusal::new(Reason::Starting, problem).into())
            }
            _ => {
                let pin = Pin {
                    version,
                    ..Pin::NEWEST
                };
                Ok((self.pinned(pin, true)?, behind.filter(|_| version == 0)))
            }
        }
    }

    /// Takes up the store's newest version, and waits for that as long as a request may.
    ///
    /// A server goes on with the versions that it has, so it only says why it is behind.
    fn look_again(self: &Arc<Self>) -> Result<Option<String>, RequestError> {
        let Some(patience) = self.patience else {
            let outcome = self.reload().map(|()| None);
            return outcome.map_err(|problem| Refusal::new(Reason::Damaged, problem).into());
        };
        let latest_of_peers = locked(&self.state).latest_of_peers;
        let (this, (done, finished)) = (self.clone(), mpsc::channel());
        if self.reloaders.fetch_add(1, Relaxed) < MOST_RELOADERS {
            std::thread::spawn(move || {
                let outcome = this.reload();
                this.reloaders.fetch_sub(1, Relaxed);
                let _ = done.send(outcome);
            });
        } else {
            self.reloaders.fetch_sub(1, Relaxed);
            drop(done);
        }
        let outcome = finished.recv_timeout(patience).unwrap_or_else(|_| {
            Err(match locked(&self.state).opening {
                Some((newest, _)) => format!("version {newest} is still being opened"),
                None => "the store does not answer".into(),
            })
        });
        Ok(outcome.and(self.wait_for_peers(latest_of_peers)).err())
    }

    /// Gives a shard's peers time to take up its newest version.
    fn wait_for_peers(&self, latest_of_peers: u64) -> Result<(), String> {
        let (id, opened) = {
            let newest = &locked(&self.state).held[0];
            (newest.id.clone(), newest.opened)
        };
        // A later version does as well, or a stream of appends would keep it waiting.
        let is_agreed = || {
            let state = locked(&self.state);
            state.held.len() == 1 || state.is_shared(&id) || state.newest() > id.number
        };
        while opened.elapsed() < TIME_TO_AGREE && !is_agreed() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let latest = id.number.max(latest_of_peers);
        match locked(&self.state).newest() < latest {
            true => Err(format!(
                "not all shards have the same files of version {latest}, which copies get from `hopfeed shard --to`"
            )),
            false => Ok(()),
        }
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
            self.close_idle(Instant::now());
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
            let earlier_try = state.failed.filter(|(failed, _)| *failed == number);
            let opening = earlier_try.unwrap_or((number, Instant::now()));
            state.opening = (number > state.held[0].id.number).then_some(opening);
        }
        let opened = known.is_none().then(|| origin.open(None)).transpose();
        let mut state = locked(&self.state);
        state.failed = state.opening.take().filter(|_| opened.is_err());
        if let Some(graph) = opened? {
            tracing::info!(version = graph.manifest.version, "a new version is open");
            listed = VersionId::all_of(&graph.manifest);
            state.held.insert(0, Held::new(graph, self.series));
        }
        state.held[..=known.unwrap_or(0)].rotate_right(1);
        state.listed = listed;
        Ok(())
    }

    /// Closes the versions that will have been idle for long enough by `now`.
    pub fn close_idle(&self, now: Instant) {
        let closed = locked(&self.state).take_idle(now);
        // Closing a watch takes milliseconds, which no request should wait for.
        drop(closed);
    }
}
