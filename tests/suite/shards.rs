//! Shards give a single server's replies, bit for bit, and in few calls.

use futures::future;
use hopfeed_build::spec::{Reduction, SelfLoops};
use hopfeed_build::{Options, build};
use hopfeed_engine::pipeline::Settings;
use hopfeed_proto::{SupplyRequest, supply_request::Owner};
use hopfeed_store::Dtype;
use hopfeed_store::Topology::{self, Own, Whole};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::combinations::random_request;
use crate::extras::add_extras;
use crate::graphs::{self, Random, column};
use crate::groups::Group;
use crate::saved::{Array, Graph};
use crate::serving::{Served, eventually, receive, settings};

const THREE: [(Topology, u64); 3] = [(Own, 0); 3];

/// Adds the float columns `f` to the nodes and `g` to the edges.
fn with_floats(mut graph: Graph) -> Graph {
    let floats = |name: &str, rows: u64| {
        let values = Vec::from_iter((0..rows * 12).map(|at| (at * 37 % 1_013) as f32 / 7.0 - 50.0));
        (
            name.into(),
            Array::new(Dtype::Float32, &[rows, 12], &values),
        )
    };
    (graph.node_types.iter_mut()).for_each(|of| of.columns.push(floats("f", of.count.into())));
    for edges in &mut graph.edge_types {
        edges.columns.push(floats("g", edges.sources.len() as u64));
    }
    graph
}

pub fn random_group(random: &mut Random) -> (Graph, Group) {
    let mut graph = graphs::random_of_sizes(random, &[2, 30, 300, 3_000], &[0, 300, 1_500, 3_000]);
    if random.one_in(2) {
        graphs::add_reverse(&mut graph, random);
    }
    let graph = with_floats(graphs::with_rule_columns(graph, random));
    let shards = Vec::from_iter((0..random.choose(&[2, 3, 4])).map(|_| {
        (
            random.choose(&[Own, Own, Own, Whole]),
            random.choose(&[0, 5_000, 1 << 20]),
        )
    }));
    let settings = settings(random.choose(&[1, 2]), random.choose(&[30_000, 1 << 20]));
    let group = Group::of(&graph, random.choose(&[4, 7]), &shards, settings);
    (graph, group)
}

/// An error must be the same too, by its code. Returns whether there was a reply.
#[track_caller]
pub fn assert_same(group: &Group, shard: &Served, request: &Value) -> bool {
    match (group.single.get(request), shard.get(request)) {
        (Ok(expected), Ok(found)) => {
            let differs = |name: &&String| found.tensors.get(*name) != expected.tensors.get(*name);
            let differing = Vec::from_iter(expected.tensors.keys().filter(differs));
            assert!(found == expected, "{differing:?} differ for {request}");
            true
        }
        (Err(expected), Err(found)) if expected.code() == found.code() => false,
        (expected, found) => panic!("{:?} and {:?} for {request}", expected.err(), found.err()),
    }
}

#[track_caller]
pub fn assert_all_same(group: &Group, request: &Value) {
    assert!(
        group
            .shards
            .iter()
            .all(|shard| assert_same(group, shard, request)),
        "{request}"
    );
}

#[test]
fn any_request_gets_a_single_servers_reply_from_any_shard() {
    let mut replies = 0;
    for case in 0..20 {
        let random = &mut Random::new(20_000 + case);
        let (graph, group) = random_group(random);
        for _ in 0..20 {
            let mut request = random_request(&graph, random);
            if random.one_in(3) {
                add_extras(&mut request, &graph, &[], random);
            }
            let mut ticket = request.ticket(&graph);
            let sample = &mut ticket["sample"];
            if let Some(dtype) = random.choose(&[None, Some("float16"), Some("int8")]) {
                sample["transfer_dtypes"] = json!({"f": dtype, "g": dtype});
            }
            if random.one_in(3) && request.extras.is_empty() {
                sample["aggregate"] = json!({"columns": ["f", "x"], "mean": random.one_in(2)});
            }
            if sample.get("negatives").is_some() && request.seeds.len() < 100 {
                sample["negatives"]["strict"] = random.one_in(2).into();
                sample["negatives"]["target_time"] = random.choose(&["", "born"]).into();
            }
            let shard = &group.shards[random.below(group.shards.len() as u64) as usize];
            if assert_same(&group, shard, &ticket) {
                assert_eq!(
                    shard.act("prepare", &ticket).unwrap(),
                    group.single.act("prepare", &ticket).unwrap()
                );
                replies += 1;
            }
        }
    }
    assert!(replies > 320, "{replies}");
}

