//! Batches through a real socket: cases to check by eye, then random ones against the verifier.

use hopfeed_store::Dtype;
use serde_json::json;

use crate::graphs::{self, Random, feature, plain, star, weight};
use crate::serving::{Received, Served, settings};
use crate::verifier::{Request, verify};

const EDGE_INDEX: &str = "node/to/node/edge_index";
const E_ID: &str = "node/to/node/e_id";

fn sample(served: &Served, seeds: &[u32], fanout: &[i64], seed: u64) -> Received {
    let request = json!({"sample": {"seeds": {"ids": seeds}, "fanout": fanout, "seed": seed}});
    served.get(&request).unwrap()
}

#[test]
fn two_hops_of_a_six_node_graph() {
    let graph = plain(6, &[(2, 0), (1, 0), (3, 1), (0, 2), (4, 2), (5, 4)]);
    let batch = sample(&Served::graph(&graph), &[0], &[-1, -1], 0);
    assert_eq!(batch.get::<u32>("node/n_id"), [0, 1, 2, 3, 4]);
    assert_eq!(batch.get::<u32>(EDGE_INDEX), [1, 2, 3, 0, 4, 0, 0, 1, 2, 2]);
    assert_eq!(batch.get::<u32>(E_ID), [1, 0, 2, 3, 4]);
    assert_eq!(batch.header.num_sampled_nodes["node"].hops, [1, 2, 2]);
    assert_eq!(batch.header.num_sampled_edges["node/to/node"].hops, [2, 3]);
}

#[test]
fn a_repeated_seed_has_its_own_row_and_draw() {
    let served = Served::graph(&plain(3, &[(0, 2), (1, 2)]));
    let mut pairs: Vec<Vec<u32>> = (0..64)
        .map(|seed| sample(&served, &[2, 2], &[1], seed))
        .inspect(|batch| {
            assert_eq!(batch.get::<u32>("node/n_id")[..2], [2, 2]);
            assert_eq!(batch.get::<u32>(EDGE_INDEX)[2..], [0, 1]);
        })
        .map(|batch| batch.get(E_ID))
        .collect();
    pairs.sort();
    pairs.dedup();
    assert_eq!(pairs, [[0, 0], [0, 1], [1, 0], [1, 1]]);
}

#[test]
fn edges_from_a_repeated_seed_point_at_its_first_row() {
    let batch = sample(
        &Served::graph(&plain(3, &[(2, 1), (0, 1)])),
        &[2, 2, 1],
        &[-1],
        0,
    );
    assert_eq!(batch.get::<u32>("node/n_id"), [2, 2, 1, 0]);
    assert_eq!(batch.get::<u32>(EDGE_INDEX), [3, 0, 2, 2]);
}

#[test]
fn an_isolated_seed_comes_back_alone_with_its_features() {
    let batch = sample(
        &Served::graph(&plain(4, &[(0, 1), (1, 2)])),
        &[3],
        &[2, 2],
        0,
    );
    assert_eq!(batch.get::<u32>("node/n_id"), [3]);
    assert_eq!(
        batch.get::<i32>("node/x"),
        [0, 1, 2].map(|at| feature(0, 3, at))
    );
    assert_eq!(batch.shape(EDGE_INDEX), [2, 0]);
}

#[test]
fn loops_and_parallel_edges_keep_their_ids_and_columns() {
    let batch = sample(
        &Served::graph(&plain(2, &[(0, 0), (1, 0), (1, 0)])),
        &[0],
        &[-1, -1],
        0,
    );
    assert_eq!(batch.get::<u32>("node/n_id"), [0, 1]);
    assert_eq!(batch.get::<u32>(E_ID), [0, 1, 2]);
    assert_eq!(
        batch.get::<i64>("node/to/node/w"),
        [0, 1, 2].map(|id| weight(0, id))
    );
}

#[test]
fn types_that_are_never_reached_are_present_and_empty() {
    let mut graph = plain(2, &[(1, 0)]);
    graph.node_types.push(graphs::nodes(1, "far", 3));
    graph.edge_types.push(graphs::edges(1, "near", &[(0, 2)]));
    graph.edge_types[1].target_type = 1;
    let request = json!({"sample": {"seeds": {"node_type": "node", "ids": [0]}, "fanout": [2, 2]}});
    let batch = Served::graph(&graph).get(&request).unwrap();
    assert_eq!(batch.shape("node/near/far/edge_index"), [2, 0]);
    assert_eq!(batch.shape("far/x"), [0, 3]);
    assert_eq!(batch.header.num_sampled_nodes["far"].hops, [0, 0, 0]);
}

#[test]
fn seeds_of_several_types_share_one_batch() {
    let mut graph = plain(3, &[(1, 0)]);
    graph.node_types.push(graphs::nodes(1, "far", 3));
    graph.edge_types.push(graphs::edges(1, "near", &[(0, 2)]));
    graph.edge_types[1].target_type = 1;
    let seeds =
        json!({"ids": [2, 2, 1], "id_types": ["far", "node", "far"], "columns": ["far/odd"]});
    let request = json!({"sample": {"seeds": seeds, "fanout": [2, 2], "disjoint": true}});
    let batch = Served::graph(&graph).get(&request).unwrap();
    assert_eq!(batch.get::<u32>("node/n_id"), [2, 0, 1]);
    assert_eq!(batch.get::<u32>("node/sampled/batch"), [0, 1, 1]);
    assert_eq!(batch.get::<u32>("far/n_id"), [2, 1]);
    assert_eq!(batch.get::<u8>("far/seed/odd"), [0, 1]);
}

