"""The subgraph loaders beside PyG's own, with torch-sparse and METIS."""

from collections import Counter
from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import NODE_COUNTS, SOURCE, build
from sampling_support import EDGES
from support import with_engine

pytestmark = pytest.mark.skipif(
    not find_spec("torch_sparse"), reason="PyG's samplers need torch-sparse: run `make test-peers`"
)
OF_EDGES = ("e_id", "edge_attr", "edge_weight", *EDGES)


def fetched(data):
    """With the ids as columns, so that PyG's batches have them too."""
    from torch_geometric.data import Data

    ids = {"n_id": torch.arange(data.num_nodes), "e_id": torch.arange(data.num_edges)}
    return Data(**{name: value[:].clone() for name, value in data}, **ids)


def theirs(name):
    from torch_geometric import loader

    return getattr(loader, name)


def cut_into(parts, source, *arguments, **options):
    """PyG's `ClusterData`, with these parts in place of those of METIS."""
    kind = type("Given", (theirs("ClusterData"),), {"_metis": lambda *_: parts})
    return kind(source, *arguments, log=False, **options)


def assert_same(ours, expected):
    """But for the order of the edges."""
    assert type(ours) is type(expected)
    for own, store in zip(
        ours.stores, (expected[s._key] if s._key else expected for s in ours.stores), strict=True
    ):
        for name, value in store.items():
            found = own.num_nodes if name == "num_nodes" else own[name]
            if name in OF_EDGES:
                axis, pairs = -(name == "edge_index"), ((found, own), (value, store))
                found, value = (v.index_select(axis, edge_order(of)) for v, of in pairs)
            torch.testing.assert_close(found, value, rtol=0, atol=0, msg=name)


def edge_order(store):
    return torch.from_numpy(np.lexsort((store.e_id.numpy(), *store.edge_index.numpy())))


@pytest.fixture
def pair(view):
    data = view("random", "pyg")
    data.edge_weight, data.scale = torch.rand(200), torch.ones(3)
    return data, fetched(data)


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
@pytest.mark.parametrize("keeps", [False, True])
def test_the_same_parts_give_the_same_batches(pair, sparse_format, keeps, monkeypatch):
    data, source = pair
    options = {"sparse_format": sparse_format, "keep_inter_cluster_edges": keeps}
    ours = hopfeed.ClusterData(data, 5, **options)
    parts = torch.empty(40, dtype=torch.long)
    for number, part in enumerate(ours):
        parts[part.n_id] = number
    # PyG leaves the order within a part to a sort that need not be stable.
    stable = "torch_geometric.loader.cluster.index_sort"
    monkeypatch.setattr(stable, lambda values, max_value: values.sort(stable=True))
    expected = cut_into(parts, source, 5, **options)
    for name in ("partptr", "node_perm", "indptr", "index", "edge_perm"):
        assert getattr(ours.partition, name).equal(getattr(expected.partition, name))
    for index in range(5):
        assert_same(ours[index], expected[index])
    batches = {"batch_sampler": [[3, 0], [1], [4, 2, 0]]}
    loaders = hopfeed.ClusterLoader(ours, **batches), theirs("ClusterLoader")(expected, **batches)
    for both in zip(*loaders, strict=True):
        assert_same(*both)


@pytest.mark.parametrize("parts", [1, 3, 7, 40])
def test_random_node_loaders_give_the_same_batches(pair, parts):
    order = {"sampler": np.random.default_rng(0).permutation(40).tolist()}
    for options in ({}, order, {"drop_last": True}):
        ours = hopfeed.RandomNodeLoader(pair[0], parts, **options)
        for both in zip(ours, theirs("RandomNodeLoader")(pair[1], parts, **options), strict=True):
            assert_same(*both)


def test_random_node_loaders_give_the_same_batches_of_several_types(tmp_path):
    from torch_geometric.data import HeteroData

    source = HeteroData()
    for key, arrays in SOURCE.items():
        source[key].update({name: torch.from_numpy(each) for name, each in arrays.items()})
        if isinstance(key, str):
            source[key].update(
                {"n_id": torch.arange(NODE_COUNTS[key]), "num_nodes": NODE_COUNTS[key]}
            )
        else:
            source[key].e_id = torch.arange(source[key].num_edges)
    order = {"sampler": np.random.default_rng(0).permutation(source.num_nodes).tolist()}
    with with_engine(build(SOURCE, tmp_path / "typed")) as data:
        ours = hopfeed.RandomNodeLoader(data, 3, **order)
        for both in zip(ours, theirs("RandomNodeLoader")(source, 3, **order), strict=True):
            assert_same(*both)


