"""Checkpoints that the first release wrote still load. The files in `frozen` never change."""

import json
from pathlib import Path

import hopfeed
import numpy as np
import pytest
from support import with_engine

FROZEN = Path(__file__).parent / "frozen"
NODES, EDGES = np.arange(30), np.arange(240)
GRAPH = {
    "edge_index": np.stack([EDGES**2 % 29, EDGES * 7 % 30]),
    "x": np.stack([NODES, -NODES], 1).astype(np.float32),
    "train_mask": NODES % 3 > 0,
    "strength": (1 + EDGES % 5).astype(np.float32),
}
ROWS = np.arange(90, dtype=np.float32).reshape(30, 3) / 4
OPTIONS = {"batch_size": 4, "shuffle": True}
LOADERS = {
    "nodes": lambda data: hopfeed.NeighborLoader(
        data, [2, 2], data.train_mask, weight_attr="strength", **OPTIONS
    ),
    "links": lambda data: hopfeed.LinkNeighborLoader(
        data, [2], GRAPH["edge_index"][:, :14], neg_sampling="binary", exclude="self", **OPTIONS
    ),
    "blocks": lambda data: hopfeed.BlockLoader(data, [1, 3], NODES[:18], method="labor", **OPTIONS),
}


def nodes_of(batches):
    return [(each[0] if isinstance(each, tuple) else each.n_id).tolist() for each in batches]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("frozen") / "graph"
    hopfeed.build(GRAPH, path)
    with with_engine(path, format="numpy") as data:
        yield data


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_loader_goes_on_with_the_same_batches(data, name):
    saved = json.loads((FROZEN / "loaders.json").read_text())[name]
    loader = LOADERS[name](data)
    loader.load_state_dict(saved["state_dict"])
    assert nodes_of(loader) == saved["nodes_of_the_rest"]


RANKS = {
    "one seed is left": {"input_nodes": NODES[:13], "batch_size": 2, "shuffle": True},
    "some are left": {"input_nodes": NODES[:16], "batch_size": 2, "shuffle": True},
    "not padded": {"input_nodes": NODES[:13], "batch_size": 2, "shuffle": True, "pad": False},
    "batches": {"batch_sampler": [[0, 1], [2, 3], [4, 5], [6, 7, 8], [9, 10], [11, 12], [13]]},
}


@pytest.mark.parametrize("name", RANKS)
def test_saved_ranks_go_on_with_the_seeds_that_were_left(data, name):
    for saved in json.loads((FROZEN / "ranks.json").read_text())[name]:
        loaders = [
            hopfeed.NeighborLoader(data, [1], rank=rank, world_size=3, **RANKS[name])
            for rank in range(3)
        ]
        loaders[0].load_state_dict(saved["state_dict"])
        for loader in loaders:
            loader.load_state_dict(loaders[0].state_dict())
        shares = [list(loader) for loader in loaders]
        assert {len(each) for each in shares} == {3 - saved["state_dict"]["batch"]}
        seeds = [seed for each in shares for b in each for seed in b.input_id[~b.padding]]
        assert sorted(seeds) == saved["seeds_left"]


def test_a_saved_history_loads(data):
    with hopfeed.History(data, "from a file", 3) as history:
        history.load(FROZEN / "history.npy")
        assert np.array_equal(history[:], ROWS)


def test_a_historys_state_dict_loads(data):
    state = json.loads((FROZEN / "history.json").read_text())
    with hopfeed.History(data, "from a state", 3) as history:
        history.load_state_dict(state | {"rows": np.array(state["rows"], np.float32)})
        assert np.array_equal(history[:], ROWS)
