//! The Rust client against real servers: its two backends, and the replicas behind a name.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use futures::FutureExt;
use hopfeed_client::{
    Access, CallOptions, Client, Error, Finishing, Kind, Location, Route, Settings,
};
use hopfeed_engine::pipeline::Pipeline;
use hopfeed_engine::{Catalog, Engine};
use hopfeed_proto::{Reason, Request};
use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

use crate::combinations::random_request;
use crate::graphs::{self, Random, star};
use crate::saved::{Array, Graph};
use crate::serving::{Received, Served, eventually, settings};

pub fn typed(request: &Value) -> Request {
    serde_json::from_value(request.clone()).unwrap()
}

/// Its limits only keep a failing test from hanging.
pub fn patient(expects_restart: bool) -> Settings {
    let minute = Duration::from_secs(60);
    Settings {
        expects_restart,
        ..Settings::new(minute, minute, "test".into())
    }
}

pub fn remote(uris: &str, settings: Settings) -> Client {
    let locations = Location::parse_all(&uris.replace("http", "grpc")).unwrap();
    Client::remote(locations, Access::default(), settings)
}

/// In the form in which the stock client's replies are compared.
pub fn get(runtime: &Runtime, client: &Client, request: &Value) -> Result<Received, Error> {
    finished(runtime, client, request, Finishing::Nothing)
}

pub fn finished(
    runtime: &Runtime,
    client: &Client,
    request: &Value,
    finishing: Finishing,
) -> Result<Received, Error> {
    let route = Arc::new(Route {
        finishing,
        ..Route::default()
    });
    let (request, options) = (typed(request), CallOptions::awaited());
    let batch = runtime.block_on(client.get(&request, &route, Default::default(), &options))?;
    let tensors = batch.tensors.into_iter().map(|tensor| {
        let name = format!("{}/{}", tensor.field.owner, tensor.field.name);
        (name, (tensor.shape, tensor.values.to_vec()))
    });
    Ok(Received {
        header: batch.header,
        tensors: tensors.collect(),
    })
}

/// A server, a client of it, and a client of an engine of its own.
fn both_backends(graph: &Graph, chunk_bytes: usize) -> (Served, [Client; 2]) {
    let served = Served::store(graph.to_store(2), settings(2, chunk_bytes));
    let catalog = Catalog::of([("g", graph.to_store(1))]);
    let engine = Engine::new(catalog.into(), Pipeline::new(settings(2, 1 << 20)).unwrap());
    let embedded =
        (served.runtime).block_on(async { Client::embedded("g".into(), engine, patient(false)) });
    let clients = [remote(&served.uri, patient(false)), embedded];
    (served, clients)
}

#[test]
fn both_backends_give_the_bytes_that_a_stock_client_gets() {
    for case in 0..8 {
        let random = &mut Random::new(case);
        let mut graph = graphs::random_of_sizes(random, &[2, 30, 300], &[0, 300, 1_500]);
        graphs::add_reverse(&mut graph, random);
        let graph = graphs::with_rule_columns(graph, random);
        let (served, clients) = both_backends(&graph, random.choose(&[1_000, 10_000, 1 << 20]));
        for _ in 0..15 {
            let request = random_request(&graph, random).ticket(&graph);
            let expected = served.get(&request).unwrap();
            for client in &clients {
                assert!(
                    get(&served.runtime, client, &request).unwrap() == expected,
                    "{request}"
                );
            }
        }
    }
}

#[test]
fn a_trainers_own_thread_can_drop_a_call_that_waits_for_an_index() {
    let runtime = Runtime::new().unwrap();
    let pipeline = Pipeline::new(settings(1, 1 << 20)).unwrap();
    let (release, released) = mpsc::channel();
    let mut call = Box::pin(pipeline.with_state(move |_| released.recv()));
    assert!(runtime.block_on(async { call.as_mut().now_or_never().is_none() }));
    drop(call);
    release.send(()).unwrap();
}

#[test]
fn large_batches_are_the_same_and_are_finished_alike() {
    const NODES: u32 = 30_001;
    let mut graph = star(NODES - 1);
    let values = Vec::from_iter((0..NODES * 33).map(|at| (at % 1_001) as f32 - 500.0));
    let column = Array::new(Dtype::Float32, &[NODES.into(), 33], &values);
    graph.node_types[0].columns.push(("f".into(), column));
    let (served, clients) = both_backends(&graph, 300_000);
    // The ticket is larger than a window of HTTP/2.
    let seeds = json!({"ids": Vec::from_iter((0..200_000).map(|at| at % 2 + 1).chain([0]))});
    for dtype in ["", "int8", "bfloat16"] {
        let mut request = json!({"sample": {"seeds": seeds, "fanout": [-1]}});
        if !dtype.is_empty() {
            request["sample"]["seeds"] = json!({"ids": [0]});
            request["sample"]["transfer_dtypes"] = json!({"f": dtype});
        }
        let (sent, runtime) = (served.get(&request).unwrap(), &served.runtime);
        let [whole, embedded] = clients.each_ref().map(|client| {
            assert!(get(runtime, client, &request).unwrap() == sent, "{dtype}");
            finished(runtime, client, &request, Finishing::Everything).unwrap()
        });
        assert!(whole == embedded, "{dtype}");
        let nodes = whole.get::<i64>("node/n_id");
        assert!(
            sent.get::<u32>("node/n_id")
                .into_iter()
                .map(i64::from)
                .eq(nodes.clone())
        );
        let exact = nodes
            .iter()
            .flat_map(|&node| &values[node as usize * 33..][..33]);
        let (rows, most) = (
            whole.get::<f32>("node/f"),
            if dtype.is_empty() { 0.0 } else { 2.0 },
        );
        assert_eq!(rows.len(), nodes.len() * 33);
        assert!(
            exact
                .zip(rows)
                .all(|(exact, got)| (exact - got).abs() <= most),
            "{dtype}"
        );
    }
}

