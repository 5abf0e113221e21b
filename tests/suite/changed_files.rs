//! A store's files are checked before they are served, and a later change reaches no batch.

use std::fs::{self, File, FileTimes};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use arrow_flight::Ticket;
use hopfeed_engine::pipeline::Settings;
use hopfeed_proto as proto;
use hopfeed_store::Topology;
use hopfeed_store::manifest::{MANIFEST_FILE, Manifest};
use hopfeed_store::{Dtype, Store};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::{Code, Status};

use crate::command_line::Workspace;
use crate::graphs::{self, Random};
use crate::groups::Group;
use crate::running::Running;
use crate::saved::{Array, Graph};
use crate::serving::{Served, client_on, connect, eventually};

const LARGE_ROWS: u32 = 5_000;

/// Has every kind of file.
fn small() -> Graph {
    let random = &mut Random::new(0);
    let pairs = Vec::from_iter((0..30).map(|at| (at % 10, 10 + at / 10)).chain([(4, 4)]));
    let mut graph = graphs::with_rule_columns(graphs::plain(16, &pairs), random);
    graph.node_types[0].ids = Some((0..16).map(|node| format!("n{node}")).collect());
    graph.edge_types[0].undirected = true;
    graph
}

fn written(graph: &Graph) -> TempDir {
    let folder = TempDir::new().unwrap();
    graph.write(folder.path(), 2);
    folder
}

/// The store `g` has 20 MB of `x`, which is enough to be recorded and to fill a socket.
fn large() -> (Workspace, PathBuf) {
    let (workspace, mut graph) = (Workspace::with(&[]), graphs::plain(LARGE_ROWS, &[(1, 0)]));
    let values = vec![7u8; LARGE_ROWS as usize * 4096];
    graph.node_types[0].columns[0].1 =
        Array::new(Dtype::Uint8, &[LARGE_ROWS.into(), 4096], &values);
    let store = workspace.0.path().join("g");
    graph.write(&store, 1);
    let x = file_of_x(&store, 0);
    (workspace, x)
}

fn file_of_x(store: &Path, partition: usize) -> PathBuf {
    store.join(&Manifest::read(store).unwrap().node_types[0].columns[0].parts[partition].path)
}

fn data_files(store: &Path) -> Vec<PathBuf> {
    let manifest = Manifest::read(store).unwrap();
    let files = manifest.files().filter(|file| file.bytes > 0);
    files.map(|file| store.join(&file.path)).collect()
}

