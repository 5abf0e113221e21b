//! Indexes that some requests need beside the store, built at first use and kept within a budget.
//!
//! An index follows from content alone and is found by the digests of that content, so the server
//! may drop any that no request holds. So it may a column that a client uploaded.
//!
//! With a request's own rows, most are the index of what lies beneath, and a few entries on top.

mod arena;
mod bits;
mod by_source;
mod columns;
mod demand;
mod edge_list;
mod edge_mask;
mod kept;
mod late_edges;
mod levels;
mod parts;
mod request_mask;
mod time_order;
mod uploads;
mod weights;

use std::any::Any;
use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub use arena::Arena;
pub use bits::Bits;
pub use by_source::BySource;
use bytesize::ByteSize;
pub use columns::Owner;
use demand::Demand;
pub use demand::Waiter;
pub use edge_list::{EdgeList, ListPart, ListedQuery};
pub use edge_mask::{HeldOut, Mask, Masking, Suspect, SuspectQuery};
use hopfeed_store::locked;
use hopfeed_store::{Allotment, EdgeType, Number, Space, Span};
use indexmap::IndexMap;
pub use kept::KeptReduction;
pub use late_edges::LateEdges;
pub use parts::Parts;
use rayon::ThreadPoolBuilder;
pub use time_order::TimeOrder;
pub use uploads::UPLOADED_PREFIX;
pub use weights::{EdgeWeights, RunningSums, item_at, point_at};

use crate::source::PeerError;

/// Every index counts as at least this, which bounds how many there are.
pub const LEAST_BYTES: u64 = 1 << 20;
/// With less spare memory a build would take very many scans, and more would save few.
const SPARE_BYTES: (u64, u64) = (4 << 20, 256 << 20);

#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    #[error(
        "this request needs an index of {}, and its other indexes take {} of the limit of {}; \
         raise the server's --index-memory",
        ByteSize(*needed), ByteSize(*held), ByteSize(*limit)
    )]
    NoRoom { needed: u64, held: u64, limit: u64 },

    #[error(
        "this request needs {} more for an index, which neither the server's --index-memory nor \
         its --scratch-size has free; raise one",
        ByteSize(*needed)
    )]
    NoScratch { needed: u64 },

    #[error("other requests' indexes are in the way")]
    Crowded,

    #[error("an index is not built yet")]
    NotReady,
    #[error("the request was cancelled")]
    Abandoned,

    #[error("the column {column:?} has the weight {value}; weights are from 0 to 3.4e38")]
    BadWeight { column: String, value: f64 },

    #[error("every weight in the column {column:?} that could be drawn is 0")]
    NoWeight { column: String },

    #[error(
        "the column {column:?} puts a node in part {value}, and the parts are 0 to below {count}; \
         if nodes were appended, run `hopfeed cluster` again"
    )]
    BadPart {
        column: String,
        value: Number,
        count: u32,
    },

    #[error("this server does not hold {name:?} for {owner:?}; supply it again")]
    NotSupplied { name: String, owner: String },

    #[error(transparent)]
    Peer(#[from] PeerError),

    #[error("the server could not allocate an index: {0}; check its memory and its --scratch")]
    Allocation(#[from] std::io::Error),
}

type Shared = Arc<dyn Any + Send + Sync>;

#[derive(Debug, Default)]
struct Entry {
    /// Locked while the index is being built, so that it is built once.
    slot: Arc<Mutex<Option<Shared>>>,
    demand: Arc<Demand>,
    bytes: u64,
    is_scratch: bool,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.slot) > 1
            || (locked(&self.slot).as_ref()).is_some_and(|index| Arc::strong_count(index) > 1)
    }
}

