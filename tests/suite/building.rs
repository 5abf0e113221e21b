//! Seeded random builds beside a plain twin that sorts a list in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use hopfeed_build::spec::{ColumnSpec, EdgeSpec, Reduction, SelfLoops, Spec};
use hopfeed_build::{Options, add, build};
use hopfeed_store::{Dtype, EdgeType, Store, verify};
use serde_json::json;
use tempfile::TempDir;

use crate::graphs::{self, Random, plain, weight};
use crate::layouts;
use crate::saved::{Array, Edges, Graph};
use crate::serving::{Served, settings};

/// Target, time, source, id and the column `w`, which is the order of a store.
type Row = (u32, i64, u32, u64, i64);

fn time_of(index: u64) -> i64 {
    (index * 7 % 5) as i64 - 2
}

fn times(count: u64) -> (String, Array) {
    let values: Vec<f32> = (0..count).map(|index| time_of(index) as f32).collect();
    ("t".into(), Array::new(Dtype::Float32, &[count], &values))
}

fn random_ids(random: &mut Random, count: u32) -> Option<Vec<String>> {
    let kind = random.below(7);
    let id = |node: u64| {
        let mixed = (node + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        match kind {
            1 => (node as i64 - 3).to_string(),
            2 => (mixed as i64).to_string(),
            3 => mixed.to_string(),
            4 => (i128::from(mixed as i64) << 9).to_string(),
            _ => format!("é{}{node}", "x".repeat((mixed >> 59) as usize)),
        }
    };
    (kind > 0 && kind < 6).then(|| (0..count.into()).map(id).collect())
}

fn random_case(random: &mut Random, folder: &Path) -> (Graph, Spec) {
    let mut graph = match random.one_in(3) {
        true => layouts::random_graph(random),
        false => graphs::random_of_sizes(random, &[1, 9, 300, 900], &[0, 20, 700, 3_000]),
    };
    for nodes in &mut graph.node_types {
        nodes.ids = random_ids(random, nodes.count);
        nodes
            .columns
            .extend((random.below(3) == 0).then(|| times(nodes.count.into())));
    }
    let drops = random.below(3) == 0;
    for edges in &mut graph.edge_types {
        let is_timed = random.below(3) == 0 && graph.node_types[0].columns.len() == 2;
        edges
            .columns
            .extend(is_timed.then(|| times(edges.sources.len() as u64)));
        for target in edges.targets.iter_mut().step_by(11).filter(|_| drops) {
            *target = graph.node_types[edges.target_type].count;
        }
    }
    let mut spec = graph.save(folder);
    for nodes in spec.nodes.values_mut() {
        nodes.time = nodes.columns.contains_key("t").then(|| "t".into());
    }
    for (given, edges) in spec.edges.values_mut().zip(&graph.edge_types) {
        use Reduction::{First, Last, Max, Mean, Min, Sum};
        given.time = given.columns.contains_key("t").then(|| "t".into());
        (given.reverse, given.coalesce) = (random.below(3) == 0, random.below(2) == 0);
        given.drop_unknown = drops;
        given.columns["w"].reduce =
            Some(random.choose(&[Sum, Mean, Min, Max, First, Last])).filter(|_| given.coalesce);
        if let Some(time) = given.columns.get_mut("t") {
            time.reduce = given.coalesce.then_some(Min);
        }
        let loops = random.choose(&[None, Some(SelfLoops::Add), Some(SelfLoops::Remove)]);
        given.self_loops = loops.filter(|_| edges.source_type == edges.target_type);
    }
    (graph, spec)
}

fn expected_rows(graph: &Graph, spec: &Spec, index: usize, is_reversed: bool) -> Vec<Row> {
    let (edges, given): (&Edges, &EdgeSpec) = (&graph.edge_types[index], &spec.edges[index]);
    let nodes = graph.node_types[edges.target_type].count;
    let mut pairs = BTreeMap::<(u32, u32), Vec<u64>>::new();
    for ((&source, &target), id) in edges.sources.iter().zip(&edges.targets).zip(0..) {
        if target == nodes || source == target && given.self_loops == Some(SelfLoops::Remove) {
            continue;
        }
        pairs.entry((source, target)).or_default().push(id);
        if edges.undirected && (source != target || given.coalesce) {
            pairs.entry((target, source)).or_default().push(id);
        }
    }
    let mut listed = Vec::new();
    for (&(source, target), ids) in &pairs {
        for ids in ids.chunks(if given.coalesce { ids.len() } else { 1 }) {
            let weights: Vec<i64> = ids.iter().map(|&id| weight(index, id)).collect();
            let merged = match given.columns["w"].reduce.unwrap_or(Reduction::First) {
                Reduction::Sum => weights.iter().sum(),
                Reduction::Mean => weights.iter().sum::<i64>().div_euclid(ids.len() as i64),
                Reduction::Min => *weights.iter().min().unwrap(),
                Reduction::Max => *weights.iter().max().unwrap(),
                Reduction::First => weights[0],
                Reduction::Last => weights[ids.len() - 1],
            };
            listed.push((
                source,
                target,
                ids[0],
                merged,
                ids.iter().map(|&id| time_of(id)).min().unwrap(),
            ));
        }
    }
    for node in (0..nodes).filter(|_| given.self_loops == Some(SelfLoops::Add)) {
        if !pairs.contains_key(&(node, node)) {
            listed.push((
                node,
                node,
                edges.sources.len() as u64 + u64::from(node),
                1,
                i64::MIN,
            ));
        }
    }
    let sources = &spec.nodes[if is_reversed {
        edges.target_type
    } else {
        edges.source_type
    }];
    // Ids count the input's rows that are left, and then their opposite directions.
    listed.sort_by_key(|&(from, to, row, ..)| (edges.undirected && from > to, row));
    (listed.iter_mut().zip(0..)).for_each(|(edge, id)| edge.2 = id);
    let row = |(from, to, id, weight, own_time): (u32, u32, u64, i64, i64)| {
        let (source, target) = if is_reversed { (to, from) } else { (from, to) };
        let time = match (&given.time, &sources.time) {
            (Some(_), _) => own_time,
            (None, Some(_)) => time_of(source.into()),
            (None, None) => 0,
        };
        (target, time, source, id, weight)
    };
    let mut rows: Vec<Row> = listed.into_iter().map(row).collect();
    rows.sort();
    rows
}

fn stored_rows(store: &Store, edges: &EdgeType) -> Vec<Row> {
    let time = |row: &[u8]| bytemuck::pod_read_unaligned::<f32>(row) as i64;
    let mut rows = Vec::new();
    for target in 0..edges.adjacency.num_targets() {
        for (position, edge) in
            (edges.adjacency.span(target).first..).zip(edges.adjacency.in_edges(target))
        {
            let time = match (&edges.time, &store.node_types[edges.source].time) {
                (Some(own), _) => time(own.rows.row(position)),
                (None, Some(of_source)) => time(of_source.rows.row(edge.source.into())),
                (None, None) => 0,
            };
            let weight = bytemuck::pod_read_unaligned(edges.columns[0].rows.row(position));
            rows.push((target, time, edge.source, edge.id, weight));
        }
    }
    rows
}

/// Builds with ample and with scant memory, which must give the same files.
fn build_both_ways(spec: &Spec, folder: &Path, random: &mut Random) -> Store {
    let ample = Options {
        partitions: random.choose(&[1, 2, 7]),
        ..Options::default()
    };
    let scant = Options {
        memory: random.choose(&[12_000, 40_000, 200_000]),
        threads: random.choose(&[1, 3]).try_into().ok(),
        ..ample.clone()
    };
    let [first, second] = [("ample", ample), ("scant", scant)].map(|(name, options)| {
        build(spec, &folder.join(name), &options).unwrap();
        verify(&folder.join(name)).unwrap()
    });
    assert_eq!(first.manifest, second.manifest);
    second
}

#[test]
fn any_build_equals_the_plain_one_at_any_memory() {
    let mut unseen = Vec::from_iter(layouts::all_layouts());
    for case in 0..48 {
        let (random, folder) = (&mut Random::new(case), TempDir::new().unwrap());
        let (graph, spec) = random_case(random, folder.path());
        let store = build_both_ways(&spec, folder.path(), random);

        for (index, (nodes, stored)) in graph.node_types.iter().zip(&store.node_types).enumerate() {
            assert_eq!(stored.count, nodes.count);
            for node in 0..nodes.count {
                let id = nodes
                    .ids
                    .as_ref()
                    .map_or(node.to_string(), |ids| ids[node as usize].clone());
                assert_eq!(
                    (
                        stored.original_ids.id(node),
                        stored.original_ids.number(&id)
                    ),
                    (id, Some(node))
                );
                let x = [0, 1, 2].map(|at| graphs::feature(index, node, at));
                assert_eq!(
                    stored.columns[0].rows.row(node.into()),
                    bytemuck::bytes_of(&x)
                );
            }
            assert_eq!(stored.original_ids.number("404404"), None);
        }
        let mut stored = store.edge_types.iter().zip(&store.manifest.edge_types);
        for (index, given) in spec.edges.values().enumerate() {
            for is_reversed in [false, true]
                .into_iter()
                .take(1 + usize::from(given.reverse))
            {
                let ((edges, entry), expected) = (
                    stored.next().unwrap(),
                    expected_rows(&graph, &spec, index, is_reversed),
                );
                assert_eq!(
                    entry.relation,
                    format!("{}r{index}", if is_reversed { "rev_" } else { "" })
                );
                assert_eq!(stored_rows(&store, edges), expected, "case {case}");
                unseen.retain(|&layouts| layouts != (entry.offset_layout, entry.id_layout));
                let added = expected.iter().filter(|row| row.4 == 1).map(|row| row.3);
                assert!(
                    added.eq(edges.added_loops.iter().cloned().flatten()),
                    "case {case}"
                );
                let degrees = (0..edges.adjacency.num_targets())
                    .map(|node| edges.adjacency.span(node).degree);
                assert_eq!(entry.max_degree, degrees.clone().max().unwrap());
                assert_eq!(
                    entry.degree_histogram[0],
                    degrees.filter(|&degree| degree == 0).count() as u64
                );
            }
        }
    }
    assert_eq!(unseen, []);
}

#[test]
fn without_a_table_the_nodes_are_the_ids_that_occur_ascending() {
    for case in 0..14 {
        let (random, folder) = (&mut Random::new(case), TempDir::new().unwrap());
        let pairs: Vec<_> = (0..1_500)
            .map(|_| (random.below(700) as u32, random.below(9) as u32))
            .collect();
        let mut graph = plain(700, &pairs);
        let ids =
            random_ids(random, 700).unwrap_or_else(|| (0..700).map(|id| id.to_string()).collect());
        (graph.node_types[0].ids, graph.node_types[0].columns) = (Some(ids.clone()), Vec::new());
        let mut spec = graph.save(folder.path());
        spec.nodes[0].file = None;
        let store = build_both_ways(&spec, folder.path(), random);

        let occurring = pairs
            .iter()
            .flat_map(|pair| [pair.0, pair.1])
            .map(|node| &ids[node as usize]);
        let ascending: BTreeSet<_> = occurring
            .map(|id| (id.parse::<i128>().ok(), id.clone()))
            .collect();
        let (nodes, edges) = (&store.node_types[0], &store.edge_types[0]);
        assert!(
            (0..nodes.count)
                .map(|node| nodes.original_ids.id(node))
                .eq(ascending.into_iter().map(|id| id.1))
        );
        for (target, _, source, id, _) in stored_rows(&store, edges) {
            let (from, to) = pairs[id as usize];
            assert_eq!(
                [from, to].map(|end| nodes.original_ids.number(&ids[end as usize])),
                [Some(source), Some(target)]
            );
        }
        assert_eq!(edges.adjacency.num_edges(), 1_500);
    }
}

#[test]
fn added_columns_equal_built_ones_and_leave_the_other_files_alone() {
    for case in 0..16 {
        let (random, folder) = (&mut Random::new(case), TempDir::new().unwrap());
        let (graph, mut whole) = random_case(random, folder.path());
        let mut addition = Spec::default();
        for ((name, nodes), listed) in whole.nodes.iter_mut().zip(&graph.node_types) {
            // Two in three nodes have a label, and are listed backwards.
            let id = |node: u32| {
                listed
                    .ids
                    .as_ref()
                    .map_or(node.to_string(), |ids| ids[node as usize].clone())
            };
            let rows = (0..listed.count)
                .rev()
                .filter(|node| node % 3 != 1)
                .map(|node| format!("{node},{}\n", id(node)));
            let path = folder.path().join(format!("{name}.csv"));
            fs::write(&path, format!("label,key\n{}", rows.collect::<String>())).unwrap();
            let column = ColumnSpec {
                id: Some("key".into()),
                fill: Some(-1.0),
                ..ColumnSpec::of_file(path)
            };
            nodes.columns.insert("y".into(), column.clone());
            addition
                .nodes
                .entry(name.clone())
                .or_default()
                .columns
                .insert("y".into(), column);
        }
        for (name, edges) in &mut whole.edges {
            let column = ColumnSpec {
                reduce: edges.coalesce.then_some(Reduction::First),
                ..edges.columns["w"].clone()
            };
            edges.columns.insert("again".into(), column.clone());
            let added = addition.edges.entry(name.clone()).or_default();
            added.columns = [("again".into(), column)].into();
            (added.file, added.source) = (edges.file.clone(), Some("0".into()));
            (added.layout, added.target) = (edges.layout, Some("1".into()));
        }
        let mut bare = whole.clone();
        bare.nodes
            .values_mut()
            .for_each(|nodes| _ = nodes.columns.pop());
        bare.edges
            .values_mut()
            .for_each(|edges| _ = edges.columns.pop());

        let (path, built) = (
            folder.path().join("added"),
            build_both_ways(&whole, folder.path(), random),
        );
        build(
            &bare,
            &path,
            &Options {
                partitions: 3,
                ..Options::default()
            },
        )
        .unwrap();
        let before = Store::open(&path).unwrap().manifest;
        add(
            &addition,
            &path,
            &Options {
                memory: 20_000,
                ..Options::default()
            },
        )
        .unwrap();
        let after = verify(&path).unwrap();
        assert!(
            before
                .files()
                .all(|file| after.manifest.files().any(|kept| kept == file))
        );
        let [built, added] = [&built, &after].map(|store| hopfeed_engine::describe("g", store));
        assert_eq!(
            (built.node_types, built.edge_types),
            (added.node_types, added.edge_types)
        );
        let labels = &after.node_types[0].columns.last().unwrap().rows;
        for node in 0..labels.count() as i64 {
            assert_eq!(
                labels.row(node as u64),
                if node % 3 == 1 { -1 } else { node }.to_le_bytes()
            );
        }
    }
}

#[test]
fn random_splits_are_exact_for_nodes_and_keep_pairs_of_nodes_together() {
    let (random, folder) = (&mut Random::new(0), TempDir::new().unwrap());
    let pairs: Vec<_> = (0..6_000)
        .map(|_| (random.below(90) as u32, random.below(90) as u32))
        .collect();
    let mut spec = plain(1_001, &pairs).save(folder.path());
    spec.nodes[0].split.shares = [
        ("train".into(), 0.7),
        ("valid".into(), 0.1),
        ("test".into(), 0.2),
    ]
    .into();
    (spec.edges[0].split, spec.edges[0].reverse) = (spec.nodes[0].split.clone(), true);
    let store = build_both_ways(&spec, folder.path(), random);

    let splits: Vec<&[u32]> = store.node_types[0].columns[2..]
        .iter()
        .map(|mask| mask.split().unwrap())
        .collect();
    assert_eq!(
        splits.iter().map(|split| split.len()).collect::<Vec<_>>(),
        [701, 100, 200]
    );
    assert_eq!(
        splits.concat().into_iter().collect::<BTreeSet<_>>().len(),
        1_001
    );
    let mut sides = BTreeMap::new();
    for edges in &store.edge_types {
        for (position, (target, _, source, ..)) in (0..).zip(stored_rows(&store, edges)) {
            let side: Vec<usize> = (0..3)
                .filter(|split| edges.columns[1 + split].rows.row(position) == [1])
                .collect();
            assert_eq!(side.len(), 1);
            assert_eq!(
                *sides
                    .entry((source.min(target), source.max(target)))
                    .or_insert(side[0]),
                side[0]
            );
        }
    }
    let trained = sides.values().filter(|&&side| side == 0).count() as f64 / sides.len() as f64;
    assert!((trained - 0.7).abs() < 0.03, "{trained}");

    spec.nodes[0].split.seed = 1;
    build(&spec, &folder.path().join("other"), &Options::default()).unwrap();
    assert_ne!(
        verify(&folder.path().join("other")).unwrap().node_types[0].columns[2]
            .split()
            .unwrap(),
        splits[0]
    );
}

#[test]
fn a_batchs_edges_are_those_of_edge_index_at_its_ids_under_any_flags() {
    let mut seen = 0;
    for case in 100..130 {
        let (random, folder) = (&mut Random::new(case), TempDir::new().unwrap());
        let (_, spec) = random_case(random, folder.path());
        build(&spec, &folder.path().join("g"), &Options::default()).unwrap();
        let store = verify(&folder.path().join("g")).unwrap();
        let types = store.manifest.edge_types.clone();
        let served = Served::store(store, settings(2, 1 << 16));
        for edges in &types {
            let (name, count) = (edges.name(), edges.num_edges() as usize);
            let read = |what: &str, path: &str| {
                let request = json!({"read": {what: path, "range": {"stop": count}}});
                served.get(&request).unwrap()
            };
            let [ends, w, e_id] = ["edge_index", "w", "e_id"].map(|of| format!("{name}/{of}"));
            let edge_index = read("edge_index", &name).get::<u32>(&ends);
            let weights = read("edge_column", &w).get::<i64>(&w);

            let seeds = json!({"node_type": edges.target, "all": true});
            let layout = random.choose(&["DIRECTIONAL", "BLOCKS", "INDUCED"]);
            let sample =
                json!({"seeds": seeds, "fanout": [random.choose(&[-1, 3]), 2], "layout": layout});
            let batch = served.get(&json!({"sample": sample})).unwrap();
            let [sources, targets] =
                [&edges.source, &edges.target].map(|end| batch.get::<u32>(&format!("{end}/n_id")));
            let (ids, rows) = (batch.get::<u32>(&e_id), batch.get::<u32>(&ends));
            for ((at, &id), weight) in ids.iter().enumerate().zip(batch.get::<i64>(&w)) {
                let id = id as usize;
                assert_eq!(
                    (
                        sources[rows[at] as usize],
                        targets[rows[ids.len() + at] as usize],
                        weight
                    ),
                    (edge_index[id], edge_index[count + id], weights[id]),
                    "case {case}"
                );
            }
            seen += ids.len();
        }
    }
    assert!(seen > 10_000, "{seen}");
}
