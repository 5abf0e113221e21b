"""Differential tests against DGL's own samplers, and its layers on our blocks."""

import subprocess
import sys
from collections import Counter

import hetero_support as hetero
import hopfeed
import numpy as np
import pytest
import torch
from block_support import ID, edge_list, global_ends, same
from hopfeed import BlockLoader, LinkBlockLoader
from support import ROOT, Server, public_graph, random_graph, with_engine

dgl = pytest.importorskip("dgl", reason="needs DGL: run `make test-peers`")
pytestmark = pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
sampling = dgl.dataloading


def plain_source():
    arrays = {key: torch.from_numpy(value) for key, value in random_graph(200, 900).items()}
    graph = dgl.graph(tuple(arrays["edge_index"]), num_nodes=200)
    graph.ndata.update(feat=arrays["x"], label=arrays["y"])
    weights = torch.arange(900) % 4
    graph.edata.update(feat=arrays["edge_attr"], p=weights.float() ** 2, open=weights > 1)
    return graph


def mirrored_source():
    """No pair of nodes has two edges one way. Edge `i` and edge `i + 300` are reverses."""
    lower, upper = torch.triu_indices(100, 100, 1)[:, ::16][:, :300]
    return dgl.graph((torch.cat([lower, upper]), torch.cat([upper, lower])), num_nodes=100)


def typed_source():
    ends = {key: tuple(hetero.SOURCE[key]["edge_index"]) for key in hetero.EDGE_COUNTS}
    graph = dgl.heterograph(ends, hetero.NODE_COUNTS)
    for key, count in hetero.NODE_COUNTS.items():
        graph.nodes[key].data["feat"] = torch.arange(count * 4.0).view(-1, 4).sin()
    graph.nodes["paper"].data["label"] = torch.arange(60) % 3
    return graph


def relations_source():
    """With one node type, DGL gives tensors for the nodes and dicts for the edges."""
    ends = {("user", name, "user"): ([0, 1, 2], [n, 2, 0]) for n, name in enumerate("ba")}
    graph = dgl.heterograph(ends)
    graph.ndata.update(feat=torch.eye(3), label=torch.arange(3))
    return graph


