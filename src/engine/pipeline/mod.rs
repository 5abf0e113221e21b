//! The one bridge between tokio and rayon.
//!
//! Whatever may take long or wait for the disk runs on rayon, so that it stalls no socket. No rayon
//! task ever waits for a reader: a stream gathers a few chunks ahead and asks for the next only
//! when one has been taken. Dropping a future cancels its work.

mod budget;
mod coverage;
mod extra;
mod flow;
mod job;
mod output;
mod peer_work;
mod sent;
mod sink;
mod size;
mod tables;
mod workers;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use budget::Budget;
pub use budget::{Account, BudgetError, Reservation};
pub use coverage::Coverage;
pub use extra::{FirstRows, Neighborhood};
use flow::Flow;
use hopfeed_store::Space;
pub use job::{Batch, Hottest, Job, Reply, RowList, Selection};
pub use output::{Output, SeedOwner};
use peer_work::Answerers;
pub use sent::{Indices, ListedRows, RowsOf, Sent};
use sink::Running;
pub use sink::{BatchSink, Gatherers, Timings};
use size::Size;
pub use tables::{SharedTable, TableError, TableKey, TableSpec, TableViews, Tables, Write};
use tokio::runtime::Handle;
use tracing::Span;
use workers::{Attempt, Workers, received};

use crate::Graph;
use crate::gather::{DoesNotFit, GatherError};
use crate::index::{IndexError, Indexes, Waiter};
use crate::metrics::{Metrics, Unavailable};
use crate::sample::{Limits, SampleError};
use crate::source::PeerError;

/// A shard has this many times its --threads, since most are waiting for peers.
const WORKERS_PER_SHARD_THREAD: usize = 4;
/// An index's build outlasts its last request by this much, so that a retry finds it under way.
const RETRY_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Settings {
    /// The shards in its group, or 1 for a server that holds whole stores.
    pub shards: usize,
    pub threads: NonZeroUsize,
    pub chunk_bytes: usize,
    pub max_batch_edges: u64,
    pub max_batch_nodes: u64,
    pub index_bytes: u64,
    pub memory_bytes: u64,
    pub table_bytes: u64,
    pub scratch: PathBuf,
    pub scratch_bytes: u64,
    /// How much of the scratch files may be expected in the page cache.
    pub resident_bytes: u64,
    pub max_lease: Duration,
    pub max_calls: u64,
    /// The share of the memory and of the calls that one client may hold.
    pub client_share: f64,
    pub queue_timeout: Duration,
    pub stall_timeout: Duration,
    /// How long a job may run on the shared workers.
    pub time_slice: Duration,
}

