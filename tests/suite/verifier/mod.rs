//! A plain serial twin of the sampler, written from `docs/sampling.md`, `docs/draws.md` and the
//! input edge list. It shares only the hash and the permutation with the server.

mod extras;
mod picks;
mod request;
mod rules;

use std::collections::{BTreeMap, HashMap};

pub use extras::{Extra, table_value};
use hopfeed_store::{Key, Purpose};
pub use request::{Layout, Links, Method, Request, Rule, Time};
use rules::Rules;

use crate::graphs::{FEATURES, feature, weight};
use crate::saved::Graph;
use crate::serving::Received;

/// A node of one type, in the subgraph of a root or in the shared one, 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Row {
    node: u32,
    group: usize,
}

#[derive(Clone, Copy)]
struct Drawn {
    source: u32,
    target: u32,
    id: u32,
    weight: f32,
}

#[derive(Clone, Default)]
struct Reached {
    rows: Vec<Row>,
    first_rows: HashMap<Row, u32>,
    per_hop: Vec<u32>,
}

struct Twin<'a> {
    graph: &'a Graph,
    request: &'a Request,
    rules: Vec<Rules<'a>>,
    nodes: Vec<Reached>,
    /// By root.
    times: Vec<f64>,
    seeds_of_roots: Vec<u32>,
    edges: Vec<Vec<Drawn>>,
    edges_per_hop: Vec<Vec<u32>>,
}

/// Asserts that `batch` is exactly the batch that the request means. Returns its count of edges.
/// Negatives are taken from the batch as they are.
pub fn verify(graph: &Graph, request: &Request, batch: &Received) -> usize {
    let edge_types = graph.edge_types.len();
    let mut twin = Twin {
        graph,
        request,
        rules: ((0..edge_types).map(|index| Rules::new(graph, request, index))).collect(),
        nodes: vec![Reached::default(); graph.node_types.len()],
        times: Vec::new(),
        seeds_of_roots: Vec::new(),
        edges: vec![Vec::new(); edge_types],
        edges_per_hop: vec![Vec::new(); edge_types],
    };
    let key = twin.plant(batch);
    for hop in 0..request.fanouts[0].len() {
        twin.hop(key, hop);
    }
    let all = 0..edge_types;
    match request.layout {
        Layout::Directional | Layout::Blocks => {}
        Layout::Induced => twin.edges = all.map(|index| twin.induced(index)).collect(),
        Layout::Bidirectional => twin.edges = all.map(|index| twin.mirrored(index)).collect(),
    }
    twin.compare_nodes(batch);
    twin.compare_edges(batch);
    let extras = request.extras.iter().enumerate();
    let summed: usize = (extras.map(|(name, extra)| twin.compare_extra(name, extra, batch))).sum();
    let from_seeds = request.seed_edges.then(|| twin.compare_seed_edges(batch));
    twin.edges.iter().map(Vec::len).sum::<usize>() + summed + from_seeds.unwrap_or(0)
}

