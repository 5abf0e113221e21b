//! A transformed graph has the edges that plain lists give, on one server, on shards and in scratch.

use std::collections::{BTreeMap, BTreeSet};

use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Dtype;
use hopfeed_store::Topology::{Own, Whole};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::appends::random_ticket;
use crate::graphs::{self, Random};
use crate::groups::Group;
use crate::growing::Growing;
use crate::saved::{Array, Graph};
use crate::serving::{Served, settings};
use crate::shards::{assert_same, random_group};

/// Its source, its target and its row of `w`.
type Edge = (u32, u32, i64);

fn types_of(info: &Value) -> Vec<(String, u64)> {
    let count = |of: &Value| {
        of["num_edges"]
            .as_str()
            .map_or(0, |text| text.parse().unwrap())
    };
    let types = info["edge_types"].as_array().unwrap().iter();
    types
        .map(|of| (of["name"].as_str().unwrap().into(), count(of)))
        .collect()
}

fn read<T: bytemuck::Pod>(
    served: &Served,
    steps: &[Value],
    what: (&str, &str),
    count: u64,
) -> Vec<T> {
    let read = json!({what.0: what.1, "range": {"stop": count}});
    let reply = served
        .get(&json!({"transforms": {"steps": steps}, "read": read}))
        .unwrap();
    reply.get(reply.tensors.keys().next().unwrap())
}

/// By type, in order of id. A type of labels has no `w`.
fn all_edges(served: &Served, steps: &[Value]) -> BTreeMap<String, Vec<Edge>> {
    let info = served
        .act("derive", &json!({"transforms": {"steps": steps}}))
        .unwrap();
    let of_type = |(name, count): (String, u64)| {
        let ends = read::<u32>(served, steps, ("edge_index", &name), count);
        let rows = read::<i64>(served, steps, ("edge_column", &format!("{name}/w")), count);
        let (sources, targets) = ends.split_at(count as usize);
        let edges = sources.iter().zip(targets).zip(rows);
        (
            name,
            edges
                .map(|((&source, &target), row)| (source, target, row))
                .collect(),
        )
    };
    types_of(&info).into_iter().map(of_type).collect()
}

fn flipped(edges: &[Edge]) -> impl Iterator<Item = Edge> {
    edges
        .iter()
        .map(|&(source, target, row)| (target, source, row))
}

fn reversed_name(name: &str) -> String {
    Vec::from_iter(name.rsplit('/')).join("/")
}

/// Applies a random step to the lists too.
fn random_step(
    graph: &Graph,
    lists: &mut BTreeMap<String, Vec<Edge>>,
    random: &mut Random,
) -> Value {
    let name = lists
        .keys()
        .nth(random.below(lists.len() as u64) as usize)
        .unwrap()
        .clone();
    let (source, target) = (
        name.split('/').next().unwrap(),
        name.rsplit('/').next().unwrap(),
    );
    let nodes = graph
        .node_types
        .iter()
        .find(|of| of.name == source)
        .unwrap()
        .count;
    let edges = lists.get_mut(&name).unwrap();
    match random.below(if source == target { 5 } else { 2 }) {
        0 => {
            let turn = |(name, edges): (&String, &Vec<Edge>)| {
                (reversed_name(name), flipped(edges).collect())
            };
            *lists = lists.iter().map(turn).collect();
            json!({"reverse": true})
        }
        1 => {
            let (into, edges) = (format!("{target}/made/{source}"), flipped(edges).collect());
            lists.insert(into.clone(), edges);
            json!({"edge_type": name, "into": into, "reverse": true})
        }
        2 => {
            let (reduce, mut merged) = (
                random.choose(&["sum", "min", "max"]),
                BTreeMap::<_, Vec<i64>>::new(),
            );
            for (source, target, row) in edges.iter().copied().chain(flipped(edges)) {
                merged.entry((source, target)).or_default().push(row);
            }
            let one = |rows: Vec<i64>| match reduce {
                "sum" => rows.into_iter().sum(),
                "min" => rows.into_iter().min().unwrap(),
                _ => rows.into_iter().max().unwrap(),
            };
            *edges = merged
                .into_iter()
                .map(|(ends, rows)| (ends.0, ends.1, one(rows)))
                .collect();
            json!({"edge_type": name, "undirected": {"reduce": reduce}})
        }
        3 => {
            let (by_max, before) = (random.one_in(2), edges.clone());
            let highest = |node| {
                before
                    .iter()
                    .filter(|of| of.1 == node)
                    .map(|of| of.2)
                    .max()
                    .unwrap_or(0)
            };
            edges.extend(
                (0..nodes).map(|node| (node, node, if by_max { highest(node) } else { 7 })),
            );
            let how = if by_max {
                json!({"column": "w", "reduce": "max"})
            } else {
                json!({"column": "w", "fill": ["7"]})
            };
            json!({"edge_type": name, "add_loops": how})
        }
        _ => {
            edges.retain(|edge| edge.0 != edge.1);
            json!({"edge_type": name, "remove_loops": true})
        }
    }
}

