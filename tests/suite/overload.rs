//! The limits on memory and calls, with readers that stall and with many at once.

use std::time::Duration;

use arrow_flight::{FlightData, Ticket};
use futures::TryStreamExt;
use futures::future::join_all;
use hopfeed_engine::pipeline::Settings;
use hopfeed_proto::MAX_REQUEST_BYTES;
use serde_json::{Value, json};
use tonic::{Code, Request, Status, Streaming};

use crate::graphs::{Random, star, with_rule_columns};
use crate::serving::{Client, Served, eventually, receive, settings};

/// Its batch is several times what a client's windows and the sockets take.
const HUB: u32 = 400_000;

fn hub_server(settings: Settings) -> Served {
    Served::store(star(HUB).to_store(1), settings)
}

fn ticket(fanout: i64) -> Value {
    json!({"sample": {"seeds": {"ids": [0]}, "fanout": [fanout]}})
}

fn unread(served: &Served, client: &Client) -> Result<Streaming<FlightData>, Status> {
    let mut client = client.clone();
    let asking = client.do_get(Ticket::new(ticket(-1).to_string()));
    Ok(served.runtime.block_on(asking)?.into_inner())
}

fn read(served: &Served, stream: Streaming<FlightData>) -> Result<Vec<FlightData>, Status> {
    served.runtime.block_on(stream.try_collect())
}

fn assert_asks_again<T>(outcome: Result<T, Status>, reason: &str) {
    let status = outcome.err().expect("it fails");
    let start = format!("[UNAVAILABLE] {reason}: ");
    assert!(
        status.code() == Code::Unavailable && status.message().starts_with(&start),
        "{status}"
    );
}

#[test]
fn a_stalled_client_holds_only_its_share() {
    let served = hub_server(Settings {
        memory_bytes: 64 << 20,
        queue_timeout: Duration::from_millis(200),
        stall_timeout: Duration::from_secs(3600),
        ..settings(2, 1 << 16)
    });
    let (expected, stalled) = (served.get(&ticket(-1)).unwrap(), served.another_client());
    let streams: Vec<_> = (0..8).map(|_| unread(&served, &stalled).unwrap()).collect();
    eventually(|| served.metric("unavailable_total", "overloaded") >= 1.0);
    let held = served.metric("memory_used_bytes", "");
    assert!((1e6..=f64::from(32 << 20)).contains(&held), "{held}");
    assert!(served.get(&ticket(-1)).unwrap() == expected);

    drop(streams);
    eventually(|| {
        served.metric("calls_in_flight", "") + served.metric("memory_used_bytes", "") == 0.0
    });
    assert!(served.metric("errors_total", "CANCELLED") >= 1.0);
}

#[test]
fn a_stream_that_nobody_reads_is_aborted_with_a_status() {
    let served = hub_server(Settings {
        stall_timeout: Duration::from_secs(1),
        ..settings(2, 1 << 16)
    });
    let stream = unread(&served, &served.another_client()).unwrap();
    eventually(|| served.metric("unavailable_total", "stalled") == 1.0);
    eventually(|| served.metric("memory_used_bytes", "") == 0.0);
    assert_asks_again(read(&served, stream), "stalled");
    assert_eq!(served.metric("batches_total", "g"), 0.0);
}

#[test]
fn an_unread_list_of_tickets_keeps_its_memory_until_it_is_aborted() {
    let served = hub_server(Settings {
        stall_timeout: Duration::from_secs(2),
        ..Settings::default()
    });
    let epoch = json!({"sample": {"seeds": {"all": true, "batch_size": 8}, "fanout": [1]}});
    let _unread = served.info_unread(&epoch);
    assert!(served.metric("memory_used_bytes", "") > 1e7);
    eventually(|| served.metric("unavailable_total", "stalled") == 1.0);
    eventually(|| served.metric("memory_used_bytes", "") == 0.0);
    assert_eq!(served.info(&epoch).unwrap().endpoint.len(), 50_001);
}

#[test]
fn indexes_that_another_request_holds_are_an_overload() {
    let graph = with_rule_columns(star(HUB), &mut Random::new(0));
    let served = Served::store(
        graph.to_store(1),
        Settings {
            index_bytes: 2 << 20,
            memory_bytes: 128 << 20,
            queue_timeout: Duration::from_secs(3600),
            ..settings(2, 1 << 16)
        },
    );
    let with_rule = |rule: Value| {
        let mut ticket = ticket(-1);
        ticket["sample"]["edge_rules"] = json!({"": rule});
        ticket
    };
    let (weighted, masked) = (
        with_rule(json!({"weight": "strength"})),
        with_rule(json!({"mask": "kept"})),
    );
    // The last of these wait for their client's share, with their index in hand.
    let mut client = served.another_client();
    let streams: Vec<_> = (0..12)
        .map(|_| {
            served
                .runtime
                .block_on(client.do_get(Ticket::new(weighted.to_string())))
                .unwrap()
        })
        .collect();
    assert_asks_again(served.get(&masked), "overloaded");
    drop(streams);
    eventually(|| served.get(&masked).is_ok());
}

