//! One client: it asks for batch after batch, and asks again elsewhere when a replica fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Run;
use super::digest::{Digested, digest};
use super::frames::Frames;
use crate::client::{Connection, Failure};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Client {
    run: Arc<Run>,
    /// One for each replica.
    connections: Vec<Connection>,
    /// Moves on with each call, so that equally busy replicas take turns.
    turn: usize,
    /// The replica that the current batch last failed on, and how.
    failed: Option<(usize, Failure)>,
    /// From 0.5 to 1, so that clients which were refused together do not return together.
    pause_share: f64,
}

impl Client {
    pub fn new(run: Arc<Run>, number: usize) -> Self {
        let name = format!("bench-{}-{number}", std::process::id());
        Self {
            connections: (run.replicas.iter())
                .map(|replica| replica.remote.connection(Some(&name)))
                .collect(),
            turn: number,
            failed: None,
            pause_share: 1.0 - 0.5 * number as f64 / run.load.clients as f64,
            run,
        }
    }

    /// The last batch is finished, since work that was half done would be missing from the rate.
    pub async fn work(mut self) -> Result<(), String> {
        let run = self.run.clone();
        loop {
            let batch = run.batches_started.fetch_add(1, Relaxed) % run.load.batches;
            let (asked, timeout) = (Instant::now(), run.load.timeout);
            let Ok(fetched) = tokio::time::timeout(timeout, self.fetch(batch)).await else {
                let why = (self.failed).map_or("raise --timeout".into(), |last| last.1.message);
                return Err(format!(
                    "batch {batch} did not arrive in {timeout:?}: {why}"
                ));
            };
            let (replica, digested) = fetched.map_err(|failure| failure.message)?;
            if !run
                .tally()
                .count_batch(batch, replica, &digested, asked.elapsed())
            {
                let uri = &run.replicas[replica].remote.uri;
                tracing::error!("batch {batch} from {uri:?} is not what it was the first time");
            }
            if run.started.elapsed() >= run.load.duration {
                return Ok(());
            }
        }
    }

    async fn fetch(&mut self, batch: u64) -> Result<(usize, Digested), Failure> {
        let ticket = Bytes::from(self.run.workload.ticket(batch));
        let mut pause = FIRST_PAUSE;
        self.failed = None;
        loop {
            let chosen = self.choose();
            let (replica, connection) =
                (&self.run.replicas[chosen], self.connections[chosen].clone());
            replica.calls.fetch_add(1, Relaxed);
            let outcome = match Frames::get(&replica.remote, connection, ticket.clone()).await {
                Ok(frames) => digest(frames).await,
                Err(failure) => Err(failure),
            };
            replica.calls.fetch_sub(1, Relaxed);
            let failure = match outcome {
                Ok(digested) => return Ok((chosen, digested)),
                Err(failure) => failure,
            };
            let Some(cause) = failure.passing else {
                return Err(failure);
            };
            tracing::debug!(batch, ?cause, "{failure}");
            self.run.tally().count_retry(cause);
            self.failed = Some((chosen, failure));
            tokio::time::sleep(pause.mul_f64(self.pause_share)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn choose(&mut self) -> usize {
        let (replicas, failed) = (&self.run.replicas, self.failed.as_ref().map(|last| last.0));
        self.turn += 1;
        (0..replicas.len())
            .map(|step| (self.turn + step) % replicas.len())
            .min_by_key(|&index| {
                let replica = &replicas[index];
                let is_down = !replica.is_serving.load(Relaxed);
                (is_down, failed == Some(index), replica.calls.load(Relaxed))
            })
            .expect("there is a replica")
    }
}
