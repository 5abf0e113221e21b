//! The `hopfeed` program itself.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use hopfeed::build::Folder;
use hopfeed::store::Store;
use serde_json::Value;
use tempfile::TempDir;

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

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hopfeed"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.0.path());
        command
    }

    /// What it printed, to either stream, as an error if it failed.
    pub fn run(&self, arguments: &str) -> Result<String, String> {
        let output = self.command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.contains("panicked"), "{text}");
        if output.status.success() {
            Ok(text)
        } else {
            Err(text)
        }
    }

    pub fn open(&self, store: &str) -> Store {
        hopfeed::store::verify(&self.0.path().join(store)).unwrap()
    }

    fn serve(&self, arguments: &str) -> (Running, String) {
        let mut command = self.command(&format!("serve --listen 127.0.0.1:0 {arguments}"));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut running = Running(command.spawn().unwrap());
        let uri = BufReader::new(running.0.stdout.take().unwrap())
            .lines()
            .next();
        (running, uri.unwrap().unwrap())
    }
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn workspace() -> Workspace {
    Workspace::with(&[
        ("a.csv", b"0,1\n1,2\n"),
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
    assert_eq!(workspace.run("info g").unwrap(), built);
    assert!(workspace.run("verify g").unwrap().contains("is whole"));

    let (mut server, uri) = workspace.serve("g/ --demo --stop-with-stdin");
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
    assert!(server.0.wait().unwrap().success());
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

    let claim = Folder::claim(&workspace.0.path().join("g"), false).unwrap();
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
fn a_build_finishes_where_one_was_killed() {
    let workspace = workspace();
    workspace.run("build g --edges a.csv").unwrap();
    let folder = workspace.0.path().join("g");
    fs::rename(folder.join("manifest.json"), folder.join("partial.hop")).unwrap();
    workspace.run("build g --edges b.csv").unwrap();
    let listed = workspace.open("g").manifest.files().count();
    assert_eq!(fs::read_dir(folder).unwrap().count(), listed + 1);
}
