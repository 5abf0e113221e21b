//! Shards with replicas, as processes. The client is a stock one, which never asks twice.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::thread;

use hopfeed_engine::pipeline::Settings;
use hopfeed_proto::{SupplyRequest, supply_request::Owner};
use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::command_line::Workspace;
use crate::graphs;
use crate::running::Running;
use crate::saved::Array;
use crate::serving::{Received, Served, client_on, connect, eventually, receive};
use crate::shard_processes::addresses;
use crate::shards::ring;

const NODES: u32 = 600;
const EDGES: u32 = 6_000;

/// Two shards of two replicas each. The replica `r` of the shard `s` has the place `2 * s + r`.
struct Replicated {
    workspace: Workspace,
    addresses: Vec<String>,
    flags: &'static str,
    single: Served,
}

impl Replicated {
    /// The workspace has the stores `g` and `other/g`.
    fn new(flags: &'static str) -> Self {
        let (workspace, mut graph) = (Workspace::with(&[]), ring(NODES, EDGES));
        graph.write(&workspace.0.path().join("other/g"), 2);
        let wide = Vec::from_iter(0..NODES as i32 * 1_024);
        let wide = Array::new(Dtype::Int32, &[NODES.into(), 1_024], &wide);
        graph.node_types[0].columns.push(("wide".into(), wide));
        graph.write(&workspace.0.path().join("g"), 2);
        Self {
            single: Served::store(workspace.open("g"), Settings::default()),
            workspace,
            addresses: addresses(4),
            flags,
        }
    }

    fn arguments(&self, place: usize, store: &str) -> String {
        let shards = Vec::from_iter(self.addresses.chunks(2).map(|of| of.join("|")));
        let (listen, peers) = (&self.addresses[place], shards.join(","));
        format!(
            "serve {store} --threads 1 --topology own --http 127.0.0.1:0 --listen {listen} \
             --shard {} --peers {peers} {}",
            place / 2,
            self.flags
        )
    }

    /// Returns once they all serve.
    fn start<const N: usize>(&self, places: [usize; N], store: &str) -> [Running; N] {
        let command = |place| self.workspace.command(&self.arguments(place, store));
        let mut all = places.map(|place| Running::waiting(&mut command(place)));
        all.iter_mut().for_each(Running::wait_for_uri);
        all
    }

    fn start_all(&self) -> [Running; 4] {
        let all = self.start([0, 1, 2, 3], "g");
        eventually(|| all.iter().all(|of| metric(of, "peer_replicas_down") == 0.0));
        all
    }

    /// Stops it as an orchestrator does, and returns as soon as it serves again.
    fn restart(&self, replica: &mut Running, place: usize, signal: &str) {
        replica.signal(signal);
        let status = replica.process.wait().unwrap();
        assert_eq!(status.success(), signal == "TERM");
        [*replica] = self.start([place], "g");
    }

    fn get(&self, uri: &str, request: &Value) -> Result<Received, Status> {
        let runtime = &self.single.runtime;
        let client = client_on(connect(runtime, &uri.replace("grpc", "http")));
        runtime.block_on(receive(client, request.to_string().into()))
    }

    #[track_caller]
    fn assert_same(&self, uri: &str, request: &Value) {
        assert!(self.get(uri, request).unwrap() == self.single.get(request).unwrap());
    }

    /// Asks for many blocks of rows, and takes most of them only once `meanwhile` has returned.
    fn assert_whole_despite(&self, asked: &Running, meanwhile: impl FnOnce()) {
        let ids = Vec::from_iter((0..12_000).map(|at| at % NODES));
        let request = json!({"read": {"node_column": "wide", "ids": ids}});
        let gate = Arc::new(Barrier::new(2));
        let of_relay = gate.clone();
        let hold = move || {
            of_relay.wait();
            of_relay.wait();
            true
        };
        let uri = asked.relay(|| 100_000, hold);
        thread::scope(|scope| {
            scope.spawn(|| self.assert_same(&uri, &request));
            gate.wait();
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
            gate.wait();
            outcome.unwrap();
        });
    }
}

fn metric(replica: &Running, name: &str) -> f64 {
    let (page, series) = (replica.page("/metrics", ""), format!("hopfeed_{name} "));
    let value = page.lines().find_map(|line| line.strip_prefix(&series));
    value.expect(name).parse().unwrap()
}

