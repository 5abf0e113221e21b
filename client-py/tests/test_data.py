"""The view survives what scripts do to a PyG Data."""

import copy
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from support import Server, cli, eventually, needs_pyg


def first_batch(data, **options):
    return next(iter(hopfeed.NeighborLoader(data, [3, 3], batch_size=8, **options)))


def test_it_describes_the_graph_without_fetching(store):
    with Server(store) as server:
        data = server.connect(format="torch")
        assert (data.num_nodes, data.num_edges, data.num_classes) == (500, 4000, 5)
        assert (data.num_features, data.num_node_features, data.num_edge_features) == (6, 6, 2)
        assert data.metadata() == (["node"], [("node", "to", "node")])
        assert (data["node"].x.shape, data["x"].dtype) == ((500, 6), torch.float32)
        assert (data.x.size(1), data.x.dim(), len(data.y), data.y.numel()) == (6, 2, 500, 500)
        assert (data.edge_index.shape, data.edge_weight) == ((2, 4000), None)
        assert "x=[500, 6]" in repr(data)
        assert f"{data.x}" == "<remote x: float32 [500, 6]>"
        assert not hasattr(data, "test_mask")
        splits = data.get_idx_split()
        assert list(splits) == ["train", "valid"]
        assert splits["val"] is splits["valid"]
        hopfeed.NeighborLoader(data, [2], data.train_mask)
        hopfeed.NeighborLoader(data, [2], splits["train"])

        for _ in range(3):
            data.train_mask.sum()
        data.y[0]
        eventually(lambda: any("bytes=8 " in line for line in server.lines))
        assert len(server.streams_ended()) == 2


KEYS = [
    7,
    -1,
    slice(None),
    slice(10, 20),
    slice(3, None, 50),
    slice(9, 2),
    [4, 4, -2],
    [],
    np.array([[1, 2], [3, 4]], np.int32),
    np.arange(500) % 3 == 0,
    (slice(None), 2),
    ([1, 2], [3, 4]),
    (5, slice(1, 3)),
    (Ellipsis, 0),
    (None, 3),
]


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_indexing_a_column_is_like_indexing_the_array(server, graph, format):
    for key in KEYS:
        column = server.connect(format=format).x
        assert np.array_equal(column[key], graph["x"][key]), key
        # The second read is from the fetched copy.
        assert np.array_equal(column[key], graph["x"][key]), key
    with pytest.raises(hopfeed.OutOfRangeError, match=r"\[500\]"):
        column[[0, 500]]


def test_edges_are_indexed_by_id(server, graph):
    for key in [0, slice(None), (slice(None), [9, 3, 9]), (1, slice(5, 9)), (slice(None), 7)]:
        assert np.array_equal(server.connect().edge_index[key], graph["edge_index"][key])
    data = server.connect(format="torch")
    batch = first_batch(data)
    assert torch.equal(data.edge_attr[batch.e_id], batch.edge_attr)
    assert torch.equal(data.edge_index[:, batch.e_id], batch.n_id[batch.edge_index])


def test_a_column_works_as_a_tensor(data, graph):
    x, y, mask = (torch.from_numpy(graph[name]) for name in ("x", "y", "train_mask"))
    assert isinstance(data.y, torch.Tensor)
    assert data.train_mask.sum() == mask.sum()
    assert type(data.y.clone()) is torch.Tensor
    assert torch.equal(x[data.train_mask], x[mask])
    assert torch.equal(data.y[data.train_mask], y[mask])
    assert torch.equal(data.y[data.get_idx_split()["train"]], y[mask])
    assert torch.equal(torch.cat([data.x, x], dim=1), x.repeat(1, 2))
    assert torch.equal(~data.train_mask & (y == data.y), ~mask)
    assert np.array_equal(np.asarray(data.x), x)
    assert data.y.tolist() == [int(label) for label in data.y] == y.tolist()
    layer = torch.nn.Linear(6, 1)
    layer(data.x).sum().backward()
    assert torch.allclose(layer.weight.grad[0], x.sum(0), atol=1e-3)
    with torch.inference_mode():
        assert int(data.y.max()) == 4


