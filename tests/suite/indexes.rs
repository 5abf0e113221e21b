//! What the server keeps beside its stores: it is bounded, and dropping it changes no batch.

use futures::future;
use hopfeed_engine::index::Indexes;
use hopfeed_engine::pipeline::Settings;
use hopfeed_engine::sample::StoredLinks;
use hopfeed_engine::source::LocalFiles;
use hopfeed_proto::{SupplyRequest, supply_request::Owner};
use hopfeed_store::{Column, Dtype, Space};
use serde_json::{Value, json};
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::graphs::{self, Random};
use crate::saved::Graph;
use crate::serving::{Served, receive, settings};

const EDGES: u32 = 3_000;

fn graph() -> Graph {
    let pairs: Vec<_> = (0..EDGES).map(|edge| (edge * 7 % 90, edge % 11)).collect();
    graphs::with_rule_columns(graphs::plain(90, &pairs), &mut Random::new(0))
}

/// Every index here counts as a mebibyte.
fn with_room_for(indexes: u64, threads: usize) -> Served {
    let settings = Settings {
        index_bytes: indexes << 20,
        ..settings(threads, 1 << 16)
    };
    Served::store(graph().to_store(3), settings)
}

fn with_rule(rule: Value) -> Value {
    json!({"sample": {"seeds": {"ids": [0, 5, 70]}, "fanout": [4, 4], "edge_rules": {"": rule}}})
}

fn supply(served: &Served, dtype: &str, values: &[u8]) -> Result<Value, tonic::Status> {
    let request = SupplyRequest {
        owner: Some(Owner::EdgeType(String::new())),
        dtype: dtype.into(),
        values: values.to_vec().into(),
        ..Default::default()
    };
    Ok(served.act("supply", &json!(request))?["name"].clone())
}

#[test]
fn a_supplied_column_acts_as_the_stored_one_until_it_is_dropped() {
    // Weights, a mask and its reverses take all three.
    let served = with_room_for(3, 2);
    let weights: Vec<f32> = (0..EDGES).map(|id| graphs::strength(0, id)).collect();
    let values = bytemuck::cast_slice(&weights);
    let name = supply(&served, "float32", values).unwrap();
    let request = with_rule(json!({"weight": name}));
    let batch = served.get(&request).unwrap();

    let both = with_rule(json!({"weight": "strength", "mask": "kept"}));
    served.get(&both).unwrap();
    assert_refused(&served, &request, Code::Aborted, "supply it again");
    assert_eq!(
        batch,
        served
            .get(&with_rule(json!({"weight": "strength"})))
            .unwrap()
    );
    assert_eq!(name, supply(&served, "float32", values).unwrap());
    assert_eq!(batch, served.get(&request).unwrap());

    for (dtype, values, cause) in [
        ("float32", &values[4..], "3000 ids"),
        ("f4", values, "dtype"),
    ] {
        let status = supply(&served, dtype, values).unwrap_err();
        assert!(status.message().contains(cause), "{status}");
    }
}

#[test]
fn a_request_whose_indexes_do_not_fit_together_is_refused_and_leaves_room() {
    let served = with_room_for(1, 2);
    let both = with_rule(json!({"weight": "strength", "mask": "kept"}));
    assert_refused(&served, &both, Code::ResourceExhausted, "--index-memory");
    let bad = with_rule(json!({"weight": "w"}));
    assert_refused(&served, &bad, Code::InvalidArgument, "weight");
    let one = with_rule(json!({"weight": "strength"}));
    served.get(&one).unwrap();
}

#[test]
fn many_requests_wait_for_one_index_without_holding_the_only_worker() {
    let served = with_room_for(8, 1);
    let mut request = with_rule(json!({"weight": "strength", "mask": "kept"}));
    request["sample"]["seeds"] = json!({"edge_type": "", "split": "kept", "batch_size": 9});
    let calls = (0..32).map(|_| receive(served.client.clone(), request.to_string().into()));
    let batches = served
        .runtime
        .block_on(future::try_join_all(calls))
        .unwrap();
    assert!(batches.iter().all(|batch| *batch == batches[0]));
}

#[test]
fn listed_tickets_pin_the_columns_that_steer_them() {
    let served = with_room_for(8, 1);
    let mut request = with_rule(json!({"weight": "strength"}));
    request["sample"]["edge_columns"] = json!({});
    let ticket = served.info(&request).unwrap().endpoint[0].ticket.clone();
    let ticket: Value = serde_json::from_slice(&ticket.unwrap().ticket).unwrap();
    assert!(ticket["digests"]["node/to/node/strength"].is_string());
    assert!(ticket["digests"]["node/to/node/kept"].is_null());
    assert_eq!(ticket["edge_type_order"], json!(["node/to/node"]));
}

#[test]
fn an_edge_list_is_the_same_in_many_scans_and_with_high_words() {
    let store = hopfeed_build::demo_store().unwrap();
    let edges = &store.edge_types[0];
    let (total, count) = (edges.adjacency.num_edges(), 50_000);
    assert!(2 * count < total, "one scan is not enough");
    let mut flags = memmap2::MmapMut::map_anon(total as usize).unwrap();
    flags[..count as usize].fill(1);
    let flags = flags.make_read_only().unwrap();
    let split = Column::in_memory(String::new(), Dtype::Bool, String::new(), flags);
    let indexes = Indexes::new(1 << 30, Space::memory(0), 1);
    let list = indexes
        .edge_list_within(&LocalFiles, (edges, Some(&split)), None, count)
        .unwrap();
    let mut expected = Vec::from_iter(0..count);
    expected.sort_by_key(|&position| edges.adjacency.edge(position).id);
    assert!((0..list.count()).map(|at| list.position(at)).eq(expected));
}
