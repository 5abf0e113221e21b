//! Shares the cores fairly between short work and long work.
//!
//! rayon never interrupts a task, and finishes what it has begun before it takes anything new, so
//! one long job would hold every worker. A job therefore has the shared pool for one time slice.
//! After that it is cancelled and starts again on a pool of its flow's own, and the kernel shares
//! the cores between the pools. A result does not depend on its pool.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use hopfeed_store::{NEVER, locked};
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tracing::Span;

use super::budget::{Permit, Reservation};
use super::flow::Flow;
use super::{Account, PipelineError};
use crate::sample::SampleError;

/// Beyond this many pools, slow flows share them, which bounds the threads.
const MOST_POOLS: usize = 8;
/// A flow's jobs skip the shared pool for this long after a slow one, so they lose no slice.
const SLOW_FOR: Duration = Duration::from_secs(30);

pub(super) type Outcome<T> = oneshot::Receiver<std::thread::Result<T>>;

#[derive(Debug)]
pub(super) struct Workers {
    pub shared: Arc<Pool>,
    name: &'static str,
    time_slice: Duration,
    slow: Mutex<SlowFlows>,
    needs_permits: bool,
}

#[derive(Debug)]
pub(super) struct Pool {
    threads: ThreadPool,
    /// For slow jobs, in place of the budget's permits.
    permits: Arc<Semaphore>,
}

#[derive(Debug, Default)]
struct SlowFlows {
    flows: HashMap<Flow, SlowFlow>,
    /// A pool's threads end with its last job.
    pools: Vec<Weak<Pool>>,
}

#[derive(Debug)]
struct SlowFlow {
    until: Instant,
    pool: Weak<Pool>,
}

/// One try at a job, with the memory and the permit that it was given.
pub(super) struct Attempt {
    reservation: Reservation,
    pool: Arc<Pool>,
    permit: (Option<Permit>, Option<OwnedSemaphorePermit>),
    is_in_place: bool,
}

impl Pool {
    fn new(name: String, threads: usize) -> Result<Arc<Self>, ThreadPoolBuildError> {
        let builder = ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(move |index| format!("{name}-{index}"));
        Ok(Arc::new(Self {
            threads: builder.build()?,
            permits: Arc::new(Semaphore::new(threads)),
        }))
    }

    /// Work whose receiver is gone before it starts is skipped.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Outcome<T> {
        let ((sender, receiver), span) = (oneshot::channel(), Span::current());
        self.threads.spawn(move || {
            if !sender.is_closed() {
                let _ = sender.send(span.in_scope(|| catch_unwind(AssertUnwindSafe(work))));
            }
        });
        receiver
    }
}

impl Attempt {
    /// Has it run on the thread that awaits it, and so without a way to cancel it.
    pub fn in_place_if(self, is_in_place: bool) -> Self {
        Self {
            is_in_place,
            ..self
        }
    }

    /// Dropping the future sets the flag that `work` is given.
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(Reservation, &AtomicBool) -> Result<T, PipelineError> + Send + 'static,
    ) -> Result<T, PipelineError> {
        let Self {
            reservation,
            pool,
            permit,
            is_in_place,
        } = self;
        if is_in_place {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(reservation, &NEVER)));
            return outcome.map_err(|_| PipelineError::Panicked)?;
        }
        let guard = CancelOnDrop::default();
        let cancelled = guard.0.clone();
        let working = pool.spawn(move || {
            let _permit = permit;
            work(reservation, &cancelled)
        });
        received(working.await)?
    }
}

impl Workers {
    pub fn new(
        name: &'static str,
        threads: usize,
        time_slice: Duration,
    ) -> Result<Self, ThreadPoolBuildError> {
        Ok(Self {
            shared: Pool::new(name.into(), threads)?,
            name,
            time_slice,
            slow: Mutex::default(),
            needs_permits: true,
        })
    }

    /// Its jobs skip the queue whenever their memory is free.
    pub fn without_permits(self) -> Self {
        Self {
            needs_permits: false,
            ..self
        }
    }

