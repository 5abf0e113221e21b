//! The other ways to choose nodes: their batches are whole, and the same on every shard.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::graphs::{self, Random, is_kept, strength};
use crate::saved::Graph;
use crate::serving::{Received, Served, settings};
use crate::shards::{assert_same, random_group};

const DEAD_END: u32 = u32::MAX;

/// Whether an edge of a type, given by its row in the input, is eligible.
type Eligible = fn(usize, u32) -> bool;

fn random_rules(graph: &Graph, random: &mut Random) -> (Value, Eligible) {
    let (rule, is_eligible): (Value, Eligible) = match random.below(3) {
        0 => (json!({}), |_, _| true),
        1 => (json!({"mask": "kept"}), is_kept),
        _ => (json!({"weight": "strength"}), |of, row| {
            strength(of, row) > 0.0
        }),
    };
    let rules = graph
        .edge_types
        .iter()
        .map(|edges| (graph.name_of(edges), rule.clone()));
    (Value::Object(rules.collect()), is_eligible)
}

fn random_sample(graph: &Graph, random: &mut Random) -> Value {
    let edges = &graph.edge_types[random.below(graph.edge_types.len() as u64) as usize];
    let (name, nodes) = (graph.name_of(edges), &graph.node_types[edges.target_type]);
    let is_one_type = edges.source_type == edges.target_type;
    let ids =
        Vec::from_iter((0..random.choose(&[1, 30, 300])).map(|_| random.below(nodes.count.into())));
    let few = json!({"node_type": nodes.name, "ids": ids[..ids.len().min(30)]});
    let (seeds, disjoint) = (
        json!({"node_type": nodes.name, "ids": ids}),
        random.one_in(2),
    );
    let mut walks =
        json!({"edge_types": [name], "steps": if is_one_type { 5 } else { 1 }, "per_seed": 3});
    if is_one_type {
        (walks["p"], walks["q"]) = (
            random.choose(&[1.0, 0.25, 1e9]).into(),
            random.choose(&[1.0, 3.0, 1e6]).into(),
        );
    }
    let all_types = Vec::from_iter(graph.node_types.iter().map(|of| &of.name));
    let drawn = [
        json!({}),
        json!({"by_degrees": [name]}),
        json!({"sources_of": if is_one_type { &*name } else { "" }}),
    ];
    let drawn = json!({"node_type": nodes.name, "all": true, "drawn": drawn[random.below(3) as usize], "num_draws": 200, "batch_size": 50});
    match random.below(8) {
        0 => json!({"seeds": seeds, "walks": walks}),
        1 => {
            json!({"seeds": few, "walks": walks, "layout": "INDUCED", "sort_nodes": true, "disjoint": disjoint})
        }
        2 => {
            json!({"seeds": few, "revisit": true, "fanout": [3, random.choose(&[2, -1])], "replace": random.one_in(2),
            "layout": "INDUCED", "sort_nodes": true, "disjoint": disjoint})
        }
        3 => {
            json!({"seeds": few, "page_rank": {"top": [4, 2], "alpha": 0.3, "epsilon": 0.003}, "disjoint": disjoint,
            "layout": random.choose(&["INDUCED", "DIRECTIONAL", "BLOCKS"])})
        }
        4 => {
            json!({"seeds": {"all": true, "parts": {"count": 2}, "batch_size": 1, "shuffle": true}, "layout": "INDUCED"})
        }
        5 => {
            json!({"seeds": {"all": true, "node_types": all_types, "batch_size": 200, "shuffle": true}, "layout": "INDUCED"})
        }
        6 => {
            json!({"seeds": drawn, "layout": "INDUCED", "sort_nodes": true, "norms": {"coverage": 1, "batch_size": 50}})
        }
        _ => {
            json!({"seeds": few, "fanout": [2], "layout": "INDUCED", "sort_nodes": true, "disjoint": disjoint})
        }
    }
}

