//! `hopfeed bench`.

use std::fs;

use hopfeed_store::Dtype;
use hopfeed_store::manifest::{MANIFEST_FILE, Manifest};
use serde_json::{Value, json};

use crate::command_line::Workspace;
use crate::graphs::{self, Random};
use crate::latencies::{Latencies, Percentiles};
use crate::running::Running;
use crate::saved::{Array, Graph};

/// Each client finishes its first batch, however slow the machine.
pub const THREE: &str = "--batches 3 --clients 3 --duration 1ms --batch-size 256";

fn report(output: &str) -> Value {
    serde_json::from_str(output.lines().next().unwrap()).expect(output)
}

pub fn bench(workspace: &Workspace, arguments: &str) -> Value {
    report(&workspace.run(&format!("bench --json {arguments}")).unwrap())
}

pub fn assert_fails(workspace: &Workspace, arguments: &str, with: &str) -> String {
    let error = workspace.run(arguments).unwrap_err();
    assert!(error.contains(with), "{arguments}: {error}");
    error
}

#[test]
fn digests_follow_the_batch_and_not_the_chunks() {
    let workspace = Workspace::with(&[]);
    let whole = Running::start(&workspace, "--demo");
    let cut = Running::start(&workspace, "--demo --chunk-bytes 5000");
    let mut seen = Vec::new();
    for flags in [
        "",
        "--transfer-dtype int8",
        "--aggregate mean",
        "--aggregate sum",
    ] {
        let [first, second] = [&whole, &cut]
            .map(|server| bench(&workspace, &format!("{} {THREE} {flags}", server.uri)));
        assert_eq!(first["digests"], second["digests"], "{flags}");
        seen.extend((first["digests"].as_object().unwrap().values()).map(Value::to_string));
    }
    seen.sort();
    seen.dedup();
    assert_eq!(seen.len(), 12);
}

#[test]
fn the_report_counts_what_was_sent() {
    let json = r#"{"sample": {"seeds": {"ids": [0]}, "fanout": [-1], "layout": "INDUCED"}}"#;
    let workspace = Workspace::with(&[("r.json", format!("\u{feff}{json}\r\n").as_bytes())]);
    graphs::star(50).write(&workspace.0.path().join("star"), 1);
    let server = Running::start(&workspace, "star");
    let arguments = format!("{} --request r.json --duration 500ms", server.uri);

    let report = bench(&workspace, &arguments);
    assert_eq!(report["per_batch"]["nodes"], 51.0);
    assert_eq!(report["per_batch"]["edges"], 50.0);
    assert_eq!(report["servers"][0]["batches"], report["batches"]);
    assert_eq!(
        (&report["wrong"], &report["retries"]),
        (&json!(0), &json!({}))
    );
    assert!(report["request"]["digests"]["node/x"].is_string());

    let text = workspace
        .run(&format!("bench {arguments} --digests"))
        .unwrap();
    let first = format!("0 {}", report["digests"]["0"].as_str().unwrap());
    assert!(
        text.contains("51 nodes, 50 edges") && text.contains(&first),
        "{text}"
    );
}

#[test]
fn the_default_seeds_suit_any_graph() {
    let workspace = Workspace::with(&[]);
    let mut graph = Graph {
        node_types: vec![graphs::nodes(0, "author", 9), graphs::nodes(1, "paper", 4)],
        edge_types: vec![graphs::edges(0, "writes", &[(0, 1), (8, 3)])],
    };
    graph.edge_types[0].target_type = 1;
    graph.write(&workspace.0.path().join("unsplit"), 1);
    let mask = Array::new(Dtype::Bool, &[9], &[true; 9]);
    graph.node_types[0]
        .columns
        .push(("train_mask".into(), mask));
    graph.write(&workspace.0.path().join("split"), 1);
    let server = Running::start(&workspace, "unsplit split");

    let bench = format!("bench {} --duration 1ms", server.uri);
    for (flags, seeds) in [
        ("--graph unsplit", "paper/*"),
        ("--graph unsplit --split odd --fanout -1,-1", "paper/odd"),
        ("--graph split", "author/train_mask"),
        ("--graph split --node-type paper", "paper/*"),
    ] {
        let text = workspace.run(&format!("{bench} {flags}")).unwrap();
        assert!(text.contains(seeds), "{flags}: {text}");
    }
    for (flags, cause) in [
        ("", "choose from"),
        ("--graph split --node-type venue", "paper"),
        ("--graph split --split val", "paper/odd"),
        ("--graph split --aggregate mean", "vectors of floats"),
        ("--graph split --request {}", "needs \"sample\""),
        ("--request {\"smaple\":{}}", "smaple"),
        ("--request {} --batch-size 3", "cannot be used with"),
        ("--timeout 5", "has a unit"),
    ] {
        assert_fails(&workspace, &format!("{bench} {flags}"), cause);
    }
}