fn for_writing(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// In place, and with the time of modification put back, as `rsync --inplace --times` would.
fn flip(path: &Path, bit: u64) {
    let (file, mut byte) = (for_writing(path), [0]);
    let modified = file.metadata().unwrap().modified().unwrap();
    file.read_exact_at(&mut byte, bit / 8).unwrap();
    byte[0] ^= 1 << (bit % 8);
    file.write_all_at(&byte, bit / 8).unwrap();
    file.set_modified(modified).unwrap();
}

fn any_bit(path: &Path, random: &mut Random) -> u64 {
    random.below(8 * path.metadata().unwrap().len())
}

fn all_nodes() -> Value {
    json!({"sample": {"seeds": {"ids": Vec::from_iter(0..16)}, "fanout": [-1]}})
}

#[track_caller]
fn assert_data_loss(status: &Status, path: &Path) {
    let name = path.file_name().unwrap().to_str().unwrap();
    assert!(
        status.code() == Code::DataLoss && status.message().contains(name),
        "{status}"
    );
}

#[test]
fn any_flipped_bit_keeps_a_store_from_opening() {
    let (folder, random) = (written(&small()), &mut Random::new(1));
    let batch = || {
        Served::store(Store::open(folder.path()).unwrap(), Settings::default()).get(&all_nodes())
    };
    let (expected, manifest) = (batch().unwrap(), folder.path().join(MANIFEST_FILE));
    // All bits of the manifest's own checksum and version, and one of each other byte.
    let later_bytes = 80..manifest.metadata().unwrap().len();
    let bits = (0..8 * 80).chain(later_bytes.map(|byte| 8 * byte + random.below(8)));
    let mut flips = Vec::from_iter(bits.map(|bit| (manifest.clone(), bit)));
    for path in data_files(folder.path()) {
        flips.extend((0..8).map(|_| (path.clone(), any_bit(&path, random))));
    }
    for (path, bit) in flips {
        flip(&path, bit);
        let error = Store::open(folder.path()).expect_err("a flip went unnoticed");
        assert!(
            error.to_string().contains(path.to_str().unwrap()),
            "{bit}: {error}"
        );
        flip(&path, bit);
    }
    assert_eq!(batch().unwrap(), expected);
}

#[test]
fn any_bit_that_is_flipped_while_serving_fails_every_call() {
    let (folder, random) = (written(&small()), &mut Random::new(2));
    for path in data_files(folder.path()) {
        let served = Served::store(Store::open(folder.path()).unwrap(), Settings::default());
        let bit = any_bit(&path, random);
        served.get(&all_nodes()).unwrap();
        flip(&path, bit);
        assert_data_loss(&served.get(&all_nodes()).unwrap_err(), &path);
        // An index may have been built from the wrong bit, so putting it back is no cure.
        flip(&path, bit);
        let ids = served.act("original_ids", &json!({"numbers": [0]}));
        assert_data_loss(&ids.unwrap_err(), &path);
    }
}

#[test]
fn a_write_through_a_mapping_or_another_link_is_found() {
    #[allow(unsafe_code)]
    fn through_mapping(path: &Path) {
        // SAFETY: nothing else in this test holds a reference into the file meanwhile.
        let mut bytes = unsafe { memmap2::MmapMut::map_mut(&for_writing(path)) }.unwrap();
        bytes[0] ^= 1;
    }
    let after_a_move = |path: &Path| {
        let moved = path.with_file_name("moved");
        fs::rename(path, &moved).unwrap();
        through_mapping(&moved);
    };
    let through_link = |path: &Path| {
        let link = path.with_file_name("link");
        fs::hard_link(path, &link).unwrap();
        fs::remove_file(path).unwrap();
        flip(&link, 0);
    };
    for damage in [through_mapping, after_a_move, through_link] {
        let folder = written(&small());
        let served = Served::store(Store::open(folder.path()).unwrap(), Settings::default());
        let path = file_of_x(folder.path(), 0);
        damage(&path);
        assert_data_loss(&served.get(&all_nodes()).unwrap_err(), &path);
    }
}

#[test]
fn what_leaves_the_bytes_alone_leaves_the_server_serving() {
    let folder = written(&small());
    let served = Served::store(Store::open(folder.path()).unwrap(), Settings::default());
    let expected = served.get(&all_nodes()).unwrap();
    let harmless: [fn(&Path); 5] = [
        |path| {
            let times = FileTimes::new().set_accessed(SystemTime::now());
            let times = times.set_modified(SystemTime::now());
            for_writing(path).set_times(times).unwrap();
        },
        |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)).unwrap(),
        |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
        |path| {
            fs::write(path.with_extension("new"), "other bytes").unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    let files = data_files(folder.path());
    for change in harmless {
        files.iter().for_each(|path| change(path));
        assert_eq!(served.get(&all_nodes()).unwrap(), expected);
    }
}

#[test]
fn a_shard_gives_its_peers_no_damaged_row() {
    let folder = written(&small());
    let group = Group::of_store(folder.path(), &[(Topology::Own, 0); 2], Settings::default());
    group.shards[0].get(&all_nodes()).unwrap();
    let path = file_of_x(folder.path(), 1);
    flip(&path, 0);
    let name = path.file_name().unwrap().to_str().unwrap();
    for shard in &group.shards {
        let status = shard.get(&all_nodes()).unwrap_err();
        assert!(status.message().contains(name), "{status}");
    }
    eventually(|| group.shards[0].metric("serving", "") == 0.0);
}

/// Reads all of `x`, with `change` done after the first chunk. Returns the status that ends it.
fn read_with_change(server: &Running, change: impl FnOnce()) -> Status {
    let runtime = Runtime::new().unwrap();
    let mut client = client_on(connect(&runtime, &server.uri.replace("grpc", "http")));
    let read = json!({"read": {"node_column": "x", "range": {"stop": LARGE_ROWS}}});
    runtime.block_on(async {
        let mut stream = client
            .do_get(Ticket::new(read.to_string()))
            .await
            .unwrap()
            .into_inner();
        for _schema_then_chunk in 0..2 {
            stream.message().await.unwrap();
        }
        change();
        loop {
            match stream.message().await {
                Ok(message) => {
                    let about = message.expect("the stream ended well").app_metadata;
                    let chunk: proto::Chunk = serde_json::from_slice(&about).unwrap();
                    assert!(chunk.footer.is_none());
                }
                Err(status) => return status,
            }
        }
    })
}

fn serve(workspace: &Workspace) -> Command {
    let mut command = workspace.command("serve g --threads 1 --chunk-bytes 65536");
    command.env("TMPDIR", workspace.0.path());
    command
}

#[track_caller]
fn assert_last_line(mut server: Running, path: &Path, cause: &str) {
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
    let (log, name) = (server.log(), path.file_name().unwrap().to_str().unwrap());
    let last = log.lines().last().unwrap();
    assert!(last.contains(name) && last.contains(cause), "{log}");
}

#[test]
fn a_write_during_a_stream_withholds_its_end_and_stops_the_server() {
    let (workspace, x) = large();
    let server = Running::with(&mut serve(&workspace));
    let zero = || for_writing(&x).write_all_at(&[0; 4096], 19 << 20).unwrap();
    assert_data_loss(&read_with_change(&server, zero), &x);
    eventually(|| server.page("/healthz", "").contains("503"));
    assert_last_line(server, &x, "written to or copied over");
}

#[test]
fn a_file_that_is_truncated_under_a_stream_is_named_in_the_last_line() {
    let (workspace, x) = large();
    let server = Running::with(&mut serve(&workspace));
    read_with_change(&server, || for_writing(&x).set_len(0).unwrap());
    assert_last_line(server, &x, "truncated");
}

#[test]
fn a_restart_reads_only_what_has_changed_since_it_was_checked() {
    let (workspace, x) = large();
    let is_checked = || {
        Running::with(&mut serve(&workspace))
            .log()
            .contains("checking")
    };
    assert!(is_checked() && !is_checked());

    let pattern = workspace.0.path().join("hopfeed-checked-*");
    let record = glob::glob(pattern.to_str().unwrap())
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    fs::set_permissions(&record, fs::Permissions::from_mode(0o666)).unwrap();
    assert!(is_checked() && !is_checked());
    flip(&record, 0);
    assert!(is_checked());

    flip(&x, 8 << 23);
    let output = serve(&workspace)
        .args(["--listen", "127.0.0.1:0", "--http", "off"])
        .output()
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && log.contains("its checksum is wrong"),
        "{log}"
    );
}

#[test]
fn no_command_vouches_for_damaged_bytes() {
    let flags = graphs::column("", Dtype::Bool, &[true; 16]).1;
    let workspace = Workspace::with(&[("flags.npy", &flags.0)]);
    let (store, old) = (workspace.0.path().join("g"), workspace.0.path().join("old"));
    small().write(&store, 2);
    fs::create_dir(&old).unwrap();
    let frozen = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/frozen/format-1/store");
    for entry in fs::read_dir(frozen).unwrap().map(Result::unwrap) {
        fs::write(old.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    for (folder, arguments) in [
        (&store, "add g --node-column flag=flags.npy"),
        (&store, "shard g --shard 0 --shards 2 --to copy"),
        (&old, "migrate old"),
    ] {
        let manifest = Manifest::read_unmigrated(folder).unwrap();
        let path = folder.join(&manifest.edge_types[0].offsets[0].path);
        flip(&path, 64);
        let error = workspace.run(arguments).unwrap_err();
        assert!(
            error.contains("its checksum is wrong"),
            "{arguments}: {error}"
        );
        assert_eq!(Manifest::read_unmigrated(folder).unwrap(), manifest);
        flip(&path, 64);
        workspace.run(arguments).unwrap();
    }
}
