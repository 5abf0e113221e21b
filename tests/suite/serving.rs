//! A real server on a free port, and a stock Flight client that puts its replies together.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use arrow_array::cast::AsArray;
use arrow_flight::decode::{DecodedPayload, FlightDataDecoder};
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{Action, FlightDescriptor, FlightInfo, Ticket};
use futures::{StreamExt, TryStreamExt, stream};
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::Settings;
use hopfeed_proto as proto;
use hopfeed_server::{Access, Server, admin_proto};
use hopfeed_store::Store;
use prost::Message;
use serde_json::Value;
use tokio::runtime::Runtime;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Channel;
use tower::ServiceExt;

use crate::saved::Graph;

pub type Client = FlightServiceClient<Channel>;

/// Dropping it stops the server.
pub struct Served {
    pub client: Client,
    channel: Channel,
    pub server: Server,
    pub runtime: Runtime,
    pub uri: String,
}

/// Tensors are keyed by `TYPE/NAME`.
#[derive(Debug, Default, PartialEq)]
pub struct Received {
    pub header: proto::Header,
    pub tensors: BTreeMap<String, (Vec<u64>, Vec<u8>)>,
}

impl Received {
    pub fn get<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        let values = self.tensors[name].1.chunks_exact(size_of::<T>());
        values.map(bytemuck::pod_read_unaligned).collect()
    }

    pub fn shape(&self, name: &str) -> &[u64] {
        &self.tensors[name].0
    }
}

pub fn settings(threads: usize, chunk_bytes: usize) -> Settings {
    Settings {
        threads: threads.try_into().unwrap(),
        chunk_bytes,
        ..Settings::default()
    }
}

impl Served {
    pub fn graph(graph: &Graph) -> Self {
        Self::store(graph.to_store(1), Settings::default())
    }

    pub fn store(store: Store, settings: Settings) -> Self {
        Self::catalog(Catalog::of([("g", store)]), settings)
    }

    pub fn catalog(catalog: Catalog, settings: Settings) -> Self {
        let served = Self::starting(settings);
        served.runtime.block_on(served.server.serve(catalog));
        served
    }

    /// It listens, and has no graphs yet.
    pub fn starting(settings: Settings) -> Self {
        let runtime = Runtime::new().unwrap();
        let mut server = (runtime.block_on(Server::new(
            settings,
            Access::default(),
            runtime.handle().clone(),
        )))
        .unwrap();
        let address = runtime.block_on(server.listen_for_grpc("127.0.0.1:0"));
        let uri = format!("http://{}", address.unwrap());
        let channel = connect(&runtime, &uri);
        Self {
            client: client_on(channel.clone()),
            channel,
            server,
            runtime,
            uri,
        }
    }

    /// A client with a TCP connection of its own.
    pub fn another_client(&self) -> Client {
        client_on(connect(&self.runtime, &self.uri))
    }

