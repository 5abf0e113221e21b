//! Accepts connections, and speaks HTTP on them.
//!
//! A port with TLS also takes plaintext, on which only health is answered: Kubernetes's gRPC probes
//! cannot do TLS, and any other client is told what it did wrong.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;

use super::gate::{FLIGHT, Gate, service_of};
use super::lane::Lane;
use super::local_user;

/// TCP's own probes find a trainer whose machine is gone. HTTP/2 pings would also cut off one
/// that is only paused in a debugger.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
/// The first byte of a TLS handshake, and of no HTTP request.
const TLS_RECORD: u8 = 0x16;

type Served = Result<(), Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Port {
    Grpc,
    Http,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub address: SocketAddr,
    pub is_encrypted: bool,
    /// One that the clients' authority has signed.
    pub has_certificate: bool,
    /// This is looked up only where the server asks for no credentials.
    pub is_trusted_user: bool,
}

struct Connection {
    gate: Arc<Gate>,
    port: Port,
    closing: CancellationToken,
}

/// Ends once `closing` is cancelled and the clients have hung up. Dropping it cuts them off.
pub(super) async fn serve(
    listener: TcpListener,
    port: Port,
    gate: Arc<Gate>,
    closing: CancellationToken,
) {
    let mut incoming = TcpIncoming::from(listener)
        .with_nodelay(Some(true))
        .with_keepalive(Some(KEEPALIVE_IDLE));
    let mut open = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            Some(accepted) = futures::StreamExt::next(&mut incoming) => accepted,
            Some(_) = open.join_next() => continue,
            () = closing.cancelled() => break,
        };
        match accepted {
            Ok(socket) => {
                let connection = Connection::new(gate.clone(), port, closing.clone());
                open.spawn(async move {
                    if let Err(error) = connection.serve(socket).await {
                        tracing::debug!(error = error.to_string(), "connection ended");
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(incoming);
    while open.join_next().await.is_some() {}
}

impl Connection {
    fn new(gate: Arc<Gate>, port: Port, closing: CancellationToken) -> Self {
        gate.pipeline.metrics.connections.inc();
        Self {
            gate,
            port,
            closing,
        }
    }

    async fn serve(&self, socket: TcpStream) -> Served {
        let mut caller = Caller {
            address: socket.peer_addr()?,
            is_encrypted: false,
            has_certificate: false,
            is_trusted_user: false,
        };
        let mut first = [0];
        timeout(HANDSHAKE_TIME, socket.peek(&mut first)).await??;
        if self.gate.access.is_unguarded() {
            // A failure ends the connection, since a client tries again after that and not after
            // a refusal.
            caller.is_trusted_user = local_user::is_trusted(caller.address, socket.local_addr()?)
                .await
                .inspect_err(|error| tracing::warn!(%error, "cannot tell who is calling"))?;
        }
        let lane = Lane::new(self.gate.streams.clone());
        let socket = lane.follow(socket);
        let Some(tls) = self.gate.access.tls().filter(|_| first == [TLS_RECORD]) else {
            return self.speak(socket, lane, caller).await;
        };
        let secured = timeout(HANDSHAKE_TIME, tls.accept(socket)).await?.inspect_err(|error| {
            tracing::info!(caller = %caller.address, error = error.to_string(), "TLS handshake failed");
        })?;
        caller.is_encrypted = true;
        caller.has_certificate = secured.get_ref().1.peer_certificates().is_some();
        self.speak(secured, lane, caller).await
    }

    async fn speak(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        lane: Lane,
        caller: Caller,
    ) -> Served {
        let (gate, port) = (self.gate.clone(), self.port);
        let lane_of_calls = lane.clone();
        let service = service_fn(move |request: http::Request<Incoming>| {
            if service_of(&request) == Some(FLIGHT) {
                lane_of_calls.move_to_streams();
            }
            (gate.clone().answer(port, caller, request.map(Body::new))).map(Ok::<_, Infallible>)
        });
        let mut builder = Builder::new(lane.clone());
        builder.http1().timer(TokioTimer::new());
        // Too many calls are refused with a status, not left to wait in the client.
        builder.http2().max_concurrent_streams(None);
        if matches!(port, Port::Grpc) {
            builder = builder.http2_only();
        }
        let closing = self.closing.clone();
        let speaking = async move {
            let mut speaking =
                std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
            if let Some(ended) = closing.run_until_cancelled(&mut speaking).await {
                return ended;
            }
            speaking.as_mut().graceful_shutdown();
            speaking.await
        };
        lane.run(speaking).await?
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.gate.pipeline.metrics.connections.dec();
    }
}
