"""Stores in object storage: how they are published, and what two writers do to each other."""

import io
import json
import os
import re
import subprocess
import threading
from collections import Counter
from pathlib import Path

import hopfeed
import numpy as np
import pytest
from bucket_support import (
    CONDITIONS,
    Request,
    by_stem,
    error_reply,
    fails,
    files_in,
    killed_at_the_end,
    once_for_both_backends,
    succeeds,
)
from support import BINARY, eventually, random_graph

pytestmark = once_for_both_backends


@pytest.fixture
def url(bucket, graph):
    hopfeed.build(graph, bucket.url("small"), partitions=3)
    return bucket.url("small")


@pytest.fixture
def column(tmp_path):
    def flag(name, value=1.0):
        np.save(tmp_path / f"{name}.npy", np.full((500, 2), value, np.float32))
        return f"--node-column={name}={tmp_path / name}.npy"

    return flag


def listed(bucket, store="small"):
    manifest = bucket.get(f"{store}/manifest.json").decode()
    return {"manifest.json", *re.findall(r'"path": "(.*)"', manifest)}


def columns_of(url):
    [nodes] = json.loads(succeeds("info", url, "--json"))["node_types"]
    return {column["name"] for column in nodes["columns"]}


def test_it_has_the_local_files_and_info_reads_only_its_manifest(url, bucket, proxy, store):
    assert by_stem(bucket.files("small")) == by_stem(files_in(store))
    assert bucket.names("small") == listed(bucket)
    proxy.seen.clear()
    assert succeeds("info", url, "--json") == succeeds("info", store, "--json")
    assert proxy.seen == [("GET", "manifest.json", None)]


