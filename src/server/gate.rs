//! Every request passes here: access is checked, a Flight call is admitted, and each is routed.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};

use arrow_flight::flight_service_server::FlightServiceServer;
use futures::FutureExt;
use hopfeed_cluster::{Answering, PEER_HEADER};
use hopfeed_engine::RequestError;
use hopfeed_engine::metrics::Unavailable;
use hopfeed_engine::pipeline::Pipeline;
use hopfeed_proto::{Reason, Refusal};
use hopfeed_store::locked;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, Response, StatusCode};
use tokio::runtime::Handle;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::SERVICE_NAME as HEALTH;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;
use tracing::Instrument;

use super::call::{self, Call};
use super::connections::{Caller, Port};
use super::{Access, admin, peers};
use crate::flight::{Flight, status};

pub(super) const FLIGHT: &str = FlightServiceServer::<()>::NAME;
/// The health of the process, whatever it is doing. It fails where only a restart can help.
const LIVENESS: &str = "liveness";

/// The Flight service, or why there is none.
pub(super) type Phase = Result<Arc<Flight>, Unavailable>;

#[derive(Debug)]
pub(super) struct Gate {
    pub access: Access,
    pub pipeline: Arc<Pipeline>,
    pub streams: Handle,
    /// It is set once a shard's stores are open.
    pub answering: OnceLock<Answering>,
    phase: Mutex<Phase>,
    health: HealthReporter,
    /// The gRPC services but Flight. They answer in every phase, and under any load.
    others: Routes,
}

pub(super) fn service_of<B>(request: &Request<B>) -> Option<&str> {
    request.uri().path().split('/').nth(1)
}

impl Gate {
    pub async fn starting(access: Access, pipeline: Arc<Pipeline>, streams: Handle) -> Arc<Self> {
        call::start_counters(&pipeline.metrics);
        let (health, health_service) = tonic_health::server::health_reporter();
        (health.set_service_status(LIVENESS, ServingStatus::Serving)).await;
        let gate = Self {
            others: admin::services(pipeline.clone())
                .add_service(health_service)
                .prepare(),
            access,
            pipeline,
            streams,
            answering: OnceLock::new(),
            phase: Mutex::new(Err(Unavailable::Starting)),
            health,
        };
        gate.enter(gate.phase()).await;
        Arc::new(gate)
    }

    /// A server that is broken or damaged stays so, and one that drains never serves again.
    pub async fn enter(&self, phase: Phase) {
        {
            let mut current = locked(&self.phase);
            match (&*current, phase) {
                (Err(Unavailable::Broken(_) | Unavailable::Damaged(_)), _) => {}
                (
                    Err(Unavailable::Draining),
                    Ok(_) | Err(Unavailable::Peer(_) | Unavailable::Starting),
                ) => {}
                (_, phase) => *current = phase,
            }
            self.pipeline.metrics.serving.set(current.is_ok().into());
        }
        for service in ["", FLIGHT] {
            let status = match self.phase() {
                Ok(_) => ServingStatus::Serving,
                Err(_) => ServingStatus::NotServing,
            };
            self.health.set_service_status(service, status).await;
        }
    }

    /// Runs a task that the server cannot do without, and shows its death in health.
    pub async fn supervise(self: Arc<Self>, name: &'static str, task: impl Future<Output = ()>) {
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            let why = Unavailable::Broken(name);
            tracing::error!("{why}");
            self.enter(Err(why)).await;
            (self
                .health
                .set_service_status(LIVENESS, ServingStatus::NotServing))
            .await;
        }
    }

    fn phase(&self) -> Phase {
        locked(&self.phase).clone()
    }

    pub async fn answer(
        self: Arc<Self>,
        port: Port,
        caller: Caller,
        request: Request<Body>,
    ) -> Response<Body> {
        if let Port::Http = port {
            return self.page(&caller, &request);
        }
        let mut call = Call::new(&request, &caller, self.pipeline.metrics.clone());
        let span = call.span.clone();
        let routed = self
            .route(&mut call, &caller, request)
            .instrument(span)
            .await;
        call.respond(routed.unwrap_or_else(|error| status(error).into_http()))
    }

    async fn route(
        &self,
        call: &mut Call,
        caller: &Caller,
        request: Request<Body>,
    ) -> Result<Response<Body>, RequestError> {
        let service = service_of(&request);
        if service != Some(HEALTH) {
            self.access.check(caller, request.headers())?;
        }
        if service != Some(FLIGHT) {
            let Ok(response) = self.others.clone().oneshot(request).await;
            return Ok(response);
        }
        if request.headers().contains_key(PEER_HEADER) {
            return self.answer_peer(request).await;
        }
        let flight = (self.phase()).map_err(|why| self.pipeline.metrics.counted(why))?;
        let account = call.account.insert(self.pipeline.open(&call.client)?);
        Ok(flight.call(request, account.clone()).await)
    }

    async fn answer_peer(&self, request: Request<Body>) -> Result<Response<Body>, RequestError> {
        if !self.pipeline.settings.has_peers() {
            let problem = "this server is no shard of several; start it with --shard and --peers";
            return Err(Refusal::new(Reason::NotPeer, problem).into());
        }
        let answering = self.answering.get().ok_or(Unavailable::Starting)?;
        let is_draining = matches!(self.phase(), Err(Unavailable::Draining));
        let response = peers::answer(answering, &self.pipeline, request, is_draining).await;
        Ok(response.unwrap_or_else(Status::into_http))
    }

    fn page(&self, caller: &Caller, request: &Request<Body>) -> Response<Body> {
        let page =
            Response::builder().header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
        let (page, text) = match request.uri().path() {
            "/healthz" => match self.phase() {
                Ok(_) => (page, "serving\n".into()),
                Err(why) => (
                    page.status(StatusCode::SERVICE_UNAVAILABLE),
                    format!("{why}\n"),
                ),
            },
            "/metrics" => match self.access.check(caller, request.headers()) {
                Ok(()) => (page, admin::current(&self.pipeline).text()),
                Err(why) => {
                    let page = page.status(StatusCode::UNAUTHORIZED);
                    (page.header(WWW_AUTHENTICATE, "Bearer"), format!("{why}\n"))
                }
            },
            _ => (
                page.status(StatusCode::NOT_FOUND),
                "there are /metrics and /healthz\n".into(),
            ),
        };
        page.body(Body::new(text)).expect("the headers are valid")
    }
}
