"""PyG's questions about a whole graph, and degrees, against plain verifiers, PyG and DGL."""

import copy
import pickle
from collections import Counter
from itertools import pairwise

import hopfeed
import numpy as np
import pytest
import torch
from block_support import needs_dgl, same
from hetero_support import CITES, NODE_COUNTS, SOURCE, TAGS, WRITES
from shard_support import SHARDS, Group, copy_shards
from support import Server, build_types, cli, needs_pyg, with_engine

QUESTIONS = {
    name: lambda graph, name=name: getattr(graph, name)()
    for name in (
        *("is_undirected", "is_directed", "has_self_loops", "has_isolated_nodes"),
        *("is_coalesced", "is_sorted"),
    )
} | {"is_sorted by target": lambda graph: graph.is_sorted(sort_by_row=False)}
EDGES = ("node", "to", "node")


def edges(pairs, **columns):
    return {"edge_index": np.array(pairs, np.int64).reshape(-1, 2).T} | columns


def plain(count, pairs, **columns):
    return {"node": {"count": count}, EDGES: edges(pairs, **columns)}


def market(**relations):
    """A relation's name starts with the letters of its two node types."""
    types = {(name[0], name, name[1]): edges(pairs) for name, pairs in relations.items()}
    return {"a": {"count": 2}, "b": {"count": 2}} | types


PATH = [(0, 1), (1, 0), (1, 2), (2, 1)]
GRAPHS = {
    "path": plain(3, PATH),
    "path and a node": plain(4, PATH),
    "path and a looped node": plain(4, [*PATH, (3, 3)]),
    "path with a loop": plain(3, [(0, 0), *PATH]),
    "doubled edge": plain(3, [(0, 1), *PATH]),
    "agreeing rows": plain(3, PATH, edge_attr=[[1.0, 2], [1, 2], [3, 4], [3, 4]]),
    "differing rows": plain(3, PATH, edge_attr=[[1.0, 2], [1, 2], [3, 4], [3, 5]]),
    "differing weights": plain(3, PATH, edge_weight=[1.0, 2, 3, 4]),
    "cycle": plain(3, [(2, 0), (0, 1), (1, 2)]),
    "out of a hub": plain(3, [(0, 2), (0, 1)]),
    "out of a looped hub": plain(3, [(0, 0), (0, 1), (0, 2)]),
    "interleaved": plain(3, [(0, 1), (1, 1), (0, 2)]),
    "no edges": plain(2, []),
    "both ways": market(ab=[(0, 1), (1, 0), (1, 1)], ba=[(1, 1), (1, 0), (0, 1)]),
    "one way": market(ab=[(0, 0), (1, 1)]),
    "same numbers": market(ab=[(0, 1), (1, 0)], aa=[(0, 1), (1, 0)]),
    "not turned round": market(ab=[(0, 1)], ba=[(0, 1)]),
    "reverses in two types": market(ab=[(0, 1), (1, 0)], ba1=[(1, 0)], ba2=[(0, 1)]),
    "reverse within a type": market(aa1=[(0, 1)], aa2=[(1, 0)], bb=[(0, 0), (1, 1)]),
    "only a source": market(ab=[(0, 0), (0, 1)], ba=[(0, 1)]),
    "papers": {key: {"count": count} for key, count in NODE_COUNTS.items()}
    | {key: value for key, value in SOURCE.items() if isinstance(key, tuple)},
}
GRAPHS = {name.replace(" ", "-"): source for name, source in GRAPHS.items()}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("structure")
    return {name: build_types(source, folder / name) for name, source in GRAPHS.items()}


@pytest.fixture(scope="module")
def server(stores):
    with Server(*stores.values()) as server:
        yield server


def edge_types(source):
    return [key for key in source if isinstance(key, tuple)]


