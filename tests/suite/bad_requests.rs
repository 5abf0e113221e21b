//! Every refusal has the right status, names its cause, fits a header and leaves the server well.

use hopfeed_store::Dtype;
use serde_json::{Value, json};
use tonic::Code;

use crate::graphs::{Random, column, plain, star, with_rule_columns};
use crate::serving::Served;
use crate::tickets;

fn sample(fields: Value) -> Value {
    let mut request = json!({"sample": {"seeds": {"ids": [0]}, "fanout": [2]}});
    for (name, value) in fields.as_object().unwrap() {
        request["sample"][name] = value.clone();
    }
    request
}

pub fn assert_refused(served: &Served, request: &Value, code: Code, cause: &str) {
    let status = served.get(request).unwrap_err();
    assert!(
        status.code() == code && status.message().contains(cause),
        "wanted {cause}: {status}"
    );
    let mut headers = http::HeaderMap::new();
    status.add_header(&mut headers).unwrap();
    assert!(headers["grpc-message"].len() < 1_000);
}

#[test]
fn refusals_name_their_cause() {
    use Code::{FailedPrecondition, InvalidArgument, NotFound, OutOfRange, ResourceExhausted};
    let served = Served::graph(&plain(4, &[(0, 1), (1, 2), (3, 0)]));
    let many: Vec<u32> = (4..10_004).collect();
    let long = "\u{1f600}\n".repeat(5_000);
    let cases = [
        (json!([1]), InvalidArgument, "request.proto"),
        (json!({}), InvalidArgument, "`sample`, `read`"),
        (json!({"sample": {}}), InvalidArgument, "`seeds`"),
        (json!({&long: 1}), InvalidArgument, "unknown field"),
        (sample(json!({"fan_out": [1]})), InvalidArgument, "fan_out"),
        (sample(json!({"fanout": [-2]})), InvalidArgument, "use -1"),
        (
            sample(json!({"fanout": vec![1; 257]})),
            ResourceExhausted,
            "257 hops",
        ),
        (
            sample(json!({"fanout": [i64::MAX.to_string()], "replace": true})),
            ResourceExhausted,
            "--max-batch-edges",
        ),
        (
            sample(json!({"draw_version": 2})),
            InvalidArgument,
            "upgrade",
        ),
        (sample(json!({"seeds": {"ids": [3, 4]}})), OutOfRange, "[4]"),
        (
            sample(json!({"seeds": {"ids": [-1, 1u64 << 32]}})),
            OutOfRange,
            "[-1, 4294967296]",
        ),
        (
            sample(json!({"seeds": {"ids": many}})),
            OutOfRange,
            "10000 in all, starting [4, 5,",
        ),
        (
            sample(json!({"seeds": {"ids": [0.5]}})),
            InvalidArgument,
            "request.proto",
        ),
        (
            sample(json!({"seeds": {"ids": [0], "all": true}})),
            InvalidArgument,
            "only one",
        ),
        (
            sample(json!({"seeds": {"split": "x"}})),
            NotFound,
            r#"["node/odd"]"#,
        ),
        (
            sample(json!({"seeds": {"node_type": "user"}})),
            NotFound,
            r#"["node"]"#,
        ),
        (
            sample(json!({"seeds": {"all": true, "batch_size": 2}, "batch_index": 2})),
            OutOfRange,
            "2 batches",
        ),
        (
            sample(json!({"node_columns": {"names": ["z"]}})),
            NotFound,
            r#""z"; choose from ["node/x""#,
        ),
        (
            sample(json!({"node_columns": {"names": [long]}})),
            NotFound,
            "column",
        ),
        (
            sample(json!({"edge_columns": {"names": ["x"]}})),
            NotFound,
            "node/to/node/w",
        ),
        (
            sample(json!({"edge_fanouts": {"a/b/c": {}}})),
            NotFound,
            "node/to/node",
        ),
        (json!({"graph": "../g", "read": {}}), NotFound, r#"["g"]"#),
        (
            json!({"digests": {"node/x": "0"}, "read": {}}),
            FailedPrecondition,
            "node/x",
        ),
        (
            json!({"edge_type_order": ["node/to/node", "node/to/node"], "read": {}}),
            FailedPrecondition,
            "another order",
        ),
        (json!({"read": {}}), InvalidArgument, "`node_column`"),
        (
            json!({"read": {"node_column": "x", "ids": [4]}}),
            OutOfRange,
            "below 4",
        ),
        (
            json!({"read": {"edge_column": "w", "ids": [3]}}),
            OutOfRange,
            "below 3",
        ),
        (
            json!({"read": {"split": "odd", "range": {"stop": 3}}}),
            OutOfRange,
            "end by 2",
        ),
        (
            json!({"read": {"edge_index": "", "range": {"start": 2, "stop": 1}}}),
            OutOfRange,
            "ascend",
        ),
    ];
    for (request, code, cause) in cases {
        assert_refused(&served, &request, code, cause);
    }
    assert_eq!(
        served
            .get(&sample(json!({})))
            .unwrap()
            .get::<u32>("node/n_id"),
        [0, 3]
    );
}

#[test]
fn options_that_contradict_are_refused_by_name() {
    use Code::{Aborted, InvalidArgument as Invalid, NotFound, OutOfRange, ResourceExhausted};
    let served = Served::graph(&with_rule_columns(star(5), &mut Random::new(0)));
    let rule = |rule: Value| json!({"edge_rules": {"": rule}});
    let seeds = |seeds: Value| json!({"seeds": seeds});
    let timed =
        |times: Value, time: Value| json!({"seeds": {"ids": [0], "times": times}, "time": time});
    let link = json!({"edge_type": "", "ids": [1], "target_ids": [0]});
    let negatives = |negatives: Value| json!({"seeds": link, "negatives": negatives});
    for (fields, code, cause) in [
        (
            json!({"method": "LABOR", "disjoint": true}),
            Invalid,
            "LABOR",
        ),
        (
            json!({"method": "LABOR", "replace": true}),
            Invalid,
            "LABOR",
        ),
        (json!({"layout": "ROUND"}), Invalid, "ROUND"),
        (
            rule(json!({"weight": "w"})),
            Invalid,
            r#""w" has the weight -"#,
        ),
        (rule(json!({"weight": "none"})), NotFound, "node/to/node/w"),
        (rule(json!({"weight": "supplied/0"})), Aborted, "supply it"),
        (rule(json!({"mask": "w"})), Invalid, "boolean"),
        (rule(json!({"time": "when"})), Invalid, "`time`"),
        (
            timed(json!(["1"]), json!({"columns": {"node": "x"}})),
            Invalid,
            "one value a row",
        ),
        (rule(json!({"exclude_links": true})), Invalid, "only links"),
        (
            json!({"edge_rules": {"": {}, "node/to/node": {}}}),
            Invalid,
            "both",
        ),
        (
            json!({"time": {"columns": {"node": ""}}}),
            Invalid,
            "`times`",
        ),
        (timed(json!(["NaN"]), json!({})), Invalid, "no number"),
        (timed(json!(["1", "2"]), json!({})), Invalid, "each seed"),
        (
            timed(json!(["1"]), json!({"window": "-1"})),
            Invalid,
            "`window`",
        ),
        (timed(json!(["1"]), json!(null)), Invalid, "need `time`"),
        (json!({"negatives": {"amount": 1}}), Invalid, "`edge_type`"),
        (negatives(json!({"amount": 0})), Invalid, "positive"),
        (
            negatives(json!({"amount": 1.5, "triplet": true})),
            Invalid,
            "whole",
        ),
        (
            negatives(json!({"amount": 1e30})),
            ResourceExhausted,
            "seeds",
        ),
        (
            seeds(json!({"edge_type": "", "ids": [1]})),
            Invalid,
            "`target_ids`",
        ),
        (
            seeds(json!({"edge_type": "", "ids": [1], "target_ids": [6]})),
            OutOfRange,
            "[6]",
        ),
        (
            seeds(json!({"all": true, "positions": {"values": [6]}})),
            OutOfRange,
            "[6]",
        ),
        (seeds(json!({"places": {"stop": 1}})), Invalid, "no seeds"),
        (
            seeds(json!({"ids": [0], "weight": "odd"})),
            Invalid,
            "`split`",
        ),
        (
            seeds(json!({"ids": [0, 1], "id_types": ["node"]})),
            Invalid,
            "`id_types`",
        ),
    ] {
        assert_refused(&served, &sample(fields), code, cause);
    }
}

#[test]
fn the_edge_limit_counts_all_hops_and_is_exact() {
    let mut graph = star(10);
    graph.edge_types[0].undirected = true;
    (graph.edge_types[0].columns).push(column("one", Dtype::Float32, &[1f32; 10]));
    let settings = hopfeed_engine::pipeline::Settings {
        max_batch_edges: 19,
        ..Default::default()
    };
    let served = Served::store(graph.to_store(1), settings.clone());
    assert!(served.get(&sample(json!({"fanout": [9, 1, 1]}))).is_ok());
    assert!(
        served
            .get(&sample(json!({"fanout": [19], "replace": true})))
            .is_ok()
    );
    let hub = Served::store(star(30).to_store(1), settings);
    assert!(hub.get(&sample(json!({"layout": "INDUCED"}))).is_ok());
    // A weight makes the picks be listed first, and counted as they are made.
    for rules in [json!({}), json!({"": {"weight": "one"}})] {
        let request = |last: i64| sample(json!({"fanout": [10, last], "edge_rules": rules}));
        assert!(served.get(&request(0)).is_ok());
        let status = served.get(&request(-1)).unwrap_err();
        assert!(status.message().contains("20 edges"), "{status}");
    }
}

#[test]
fn mangled_requests_never_make_the_server_fail() {
    let numbers = [
        "0",
        "-1",
        "4294967296",
        "18446744073709551615",
        "1e308",
        "16777216",
    ];
    let (random, mut accepted) = (&mut Random::new(0), 0);
    for valid in tickets::valid_inputs() {
        tickets::try_input(&valid)
            .unwrap_or_else(|status| panic!("{}: {status}", valid.escape_ascii()));
        for _ in 0..500 {
            let mut input = valid.clone();
            let at = 1 + random.below(input.len() as u64 - 1) as usize;
            let byte = random.choose(b"0123456789-e.,:\"[]{}\\\0\xff");
            let digit = (at..input.len()).find(|&at| input[at].is_ascii_digit());
            match (random.below(4), digit) {
                (0, Some(at)) => drop(input.splice(at..=at, random.choose(&numbers).bytes())),
                (1, _) => input.insert(at, byte),
                (2, _) => drop(input.remove(at)),
                _ => input[at] = byte,
            }
            accepted += u32::from(tickets::try_input(&input).is_ok());
        }
    }
    assert!(accepted > 100, "{accepted}");
}
