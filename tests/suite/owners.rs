//! A client of shards fetches rows from their owners, or has them relayed where it cannot.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use hopfeed_client::{Access, CallOptions, Client, Finishing, Location, Settings, Token};
use hopfeed_store::{Dtype, Topology};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::client::{finished, patient, remote, typed};
use crate::combinations::random_request;
use crate::graphs::{self, Random, star};
use crate::groups::Group;
use crate::saved::{Array, Graph};
use crate::serving::{Served, eventually, settings};
use crate::transfer::{sample, with_floats};

const SHARDS: [(Topology, u64); 3] = [(Topology::Own, 0), (Topology::Whole, 0), (Topology::Own, 0)];

/// Its shards call each other by a name, which a client may not be able to resolve.
fn group_of(graph: &Graph, chunk_bytes: usize) -> Group {
    let folder = TempDir::new().unwrap();
    graph.write(folder.path(), 5);
    Group::at(
        "localhost",
        folder.path(),
        &SHARDS,
        settings(1, chunk_bytes),
    )
}

fn relayed_bytes(group: &Group) -> f64 {
    (group
        .shards
        .iter()
        .map(|of| of.metric("peer_bytes_total", "rows")))
    .sum()
}

fn is_relayed(group: &Group, client: &Client, request: &Value) -> bool {
    let (request, route, options) = (typed(request), Arc::default(), CallOptions::awaited());
    let batch = client.get(&request, &route, Default::default(), &options);
    group.single.runtime.block_on(batch).unwrap().is_relayed
}

fn assert_as_single(group: &Group, client: &Client, request: &Value) {
    let (runtime, single) = (
        &group.single.runtime,
        remote(&group.single.uri, patient(false)),
    );
    let sent = finished(runtime, client, request, Finishing::Nothing).unwrap();
    assert!(sent == group.single.get(request).unwrap(), "{request}");
    let [own, expected] =
        [client, &single].map(|of| finished(runtime, of, request, Finishing::Everything));
    assert!(own.unwrap() == expected.unwrap(), "{request}");
}

fn large_sample() -> Value {
    sample(json!({"seeds": {"all": true, "batch_size": 300}}))
}

#[test]
fn any_batch_from_the_owners_is_a_single_servers() {
    let mut direct = 0;
    for case in 0..4 {
        let random = &mut Random::new(7_000 + case);
        let graph = graphs::random_of_sizes(random, &[30, 300, 2_000], &[300, 3_000]);
        let mut graph = graphs::with_rule_columns(graph, random);
        let mut floats = |name: &str, rows: u64, width: u64| {
            let values =
                Vec::from_iter((0..rows * width).map(|_| random.below(999) as f32 - 300.0));
            (
                name.to_owned(),
                Array::new(Dtype::Float32, &[rows, width], &values),
            )
        };
        for nodes in &mut graph.node_types {
            nodes.columns.push(floats("f", nodes.count.into(), 701));
        }
        for edges in &mut graph.edge_types {
            edges
                .columns
                .push(floats("g", edges.sources.len() as u64, 33));
        }
        let group = group_of(&graph, random.choose(&[5_000, 1 << 20]));
        let client = remote(&group.shards[case as usize % 3].uri, patient(false));
        for _ in 0..10 {
            let mut request = random_request(&graph, random).ticket(&graph);
            let fields = request["sample"].as_object_mut().unwrap();
            fields.retain(|name, _| !name.ends_with("_columns"));
            if let dtype @ ("float16" | "int8" | "int4") =
                random.choose(&["", "float16", "int8", "int4"])
            {
                fields.insert("transfer_dtypes".into(), json!({"f": dtype, "g": dtype}));
            }
            assert_as_single(&group, &client, &request);
            let before = relayed_bytes(&group);
            is_relayed(&group, &client, &request);
            let bytes: usize = (group.single.get(&request).unwrap().tensors.values())
                .map(|tensor| tensor.1.len())
                .sum();
            direct += usize::from(bytes > 200_000 && relayed_bytes(&group) - before < 20_000.0);
        }
    }
    assert!(direct >= 8, "{direct}");
}

