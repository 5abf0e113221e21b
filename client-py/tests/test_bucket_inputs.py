"""Builds from tables in object storage, which must equal those from the same files on a disk."""

import io
import os
from collections import Counter

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bucket_support import (
    EDGES,
    by_stem,
    fails,
    files_in,
    killed_at_the_end,
    once_for_both_backends,
    succeeds,
)
from ray_support import write_payments
from support import BINARY, eventually

pytestmark = [once_for_both_backends, pytest.mark.filterwarnings("ignore:.*dropped 1 of")]


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def test_a_spec_in_a_bucket_gives_the_local_store_and_fetches_each_object_once(
    bucket, proxy, tmp_path
):
    spec = write_payments(tmp_path / "tables", cards=300, payments=800)
    spec.write_text(spec.read_text().replace('"x.npz"', '"../tables/x.npz/x"'))
    hopfeed.build(spec, tmp_path / "local", partitions=2)
    url = bucket.put_folder("tables", spec.parent)
    said = succeeds("build", tmp_path / "g", f"--spec={url}/graph.toml", "--partitions=2")
    assert files_in(tmp_path / "g") == files_in(tmp_path / "local")
    assert not any(path.is_dir() for path in (tmp_path / "g").iterdir())
    assert f'read "{url}/payments": 800 rows' in said
    assert str(tmp_path) not in said
    fetched = Counter(name for method, name, _ in proxy.seen if method == "GET")
    assert {fetched[name] for name in files_in(spec.parent)} == {1}


