"""Tokens, TLS and mutual TLS, and the variables that stand for them."""

import multiprocessing
import pickle
import re
import socket
import traceback
from pathlib import Path

import hopfeed
import numpy as np
import psutil
import pytest
from fault_support import connect, digests, loader_of, until_used
from hopfeed._transport import backends
from support import eventually, python

TOKEN, OTHER_TOKEN = "the-secret-of-the-tests", "another-secret-entirely"


@pytest.fixture(scope="module")
def quiet(server):
    return digests(loader_of(server.connect()))


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    return tmp_path / "token"


@pytest.fixture
def guarded(start, store, token_file):
    return start(store, f"--token-file={token_file}")


def tls(pki, name="by_address"):
    return f"--tls-cert={pki}/{name}.crt", f"--tls-key={pki}/{name}.key"


def identity(pki, name="client"):
    return {"client_cert": pki / f"{name}.crt", "client_key": pki / f"{name}.key"}


def refusal(kind, pattern, *arguments, **options):
    """Connecting fails without waiting, and its traceback shows no secret."""
    with pytest.raises(kind, match=pattern) as caught:
        hopfeed.connect(*arguments, timeout=1000, **options)
    assert "secret-" not in "".join(traceback.format_exception(caught.value))


def test_a_certificate_may_be_its_own_authority(start, store, pki):
    """That is what `openssl req -x509` makes by default."""
    server, own = start(store, *tls(pki, "own_authority")), pki / "own_authority.crt"
    assert hopfeed.connect(server.uri, tls_ca=own).num_nodes == 500
    refusal(hopfeed.Error, "TLS failed", server.uri, tls_ca=pki / "ca.crt")
    refusal(hopfeed.Error, "TLS failed", server.uri.replace("127.0.0.1", "localhost"), tls_ca=own)


def test_a_token_is_text_or_a_file_or_a_variable(guarded, token_file, quiet, monkeypatch):
    token_file.write_text(f"\ufeff\r\n{TOKEN}\r\n{OTHER_TOKEN}\r\n")
    views = [guarded.connect(token=TOKEN), guarded.connect(token=token_file)]
    monkeypatch.setenv("HOPFEED_TOKEN_FILE", str(token_file))
    views.append(guarded.connect())
    monkeypatch.setenv("HOPFEED_TOKEN_FILE", "missing")
    views.append(guarded.connect(token=f"{TOKEN}\n"))
    assert [digests(loader_of(view)) for view in views] == [quiet] * 4


def test_a_missing_wrong_or_malformed_token(guarded, tmp_path, monkeypatch):
    monkeypatch.setenv("HOPFEED_TOKEN_FILE", "")
    refusal(hopfeed.AccessError, "needs a bearer token", guarded.uri)
    refusal(PermissionError, "not one of those", guarded.uri, token=OTHER_TOKEN)
    for token in ("", f"{TOKEN}\r\nx: y", f"{TOKEN} é", TOKEN.encode()):
        refusal(hopfeed.ArgumentError, "token is ASCII", guarded.uri, token=token)
    for uri in (guarded.uri.replace("//", f"//me:{TOKEN}@"), f"{guarded.uri}?token={TOKEN}"):
        refusal(hopfeed.ArgumentError, "only a host and a port", uri)
    (tmp_path / "bad").write_text(f"{TOKEN} and more")
    refusal(hopfeed.ArgumentError, "one token a line", guarded.uri, token=tmp_path / "bad")
    monkeypatch.setenv("HOPFEED_TOKEN_FILE", str(tmp_path / "missing"))
    refusal(hopfeed.ArgumentError, "file that HOPFEED_TOKEN_FILE names: No such", guarded.uri)


def test_a_secret_in_place_of_its_path_is_not_shown(server, pki, monkeypatch):
    refusal(hopfeed.ArgumentError, "file that token names", server.uri, token=Path(TOKEN))
    secured, cert = server.uri.replace("grpc", "grpc+tls"), {"client_cert": pki / "client.crt"}
    refusal(hopfeed.ArgumentError, "file that client_key names", secured, **cert, client_key=TOKEN)
    for variable in ("HOPFEED_CLIENT_KEY", "HOPFEED_TOKEN_FILE"):
        monkeypatch.setenv(variable, TOKEN)
        refusal(hopfeed.ArgumentError, f"file that {variable} names", secured, **cert)


def test_a_token_file_may_have_comments(guarded, tmp_path, quiet):
    file = tmp_path / "commented"
    file.write_text(f"#trainers\n\n  # since May\n{TOKEN}\n")
    assert digests(loader_of(guarded.connect(token=file))) == quiet
    file.write_text("#trainers\n")
    refusal(hopfeed.ArgumentError, "it is empty", guarded.uri, token=file)


def first_labels(data, answers):
    answers.put(data.y[:5].tolist())


