//! Links as seeds: stored lists, and the negatives beside them.

use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::graphs::{self, Random, column, plain, weight};
use crate::saved::Graph;
use crate::serving::{Received, Served, settings};
use crate::uniformity::{assert_frequencies, assert_uniform};

const BUYS: &str = "user/buys/item";

fn shop(users: u32, items: u32, purchases: &[(u32, u32)]) -> Graph {
    let mut buys = graphs::edges(0, "buys", purchases);
    buys.target_type = 1;
    Graph {
        node_types: vec![
            graphs::nodes(0, "user", users),
            graphs::nodes(1, "item", items),
        ],
        edge_types: vec![buys],
    }
}

fn for_one_link((source, target): (u32, u32), negatives: Value) -> Value {
    let seeds = json!({"edge_type": BUYS, "ids": [source], "target_ids": [target]});
    json!({"sample": {"seeds": seeds, "negatives": negatives}})
}

/// The positives and then the negatives, as node numbers.
fn links(batch: &Received, edge_type: &str) -> Vec<(u32, u32)> {
    let rows = batch.get::<u32>(&format!("{edge_type}/input/pairs"));
    let ends: Vec<&str> = edge_type.split('/').collect();
    let [sources, targets] = [0, 2].map(|end| batch.get::<u32>(&format!("{}/n_id", ends[end])));
    (rows.iter().zip(&rows[rows.len() / 2..]))
        .map(|(&source, &target)| (sources[source as usize], targets[target as usize]))
        .collect()
}

fn negatives(served: &Served, request: &Value) -> impl Iterator<Item = (u32, u32)> + use<> {
    links(&served.get(request).unwrap(), BUYS)
        .into_iter()
        .skip(1)
}

#[test]
fn a_stored_list_gives_the_batches_of_the_equal_pairs() {
    for case in 0..12 {
        let random = &mut Random::new(case);
        let graph = graphs::random_of_sizes(random, &[3, 200], &[0, 90, 700]);
        let graph = graphs::with_rule_columns(graph, random);
        let served = Served::store(graph.to_store(random.choose(&[1, 5])), settings(2, 1 << 16));
        let edges = &graph.edge_types[0];
        let name = graph.name_of(edges);
        let by_id = edges.by_id();
        let input_row = |id: u32| by_id[id as usize].2;
        let mut rows = Vec::from_iter((0..).zip(by_id.iter().map(|edge| (edge.0, edge.1))));
        let split = random.choose(&["", "kept"]);
        rows.retain(|&(id, _)| split.is_empty() || graphs::is_kept(0, input_row(id)));
        let (sources, targets): (Vec<u32>, Vec<u32>) = rows.iter().map(|row| row.1).unzip();
        let times: Vec<_> = rows
            .iter()
            .map(|row| graphs::when(0, input_row(row.0)).to_string())
            .collect();

        let request = |mut seeds: Value| {
            (seeds["edge_type"], seeds["batch_size"]) = (json!(name), json!(64));
            seeds["shuffle"] = true.into();
            json!({"sample": {
                "seeds": seeds, "fanout": [2], "negatives": {"amount": 0.5}, "seed": case,
                "time": {"strict": true}, "edge_rules": {&name: {"time": "when"}},
                "reverse_edge_types": {&name: ""},
            }})
        };
        let stored = request(json!({
            "all": split.is_empty(), "split": split, "time_column": "when",
            "columns": ["w"], "send_positions": true,
        }));
        let given = request(json!({"ids": sources, "target_ids": targets, "times": times}));
        let prepared = served.act("prepare", &stored).unwrap();
        assert_eq!(
            prepared["num_seeds"].as_str().unwrap_or("0"),
            rows.len().to_string()
        );
        let [stored, given] =
            [stored, given].map(|each| served.batches(&served.info(&each).unwrap()));
        assert_eq!([stored.len(), given.len()], [rows.len().div_ceil(64); 2]);
        for (stored, given) in stored.iter().zip(&given) {
            assert!((given.tensors.iter()).all(|(name, tensor)| stored.tensors[name] == *tensor));
            let positions = stored.get::<u64>(&format!("{name}/input/position"));
            let (ids, pairs): (Vec<u32>, Vec<_>) =
                positions.iter().map(|&at| rows[at as usize]).unzip();
            assert_eq!(
                links(stored, &name).len(),
                ids.len() + ids.len().div_ceil(2)
            );
            assert!(links(stored, &name).starts_with(&pairs));
            assert_eq!(stored.get::<u32>(&format!("{name}/input/e_id")), ids);
            let labels = ids.iter().map(|&id| weight(0, input_row(id).into()));
            assert!(labels.eq(stored.get::<i64>(&format!("{name}/seed/w"))));
        }
    }
}

#[test]
fn negatives_are_uniform_or_by_weight() {
    let mut graph = shop(3, 4, &[(0, 0)]);
    let weights = [1f32, 0.0, 2.0, 5.0];
    (graph.node_types[1].columns).push(column("sales", Dtype::Float32, &weights));
    let served = Served::graph(&graph);
    let drawn = |wanted: Value| negatives(&served, &for_one_link((0, 0), wanted));
    let by_sales = |link: &(u32, u32)| weights[link.1 as usize].into();
    assert_uniform(drawn(json!({"amount": 20_000})), 12);
    assert_uniform(drawn(json!({"amount": 20_000, "triplet": true})), 4);
    assert_uniform(drawn(json!({"amount": 20_000, "strict": true})), 11);
    assert_frequencies(
        drawn(json!({"amount": 20_000, "target_weight": "sales"})),
        by_sales,
        9,
    );
    let strict =
        json!({"amount": 20_000, "target_weight": "sales", "strict": true, "triplet": true});
    assert_frequencies(drawn(strict), by_sales, 2);
}