def by_eye(source, keys, nodes, with_rows):
    """The answers for these edge types together. `nodes` are the types that may be isolated."""
    lists = [source[key]["edge_index"].T.tolist() for key in keys]
    found = Counter()
    for key, pairs in zip(keys, lists, strict=True):
        rows = source[key].get("edge_attr") if with_rows else None
        for number, (u, v) in enumerate(pairs):
            found[(key[0], u), (key[2], v), None if rows is None else tuple(rows[number])] += 1
    is_undirected = all(found[v, u, row] == count for (u, v, row), count in found.items())
    joined = {end for u, v, _ in found if u != v for end in (u, v)}
    every = {(key, number) for key in nodes for number in range(source[key]["count"])}

    def is_sorted(end):
        return all([p[end] for p in pairs] == sorted(p[end] for p in pairs) for pairs in lists)

    return {
        "is_undirected": is_undirected,
        "is_directed": not is_undirected,
        "has_self_loops": any(u == v for u, v, _ in found),
        "has_isolated_nodes": bool(every - joined),
        "is_coalesced": all(a < b for pairs in lists for a, b in pairwise(pairs)),
        "is_sorted": is_sorted(0),
        "is_sorted by target": is_sorted(1),
    }


def answers(graph):
    return {name: ask(graph) for name, ask in QUESTIONS.items()}


def check_answers(data, source):
    keys, nodes = edge_types(source), [key for key in source if isinstance(key, str)]
    assert answers(data) == by_eye(source, keys, nodes, with_rows=EDGES in source)
    for key in keys:
        assert answers(data[key]) == by_eye(source, [key], [key[2]], with_rows=True), key


def check_degrees(data, source):
    for key in edge_types(source):
        for end, degrees in enumerate((data[key].out_degrees, data[key].in_degrees)):
            count = source[key[2 * end]]["count"]
            same(degrees(), np.bincount(source[key]["edge_index"][end], minlength=count))


def in_pyg(source):
    from torch_geometric.data import Data, HeteroData

    def attributes(values):
        return {
            "num_nodes" if name == "count" else name: each
            if name == "count"
            else torch.tensor(each)
            for name, each in values.items()
        }

    if EDGES in source:
        return Data(**attributes(source["node"]), **attributes(source[EDGES]))
    return HeteroData.from_dict({key: attributes(values) for key, values in source.items()})


@pytest.mark.parametrize("name", GRAPHS)
def test_the_answers_are_right_and_fetch_no_edges(server, name):
    with server.view(graph=name, fetch_limit=1) as data:
        check_answers(data, GRAPHS[name])
    with server.view(graph=name) as data:
        check_degrees(data, GRAPHS[name])


@needs_pyg
@pytest.mark.filterwarnings("ignore:.*isolated")
@pytest.mark.parametrize("name", GRAPHS)
def test_the_answers_are_pygs(server, name):
    theirs = in_pyg(GRAPHS[name])
    with server.view(graph=name, format="pyg") as data:
        assert (answers(data), data.validate()) == (answers(theirs), theirs.validate())
        assert list(map(answers, data.edge_stores)) == list(map(answers, theirs.edge_stores))


def test_shards_give_the_same_answers(tmp_path):
    names = ("papers", "both-ways", "path", "path-with-a-loop", "agreeing-rows", "interleaved")
    for name in names:
        store = build_types(GRAPHS[name], tmp_path / name)
        hopfeed.build(tmp_path / "graph.toml", store, partitions=SHARDS, overwrite=True)
    copies = copy_shards([tmp_path / name for name in names], tmp_path)
    with Group(copies).wait_for("serving") as group:
        for name in names:
            with hopfeed.connect(group.uris[1], name, format="numpy") as data:
                check_answers(data, GRAPHS[name])
                check_degrees(data, GRAPHS[name])


def test_the_answers_are_about_the_view_as_it_is(server):
    with server.view(graph="differing-rows") as data:
        assert data.is_directed()
        del data.edge_attr
        assert data.is_undirected()
        data.edge_attr = np.array([5, 5, 6, 6])
        assert data.is_undirected()
        data.edge_attr[0] = 7
        assert data.is_directed()
    with server.view(graph="differing-weights") as data:
        data.edge_attr = data.edge_weight
        assert data.is_directed()
    with server.view(graph="reverses-in-two-types") as data:
        fewer = copy.copy(data)
        del fewer["ba2"]
        assert (data.is_undirected(), fewer.is_undirected()) == (True, False)
        del fewer["ab"]
        assert (data.has_isolated_nodes(), fewer.has_isolated_nodes()) == (False, True)
        del fewer["ba1"]
        with pytest.warns(UserWarning, match=r"\['a', 'b'\] are isolated"):
            assert fewer.validate()


