"""Servers, shards and `hopfeed.open` on a store in object storage, and their cache."""

import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pytest
from bucket_support import (
    Request,
    by_stem,
    files_in,
    killed_at_the_end,
    once_for_both_backends,
    succeeds,
)
from shard_support import SHARDS, Group, Shard, free_ports
from support import BINARY, ROOT, check_batch, cli, contents, eventually, python, random_graph

LAST_PIECE = f"bytes={4 << 23}-"


@pytest.fixture
def url(bucket, store):
    """As a tool for copying leaves it."""
    return bucket.put_folder("small", store)


def epoch(data):
    return contents(hopfeed.NeighborLoader(data, [3, 3], batch_size=100, shuffle=True, seed=1))


def test_open_fetches_once_and_gives_the_local_batches(url, proxy, store, tmp_path):
    with hopfeed.open(store, format="numpy") as local:
        expected = epoch(local)
    with ThreadPoolExecutor(4) as ranks:
        opening = [ranks.submit(hopfeed.open, url, cache_dir=tmp_path / "c") for _ in range(4)]
    for each in opening:
        with each.result() as data:
            assert (epoch(data), data.uri) == (expected, url)
            assert "graph='small'" in repr(data)
    script = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])).num_nodes)"
    with hopfeed.open(url, cache_dir=tmp_path / "c", format="numpy") as data:
        assert python(script, pickle.dumps(data).hex()) == "500\n"
    assert proxy.data_files("GET") == sorted(path.name for path in store.glob("*.hop"))
    assert not (tmp_path / "cache").exists()
    assert (tmp_path / "c").stat().st_mode & 0o077 == 0


def test_open_raises_the_usual_errors(url, bucket, monkeypatch):
    with pytest.raises(hopfeed.NotFoundError, match="it is not a store"):
        hopfeed.open(bucket.url("other"))
    with pytest.raises(hopfeed.ArgumentError, match=r"s3://\*\*\*@graphs"):
        hopfeed.open("s3://me:secret@graphs/small")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    with pytest.raises(hopfeed.AccessError, match="the credentials were refused"):
        hopfeed.open(url)


def test_a_damaged_copy_is_fetched_again(url, proxy, graph, tmp_path):
    hopfeed.open(url).close()
    proxy.seen.clear()
    flipped, cut, *_ = sorted((tmp_path / "cache").rglob("*.hop"))
    flipped.write_bytes(flipped.read_bytes()[::-1])
    cut.write_bytes(b"")
    with hopfeed.open(url, format="numpy") as data:
        check_batch(graph, next(iter(hopfeed.NeighborLoader(data, [-1], batch_size=500))))
    assert proxy.data_files("GET") == [flipped.name, cut.name]


def test_a_new_store_frees_the_old_files_and_fails_no_reader(url, bucket, proxy, graph, tmp_path):
    changed = graph | {"x": graph["x"] + 1}
    with hopfeed.open(url, format="numpy") as old:
        expected = epoch(old)
        hopfeed.build(changed, url, partitions=3, overwrite=True)
        proxy.seen.clear()
        with hopfeed.open(url, format="numpy") as new:
            assert np.array_equal(new.x[:], changed["x"])
        # Only the rows of x are new.
        assert len(proxy.data_files("GET")) == 3
        assert files_in(tmp_path / "cache") == bucket.files("small") | {"lock": b""}
        assert epoch(old) == expected


def test_a_reader_whose_files_are_deleted_turns_to_the_new_store(url, bucket, proxy):
    other, turn = random_graph(seed=1), threading.Lock()

    def rule(request):
        if request.is_data("GET") and turn.acquire(blocking=False):
            hopfeed.build(other, url, overwrite=True)
        return request.forward()

    proxy.rule = rule
    with hopfeed.open(url, format="numpy") as data:
        assert np.array_equal(data.x[:], other["x"])


def holding(proxy, is_held):
    """Returns the requests that get no answer."""
    held = []

    def rule(request):
        if not is_held(request):
            return request.forward()
        held.append(request)
        proxy.released.wait()

    proxy.rule = rule
    return held


