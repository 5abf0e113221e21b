//! Keeps health checks from waiting behind batches.
//!
//! A connection starts on the runtime that accepted it, which does little else. At its first Flight
//! call it moves to the one whose threads are busy writing chunks.

use hyper::rt::Executor;
use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

/// Where the tasks of one connection run.
#[derive(Clone)]
pub(super) struct Lane {
    streams: Handle,
    moved: CancellationToken,
}

impl Lane {
    pub fn new(streams: Handle) -> Self {
        Self {
            streams,
            moved: CancellationToken::new(),
        }
    }

    pub fn move_to_streams(&self) {
        self.moved.cancel();
    }

    /// Dropping this drops the connection, wherever it runs.
    pub async fn run<T: Send + 'static>(
        &self,
        connection: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, JoinError> {
        let mut connection = Box::pin(connection);
        if let Some(ended) = self.moved.run_until_cancelled(&mut connection).await {
            return Ok(ended);
        }
        let mut task = JoinSet::new();
        task.spawn_on(connection, &self.streams);
        task.join_next().await.expect("it has a task")
    }
}

impl<Call: Future<Output: Send> + Send + 'static> Executor<Call> for Lane {
    fn execute(&self, call: Call) {
        match self.moved.is_cancelled() {
            true => self.streams.spawn(call),
            false => tokio::spawn(call),
        };
    }
}
