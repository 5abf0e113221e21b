//! Takes the calls of a shard's peers: each is a `DoAction` with one result, marked by a header.
//!
//! The messages are read and written here, since tonic's codec would copy the rows twice more.

use arrow_flight::Action;
use bytes::{Buf, Bytes};
use futures::stream;
use hopfeed_cluster::{Answering, PEER_HEADER};
use hopfeed_engine::pipeline::Pipeline;
use hopfeed_engine::{RequestError, plan};
use hopfeed_proto::framing::{PREFIX_BYTES, message_head};
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use tonic::Status;
use tonic::body::Body;

use crate::flight::{intake, status, trailers};

/// The field number of `Result.body`.
const RESULT_BODY: u32 = 1;
/// A gRPC message has 32 bits for its length, and the field needs a few bytes of that.
const MOST_BYTES: u64 = u32::MAX as u64 - 16;

pub(crate) async fn answer(
    answering: &Answering,
    pipeline: &Pipeline,
    request: Request<Body>,
    is_draining: bool,
) -> Result<Response<Body>, Status> {
    Answering::check_version(request.headers()[PEER_HEADER].as_bytes()).map_err(status)?;
    let account = pipeline.open_for_peer().map_err(status)?;
    let body = intake::counted(request.into_body(), account.clone(), pipeline, MOST_BYTES);
    let action = only_message(body.collect().await?.aggregate()).map_err(status)?;
    let answer = answering
        .answer(&action.r#type, &action.body, &account, is_draining)
        .await;
    respond(answer.map_err(status)?)
}

/// A body that arrived in one frame is not copied.
fn only_message(mut bytes: impl Buf) -> Result<Action, RequestError> {
    let is_whole = bytes.remaining() >= PREFIX_BYTES
        && bytes.get_u8() == 0
        && bytes.get_u32() as usize == bytes.remaining();
    let decoded = is_whole.then(|| Action::decode(bytes).ok()).flatten();
    decoded.ok_or_else(|| RequestError::invalid("this is not one message"))
}

fn respond(answer: Bytes) -> Result<Response<Body>, Status> {
    let remedy = "lower the batch size or the fan-out";
    plan::at_most(
        "bytes between two shards",
        answer.len() as u64,
        MOST_BYTES,
        remedy,
    )
    .map_err(status)?;
    let parts = [
        message_head(&[], (RESULT_BODY, answer.len())).into(),
        answer,
    ];
    let frames = parts
        .into_iter()
        .filter(|part| !part.is_empty())
        .map(Frame::data)
        .map(Ok);
    let body = StreamBody::new(stream::iter(frames.chain([trailers(Status::ok(""))])));
    let response = Response::builder().header(CONTENT_TYPE, "application/grpc");
    Ok(response.body(Body::new(body)).expect("the header is valid"))
}