def test_a_transformed_view_and_a_later_version_have_their_own_answers(tmp_path):
    hopfeed.build({"edge_index": np.array([[0, 1], [1, 2]]), "num_nodes": 4}, tmp_path / "g")
    (tmp_path / "more.csv").write_text("src,dst\n1,0\n2,1\n3,3\n")
    with with_engine(tmp_path / "g", format="numpy") as data:
        check_answers(data, plain(4, [(0, 1), (1, 2)]))
        undirected = hopfeed.transforms.ToUndirected()(data)
        done = cli("append", "g", "--edges=more.csv", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        later = plain(4, [(0, 1), (1, 2), (1, 0), (2, 1), (3, 3)])
        for view, source in ((undirected, plain(4, PATH)), (data.refresh(), later)):
            check_answers(view, source)
            check_degrees(view, source)


def test_times_are_sorted_or_not(tmp_path):
    graph = {"edge_index": np.array(PATH).T, "num_nodes": 3, "time": np.array([1, 2, 2, 5])}
    hopfeed.build(graph | {"other": np.array([1, 2, 5, 4])}, tmp_path / "g")
    with hopfeed.open(tmp_path / "g", fetch_limit=1) as data:
        assert data.is_sorted_by_time()
        data.time = data.other
        assert not data.is_sorted_by_time()
        data.time = np.arange(4)
        assert data.is_sorted_by_time()


def test_degrees_of_some_nodes(server):
    expected = np.bincount(SOURCE[WRITES]["edge_index"][0], minlength=60)
    with server.view(graph="papers", format="torch") as data:
        degrees = data["writes"].out_degrees
        for nodes in ([7, 3, 7], torch.tensor([[1], [59]]), np.arange(60) % 3 == 0, 5):
            same(degrees(nodes), expected[np.asarray(nodes)])
        assert degrees([]).shape == (0,)
        degrees().zero_()
        same(pickle.loads(pickle.dumps(data))["writes"].out_degrees(), expected)
        assert data.to("meta")["writes"].in_degrees([1]).is_meta
        for nodes in ([7], [-1]):
            with pytest.raises(hopfeed.OutOfRangeError, match="below 7"):
                data[TAGS].in_degrees(nodes)
        for nodes in ([0.5], [True, False]):
            with pytest.raises(hopfeed.ArgumentError, match="node numbers, or a mask of all 60"):
                degrees(nodes)
        with pytest.raises(AttributeError, match="belongs to a type"):
            data.in_degrees()


def test_a_column_may_be_called_in_degrees(server):
    with server.view(graph="path") as data:
        data.in_degrees = data.in_degrees()
        assert data.in_degrees.tolist() == [1, 2, 1]
    with server.view(graph="one-way") as data:
        data["b"].in_degrees = data["ab"].in_degrees()
        assert data.in_degrees_dict.keys() == {"b"}


@needs_pyg
def test_pygs_degree_works_up_to_the_fetch_limit(server):
    from torch_geometric.utils import degree

    with server.view(graph="path", format="pyg") as data:
        _, col = data.edge_index
        data.edge_weight = 1 / degree(col, data.num_nodes)[col]
        assert data.edge_weight.tolist() == [0.5, 1, 1, 0.5]
        assert torch.equal(degree(data.edge_index[1], dtype=torch.long), data.in_degrees())
    with server.view(graph="path", format="pyg", fetch_limit=40) as data:
        with pytest.raises(hopfeed.LimitError, match=r"in_degrees\(\)"):
            _, col = data.edge_index
        assert data.in_degrees().tolist() == [1, 2, 1]


@needs_dgl
def test_degrees_are_dgls(server):
    import dgl

    ends = {key: tuple(SOURCE[key]["edge_index"]) for key in edge_types(SOURCE)}
    theirs = dgl.heterograph(ends, NODE_COUNTS)
    with server.view(graph="papers", format="torch") as data:
        ours = hopfeed.DGLGraph(data)
        for name in ("in_degrees", "out_degrees"):
            for etype in ("writes", CITES, "has"):
                for nodes in ((), (3,), ([4, 0, 4],), (torch.tensor(2),)):
                    found, expected = (
                        getattr(g, name)(*nodes, etype=etype) for g in (ours, theirs)
                    )
                    assert type(found) is type(expected)
                    same(found, expected)
        with pytest.raises(hopfeed.ArgumentError, match="name one of the types"):
            ours.in_degrees()