impl Settings {
    /// Whether it waits for other servers, and answers them.
    pub fn has_peers(&self) -> bool {
        self.shards > 1
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            shards: 1,
            threads: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            chunk_bytes: 2 << 20,
            max_batch_edges: 100_000_000,
            max_batch_nodes: 50_000_000,
            index_bytes: 2 << 30,
            memory_bytes: 8 << 30,
            table_bytes: 8 << 30,
            scratch: std::env::temp_dir(),
            scratch_bytes: 64 << 30,
            resident_bytes: u64::MAX,
            max_lease: Duration::from_secs(3600),
            max_calls: 1024,
            client_share: 0.5,
            queue_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(30),
            time_slice: Duration::from_millis(500),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PipelineError {
    #[error(transparent)]
    Sample(#[from] SampleError),

    #[error(transparent)]
    Budget(#[from] BudgetError),

    #[error(transparent)]
    DoesNotFit(#[from] DoesNotFit),

    #[error(transparent)]
    Index(#[from] IndexError),

    #[error(transparent)]
    Table(#[from] TableError),

    #[error(transparent)]
    Peer(#[from] PeerError),

    #[error(
        "the server failed while working on this request, and its log has the details; run \
         `hopfeed verify` on the store, and if that passes, report a bug"
    )]
    Panicked,
}

impl From<GatherError> for PipelineError {
    fn from(error: GatherError) -> Self {
        match error {
            GatherError::DoesNotFit(error) => error.into(),
            GatherError::Peer(error) => error.into(),
        }
    }
}

#[derive(Debug)]
pub struct Pipeline {
    pub settings: Settings,
    pub metrics: Arc<Metrics>,
    workers: Workers,
    /// For small jobs, which wait for no permit. The kernel shares the cores between the two.
    express: Workers,
    indexes: Indexes,
    tables: Tables,
    budget: Arc<Budget>,
    /// The jobs that are being sampled or gathered.
    running: AtomicUsize,
    answerers: Option<Answerers>,
}

/// What a server holds for its clients, beside the stores.
#[derive(Clone, Copy)]
pub struct ServerState<'a> {
    pub indexes: &'a Indexes,
    pub tables: &'a Tables,
    pub settings: &'a Settings,
}

impl Pipeline {
    pub fn new(settings: Settings) -> Result<Arc<Self>, rayon::ThreadPoolBuildError> {
        let (threads, metrics) = (settings.threads.get(), Arc::new(Metrics::default()));
        metrics.threads.set(threads as i64);
        let each = if settings.has_peers() {
            WORKERS_PER_SHARD_THREAD
        } else {
            1
        };
        let workers = Workers::new("worker", threads * each, settings.time_slice)?;
        let answerers = (settings.has_peers()).then(|| Answerers::new(&settings, metrics.clone()));
        let budget = Budget::new(&settings, metrics.clone());
        let (folder, limit) = (settings.scratch.clone(), settings.scratch_bytes);
        let scratch = Space::scratch(folder, limit, settings.resident_bytes);
        Ok(Arc::new(Self {
            indexes: Indexes::new(settings.index_bytes, scratch, threads),
            answerers: answerers.transpose()?,
            tables: Tables::new(&settings),
            running: 0.into(),
            express: Workers::new("express", threads * each, settings.time_slice)?
                .without_permits(),
            settings,
            metrics,
            workers,
            budget,
        }))
    }

    /// The most memory that one client may hold.
    pub fn share_bytes(&self) -> u64 {
        self.budget.share_bytes()
    }

    /// Admits one call of this client.
    pub fn open(&self, client: &str) -> Result<Account, Unavailable> {
        self.budget.open(client)
    }

    /// Runs `work`, which must be short, on a shared worker. A panic becomes an error.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, PipelineError> {
        received(self.workers.shared.spawn(work).await)
    }

    pub fn state(&self) -> ServerState<'_> {
        ServerState {
            indexes: &self.indexes,
            tables: &self.tables,
            settings: &self.settings,
        }
    }

    /// Runs `work` on a thread of its own, which may wait for an index or the disk, or take long.
    pub async fn with_state<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(ServerState) -> T + Send + 'static,
    ) -> Result<T, PipelineError> {
        let (pipeline, span) = (self.clone(), Span::current());
        let indexes = self.indexes.for_request();
        let mut guard = LeaveOnDrop(Some((indexes.waiter.clone(), Handle::current())));
        let waiting = tokio::task::spawn_blocking(move || {
            let (indexes, shared) = (&indexes, pipeline.state());
            span.in_scope(|| work(ServerState { indexes, ..shared }))
        });
        let outcome = waiting.await;
        guard.0.take();
        outcome.map_err(|_| PipelineError::Panicked)
    }

    /// Finds a batch's seeds and negatives, and goes no further.
    pub async fn try_roots(
        &self,
        graph: Arc<Graph>,
        batch: Batch,
        account: &Account,
    ) -> Result<(), PipelineError> {
        let (bytes, batch) = (batch.roots_bytes(), Arc::new(batch));
        let find = |attempt: Attempt| {
            let (graph, batch) = (graph.clone(), batch.clone());
            attempt.run(move |_memory, cancelled| Ok(batch.roots(&graph, cancelled).map(drop)?))
        };
        self.workers.run(Flow::single(), account, bytes, find).await
    }

    /// Samples, and hands the reply to the sink.
    pub async fn run<Sink: BatchSink>(
        self: &Arc<Self>,
        job: Job,
        account: &Account,
        sink: Sink,
    ) -> Result<(Sink::Output, Timings, Gatherers), PipelineError> {
        let (flow, job, sink) = (Flow::of(&job, account), Arc::new(job), Arc::new(sink));
        let (asked, running) = (Instant::now(), Running::new(self));
        // It scans the whole graph, so a slice of the shared workers would be wasted.
        if matches!(job.selection, Selection::Hottest(_) | Selection::Ranked(_)) {
            self.workers.mark_slow(flow);
        }
        let size = Size::of(&job);
        let workers = if size == Size::Usual {
            &self.workers
        } else {
            &self.express
        };
        let sample = |attempt: Attempt| {
            let attempt = attempt.in_place_if(size == Size::Tiny && Sink::MAY_RUN_IN_PLACE);
            let (pipeline, job, sink) = (self.clone(), job.clone(), sink.clone());
            async move {
                let tables = TableViews::of(job.tables()).await;
                let sampling = attempt.run(move |memory, cancelled| {
                    let queue = asked.elapsed();
                    let reply = pipeline.sample(&job, tables, &memory, cancelled)?;
                    let held = reply.list_bytes() + sink.held_bytes(&reply);
                    grow(&memory, held)?;
                    memory.shrink(held);
                    let sampled = asked.elapsed();
                    let output = sink.receive(reply, cancelled)?;
                    let timings = Timings {
                        queue,
                        sample: sampled - queue,
                        gather: asked.elapsed() - sampled,
                        send: Duration::ZERO,
                    };
                    Ok((output, timings, memory))
                });
                sampling.await
            }
        };
        let sampling = workers.run(flow, account, job.least_bytes(), sample);
        let (output, timings, memory) = sampling.await?;
        account.release();
        Ok((
            output,
            timings,
            Gatherers::new(running, flow, workers.pool_of(flow), memory),
        ))
    }

    fn sample(
        &self,
        job: &Job,
        tables: TableViews,
        memory: &Reservation,
        cancelled: &AtomicBool,
    ) -> Result<Reply, PipelineError> {
        let (least, needs) = (job.least_bytes(), Needs::default());
        let limits = Limits {
            max_edges: self.settings.max_batch_edges,
            max_nodes: self.settings.max_batch_nodes,
            reserve: &|bytes| grow(memory, needs.with_result(bytes.saturating_add(least))),
            reserve_scratch: &|bytes| grow(memory, needs.with_scratch(bytes)),
            cancelled,
        };
        job.run(limits, &tables).inspect_err(|error| {
            if matches!(error, PipelineError::Sample(SampleError::Cancelled)) {
                tracing::debug!("sampling abandoned");
            }
        })
    }
}

/// Adds up what a job needs for its result and for its scratch, which it tells at different times.
#[derive(Default)]
struct Needs {
    result: AtomicU64,
    scratch: AtomicU64,
}

impl Needs {
    fn with_result(&self, bytes: u64) -> u64 {
        self.result.store(bytes, Relaxed);
        bytes.saturating_add(self.scratch.load(Relaxed))
    }

    fn with_scratch(&self, bytes: u64) -> u64 {
        self.scratch.store(bytes, Relaxed);
        bytes.saturating_add(self.result.load(Relaxed))
    }
}

fn grow(reservation: &Reservation, bytes: u64) -> Result<(), SampleError> {
    match reservation.grow(bytes) {
        true => Ok(()),
        false => Err(SampleError::NoMemory { bytes }),
    }
}

/// Tells the indexes when a request is dropped while it waits for one. A trainer's own thread
/// may drop it, outside the runtime.
struct LeaveOnDrop(Option<(Waiter, Handle)>);

impl Drop for LeaveOnDrop {
    fn drop(&mut self) {
        if let Some((waiter, runtime)) = self.0.take() {
            runtime.spawn(async move {
                tokio::time::sleep(RETRY_TIME).await;
                waiter.leave();
            });
        }
    }
}
