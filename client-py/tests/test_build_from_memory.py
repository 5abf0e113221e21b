"""`hopfeed.build`."""

import os
import re
from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest
import torch
from stored import EDGES, NODES, assert_store_holds
from support import cli, needs_pyg, python

RING = np.array([[0, 1, 2], [1, 2, 0]])
NO_EDGES = np.zeros((2, 0), np.int64)

needs_dgl = pytest.mark.skipif(not find_spec("dgl"), reason="needs DGL: run `make test-peers`")


def test_columns_keep_their_dtype_and_shape(tmp_path):
    names = "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    columns = {
        f"{name}_{len(shape)}": (100 * torch.rand(4, *shape) - 20).to(getattr(torch, name))
        for name in names
        for shape in [(), (1,), (2, 3), (2, 0, 1)]
    }
    unsigned = {f"u{bits}": np.full(4, 2**bits - 1, f"uint{bits}") for bits in (16, 32, 64)}
    hopfeed.build({"edge_index": RING, "num_nodes": 4} | columns | unsigned, tmp_path / "g", 2)
    with hopfeed.serve(tmp_path / "g") as data:
        [batch] = hopfeed.NeighborLoader(data, [-1, -1], [2])
        for name, column in columns.items():
            assert batch[name].dtype == data[name].dtype == column.dtype
            assert torch.equal(batch[name], column[batch.n_id])
            assert torch.equal(data[name][:], column)
        [batch] = hopfeed.NeighborLoader(data, [], [2], format="numpy")
        assert np.array_equal(batch.bfloat16_2[0], columns["bfloat16_2"][2].float())
        assert all(batch[name][0] == column[2] for name, column in unsigned.items())


@needs_pyg
def test_on_a_ring_each_column_follows_its_owner(tmp_path):
    from torch_geometric.data import Data

    values = torch.tensor([10, 20, 30])
    ring = Data(edge_index=torch.from_numpy(RING), colour=values, edge_cost=-values, num_nodes=3)
    ring.n_id, ring.title = torch.arange(3), "ring"
    with pytest.warns(UserWarning, match="'title'"):
        hopfeed.build(ring, tmp_path / "g")
    with hopfeed.serve(tmp_path / "g") as data:
        data.size_of, data.edge_size = values + 1, values + 2
        [batch] = hopfeed.NeighborLoader(data, [-1], [0])
    assert (batch.colour.tolist(), batch.edge_cost.tolist()) == ([10, 30], [-30])
    assert (batch.size_of.tolist(), batch.edge_size.tolist()) == ([11, 31], [32])


def test_build_refuses_what_it_cannot_keep(tmp_path):
    path = tmp_path / "g"
    hopfeed.build({"edge_index": RING}, path)
    with pytest.raises(hopfeed.BuildError, match="overwrite=True"):
        hopfeed.build({"edge_index": RING}, path)
    with pytest.raises(hopfeed.BuildError, match='"2" is not a row number'):
        hopfeed.build({"edge_index": RING, "x": np.zeros(2)}, path, overwrite=True)
    with pytest.raises(hopfeed.ArgumentError, match="sparse"):
        hopfeed.build({"edge_index": RING, "x": torch.eye(3).to_sparse()}, path)
    with pytest.raises(hopfeed.ArgumentError, match=r"\[2, E\]"):
        hopfeed.build({"edge_index": RING.T}, path)
    assert os.listdir(tmp_path) == ["g"]
    assert cli("verify", path).returncode == 0


def test_a_graph_without_nodes_builds_and_serves(tmp_path):
    hopfeed.build({"edge_index": np.zeros((2, 0), int), "x": np.zeros((0, 3))}, tmp_path / "g", 2)
    with hopfeed.serve(tmp_path / "g") as data:
        assert (data.x[:].shape, list(hopfeed.NeighborLoader(data, [2]))) == ((0, 3), [])


def test_an_error_names_the_attribute_and_not_its_scratch_file(tmp_path):
    with pytest.raises(hopfeed.BuildError, match=r'^edge_index, .*"2".*set num_nodes$'):
        hopfeed.build({"edge_index": RING, "num_nodes": 2}, tmp_path / "g")


