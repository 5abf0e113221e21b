//! What releases have promised: their stores open, and their tickets and flags mean the same.
//!
//! Nothing under `tests/frozen` is ever changed or removed. `HOPFEED_FREEZE=1` records the answer of
//! a case that has none yet.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use arrow_flight::FlightInfo;
use hopfeed::internals::{FORMAT_VERSION, Topology, verify};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::command_line::Workspace;
use crate::groups::Group;
use crate::serving::{Served, settings};

#[derive(Deserialize, Serialize)]
struct Case {
    /// Without it, the request is a ticket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    action: Option<String>,
    request: Value,
    answer: Option<Value>,
}

fn frozen(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/frozen")
        .join(name)
}

/// A later release may add fields and tensors, so those are not compared.
fn keeps(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            (then.iter()).all(|(key, then)| now.get(key).is_some_and(|now| keeps(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| keeps(now, then))
        }
        _ => now == then,
    }
}

fn answer(served: &Served, case: &Case) -> Value {
    if let Some(action) = &case.action {
        return served.act(action, &case.request).unwrap();
    }
    let batch = served.get(&case.request).unwrap();
    let schema = served
        .info(&case.request)
        .map(FlightInfo::try_decode_schema);
    let mut tensors = BTreeMap::new();
    for field in schema.unwrap().unwrap().fields() {
        let about = field.metadata();
        let owner = about.get("node_type").or(about.get("edge_type")).unwrap();
        let name = format!("{owner}/{}", about.get("name").unwrap());
        let ((shape, bytes), dtype) = (&batch.tensors[&name], about.get("dtype").unwrap());
        let digest = format!(
            "{}: {dtype} {shape:?} {:016x}",
            field.name(),
            xxh3_64(bytes)
        );
        tensors.insert(name, digest);
    }
    let header = &batch.header;
    json!({"tensors": tensors, "nodes": header.num_sampled_nodes, "edges": header.num_sampled_edges})
}

#[test]
fn a_store_of_each_format_opens_whole_and_gives_its_recorded_answers() {
    for version in 1..=FORMAT_VERSION {
        let folder = frozen(&format!("format-{version}"));
        assert_eq!(
            verify(&folder.join("store"))
                .unwrap()
                .manifest
                .format_version,
            version
        );
        // Shards are made of hard links, which need one file system.
        let (workspace, copy) = (Workspace::with(&[]), TempDir::new().unwrap());
        let [from, to] =
            [&folder.join("store"), copy.path()].map(|path| path.to_str().unwrap().to_owned());
        workspace
            .run_with(&["shard", &from, "--shard=0", "--shards=1", "--to", &to])
            .unwrap();
        let group = Group::of_store(copy.path(), &[(Topology::Own, 0); 2], settings(2, 1 << 10));

        let (path, mut lines) = (folder.join("cases.jsonl"), String::new());
        let is_freezing = std::env::var_os("HOPFEED_FREEZE").is_some();
        for line in fs::read_to_string(&path).unwrap().lines() {
            let mut case: Case = serde_json::from_str(line).unwrap();
            if is_freezing && case.answer.is_none() {
                case.answer = Some(answer(&group.single, &case));
            }
            for served in [&group.single, &group.shards[1]] {
                let (now, then) = (answer(served, &case), case.answer.as_ref().unwrap());
                assert!(
                    keeps(&now, then),
                    "{}\nnow: {now}\nthen: {then}",
                    case.request
                );
            }
            lines += &(serde_json::to_string(&case).unwrap() + "\n");
        }
        assert!(lines.lines().count() > 30);
        if is_freezing {
            fs::write(path, lines).unwrap();
        }
    }
}

#[test]
fn every_released_command_has_its_flags() {
    let workspace = Workspace::with(&[]);
    for line in fs::read_to_string(frozen("flags.txt")).unwrap().lines() {
        let (command, flags) = line.split_once(' ').unwrap();
        let help = workspace.run(&format!("{command} -h")).unwrap();
        let listed = Vec::from_iter(
            help.lines()
                .filter_map(|line| line.split_whitespace().next()),
        );
        let lost = Vec::from_iter(flags.split(' ').filter(|flag| !listed.contains(flag)));
        assert!(lost.is_empty(), "{command} has lost {lost:?}");
    }
}
