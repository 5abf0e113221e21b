"""The detectors as their users meet them: options, large graphs, bad input and the example."""

import importlib
import pickle
import re
import runpy
import sys

import hopfeed
import numpy as np
import pytest
import torch
from pygod_support import GRAPHS, NODES, pygod, served  # noqa: F401
from sampling_support import assert_refused, once
from support import ROOT, Server, cli, public_graph

# ruff: noqa: F811
NAMES = hopfeed.pygod.__all__
PAGE = (ROOT / "docs/pygod.md").read_text()


def small(name="DOMINANT", **options):
    torch.manual_seed(0)
    defaults = {"hid_dim": 8, "num_layers": 2, "batch_size": 32, "num_neigh": 2, "epoch": 1}
    return getattr(hopfeed.pygod, name)(**defaults | options)


def batches_of(detector, data):
    seen, forward = [], detector.forward_model
    detector.forward_model = lambda batch: (seen.append(batch), forward(batch))[1]
    detector.fit(data)
    return seen


def test_the_target_is_the_true_adjacency_and_not_the_drawn_edges(served):
    detector, graph = small(num_neigh=[2, 1], lr=0.0), GRAPHS["parallel"].clone()
    batches = batches_of(detector, served("parallel"))
    reference = pygod.detector.DOMINANT()
    reference.model = detector.model
    reference.process_graph(graph)
    for batch in batches:
        batch.s = graph.s[batch.n_id]
        expected = reference.forward_model(batch)[1]
        scores = detector.decision_score_[batch.n_id[: batch.batch_size]]
        torch.testing.assert_close(scores, expected)


@pytest.mark.parametrize("name", NAMES)
def test_only_what_the_loss_needs_is_fetched(served, name):
    keys = batches_of(small(name), served())[0].keys()
    assert not {"y", "e_id"} & set(keys)
    assert ("seed_edge_index" in keys) == (name in ("DOMINANT", "GAAN"))


@pytest.mark.parametrize("name", NAMES)
def test_parallel_edges_and_a_batch_of_one_isolated_node_are_scored(served, view, name):
    detector = small(name).fit(served("parallel"))
    assert detector.decision_score_.isfinite().all()
    lonely = view("three_in")
    lonely.x, detector.batch_size = torch.randn(4, 6), 1
    assert detector.decision_function(lonely).isfinite().all()


def test_loader_options_reach_the_loader(served):
    def drawn(**options):
        detector = small().set_loader_options(**options)
        return [batch.n_id.tolist() for batch in batches_of(detector, served())]

    assert drawn(seed=1) == drawn(seed=1, prefetch=0, cache=0.5) != drawn(seed=2)
    [batch, *_] = batches_of(small().set_loader_options(transfer_dtype="float16"), served())
    assert torch.equal(batch.x, GRAPHS["simple"].x[batch.n_id].half().float())


def test_shuffled_scores_land_at_their_nodes(served):
    detector = small("GAE", num_neigh=-1, num_layers=4, normalize=False).fit(served())
    expected = detector.decision_function(served())
    shuffled = detector.set_loader_options(shuffle=True).decision_function(served())
    torch.testing.assert_close(shuffled, expected)


def test_features_may_be_assigned_and_of_another_dtype(served):
    data = served()
    data.x = GRAPHS["simple"].x.double()
    assert torch.equal(small().fit(data).decision_score_, small().fit(served()).decision_score_)


def test_another_stored_column_may_stand_for_x(served):
    stored, local = served(), served()
    stored.x, local.x = stored.other, GRAPHS["simple"].other
    assert torch.equal(small().fit(stored).decision_score_, small().fit(local).decision_score_)


def test_a_fitted_detector_pickles(served):
    detector = small(num_neigh=-1).set_loader_options(prefetch=1).fit(served())
    copied = pickle.loads(pickle.dumps(detector))
    assert torch.equal(copied.decision_function(served()), detector.decision_function(served()))


