"""Graphs for the tests of `aggregate`, and the four loaders behind one call."""

import hopfeed
import numpy as np
import pytest
from sampling_support import EDGE, EDGES, MARKET, NODE, NODES, RATES
from support import Server, build_types

DTYPES = ["float16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]


def _with_rows(nodes, width, dtype="float32"):
    """The widths leave a remainder after the server's vector loops."""
    values = np.random.default_rng(width).standard_normal((nodes["count"], width))
    if dtype == "bool":
        values = values > 0
    elif np.dtype(dtype).kind != "f":
        # Wide enough that sums overflow the type, and that float32 has to round.
        limits = np.iinfo(dtype)
        values = np.random.default_rng(0).integers(limits.min, limits.max, values.shape)
    return nodes | {"x": values.astype(dtype)}


_users_and_items = {"user": _with_rows(MARKET["user"], 19), "item": _with_rows(MARKET["item"], 11)}
GRAPHS = {
    "plain": {NODE: _with_rows(NODES, 37), EDGE: EDGES},
    "typed": MARKET | _users_and_items | {"shop": _with_rows(MARKET["shop"], 3)},
    "bare_shops": MARKET | _users_and_items,
    # 0 <- 1 is there twice, 2 has a loop, and 3 has no in-edges.
    "tiny": {
        NODE: {"count": 4, "x": np.array([[1], [10], [100], [1000]], np.float32)},
        EDGE: {"edge_index": [[1, 1, 2, 3, 2], [0, 0, 0, 1, 2]]},
    },
    **{dtype: {NODE: _with_rows(NODES, 37, dtype), EDGE: EDGES} for dtype in DTYPES},
}


# A module that imports this has `graphs(name, format)`.
@pytest.fixture(scope="module", name="graphs")
def aggregate_graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aggregate")
    stores = [build_types(source, folder / name) for name, source in GRAPHS.items()]
    # Small chunks split an aggregate over many messages.
    with Server(*stores, "--chunk-bytes=1000") as server:
        yield lambda name, format="numpy": server.view(graph=name, format=format)


def make_loader(data, kind, fanouts, **options):
    """`fanouts` are the seeds' first. Seeds repeat within a batch, and the last batch is short."""
    is_typed = len(data.node_types) > 1
    seeds = np.array([3, 7, 3, 0, 12, 19, 5, 5, 5, 16, 9])
    if "link" in kind:
        seeds = np.stack([seeds, seeds[::-1]])
    if is_typed:
        seeds = (RATES if "link" in kind else "item", seeds)
    if "time_attr" in options:
        options["edge_label_time" if "link" in kind else "input_time"] = np.arange(11) * 40 + 200
        options["reverse_edge_types"] = {"sells": None} if is_typed else None
    if "block" in kind:
        is_by_type = isinstance(fanouts, dict)
        fanouts = {k: v[::-1] for k, v in fanouts.items()} if is_by_type else fanouts[::-1]
    loader = {
        "node": hopfeed.NeighborLoader,
        "link": hopfeed.LinkNeighborLoader,
        "block": hopfeed.BlockLoader,
        "link_block": hopfeed.LinkBlockLoader,
    }[kind]
    return loader(data, fanouts, seeds, batch_size=4, seed=5, **options)


def both_ways(data, kind, fanouts, aggregate="mean", **options):
    """Pairs of an ordinary batch and the same with `aggregate`."""
    ordinary = make_loader(data, kind, fanouts, **options)
    reduced = make_loader(data, kind, fanouts, aggregate=aggregate, **options)
    return list(zip(ordinary, reduced, strict=True))
