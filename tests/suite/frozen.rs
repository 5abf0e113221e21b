//! What releases have promised: their stores open, and their tickets and flags mean the same.
//!
//! Nothing under `tests/frozen` is ever changed or removed. `HOPFEED_FREEZE=1` records the answer of
//! a case that has none yet.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use arrow_flight::FlightInfo;
use hopfeed_build::{Options, migrate};
use hopfeed_store::Topology;
use hopfeed_store::manifest::{EdgeTypeEntry, FORMAT_VERSION, Manifest};
use hopfeed_store::verify;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64;

use crate::command_line::Workspace;
use crate::groups::Group;
use crate::serving::{Received, Served, settings};

const LAST_RELEASED_FORMAT: u32 = 1;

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

fn answer(served: &Served, case: &Case, migrated: &[Migrated]) -> Value {
    let pin = |text: String, of: &Migrated| text.replace(&of.digests[0], &of.digests[1]);
    let request = migrated.iter().fold(case.request.to_string(), pin);
    let request: Value = serde_json::from_str(&request).unwrap();
    if let Some(action) = &case.action {
        let mut now = served.act(action, &request).unwrap();
        if let Some(then) = case.answer.as_ref().filter(|_| action == "describe") {
            (migrated.iter()).for_each(|edges| edges.restore_description(&mut now, then));
        }
        return now;
    }
    let mut batch = served.get(&request).unwrap();
    migrated
        .iter()
        .for_each(|edges| edges.restore_ids(&mut batch));
    let schema = served.info(&request).map(FlightInfo::try_decode_schema);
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

/// Puts the earlier ids and digest of a migrated edge type in place of its own, so that all else
/// is compared with what the release answered.
struct Migrated {
    name: String,
    digests: [String; 2],
    old_ids: Vec<i64>,
}

impl Migrated {
    fn of(served: &Served, manifest: &Manifest) -> Vec<Self> {
        let migrated = |edges: &EdgeTypeEntry| {
            let (name, former) = (edges.name(), edges.former_digest.clone()?);
            let column = format!("{name}/old_id");
            let read = json!({"edge_column": column, "range": {"stop": edges.num_edges()}});
            Some(Self {
                name,
                digests: [former, edges.digest.clone()],
                old_ids: served.get(&json!({"read": read})).unwrap().get(&column),
            })
        };
        manifest.edge_types.iter().filter_map(migrated).collect()
    }

    fn restore_ids(&self, batch: &mut Received) {
        for tensor in ["e_id", "input/e_id"] {
            if let Some((_, bytes)) = batch.tensors.get_mut(&format!("{}/{tensor}", self.name)) {
                for id in bytes.as_chunks_mut().0 {
                    *id = (self.old_ids[u32::from_le_bytes(*id) as usize] as u32).to_le_bytes();
                }
            }
        }
    }

    /// The changelog lists these differences.
    fn restore_description(&self, now: &mut Value, then: &Value) {
        let types = now["edge_types"].as_array_mut().unwrap();
        let index = types
            .iter()
            .position(|edges| edges["name"] == self.name)
            .unwrap();
        let (edges, old) = (&mut types[index], &then["edge_types"][index]);
        assert_eq!(edges["num_ids"], edges["num_edges"]);
        let kept = edges["columns"].as_array_mut().unwrap().pop().unwrap();
        assert_eq!(kept["name"], "old_id");
        edges["digest"] = edges["former_digest"].clone();
        for key in ["num_ids", "has_gaps"] {
            edges[key] = old[key].clone();
        }
        for key in ["bytes", "format_version"] {
            now[key] = then[key].clone();
        }
    }
}

pub fn copy_of_store(version: u32) -> TempDir {
    let copy = TempDir::new().unwrap();
    let files = fs::read_dir(frozen(&format!("format-{version}/store"))).unwrap();
    for file in files.map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

#[test]
fn a_store_of_each_format_opens_whole_and_gives_its_recorded_answers() {
    for version in 1..=LAST_RELEASED_FORMAT {
        let (folder, copy) = (frozen(&format!("format-{version}")), copy_of_store(version));
        migrate(copy.path(), &Options::default()).unwrap();
        let manifest = verify(copy.path()).unwrap().manifest;
        assert_eq!(manifest.format_version, FORMAT_VERSION);
        let group = Group::of_store(copy.path(), &[(Topology::Own, 0); 2], settings(2, 1 << 10));
        let migrated = Migrated::of(&group.single, &manifest);

        let (path, mut lines) = (folder.join("cases.jsonl"), String::new());
        let is_freezing = std::env::var_os("HOPFEED_FREEZE").is_some();
        for line in fs::read_to_string(&path).unwrap().lines() {
            let mut case: Case = serde_json::from_str(line).unwrap();
            if is_freezing && case.answer.is_none() {
                case.answer = Some(answer(&group.single, &case, &migrated));
            }
            for served in [&group.single, &group.shards[1]] {
                let (now, then) = (
                    answer(served, &case, &migrated),
                    case.answer.as_ref().unwrap(),
                );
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
