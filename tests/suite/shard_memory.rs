//! Shards divide a ranking and a list of stored links, so both work where neither fits one shard.

use std::collections::HashSet;
use std::time::Duration;

use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Dtype;
use hopfeed_store::Topology::{Own, Whole};
use serde_json::{Value, json};
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::graphs::{self, Random, column};
use crate::groups::Group;
use crate::saved::Graph;
use crate::serving::{Served, settings};
use crate::shards::{assert_all_same, assert_same};

const NODES: u32 = 1_200_000;
const EDGES: u32 = 2_400_000;

/// Its sources are skewed, and its split is the last quarter of the ids.
fn large() -> Graph {
    let random = &mut Random::new(3);
    let mut node = || random.below(NODES.into()) as u32;
    let pairs = Vec::from_iter((0..EDGES).map(|_| (node().min(node()), node())));
    let mut graph = graphs::plain(NODES, &pairs);
    let late = Vec::from_iter((0..EDGES).map(|id| u8::from(id >= EDGES / 4 * 3)));
    let strength = Vec::from_iter((0..EDGES).map(|id| 0.1 * (id % 7) as f32));
    graph.edge_types[0].columns = vec![
        column("late", Dtype::Bool, &late),
        column("strength", Dtype::Float32, &strength),
    ];
    graph
}

fn nodes(served: &Served, request: &Value) -> Vec<u32> {
    served.get(request).unwrap().get("node/n_id")
}

#[test]
fn a_ranking_and_stored_links_work_where_the_whole_of_them_is_refused() {
    let tight = Settings {
        index_bytes: 9 << 20,
        memory_bytes: 56 << 20,
        // The pages of four shards queue for one thread, and this client does not ask again.
        queue_timeout: Duration::from_secs(120),
        ..settings(1, 1 << 20)
    };
    // A shard with all edges works alone for its own clients, and takes part for the others'.
    let shards = [(Own, 0), (Own, 0), (Own, 0), (Whole, 0)];
    let group = Group::of(&large(), 4, &shards, tight);
    let (divided, alone) = (&group.shards[..2], &group.shards[3]);

    let sample = json!({"seeds": {"all": true, "batch_size": 4_000}, "fanout": [2, 2]});
    let row_bytes = json!({"node": 1});
    let ranking = json!({"hottest": {"sample": sample, "row_bytes": row_bytes, "budget": 200_000}});
    assert_refused(alone, &ranking, Code::ResourceExhausted, "--memory");
    let expected: HashSet<u32> = nodes(&group.single, &ranking).into_iter().collect();
    let found = nodes(&divided[0], &ranking);
    assert!(found.len() == 200_000 && found.is_sorted_by(|left, right| left < right));
    // Sums in another order may round a node across the cutoff.
    let others = found.iter().filter(|node| !expected.contains(node));
    assert!(others.count() < 20);

    let links = json!({"edge_type": "", "all": true, "shuffle": true, "batch_size": 500});
    let mut request = json!({"sample": {"seeds": links, "fanout": [2], "batch_index": 7}});
    assert_refused(alone, &request, Code::ResourceExhausted, "--index-memory");
    assert!((divided.iter()).all(|shard| assert_same(&group, shard, &request)));
    request["sample"]["seeds"]["weight"] = "strength".into();
    assert!(assert_same(&group, &divided[1], &request));
    // These lie in one quarter of the ids, and are divided evenly all the same.
    let late = json!({"edge_type": "", "split": "late", "shuffle": true, "batch_size": 500});
    assert!(assert_same(
        &group,
        &divided[0],
        &json!({"sample": {"seeds": late}})
    ));

    // The links have pushed the ranking out of every shard's indexes.
    assert!(nodes(&divided[1], &ranking) == found);
}

#[test]
fn each_peer_is_sent_the_seeds_of_a_ranking_once() {
    // With so few edges, the counted seeds outweigh all that a ranking sends otherwise.
    let pairs = Vec::from_iter((0..100).map(|id| (id * 4_999, 499_999 - id * 4_999)));
    let graph = graphs::plain(500_000, &pairs);
    let group = Group::of(&graph, 6, &[(Own, 0); 6], settings(1, 1 << 20));
    let sent = |shard: &Served| shard.metric("peer_bytes_total", "other");
    let before = Vec::from_iter(group.shards.iter().map(sent));
    for batch_size in 4_000..4_008 {
        let sample = json!({"seeds": {"all": true, "batch_size": batch_size}, "fanout": [2]});
        let ranking = json!({"hottest": {"sample": sample, "row_bytes": {"node": 1}, "budget": 9}});
        assert_eq!(nodes(&group.shards[0], &ranking).len(), 9);
    }
    for (place, (shard, before)) in group.shards.iter().zip(before).enumerate() {
        let bytes = sent(shard) - before;
        // The seeds take a megabyte, for each of eight rankings and five peers.
        let megabytes = if place == 0 { 40.0 } else { 0.0 };
        assert_eq!((bytes / 1e6).round(), megabytes, "shard {place}");
    }
}

#[test]
fn parts_without_links_or_without_weight_change_no_draw() {
    let pairs = Vec::from_iter((0..900).map(|id| (id * 7 % 60, id * 11 % 60)));
    let mut graph = graphs::plain(60, &pairs);
    let flags = |is_in: fn(u32) -> bool| Vec::from_iter((0..900).map(|id| u8::from(is_in(id))));
    let weights = |of: fn(u32) -> f32| Vec::from_iter((0..900).map(of));
    graph.edge_types[0].columns = vec![
        column("two", Dtype::Bool, &flags(|id| id == 450 || id == 899)),
        column("none", Dtype::Bool, &flags(|_| false)),
        column(
            "middle",
            Dtype::Float32,
            &weights(|id| f32::from(id / 30 == 15) / 3.0),
        ),
        column("zero", Dtype::Float32, &weights(|_| 0.0)),
        column("bad", Dtype::Float32, &weights(|id| 898.5 - id as f32)),
    ];
    let group = Group::of(&graph, 3, &[(Own, 0); 3], settings(1, 1 << 16));
    let request = |split: &str, weight: &str| {
        let seeds = json!({"edge_type": "", "all": split.is_empty(), "split": split,
            "weight": weight, "send_positions": true});
        json!({"sample": {"seeds": seeds, "fanout": [2]}})
    };
    for (split, weight) in [("two", ""), ("none", ""), ("", "middle"), ("two", "middle")] {
        assert_all_same(&group, &request(split, weight));
    }
    for shard in &group.shards {
        let invalid = Code::InvalidArgument;
        assert_refused(shard, &request("", "zero"), invalid, "every weight");
        assert_refused(shard, &request("", "bad"), invalid, "the weight -0.5");
    }
}
