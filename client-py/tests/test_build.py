"""Building from .npy files, and starting a local server."""

import gc

import hopfeed
import numpy as np
import psutil
import pytest
from support import cli, eventually, python

RING = np.array([[0, 1, 2], [1, 2, 0]])


def build_files(folder, *flags, **arrays):
    for name, array in ({"edges": RING} | arrays).items():
        np.save(folder / f"{name}.npy", array)
    return cli("build", "g", "--edges=edges.npy", *flags, cwd=folder)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("endian", ["<", ">"])
@pytest.mark.parametrize("edges_as_rows", [False, True])
def test_any_layout_of_an_array_gives_its_values(tmp_path, order, endian, edges_as_rows):
    x = np.arange(24).reshape(3, 4, 2)
    edges = RING.T if edges_as_rows else RING
    saved = {"x": x.astype(f"{endian}f4", order), "edges": edges.astype(f"{endian}i2", order)}
    assert build_files(tmp_path, "--node-column=x=x.npy", **saved).returncode == 0
    with hopfeed.serve(tmp_path / "g", format="numpy") as data:
        assert np.array_equal(data.x, x)
        assert np.array_equal(data.edge_index, RING)


def test_splits_come_from_ids_or_masks(tmp_path):
    arrays = {"edges": RING * 10, "a": np.array([20, 0]), "b": np.array([False, True, False])}
    done = build_files(tmp_path, "--split=train=a.npy", "--split=test=b.npy", **arrays)
    assert done.returncode == 0
    with hopfeed.serve(tmp_path / "g") as data:
        splits = {name: ids.tolist() for name, ids in data.get_idx_split().items()}
        assert splits == {"train": [0, 2], "test": [1]}


@pytest.mark.parametrize(
    ("arrays", "flags", "cause"),
    [
        ({"x": np.zeros((2, 4))}, "--node-column=x=x.npy --num-nodes=3", "2 rows for 3 nodes"),
        ({"x": np.zeros((2, 4))}, "--node-column=x=x.npy", 'below 2, the count of rows in "x.npy"'),
        ({"w": np.zeros(4)}, "--edge-column=w=w.npy", '"w.npy": 4 rows for 3 edges'),
        ({"edges": -RING}, "--num-nodes=3", 'index 0: the id "-1"'),
        ({"edges": RING * 1.0}, "", "save edges as integers"),
        ({"edges": RING[:, :2]}, "", "--edges-layout"),
        ({"edges": np.zeros((3, 3), int)}, "", "[3, 3]"),
        ({"x": np.array(["a", "b", "c"])}, "--node-column=x=x.npy", "<U1"),
        ({"x": np.array([{}, {}, {}])}, "--node-column=x=x.npy", "not supported"),
        ({"x": np.zeros(3, "V2")}, "--node-column=x=x.npy", "--dtype NAME=bfloat16"),
        ({"x": np.full(3, 1e9)}, "--node-column=x=x.npy --dtype=x=float16", "valid float16"),
        ({"x": np.float32(1)}, "--node-column=x=x.npy", "one value"),
        ({"s": np.array([2, 0, 2])}, "--split=train=s.npy", "is repeated"),
        ({"s": np.array([7])}, "--split=train=s.npy", '"7"'),
    ],
)
def test_bad_arrays_are_refused_and_leave_no_store(tmp_path, arrays, flags, cause):
    done = build_files(tmp_path, *flags.split(), **arrays)
    assert done.returncode == 1
    assert cause in done.stderr
    assert not (tmp_path / "g").exists()


def test_an_array_cut_short_anywhere_is_refused(tmp_path):
    np.save(tmp_path / "whole.npy", RING)
    whole = (tmp_path / "whole.npy").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "cut.npy").write_bytes(whole[:length])
        done = cli("build", "g", "--edges=cut.npy", cwd=tmp_path)
        assert (done.returncode, "cut.npy" in done.stderr) == (1, True)


def test_serve_reports_why_it_cannot_start(tmp_path, monkeypatch):
    hopfeed.build({"edge_index": RING}, tmp_path / "g")
    next((tmp_path / "g").glob("part0-edges0-*")).write_bytes(b"")
    with pytest.raises(hopfeed.ServerError, match=r"truncated.*rebuild"):
        hopfeed.serve(tmp_path / "g")
    (tmp_path / "g/manifest.json").write_text('{"format_version": 9}')
    with pytest.raises(hopfeed.ServerError, match="upgrade hopfeed"):
        hopfeed.serve(tmp_path / "g")
    monkeypatch.setenv("HOPFEED_BIN", str(tmp_path / "absent"))
    with pytest.raises(hopfeed.ServerError, match="HOPFEED_BIN"):
        hopfeed.serve(tmp_path / "g")


def test_a_local_server_lives_as_long_as_something_uses_it(store):
    before = set(psutil.Process().children())
    loader = hopfeed.NeighborLoader(hopfeed.serve(store), [2], batch_size=200)
    [process] = set(psutil.Process().children()) - before
    gc.collect()
    assert len(list(loader)) == 3
    del loader
    eventually(lambda: gc.collect() is None or not process.is_running())

    with hopfeed.serve(store) as data:
        pass
    assert set(psutil.Process().children()) <= before
    with pytest.raises(hopfeed.UnavailableError, match="closed"):
        data.x[0]


def test_a_local_server_ends_when_its_script_is_killed(store):
    code = """
import hopfeed, os, sys
data = hopfeed.serve(sys.argv[1])
print(data.uri, flush=True)
os._exit(0)
"""
    uri = python(code, store).strip()
    eventually(lambda: cli("health", uri).returncode == 1)