@pytest.mark.parametrize(
    "table",
    ["e d%20ges", "e d%20ges/", "e d%20ges/day=*/part-?*.csv", "e d*", "e d%20ges/**/*.csv"],
)
def test_folders_and_globs_are_read_as_on_a_disk(bucket, proxy, tmp_path, table):
    parts = {f"day={day}/part-{part}.csv": day * 20 + part for day in (1, 2) for part in (2, 10)}
    files = {name: f"src,dst,day2\n{node},{node + 1},0\n" for name, node in parts.items()}
    files |= {"day=1/part-3.csv": "", "day=3/part-ü+&#.csv": "src,dst,day2\n7,8,0\n"}
    hidden = ["_SUCCESS", "day=1/.part-2.csv.crc", "_logs/part-1.csv"]
    root = tmp_path / "tables[1]"
    for name, text in (files | dict.fromkeys(hidden, "no table")).items():
        (path := root / "e d%20ges" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    url = bucket.put_folder("tables", root)
    # As consoles and Hadoop mark folders.
    for marker in ("day=1/", "day=4/", "day=1_$folder$"):
        bucket.put(f"tables/e d%20ges/{marker}", b"")
    proxy.rule = lambda request: (
        request.forward_changed(**{"max-keys": 2}) if request.query else request.forward()
    )
    (root / "g.toml").write_text(
        f'[nodes.node]\n[edges."node/to/node"]\nfile = "{table}"\ncolumns.day = "day"'
    )
    succeeds("build", tmp_path / "local", f"--spec={root}/g.toml")
    succeeds("build", root / "g", f"--edges={url}/{table}", "--edge-column=day=day")
    assert files_in(root / "g") == files_in(tmp_path / "local")
    fetched = [name for method, name, _ in proxy.seen if method == "GET" and name != "graphs"]
    assert sorted(fetched) == sorted(name.rpartition("/")[2] for name in files)


def test_columns_and_splits_come_from_urls_in_a_build_and_an_addition(bucket, tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    bucket.put("x/part-0", npy(x))
    flags = [f"--edges={bucket.put('e.csv', EDGES)}", f"--node-column=x={bucket.url('x')}"]
    succeeds("build", tmp_path / "g", *flags, f"--scratch={tmp_path / 'scratch'}")
    succeeds("add", tmp_path / "g", f"--split=train={bucket.put('t.npy', npy([0, 2]))}")
    assert os.listdir(tmp_path / "scratch") == []
    with hopfeed.open(tmp_path / "g", format="numpy") as data:
        assert np.array_equal(data.x[:], x)
        assert data.train_mask[:].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("objects", "table", "complaint"),
    [
        ({"t/a.csv": EDGES, "t/_delta_log/0.json": "{}"}, "t", '{}t": holds _delta_log'),
        ({"t/a.csv": EDGES, "t/_delta_log/0.json": "{}"}, "t/*.csv", '{}t": holds _delta_log'),
        ({"t/d=1/a.csv": EDGES, "t/d=1/_temporary/0/a": "1"}, "t", 'd=1": holds _temporary'),
        ({"t/_SUCCESS": ""}, "t", '{}t": there is no data file here'),
        ({"t/a.csv": EDGES}, "t/*.parquet", '{}t/*.parquet": there is no data file here'),
        ({"t/a.csv": EDGES}, "u", '{}u": there is no such object'),
        ({"t/a.csv": EDGES}, "t/../t/a.csv", "no `.`, `..`, `//`"),
    ],
)
def test_what_is_no_table_is_refused_before_any_download(
    bucket, proxy, tmp_path, objects, table, complaint
):
    for key, text in objects.items():
        bucket.put(key, text)
    error = fails("build", tmp_path / "g", f"--edges={bucket.url(table)}")
    assert complaint.format(bucket.url()) in error
    assert ("GET", "a.csv", None) not in proxy.seen
    assert not (tmp_path / "g").exists()


def test_a_listed_key_cannot_lead_out_of_the_copies(bucket, proxy, tmp_path):
    bucket.put("t/12345678.csv", EDGES)

    def rule(request):
        reply = request.forward()
        reply.body = reply.body.replace(b"12345678", b"../../up")
        return reply

    proxy.rule = rule
    error = fails("build", tmp_path / "g", f"--edges={bucket.url('t')}")
    assert f'{bucket.url("t")}": it holds a key with `.`, `..`' in error
    assert os.listdir(tmp_path) == []


def test_a_bad_row_is_named_by_its_url(bucket, tmp_path):
    url = bucket.put("t/a b.csv", f"{EDGES}3\n")
    assert f'error: "{url}", line 4' in fails("build", tmp_path / "g", f"--edges={bucket.url('t')}")
    assert not (tmp_path / "g").exists()


def test_an_existing_store_is_refused_before_any_download(bucket, proxy, tmp_path):
    command = ("build", tmp_path / "g", f"--edges={bucket.put('e.csv', EDGES)}")
    succeeds(*command)
    proxy.seen.clear()
    assert "holds a store already" in fails(*command)
    assert proxy.seen == []


@pytest.mark.parametrize("moment", ["before", "before, unheeded", "after", "deleted after"])
def test_an_object_that_changes_is_an_error_and_the_old_store_stays(
    bucket, proxy, tmp_path, moment
):
    url = bucket.put("t/e.csv", EDGES)
    command = ("build", tmp_path / "g", f"--edges={bucket.url('t')}", "--overwrite")
    succeeds(*command, "--undirected")
    old = files_in(tmp_path / "g")

    def rule(request):
        if (request.command, request.name) != ("GET", "e.csv"):
            return request.forward()
        before = request.forward()
        if moment == "deleted after":
            bucket.delete("t/e.csv")
        else:
            bucket.put("t/e.csv", EDGES.replace("2", "0"))
        if moment.startswith("before"):
            return request.forward() if moment == "before" else request.forward_changed()
        return before

    proxy.rule = rule
    error = fails(*command)
    assert f'"{url}": it has changed' in error or f'"{bucket.url("t")}": it has changed' in error
    assert files_in(tmp_path / "g") == old


def test_a_killed_build_fetches_only_what_it_lacks_or_what_has_changed(bucket, proxy, tmp_path):
    for name in "abc":
        bucket.put(f"t/{name}.csv", EDGES)

    def rule(request):
        if request.name == "c.csv":
            proxy.released.wait()
        return request.forward()

    proxy.rule = rule
    command = ["build", tmp_path / "g", f"--edges={bucket.url('t')}"]
    with killed_at_the_end([BINARY, *command]):
        copies = tmp_path / "g/inputs.hop/objects"
        eventually(lambda: sum(not path.suffix for path in copies.glob("*")) == 2)
        assert "another build is writing" in fails(*command)
    bucket.put("t/b.csv", f"{EDGES}2,0\n")
    fetched = []
    proxy.rule = lambda request: fetched.append(request.name) or request.forward()
    assert "7 edges" in succeeds(*command)
    assert sorted(name for name in fetched if name.endswith(".csv")) == ["b.csv", "c.csv"]


def test_inputs_that_cannot_fit_the_disk_are_refused(bucket, proxy, tmp_path):
    url = bucket.put("e.csv", EDGES)

    def rule(request):
        reply = request.forward()
        reply.headers["content-length"] = 10**16
        return reply

    proxy.rule = rule
    error = fails("build", tmp_path / "g", f"--edges={url}")
    assert f'"{url}": its copy needs 10.0 PB more' in error


def test_a_store_and_its_inputs_may_both_be_in_the_bucket(bucket, tmp_path):
    edges = f"--edges={bucket.put('e.csv', EDGES)}"
    said = succeeds("build", bucket.url("g"), edges)
    assert said == succeeds("build", tmp_path / "g", edges)
    assert by_stem(bucket.files("g")) == by_stem(files_in(tmp_path / "g"))
    assert os.listdir(tmp_path / "cache") == []


def test_a_column_may_be_named_like_a_url(bucket, tmp_path):
    edges = bucket.put("e.csv", "src,dst,urn://weight\n0,1,5\n")
    flags = (f"--edges={edges}", "--edge-column=w=urn://weight")
    assert 'w from column "urn://weight"' in succeeds("build", tmp_path / "g", *flags)


def test_init_drafts_from_a_bucket_as_from_a_disk_and_the_draft_builds(bucket, tmp_path):
    (root := tmp_path / "tables" / "txn").mkdir(parents=True)
    (root.parent / "customer.csv").write_text("customer_id,age\n7,31.5\n8,45\n")
    rows = pa.table({"customer_id": [8, 7, 8], "amount": [1.5, 2.5, 4.0]})
    pq.write_table(rows[:0], root / "part-0.parquet")
    pq.write_table(rows, root / "part-1.parquet")
    url = bucket.put_folder("tables", root.parent)
    draft = succeeds("init", url)
    assert draft == succeeds("init", root.parent).replace(str(root.parent), url)
    (tmp_path / "graph.toml").write_text(draft)
    succeeds("build", tmp_path / "g", f"--spec={tmp_path / 'graph.toml'}")
    with hopfeed.open(tmp_path / "g", format="numpy") as data:
        assert data["txn", "f2p_customer_id", "customer"].num_edges == 3
    assert f'{bucket.url("none")}": there is no object' in fails("init", bucket.url("none"))


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_init_fetches_only_the_start_of_a_large_table(bucket, proxy, tmp_path, kind):
    count, path = 40_000, tmp_path / "tables" / f"event.{kind}"
    path.parent.mkdir()
    notes = [f"{row:x}" * 250 for row in range(count)]
    if kind == "csv":
        path.write_text("id,note\n" + "".join(f"{i},a{note}\n" for i, note in enumerate(notes)))
    else:
        rows = pa.table({"id": range(count), "note": notes})
        pq.write_table(rows, path, row_group_size=20_000, compression="none")
    url = bucket.put_folder("tables", path.parent)
    assert succeeds("init", url) == succeeds("init", path.parent).replace(str(path.parent), url)
    spans = [span for method, name, span in proxy.seen if (method, name) == ("GET", path.name)]
    ends = [map(int, span.removeprefix("bytes=").split("-")) for span in spans]
    assert 0 < sum(last + 1 - first for first, last in ends) < 0.6 * path.stat().st_size


def test_a_glob_lists_only_the_folders_that_it_matches(bucket, proxy, tmp_path):
    bucket.put("w/txn_1/a.csv", EDGES)
    bucket.put("w/other/_SUCCESS", "")
    assert "2 edges" in succeeds("build", tmp_path / "g", f"--edges={bucket.url('w/txn_*')}")
    assert "_SUCCESS" not in [name for _, name, _ in proxy.seen]


def test_large_copies_outlast_a_mistake_in_the_spec(bucket, proxy, tmp_path):
    url = bucket.put("x.npy", npy(np.zeros((3, 3 << 20), np.float32)))
    flags = ["build", tmp_path / "g", f"--edges={bucket.put('e.csv', EDGES)}"]
    flags.append(f"--node-column=x={url}")
    assert "stay in" in fails(*flags, "--edge-column=w=wieght")
    proxy.seen.clear()
    succeeds(*flags)
    assert "GET" not in [method for method, *_ in proxy.seen]
    assert not (tmp_path / "g/inputs.hop").exists()
