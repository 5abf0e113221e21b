//! Graphs for tests: small ones to check by eye, and seeded random ones.

use hopfeed::sample::{Key, Purpose};
use hopfeed::store::Dtype;

use crate::saved::{Array, Edges, Graph, Nodes};

pub struct Random(Key);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Key::new(Purpose::Demo).with(u64::MAX - 1).with(seed))
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.with(0);
        self.0.below(bound)
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }
}

/// What the column `x` holds, so that a row tells whose it is.
pub fn feature(node_type: usize, node: u32, index: u64) -> i32 {
    (node as i32 * 7 + index as i32) * 3 + node_type as i32
}

/// What the edge column `w` holds.
pub fn weight(edge_type: usize, id: u64) -> i64 {
    -(id as i64) * 5 - edge_type as i64
}

pub const FEATURES: u64 = 3;

pub fn nodes(index: usize, name: &str, count: u32) -> Nodes {
    let rows = u64::from(count);
    let x: Vec<i32> = (0..count)
        .flat_map(|node| (0..FEATURES).map(move |at| feature(index, node, at)))
        .collect();
    let odd: Vec<bool> = (0..count).map(|node| node % 2 == 1).collect();
    Nodes {
        name: name.into(),
        count,
        columns: vec![
            ("x".into(), Array::new(Dtype::Int32, &[rows, FEATURES], &x)),
            ("odd".into(), Array::new(Dtype::Bool, &[rows], &odd)),
        ],
        ids: None,
    }
}

pub fn edges(index: usize, relation: &str, pairs: &[(u32, u32)]) -> Edges {
    let count = pairs.len() as u64;
    let weights: Vec<i64> = (0..count).map(|id| weight(index, id)).collect();
    Edges {
        relation: relation.into(),
        sources: pairs.iter().map(|pair| pair.0).collect(),
        targets: pairs.iter().map(|pair| pair.1).collect(),
        columns: vec![("w".into(), Array::new(Dtype::Int64, &[count], &weights))],
        ..Edges::default()
    }
}

pub fn plain(count: u32, pairs: &[(u32, u32)]) -> Graph {
    Graph {
        node_types: vec![nodes(0, "node", count)],
        edge_types: vec![edges(0, "to", pairs)],
    }
}

/// Every other node points at node 0. Edge `i` comes from node `i + 1`.
pub fn star(degree: u32) -> Graph {
    let pairs: Vec<_> = (1..=degree).map(|leaf| (leaf, 0)).collect();
    plain(degree + 1, &pairs)
}

/// Has hubs, loops, parallel edges and isolated nodes, and from one to three types of each kind.
pub fn random(random: &mut Random) -> Graph {
    random_of_sizes(random, &[1, 9, 300, 5_000, 60_000], &[0, 20, 2_000, 40_000])
}

pub fn random_of_sizes(random: &mut Random, node_counts: &[u32], edge_counts: &[u32]) -> Graph {
    let node_types: Vec<Nodes> = (0..random.choose(&[1, 1, 2, 3]))
        .map(|index| nodes(index, &format!("n{index}"), random.choose(node_counts)))
        .collect();
    let edge_types = (0..random.choose(&[1, 1, 2, 3]))
        .map(|index| {
            let ends = [(); 2].map(|()| random.below(node_types.len() as u64) as usize);
            let pairs: Vec<(u32, u32)> = (0..random.choose(edge_counts))
                .map(|_| {
                    let [source, target] = ends.map(|end| {
                        let count = u64::from(node_types[end].count);
                        let among = random.choose(&[2, 50, count, count]).min(count);
                        random.below(among) as u32
                    });
                    (source, target)
                })
                .collect();
            Edges {
                source_type: ends[0],
                target_type: ends[1],
                undirected: ends[0] == ends[1] && random.below(2) == 0,
                ..edges(index, &format!("r{index}"), &pairs)
            }
        })
        .collect();
    Graph {
        node_types,
        edge_types,
    }
}