def test_a_column_works_as_an_array(server, graph):
    data = server.connect(format="numpy")
    assert data.train_mask.sum() == graph["train_mask"].sum()
    assert np.array_equal(graph["x"][data.train_mask], graph["x"][graph["train_mask"]])
    assert np.array_equal(2 * data.x + data.x, 2 * graph["x"] + graph["x"])
    with pytest.raises(hopfeed.ArgumentError, match="in place"):
        data.x *= 2
    with pytest.raises(hopfeed.ArgumentError, match="in place"):
        data.x[0] = 2


def test_a_six_node_mask_indexes_like_a_tensor(tmp_path):
    mask = torch.tensor([True, False, True, False, False, True])
    hopfeed.build({"edge_index": [[0], [5]], "train_mask": mask}, tmp_path / "g")
    with hopfeed.serve(tmp_path / "g") as data:
        out = torch.arange(12).view(6, 2)
        assert torch.equal(out[data.train_mask], out[mask])
        assert torch.equal(out[data.get_idx_split()["train"]], out[mask])
        out[data.train_mask] = 0
        assert out[:, 0].tolist() == [0, 2, 0, 6, 8, 0]


@pytest.mark.parametrize(
    "edit",
    [
        "data.x[0] = 1",
        "data.x /= 2",
        "data.x.zero_()",
        "data.x.data /= 2",
        "data.x.requires_grad_()",
        "torch.neg(data.y, out=data.y)",
    ],
)
def test_an_edit_in_place_fails_instead_of_being_lost(data, graph, edit):
    with pytest.raises(hopfeed.ArgumentError, match="edit a copy"):
        exec(edit)
    data.x.clone().zero_()
    assert np.array_equal(data.x[:], graph["x"])


def test_a_large_fetch_is_refused(server):
    data = server.connect(format="torch", fetch_limit=1000)
    data.x = data.x.float().contiguous()
    assert torch.equal(data.x[:10], data.x.index_select(0, torch.arange(10)))
    with pytest.raises(hopfeed.LimitError, match=r"12,000 bytes.*fetch_limit"):
        data.x.sum()


def test_assigned_values_are_joined_by_id(data, graph):
    data.y = data.y * 10
    data.weight = torch.arange(4000.0)
    data["name"] = [f"n{node}" for node in range(500)]
    data.label, data.scale, data.num_nodes = data.val_mask, torch.tensor([0.5]), 500
    batch = first_batch(data)
    assert np.array_equal(batch.y, 10 * graph["y"][batch.n_id])
    assert torch.equal(batch.weight, batch.e_id.float())
    assert batch.name == [f"n{node}" for node in batch.n_id.tolist()]
    assert torch.equal(batch.label, batch.val_mask)
    assert batch.label.data_ptr() != batch.val_mask.data_ptr()
    assert (batch.scale, data.num_classes) == (0.5, 41)
    assert "e_id" not in first_batch(data, edge_ids=False)
    for rows in (499, 4000):
        with pytest.raises(hopfeed.ArgumentError, match="500 rows"):
            data.x = torch.zeros(rows, 6)
    data.num_classes = 47
    assert data.num_classes == 47
    with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.build"):
        data.edge_index = data.edge_index.flip(0)


def test_a_learnt_table_is_joined_as_it_is_when_the_batch_is_taken(data):
    data.x = table = torch.nn.Parameter(torch.zeros(500, 1))
    for step, batch in enumerate(hopfeed.NeighborLoader(data, [2], batch_size=100)):
        assert batch.x.requires_grad
        assert (batch.x == step).all()
        table.data += 1


def test_copies_are_independent_and_deleting_hides(data):
    loader = hopfeed.NeighborLoader(copy.copy(data), [2])
    del loader.data.x, loader.data["edge_attr"]
    assert loader.data.x is None
    assert {"x", "y", "edge_attr"} & set(next(iter(loader)).keys()) == {"y"}
    data.extra = torch.arange(500)
    for other in (data.clone(), pickle.loads(pickle.dumps(data))):
        other.extra += 1
        batch = first_batch(other)
        assert torch.equal(batch.extra, batch.n_id + 1)
    assert (data.extra[0], "x" in data) == (0, True)


def test_a_pickle_holds_the_address_and_not_what_was_fetched(data, graph):
    data.edge_attr.sum()
    assert len(pickle.dumps(data)) < 3000
    assert np.array_equal(pickle.loads(pickle.dumps(data.x))[:], graph["x"])


