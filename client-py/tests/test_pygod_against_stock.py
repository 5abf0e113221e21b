"""With all neighbours, the detectors give PyGOD's scores: from the same weights, and one seed."""

import copy
import inspect
import re

import hopfeed
import pytest
import torch
from pygod_support import GRAPHS, keep_edge_order, served, stock  # noqa: F401
from torch_geometric.nn import MLP, GraphSAGE

# ruff: noqa: F811
CASES = {
    "DOMINANT": {},
    "DOMINANT deep": {"num_layers": 4, "weight": 0.2, "dropout": 0.3, "weight_decay": 0.01},
    "DOMINANT sigmoid": {"sigmoid_s": True, "backbone": GraphSAGE, "aggr": "max"},
    "DOMINANT whole": {"batch_size": 0},
    "GAE": {},
    "GAE structure": {"recon_s": True},
    "GAE MLP": {"recon_s": True, "sigmoid_s": True, "backbone": MLP, "num_neigh": 0, "norm": None},
    "OCGNN": {"warmup": 3},
    "CoLA": {"dropout": 0.2},
    "GAAN": {"weight": 0.3},
    # Without biases, which get nothing but rounding errors for a gradient before a batch norm.
    "GAAN deep": {"num_layers": 4, "bias": False},
    "GAAN whole": {"batch_size": 0},
}
EVERYTHING = dict.fromkeys(["return_score", "return_prob", "return_conf", "return_emb"], True)


def pair(case, stock, **more):
    """Ours, PyGOD's, and a graph. PyGOD's GAAN fails on parallel edges."""
    name = case.split()[0]
    options = {"hid_dim": 8, "num_layers": 2, "batch_size": 32, "epoch": 3} | CASES[case] | more
    ours, theirs = (getattr(package, name)(**options) for package in (hopfeed.pygod, stock))
    return ours, theirs, "simple" if name == "GAAN" else "parallel"


def seeded(call, *arguments, **options):
    torch.manual_seed(1)
    return call(*arguments, **options)


def assert_close(ours, theirs, tolerance):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_the_same_weights_give_the_same_scores(case, served, stock, monkeypatch):
    if case.startswith(("CoLA", "GAAN")):
        keep_edge_order(monkeypatch)
    ours, theirs, graph = pair(case, stock, epoch=1)
    torch.manual_seed(0)
    ours.fit(served(graph))
    theirs.fit(GRAPHS[graph].clone())
    assert type(ours.model) is type(theirs.model)
    ours.model.load_state_dict(theirs.model.state_dict())
    # What decides the scores, and is in no `state_dict`.
    if case == "OCGNN":
        ours.model.c, ours.model.r = theirs.model.c, theirs.model.r
    if ours.gan:
        ours.opt_in.load_state_dict(copy.deepcopy(theirs.opt_in.state_dict()))
    expected = seeded(theirs.decision_function, GRAPHS["simple"].clone())
    assert expected.std() > 0.01
    assert_close(seeded(ours.decision_function, served()), expected, 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_one_seed_trains_alike(case, served, stock, monkeypatch):
    keep_edge_order(monkeypatch)
    ours, theirs, graph = pair(case, stock, save_emb=True)
    seeded(ours.fit, served(graph))
    generator = torch.get_rng_state()
    seeded(theirs.fit, GRAPHS[graph].clone())
    assert torch.equal(generator, torch.get_rng_state())
    assert_close(ours.model.state_dict(), theirs.model.state_dict(), 1e-4)
    for name in ("decision_score_", "threshold_", "label_", "emb", "batch_size", "num_nodes"):
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-4)
    assert not ours.emb.requires_grad
    expected = seeded(theirs.predict, GRAPHS[graph].clone(), **EVERYTHING)
    assert_close(seeded(ours.predict, served(graph), **EVERYTHING), expected, 1e-3)


@pytest.mark.parametrize("case", ["DOMINANT", "GAAN"])
def test_the_log_is_the_same_and_takes_a_lazy_label(case, served, stock, capsys, monkeypatch):
    keep_edge_order(monkeypatch)
    ours, theirs, graph = pair(case, stock, verbose=3)
    logs = []
    for detector, data in [(ours, served(graph, "numpy")), (theirs, GRAPHS[graph].clone())]:
        seeded(detector.fit, data, data.y).predict(label=data.y)
        log = re.sub(r"Time \S+", "", capsys.readouterr().out)
        logs.append((re.sub(r"[\d.]+", "", log), [*map(float, re.findall(r"[\d.]+", log))]))
    assert logs[0][0] == logs[1][0]
    assert logs[0][0].count("AUC") == 4
    assert logs[0][1] == pytest.approx(logs[1][1], abs=2e-4)


@pytest.mark.parametrize("name", hopfeed.pygod.__all__)
def test_the_arguments_are_the_same(name, stock):
    ours, theirs = getattr(hopfeed.pygod, name), getattr(stock, name)
    assert issubclass(ours, theirs)
    assert repr(ours(hid_dim=5)) == repr(theirs(hid_dim=5))
    for method in ("__init__", "fit", "decision_function", "predict"):
        own, expected = (inspect.signature(getattr(each, method)) for each in (ours, theirs))
        defaults = [(each.name, each.default) for each in expected.parameters.values()]
        assert [(each.name, each.default) for each in own.parameters.values()] == defaults
