"""`hopfeed.DGLGraph`, against the arrays of a store and against DGL's own graph."""

import pickle

import hopfeed
import numpy as np
import pytest
import torch
from block_support import needs_dgl
from hetero_support import CITES, EDGE_COUNTS, NODE_COUNTS, SOURCE, WRITES, build
from support import Server


@pytest.fixture
def g(data):
    return hopfeed.DGLGraph(data)


@pytest.fixture(scope="module")
def typed_server(tmp_path_factory):
    with Server(build(SOURCE, tmp_path_factory.mktemp("typed") / "g")) as server:
        yield server


def first_block(g, **options):
    return next(iter(hopfeed.BlockLoader(g, [3], batch_size=50, format="torch", **options)))[2][0]


def test_columns_answer_to_the_names_of_both(g, graph):
    assert set(g.ndata) == {"x", "y", "train_mask", "val_mask"}
    assert set(g.edata) == {"edge_attr"}
    assert "remote" in repr(g.ndata["feat"])
    assert np.array_equal(g.ndata["feat"][[7, 2]], graph["x"][[7, 2]])
    assert np.array_equal(g.nodes["_N"].data["label"], graph["y"])
    assert np.array_equal(g.edata["feat"], graph["edge_attr"])
    assert np.array_equal(torch.stack(g.edges()), graph["edge_index"])
    assert (g.num_nodes(), g.number_of_edges(), g.nodes().tolist()) == (500, 4000, [*range(500)])
    assert np.array_equal(g.out_degrees(), np.bincount(graph["edge_index"][0], minlength=500))
    assert "edge_attr" not in g.ndata
    with pytest.raises(hopfeed.NotFoundError, match="'feat'"):
        g.ndata["features"]
    with pytest.raises(AttributeError, match=r"before hopfeed\.build"):
        g.subgraph([0])


def test_assigned_columns_reach_the_blocks(g, graph):
    g.ndata["h"] = g.ndata["feat"]
    block = first_block(g, prefetch_node_feats=["h"])
    assert np.array_equal(block.srcdata["h"], graph["x"][block.srcdata["_ID"]])

    g.ndata["h"], g.edata["w"] = torch.arange(500), torch.arange(4000)
    block = first_block(g)
    assert torch.equal(block.srcdata["h"], block.srcdata["_ID"])
    assert torch.equal(block.edata["w"], block.edata["_ID"])

    assert torch.equal(g.ndata.pop("h"), torch.arange(500))
    assert np.array_equal(g.ndata.pop("label"), graph["y"])
    assert not {"h", "y", "label"} & first_block(g).dstdata.keys()


def test_new_features_replace_the_stored_ones(g, data):
    g.ndata["feat"] = torch.ones(500, 2)
    assert data.x.shape == (500, 2)
    assert first_block(g).srcdata["feat"].eq(1).all()
    with pytest.raises(hopfeed.ArgumentError, match="aggregate"):
        first_block(g, aggregate="mean")


def test_a_value_that_does_not_fit_is_refused(g):
    g.ndata["h"] = torch.zeros(500)
    with pytest.raises(hopfeed.ArgumentError, match="needs 500 rows, and has 4000"):
        g.ndata["other"] = torch.zeros(4000)
    for name in ("h", "y", "edge_index"):
        with pytest.raises(hopfeed.ArgumentError, match="is taken"):
            g.edata[name] = torch.zeros(4000)
    assert (len(g.ndata), len(g.edata)) == (5, 1)


def test_it_moves_and_pickles(g, server):
    assert g.to("cpu") is g
    moved = g.to("meta")
    assert (g.device.type, moved.device.type, moved.ndata["feat"].is_meta) == ("cpu", "meta", True)
    assert torch.equal(pickle.loads(pickle.dumps(g)).ndata["feat"], g.ndata["feat"])
    with server.view(format="numpy") as data, pytest.raises(hopfeed.ArgumentError):
        hopfeed.DGLGraph(data)


def test_several_types_give_dicts(typed_server):
    with typed_server.view(format="torch") as data:
        g = hopfeed.DGLGraph(data)
        assert {key: g.num_nodes(key) for key in g.ntypes} == NODE_COUNTS
        assert {key: g.num_edges(key) for key in g.canonical_etypes} == EDGE_COUNTS
        assert g.ndata["feat"].keys() == {"paper", "author", "tag"}
        assert np.array_equal(g.ndata["feat"]["author"], SOURCE["author"]["x"])
        assert np.array_equal(g.edges["writes"].data["feat"], SOURCE[WRITES]["edge_attr"])
        assert np.array_equal(torch.stack(g.edges(etype=CITES)), SOURCE[CITES]["edge_index"])
        g.ndata["h"] = {"venue": torch.arange(5)}
        assert data["venue"].h.tolist() == [0, 1, 2, 3, 4]
        with pytest.raises(hopfeed.ArgumentError, match="name one of the types"):
            g.nodes()


@needs_dgl
@pytest.mark.parametrize("is_plain", [True, False])
def test_it_describes_a_graph_as_dgl_does(is_plain, tmp_path):
    import dgl

    ends = {key: tuple(torch.from_numpy(SOURCE[key]["edge_index"])) for key in EDGE_COUNTS}
    theirs = dgl.graph(ends[CITES]) if is_plain else dgl.heterograph(ends, NODE_COUNTS)
    hopfeed.build(theirs, tmp_path / "g")
    with hopfeed.serve(tmp_path / "g") as data:
        ours = hopfeed.DGLGraph(data)
        for name in ("ntypes", "etypes", "canonical_etypes", "device"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert (ours.num_nodes(), ours.num_edges()) == (theirs.num_nodes(), theirs.num_edges())
        for key in theirs.canonical_etypes:
            assert all(map(torch.equal, ours.edges(etype=key), theirs.edges(etype=key)))

        seeds = {theirs.ntypes[0]: [0]}
        *_, [block] = next(iter(hopfeed.BlockLoader(ours, [2], seeds)))
        assert isinstance(block, dgl.DGLGraph)
        assert (block.srctypes, block.canonical_etypes) == (ours.ntypes, ours.canonical_etypes)
        links = {theirs.canonical_etypes[0]: [0]}
        _, pairs, _ = next(iter(hopfeed.LinkBlockLoader(ours, [2], links)))
        assert isinstance(pairs, dgl.DGLGraph)