def test_to_sets_where_batches_are_delivered(data):
    data.local = torch.ones(500)
    batch = first_batch(data.to("meta", "x"))
    assert (batch.x.is_meta, batch.y.is_meta, batch.local.is_meta) == (True, False, False)
    assert (data.x[:3].is_meta, data.y.is_meta) == (True, False)
    assert not first_batch(data, device="cpu").x.is_meta
    batch = first_batch(data.to("meta"))
    assert batch.y.is_meta & batch.edge_index.is_meta & batch.local.is_meta


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_batches_reach_a_gpu(data, graph):
    batch = first_batch(data.to("cuda"))
    assert batch.x.is_cuda
    assert np.array_equal(batch.x.cpu(), graph["x"][batch.n_id.cpu()])
    assert torch.equal(data.y[batch.n_id], batch.y)


@needs_pyg
def test_pygs_transforms_work_or_point_to_hopfeeds(data):
    from torch_geometric.transforms import NormalizeFeatures, ToUndirected

    normalised = NormalizeFeatures()(data.contiguous())
    assert torch.allclose(first_batch(normalised).x.sum(dim=1), torch.ones(1))
    assert first_batch(data).x.min() < 0
    with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.transforms"):
        ToUndirected()(data)


@needs_pyg
def test_batches_suit_pygs_own_tools(data):
    from torch_geometric.data import Data
    from torch_geometric.nn import GraphSAGE

    batch = first_batch(data, format="pyg")
    assert type(batch) is Data
    assert batch.validate()
    model = GraphSAGE(6, 4, num_layers=2)
    trimmed = model(
        batch.x,
        batch.edge_index,
        num_sampled_nodes_per_hop=batch.num_sampled_nodes,
        num_sampled_edges_per_hop=batch.num_sampled_edges,
    )
    assert torch.allclose(trimmed[:8], model(batch.x, batch.edge_index)[:8], atol=1e-6)


@pytest.mark.parametrize(
    "ids",
    [["007", "7", "x", "é"], [30, -2, 9007199254740993, 4], [2**64 - 1, 0, 1, 2], [0, 1, 2, 3]],
)
def test_original_ids_come_back_exactly(tmp_path, ids):
    (tmp_path / "n.csv").write_text("\n".join(map(str, ["id", *ids])), encoding="utf-8")
    (tmp_path / "e.csv").write_text(f"src,dst\n{ids[0]},{ids[1]}")
    assert cli("build", "g", "--edges=e.csv", "--nodes=n.csv", cwd=tmp_path).returncode == 0
    with hopfeed.serve(tmp_path / "g") as data:
        numbers = data.lookup(ids[::-1])
        assert numbers.tolist() == [3, 2, 1, 0]
        assert data.original_ids(numbers).tolist() == ids[::-1]
        assert data.lookup(data.original_ids([1])).tolist() == [1]
        with pytest.raises(hopfeed.NotFoundError, match='"55"'):
            data.lookup([55])
        with pytest.raises(hopfeed.OutOfRangeError, match=r"^nodes out of range: \[4\].* ids$"):
            data.original_ids([4])


def test_an_undirected_store_has_an_id_for_each_direction(tmp_path):
    (tmp_path / "e.csv").write_text("2,1\n0,0\n0,1\n")
    assert cli("build", "g", "--edges=e.csv", "--undirected", cwd=tmp_path).returncode == 0
    with hopfeed.serve(tmp_path / "g") as data:
        assert data.edge_index.tolist() == [[1, 0, 0, 2, 1], [2, 0, 1, 1, 0]]
        data.edge_weight = torch.tensor([10, 20, 30, 40, 50])
        batch = first_batch(data)
        assert torch.equal(batch.edge_weight, 10 * (batch.e_id + 1))


def test_a_graph_is_chosen_by_name(store):
    with Server(store, "--demo") as server:
        assert server.connect(graph="demo").num_nodes == 20_000
        with pytest.raises(hopfeed.ArgumentError, match=r'\["demo", "small"\]$'):
            server.connect()
        with pytest.raises(hopfeed.NotFoundError, match='no graph "big"'):
            server.connect(graph="big")