def test_a_url_that_pathlib_has_had_is_still_one(bucket, graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hopfeed.build(graph, Path(bucket.url("a b%20=ü")))
    assert succeeds("info", bucket.url("a b%20=ü/")).startswith("a b%20=ü: ")
    assert "manifest.json" in bucket.names("a b%20=ü")
    assert [path.name for path in tmp_path.rglob("*")] == ["cache"]


def test_a_store_is_replaced_only_on_request_and_its_old_files_go(url, bucket):
    old = bucket.files("small")
    with pytest.raises(hopfeed.BuildError, match=f'"{url}" holds a store already'):
        hopfeed.build(random_graph(seed=1), url)
    assert bucket.files("small") == old
    bucket.put("small/notes.txt", "mine")
    bucket.put("small/left-0123456789abcdef.hop", "by a killed build")
    hopfeed.build(random_graph(seed=1), url, overwrite=True)
    assert bucket.names("small") == listed(bucket) | {"notes.txt"}
    assert "is whole" in succeeds("verify", url)


@pytest.mark.parametrize("key", ["g/notes.txt", "g/manifest.json", "g/day=1/part.csv", "g"])
def test_a_folder_that_holds_something_else_is_not_written_to(bucket, proxy, graph, key):
    bucket.put(key, "mine")
    with pytest.raises(hopfeed.BuildError, match="build into a new or empty folder"):
        hopfeed.build(graph, bucket.url("g"), overwrite=True)
    assert {method for method, *_ in proxy.seen} <= {"GET", "HEAD"}


def test_an_addition_moves_no_wide_column_that_it_does_not_read(
    url, bucket, proxy, graph, column, tmp_path
):
    local = tmp_path / "local"
    hopfeed.build(graph, local, partitions=3)
    [nodes] = json.loads(bucket.get("small/manifest.json"))["node_types"]
    of_x = {part["path"] for part in nodes["columns"][0]["parts"]}
    for flags, reads_x in (
        ([column("z"), "--split=test=0.1"], False),
        (["--quantize=x=int4"], True),
        ([column("z", 2), "--overwrite"], False),
    ):
        before = listed(bucket)
        succeeds("add", local, *flags)
        succeeds("add", url, *flags)
        seen = list(proxy.seen)
        assert proxy.data_files("PUT") == sorted(listed(bucket) - before)
        assert (of_x & {name for _, name, _ in seen} == of_x) == reads_x
        assert by_stem(bucket.files("small")) == by_stem(files_in(local))
    assert "is whole" in succeeds("verify", url)
    assert os.listdir(tmp_path / "cache") == []


@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_verify_reads_the_bucket_and_not_the_cache(url, bucket, graph, tmp_path, damage):
    hopfeed.open(url).close()
    name = min(name for name in bucket.names("small") if name.startswith("part2"))
    content = bucket.get(f"small/{name}")
    if damage == "deleted":
        bucket.delete(f"small/{name}")
    else:
        bucket.put(f"small/{name}", content[::-1] if damage == "flipped" else content[1:])
    assert f'error: "{url}/{name}": ' in fails("verify", url)
    assert "holds all of shard 0" in succeeds("verify", url, "--shard=0", "--shards=3")
    assert len(os.listdir(tmp_path / "cache")) == 1
    hopfeed.build(graph, url, partitions=3, overwrite=True)
    assert "is whole" in succeeds("verify", url)


@pytest.mark.parametrize("moment", ["download", "upload", "manifest"])
def test_of_two_additions_the_later_fails_and_loses_nothing(
    url, bucket, proxy, column, tmp_path, moment
):
    # Both make the same file, and the first drops a file that the second still lists.
    first = ["add", url, column("a"), column("y"), "--overwrite", f"--cache-dir={tmp_path / 'c'}"]
    turn = threading.Lock()

    def rule(request):
        moments = {"download": request.is_data("GET"), "upload": request.is_data("PUT")}
        if moments.get(moment, request.is_publication()) and turn.acquire(blocking=False):
            direct = os.environ | {"AWS_ENDPOINT": bucket.s3.endpoint}
            subprocess.run([BINARY, *first], env=direct, check=True, capture_output=True)
        return request.forward()

    proxy.rule = rule
    scratch = tmp_path / "scratch"
    error = fails("add", url, column("b"), f"--scratch={scratch}")
    assert "another writer has published this store" in error
    assert [*scratch.glob("*"), *(tmp_path / "cache").iterdir()] == []
    assert bucket.names("small") == listed(bucket)
    succeeds("add", url, column("b"))
    assert columns_of(url) >= {"a", "b"}
    assert "is whole" in succeeds("verify", url)


def test_of_many_first_builds_one_is_published_whole(bucket, proxy, tmp_path):
    together, builds = threading.Barrier(3), []

    def rule(request):
        if request.is_publication():
            together.wait(60)
        return request.forward()

    proxy.rule = rule
    for number in range(3):
        (edges := tmp_path / f"{number}.csv").write_text("src,dst\n" + "0,1\n" * (number + 1))
        flags = [f"--edges={edges}", f"--cache-dir={tmp_path / str(number)}"]
        builds.append(subprocess.Popen([BINARY, "build", bucket.url("g"), *flags]))
    statuses = [build.wait() for build in builds]
    assert sorted(statuses) == [0, 1, 1]
    assert f": {statuses.index(0) + 1} edges" in succeeds("info", bucket.url("g"))
    assert bucket.names("g") == listed(bucket, "g")


def test_a_late_deletion_takes_nothing_from_a_later_store(url, proxy, graph, tmp_path, monkeypatch):
    """The later store has the very content that is being deleted."""

    def rule(request):
        if "delete" in request.query and b"probe" not in request.body:
            proxy.rule = Request.forward
            monkeypatch.setenv("HOPFEED_CACHE_DIR", str(tmp_path / "other"))
            hopfeed.build(graph, url, partitions=3, overwrite=True)
        return request.forward()

    proxy.rule = rule
    hopfeed.build(random_graph(seed=1), url, overwrite=True)
    assert "partitions 3" in succeeds("info", url)
    assert "is whole" in succeeds("verify", url)


@pytest.mark.parametrize("is_built_upon", [False, True])
def test_a_publication_whose_reply_is_lost_has_succeeded(
    url, bucket, proxy, column, tmp_path, is_built_upon
):
    def rule(request):
        reply = request.forward()
        if not request.is_publication():
            return reply
        proxy.rule = Request.forward
        if is_built_upon:
            succeeds("add", url, column("b"), f"--cache-dir={tmp_path / 'other'}")

    proxy.rule = rule
    succeeds("add", url, column("y"), column("a"), "--overwrite")
    assert columns_of(url) >= {"a", *["b"] * is_built_upon}
    assert bucket.names("small") == listed(bucket)
    assert "is whole" in succeeds("verify", url)


def test_a_publication_that_is_refused_keeps_its_work_for_the_same_command(
    url, bucket, proxy, tmp_path
):
    (tmp_path / "e.csv").write_text("src,dst\n0,1\n")
    command = ("build", url, f"--edges={tmp_path / 'e.csv'}", f"--scratch={tmp_path / 'scratch'}")
    old = bucket.get("small/manifest.json")
    proxy.rule = lambda request: (
        error_reply(400, "ExpiredToken") if request.is_publication() else request.forward()
    )
    assert "(HTTP 400 ExpiredToken)" in fails(*command, "--overwrite")
    assert bucket.get("small/manifest.json") == old
    proxy.rule, proxy.seen = Request.forward, []
    assert "holds a store already" in fails(*command)
    assert ": 1 edges" in succeeds(*command, "--overwrite")
    assert proxy.data_files("PUT") == []
    assert bucket.names("small") == listed(bucket)
    assert os.listdir(tmp_path / "cache") == os.listdir(tmp_path / "scratch") == []


def test_an_addition_does_not_publish_a_store_that_lacks_a_file(url, bucket, column):
    old = bucket.get("small/manifest.json")
    of_x = json.loads(old)["node_types"][0]["columns"][0]["parts"][0]["path"]
    bucket.delete(f"small/{of_x}")
    assert f'"{url}/{of_x}": it is missing' in fails("add", url, column("a"))
    assert bucket.get("small/manifest.json") == old


@pytest.mark.parametrize("ignored", CONDITIONS)
def test_a_server_that_ignores_conditions_is_not_written_to(url, bucket, proxy, column, ignored):
    old = bucket.files("small")
    proxy.rule = lambda request: (
        request.forward_changed() if ignored in request.headers else request.forward()
    )
    assert "the server ignores the conditions of writes" in fails("add", url, column("a"))
    assert bucket.files("small") == old


@pytest.mark.parametrize("command", ["build", "add"])
def test_a_killed_upload_leaves_the_old_store_and_goes_on(
    url, bucket, proxy, column, tmp_path, command
):
    (tmp_path / "e.csv").write_text("src,dst\n0,1\n")
    flags = [f"--edges={tmp_path / 'e.csv'}", "--num-nodes=500", "--partitions=3", "--overwrite"]
    arguments, old = [command, url, column("a"), *flags * (command == "build")], listed(bucket)

    def rule(request):
        if request.is_data("PUT") and request.name.startswith("part2"):
            proxy.released.wait()
            return None
        return request.forward()

    proxy.rule = rule
    with killed_at_the_end([BINARY, *arguments]):
        eventually(lambda: len(bucket.names("small") - old) == (6 if command == "build" else 3))
    assert listed(bucket) == old
    assert "is whole" in succeeds("verify", url)
    sent = []
    proxy.rule = lambda request: (
        (request.is_data("PUT") and sent.append(request.name)) or request.forward()
    )
    succeeds(*arguments)
    assert {name[:5] for name in sent} == {"part2"}
    assert "a" in columns_of(url)
    assert bucket.names("small") == listed(bucket)
    assert os.listdir(tmp_path / "cache") == []


def test_every_request_may_fail_at_first(bucket, proxy, wide_graph, wide_store, tmp_path):
    """Each kind of fault takes its turn, for files of one part and of several."""
    attempts, faults, lock = Counter(), Counter(), threading.Lock()

    def rule(request):
        what = (request.command, request.path, request.headers.get("range", "").partition("-")[2])
        with lock:
            attempts[what] += 1
            fault = faults.total() % 5 if attempts[what] == 1 else None
            # The second attempt to complete an upload finds none.
            if request.command == "POST" and "uploadId" in request.query and fault is not None:
                fault = 3
            faults[fault] += fault is not None
        if fault in (0, 1):
            return error_reply(*[(503, "SlowDown"), (500, "InternalError")][fault])
        reply = None if fault == 2 else request.forward()
        if fault == 4 and reply.body:
            reply.cut = len(reply.body) // 2
        return None if fault == 3 else reply

    proxy.rule = rule
    hopfeed.build(wide_graph, bucket.url("wide"))
    assert by_stem(bucket.files("wide")) == by_stem(files_in(wide_store))
    attempts.clear()
    hopfeed.open(bucket.url("wide")).close()
    assert by_stem(files_in(tmp_path / "cache")) == by_stem(files_in(wide_store))
    assert all(faults[fault] > 1 for fault in range(5))


def test_an_addition_that_changes_nothing_leaves_another_writers_files(url, bucket, proxy, graph):
    succeeds("add", url, "--quantize=x=int8")

    def rule(request):
        if request.is_publication():
            proxy.rule = Request.forward
            succeeds("add", url, "--quantize=x=int8")
        return request.forward()

    proxy.rule = rule
    hopfeed.build(graph, url, overwrite=True)
    assert "is whole" in succeeds("verify", url)


def test_an_addition_goes_on_after_a_failed_download(url, bucket, proxy, column):
    source = column("z").rpartition("=")[2]
    command = ("add", url, f"--node-column=z={bucket.put('z.npy', Path(source).read_bytes())}")
    proxy.rule = lambda request: (
        error_reply(403, "AccessDenied") if request.is_data("GET") else request.forward()
    )
    assert "credentials were refused" in fails(*command)
    proxy.rule = Request.forward
    succeeds(*command)


def test_an_upload_that_has_timed_out_is_sent_again(bucket, proxy, graph):
    def rule(request):
        if not request.is_data("PUT"):
            return request.forward()
        proxy.rule = Request.forward
        return error_reply(400, "RequestTimeout")

    proxy.rule = rule
    hopfeed.build(graph, bucket.url("g"))
    assert proxy.rule is not rule


def test_text_is_embedded_into_a_bucket_and_not_fetched_again(bucket, proxy, tmp_path):
    def lengths(texts):
        return np.array([[len(each), 1] for each in texts])

    (tmp_path / "t.csv").write_text("note,tags\nhello there,a|b\nbye,b\n")
    (spec := tmp_path / "g.toml").write_text(
        'nodes.t = { file = "t.csv", id = false, stypes = { note = "text_embedded", '
        'tags = { stype = "multicategorical", separator = "|" } } }'
    )
    hopfeed.build(spec, tmp_path / "local", 2, text_embedder=lengths)
    hopfeed.build(spec, bucket.url("once"), 2, text_embedder=lengths)
    assert proxy.data_files("GET") == []
    assert os.listdir(tmp_path / "cache") == []
    hopfeed.build(spec, bucket.url("later"), 2)
    hopfeed.embed(bucket.url("later"), lengths)
    for name in ("once", "later"):
        assert by_stem(bucket.files(name)) == by_stem(files_in(tmp_path / "local"))
    proxy.seen.clear()
    succeeds("add", bucket.url("once"), "--split=train=0.5")
    assert proxy.data_files("GET") == []
    assert "is whole" in succeeds("verify", bucket.url("once"))


def test_an_addition_that_was_refused_starts_anew_from_its_large_copies(url, bucket, proxy, graph):
    count = len(graph["x"])
    np.save(content := io.BytesIO(), np.zeros((count, (9 << 20) // count), np.float32))
    command = ("add", url, f"--node-column=z={bucket.put('z.npy', content.getvalue())}")
    proxy.rule = lambda request: (
        error_reply(400, "InvalidRequest") if request.is_publication() else request.forward()
    )
    assert "stay in" in fails(*command)
    proxy.rule = Request.forward
    proxy.seen.clear()
    succeeds(*command)
    assert ("GET", "z.npy") not in [each[:2] for each in proxy.seen]
    assert "is whole" in succeeds("verify", url)
