//! Tokens and TLS: at the server, and in the flags by which the command line reaches one.

use std::fs;

use tokio::runtime::Runtime;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::bench::{THREE, assert_fails, bench};
use crate::command_line::Workspace;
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

#[test]
fn listening_beyond_loopback_is_warned_of_unless_guarded() {
    let workspace = Workspace::with(&[("token", b"s3cret")]);
    make_certificates(&workspace);
    let (wide, tls) = (
        "--listen 0.0.0.0:0",
        "--tls-cert server.pem --tls-key server.key",
    );
    for (flags, warning) in [
        (String::new(), None),
        (wide.into(), Some("--token-file")),
        (format!("{wide} {tls}"), Some("--token-file")),
        ("--http 0.0.0.0:0".into(), Some("--token-file")),
        (format!("{wide} --token-file token"), Some("unencrypted")),
        (format!("{wide} {tls} --token-file token"), None),
    ] {
        let log = Running::start(&workspace, &format!("--demo {flags}")).log();
        assert_eq!(log.contains("WARN"), warning.is_some(), "{flags}: {log}");
        assert!(log.contains(warning.unwrap_or_default()), "{flags}: {log}");
    }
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
            "holds no private key",
        ),
        (format!("{uri} --client-cert client.pem"), "give both"),
        (format!("{uri} --tls-ca token"), "holds no certificate"),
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