@pytest.mark.parametrize("replace", [False, True])
def test_shadow_gives_the_same_batches_where_it_takes_all_neighbours(pair, replace):
    arguments = (2, 40, pair[1].chosen, replace)
    ours = hopfeed.ShaDowKHopSampler(pair[0], *arguments, batch_size=6)
    expected = theirs("ShaDowKHopSampler")(pair[1], *arguments, batch_size=6)
    for both in zip(ours, expected, strict=True):
        assert_same(*both)
        assert both[0].num_graphs == both[1].num_graphs


def assert_alike(ours, expected):
    """Two counts of the same chance differ by about the root of their sum."""
    assert len(expected) > 10
    for key in ours.keys() | expected.keys():
        assert abs(ours[key] - expected[key]) <= 4.5 * np.sqrt(ours[key] + expected[key]) + 1, key


def test_shadow_draws_nodes_as_often(pair):
    """Without replacement, torch-sparse's draws are not uniform."""
    torch.manual_seed(0)
    roots, counts = torch.arange(4).repeat(2000), []
    for kind, graph in zip(
        (hopfeed.ShaDowKHopSampler, theirs("ShaDowKHopSampler")), pair, strict=True
    ):
        [batch] = kind(graph, 3, 2, roots, True, batch_size=len(roots))
        counts.append(Counter(zip(roots[batch.batch].tolist(), batch.n_id.tolist(), strict=True)))
    assert_alike(*counts)


@pytest.mark.parametrize("graph", ["random", "undirected"])
@pytest.mark.parametrize(
    ("name", "sizes"), [("Node", (12,)), ("Edge", (6,)), ("RandomWalk", (4, 3))], ids=str
)
def test_graph_saint_draws_nodes_and_edges_as_often_and_has_the_same_norms(
    graph, name, sizes, view
):
    data, name = view(graph, "pyg"), f"GraphSAINT{name}Sampler"
    source, counts, norms = fetched(data), [], []
    # From a dead end, torch-sparse's walk takes another node's edge.
    assert source.edge_index[0].unique().numel() == 40
    torch.manual_seed(0)
    for kind, graph in ((getattr(hopfeed, name), data), (theirs(name), source)):
        counts.append(Counter())
        norms.append({})
        for batch in kind(graph, *sizes, 1000, 600, log=False):
            for of, ids, norm in (
                ("n", batch.n_id, batch.node_norm),
                ("e", batch.e_id, batch.edge_norm),
            ):
                keys = [(of, each) for each in ids.tolist()]
                counts[-1].update(keys)
                norms[-1].update(zip(keys, norm.tolist(), strict=True))
    assert_alike(*counts)
    ratios = [norms[0][key] / norms[1][key] for key, count in counts[1].items() if count > 50]
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)
    assert ratios == pytest.approx(np.ones(len(ratios)), abs=0.5)


def accuracy_after(loader, source, epochs):
    """Of a two-layer GraphSAGE, whose loss is weighted by `node_norm` where batches have it."""
    from torch_geometric.nn import GraphSAGE

    model = GraphSAGE(source.num_features, 16, 2, 7, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for batch in (batch for _ in range(epochs) for batch in loader):
        losses = torch.nn.functional.cross_entropy(
            model(batch.x, batch.edge_index), batch.y, reduction="none"
        )
        weights = batch.get("node_norm", 1.0) * ~batch.test_mask
        optimizer.zero_grad()
        ((losses * weights).sum() / weights.sum()).backward()
        optimizer.step()
    found = model.eval()(source.x, source.edge_index).argmax(1)
    return (found == source.y)[source.test_mask].float().mean().item()


@pytest.mark.parametrize("method", ["Cluster-GCN", "GraphSAINT"])
def test_accuracy_on_cora_equals_that_of_pygs_loader(method, cora):
    def make(module, graph):
        if method == "GraphSAINT":
            return module.GraphSAINTRandomWalkSampler(graph, 120, 2, 8, 20, log=False)
        clusters = module.ClusterData(graph, 32, log=False)
        return module.ClusterLoader(clusters, batch_size=4, shuffle=True)

    from torch_geometric import loader

    with with_engine(cora) as data:
        source, means = fetched(data), []
        for module, graph in ((hopfeed, data), (loader, source)):
            runs = []
            for seed in range(6):
                torch.manual_seed(seed)
                runs.append(accuracy_after(make(module, graph), source, epochs=5))
            means.append(np.mean(runs))
    print(method, means)
    assert means[0] > 0.8
    # Single runs vary by about 0.02.
    assert means[0] == pytest.approx(means[1], abs=0.025)
