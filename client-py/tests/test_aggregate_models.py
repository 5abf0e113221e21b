"""Whole models give the ordinary outputs and gradients on batches with `aggregate`."""

import copy
import runpy
from importlib.util import find_spec

import hopfeed
import pytest
import torch
from aggregate_support import aggregate_graphs, both_ways, make_loader  # noqa: F401
from block_support import needs_dgl
from sampling_support import FOLLOWS, RATED, RATES, SELLS, SOLD, assert_refused, once
from support import ROOT, needs_pyg
from torch.testing import assert_close

if find_spec("torch_geometric"):
    import torch_geometric.nn as pyg
    from torch_geometric.utils import trim_to_layer

TYPES = [RATES, RATED, FOLLOWS, SELLS, SOLD]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_step(model, out, ordinary_model, ordinary_out):
    """The parameters of the two models are in the same order."""
    assert_close(out, ordinary_out, rtol=1e-4, atol=1e-5)
    ours, theirs = (
        torch.autograd.grad(each.sin().sum(), list(module.parameters()), materialize_grads=True)
        for module, each in [(model, out), (ordinary_model, ordinary_out)]
    )
    assert theirs[0].any()
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def hop_sizes(batch):
    return {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }


@needs_pyg
@pytest.mark.parametrize("how", ["mean", "sum"])
@pytest.mark.parametrize("fanouts", [[3], [3, 2], [2, 2, 3]], ids=str)
@pytest.mark.parametrize("kind", ["node", "link"])
@pytest.mark.parametrize("trims", [False, True])
def test_graphsage(graphs, how, fanouts, kind, trims):
    theirs = pyg.GraphSAGE(37, 8, len(fanouts), 3, aggr=how)
    ours = hopfeed.nn.GraphSAGE(37, 8, len(fanouts), 3, aggr=how)
    ours.load_state_dict(theirs.state_dict())
    for whole, batch in both_ways(graphs("plain", "pyg"), kind, fanouts, how):
        seeds = batch.num_sampled_nodes[0]
        sizes = hop_sizes if trims else lambda batch: {}
        out = ours(batch.x, batch.edge_index, x_agg=batch.x_agg, **sizes(batch))
        expected = theirs(whole.x, whole.edge_index, **sizes(whole))
        assert torch.equal(ours(whole.x, whole.edge_index, **sizes(whole)), expected)
        assert len(out) <= len(expected)
        assert_same_step(ours, out[:seeds], theirs, expected[:seeds])


@needs_pyg
def test_attention_in_later_layers_with_trim_to_layer(graphs):
    first = hopfeed.nn.SAGEConv(-1, 8, normalize=True)
    layers = torch.nn.ModuleList([first, pyg.GATConv(8, 8), pyg.SAGEConv(8, 3, "max")])

    def run(batch, x_agg=None):
        nodes, edges, edge_index = (
            batch.num_sampled_nodes,
            batch.num_sampled_edges,
            batch.edge_index,
        )
        h = first(batch.x, edge_index, x_agg=x_agg)
        for index in (1, 2):
            h, edge_index, _ = trim_to_layer(index, nodes, edges, h, edge_index)
            h = layers[index](h.tanh(), edge_index)
        return h[: batch.batch_size]

    for whole, batch in both_ways(graphs("plain", "pyg"), "node", [2, 2, 3]):
        assert_same_step(layers, run(batch, batch.x_agg), layers, run(whole))


@needs_pyg
def test_gin_by_hand(graphs):
    gin = pyg.GINConv(pyg.MLP([37, 8, 3], norm=None), eps=0.3, train_eps=True)
    for whole, batch in both_ways(graphs("plain", "pyg"), "node", [4], "sum"):
        out = gin.nn((1 + gin.eps) * batch.x + batch.x_agg)
        assert_same_step(gin, out, gin, gin(whole.x, whole.edge_index)[: batch.batch_size])


def hetero_layers(library, how="mean"):
    return torch.nn.ModuleList(
        pyg.HeteroConv({key: each.SAGEConv((-1, -1), 6, how) for key in TYPES}, "mean")
        for each in (library, pyg)
    )


