//! The Flight service. Each method hands its request to the file that knows about it.

use std::sync::Arc;
use std::time::Instant;

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaAsIpc, SchemaResult, Ticket,
};
use arrow_ipc::writer::IpcWriteOptions;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use hopfeed_engine::pipeline::Account;
use hopfeed_engine::{Engine, Quoted, RequestError};
use hopfeed_proto::{self as proto, Encoded, Reason, Refusal, headers, to_json};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};

use super::chunking::{ChunkSize, Chunkings};
use super::delivery::ChunkSink;
use super::intake::hold_parsed;
use super::stream::reply_body;
use super::{RawBody, epoch, exchange, put, status};

type Handled<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Debug)]
pub struct Handlers {
    pub(super) engine: Engine,
    pub(super) chunkings: Arc<Chunkings>,
    /// Those of its group, if it refers clients to them.
    pub(super) shards: Option<Arc<[proto::Shard]>>,
}

impl Handlers {
    async fn reply(
        &self,
        request: proto::Request,
        metadata: &MetadataMap,
        account: Account,
    ) -> Handled<Items<FlightData>> {
        let size = match metadata.get(headers::CHUNKS) {
            Some(size) if size == "any" => ChunkSize::Any,
            Some(size) if size == "large" => ChunkSize::Large,
            _ => ChunkSize::Usual,
        };
        let forms = (metadata.get(headers::FORMS)).and_then(|of| of.to_str().ok());
        let has_form = |form| forms.is_some_and(|all| all.split(',').any(|own| own.trim() == form));
        let (packs, refers) = (has_form(headers::PACKED), has_form(headers::REFERRED));

        let job = self.engine.plan(request, &account).await.map_err(status)?;
        let sink = ChunkSink {
            chunkings: self.chunkings.clone(),
            size,
            packs,
            shards: self.shards.clone().filter(|_| refers),
            graph_name: job.graph_name.clone(),
        };
        let body = reply_body(self.engine.pipeline.clone(), job, account, sink);
        // Should the swap ever not happen, the call fails rather than ends short.
        let unswapped = status(Refusal::new(
            Reason::ServerBug,
            "the reply's body was not attached",
        ));
        let mut response = Response::new(stream::iter([Err(unswapped)]).boxed());
        response
            .extensions_mut()
            .insert(RawBody(Arc::new(body.into())));
        Ok(response)
    }

    /// A small request is parsed in less time than a hand-over to another thread takes.
    async fn parse<T: Send + 'static>(
        &self,
        request: Bytes,
        account: &Account,
        parse: impl FnOnce(&Bytes) -> Result<T, RequestError> + Send + 'static,
    ) -> Result<T, Status> {
        if request.len() as u64 <= Account::FREE_BYTES {
            return parse(&request).map_err(status);
        }
        let parsing = self.engine.with_state(account, move |_, _, account| {
            hold_parsed(account, &request, 1)?;
            parse(&request)
        });
        parsing.await.map_err(status)
    }
}

fn parse_action(name: &str, body: &Bytes) -> Result<proto::Action, RequestError> {
    const NO_FIELDS: Bytes = Bytes::from_static(b"{}");
    let body = if name == "describe" && body.is_empty() {
        NO_FIELDS
    } else {
        body.clone()
    };
    let unknown = || RequestError::Unknown {
        kind: "action",
        name: name.into(),
        known: proto::Action::ALL
            .iter()
            .map(|action| Quoted::from(action.0))
            .collect(),
    };
    Ok(proto::Action::decode(name, &body).ok_or_else(unknown)??)
}

fn account_of<T>(request: &Request<T>) -> Account {
    let account = request.extensions().get::<Account>();
    account.expect("every call is admitted first").clone()
}

fn items<T: Send + 'static>(all: Vec<T>) -> Handled<Items<T>> {
    Ok(Response::new(stream::iter(all).map(Ok).boxed()))
}

fn not_offered<T>(method: &str) -> Handled<T> {
    let problem = format!("hopfeed has no {method}; ask for batches with DoGet");
    Err(status(Refusal::new(Reason::Unimplemented, problem)))
}