def test_names_stay_text(tmp_path):
    names = ["a=b", "a.b", 'say "x"', "back\\u0041", "]#", " ", "größe 🙂", "0", "a,b", "x.npy"]
    columns = {name: np.arange(3) + position for position, name in enumerate(names)}
    hopfeed.build({"edge_index": RING} | columns, tmp_path / "g[1]*" / "g")
    expected = {NODES: {"num_nodes": 3} | columns, EDGES: {"edge_index": RING}}
    assert_store_holds(tmp_path / "g[1]*" / "g", expected)


@pytest.mark.parametrize("name", ["a/b", "a\nb", "\ud800", 7], ids=ascii)
def test_what_is_no_name_is_refused(tmp_path, name):
    with pytest.raises(hopfeed.ArgumentError, match=re.escape(repr(name))):
        hopfeed.build({"edge_index": RING, name: np.arange(3)}, tmp_path / "g")
    assert os.listdir(tmp_path) == []


def test_memory_reaches_the_build(tmp_path):
    for memory in ("1GB", 1 << 30):
        hopfeed.build({"edge_index": RING}, tmp_path / "g", overwrite=True, memory=memory)
    assert cli("verify", tmp_path / "g").returncode == 0
    with pytest.raises(hopfeed.BuildError, match="plenty"):
        hopfeed.build({"edge_index": RING}, tmp_path / "h", memory="plenty")
    with pytest.raises(hopfeed.ArgumentError, match="memory"):
        hopfeed.build({"edge_index": RING}, tmp_path / "h", memory=1.5)


def test_a_spec_file_builds_and_its_warnings_arrive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    np.save("in/edges.npy", [[0, 1, 2], [1, 0, 0]])
    spec = '[nodes.a]\ncount = 2\n[edges."a/b/a"]\nfile = "edges.npy"\ndrop_unknown = true'
    (tmp_path / "in/graph.toml").write_text(spec)
    with pytest.warns(UserWarning, match="dropped 1 of 3") as warned:
        hopfeed.build("in/graph.toml", "g")
    assert {warning.filename for warning in warned} == {__file__}
    with hopfeed.serve("g") as data:
        assert (data.num_nodes, data.num_edges) == (2, 2)
    with pytest.raises(hopfeed.BuildError, match=r"absent\.toml"):
        hopfeed.build(tmp_path / "absent.toml", "h")
    with pytest.raises(hopfeed.ArgumentError, match=r"no \.toml"):
        hopfeed.build("in/edges.npy", "h")


def test_building_from_arrays_imports_no_framework(tmp_path):
    code = """
import hopfeed, sys
hopfeed.build({"edge_index": [[0], [1]]}, sys.argv[1])
print(sorted({"dgl", "torch", "torch_geometric"} & set(sys.modules)))
"""
    assert python(code, tmp_path / "g").strip() == "[]"


@needs_pyg
@pytest.mark.parametrize("partitions", [1, 3])
def test_hetero_data_keeps_its_types_and_columns(tmp_path, partitions):
    from torch_geometric.data import HeteroData

    papers = {"x": torch.randn(3, 2), "y": torch.arange(3), "train_mask": torch.arange(3) > 0}
    writes = {"edge_index": torch.tensor([[4, 0, 4], [1, 1, 2]]), "y": torch.randn(3).half()}
    source = HeteroData(paper=papers, venue={"num_nodes": 7}, topic={"y": torch.arange(5)})
    source["author", "writes", "paper"].update(writes)
    source["paper", "cites", "paper"].edge_index = torch.from_numpy(RING)
    source["paper", "in", "venue"].edge_index = torch.empty(2, 0)
    source["paper", "in", "venue"].edge_attr = torch.empty(0, 4)
    source["paper", "on", "topic"].edge_index = torch.tensor([[0], [1]])
    before = source.metadata()
    hopfeed.build(source, tmp_path / "g", partitions)
    assert source.metadata() == before
    expected = {
        "paper": {"num_nodes": 3} | papers,
        "venue": {"num_nodes": 7},
        "topic": {"num_nodes": 5, "y": torch.arange(5)},
        "author": {"num_nodes": 5},
        "author/writes/paper": writes,
        "paper/cites/paper": {"edge_index": RING},
        "paper/in/venue": {"edge_index": NO_EDGES, "edge_attr": torch.empty(0, 4)},
        "paper/on/topic": {"edge_index": [[0], [1]]},
    }
    assert_store_holds(tmp_path / "g", expected)


