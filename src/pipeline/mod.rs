//! The one bridge between tokio and rayon.
//!
//! Whatever touches a mapped file runs on rayon, so a page fault never stalls a socket. No rayon
//! task ever waits for a reader: a stream gathers a few chunks ahead and asks for the next only
//! when one has been taken. Dropping a future or a [`Delivery`] cancels its work.

mod job;
mod output;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, oneshot};

pub use job::{Batch, Job, Reply, RowList, Selection};
pub use output::{Output, RowsOf, SeedOwner, Sent};

use crate::gather::{BufferPool, Cutter, DoesNotFit, Piece};
use crate::index::Indexes;
use crate::sample::{SampleError, Sampler};
use crate::store::Store;

/// The most chunks that one stream gathers ahead, however many workers there are.
const MAX_WINDOW: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub threads: NonZeroUsize,
    pub chunk_bytes: usize,
    pub max_batch_edges: u64,
    pub index_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            chunk_bytes: 2 << 20,
            max_batch_edges: 100_000_000,
            index_bytes: 2 << 30,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PipelineError {
    #[error(transparent)]
    Sample(#[from] SampleError),

    #[error(transparent)]
    DoesNotFit(#[from] DoesNotFit),

    #[error(
        "the server failed while working on this request, and its log has the details; run \
         `hopfeed verify` on the store, and if that passes, report a bug"
    )]
    Panicked,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub queue: Duration,
    pub sample: Duration,
    /// Summed over the workers.
    pub gather: Duration,
}

#[derive(Debug)]
pub struct Pipeline {
    workers: Arc<rayon::ThreadPool>,
    indexes: Indexes,
    /// One sampling a worker: more would only take memory, and delay the chunks of older batches.
    turns: Arc<Semaphore>,
    sampler: Arc<Sampler>,
    buffers: Arc<BufferPool>,
    chunk_bytes: usize,
    window: usize,
}

type Outcome<T> = oneshot::Receiver<std::thread::Result<T>>;
type Gathered = Result<(Vec<Piece>, Duration), DoesNotFit>;

impl Pipeline {
    pub fn new(settings: Settings) -> Result<Arc<Self>, rayon::ThreadPoolBuildError> {
        let threads = settings.threads.get();
        let window = (2 * threads).min(MAX_WINDOW);
        let workers = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|index| format!("worker-{index}"));
        let workers = Arc::new(workers.build()?);
        Ok(Arc::new(Self {
            indexes: Indexes::new(settings.index_bytes, workers.clone()),
            workers,
            turns: Arc::new(Semaphore::new(threads)),
            sampler: Arc::new(Sampler::new(settings.max_batch_edges)),
            buffers: BufferPool::new(settings.chunk_bytes, 32 + 8 * threads),
            chunk_bytes: settings.chunk_bytes,
            window,
        }))
    }

    /// Runs `work` on a worker. A panic becomes an error.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, PipelineError> {
        received(self.spawn(work).await)
    }

    pub fn indexes(&self) -> &Indexes {
        &self.indexes
    }

    /// Runs `work` on a thread that may wait for an index. The workers build those, so one of them
    /// that waited could be waiting for itself.
    pub async fn with_indexes<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Indexes) -> T + Send + 'static,
    ) -> Result<T, PipelineError> {
        let pipeline = self.clone();
        let waiting = tokio::task::spawn_blocking(move || work(&pipeline.indexes));
        waiting.await.map_err(|_| PipelineError::Panicked)
    }

    /// Finds a batch's seeds and negatives, and goes no further.
    pub async fn try_roots(&self, store: Arc<Store>, batch: Batch) -> Result<(), PipelineError> {
        let guard = CancelOnDrop::default();
        let cancelled = guard.0.clone();
        Ok((self
            .compute(move || batch.roots(&store, &cancelled).map(drop))
            .await?)?)
    }

    /// Samples, and starts gathering.
    pub async fn start(self: &Arc<Self>, job: Job) -> Result<Delivery, PipelineError> {
        let asked = Instant::now();
        let turn = self.turns.clone().acquire_owned().await;
        let guard = CancelOnDrop::default();
        let (sampler, cancelled) = (self.sampler.clone(), guard.0.clone());
        let (reply, timings) = self
            .compute(move || {
                let _turn = turn;
                let queue = asked.elapsed();
                let reply = job.run(&sampler, &cancelled);
                if matches!(reply, Err(SampleError::Cancelled)) {
                    tracing::debug!("sampling abandoned");
                }
                let timings = Timings {
                    queue,
                    sample: asked.elapsed() - queue,
                    gather: Duration::ZERO,
                };
                (reply, timings)
            })
            .await?;
        let mut delivery = Delivery {
            pipeline: self.clone(),
            reply: Arc::new(reply?),
            cutter: Cutter::default(),
            gathering: VecDeque::new(),
            timings,
            chunks_taken: 0,
        };
        tracing::debug!("stream started");
        delivery.gather_ahead();
        Ok(delivery)
    }

    /// Work whose receiver is gone before its turn comes is skipped.
    fn spawn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Outcome<T> {
        let (sender, receiver) = oneshot::channel();
        self.workers.spawn(move || {
            if !sender.is_closed() {
                let _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
            }
        });
        receiver
    }
}

fn received<T, E>(outcome: Result<std::thread::Result<T>, E>) -> Result<T, PipelineError> {
    (outcome.ok().and_then(Result::ok)).ok_or(PipelineError::Panicked)
}

#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The chunks of one reply, in order.
#[derive(Debug)]
pub struct Delivery {
    pipeline: Arc<Pipeline>,
    reply: Arc<Reply>,
    cutter: Cutter,
    gathering: VecDeque<Outcome<Gathered>>,
    timings: Timings,
    chunks_taken: u64,
}

impl Delivery {
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    pub fn is_finished(&self) -> bool {
        self.gathering.is_empty()
    }

    /// The pieces of the next chunk. There are none once the delivery is finished.
    pub async fn next_chunk(&mut self) -> Result<Vec<Piece>, PipelineError> {
        let Some(oldest) = self.gathering.front_mut() else {
            return Ok(Vec::new());
        };
        let (pieces, spent) = received(oldest.await)??;
        self.gathering.pop_front();
        self.timings.gather += spent;
        self.chunks_taken += 1;
        self.gather_ahead();
        Ok(pieces)
    }

    fn gather_ahead(&mut self) {
        let pipeline = &self.pipeline;
        while self.gathering.len() < pipeline.window {
            let slices = (self.cutter).next_chunk(&self.reply.tensors, pipeline.chunk_bytes);
            if slices.is_empty() {
                break;
            }
            let (reply, buffers) = (self.reply.clone(), pipeline.buffers.clone());
            self.gathering.push_back(pipeline.spawn(move || {
                let started = Instant::now();
                let mut pieces = Vec::new();
                for slice in slices {
                    slice.gather(&reply.tensors, &buffers, &mut pieces)?;
                }
                Ok((pieces, started.elapsed()))
            }));
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        tracing::debug!(
            complete = self.is_finished(),
            chunks = self.chunks_taken,
            bytes = self.reply.tensors.iter().map(|tensor| tensor.bytes()).sum::<usize>(),
            timings = ?self.timings,
            "stream ended"
        );
    }
}
