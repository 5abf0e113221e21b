//! What an operator sees: health through a server's life, logs, and the environment.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use arrow_flight::{FlightData, Ticket};
use futures::TryStreamExt;
use hopfeed_engine::Catalog;
use hopfeed_engine::pipeline::Settings;
use hopfeed_server::{Access, Server};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::Channel;
use tonic::{Code, Request, Status, Streaming};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{self, NotServing, Serving};
use tonic_health::pb::health_client::HealthClient;

use crate::command_line::Workspace;
use crate::graphs::star;
use crate::running::Running;
use crate::serving::{client_on, connect, eventually};

const WHOLE_HUB: &str = r#"{"sample": {"seeds": {"ids": [0]}, "fanout": [-1]}}"#;

struct Caller {
    channel: Channel,
    runtime: Runtime,
}

impl Caller {
    fn of(address: &str) -> Self {
        let runtime = Runtime::new().unwrap();
        let channel = connect(&runtime, &format!("http://{address}"));
        Self { channel, runtime }
    }

    /// Of the server, of its Flight service, and of its process.
    fn health(&self) -> [ServingStatus; 3] {
        ["", "arrow.flight.protocol.FlightService", "liveness"].map(|service| {
            let mut client = HealthClient::new(self.channel.clone());
            let asking = client.check(HealthCheckRequest {
                service: service.into(),
            });
            self.runtime.block_on(asking).unwrap().get_ref().status()
        })
    }

    fn get(&self, request: Request<Ticket>) -> Result<Streaming<FlightData>, Status> {
        let mut client = client_on(self.channel.clone());
        Ok(self.runtime.block_on(client.do_get(request))?.into_inner())
    }

    fn start_hub(&self) -> Result<Streaming<FlightData>, Status> {
        self.get(Request::new(Ticket::new(WHOLE_HUB)))
    }

    fn finish(&self, stream: Streaming<FlightData>) -> Result<Vec<FlightData>, Status> {
        self.runtime.block_on(stream.try_collect())
    }

    fn assert_turned_away(&self, reason: &str) {
        assert_eq!(self.health(), [NotServing, NotServing, Serving]);
        let status = self.start_hub().unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        assert!(
            status
                .message()
                .starts_with(&format!("[UNAVAILABLE] {reason}: "))
        );
    }
}

/// Its batch is larger than the sockets' buffers, so a stream that is not read stays in progress.
fn hub_workspace() -> Workspace {
    let workspace = Workspace::with(&[]);
    star(400_000).write(&workspace.0.path().join("g"), 1);
    workspace
}

#[test]
fn a_server_is_alive_but_not_serving_until_its_stores_are_open() {
    let runtime = Runtime::new().unwrap();
    let starting = Server::new(
        Settings::default(),
        Access::default(),
        runtime.handle().clone(),
    );
    let mut server = runtime.block_on(starting).unwrap();
    let address = runtime.block_on(server.listen_for_grpc("127.0.0.1:0"));
    let caller = Caller::of(&address.unwrap().to_string());
    caller.assert_turned_away("starting");

    let catalog = Catalog::of([("g", star(3).to_store(1))]);
    runtime.block_on(server.serve(catalog));
    assert_eq!(caller.health(), [Serving; 3]);
    caller.finish(caller.start_hub().unwrap()).unwrap();
}

#[test]
fn a_dead_background_task_shows_in_health_for_good() {
    let runtime = Runtime::new().unwrap();
    let streams = runtime.handle().clone();
    let starting = Server::new(Settings::default(), Access::default(), streams);
    let mut server = runtime.block_on(starting).unwrap();
    let address = runtime.block_on(server.listen_for_grpc("127.0.0.1:0"));
    let caller = Caller::of(&address.unwrap().to_string());
    let catalog = || Catalog::of([("g", star(3).to_store(1))]);
    runtime.block_on(server.serve(catalog()));

    runtime.block_on(async { server.run_in_background("testing", async { panic!("a bug") }) });
    eventually(|| caller.health() == [NotServing; 3]);
    runtime.block_on(server.serve(catalog()));
    assert_eq!(caller.health(), [NotServing; 3]);
    let status = caller.start_hub().unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(status.message().contains("broken: the task of testing"));
}