#[test]
fn stored_links_reads_and_the_hottest_nodes_are_a_single_servers() {
    let mut replies = 0;
    for case in 0..12 {
        let random = &mut Random::new(21_000 + case);
        let (graph, group) = random_group(random);
        for edges in &graph.edge_types {
            let (name, count) = (graph.name_of(edges), edges.sources.len() as u64);
            let nodes = &graph.node_types[edges.target_type];
            let split = random.choose(&["", "kept"]);
            let rules = json!({&name: {"weight": random.choose(&["", "strength"]), "mask": split}});
            let links = json!({"edge_type": name, "all": split.is_empty(), "split": split,
                "batch_size": 50, "columns": ["w"], "weight": random.choose(&["", "strength"])});
            let mut timed = json!({"seeds": links, "fanout": [3], "time": {},
                "edge_rules": {&name: {"time": "when"}}, "negatives": {"amount": 1}});
            timed["seeds"]["time_column"] = "when".into();
            let of_nodes = json!({"node_type": nodes.name, "split": "odd", "batch_size": 20});
            let mut by_birth = json!({"seeds": of_nodes, "fanout": [2, 2], "time": {},
                "edge_rules": {&name: {"source_time": "born"}}});
            by_birth["seeds"]["time_column"] = "born".into();
            let ids = Vec::from_iter((0..count.min(40)).map(|_| random.below(count)));
            let sources = &graph.node_types[edges.source_type].name;
            let layout = ["DIRECTIONAL", "BLOCKS"][case as usize % 2];
            let hottest = |seeds: &Value| {
                let sample = json!({"seeds": seeds, "fanout": [3, 2], "edge_rules": rules, "layout": layout});
                let row_bytes = json!({sources: 3, &nodes.name: 1});
                json!({"hottest": {"sample": sample, "row_bytes": row_bytes, "budget": 40}})
            };
            let all = json!({"stop": count + u64::from(edges.undirected) * count / 3});
            for request in [
                json!({"sample": timed}),
                json!({"sample": by_birth}),
                hottest(&links),
                hottest(&of_nodes),
                json!({"read": {"edge_index": name, "range": all}}),
                json!({"read": {"edge_column": format!("{name}/g"), "ids": ids, "transfer_dtype": "int8"}}),
                json!({"read": {"node_column": format!("{}/x", nodes.name), "range": {"stop": nodes.count}}}),
            ] {
                let same = group
                    .shards
                    .iter()
                    .filter(|shard| assert_same(&group, shard, &request));
                replies += same.count();
            }
        }
    }
    assert!(replies > 300, "{replies}");
}

pub fn ring(nodes: u32, edges: u32) -> Graph {
    let random = &mut Random::new(5);
    let pairs = (0..edges).map(|edge| {
        let among = random.choose(&[nodes / 20, nodes]);
        (
            (random.below(among.into()) as u32 * 7_919) % nodes,
            edge % nodes,
        )
    });
    let graph = graphs::plain(nodes, &Vec::from_iter(pairs));
    with_floats(graphs::with_rule_columns(graph, random))
}

