"""Blocks with history, and the estimate that they give."""

import copy
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from block_support import FORMATS, ID, contents, global_ends, same
from history_support import close, exact_means, filled, private, random_rows
from hopfeed import ArgumentError, BlockLoader, LinkBlockLoader, estimate_mean
from hopfeed._batches import delivery
from sampling_support import EDGE, FOLLOWS, NODE, RATED, RATES, SOURCES
from support import eventually, with_engine


def loader_of(data, history, fanouts=(2, 2), **options):
    options = {"batch_size": 32, "shuffle": True, "seed": 0} | options
    return BlockLoader(data, fanouts, range(min(64, data.num_nodes)), history=history, **options)


def check_layers(blocks, inputs, edge_index, tolerance=1e-5):
    """With a history that is current, the estimate is exact too."""
    for block, rows in zip(blocks, inputs, strict=True):
        own = rows[np.asarray(block.srcdata[ID])]
        expected = exact_means(edge_index, rows, block.dstdata[ID])
        close(block.srcdata["history"], own, tolerance)
        close(block.dstdata["history_mean"], expected, tolerance)
        if torch.is_tensor(block.srcdata[ID]):
            close(estimate_mean(block, torch.from_numpy(own)), expected, 3 * tolerance)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fanouts": [0, 1]},
        {"method": "labor"},
        {"replace": True, "disjoint": True},
        {"cache": 0.3},
        {"node_columns": ["y"]},
        {"transfer_dtype": "float16"},
        {"transfer_dtype": "int8", "cache": 0.3},
        {"transfer_dtype": "int8", "node_columns": []},
    ],
    ids=str,
)
def test_the_estimate_is_exact_when_history_is_current(data, graph, format, options):
    history, rows = filled(data)
    tolerance = {None: 1e-5, "float16": 2e-3, "int8": 2e-2}[options.get("transfer_dtype")]
    for _, _, blocks in loader_of(data, ["x", history], format=format, **options):
        check_layers(blocks, [graph["x"], rows], graph["edge_index"], tolerance)


@pytest.mark.parametrize("node_columns", [None, []])
def test_a_column_of_any_shape_and_dtype_has_its_mean(graph, tmp_path, node_columns):
    rows = random_rows((500, 2, 3))
    columns = {"flat": rows[:, 0, 0], "cube": rows, "whole": (rows[:, 0] * 9).astype("i2")}
    columns |= {"half": rows[:, 1].astype("f2"), "double": rows[:, 1].astype("f8")}
    hopfeed.build({"edge_index": graph["edge_index"]} | columns, tmp_path / "store")
    with with_engine(tmp_path / "store", format="torch") as data:
        loader = loader_of(data, list(columns), [1] * len(columns), node_columns=node_columns)
        check_layers(next(iter(loader))[2], columns.values(), graph["edge_index"], 1e-3)


def test_the_input_layers_mean_is_worked_out_once(store, start):
    server = start(store)
    for batch_size in (8, 16):
        loader = loader_of(server.connect(), ["x", None], batch_size=batch_size)
        assert len([*loader, *loader]) == 128 // batch_size
    eventually(lambda: len(server.streams_ended()) == 24)
    assert sum("index built" in line for line in server.lines) == 1


def test_history_changes_no_draw_and_sends_no_column_twice(data):
    plain, first_only = loader_of(data, None), loader_of(data, [data.x, None])
    batches = list(first_only)
    assert contents(batches) == contents(plain)
    blocks = batches[0][2]
    assert blocks[0].srcdata["history"].data_ptr() == blocks[0].srcdata["x"].data_ptr()
    assert "history" not in blocks[1].srcdata
    means = sum(each[2][0].dstdata["history_mean"].nbytes for each in batches)
    assert first_only.stats.bytes == plain.stats.bytes + means


@pytest.mark.parametrize("method", ["neighbor", "labor"])
def test_a_stale_history_leaves_the_estimate_unbiased_and_less_noisy(data, graph, method):
    history, rows = filled(data)
    current = rows + 0.1 * random_rows(rows.shape, 1) + 0.1
    # Each epoch draws anew for the same nodes.
    errors = {}
    for name, given in (("with", [history]), ("without", None)):
        loader = loader_of(data, given, [2], method=method, batch_size=64, shuffle=False)
        blocks = [next(iter(loader))[2][0] for _ in range(30)]
        estimates = [estimate_mean(b, torch.from_numpy(current)[b.srcdata[ID]]) for b in blocks]
        errors[name] = np.stack(estimates) - exact_means(graph["edge_index"], current, range(64))
    assert errors["with"].std() < errors["without"].std() / 8
    assert abs(errors["with"].mean()) < 0.005
    assert errors["with"].mean(axis=0).std() < errors["with"].std() / 4


