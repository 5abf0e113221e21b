//! Tokens and TLS: at the server, and in the flags by which the command line reaches one.

// A test that needs root says when it is passed over.
#![allow(clippy::print_stderr)]

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use tokio::runtime::Runtime;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::bench::{THREE, assert_fails, bench};
use crate::command_line::Workspace;
use crate::graphs::star;
use crate::running::{Running, make_certificates};
use crate::serving::connect;

const FLIGHT: &str = "arrow.flight.protocol.FlightService";

fn is_let_in(server: &Running, path: &str, authorization: &str) -> bool {
    let runtime = Runtime::new().unwrap();
    let channel = connect(&runtime, &format!("http://{}", server.address()));
    let mut request = http::Request::post(format!("/{path}"));
    if !authorization.is_empty() {
        request = request.header("authorization", authorization);
    }
    let response = runtime.block_on(channel.oneshot(request.body(Body::empty()).unwrap()));
    let status = Status::from_header_map(response.unwrap().headers());
    status.is_none_or(|status| status.code() != Code::Unauthenticated)
}

#[test]
fn every_call_but_health_needs_a_token_and_none_is_logged() {
    let workspace = Workspace::with(&[("tokens", b"\xef\xbb\xbf s3cret-a \r\n\r\ns3cret-b")]);
    let mut command = workspace.command("serve --demo --token-file tokens");
    let server = Running::with(command.env("HOPFEED_LOG", "trace"));
    let methods = "DoGet DoAction DoPut Handshake GetFlightInfo GetSchema ListFlights ListActions";
    let mut paths: Vec<String> = methods
        .split(' ')
        .map(|name| format!("{FLIGHT}/{name}"))
        .collect();
    paths.push("hopfeed.v1.Admin/Metrics".into());
    for version in ["v1", "v1alpha"] {
        paths.push(format!(
            "grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        ));
    }
    for path in &paths {
        assert!(is_let_in(&server, path, "Bearer s3cret-a"), "{path}");
        assert!(!is_let_in(&server, path, ""), "{path}");
    }
    assert!(is_let_in(&server, &paths[0], "bearer s3cret-b"));
    for wrong in [
        "Bearer s3cret",
        "Bearer s3cret-ab",
        "Bearer ",
        "Basic s3cret-a",
        "s3cret-a",
    ] {
        assert!(!is_let_in(&server, &paths[0], wrong), "{wrong}");
    }
    assert!(is_let_in(&server, "grpc.health.v1.Health/Check", ""));

    assert!(server.page("/healthz", "").contains(" 200 "));
    let refused = server.page("/metrics", "");
    assert!(
        refused.contains(" 401 ") && !refused.contains("hopfeed_"),
        "{refused}"
    );
    let page = server.page("/metrics", "Authorization: Bearer s3cret-b\r\n");
    assert!(
        page.contains("hopfeed_errors_total{code=\"UNAUTHENTICATED\"} 16\n"),
        "{page}"
    );
    assert!(!(server.log() + &page).contains("s3cret"));
}

#[test]
fn a_server_does_not_start_half_guarded() {
    let workspace = Workspace::with(&[
        ("empty", b" \n"),
        ("retired", b"# an old one\n#s3cret\n"),
        ("spaced", b"Bearer s3cret\n"),
        ("utf16", b"\xff\xfes\x003\x00"),
    ]);
    make_certificates(&workspace);
    let tls = "--tls-cert server.pem --tls-key";
    for (flags, cause) in [
        ("--token-file s3cret", "the file that --token-file names"),
        (&format!("{tls} s3cret"), "the file that --tls-key names"),
        ("--token-file retired", "it is empty"),
        ("--token-file empty", "it is empty"),
        ("--token-file spaced", "one token a line"),
        ("--token-file utf16", "UTF-8"),
        ("--tls-cert server.pem", "--tls-key"),
        ("--tls-client-ca ca.pem", "--tls-cert"),
        (
            "--tls-cert server.key --tls-key server.key",
            "no certificate",
        ),
        (&format!("{tls} server.pem"), "no unencrypted private key"),
        (&format!("{tls} client.key"), "client.key"),
        (
            &format!("{tls} server.key --tls-client-ca empty"),
            "no certificate",
        ),
    ] {
        let arguments = format!("serve --demo --stop-with-stdin --listen 127.0.0.1:0 {flags}");
        let error = assert_fails(&workspace, &arguments, cause);
        assert!(
            !error.contains("s3cret") && !error.contains("BEGIN"),
            "{error}"
        );
    }
}

fn guarded_workspace() -> Workspace {
    let workspace = Workspace::with(&[("token", b"s3cret")]);
    star(3).write(&workspace.0.path().join("g"), 1);
    make_certificates(&workspace);
    workspace
}

#[test]
fn a_store_is_served_beyond_loopback_only_with_credentials_or_by_request() {
    let workspace = guarded_workspace();
    let (wide, tls) = (
        "--listen 0.0.0.0:0",
        "--tls-cert server.pem --tls-key server.key",
    );
    for flags in [
        wide,
        &format!("{wide} --demo"),
        &format!("{wide} {tls}"),
        &format!("{wide} --shard 0 --peers grpc://127.0.0.1:1"),
        "--listen 127.0.0.1:0 --http 0.0.0.0:0",
    ] {
        let arguments = format!("serve g --stop-with-stdin {flags}");
        assert_fails(&workspace, &arguments, "--allow-anonymous");
    }
    for (flags, warning) in [
        ("g".into(), None),
        (format!("--demo {wide}"), Some("anyone")),
        (format!("g {wide} --allow-anonymous"), Some("anyone")),
        (format!("g {wide} --token-file token"), Some("unencrypted")),
        (format!("g {wide} {tls} --token-file token"), None),
        (format!("g {wide} {tls} --tls-client-ca ca.pem"), None),
    ] {
        let log = Running::start(&workspace, &flags).log();
        assert_eq!(log.contains("WARN"), warning.is_some(), "{flags}: {log}");
        assert!(log.contains(warning.unwrap_or_default()), "{flags}: {log}");
    }
    let server = Running::start(&workspace, "g --allow-anonymous --token-file token");
    assert!(!is_let_in(&server, &format!("{FLIGHT}/ListFlights"), ""));
}

#[cfg(target_os = "linux")]
mod local_users {
    use std::io::{self, Write};
    use std::net::TcpStream;
    use std::process::Command;
    use std::thread;

    use nix::unistd::{geteuid, setfsuid};

    use super::*;
    use crate::process_memory::under_ulimit;
    use crate::running::page;
    use crate::serving::eventually;

    const COLLEAGUE: u32 = 1234;

    /// A socket belongs to its thread's file system user, which new threads inherit.
    fn as_user<T: Send>(id: u32, calling: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let caller = scope.spawn(|| {
                setfsuid(id.into());
                calling()
            });
            caller.join().unwrap()
        })
    }

    fn lets_in(server: &Running, user: u32, authorization: &str) -> bool {
        let path = format!("{FLIGHT}/ListFlights");
        as_user(user, || is_let_in(server, &path, authorization))
    }

    fn is_machines_root() -> bool {
        let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        geteuid().is_root() && users.contains("4294967295")
    }

    #[test]
    fn a_server_without_credentials_refuses_the_machines_other_users() {
        if !is_machines_root() {
            return eprintln!("skipped: only root can call as other users");
        }
        let workspace = guarded_workspace();
        let server = Running::start(&workspace, "g");
        let (service, nobody) = (33, 65534);
        assert_eq!(
            [0, service, nobody, 1000, COLLEAGUE].map(|user| lets_in(&server, user, "")),
            [true, true, true, false, false]
        );
        let http = server.http_address();
        as_user(COLLEAGUE, || {
            assert!(is_let_in(&server, "grpc.health.v1.Health/Check", ""));
            assert!(page(&http, "/healthz", "").contains(" 200 "));
            let metrics = page(&http, "/metrics", "");
            assert!(
                metrics.contains(" 401 ") && metrics.contains("--allow-anonymous"),
                "{metrics}"
            );
        });

        for flags in ["g --allow-anonymous", "--demo"] {
            assert!(
                lets_in(&Running::start(&workspace, flags), COLLEAGUE, ""),
                "{flags}"
            );
        }
        let server = Running::start(&workspace, "g --token-file token");
        assert!(lets_in(&server, COLLEAGUE, "Bearer s3cret"));
        assert!(!lets_in(&server, 0, ""));
    }

    /// Serves in new namespaces, after the shell commands of `setup`.
    fn confined(workspace: &Workspace, namespaces: &str, setup: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(namespaces.split_whitespace());
        command.args([
            "sh",
            "-c",
            &format!("{setup} exec \"$0\" serve g --stop-with-stdin"),
        ]);
        command
            .arg(env!("CARGO_BIN_EXE_hopfeed"))
            .current_dir(workspace.0.path());
        command
    }

    #[test]
    fn a_confined_server_tells_users_apart_or_does_not_start() {
        let hide_proc = "mount -t proc -o subset=pid proc /proc &&";
        let mut trial = Command::new("unshare");
        trial.args([
            "--mount",
            "sh",
            "-c",
            &format!("{hide_proc} unshare --map-user=2000 true"),
        ]);
        if !is_machines_root() || !trial.status().is_ok_and(|end| end.success()) {
            return eprintln!("skipped: it needs root, and user and mount namespaces");
        }
        let workspace = guarded_workspace();
        for (namespaces, setup) in [("--map-user=2000", ""), ("--mount", hide_proc)] {
            let server = Running::with(&mut confined(&workspace, namespaces, setup));
            assert_eq!(
                [0, COLLEAGUE].map(|user| lets_in(&server, user, "")),
                [true, false]
            );
            assert!(!server.log().contains("EiB"), "{}", server.log());
        }
        let as_nobody = confined(&workspace, "--user", "").output().unwrap();
        let error = String::from_utf8(as_nobody.stderr).unwrap();
        assert!(error.contains("cannot tell its own user"), "{error}");
    }

    #[test]
    fn a_server_that_is_short_of_files_does_not_refuse_its_own_user() {
        let workspace = guarded_workspace();
        let server = Running::with(&mut under_ulimit(&workspace, "-n 64", "serve g"));
        let http = server.http_address();
        let mut sockets: Vec<_> = (0..80)
            .map(|_| TcpStream::connect(&http).unwrap())
            .collect();
        eventually(|| server.log().contains("cannot accept"));
        sockets[0]
            .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
            .unwrap();
        assert_eq!(io::read_to_string(&sockets[0]).unwrap_or_default(), "");
        eventually(|| server.log().contains("cannot tell who is calling"));
    }
}

