"""Loaders in real processes: under torchrun and under `torch.multiprocessing.spawn`."""

import re
import subprocess
import sys
from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from support import ROOT, check_batch, contents, needs_pyg


def rank_loader(data, rank):
    options = {"batch_size": 32, "shuffle": True, "rank": rank, "world_size": 2}
    return hopfeed.NeighborLoader(data, [3, 2], data.train_mask, **options)


def second_epoch(loader):
    loader.set_epoch(1)
    return list(loader)


def child(rank, uri, view, loaders, folder):
    # Scripts often seed each rank differently, and the ranks must still agree on the shuffle.
    torch.manual_seed(rank)
    connected = hopfeed.connect(uri, format="torch")
    ways = [rank_loader(connected, rank), rank_loader(view, rank), loaders[rank]]
    torch.save([second_epoch(loader) for loader in ways], folder / f"{rank}.pt")


def test_spawned_ranks_make_loaders_or_are_given_them(server, data, graph, tmp_path):
    loaders = [rank_loader(data, rank) for rank in range(2)]
    # They are sent with calls in flight.
    running = [iter(loader) for loader in loaders]
    for each in running:
        next(each)
    torch.multiprocessing.spawn(child, (server.uri, data, loaders, tmp_path), nprocs=2)

    seeds = []
    for rank in range(2):
        ways = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        assert list(map(contents, ways)) == [contents(second_epoch(loaders[rank]))] * 3
        for batch in ways[0]:
            check_batch(graph, batch)
            seeds += batch.n_id[: batch.batch_size][~batch.padding].tolist()
    assert sorted(seeds) == np.flatnonzero(graph["train_mask"]).tolist()


@needs_pyg
@pytest.mark.skipif(
    bool(find_spec("pyg_lib")), reason="slow, and needs no peer: `make test` runs it"
)
def test_torchrun_trains_on_an_uneven_number_of_seeds(tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    # Only a node's neighbours tell its class. 65 seeds leave one for the last step of two ranks,
    # so that the step before has to share its seeds.
    targets = np.repeat(np.arange(100), 5)
    sources = 100 + 2 * rng.integers(0, 50, 500) + y[targets]
    graph = {
        "edge_index": np.stack([sources, targets]),
        "x": np.eye(2, dtype=np.float32)[y] * (np.arange(200) >= 100)[:, None],
        "y": y,
        "train_mask": np.arange(200) < 65,
        "test_mask": (np.arange(200) >= 67) & (np.arange(200) < 100),
    }
    hopfeed.build(graph, tmp_path / "store")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [ROOT / "client-py/examples/train_ddp.py", tmp_path / "store", "--batch-size=8"]
    done = subprocess.run(torchrun + meeting + script, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"epoch \d: loss \d\.\d+ over (\d+) seeds", done.stdout) == ["65"] * 3
    assert "test accuracy: 1.000 over 33 seeds" in done.stdout
