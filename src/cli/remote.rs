//! One short call to a running server.

use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

use super::Outcome;

const DEADLINE: Duration = Duration::from_secs(10);

pub(super) fn call<T>(uri: &str, ask: impl AsyncFnOnce(Channel) -> Outcome<T>) -> Outcome<T> {
    let address = match uri.split_once("://") {
        None => uri,
        Some(("grpc" | "grpc+tcp", address)) => address,
        Some(_) => return Err(format!("{uri:?} is not of the form grpc://HOST:PORT").into()),
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| format!("{uri:?} is not of the form grpc://HOST:PORT"))?;
    let exchange = async {
        let channel = endpoint.connect().await.map_err(|_| {
            format!("no server is listening at {uri:?}; start one with `hopfeed serve`")
        })?;
        ask(channel).await
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime
        .block_on(async { tokio::time::timeout(DEADLINE, exchange).await })
        .map_err(|_| format!("{uri:?} did not answer in {DEADLINE:?}; check that it is running"))?
}
