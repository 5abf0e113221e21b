//! `hopfeed health`.

use std::env;
use std::io::{self, Write};
use std::net::SocketAddr;

use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::Outcome;
use super::remote::AccessFlags;

pub const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

/// Exit with 0 if a server is serving
#[derive(Debug, clap::Args)]
pub struct Health {
    /// grpc://HOST:PORT or grpc+tls://HOST:PORT [default: HOPFEED_LISTEN, or 127.0.0.1:8815]
    uri: Option<String>,
    #[command(flatten)]
    access: AccessFlags,
}

impl Health {
    pub fn run(mut self) -> Outcome {
        // Health needs no token, so none is given away.
        self.access.token_file = None;
        let uri = self.uri.unwrap_or_else(local_server);
        let answers = self
            .access
            .call(&uri, HEALTH_CHECK, HealthCheckRequest::default())?;
        let status = answers
            .first()
            .map_or(ServingStatus::Unknown, HealthCheckResponse::status);
        if status != ServingStatus::Serving {
            return Err(format!("{uri:?} is {}", status.as_str_name()).into());
        }
        Ok(writeln!(io::stdout(), "{}", status.as_str_name())?)
    }
}

/// Where `hopfeed serve` listens in this environment. Even with TLS, it answers this in plaintext.
fn local_server() -> String {
    let listen = env::var("HOPFEED_LISTEN").unwrap_or_default();
    match listen.parse::<SocketAddr>() {
        // `[::]` takes IPv4 too, and a container often has no `::1`.
        Ok(address) if address.ip().is_unspecified() => {
            format!("grpc://127.0.0.1:{}", address.port())
        }
        _ if listen.is_empty() => "grpc://127.0.0.1:8815".into(),
        _ => format!("grpc://{listen}"),
    }
}
