"""What PyG's examples ask of a data set, of a loader for inference, and of a small `HeteroData`."""

import copy
import pickle
from operator import attrgetter

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import CITES, SOURCE, build, check_batch
from hopfeed import ArgumentError, NeighborLoader
from support import cli, needs_pyg, needs_pyg_lib, with_engine


@pytest.fixture
def typed(tmp_path):
    with with_engine(build(SOURCE, tmp_path / "g"), format="torch") as data:
        yield data


def test_a_view_is_a_data_set_of_one_graph(data, typed):
    for dataset in (data, typed):
        assert dataset[0] is dataset[-1] is dataset[np.int64(0)] is dataset
        assert dataset.processed_dir is None
        # As for PyG's graphs, and not as for its data sets.
        assert len(dataset) == len(dataset.keys()) > 1
        with pytest.raises(IndexError, match=r"one graph, data\[0\]"):
            dataset[1]


def test_calling_a_view_gives_the_named_columns(data, graph):
    found = dict(data("val_mask", "test_mask", "train_mask"))
    assert list(found) == ["val_mask", "train_mask"]
    assert np.array_equal(found["val_mask"], graph["val_mask"])


@needs_pyg
def test_a_data_sets_transform_is_applied(data, graph):
    from torch_geometric.transforms import NormalizeFeatures

    data.transform = NormalizeFeatures()
    batch = next(iter(NeighborLoader(data[0], [2], batch_size=9)))
    torch.testing.assert_close(batch.x.sum(1), torch.ones(batch.num_nodes))
    assert "transform" not in batch
    assert np.array_equal(data.x, graph["x"])


@needs_pyg
def test_hopfeeds_transforms_stand_for_pygs_module(data):
    import hopfeed.transforms as T
    from torch_geometric import transforms

    assert T.Compose is transforms.Compose
    data.transform = T.Compose([T.NormalizeFeatures(), T.ToUndirected(), T.RandomLinkSplit()])
    train, _, test = parts = data[0]
    assert train.is_undirected()
    assert train.num_edges < test.num_edges
    torch.testing.assert_close(train.x.sum(1), torch.ones(data.num_nodes))
    with pytest.raises(ArgumentError, match=r"tuple of 3 views.*pass one"):
        NeighborLoader(parts, [2])
    assert not hasattr(T, "ToUndirectd")
    assert not hasattr(T, "__wrapped__")


@needs_pyg
@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("fetch_limit", [0, 1 << 20])
@pytest.mark.parametrize(
    ("name", "arguments", "is_typed"),
    [
        ("loader.RandomNodeLoader", [4], False),
        ("loader.RandomNodeLoader", [4], True),
        ("utils.train_test_split_edges", [], False),
        ("transforms.ToSparseTensor", [], False),
        ("transforms.AddMetaPaths", [[[CITES, CITES]]], True),
        # Without the compiled packages, these ask for torch-sparse first.
        pytest.param("loader.ClusterData", [4], False, marks=needs_pyg_lib),
        pytest.param("loader.GraphSAINTEdgeSampler", [4], False, marks=needs_pyg_lib),
        pytest.param("loader.GraphSAINTRandomWalkSampler", [4, 2], False, marks=needs_pyg_lib),
        pytest.param("loader.HGTLoader", [[4], "paper"], True, marks=needs_pyg_lib),
    ],
)
def test_pygs_own_name_a_remedy(server, papers, name, arguments, is_typed, fetch_limit):
    import torch_geometric

    found = attrgetter(name)(torch_geometric)
    call = found(*arguments) if "transforms" in name else lambda data: found(data, *arguments)
    options = {"format": "pyg", "fetch_limit": fetch_limit}
    view = with_engine(papers, **options) if is_typed else server.view(**options)
    with view as data, pytest.raises(hopfeed.Error, match=r"hopfeed\.(transforms|NeighborLoader)"):
        next(iter(call(data)))


