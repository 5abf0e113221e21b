"""Heterogeneous and link models, trained end to end."""

import runpy
import sys

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import SOURCE, build
from support import ROOT, Server, needs_pyg, needs_pyg_lib

pytestmark = needs_pyg


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script in this process, and returns the figure that it prints last."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--device=cpu"])
        runpy.run_path(str(ROOT / "client-py/examples" / name), run_name="__main__")
        return float(capsys.readouterr().out.split()[-1])

    return run


def sage_accuracy(data, loader_class, seed):
    from torch_geometric.nn import GraphSAGE, to_hetero

    torch.manual_seed(seed)
    papers = data["paper"]
    model = to_hetero(GraphSAGE(-1, 32, 2, 3), data.metadata())
    train, test = (
        loader_class(data, [5, 5], ("paper", mask), batch_size=1024)
        for mask in (papers.train_mask, papers.test_mask)
    )

    def predictions(loader):
        for batch in loader:
            seeds = batch["paper"].batch_size
            out = model(batch.x_dict, batch.edge_index_dict)["paper"]
            yield out[:seeds], batch["paper"].y[:seeds]

    # The first batch gives the lazy layers their sizes.
    next(predictions(train))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        for out, y in predictions(train):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(out, y).backward()
            optimiser.step()
    with torch.no_grad():
        return float(torch.cat([out.argmax(1) == y for out, y in predictions(test)]).float().mean())


@pytest.fixture
def acm_view(acm):
    with hopfeed.serve(acm) as data:
        data["subject"].x = torch.eye(data["subject"].num_nodes)
        yield data


def test_graphsage_through_to_hetero_learns_acm(acm_view):
    # The largest class holds half of the papers.
    assert sage_accuracy(acm_view, hopfeed.NeighborLoader, 0) > 0.8


@needs_pyg_lib
def test_accuracy_on_acm_equals_that_of_pygs_loader(acm_view):
    from torch_geometric.data import HeteroData
    from torch_geometric.loader import NeighborLoader

    types = [*acm_view.node_items(), *acm_view.edge_items()]
    source = HeteroData({key: {name: each[name][:] for name in each} for key, each in types})
    ours, theirs = (
        np.mean([sage_accuracy(data, loader_class, seed) for seed in range(5)])
        for data, loader_class in [(acm_view, hopfeed.NeighborLoader), (source, NeighborLoader)]
    )
    print(ours, theirs)
    # One run has a standard deviation of 0.01.
    assert ours == pytest.approx(theirs, abs=0.025)


def test_the_rgcn_example_learns_acm(example, acm):
    assert example("train_rgcn.py", acm) > 0.77


def test_the_rgcn_example_takes_a_uri_and_types_without_features_or_in_edges(example, tmp_path):
    papers = SOURCE["paper"] | {"test_mask": ~SOURCE["paper"]["train_mask"]}
    papers["y"] = (papers["x"][:, 0] > 0).astype(papers["y"].dtype)
    del papers["val_mask"]
    with Server(build(SOURCE | {"paper": papers}, tmp_path / "papers")) as server:
        # A paper's label is the sign of its first feature.
        assert example("train_rgcn.py", server.uri) > 0.6
        with pytest.raises(SystemExit, match="no type 'movie'"):
            example("train_rgcn.py", server.uri, "--target=movie")


def test_the_link_example_learns_the_groups_and_no_more(example):
    # One negative in twenty lies within a group, and only a leak could tell it from a link.
    assert 0.93 < example("train_links.py", "--epochs=2") < 0.985
