//! Listens, and serves Flight and the standard gRPC health service until told to stop.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tonic::transport::server::TcpIncoming;
use tonic_health::ServingStatus;

use crate::flight::{self, Catalog, FlightServer};
use crate::pipeline::{Pipeline, Settings};

/// How long streams in progress get to finish at shutdown. One that nobody reads never would.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// TCP's own probes find a trainer whose machine is gone. HTTP/2 pings would also cut off one
/// that is only paused in a debugger.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("cannot listen on {address:?}: {cause}; choose another HOST:PORT with --listen")]
    Listen { address: String, cause: io::Error },

    #[error("cannot start the workers: {0}; lower --threads")]
    Workers(#[from] rayon::ThreadPoolBuildError),

    #[error("the server failed: {0}")]
    Transport(#[from] tonic::transport::Error),
}

#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    flight: FlightServer,
}

impl Server {
    /// Port 0 takes any free port.
    pub async fn bind(
        address: &str,
        catalog: Catalog,
        settings: Settings,
    ) -> Result<Self, ServerError> {
        let failed = |cause| ServerError::Listen {
            address: address.into(),
            cause,
        };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: listener.local_addr().map_err(failed)?,
            listener,
            flight: flight::server(catalog, Pipeline::new(settings)?),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<(), ServerError> {
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<FlightServer>().await;
        let incoming = TcpIncoming::from(self.listener)
            .with_nodelay(Some(true))
            .with_keepalive(Some(KEEPALIVE_IDLE));

        let (drain, draining) = oneshot::channel();
        let serving = tonic::transport::Server::builder()
            .add_service(health_service)
            .add_service(self.flight)
            .serve_with_incoming_shutdown(incoming, async {
                let _ = draining.await;
            });
        let stopping = async {
            stop.await;
            (health.set_service_status("", ServingStatus::NotServing)).await;
            health.set_not_serving::<FlightServer>().await;
            let _ = drain.send(());
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            served = serving => Ok(served?),
            () = stopping => Ok(()),
        }
    }
}
