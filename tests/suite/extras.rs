//! Extras and the edges from seeds: against the verifier in every mix of options, and by eye.

use half::f16;
use hopfeed_engine::pipeline::Settings;
use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::combinations::random_request;
use crate::graphs::{self, Random, plain, star};
use crate::saved::{Array, Graph};
use crate::serving::{Served, settings};
use crate::tables::Held;
use crate::verifier::{Extra, Request, table_value, verify};

/// `tables` has an id and a width for each node type, or is empty.
pub fn add_extras(
    request: &mut Request,
    graph: &Graph,
    tables: &[(String, u64)],
    random: &mut Random,
) {
    request.seed_edges = random.one_in(2);
    for _ in 0..4 {
        let edge_type = random.below(graph.edge_types.len() as u64) as usize;
        let table = tables.get(graph.edge_types[edge_type].source_type);
        request.extras.push(Extra {
            edge_type,
            hops: random.below(request.fanouts[0].len() as u64 + 1) as usize,
            table: table.filter(|_| random.one_in(2)).cloned(),
            reduction: random.choose(&[
                None,
                Some("SUM"),
                Some("MEAN"),
                Some("MEAN"),
                Some("COUNT"),
            ]),
            without_loops: random.one_in(3),
            keep: random.one_in(2),
        });
    }
}

#[test]
fn extras_and_seed_edges_match_the_verifier_with_any_options() {
    let mut edges_checked = 0;
    for case in 0..24 {
        let random = &mut Random::new(7_000 + case);
        let mut graph = graphs::random_of_sizes(random, &[2, 300, 3_000], &[0, 300, 3_000]);
        if random.one_in(2) {
            graphs::add_reverse(&mut graph, random);
        }
        let graph = graphs::with_rule_columns(graph, random);
        let settings = Settings {
            table_bytes: random.choose(&[0, 1 << 30]),
            resident_bytes: random.choose(&[0, u64::MAX]),
            ..settings(random.choose(&[1, 3]), random.choose(&[1_000, 1 << 16]))
        };
        let served = Served::store(graph.to_store(random.choose(&[1, 5])), settings);
        let tables: Vec<_> = (graph.node_types.iter())
            .map(|nodes| {
                let width = random.choose(&[1, 5, 16, 32]);
                let fields = json!({"name": nodes.name, "node_type": nodes.name, "width": width});
                let mut table = Held::open(&served, fields).unwrap();
                let row = |node| (0..width).map(move |at| table_value(node, at));
                let rows: Vec<f32> = (0..nodes.count).flat_map(row).collect();
                (table.write(&Vec::from_iter(0..nodes.count.into()), &rows)).unwrap();
                (table.id, width)
            })
            .collect();
        for _ in 0..10 {
            let mut request = random_request(&graph, random);
            add_extras(&mut request, &graph, &tables, random);
            let batch = served.get(&request.ticket(&graph)).unwrap();
            edges_checked += verify(&graph, &request, &batch);
        }
    }
    assert!(edges_checked > 1_000_000, "{edges_checked}");
}

fn with_extras(seeds: &[u32], extras: Value) -> Value {
    json!({"sample": {"seeds": {"ids": seeds}, "extras": extras}})
}

fn mean_of(column: &str, keep: bool) -> Value {
    json!({"name": "m", "column": column, "neighborhood": {"reduction": "MEAN", "keep": keep}})
}

#[test]
fn a_hub_is_summed_whole_in_every_dtype_of_table() {
    let served = Served::graph(&star(10_000));
    for dtype in ["float32", "float16", "bfloat16"] {
        let fields = json!({"name": dtype, "width": 64, "dtype": dtype});
        let mut table = Held::open(&served, fields).unwrap();
        let rows: Vec<f32> = (0..10_001 * 64).map(|at| (at % 64) as f32).collect();
        table.write(&Vec::from_iter(0..=10_000), &rows).unwrap();
        let sum = json!({"name": "s", "table": table.id, "neighborhood": {}});
        let degree = json!({"name": "d", "neighborhood": {"reduction": "COUNT"}});
        let batch = served
            .get(&with_extras(&[5, 0], json!([sum, degree])))
            .unwrap();
        let sums = [0.0; 64]
            .into_iter()
            .chain((0..64).map(|at| at as f32 * 1e4));
        assert!(sums.eq(batch.get::<f32>("node/extra/s")));
        assert_eq!(batch.get::<i64>("node/extra/d"), [0, 10_000]);
    }
}

/// Node `n` has the row `[n; 512]`, and the in-edges from the two nodes after it.
fn ring() -> Graph {
    let pairs: Vec<_> = (0..4_000)
        .map(|edge| ((edge / 2 + 1 + edge % 2) % 2_000, edge / 2))
        .collect();
    let mut graph = plain(2_000, &pairs);
    let rows: Vec<f32> = (0..2_000).flat_map(|node| [node as f32; 512]).collect();
    let rows = Array::new(Dtype::Float32, &[2_000, 512], &rows);
    graph.node_types[0].columns.push(("wide".into(), rows));
    graph
}