/// Returns the count of edges.
fn verify_induced(
    graph: &Graph,
    (sample, is_eligible): (&Value, Eligible),
    batch: &Received,
) -> usize {
    let rows_of = |node_type: usize| {
        let name = &graph.node_types[node_type].name;
        let nodes = batch.get::<u32>(&format!("{name}/n_id"));
        let groups = match sample["disjoint"] == true {
            true => batch.get::<u32>(&format!("{name}/sampled/batch")),
            false => vec![0; nodes.len()],
        };
        let rows = Vec::from_iter(groups.into_iter().zip(nodes));
        assert!(sample["sort_nodes"] != true || rows.is_sorted_by(|left, right| left < right));
        rows
    };
    let mut count = 0;
    for (index, edges) in graph.edge_types.iter().enumerate() {
        let (name, sources, targets) = (
            graph.name_of(edges),
            rows_of(edges.source_type),
            rows_of(edges.target_type),
        );
        let first_rows =
            BTreeMap::from_iter(sources.iter().copied().zip(0..sources.len() as u32).rev());
        let mut by_target = BTreeMap::<u32, Vec<(u32, u32)>>::new();
        for ((source, target, row), id) in edges.by_id().into_iter().zip(0..) {
            by_target
                .entry(target)
                .or_default()
                .extend(is_eligible(index, row).then_some((source, id)));
        }
        let mut expected = BTreeSet::new();
        for (&(group, target), row) in targets.iter().zip(0..) {
            let own = by_target.get(&target).into_iter().flatten();
            expected.extend(
                own.filter_map(|&(source, id)| Some((*first_rows.get(&(group, source))?, row, id))),
            );
        }
        let [ends, ids] =
            ["edge_index", "e_id"].map(|of| batch.get::<u32>(&format!("{name}/{of}")));
        let found = (0..ids.len()).map(|at| (ends[at], ends[ids.len() + at], ids[at]));
        assert!(
            ids.len() == expected.len() && BTreeSet::from_iter(found) == expected,
            "{sample}"
        );
        count += ids.len();
    }
    if let (Some(seeds), true) = (
        sample["seeds"]["ids"].as_array(),
        sample["sort_nodes"] == true,
    ) {
        let name = sample["seeds"]["node_type"].as_str().unwrap();
        let [nodes, rows] =
            ["n_id", "input/rows"].map(|of| batch.get::<u32>(&format!("{name}/{of}")));
        assert!(
            rows.iter()
                .map(|&row| nodes[row as usize])
                .eq(seeds.iter().map(|of| of.as_u64().unwrap() as u32))
        );
    }
    count
}

/// Returns the count of steps.
fn verify_walks(
    graph: &Graph,
    (sample, is_eligible): (&Value, Eligible),
    batch: &Received,
) -> usize {
    let is_walked = |edges: &_| sample["walks"]["edge_types"][0] == graph.name_of(edges);
    let index = graph.edge_types.iter().position(is_walked).unwrap();
    let eligible = graph.edge_types[index]
        .by_id()
        .into_iter()
        .filter(|of| is_eligible(index, of.2));
    let steps = BTreeSet::from_iter(eligible.map(|(source, target, _)| (target, source)));
    let name = format!(
        "{}/sampled/walks",
        sample["seeds"]["node_type"].as_str().unwrap()
    );
    let (rows, seeds, mut count) = (
        batch.get::<u32>(&name),
        sample["seeds"]["ids"].as_array().unwrap(),
        0,
    );
    assert_eq!(batch.shape(&name)[0], 3 * seeds.len() as u64);
    for (walk, seed) in rows
        .chunks(batch.shape(&name)[1] as usize)
        .zip(seeds.iter().cycle())
    {
        assert_eq!(seed, walk[0]);
        for pair in walk.windows(2) {
            let can_go_on = steps
                .range((pair[0], 0)..=(pair[0], DEAD_END))
                .next()
                .is_some();
            assert!(
                if can_go_on {
                    steps.contains(&(pair[0], pair[1]))
                } else {
                    pair[1] == DEAD_END
                },
                "{sample}"
            );
            count += usize::from(can_go_on);
        }
    }
    count
}