#[test]
fn a_replica_with_other_data_is_refused_and_a_damaged_one_is_found_out() {
    let workspace = Workspace::with(&[]);
    let servers = [("whole", 50), ("damaged", 50), ("other", 51)].map(|(name, degree)| {
        let store = workspace.0.path().join(name).join("g");
        fs::create_dir(store.parent().unwrap()).unwrap();
        graphs::star(degree).write(&store, 1);
        if name == "damaged" {
            // Its checksum is changed too, so that the server finds nothing wrong.
            let mut manifest = Manifest::read(&store).unwrap();
            let file = &mut manifest.node_types[0].columns[0].parts[0];
            let mut x = fs::read(store.join(&file.path)).unwrap();
            x[0] = !x[0];
            file.checksum = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&x));
            fs::write(store.join(&file.path), x).unwrap();
            fs::write(store.join(MANIFEST_FILE), manifest.to_json()).unwrap();
        }
        Running::start(&workspace, &format!("{name}/g"))
    });
    let [whole, damaged, other] = servers.each_ref().map(|server| &server.uri);

    let error = assert_fails(
        &workspace,
        &format!("bench {whole},{other}"),
        "FAILED_PRECONDITION",
    );
    assert!(error.contains(other), "{error}");
    let arguments =
        format!("bench {whole} {damaged} --json --batches 1 --duration 1ms --clients 8");
    let output = assert_fails(&workspace, &arguments, "batches were wrong");
    let (report, servers) = (report(&output), [0, 1]);
    assert!(
        servers
            .iter()
            .any(|&at| report["servers"][at]["batches"] == report["wrong"])
    );
}

#[test]
fn faults_change_no_batch() {
    let workspace = Workspace::with(&[]);
    // Larger than the sockets' buffers, so that a signal finds the server still sending.
    let mut graph = graphs::star(4_000);
    let x: Vec<u32> = (0..4_001 * 2_048).collect();
    graph.node_types[0].columns[0].1 = Array::new(Dtype::Uint32, &[4_001, 2_048], &x);
    graph.write(&workspace.0.path().join("g"), 1);
    let flags = "--batches 2 --clients 2 --duration 1ms --batch-size 4001 --ping-timeout 1s";
    let steady = Running::start(&workspace, "g");
    let quiet = bench(&workspace, &format!("{} {flags}", steady.uri));

    let assert_survives = |uris: &str, cause: &str| {
        let report = bench(&workspace, &format!("{uris} {flags}"));
        assert_eq!(report["digests"], quiet["digests"]);
        assert!(report["retries"][cause].as_u64() > Some(0), "{report}");
    };
    for (signal, cause) in [("KILL", "broken"), ("STOP", "frozen")] {
        let failing = Running::start(&workspace, "g");
        assert_survives(
            &format!("{} {}", failing.signalled_mid_batch(signal), steady.uri),
            cause,
        );
    }
    let (mut random, mut connections) = (Random::new(1), 0);
    let offset = move || {
        connections += 1;
        if connections <= 12 {
            10_000 + random.below(1 << 22)
        } else {
            u64::MAX
        }
    };
    assert_survives(&steady.relay(offset, || false), "broken");

    let lonely = format!(
        "bench {} {flags} --timeout 1s",
        steady.signalled_mid_batch("KILL")
    );
    assert_fails(
        &workspace,
        &lonely,
        "did not arrive: no server has answered in 1 ",
    );
}

#[test]
fn percentiles_go_by_rank_and_round_up() {
    let mut latencies = Latencies::default();
    assert_eq!(latencies.percentiles(), None);
    (1..200).for_each(|ms| latencies.add(std::time::Duration::from_millis(ms)));
    latencies.add(std::time::Duration::from_micros(1_230_001));
    let Percentiles { p50, p90, p99, max } = latencies.percentiles().unwrap();
    assert_eq!([p50, p90, p99, max], [100.0, 180.0, 198.0, 1240.0]);
}