#[tonic::async_trait]
impl FlightService for Handlers {
    type HandshakeStream = Items<HandshakeResponse>;
    type ListFlightsStream = Items<FlightInfo>;
    type DoGetStream = Items<FlightData>;
    type DoPutStream = Items<PutResult>;
    type DoExchangeStream = Items<FlightData>;
    type DoActionStream = Items<arrow_flight::Result>;
    type ListActionsStream = Items<ActionType>;

    async fn do_get(&self, request: Request<Ticket>) -> Handled<Self::DoGetStream> {
        let (account, (headers, _, Ticket { ticket })) =
            (account_of(&request), request.into_parts());
        let request = self.parse(ticket, &account, |ticket| {
            Ok(proto::Request::decode(ticket)?)
        });
        self.reply(request.await?, &headers, account).await
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Handled<Self::DoPutStream> {
        let (arrived, account) = (Instant::now(), account_of(&request));
        let messages = put::receive(request.into_inner()).await?;
        let planning = self.engine.with_state(&account, move |_, of, account| {
            put::plan(of.tables, messages, arrived, account)
        });
        let write = planning.await.map_err(status)?;
        let written = self.engine.write(write).await.map_err(status)?;
        let app_metadata = to_json(&written).into();
        items(vec![PutResult { app_metadata }])
    }

    async fn list_flights(&self, request: Request<Criteria>) -> Handled<Self::ListFlightsStream> {
        let account = account_of(&request);
        let flights = self
            .engine
            .with_state(&account, move |catalog, state, account| {
                (catalog.0.keys())
                    .map(|name| FlightDescriptor::new_path(vec![name.clone()]))
                    .map(|descriptor| epoch::flight_info(catalog, state, descriptor, account))
                    .collect()
            });
        items(flights.await.map_err(status)?)
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Handled<FlightInfo> {
        let (account, descriptor) = (account_of(&request), request.into_inner());
        let info = self
            .engine
            .with_state(&account, move |catalog, state, account| {
                epoch::flight_info(catalog, state, descriptor, account)
            });
        Ok(Response::new(info.await.map_err(status)?))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Handled<SchemaResult> {
        let (account, descriptor) = (account_of(&request), request.into_inner());
        let result = self
            .engine
            .with_state(&account, move |catalog, state, account| {
                let schema = epoch::schema_of(catalog, state, &descriptor, account)?;
                Ok(SchemaAsIpc::new(&schema, &IpcWriteOptions::default())
                    .try_into()
                    .map_err(epoch::unencodable)?)
            });
        Ok(Response::new(result.await.map_err(status)?))
    }

    async fn do_action(&self, request: Request<Action>) -> Handled<Self::DoActionStream> {
        let account = account_of(&request);
        let Action { r#type, body } = request.into_inner();
        let action = self.parse(body, &account, move |body| parse_action(&r#type, body));
        let answer = self
            .engine
            .act(action.await?, &account)
            .await
            .map_err(status)?;
        items(vec![arrow_flight::Result::new(answer)])
    }

    async fn list_actions(&self, _: Request<Empty>) -> Handled<Self::ListActionsStream> {
        let listed = proto::Action::ALL
            .iter()
            .map(|&(name, description)| ActionType {
                r#type: name.into(),
                description: description.into(),
            });
        items(listed.collect())
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Handled<Self::HandshakeStream> {
        not_offered("Handshake")
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Handled<PollInfo> {
        not_offered("PollFlightInfo")
    }

    async fn do_exchange(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Handled<Self::DoExchangeStream> {
        let (account, (headers, _, stream)) = (account_of(&request), request.into_parts());
        let messages = put::receive(stream).await?;
        let request = self.parse(
            exchange::command(&messages).map_err(status)?,
            &account,
            move |command| {
                let mut request = proto::Request::decode(command)?;
                exchange::fill_in(&mut request, &messages).map(|()| request)
            },
        );
        self.reply(request.await?, &headers, account).await
    }
}
