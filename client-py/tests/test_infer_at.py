"""`infer(at=...)` equals PyG's forward pass on the graph that is cut at that time."""

import datetime

import hopfeed
import numpy as np
import pyarrow.parquet as parquet
import pytest
import torch
from hopfeed import ArgumentError
from inference_support import GRAPH, NODES, SMALL_BATCHES, as_trained, assert_same, whole
from new_rows_support import KNOWS, SPEC, START, append, build_payments, later
from sampling_support import once
from shard_support import Group, copy_shards
from support import Server

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = once

_random = np.random.default_rng(2)
BORN = torch.from_numpy(_random.integers(0, 100, NODES))
MADE = torch.from_numpy(_random.integers(0, 100, len(GRAPH["weight"])))
# The hub is older than most of its neighbours.
BORN[7] = 0
BOTH = {"node": "born", ("node", "to", "node"): "made"}
MODELS = {
    "means": (lambda: pyg.GraphSAGE(6, 8, 3, 4), {}),
    "degrees": (lambda: pyg.GCN(6, 8, 2, 4), {"edge_weight": None}),
    "weighted degrees": (
        lambda: pyg.GCN(6, 8, 2, 4, add_self_loops=False),
        {"edge_weight": "weight"},
    ),
    "several hops": (lambda: pyg.SGConv(6, 4, K=3), {}),
    "attention": (lambda: pyg.GAT(6, 8, 2, 4, edge_dim=3), {"edge_attr": "traits"}),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("timed") / "timed"
    columns = {
        name: GRAPH[name]
        for name in ("edge_index", "x", "test_mask", "weight", "traits", "is_kept")
    }
    # The largest of these are not whole numbers as floats.
    hopfeed.build(columns | {"born": BORN, "made": MADE, "late": BORN + 2**60}, path, partitions=3)
    return path


@pytest.fixture(scope="module")
def single(store):
    with Server(store) as server:
        yield server


@pytest.fixture
def data(single):
    with single.view(format="pyg") as data:
        yield data


def on_cut_graph(model, exists, is_known=True, inputs=None):
    """The later nodes are taken out, and the others are numbered anew."""
    is_kept = exists[GRAPH["edge_index"]].all(dim=0) & is_known
    edge_index = (exists.cumsum(0) - 1)[GRAPH["edge_index"][:, is_kept]]
    of_edges = {name: GRAPH[column][is_kept] for name, column in (inputs or {}).items() if column}
    return whole(model, GRAPH["x"][exists], edge_index, **of_edges)


def assert_is_cut(found, model, exists, *rest):
    assert found.n_id.tolist() == found.ids.tolist() == exists.nonzero().view(-1).tolist()
    assert_same(found.values, on_cut_graph(model, exists, *rest))


@pytest.mark.parametrize("how", ["on the server", "with edges", "in scratch"])
@pytest.mark.parametrize("name", MODELS)
def test_later_nodes_and_edges_count_for_nothing(data, name, how, tmp_path):
    make, inputs = MODELS[name]
    model = as_trained(make)
    options = {"with edges": {"reduce_on_server": False}, "in scratch": {"scratch": tmp_path}}
    options = options.get(how, {}) | SMALL_BATCHES
    found = hopfeed.infer(model, data, inputs=inputs, at=60, time_attr=BOTH, **options)
    assert_is_cut(found, model, BORN <= 60, MADE <= 60, inputs)


def test_shards_give_it_too(store, tmp_path):
    model = as_trained(lambda: pyg.GCN(6, 8, 2, 4))
    with Group(copy_shards([store], tmp_path)) as group:
        data = group.wait_for("serving").shards[0].connect(format="pyg")
        found = hopfeed.infer(model, data, at=60, time_attr=BOTH)
    assert_is_cut(found, model, BORN <= 60, MADE <= 60)


def test_times_may_be_of_one_type_assigned_or_beside_a_mask(data):
    model, every = as_trained(lambda: pyg.GCN(6, 8, 2, 4)), BORN >= 0
    data.halved = BORN / 2
    for options, exists, is_known in (
        ({"at": 60, "time_attr": "made"}, every, MADE <= 60),
        ({"at": 59.5, "time_attr": data.born}, BORN <= 59, True),
        ({"at": torch.tensor(30), "time_attr": "halved"}, BORN <= 60, True),
        ({"at": 2**60 + 60, "time_attr": "late"}, BORN <= 60, True),
        ({"at": 1000, "time_attr": BOTH}, every, True),
    ):
        assert_is_cut(hopfeed.infer(model, data, **options), model, exists, is_known)
    masked = {"edge_mask": "is_kept", "mask_reverses": False}
    found = hopfeed.infer(model, data, at=60, time_attr=BOTH, **masked)
    assert_is_cut(found, model, BORN <= 60, (MADE <= 60) & GRAPH["is_kept"])


def test_a_mask_skips_later_nodes_and_a_list_may_not_have_them(data, tmp_path):
    model, exists = as_trained(lambda: pyg.GraphSAGE(6, 8, 2, 4)), BORN <= 60
    expected, rows = on_cut_graph(model, exists), exists.cumsum(0) - 1
    options, tested = (
        {"at": 60, "time_attr": "born"},
        (exists & GRAPH["test_mask"]).nonzero().view(-1),
    )
    for nodes, n_id in (
        (data.test_mask, tested),
        (GRAPH["test_mask"], tested),
        (tested.flip(0),) * 2,
    ):
        found = hopfeed.infer(model, data, input_nodes=nodes, **options)
        assert torch.equal(found.n_id, n_id)
        assert_same(found.values, expected[rows[n_id]])
    hopfeed.infer(model, data, input_nodes=data.test_mask, path=tmp_path / "out", **options)
    assert parquet.read_table(tmp_path / "out")["n_id"].to_pylist() == tested.tolist()
    with pytest.raises(ArgumentError, match=f"node {BORN.argmax()} of 'node', whose time is after"):
        hopfeed.infer(model, data, input_nodes=[7, int(BORN.argmax())], **options)
    before_all = hopfeed.infer(model, data, at=-1, time_attr="born")
    assert (before_all.values.shape, before_all.n_id.tolist()) == ((0, 4), [])


def test_bad_times_are_named(data):
    model = pyg.GraphSAGE(6, 8, 2, 4)
    for options, problem in (
        ({"at": 60}, "the store declares none; name their column as time_attr"),
        ({"time_attr": "born"}, "time_attr needs at"),
        ({"at": [1, 2], "time_attr": "born"}, "at is one time"),
        ({"at": float("nan"), "time_attr": "born"}, "at holds NaN"),
        ({"at": "noon", "time_attr": "born"}, "holds text; times are numbers or datetime64"),
        ({"at": datetime.date(2024, 1, 1), "time_attr": "born"}, "are plain numbers"),
    ):
        with pytest.raises(ArgumentError, match=problem):
            hopfeed.infer(model, data, **options)


class Payments(torch.nn.Module):
    def __init__(self, edge_types):
        super().__init__()
        self.convs = torch.nn.ModuleList(
            pyg.HeteroConv(
                {key: (pyg.GCNConv if key == KNOWS else pyg.SAGEConv)(24, 24) for key in edge_types}
            )
            for _ in range(2)
        )

    def forward(self, x_dict, edge_index_dict):
        for conv in self.convs:
            x_dict = conv(x_dict, edge_index_dict)
        return x_dict


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_declared_times_hold_by_default_also_for_appended_rows(tmp_path, unit):
    store = build_payments(tmp_path, f'time_unit = "{unit}"\n{SPEC}')
    append(store, later(1, txn=30, customer=3, knows=20))
    at, moment = START + np.timedelta64(40, "D"), datetime.datetime(2024, 2, 10, 0, 0, 0, 999)
    number = int(at.astype(f"M8[{unit}]").astype(np.int64))
    with hopfeed.open(store, format="pyg") as data:
        del data["merchant"], data["txn"].tf, data["customer"].tf
        exists = {
            "txn": data["txn"].time[:] <= number,
            "customer": torch.ones(33, dtype=torch.bool),
        }
        edges = {}
        for key in data.edge_types:
            ends = [
                (exists[name], row)
                for name, row in zip(key[::2], data[key].edge_index[:, :], strict=True)
            ]
            is_kept = ends[0][0][ends[0][1]] & ends[1][0][ends[1][1]]
            is_kept &= data[key].since[:] <= number if key == KNOWS else True
            edges[key] = torch.stack([(own.cumsum(0) - 1)[row[is_kept]] for own, row in ends])
        model = as_trained(lambda: Payments(data.edge_types))
        expected = whole(model, {name: data[name].x[:][exists[name]] for name in exists}, edges)
        for time in (at, moment.date(), moment, number):
            found = hopfeed.infer(model, data, at=time)
            for name, own in exists.items():
                assert torch.equal(found[name].n_id, own.nonzero().view(-1))
                assert_same(found[name].values, expected[name])
        with pytest.raises(ArgumentError, match=r"give (dates|all times in seconds)"):
            hopfeed.infer(model, data, at=number * 1000 if unit == "s" else number // 10**9)
