"""`ToUndirected` and the transforms of loops, and what works on the views that transforms make."""

import copy
import json
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed import ArgumentError, GraphChangedError, LinkNeighborLoader, NeighborLoader
from hopfeed.transforms import AddSelfLoops, RandomLinkSplit, RemoveSelfLoops, ToUndirected
from sampling_support import EDGE, FOLLOWS, RATED, RATES, SELLS, as_pairs, epoch
from shard_support import Group, copy_shards
from support import build_types, needs_pyg, python, with_engine
from transform_support import SOURCES, attributes, check_batches, in_memory
from version_support import FIRST, MORE, SECOND

MULTI = SOURCES["multi"][EDGE]
ENDS, WEIGHTS, ROWS = MULTI["edge_index"], MULTI["edge_weight"], MULTI["edge_attr"]
IS_KEPT = ENDS[0] != ENDS[1]


def chained(data):
    return AddSelfLoops()(RemoveSelfLoops()(ToUndirected()(data)))


def loader_of(data, seeds=None, **options):
    return NeighborLoader(data, [3, 2], seeds, batch_size=8, shuffle=True, seed=0, **options)


def with_assigned_copies(data):
    for store in data.edge_stores:
        for name in list(filter(store.is_edge_attr, store.keys())):
            store[name] = np.array(store[name]) if data._format == "numpy" else store[name].clone()
    return data


@pytest.mark.parametrize("is_assigned", [False, True])
@pytest.mark.parametrize(
    ("reduce", "of_all"), [(None, sum), ("min", min), ("mean", np.mean), ("max", max)]
)
def test_an_undirected_view_has_each_pair_once_both_ways(served, reduce, of_all, is_assigned):
    data = served("multi", "numpy")
    del data.edge_attr
    view = ToUndirected(reduce)(with_assigned_copies(data) if is_assigned else data)
    merged = {}
    for (source, target), weight in zip(as_pairs(ENDS), WEIGHTS, strict=True):
        for pair in ((source, target), (target, source)):
            merged.setdefault(pair, []).append(weight)
    assert as_pairs(view.edge_index) == sorted(merged)
    assert np.allclose(view.edge_weight, [of_all(merged[pair]) for pair in sorted(merged)])
    assert np.array_equal(data.edge_index, ENDS)
    assert np.array_equal(data.edge_weight, WEIGHTS)


@pytest.mark.parametrize("is_assigned", [False, True])
def test_every_column_follows_the_loops(served, is_assigned):
    data = served("multi", "numpy")
    data = with_assigned_copies(data) if is_assigned else data
    added, removed = AddSelfLoops(fill_value=0.5)(data), RemoveSelfLoops()(data)
    assert as_pairs(added.edge_index) == as_pairs(ENDS) + [(node, node) for node in range(30)]
    assert added.edge_weight.tolist() == WEIGHTS.tolist() + [0.5] * 30
    assert added.edge_attr.tolist() == ROWS.tolist() + [[1, 1]] * 30
    assert np.array_equal(removed.edge_index, ENDS[:, IS_KEPT])
    assert np.array_equal(removed.edge_weight, WEIGHTS[IS_KEPT])
    assert np.array_equal(removed.edge_attr, ROWS[IS_KEPT])
    assert added.keys() == removed.keys() == data.keys()


AS_IN_PYG = {
    "undirected": [("ToUndirected", {})],
    **{how: [("ToUndirected", {"reduce": how})] for how in ("add", "min", "max")},
    "not merged": [("ToUndirected", {"merge": False})],
    "loops": [("AddSelfLoops", {})],
    "a row": [("AddSelfLoops", {"attr": "edge_attr", "fill_value": torch.tensor([7.5, -2])})],
    **{
        f"loops by {how}": [("AddSelfLoops", {"fill_value": how})] for how in ("add", "mean", "min")
    },
    "no loops": [("RemoveSelfLoops", {})],
    "a chain": [("RemoveSelfLoops", {}), ("ToUndirected", {}), ("AddSelfLoops", {})],
}
ONLY_ASSIGNED = {
    "means of whole numbers": [("ToUndirected", {"reduce": "mean"})],
    "loops by such means": [("AddSelfLoops", {"attr": "edge_attr", "fill_value": "mean"})],
    "a product": [("ToUndirected", {"reduce": "mul"})],
    "loops by product": [("AddSelfLoops", {"fill_value": "mul"})],
    "a row for each node": [("AddSelfLoops", {"fill_value": torch.arange(30.0)})],
}


