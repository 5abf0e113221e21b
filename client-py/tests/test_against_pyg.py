"""Differential tests against PyG's own loader, with its compiled sampler."""

import hopfeed
import numpy as np
import pytest
import torch
from support import needs_pyg_lib, random_graph, with_engine

pytestmark = needs_pyg_lib


def tensors(graph):
    from torch_geometric.data import Data

    return Data(**{name: torch.as_tensor(value) for name, value in graph.items()})


def both(source, data, *arguments, **options):
    from torch_geometric.loader import NeighborLoader

    ours = hopfeed.NeighborLoader(data, *arguments, **options)
    theirs = NeighborLoader(source, *arguments, **options)
    assert (len(ours), len(ours.dataset)) == (len(theirs), len(theirs.dataset))
    return zip(ours, theirs, strict=True)


def canonical(batch):
    """Sorts each hop's nodes by number and edges by id: PyG's order follows the input's."""

    def order(ids, counts):
        hop = torch.repeat_interleave(torch.tensor(counts))
        return torch.from_numpy(np.lexsort((ids, hop)))

    nodes = order(batch.n_id, batch.num_sampled_nodes)
    edges = order(batch.e_id, batch.num_sampled_edges)
    values = batch.to_dict() | {"edge_index": batch.n_id[batch.edge_index].T}
    values["seeds"] = batch.n_id[: batch.batch_size]
    for name, value in values.items():
        if name in ("edge_index", "e_id", "edge_attr"):
            values[name] = value[edges]
        elif torch.is_tensor(value) and name not in ("input_id", "seeds"):
            values[name] = value[nodes]
    return values


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert type(ours[name]) is type(value), name
        if torch.is_tensor(value):
            assert ours[name].dtype == value.dtype, name
            assert torch.equal(ours[name], value), name
        else:
            assert ours[name] == value, name


@pytest.mark.parametrize("hops", [1, 2, 3])
@pytest.mark.parametrize("seeds", ["all", "mask", "list"])
@pytest.mark.parametrize("replace", [False, True])
def test_full_neighbourhoods_are_pygs(tmp_path, hops, seeds, replace):
    source = tensors(random_graph(nodes=300, edges=700, seed=hops))
    source.half_x = source.x.half()
    hopfeed.build(source, tmp_path / "g", partitions=2)
    input_nodes = {"all": None, "mask": source.train_mask, "list": torch.randperm(300)[:99]}[seeds]
    with with_engine(tmp_path / "g") as data:
        options = {"input_nodes": input_nodes, "batch_size": 16, "replace": replace}
        for ours, theirs in both(source, data, [-1] * hops, **options):
            assert type(ours) is type(theirs)
            assert_same(canonical(ours), canonical(theirs))


def test_a_graph_without_features_has_pygs_attributes(tmp_path):
    source = tensors({"edge_index": [[0, 1], [1, 2]]})
    source.num_nodes = 4
    hopfeed.build(source, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        for ours, theirs in both(source, data, [-1, -1]):
            assert_same(ours.to_dict(), theirs.to_dict())


def test_full_neighbourhoods_of_cora_are_pygs(cora):
    with with_engine(cora) as data:
        source = tensors({name: column[:] for name, column in data})
        for ours, theirs in both(source, data, [-1, -1], batch_size=128):
            assert_same(canonical(ours), canonical(theirs))


@pytest.mark.parametrize("replace", [False, True])
def test_sampled_batches_are_as_large_as_pygs(store, graph, replace):
    torch.manual_seed(0)
    with with_engine(store) as data:
        pairs = [
            pair
            for _ in range(10)
            for pair in both(tensors(graph), data, [4, 3], batch_size=4, replace=replace)
        ]
    assert all(ours.num_sampled_edges[0] == theirs.num_sampled_edges[0] for ours, theirs in pairs)
    sizes = np.mean([[(b.num_nodes, b.num_edges) for b in pair] for pair in pairs], axis=0)
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)
