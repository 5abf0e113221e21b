//! Long work leaves the workers to other clients, and stops when nobody wants it.
//!
//! The long work here is thousands of times the short work, so what ends first is no matter of speed.

use std::time::Duration;

use arrow_flight::{Action, Ticket};
use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Dtype;
use hopfeed_store::Topology;
use serde_json::{Value, json};

use crate::graphs::{self, Random, star, with_rule_columns};
use crate::groups::Group;
use crate::saved::{Array, Graph};
use crate::serving::{Served, eventually, settings};

const HUB: u32 = 300_000;

fn quick() -> Value {
    json!({"sample": {"seeds": {"ids": [0, 1]}, "fanout": [5], "node_columns": {}}})
}

fn assert_quick_batches_pass(served: &Served, endless: &Value) {
    let expected = served.get(&quick()).unwrap();
    let mut hog = served.another_client();
    let ask = |_| (served.runtime).block_on(hog.do_get(Ticket::new(endless.to_string())));
    let streams = [(); 4].map(ask).map(Result::unwrap);
    eventually(|| served.metric("memory_used_bytes", "") > 0.0);
    for _ in 0..3 {
        assert!(served.get(&quick()).unwrap() == expected);
    }
    eventually(|| served.metric("calls_in_flight", "") == 4.0);
    drop(streams);
    eventually(|| {
        served.metric("calls_in_flight", "") + served.metric("memory_used_bytes", "") == 0.0
    });
}

fn at_the_hub(options: Value) -> Value {
    let mut sample = options;
    sample["seeds"] = json!({"ids": vec![0; 200_000]});
    json!({"sample": sample})
}

#[test]
fn a_client_at_a_hub_holds_up_nobody_else() {
    let served = Served::store(star(HUB).to_store(1), settings(2, 1 << 16));
    let sums = json!({"name": "m", "column": "x", "neighborhood": {"reduction": "MEAN"}});
    for options in [
        json!({"fanout": [5], "method": "LABOR"}),
        json!({"fanout": [], "extras": [sums]}),
    ] {
        assert_quick_batches_pass(&served, &at_the_hub(options));
    }
}

#[test]
fn nor_does_it_at_the_shard_that_owns_the_hub() {
    let group = Group::of(
        &star(HUB),
        2,
        &[(Topology::Own, 0); 2],
        settings(1, 1 << 16),
    );
    let labor = at_the_hub(json!({"fanout": [5], "method": "LABOR"}));
    assert_quick_batches_pass(&group.shards[1], &labor);
    eventually(|| group.shards[0].metric("peer_memory_bytes", "") == 0.0);
}

#[test]
fn a_job_that_starts_again_gives_the_same_batch() {
    let graph = with_rule_columns(star(HUB), &mut Random::new(0));
    let [patient, hasty] = [Duration::from_secs(3600), Duration::ZERO].map(|time_slice| {
        let settings = Settings {
            time_slice,
            ..settings(2, 1 << 16)
        };
        Served::store(graph.to_store(1), settings)
    });
    for options in [
        json!({"fanout": [-1]}),
        json!({"fanout": [9], "method": "LABOR"}),
        json!({"fanout": [9], "method": "LABOR", "edge_rules": {"": {"weight": "strength"}}}),
        json!({"fanout": [99_999], "layout": "INDUCED"}),
    ] {
        let mut request = json!({"sample": options});
        request["sample"]["seeds"] = json!({"ids": [0, 0, 7]});
        assert!(hasty.get(&request).unwrap() == patient.get(&request).unwrap());
    }
}

/// A mean of `wide` over the hub's neighbours adds up 6e10 values.
fn hub_of_wide_rows() -> Graph {
    const WIDTH: usize = 1 << 16;
    let mut graph = graphs::plain(2, &vec![(1, 0); 1_000_000]);
    let wide = Array::new(Dtype::Float32, &[2, WIDTH as u64], &vec![1f32; 2 * WIDTH]);
    graph.node_types[0].columns.push(("wide".into(), wide));
    graph
}

#[test]
fn an_index_is_built_only_while_somebody_waits_for_it() {
    let served = Served::store(hub_of_wide_rows().to_store(1), settings(1, 1 << 16));
    let mut request = quick();
    let over = json!({"reduction": "MEAN", "keep": true});
    request["sample"]["extras"] = json!([{"name": "m", "column": "wide", "neighborhood": over}]);
    let prepare = || {
        let (mut client, body) = (served.another_client(), request.to_string());
        (served.runtime).spawn(async move { client.do_action(Action::new("prepare", body)).await })
    };
    let is_building = || served.metric("index_memory_bytes", "") > 0.0;
    let first = prepare();
    eventually(is_building);
    let second = prepare();
    eventually(|| served.metric("calls_in_flight", "") == 2.0);
    served.get(&quick()).unwrap();

    first.abort();
    eventually(|| served.metric("errors_total", "CANCELLED") == 1.0);
    assert!(is_building() && !second.is_finished());
    second.abort();
    eventually(|| served.metric("calls_in_flight", "") == 0.0);
    assert!(!is_building());
}