@needs_pyg
@pytest.mark.parametrize("graph", ["multi", "market"])
@pytest.mark.parametrize(
    ("case", "is_assigned"),
    [(case, False) for case in AS_IN_PYG] + [(case, True) for case in AS_IN_PYG | ONLY_ASSIGNED],
)
def test_the_result_is_pygs(served, graph, case, is_assigned):
    from torch_geometric import transforms

    steps, ours, theirs = (AS_IN_PYG | ONLY_ASSIGNED)[case], served(graph, "pyg"), in_memory(graph)
    for name, arguments in steps:
        # PyG would leave the other column with the wrong length.
        other = "edge_weight" if "attr" in arguments else "edge_attr"
        for store in ours.edge_stores + theirs.edge_stores if "Loops" in name else ():
            del store[other]
    ours = with_assigned_copies(ours) if is_assigned else ours
    before = attributes(ours)
    view, expected = (
        transforms.Compose([getattr(module, name)(**arguments) for name, arguments in steps])(data)
        for module, data in ((hopfeed.transforms, ours), (transforms, theirs))
    )
    assert attributes(view) == attributes(expected)
    assert graph == "multi" or view.metadata() == expected.metadata()
    assert attributes(ours) == before


@pytest.mark.parametrize("case", ONLY_ASSIGNED)
def test_what_the_server_cannot_do_asks_for_an_assigned_copy(served, case):
    [(name, arguments)] = ONLY_ASSIGNED[case]
    with pytest.raises(ArgumentError, match=r"stored.*; assign (its|their) \.(clone|float)\(\)"):
        getattr(hopfeed.transforms, name)(**arguments)(served("multi"))


@needs_pyg
@pytest.mark.parametrize("graph", ["multi", "market"])
@pytest.mark.parametrize("name", hopfeed.transforms.__all__)
@pytest.mark.parametrize("fetch_limit", [0, 1 << 20])
def test_pygs_own_point_to_these(served, graph, name, fetch_limit):
    from torch_geometric import transforms

    arguments = {"edge_types": RATES} if name == "RandomLinkSplit" else {}
    transform = getattr(transforms, name)(**arguments)
    data = served(graph, "pyg", fetch_limit=fetch_limit)
    for call in (transform, transform.forward, transforms.Compose([transform])):
        with pytest.raises((hopfeed.Error, AttributeError), match=r"hopfeed\.transforms"):
            call(data)


@needs_pyg
def test_pygs_own_pass_where_they_change_nothing(served):
    from torch_geometric import transforms

    data = served("market", "pyg")
    del data[FOLLOWS]
    assert attributes(transforms.AddSelfLoops()(data)) == attributes(data)


def test_merged_edges_must_be_in_one_split(served):
    data = served("agreeing")
    data.test_mask = torch.tensor([True, True, False, False])
    assert ToUndirected()(data).test_mask.tolist() == [True, True, False, False, False]
    data.test_mask[0] = False
    with pytest.raises(ArgumentError, match="'test_mask' differs"):
        ToUndirected()(data)


def test_nothing_is_downloaded_and_nothing_else_imported(transform_stores):
    code = """if True:
        import sys, hopfeed
        from hopfeed.transforms import *
        data = hopfeed.open(sys.argv[1], format="numpy", fetch_limit=0)
        data = AddSelfLoops()(RemoveSelfLoops()(ToUndirected()(data)))
        print(len(RandomLinkSplit()(data)), "torch" in sys.modules)
    """
    assert python(code, transform_stores["multi"]).split() == ["3", "False"]


