//! Asks for batches, from a graph's replicas or from an engine in this process.
//!
//! A [`Client`] makes the attempts of a call until a replica answers. Either backend hands the
//! reply to a sink, which puts each value into its final buffer.

mod attempt;
mod buffers;
mod embedded;
mod error;
mod failover;
pub mod order;
mod owners;
mod preparing;
mod remote;
mod replicas;
mod sink;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use attempt::{Act, Get, Put, Work};
pub use buffers::{Buffer, BufferPool, LentBuffers, Memory};
use bytes::Bytes;
pub use embedded::{EngineOptions, open_engine};
pub use error::{Error, Kind};
use failover::Failover;
use hopfeed_proto::{Action, Request, SupplyRequest, WriteRequest};
use hopfeed_store::Dtype;
pub use remote::{Access, Endpoint, File, Hints, Location, Token, crypto_provider};
use replicas::Replicas;
pub use replicas::{Resolver, Settings};
pub use sink::{Batch, CachedRows, Finishing, IDS, Route, RowCache, Tensor, TensorKey};
use tokio_util::sync::{CancellationToken, DropGuard};

/// What a call shares with its owner.
#[derive(Debug, Default)]
pub struct Progress {
    steps: AtomicU64,
    /// A batch that nobody wants yet has no deadline.
    is_awaited: AtomicBool,
    /// It is set while a replica is given columns or builds indexes, which may take long.
    is_preparing: AtomicBool,
}

impl Progress {
    pub fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
    }

    fn step(&self) {
        self.steps.fetch_add(1, Relaxed);
    }
}

/// A column that a request names, for a replica that lacks it.
#[derive(Clone, Debug)]
pub struct Upload {
    pub name: String,
    pub request: SupplyRequest,
}

/// Is told why the last attempt failed, and whether the next goes to another replica.
pub type RetryObserver = Arc<dyn Fn(Kind, bool) + Send + Sync>;

#[derive(Clone, Default)]
pub struct CallOptions {
    /// How long the owner waits without progress. By default, the client's timeout.
    pub timeout: Option<Duration>,
    /// The call may take any time while the server gives signs of life.
    pub is_patient: bool,
    /// It does not wait for a server that is not there.
    pub fails_fast: bool,
    pub uploads: Vec<Arc<Upload>>,
    pub progress: Arc<Progress>,
    pub on_retry: Option<RetryObserver>,
}

impl CallOptions {
    /// For a caller that waits from the start.
    pub fn awaited() -> Self {
        let options = Self::default();
        options.progress.set_awaited(true);
        options
    }
}

/// Rows for a table. The ids are little-endian int64.
pub struct TableWrite {
    pub request: WriteRequest,
    pub ids: Bytes,
    pub rows: Bytes,
    pub dtype: Dtype,
    pub width: usize,
}

/// The way to a graph. Dropping the future of a call cancels it, on the server too.
#[derive(Clone)]
pub struct Client {
    replicas: Arc<Replicas>,
    groups: Arc<owners::Groups>,
    closed: CancellationToken,
    /// It ends the work in the background with the last copy of the client.
    _closing: Arc<DropGuard>,
}

impl Client {
    /// It connects at the first call.
    pub fn remote(locations: Vec<Location>, access: Access, settings: Settings) -> Self {
        Self::new(Replicas::remote(locations, Arc::new(access), settings))
    }

    fn new(replicas: Arc<Replicas>) -> Self {
        let closed = CancellationToken::new();
        Self {
            replicas,
            groups: owners::Groups::new(closed.clone()).into(),
            _closing: Arc::new(closed.clone().drop_guard()),
            closed,
        }
    }

    /// It needs a runtime, on which the leases of tables are watched until it is closed.
    pub fn embedded(name: String, engine: hopfeed_engine::Engine, settings: Settings) -> Self {
        let watching = engine.pipeline.clone().watch_leases();
        let client = Self::new(Replicas::embedded(name, engine, settings));
        tokio::spawn(client.closed.clone().run_until_cancelled_owned(watching));
        client
    }

    pub fn name(&self) -> &str {
        &self.replicas.name
    }

    /// Ends its calls, and those of the clients that were made from it.
    pub fn close(&self) {
        self.closed.cancel();
        self.replicas.close();
    }

    /// A client for each replica alone, with the URI that stands for it. Names are looked up anew,
    /// so that processes agree on the replicas.
    pub async fn each_replica(&self) -> Vec<Self> {
        let pinned = |replicas| Self {
            replicas,
            ..self.clone()
        };
        self.replicas
            .each_alone()
            .await
            .into_iter()
            .map(pinned)
            .collect()
    }

    pub async fn get(
        &self,
        request: &Request,
        route: &Arc<Route>,
        lent: LentBuffers,
        options: &CallOptions,
    ) -> Result<Batch, Error> {
        let lent = Arc::new(lent);
        self.call(
            Get {
                request,
                route,
                lent,
                groups: &self.groups,
            },
            options,
        )
        .await
    }

    /// Returns the answer's JSON.
    pub async fn act(&self, action: &Action, options: &CallOptions) -> Result<Bytes, Error> {
        self.call(Act(action), options).await
    }

    /// Returns the JSON of a `Written`. The time of any retries is added to the write's age.
    pub async fn write(&self, write: &TableWrite, options: &CallOptions) -> Result<Bytes, Error> {
        self.call(Put(write, std::time::Instant::now()), options)
            .await
    }

    async fn call<W: Work>(&self, work: W, options: &CallOptions) -> Result<W::Output, Error> {
        let calling = Failover::new(self, options, work.request()).run(&work);
        let ended = self.closed.run_until_cancelled(calling).await;
        ended.unwrap_or_else(|| Err(Error::closed(self.name())))
    }
}
