"""Seeds and fan-outs in each other's place, as DGL's `DataLoader` has them."""

import numpy as np
import pytest
import torch
from hopfeed import (
    ArgumentError,
    BlockLoader,
    DGLGraph,
    LinkBlockLoader,
    LinkNeighborLoader,
    NeighborLoader,
)
from sampling_support import EDGE, RATES

LOADERS = [BlockLoader, LinkBlockLoader, NeighborLoader, LinkNeighborLoader]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("fanouts", [[10, 10], (5,), [-1, -1], [{EDGE: 2}, {EDGE: 3}]], ids=str)
def test_seeds_before_fanouts_are_refused(view, kind, fanouts):
    data = view("random", "torch")
    for seeds in (
        torch.arange(40),
        torch.tensor([7, 3]),
        np.array([7]),
        range(3),
        list(range(30)),
        [0, 1, 2],
        [9, 4, 6, 1, 2],
        data.chosen,
        torch.arange(40) < 3,
        torch.tensor([[0, 1], [2, 3]]),
        {"node": torch.arange(3)},
        {EDGE: torch.arange(3)},
        (EDGE, None),
        "node",
        None,
    ):
        with pytest.raises(ArgumentError, match=rf"the order is {kind.__name__}\(data, "):
            kind(DGLGraph(data), seeds, fanouts)


def test_seeds_without_fanouts_are_refused(view):
    data = view("market")
    for others in ([], [object()], [torch.tensor([10, 10])]):
        with pytest.raises(ArgumentError, match="looks like seeds"):
            LinkBlockLoader(data, {RATES: np.arange(100)}, *others)


def test_unusual_fanouts_are_taken(view):
    data, seeds = view("random"), [3, 4]
    for loader, hops in [
        (BlockLoader(data, [1] * 20, seeds), 20),
        (BlockLoader(data, [2, 3, 4, 5], [3]), 4),
        (BlockLoader(data, np.array([2, 3]), np.array(seeds)), 2),
        (BlockLoader(data, np.array([2, 3]), input_nodes=seeds), 2),
        (BlockLoader(data, np.array([-1, 3]), seeds), 2),
        (BlockLoader(data, fanouts=range(1, 11), input_nodes=seeds), 10),
    ]:
        _, outputs, blocks = next(iter(loader))
        assert (outputs.tolist(), len(blocks)) == ([3], hops)
