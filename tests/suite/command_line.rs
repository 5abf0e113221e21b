//! The `hopfeed` program itself.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use hopfeed_store::{Dtype, Store};
use serde_json::Value;
use tempfile::TempDir;

use crate::running::Running;
use crate::saved::Array;

/// A folder to run the program in.
pub struct Workspace(pub TempDir);

impl Workspace {
    pub fn with(files: &[(&str, &[u8])]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, content) in files {
            fs::write(folder.path().join(name), content).unwrap();
        }
        Self(folder)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hopfeed"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        command
    }

    /// What it printed, to either stream, as an error if it failed.
    pub fn run(&self, arguments: &str) -> Result<String, String> {
        self.run_with(&arguments.split_whitespace().collect::<Vec<_>>())
    }

    pub fn run_with(&self, arguments: &[&str]) -> Result<String, String> {
        let output = self.command("").args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains("panicked"), "{text}");
        if output.status.success() {
            Ok(text)
        } else {
            Err(text)
        }
    }

    pub fn open(&self, store: &str) -> Store {
        hopfeed_store::verify(&self.0.path().join(store)).unwrap()
    }
}

fn workspace() -> Workspace {
    Workspace::with(&[
        ("a.csv", b"0 1\n1 2\n"),
        ("b.csv", b"0,1\n"),
        ("bad.csv", b"0,1\n2\n"),
    ])
}

#[test]
fn build_info_verify_serve_and_health() {
    let workspace = workspace();
    let built = workspace
        .run("build g --edges a.csv --partitions 2")
        .unwrap();
    assert!(
        built.contains("3 nodes") && built.contains("2 edges"),
        "{built}"
    );
    assert!(built.contains(&workspace.run("info g").unwrap()));
    assert!(
        built.contains("sorting edges: 2 edges in") && !built.contains('\x1b'),
        "{built}"
    );
    assert!(workspace.run("verify g").unwrap().contains("is whole"));

    let mut server = Running::start(&workspace, "g/ --demo --stop-with-stdin");
    let uri = server.uri.clone();
    assert_eq!(
        workspace.run(&format!("health {uri}")).unwrap(),
        "SERVING\n"
    );
    let remote = workspace.run(&format!("info {uri} --json")).unwrap();
    let [demo, g] = remote.lines().collect::<Vec<_>>()[..] else {
        panic!("{remote}");
    };
    assert_eq!(g, workspace.run("info g --json").unwrap().trim());
    assert_eq!(
        serde_json::from_str::<Value>(demo).unwrap()["node_types"][0]["num_nodes"],
        "20000"
    );
    let taken = workspace.run(&format!("serve g --listen {}", &uri["grpc://".len()..]));
    assert!(taken.unwrap_err().contains("--listen"));

    // Waiting closes its standard input.
    assert!(server.process.wait().unwrap().success());
    assert!(
        workspace
            .run(&format!("health {uri}"))
            .unwrap_err()
            .contains("hopfeed serve")
    );
}

#[test]
fn a_server_does_not_start_on_what_it_cannot_serve() {
    let workspace = workspace();
    workspace.run("build demo --edges a.csv").unwrap();
    assert!(
        workspace
            .run("serve nowhere")
            .unwrap_err()
            .contains("hopfeed build")
    );
    assert!(
        workspace
            .run("serve a.csv")
            .unwrap_err()
            .contains("not a store")
    );
    assert!(
        workspace
            .run("serve demo --demo")
            .unwrap_err()
            .contains("two graphs")
    );
}

#[test]
fn a_store_is_replaced_only_when_asked_and_only_by_a_whole_one() {
    let workspace = workspace();
    let files = || fs::read_dir(workspace.0.path().join("g")).unwrap().count();
    workspace.run("build g --edges a.csv").unwrap();
    let (old, old_files) = (workspace.open("g"), files());

    assert!(
        workspace
            .run("build g --edges b.csv")
            .unwrap_err()
            .contains("--overwrite")
    );
    workspace
        .run("build g --edges bad.csv --overwrite")
        .unwrap_err();
    assert_eq!(workspace.open("g").manifest, old.manifest);

    workspace.run("build g --edges b.csv --overwrite").unwrap();
    assert_eq!(
        (workspace.open("g").node_types[0].count, files()),
        (2, old_files)
    );
    let sources = old.edge_types[0]
        .adjacency
        .in_edges(2)
        .map(|edge| edge.source);
    assert!(sources.eq([1]), "the open store still reads its own files");
}

#[test]
fn a_build_keeps_out_of_other_folders_and_other_builds() {
    let workspace = workspace();
    fs::write(workspace.0.path().join("manifest.json"), "{}").unwrap();
    assert!(
        workspace
            .run("build . --edges a.csv --overwrite")
            .unwrap_err()
            .contains("empty folder")
    );

    fs::create_dir(workspace.0.path().join("g")).unwrap();
    let claim = fs::File::open(workspace.0.path().join("g")).unwrap();
    claim.lock().unwrap();
    assert!(
        workspace
            .run("build g --edges a.csv")
            .unwrap_err()
            .contains("another build")
    );
    drop(claim);
    workspace.run("build h --edges bad.csv").unwrap_err();
    assert!(!workspace.0.path().join("h").exists());
}

