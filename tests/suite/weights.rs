//! Frequencies under weights, masks and LABOR, against the exact chances.

use hopfeed_store::Dtype;
use serde_json::{Value, json};

use crate::graphs::{column, plain, star};
use crate::serving::Served;
use crate::uniformity::{assert_frequencies, assert_uniform, sorted};

const E_ID: &str = "node/to/node/e_id";

fn weighted_star(weights: &[f64]) -> Served {
    let mut graph = star(weights.len() as u32);
    let kept: Vec<bool> = weights.iter().map(|&weight| weight > 0.0).collect();
    graph.edge_types[0].columns = vec![
        column("weight", Dtype::Float64, weights),
        column("kept", Dtype::Bool, &kept),
    ];
    Served::graph(&graph)
}

fn draw(
    served: &Served,
    rule: Value,
    (fanout, replace): (usize, bool),
    draws: usize,
) -> Vec<Vec<u32>> {
    let request = json!({"sample": {
        "seeds": {"ids": vec![0; draws]}, "fanout": [fanout], "replace": replace,
        "edge_rules": {"": rule}, "node_columns": {}, "edge_columns": {},
    }});
    let ids = served.get(&request).unwrap().get::<u32>(E_ID);
    assert_eq!(ids.len(), fanout * draws);
    ids.chunks(fanout).map(<[u32]>::to_vec).collect()
}

/// The chance of drawing these in turn, each in proportion to the weights that are left.
fn in_turn(weights: &[f64], ids: &[u32]) -> f64 {
    let left = |taken: &[u32]| -> f64 {
        let is_left = |id: &usize| !taken.contains(&(*id as u32));
        (0..weights.len())
            .filter(is_left)
            .map(|id| weights[id])
            .sum()
    };
    ((0..ids.len()).map(|turn| weights[ids[turn] as usize] / left(&ids[..turn]))).product()
}

#[test]
fn each_pick_is_in_proportion_to_the_weights_that_are_left() {
    // In the second, the largest weight makes nearly all later tries fail, and dwarfs any sum.
    for (weights, possible) in [
        ([1.0, 0.0, 2.0, 3.0, 4.0], 24),
        ([1.0, 1e30, 2.0, 3.0, 4.0], 12),
    ] {
        let draws = draw(
            &weighted_star(&weights),
            json!({"weight": "weight"}),
            (3, false),
            100_000,
        );
        assert_frequencies(draws.into_iter(), |ids| in_turn(&weights, ids), possible);
    }
}

#[test]
fn picks_with_replacement_are_independent() {
    let weights = [1.0, 0.0, 5.0];
    let draws = draw(
        &weighted_star(&weights),
        json!({"weight": "weight"}),
        (4, true),
        100_000,
    );
    let chance = |ids: &Vec<u32>| ids.iter().map(|&id| weights[id as usize]).product();
    assert_frequencies(draws.into_iter(), chance, 16);
}

#[test]
fn every_subset_of_what_a_mask_keeps_is_equally_likely() {
    for every in [2, 40] {
        let weights: Vec<f64> = (0..6 * every)
            .map(|id| f64::from(id % every == 1))
            .collect();
        let draws = draw(
            &weighted_star(&weights),
            json!({"mask": "kept"}),
            (3, false),
            20_000,
        );
        assert!(draws.iter().flatten().all(|id| id % every == 1));
        assert_uniform(draws.into_iter().map(sorted), 20);
    }
}

#[test]
fn a_hub_is_drawn_by_its_weights() {
    let weights: Vec<f64> = (0..50_000).map(|id| f64::from(1 + id % 5)).collect();
    let draws = draw(
        &weighted_star(&weights),
        json!({"weight": "weight"}),
        (10, false),
        50_000,
    );
    let buckets = draws.into_iter().flatten().map(|id| (id / 1_000, id % 5));
    assert_frequencies(buckets, |bucket| f64::from(1 + bucket.1), 250);
}