#[test]
fn an_empty_variable_does_not_open_a_server() {
    let workspace = guarded_workspace();
    for (variable, value, cause) in [
        ("HOPFEED_TOKEN_FILE", "", "HOPFEED_TOKEN_FILE is set but"),
        ("HOPFEED_TLS_CLIENT_CA", "", "CLIENT_CA is set but"),
        ("HOPFEED_TOKEN_FILE", " ", "--token-file names"),
    ] {
        let mut command = workspace.command("serve g --stop-with-stdin --listen 127.0.0.1:0");
        command.env(variable, value);
        let output = (command.env("HOPFEED_ALLOW_ANONYMOUS", "false").output()).unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains(cause), "{error}");
    }
    for (flags, is_open) in [("--allow-anonymous", true), ("--token-file token", false)] {
        let mut command = workspace.command(&format!("serve g {flags}"));
        let server = Running::with(command.env("HOPFEED_TOKEN_FILE", ""));
        let path = format!("{FLIGHT}/ListFlights");
        assert_eq!(is_let_in(&server, &path, ""), is_open, "{flags}");
    }
}

#[test]
fn a_token_is_not_sent_in_clear_where_tls_is_set_up() {
    let workspace = guarded_workspace();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let uri = format!("grpc://{}", listener.local_addr().unwrap());
    let shard = format!(
        "serve g --stop-with-stdin --listen 127.0.0.1:0 --shard 0 --peers grpc+tls://127.0.0.1:1,{uri} \
         --tls-key server.key"
    );
    for (arguments, variable, file) in [
        (format!("info {uri}"), "HOPFEED_TLS_CA", "ca.pem"),
        (format!("bench {uri}"), "HOPFEED_CLIENT_CERT", "client.pem"),
        (shard, "HOPFEED_TLS_CERT", "server.pem"),
    ] {
        let mut command = workspace.command(&arguments);
        command.envs([(variable, file), ("HOPFEED_TOKEN_FILE", "token")]);
        let error = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(error.contains("would travel in clear"), "{error}");
    }
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn access_flags_reach_a_guarded_server_and_say_what_is_missing() {
    let workspace = Workspace::with(&[
        ("token", b"\xef\xbb\xbfs3cret \r\n"),
        ("old", b"s3cret-old\n"),
    ]);
    make_certificates(&workspace);
    let ca = fs::read_to_string(workspace.0.path().join("ca.pem")).unwrap();
    let as_on_windows = format!("\u{feff}{}", ca.replace('\n', " \r\n"));
    fs::write(workspace.0.path().join("saved.pem"), as_on_windows).unwrap();
    let guards =
        "--token-file token --tls-cert server.pem --tls-key server.key --tls-client-ca ca.pem";
    let guarded = Running::start(&workspace, &format!("--demo {guards}"));
    let open = Running::start(&workspace, "--demo");
    let (uri, address) = (&guarded.uri, guarded.address());

    let tls = "--tls-ca saved.pem --client-cert client.pem --client-key client.key";
    let all = format!("{uri} {tls} --token-file token");
    assert!(
        workspace
            .run(&format!("info {all}"))
            .unwrap()
            .contains("20000 nodes")
    );
    assert_eq!(
        bench(&workspace, &format!("{all} {THREE}"))["digests"],
        bench(&workspace, &format!("{} {THREE}", open.uri))["digests"]
    );
    for health in [
        format!("health {uri} --tls-ca ca.pem"),
        format!("health {address}"),
    ] {
        assert_eq!(workspace.run(&health).unwrap(), "SERVING\n");
    }

    let by_name = uri.replace("127.0.0.1", "localhost");
    for (arguments, remedy) in [
        (format!("{uri} {tls}"), "--token-file"),
        (format!("{uri} {tls} --token-file old"), "--token-file"),
        (
            format!("{uri} {tls} --token-file absent"),
            "--token-file names",
        ),
        (
            format!("{uri} --tls-ca ca.pem --token-file token"),
            "--client-cert",
        ),
        (all.replace("client.", "stranger."), "--client-cert"),
        (all.replace("client.key", "server.key"), "--client-key"),
        (
            all.replace("client.key", "client.pem"),
            "no unencrypted private key",
        ),
        (format!("{uri} --client-cert client.pem"), "give both"),
        (format!("{uri} --tls-ca token"), "has no certificate"),
        (
            format!("{uri} --tls-ca stranger.pem"),
            "the authority that signed",
        ),
        (
            format!("{by_name} {tls}"),
            "as the server's certificate names it",
        ),
        (
            format!("grpc://{address} --token-file token"),
            "grpc+tls://",
        ),
        (format!("grpc://{address} {tls}"), "are for TLS"),
        (
            format!("grpc+tls://{} {tls}", open.address()),
            "write grpc://",
        ),
        (format!("grpc://me:s3cret@{address}"), "--token-file"),
        (format!("https://{address}"), "not of the form"),
    ] {
        for command in ["info", "bench"] {
            let error = assert_fails(&workspace, &format!("{command} {arguments}"), remedy);
            assert!(!error.contains("s3cret"), "{error}");
        }
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_caller_is_trusted_only_while_it_holds_its_socket() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = listener.local_addr().unwrap();
    let socket = std::net::TcpStream::connect(server).unwrap();
    let (_accepted, caller) = listener.accept().unwrap();
    assert!(hopfeed_server::is_trusted(caller, server).await.unwrap());
    drop(socket);
    assert!(!hopfeed_server::is_trusted(caller, server).await.unwrap());
}
