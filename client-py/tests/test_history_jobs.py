"""Who shares a table: real processes, by torchrun, by spawning and by hand."""

import signal
import subprocess
import sys
from collections import defaultdict

import hopfeed
import numpy as np
import pytest
from history_support import is_gone, of_another_rank
from hopfeed._loaders import same_data
from sampling_support import once
from support import eventually, python

OPEN = """
import sys, hopfeed, numpy as np
data = hopfeed.connect(sys.argv[1], format="numpy")
"""

RANK = """
import os
import torch.distributed as dist
rank = int(os.environ["RANK"])
# One rank opens it before there is a group, and alone.
early = hopfeed.History(data, "h", 1) if rank == 0 else None
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group("gloo", f"file://{sys.argv[0]}.{attempt}", rank=rank, world_size=2)
history = early or hopfeed.History(data, "h", 1)
history.write([rank], np.full((1, 1), rank + 1))
history.flush()
dist.barrier()
assert history[:3][:, 0].tolist() == [1, 2, 0], history[:3]

# The next fold, which one rank begins while the other still holds the last one's table.
if rank == 0:
    history = hopfeed.History(data, "h", 1)
    history.write([2], [[3]])
    history.flush()
dist.barrier()
history = hopfeed.History(data, "h", 1) if rank == 1 else history
assert history[:3][:, 0].tolist() == [0, 0, 3], history[:3]

# The mistake of a server for each rank.
own = hopfeed.connect(sys.argv[1].split(",")[rank])
first = hopfeed.History(own, "apart", 1) if rank == 0 else None
dist.barrier()
if rank == 1:
    try:
        hopfeed.History(own, "apart", 1)
    except hopfeed.LostTableError as error:
        print(error, history._job.key, flush=True)
dist.barrier()

# Killed workers leave their tables behind, and the next attempt has new ones.
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
dist.destroy_process_group()
"""


@once
def test_torchruns_ranks_share_a_table_with_nobody_else(store, start, tmp_path):
    servers = [start(store), start(store)]
    views = [server.connect() for server in servers]
    own = [hopfeed.History(data, "h", 1) for data in views]
    for history in own:
        history.write([2], np.full((1, 1), 7))
        history.flush()
    (tmp_path / "rank.py").write_text(OPEN + RANK)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [tmp_path / "rank.py", ",".join(server.uri for server in servers)]
    done = subprocess.run(torchrun + meeting + script, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("connect all ranks to the same servers") == 2
    assert all(is_gone(data, done.stdout.split()[-1]) for data in views)
    assert [history[:3][:, 0].tolist() for history in own] == [[0, 0, 7]] * 2


def test_the_ranks_of_a_group_are_held_to_the_same_data(remote, graph, tmp_path, monkeypatch):
    import torch.distributed as dist

    def first_batch_of_rank(view, rank):
        monkeypatch.setattr(same_data, "_used", defaultdict(list))
        return next(iter(hopfeed.NeighborLoader(view, [1], rank=rank, world_size=2)))

    hopfeed.build(graph | {"y": graph["y"] + 1}, tmp_path / "small")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert [first_batch_of_rank(remote, rank).n_id[0] for rank in (0, 1)] == [0, 1]
        with hopfeed.serve(tmp_path / "small") as other:
            # The same rank may go on to other data.
            next(iter(hopfeed.NeighborLoader(other, [1], rank=1, world_size=2)))
            with pytest.raises(hopfeed.GraphChangedError, match=r"another rank.*node/y"):
                first_batch_of_rank(other, 1)
    finally:
        dist.destroy_process_group()


def test_each_process_group_is_a_job(remote, monkeypatch):
    import torch.distributed as dist

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(hopfeed.ArgumentError, match="init_process_group"):
        hopfeed.History(remote, "grouped", 1)
    stores, tables = [dist.HashStore(), dist.HashStore()], []
    for store in (*stores, stores[0]):
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            tables.append(of_another_rank(remote, 1, "grouped", job=None))
        finally:
            dist.destroy_process_group()
    tables[0].write([0], np.ones((1, 1)))
    assert [history[0].item() for history in tables] == [1, 0, 1]


SPAWN = """
import multiprocessing, os

def child(given):
    # It neither flushes nor closes.
    global named
    named = hopfeed.History(data, "h", 1)
    assert not named[:].any()
    named.write([0], np.full((1, 1), 1))
    given.write([1], np.full((1, 1), 2))

if __name__ == "__main__":
    history = hopfeed.History(data, "h", 1)
    history.write([2], [[3]])
    history.flush()
    process = multiprocessing.get_context("spawn").Process(target=child, args=(history,))
    process.start()
    process.join()
    if not os.fork():
        for use in (lambda: history.write([2], np.ones((1, 1))), history.flush, lambda: history[0]):
            try:
                use()
            except hopfeed.ForkError:
                print("refused", flush=True)
        history.close()
        sys.exit()
    os.wait()
    print(history[:3][:, 0].tolist())
"""


def test_a_script_shares_only_what_it_hands_to_a_child_and_a_fork_does_no_harm(
    server, remote, tmp_path
):
    (tmp_path / "script.py").write_text(OPEN + SPAWN)
    with hopfeed.History(remote, "h", 1) as unrelated:
        unrelated.write([2], np.full((1, 1), 7))
        unrelated.flush()
        command = [sys.executable, tmp_path / "script.py", server.uri]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.stdout.splitlines() == ["refused"] * 3 + ["[0.0, 2.0, 3.0]"], done.stderr
        assert unrelated[:3][:, 0].tolist() == [0, 0, 7]


def test_the_variable_names_a_job_and_ranks_without_one_are_refused(server, remote, monkeypatch):
    options = {"rank": 0, "world_size": 2, "batch_size": 8}
    with hopfeed.History(remote, "own", 1) as own, pytest.raises(ValueError, match="HOPFEED_JOB"):
        next(iter(hopfeed.BlockLoader(remote, [1], history=[own], **options)))
    monkeypatch.setenv("HOPFEED_JOB", "by hand")
    with hopfeed.History(remote, "h", 1) as history:
        python(OPEN + "hopfeed.History(data, 'h', 1).write([0], [[5]])", server.uri)
        assert history[0].item() == 5
    assert is_gone(remote, "by hand")


STOPPED = """
history = hopfeed.History(data, "h", 1, job="stopped", lease=0.5)
print(flush=True)
input()
try:
    history[0]
except hopfeed.LostTableError:
    print("lost")
"""


def test_the_table_of_a_silent_job_ends_with_its_lease(server, remote):
    command, pipe = [sys.executable, "-c", OPEN + STOPPED, server.uri], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: is_gone(remote, "stopped"))
        finally:
            job.send_signal(signal.SIGCONT)
        assert job.communicate("\n")[0] == "lost\n"