def test_a_token_reaches_a_spawned_child_but_no_pickle_or_repr(
    guarded, token_file, graph, quiet, monkeypatch
):
    data = guarded.connect(token=TOKEN)
    loader = loader_of(data)
    pickled = pickle.dumps(loader)
    connection = data._graph.connection
    shown = repr([data, data.x, loader, loader.state_dict(), vars(connection)])
    assert TOKEN not in f"{pickled}{shown}{guarded.lines}"
    with pytest.raises(hopfeed.AccessError, match="a pickle holds no token"):
        list(pickle.loads(pickled))

    spawning = multiprocessing.get_context("spawn")
    answers = spawning.SimpleQueue()
    child = spawning.Process(target=first_labels, args=(data, answers))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert answers.get() == graph["y"][:5].tolist()

    by_file = pickle.dumps(loader_of(guarded.connect(token=token_file)))
    assert TOKEN.encode() not in by_file
    assert digests(pickle.loads(by_file)) == quiet
    monkeypatch.setenv("HOPFEED_TOKEN_FILE", str(token_file))
    assert digests(pickle.loads(pickled)) == quiet


def test_a_refusal_may_come_before_a_large_request_is_sent(guarded):
    seeds = np.zeros(3 << 20, np.int64)
    data = pickle.loads(pickle.dumps(guarded.connect(token=TOKEN)))
    with pytest.raises(hopfeed.AccessError, match="needs a bearer token"):
        digests(loader_of(data, input_nodes=seeds, batch_size=len(seeds), shuffle=False))


def test_a_changed_token_file_is_taken_up_in_a_running_epoch(
    guarded, start, store, token_file, quiet
):
    def change():
        guarded.kill()
        token_file.write_text(OTHER_TOKEN)
        start(store, f"--token-file={token_file}", port=guarded.port)

    assert digests(loader_of(guarded.connect(token=token_file), prefetch=0), {5: change}) == quiet


def test_a_replica_that_refuses_the_token_is_passed_by(guarded, server, quiet):
    assert digests(loader_of(connect(guarded, server, token=OTHER_TOKEN))) == quiet


def test_all_calls_of_a_process_are_one_client(start, store):
    server = start(store)
    for _ in range(2):
        list(loader_of(server.connect()))
    eventually(lambda: len(server.streams_ended()) == 48)
    clients = set(re.findall(r'client="?([^"} ]+)', "".join(server.lines)))
    assert [each.partition("-")[0] for each in clients] == [f"127.0.0.1/{psutil.Process().pid}"]


def test_tls(start, store, server, pki, quiet):
    secured = start(store, *tls(pki))
    assert secured.uri.startswith("grpc+tls://")
    data = secured.connect(tls_ca=pki / "ca.crt")
    assert digests(loader_of(data)) == digests(loader_of(pickle.loads(pickle.dumps(data)))) == quiet

    refusal(hopfeed.AccessError, r"takes only TLS.*grpc\+tls://", secured.uri.replace("+tls", ""))
    refusal(hopfeed.UnavailableError, "certificate with tls_ca", secured.uri)
    refusal(
        hopfeed.UnavailableError,
        "certificate with tls_ca",
        secured.uri,
        tls_ca=pki / "stranger.crt",
    )
    plain = server.uri.replace("grpc", "grpc+tls")
    refusal(hopfeed.UnavailableError, "has no TLS, write grpc://", plain, tls_ca=pki / "ca.crt")


def test_a_certificate_is_checked_against_the_name_and_not_its_address(start, store, pki, quiet):
    named, unnamed = start(store, *tls(pki, "by_name")), start(store, *tls(pki))
    trust = {"tls_ca": pki / "ca.crt"}
    data = hopfeed.connect(f"grpc+tls://localhost:{named.port}", format="numpy", **trust)
    assert digests(loader_of(data)) == quiet
    for uri in (named.uri, f"grpc+tls://localhost:{unnamed.port}"):
        refusal(hopfeed.UnavailableError, "as the server's certificate names it", uri, **trust)


def test_a_frozen_replica_with_tls(start, store, pki, quiet, monkeypatch):
    monkeypatch.setattr(backends, "_FROZEN_SECONDS", 0.5)
    servers = [start(store, *tls(pki)) for _ in range(2)]
    data = until_used(connect(*servers, tls_ca=pki / "ca.crt"), *servers)
    assert digests(loader_of(data), {1: servers[0].freeze}) == quiet
    with pytest.raises(hopfeed.DeadlineError):
        connect(servers[0], tls_ca=pki / "ca.crt", timeout=1)
    servers[0].thaw()
    until_used(data, servers[0])