#[test]
fn a_window_is_exact_at_times_that_floats_would_round() {
    const NOW: i64 = 1_700_000_000_000_000_129;
    let mut graph = star(4);
    let times = [NOW - 101, NOW - 100, NOW, NOW + 1];
    (graph.edge_types[0].columns).push(graphs::column("when", Dtype::Int64, &times));
    let served = Served::graph(&graph);
    for (window, ids) in [("0.5", &[2][..]), ("100.5", &[1, 2]), ("inf", &[0, 1, 2])] {
        let request = json!({"sample": {
            "seeds": {"ids": [0], "times": [NOW.to_string()]}, "fanout": [-1],
            "time": {"window": window}, "edge_rules": {"": {"time": "when"}},
        }});
        assert_eq!(served.get(&request).unwrap().get::<u32>(E_ID), ids);
    }
}

#[test]
fn a_hub_is_the_same_however_its_edges_are_cut_into_tasks() {
    let graph = star(150_000);
    let servers =
        [1, 3].map(|threads| Served::store(graph.to_store(2), settings(threads, 1 << 16)));
    for (fanout, replace) in [(-1, false), (100_000, false), (200_000, true)] {
        let request = Request {
            seeds: vec![7, 0],
            fanouts: vec![vec![fanout]],
            replace,
            ..Request::default()
        };
        for served in &servers {
            let batch = served.get(&request.ticket(&graph)).unwrap();
            assert!(verify(&graph, &request, &batch) >= 100_000);
        }
    }
}

#[test]
fn random_batches_match_the_verifier_in_any_layout() {
    let mut edges_checked = 0;
    for case in 0..40 {
        let random = &mut Random::new(case);
        let graph = graphs::random(random);
        let layouts = [
            (1, 1, 1 << 20),
            (
                random.choose(&[2, 4, 13]),
                2,
                random.choose(&[1_000, 50_001]),
            ),
        ];
        let servers = layouts.map(|(partitions, threads, chunk_bytes)| {
            Served::store(graph.to_store(partitions), settings(threads, chunk_bytes))
        });
        for _ in 0..4 {
            let seed_type = random
                .choose(&graph.edge_types.iter().collect::<Vec<_>>())
                .target_type;
            let count = graph.node_types[seed_type].count.into();
            let seeds: Vec<u32> = (0..random.choose(&[0, 1, 6, 100, 1_500]))
                .map(|_| random.below(count) as u32)
                .collect();
            // Many seeds that repeat a hub would make millions of edges at -1.
            let widest = if seeds.len() > 6 && count < 1_000 {
                9
            } else {
                -1
            };
            let hops = random.choose(&[0, 1, 2, 2, 3, 3]);
            let request = Request {
                seed_type,
                seeds,
                fanouts: (graph.edge_types.iter())
                    .map(|_| {
                        (0..hops)
                            .map(|_| random.choose(&[widest, 0, 1, 3, 7, 64, 65]))
                            .collect()
                    })
                    .collect(),
                replace: random.below(3) == 0,
                seed: random.below(u64::MAX),
                epoch: random.below(5),
                batch_index: random.below(5),
                ..Request::default()
            };
            let [simple, other] =
                [0, 1].map(|at| servers[at].get(&request.ticket(&graph)).unwrap());
            edges_checked += verify(&graph, &request, &simple);
            assert!(simple == other, "case {case} differs between {layouts:?}");
        }
    }
    assert!(edges_checked > 500_000, "only {edges_checked} edges");
}

#[test]
fn every_part_of_the_key_changes_the_draw() {
    let served = Served::graph(&star(1_000));
    let draw = |field: &str, value: u64| {
        let request = json!({"sample": {"seeds": {"ids": [0]}, "fanout": [5], field: value}});
        served.get(&request).unwrap().get::<u32>(E_ID)
    };
    let mut draws = vec![
        draw("seed", 0),
        draw("seed", 1),
        draw("epoch", 1),
        draw("batch_index", 1),
    ];
    assert_eq!(draws[0], draw("draw_version", 1));
    draws.push(sample(&served, &[0, 1], &[5], 0).get(E_ID));
    draws.sort();
    draws.dedup();
    assert_eq!(draws.len(), 5);
}

#[test]
fn leaving_out_columns_and_ids_leaves_the_draw_alone() {
    let served = Served::graph(&star(100));
    let full = sample(&served, &[0], &[5], 0);
    let request = json!({"sample": {
        "seeds": {"ids": [0]}, "fanout": [5],
        "node_columns": {"names": ["odd"]}, "edge_columns": {}, "edge_ids": false,
    }});
    let lean = served.get(&request).unwrap();
    assert!(
        lean.tensors
            .keys()
            .eq(["node/n_id", "node/odd", EDGE_INDEX])
    );
    assert!((lean.tensors.iter()).all(|(name, tensor)| full.tensors[name] == *tensor));
}

/// Version 1 of the draws is a promise, so these numbers may never change.
#[test]
fn a_literal_ticket_gives_the_batch_it_always_has() {
    let ticket = r#"{"sample": {"seeds": {"all": true, "batch_size": 3, "shuffle": true},
                     "fanout": [2], "seed": 7, "epoch": 1, "batch_index": 2}}"#;
    let pairs: Vec<_> = (0..400).map(|edge| (edge % 20, edge / 20)).collect();
    let batch = Served::graph(&plain(20, &pairs))
        .get_raw(ticket.into())
        .unwrap();
    assert_eq!(batch.get::<u32>(E_ID), [258, 240, 370, 360, 127, 136]);
}
