//! Shards as processes: their files, their start, their guards, and the loss of one.

use std::fs;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hopfeed_store::Dtype;
use serde_json::Value;

use crate::bench::{THREE, bench};
use crate::command_line::Workspace;
use crate::graphs::{self, Random};
use crate::running::{Running, make_certificates};
use crate::serving::eventually;

/// Has the store `g`, the files of three shards in `0/g`, `1/g` and `2/g`, and `other/g`.
fn workspace() -> Workspace {
    let workspace = Workspace::with(&[("token", b"s3cret\n"), ("wrong", b"guess\n")]);
    for (store, nodes) in [("g", 2_000), ("other/g", 2_001)] {
        let random = &mut Random::new(0);
        let mut end = || random.below(2_000) as u32;
        let pairs = Vec::from_iter((0..20_000).map(|_| (end(), end())));
        graphs::plain(nodes, &pairs).write(&workspace.0.path().join(store), 6);
    }
    for index in 0..3 {
        workspace
            .run(&format!(
                "shard g --shard {index} --shards 3 --to {index}/g"
            ))
            .unwrap();
    }
    workspace
}

/// Free addresses. The kernel hands out higher ports by itself, also while a chosen one is unused.
pub fn addresses(count: usize) -> Vec<String> {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || 12_000 + (std::process::id() + TRIED.fetch_add(1, Relaxed)) % 18_000;
    let all = std::iter::repeat_with(|| format!("127.0.0.1:{}", next()));
    all.filter(|address| TcpListener::bind(address).is_ok())
        .take(count)
        .collect()
}

fn flags(scheme: &str, addresses: &[String], index: usize) -> String {
    let peers = Vec::from_iter(
        addresses
            .iter()
            .map(|address| format!("{scheme}://{address}")),
    );
    let (listen, peers) = (&addresses[index], peers.join(","));
    format!("--threads 1 --http 127.0.0.1:0 --listen {listen} --shard {index} --peers {peers}")
}

fn start_all(workspace: &Workspace, arguments: impl Fn(usize) -> String) -> Vec<Running> {
    let command = |index| workspace.command(&format!("serve {index}/g {}", arguments(index)));
    let mut shards = Vec::from_iter((0..3).map(|index| Running::waiting(&mut command(index))));
    shards.iter_mut().for_each(Running::wait_for_uri);
    shards
}

fn digest(workspace: &Workspace, uri: &str, flags: &str) -> Value {
    let digests = bench(workspace, &format!("{uri} {THREE} {flags}"))["digests"].take();
    assert_eq!(digests.as_object().unwrap().len(), 3);
    digests
}

