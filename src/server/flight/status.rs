//! The one place where an error becomes a gRPC status.

use bytes::Bytes;
use hopfeed_engine::RequestError;
use hopfeed_proto::{REASON_TRAILER, SUBJECT_TRAILER};
use http::HeaderMap;
use http_body::Frame;
use tonic::Status;
use tonic::metadata::MetadataMap;

pub fn status(error: impl Into<RequestError>) -> Status {
    let (refusal, mut details) = (error.into().refusal(), MetadataMap::new());
    let (reason, subject) = (refusal.reason.as_str_name(), refusal.encoded_subject());
    for (name, text) in [(REASON_TRAILER, reason), (SUBJECT_TRAILER, &subject)] {
        if !text.is_empty() {
            details.insert(name, text.parse().expect("it is printable ASCII"));
        }
    }
    Status::with_metadata(
        refusal.reason.code().0.into(),
        refusal.status_message(),
        details,
    )
}

/// What ends a response.
pub fn trailers(status: Status) -> Result<Frame<Bytes>, Status> {
    let mut headers = HeaderMap::new();
    status
        .add_header(&mut headers)
        .map(|()| Frame::trailers(headers))
}