SOURCES = {
    "plain": plain_source(),
    "mirrored": mirrored_source(),
    "typed": typed_source(),
    "relations": relations_source(),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """By name, a DGL graph and its view."""
    folder = tmp_path_factory.mktemp("dgl")
    for name, graph in SOURCES.items():
        hopfeed.build(graph, folder / name, partitions=2)
    with Server(*(folder / name for name in SOURCES)) as server:
        yield {name: (graph, server.view(graph=name)) for name, graph in SOURCES.items()}


@pytest.fixture(autouse=True)
def seeded():
    dgl.seed(0)
    torch.manual_seed(0)


def their_sampler(fanouts, **options):
    return sampling.NeighborSampler(fanouts, fused=False, **options)


def both(graph, data, fanouts, seeds, batch_size, **options):
    theirs = sampling.DataLoader(
        graph, seeds, their_sampler(fanouts, **options), batch_size=batch_size
    )
    ours = BlockLoader(data, fanouts, seeds, batch_size=batch_size, format="dgl", **options)
    assert len(ours) == len(theirs)
    return zip(ours, theirs, strict=True)


def both_of_links(graph, data, fanouts, ids, batch_size, **options):
    sampler = sampling.as_edge_prediction_sampler(their_sampler(fanouts), **options)
    theirs = sampling.DataLoader(graph, ids, sampler, batch_size=batch_size)
    ours = LinkBlockLoader(data, fanouts, ids, batch_size=batch_size, format="dgl", **options)
    return zip(ours, theirs, strict=True)


def assert_same_rows(ours, theirs, names=()):
    """Up to the order of the rows, which in DGL follows the input's."""
    if len(theirs.get(ID, ())) == 0 == len(ours.get(ID, ())):
        return
    for name in (ID, *(name for name in names if name in theirs)):
        same(ours[name][ours[ID].argsort()], theirs[name][theirs[ID].argsort()])


def assert_same_blocks(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert type(own) is type(other)
        assert (own.ntypes, own.canonical_etypes) == (other.ntypes, other.canonical_etypes)
        for key in other.srctypes:
            assert_same_rows(own.srcnodes[key].data, other.srcnodes[key].data, ["feat"])
            assert_same_rows(own.dstnodes[key].data, other.dstnodes[key].data, ["feat"])
        for key in other.canonical_etypes:
            assert_same_rows(own.edges[key].data, other.edges[key].data, ["feat", "p"])
            if other.num_edges(key):
                ends = [
                    global_ends(b, key)[:, b.edges[key].data[ID].argsort()] for b in (own, other)
                ]
                same(*ends)


def assert_same_batches(pairs):
    for ours, theirs in pairs:
        assert type(ours[0]) is type(theirs[0])
        torch.testing.assert_close(ours[1], theirs[1])
        assert_same_blocks(ours[2], theirs[2])
        torch.testing.assert_close(ours[2][-1].dstdata["label"], theirs[2][-1].dstdata["label"])


@pytest.mark.parametrize("fanouts", [[-1], [-1, -1, -1], [-1, 0], [0, -1]], ids=str)
@pytest.mark.parametrize("options", [{}, {"prob": "p"}, {"mask": "open"}], ids=str)
def test_full_neighbourhoods_are_dgls(served, fanouts, options):
    assert_same_batches(both(*served["plain"], fanouts, torch.randperm(200)[:20], 8, **options))


def test_full_heterogeneous_neighbourhoods_are_dgls(served):
    graph, data = served["typed"]
    layers = [{key: -(n % 2) for n, key in enumerate(graph.etypes, layer)} for layer in (0, 1)]
    seeds = {"paper": torch.randperm(60)[:20]}
    assert_same_batches(both(graph, data, [-1, *layers], seeds, 8))
    assert_same_batches(both(graph, data, [-1, -1], seeds | {"tag": torch.arange(7)}, 27))
    for seeds in (torch.tensor([2, 0]), {"user": torch.tensor([2, 0])}):
        assert_same_batches(both(*served["relations"], [-1, -1], seeds, 1))


def test_full_neighbourhoods_of_acm_are_dgls(acm):
    with with_engine(acm) as data:
        graph = dgl.heterograph({key: tuple(e[:]) for key, e in data.edge_index_dict.items()})
        graph.nodes["paper"].data["label"] = data["paper"].y[:]
        del data["paper"].x, data["author"].x
        seeds = {"paper": data["paper"].train_mask[:].nonzero().view(-1)[:96]}
        assert_same_batches(both(graph, data, [-1, -1], seeds, 32))

        ids = {"written_by": torch.randperm(13407)[:96]}
        options = {"exclude": "reverse_types", "reverse_etypes": {"written_by": "rev_written_by"}}
        assert_same_links(both_of_links(graph, data, [-1, -1], ids, 32, **options))


def test_weighted_blocks_of_bitcoin_otc_are_dgls(tmp_path):
    table = np.loadtxt(public_graph("bitcoin_otc") / "soc-sign-bitcoinotc.csv.gz", delimiter=",")
    graph = dgl.graph(tuple(torch.from_numpy(table[:, :2].T).long()))
    graph.edata["p"] = torch.from_numpy(table[:, 2]).float().relu()
    graph.ndata["label"] = graph.in_degrees()
    hopfeed.build(graph, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        seeds = torch.randperm(graph.num_nodes())
        assert_same_batches(both(graph, data, [-1, -1], seeds[:64], 32, prob="p"))
        assert_equally_large(both(graph, data, [4, 3], seeds, 128, prob="p"))


def assert_equally_large(pairs):
    def sizes(blocks):
        first = blocks[0]
        return first.num_src_nodes(), first.num_dst_nodes(), first.num_edges()

    pairs = [(ours[2], theirs[2]) for ours, theirs in pairs]
    assert all(ours[-1].num_edges() == theirs[-1].num_edges() for ours, theirs in pairs)
    ours, theirs = np.mean([list(map(sizes, pair)) for pair in pairs], axis=0)
    assert ours == pytest.approx(theirs, rel=0.025)


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"prob": "p"}], ids=str)
def test_sampled_blocks_are_as_large_as_dgls(served, options):
    assert_equally_large(both(*served["plain"], [3, 2], torch.arange(200).repeat(3), 10, **options))