@needs_pyg
def test_hetero_data_reports_what_does_not_fit(tmp_path):
    from torch_geometric.data import HeteroData

    source = HeteroData(a={"x": torch.zeros(3, 1), "mean": torch.zeros(1)}, b={"num_nodes": 3})
    source.title = "two types"
    source["a", "r", "b"].edge_index = torch.from_numpy(RING)
    with pytest.warns(UserWarning, match="leaves it out") as warned:
        hopfeed.build(source, tmp_path / "g")
    assert [str(each.message).split(" is ")[0] for each in warned] == ["'mean' of 'a'", "'title'"]
    del source.title, source["a"].mean
    source.y_dict = {"a": torch.zeros(3)}
    with pytest.raises(hopfeed.ArgumentError, match="'y_dict' has a row for each"):
        hopfeed.build(source, tmp_path / "h")
    del source.y_dict

    source["b"].num_nodes = 2
    with pytest.raises(hopfeed.BuildError, match=r"^edge_index of \('a', 'r', 'b'\)"):
        hopfeed.build(source, tmp_path / "h")
    source["b"].x = torch.zeros(3)
    with pytest.raises(hopfeed.ArgumentError, match="x of 'b' has 3 rows, and there are 2 nodes"):
        hopfeed.build(source, tmp_path / "h")
    source["b", "s", "a"].adj_t = torch.eye(3).to_sparse()
    with pytest.raises(hopfeed.ArgumentError, match=r"no edge_index of \('b', 's', 'a'\)"):
        hopfeed.build(source, tmp_path / "h")


@needs_dgl
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["coo", "csc", "csr"])
def test_a_dgl_graph_keeps_its_edge_ids(tmp_path, id_dtype, layout):
    import dgl

    ends = torch.randint(9, (2, 40))
    source = dgl.graph(tuple(ends), num_nodes=11, idtype=id_dtype)
    x, y, attr, mask = torch.randn(11, 3), torch.arange(11), torch.randn(40), torch.rand(11) < 0.5
    source.ndata.update(feat=x, label=y, train_mask=mask.byte(), grey=mask.byte())
    source.edata["feat"] = attr
    hopfeed.build(source.formats(layout), tmp_path / "g", 2)
    expected = {
        NODES: {"num_nodes": 11, "x": x, "y": y, "train_mask": mask, "grey": mask.byte()},
        EDGES: {"edge_index": ends, "edge_attr": attr},
    }
    assert_store_holds(tmp_path / "g", expected)
    assert set(source.ndata) == {"feat", "label", "train_mask", "grey"}


@needs_dgl
def test_dgls_names_give_way_to_those_that_are_taken(tmp_path):
    import dgl

    source, values = dgl.graph(tuple(torch.from_numpy(RING))), torch.arange(3)
    source.ndata.update(x=values, feat=values + 1, time=values + 2)
    source.edata["time"] = values + 3
    with pytest.warns(UserWarning, match="both have 'time'.*'edge_time'"):
        hopfeed.build(source, tmp_path / "g")
    expected = {
        NODES: {"num_nodes": 3, "x": values, "feat": values + 1, "time": values + 2},
        EDGES: {"edge_index": RING, "edge_time": values + 3},
    }
    assert_store_holds(tmp_path / "g", expected)

    source.edata["edge_time"] = values
    with pytest.raises(hopfeed.BuildError, match=r'"time".*rename'):
        hopfeed.build(source, tmp_path / "h")
    with pytest.raises(hopfeed.ArgumentError, match="block"):
        hopfeed.build(dgl.to_block(source), tmp_path / "h")


