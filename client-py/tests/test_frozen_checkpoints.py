"""Checkpoints that the first release wrote still load. The files in `frozen` never change."""

import json
from pathlib import Path

import hopfeed
import numpy as np
import pytest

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
    with hopfeed.serve(path, format="numpy") as data:
        yield data


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_loader_goes_on_with_the_same_batches(data, name):
    saved = json.loads((FROZEN / "loaders.json").read_text())[name]
    loader = LOADERS[name](data)
    loader.load_state_dict(saved["state_dict"])
    assert nodes_of(loader) == saved["nodes_of_the_rest"]


def test_a_saved_history_loads(data):
    with hopfeed.History(data, "from a file", 3) as history:
        history.load(FROZEN / "history.npy")
        assert np.array_equal(history[:], ROWS)


def test_a_historys_state_dict_loads(data):
    state = json.loads((FROZEN / "history.json").read_text())
    with hopfeed.History(data, "from a state", 3) as history:
        history.load_state_dict(state | {"rows": np.array(state["rows"], np.float32)})
        assert np.array_equal(history[:], ROWS)