    /// Tries until a job has had the memory and the time that it needs.
    ///
    /// The size of some work is known only as it grows. If the memory for that is not free, all is
    /// given back, and the work waits at the head of the queue for the amount that it now knows.
    pub async fn run<T, Trying: Future<Output = Result<T, PipelineError>>>(
        &self,
        flow: Flow,
        account: &Account,
        least_bytes: u64,
        try_once: impl Fn(Attempt) -> Trying,
    ) -> Result<T, PipelineError> {
        let (mut wanted, mut is_repeated) = (least_bytes, false);
        loop {
            let outcome = if let Some(pool) = self.own_pool(flow) {
                let permit = pool.permits.clone().acquire_owned().await.ok();
                let (reservation, _) = account.admit(wanted, is_repeated).await?;
                let (permit, started) = ((None, permit), Instant::now());
                let outcome = try_once(Attempt {
                    reservation,
                    pool,
                    permit,
                    is_in_place: false,
                })
                .await;
                self.note_time(flow, started.elapsed());
                outcome
            } else {
                let (reservation, permit) = match (!self.needs_permits)
                    .then(|| account.admit_at_once(wanted))
                    .flatten()
                {
                    Some(reservation) => (reservation, None),
                    None => account
                        .admit(wanted, is_repeated)
                        .await
                        .map(|(memory, permit)| (memory, Some(permit)))?,
                };
                is_repeated = true;
                // Its flow may have turned out slow while it was in the queue.
                if self.slow().has(flow) {
                    continue;
                }
                let (pool, permit) = (self.shared.clone(), (permit, None));
                let trying = try_once(Attempt {
                    reservation,
                    pool,
                    permit,
                    is_in_place: false,
                });
                let Ok(outcome) = tokio::time::timeout(self.time_slice, trying).await else {
                    tracing::debug!("a slow job starts again on threads of its own");
                    self.mark_slow(flow);
                    continue;
                };
                outcome
            };
            match outcome {
                Err(PipelineError::Sample(SampleError::NoMemory { bytes })) => {
                    (wanted, is_repeated) = (account.with_spare(bytes), true);
                }
                outcome => return outcome,
            }
        }
    }

    pub fn pool_of(&self, flow: Flow) -> Arc<Pool> {
        self.own_pool(flow).unwrap_or_else(|| self.shared.clone())
    }

    /// Marks the flow if this is slow for a step of it, and returns whether it is.
    pub fn note_time(&self, flow: Flow, spent: Duration) -> bool {
        // With several pools on the cores, even short work takes that many times as long.
        let is_slow = spent > self.time_slice && {
            let pools = self.slow().count_pools();
            spent / pools.max(1) as u32 > self.time_slice
        };
        if is_slow {
            self.mark_slow(flow);
        }
        is_slow
    }

    pub fn mark_slow(&self, flow: Flow) {
        let (mut slow, now) = (self.slow(), Instant::now());
        (slow.flows).retain(|_, of| of.until > now || of.pool.strong_count() > 0);
        let pool = slow.flows.remove(&flow).map(|of| of.pool);
        let (until, pool) = (now + SLOW_FOR, pool.unwrap_or_default());
        slow.flows.insert(flow, SlowFlow { until, pool });
    }

    /// `None` unless the flow is slow.
    fn own_pool(&self, flow: Flow) -> Option<Arc<Pool>> {
        let mut slow = Some(self.slow()).filter(|slow| slow.has(flow))?;
        if let Some(pool) = slow.flows[&flow].pool.upgrade() {
            return Some(pool);
        }
        let threads = self.shared.threads.current_num_threads();
        let fresh = (slow.count_pools() < MOST_POOLS)
            .then(|| Pool::new(format!("slow-{}", self.name), threads).ok())
            .flatten();
        slow.pools.extend(fresh.as_ref().map(Arc::downgrade));
        let least_used = || (slow.pools.iter().min_by_key(|pool| pool.strong_count()))?.upgrade();
        let pool = (fresh.or_else(least_used)).unwrap_or_else(|| self.shared.clone());
        slow.flows.get_mut(&flow)?.pool = Arc::downgrade(&pool);
        Some(pool)
    }

    fn slow(&self) -> MutexGuard<'_, SlowFlows> {
        locked(&self.slow)
    }
}

impl SlowFlows {
    fn has(&self, flow: Flow) -> bool {
        (self.flows.get(&flow)).is_some_and(|of| of.until > Instant::now())
    }

    fn count_pools(&mut self) -> usize {
        self.pools.retain(|pool| pool.strong_count() > 0);
        self.pools.len()
    }
}

pub(super) fn received<T, E>(
    outcome: Result<std::thread::Result<T>, E>,
) -> Result<T, PipelineError> {
    (outcome.ok().and_then(Result::ok)).ok_or(PipelineError::Panicked)
}

#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