#[test]
fn any_choice_of_nodes_is_whole_and_the_same_on_every_shard() {
    let (mut edges, mut steps, mut replies) = (0, 0, 0);
    for case in 0..14 {
        let random = &mut Random::new(60_000 + case);
        let (graph, group) = random_group(random);
        for _ in 0..16 {
            let (mut sample, (rules, is_eligible)) =
                (random_sample(&graph, random), random_rules(&graph, random));
            (
                sample["edge_rules"],
                sample["mask_reverses"],
                sample["seed"],
            ) = (rules, false.into(), case.into());
            let (ticket, shard) = (
                json!({"sample": sample}),
                random.below(group.shards.len() as u64),
            );
            if assert_same(&group, &group.shards[shard as usize], &ticket) {
                let batch = group.single.get(&ticket).unwrap();
                if sample["layout"] == "INDUCED" {
                    edges += verify_induced(&graph, (&sample, is_eligible), &batch);
                } else if sample.get("walks").is_some() {
                    steps += verify_walks(&graph, (&sample, is_eligible), &batch);
                }
                replies += 1;
            }
        }
    }
    assert!(
        replies > 200 && edges > 50_000 && steps > 5_000,
        "{replies} {edges} {steps}"
    );
}

#[test]
fn a_choice_that_cannot_be_made_is_refused() {
    let served = Served::store(
        graphs::star(4).to_store(1),
        hopfeed_engine::pipeline::Settings {
            max_batch_nodes: 3,
            max_batch_edges: 100,
            ..settings(1, 1 << 20)
        },
    );
    let (seeds, walks) = (json!({"ids": [0]}), |more: Value| {
        let mut walks = json!({"edge_types": [""], "steps": 2});
        walks
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        json!({"seeds": {"ids": [0]}, "walks": walks})
    });
    let cases = [
        (
            json!({"seeds": {"all": true, "parts": {"count": 6}}}),
            "5 nodes cannot be cut into 6",
        ),
        (
            json!({"seeds": {"all": true, "parts": {"count": 2}}}),
            "--max-batch-nodes",
        ),
        (
            json!({"seeds": {"all": true, "parts": {"count": 1, "columns": {"node": "odd"}}}}),
            "in part 1",
        ),
        (json!({"seeds": {"parts": {"count": 2}}}), "need `all`"),
        (
            json!({"seeds": seeds, "revisit": true}),
            "needs `sort_nodes`",
        ),
        (json!({"seeds": seeds, "sort_nodes": true}), "for INDUCED"),
        (
            json!({"seeds": seeds, "page_rank": {"top": [1], "epsilon": 0.1}}),
            "`alpha`",
        ),
        (
            json!({"seeds": seeds, "layout": "INDUCED", "sort_nodes": true, "norms": {}}),
            "`drawn`",
        ),
        (walks(json!({"edge_types": []})), "need `edge_types`"),
        (walks(json!({"p": -1})), "`p` and `q`"),
        (walks(json!({"steps": 100})), "--max-batch-edges"),
    ];
    for (sample, words) in cases {
        let status = served.get(&json!({"sample": sample})).unwrap_err();
        assert!(status.message().contains(words), "{status}");
    }
}

#[test]
fn a_walk_on_a_hidden_reverse_relation_takes_no_held_out_edge() {
    let mut graph = graphs::plain(2, &[(0, 0), (1, 1)]);
    graph.node_types.push(graphs::nodes(1, "item", 2));
    graph.edge_types[0].target_type = 1;
    graphs::add_reverse(&mut graph, &mut Random::new(0));
    let kept = graphs::column("kept", hopfeed_store::Dtype::Bool, &[true, false]);
    graph.edge_types[0].columns.push(kept);
    let rules = json!({"node/to/item": {"mask": "kept"}, "item/back/node": {"ignored": true}});
    let walks = json!({"edge_types": ["item/back/node"], "steps": 1});
    let sample =
        json!({"seeds": {"node_type": "node", "all": true}, "walks": walks, "edge_rules": rules});
    let batch = Served::graph(&graph)
        .get(&json!({"sample": sample}))
        .unwrap();
    assert_eq!(batch.get::<u32>("node/sampled/walks"), [0, 0, 1, DEAD_END]);
}