#[test]
fn calls_past_the_limit_or_a_share_are_refused_at_once() {
    let served = hub_server(Settings {
        max_calls: 3,
        ..settings(2, 1 << 16)
    });
    let [one, other] = [(); 2].map(|()| served.another_client());
    let _held = [(); 2].map(|()| unread(&served, &one).unwrap());
    assert_asks_again(unread(&served, &one), "overloaded");
    let last = unread(&served, &other).unwrap();
    assert_asks_again(served.get(&ticket(1)), "overloaded");
    assert_eq!(served.metric("calls_in_flight", ""), 3.0);
    read(&served, last).unwrap();
    eventually(|| served.get(&ticket(1)).is_ok());
}

#[test]
fn batches_that_compete_for_memory_all_come_unchanged() {
    let fanouts = [-1, 10, 300_000, 100_000, 5_000];
    let roomy = hub_server(settings(2, 1 << 16));
    let expected = fanouts.map(|fanout| roomy.get(&ticket(fanout)).unwrap());
    let served = hub_server(Settings {
        memory_bytes: 32 << 20,
        client_share: 1.0,
        queue_timeout: Duration::from_secs(3600),
        ..settings(4, 1 << 20)
    });
    let asked = (0..20).map(|at| {
        receive(
            served.another_client(),
            ticket(fanouts[at % 5]).to_string().into(),
        )
    });
    let replies = served.runtime.block_on(join_all(asked.collect::<Vec<_>>()));
    assert!(
        (replies.into_iter().zip(expected.iter().cycle())).all(|(got, want)| got.unwrap() == *want)
    );
    eventually(|| served.metric("memory_used_bytes", "") == 0.0);
}

#[test]
fn what_can_never_fit_is_refused_with_its_limit() {
    let served = hub_server(Settings {
        memory_bytes: 8 << 20,
        max_batch_nodes: 101,
        ..Settings::default()
    });
    assert!(served.get(&ticket(100)).is_ok());
    let padded = |bytes: usize| (ticket(1).to_string() + &" ".repeat(bytes)).into_bytes();
    assert!(served.get_raw(padded(500_000)).is_ok());
    let all_edges = json!({"read": {"edge_index": "", "range": {"start": 0, "stop": HUB}}});
    for (outcome, remedy) in [
        (served.get(&ticket(101)), "--max-batch-nodes"),
        (served.get(&ticket(-1)), "--memory"),
        (served.get(&all_edges), "--memory"),
        (served.get_raw(padded(2 << 20)), "--memory"),
        (
            served.get_raw(padded(MAX_REQUEST_BYTES)),
            "bytes of a request",
        ),
    ] {
        let status = outcome.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted && status.message().contains(remedy),
            "{status}"
        );
    }
    eventually(|| served.metric("memory_used_bytes", "") == 0.0);
}

#[test]
fn a_request_that_stops_half_way_gives_its_memory_back() {
    let served = hub_server(Settings {
        stall_timeout: Duration::from_secs(1),
        ..Settings::default()
    });
    let status = served.get_unfinished(&[0, 0, 16, 0, 0, 10]);
    assert_asks_again(Err::<(), _>(status), "stalled");
    eventually(|| served.metric("memory_used_bytes", "") == 0.0);
}

#[test]
fn large_chunks_go_to_a_client_that_asks_and_only_in_a_large_reply() {
    let served = hub_server(settings(2, 1 << 16));
    let chunks_of_64_kib = |fanout: i64, size: &str| {
        let mut request = Request::new(Ticket::new(ticket(fanout).to_string()));
        (request.metadata_mut()).insert("hopfeed-chunks", size.parse().unwrap());
        let stream = served
            .runtime
            .block_on(served.client.clone().do_get(request));
        let messages = read(&served, stream.unwrap().into_inner()).unwrap();
        messages.iter().map(|each| each.data_body.len() >> 16).max()
    };
    assert_eq!(chunks_of_64_kib(-1, "large"), Some(4));
    assert_eq!(chunks_of_64_kib(-1, "usual"), Some(1));
    assert_eq!(chunks_of_64_kib(20_000, "large"), Some(1));
}

#[test]
fn metrics_count_what_was_sent() {
    let served = hub_server(Settings::default());
    assert_eq!(served.metric("batches_total", "g"), 0.0);
    let bytes: usize = [3, 1_000]
        .iter()
        .flat_map(|&fanout| served.get(&ticket(fanout)).unwrap().tensors)
        .map(|(_, (_, values))| values.len())
        .sum();
    served
        .get(&json!({"read": {"node_column": "odd", "ids": [1]}}))
        .unwrap();
    served.get(&json!({"graph": "other"})).unwrap_err();
    eventually(|| served.metric("errors_total", "NOT_FOUND") == 1.0);
    for (name, label, value) in [
        ("batches_total", "g", 2.0),
        ("nodes_total", "g", 1_005.0),
        ("edges_total", "g", 1_003.0),
        ("calls_total", "DoGet", 4.0),
        ("batch_seconds_bucket", "+Inf", 2.0),
        ("errors_total", "CANCELLED", 0.0),
        ("serving", "", 1.0),
        ("connections", "", 1.0),
    ] {
        assert_eq!(served.metric(name, label), value, "{name}");
    }
    let overhead = served.metric("sent_bytes_total", "g") - bytes as f64;
    assert!((0.0..10_000.0).contains(&overhead), "{overhead}");
    assert!(served.metric("stage_seconds_total", "sample") > 0.0);
    assert!(served.metric("cpu_seconds_total", "") > 0.0);
}
