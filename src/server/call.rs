//! The record of one gRPC call: its id and span, and how it ended.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use hopfeed_engine::metrics::{Metrics, start_at_zero};
use hopfeed_engine::pipeline::Account;
use hopfeed_proto::headers::{CLIENT, REQUEST_ID};
use http::{HeaderMap, HeaderValue};
use http_body::Frame;
use tonic::body::Body;
use tonic::{Code, Status};
use tracing::Span;

use super::connections::Caller;

/// Bounds the headers that name a call and a client.
const MOST_NAME_BYTES: usize = 64;
/// Any other counts as the last.
const METHODS: [&str; 13] = [
    "DoGet",
    "DoPut",
    "DoExchange",
    "DoAction",
    "GetFlightInfo",
    "GetSchema",
    "ListFlights",
    "ListActions",
    "Check",
    "Watch",
    "Metrics",
    "ServerReflectionInfo",
    "other",
];

pub(super) struct Call {
    pub span: Span,
    /// Whose share it counts against.
    pub client: String,
    pub account: Option<Account>,
    id: HeaderValue,
    metrics: Arc<Metrics>,
    started: Instant,
    /// Until it has ended, the one that it would have if the client left.
    status: Status,
}

fn code_name(code: Code) -> &'static str {
    hopfeed_proto::Code(code.into()).name()
}

pub(super) fn start_counters(metrics: &Metrics) {
    start_at_zero(&metrics.calls, METHODS);
    start_at_zero(&metrics.errors, (1..=16).map(Code::from).map(code_name));
}

impl Call {
    pub fn new(request: &http::Request<Body>, caller: &Caller, metrics: Arc<Metrics>) -> Self {
        let header = |name| {
            let text = request.headers().get(name)?.to_str().ok()?;
            Some(&text[..text.len().min(MOST_NAME_BYTES)]).filter(|text| !text.is_empty())
        };
        let fresh_id = || format!("{:016x}", RandomState::new().hash_one(()));
        let id = header(REQUEST_ID).map_or_else(fresh_id, String::from);
        let client = match header(CLIENT) {
            Some(name) => format!("{}/{name}", caller.address.ip()),
            None => caller.address.to_string(),
        };
        let asked = request.uri().path().rsplit('/').next();
        let method = METHODS.into_iter().find(|&known| Some(known) == asked);
        let method = method.unwrap_or(METHODS[METHODS.len() - 1]);
        metrics.calls.with_label_values(&[method]).inc();
        Self {
            // At this level, so that no filter leaves an error without its id.
            span: tracing::error_span!("call", request_id = id, method, client),
            client,
            account: None,
            id: id.try_into().expect("it was a header, or is hexadecimal"),
            metrics,
            started: Instant::now(),
            status: Status::cancelled("the client left"),
        }
    }

    /// The call lasts as long as the body.
    pub fn respond(mut self, mut response: http::Response<Body>) -> http::Response<Body> {
        response.headers_mut().insert(REQUEST_ID, self.id.clone());
        self.look_for_status(response.headers());
        response.map(|body| {
            Body::new(Observed {
                body: Some(body),
                call: self,
            })
        })
    }

    fn look_for_status(&mut self, headers: &HeaderMap) {
        if let Some(status) = Status::from_header_map(headers) {
            self.status = status;
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let _entered = self.span.enter();
        let (code, error) = (code_name(self.status.code()), self.status.message());
        let seconds = self.started.elapsed().as_secs_f64();
        match self.status.code() {
            Code::Ok => return tracing::debug!(seconds, "call ended"),
            // Both are routine, and come in floods.
            Code::Cancelled | Code::Unavailable => {
                tracing::debug!(code, error, seconds, "call ended")
            }
            Code::Internal | Code::DataLoss => tracing::error!(code, error, seconds, "call failed"),
            _ => tracing::info!(code, error, seconds, "call refused"),
        }
        self.metrics.errors.with_label_values(&[code]).inc();
    }
}

struct Observed {
    /// Until it is dropped, within the call's span.
    body: Option<Body>,
    call: Call,
}

impl http_body::Body for Observed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self {
            body: Some(body),
            call,
        } = self.get_mut()
        else {
            return Poll::Ready(None);
        };
        let frame = ready!(call.span.in_scope(|| Pin::new(body).poll_frame(context)));
        if let Some(trailers) = frame.iter().flatten().find_map(Frame::trailers_ref) {
            call.look_for_status(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        self.call.span.in_scope(|| self.body = None);
    }
}
