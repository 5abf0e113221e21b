//! Counts the requests that wait for an index, so that its build stops when the last has left.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use hopfeed_store::locked;

/// The requests that wait for one index.
#[derive(Debug, Default)]
pub(super) struct Demand {
    waiters: Mutex<usize>,
    /// A build that has seen it set may have skipped work, so only the next build clears it.
    pub abandoned: AtomicBool,
}

/// One request's side. It waits for one index at a time.
#[derive(Clone, Debug, Default)]
pub struct Waiter(Arc<Mutex<WaiterState>>);

#[derive(Debug, Default)]
struct WaiterState {
    has_left: bool,
    awaited: Option<Arc<Demand>>,
}

/// Ends a wait on drop.
pub(super) struct Waiting<'a>(&'a Waiter);

impl Demand {
    /// For the one who holds the index's lock. Returns whether anybody still waits.
    pub fn start_build(&self) -> bool {
        let waiters = locked(&self.waiters);
        self.abandoned.store(*waiters == 0, Relaxed);
        *waiters > 0
    }
}

impl Waiter {
    /// Says that the request's client is gone.
    pub fn leave(&self) {
        let mut state = locked(&self.0);
        state.has_left = true;
        state.stop_waiting();
    }

    pub(super) fn wait_for(&self, demand: &Arc<Demand>) -> Waiting<'_> {
        let mut state = locked(&self.0);
        if !state.has_left {
            *locked(&demand.waiters) += 1;
            state.awaited = Some(demand.clone());
        }
        Waiting(self)
    }
}

impl WaiterState {
    fn stop_waiting(&mut self) {
        if let Some(demand) = self.awaited.take() {
            let mut waiters = locked(&demand.waiters);
            *waiters -= 1;
            demand.abandoned.fetch_or(*waiters == 0, Relaxed);
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        locked(&self.0.0).stop_waiting();
    }
}
