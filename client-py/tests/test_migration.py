"""A store of format 1, and what the release that wrote it saved. The files never change.

The graph is synthetic. `knows` is undirected with loops, `buys` is coalesced and has a reverse,
`near` has lost its loops, and `tags` has dense ids already.
"""

import json
import shutil
from pathlib import Path

import hopfeed
import numpy as np
import pytest
from support import cli, with_engine

FROZEN = Path(__file__).parent / "frozen/format-1"
OPTIONS = {"batch_size": 4, "shuffle": True, "seed": 5}


def assigned_weights(data):
    data["knows"].double = data["knows"].w[:] * 2
    return hopfeed.NeighborLoader(data, [2, 2], "user", weight_attr={"knows": "double"}, **OPTIONS)


LOADERS = {
    "nodes": lambda data: hopfeed.NeighborLoader(data, [3, 2], "user", **OPTIONS),
    "stored links": lambda data: hopfeed.LinkNeighborLoader(
        data, [2], "knows", edge_label="w", **OPTIONS
    ),
    "given mask": lambda data: hopfeed.LinkNeighborLoader(
        data, [2], ("buys", data["buys"].w[:] > 3), **OPTIONS
    ),
    "assigned weights": assigned_weights,
}


def contents(batches, edge_ids):
    """`edge_ids` names the attribute that has the released ids, where a type has it."""

    def of_edges(edges):
        ids = edges[edge_ids] if edge_ids in edges.keys() else edges.e_id  # noqa: SIM118
        return [edges.edge_index.tolist(), ids.tolist(), edges.w.tolist()]

    return [
        [batch[key].n_id.tolist() for key in batch.node_types]
        + [of_edges(batch[key]) for key in batch.edge_types]
        for batch in batches
    ]


@pytest.fixture(scope="module")
def saved():
    return json.loads((FROZEN / "saved.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    store = shutil.copytree(FROZEN / "store", tmp_path_factory.mktemp("migrated") / "store")
    with pytest.raises(hopfeed.ServerError, match="hopfeed migrate"):
        hopfeed.serve(store)
    assert cli("migrate", store).returncode == 0
    with with_engine(store, format="numpy") as data:
        yield data


def test_edge_index_and_the_columns_are_as_before(data, saved):
    for relation, (edge_index, w) in saved["whole"].items():
        assert data[relation].edge_index[:].tolist() == edge_index
        assert data[relation].w[:].tolist() == w
    assert ["old_id" in data[name] for name in ("knows", "near", "tags")] == [True, True, False]


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_loader_goes_on_with_the_same_nodes_and_edges(data, saved, name):
    loader = LOADERS[name](data)
    loader.load_state_dict(saved[name]["state_dict"])
    batches = list(loader)
    assert contents(batches, "old_id") == saved[name]["rest"]
    for batch in batches:
        for key in batch.edge_types:
            ends = [batch[key[end]].n_id[batch[key].edge_index[end // 2]] for end in (0, 2)]
            assert np.array_equal(data[key].edge_index[:, batch[key].e_id], ends)


def test_a_saved_history_loads(data, saved):
    rows = np.array(saved["history"]["rows"], np.float32)
    with hopfeed.History(data, "kept", 2, node_type="user") as history:
        history.load_state_dict(saved["history"] | {"rows": rows})
        assert np.array_equal(history[:], rows)


def test_a_store_with_dense_ids_opens_as_it_is(saved):
    with with_engine(FROZEN / "dense", format="numpy") as data:
        assert data.edge_index[:].tolist() == saved["dense"]
