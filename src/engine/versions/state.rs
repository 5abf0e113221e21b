//! Chooses among a store's open versions: which serves a request, and which may be closed.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hopfeed_proto::{Reason, Refusal};
use hopfeed_store::manifest::Manifest;

use crate::{Graph, RequestError};

/// An earlier version is closed after this long without a request, if it can be opened again, ...
const IDLE_TIME: Duration = Duration::from_secs(600);
/// ... and after this long if the store has dropped it. Its files take room until then.
const IDLE_TIME_IF_GONE: Duration = Duration::from_secs(3600);
/// Each takes an inotify instance, of which a user has 128.
const MOST_IDLE: usize = 8;
/// A version beyond those is closed after this long, so that a trainer's is not between two batches.
const SHORTEST_IDLE_TIME: Duration = Duration::from_secs(10);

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
    pub(super) fn all_of(manifest: &Manifest) -> Vec<Self> {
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
    pub(super) fn misfit(&self, graph: &Graph) -> Option<&String> {
        let mut pins = self.digests.iter();
        pins.find_map(|(part, pin)| (graph.digests.get(part) != Some(pin)).then_some(part))
    }
}

const UNUSED: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Held {
    pub id: VersionId,
    pub graph: Arc<Graph>,
    pub opened: Instant,
    /// In milliseconds after that, or `UNUSED`.
    last_used: AtomicU64,
}

impl Held {
    pub(super) fn new(mut graph: Graph, series: u64) -> Self {
        graph.series = series;
        Self {
            id: VersionId::of(&graph.manifest),
            graph: graph.into(),
            opened: Instant::now(),
            last_used: UNUSED.into(),
        }
    }

    pub(super) fn take(&self) -> Arc<Graph> {
        (self.last_used).store(self.opened.elapsed().as_millis() as u64, Relaxed);
        self.graph.clone()
    }

    /// `None` while a call or a table has it.
    fn idle_time(&self, now: Instant) -> Option<Duration> {
        let used = self.last_used.load(Relaxed);
        let used = Duration::from_millis(if used == UNUSED { 0 } else { used });
        (Arc::strong_count(&self.graph) == 1).then(|| now - (self.opened + used))
    }
}

#[derive(Debug)]
pub(super) struct State {
    /// The store's newest comes first, and then the others by how lately they were opened.
    pub held: Vec<Held>,
    /// What the store had when it was last looked at, ascending.
    pub listed: Vec<VersionId>,
    /// For a shard: those that all its peers have too.
    pub shared: Option<HashSet<VersionId>>,
    /// For a shard: the highest number that one of its peers has.
    pub latest_of_peers: u64,
    /// The number of a later version that is being fetched and checked, and since when.
    pub opening: Option<(u64, Instant)>,
    /// The same after a failure, so that clients do not wait anew for each further try.
    pub failed: Option<(u64, Instant)>,
}

pub(super) fn being_opened(version: u64) -> RequestError {
    Refusal::new(
        Reason::Starting,
        format!("version {version} is being opened; try again"),
    )
    .into()
}

impl State {
    pub(super) fn is_shared(&self, id: &VersionId) -> bool {
        self.shared
            .as_ref()
            .is_none_or(|shared| shared.contains(id))
    }

    /// The number that "newest" stands for, which on a shard is the newest of its whole group.
    pub(super) fn newest(&self) -> u64 {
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
    pub(super) fn find(&self, pin: Pin) -> Option<&Held> {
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

    pub(super) fn is_closed(&self, number: u64) -> bool {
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

    pub(super) fn take_idle(&mut self, now: Instant) -> Vec<Held> {
        let in_use = self.find(Pin::NEWEST).map(|held| &held.id);
        let others = self.held[1..]
            .iter()
            .filter(|held| Some(&held.id) != in_use);
        let mut idle = Vec::from_iter(others.filter_map(|held| Some((held.idle_time(now)?, held))));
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

    pub(super) fn no_version(&self, version: u64) -> RequestError {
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
