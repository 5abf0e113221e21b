//! Arrow Flight: requests in, framed record batches out. `docs/protocol.md` describes the wire.

mod actions;
mod catalog;
mod epoch;
mod error;
mod framing;
pub mod proto;
mod raw_body;
mod schema;
mod service;
mod stream;
mod ticket;

use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;

pub use actions::describe;
pub use catalog::Catalog;
pub use error::RequestError;
use raw_body::WithRawBodies;
use service::Handlers;
pub use ticket::plan;

use crate::pipeline::Pipeline;

/// Room for a ticket of several million seeds. gRPC's usual 4 MiB holds half a million.
pub const MAX_REQUEST_BYTES: usize = 128 << 20;

pub type FlightServer = WithRawBodies<FlightServiceServer<Handlers>>;

pub fn server(catalog: Catalog, pipeline: Arc<Pipeline>) -> FlightServer {
    let handlers = Handlers {
        catalog: Arc::new(catalog),
        pipeline,
    };
    WithRawBodies(FlightServiceServer::new(handlers).max_decoding_message_size(MAX_REQUEST_BYTES))
}

fn to_json(message: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("generated messages have only text keys")
}