/// Many targets, each with the same pattern of edges from sources of its own, so that one batch
/// holds many independent LABOR draws. Returns the places in the pattern and the weights.
fn labor(sources: &[u32], weights: &[f32], fanout: usize) -> Vec<Vec<(usize, f32)>> {
    const TARGETS: u32 = 40_000;
    let width = sources.len() as u32;
    let pattern =
        |target: u32| (sources.iter()).map(move |source| (target * width + source, target));
    let mut graph = plain(
        TARGETS * width,
        &(0..TARGETS).flat_map(pattern).collect::<Vec<_>>(),
    );
    graph.node_types[0].columns.clear();
    let mut rule = json!({});
    if !weights.is_empty() {
        let all = weights.repeat(TARGETS as usize);
        graph.edge_types[0].columns = vec![column("weight", Dtype::Float32, &all)];
        rule["weight"] = "weight".into();
    }
    let request = json!({"sample": {
        "seeds": {"all": true, "batch_size": TARGETS}, "fanout": [fanout], "method": "LABOR",
        "edge_rules": {"": rule},
    }});
    let batch = Served::graph(&graph).get(&request).unwrap();
    let places = batch
        .get::<u32>(E_ID)
        .into_iter()
        .map(|id| (id % width) as usize);
    let picks: Vec<_> = places
        .zip(batch.get("node/to/node/sampled/weight"))
        .collect();
    assert_eq!(picks.len(), TARGETS as usize * fanout);
    picks.chunks(fanout).map(<[_]>::to_vec).collect()
}

#[test]
fn labor_makes_every_subset_of_sources_equally_likely() {
    let draws = labor(&[0, 1, 2, 3, 4, 5], &[], 2);
    assert!(draws.iter().flatten().all(|pick| pick.1 == 1.0));
    let pairs =
        (draws.iter()).map(|picks| sorted(picks.iter().map(|pick| pick.0 as u32).collect()));
    assert_uniform(pairs, 15);
}

#[test]
fn the_weights_of_labor_estimate_the_mean_also_among_parallel_edges() {
    for (sources, weights, fanout) in [
        ([0, 1, 1, 2, 3, 4], &[1.0, 0.0, 2.0, 3.0, 30.0, 4.0][..], 3),
        ([0, 0, 0, 1, 2, 2], &[], 1),
        ([0, 0, 0, 0, 1, 2], &[], 3),
    ] {
        let draws = labor(&sources, weights, fanout);
        let mut shares = [0.0; 6];
        for &(place, weight) in draws.iter().flatten() {
            shares[place] += f64::from(weight) / (fanout * draws.len()) as f64;
        }
        for (place, share) in shares.into_iter().enumerate() {
            let exact = weights
                .get(place)
                .map_or(1.0 / 6.0, |&weight| f64::from(weight) / 40.0);
            assert!((share - exact).abs() <= 0.05 * exact, "{shares:?}");
        }
    }
}

#[test]
fn labor_targets_with_the_same_sources_agree_on_them() {
    let pairs: Vec<_> = (0..2_000)
        .map(|edge| (20 + edge % 100, edge / 100))
        .collect();
    let request = json!({"sample": {
        "seeds": {"all": true, "batch_size": 20}, "fanout": [5], "method": "LABOR",
    }});
    let batch = Served::graph(&plain(120, &pairs)).get(&request).unwrap();
    assert_eq!(batch.header.num_sampled_nodes["node"].hops, [20, 5]);
    assert_eq!(batch.header.num_sampled_edges["node/to/node"].hops, [100]);
}

#[test]
fn seeds_are_drawn_from_their_list_by_weight() {
    let mut graph = plain(8, &[]);
    let weights = [9u8, 1, 9, 0, 9, 3, 9, 6];
    (graph.node_types[0].columns).push(column("rarity", Dtype::Uint8, &weights));
    let served = Served::graph(&graph);
    let seeds = json!({
        "split": "odd", "weight": "rarity", "num_draws": 50_000, "batch_size": 20_000,
        "send_positions": true,
    });
    let batches = served.batches(&served.info(&json!({"sample": {"seeds": seeds}})).unwrap());
    let nodes: Vec<u32> = (batches.iter().flat_map(|batch| batch.get("node/n_id"))).collect();
    let positions = (batches.iter()).flat_map(|batch| batch.get::<u64>("node/input/position"));
    assert!(positions.eq(nodes.iter().map(|&node| u64::from(node / 2))));
    assert_eq!(nodes.len(), 50_000);
    assert_frequencies(nodes.into_iter(), |&node| weights[node as usize].into(), 3);
}