def test_the_gradient_is_that_of_the_sampled_mean(data):
    history, _ = filled(data)
    [block] = next(iter(loader_of(data, [history], [3])))[2]
    h = torch.zeros(block.num_src_nodes(), 4, requires_grad=True)
    estimate_mean(block, h).sum().backward()
    sources, targets = block.edge_index.numpy()
    shares = np.bincount(sources, 1 / np.bincount(targets)[targets], len(h))
    close(h.grad[:, 0], shares)
    assert estimate_mean(block, h.bfloat16()).dtype == torch.bfloat16
    for wrong, text in ((h[1:], "sources"), (h[:, 1:], "its history")):
        with pytest.raises(ArgumentError, match=text):
            estimate_mean(block, wrong)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_device_gets_what_the_host_does(data, graph, dtype, monkeypatch):
    """The CPU stands in for one."""
    monkeypatch.setattr(delivery, "_is_staged", lambda device: device is not None)
    history, _ = filled(data, dtype=dtype)
    options = {"history": ["x", history], "transfer_dtype": "int8", "cache": 0.3}
    host, device = (next(iter(loader_of(data, **options, device=d)))[2] for d in (None, "cpu"))
    for ours, expected in zip(device, host, strict=True):
        assert torch.equal(ours.srcdata["history"], expected.srcdata["history"])
        assert torch.equal(ours.dstdata["history_mean"], expected.dstdata["history_mean"])
    assert device[1].srcdata["history"].dtype == getattr(torch, dtype)
    means = exact_means(graph["edge_index"], history[:].float().numpy(), device[1].dstdata[ID])
    close(device[1].dstdata["history_mean"], means)


def test_with_aggregate_the_later_layers_have_theirs(data, graph):
    (first, rows), second = filled(data, job=None), private(data, 2, "second", job=None)
    # They are of this process's job, in which later tests use the same names.
    with first, second:
        loader = loader_of(data, [None, first, second], [2, 2, 2], aggregate="mean")
        blocks = next(iter(loader))[2]
    check_layers(blocks, [rows, np.zeros((500, 2), "f4")], graph["edge_index"])
    assert "x_agg" in blocks[0].srcdata


def test_ranks_and_pickled_loaders_read_one_table(remote, graph):
    history, rows = filled(remote)
    for rank in range(2):
        loader = pickle.loads(
            pickle.dumps(loader_of(remote, [history], [2], rank=rank, world_size=2))
        )
        check_layers(next(iter(loader))[2], [rows], graph["edge_index"])


RANDOM = SOURCES["random"]


@pytest.mark.parametrize("is_assigned", [False, True])
def test_masked_edges_are_not_in_the_mean(view, is_assigned):
    data, edges = view("random", "torch"), RANDOM[EDGE]
    history, rows = filled(data)
    mask = edges["train"] if is_assigned else "train"
    for _, _, blocks in loader_of(data, ["x", history], edge_mask=mask, mask_reverses=False):
        check_layers(blocks, [RANDOM[NODE]["x"], rows], edges["edge_index"][:, edges["train"]])


@pytest.mark.parametrize("hides_a_type", [False, True])
def test_rows_from_other_edges_are_refused_where_edges_are_held_out(view, hides_a_type):
    data, narrow = view("market" if hides_a_type else "random"), {"edge_mask": "train"}
    history = private(data, node_type="user" if hides_a_type else None)
    options = {"history": [history], "input_nodes": {history.node_type: [0]}}
    everything = BlockLoader(data, [2], **options)
    if hides_a_type:
        data, narrow = copy.copy(data), {}
        del data[FOLLOWS]
    training = BlockLoader(data, [2], **options, **narrow)
    for _ in range(2):
        for _ in training:
            history.write([0], np.ones((1, 4)))
        # A loader that sees more may read the table, but not write it.
        assert len(list(everything)) == 1
    history.write([0], np.ones((1, 4)))
    with pytest.raises(ArgumentError, match="a History of its own"):
        list(training)


