"""Small graphs with loops, parallel edges and reverses, for the tests of `hopfeed.transforms`."""

import numpy as np
import pytest
import torch
from sampling_support import EDGE, FOLLOWS, NODE, RATED, RATES, SELLS, SOLD, plain
from support import Server, build_types


def _edges(rng, sources, targets, count, are_distinct=True):
    cells = rng.choice(sources * targets, count, replace=not are_distinct)
    return {
        "edge_index": np.stack(np.divmod(cells, targets)),
        # Sums of these are exact in any order.
        "edge_weight": rng.integers(1, 9, count).astype(np.float32) / 4,
        "edge_attr": rng.integers(0, 50, (count, 2)),
    }


def _nodes(rng, count):
    return {"count": count, "x": rng.standard_normal((count, 3), np.float32)}


def _sources():
    rng = np.random.default_rng(0)
    nodes, simple = _nodes(rng, 30), _edges(rng, 30, 30, 200)
    half = simple["edge_index"][:, simple["edge_index"][0] < simple["edge_index"][1]]
    both = np.hstack([half, half[::-1], [[3, 7], [3, 7]]])
    rates = _edges(rng, 30, 20, 120) | {"edge_label": rng.integers(0, 5, 120)}
    sells = _edges(rng, 5, 20, 40)
    market = {
        "user": nodes,
        "item": _nodes(rng, 20),
        "shop": _nodes(rng, 5),
        RATES: rates,
        FOLLOWS: _edges(rng, 30, 30, 150),
        SELLS: sells,
    }
    return {
        # The last nodes have no edge.
        "multi": {NODE: nodes, EDGE: _edges(rng, 26, 26, 300, are_distinct=False)},
        "simple": {NODE: nodes, EDGE: simple},
        "symmetric": {NODE: nodes, EDGE: {"edge_index": rng.permutation(both, axis=1)}},
        "market": market,
        "mirrored": market
        | {RATES: rates | {"reverse": True}, SOLD: {"edge_index": sells["edge_index"][::-1, ::-1]}},
        "misnamed": market | {RATED: {"edge_index": rates["edge_index"][::-1, :50]}},
        "agreeing": plain(5, [[0, 1, 2, 3], [1, 0, 3, 3]], at=[5, 5, 7, 9], time="at"),
        "differing": plain(4, [[0, 1, 2], [1, 0, 3]], at=[5, 6, 7], time="at"),
        # Of its 12 pairs, 8 have 5 edges each.
        "dense": plain(4, np.tile([[0, 0, 0, 1, 1, 2, 3, 3], [1, 2, 3, 0, 2, 3, 0, 1]], 5)),
    }


SOURCES = _sources()


@pytest.fixture(scope="session")
def transform_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transforms")
    return {name: build_types(source, folder / name) for name, source in SOURCES.items()}


@pytest.fixture(scope="session")
def transform_server(transform_stores):
    with Server(*transform_stores.values()) as server:
        yield server


@pytest.fixture(name="served")
def served_view(transform_server):
    def served(name, format="torch", **options):
        return transform_server.view(graph=name, format=format, **options)

    return served


def in_memory(name):
    """As PyG's graph."""
    from torch_geometric.data import Data, HeteroData

    types = {
        key: {own: torch.tensor(each) for own, each in values.items() if own != "count"}
        for key, values in SOURCES[name].items()
    }
    return Data(**types[NODE], **types[EDGE]) if NODE in types else HeteroData(types)


def attributes(data):
    """Of a view or of PyG's graph, by type."""
    return {
        store._key: {name: (str(each.dtype), each.tolist()) for name, each in store.items()}
        for store in data.stores
    }


def check_batches(data, batches):
    """Each edge of a batch is the view's edge of that id, with its rows."""
    count = 0
    for batch in batches:
        for key in data.edge_types:
            is_plain = data._graph.is_plain
            sources, edges, targets = (
                batch if is_plain else batch[k] for k in (key[0], key, key[2])
            )
            ends = torch.stack(
                [sources.n_id[edges.edge_index[0]], targets.n_id[edges.edge_index[1]]]
            )
            assert torch.equal(ends, data[key].edge_index[:][:, edges.e_id])
            for name in filter(data[key].is_edge_attr, data[key].keys()):
                assert torch.equal(edges[name], data[key][name][:][edges.e_id])
            count += len(edges.e_id)
    assert count