@needs_dgl
def test_a_heterogeneous_dgl_graph_keeps_its_types(tmp_path):
    import dgl

    edges = {
        ("user", "rates", "film"): ([2, 0], [1, 1]),
        ("user", "rates", "user"): ([1], [0]),
        ("film", "has", "tag"): ([], []),
    }
    source = dgl.heterograph(edges, {"user": 3, "film": 2, "tag": 4})
    x, stars = torch.randn(2, 5), torch.tensor([5, 1])
    source.nodes["film"].data.update(feat=x, stars=-stars)
    source.edges["user", "rates", "film"].data["stars"] = stars
    hopfeed.build(source, tmp_path / "g")
    expected = {
        "user": {"num_nodes": 3},
        "film": {"num_nodes": 2, "x": x, "stars": -stars},
        "tag": {"num_nodes": 4},
        "user/rates/film": {"edge_index": [[2, 0], [1, 1]], "stars": stars},
        "user/rates/user": {"edge_index": [[1], [0]]},
        "film/has/tag": {"edge_index": NO_EDGES},
    }
    assert_store_holds(tmp_path / "g", expected)


@needs_pyg
@pytest.mark.filterwarnings("error:.*leaves it out")
def test_a_batch_of_graphs_is_one_graph(tmp_path):
    from torch_geometric.data import Batch, Data, HeteroData

    ring, x = torch.from_numpy(RING), torch.arange(6.0).view(2, 3, 1)
    plain = Batch.from_data_list([Data(each, ring, num_nodes=3) for each in x], follow_batch=["x"])
    hopfeed.build(plain, tmp_path / "plain")
    with hopfeed.serve(tmp_path / "plain") as data:
        assert torch.equal(data.edge_index, plain.edge_index)
        [batch] = hopfeed.NeighborLoader(data, [-1], [3, 0], batch_size=2)
        assert (batch.x.view(-1).tolist(), batch.batch.tolist()) == ([3, 0, 5, 2], [1, 0, 1, 0])
        [batch] = hopfeed.NeighborLoader(data, [-1], [3, 0], batch_size=2, disjoint=True)
        assert batch.batch.tolist() == [0, 1, 0, 1]

    # Its `ptr` is as long as it has nodes of the type "b".
    graphs = [HeteroData(a={"x": x[0]}, b={"num_nodes": count}) for count in (1, 2)]
    for graph in graphs:
        graph["a", "r", "b"].edge_index = torch.tensor([[2], [0]])
    hopfeed.build(Batch.from_data_list(graphs), tmp_path / "typed")
    with hopfeed.serve(tmp_path / "typed") as data:
        assert (data["b"].keys(), data["b"].batch.tolist()) == (["batch"], [0, 1, 1])
        assert data["r"].edge_index.tolist() == [[2, 5], [0, 1]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("names", ["a", "b", "c", "d"]),
        ("ragged", [[1], [2, 3], [], [4]]),
        ("features", {"text": torch.zeros(4, 2)}),
        ("hops", [torch.zeros(3, 2)] * 2),
        ("pair_index", RING),
        ("masked", np.ma.masked_equal(range(4), 1)),
    ],
)
def test_rows_that_cannot_be_stored_are_not_left_out(tmp_path, name, value):
    with pytest.raises(hopfeed.ArgumentError, match=name):
        hopfeed.build({"edge_index": RING, "num_nodes": 4, name: value}, tmp_path / "g")
    assert os.listdir(tmp_path) == []


def test_lists_are_columns_and_labels_count_nodes_without_edges(tmp_path):
    columns = {"y": [0, 1, 0, 1, 2], "age": range(5)}
    hopfeed.build({"edge_index": RING, "w": [1, 2, 3]} | columns, tmp_path / "g")
    expected = {NODES: {"num_nodes": 5} | columns, EDGES: {"edge_index": RING, "w": [1, 2, 3]}}
    assert_store_holds(tmp_path / "g", expected)
    with pytest.raises(hopfeed.ArgumentError, match=r"age has 5 rows.*set num_nodes"):
        hopfeed.build({"edge_index": RING, "age": np.arange(5)}, tmp_path / "h")
    with pytest.raises(hopfeed.ArgumentError, match=r"the order is build\(data, path\)"):
        hopfeed.build(tmp_path / "h", {"edge_index": RING})
