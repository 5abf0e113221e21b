"""Batches with `aggregate`, against the ordinary ones of the same seed."""

import hopfeed
import numpy as np
import pytest
from aggregate_support import DTYPES, aggregate_graphs, both_ways, make_loader  # noqa: F401
from block_support import FORMATS, ID, same
from sampling_support import FOLLOWS, RATED, RATES, SELLS, SOLD, assert_refused, once, values_of

KINDS = ["node", "link", "block", "link_block"]
OPTIONS = {
    "uniform": {},
    "shuffled": {"shuffle": True},
    "disjoint": {"disjoint": True},
    "time": {"time_attr": "at"},
    "latest": {"time_attr": "at", "temporal_strategy": "last"},
    "weights": {"weight_attr": "w"},
    "mask": {"edge_mask": "train"},
    "labor": {"method": "labor"},
    "weighted labor": {"method": "labor", "weight_attr": "w", "layer_dependency": True},
    "replace": {"replace": True},
}


def assert_reduces(x_agg, x, edge_index, count, how):
    """Bit for bit. `np.add.at` adds in the order of its indices."""
    sources, targets = map(np.asarray, edge_index)
    expected = np.zeros((count, x.shape[1]), np.float32)
    np.add.at(expected, targets, np.asarray(x).astype(np.float32)[sources])
    if how == "mean":
        expected /= np.bincount(targets, minlength=count).clip(1).astype(np.float32)[:, None]
    same(x_agg, expected)
    same(np.asarray(x_agg).view(np.uint32), expected.view(np.uint32))


def without_last_hop(values):
    """Of one type's plain values, or a plain graph's."""
    kept = dict(values)
    rows = {
        "num_sampled_nodes": ["n_id", "x", "y", "born", "fame", "chosen", "batch"],
        "num_sampled_edges": ["e_id", "at", "w", "stars", "train", "test", "labor_weight"],
    }
    for counts in rows.keys() & values.keys():
        kept[counts] = [*values[counts][:-1], 0]
        kept |= {name: values[name][: sum(kept[counts])] for name in rows[counts] if name in values}
    if "edge_index" in values:
        kept["edge_index"] = [row[: sum(kept["num_sampled_edges"])] for row in values["edge_index"]]
    if "num_nodes" in values:
        kept["num_nodes"] = sum(kept["num_sampled_nodes"])
    return kept


def check_batch(ordinary, reduced, how):
    if isinstance(ordinary, hopfeed.HeteroBatch):
        assert reduced.metadata() == ordinary.metadata()
        parts = [(ordinary[key], reduced[key]) for key in ordinary.node_types + ordinary.edge_types]
        ends = [
            (ordinary[key[0]], ordinary[key], reduced[key], reduced[key[2]])
            for key in ordinary.edge_types
        ]
    else:
        parts, ends = [(ordinary, reduced)], [(ordinary, ordinary, reduced, reduced)]
    for whole, part in parts:
        values = values_of(part)
        values.pop("x_agg", None)
        assert values == without_last_hop(values_of(whole))
    for sources, edges, ours, targets in ends:
        assert ("x_agg" in ours) == ("x" in sources)
        if "x" in sources:
            assert_reduces(ours.x_agg, sources.x, edges.edge_index, len(targets.n_id), how)


def columns(frame):
    return {name: np.asarray(frame[name]).tolist() for name in frame if "x_agg" not in name}


def graph_values(graph):
    """Of a block or a pair graph."""
    values = {
        key: (columns(graph.edges[key].data), [end.tolist() for end in graph.edges(etype=key)])
        for key in graph.canonical_etypes
    }
    if not graph.is_block:
        return values | {key: columns(graph.nodes[key].data) for key in graph.ntypes}
    sides = (graph.srcnodes, graph.dstnodes)
    return values | {key: [columns(side[key].data) for side in sides] for key in graph.srctypes}


def check_blocks(ordinary, reduced, how):
    (outermost, *rest), blocks = ordinary[-1], reduced[-1]
    first, is_typed = blocks[0], len(outermost.srctypes) > 1
    if rest:
        assert list(map(graph_values, blocks)) == list(map(graph_values, rest))
    else:
        assert (len(blocks), first.num_edges()) == (1, 0)
    for key in outermost.srctypes:
        targets = columns(outermost.dstnodes[key].data)
        assert columns(first.srcnodes[key].data).items() <= targets.items()
        assert rest or columns(first.dstnodes[key].data) == targets
        same(reduced[0][key] if is_typed else reduced[0], outermost.dstnodes[key].data[ID])

    for ours, theirs in zip(reduced[1:-1], ordinary[1:-1], strict=True):
        plain = graph_values if hasattr(ours, "edata") else columns if is_typed else list
        assert plain(ours) == plain(theirs)
    for key in outermost.canonical_etypes:
        sources, frame = outermost.srcnodes[key[0]].data, first.srcnodes[key[2]].data
        name = "/".join(["x_agg", *key]) if is_typed else "x_agg"
        assert (name in frame) == ("x" in sources)
        if "x" in sources:
            edges, count = outermost.edges(etype=key), outermost.num_dst_nodes(key[2])
            assert_reduces(frame[name], sources["x"], edges, count, how)


