//! Sends a reply that was made whole, such as an epoch's tickets, only as fast as it is read.
//!
//! HTTP/2 would take it all into its buffer at once. The call would then end, and give back the
//! memory that the reply still takes.

use bytes::Bytes;
use futures::{StreamExt, stream};
use hopfeed_engine::pipeline::{Account, Pipeline};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tonic::body::Body;

use super::stall::unless_stalled;
use super::{status, trailers};

const SLICE_BYTES: usize = 256 << 10;

pub(super) fn paced(body: Body, account: Account, pipeline: &Pipeline) -> Body {
    let frames = BodyStream::new(body).flat_map(|frame| match frame.map(Frame::into_data) {
        Ok(Ok(data)) => stream::iter(slices(data).map(Frame::data).map(Ok)).left_stream(),
        Ok(Err(trailers)) => stream::iter([Ok(trailers)]).right_stream(),
        Err(status) => stream::iter([Err(status)]).right_stream(),
    });
    let frames = unless_stalled(frames, (account, pipeline), |error| trailers(status(error)));
    Body::new(StreamBody::new(frames))
}

/// Copies, because a view that waits in a socket would keep the whole reply alive.
fn slices(data: Bytes) -> impl Iterator<Item = Bytes> {
    (0..data.len())
        .step_by(SLICE_BYTES)
        .map(move |at| Bytes::copy_from_slice(&data[at..data.len().min(at + SLICE_BYTES)]))
}
