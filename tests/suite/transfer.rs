//! Fewer bytes for the same batch: quantized rows, cached rows and aggregates, and rows on disk.

use half::{bf16, f16};
use hopfeed_proto::{SupplyRequest, supply_request::Owner};
use hopfeed_store::{Dtype, leave_on_disk};
use serde_json::{Value, json};
use tonic::Code;

use crate::bad_requests::assert_refused;
use crate::combinations::random_request;
use crate::graphs::{self, FEATURES, Random, plain, star};
use crate::saved::{Array, Graph};
use crate::serving::{Received, Served, settings};
use crate::verifier::Layout;

const NODES: u32 = 500;
const WIDTH: usize = 37;

fn value(node: u32, at: usize) -> f32 {
    ((node as usize * 31 + at * 17) % 1_001) as f32 / 7.0 - 70.0
}

/// `single` and `double` hold the same values, and `half` those rounded. Node 0's are zeros.
pub fn with_floats() -> Graph {
    let pairs: Vec<_> = (0..4_000)
        .map(|edge| (edge * 13 % NODES, edge % 450))
        .collect();
    let mut graph = plain(NODES, &pairs);
    let row = |node: u32| (0..WIDTH).map(move |at| value(node, at) * f32::from(node > 0));
    let single: Vec<f32> = (0..NODES).flat_map(row).collect();
    let double: Vec<f64> = single.iter().map(|&value| value.into()).collect();
    let half: Vec<f16> = single.iter().map(|&value| f16::from_f32(value)).collect();
    let shape = [NODES.into(), WIDTH as u64];
    graph.node_types[0].columns.extend([
        ("single".into(), Array::new(Dtype::Float32, &shape, &single)),
        ("double".into(), Array::new(Dtype::Float64, &shape, &double)),
        ("half".into(), Array::new(Dtype::Float16, &shape, &half)),
    ]);
    graph
}

pub fn sample(fields: Value) -> Value {
    let mut request = json!({"seeds": {"all": true, "batch_size": 40}, "fanout": [4, 3]});
    (request.as_object_mut().unwrap()).extend(fields.as_object().unwrap().clone());
    json!({"sample": request})
}

fn assert_quantized(batch: &Received, name: &str, dtype: &str, wide: &[f32]) {
    let (owner, tensor) = name.split_at("node/".len());
    let rounded: fn(f32) -> u16 = match dtype {
        "float16" => |value| f16::from_f32(value).to_bits(),
        "bfloat16" => |value| bf16::from_f32(value).to_bits(),
        _ => {
            let (steps, scales) = (
                batch.get::<i8>(name),
                batch.get::<f32>(&format!("{owner}scale/{tensor}")),
            );
            assert_eq!([steps.len(), scales.len() * WIDTH], [wide.len(); 2]);
            for ((row, steps), scale) in wide.chunks(WIDTH).zip(steps.chunks(WIDTH)).zip(scales) {
                assert_eq!(
                    scale,
                    row.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0
                );
                assert!(
                    (row.iter()
                        .map(|value| (value / scale).round_ties_even() as i8))
                    .eq(steps.to_vec())
                );
            }
            return;
        }
    };
    assert!(
        wide.iter().copied().map(rounded).eq(batch.get::<u16>(name)),
        "{name} as {dtype}"
    );
}

#[test]
fn quantized_rows_are_the_rounded_ones_in_batches_and_reads() {
    for chunk_bytes in [64, 1_000, 1 << 20] {
        let served = Served::store(with_floats().to_store(3), settings(2, chunk_bytes));
        let aggregate = json!({"columns": ["single"], "mean": true});
        let wide = served
            .get(&sample(json!({"aggregate": aggregate})))
            .unwrap();
        for dtype in ["float16", "bfloat16", "int8"] {
            let dtypes = json!({"single": dtype, "node/double": dtype, "half": dtype, "x": dtype, "w": dtype});
            let batch = served
                .get(&sample(
                    json!({"aggregate": aggregate, "transfer_dtypes": dtypes}),
                ))
                .unwrap();
            let singles = wide.get::<f32>("node/single");
            assert_quantized(&batch, "node/single", dtype, &singles);
            assert_quantized(&batch, "node/double", dtype, &singles);
            match dtype {
                "int8" => {
                    let halves: Vec<f32> = wide
                        .get::<f16>("node/half")
                        .into_iter()
                        .map(f32::from)
                        .collect();
                    assert_quantized(&batch, "node/half", dtype, &halves);
                }
                _ => assert_eq!(batch.tensors["node/half"], wide.tensors["node/half"]),
            }
            assert_eq!(batch.tensors["node/x"], wide.tensors["node/x"]);
            let ids = batch.get::<u32>("node/n_id");
            let read =
                json!({"read": {"node_column": "single", "ids": ids, "transfer_dtype": dtype}});
            assert_quantized(&served.get(&read).unwrap(), "node/single", dtype, &singles);
        }
    }
}

