//! A plain serial twin of the sampler, written from `docs/sampling.md` and the input edge list.
//! It shares only the hash and the permutation with the server.

use std::collections::{HashMap, HashSet};

use hopfeed::sample::{Key, Permutation, Purpose};
use serde_json::{Value, json};

use crate::graphs::{FEATURES, feature, weight};
use crate::saved::{Edges, Graph};
use crate::serving::Received;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub seed_type: usize,
    pub seeds: Vec<u32>,
    /// By edge type, then by hop.
    pub fanouts: Vec<Vec<i64>>,
    pub replace: bool,
    pub seed: u64,
    pub epoch: u64,
    pub batch_index: u64,
}

impl Request {
    pub fn ticket(&self, graph: &Graph) -> Value {
        let fanouts: HashMap<String, Value> = (graph.edge_types.iter().zip(&self.fanouts))
            .map(|(edges, hops)| (graph.name_of(edges), json!({"hops": hops})))
            .collect();
        json!({"sample": {
            "seeds": {"node_type": graph.node_types[self.seed_type].name, "ids": self.seeds},
            "edge_fanouts": fanouts,
            "replace": self.replace,
            "seed": self.seed.to_string(),
            "epoch": self.epoch,
            "batch_index": self.batch_index,
        }})
    }
}

/// For each target: its (source, id) pairs, in order.
fn in_edges(edges: &Edges) -> HashMap<u32, Vec<(u32, u32)>> {
    let mut lists: HashMap<u32, Vec<(u32, u32)>> = HashMap::new();
    for (id, (&source, &target)) in edges.sources.iter().zip(&edges.targets).enumerate() {
        lists.entry(target).or_default().push((source, id as u32));
        if edges.undirected && source != target {
            lists.entry(source).or_default().push((target, id as u32));
        }
    }
    lists.values_mut().for_each(|list| list.sort());
    lists
}

fn ranks(key: Key, degree: u64, fanout: i64, replace: bool) -> Vec<u64> {
    let count = fanout as u64;
    if fanout == -1 || degree == 0 || (!replace && count >= degree) {
        return (0..degree).collect();
    }
    if replace {
        return (0..count)
            .map(|draw| key.with(draw).below(degree))
            .collect();
    }
    let mut chosen = Vec::new();
    for draw in 0..count {
        let ceiling = degree - count + draw;
        let rank = key.with(draw).below(ceiling + 1);
        chosen.push(match count {
            65.. => Permutation::new(key, degree).at(draw),
            _ if chosen.contains(&rank) => ceiling,
            _ => rank,
        });
    }
    let distinct: HashSet<_> = chosen.iter().collect();
    assert_eq!(distinct.len() as u64, count);
    chosen
}

/// Asserts that `batch` is exactly the batch that the request means. Returns its count of edges.
pub fn verify(graph: &Graph, request: &Request, batch: &Received) -> usize {
    let key = Key::new(Purpose::Neighbours)
        .with(request.seed)
        .with(request.epoch);
    let key = key.with(request.batch_index).with_list(&request.seeds);
    let lists: Vec<_> = graph.edge_types.iter().map(in_edges).collect();

    let mut nodes = vec![Vec::new(); graph.node_types.len()];
    let mut rows = vec![HashMap::new(); nodes.len()];
    nodes[request.seed_type] = request.seeds.clone();
    for (row, &seed) in request.seeds.iter().enumerate() {
        rows[request.seed_type].entry(seed).or_insert(row as u32);
    }
    let mut nodes_per_hop: Vec<Vec<u32>> = nodes.iter().map(|of| vec![of.len() as u32]).collect();
    let mut drawn = vec![Vec::new(); lists.len()];
    let mut edges_per_hop = vec![Vec::new(); lists.len()];
    let mut expanded = vec![0; nodes.len()];

    for hop in 0..request.fanouts[0].len() {
        let reached: Vec<usize> = nodes.iter().map(Vec::len).collect();
        for (index, edges) in graph.edge_types.iter().enumerate() {
            let key = key
                .with(hop as u64)
                .with_list(graph.name_of(edges).as_bytes());
            let (from, to, before) = (edges.source_type, edges.target_type, drawn[index].len());
            for row in expanded[to]..reached[to] {
                let list = lists[index]
                    .get(&nodes[to][row])
                    .map_or(&[][..], Vec::as_slice);
                let fanout = request.fanouts[index][hop];
                for rank in ranks(
                    key.with(row as u64),
                    list.len() as u64,
                    fanout,
                    request.replace,
                ) {
                    let (source, id) = list[rank as usize];
                    let source_row = *rows[from].entry(source).or_insert_with(|| {
                        nodes[from].push(source);
                        nodes[from].len() as u32 - 1
                    });
                    drawn[index].push([source_row, row as u32, id]);
                }
            }
            edges_per_hop[index].push((drawn[index].len() - before) as u32);
        }
        for (index, counts) in nodes_per_hop.iter_mut().enumerate() {
            counts.push((nodes[index].len() - reached[index]) as u32);
        }
        expanded = reached;
    }

    for (index, (of, numbers)) in graph.node_types.iter().zip(&nodes).enumerate() {
        let name = |tensor: &str| format!("{}/{tensor}", of.name);
        assert!(batch.get::<u32>(&name("n_id")) == *numbers, "{request:?}");
        assert_eq!(
            batch.header.num_sampled_nodes[&of.name].hops,
            nodes_per_hop[index]
        );
        assert_eq!(batch.shape(&name("x")), [numbers.len() as u64, FEATURES]);
        let x = (numbers.iter())
            .flat_map(|&node| (0..FEATURES).map(move |at| feature(index, node, at)));
        assert!(x.eq(batch.get::<i32>(&name("x"))));
        let odd = numbers.iter().map(|node| (node % 2) as u8);
        assert!(odd.eq(batch.get::<u8>(&name("odd"))));
    }
    for (index, (of, drawn)) in graph.edge_types.iter().zip(&drawn).enumerate() {
        let of = graph.name_of(of);
        let name = |tensor: &str| format!("{of}/{tensor}");
        let field = |at: usize| drawn.iter().map(move |edge| edge[at]);
        assert_eq!(
            batch.header.num_sampled_edges[&of].hops,
            edges_per_hop[index]
        );
        assert_eq!(batch.shape(&name("edge_index")), [2, drawn.len() as u64]);
        assert!(
            field(0)
                .chain(field(1))
                .eq(batch.get::<u32>(&name("edge_index")))
        );
        assert!(field(2).eq(batch.get::<u32>(&name("e_id"))));
        assert!(
            field(2)
                .map(|id| weight(index, id.into()))
                .eq(batch.get::<i64>(&name("w")))
        );
    }
    drawn.iter().map(Vec::len).sum()
}
