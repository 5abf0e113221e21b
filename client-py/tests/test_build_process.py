"""A build as a process: its memory, its terminal, its death, and the servers beside it."""

import os
import pty
import resource
import signal
import subprocess
import termios

import hopfeed
import numpy as np
import psutil
import pytest
from hopfeed._program.binary import find_binary
from support import cli, eventually, unnumbered

NODES, EDGES = 600_000, 6_000_000
FLAGS = ["--edges=edges.npy", "--nodes=ids.npy", "--node-column=x=x.npy", "--edge-column=w=w.npy"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """220 MB with sparse ids, in which one node has half of the edges, and their manifest."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    ids = rng.permutation(NODES) * 1_000_003
    edges = rng.integers(NODES, size=(2, EDGES))
    edges[1, ::2] = 7
    arrays = {"ids": ids, "edges": ids[edges], "w": rng.random(EDGES)}
    for name, array in (arrays | {"x": rng.random((NODES, 32), np.float32)}).items():
        np.save(folder / f"{name}.npy", array)
    assert cli("build", "whole", *FLAGS, cwd=folder).returncode == 0
    return folder, (folder / "whole/manifest.json").read_text()


def start(inputs, store, *flags, **options):
    command = [os.path.abspath(find_binary()), "build", store, *FLAGS, *flags]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=inputs[0], **quiet | options)


def assert_finishes(inputs, store, *flags):
    done = cli("build", store, *FLAGS, *flags, cwd=inputs[0])
    assert done.returncode == 0, done.stderr
    assert unnumbered((store / "manifest.json").read_text()) == unnumbered(inputs[1])
    assert cli("verify", store).returncode == 0
    return done.stderr


@pytest.mark.skipif(not psutil.LINUX, reason="reads the heap's size from /proc")
def test_the_heap_stays_within_the_budget_around_a_hub(inputs, tmp_path):
    peak = 0
    with start(inputs, tmp_path / "g", "--memory=64MB", "--threads=2") as process:
        while process.poll() is None:
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - memory.shared)
    assert 10e6 < peak < 1.25 * 64e6
    assert (tmp_path / "g/manifest.json").read_text() == inputs[1]


@pytest.mark.parametrize("scratch_file", ["ids0-ask*", "edges0-0-*", "edges0-starts*"])
def test_a_killed_build_goes_on(inputs, tmp_path, scratch_file):
    store = tmp_path / "g"
    with start(inputs, store) as process:
        eventually(lambda: any(store.glob(f"partial.hop/scratch/{scratch_file}")))
        process.kill()
    assert "not a store" in cli("info", store).stderr
    assert "going on" in assert_finishes(inputs, store)


def test_a_write_that_the_system_refuses_leaves_the_old_store(inputs, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000_000, 50_000_000))

    store = tmp_path / "g"
    hopfeed.build({"edge_index": np.array([[0], [1]])}, store)
    before = sorted(os.listdir(store))
    options = {"preexec_fn": limit_file_size, "stderr": subprocess.PIPE}
    assert b"cannot write" in start(inputs, store, "--overwrite", **options).communicate()[1]
    assert (sorted(os.listdir(store)), cli("verify", store).returncode) == (before, 0)
    assert_finishes(inputs, store, "--overwrite")


def test_a_terminal_gets_bars_with_rates(inputs, tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown = b""
    with start(inputs, tmp_path / "g", stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        while b"wrote" not in shown and b"error" not in shown:
            shown += os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert "█" in shown.decode(errors="replace")
    assert b" edges/s" in shown


def test_a_running_epoch_does_not_notice_added_or_replaced_columns(graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hopfeed.build(graph, "g", partitions=2)
    x = np.asarray(graph["x"])
    np.save("new.npy", -x)
    with hopfeed.serve("g", format="numpy") as data:
        loader = hopfeed.NeighborLoader(data, [3], batch_size=50, shuffle=True, prefetch=1)
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        assert cli("add", "g", "--node-column=emb=new.npy").returncode == 0
        with hopfeed.serve("g", format="numpy") as restarted:
            resumed = hopfeed.NeighborLoader(restarted, [3], batch_size=50, shuffle=True)
            resumed.load_state_dict(state)
            batch = next(iter(resumed))
        assert np.array_equal(batch.n_id, next(batches).n_id)
        assert np.array_equal(batch.emb, -batch.x)

        assert cli("add", "g", "--node-column=x=new.npy", "--overwrite").returncode == 0
        assert {np.array_equal(batch.x, x[batch.n_id]) for batch in batches} == {True}