@needs_pyg
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_loader_takes_to_sparse_tensor(server):
    from torch_geometric.transforms import ToSparseTensor

    with server.view(format="pyg") as data:
        model = sage(data)
        plain, sparse = (
            next(iter(NeighborLoader(data, [3, 3], batch_size=9, seed=0, transform=transform)))
            for transform in (None, ToSparseTensor())
        )
        torch.testing.assert_close(model(sparse.x, sparse.adj_t), model(plain.x, plain.edge_index))


def test_a_cluster_loader_of_a_view_points_to_cluster_data(data):
    with pytest.raises(ArgumentError, match=r"is a view; pass hopfeed\.ClusterData"):
        hopfeed.ClusterLoader(data)


def sage(data):
    from torch_geometric.nn import GraphSAGE

    torch.manual_seed(0)
    return GraphSAGE(data.num_features, 8, 2, data.num_classes).eval()


def on_the_whole_graph(model, graph):
    return model(torch.from_numpy(graph["x"]), torch.from_numpy(graph["edge_index"]))


@needs_pyg
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_layerwise_loop_works_beyond_the_fetch_limit(server, graph, is_bare):
    with server.view(format="pyg", fetch_limit=8000) as dataset:
        data, model = dataset[0].to("cpu", "x", "y"), sage(dataset)
        loader = NeighborLoader(copy.copy(data), [-1], batch_size=16, num_workers=6)
        if is_bare:
            del loader.data.x, loader.data.y
            loader.data.num_nodes, loader.data.n_id = data.num_nodes, torch.arange(data.num_nodes)
        assert len(loader.dataset) == data.x.size(0) == 500
        x_all = data.x
        for conv, activation in zip(model.convs, (torch.relu, torch.clone), strict=True):
            parts = []
            for batch in loader:
                assert ("x" in batch) != is_bare
                x = x_all[batch.n_id.to(x_all.device)].to("cpu")
                parts.append(activation(conv((x, x[: batch.batch_size]), batch.edge_index)))
            x_all = torch.cat(parts)
        torch.testing.assert_close(x_all, on_the_whole_graph(model, graph))

        for needs_it_all in (lambda: model(data.x, data.edge_index), lambda: data.x.to("cpu")):
            with pytest.raises(hopfeed.LimitError, match=r"hopfeed\.infer"):
                needs_it_all()


@needs_pyg
@pytest.mark.parametrize("cache", [False, True])
def test_pygs_own_inference_takes_a_loader(server, graph, cache):
    with server.view(format="pyg") as data:
        model, loader = sage(data), NeighborLoader(data, [-1], batch_size=64)
        out = model.inference(loader, cache=cache)
        torch.testing.assert_close(out, on_the_whole_graph(model, graph))
        assert not isinstance(loader, torch.utils.data.DataLoader)
        assert type(pickle.loads(pickle.dumps(loader))) is loader.__class__ is NeighborLoader
        with pytest.raises(AttributeError):
            loader.node_sampler.num_neighbors = [5]


