//! The tables that jobs have open: who holds each, until when, and who may use its rows.
//!
//! A table's lock is awaited beside the sockets and handed to a worker. A worker that waited for it
//! could be waiting for a task that it had put aside.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow_buffer::Buffer;
use bytesize::ByteSize;
use hopfeed_store::locked;
use hopfeed_store::{Allotment, Space, Table, TableShape, WriteStamp};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use super::{Pipeline, PipelineError, Settings};
use crate::Graph;
use crate::index::Indexes;

/// Each takes two mappings, of which a process has some 65,000.
const MAX_TABLES: usize = 4096;
const MAX_HOLDERS: usize = 16_384;
const LEASE_POLL: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error(
        "lost table: {}; open it again, and restore it from a checkpoint",
        if *was_here { "it was closed, or its lease ran out" } else {
            "this is not the server that made it, which has restarted or is another replica"
        }
    )]
    Lost { was_here: bool },

    #[error(
        "the table needs {}, and the server has {} of its --table-memory and {} of its \
         --scratch-size free; raise one, or use a narrower table",
        ByteSize(*bytes), ByteSize(*free_memory), ByteSize(*free_scratch)
    )]
    NoRoom {
        bytes: u64,
        free_memory: u64,
        free_scratch: u64,
    },

    #[error("the server could not allocate the table: {0}; check its memory and its --scratch")]
    Allocation(#[from] io::Error),

    #[error("there are {limit} {what} already, which is the limit; close some")]
    TooMany { what: &'static str, limit: usize },

    #[error(
        "the job's table of this name has {width} {dtype} values for each {node_type:?}; ask for \
         the same, or choose another name",
        width = shape.width, dtype = shape.dtype
    )]
    Differs {
        node_type: String,
        shape: TableShape,
    },

    #[error("this holder does not have the table open; open it first")]
    NotHolder,
}

/// What a table is found by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableKey {
    pub graph: String,
    pub job: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct TableSpec {
    pub name: TableKey,
    pub graph: Arc<Graph>,
    pub node_type: usize,
    pub shape: TableShape,
}

#[derive(Debug)]
pub struct SharedTable {
    pub id: String,
    pub spec: TableSpec,
    pub is_scratch: bool,
    made: Instant,
    rows: Arc<RwLock<Table>>,
    /// The last write of each.
    holders: Mutex<HashMap<String, LastWrite>>,
}

#[derive(Clone, Copy, Debug, Default)]
struct LastWrite {
    sequence: u64,
    stamp: WriteStamp,
}

#[derive(Debug)]
struct Lease {
    table: Arc<SharedTable>,
    length: Duration,
    renewed: Instant,
}

pub struct Opened {
    pub table: Arc<SharedTable>,
    pub lease: Duration,
    pub is_new: bool,
}

/// A write that has been checked against its table.
pub struct Write {
    pub table: Arc<SharedTable>,
    pub holder: String,
    pub sequence: u64,
    /// When its call came, and how long it had been due then.
    pub arrived: Instant,
    pub age: Duration,
    pub parts: Vec<(Vec<u32>, Buffer)>,
}

#[derive(Debug)]
pub struct Tables {
    pub server: String,
    pub memory: Arc<Space>,
    max_lease: Duration,
    /// By id. Dropping a table can take long, so none is dropped under this lock.
    leases: Mutex<HashMap<String, Lease>>,
    /// Held while a table is opened or closed, so that ranks who come together get one.
    changing: Mutex<()>,
}

/// Some tables, which no write changes meanwhile.
#[derive(Default)]
pub struct TableViews(Vec<(Arc<SharedTable>, OwnedRwLockReadGuard<Table>)>);

/// The standard library's hashes have keys from the system's generator.
fn random_hex() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

impl Lease {
    fn has_run_out(&self) -> bool {
        self.renewed.elapsed() > self.length
    }
}

