"""Graphs for the detectors, and PyGOD's own detectors as their reference."""

from functools import partial
from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from support import Server

pygod = pytest.importorskip("pygod", reason="PyGOD is not installed")

from hopfeed.pygod._served import _in_step_with_pyg  # noqa: E402
from torch_geometric.data import Data  # noqa: E402
from torch_geometric.loader import NeighborLoader  # noqa: E402

NODES = 90


def directed_graph(seed, parallel):
    """It has loops and isolated nodes. Its edges are in a store's order: by target and source."""
    rng = np.random.default_rng(seed)
    cells = rng.integers((NODES - 3) ** 2, size=260)
    # PyGOD sizes its adjacency matrix by the last node that has an edge.
    cells = np.union1d(cells, (NODES - 3) ** 2 - 1)
    cells = cells.repeat(rng.integers(1, 3, len(cells))) if parallel else cells
    edge_index = torch.tensor(np.stack(np.divmod(cells, NODES - 3)[::-1]) + 3)
    x = torch.tensor(rng.standard_normal((NODES, 6), np.float32))
    y = torch.tensor(rng.random(NODES) < 0.2).long()
    return Data(x, edge_index, y=y, other=x[:, :4].square())


GRAPHS = {"simple": directed_graph(0, False), "parallel": directed_graph(1, True)}


def plain_batches(data, fanouts, batch_size):
    """PyG's batches at fan-outs of -1 and 0, where its own loader lacks pyg-lib."""
    edges = data.edge_index.T.tolist()
    for seeds in torch.arange(data.num_nodes).split(batch_size):
        rows, kept, start = {node: row for row, node in enumerate(seeds.tolist())}, [], 0
        for _ in filter(None, fanouts):
            frontier, start = list(rows)[start:], len(rows)
            drawn = [edge for node in frontier for edge in edges if edge[1] == node]
            kept += [[rows.setdefault(end, len(rows)) for end in edge] for edge in drawn]
        n_id = torch.tensor(list(rows))
        columns = {name: data[name][n_id] for name in ("x", "s") if name in data}
        edge_index = torch.tensor(kept, dtype=torch.int64).view(-1, 2).T
        yield Data(edge_index=edge_index, n_id=n_id, batch_size=len(seeds), **columns)


class PlainLoader:
    def __init__(self, data, fanouts, batch_size):
        self._arguments = (data, fanouts, batch_size)

    def __iter__(self):
        return _in_step_with_pyg(plain_batches(*self._arguments))


@pytest.fixture
def stock(monkeypatch):
    """PyGOD's detectors, with their own loader where pyg-lib is installed."""
    if not find_spec("pyg_lib"):
        monkeypatch.setattr(pygod.detector.base, "NeighborLoader", PlainLoader)
    return pygod.detector


def keep_edge_order(monkeypatch):
    """PyG's own sort is unstable, so its loader would give the same nodes in other rows."""
    if find_spec("pyg_lib"):
        loader = partial(NeighborLoader, is_sorted=True)
        monkeypatch.setattr(pygod.detector.base, "NeighborLoader", loader)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Connects to one of `GRAPHS`."""
    folder = tmp_path_factory.mktemp("outliers")
    for name, graph in GRAPHS.items():
        hopfeed.build(graph, folder / name, partitions=2)
    with Server(*(folder / name for name in GRAPHS)) as server:
        yield lambda name="simple", format="pyg": server.view(graph=name, format=format)