def test_times_are_not_added_up(served):
    assert ToUndirected()(served("agreeing")).at.tolist() == [5, 5, 7, 7, 9]
    with pytest.raises(ArgumentError, match=r"\"at\" differs.*reduce='max'"):
        ToUndirected()(served("differing"))
    assert ToUndirected("max")(served("differing")).at.tolist() == [6, 6, 7, 7]

    data = served("agreeing")
    data.edge_time, data.note = torch.tensor([1.0, 1, 2, 3]), ["a", "a", "b", "c"]
    assert ToUndirected()(data).edge_time.tolist() == [1, 1, 2, 2, 3]
    assert ToUndirected()(data).note == ["a", "a", "b", "b", "c"]
    for name, value in (("edge_time", torch.arange(4)), ("note", list("abcd"))):
        other = copy.copy(data)
        other[name] = value
        with pytest.raises(ArgumentError, match=f"'{name}' differs"):
            ToUndirected()(other)


def test_a_loop_is_older_than_every_seed(served):
    data = served("differing")
    data.edge_time = torch.tensor([5, 6, 7])
    view = AddSelfLoops()(data)
    assert view.edge_time.tolist() == view.at.tolist() == [5, 6, 7] + [-(2**63)] * 4
    [batch] = NeighborLoader(view, [-1], [0], input_time=[0], time_attr="at")
    assert batch.e_id.tolist() == [3]


def test_only_the_loops_of_a_build_are_no_links(view):
    data = AddSelfLoops()(view("added_loops"))
    [batch] = LinkNeighborLoader(data, [], batch_size=999)
    assert batch.edge_label_id.tolist() == [*range(94), *range(134, 174)]


def test_existing_reverse_types_stay(served):
    data = served("mirrored")
    view = ToUndirected()(data)
    added = [("item", "rev_sells", "shop"), ("shop", "rev_sold_by", "item")]
    assert view.edge_types == data.edge_types + added
    assert attributes(view)[RATED] == attributes(data)[RATED]
    assert ToUndirected()(view).edge_types == view.edge_types

    data = served("misnamed")
    with pytest.raises(ArgumentError, match=r"first write `del data\[\('item', 'rev_rates'"):
        ToUndirected()(data)
    del data[RATED]
    assert torch.equal(ToUndirected()(data)[RATED].edge_index, data[RATES].edge_index.flip(0))


def test_a_view_keeps_what_the_script_did(served):
    data = served("market")
    del data[SELLS], data[RATES].edge_label, data["user"].x
    data[RATES].stars, data[FOLLOWS].w = data[RATES].edge_attr, data[FOLLOWS].edge_weight
    data[RATES].mine, data["item"].y, data.note = torch.arange(120), torch.arange(20), "kept"
    view = AddSelfLoops("w", 9)(ToUndirected()(data))
    assert view.edge_types == [RATES, FOLLOWS, RATED]
    assert view[RATED].keys() == view[RATES].keys() == data[RATES].keys()
    assert (view.note, view["user"].keys()) == ("kept", [])
    assert view["item"].y is data["item"].y
    assert view[FOLLOWS].w[-30:].tolist() == [9] * 30
    check_batches(view, loader_of(view, "user"))
    view["shop"].feat = data["shop"].x
    assert "remote" in repr(view["shop"].feat)


def test_a_list_of_links_that_is_as_long_as_the_edges_stays(served):
    data = served("multi")
    data.edge_label_index, data.edge_label = data.edge_index.clone(), torch.ones(300)
    view = chained(data)
    assert view.edge_label_index is data.edge_label_index
    assert view.edge_label is data.edge_label


@pytest.fixture(scope="module")
def rebuilt(transform_server, tmp_path_factory):
    """A store of the edges that `chained` makes."""
    view, path = chained(transform_server.view(graph="multi")), tmp_path_factory.mktemp("re") / "g"
    hopfeed.build({name: np.array(value) for name, value in view.items()}, path)
    with hopfeed.open(path, format="torch") as data:
        yield data


def by_id(data):
    return torch.arange(data.num_edges) % 3


