"""Graphs for the tests of `hopfeed.infer`, and the whole-graph forward pass that it must equal."""

from contextlib import contextmanager

import hopfeed
import numpy as np
import pytest
import torch
from support import Server

NODES, WIDTH = 300, 6
# Several batches, of which the hub's is over the bound.
SMALL_BATCHES = {"batch_size": 130, "batch_edges": 500}


def awkward_graph():
    """Directed, with isolated nodes, a hub, parallel edges and loops, some of them doubled."""
    rng = np.random.default_rng(1)
    hub = np.stack([rng.integers(0, NODES - 20, 600), np.full(600, 7)])
    loops = np.tile([1, 2, 2, 7, 7, 9, NODES - 1], (2, 1))
    edges = np.concatenate([rng.integers(0, NODES - 20, (2, 900)), hub, loops], axis=1)
    edges = rng.permutation(np.concatenate([edges, edges[:, :40]], axis=1), axis=1)
    count = edges.shape[1]
    return {
        "edge_index": edges,
        "x": rng.standard_normal((NODES, WIDTH), np.float32),
        "half_x": rng.standard_normal((NODES, WIDTH)).astype(np.float16),
        "double_x": rng.standard_normal((NODES, WIDTH)),
        "kind": rng.integers(0, 4, NODES),
        "test_mask": rng.random(NODES) < 0.3,
        "weight": rng.random(count, np.float32) + 0.1,
        "traits": rng.standard_normal((count, 3), np.float32),
        "relation": rng.integers(0, 3, count),
        "is_kept": rng.random(count) < 0.6,
    }


GRAPH = {name: torch.from_numpy(array) for name, array in awkward_graph().items()}


@pytest.fixture(scope="module", name="awkward")
def awkward_store(tmp_path_factory):
    path = tmp_path_factory.mktemp("inference") / "awkward"
    hopfeed.build(awkward_graph(), path, partitions=3)
    return path


@pytest.fixture(scope="module")
def awkward_server(awkward):
    with Server(awkward) as server:
        yield server


@pytest.fixture(name="data")
def awkward_data(awkward_server):
    with awkward_server.view(format="pyg") as data:
        yield data


def as_trained(make):
    """Seeded, with no bias left at zero and no running statistic at its start."""
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor)
    return model


def whole(model, *args, **kwargs):
    with torch.no_grad():
        return model.eval()(*args, **kwargs)


def assert_same(found, expected, tolerance=1e-5):
    """Within this share of the row's largest value, so that the hub's row excuses no other."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found, expected = (each.double().reshape(len(each), -1) for each in (found, expected))
    scale = expected.abs().amax(dim=1, keepdim=True) + expected.abs().median()
    assert ((found - expected).abs() <= tolerance * scale).all(), (found - expected).abs().max()


@contextmanager
def recorded_requests(monkeypatch):
    """Yields the list of the samples that are asked for. They still go to the engine."""
    asked, typed = [], hopfeed._core.Request

    def recording(request):
        asked.extend([request["sample"]] if "sample" in request else [])
        return typed(request)

    with monkeypatch.context() as patch:
        patch.setattr(hopfeed._core, "Request", recording)
        yield asked