#[test]
fn merged_edges_are_found_across_shards() {
    let (inputs, store) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut graph = ring(200, 40_000);
    graph.edge_types[0].columns.truncate(1);
    graph.edge_types[0].time = None;
    let mut spec = graph.save(inputs.path());
    (spec.edges[0].coalesce, spec.edges[0].self_loops) = (true, Some(SelfLoops::Remove));
    spec.edges[0].columns[0].reduce = Some(Reduction::Max);
    let options = Options {
        partitions: 3,
        ..Options::default()
    };
    build(&spec, store.path(), &options).unwrap();
    let group = Group::of_store(store.path(), &THREE, settings(1, 1 << 16));
    for (start, stop) in [(0, 12_000), (9_000, 9_500), (7, 7)] {
        let range = json!({"start": start, "stop": stop});
        assert_all_same(&group, &json!({"read": {"edge_index": "", "range": range}}));
    }
}

#[test]
fn indexes_that_take_several_pages_from_each_peer_are_whole() {
    let pairs = Vec::from_iter((0..2_400_000u32).map(|edge| (edge % 50_021, edge / 48)));
    let mut graph = graphs::plain(50_021, &pairs);
    let kept = Vec::from_iter((0..2_400_000).map(|id| graphs::is_kept(0, id)));
    graph.edge_types[0].columns = vec![column("kept", Dtype::Bool, &kept)];
    let group = Group::of(&graph, 2, &[(Own, 0); 2], settings(1, 1 << 20));
    let rules = json!({"": {"mask": "kept", "mask_reverses_of": [""]}});
    let seeds = json!({"edge_type": "", "split": "kept", "shuffle": true, "batch_size": 4_000});
    let sample = json!({"seeds": seeds, "fanout": [-1], "edge_rules": rules});
    assert_all_same(&group, &json!({"sample": sample}));
}

#[test]
fn a_column_that_is_supplied_to_one_shard_steers_all() {
    let settings = Settings {
        index_bytes: 4 << 20,
        ..settings(1, 1 << 16)
    };
    let group = Group::of(&ring(300, 3_000), 3, &THREE, settings);
    let weights = Vec::from_iter((0..3_000).map(|id| graphs::strength(7, id)));
    let supplied = json!(SupplyRequest {
        owner: Some(Owner::EdgeType(String::new())),
        dtype: "float32".into(),
        values: bytemuck::cast_slice(&weights).to_vec().into(),
        ..Default::default()
    });
    let name = group.single.act("supply", &supplied).unwrap()["name"].clone();
    assert_eq!(
        group.shards[0].act("supply", &supplied).unwrap()["name"],
        name
    );
    let seeds = json!({"edge_type": "", "all": true, "batch_size": 900, "columns": [name]});
    let sample =
        |rule: Value| json!({"sample": {"seeds": seeds, "fanout": [3], "edge_rules": {"": rule}}});
    let request = sample(json!({"weight": name}));
    assert_all_same(&group, &request);

    // Only the last shard is made to drop it.
    for weight in ["strength", "odd", "kept"] {
        let seeds = json!({"all": true, "weight": "odd", "batch_size": 1});
        let rules = json!({"": {"weight": weight, "mask": "kept"}});
        let _ = group.shards[2].get(&json!({"sample": {"seeds": seeds, "edge_rules": rules}}));
    }
    assert_refused(
        &group.shards[0],
        &request,
        Code::Aborted,
        "again (at shard 2)",
    );
    group.shards[0].act("supply", &supplied).unwrap();
    assert_all_same(&group, &request);
}

/// Of the calls of one kind that a request causes: their count and their bytes.
fn traffic(shard: &Served, request: &Value, kind: &str) -> [f64; 2] {
    let now = || ["peer_calls_total", "peer_bytes_total"].map(|name| shard.metric(name, kind));
    let before = now();
    shard.get(request).unwrap();
    [0, 1].map(|at| now()[at] - before[at])
}