LOADERS = {
    "nodes": lambda data: loader_of(data, cache=0.5, transfer_dtype="float16"),
    "stored weights": lambda data: loader_of(data, weight_attr="edge_weight"),
    "sent weights": lambda data: loader_of(data, weight_attr=by_id(data).float()),
    "a sent mask": lambda data: loader_of(data, edge_mask=by_id(data) > 0),
    "induced": lambda data: loader_of(data, subgraph_type="induced"),
    "a rank": lambda data: loader_of(data, rank=1, world_size=2, aggregate="mean"),
    "ranked": lambda data: loader_of(data, method="ppr"),
    "links": lambda data: LinkNeighborLoader(
        data, [2], neg_sampling="binary", exclude="reverse", batch_size=99, seed=0
    ),
    "random parts": lambda data: hopfeed.RandomNodeLoader(data, 3, shuffle=True, seed=0),
    "walks": lambda data: hopfeed.GraphSAINTRandomWalkSampler(data, 4, 2, num_steps=3, seed=0),
}


@pytest.mark.parametrize("case", LOADERS)
def test_batches_are_those_of_a_store_with_the_same_edges(served, rebuilt, case):
    assert epoch(LOADERS[case](chained(served("multi")))) == epoch(LOADERS[case](rebuilt))


def test_views_of_one_connection_keep_their_sent_columns_apart(served):
    data = served("multi")
    views = [data, RemoveSelfLoops()(AddSelfLoops()(data)), *RandomLinkSplit(seed=0)(data)[:2]]
    for view in views:
        view.w = by_id(view).float()
        batches = list(loader_of(view, weight_attr="w"))
        check_batches(view, batches)
        assert all(batch.w.all() for batch in batches)


def test_views_share_the_columns_that_are_kept_whole(served):
    data = served("multi").to("cpu", "x")
    loaders = [loader_of(view) for view in (data, chained(data))]
    for loader in loaders:
        assert all(torch.equal(batch.x, data.x[batch.n_id]) for batch in loader)
    assert loaders[1].stats.fill_bytes == 0


@needs_pyg
def test_inference_and_pygs_readers_see_the_new_edges(served):
    from torch_geometric.nn import GraphSAGE
    from torch_geometric.utils import degree, to_dense_adj

    view, model = chained(served("multi", "pyg")), GraphSAGE(3, 4, 2).eval()
    found = hopfeed.infer(model, view)
    assert torch.allclose(found.values, model(view.x, view.edge_index), atol=1e-5)
    assert torch.equal(degree(view.edge_index[1]).long(), view.in_degrees())
    [adjacency] = to_dense_adj(view.edge_index)
    assert torch.equal(adjacency, adjacency.T)
    assert view.is_undirected()


@needs_pyg
@pytest.mark.parametrize("graph", ["multi", "market"])
def test_networkx_gets_pygs_graph(served, graph):
    pytest.importorskip("networkx")
    from torch_geometric import transforms
    from torch_geometric.utils import to_networkx

    ours, theirs = (
        list(to_networkx(transform(data), edge_attrs=["edge_weight"]).edges(data=True))
        for transform, data in (
            (ToUndirected(), served(graph, "pyg")),
            (transforms.ToUndirected(), in_memory(graph)),
        )
    )
    assert ours == theirs


def test_ids_and_histories_are_those_of_the_store(served):
    view = chained(served("multi"))
    assert view.original_ids(view.lookup([4, 2])).tolist() == [4, 2]
    with hopfeed.History(view, "h", 3) as history:
        history.write(range(30), view.x[:])
        [(_, _, [block])] = hopfeed.BlockLoader(view, [1], batch_size=30, history=[history])
        sources, targets = view.edge_index
        means = torch.stack([view.x[sources[targets == node]].mean(0) for node in range(30)])
        assert torch.allclose(hopfeed.estimate_mean(block, block.srcdata["x"]), means, atol=1e-5)


def test_a_pickled_view_works_in_another_process(transform_server, tmp_path):
    view = chained(transform_server.connect(graph="multi"))
    loader = loader_of(view)
    (tmp_path / "pickle").write_bytes(pickle.dumps((view, loader)))
    code = """if True:
        import pickle, sys
        view, loader = pickle.load(open(sys.argv[1], "rb"))
        print([view.edge_index.tolist(), [batch.e_id.tolist() for batch in loader]])
    """
    expected = [view.edge_index.tolist(), [batch.e_id.tolist() for batch in loader]]
    assert json.loads(python(code, tmp_path / "pickle")) == expected