def test_sampled_heterogeneous_blocks_are_as_large_as_dgls(served):
    assert_equally_large(both(*served["typed"], [2, 1], {"paper": torch.arange(60).repeat(6)}, 6))


@pytest.mark.parametrize(
    "options", [{}, {"prob": "p"}, {"prob": "p", "replace": True}, {"mask": "open"}], ids=str
)
def test_sets_of_neighbours_are_as_likely_as_in_dgl(tmp_path, options):
    draws, degree = 10_000, 5
    graph = dgl.graph((torch.arange(draws * degree) % 7, torch.arange(draws).repeat(degree)))
    place = torch.arange(degree).repeat_interleave(draws)
    graph.edata.update(p=place.float() ** 2, open=place != 2)
    hopfeed.build(graph, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        [pair] = both(graph, data, [2], torch.arange(draws), draws, **options)
    ours, theirs = (
        Counter(
            map(tuple, place[b.edata[ID][b.edges()[1].argsort()]].view(-1, 2).sort()[0].tolist())
        )
        for _, _, [b] in pair
    )
    for drawn in ours | theirs:
        assert abs(ours[drawn] - theirs[drawn]) <= 4.5 * (ours[drawn] + theirs[drawn]) ** 0.5


def assert_same_links(pairs):
    for (_, ours, blocks), (_, theirs, their_blocks) in pairs:
        assert_same_blocks(blocks, their_blocks)
        assert (type(ours), ours.ntypes) == (type(theirs), theirs.ntypes)
        assert ours.canonical_etypes == theirs.canonical_etypes
        for key in theirs.canonical_etypes:
            assert edge_list(ours, key) == edge_list(theirs, key)
            if theirs.num_edges(key):
                # With `exclude`, DGL sorts its ids in place, and so parts them from their edges.
                same(*(graph.edges[key].data[ID].sort()[0] for graph in (ours, theirs)))


@pytest.mark.parametrize("exclude", [None, "self", "reverse_id"])
def test_link_blocks_are_dgls(served, exclude):
    options = {"exclude": exclude, "reverse_eids": torch.arange(600).roll(300)}
    ids = torch.randperm(600)[:30]
    assert_same_links(both_of_links(*served["mirrored"], [-1, -1], ids, 8, **options))


@pytest.mark.parametrize("name", ["Uniform", "PerSourceUniform"])
def test_dgls_negatives_for_each_source(served, name):
    options = {"negative_sampler": getattr(sampling.negative_sampler, name)(20)}
    [pair] = both_of_links(*served["mirrored"], [1], torch.arange(600), 600, **options)
    ours, theirs = (global_ends(negatives) for _, _, negatives, _ in pair)
    same(ours[0], theirs[0])
    assert np.bincount(ours[1], minlength=100) == pytest.approx(np.full(100, 120), abs=50)


@pytest.mark.parametrize("is_picky", [True, False])
def test_dgls_global_negatives(served, is_picky):
    graph, data = served["mirrored"]
    sampler = sampling.negative_sampler.GlobalUniform(2, is_picky, replace=not is_picky)
    [pair] = both_of_links(graph, data, [1], torch.arange(600), 600, negative_sampler=sampler)
    for _, _, negatives, _ in pair:
        sources, targets = torch.from_numpy(global_ends(negatives))
        assert 1050 < len(sources) <= 1200
        assert not graph.has_edges_between(sources, targets).any()
        assert (sources != targets).all() == is_picky
        assert (len(set(edge_list(negatives))) == len(sources)) == is_picky


@pytest.mark.parametrize("layer", ["sage", "pool", "weighted", "gcn", "gat"])
def test_dgls_layers_give_the_same_outputs_and_gradients(served, layer):
    def make():
        if layer == "gat":
            return dgl.nn.GATConv(6, 6, 1, allow_zero_in_degree=True)
        if layer == "gcn":
            return dgl.nn.GraphConv(6, 6, allow_zero_in_degree=True)
        return dgl.nn.SAGEConv(6, 6, "pool" if layer == "pool" else "mean")

    model = torch.nn.ModuleList([make(), make()])

    def results(blocks):
        h = blocks[0].srcdata["feat"]
        for conv, block in zip(model, blocks, strict=True):
            weights = {"edge_weight": block.edata["p"]} if layer == "weighted" else {}
            h = conv(block.int(), h, **weights).flatten(1).tanh()
        return h, torch.autograd.grad(h.square().sum(), list(model.parameters()))

    [(ours, theirs)] = both(*served["plain"], [-1, -1], torch.randperm(200)[:30], 30)
    torch.testing.assert_close(results(ours[2]), results(theirs[2]), atol=1e-3, rtol=1e-3)


def test_a_heterogeneous_model_scores_links_alike(served):
    graph, data = served["typed"]
    layers = [
        dgl.nn.HeteroGraphConv({key: make() for key in graph.etypes})
        for make in (
            lambda: dgl.nn.SAGEConv(4, 4, "mean"),
            lambda: dgl.nn.GATConv(4, 4, 2, allow_zero_in_degree=True),
        )
    ]

    def scores(batch):
        _, pairs, blocks = batch
        h = blocks[0].srcdata["feat"]
        for layer, block in zip(layers, blocks, strict=True):
            h = layer(block, h)
        pairs.ndata["h"] = h
        pairs.apply_edges(dgl.function.u_dot_v("h", "h", "score"), etype="writes")
        score = pairs.edata["score"][hetero.WRITES]
        return score, torch.autograd.grad(score.sum(), layers[0].mods["writes"].fc_neigh.weight)

    for ours, theirs in both_of_links(graph, data, [-1, -1], {"writes": torch.arange(9, 30)}, 8):
        torch.testing.assert_close(scores(ours), scores(theirs), atol=1e-3, rtol=1e-3)


def test_labor_reaches_as_few_nodes_as_graphbolts(tmp_path):
    graphbolt = pytest.importorskip("dgl.graphbolt", reason="needs DGL's GraphBolt")
    graph = dgl.graph(tuple(torch.randint(3000, (2, 90_000))), num_nodes=3000)
    hopfeed.build(graph, tmp_path / "g")
    with with_engine(tmp_path / "g") as data:
        ours, plain = (
            [blocks for _, _, blocks in BlockLoader(data, [4, 4], batch_size=30, method=method)]
            for method in ("labor", "neighbor")
        )
    items = graphbolt.ItemSampler(graphbolt.ItemSet(graph.nodes(), names="seeds"), batch_size=30)
    pipe = items.sample_layer_neighbor(graphbolt.from_dglgraph(graph, True), [4, 4])
    theirs = [batch.blocks for batch in pipe]
    ours, plain, theirs = (
        np.mean([(first.num_src_nodes(), first.num_edges()) for first, _ in each], axis=0)
        for each in (ours, plain, theirs)
    )
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours[0] < 0.8 * plain[0]


def test_the_example_learns_the_demo_graph():
    command = [sys.executable, ROOT / "client-py/examples/train_dgl_sage.py", "--epochs=1"]
    done = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # A node's own features alone give about 0.4.
    assert float(done.stdout.split("test accuracy:")[1]) > 0.9