/// Sampling reads the edges by target, and not by id.
fn assert_sampled(served: &Served, steps: &[Value], (name, edges): (&str, &[Edge])) {
    let (source, target) = (
        name.split('/').next().unwrap(),
        name.rsplit('/').next().unwrap(),
    );
    let sample = json!({"seeds": {"node_type": target, "all": true}, "fanout": [0], "edge_fanouts": {name: {"hops": [-1]}}});
    let batch = served
        .get(&json!({"transforms": {"steps": steps}, "sample": sample}))
        .unwrap();
    let [sources, targets] = [source, target].map(|of| batch.get::<u32>(&format!("{of}/n_id")));
    let [rows, ids] = ["edge_index", "e_id"].map(|of| batch.get::<u32>(&format!("{name}/{of}")));
    let values = batch.get::<i64>(&format!("{name}/w"));
    assert_eq!(BTreeSet::from_iter(&ids).len(), edges.len());
    for (at, &id) in ids.iter().enumerate() {
        let found = (
            sources[rows[at] as usize],
            targets[rows[ids.len() + at] as usize],
            values[at],
        );
        assert_eq!(found, edges[id as usize]);
    }
}

#[test]
fn any_chain_of_transforms_gives_the_plain_lists_on_any_shard() {
    let mut checked = 0;
    for case in 0..16 {
        let random = &mut Random::new(50_000 + case);
        let (graph, group) = random_group(random);
        let (mut lists, mut steps) = (all_edges(&group.single, &[]), Vec::new());
        for _ in 0..3 {
            steps.push(random_step(&graph, &mut lists, random));
            let shard = &group.shards[random.below(group.shards.len() as u64) as usize];
            for served in [&group.single, shard] {
                assert!(all_edges(served, &steps) == lists, "case {case}: {steps:?}");
                (lists.iter())
                    .for_each(|(name, edges)| assert_sampled(served, &steps, (name, edges)));
            }
            checked += lists.values().map(Vec::len).sum::<usize>();
        }
    }
    assert!(checked > 80_000, "{checked}");
}

#[test]
fn any_request_on_a_transformed_graph_gets_a_single_servers_reply_from_shards() {
    let mut replies = 0;
    for case in 0..8 {
        let random = &mut Random::new(51_000 + case);
        let (graph, group) = random_group(random);
        let within = graph
            .edge_types
            .iter()
            .filter(|of| of.source_type == of.target_type);
        let kinds = [
            json!({"undirected": {"reduce": "max"}}),
            json!({"add_loops": {}}),
            json!({"remove_loops": true}),
        ];
        let mut steps = vec![json!({"reverse": true}); 2];
        for edges in within {
            steps.push(kinds[random.below(3) as usize].clone());
            steps.last_mut().unwrap()["edge_type"] = graph.name_of(edges).into();
        }
        for _ in 0..12 {
            let mut ticket = random_ticket(&graph, random);
            ticket["transforms"] = json!({"steps": steps});
            let shard = &group.shards[random.below(group.shards.len() as u64) as usize];
            replies += usize::from(assert_same(&group, shard, &ticket));
        }
    }
    assert!(replies > 70, "{replies}");
}