@needs_pyg
@pytest.mark.parametrize(
    "options",
    [
        {"num_neighbors": [-1, -1]},
        {"input_nodes": torch.arange(500).flip(0)},
        {"input_nodes": [0, 1]},
        {"shuffle": True},
        {"drop_last": True},
        {"sampler": range(500)},
        {"world_size": 2, "rank": 0},
        {"aggregate": "mean"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_inference_points_to_infer_where_its_rows_would_be_wrong(server, options):
    with server.view(format="pyg") as data:
        loader = NeighborLoader(data, **{"num_neighbors": [-1], "batch_size": 64} | options)
        with pytest.raises(ArgumentError, match=rf"{next(iter(options))}.*hopfeed\.infer"):
            sage(data).inference(loader)


# Nodes and edges both have `y`, which a plain graph could not hold.
PAPERS = {"paper": SOURCE["paper"], CITES: SOURCE[CITES] | {"y": np.arange(60)}}


def hetero_data():
    from torch_geometric.data import HeteroData

    return HeteroData.from_dict(
        {key: {n: torch.from_numpy(v) for n, v in own.items()} for key, own in PAPERS.items()}
    )


@pytest.fixture(scope="module")
def papers(tmp_path_factory):
    """By a spec, so that it needs no PyG."""
    path = tmp_path_factory.mktemp("papers") / "g"
    build(PAPERS | {CITES: SOURCE[CITES]}, path)
    np.save(path.parent / "y.npy", PAPERS[CITES]["y"])
    spec = path.parent / "graph.toml"
    spec.write_text(f'heterogeneous = true\n{spec.read_text()}\ncolumns.y = "y.npy"')
    hopfeed.build(spec, path, overwrite=True)
    return path


def test_a_spec_keeps_one_type_of_each_kind_heterogeneous(papers):
    with with_engine(papers, format="numpy") as data:
        assert data["paper"] is not data
        assert data.y_dict.keys() == PAPERS.keys()
        for view in (data, data.refresh(), pickle.loads(pickle.dumps(data))):
            check_batch(next(iter(NeighborLoader(view, [3, 3], batch_size=9))), PAPERS)
        links = next(iter(hopfeed.LinkNeighborLoader(data, [3], neg_sampling="binary")))
        assert links[CITES].edge_label.tolist() == [1, 0]


def test_its_blocks_are_as_dgl_has_those_of_one_type(papers):
    with with_engine(papers, format="torch") as data:
        loader = hopfeed.BlockLoader(data, [-1, -1], [3, 4], batch_size=2, aggregate="sum")
        inputs, outputs, [block] = next(iter(loader))
        assert outputs.tolist() == [3, 4]
        assert np.array_equal(block.srcdata["feat"], PAPERS["paper"]["x"][inputs])
        assert torch.equal(block.edata["y"], block.edata["_ID"])
        assert block.srcdata["x_agg"] is block.x_agg_dict[CITES]
        *_, [block] = next(iter(hopfeed.BlockLoader(data, [2], [3], history=["x"])))
        assert block.dstdata["history_mean"].shape == (1, 4)


@needs_pyg
def test_a_hetero_data_of_one_type_stays_one(tmp_path):
    from torch_geometric.data import HeteroData
    from torch_geometric.nn import GraphSAGE, to_hetero

    graph = hetero_data()
    hopfeed.build(graph, tmp_path / "g")
    model = to_hetero(GraphSAGE(4, 8, 2), graph.metadata()).eval()
    expected = model(graph.x_dict, graph.edge_index_dict)["paper"]
    with with_engine(tmp_path / "g") as data:
        assert isinstance(data, HeteroData)
        assert data.metadata() == graph.metadata()
        batch = next(iter(NeighborLoader(data, [-1, -1], ("paper", [5, 6]), batch_size=2)))
        assert isinstance(batch, HeteroData)
        check_batch(batch, PAPERS)
        out = model(batch.x_dict, batch.edge_index_dict)["paper"]
        torch.testing.assert_close(out[:2], expected[5:7])
        torch.testing.assert_close(hopfeed.infer(model, data)["paper"].values, expected)


@needs_pyg
def test_it_stays_one_through_later_changes(tmp_path):
    store = tmp_path / "g"
    hopfeed.build(hetero_data(), store)
    with with_engine(store, format="numpy") as data:
        np.save(tmp_path / "z.npy", np.arange(60))
        (tmp_path / "add.toml").write_text('[edges."paper/cites/paper"]\ncolumns.x = "z.npy"')
        for command in (["add", store, "--spec=add.toml"], ["compact", store]):
            done = cli(*command, cwd=tmp_path)
            assert done.returncode == 0, done.stderr
        assert data.refresh().x_dict.keys() == PAPERS.keys()
