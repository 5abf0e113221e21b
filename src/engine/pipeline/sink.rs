//! Where a reply goes once its shapes are known.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::budget::Reservation;
use super::flow::Flow;
use super::workers::{Pool, received};
use super::{Pipeline, PipelineError, Reply};

/// Takes a reply whose rows have not been gathered yet: into Flight's chunks, or into the trainer's
/// own buffers.
pub trait BatchSink: Send + Sync + 'static {
    type Output: Send + 'static;

    /// Whether a tiny job may run on the thread that awaits it, with rayon's global pool.
    const MAY_RUN_IN_PLACE: bool = false;

    /// The memory that it needs for this reply, beside the reply's own lists.
    fn held_bytes(&self, reply: &Reply) -> u64;

    /// Runs on the worker that has just sampled, and may use the worker's pool. It runs again if
    /// the job does.
    fn receive(&self, reply: Reply, cancelled: &AtomicBool) -> Result<Self::Output, PipelineError>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Timings {
    pub queue: Duration,
    pub sample: Duration,
    /// Summed over the workers.
    pub gather: Duration,
    /// While the reader had a chunk and had not asked for the next.
    pub send: Duration,
}

impl Timings {
    pub fn footer(&self) -> hopfeed_proto::Footer {
        hopfeed_proto::Footer {
            queue_seconds: self.queue.as_secs_f64(),
            sample_seconds: self.sample.as_secs_f64(),
            gather_seconds: self.gather.as_secs_f64(),
        }
    }
}

/// Counts a job among those that want a core, until it is dropped.
pub(super) struct Running(Arc<Pipeline>);

impl Running {
    pub fn new(pipeline: &Arc<Pipeline>) -> Self {
        pipeline.running.fetch_add(1, Relaxed);
        Self(pipeline.clone())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Relaxed);
    }
}

/// A job's memory and workers, for a sink that goes on gathering after it has received the reply.
pub struct Gatherers {
    running: Running,
    flow: Flow,
    pool: Arc<Pool>,
    _memory: Reservation,
}

impl Gatherers {
    pub(super) fn new(running: Running, flow: Flow, pool: Arc<Pool>, memory: Reservation) -> Self {
        Self {
            pool,
            running,
            flow,
            _memory: memory,
        }
    }

    /// The work starts at once. If the future is dropped before it starts, it is skipped.
    pub fn spawn<T: Send + 'static, Work: FnOnce() -> T + Send + 'static>(
        &self,
        work: Work,
    ) -> impl Future<Output = Result<T, PipelineError>> + use<T, Work> {
        let outcome = self.pool.spawn(work);
        async { received(outcome.await) }
    }

    /// A chunk of sums over hubs can take far longer than their sampling did.
    pub fn note_time(&mut self, spent: Duration) {
        let workers = &self.running.0.workers;
        if workers.note_time(self.flow, spent) {
            self.pool = workers.pool_of(self.flow);
        }
    }

    /// Whether there is a job for every core, so that no job gains from using several.
    pub fn are_all_busy(&self) -> bool {
        let pipeline = &self.running.0;
        pipeline.running.load(Relaxed) >= pipeline.settings.threads.get()
    }
}
