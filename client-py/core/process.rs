//! The threads of the core, which a forked child lacks and so starts anew.

use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::{process, thread};

use hopfeed_store::locked;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::calls::exception;

/// Each receives a few GB/s, and more calls than this are seldom in flight.
const MOST_THREADS: usize = 8;

/// That of this process. It is locked only under the GIL, and so never while Python forks.
pub fn runtime(_: Python) -> PyResult<&'static Runtime> {
    static LATEST: Mutex<Option<(u32, &'static Runtime)>> = Mutex::new(None);
    let mut latest = locked(&LATEST);
    if let Some((_, runtime)) = latest.filter(|&(owner, _)| owner == process::id()) {
        return Ok(runtime);
    }
    // A forked child would repeat its siblings' request ids and pauses.
    fastrand::seed(fastrand::u64(..) ^ u64::from(process::id()));
    let threads = thread::available_parallelism()
        .map_or(1, usize::from)
        .min(MOST_THREADS);
    let runtime = Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("hopfeed")
        .enable_all()
        .build()?;
    Ok(latest
        .insert((process::id(), Box::leak(Box::new(runtime))))
        .1)
}

/// The calls in flight, and the work in the background.
#[pyfunction]
pub fn count_tasks(py: Python) -> PyResult<usize> {
    Ok(runtime(py)?.metrics().num_alive_tasks())
}

/// A value that a forked child neither uses nor drops. Its sockets are the parent's too, and its
/// locks may be held by threads that the child lacks.
pub struct OfProcess<T> {
    value: ManuallyDrop<Option<T>>,
    owner: u32,
}

impl<T> OfProcess<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(Some(value)),
            owner: process::id(),
        }
    }

    pub fn try_get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| self.owner == process::id())
    }

    pub fn get(&self, py: Python) -> PyResult<&T> {
        let problem = "this was begun before the process was forked, and goes on only in the parent; \
                       make a new iterator or History in the child";
        self.try_get()
            .ok_or_else(|| exception(py, "ForkError", problem, ""))
    }
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        if self.owner == process::id() {
            self.value.take();
        }
    }
}
