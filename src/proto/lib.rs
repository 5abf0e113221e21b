//! Requests, replies and refusals, and how they travel. `docs/protocol.md` describes the wire.

mod action;
mod arrow_stream;
mod encoding;
mod field;
pub mod framing;
mod number;
pub mod packing;
mod refusal;

/// The types of `proto/`, with their proto3 JSON.
#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/hopfeed.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/hopfeed.v1.serde.rs"));
}

pub use action::Action;
pub use arrow_stream::read_stream;
pub use encoding::{Array, Encoded, Malformed, split_arrays, to_json};
pub use field::{Field, Quantized, arrow_schema, arrow_type};
pub use generated::*;
pub use refusal::{Code, REASON_TRAILER, Refusal, SUBJECT_TRAILER};

/// Room for a ticket of several million seeds. gRPC's usual 4 MiB holds half a million.
pub const MAX_REQUEST_BYTES: usize = 128 << 20;

/// The optional headers of a call.
pub mod headers {
    pub const CHUNKS: &str = "hopfeed-chunks";
    /// A list of the forms below, which the client can read beside the plain one.
    pub const FORMS: &str = "hopfeed-forms";
    pub const PACKED: &str = "packed";
    pub const REFERRED: &str = "referred";
    pub const CLIENT: &str = "hopfeed-client";
    pub const REQUEST_ID: &str = "x-request-id";
}