@needs_pyg
@pytest.mark.parametrize("how", ["mean", "sum"])
@pytest.mark.parametrize("is_converted", [False, True])
def test_hetero_conv(graphs, how, is_converted):
    def run(layers, batch):
        x_agg = batch.collect("x_agg", allow_empty=True)
        h = layers[0](batch.x_dict, batch.edge_index_dict, x_agg_dict=x_agg)
        h = layers[1]({key: each.tanh() for key, each in h.items()}, batch.edge_index_dict)
        return h["item"][: batch["item"].batch_size]

    pairs = both_ways(graphs("typed", "pyg"), "node", [3, 2], how)
    theirs, ours = hetero_layers(pyg, how), hetero_layers(hopfeed.nn, how)
    run(theirs, pairs[0][0])  # Makes the lazy parameters.
    if is_converted:
        ours[0], ours[1] = hopfeed.nn.first_layer(theirs[0]), theirs[1]
        assert list(map(id, ours.parameters())) == list(map(id, theirs.parameters()))
    ours.load_state_dict(theirs.state_dict())
    for whole, batch in pairs:
        assert torch.equal(run(ours, whole), run(theirs, whole))
        assert_same_step(ours, run(ours, batch), theirs, run(theirs, whole))


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList([hopfeed.nn.SAGEConv(-1, 6), pyg.SAGEConv(6, 6)])

    def forward(self, x, edge_index, x_agg=None):
        return self.convs[1](self.convs[0](x, edge_index, x_agg=x_agg).relu(), edge_index)


@needs_pyg
@pytest.mark.parametrize("is_stock", [False, True])
def test_to_hetero(graphs, is_stock):
    data = graphs("typed", "pyg")
    pairs = both_ways(data, "node", [3, 2])
    plain = hopfeed.nn.GraphSAGE(-1, 6, 2) if is_stock else TwoLayers()
    ours = pyg.to_hetero(plain, data.metadata(), input_map={"x_agg": "edge"})
    theirs = pyg.to_hetero(pyg.GraphSAGE(-1, 6, 2), data.metadata())
    theirs(pairs[0][0].x_dict, pairs[0][0].edge_index_dict)
    ours.load_state_dict(theirs.state_dict())
    for whole, batch in pairs:
        seeds = batch["item"].batch_size
        out = ours(batch.x_dict, batch.edge_index_dict, x_agg=batch.x_agg_dict)["item"]
        expected = theirs(whole.x_dict, whole.edge_index_dict)["item"]
        assert torch.equal(
            copy.deepcopy(ours)(whole.x_dict, whole.edge_index_dict)["item"], expected
        )
        assert_same_step(ours, out[:seeds], theirs, expected[:seeds])

    unmapped = pyg.to_hetero(plain, data.metadata())
    inputs = (batch.x_dict, batch.edge_index_dict)
    assert_refused(lambda: unmapped(*inputs, x_agg=batch.x_agg_dict), ValueError, "input_map|x_agg")


@needs_pyg
def test_light_blocks(graphs):
    layers = torch.nn.ModuleList([hopfeed.nn.SAGEConv(37, 8), pyg.SAGEConv(8, 3)])
    for (*_, whole), (*_, [block]) in both_ways(graphs("plain", "torch"), "block", [3, 2]):
        h = layers[0](block.srcdata["x"], x_agg=block.srcdata["x_agg"])
        expected = whole[0].srcdata["x"]
        for layer, each in zip(layers, whole, strict=True):
            expected = layer(each.bipartite(expected), each.edge_index)
        assert_same_step(layers, layers[1](block.bipartite(h), block.edge_index), layers, expected)


@needs_pyg
def test_light_blocks_of_several_types(graphs):
    layers = hetero_layers(hopfeed.nn)
    for (*_, whole), (*_, [block]) in both_ways(graphs("typed", "torch"), "block", [3, 2]):
        h = layers[0](block.srcdata["x"], x_agg_dict=block.x_agg_dict)
        out = layers[1](block.bipartite(h), block.edge_index_dict)
        expected = whole[0].srcdata["x"]
        for layer, each in zip(layers, whole, strict=True):
            expected = layer(each.bipartite(expected), each.edge_index_dict)
        assert_same_step(layers, out["item"], layers, expected["item"])


@needs_dgl
def test_dgls_sageconv(graphs):
    from dgl.nn import SAGEConv

    first, second = layers = torch.nn.ModuleList([SAGEConv(37, 8, "mean"), SAGEConv(8, 3, "mean")])
    for (*_, whole), (*_, [block]) in both_ways(graphs("plain"), "block", [3, 2], format="dgl"):
        h = first.fc_self(block.srcdata["x"]) + first.fc_neigh(block.srcdata["x_agg"])
        expected = second(whole[1], first(whole[0], whole[0].srcdata["x"]).relu())
        assert_same_step(layers, second(block, h.relu()), layers, expected)