#[test]
fn appended_edges_are_transformed_too() {
    for case in 0..6 {
        let (random, folder) = (&mut Random::new(52_000 + case), TempDir::new().unwrap());
        let growing = Growing::random(random, 3);
        growing.after(0).write(folder.path(), 4);
        (1..3).for_each(|stage| _ = growing.append(folder.path(), stage));
        let group = Group::of_store(
            folder.path(),
            &[(Own, 0), (Whole, 0), (Own, 0)],
            settings(2, 1 << 20),
        );
        let (graph, mut lists) = (growing.after(2), all_edges(&group.single, &[]));
        let steps = [(); 2].map(|()| random_step(&graph, &mut lists, random));
        for served in group.shards.iter().chain([&group.single]) {
            assert!(all_edges(served, &steps) == lists, "case {case}: {steps:?}");
        }
    }
}

fn large_graph() -> Graph {
    let random = &mut Random::new(53_000);
    let pairs = Vec::from_iter(
        (0..400_000).map(|_| (random.below(20_000) as u32, random.below(20_000) as u32)),
    );
    graphs::plain(20_000, &pairs)
}

#[test]
fn edges_beyond_the_index_memory_go_to_scratch_in_windows_and_beyond_that_are_refused() {
    let (graph, steps) = (
        large_graph(),
        [json!({"edge_type": "node/to/node", "undirected": {}})],
    );
    let small = |scratch_bytes| Settings {
        index_bytes: 4 << 20,
        resident_bytes: 0,
        scratch_bytes,
        ..settings(3, 1 << 20)
    };
    let served = Served::store(graph.to_store(2), small(1 << 30));
    assert!(all_edges(&served, &steps) == all_edges(&Served::graph(&graph), &steps));
    assert!(served.metric("scratch_bytes", "") > 4e6);
    let served = Served::store(graph.to_store(2), small(1 << 20));
    let status = served
        .act("derive", &json!({"transforms": {"steps": steps}}))
        .unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.message().contains("--scratch-size"), "{status}");
}

#[test]
fn a_split_deals_each_link_once_and_its_negatives_are_distinct_non_edges() {
    let random = &mut Random::new(54_000);
    let pairs =
        Vec::from_iter((0..900).map(|_| (random.below(60) as u32, random.below(60) as u32)));
    let group = Group::of(
        &graphs::plain(60, &pairs),
        4,
        &[(Own, 0); 3],
        Settings::default(),
    );
    let stored = &all_edges(&group.single, &[])["node/to/node"];
    for undirected in [false, true] {
        let links = Vec::from_iter(
            stored
                .iter()
                .copied()
                .filter(|of| !undirected || of.0 <= of.1),
        );
        let part = |split: Value| {
            let mut step = json!({"split": split});
            (step["split"]["seed"], step["split"]["undirected"]) = (3.into(), undirected.into());
            let [single, shard] =
                [&group.single, &group.shards[1]].map(|of| all_edges(of, &[step.clone()]));
            assert!(single == shard);
            single.into_values().next().unwrap()
        };
        let first = part(json!({"links": {"stop": 300}}));
        assert_eq!(
            first[300..],
            Vec::from_iter(flipped(&first[..300 * usize::from(undirected)]))
        );
        let labels = |links: [usize; 2], negatives: [u64; 2]| {
            let labels = json!({"column": "w", "count_from_one": true, "negatives": {"start": negatives[0], "stop": negatives[1]}});
            part(json!({"links": {"start": links[0], "stop": links[1]}, "labels": labels}))
        };
        let (mut rest, others) = (
            labels([300, links.len()], [0, 700]),
            labels([0, 0], [700, 2_000]),
        );
        let negatives = [rest.split_off(links.len() - 300), others].concat();
        let mut dealt = Vec::from_iter(rest.into_iter().map(|of| (of.0, of.1, of.2 - 1)));
        dealt.extend(&first[..300]);
        assert_ne!(first[..300], links[..300]);
        assert_eq!(BTreeSet::from_iter(&dealt), BTreeSet::from_iter(&links));
        assert_eq!(BTreeSet::from_iter(&negatives).len(), 2_000);
        assert!(
            negatives
                .iter()
                .all(|of| of.2 == 0 && of.0 != of.1 && !pairs.contains(&(of.0, of.1)))
        );
    }
}