#[test]
fn health_is_answered_while_the_streams_get_no_time() {
    let runtime = Runtime::new().unwrap();
    // It runs nothing until a thread blocks on it.
    let streams = Builder::new_current_thread().enable_all().build().unwrap();
    let starting = Server::new(
        Settings::default(),
        Access::default(),
        streams.handle().clone(),
    );
    let mut server = runtime.block_on(starting).unwrap();
    let address = runtime.block_on(server.listen_for_grpc("127.0.0.1:0"));
    let address = address.unwrap().to_string();
    runtime.block_on(server.serve(Catalog::of([("g", star(3).to_store(1))])));

    let trainer = Caller::of(&address);
    let mut client = client_on(trainer.channel.clone());
    let batch = (trainer.runtime).spawn(async move { client.do_get(Ticket::new(WHOLE_HUB)).await });
    eventually(|| streams.metrics().num_alive_tasks() == 2);
    assert_eq!(Caller::of(&address).health(), [Serving; 3]);
    assert!(!batch.is_finished());
    streams.block_on(batch).unwrap().unwrap();
}

#[test]
fn sigterm_finishes_the_calls_in_progress_and_turns_new_ones_away() {
    let workspace = hub_workspace();
    let mut server = Running::start(&workspace, "g --drain-timeout 1h --stall-timeout 1h");
    let [reader, latecomer] = [(); 2].map(|()| Caller::of(server.address()));
    let expected = reader.finish(reader.start_hub().unwrap()).unwrap();
    let in_progress = reader.start_hub().unwrap();
    assert!(server.page("/healthz", "").contains(" 200 "));

    server.signal("TERM");
    eventually(|| latecomer.health()[1] == NotServing);
    latecomer.assert_turned_away("draining");
    assert!(server.page("/healthz", "").contains(" 503 "));
    assert!(
        server
            .page("/metrics", "")
            .contains("\nhopfeed_serving 0\n")
    );

    let bodies = |all: Vec<FlightData>| all.into_iter().map(|message| message.data_body);
    assert!(bodies(reader.finish(in_progress).unwrap()).eq(bodies(expected)));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_drain_ends_at_its_timeout_or_a_second_signal() {
    let workspace = hub_workspace();
    for (timeout, is_signalled_again) in [("200ms", false), ("1h", true)] {
        let flags = format!("g --drain-timeout {timeout} --stall-timeout 1h");
        let mut server = Running::start(&workspace, &flags);
        let reader = Caller::of(server.address());
        let unread = reader.start_hub().unwrap();
        server.signal("TERM");
        if is_signalled_again {
            eventually(|| server.log().contains("draining"));
            server.signal("INT");
        }
        assert!(server.process.wait().unwrap().success());
        assert!(reader.finish(unread).is_err());
    }
}

#[test]
fn logs_carry_the_request_id_and_keep_a_clients_text_as_text() {
    let workspace = Workspace::with(&[]);
    let (id, name) = (r#"7" client="other"#, "a\nERROR forged \u{1b}[31m");
    for format in ["text", "json"] {
        let server = Running::start(&workspace, &format!("--demo --log-format {format}"));
        let ticket = serde_json::json!({"sample": {name: 1}}).to_string();
        let mut request = Request::new(Ticket::new(ticket));
        request
            .metadata_mut()
            .insert("x-request-id", id.parse().unwrap());
        let status = Caller::of(server.address()).get(request).unwrap_err();
        assert_eq!(status.metadata().get("x-request-id").unwrap(), id);

        eventually(|| server.log().contains("call refused") && server.log().ends_with('\n'));
        let log = server.log();
        let last = log.lines().last().unwrap();
        assert!(
            last.contains(&format!("{id:?}")) && last.contains("forged"),
            "{log}"
        );
        assert!(!log.contains('\x1b'), "{log}");
        if format == "json" {
            let parse = |line| serde_json::from_str::<Value>(line).expect(line);
            let entries: Vec<Value> = log.lines().map(parse).collect();
            let refusal = entries.last().unwrap();
            assert_eq!(refusal["span"]["request_id"], id);
            assert_eq!(refusal["code"], "INVALID_ARGUMENT");
        }
    }
}

/// Each refusal logs about 1 kB. Waiting for the process closes its input, which stops it.
fn serve_with_log(mut command: Command, log: impl Into<Stdio>, refusals: usize) -> Child {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = command.stderr(log).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    let caller = Caller::of(&lines.next().unwrap().unwrap()["grpc://".len()..]);
    let ticket = serde_json::json!({"sample": {"n".repeat(1000): 1}}).to_string();
    for _ in 0..refusals {
        let refusal = caller.get(Request::new(Ticket::new(ticket.clone())));
        assert_eq!(refusal.unwrap_err().code(), Code::InvalidArgument);
    }
    caller.finish(caller.start_hub().unwrap()).unwrap();
    assert_eq!(caller.health(), [Serving; 3]);
    process
}

#[test]
fn a_log_that_is_full_closed_or_unread_fails_no_request() {
    let workspace = Workspace::with(&[]);
    star(3).write(&workspace.0.path().join("g"), 1);
    let arguments = "serve g --listen 127.0.0.1:0 --http off --stop-with-stdin";
    let serve = || workspace.command(arguments);
    let full = || File::options().write(true).open("/dev/full").unwrap();
    let mut limited = Command::new("sh");
    let script = format!("ulimit -f 8 && exec \"$0\" {arguments}");
    (limited.args(["-c", &script, env!("CARGO_BIN_EXE_hopfeed")])).current_dir(&workspace.0);
    let ((_unread, pipe), (_, closed)) = (io::pipe().unwrap(), io::pipe().unwrap());
    for (command, log) in [
        (serve(), Stdio::from(full())),
        (serve(), closed.into()),
        (serve(), pipe.into()),
        (limited, tempfile::tempfile().unwrap().into()),
    ] {
        let mut process = serve_with_log(command, log, 200);
        assert!(process.wait().unwrap().success());
    }

    let (reader, pipe) = io::pipe().unwrap();
    let mut process = serve_with_log(serve(), pipe, 1500);
    let mut lines = BufReader::new(reader).lines();
    assert!(lines.any(|line| line.unwrap().contains("the log has lost lines")));
    assert!(process.wait().unwrap().success());

    for arguments in ["build h --edges absent", "verify g"] {
        let status = (workspace.command(arguments).stdout(full()).stderr(full())).status();
        assert_eq!(status.unwrap().code(), Some(1), "{arguments}");
    }
}

#[test]
fn every_flag_has_a_variable() {
    let workspace = Workspace::with(&[]);
    for command in ["build", "add", "info", "verify", "serve", "health", "bench"] {
        let help = workspace.run(&format!("{command} --help")).unwrap();
        let flags = help.split("\n      --").skip(1).collect::<Vec<_>>();
        assert!(!flags.is_empty(), "{help}");
        for flag in flags {
            assert!(flag.contains("[env: HOPFEED_"), "{command}: --{flag}");
        }
    }
}

#[test]
fn variables_steer_a_server_but_yield_to_flags() {
    let workspace = Workspace::with(&[]);
    for name in ["a", "b"] {
        star(3).write(&workspace.0.path().join(name), 1);
    }
    let server = Running::with(workspace.command("serve --threads 3").envs([
        ("HOPFEED_STORES", "a::b"),
        ("HOPFEED_DEMO", "1"),
        ("HOPFEED_THREADS", "5"),
        ("HOPFEED_MEMORY", "3MiB"),
        ("HOPFEED_TLS_CERT", ""),
    ]));
    let page = server.page("/metrics", "");
    for line in ["threads 3", "memory_limit_bytes 3145728"] {
        assert!(page.contains(&format!("\nhopfeed_{line}\n")), "{page}");
    }
    for graph in ["a", "b", "demo"] {
        assert!(page.contains(&format!("batches_total{{graph=\"{graph}\"}} 0")));
    }
}

#[test]
fn health_without_a_uri_asks_where_the_server_would_listen() {
    let workspace = Workspace::with(&[]);
    let server = Running::start(&workspace, "--demo");
    for listen in [
        server.address(),
        &server.address().replace("127.0.0.1", "0.0.0.0"),
    ] {
        let output = (workspace.command("health").env("HOPFEED_LISTEN", listen))
            .envs([
                ("HOPFEED_TOKEN_FILE", "absent"),
                ("HOPFEED_TLS_CA", "absent"),
            ])
            .env("HOPFEED_CLIENT_CERT", "")
            .output()
            .unwrap();
        assert_eq!(output.stdout, b"SERVING\n", "{output:?}");
    }
}

#[test]
fn a_misspelt_log_level_hides_no_failure() {
    let workspace = Workspace::with(&[]);
    let mut command = workspace.command("serve absent --log-format json --listen 127.0.0.1:0");
    let output = command.env("HOPFEED_LOG", "warning").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("absent"));
}