@needs_pyg
@pytest.mark.parametrize(("own", "sent"), [("mean", "sum"), ("sum", "mean")])
@pytest.mark.parametrize("options", [{}, {"transfer_dtype": "int8", "cache": 0.2, "device": "cpu"}])
def test_the_other_reduction_is_refused(graphs, own, sent, options):
    def first(graph, kind):
        return next(
            iter(make_loader(graphs(graph, "pyg"), kind, [2, 2], aggregate=sent, **options))
        )

    def refused(layer, *inputs, **named):
        assert_refused(lambda: layer(*inputs, **named), ValueError, f"{own}, but x_agg is a {sent}")

    batch, typed = first("plain", "node"), first("typed", "link")
    refused(hopfeed.nn.GraphSAGE(37, 8, 2, aggr=own), batch.x, batch.edge_index, x_agg=batch.x_agg)
    hetero = hetero_layers(hopfeed.nn, own)[0]
    refused(hetero, typed.x_dict, x_agg_dict=typed.x_agg_dict)
    rows, block = first("plain", "block")[2][0].srcdata, first("typed", "block")[2][0]
    refused(hopfeed.nn.SAGEConv(37, 8, own), rows["x"], x_agg=rows["x_agg"])
    refused(hetero, block.srcdata["x"], x_agg_dict=block.x_agg_dict)


@needs_pyg
def test_edges_without_their_last_hop_need_their_aggregate(graphs):
    batch = next(iter(make_loader(graphs("plain", "pyg"), "node", [2, 2], aggregate="mean")))
    model = hopfeed.nn.GraphSAGE(37, 8, 2)
    assert_refused(lambda: model(batch.x, batch.edge_index), ValueError, "lacks the last hop")


@needs_pyg
@pytest.mark.parametrize("kind", ["node", "link"])
def test_trimming_with_a_type_whose_features_are_assigned(graphs, kind):
    data, layers = graphs("bare_shops", "pyg"), hetero_layers(hopfeed.nn)
    data["shop"].x = torch.randn(data["shop"].num_nodes, 3)

    def run(batch):
        x_agg, edges = batch.collect("x_agg", allow_empty=True), batch.edge_index_dict
        counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        h, edges, _ = trim_to_layer(
            1, *counts, layers[0](batch.x_dict, edges, x_agg_dict=x_agg), edges
        )
        return layers[1](h, edges)["item"][: counts[0]["item"][0]]

    fanouts = {key: [3, 0 if key == SELLS else 2] for key in TYPES}
    for whole, batch in both_ways(data, kind, fanouts):
        assert_same_step(layers, run(batch), layers, run(whole))


@once
@needs_pyg
def test_the_example_learns_with_every_saving():
    example = runpy.run_path(str(ROOT / "client-py/examples/train_sage.py"))
    flags = "--aggregate=mean --transfer-dtype=int8 --cache=0.2 --epochs=1 --device=cpu"
    with hopfeed.serve(demo=True) as data:
        args = example["arguments"]().parse_args(flags.split())
        accuracy, loader = example["run"](data, hopfeed.NeighborLoader, args)
        assert "x_agg" in next(iter(loader))
    # A node's own features alone give about 0.4.
    assert accuracy > 0.9
    assert example["arguments"]().parse_args(["--cache=2GB"]).cache == "2GB"


@needs_pyg
@pytest.mark.parametrize("graph", ["plain", "typed"])
def test_a_transform_may_not_pass_over_the_aggregate(graphs, graph):
    from torch_geometric.transforms import NormalizeFeatures, ToDevice

    def first(transform):
        loader = make_loader(
            graphs(graph, "pyg"), "node", [2], aggregate="sum", transform=transform
        )
        return next(iter(loader))

    def doubled(*names):
        return lambda batch: batch.apply_(lambda rows: rows.mul_(2), *names)

    for transform in (NormalizeFeatures(), doubled("x")):
        with pytest.raises(hopfeed.ArgumentError, match="transform changed x"):
            first(transform)
    expected = first(ToDevice("cpu")).apply(lambda rows: 2 * rows, "x", "x_agg")
    assert_close(first(doubled("x", "x_agg")).to_dict(), expected.to_dict())