def test_ctrl_c_stops_a_download_and_lets_the_next_one_in(url, proxy):
    script = (
        "import hopfeed, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "try: hopfeed.open(sys.argv[1], format='numpy')\n"
        "except KeyboardInterrupt: print(flush=True); sys.stdin.read()"
    )
    held = holding(proxy, lambda request: request.is_data("GET"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with killed_at_the_end([sys.executable, "-c", script, url], **pipes) as job:
        eventually(lambda: held)
        job.send_signal(signal.SIGINT)
        job.stdout.readline()
        proxy.rule = Request.forward
        hopfeed.open(url).close()
        assert job.poll() is None


@once_for_both_backends
def test_a_server_is_alive_while_it_downloads_and_goes_on_after_a_kill(
    bucket, proxy, wide_store, wide_graph, tmp_path
):
    grpc = pytest.importorskip("grpc", reason="grpcio is not installed")
    url = bucket.put_folder("wide", wide_store)
    held = holding(proxy, lambda request: request.headers.get("range", "").startswith(LAST_PIECE))
    with Shard(*free_ports(2), url) as server:
        marks = eventually(lambda: list((tmp_path / "cache").rglob("*.pieces")))[0]
        eventually(lambda: held and marks.read_bytes() == b"\1" * 4)
        eventually(lambda: len(list(marks.parent.glob("*.hop"))) + 2 == len(os.listdir(wide_store)))
        with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            # Serving, and not serving.
            assert (check(b"\n\x08liveness"), check(b"")) == (b"\x08\x01", b"\x08\x02")
    proxy.rule, proxy.seen = Request.forward, []
    with hopfeed.serve(url, format="numpy") as data:
        check_batch(wide_graph, next(iter(hopfeed.NeighborLoader(data, [5], batch_size=500))))
    [(_, _, asked)] = [each for each in proxy.seen if each[1] != "manifest.json"]
    assert asked.startswith(LAST_PIECE)
    assert by_stem(files_in(tmp_path / "cache")) == by_stem(files_in(wide_store))


@once_for_both_backends
@pytest.mark.parametrize("is_shared", [False, True])
def test_each_shard_fetches_only_its_own_files(url, proxy, store, server, tmp_path, is_shared):
    caches = [tmp_path / ("all" if is_shared else str(index)) for index in range(SHARDS)]
    with Group([[url, f"--cache-dir={cache}"] for cache in caches]) as group:
        eventually(lambda: all(cli("health", uri).returncode == 0 for uri in group.uris))
        with hopfeed.connect(group.uris, format="numpy") as data, server.connect() as whole:
            assert epoch(data) == epoch(whole)
    own = [succeeds("shard", store, f"--shard={at}", f"--shards={SHARDS}") for at in range(SHARDS)]
    names = [name for each in own for name in each.split() if name.endswith(".hop")]
    assert proxy.data_files("GET") == sorted(set(names) if is_shared else names)


@once_for_both_backends
def test_the_variable_lists_urls_beside_folders(url, bucket, store, tmp_path, monkeypatch):
    (tmp_path / "local").symlink_to(store)
    again = bucket.put_folder("again", store)
    monkeypatch.setenv("HOPFEED_STORES", f"{url}:{tmp_path / 'local'}:{again}")
    with Shard(*free_ports(2)) as server:
        eventually(lambda: cli("health", server.uri).returncode == 0)
        graphs = succeeds("info", server.uri, "--json").splitlines()
    assert {json.loads(graph)["name"] for graph in graphs} == {"small", "local", "again"}


@once_for_both_backends
def test_a_cache_that_is_too_small_is_named_with_the_url(url, bucket, tmp_path):
    def error(url, **options):
        command = [BINARY, "serve", url, "--listen=127.0.0.1:0", "--http=off", "--stop-with-stdin"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
        ) as server:
            return server.stderr.read()

    # A write fails here as on a disk that fills up meanwhile.
    said = error(url, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)))
    assert f'error: "{url}/part' in said
    assert f'cannot keep its copy at "{tmp_path / "cache"}' in said
    hopfeed.open(url).close()

    # Format 1 has no checksum over its manifest.
    frozen = ROOT / "client-py/tests/frozen/format-1/dense"
    huge, manifest = bucket.put_folder("huge", frozen), (frozen / "manifest.json").read_text()
    bucket.put("huge/manifest.json", manifest.replace('"bytes": ', '"bytes": 10000000000000'))
    said = error(huge)
    assert f'"{huge}": its copy needs' in said
    assert "--cache-dir" in said
    bucket.put("huge/manifest.json", manifest.replace('"path": "', '"path": "../'))
    assert "which is no data file" in error(huge)
