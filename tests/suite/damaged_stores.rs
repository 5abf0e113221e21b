//! A store that is cut short, altered or too new is refused with its cause, and never served wrong.

use std::fs;
use std::path::{Path, PathBuf};

use hopfeed_engine::pipeline::Settings;
use hopfeed_store::manifest::FORMAT_VERSION;
use hopfeed_store::{Store, verify};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::graphs::plain;
use crate::serving::Served;

fn store() -> (TempDir, Vec<PathBuf>) {
    let folder = TempDir::new().unwrap();
    let mut graph = plain(4, &[(1, 0), (2, 0), (3, 1), (0, 3), (1, 3)]);
    graph.node_types[0].ids = Some(["d", "c", "b", "a"].map(String::from).into());
    graph.write(folder.path(), 2);
    let manifest = Store::open(folder.path()).unwrap().manifest;
    let files = manifest
        .files()
        .map(|file| folder.path().join(&file.path))
        .collect();
    (folder, files)
}

pub fn refusal<T>(result: Result<T, impl ToString>) -> String {
    result.err().expect("a refusal").to_string()
}

/// Gives the edited manifest a right checksum, as `docs/store-format.md` defines it.
pub fn edit_manifest(folder: &Path, edit: impl FnOnce(&mut Value)) {
    let path = folder.join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().remove("checksum");
    edit(&mut manifest);
    let members = &manifest.to_string()[1..];
    let checksum = xxhash_rust::xxh3::xxh3_128(members.as_bytes());
    fs::write(
        path,
        format!("{{\n  \"checksum\": \"{checksum:032x}\",{members}"),
    )
    .unwrap();
}

#[test]
fn a_manifest_with_an_unknown_key_or_without_its_checksum_is_refused() {
    let (folder, _) = store();
    edit_manifest(folder.path(), |_| {});
    let manifest = Store::open(folder.path()).unwrap().manifest;
    edit_manifest(folder.path(), |manifest| {
        manifest["node_types"][0]["firsu_id"] = json!(1)
    });
    assert!(refusal(Store::open(folder.path())).contains("unknown field `firsu_id`"));
    fs::write(
        folder.path().join("manifest.json"),
        json!(*manifest).to_string(),
    )
    .unwrap();
    assert!(refusal(verify(folder.path())).contains("does not match its checksum"));
}

#[test]
fn any_file_that_is_short_missing_or_altered_is_named() {
    let (folder, files) = store();
    assert_eq!(
        fs::read_dir(folder.path()).unwrap().count(),
        files.len() + 1
    );
    for file in &files {
        let (name, mut bytes) = (file.to_str().unwrap(), fs::read(file).unwrap());
        fs::write(file, &bytes[1..]).unwrap();
        let short = refusal(Store::open(folder.path()));
        assert!(short.contains(name) && short.contains("truncated") && short.contains("rebuild"));
        fs::remove_file(file).unwrap();
        assert!(refusal(Store::open(folder.path())).contains(name));

        bytes[0] ^= 1;
        fs::write(file, &bytes).unwrap();
        assert!(refusal(verify(folder.path())).contains(name));
        bytes[0] ^= 1;
        fs::write(file, &bytes).unwrap();
        verify(folder.path()).unwrap();
    }
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let (folder, _) = store();
    edit_manifest(folder.path(), |manifest| {
        *manifest = json!({"format_version": FORMAT_VERSION + 1, "new": []})
    });
    let message = refusal(Store::open(folder.path()));
    assert!(
        message.contains(&format!("format {}", FORMAT_VERSION + 1)) && message.contains("upgrade"),
        "{message}"
    );
}

#[test]
fn a_folder_without_a_whole_manifest_is_no_store() {
    let (folder, _) = store();
    let path = folder.path().join("manifest.json");
    let json = fs::read(&path).unwrap();
    fs::write(&path, &json[..json.len() / 2]).unwrap();
    assert!(refusal(Store::open(folder.path())).contains("manifest is damaged"));
    fs::remove_file(&path).unwrap();
    assert!(refusal(Store::open(folder.path())).contains("hopfeed build"));
}

#[test]
fn a_manifest_cannot_point_outside_its_store() {
    let (folder, files) = store();
    edit_manifest(folder.path(), |manifest| {
        manifest["node_types"][0]["original_ids"]["keys"]["path"] = json!(files[0]);
    });
    assert!(refusal(Store::open(folder.path())).contains("leaves the store"));
}

#[test]
fn every_wrong_number_in_a_manifest_is_found() {
    fn numbers(value: &Value, at: String) -> Vec<String> {
        match value {
            Value::Number(_) => vec![at],
            Value::Array(items) => (items.iter().enumerate())
                .flat_map(|(index, item)| numbers(item, format!("{at}/{index}")))
                .collect(),
            Value::Object(fields) => (fields.iter())
                .flat_map(|(name, field)| numbers(field, format!("{at}/{name}")))
                .collect(),
            _ => Vec::new(),
        }
    }
    let (folder, _) = store();
    let mut original = Value::Null;
    edit_manifest(folder.path(), |manifest| original = manifest.clone());
    // No batch depends on these.
    let notes = [
        "num_classes",
        "num_unreached",
        "degree_histogram",
        "max_degree",
        "/version",
        "/schema",
    ];
    for pointer in numbers(&original, String::new())
        .iter()
        .filter(|at| !notes.iter().any(|note| at.contains(note)))
    {
        let right = original.pointer(pointer).unwrap().as_u64().unwrap();
        for wrong in [0, right + 1, 1 << 61, u64::MAX]
            .into_iter()
            .filter(|&wrong| wrong != right)
        {
            edit_manifest(folder.path(), |manifest| {
                *manifest = original.clone();
                *manifest.pointer_mut(pointer).unwrap() = wrong.into();
            });
            assert!(verify(folder.path()).is_err(), "{pointer} = {wrong}");
        }
    }
}

#[test]
fn damage_that_escapes_the_checks_fails_that_request_alone() {
    let request = |seed: u32| json!({"sample": {"seeds": {"ids": [seed]}, "fanout": [-1]}});
    let (folder, _) = store();
    let entry = Store::open(folder.path()).unwrap().manifest.edge_types[0].clone();
    for (file, code) in [
        (&entry.edges[0], Code::DataLoss),
        (&entry.offsets[0], Code::Internal),
    ] {
        let (folder, _) = store();
        let path = folder.path().join(&file.path);
        let mut bytes = fs::read(&path).unwrap();
        bytes[..4].fill(0xff);
        fs::write(path, bytes).unwrap();
        let served = Served::store(
            Store::open_unchecked(folder.path()).unwrap(),
            Settings::default(),
        );
        // More failures than there are workers, in case one were to keep its turn.
        for _ in 0..40 {
            let status = served.get(&request(0)).unwrap_err();
            assert!(
                status.code() == code && status.message().contains("hopfeed verify"),
                "{status}"
            );
        }
        assert_eq!(
            served.get(&request(3)).unwrap().get::<u32>("node/n_id"),
            [3, 0, 1]
        );
    }
}