def test_mutual_tls_with_a_token(start, store, server, pki, token_file, quiet, monkeypatch):
    flags = (f"--tls-client-ca={pki}/ca.crt", f"--token-file={token_file}")
    secured, trust = start(store, *tls(pki), *flags), {"tls_ca": pki / "ca.crt"}
    data = secured.connect(token=TOKEN, **trust, **identity(pki))
    assert digests(loader_of(data)) == quiet
    assert b"PRIVATE KEY" not in pickle.dumps(data)
    refusal(hopfeed.AccessError, "client certificate", secured.uri, token=TOKEN, **trust)
    refusal(hopfeed.AccessError, "bearer token", secured.uri, **trust, **identity(pki))
    stranger = trust | identity(pki, "stranger")
    refusal(hopfeed.Error, "client_cert", secured.uri, token=TOKEN, **stranger)

    for name, file in (trust | identity(pki) | {"token_file": token_file}).items():
        monkeypatch.setenv(f"HOPFEED_{name.upper()}", str(file))
    assert digests(loader_of(secured.connect())) == quiet
    # With no token to give away, they do not keep a script from a server in plaintext.
    monkeypatch.delenv("HOPFEED_TOKEN_FILE")
    assert digests(loader_of(server.connect())) == quiet


@pytest.mark.parametrize("variable", ["TLS_CA", "CLIENT_CERT", "CLIENT_KEY"])
def test_a_token_is_not_sent_in_clear_where_tls_is_set_up(
    guarded, token_file, variable, monkeypatch
):
    pickled = pickle.dumps(guarded.connect(token=token_file))
    monkeypatch.setenv(f"HOPFEED_{variable}", "some.pem")
    cause = f"would travel in clear in spite of HOPFEED_{variable}"
    with pytest.raises(hopfeed.ArgumentError, match=cause):
        pickle.loads(pickled).y[:5]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uri = f"grpc://127.0.0.1:{listener.getsockname()[1]}"
        for token in (TOKEN, token_file):
            refusal(hopfeed.ArgumentError, cause, uri, token=token)
        monkeypatch.setenv("HOPFEED_TOKEN_FILE", str(token_file))
        refusal(hopfeed.ArgumentError, cause, uri)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_files_and_uris_that_cannot_work_are_refused_before_any_call(server, pki):
    secured, key = server.uri.replace("grpc", "grpc+tls"), pki / "client.key"
    for pattern, uri, options in [
        ("tls_ca is for TLS", server.uri, {"tls_ca": pki / "ca.crt"}),
        ("some do not", [server.uri, secured], {}),
        ("file that tls_ca names: No such", secured, {"tls_ca": pki / "missing"}),
        ("no certificate in PEM form", secured, {"tls_ca": key}),
        ("give both", secured, {"client_key": key}),
        ("not the key of client_cert", secured, identity(pki) | {"client_key": pki / "ca.key"}),
        (
            "^client_key is the path of a PEM file, not its contents$",
            secured,
            {"client_key": key.read_text()},
        ),
    ]:
        refusal(hopfeed.ArgumentError, pattern, uri, **options)


def test_serve_is_not_steered_by_the_variables_of_a_service(store, quiet, monkeypatch):
    for name in (
        "TOKEN_FILE",
        "TLS_CA",
        "TLS_CERT",
        "TLS_KEY",
        "STORES",
        "HTTP",
        "THREADS",
        "MEMORY",
    ):
        monkeypatch.setenv(f"HOPFEED_{name}", "missing")
    monkeypatch.setenv("HOPFEED_DEMO", "true")
    before = set(psutil.Process().children())
    with hopfeed.serve(store, format="numpy") as data:
        assert digests(loader_of(pickle.loads(pickle.dumps(data)))) == quiet
        [process] = set(psutil.Process().children()) - before
        assert [each.status for each in process.net_connections()].count("LISTEN") == 1


def test_serve_lets_in_only_its_view_and_its_users_pickles(store, graph):
    before = set(psutil.Process().children())
    with hopfeed.serve(store, format="numpy") as data:
        refusal(hopfeed.AccessError, "needs a bearer token", data.uri)
        [process] = set(psutil.Process().children()) - before
        file = Path(process.environ()["HOPFEED_TOKEN_FILE"])
        token, pickled = file.read_text(), pickle.dumps(data)
        assert file.stat().st_mode & 0o777 == 0o600
        assert token not in f"{process.cmdline()}{process.environ()}{pickled}{data}"
        with hopfeed.serve(store) as other:
            refusal(hopfeed.AccessError, "not one of those", other.uri, token=token)
        code = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).y[:5].tolist())"
        assert python(code, pickled.hex()) == f"{graph['y'][:5].tolist()}\n"
    assert not file.exists()
    assert pickle.loads(pickled).num_nodes == len(graph["y"])


def test_serve_takes_its_memory_as_arguments(store):
    with hopfeed.serve(store, memory="1MiB", index_memory="1MiB", format="numpy") as data:
        with pytest.raises(hopfeed.LimitError, match="--memory"):
            digests(loader_of(data, input_nodes=[0] * 9000, batch_size=9000))
        with pytest.raises(hopfeed.LimitError, match="--index-memory"):
            digests(loader_of(data, cache=0.5, weight_attr=np.ones(data.num_edges)))