#[test]
fn a_hop_is_one_call_to_each_peer_and_each_way_to_cut_traffic_does() {
    let mut graph = ring(20_000, 200_000);
    graphs::add_reverse(&mut graph, &mut Random::new(0));
    let shards = [(Own, 0), (Whole, 0), (Own, 20_000 * 69 / 5)];
    let group = Group::of(&graph, 3, &shards, settings(1, 1 << 20));
    let [plain, whole, hot] = &group.shards[..] else {
        unreachable!()
    };
    eventually(|| hot.metric("hot_row_bytes", "") > 0.0);
    assert!(hot.metric("hot_row_bytes", "") <= shards[2].1 as f64);
    let mut request = json!({"sample": {
        "seeds": {"all": true, "shuffle": true, "batch_size": 30}, "fanout": [3, 3],
        "node_columns": {"names": ["f"]}, "edge_columns": {},
    }});
    assert_all_same(&group, &request);
    assert_eq!(traffic(plain, &request, "picks")[0], 4.0);
    assert_eq!(traffic(whole, &request, "picks")[0], 0.0);
    let [calls, wide] = traffic(plain, &request, "rows");
    assert_eq!(calls, 2.0);
    assert!(traffic(hot, &request, "rows")[1] < 0.6 * wide);
    request["sample"]["transfer_dtypes"] = json!({"f": "int8"});
    assert!(traffic(plain, &request, "rows")[1] < 0.5 * wide);
}

#[test]
fn what_an_owner_refuses_reaches_the_client_with_its_cause() {
    let mut graph = ring(300, 3_000);
    let bad = Vec::from_iter((0..3_000).map(|id| if id % 300 == 299 { -1f32 } else { 1.0 }));
    graph.edge_types[0]
        .columns
        .push(column("bad", Dtype::Float32, &bad));
    let huge = Vec::from_iter((0..600).map(|at| if at == 599 { 1e9f32 } else { 0.0 }));
    (graph.node_types[0].columns)
        .push(("huge".into(), Array::new(Dtype::Float32, &[300, 2], &huge)));
    let settings = Settings {
        max_batch_edges: 1_500,
        ..settings(1, 1 << 16)
    };
    let group = Group::of(&graph, 3, &THREE, settings);
    let shard = &group.shards[0];
    let weighted =
        json!({"sample": {"seeds": {"ids": [0]}, "edge_rules": {"": {"weight": "bad"}}}});
    let status = shard.act("prepare", &weighted).unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert!(status.message().contains("the weight -1"), "{status}");
    let narrow =
        json!({"read": {"node_column": "huge", "ids": [299], "transfer_dtype": "float16"}});
    assert_refused(shard, &narrow, Code::OutOfRange, "does not fit float16");
    let all = json!({"sample": {"seeds": {"all": true}, "fanout": [-1]}});
    assert_refused(shard, &all, Code::ResourceExhausted, "--max-batch-edges");
    let table = json!({"job": "j", "name": "h", "holder": "a", "width": 4});
    let status = shard.act("open_table", &table).unwrap_err();
    assert!(
        status.message().contains("shards keep no writable tables"),
        "{status}"
    );
}

#[test]
fn shards_whose_clients_fill_their_memory_and_threads_still_answer_each_other() {
    let settings = Settings {
        memory_bytes: 8 << 20,
        client_share: 1.0,
        queue_timeout: std::time::Duration::from_secs(600),
        ..settings(1, 1 << 20)
    };
    let group = Group::of(&ring(20_000, 200_000), 2, &[(Own, 0); 2], settings);
    let request = |index: usize| {
        let rule = json!({"mask": "kept", "mask_reverses_of": [""], "weight": "strength"});
        let seeds = json!({"edge_type": "", "all": true, "batch_size": 150});
        json!({"sample": {"seeds": seeds, "fanout": [8, 8], "batch_index": index % 3,
            "edge_rules": {"": rule}}})
    };
    let calls = (0..48).map(|index| {
        receive(
            group.shards[index % 2].another_client(),
            request(index).to_string().into(),
        )
    });
    let calls = future::try_join_all(Vec::from_iter(calls));
    let batches = group.single.runtime.block_on(calls).unwrap();
    let expected = [0, 1, 2].map(|index| group.single.get(&request(index)).unwrap());
    assert!(
        batches
            .iter()
            .zip(expected.iter().cycle())
            .all(|(found, wanted)| found == wanted)
    );
    for shard in &group.shards {
        eventually(|| {
            shard.metric("peer_memory_bytes", "") + shard.metric("memory_used_bytes", "") == 0.0
        });
    }
}
