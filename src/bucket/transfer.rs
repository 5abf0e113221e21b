//! What downloads and uploads have in common: many requests at once, and a log of their progress.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use hopfeed_store::locked;
use rayon::prelude::*;

use crate::{BucketError, ErrorKind, ObjectUrl, Result};

/// A cloud gives one connection some 80 MB/s, so these fill 10 Gbit/s.
pub(crate) const CONNECTIONS: usize = 16;
/// What one request moves, and so the most that a kill costs each connection.
pub(crate) const PIECE_BYTES: u64 = 8 << 20;
const LOG_EVERY: Duration = Duration::from_secs(10);

/// An empty file has one empty piece.
pub(crate) fn pieces(bytes: u64, piece_bytes: u64) -> impl Iterator<Item = Range<u64>> + Send {
    (0..bytes.div_ceil(piece_bytes).max(1))
        .map(move |index| index * piece_bytes..bytes.min((index + 1) * piece_bytes))
}

pub(crate) fn in_parallel<Job: Send, Output: Send>(
    url: &ObjectUrl,
    jobs: Vec<Job>,
    run: impl Fn(Job) -> Result<Output> + Sync + Send,
) -> Result<Vec<Output>> {
    on_threads(url, CONNECTIONS, jobs, run)
}

/// Starts the jobs in order, and none after a failure. The outputs are in any order.
pub(crate) fn on_threads<Job: Send, Output: Send>(
    url: &ObjectUrl,
    threads: usize,
    jobs: Vec<Job>,
    run: impl Fn(Job) -> Result<Output> + Sync + Send,
) -> Result<Vec<Output>> {
    if jobs.len() <= 1 {
        return jobs.into_iter().map(run).collect();
    }
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.clamp(1, jobs.len()));
    let pool = (pool.build()).map_err(|why| BucketError::new(ErrorKind::Unavailable, url, why))?;
    pool.install(|| jobs.into_iter().par_bridge().map(run).collect())
}

pub(crate) struct Progress {
    title: String,
    total: u64,
    /// The bytes that are done, and when that was last logged.
    state: Mutex<(u64, Instant)>,
}

impl Progress {
    pub fn start(verb: &str, url: &ObjectUrl, total: u64) -> Self {
        let title = format!("{verb} {} of {:?}", size(total), url.to_string());
        tracing::info!("{title}");
        let state = Mutex::new((0, Instant::now()));
        Self {
            title,
            total,
            state,
        }
    }

    pub fn advance(&self, bytes: u64) {
        let (done, logged) = &mut *locked(&self.state);
        *done += bytes;
        if logged.elapsed() > LOG_EVERY {
            *logged = Instant::now();
            tracing::info!("{}: {}%", self.title, 100 * *done / self.total.max(1));
        }
    }
}

pub(crate) fn size(bytes: u64) -> bytesize::Display {
    ByteSize(bytes).display().si()
}
