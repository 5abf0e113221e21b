//! Frequency tests. A repeated seed draws afresh, so one batch holds thousands of draws.

use std::collections::HashMap;
use std::hash::Hash;

use serde_json::json;

use crate::graphs::star;
use crate::serving::Served;

/// The ranks drawn at a hub of this degree, `fanout` for each of `draws` seeds.
fn draw(degree: u32, fanout: usize, draws: usize, replace: bool) -> Vec<Vec<u32>> {
    let request = json!({"sample": {
        "seeds": {"ids": vec![0; draws]}, "fanout": [fanout], "replace": replace,
        "node_columns": {}, "edge_columns": {},
    }});
    let batch = Served::graph(&star(degree)).get(&request).unwrap();
    let ids = batch.get::<u32>("node/to/node/e_id");
    assert_eq!(ids.len(), fanout * draws);
    ids.chunks(fanout).map(<[u32]>::to_vec).collect()
}

/// Pearson's test, allowing five standard deviations. The chances need not add up to 1.
pub fn assert_frequencies<T: Hash + Eq>(
    outcomes: impl Iterator<Item = T>,
    chances: impl Fn(&T) -> f64,
    possible: usize,
) {
    let mut counts: HashMap<T, f64> = HashMap::new();
    outcomes.for_each(|outcome| *counts.entry(outcome).or_default() += 1.0);
    assert_eq!(counts.len(), possible);
    let scale = counts.values().sum::<f64>() / counts.keys().map(&chances).sum::<f64>();
    let chi_squared: f64 = (counts.iter())
        .map(|(outcome, count)| (count, scale * chances(outcome)))
        .map(|(count, expected)| (count - expected).powi(2) / expected)
        .sum();
    let freedom = (possible - 1) as f64;
    assert!(
        chi_squared <= freedom + 5.0 * (2.0 * freedom).sqrt(),
        "{chi_squared} at {freedom} degrees of freedom"
    );
}

pub fn assert_uniform<T: Hash + Eq>(outcomes: impl Iterator<Item = T>, possible: usize) {
    assert_frequencies(outcomes, |_| 1.0, possible);
}

pub fn sorted(mut ranks: Vec<u32>) -> Vec<u32> {
    ranks.sort_unstable();
    ranks
}

#[test]
fn every_subset_is_equally_likely() {
    for (degree, fanout, subsets) in [(4, 1, 4), (4, 2, 6), (4, 3, 4), (9, 4, 126), (70, 2, 2_415)]
    {
        assert_uniform(
            draw(degree, fanout, 100_000, false).into_iter().map(sorted),
            subsets,
        );
    }
}

#[test]
fn every_subset_is_equally_likely_on_both_sides_of_the_change_of_algorithm() {
    for (degree, fanout, subsets) in [(66, 64, 2_145), (66, 65, 66), (67, 65, 2_211)] {
        let draws = draw(degree, fanout, 50_000, false).into_iter();
        assert_uniform(draws.map(sorted), subsets);
    }
}

#[test]
fn every_sequence_is_equally_likely_with_replacement() {
    assert_uniform(draw(3, 4, 50_000, true).into_iter(), 81);
}

#[test]
fn a_hub_favours_none_of_its_edges() {
    for (degree, fanout, replace) in [
        (40_000, 1, false),
        (40_000, 10, false),
        (50_000, 2, false),
        (40_000, 500, false),
        (40_000, 10, true),
    ] {
        let draws = draw(degree, fanout, 1_200_000 / fanout, replace);
        assert_uniform(draws.into_iter().flatten(), degree as usize);
    }
}

#[test]
fn neighbouring_rows_draw_independently() {
    let draws = draw(10, 1, 100_000, false);
    assert_uniform(draws.chunks(2), 100);
}