def test_a_state_resumes_on_the_same_view_and_on_no_other(served):
    loader = loader_of(chained(served("multi")))
    expected = epoch(loader)
    loader.set_epoch(0)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    data = served("multi", checkpoint=state)
    resumed = loader_of(chained(data))
    resumed.load_state_dict(state)
    assert epoch(resumed) == expected[1:]
    for other in (data, ToUndirected()(data)):
        with pytest.raises(ArgumentError, match="a view with other transforms"):
            loader_of(other).load_state_dict(state)
    with pytest.raises(ArgumentError, match="a view with other transforms"):
        resumed.load_state_dict(loader_of(data).state_dict())
    with pytest.raises(GraphChangedError, match=r"other data in .*node/to/node"):
        loader_of(chained(served("simple"))).load_state_dict(state)


def test_refresh_transforms_the_newest_version(tmp_path):
    hopfeed.build(FIRST, tmp_path / "store")
    with with_engine(tmp_path / "store", format="torch") as data:
        view = ToUndirected()(data)
        del view.y
        state, count = loader_of(view).state_dict(), view.num_edges
        view.w = torch.ones(count)
        assert view.refresh().w is view.w
        hopfeed.append(tmp_path / "store", MORE)
        with pytest.raises(GraphChangedError, match="'w' was assigned for version 1"):
            view.refresh()
        newer = view.refresh(drop_stale=True)
        pairs = as_pairs(SECOND["edge_index"])
        assert as_pairs(newer.edge_index) == sorted({*pairs, *(pair[::-1] for pair in pairs)})
        assert (newer.version, "y" in newer, view.num_edges) == (2, False, count)
        check_batches(newer, loader_of(newer))
        with pytest.raises(GraphChangedError, match="saved at version 1"):
            loader_of(newer).load_state_dict(state)
    with hopfeed.open(tmp_path / "store", format="torch", checkpoint=state) as data:
        assert ToUndirected()(data).num_edges == count


def test_shards_and_an_engine_in_the_process_agree(transform_server, tmp_path):
    def everything(data):
        views = RandomLinkSplit(edge_types=[RATES, FOLLOWS], seed=3)(chained(data))
        links = [(RATES, view[RATES].edge_label_index) for view in views]
        return [
            (attributes(view), epoch(LinkNeighborLoader(view, [2, 2], own, batch_size=50, seed=0)))
            for view, own in zip(views, links, strict=True)
        ]

    expected = everything(transform_server.connect(graph="market"))
    assert everything(transform_server.open("market")) == expected
    build_types(SOURCES["market"], tmp_path / "market")
    hopfeed.build(tmp_path / "graph.toml", tmp_path / "market", partitions=5, overwrite=True)
    with Group(copy_shards([tmp_path / "market"], tmp_path / "shards")) as group:
        assert (
            everything(hopfeed.connect(group.wait_for("serving").uris[1], format="numpy"))
            == expected
        )


def test_new_rows_are_refused(served):
    loader = loader_of(chained(served("multi")))
    assert loader.sample([3]).n_id[0] == 3
    for call in (lambda: loader.sample(new={"nodes": {}}), lambda: loader.export_request("node")):
        with pytest.raises(ArgumentError, match="have the build change the edges"):
            call()


def with_text(data):
    data.note = ["a"] * data.num_edges
    return data


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ToUndirected("median"), "reduce is one of"),
        (lambda data: AddSelfLoops(fill_value="first"), "fill_value is one of"),
        (lambda data: AddSelfLoops(fill_value=object()), "fill_value is a number"),
        (lambda data: AddSelfLoops("edge_attr", [1, 2, 3])(data), r"has the shape \[3\]"),
        (lambda data: AddSelfLoops("edge_attr", float("nan"))(data), "cannot hold the fill value"),
        (lambda data: AddSelfLoops()(with_text(data)), "'note' .* is no array of numbers"),
        (lambda data: ToUndirected()({}), r"use torch_geometric\.transforms\.ToUndirected"),
        (lambda data: setattr(data, "edge_index", ENDS), r"use hopfeed\.transforms"),
    ],
)
def test_bad_input_names_the_argument(served, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(served("multi"))