    /// Of the series `hopfeed_NAME` whose only label has this value, if it has one.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let mut admin = admin_proto::admin_client::AdminClient::new(self.channel.clone());
        let reply = self
            .runtime
            .block_on(admin.metrics(admin_proto::MetricsRequest {}));
        let found = reply
            .unwrap()
            .into_inner()
            .samples
            .into_iter()
            .find(|sample| {
                sample.name == format!("hopfeed_{name}")
                    && sample.labels.values().all(|own| own == label)
            });
        found.and_then(|sample| sample.value).expect(name)
    }

    /// A `GetFlightInfo` whose reply has begun.
    pub fn info_unread(&self, request: &Value) -> http::Response<Body> {
        let descriptor = FlightDescriptor::new_cmd(request.to_string()).encode_to_vec();
        let message = [
            &[0],
            &(descriptor.len() as u32).to_be_bytes()[..],
            &descriptor,
        ]
        .concat();
        let body = Body::new(http_body_util::Full::new(bytes::Bytes::from(message)));
        let request = http::Request::post("/arrow.flight.protocol.FlightService/GetFlightInfo");
        let asking = connect(&self.runtime, &self.uri).oneshot(request.body(body).unwrap());
        self.runtime.block_on(asking).unwrap()
    }

    /// A `DoGet` whose body starts with these bytes and never goes on.
    pub fn get_unfinished(&self, start: &'static [u8]) -> Status {
        let start = Ok::<_, Status>(http_body::Frame::data(bytes::Bytes::from(start)));
        let body = http_body_util::StreamBody::new(stream::iter([start]).chain(stream::pending()));
        let request = http::Request::post("/arrow.flight.protocol.FlightService/DoGet");
        let asking = self
            .channel
            .clone()
            .oneshot(request.body(Body::new(body)).unwrap());
        Status::from_header_map(self.runtime.block_on(asking).unwrap().headers()).unwrap()
    }

    pub fn get(&self, request: &Value) -> Result<Received, Status> {
        self.get_raw(request.to_string().into_bytes())
    }

    pub fn get_raw(&self, ticket: Vec<u8>) -> Result<Received, Status> {
        self.runtime.block_on(receive(self.client.clone(), ticket))
    }

    pub fn info(&self, request: &Value) -> Result<FlightInfo, Status> {
        let (mut client, descriptor) = (
            self.client.clone(),
            FlightDescriptor::new_cmd(request.to_string()),
        );
        Ok(self
            .runtime
            .block_on(client.get_flight_info(descriptor))?
            .into_inner())
    }

    pub fn batches(&self, info: &FlightInfo) -> Vec<Received> {
        (info.endpoint.iter())
            .map(|endpoint| endpoint.ticket.clone().unwrap().ticket)
            .map(|ticket| self.get_raw(ticket.into()).unwrap())
            .collect()
    }

    pub fn act(&self, name: &str, body: &Value) -> Result<Value, Status> {
        self.runtime.block_on(async {
            let action = Action::new(name, body.to_string());
            let mut answers = self.client.clone().do_action(action).await?.into_inner();
            Ok(serde_json::from_slice(&answers.message().await?.unwrap().body).unwrap())
        })
    }
}

pub fn connect(runtime: &Runtime, uri: &str) -> Channel {
    let endpoint = Channel::from_shared(uri.to_owned()).unwrap();
    runtime.block_on(endpoint.connect()).unwrap()
}

/// The limit only keeps a failing test from hanging.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed().as_secs() < 60, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn client_on(channel: Channel) -> Client {
    FlightServiceClient::new(channel).max_decoding_message_size(usize::MAX)
}

/// Also asserts what the protocol promises about a stream that ends well.
pub async fn receive(mut client: Client, ticket: Vec<u8>) -> Result<Received, Status> {
    let stream = client.do_get(Ticket::new(ticket)).await?.into_inner();
    let mut messages = FlightDataDecoder::new(stream.map_err(FlightError::from));
    let (mut received, mut has_ended) = (Received::default(), false);
    let mut names = Vec::new();
    while let Some(message) = messages.try_next().await.map_err(Status::from)? {
        let DecodedPayload::RecordBatch(batch) = &message.payload else {
            continue;
        };
        let chunk: proto::Chunk = serde_json::from_slice(&message.inner.app_metadata).unwrap();
        assert!(!has_ended && chunk.header.is_some() == names.is_empty());
        has_ended = chunk.footer.is_some();
        if let Some(header) = chunk.header {
            assert_eq!(header.shapes.len(), batch.num_columns());
            for (field, shape) in batch.schema().fields().iter().zip(&header.shapes) {
                let about = field.metadata();
                let owner = about.get("node_type").or(about.get("edge_type")).unwrap();
                let name = format!("{owner}/{}", about.get("name").unwrap());
                (received.tensors).insert(name.clone(), (shape.dims.clone(), Vec::new()));
                names.push(name);
            }
            received.header = header;
        }
        for (index, column) in batch.columns().iter().enumerate() {
            let values = column.as_list::<i32>().values().to_data();
            let width = values.data_type().primitive_width().unwrap();
            let (shape, bytes) = received.tensors.get_mut(&names[index]).unwrap();
            match chunk
                .pieces
                .iter()
                .find(|piece| piece.tensor as usize == index)
            {
                Some(piece) => {
                    assert_eq!(piece.offset as usize * width, bytes.len());
                    let placed = &message.inner.data_body[piece.body_start as usize..];
                    let decoded = &values.buffers()[0][..values.len() * width];
                    assert!(placed[..piece.body_bytes as usize] == *decoded);
                }
                None => assert!(values.is_empty()),
            }
            bytes.extend_from_slice(&values.buffers()[0][..values.len() * width]);
            if has_ended {
                assert_eq!(bytes.len(), shape.iter().product::<u64>() as usize * width);
            }
        }
    }
    assert!(has_ended, "the status is OK, but there was no footer");
    Ok(received)
}