/// Its methods may wait for a build, so a worker must never call them.
#[derive(Debug)]
pub struct Indexes {
    /// For tables too.
    pub scratch: Arc<Space>,
    pub waiter: Waiter,
    limit: u64,
    /// Each build starts this many of its own, so that it takes no worker from a batch.
    threads: usize,
    /// The least recently used comes first.
    entries: Arc<Mutex<IndexMap<String, Entry>>>,
    /// The keys that were asked for through this handle.
    own: Mutex<HashSet<String>>,
    may_wait: bool,
}

/// How a build reserves its memory before it takes it.
struct Room<'a> {
    indexes: &'a Indexes,
    key: &'a str,
    /// Once it is set, the build may return anything, which is thrown away.
    abandoned: &'a AtomicBool,
}

impl Indexes {
    pub fn new(limit: u64, scratch: Arc<Space>, threads: usize) -> Self {
        Self {
            scratch,
            waiter: Waiter::default(),
            limit,
            threads,
            entries: Arc::default(),
            own: Mutex::default(),
            may_wait: true,
        }
    }

    /// The same indexes, through a handle that tells one request's from the others'.
    pub fn for_request(&self) -> Self {
        Self {
            entries: self.entries.clone(),
            ..Self::new(self.limit, self.scratch.clone(), self.threads)
        }
    }

    /// A handle that fails with [`IndexError::NotReady`] where another would build or wait.
    pub fn without_waiting(&self) -> Self {
        Self {
            may_wait: false,
            ..self.for_request()
        }
    }

    pub fn may_wait(&self) -> bool {
        self.may_wait
    }

    pub fn bytes(&self) -> u64 {
        locked(&self.entries)
            .values()
            .map(|entry| entry.bytes)
            .sum()
    }

    /// If need be, in place of the indexes in scratch that no request holds.
    pub fn allot_scratch(&self, bytes: u64) -> Option<Allotment> {
        if (self.scratch.free() + 1..=self.scratch.limit).contains(&bytes) {
            let _unused: Vec<_> = locked(&self.entries)
                .extract_if(.., |_, entry| entry.is_scratch && !entry.is_in_use())
                .collect();
        }
        self.scratch.allot(bytes)
    }

    /// For a source's own indexes. `build` takes at most `bytes`, and gets a flag that tells it to
    /// stop. It must not ask for another index of this process.
    pub fn get_sized<T: Any + Send + Sync, Failure: From<IndexError> + Send>(
        &self,
        key: String,
        bytes: u64,
        build: impl FnOnce(&AtomicBool) -> Result<T, Failure> + Send,
    ) -> Result<Arc<T>, Failure> {
        self.get_or_fail(key, |room| {
            room.reserve(bytes)?;
            build(room.abandoned)
        })
    }

    fn get<T: Any + Send + Sync>(
        &self,
        key: String,
        build: impl FnOnce(Room) -> Result<T, IndexError> + Send,
    ) -> Result<Arc<T>, IndexError> {
        self.get_or_fail(key, build)
    }

    fn get_or_fail<T: Any + Send + Sync, Failure: From<IndexError> + Send>(
        &self,
        key: String,
        build: impl FnOnce(Room) -> Result<T, Failure> + Send,
    ) -> Result<Arc<T>, Failure> {
        if !self.may_wait {
            return Ok(self.find(&key).ok_or(IndexError::NotReady)?);
        }
        locked(&self.own).insert(key.clone());
        let (slot, demand) = {
            let mut entries = locked(&self.entries);
            entries.retain(|_, entry| entry.bytes > 0 || entry.is_in_use());
            let entry = entries.shift_remove(&key).unwrap_or_default();
            let shared = (entry.slot.clone(), entry.demand.clone());
            entries.insert(key.clone(), entry);
            shared
        };
        let _waiting = self.waiter.wait_for(&demand);
        let mut held = locked(&slot);
        if held.is_none() {
            let built = self.build(&key, &demand, build).inspect_err(|_| {
                let entry = &mut locked(&self.entries)[&key];
                (entry.bytes, entry.is_scratch) = (0, false);
            });
            *held = Some(Arc::new(built?));
            tracing::debug!(key, "index built");
        }
        Ok((held.clone().and_then(|index| index.downcast().ok())).expect("a key has one type"))
    }

