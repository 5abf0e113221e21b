"""Graphs with columns of every float dtype, and batches as plain bytes."""

from collections.abc import Mapping

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import CITES, EDGE_COUNTS, NODE_COUNTS, PRINTS, SOURCE, build
from support import Server, random_graph

QUANTIZED = ["float16", "bfloat16", "int8", "int4"]
GRAPH = {name: torch.from_numpy(each) for name, each in random_graph(width=37).items()}
# Rows of very different sizes, down to those that float16 has only as subnormals, and zero.
GRAPH["x"] *= torch.logspace(-7, 3, 500)[:, None]
GRAPH["x"][::50] = 0
GRAPH["edge_attr"] = GRAPH["edge_attr"].float().repeat(1, 4)
GRAPH |= {
    "double": GRAPH["x"].double() / 3,
    "half": GRAPH["x"].half(),
    "brain": GRAPH["x"].bfloat16(),
    "cube": GRAPH["x"][:, :24].reshape(-1, 2, 3, 4).contiguous(),
    "flags": GRAPH["x"].repeat(1, 2) > 0,
}
FLOATS = ["x", "double", "half", "brain", "cube", "edge_attr"]
TYPED = SOURCE | {
    key: SOURCE[key] | {"x": np.tile(SOURCE[key]["x"], 5)} for key in NODE_COUNTS if key != "venue"
}
# Venues have no features to aggregate.
NO_VENUES = dict.fromkeys(EDGE_COUNTS, (3, 2)) | {PRINTS: (0, 0)}
LOADERS = {
    "nodes": ("plain", hopfeed.NeighborLoader, {"input_nodes": range(40)}),
    "disjoint": ("plain", hopfeed.NeighborLoader, {"input_nodes": [1, 1, 2], "disjoint": True}),
    "links": (
        "plain",
        hopfeed.LinkNeighborLoader,
        {"edge_label_index": GRAPH["edge_index"][:, :40], "neg_sampling": "binary"},
    ),
    "blocks": ("plain", hopfeed.BlockLoader, {"input_nodes": range(40), "method": "labor"}),
    "typed nodes": ("typed", hopfeed.NeighborLoader, {"input_nodes": "paper"}),
    "typed blocks": ("typed", hopfeed.BlockLoader, {"input_nodes": {"tag": [0], "paper": [1]}}),
    "typed link blocks": ("typed", hopfeed.LinkBlockLoader, {"edge_label_index": CITES}),
}


@pytest.fixture(scope="session")
def transfer_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transfer")
    hopfeed.build(GRAPH, folder / "plain", partitions=2)
    return folder / "plain", build(TYPED, folder / "typed")


@pytest.fixture(scope="session")
def transfer_server(transfer_stores):
    with Server(*transfer_stores, "--chunk-bytes=2000") as server:
        yield server


@pytest.fixture
def connect(transfer_server):
    return lambda graph="plain", format="torch": transfer_server.view(graph=graph, format=format)


def loader(data, kind="nodes", **options):
    graph, make, own = LOADERS[kind]
    fanouts = NO_VENUES if graph == "typed" and options.get("aggregate") else [3, 2]
    return make(data, fanouts, **{"batch_size": 24, "shuffle": True, "seed": 1} | own | options)


def quantized(rows, dtype):
    """What arrives of these rows, worked out apart from the server and the loader.

    For int4 they must be the whole column.
    """
    if dtype == "int4":
        return _in_int4(rows.float().flatten(1)).to(rows.dtype).view(rows.shape)
    if rows.element_size() <= getattr(torch, dtype).itemsize:
        return rows
    if dtype != "int8":
        return rows.float().to(getattr(torch, dtype)).to(rows.dtype)
    flat = rows.float().flatten(1)
    scales = flat.abs().amax(1, keepdim=True) / 127
    steps = (flat / scales).nan_to_num().round().to(torch.int8)
    return (steps * scales).to(rows.dtype).view(rows.shape)


def _in_int4(rows):
    least, most = rows.aminmax(dim=0)
    steps = (most - least) / 15
    of_zero = (-least / steps + 0.5).floor()
    lowest = torch.where((of_zero >= 0) & (of_zero <= 15), 0 - of_zero * steps, least)
    ends, scales = torch.stack([lowest, 15 * steps + lowest])[:, None], torch.ones(len(rows), 1)
    if (ends[0] <= 0).all() and (ends[1] >= 0).all():
        shares = rows * torch.where(ends != 0, 1 / ends, 0)
        scales = shares.amax((0, 2))[:, None].clamp(0, 1) + 0
    factors = torch.where(scales > 0, 1 / scales, 0)
    codes = ((rows * factors - lowest) * (1 / steps)).nan_to_num().clamp(0, 15).round()
    return (codes * steps + lowest) * scales


def aggregated(batch, count, reduction):
    """For an ordinary batch's first `count` nodes: its rows, added in the order of its edges."""
    sources, targets = batch.edge_index.numpy()
    sums = np.zeros((count, batch.x.shape[1]), np.float32)
    np.add.at(sums, targets, batch.x.numpy()[sources])
    if reduction == "mean":
        sums /= np.bincount(targets, minlength=count).clip(1).astype(np.float32)[:, None]
    return torch.from_numpy(sums)


def bits(value):
    """Anything that a loader yields, as plain values."""
    if isinstance(value, torch.Tensor):
        flat = value.cpu().contiguous().reshape(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return str(value.dtype).removeprefix("torch."), tuple(value.shape), data
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, hopfeed.Block):
        return bits([value.edge_index_dict, value.srcdata, value.dstdata, value.edata])
    if isinstance(value, hopfeed.PairGraph):
        return bits([value.edge_index_dict, value.ndata, value.edata])
    if isinstance(value, hopfeed.Batch | hopfeed.HeteroBatch):
        return bits(vars(value))
    if hasattr(value, "to_dict"):
        return bits(value.to_dict())
    return value if isinstance(value, int | str | None) else [bits(each) for each in value]


def unpacked(value):
    """What a batch, a block or a graph of pairs holds. Any other value stays as it is."""
    if isinstance(value, hopfeed.Block):
        value = [value.edge_index_dict, value.srcdata, value.dstdata, value.edata]
    elif isinstance(value, hopfeed.PairGraph):
        value = [value.edge_index_dict, value.ndata, value.edata]
    elif isinstance(value, hopfeed.Batch | hopfeed.HeteroBatch):
        value = vars(value)
    return value