#[test]
fn means_are_quantized_as_their_column_is() {
    let served = Served::store(ring().to_store(2), settings(2, 3_000));
    for keep in [false, true] {
        let mut request = with_extras(&[7, 0, 30], json!([mean_of("wide", keep)]));
        request["sample"]["transfer_dtypes"] = json!({"wide": "float16"});
        let halves = [8.5, 1.5, 31.5].map(|mean| [f16::from_f32(mean); 512]);
        let batch = served.get(&request).unwrap();
        assert_eq!(batch.get::<f16>("node/extra/m"), halves.concat());
        request["sample"]["transfer_dtypes"] = json!({"wide": "int8"});
        let batch = served.get(&request).unwrap();
        assert_eq!(batch.get::<i8>("node/extra/m"), [127; 3 * 512]);
        let scales = [8.5, 1.5, 31.5].map(|mean| mean / 127f32);
        assert_eq!(batch.get::<f32>("node/scale/extra/m"), scales);
    }
}

#[test]
fn a_kept_mean_is_in_memory_or_else_in_scratch_where_it_gives_way_to_a_table() {
    let (request, bytes) = (
        with_extras(&[7], json!([mean_of("wide", true)])),
        4_096_000.0,
    );
    let serve = |index_bytes, scratch_bytes| {
        let settings = Settings {
            index_bytes,
            scratch_bytes,
            table_bytes: 0,
            ..Settings::default()
        };
        Served::store(ring().to_store(1), settings)
    };
    let mean = |served: &Served| served.get(&request).unwrap().get::<f32>("node/extra/m");

    let served = serve(8 << 20, 0);
    assert_eq!([mean(&served), mean(&served)], [[8.5; 512]; 2]);
    assert_eq!(served.metric("index_memory_bytes", ""), bytes);

    let served = serve(2 << 20, 5 << 20);
    assert_eq!(mean(&served), [8.5; 512]);
    assert_eq!(served.metric("scratch_bytes", ""), bytes);
    crate::serving::eventually(|| Held::open(&served, json!({"width": 300})).is_ok());
    assert_eq!(served.metric("scratch_bytes", ""), 2_000.0 * 1_208.0);
    assert_refused(&served, &request, Code::ResourceExhausted, "--index-memory");
}

#[test]
fn bad_extras_are_refused_by_name() {
    let mut graph = plain(4, &[(0, 1)]);
    graph.node_types.push(graphs::nodes(1, "other", 3));
    let huge = Array::new(Dtype::Float64, &[4], &[1e39; 4]);
    graph.node_types[0].columns.push(("huge".into(), huge));
    let served = Served::graph(&graph);
    let table = Held::open(&served, json!({"node_type": "other"}))
        .unwrap()
        .id;
    let kept = json!({"name": "m", "table": table, "neighborhood": {"keep": true}});
    let counted = json!({"name": "m", "column": "x", "neighborhood": {"reduction": "COUNT"}});
    for (extras, cause) in [
        (json!([{"column": "node/x"}]), "`name`"),
        (json!([mean_of("x", false), mean_of("x", true)]), "`name`"),
        (
            json!([{"name": "m", "column": "node/x", "hops": 1}]),
            "`hops`",
        ),
        (json!([{"name": "m"}]), "`column` or `table`"),
        (json!([{"name": "m", "column": "x"}]), "TYPE/NAME"),
        (
            json!([{"name": "m", "table": table, "neighborhood": {}}]),
            "sources",
        ),
        (json!([kept]), "can be kept"),
        (json!([counted]), "COUNT takes neither"),
        (json!([mean_of("other/x", false)]), "no node column"),
        (json!([mean_of("huge", false)]), "does not fit float32"),
        (json!([mean_of("huge", true)]), "does not fit float32"),
    ] {
        let mut request = with_extras(&[1], extras);
        request["sample"]["seeds"]["node_type"] = json!("node");
        let status = served.get(&request).unwrap_err();
        assert!(status.message().contains(cause), "wanted {cause}: {status}");
    }
}

#[test]
fn extras_past_a_clients_memory_are_refused() {
    let settings = Settings {
        memory_bytes: 4 << 20,
        ..Settings::default()
    };
    let served = Served::store(ring().to_store(1), settings);
    let seeds = Vec::from_iter(0..2_000);
    let request = |keep| with_extras(&seeds, json!([mean_of("wide", keep)]));
    assert_refused(&served, &request(false), Code::ResourceExhausted, "share");
    assert_eq!(
        served.get(&request(true)).unwrap().shape("node/extra/m"),
        [2_000, 512]
    );
}