    /// A request that comes while an abandoned build winds down waits, and then builds anew.
    fn build<T: Send, Failure: From<IndexError> + Send>(
        &self,
        key: &str,
        demand: &Demand,
        build: impl FnOnce(Room) -> Result<T, Failure> + Send,
    ) -> Result<T, Failure> {
        if demand.start_build() {
            let room = Room {
                indexes: self,
                key,
                abandoned: &demand.abandoned,
            };
            let threads = ThreadPoolBuilder::new()
                .num_threads(self.threads)
                .thread_name(|index| format!("indexer-{index}"))
                .build()
                .map_err(|cause| IndexError::from(std::io::Error::other(cause)))?;
            let built = threads.install(|| build(room));
            if !demand.abandoned.load(Relaxed) {
                return built;
            }
        }
        tracing::debug!(key, "index abandoned");
        Err(IndexError::Abandoned.into())
    }

    /// It builds nothing, but waits for a build that is under way.
    pub fn find<T: Any + Send + Sync>(&self, key: &str) -> Option<Arc<T>> {
        locked(&self.own).insert(key.into());
        let slot = {
            let mut entries = locked(&self.entries);
            let (place, last) = (entries.get_index_of(key)?, entries.len() - 1);
            entries.move_index(place, last);
            entries[last].slot.clone()
        };
        let held = match self.may_wait {
            true => locked(&slot),
            false => slot.try_lock().ok()?,
        };
        held.clone()?.downcast().ok()
    }
}

impl Room<'_> {
    /// What the build may take for a while beside the index, to make fewer scans.
    fn spare_bytes(&self) -> u64 {
        (self.indexes.limit / 8).clamp(SPARE_BYTES.0, SPARE_BYTES.1)
    }

    /// Fails once nobody waits for the index.
    fn check(&self) -> Result<(), IndexError> {
        match self.abandoned.load(Relaxed) {
            true => Err(IndexError::Abandoned),
            false => Ok(()),
        }
    }

    /// Visits the targets that are here, on the build's threads. It ends early if abandoned.
    fn scan(&self, edges: &EdgeType, visit: impl Fn(u32, Span) + Sync) {
        let adjacency = &edges.adjacency;
        adjacency.flat_map_targets(adjacency.held_targets(), self.abandoned, |target, span| {
            visit(target, span);
            None::<()>
        });
    }

    fn reserve_for_scratch(&self) -> Result<(), IndexError> {
        locked(&self.indexes.entries)[self.key].is_scratch = true;
        self.reserve(0)
    }

    /// Drops the indexes that were unused longest until `bytes` fit.
    fn reserve(&self, bytes: u64) -> Result<(), IndexError> {
        let (needed, limit) = (bytes.max(LEAST_BYTES), self.indexes.limit);
        let mut entries = locked(&self.indexes.entries);
        entries[self.key].bytes = 0;
        let own = locked(&self.indexes.own);
        let (mut held, mut held_by_others) = (0, 0);
        for (key, entry) in entries.iter().filter(|(_, entry)| entry.is_in_use()) {
            match own.contains(key) {
                true => held += entry.bytes,
                false => held_by_others += entry.bytes,
            }
        }
        if held + needed > limit {
            return Err(IndexError::NoRoom {
                needed,
                held,
                limit,
            });
        }
        if held + held_by_others + needed > limit {
            return Err(IndexError::Crowded);
        }
        let mut total = needed + entries.values().map(|entry| entry.bytes).sum::<u64>();
        entries.retain(|_, entry| {
            let stays = total <= limit || entry.is_in_use();
            total -= if stays { 0 } else { entry.bytes };
            stays
        });
        entries[self.key].bytes = needed;
        Ok(())
    }
}