#[test]
fn a_value_that_does_not_fit_fails_its_batch_and_no_other() {
    let mut graph = plain(4, &[]);
    let rows = [1.0, 7e4, f64::INFINITY, 1e39].map(|value| [value; 8]);
    graph.node_types[0].columns = vec![("big".into(), Array::new(Dtype::Float64, &[4, 8], &rows))];
    let served = Served::graph(&graph);
    for (dtype, fitting) in [
        ("float16", &[0, 2][..]),
        ("bfloat16", &[0, 1, 2]),
        ("int8", &[0, 1]),
    ] {
        for node in 0..4 {
            let request =
                sample(json!({"seeds": {"ids": [node]}, "transfer_dtypes": {"big": dtype}}));
            match fitting.contains(&node) {
                true => drop(served.get(&request).unwrap()),
                false => {
                    let cause = format!(r#""big" at node {node} does not fit {dtype}"#);
                    assert_refused(&served, &request, Code::OutOfRange, &cause)
                }
            }
        }
    }
}

#[test]
fn bad_ways_to_send_are_refused() {
    use Code::{Aborted, InvalidArgument as Invalid, NotFound};
    let served = Served::graph(&star(3));
    let aggregate = json!({"columns": ["x"]});
    for (fields, code, cause) in [
        (json!({"transfer_dtypes": {"x": "int2"}}), Invalid, "int2"),
        (
            json!({"transfer_dtypes": {"z": "int8"}}),
            NotFound,
            r#""z""#,
        ),
        (json!({"cached": {"w": "supplied/0"}}), NotFound, r#""w""#),
        (json!({"cached": {"x": "supplied/0"}}), Aborted, "supply it"),
        (json!({"aggregate": {}}), Invalid, "`columns`"),
        (
            json!({"aggregate": aggregate, "fanout": []}),
            Invalid,
            "a hop",
        ),
        (
            json!({"aggregate": aggregate, "layout": "INDUCED"}),
            Invalid,
            "INDUCED",
        ),
    ] {
        assert_refused(&served, &sample(fields), code, cause);
    }
    assert_refused(&served, &json!({"hottest": {}}), Invalid, "`batch_size`");
}

#[test]
fn an_aggregate_is_over_the_edges_of_the_ordinary_batch() {
    let mut edges_summed = 0;
    for case in 0..16 {
        let random = &mut Random::new(2_000 + case);
        let graph = graphs::random_of_sizes(random, &[2, 300, 3_000], &[0, 1_500, 3_000]);
        let graph = graphs::with_rule_columns(graph, random);
        let served = Served::store(graph.to_store(2), settings(2, 1 << 12));
        for _ in 0..8 {
            let mut request = random_request(&graph, random);
            request.layout = random.choose(&[Layout::Directional, Layout::Blocks]);
            let (mut ticket, mean) = (request.ticket(&graph), random.one_in(2));
            let Some(kept_hops) = request.fanouts[0].len().checked_sub(1) else {
                continue;
            };
            let whole = served.get(&ticket).unwrap();
            ticket["sample"]["aggregate"] = json!({"columns": ["x"], "mean": mean});
            let mut cut = served.get(&ticket).unwrap();

            for edges in &graph.edge_types {
                let name = graph.name_of(edges);
                let [from, to] =
                    [edges.source_type, edges.target_type].map(|end| &graph.node_types[end].name);
                let x = whole.get::<i32>(&format!("{from}/x"));
                let index = whole.get::<u32>(&format!("{name}/edge_index"));
                let earlier: u32 = whole.header.num_sampled_edges[&name].hops[..kept_hops]
                    .iter()
                    .sum();
                let skipped = earlier as usize * usize::from(request.layout == Layout::Blocks);
                let rows = cut.shape(&format!("{to}/n_id"))[0] as usize;
                let mut sums = vec![([0f32; FEATURES as usize], 0.0); rows];
                for (&source, &target) in index.iter().zip(&index[index.len() / 2..]).skip(skipped)
                {
                    let (sum, count) = &mut sums[target as usize];
                    (0..sum.len()).for_each(|at| {
                        sum[at] += x[source as usize * FEATURES as usize + at] as f32
                    });
                    *count = if mean { *count + 1.0 } else { 1.0 };
                    edges_summed += 1;
                }
                let expected = sums
                    .iter()
                    .flat_map(|(sum, count)| sum.map(|sum| sum / f32::max(*count, 1.0)));
                assert!(
                    expected.eq(cut.get::<f32>(&format!("{name}/aggregate/x"))),
                    "{request:?}"
                );
            }
            request
                .fanouts
                .iter_mut()
                .for_each(|hops| hops.truncate(kept_hops));
            cut.tensors.retain(|name, _| !name.contains("aggregate"));
            assert!(cut.tensors == served.get(&request.ticket(&graph)).unwrap().tensors);
        }
    }
    assert!(edges_summed > 50_000, "only {edges_summed} edges");
}

#[test]
fn cached_rows_are_left_out_and_nothing_else() {
    let served = Served::graph(&with_floats());
    let is_cached = |node: u32| node.is_multiple_of(3) || node > 490;
    let byte = |first: u32| {
        (0..8)
            .map(|bit| u8::from(is_cached(first + bit)) << bit)
            .sum()
    };
    let set = SupplyRequest {
        owner: Some(Owner::NodeType(String::new())),
        dtype: "bit".into(),
        values: (0..NODES).step_by(8).map(byte).collect(),
        ..Default::default()
    };
    let name = &served.act("supply", &json!(set)).unwrap()["name"];
    let dtypes = json!({"single": "int8"});
    let mut whole = served
        .get(&sample(json!({"transfer_dtypes": dtypes})))
        .unwrap();
    let lean = served.get(&sample(
        json!({"transfer_dtypes": dtypes, "cached": {"single": name}}),
    ));
    let nodes = whole.get::<u32>("node/n_id");
    for tensor in ["node/single", "node/scale/single"] {
        let (shape, bytes) = whole.tensors.get_mut(tensor).unwrap();
        let rows = bytes.chunks(bytes.len() / nodes.len()).zip(&nodes);
        let missing: Vec<&[u8]> = rows
            .filter(|row| !is_cached(*row.1))
            .map(|row| row.0)
            .collect();
        assert!(missing.len() < nodes.len());
        (shape[0], *bytes) = (missing.len() as u64, missing.concat());
    }
    assert_eq!(whole.tensors, lean.unwrap().tensors);
}

fn hottest(served: &Served, sample: &Value, rows: u64) -> Vec<u32> {
    let request =
        json!({"hottest": {"sample": sample, "row_bytes": {"node": 10}, "budget": 10 * rows + 9}});
    served.get(&request).unwrap().get("node/n_id")
}

#[test]
fn the_hottest_nodes_are_those_near_the_seeds_not_those_of_high_degree() {
    // Node 2 feeds both seeds, 3 and 4 one each, and 5 only node 3. Node 6 is a far hub.
    let mut pairs = vec![(2, 0), (3, 0), (2, 1), (4, 1), (5, 3)];
    pairs.extend((7..30).flat_map(|leaf| [(6, leaf), (leaf, 6)]));
    let served = Served::graph(&plain(30, &pairs));
    let mut sample = json!({"seeds": {"ids": [0, 1], "batch_size": 2}, "fanout": [1, 1]});
    assert_eq!(hottest(&served, &sample, 0), [0; 0]);
    assert_eq!(hottest(&served, &sample, 3), [0, 1, 2]);
    assert_eq!(hottest(&served, &sample, 30), [0, 1, 2, 3, 4, 5]);
    sample["aggregate"] = json!({"columns": ["x"]});
    assert_eq!(hottest(&served, &sample, 30), [0, 1, 2, 3, 4]);
}

#[test]
fn the_hottest_nodes_serve_nearly_as_many_reads_as_the_best_in_hindsight() {
    let random = &mut Random::new(0);
    let mut skewed = || random.below(3_000).min(random.below(3_000)) as u32;
    let pairs: Vec<_> = (0..30_000).map(|_| (skewed(), skewed())).collect();
    let graph = graphs::with_rule_columns(plain(3_000, &pairs), &mut Random::new(0));
    let served = Served::graph(&graph);
    let nodes =
        json!({"ids": (2_000..2_400).collect::<Vec<_>>(), "batch_size": 8, "shuffle": true});
    let links = json!({"edge_type": "", "split": "kept", "batch_size": 2, "shuffle": true});
    for mut sample in [
        json!({"seeds": nodes}),
        json!({"seeds": nodes, "layout": "BLOCKS", "edge_rules": {"": {"weight": "strength", "mask": "kept"}}}),
        json!({"seeds": links, "negatives": {"amount": 1}}),
    ] {
        sample["fanout"] = json!([5, 3]);
        let chosen = hottest(&served, &sample, 600);
        let mut reads = vec![0u32; 3_000];
        for epoch in 0..600 {
            sample["epoch"] = epoch.into();
            let nodes = served
                .get(&json!({"sample": sample}))
                .unwrap()
                .get::<u32>("node/n_id");
            nodes.iter().for_each(|&node| reads[node as usize] += 1);
        }
        let hits: u32 = chosen.iter().map(|&node| reads[node as usize]).sum();
        reads.sort_unstable();
        let best: u32 = reads.iter().rev().take(600).sum();
        assert!(
            chosen.len() == 600 && hits * 100 > best * 94,
            "{hits} of {best}: {sample}"
        );
    }
}

#[test]
fn rows_that_are_left_on_disk_give_the_same_batches() {
    let graph = with_floats();
    let (resident, on_disk) = (graph.to_store(3), graph.to_store(3));
    assert_eq!(leave_on_disk([&resident].into_iter(), resident.bytes()), 0);
    let doubles = u64::from(NODES) * WIDTH as u64 * 8;
    assert_eq!(
        leave_on_disk([&on_disk].into_iter(), on_disk.bytes() - 1),
        doubles
    );
    assert!(leave_on_disk([&on_disk].into_iter(), 0) > doubles);
    let request =
        sample(json!({"transfer_dtypes": {"single": "int8"}, "aggregate": {"columns": ["half"]}}));
    let [first, second] = [resident, on_disk].map(|store| {
        Served::store(store, settings(2, 1 << 12))
            .get(&request)
            .unwrap()
    });
    assert_eq!(first, second);
}
