//! A server's life: it listens, opens its stores, serves, and drains.

mod access;
mod admin;
mod call;
mod connections;
mod flight;
mod gate;
mod lane;
mod local_user;
mod peers;
mod shard;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use access::{Access, AccessError};
pub use admin::generated as admin_proto;
use connections::Port;
pub use flight::{ChunkSize, Flight};
use gate::Gate;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::{Pipeline, Settings};
use hopfeed_engine::{Catalog, RequestError};
pub use local_user::is_trusted;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

/// How often the stores' files are looked at while no call does it.
const DAMAGE_POLL: Duration = Duration::from_millis(100);
/// For clients and peers to learn the cause, which a closed port would not tell them.
const DAMAGED_TIME: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(10);
/// For the last bytes of finished calls. An idle client may never answer the goodbye.
const GOODBYE_TIME: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot listen on {address:?}: {cause}; choose another HOST:PORT with {flag}")]
    Listen {
        address: String,
        cause: io::Error,
        flag: &'static str,
    },

    #[error(transparent)]
    Access(#[from] AccessError),

    #[error("cannot start the workers: {0}; lower --threads")]
    Workers(#[from] rayon::ThreadPoolBuildError),
}

/// Dropping it closes every connection.
#[derive(Debug)]
pub struct Server {
    gate: Arc<Gate>,
    ports: JoinSet<()>,
    closing: CancellationToken,
    background: JoinSet<()>,
    until_draining: JoinSet<()>,
}

impl Server {
    /// It is not serving until it has a catalog. Flight calls run on `streams`, and all else on the
    /// current runtime.
    pub async fn new(
        settings: Settings,
        access: Access,
        streams: Handle,
    ) -> Result<Self, ServerError> {
        if access.is_unguarded() {
            local_user::require_recognition().map_err(AccessError::UnknownUsers)?;
        }
        let pipeline = Pipeline::new(settings)?;
        let mut server = Self {
            gate: Gate::starting(access, pipeline.clone(), streams).await,
            background: JoinSet::new(),
            until_draining: JoinSet::new(),
            ports: JoinSet::new(),
            closing: CancellationToken::new(),
        };
        server.run_in_background("watching leases", pipeline.watch_leases());
        Ok(server)
    }

    /// The task runs until the server is dropped. If it panics, the server is broken.
    pub fn run_in_background(
        &mut self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        (self.background).spawn(self.gate.clone().supervise(name, task));
    }

    /// Port 0 takes any free port.
    pub async fn listen_for_grpc(&mut self, address: &str) -> Result<SocketAddr, ServerError> {
        self.listen(address, Port::Grpc, "--listen").await
    }

    pub async fn listen_for_http(&mut self, address: &str) -> Result<SocketAddr, ServerError> {
        self.listen(address, Port::Http, "--http").await
    }

    async fn listen(
        &mut self,
        address: &str,
        port: Port,
        flag: &'static str,
    ) -> Result<SocketAddr, ServerError> {
        let failed = |cause| ServerError::Listen {
            address: address.into(),
            cause,
            flag,
        };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        let is_loopback = bound.ip().to_canonical().is_loopback();
        if self.gate.access.is_unguarded() && !is_loopback {
            let address = bound;
            return Err(AccessError::Exposed { flag, address }.into());
        }
        if let Some(weakness) = self.gate.access.weakness().filter(|_| !is_loopback) {
            tracing::warn!("the server listens on {bound}, and {weakness}");
        }
        let (gate, closing) = (self.gate.clone(), self.closing.clone());
        let accepting = connections::serve(listener, port, gate.clone(), closing);
        (self.ports).spawn(gate.supervise("accepting connections", accepting));
        Ok(bound)
    }

    /// Looks at the stores this often from now on, and takes up their new versions.
    pub fn reload_every(&mut self, interval: Duration, catalog: &Catalog) {
        for versions in catalog.0.values() {
            let versions = versions.clone();
            self.run_in_background("watching for versions", async move {
                loop {
                    sleep(interval).await;
                    let versions = versions.clone();
                    // It logs its own failure.
                    let _ = tokio::task::spawn_blocking(move || versions.reload()).await;
                }
            });
        }
    }

    pub async fn serve(&self, catalog: Catalog) {
        let flight = Flight::new(Arc::new(catalog), self.gate.pipeline.clone(), &[]);
        self.gate.enter(Ok(Arc::new(flight))).await;
    }

    /// Returns once a store is damaged, and the server has refused calls for a while.
    pub async fn until_damaged(&self, catalog: &Catalog) -> RequestError {
        let error = loop {
            sleep(DAMAGE_POLL).await;
            if let Err(error) = catalog.require_whole().await {
                break error;
            }
        };
        let why = Unavailable::Damaged(error.to_string().into());
        self.gate.enter(Err(why)).await;
        tracing::error!("{error}");
        sleep(DAMAGED_TIME).await;
        error
    }

    /// Refuses new calls, and gives those in progress this long. Health and a shard's peers are
    /// answered meanwhile.
    pub async fn drain(mut self, patience: Duration) {
        self.until_draining.shutdown().await;
        self.gate.enter(Err(Unavailable::Draining)).await;
        let calls = &self.gate.pipeline.metrics.calls_in_flight;
        tracing::info!(calls = calls.get(), "draining");
        let finishing = async {
            while calls.get() > 0 {
                sleep(DRAIN_POLL).await;
            }
        };
        let deadline = Instant::now() + patience;
        if timeout_at(deadline, finishing).await.is_err() {
            return tracing::warn!(calls = calls.get(), "cut off at the --drain-timeout");
        }
        let _ = timeout_at(deadline, self.until_peers_have_left()).await;
        self.closing.cancel();
        let _ = timeout(GOODBYE_TIME, self.ports.join_all()).await;
    }
}
