"""An append or a compaction is killed by a signal, or fills a real disk.

The Rust suite stops them at each of their steps, but through a hook.
"""

import shutil
import signal
import subprocess

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bucket_support import once_for_both_backends, succeeds
from support import BINARY, contents, eventually

pytestmark = once_for_both_backends

NODES = 20_000
OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")
COMMANDS = {"append": ("--edges=new.parquet", "--name=day"), "compact": ("--keep=1",)}


@pytest.fixture(autouse=True)
def old_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ends = np.random.default_rng(0).integers(0, NODES, (3, 2, 100_000))
    hopfeed.build({"edge_index": ends[0], "x": np.ones((NODES, 1), "float32")}, "old")
    hopfeed.append("old", {"edges": {"src": ends[1, 0], "dst": ends[1, 1]}})
    pq.write_table(pa.table({"src": ends[2, 0], "dst": ends[2, 1]}), "new.parquet")


def held(store):
    succeeds("verify", store)
    with hopfeed.open(store, format="numpy", threads=1) as data:
        batch = hopfeed.NeighborLoader(data, [-1], seed=0).sample(np.arange(0, NODES, 100))
        return data.version, data.num_edges, contents([batch])


def old_and_new(command):
    succeeds(command, shutil.copytree("old", "whole"), *COMMANDS[command])
    return held("old"), held("whole")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_killed_change_leaves_one_whole_version_and_can_be_repeated(command, tmp_path):
    old, new = old_and_new(command)

    def is_killed_after(changes):
        store = shutil.copytree("old", tmp_path / "g")
        seen = [set(store.iterdir())]
        with subprocess.Popen([BINARY, command, store, *COMMANDS[command]]) as process:
            while process.poll() is None and len(seen) <= changes:
                if (files := set(store.iterdir())) != seen[-1]:
                    seen.append(files)
            process.kill()
        assert held(store) in (old, new)
        succeeds(command, store, *COMMANDS[command])
        assert held(store) == new
        shutil.rmtree(store)
        return process.returncode == -signal.SIGKILL

    # On a busy machine, the command may end before the signal comes.
    eventually(lambda: sum(map(is_killed_after, range(1, 6))))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_leaves_the_old_version(command, tmp_path):
    (tmp_path / "disk").mkdir()
    trial = (*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", "disk")
    if not shutil.which("unshare") or subprocess.run(trial).returncode:
        pytest.skip("this user cannot mount a small disk in a namespace")
    old, new = old_and_new(command)
    used = sum(-(-file.stat().st_size // 4096) * 4096 for file in (tmp_path / "old").iterdir())
    # The disk is gone with the namespace, so the store is copied back.
    script = """mount -t tmpfs -o size=$1 none disk && cp -r old disk/g && shift &&
        { "$@"; ended=$?; cp -r disk/g after; exit $ended; }"""
    for room in (0, 16 << 10, 256 << 10, 64 << 20):
        change = (BINARY, command, "disk/g", "--skip-disk-check", *COMMANDS[command])
        arguments = (*OWN_MOUNTS, "sh", "-c", script, "sh", str(used + room), *change)
        done = subprocess.run(arguments, capture_output=True, text=True)
        if room < 1 << 20:
            assert done.returncode == 1
            assert "No space left" in done.stderr
        assert held("after") == (old if done.returncode else new), done.stderr
        shutil.rmtree("after")
    assert done.returncode == 0