@once
@pytest.mark.parametrize("name", ["DOMINANT", "GAAN"])
def test_compiled_layers_give_the_same_scores(served, name, monkeypatch):
    graphs, compile = [], torch.compile

    def uncompiled(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda layers: compile(layers, backend=uncompiled))
    expected = small(name, batch_size=0).fit(served()).decision_score_
    detector = small(name, batch_size=0, compile_model=True).fit(served())
    assert graphs
    torch.testing.assert_close(detector.decision_score_, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_the_scores_of_the_cpu(served, name):
    scores = [small(name, gpu=gpu).fit(served()).decision_score_ for gpu in (0, -1)]
    torch.testing.assert_close(*scores, rtol=1e-2, atol=1e-2)


@once
def test_a_large_graph_is_refused_whole_and_fits_in_the_suggested_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(hopfeed.pygod._served, "free_bytes", lambda device: 16 << 30)
    nodes = 200_000
    x = np.random.default_rng(0).standard_normal((nodes, 1), np.float32)
    edge_index = np.stack([np.arange(0, nodes, 100), np.arange(1, nodes, 100)])
    hopfeed.build({"edge_index": edge_index, "x": x}, tmp_path / "large")
    with Server(tmp_path / "large") as server, server.connect() as data:
        for name, options in [("GAAN", {}), ("GAE", {"recon_s": True}), ("DOMINANT", {})]:
            with pytest.raises(hopfeed.LimitError, match="200,000 nodes") as caught:
                small(name, batch_size=0, **options).fit(data)
        assert not server.streams_started()
        size = int(re.search(r"try batch_size=(\d+)$", str(caught.value))[1])
        detector = small(batch_size=size, hid_dim=2).fit(data)
    labels, confidence = detector.predict(return_conf=True)
    assert labels.float().mean() == pytest.approx(0.1, abs=1e-3)
    assert confidence.mean() > 0.99


def test_the_suggestion_has_fewer_neighbours_where_all_would_not_fit():
    shape = (2_449_029, 123_718_280, 100, 64, [-1] * 4)
    workload = hopfeed.pygod._sizing.Workload(*shape, lambda seeds, nodes: 0)
    suggestion = r"try batch_size=\d+, num_neigh=\[\d+, \d+, \d+, \d+\]"
    assert_refused(lambda: workload.check_whole("cpu", 16 << 30), hopfeed.LimitError, suggestion)
    workload.check_whole("cpu", 1 << 40)


def test_bad_input_is_refused_and_leaves_the_fit(served, view):
    data, detector = served(), small().fit(served())
    model, scores = detector.model, detector.decision_score_
    flat, narrow, holed, huge = (served() for _ in range(4))
    holed.x = GRAPHS["simple"].x.index_fill(0, torch.tensor(70), torch.nan)
    huge.x = GRAPHS["simple"].x * 1e30
    flat.x, narrow.x = torch.zeros(NODES), torch.zeros(NODES, 2)
    for call, cause in [
        (lambda: detector.fit(GRAPHS["simple"]), "hopfeed.build"),
        (lambda: detector.fit(view("market")), "one node type"),
        (lambda: detector.fit(view("star")), "need the features x"),
        (lambda: detector.fit(flat), "must be a matrix"),
        (lambda: detector.fit(holed), r"node numbers of a batch: \[70\]"),
        (lambda: detector.predict(holed), r"node numbers of a batch: \[70\]"),
        (lambda: detector.fit(huge), "scale x down"),
        (lambda: small(cached=True).fit(data), "first batch's edges"),
        (lambda: detector.fit(data, torch.zeros(3)), "each of 90 nodes"),
        (lambda: detector.predict(narrow), "fitted on 6 features"),
        (lambda: detector.predict(return_emb=True), "save_emb=True"),
        (lambda: detector.set_loader_options(drop_last=True), "cannot take"),
        (lambda: small().predict(data), "call fit first"),
        (lambda: small().decision_function(data), "call fit first"),
        (lambda: small(batch_size=-1).fit(data), "batch_size is a whole number"),
        (lambda: small(num_neigh=-2).fit(data), "a fan-out"),
        (lambda: small(weight=2).fit(data), "from 0 to 1"),
    ]:
        assert_refused(call, hopfeed.ArgumentError, cause)
    assert detector.model is model
    assert detector.decision_score_ is scores
    assert torch.equal(detector.predict(), detector.label_)


def test_a_fit_that_is_cut_short_keeps_its_model_and_no_earlier_threshold(served):
    def interrupt(batch):
        raise KeyboardInterrupt

    detector = small().fit(served())
    detector.forward_model = interrupt
    with pytest.raises(KeyboardInterrupt):
        detector.fit(served())
    del detector.forward_model
    assert_refused(detector.predict, hopfeed.ArgumentError, "no fit has ended")
    assert detector.decision_function(served()).min() > 0


def test_without_pygod_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygod", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs pygod; install .* extra"):
        importlib.reload(hopfeed.pygod)


def test_every_other_detector_says_why_not_and_is_in_the_docs():
    for name in set(pygod.detector.__all__) - {"Detector", "DeepDetector", *NAMES}:
        with pytest.raises(hopfeed.Error, match=f"{name} cannot work"):
            exec(f"from hopfeed.pygod import {name}")
        assert f"`{name}`" in PAGE
    assert not hasattr(hopfeed.pygod, "Other")


@once
def test_the_block_of_the_docs_runs(server):
    block, names = re.search(r"```py\n(.*?)```", PAGE, re.S)[1], {}
    exec(block.replace("grpc://sampler:8815", server.uri), names)
    assert len(names["scores"]) == names["data"].num_nodes


@once
def test_the_example_finds_the_outliers_of_inj_cora(tmp_path, monkeypatch, capsys):
    command = re.search(r"hopfeed (build .*?)\n(?! )", PAGE, re.S)[1].replace("\\\n", "")
    (tmp_path / "inj_cora").symlink_to(public_graph("inj_cora"))
    done = cli(*command.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "outliers"), "--label=y"])
    runpy.run_path(ROOT / "client-py/examples/detect_outliers.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert len(re.findall(r"^node \d+: ", printed, re.M)) == 10
    assert float(re.search(r"AUC: (\S+)", printed)[1]) == pytest.approx(0.77, abs=0.02)