#[test]
fn a_derived_digest_is_checked_and_a_bad_step_is_refused() {
    let served = Served::graph(&graphs::star(4));
    let info = served
        .act(
            "derive",
            &json!({"transforms": {"steps": [{"reverse": true}]}}),
        )
        .unwrap();
    let digests = json!({"node/to/node": info["edge_types"][0]["digest"]});
    let mut read = json!({"transforms": info["transforms"], "digests": digests, "read": {"degree": "", "range": {"stop": 5}}});
    assert_eq!(
        served.get(&read).unwrap().get::<i64>("node/degree"),
        [0, 1, 1, 1, 1]
    );
    read["transforms"]["steps"] = json!([{"remove_loops": true}]);
    assert_eq!(
        served.get(&read).unwrap_err().code(),
        Code::FailedPrecondition
    );
    read["transforms"].take();
    assert_eq!(served.get(&read).unwrap_err().code(), Code::InvalidArgument);
    let cases = [
        (json!({}), "say what it does"),
        (
            json!({"reverse": true, "edge_type": "node/to/node", "into": "a/b/c"}),
            "no name",
        ),
        (json!({"undirected": {"reduce": "mul"}}), "sum, mean"),
        (
            json!({"add_loops": {"column": "w", "fill": ["0.5"]}}),
            "cannot hold",
        ),
        (
            json!({"remove_loops": true, "origin_column": "w"}),
            "no other column",
        ),
        (json!({"split": {"links": {"stop": 5}}}), "has 4"),
        (
            json!({"split": {"labels": {"column": "y", "negatives": {"stop": 17}}}}),
            "neg_sampling_ratio",
        ),
    ];
    for (step, words) in cases {
        let status = served
            .act("derive", &json!({"transforms": {"steps": [step]}}))
            .unwrap_err();
        assert!(status.message().contains(words), "{status}");
    }
}

#[test]
fn equal_edges_within_one_type_and_between_two_have_negatives_of_their_own() {
    let mut graph = graphs::star(2);
    graph.node_types.push(graphs::nodes(1, "other", 3));
    graph.edge_types.push(graph.edge_types[0].clone());
    graph.edge_types[1].target_type = 1;
    let served = Served::graph(&graph);
    for (name, has_loops) in [("node/to/other", true), ("node/to/node", false)] {
        let labels = json!({"column": "w", "negatives": {"stop": 4}});
        let steps = [json!({"edge_type": name, "split": {"labels": labels}})];
        let negatives = &all_edges(&served, &steps)[name];
        assert_eq!(
            negatives.iter().any(|of| of.0 == of.1),
            has_loops,
            "{negatives:?}"
        );
    }
}

#[test]
fn the_two_directions_of_a_pair_must_be_in_one_split() {
    let mut graph = graphs::plain(2, &[(0, 1), (1, 0)]);
    graph.edge_types[0]
        .columns
        .push(graphs::column("train_mask", Dtype::Bool, &[true, false]));
    let request = json!({"transforms": {"steps": [{"undirected": {}}]}});
    let status = Served::graph(&graph).act("derive", &request).unwrap_err();
    assert!(
        status.message().contains("\"train_mask\" differs"),
        "{status}"
    );
}

#[test]
fn a_column_without_values_is_transformed_too() {
    let mut graph = graphs::star(3);
    let empty = Array::new::<f32>(Dtype::Float32, &[3, 0], &[]);
    graph.edge_types[0].columns.push(("none".into(), empty));
    let steps = [json!({"undirected": {}}), json!({"add_loops": {}})];
    assert_eq!(
        all_edges(&Served::graph(&graph), &steps)["node/to/node"].len(),
        10
    );
}