#[test]
fn both_backends_refuse_in_the_same_words_and_go_on() {
    let (served, clients) = both_backends(&star(9), 64);
    let empty = json!({"read": {"node_column": "x", "range": {"start": 0, "stop": 0}}});
    for (request, reason) in [
        (
            json!({"sample": {"seeds": {"ids": [10]}}}),
            Reason::OutOfRange,
        ),
        (
            json!({"sample": {"seeds": {"split": "naïve 100%"}}}),
            Reason::UnknownName,
        ),
        (
            json!({"graph": "other", "read": {"ids": [0]}}),
            Reason::UnknownGraph,
        ),
        (json!({}), Reason::InvalidRequest),
    ] {
        let [remote, embedded] = clients.each_ref().map(|client| {
            let error = get(&served.runtime, client, &request).unwrap_err();
            assert_eq!(
                get(&served.runtime, client, &empty).unwrap(),
                served.get(&empty).unwrap()
            );
            (error.kind, error.subject, error.message)
        });
        assert_eq!((remote.0, &remote), (Kind::Refused(reason), &embedded));
    }
}

/// What a name resolves to. Without any address, the lookup fails.
#[derive(Clone, Default)]
struct Dns(Arc<Mutex<Vec<SocketAddr>>>);

impl Dns {
    fn set(&self, addresses: &[SocketAddr]) {
        *self.0.lock().unwrap() = addresses.into();
    }

    fn client(&self, expects_restart: bool) -> Client {
        let dns = self.clone();
        let resolver = Arc::new(move |host: &str, port| {
            assert_eq!((host, port), ("feed.test", 8815));
            let found = Some(dns.0.lock().unwrap().clone()).filter(|all| !all.is_empty());
            found.ok_or_else(|| io::Error::other("no such name"))
        });
        remote(
            "feed.test",
            Settings {
                resolver,
                ..patient(expects_restart)
            },
        )
    }
}

fn address(served: &Served) -> SocketAddr {
    served.uri.trim_start_matches("http://").parse().unwrap()
}

/// It keeps its port from others, and nothing listens there.
fn vacant() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

fn sample() -> Value {
    json!({"sample": {"seeds": {"ids": [0]}, "fanout": [3]}})
}

#[test]
fn a_name_is_followed_as_its_addresses_come_and_go() {
    let (runtime, dns, (_port, absent)) = (Runtime::new().unwrap(), Dns::default(), vacant());
    let [first, second, third] = [0; 3].map(|_| Served::graph(&star(9)));
    let (expected, client) = (third.get(&sample()).unwrap(), dns.client(true));
    let ask = || assert_eq!(get(&runtime, &client, &sample()).unwrap(), expected);

    dns.set(&[absent, address(&first), address(&second), address(&first)]);
    eventually(|| {
        ask();
        [&first, &second]
            .iter()
            .all(|of| of.metric("batches_total", "g") >= 3.0)
    });
    assert_eq!(runtime.block_on(client.each_replica()).len(), 3);

    // While the name cannot be resolved, it keeps its addresses.
    dns.set(&[]);
    assert_eq!(runtime.block_on(client.each_replica()).len(), 3);
    drop(first);
    (0..5).for_each(|_| ask());

    drop(second);
    dns.set(&[address(&third)]);
    ask();
    assert_eq!(runtime.block_on(client.each_replica()).len(), 1);
}

#[test]
fn a_name_without_a_server_is_waited_for_only_if_one_may_come() {
    let (runtime, dns, (_port, absent)) = (Runtime::new().unwrap(), Dns::default(), vacant());
    for (addresses, cause) in [(&[absent][..], "cannot connect"), (&[], "no such name")] {
        dns.set(addresses);
        let Error { kind, message, .. } = get(&runtime, &dns.client(false), &sample()).unwrap_err();
        assert_eq!(kind, Kind::Unavailable);
        assert!(
            message.contains("no server answers") && message.contains(cause),
            "{message}"
        );
    }
    let (served, client) = (Served::graph(&star(9)), dns.client(true));
    assert!(runtime.block_on(client.each_replica()).is_empty());
    dns.set(&[address(&served)]);
    assert_eq!(
        get(&runtime, &client, &sample()).unwrap(),
        served.get(&sample()).unwrap()
    );
}

#[test]
fn a_batch_over_one_replicas_limit_is_served_by_another() {
    let mut strict = settings(1, 1 << 20);
    strict.max_batch_edges = 2;
    let (small, large) = (
        Served::store(star(9).to_store(1), strict),
        Served::graph(&star(9)),
    );
    let both = remote(&format!("{},{}", small.uri, large.uri), patient(true));
    for _ in 0..4 {
        assert_eq!(
            get(&large.runtime, &both, &sample()).unwrap(),
            large.get(&sample()).unwrap()
        );
    }
    let refusal = get(
        &large.runtime,
        &remote(&small.uri, patient(true)),
        &sample(),
    );
    assert_eq!(refusal.unwrap_err().kind, Kind::Refused(Reason::OverLimit));
}
