//! Lets a tonic handler supply the bytes of its response itself.
//!
//! tonic's codec copies every message, while an HTTP body forwards `Bytes` untouched. A handler
//! puts a [`RawBody`] into its response's extensions, and [`WithRawBodies`] swaps it in. The
//! request still takes the generated path, with its size limit.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::TryFutureExt;
use futures::future::MapOk;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;

type Response = http::Response<Body>;

/// Extensions have to be `Clone` and `Sync`, and a body is neither.
#[derive(Clone)]
pub(super) struct RawBody(Arc<Mutex<Body>>);

impl RawBody {
    pub fn new(body: Body) -> Self {
        Self(Arc::new(Mutex::new(body)))
    }
}

#[derive(Clone, Debug)]
pub struct WithRawBodies<S>(pub(super) S);

impl<S: NamedService> NamedService for WithRawBodies<S> {
    const NAME: &'static str = S::NAME;
}

impl<R, S: Service<R, Response = Response>> Service<R> for WithRawBodies<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = MapOk<S::Future, fn(Response) -> Response>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: R) -> Self::Future {
        self.0.call(request).map_ok(|mut response| {
            if let Some(RawBody(body)) = response.extensions_mut().remove() {
                *response.body_mut() = std::mem::take(&mut body.lock().expect("locked only here"));
            }
            response
        })
    }
}
