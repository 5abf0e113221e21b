//! Random requests that mix every option, against the verifier.

use std::collections::BTreeMap;

use crate::graphs::{self, Random};
use crate::saved::Graph;
use crate::serving::{Served, settings};
use crate::verifier::{Layout, Links, Method, Request, Rule, Time, verify};

pub fn random_request(graph: &Graph, random: &mut Random) -> Request {
    let types = &graph.edge_types;
    let link_type = random.below(types.len() as u64) as usize;
    let count = random.choose(&[0, 1, 5, 40, 40, 1_200]);
    let mut nodes_of = |node_type: usize| -> Vec<u32> {
        let nodes = u64::from(graph.node_types[node_type].count);
        // Low numbers are the hubs, and many seeds at a hub would be slow to verify.
        let among = if count < 100 {
            nodes.min(random.choose(&[50, nodes]))
        } else {
            nodes
        };
        (0..count).map(|_| random.below(among) as u32).collect()
    };
    let (from, to) = (types[link_type].source_type, types[link_type].target_type);
    let (sources, targets) = (nodes_of(from), nodes_of(to));
    let negatives = random.choose(&[0.0, 0.3, 1.0, 2.0]);
    let links = random.one_in(2).then(|| Links {
        edge_type: link_type,
        targets: targets.clone(),
        negatives,
        triplet: negatives >= 1.0 && random.one_in(2),
    });

    let method = random.choose(&[Method::Labor, Method::LaborAcrossHops]);
    let method = if random.one_in(4) {
        method
    } else {
        Method::Neighbor
    };
    let is_free = method == Method::Neighbor;
    let time = (is_free && random.one_in(2)).then(|| Time {
        of_seeds: (0..count)
            .map(|_| random.below(90) as f64 / 2.0 - 12.0)
            .collect(),
        strict: random.one_in(2),
        window: random.choose(&[None, None, Some(0.0), Some(7.0), Some(12.5)]),
        last: random.one_in(3),
    });
    let rules = (0..types.len()).map(|index| {
        let ends = (types[index].source_type, types[index].target_type);
        let mut opposed: Vec<usize> = (0..types.len())
            .filter(|&other| (types[other].target_type, types[other].source_type) == ends)
            .collect();
        opposed.retain(|_| random.one_in(2));
        Rule {
            weight: random.one_in(3),
            mask: random.one_in(3),
            time: time.is_some() && random.one_in(2),
            source_time: time.is_some() && !random.one_in(4),
            exclude_links: links.is_some() && ends == (from, to) && random.one_in(2),
            exclude_reversed_links: links.is_some() && ends == (to, from) && random.one_in(2),
            mirror_of: opposed.last().copied(),
            mask_reverses_of: opposed,
        }
    });
    let rules = rules.collect();
    let (hops, fanouts) = match count {
        0..=1 => (random.choose(&[0, 2, 3]), &[-1, 0, 1, 3, 7, 65][..]),
        2..=5 => (2, &[0, 1, 3, 7, 65][..]),
        6..=40 => (2, &[0, 1, 2, 3, 7][..]),
        _ => (1, &[1, 5][..]),
    };
    let layouts = [
        Layout::Directional,
        Layout::Blocks,
        Layout::Bidirectional,
        Layout::Induced,
    ];
    Request {
        seed_type: to,
        seeds: if links.is_some() { sources } else { targets },
        fanouts: (types.iter())
            .map(|_| (0..hops).map(|_| random.choose(fanouts)).collect())
            .collect(),
        replace: is_free && random.one_in(4),
        seed: random.below(u64::MAX),
        epoch: random.below(5),
        batch_index: random.below(5),
        layout: random.choose(&layouts),
        disjoint: is_free && random.one_in(4),
        links,
        method,
        time,
        rules,
        ..Request::default()
    }
}

#[test]
fn every_mix_of_options_matches_the_verifier_in_any_layout() {
    let mut edges_checked = BTreeMap::new();
    for case in 0..60 {
        let random = &mut Random::new(1_000 + case);
        let mut graph =
            graphs::random_of_sizes(random, &[2, 30, 300, 3_000], &[0, 300, 1_500, 3_000]);
        if random.one_in(2) {
            graphs::add_reverse(&mut graph, random);
        }
        let graph = graphs::with_rule_columns(graph, random);
        let servers = [(1, 1), (random.choose(&[2, 7]), 3)].map(|(partitions, threads)| {
            Served::store(graph.to_store(partitions), settings(threads, 1 << 16))
        });
        for _ in 0..12 {
            let request = random_request(&graph, random);
            let [simple, other] =
                [0, 1].map(|at| servers[at].get(&request.ticket(&graph)).unwrap());
            let edges = verify(&graph, &request, &simple);
            assert!(
                simple == other,
                "case {case} differs by layout: {request:?}"
            );
            let last = request.time.as_ref().map(|time| time.last);
            for trait_ in [
                format!("{:?}", request.layout),
                format!("{:?}", request.method),
                format!("last {last:?}"),
                format!("links {}", request.links.is_some()),
            ] {
                *edges_checked.entry(trait_).or_insert(0) += edges;
            }
        }
    }
    assert_eq!(edges_checked.len(), 12);
    assert!(
        edges_checked.values().all(|&edges| edges > 20_000),
        "{edges_checked:?}"
    );
}
