"""PyG's `FeatureStore` and `GraphStore` over a connection."""

import pickle

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import CITES, EXTENDS, NODE_COUNTS, SOURCE, WRITES, build
from support import Server, cli, contents, needs_pyg, needs_pyg_lib, python

pytestmark = needs_pyg
GAPS = "--self-loops=remove"


@pytest.fixture(scope="module")
def hetero_server(tmp_path_factory):
    with Server(build(SOURCE, tmp_path_factory.mktemp("stores") / "papers")) as server:
        yield server


@pytest.fixture
def hetero(hetero_server):
    with hetero_server.view(format="torch") as data:
        yield data


@pytest.fixture(scope="module", params=["--undirected", GAPS, f"--undirected {GAPS}"])
def rebuilt(request, tmp_path_factory):
    """Its edge ids are not the input's rows. `w` tells an edge's ends."""
    folder = tmp_path_factory.mktemp("rebuilt")
    edges = [(0, 1), (0, 1), (2, 2), (3, 1), (1, 2), (3, 1), (0, 3)]
    rows = [f"{source},{target},{2**source + 2**target}" for source, target in edges]
    (folder / "edges.csv").write_text("\n".join(["src,dst,w", *rows]))
    flags = ["--edges=edges.csv", "--edge-column=w=w", *request.param.split()]
    done = cli("build", "store", *flags, cwd=folder)
    assert done.returncode == 0, done.stderr
    with hopfeed.serve(folder / "store") as data:
        yield data


def stores(data):
    return hopfeed.FeatureStore(data), hopfeed.GraphStore(data)


def listed(features):
    return {(attr.group_name, attr.attr_name) for attr in features.get_all_tensor_attrs()}


def expanded(pointers):
    return torch.repeat_interleave(pointers.diff())


def test_importing_hopfeed_imports_no_framework():
    code = "import hopfeed, sys; print([m for m in sys.modules if 'torch' in m or 'lightn' in m])"
    assert python(code).strip() == "[]"
    assert not hasattr(hopfeed, "FeatureStores")


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_rows_come_by_any_index_as_tensors(server, graph, format):
    features = hopfeed.FeatureStore(server.view(format=format))
    x = torch.from_numpy(graph["x"])
    lists = [torch.tensor([7, 2, 7]), np.array([499, 0]), torch.arange(0)]
    for index in [*lists, 3, slice(5, 50, 2), torch.from_numpy(graph["val_mask"])]:
        assert torch.equal(features.get_tensor(None, "x", index), x[index])
        assert features.get_tensor_size(None, "x", index) == x[index].shape
    assert torch.equal(features.get_tensor(attr_name="x", index=None), x)
    assert type(features.get_tensor("node", "x", lists[1], convert_type=True)) is np.ndarray
    assert np.array_equal(features[None, "edge_attr", lists[0]], graph["edge_attr"][lists[0]])
    with pytest.raises(hopfeed.OutOfRangeError, match="500"):
        features.get_tensor(None, "x", torch.tensor([500]))


def test_node_columns_are_listed_and_others_are_missing(data, graph):
    data.note, data.names = torch.zeros(3), ["a"] * 500
    features = hopfeed.FeatureStore(data)
    assert listed(features) == {(None, name) for name in ("x", "y", "train_mask", "val_mask")}
    attrs = features.get_all_tensor_attrs()
    for attr in attrs:
        attr.index = torch.tensor([4, 1])
    for attr, rows in zip(attrs, features.multi_get_tensor(attrs), strict=True):
        assert np.array_equal(rows, graph[attr.attr_name][[4, 1]])
    for group, name in [(None, "z"), (None, "edge_index"), ("paper", "x"), ("node", "edge_attr")]:
        assert features.get_tensor_size(group, name) is None
        assert not features.remove_tensor(group, name, None)
        with pytest.raises(KeyError, match="choose from"):
            features.get_tensor(group, name, None)


def test_groups_are_types(hetero):
    features = hopfeed.FeatureStore(hetero)
    of_nodes = {(key, name) for key in NODE_COUNTS for name in SOURCE[key]}
    assert listed(features) == of_nodes | {("venue", "n_id")}
    assert np.array_equal(features["author"].x[2:4], SOURCE["author"]["x"][2:4])
    assert np.array_equal(features.view().paper.y(), SOURCE["paper"]["y"])
    assert np.array_equal(features[CITES, "edge_attr"](), SOURCE[CITES]["edge_attr"])
    assert features.get_tensor_size("tag", "x") == (7, 2)


def test_putting_and_removing_change_the_view(data, graph):
    features, score = hopfeed.FeatureStore(data), torch.arange(500.0)
    assert features.put_tensor(score.clone(), None, "score", torch.arange(500))
    assert features.update_tensor(np.array([-1.0, -2.0]), None, "score", torch.tensor([9, 3]))
    score[[9, 3]] = torch.tensor([-1.0, -2.0])
    for rows, name, index in [(2, "x", torch.tensor([0, 1])), (2, "new", None), (2, "score", None)]:
        with pytest.raises(hopfeed.ArgumentError, match="needs 500 or 4000 rows"):
            features.update_tensor(torch.zeros(rows), None, name, index)
    with pytest.raises(hopfeed.ArgumentError, match="put whole"):
        features.put_tensor(score, None, "reversed", torch.arange(500).flip(0))
    assert features.remove_tensor(None, "y", None)

    batch = next(iter(hopfeed.NeighborLoader(data, [2], batch_size=20)))
    assert torch.equal(batch.score, score[batch.n_id])
    assert np.array_equal(batch.x, graph["x"][batch.n_id])
    assert "y" not in batch