impl Twin<'_> {
    /// Adds the roots, and returns the batch's key.
    fn plant(&mut self, batch: &Received) -> Key {
        let request = self.request;
        let times = (request.time.as_ref())
            .map_or(vec![0.0; request.seeds.len()], |time| time.of_seeds.clone());
        let mut lists = match &request.links {
            None => vec![(request.seed_type, request.seeds.clone())],
            Some(links) => self.ends_of(links, batch),
        };
        for (_, list) in &lists {
            self.times.extend(times.iter().cycle().take(list.len()));
            (self.seeds_of_roots).extend((0..times.len() as u32).cycle().take(list.len()));
        }
        if lists.len() == 2 && lists[0].0 == lists[1].0 {
            let (_, targets) = lists.remove(1);
            lists[0].1.extend(targets);
        }
        let mut key = Key::new(Purpose::Neighbors).with(request.seed);
        key = key.with(request.epoch).with(request.batch_index);
        let mut groups = (0..).map(|root| root * usize::from(request.is_disjoint()));
        for (node_type, mut list) in lists {
            if request.links.is_some() && !request.is_disjoint() {
                list.sort_unstable();
                list.dedup();
            }
            key = key.with_list(&list);
            let reached = &mut self.nodes[node_type];
            for (node, group) in list.into_iter().zip(groups.by_ref()) {
                let row = Row { node, group };
                (reached.first_rows.entry(row)).or_insert(reached.rows.len() as u32);
                reached.rows.push(row);
            }
        }
        for reached in &mut self.nodes {
            reached.per_hop.push(reached.rows.len() as u32);
        }
        key
    }

    /// The sources and the targets that the batch's pairs point at.
    fn ends_of(&self, links: &Links, batch: &Received) -> Vec<(usize, Vec<u32>)> {
        let (edges, positives) = (&self.graph.edge_types[links.edge_type], links.targets.len());
        let rows = batch.get::<u32>(&format!("{}/input/pairs", self.graph.name_of(edges)));
        let negatives = (positives as f64 * links.negatives).ceil() as usize;
        assert_eq!(rows.len(), 2 * (positives + negatives));
        let (source_rows, target_rows) = rows.split_at(rows.len() / 2);
        let nodes_at = |node_type: usize, rows: &[u32]| -> Vec<u32> {
            let nodes =
                batch.get::<u32>(&format!("{}/n_id", self.graph.node_types[node_type].name));
            rows.iter().map(|&row| nodes[row as usize]).collect()
        };
        let mut sources = nodes_at(edges.source_type, source_rows);
        let targets = nodes_at(edges.target_type, target_rows);
        assert!(sources.starts_with(&self.request.seeds) && targets.starts_with(&links.targets));
        if links.triplet {
            assert_eq!(
                source_rows,
                source_rows[..positives].repeat(1 + links.negatives as usize)
            );
            sources.truncate(positives);
        }
        if self.request.is_disjoint() {
            let start = sources.len() * usize::from(edges.source_type == edges.target_type);
            assert!(
                (0..)
                    .zip(&source_rows[..sources.len()])
                    .all(|(at, &row)| row == at)
            );
            assert!(
                (start as u32..)
                    .zip(target_rows)
                    .all(|(at, &row)| row == at)
            );
        }
        vec![(edges.source_type, sources), (edges.target_type, targets)]
    }

    fn hop(&mut self, key: Key, hop: usize) {
        let request = self.request;
        let reached: Vec<usize> = self.nodes.iter().map(|of| of.rows.len()).collect();
        for (index, edges) in self.graph.edge_types.iter().enumerate() {
            let key = key.with(hop as u64 * u64::from(request.method != Method::LaborAcrossHops));
            let key = key.with_list(self.graph.name_of(edges).as_bytes());
            let (to, before) = (edges.target_type, self.edges[index].len());
            let first = match request.layout {
                Layout::Blocks => 0,
                _ => reached[to] - self.nodes[to].per_hop[hop] as usize,
            };
            for target in first..reached[to] {
                let Row { node, group } = self.nodes[to].rows[target];
                let at = (target, node, self.times[group]);
                for (edge, weight) in self.rules[index].draw(key, at, request.fanouts[index][hop]) {
                    let (node, from) = (edge.source, &mut self.nodes[edges.source_type]);
                    let source = *from
                        .first_rows
                        .entry(Row { node, group })
                        .or_insert_with(|| {
                            from.rows.push(Row { node, group });
                            from.rows.len() as u32 - 1
                        });
                    self.edges[index].push(Drawn {
                        source,
                        target: target as u32,
                        id: edge.id,
                        weight,
                    });
                }
            }
            self.edges_per_hop[index].push((self.edges[index].len() - before) as u32);
        }
        for (of, before) in self.nodes.iter_mut().zip(reached) {
            of.per_hop.push((of.rows.len() - before) as u32);
        }
    }

    fn induced(&self, index: usize) -> Vec<Drawn> {
        let (edges, mut found) = (&self.graph.edge_types[index], Vec::new());
        for (target, &Row { node, group }) in (0..).zip(&self.nodes[edges.target_type].rows) {
            for edge in self.rules[index].eligible(node, self.times[group]) {
                let node = edge.source;
                let source = self.nodes[edges.source_type]
                    .first_rows
                    .get(&Row { node, group });
                found.extend(source.map(|&source| Drawn {
                    source,
                    target,
                    id: edge.id,
                    weight: 1.0,
                }));
            }
        }
        found
    }

    /// For each pair of rows: a drawn edge, or else an image, and of those the first in the store.
    fn first_by_pair(&self, index: usize) -> BTreeMap<(u32, u32), u32> {
        let targets = &self.nodes[self.graph.edge_types[index].target_type].rows;
        let mut ids = BTreeMap::<_, Vec<u32>>::new();
        for edge in &self.edges[index] {
            ids.entry((edge.target, edge.source))
                .or_default()
                .push(edge.id);
        }
        let first = |((target, source), ids): ((u32, u32), Vec<u32>)| {
            let mut stored = self.rules[index].all(targets[target as usize].node).iter();
            let id = match ids[..] {
                [only] => only,
                _ => stored.find(|edge| ids.contains(&edge.id)).unwrap().id,
            };
            ((target, source), id)
        };
        ids.into_iter().map(first).collect()
    }

    fn mirrored(&self, index: usize) -> Vec<Drawn> {
        let (edges, rules) = (&self.graph.edge_types[index], &self.rules[index]);
        let mut ids = self.first_by_pair(index);
        let other = (self.request.rule(index).mirror_of).filter(|&other| other != index);
        let originals = other.or((edges.source_type == edges.target_type).then_some(index));
        for ((source, target), id) in originals.into_iter().flat_map(|of| self.first_by_pair(of)) {
            let from = self.nodes[edges.source_type].rows[source as usize].node;
            let Row { node, group } = self.nodes[edges.target_type].rows[target as usize];
            let image = match other {
                None => Some(id).filter(|_| !rules.excluded.contains(&(from, node))),
                Some(_) => (rules.eligible(node, self.times[group]))
                    .filter(|edge| edge.source == from)
                    .min_by_key(|edge| edge.id != id)
                    .map(|edge| edge.id),
            };
            if let Some(id) = image {
                ids.entry((target, source)).or_insert(id);
            }
        }
        let drawn = |((target, source), id)| Drawn {
            source,
            target,
            id,
            weight: 1.0,
        };
        ids.into_iter().map(drawn).collect()
    }

    fn compare_nodes(&self, batch: &Received) {
        let request = self.request;
        for (index, (of, reached)) in self.graph.node_types.iter().zip(&self.nodes).enumerate() {
            let name = |tensor: &str| format!("{}/{tensor}", of.name);
            let numbers = || reached.rows.iter().map(|row| row.node);
            assert!(numbers().eq(batch.get::<u32>(&name("n_id"))), "{request:?}");
            assert_eq!(
                batch.header.num_sampled_nodes[&of.name].hops,
                reached.per_hop
            );
            assert_eq!(
                batch.shape(&name("x")),
                [reached.rows.len() as u64, FEATURES]
            );
            let x =
                numbers().flat_map(|node| (0..FEATURES).map(move |at| feature(index, node, at)));
            assert!(x.eq(batch.get::<i32>(&name("x"))));
            let odd = numbers().map(|node| (node % 2) as u8);
            assert!(odd.eq(batch.get::<u8>(&name("odd"))));
            if request.is_disjoint() {
                let groups = (reached.rows.iter()).map(|row| self.seeds_of_roots[row.group]);
                assert!(groups.eq(batch.get::<u32>(&name("sampled/batch"))));
            }
        }
    }

    fn compare_edges(&self, batch: &Received) {
        let request = self.request;
        let is_as_drawn = matches!(request.layout, Layout::Directional | Layout::Blocks);
        for (index, (of, drawn)) in self.graph.edge_types.iter().zip(&self.edges).enumerate() {
            let (by_id, of) = (of.by_id(), self.graph.name_of(of));
            let name = |tensor: &str| format!("{of}/{tensor}");
            let per_hop = &self.edges_per_hop[index][..];
            let expected = if is_as_drawn { per_hop } else { &[] };
            assert_eq!(
                batch.header.num_sampled_edges[&of].hops, expected,
                "{request:?}"
            );
            assert_eq!(
                batch.shape(&name("edge_index")),
                [2, drawn.len() as u64],
                "{request:?}"
            );
            let ends =
                (drawn.iter().map(|edge| edge.source)).chain(drawn.iter().map(|edge| edge.target));
            assert!(
                ends.eq(batch.get::<u32>(&name("edge_index"))),
                "{request:?}"
            );
            let ids = || drawn.iter().map(|edge| edge.id);
            assert!(ids().eq(batch.get::<u32>(&name("e_id"))), "{request:?}");
            let weights = ids().map(|id| weight(index, by_id[id as usize].2.into()));
            assert!(weights.eq(batch.get::<i64>(&name("w"))));
            if is_as_drawn && request.method != Method::Neighbor {
                let weights = drawn.iter().map(|edge| edge.weight);
                assert!(weights.eq(batch.get::<f32>(&name("sampled/weight"))));
            }
        }
    }
}