/// It needs indexes at both shards.
fn batch(index: usize, weight: &Value) -> Value {
    let seeds = json!({"edge_type": "", "split": "kept", "shuffle": true, "batch_size": 20});
    json!({"sample": {"seeds": seeds, "fanout": [3, 2], "batch_index": index % 50,
        "node_columns": {"names": ["f"]}, "edge_rules": {"": {"weight": weight, "mask": "kept"}}}})
}

#[test]
fn no_call_fails_while_a_peers_replicas_are_stopped_or_killed_in_turn() {
    let group = Replicated::new("");
    let [asked, _other, mut peers @ ..] = group.start_all();
    let (batches, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let train = || {
        while !is_over.load(Relaxed) {
            let index = batches.fetch_add(1, Relaxed);
            group.assert_same(&asked.uri, &batch(index, &"strength".into()));
            thread::sleep(std::time::Duration::from_millis(5));
        }
    };
    thread::scope(|scope| {
        let _trainers = [scope.spawn(train), scope.spawn(train)];
        let restarting = scope.spawn(|| {
            let mut restart_both = |signal| {
                for (place, replica) in (2..).zip(&mut peers) {
                    group.restart(replica, place, signal);
                }
            };
            // Several rounds, so that a replica is stopped again before its peers have seen it up.
            for signal in ["TERM", "KILL"].repeat(4) {
                restart_both(signal);
            }
            // A kill may fall between two calls, so they go on until a call has had to move.
            eventually(|| {
                restart_both("KILL");
                metric(&asked, "peer_retries_total") > 0.0
            });
            // Only a replica that gets calls builds indexes.
            eventually(|| (peers.iter()).all(|of| metric(of, "index_memory_bytes") > 0.0));
        });
        let outcome = restarting.join();
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    assert!(asked.log().contains("shard 1 is up at grpc://"));

    let [first, second] = peers;
    drop(first);
    eventually(|| metric(&asked, "peer_replicas_down") == 1.0);
    assert_eq!(metric(&asked, "peers_down"), 0.0);
    assert!(asked.log().contains("shard 1 lacks a replica"));
    drop(second);
    eventually(|| metric(&asked, "peers_down") == 1.0 && metric(&asked, "serving") == 0.0);
    let refusal = (group.get(&asked.uri, &batch(0, &"".into()))).unwrap_err();
    let (text, lost) = (refusal.message(), &group.addresses[2..]);
    assert_eq!(refusal.code(), Code::Unavailable);
    assert!(text.contains("shard 1 is down") && lost.iter().all(|at| text.contains(at)));
}

#[test]
fn a_starting_replica_calls_no_peer_down_before_its_first_heartbeat_has_ended() {
    let group = Replicated::new("--peer-timeout 10m");
    // Of the peer's replicas, one refuses at once and the other is slow to answer.
    let slow = TcpListener::bind(&group.addresses[3]).unwrap();
    let starting = Running::waiting(&mut group.workspace.command(&group.arguments(0, "g")));
    eventually(|| starting.log().contains("shard 1 lacks a replica"));
    let heartbeat = slow.accept().unwrap();
    let uri = format!("grpc://{}", group.addresses[0]);
    let refusal = || group.get(&uri, &batch(0, &"".into())).unwrap_err();
    assert!(
        refusal().message().contains("] starting: "),
        "{}",
        refusal()
    );
    assert!(!starting.log().contains("is down"), "{}", starting.log());

    drop((slow, heartbeat));
    eventually(|| refusal().message().contains("] peer: shard 1 is down"));
}

#[test]
fn a_silent_replica_is_passed_over_before_it_counts_as_down() {
    let group = Replicated::new("--peer-timeout 15s");
    let [asked, _other, silent, _well] = group.start_all();
    // The first batch scans for its links, and a scan would wait for the silent replica.
    group.assert_same(&asked.uri, &batch(0, &"".into()));
    let before = metric(&asked, "peer_retries_total");
    silent.signal("STOP");
    for index in 0..6 {
        group.assert_same(&asked.uri, &batch(index, &"".into()));
    }
    eventually(|| metric(&asked, "peer_retries_total") > before);
    assert_eq!(metric(&asked, "peer_replicas_down"), 0.0);
    silent.signal("CONT");
    eventually(|| {
        group.assert_same(&asked.uri, &batch(0, &"strength".into()));
        metric(&silent, "index_memory_bytes") > f64::from(1 << 20)
    });
}

#[test]
fn an_uploaded_column_reaches_every_replica_and_is_asked_for_once_all_have_lost_it() {
    let group = Replicated::new("");
    let [asked, _other, mut first, mut second] = group.start_all();
    let weights = Vec::from_iter((0..EDGES).map(|id| graphs::strength(7, id)));
    let supplied = json!(SupplyRequest {
        owner: Some(Owner::EdgeType(String::new())),
        dtype: "float32".into(),
        values: bytemuck::cast_slice(&weights).to_vec().into(),
        ..Default::default()
    });
    let name = group.single.act("supply", &supplied).unwrap()["name"].take();
    let mut carrying = batch(0, &name);
    carrying["supplies"] = json!([supplied]);
    let assert_all_same = || (0..4).for_each(|at| group.assert_same(&asked.uri, &batch(at, &name)));
    group.assert_same(&asked.uri, &carrying);

    for (place, replica) in [(2, &mut first), (3, &mut second)] {
        assert_all_same();
        group.restart(replica, place, "KILL");
        eventually(|| metric(&asked, "peer_replicas_down") == 0.0);
    }
    let lack = group.get(&asked.uri, &batch(0, &name)).unwrap_err();
    assert_eq!(lack.code(), Code::Aborted, "{lack}");
    drop(first);
    group.assert_same(&asked.uri, &carrying);
    assert_all_same();
}

#[test]
fn a_draining_shard_ends_its_calls_at_a_replica_that_has_come_since() {
    let group = Replicated::new("--drain-timeout 10m --stall-timeout 10m");
    let [mut asked, _other, first] = group.start([0, 1, 2], "g");
    let mut _second = None;
    group.assert_whole_despite(&asked, || {
        asked.signal("TERM");
        eventually(|| metric(&asked, "serving") == 0.0);
        _second = Some(group.start([3], "g"));
        eventually(|| metric(&asked, "peer_replicas_down") == 0.0);
        drop(first);
        assert_eq!(metric(&asked, "serving"), 0.0);
    });
    assert!(asked.process.wait().unwrap().success());
}

#[test]
fn a_shards_last_replica_answers_the_calls_in_flight_while_it_drains() {
    let group = Replicated::new("--drain-timeout 10m");
    let [asked, mut last] = group.start([0, 2], "g");
    group.assert_whole_despite(&asked, || last.signal("TERM"));
    assert!(last.process.wait().unwrap().success());
}

#[test]
fn replicas_move_to_another_store_half_at_a_time_and_never_mix() {
    let group = Replicated::new("");
    let [old, first, old_peer, second] = group.start_all();
    drop(first);
    let error = (group.workspace.run(&group.arguments(1, "other/g"))).unwrap_err();
    assert!(error.contains("has another store"), "{error}");

    drop(second);
    let [new, _new_peer] = group.start([1, 3], "other/g");
    let other = Served::store(group.workspace.open("other/g"), Settings::default());
    let request = json!({"sample": {"seeds": {"all": true, "batch_size": 9}, "fanout": [3]}});
    let assert_new =
        |uri| assert!(group.get(uri, &request).unwrap() == other.get(&request).unwrap());
    eventually(|| old.log().contains("has another store"));
    for _ in 0..3 {
        group.assert_same(&old.uri, &request);
        assert_new(&new.uri);
    }
    drop((old, old_peer));
    let [moved] = group.start([0], "other/g");
    assert_new(&moved.uri);
}

#[test]
fn a_bad_list_of_replicas_is_refused() {
    let group = Replicated::new("");
    for (wrong, cause) in [("||", "not of the form"), ("|grpc+tls://", "have TLS")] {
        let error = group
            .workspace
            .run(&group.arguments(0, "g").replace('|', wrong));
        let error = error.unwrap_err();
        assert!(error.contains("shard 0 of --peers") && error.contains(cause));
    }
}

#[test]
fn a_replica_that_has_restarted_builds_its_part_of_a_ranking_and_of_weighted_links() {
    let group = Replicated::new("");
    let [asked, _other, mut peers @ ..] = group.start_all();
    let links = json!({"edge_type": "", "split": "kept", "weight": "strength", "batch_size": 20});
    let rules = json!({"": {"weight": "strength", "mask": "kept"}});
    let sample = json!({"seeds": links, "fanout": [3, 2, 2], "edge_rules": rules});
    let ranking = json!({"hottest": {"sample": sample, "row_bytes": {"node": 1}, "budget": 400}});
    group.assert_same(&asked.uri, &ranking);
    for (place, replica) in (2..).zip(&mut peers) {
        group.restart(replica, place, "KILL");
        eventually(|| metric(&asked, "peer_replicas_down") == 0.0);
        // The tallies come from one replica, and the chosen nodes from the other.
        group.assert_same(&asked.uri, &ranking);
        group.assert_same(&asked.uri, &json!({"sample": sample}));
    }
}