def check(data, kind, fanouts, how="mean", **options):
    for ordinary, reduced in both_ways(data, kind, fanouts, how, **options):
        (check_blocks if "block" in kind else check_batch)(ordinary, reduced, how)


@pytest.mark.parametrize(
    ("how", "expected"), [("sum", [120, 0, 1000, 100]), ("mean", [40, 0, 1000, 100])]
)
def test_a_graph_that_can_be_checked_by_eye(graphs, how, expected):
    [batch] = hopfeed.NeighborLoader(graphs("tiny"), [-1, -1], [0, 3], batch_size=2, aggregate=how)
    assert batch.n_id.tolist() == [0, 3, 1, 2]
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([2, 2, 0], [3, 0])
    assert batch.x_agg[:, 0].tolist() == expected


@once
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("graph", ["plain", "typed"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_the_ordinary_one_with_its_last_hop_reduced(graphs, kind, graph, options):
    data = graphs(graph)
    check(data, kind, [2, 2, 3], "mean", **options)
    check(data, kind, [3, 4], "sum", **options)
    check(data, kind, [3], "mean", **options)


@once
@pytest.mark.parametrize("graph", ["plain", "typed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fanouts", [[-1, -1], [3, 0], [0, 3], [0]], ids=str)
def test_whole_and_empty_hops(graphs, kind, graph, fanouts):
    check(graphs(graph), kind, fanouts)


@once
@pytest.mark.parametrize("kind", KINDS)
def test_fanouts_by_type_and_a_type_without_features(graphs, kind):
    fanouts = {RATES: [3, 0], RATED: [0, 4], FOLLOWS: [0, 0], SELLS: [2, 0], SOLD: [1, 5]}
    for graph in ("typed", "bare_shops"):
        check(graphs(graph), kind, fanouts)
    check(graphs("typed"), kind, fanouts | {SELLS: [2, 2]})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_assigned", [False, True])
def test_sources_without_stored_features_would_lose_their_hop(graphs, kind, is_assigned):
    data = graphs("bare_shops")
    if is_assigned:
        data["shop"].x = np.ones((data["shop"].num_nodes, 2), np.float32)
    cause = "last hop of .*'sells'.* would be lost.*fan-out of 0"
    assert_refused(lambda: make_loader(data, kind, [2, 2], aggregate="sum"), ValueError, cause)


@once
@pytest.mark.parametrize("kind", ["link", "link_block"])
@pytest.mark.parametrize("graph", ["plain", "typed"])
@pytest.mark.parametrize("negatives", ["binary", "triplet"])
def test_links_with_negatives_and_exclusion(graphs, kind, graph, negatives):
    check(graphs(graph), kind, [3, -1], neg_sampling=negatives, exclude="self")


@once
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_stored_dtype_is_reduced_in_float32(graphs, dtype):
    check(graphs(dtype), "node", [3, -1], "mean")
    check(graphs(dtype), "block", [3, -1], "sum")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("graph", ["plain", "typed"])
@pytest.mark.parametrize("fanouts", [[3, 2], [3]], ids=str)
def test_blocks_of_every_format(graphs, format, graph, fanouts):
    check(graphs(graph), "block", fanouts, format=format)


@once
@pytest.mark.parametrize("graph", ["plain", "typed"])
def test_a_cache_changes_nothing(graphs, graph):
    check(graphs(graph), "node", [3, 4], cache=0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_refusals_come_when_the_loader_is_made(graphs, kind):
    def refused(cause, data=None, fanouts=(2, 2), **options):
        options = {"aggregate": "mean"} | options
        data = graphs("plain") if data is None else data
        assert_refused(lambda: make_loader(data, kind, fanouts, **options), ValueError, cause)

    refused("aggregate.*mean.*sum", aggregate="max")
    refused("aggregate", aggregate=True)
    refused("aggregate|fanouts", fanouts=[])
    if "block" not in kind:
        refused("aggregate", subgraph_type="induced")
        refused("aggregate", subgraph_type="bidirectional")
        refused("aggregate", directed=False)
    assigned, deleted = graphs("plain"), graphs("plain")
    assigned.x = np.ones((40, 2), np.float32)
    del deleted.x
    refused("aggregate", assigned)
    refused("aggregate", deleted)


def test_features_assigned_after_the_loader_is_made_are_not_passed_over(graphs):
    data = graphs("plain")
    loader = make_loader(data, "node", [2, 2], aggregate="mean")
    data.x = np.ones((40, 2), np.float32)
    assert_refused(lambda: next(iter(loader)), hopfeed.ArgumentError, "aggregate")


def test_a_state_is_refused_under_another_reduction(graphs):
    means, sums = (make_loader(graphs("plain"), "node", [2], aggregate=a) for a in ("mean", "sum"))
    next(iter(means))
    assert_refused(
        lambda: sums.load_state_dict(means.state_dict()), hopfeed.Error, "aggregate|sett"
    )