#[test]
fn a_build_that_cannot_fit_is_refused_before_it_starts() {
    let workspace = workspace();
    let huge = fs::File::create(workspace.0.path().join("x.npy")).unwrap();
    let header = Array::new::<u8>(Dtype::Uint8, &[1 << 30, 1 << 13], &[]).0;
    huge.write_all_at(&header, 0).unwrap();
    huge.set_len(header.len() as u64 + (1 << 43)).unwrap();
    let error = workspace
        .run("build g --edges a.csv --node-column x=x.npy --dtype x=float64")
        .unwrap_err();
    assert!(
        error.contains("needs about 70.4 TB") && error.contains("--scratch"),
        "{error}"
    );
    assert!(!workspace.0.path().join("g").exists());
}

#[test]
fn scratch_can_lie_elsewhere_and_leaves_nothing_there() {
    let workspace = workspace();
    workspace.run("build g --edges a.csv --scratch .").unwrap();
    workspace
        .run("build h --edges bad.csv --scratch .")
        .unwrap_err();
    assert_eq!(fs::read_dir(workspace.0.path()).unwrap().count(), 4);
    workspace.open("g");
}

#[test]
fn info_says_when_the_other_direction_was_probably_meant() {
    let workspace = Workspace::with(&[("e.csv", b"0 1\n0 2\n0 3\n"), ("s.csv", b"0\n1\n")]);
    for (flags, note) in [
        ("", "1 of 4 nodes have no in-edges"),
        (
            "--split train=s.csv",
            "1 of 2 seeds in train_mask have no in-edges",
        ),
        ("--undirected", ""),
    ] {
        workspace
            .run(&format!("build g --overwrite --edges e.csv {flags}"))
            .unwrap();
        let info = workspace.run("info g").unwrap();
        assert!(
            info.contains(note) && info.contains("in-degree: mean"),
            "{info}"
        );
        assert_eq!(
            info.contains("--undirected was probably meant"),
            !note.is_empty()
        );
    }
}

#[test]
fn columns_are_added_and_replaced_only_when_asked() {
    let labels: &[u8] = b"id,label,when\n2,cat,5\n0,dog,6\n";
    let workspace = Workspace::with(&[("e.csv", b"0,1,9\n1,2,8\n"), ("l.csv", labels)]);
    workspace
        .run("build g --edges e.csv --edge-column t=2 --edge-time t")
        .unwrap();
    let add = |flags: &str| workspace.run(&format!("add g {flags}"));
    let (labelled, served) = ("--nodes l.csv --node-column y=label", workspace.open("g"));
    assert!(add(labelled).unwrap_err().contains("none for the id \"1\""));
    assert!(
        add(&format!("{labelled} --fill y=-1"))
            .unwrap()
            .contains(r#"["cat", "dog"]"#)
    );
    let values = || {
        bytemuck::cast_slice::<_, i64>(workspace.open("g").node_types[0].columns[0].rows.part(0))
            .to_vec()
    };
    assert_eq!(values(), [1, -1, 0]);
    for (flags, cause) in [
        (
            "--nodes l.csv --node-column y=when --fill y=0",
            "--overwrite",
        ),
        ("--edges e.csv --edge-column t=0 --overwrite", "build again"),
        ("--edges e.csv --edge-column y=0", "rename"),
        (
            "--edges e.csv --edge-column w=0 --type a/b/c",
            "node/to/node",
        ),
        (
            "--nodes e.csv --id-column 2 --node-column z=0",
            "line 1: the id \"9\" is not among",
        ),
        ("", "no column to add"),
    ] {
        let error = add(flags).unwrap_err();
        assert!(error.contains(cause), "{flags}: {error}");
    }
    add("--nodes l.csv --node-column y=when --fill y=0 --overwrite").unwrap();
    assert_eq!(values(), [6, 0, 5]);
    assert_eq!(
        served.edge_types[0].digest,
        workspace.open("g").edge_types[0].digest
    );
    assert!(
        workspace
            .run("add h --node-column x=x.npy")
            .unwrap_err()
            .contains("not a store")
    );
}

#[test]
fn added_rows_that_would_land_on_the_wrong_owner_are_refused_or_follow_their_ids() {
    let array = Array::new(Dtype::Uint8, &[3], &[20u8, 10, 0]).0;
    let workspace = Workspace::with(&[
        ("e.csv", b"src,dst,w\n0,1,5\n1,2,6\n0,1,7\n"),
        ("shuffled.csv", b"src,dst,w\n0,1,5\n0,1,7\n1,2,6\n"),
        ("n.csv", b"2\n1\n0\n"),
        ("x.npy", &array),
    ]);
    workspace.run("build g --edges e.csv").unwrap();
    let error = workspace
        .run("add g --edges shuffled.csv --edge-column w=w")
        .unwrap_err();
    assert!(
        error.contains("line 4") && error.contains("order"),
        "{error}"
    );
    workspace
        .run("add g --edges e.csv --edge-column w=w --nodes n.csv --node-column x=x.npy")
        .unwrap();
    assert_eq!(
        workspace.open("g").node_types[0].columns[0].rows.part(0),
        [0, 10, 20]
    );

    workspace.run("build h --edges e.csv --coalesce").unwrap();
    let merged = "add h --edges e.csv --edge-column w=w";
    assert!(
        workspace
            .run(merged)
            .unwrap_err()
            .contains("--reduce NAME=first")
    );
    workspace
        .run(&format!("{merged} --reduce w=first"))
        .unwrap();
}
