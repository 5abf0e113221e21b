"""Stores in which an edge's place in `edge_index` is not its id."""

import numpy as np
import pytest
import torch
from hopfeed import LinkNeighborLoader, NeighborLoader
from sampling_support import EDGES, assert_refused, epoch, once

pytestmark = once


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("graph", ["undirected", "looped", "gaps", "looped_gaps"])
def test_values_with_a_row_for_each_edge_are_matched_to_their_ids(view, graph, format):
    data = view(graph, format)
    assert data.num_edges % 200, "the graph needs loops"
    data.kept, data.doubled, data.names = ~data.test, data.w * 2, list(map(str, data.at.tolist()))

    def batches(links, mask, weight):
        options = {"edge_mask": mask, "weight_attr": weight, "batch_size": 200, "seed": 1}
        return epoch(LinkNeighborLoader(data, [2], links, **options))

    expected = batches("test", "train", "w")
    assert batches(~data.train, ~data.test, data.w[:]) == expected
    assert batches("test", "kept", "w") == expected
    [batch] = NeighborLoader(data, [-1], batch_size=40)
    assert np.array_equal(batch.kept, batch.train)
    assert np.array_equal(batch.doubled, batch.w * 2)
    assert batch.names == list(map(str, batch.at.tolist()))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("undirected", "differs between them"),
        ("looped", "differs between them"),
        ("looped_gaps", "differs between them"),
        ("merged", "for each edge or for each id"),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(view, graph, cause):
    data = view(graph)
    lopsided = data.edge_index[0] < data.edge_index[1]
    assert_refused(lambda: NeighborLoader(data, [1], edge_mask=lopsided), ValueError, cause)
    assert_refused(lambda: setattr(data, "kept", lopsided), ValueError, cause)


def test_a_parameter_is_never_replaced_by_a_copy(view):
    data = view("gaps")
    weights = torch.nn.Parameter(torch.ones(data.num_edges))
    assert_refused(lambda: setattr(data, "learned", weights), ValueError, "200 edge ids")


OF_BOTH = [
    "data.train.nonzero()",
    "data.at.argsort()",
    "data.at.argmax()",
    "data.edge_index.argmin(1)",
    "np.where(data.train)",
    "np.flatnonzero(data.train)",
    "np.argwhere(data.train)",
    "np.argpartition(data.at, 3)",
]
OF_TORCH = [
    "torch.where(data.train)",
    "torch.nonzero(input=data.train)",
    "torch.sort(data.at)",
    "data.at.topk(3)",
    "data.at.max(dim=0)",
]


@pytest.mark.parametrize(
    ("format", "code"),
    [("numpy", code) for code in OF_BOTH] + [("torch", code) for code in OF_BOTH + OF_TORCH],
)
def test_positions_that_would_be_taken_for_ids_are_refused(view, format, code):
    def run(graph):
        return eval(code, {"np": np, "torch": torch, "data": view(graph, format)})

    run("random")
    assert_refused(lambda: run("gaps"), ValueError, "would give positions.*boolean mask")


@pytest.mark.parametrize(("format", "library"), [("numpy", np), ("torch", torch)])
def test_what_gives_no_positions_of_edges_works_despite_gaps(view, format, library):
    data = view("gaps", format)
    sources, targets = EDGES["edge_index"]
    kept = {name: each[..., sources != targets] for name, each in EDGES.items()}
    assert data.at.max() == kept["at"].max()
    assert np.array_equal(data.edge_index.argmax(0), kept["edge_index"].argmax(0))
    assert np.array_equal(library.where(data.train, 1, 0), kept["train"])
    assert np.array_equal(data.edge_index[:, data.train], kept["edge_index"][:, kept["train"]])
    assert len(data.chosen.nonzero())