def test_rows_from_the_test_links_batches_are_refused_in_training(graph, tmp_path):
    is_test = np.arange(4000) < 100
    source = {"edge_index": graph["edge_index"], "num_nodes": 500}
    hopfeed.build(source | {"train_mask": ~is_test, "test_mask": is_test}, tmp_path / "store")
    with with_engine(tmp_path / "store") as data, private(data) as history:
        training, testing = (
            LinkBlockLoader(data, [1], links, history=[history])
            for links in (data.train_mask, data.test_mask)
        )
        for loader in (training, training, testing):
            next(iter(loader))
            history.write([0], np.ones((1, 4)))
        with pytest.raises(ArgumentError, match="a History of its own"):
            next(iter(training))


def test_the_mean_is_of_the_edges_before_each_rows_seed(view):
    data, edges = view("by_time"), RANDOM[EDGE]
    times, values = np.arange(40) * 15, RANDOM[NODE]["x"]
    options = {"time_attr": "at", "input_time": times, "batch_size": 40, "shuffle": False}
    with pytest.raises(ArgumentError, match="History cannot be combined with time_attr"):
        loader_of(data, ["x", private(data)], **options)
    for block in next(iter(loader_of(data, ["x", "x"], **options)))[2]:
        frame = block.dstdata
        for node, seed, ours in zip(frame[ID], frame["batch"], frame["history_mean"], strict=True):
            earlier = edges["edge_index"][:, edges["at"] <= times[seed]]
            close(ours, exact_means(earlier, values, [node])[0])


def test_excluded_links_are_not_in_the_mean(view):
    data, edge_index = view("random", "torch"), RANDOM[EDGE]["edge_index"]
    options = {"exclude": "self", "batch_size": 70}
    with pytest.raises(ArgumentError, match="History cannot be combined with exclude"):
        LinkBlockLoader(data, [2, 2], history=["x", private(data)], **options)
    for _, pairs, blocks in LinkBlockLoader(data, [2, 2], history=["x", "x"], **options):
        is_link = (edge_index[:, :, None] == global_ends(pairs)[:, None]).all(axis=0).any(axis=1)
        check_layers(blocks, [RANDOM[NODE]["x"]] * 2, edge_index[:, ~is_link])
        assert "history" not in pairs.ndata


@pytest.mark.parametrize("format", FORMATS[1:])
def test_each_edge_type_has_its_mean(view, format):
    data, source = view("market", "torch"), SOURCES["market"]
    users, rows = filled(data, node_type="user")
    edges = {key: source[key]["edge_index"] for key in (RATES, FOLLOWS)}
    edges[RATED] = edges[RATES][::-1]
    history = ["x", {"user": users, "item": "x", "shop": None}]
    seeds = {"user": range(9), "item": range(9)}
    loader = BlockLoader(data, [1, 1], seeds, batch_size=18, history=history, format=format)
    blocks, x = next(iter(loader))[2], {key: source[key]["x"] for key in ("user", "item")}
    for block, values in zip(blocks, [x, x | {"user": rows}], strict=True):
        assert set(block.srcdata["history"]) == {"user", "item"}
        h = {key: torch.from_numpy(each)[block.srcdata[ID][key]] for key, each in values.items()}
        estimates = estimate_mean(block, h)
        for key, edge_index in edges.items():
            frame = block.dstnodes[key[2]].data
            expected = exact_means(edge_index, values[key[0]], frame[ID])
            close(frame["/".join(("history_mean", *key))], expected)
            close(estimates[key], expected)
    with pytest.raises(ArgumentError, match="not of"):
        BlockLoader(data, [1], seeds, history=[{"item": users}])


def test_what_has_no_meaning_is_refused_by_name(view, data):
    other, data = private(data), view("random")
    table = private(data)
    data.local = np.ones((40, 2))
    for history, options, text in [
        ("x", {}, "a list"),
        (["x"], {}, "1 entries and fanouts 2"),
        ([None, None], {}, "no layer"),
        (["z", table], {}, "no column"),
        (["local", table], {}, "assigned"),
        ([np.ones((40, 2)), table], {}, "ndarray"),
        (["x", other], {}, "another graph"),
        (["x", None], {"staleness": 0}, "needs a History"),
        (["x", table], {"staleness": -1}, "staleness"),
        (["x", table], {"aggregate": "mean"}, "aggregate"),
        (["x", table], {"weight_attr": "w"}, "weight_attr"),
        (["x", table], {"time_attr": "born", "temporal_strategy": "last"}, "temporal_strategy"),
    ]:
        with pytest.raises(hopfeed.Error, match=text):
            loader_of(data, history, **options)
    data.history = data.x
    with pytest.raises(ArgumentError, match="would hide"):
        loader_of(data, ["x", table])
    same(table[0], np.zeros(4, "f4"))
