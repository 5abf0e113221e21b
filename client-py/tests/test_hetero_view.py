"""The view of a heterogeneous graph survives what scripts do to a PyG HeteroData."""

import copy
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import (
    CITES,
    EDGE_COUNTS,
    EXTENDS,
    FORMATS,
    NODE_COUNTS,
    PRINTS,
    SOURCE,
    TAGS,
    WRITES,
    WRITTEN,
    build,
    check_batch,
    contents,
    first_batch,
    hetero_server,  # noqa: F401
    hetero_store,  # noqa: F401
    shuffled,
    without,
)
from hopfeed import NeighborLoader
from support import Server, eventually, needs_pyg


def test_the_view_describes_the_graph_without_fetching(store):
    with Server(store) as server:
        data = server.connect(format="torch")
        assert data.metadata() == (list(NODE_COUNTS), list(EDGE_COUNTS))
        assert (data.num_nodes, data.num_edges, data.num_classes) == (132, 430, 3)
        assert (data.num_nodes_dict, data.num_edges_dict) == (NODE_COUNTS, EDGE_COUNTS)
        widths = {"paper": 4, "author": 3, "venue": 0, "tag": 2}
        assert data.num_node_features == data.num_features == widths
        assert (data.num_edge_features[WRITES], data[WRITTEN].num_features) == (2, 0)
        assert (data["paper"].num_classes, data[PRINTS].size()) == (3, (5, 60))
        assert [x.shape for x in data.x_dict.values()] == [(60, 4), (60, 3), (7, 2)]
        assert list(data.edge_index_dict) == data.edge_types
        assert ("y" in data, "y" in data["tag"], hasattr(data["venue"], "x")) == (1, 0, 0)
        assert not hasattr(data, "z_dict")
        assert "'tag': {x=[7, 2]}" in repr(data)
        splits = data.get_idx_split()
        assert (list(splits["train"]), list(splits["val"])) == (["paper", "author"], ["paper"])
        shuffled(data, ("author", splits["train"]["author"]))
        shuffled(data, ("author", data["author"].train_mask))

        data["paper"].y[0]
        eventually(lambda: any("bytes=8 " in line for line in server.lines))
        assert len(server.streams_started()) == 1


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_each_type_reads_its_own_columns(server, format):
    data = server.connect(format=format)
    for key, arrays in SOURCE.items():
        assert set(data[key].keys()) == set(arrays)
        for name, array in arrays.items():
            assert np.array_equal(data[key][name][:], array)
    for key in ("paper", "author"):
        ids = data[key].get_idx_split()["train"]
        assert np.array_equal(ids[:], np.flatnonzero(SOURCE[key]["train_mask"]))
    with pytest.raises(hopfeed.OutOfRangeError, match="below 7"):
        data["tag"].x[[7]]
    with pytest.raises(hopfeed.ArgumentError, match=r"data\['tag'\]\.x = "):
        data["tag"].x[0] = 1


def test_an_edge_type_answers_to_its_relation_or_its_ends(data):
    assert data[WRITES] is data["writes"] is data["author", "paper"]
    batch = first_batch(data)
    assert batch[WRITES] is batch["writes"] is batch["author", "paper"]
    for holder in (data, batch):
        with pytest.raises(hopfeed.ArgumentError, match=r"cites.*extends"):
            holder["paper", "paper"]
        with pytest.raises(hopfeed.NotFoundError, match="'papers'"):
            holder["papers"]
        with pytest.raises(KeyError, match="'z'"):
            holder.z_dict  # noqa: B018
    with pytest.raises(AttributeError, match=r"data\['paper'\]\.y"):
        data.y  # noqa: B018


@pytest.mark.parametrize("format", FORMATS)
def test_assigned_values_are_joined_by_their_own_types_ids(data, format):
    data["venue"].x = torch.eye(5)
    data.rank_dict = {"paper": torch.arange(60), "author": -torch.arange(60)}
    data["cites"].score = torch.arange(60.0)
    data["paper"].borrowed, data["paper"].label = data["author"].x, data["paper"].y
    data["tag"].scale, data.year = 0.5, 2020
    batch = first_batch(data, format=format)
    papers = np.asarray(batch["paper"].n_id)
    assert np.array_equal(batch["venue"].x, np.eye(5)[np.asarray(batch["venue"].n_id)])
    assert np.array_equal(batch.rank_dict["paper"], papers)
    assert np.array_equal(batch.rank_dict["author"], -batch["author"].n_id)
    assert np.array_equal(batch[CITES].score, batch[CITES].e_id)
    assert np.array_equal(batch["paper"].borrowed, SOURCE["author"]["x"][papers])
    assert np.array_equal(batch["paper"].label, batch["paper"].y)
    assert (batch["tag"].scale, batch.year) == (0.5, 2020)
    bare = first_batch(data, format=format, edge_ids=False)
    assert np.array_equal(bare[CITES].score, batch[CITES].score)
    assert "e_id" not in bare


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("data['tag'].x = torch.eye(60)", "7 rows"),
        ("data['venue'].x = torch.eye(6)", "5 rows"),
        ("data['writes'].edge_attr = torch.ones(60)", "150 rows"),
        ("data['venue'].num_nodes = 6", r"hopfeed\.build"),
        ("data['writes'].edge_index = data['rev_writes'].edge_index", r"hopfeed\.build"),
        ("data['paper', 'in', 'venue'].edge_index = torch.zeros(2, 0)", r"hopfeed\.build"),
        ("data['paper'] = {}", r"hopfeed\.build"),
        ("data.x_dict = {'venue': torch.eye(5), 'tags': torch.eye(7)}", "'tags'"),
        ("del data['writes'].edge_index", "delete the edge type"),
        ("del data['rev_write']", "no type"),
        ("del data.y", r"data\[TYPE\]"),
    ],
)
def test_a_change_that_batches_would_not_show_is_refused(data, change, cause):
    before = repr(data)
    with pytest.raises(hopfeed.Error, match=cause):
        exec(change)
    assert repr(data) == before


