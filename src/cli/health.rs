//! `hopfeed health`.

use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::{Outcome, remote};

/// Exit with 0 if a server is serving
#[derive(Debug, clap::Args)]
pub struct Health {
    /// grpc://HOST:PORT
    uri: String,
}

impl Health {
    pub fn run(self) -> Outcome {
        let status = remote::call(&self.uri, async |channel| {
            let request = HealthCheckRequest::default();
            let answer = HealthClient::new(channel).check(request).await?;
            Ok(answer.into_inner().status())
        })?;
        if status != ServingStatus::Serving {
            return Err(format!("{:?} is {}", self.uri, status.as_str_name()).into());
        }
        println!("{}", status.as_str_name());
        Ok(())
    }
}