def test_every_layout_holds_the_graphs_edges(data, graph):
    edges, ends = hopfeed.GraphStore(data), torch.from_numpy(graph["edge_index"])
    [attr] = edges.get_all_edge_attrs()
    assert (attr.edge_type, attr.size) == (None, (500, 500))
    assert torch.equal(torch.stack(edges[attr]), ends)
    row, pointers, order = edges.csc(store=True)
    assert torch.equal(torch.stack([row, expanded(pointers)]), ends[:, order])
    assert all(map(torch.equal, edges.get_edge_index(layout="csc"), (row, pointers)))
    pointers, col, order = edges.csr()
    assert torch.equal(torch.stack([expanded(pointers), col]), ends[:, order])
    assert all(map(torch.equal, edges.get_edge_index(None, "csr"), (pointers, col)))
    by_target = torch.stack(edges.get_edge_index(None, "coo", is_sorted=True))
    assert torch.equal(by_target, ends[:, ends[1].argsort(stable=True)])


def test_edge_types_have_their_own_sizes_and_can_be_hidden(hetero):
    edges = hopfeed.GraphStore(hetero)
    rows, pointers, orders = edges.csc()
    assert list(rows) == hetero.edge_types
    for key, row in rows.items():
        assert len(pointers[key]) == NODE_COUNTS[key[2]] + 1
        ends = torch.stack([row, expanded(pointers[key])])
        assert np.array_equal(ends, SOURCE[key]["edge_index"][:, orders[key].numpy()])
    assert [edges.remove_edge_index(WRITES, "coo") for _ in range(2)] == [True, False]
    assert WRITES not in hetero.edge_types
    with pytest.raises(KeyError):
        edges.get_edge_index(WRITES, "coo")


def test_edges_cannot_be_changed(data):
    edges = hopfeed.GraphStore(data)
    with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.build"):
        edges.put_edge_index((torch.arange(2), torch.arange(2)), None, "coo")
    with pytest.raises(hopfeed.ArgumentError, match="must stay"):
        edges.remove_edge_index(None, "coo")
    with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.connect"):
        hopfeed.GraphStore({})


def test_nothing_large_is_downloaded_whole(server, hetero_server):
    features, edges = stores(server.view(fetch_limit=3000))
    assert features.get_tensor_size(None, "x") == (500, 6)
    assert features.get_tensor(None, "x", torch.arange(9)).shape == (9, 6)
    with pytest.raises(hopfeed.LimitError, match="index fewer rows"):
        features.get_tensor(None, "x", None)
    typed = hopfeed.GraphStore(hetero_server.view(fetch_limit=3000))
    # Each type fits, and all together do not.
    assert list(typed.coo([WRITES, EXTENDS])[0]) == [WRITES, EXTENDS]
    for fetch in (edges.csc, lambda: edges.get_edge_index(None, "coo"), typed.csr):
        with pytest.raises(hopfeed.LimitError, match=r"hopfeed\.NeighborLoader"):
            fetch()


def test_edge_columns_line_up_with_coo_whatever_the_ids(rebuilt):
    data = rebuilt
    features, edges = stores(data)
    row, col = edges.get_edge_index(None, "coo")
    assert len(row) == data.num_edges
    assert torch.equal(features.get_tensor(None, "w", None), 2**row + 2**col)
    last = torch.tensor([len(row) - 1])
    assert features.get_tensor(None, "w", last) == (2**row + 2**col)[last]


def test_hopfeeds_loaders_take_the_pair(data):
    pair = pickle.loads(pickle.dumps(stores(data)))
    loaders = [hopfeed.NeighborLoader(each, [2], batch_size=200, seed=1) for each in (data, pair)]
    assert contents(loaders[0]) == contents(loaders[1])
    with pytest.raises(hopfeed.ArgumentError, match="one view"):
        hopfeed.NeighborLoader((pair[0], hopfeed.GraphStore(data)), [2])


@needs_pyg_lib
def test_pygs_loaders_run_on_a_plain_graph(data, graph):
    from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

    links = (None, data.edge_index[:, :50])
    for batch in [
        *NeighborLoader(stores(data), [3, 2], input_nodes=data.train_mask, batch_size=64),
        *LinkNeighborLoader(stores(data), [3], edge_label_index=links, batch_size=25),
    ]:
        assert np.array_equal(batch.x, graph["x"][batch.n_id])
        assert np.array_equal(batch.y, graph["y"][batch.n_id])
        assert np.array_equal(batch.n_id[batch.edge_index], graph["edge_index"][:, batch.e_id])


@needs_pyg_lib
def test_pygs_loader_runs_on_types_with_and_without_columns(hetero):
    from torch_geometric.loader import NeighborLoader

    [batch] = NeighborLoader(stores(hetero), [3, 2], input_nodes="paper", batch_size=60)
    assert batch["venue"].num_nodes == 5
    for key in ("paper", "author"):
        assert np.array_equal(batch[key].x, SOURCE[key]["x"][batch[key].n_id])
    for key, part in batch.edge_items():
        ends = [batch[end].n_id[row] for end, row in zip(key[::2], part.edge_index, strict=True)]
        assert np.array_equal(torch.stack(ends), SOURCE[key]["edge_index"][:, part.e_id.numpy()])


@needs_pyg_lib
def test_pygs_loader_finds_every_edge_whatever_the_ids(rebuilt):
    from torch_geometric.loader import NeighborLoader

    data = rebuilt
    features, edges = stores(data)
    [theirs] = NeighborLoader((features, edges), [-1], input_nodes=torch.arange(4), batch_size=4)
    [ours] = hopfeed.NeighborLoader(data, [-1], batch_size=4)
    assert sorted(theirs.edge_index.T.tolist()) == sorted(ours.edge_index.T.tolist())
    weights = features.get_tensor(None, "w", None)[theirs.e_id]
    assert torch.equal(weights, (2**theirs.edge_index).sum(0))