def test_a_deleted_type_is_not_sampled_through(data, tmp_path):
    loader, by_author = shuffled(data), shuffled(data, "author")
    del data["author"], data[WRITES], data["prints"], data["paper"].y
    assert data.metadata() == (["paper", "venue", "tag"], [CITES, EXTENDS, TAGS])
    assert (data.num_nodes, data.num_edges, "y" in data) == (72, 90, False)
    batches = list(loader)
    with hopfeed.serve(build(without("author", WRITES, WRITTEN, PRINTS), tmp_path / "g")) as rest:
        assert contents(batches) == contents(shuffled(rest))
    assert not any("y" in batch for batch in batches)
    with pytest.raises(hopfeed.NotFoundError, match="deleted"):
        iter(by_author)
    with pytest.raises(hopfeed.ArgumentError, match="writes"):
        shuffled(data, "paper", {key: [1] for key in EDGE_COUNTS})


def test_copies_and_pickles_are_independent_views(data):
    data["venue"].x = torch.arange(5)
    del data["tag"]
    for other in (copy.copy(data), data.clone(), pickle.loads(pickle.dumps(data))):
        batch = pickle.loads(pickle.dumps(first_batch(other)))
        check_batch(batch, without("tag", TAGS))
        assert torch.equal(batch["venue"].x, batch["venue"].n_id)
        del other["paper"].x, other[CITES]
        other.to("meta")
    check_batch(first_batch(data), without("tag", TAGS))
    loader = shuffled(data, ("author", data["author"].train_mask))
    assert contents(pickle.loads(pickle.dumps(loader))) == contents(loader)


def test_to_sets_where_batches_are_delivered(data):
    def moved(batch):
        return [x.is_meta for x in (*batch.x_dict.values(), batch["paper"].y, batch.scale)]

    data.scale = torch.ones(1)
    data["author"].to("meta")
    assert moved(first_batch(data)) == [False, True, False, False, False]
    assert moved(first_batch(data.to("meta", "x"))) == [True, True, True, False, False]
    assert all(moved(first_batch(data, device="cpu").to("meta")))
    assert all(moved(first_batch(data.to("meta"))))


def test_one_type_of_each_kind_is_a_plain_graph(tmp_path):
    source = {"paper": SOURCE["paper"] | {"cites": np.arange(60)}, CITES: SOURCE[CITES]}
    with hopfeed.serve(build(source, tmp_path / "g")) as data:
        assert data["paper"] is data["paper", "paper"] is data[CITES] is data
        assert data["cites"].shape == (60,)
        batch = first_batch(data, "paper", {CITES: [2]}, node_columns={"paper": ["cites"]})
        assert torch.equal(batch.cites, batch.n_id)
        with pytest.raises(hopfeed.ArgumentError, match="only type"):
            del data["paper"]


def test_ids_labels_and_edge_ids_are_each_types_own(tmp_path):
    files = {
        "users.csv": "id,kind\nbo,cat\nal,ant\n",
        "items.csv": "id\n30\n10\n20\n",
        "buys.csv": "user,item,price\nal,10,1\nal,10,2\nbo,20,3\n",
        "knows.csv": "src,dst\nal,bo\n",
        "graph.toml": """
            nodes.user = { file = "users.csv", columns.y = "kind" }
            nodes.item = { file = "items.csv" }
            edges."user/knows/user" = { file = "knows.csv", undirected = true }
            [edges."user/buys/item"]
            file = "buys.csv"
            reverse = true
            coalesce = true
            columns.price = { column = "price", reduce = "sum" }
        """,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    hopfeed.build(tmp_path / "graph.toml", tmp_path / "g")
    with hopfeed.serve(tmp_path / "g", format="numpy") as data:
        assert data["user"].lookup(["al", "bo"]).tolist() == [1, 0]
        assert data["item"].original_ids([0, 2]).tolist() == [30, 20]
        assert data["user"].class_names() == ["ant", "cat"]
        with pytest.raises(hopfeed.NotFoundError, match='"al"'):
            data["item"].lookup(["al"])
        data["rev_buys"].weight, data["knows"].weight = np.array([5, 7]), np.array([8, 9])
        [batch] = NeighborLoader(data, [-1], "user", batch_size=2)
        assert batch["rev_buys"].e_id.tolist() == [1, 0]
        assert [each.tolist() for each in batch.weight_dict.values()] == [[9, 8], [7, 5]]
        assert np.array_equal(data["rev_buys"].price[[1, 0]], batch["rev_buys"].price)


@needs_pyg
@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler'")
@pytest.mark.parametrize("graph", ["random", "market"])
def test_pygs_loaders_and_link_split_say_what_to_do(view, graph):
    from torch_geometric import loader, transforms

    data = view(graph, "pyg")
    nodes, edges = (None, None) if graph == "random" else ("user", data.edge_types[0])
    for kind, seeds in [(loader.NeighborLoader, nodes), (loader.LinkNeighborLoader, edges)]:
        with pytest.raises(hopfeed.ArgumentError, match=r"use hopfeed\.NeighborLoader"):
            kind(data, [2], seeds)
    for transform in (transforms.RandomLinkSplit(edge_types=edges), transforms.Pad(99, 999)):
        with pytest.raises(hopfeed.ArgumentError, match=r"hopfeed\.transforms"):
            transform(data)
    assert not hasattr(data, "is_cuda")