impl Tables {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            server: random_hex(),
            memory: Space::memory(settings.table_bytes),
            max_lease: settings.max_lease,
            leases: Mutex::default(),
            changing: Mutex::default(),
        }
    }

    pub fn count(&self) -> usize {
        locked(&self.leases).len()
    }

    /// Renews its lease.
    pub fn get(&self, id: &str) -> Result<Arc<SharedTable>, TableError> {
        match locked(&self.leases).get_mut(id) {
            Some(lease) if !lease.has_run_out() => {
                lease.renewed = Instant::now();
                Ok(lease.table.clone())
            }
            _ => Err(TableError::Lost {
                was_here: id.starts_with(&self.server),
            }),
        }
    }

    pub fn find(&self, name: &TableKey) -> Option<Arc<SharedTable>> {
        let leases = locked(&self.leases);
        let is_it = |lease: &&Lease| lease.table.spec.name == *name && !lease.has_run_out();
        (leases.values().find(is_it)).map(|lease| lease.table.clone())
    }

    /// Makes the table or joins it. Like closing, this may wait for the disk.
    pub fn open(
        &self,
        spec: TableSpec,
        holder: String,
        lease: Option<Duration>,
        indexes: &Indexes,
    ) -> Result<Opened, TableError> {
        let _alone = locked(&self.changing);
        self.drop_unleased();
        let found = (self.find(&spec.name)).and_then(|table| self.get(&table.id).ok());
        let (is_new, wanted) = (found.is_none(), (spec.node_type, spec.shape));
        let table = found.map_or_else(|| self.make(spec, indexes).map(Arc::new), Ok)?;
        let TableSpec {
            node_type, shape, ..
        } = table.spec;
        if (node_type, shape) != wanted {
            let node_type = table.spec.graph.node_types[node_type].name.clone();
            return Err(TableError::Differs { node_type, shape });
        }
        table.add_holder(holder)?;

        let length = lease.map_or(self.max_lease, |asked| asked.min(self.max_lease));
        let mut leases = locked(&self.leases);
        let lease = leases.entry(table.id.clone()).or_insert_with(|| Lease {
            table: table.clone(),
            length,
            renewed: Instant::now(),
        });
        lease.length = lease.length.max(length);
        Ok(Opened {
            lease: lease.length,
            table,
            is_new,
        })
    }

    fn make(&self, spec: TableSpec, indexes: &Indexes) -> Result<SharedTable, TableError> {
        if self.count() >= MAX_TABLES {
            let (what, limit) = ("tables", MAX_TABLES);
            return Err(TableError::TooMany { what, limit });
        }
        let allotment = self.allot(spec.shape.bytes(), indexes)?;
        let is_scratch = allotment.is_scratch();
        let rows = Table::zeros(spec.shape, allotment)?;
        let (name, bytes) = (&spec.name.name, spec.shape.bytes());
        tracing::info!(?name, bytes, is_scratch, "table made");
        Ok(SharedTable {
            id: format!("{}-{}{}", self.server, random_hex(), random_hex()),
            spec,
            is_scratch,
            made: Instant::now(),
            rows: Arc::new(RwLock::new(rows)),
            holders: Mutex::default(),
        })
    }

    fn allot(&self, bytes: u64, indexes: &Indexes) -> Result<Allotment, TableError> {
        let allotment = (self.memory.allot(bytes)).or_else(|| indexes.allot_scratch(bytes));
        allotment.ok_or_else(|| TableError::NoRoom {
            bytes,
            free_memory: self.memory.free(),
            free_scratch: indexes.scratch.free(),
        })
    }

    pub fn close(&self, id: &str, holder: &str) {
        let _alone = locked(&self.changing);
        let Ok(table) = self.get(id) else {
            return;
        };
        let mut holders = locked(&table.holders);
        holders.remove(holder);
        if holders.is_empty() {
            locked(&self.leases).remove(id);
        }
    }

    pub fn drop_unleased(&self) {
        let unleased: Vec<_> = locked(&self.leases)
            .extract_if(|_, lease| lease.has_run_out())
            .collect();
        for (_, lease) in unleased {
            let name = &lease.table.spec.name.name;
            tracing::warn!(?name, "dropped a table whose lease ran out");
        }
    }
}

impl SharedTable {
    fn add_holder(&self, holder: String) -> Result<(), TableError> {
        let mut holders = locked(&self.holders);
        if holders.len() >= MAX_HOLDERS && !holders.contains_key(&holder) {
            let (what, limit) = ("holders of the table", MAX_HOLDERS);
            return Err(TableError::TooMany { what, limit });
        }
        holders.entry(holder).or_default();
        Ok(())
    }

    /// Records the write as its holder's last. A repeat gets no stamp.
    fn stamp(&self, write: &Write) -> Result<Option<WriteStamp>, TableError> {
        let mut holders = locked(&self.holders);
        let last = (holders.get_mut(&write.holder)).ok_or(TableError::NotHolder)?;
        if write.sequence <= last.sequence {
            return Ok(None);
        }
        let due = (write.arrived.saturating_duration_since(self.made)).saturating_sub(write.age);
        // A holder's writes keep their order, though each call takes another time to get here.
        *last = LastWrite {
            sequence: write.sequence,
            stamp: last.stamp.max(due.as_nanos() as WriteStamp),
        };
        Ok(Some(last.stamp))
    }
}

impl Pipeline {
    /// Frees the tables of jobs that have gone. It never returns.
    pub async fn watch_leases(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LEASE_POLL).await;
            if locked(&self.tables.leases).values().any(Lease::has_run_out) {
                let _ = self.with_state(|of| of.tables.drop_unleased()).await;
            }
        }
    }

    /// Returns how many rows were left alone for a newer write, or `None` for a repeat.
    pub async fn write(&self, write: Write) -> Result<Option<u64>, PipelineError> {
        let mut rows = write.table.rows.clone().write_owned().await;
        let writing = self.compute(move || {
            let apply = |stamp| {
                let parts = write.parts.iter();
                (parts.map(|(nodes, values)| rows.write(stamp, nodes, values))).sum()
            };
            Ok(write.table.stamp(&write)?.map(apply))
        });
        writing.await?
    }
}

impl TableViews {
    pub async fn of(tables: Vec<&Arc<SharedTable>>) -> Self {
        let mut tables: Vec<_> = tables.into_iter().cloned().collect();
        // A reader queues behind a waiting writer, so all take their locks in one order, and once.
        tables.sort_by(|left, right| left.id.cmp(&right.id));
        tables.dedup_by(|left, right| Arc::ptr_eq(left, right));
        let mut views = Vec::new();
        for table in tables {
            let view = table.rows.clone().read_owned().await;
            views.push((table, view));
        }
        Self(views)
    }

    pub(super) fn get(&self, table: &Arc<SharedTable>) -> &Table {
        let view = self.0.iter().find(|(own, _)| Arc::ptr_eq(own, table));
        &view.expect("a job has a view of each of its tables").1
    }
}