#[test]
fn sums_are_the_answering_shards_and_the_other_rows_do_not_pass_through_it() {
    let group = group_of(&with_floats(), 1 << 14);
    let client = remote(&group.shards[0].uri, patient(false));
    eventually(|| !is_relayed(&group, &client, &large_sample()));
    let before = relayed_bytes(&group);
    assert!(!is_relayed(&group, &client, &large_sample()));
    assert_eq!(relayed_bytes(&group), before);
    for dtype in ["bfloat16", "int8", "int4"] {
        let mut request = large_sample();
        request["sample"]["aggregate"] = json!({"columns": ["single"], "mean": true});
        request["sample"]["transfer_dtypes"] = json!({"single": dtype, "half": dtype});
        assert_as_single(&group, &client, &request);
    }
    assert!(relayed_bytes(&group) > before);
}

#[test]
fn rows_are_relayed_while_the_owners_addresses_lead_nowhere_or_to_another_store() {
    #[derive(Clone, Copy)]
    enum Name {
        Unknown,
        Right,
        Of(SocketAddr),
    }
    let (group, stranger) = (group_of(&with_floats(), 1 << 20), Served::graph(&star(600)));
    let name = Arc::new(Mutex::new(Name::Unknown));
    let client = || {
        let name = name.clone();
        let resolver = Arc::new(move |_: &str, port| match *name.lock().unwrap() {
            Name::Unknown => Err(io::Error::other("no such host")),
            Name::Right => Ok(vec![([127, 0, 0, 1], port).into()]),
            Name::Of(address) => Ok(vec![address]),
        });
        let settings = Settings {
            resolver,
            ..patient(false)
        };
        remote(&group.shards[1].uri, settings)
    };
    let (request, first) = (large_sample(), client());
    for _ in 0..2 {
        assert_as_single(&group, &first, &request);
        assert!(is_relayed(&group, &first, &request));
    }

    *name.lock().unwrap() = Name::Right;
    eventually(|| !is_relayed(&group, &first, &request));

    // The first client finds out in the middle of a batch, and a new one by its probe.
    *name.lock().unwrap() = Name::Of(stranger.uri.replace("http://", "").parse().unwrap());
    for client in [first, client()] {
        eventually(|| {
            assert_as_single(&group, &client, &request);
            is_relayed(&group, &client, &request)
        });
    }
}

#[test]
fn a_request_for_rows_is_checked() {
    let served = Served::graph(&with_floats());
    let request = |rows: &str, column: Value| json!({"rows": {"lists": [{"type_name": "node", "rows": rows, "columns": [column]}]}});
    // In base64, these are node 1, node 65,535, and three bytes.
    let (one, too_high, cut) = ("AQAAAA==", "//8AAA==", "AQAA");
    let rows = served
        .get(&request(one, json!({"name": "single"})))
        .unwrap();
    let read = served.get(&json!({"read": {"node_column": "single", "ids": [1]}}));
    assert!(rows.tensors == read.unwrap().tensors);
    let (x, in_int4) = (
        json!({"name": "x"}),
        json!({"name": "single", "transfer_dtype": "int4"}),
    );
    for (request, code, cause) in [
        (
            request(too_high, x.clone()),
            Code::InvalidArgument,
            "a row that the type does not",
        ),
        (request(cut, x), Code::InvalidArgument, "within a number"),
        (request(one, in_int4), Code::InvalidArgument, "`levels`"),
        (request(one, json!({"name": "z"})), Code::NotFound, r#""z""#),
    ] {
        assert_refused(&served, &request, code, cause);
    }
}

#[test]
fn a_token_in_clear_is_not_taken_from_this_machine_to_a_host_that_a_shard_names() {
    let folder = TempDir::new().unwrap();
    with_floats().write(folder.path(), 5);
    // The system takes this name for 127.0.0.1, and the client does not know that.
    let group = Group::at("127.1", folder.path(), &SHARDS, settings(1, 1 << 20));
    let client = |token| {
        let access = Access {
            token,
            ..Access::default()
        };
        let shard = Location::parse(&group.shards[0].uri.replace("http", "grpc"));
        Client::remote(vec![shard.unwrap()], access, patient(false))
    };
    let (open, guarded) = (client(None), client(Some(Token::Text("secret".into()))));
    eventually(|| !is_relayed(&group, &open, &large_sample()));
    assert!((0..3).all(|_| is_relayed(&group, &guarded, &large_sample())));
}
