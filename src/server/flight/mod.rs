//! Arrow Flight: requests in, framed record batches out. `docs/protocol.md` describes the wire.

mod buffers;
mod chunking;
mod delivery;
mod epoch;
mod exchange;
pub mod intake;
mod paced;
mod parsed_size;
mod put;
mod service;
mod stall;
mod status;
mod stream;

use std::sync::{Arc, Mutex};

use arrow_flight::flight_service_server::FlightServiceServer;
pub use chunking::ChunkSize;
use chunking::Chunkings;
use hopfeed_engine::pipeline::{Account, Pipeline};
use hopfeed_engine::{Catalog, Engine};
use hopfeed_proto::{MAX_REQUEST_BYTES, Shard};
use http_body::Body as _;
use service::Handlers;
pub use status::{status, trailers};
use tonic::body::Body;
use tower::ServiceExt;

#[derive(Debug)]
pub struct Flight {
    service: FlightServiceServer<Handlers>,
    catalog: Arc<Catalog>,
    pipeline: Arc<Pipeline>,
}

/// The bytes of a response, which a handler puts among its extensions to be sent in its place.
///
/// tonic's codec copies every message, while an HTTP body forwards `Bytes` untouched. Extensions
/// have to be `Clone` and `Sync`, and a body is neither.
#[derive(Clone)]
struct RawBody(Arc<Mutex<Body>>);

impl Flight {
    /// It refers clients to the URIs of `shards`, if there are any.
    pub fn new(catalog: Arc<Catalog>, pipeline: Arc<Pipeline>, shards: &[Vec<String>]) -> Self {
        let shard = |uris: &Vec<String>| Shard { uris: uris.clone() };
        let handlers = Handlers {
            shards: (!shards.is_empty()).then(|| shards.iter().map(shard).collect()),
            chunkings: Arc::new(Chunkings::new(&pipeline.settings, pipeline.share_bytes())),
            engine: Engine::new(catalog.clone(), pipeline.clone()),
        };
        let service =
            FlightServiceServer::new(handlers).max_decoding_message_size(MAX_REQUEST_BYTES);
        Self {
            service,
            catalog,
            pipeline,
        }
    }

    pub async fn call(
        &self,
        request: http::Request<Body>,
        account: Account,
    ) -> http::Response<Body> {
        let mut request = request.map(|body| {
            intake::counted(
                body,
                account.clone(),
                &self.pipeline,
                MAX_REQUEST_BYTES as u64,
            )
        });
        request.extensions_mut().insert(account.clone());
        let Ok(mut response) = self.service.clone().oneshot(request).await;
        // All replies but a stream of rows have been made by now, refusals too.
        if let Err(damage) = self.catalog.require_whole().await {
            return status(damage).into_http();
        }
        if let Some(RawBody(body)) = response.extensions_mut().remove() {
            *response.body_mut() = std::mem::take(&mut body.lock().expect("locked only here"));
        } else if !response.body().is_end_stream() {
            response = response.map(|body| paced::paced(body, account, &self.pipeline));
        }
        response
    }
}
