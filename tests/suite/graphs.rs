//! Graphs for tests: small ones to check by eye, and seeded random ones.

use hopfeed_store::{Dtype, Key, Purpose};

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

    pub fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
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
        ..Nodes::default()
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

/// Adds the first edge type again, the other way, with the same ids or in another order.
pub fn add_reverse(graph: &mut Graph, random: &mut Random) {
    let (first, index) = (graph.edge_types[0].clone(), graph.edge_types.len());
    let mut pairs: Vec<_> = first.targets.into_iter().zip(first.sources).collect();
    if random.one_in(2) {
        pairs.reverse();
    }
    graph.edge_types.push(Edges {
        source_type: first.target_type,
        target_type: first.source_type,
        ..edges(index, "back", &pairs)
    });
}

fn scrambled(column: u64, owner: usize, row: u32, bound: u64) -> u64 {
    let key = Key::new(Purpose::Demo).with(column).with(owner as u64);
    key.with(row.into()).below(bound)
}

/// Has zeros, and a few so large that tries are rejected until they run out.
pub fn strength(edge_type: usize, id: u32) -> f32 {
    match scrambled(0, edge_type, id, 200) {
        0 => 1e12,
        level => (level % 7) as f32 * 0.3,
    }
}

pub fn is_kept(edge_type: usize, id: u32) -> bool {
    scrambled(1, edge_type, id, 4) > 0
}

pub fn when(edge_type: usize, id: u32) -> i32 {
    scrambled(2, edge_type, id, 40) as i32 - 15
}

pub fn born(node_type: usize, node: u32) -> f64 {
    scrambled(3, node_type, node, 80) as f64 / 2.0 - 15.0
}

pub fn column<T: bytemuck::NoUninit>(name: &str, dtype: Dtype, values: &[T]) -> (String, Array) {
    (
        name.into(),
        Array::new(dtype, &[values.len() as u64], values),
    )
}

/// Adds the columns `strength`, `kept`, `when` and `born`, and declares some of the times.
pub fn with_rule_columns(mut graph: Graph, random: &mut Random) -> Graph {
    for (index, nodes) in graph.node_types.iter_mut().enumerate() {
        let times: Vec<_> = (0..nodes.count).map(|node| born(index, node)).collect();
        nodes.columns.push(column("born", Dtype::Float64, &times));
        nodes.time = random.one_in(2).then(|| "born".into());
    }
    for (index, edges) in graph.edge_types.iter_mut().enumerate() {
        let ids = || 0..edges.sources.len() as u32;
        let weights: Vec<_> = ids().map(|id| strength(index, id)).collect();
        let kept: Vec<_> = ids().map(|id| is_kept(index, id)).collect();
        let times: Vec<_> = ids().map(|id| when(index, id)).collect();
        edges.columns.extend([
            column("strength", Dtype::Float32, &weights),
            column("kept", Dtype::Bool, &kept),
            column("when", Dtype::Int32, &times),
        ]);
        edges.time = random.one_in(2).then(|| "when".into());
    }
    graph
}