#[test]
fn a_shards_files_are_listed_copied_once_and_verified() {
    let workspace = workspace();
    let listed = workspace.run("shard g --shard 1 --shards 3").unwrap();
    let with_edges = workspace
        .run("shard g --shard 1 --shards 3 --topology")
        .unwrap();
    assert!(listed.ends_with("manifest.json\n"));
    assert_eq!(with_edges.lines().count(), listed.lines().count() + 2 * 4);
    let root = workspace.0.path();
    assert!(
        listed
            .lines()
            .all(|path| root.join("1/g").join(path).exists())
    );
    assert!(
        !with_edges
            .lines()
            .all(|path| root.join("1/g").join(path).exists())
    );

    let (copy, verify) = (
        "shard g --shard 1 --shards 3 --to 1/g",
        "verify 1/g --shard 1 --shards 3",
    );
    assert!(
        workspace
            .run(copy)
            .unwrap()
            .contains("of which 0 B were copied")
    );
    let damaged = root.join("1/g").join(listed.lines().next().unwrap());
    fs::write(&damaged, vec![7; fs::read(&damaged).unwrap().len()]).unwrap();
    assert!(workspace.run(verify).unwrap_err().contains("checksum"));
    workspace.run(copy).unwrap();
    assert!(
        workspace
            .run(verify)
            .unwrap()
            .contains("holds all of shard 1 of 3")
    );
    for (arguments, cause) in [
        (
            "shard other/g --shard 1 --shards 3 --to 1/g",
            "holds another store",
        ),
        ("shard g --shard 3 --shards 3", "there is no shard 3 of 3"),
        ("shard g --shard 0 --shards 0", "there is no shard 0 of 0"),
        ("shard g --shard 0 --shards 7", "the store's 6 partitions"),
        ("shard 0/g --shard 1 --shards 3 --to new", "missing"),
        (
            "verify 1/g --shard 0 --shards 3",
            "holds the partitions 0 to 1",
        ),
    ] {
        let error = workspace.run(arguments).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    workspace.run(verify).unwrap();
}

#[test]
fn a_shards_folder_follows_an_overwritten_column_and_mends_its_manifest() {
    let workspace = workspace();
    let root = workspace.0.path();
    let x = graphs::column("x", Dtype::Int32, &[7; 2_000]).1;
    fs::write(root.join("x.npy"), x.0).unwrap();
    workspace
        .run("shard g --shard 0 --shards 1 --to whole")
        .unwrap();
    workspace
        .run("add g --overwrite --node-column x=x.npy")
        .unwrap();
    let assert_copied = || {
        let listed = workspace.run("shard g --shard 1 --shards 3").unwrap();
        workspace
            .run("shard g --shard 1 --shards 3 --to 1/g")
            .unwrap();
        let held = fs::read_dir(root.join("1/g")).unwrap().count();
        assert_eq!(held, listed.lines().count());
        for path in listed.lines() {
            let [source, copy] = ["g", "1/g"].map(|of| fs::read(root.join(of).join(path)).unwrap());
            assert!(source == copy, "{path}");
        }
    };
    assert_copied();
    fs::write(root.join("1/g/manifest.json"), "{").unwrap();
    assert_copied();

    workspace.run("compact g --keep 1").unwrap();
    assert_copied();

    // It has the only copy of the earlier column.
    let refusal = workspace.run("shard g --shard 1 --shards 3 --to whole");
    assert!(refusal.unwrap_err().contains("holds another store"));
    workspace.run("verify whole").unwrap();
}

#[test]
fn a_shard_that_does_not_fit_its_group_does_not_start() {
    let (workspace, at) = (workspace(), addresses(7));
    let _group = start_all(&workspace, |index| {
        format!("{} --token-file token", flags("grpc", &at[..3], index))
    });
    // These listen elsewhere, so the group never meets them.
    let elsewhere = |order: &[usize], index: usize| {
        let listed = Vec::from_iter(order.iter().map(|&place| at[place].clone()));
        flags("grpc", &listed, index).replace(
            &format!("--listen {}", listed[index]),
            "--listen 127.0.0.1:0",
        )
    };
    let of = |count: usize, index: usize| elsewhere(&Vec::from_iter(0..count), index);
    let plain = Running::start(&workspace, "g");
    let swapped = elsewhere(&[1, 0, 2], 2);
    for (arguments, cause) in [
        (
            format!("other/g {}", of(3, 1)),
            "has another store for the graph \"g\"",
        ),
        (
            format!("g {}", of(2, 1)),
            "is one of 3 shards, and this server of 2",
        ),
        (format!("g {swapped}"), "says that it is shard"),
        (
            format!("1/g {}", of(2, 1)),
            "shard 1 of 2 holds the partitions 3 to 5",
        ),
        (format!("1/g {} --topology whole", of(3, 1)), "is missing"),
        (
            format!("g {}", of(7, 1)),
            "7 shards are more than the store's 6",
        ),
        (
            format!("g {}", of(3, 1).replace("--shard 1", "--shard 3")),
            "no shard 3",
        ),
        (
            format!("g {}", of(3, 1).replace(&at[0], "no:port")),
            "shard 0 of --peers",
        ),
        (
            format!("g {}", of(3, 1).replace(&at[0], plain.address())),
            "is no shard",
        ),
        (format!("--demo {}", of(3, 1)), "demo graph has no shards"),
        ("g --shard 1".into(), "--peers"),
        (
            format!("1/g {} --token-file wrong", of(3, 1)),
            "refuses this one: the token",
        ),
    ] {
        let token = if arguments.contains("wrong") {
            ""
        } else {
            "--token-file token"
        };
        let error = workspace
            .run(&format!("serve {arguments} {token}"))
            .unwrap_err();
        assert!(error.contains(cause), "{arguments}: {error}");
    }
}

#[test]
fn shards_call_each_other_under_their_own_tls_and_token() {
    let (workspace, at) = (workspace(), addresses(3));
    make_certificates(&workspace);
    let guards = "--token-file token --tls-cert server.pem --tls-key server.key \
                  --tls-client-ca ca.pem --tls-ca ca.pem";
    let mut shards = start_all(&workspace, |index| {
        format!("{} {guards}", flags("grpc+tls", &at, index))
    });
    let access =
        "--token-file token --tls-ca ca.pem --client-cert client.pem --client-key client.key";
    let single = Running::start(&workspace, "g");
    assert_eq!(
        digest(&workspace, &shards[1].uri, access),
        digest(&workspace, &single.uri, "")
    );
    assert!(!shards[1].log().contains("s3cret"));

    drop(shards.pop());
    for (from, to) in [
        ("--tls-ca ca.pem", "--tls-ca stranger.pem"),
        ("server.", "stranger."),
    ] {
        let arguments = format!(
            "serve 2/g {} {}",
            flags("grpc+tls", &at, 2),
            guards.replace(from, to)
        );
        let error = workspace.run(&arguments).unwrap_err();
        assert!(error.contains("do not trust each other"), "{error}");
    }
}

#[test]
fn while_a_shard_is_dead_or_frozen_the_others_name_it_and_then_go_on() {
    let (workspace, at) = (workspace(), addresses(3));
    let arguments = |index| format!("{} --peer-timeout 2s", flags("grpc", &at, index));
    let mut shards = start_all(&workspace, arguments);
    let expected = digest(&workspace, &Running::start(&workspace, "g").uri, "");
    let uri = shards[0].uri.clone();
    let refusal = || {
        workspace
            .run(&format!("info {uri}"))
            .err()
            .unwrap_or_default()
    };
    let assert_down_then_up = |shards: &[Running], mend: &mut dyn FnMut()| {
        eventually(|| refusal().contains("[UNAVAILABLE] peer: shard 2 is down"));
        assert!(refusal().contains(&at[2]));
        assert!(
            workspace
                .run(&format!("health {uri}"))
                .unwrap_err()
                .contains("NOT_SERVING")
        );
        assert!(
            shards[0]
                .page("/metrics", "")
                .contains("hopfeed_peers_down 1\n")
        );
        mend();
        eventually(|| refusal().is_empty());
        assert_eq!(digest(&workspace, &uri, ""), expected);
    };
    shards[2].signal("STOP");
    assert_down_then_up(&shards, &mut || shards[2].signal("CONT"));

    drop(shards.pop());
    let start = |store: &str| workspace.command(&format!("serve {store} {}", arguments(2)));
    // One that comes back with another store stops, and the others go on waiting.
    assert!(!start("other/g").output().unwrap().status.success());
    let mut again = None;
    assert_down_then_up(&shards, &mut || {
        again = Some(Running::waiting(&mut start("2/g")))
    });
}