#[test]
fn strict_negatives_are_found_however_few_are_left_and_refused_when_none_is() {
    let all: Vec<_> = (0..3 * 3_000).map(|pair| (pair % 3, pair / 3)).collect();
    let free = [(0, 17), (0, 2_999)];
    let nearly_all: Vec<_> = all
        .iter()
        .copied()
        .filter(|pair| !free.contains(pair))
        .collect();
    for declares_time in [false, true] {
        let mut graph = shop(3, 3_000, &nearly_all);
        graph.edge_types[0].time = declares_time.then(|| "w".into());
        let served = Served::graph(&graph);
        for triplet in [false, true] {
            let wanted = json!({"amount": 200, "strict": true, "triplet": triplet});
            let found: Vec<_> = negatives(&served, &for_one_link((0, 0), wanted)).collect();
            assert!(found.iter().all(|link| free.contains(link)));
            assert_uniform(found.into_iter(), 2);
        }
        let wanted = json!({"amount": 1, "strict": true, "triplet": true});
        let request = for_one_link((1, 0), wanted);
        assert_refused(&served, &request, Code::InvalidArgument, "the source 1 is");
        assert!(served.act("prepare", &request).is_err());
    }
    let request = for_one_link((0, 0), json!({"amount": 1, "strict": true}));
    let served = Served::graph(&shop(3, 3_000, &all));
    assert_refused(&served, &request, Code::InvalidArgument, "every source");
}

#[test]
fn a_strict_negative_is_no_given_link_either() {
    let served = Served::graph(&shop(1, 3, &[(0, 0)]));
    let request = for_one_link((0, 1), json!({"amount": 50, "strict": true}));
    assert!(negatives(&served, &request).all(|link| link == (0, 2)));
}

#[test]
fn negatives_are_nodes_that_exist_at_the_seeds_time() {
    let mut graph = shop(1, 5, &[(0, 0)]);
    graph.node_types[1].columns.extend([
        column("listed", Dtype::Int64, &[30i64, 10, 40, 20, 5]),
        column("sales", Dtype::Float32, &[1f32, 1.0, 1.0, 3.0, 0.0]),
    ]);
    let served = Served::graph(&graph);
    let items_at = |time: &str, weight: &str| {
        let wanted = json!({"amount": 2_000, "target_time": "listed", "target_weight": weight});
        let mut request = for_one_link((0, 0), wanted);
        request["sample"]["time"] = json!({});
        request["sample"]["seeds"]["times"] = json!([time]);
        negatives(&served, &request)
            .map(|link| link.1)
            .collect::<Vec<_>>()
    };
    assert!(
        items_at("20", "")
            .iter()
            .all(|item| [1, 3, 4].contains(item))
    );
    assert_uniform(items_at("20", "").into_iter(), 3);
    assert_frequencies(
        items_at("29.5", "sales").into_iter(),
        |&item| item.into(),
        2,
    );
    assert_eq!(items_at("0", ""), [4; 2_000]);
    assert_eq!(items_at("0", "sales"), [1; 2_000]);
}

#[test]
fn later_nodes_stand_in_where_all_of_a_time_are_joined() {
    let mut graph = shop(1, 9, &[(0, 0), (0, 1), (0, 2)]);
    let times: Vec<i64> = (0..9).collect();
    (graph.node_types[1].columns).push(column("listed", Dtype::Int64, &times));
    let served = Served::graph(&graph);
    for triplet in [false, true] {
        let wanted =
            json!({"amount": 5, "target_time": "listed", "strict": true, "triplet": triplet});
        let mut request = for_one_link((0, 0), wanted);
        request["sample"]["time"] = json!({});
        request["sample"]["seeds"]["times"] = json!(["0"]);
        assert!(negatives(&served, &request).all(|link| link == (0, 3)));
    }
}

#[test]
fn a_huge_weight_does_not_hide_the_free_targets() {
    let mut graph = shop(1, 3, &[(0, 0)]);
    (graph.node_types[1].columns).push(column("sales", Dtype::Float64, &[1e17, 1.0, 2.0]));
    let wanted =
        json!({"amount": 3_000, "target_weight": "sales", "strict": true, "triplet": true});
    let drawn = negatives(&Served::graph(&graph), &for_one_link((0, 0), wanted));
    assert_frequencies(drawn, |link| link.1.into(), 2);
}

#[test]
fn places_past_the_end_wrap_around() {
    let served = Served::graph(&plain(4, &[(0, 1), (1, 2), (2, 3)]));
    let seeds = json!({"edge_type": "", "all": true, "places": {"start": 2, "stop": 4}});
    let batch = served.get(&json!({"sample": {"seeds": seeds}})).unwrap();
    assert_eq!(links(&batch, "node/to/node"), [(2, 3), (0, 1)]);
}
