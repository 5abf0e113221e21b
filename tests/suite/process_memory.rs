//! What the real process takes, against `--memory` and against the limits that it is run under.

#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;

use arrow_flight::{Action, FlightDescriptor, Ticket};
use futures::future::join_all;
use serde_json::json;
use tokio::runtime::Runtime;
use tonic::{Code, Status};

use crate::command_line::Workspace;
use crate::running::Running;
use crate::serving::{Client, client_on, connect, eventually, receive};

const MIB: usize = 1 << 20;

fn client(runtime: &Runtime, server: &Running) -> Client {
    client_on(connect(runtime, &format!("http://{}", server.address())))
}

fn status_mib(server: &Running, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let after = status.split_once(field).unwrap().1;
    let kib = after.split_whitespace().next();
    kib.unwrap().parse::<usize>().unwrap() >> 10
}

fn peak_mib(server: &Running) -> usize {
    status_mib(server, "VmHWM:")
}

async fn act(mut client: Client, name: &str, body: String) -> Result<usize, Status> {
    let mut answers = client
        .do_action(Action::new(name, body))
        .await?
        .into_inner();
    Ok(answers.message().await?.unwrap().body.len())
}

/// 12 MiB of JSON: `item` over and over, between `start` and `end`.
fn large(start: &str, item: &str, end: &str) -> String {
    [start, &item.repeat(12 * MIB / item.len()), end].concat()
}

#[test]
fn large_requests_and_replies_stay_within_the_bound() {
    let id = "a".repeat(200);
    let edges = format!("source,target\n{id},b\n");
    let workspace = Workspace::with(&[("edges.csv", edges.as_bytes())]);
    workspace.run("build g --edges edges.csv").unwrap();
    let (server, runtime) = (
        Running::start(&workspace, "g --memory 128MiB"),
        Runtime::new().unwrap(),
    );
    let clients = [(); 4].map(|()| client(&runtime, &server));
    let at_rest = peak_mib(&server);
    let assert_refused = |status: Status| {
        let codes = [
            Code::InvalidArgument,
            Code::ResourceExhausted,
            Code::Unavailable,
        ];
        assert!(
            codes.contains(&status.code()) && status.message().len() < 1000,
            "{status}"
        );
        assert!(
            peak_mib(&server) < at_rest + 128,
            "{} MiB: {status}",
            peak_mib(&server)
        );
    };
    let by_all = |name, body: String| {
        let calls = clients
            .iter()
            .map(|own| act(own.clone(), name, body.clone()));
        runtime.block_on(join_all(calls))
    };

    for (name, body) in [
        (
            "original_ids",
            format!(r#"{{"numbers": {:?}}}"#, vec![0; 1_000_000]),
        ),
        (
            "lookup",
            large(r#"{"original_ids": ["#, r#""b","#, r#""b"]}"#),
        ),
    ] {
        (by_all(name, body).into_iter()).for_each(|outcome| assert_refused(outcome.unwrap_err()));
    }
    // Memory that stayed with the allocator would come on top of what the next requests take.
    eventually(|| status_mib(&server, "VmRSS:") < at_rest + 64);
    let some = json!({"numbers": ([0, 1].repeat(10_000))}).to_string();
    assert!(
        by_all("original_ids", some)
            .into_iter()
            .all(|bytes| bytes.unwrap() > 2_000_000)
    );

    for json in [
        large(r#"{"sample": {"extras": ["#, "{},", "{}]}}"),
        large(r#"{"sample": {"seed": ["#, "0,", "0]}}"),
        large(r#"{"sample": {"seeds": {"times": ["#, r#""","#, r#"""]}}}"#),
        large(r#"{"sample": {"replace": ""#, "\x7f", r#""}}"#),
        large(r#"{""#, "x", r#"": 0}"#),
    ] {
        let asked = runtime.block_on(clients[0].clone().do_get(Ticket::new(json)));
        assert_refused(asked.unwrap_err());
    }
    let (mut own, json) = (
        clients[0].clone(),
        large(r#"{"sample": {"extras": ["#, "{},", "{}]}}"),
    );
    runtime.block_on(async {
        let descriptor = FlightDescriptor::new_cmd(json.clone());
        assert_refused(own.get_flight_info(descriptor.clone()).await.unwrap_err());
        assert_refused(own.get_schema(descriptor).await.unwrap_err());
        assert_refused(act(own, "prepare", json).await.unwrap_err());
    });
    let path = FlightDescriptor::new_path(vec![String::new(); 4 * MIB]);
    assert_refused(
        runtime
            .block_on(clients[0].clone().get_flight_info(path))
            .unwrap_err(),
    );
    assert!(server.log().len() < 100_000);
}

pub fn under_ulimit(workspace: &Workspace, limit: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("ulimit {limit} && exec \"$0\" {arguments}");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_hopfeed")]);
    command.current_dir(workspace.0.path());
    command
}

#[test]
fn a_build_and_a_server_fit_a_ulimit() {
    let (workspace, runtime) = (
        Workspace::with(&[("edges.csv", b"1,0\n1,2\n")]),
        Runtime::new().unwrap(),
    );
    // The first leaves little beside an allocator that reserves a gibibyte.
    for (limit, mib) in [("-v", 1_200), ("-v", 512), ("-d", 512)] {
        let limit = format!("{limit} {}", mib << 10);
        let built =
            under_ulimit(&workspace, &limit, "build g --edges edges.csv --overwrite").output();
        assert!(built.as_ref().unwrap().status.success(), "{built:?}");
        let server = Running::with(&mut under_ulimit(&workspace, &limit, "serve g --demo"));
        let log = server.log();
        let bound = |name: &str| {
            let size = log.split_once(&format!(" {name}=")).unwrap().1;
            size.split_once(" MiB").unwrap().0.parse::<f64>().unwrap()
        };
        let all = ["memory", "index_memory", "table_memory"].map(bound);
        assert!(all.iter().sum::<f64>() < f64::from(mib) / 2.0, "{log}");

        // Each is a good part of a client's share.
        let draws = bound("memory") as u64 * 4_000;
        let sample = json!({"seeds": {"ids": [0]}, "fanout": [draws], "replace": true});
        let ticket = json!({"graph": "g", "sample": sample}).to_string();
        let calls = (0..8).map(|_| receive(client(&runtime, &server), ticket.clone().into()));
        for batch in runtime.block_on(join_all(Vec::from_iter(calls))) {
            assert_eq!(batch.unwrap().shape("node/to/node/edge_index"), [2, draws]);
        }
    }
}
