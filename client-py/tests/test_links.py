"""LinkNeighborLoader: its lists of links, labels, negatives, and edges that must not leak."""

import json
from itertools import islice

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import FORMATS
from hopfeed import LinkNeighborLoader, NeighborLoader
from sampling_support import (
    EDGE,
    EDGES,
    FOLLOWS,
    MARKET,
    NODES,
    RATED,
    RATES,
    SELLS,
    SOLD,
    SOURCES,
    as_pairs,
    assert_frequencies,
    assert_refused,
    epoch,
    once,
    pairs_of,
)

pytestmark = once

VIEWS, SUITS = ("user", "views", "item"), ("item", "suits", "user")


def loader(data, links=None, fanouts=(3, 2), **options):
    options = {"batch_size": 16, "seed": 1} | options
    return LinkNeighborLoader(data, fanouts, links, **options)


def links_of(batch, key=None):
    return pairs_of(batch, key, "edge_label_index")


@pytest.mark.parametrize("format", FORMATS)
def test_an_epoch_gives_each_link_once_with_its_label_and_id(view, format):
    data, ids = view("random", format), np.flatnonzero(EDGES["train"])
    links = loader(data, data.train, edge_label=data.stars, shuffle=True)
    batches = list(links)
    assert (len(links.dataset), len(links)) == (len(ids), len(batches))
    assert sorted(np.concatenate([b.input_id for b in batches])) == list(range(len(ids)))
    for batch in batches:
        own = ids[np.asarray(batch.input_id)]
        assert np.array_equal(batch.edge_label_id, own)
        assert links_of(batch) == as_pairs(EDGES["edge_index"][:, own])
        assert np.array_equal(batch.edge_label, EDGES["stars"][own])
        assert pairs_of(batch) == as_pairs(EDGES["edge_index"][:, batch.e_id])
        for name in ("input_id", "edge_label_index", "edge_label_id"):
            assert np.asarray(batch[name]).dtype == np.int64


@pytest.mark.parametrize("graph", ["random", "by_time", "undirected", "gaps"])
def test_a_stored_list_gives_the_batches_of_the_equal_tensor(view, graph):
    data = view(graph)
    pairs, mask, stars, at = (data[name][:] for name in ("edge_index", "test", "stars", "at"))
    data.own_stars, data.own_at = stars, at

    def batches(links, label, time):
        options = {"edge_label": label, "edge_label_time": time, "time_attr": "at"}
        options["time_strict"] = True
        options |= {"neg_sampling": "binary", "shuffle": True, "batch_size": 64}
        return epoch(loader(data, links, **options), without=["edge_label_id"])

    expected = batches(pairs, stars, at)
    for links in (None, EDGE, "to", (EDGE, None), data.edge_index):
        assert batches(links, "stars", data.at) == expected
    assert batches(None, stars, at) == batches(pairs, data.stars, data.at) == expected
    expected = batches(pairs[:, mask], stars[mask], at[mask])
    for links in (data.test, "test", (EDGE, data.test), mask):
        assert batches(links, data.stars, "at") == expected
    assert batches(data.test, stars[mask], at[mask]) == expected
    assert batches(data.test, "own_stars", "own_at") == expected


def test_stored_links_and_labels_are_never_fetched(sample_server):
    data = sample_server.view(graph="random", fetch_limit=0)
    for links in (data.edge_index, data.train):
        assert list(loader(data, links, edge_label=data.stars, neg_sampling="binary"))


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_labels_make_room_for_negatives_only_if_the_lists_start_at_zero(view, format):
    data, stars = view("random", format), EDGES["stars"]
    data.own = stars

    def labels(links, label, **options):
        [batch] = loader(data, links, edge_label=label, batch_size=200, **options)
        return batch.edge_label.tolist()

    assert labels(None, "stars") == stars.tolist()
    for label in ("stars", "own", stars):
        assert labels(None, label, neg_sampling_ratio=0.5) == [*(stars + 1), *[0] * 100]
    for label in ("stars", "own", stars[stars > 0]):
        positive = labels(stars > 0, label, neg_sampling="binary")
        assert positive == [*stars[stars > 0], *[0] * (stars > 0).sum()]
    assert labels([[0], [1]], [True], neg_sampling="binary") == [True, False]
    assert labels([[0], [1]], [[0, 1]], neg_sampling="binary") == [[1, 2], [0, 0]]
    assert labels([[0, 1], [1, 2]], None, neg_sampling_ratio=1.2) == [1, 1, 0, 0, 0]


def test_labels_and_indices_go_to_the_device(view):
    for neg_sampling in ("binary", ("triplet", 2)):
        options = {"neg_sampling": neg_sampling, "time_attr": "at", "edge_label_time": "at"}
        batch = next(iter(loader(view("random", "torch"), device="meta", world_size=1, **options)))
        assert all(value.is_meta for value in vars(batch).values() if torch.is_tensor(value))


def test_the_views_own_label_attributes_give_way_to_the_batchs(view):
    data = view("random")
    data.edge_label_index, data.edge_label = EDGES["edge_index"][:, :7], np.ones(7)
    [batch] = loader(data, data.edge_label_index, neg_sampling="triplet")
    assert ("edge_label_index" in batch, "edge_label" in batch) == (False, False)


def test_negatives_are_drawn_uniformly_or_by_weight(view):
    data, users, items = view("market"), MARKET["user"]["fame"], np.arange(20.0)

    def negatives(**weights):
        neg_sampling = {"mode": "binary", "amount": 50, **weights}
        [batch] = loader(data, RATES, [], neg_sampling=neg_sampling, batch_size=120)
        return np.array(links_of(batch, RATES)[120:]).T

    for drawn, weights in zip(negatives(), (np.ones(30), np.ones(20)), strict=True):
        assert_frequencies(drawn, weights)
    weighted = negatives(src_weight=data["user"].fame, dst_weight=items)
    for drawn, weights in zip(weighted, (users, items), strict=True):
        assert_frequencies(drawn, weights)


def test_strict_negatives_are_never_edges_or_fail_promptly(view):
    data, options = view("bought"), {"neg_sampling": ("triplet", 20), "strict_negatives": True}
    [batch] = loader(data, (RATES, [[0], [0]]), [], **options)
    assert batch["item"].n_id[batch["item"].dst_neg_index].tolist() == [[1] * 20]
    assert_refused(
        lambda: loader(data, (VIEWS, [[0], [0]]), [], **options), ValueError, "strict negatives"
    )


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_each_strict_negative_belongs_to_its_own_positive(view, mode, disjoint):
    options = {"neg_sampling": (mode, 3), "strict_negatives": True, "disjoint": disjoint}
    real = set(as_pairs(MARKET[RATES]["edge_index"]))
    for batch in loader(view("market"), RATES, shuffle=True, **options):
        users, items = batch["user"], batch["item"]
        if mode == "binary":
            negatives = links_of(batch, RATES)[len(batch[RATES].input_id) :]
        else:
            sources = users.n_id[users.src_index].repeat(3)
            negatives = as_pairs([sources, items.n_id[items.dst_neg_index].reshape(-1)])
        assert len(negatives) == 3 * len(batch[RATES].input_id)
        assert not real.intersection(negatives)


def test_negatives_exist_at_the_time_of_their_positive(view):
    times = 100 + EDGES["at"]
    options = {"time_attr": "born", "edge_label_time": times, "neg_sampling_ratio": 2.5}
    for batch in loader(view("random"), shuffle=True, **options):
        count = len(batch.input_id)
        assert np.array_equal(
            batch.edge_label_time, np.resize(times[batch.input_id], count * 5 // 2 + count)
        )
        born = NODES["born"][batch.n_id[batch.edge_label_index]]
        assert (born <= batch.edge_label_time)[:, count:].all()
        assert (batch.batch[batch.edge_label_index] == np.arange(born.shape[1]) % count).all()


def test_a_link_and_its_reverse_are_excluded_at_every_hop(view):
    def edges(exclude, **options):
        [batch] = loader(view("star"), [[1], [0]], [-1] * 3, exclude=exclude, **options)
        return set(pairs_of(batch))

    assert edges(None) == {(0, 1), (1, 0), (0, 2), (2, 0)}
    for subgraph_type in ("directional", "bidirectional", "induced"):
        assert edges("self", subgraph_type=subgraph_type) == {(0, 1), (0, 2), (2, 0)}
        assert edges("reverse", subgraph_type=subgraph_type) == {(0, 2), (2, 0)}


def test_exclusion_comes_before_the_draw(view):
    links = [[2] * 30, [0] * 30]
    batches = loader(view("two_in"), links, [1], exclude="self", batch_size=1)
    assert [pairs_of(batch) for batch in batches] == [[(1, 0)]] * 30


TWIN = ("node", "rev_to", "node")
# The graph, the type of the links, the types that hold them, and those that hold their reverses.
LEAKS = [
    ("undirected", EDGE, [None], [None]),
    ("both_ways", EDGE, [None], [None]),
    ("twinned", EDGE, [EDGE, TWIN], [EDGE, TWIN]),
    ("market", RATES, [RATES], [RATED]),
    ("market", SELLS, [SELLS], [SOLD]),
    ("market", FOLLOWS, [FOLLOWS], [FOLLOWS]),
]


def as_links(batch, forward, backward):
    """For each type, its edges turned to run as the links do."""
    turned = [{pair[::-1] for pair in pairs_of(batch, key)} for key in backward]
    return [set(pairs_of(batch, key)) for key in forward] + turned


@pytest.mark.parametrize(("graph", "key", "forward", "backward"), LEAKS)
@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
def test_no_held_out_or_predicted_edge_nor_its_reverse_ever_appears(
    view, graph, key, forward, backward, subgraph_type
):
    data, source = view(graph), SOURCES[graph][key]
    held_out = set(as_pairs(source["edge_index"][:, source["test"]]))
    options = {"subgraph_type": subgraph_type, "shuffle": True, "neg_sampling": "binary"}

    def leaks(**guards):
        found = set()
        for batch in loader(data, (key, data[key].train), [-1] * 3, **options, **guards):
            links = batch if forward == [None] else batch[key]
            positives = links_of(batch, forward[0])[: len(links.input_id)]
            for edges in as_links(batch, forward, backward):
                assert edges
                found |= edges & held_out.union(positives)
        return found

    assert leaks() >= held_out
    assert leaks(edge_mask="train", exclude="reverse") == set()
    assert leaks(edge_mask={key: ~data[key].test}, exclude="reverse") == set()


def reached(data, key, seeds="item", **options):
    batches = NeighborLoader(data, [-1] * 3, seeds, batch_size=40, **options)
    return {pair for batch in batches for pair in pairs_of(batch, key)}


def test_how_far_a_mask_reaches_in_a_node_loader(view):
    data = view("market")

    def turned(key, name=None):
        source = MARKET[key]
        return set(as_pairs(source["edge_index"][::-1, source[name] if name else slice(None)]))

    masks = {RATES: "train", SELLS: "train"}
    assert reached(data, RATED, edge_mask=masks) == turned(RATES, "train")
    assert reached(data, RATED, edge_mask=masks, mask_reverses=False) == turned(RATES)
    unpaired = {"reverse_edge_types": {SELLS: None}}
    assert reached(data, SOLD, "shop", edge_mask=masks, **unpaired) == turned(SELLS)
    for options in ({}, {"reverse_edge_types": {SOLD: SELLS}}):
        assert reached(data, SOLD, "shop", edge_mask=masks, **options) == turned(SELLS, "train")
    del data[SELLS]
    assert reached(data, SOLD, "shop", edge_mask="train") == turned(SELLS, "train")


def test_a_mask_reaches_reverses_within_one_type_unless_told_not_to(view):
    data, source = view("both_ways"), SOURCES["both_ways"][EDGE]
    kept = set(as_pairs(source["edge_index"][:, source["train"]]))
    assert reached(data, None, None, edge_mask="train") == {p for p in kept if p[::-1] in kept}
    assert reached(data, None, None, edge_mask="train", mask_reverses=False) == kept
    [batch] = loader(data, None, [-1], edge_mask="train", mask_reverses=False, batch_size=999)
    assert set(pairs_of(batch)) == kept


def test_an_ambiguous_reverse_must_be_named(view):
    data = view("bought")

    def edges(**options):
        [batch] = loader(data, SUITS, [-1], exclude="reverse", **options)
        return [pairs_of(batch, key) for key in (SUITS, RATES, VIEWS)]

    assert_refused(edges, ValueError, "exclude needs the reverse.*reverse_edge_types")
    assert edges(reverse_edge_types={"suits": "views"}) == [[], [(0, 0)], []]
    assert edges(reverse_edge_types={RATES: SUITS}) == [[], [], [(0, 0)]]
    assert edges(reverse_edge_types={SUITS: None}) == [[], [(0, 0)], [(0, 0)]]
    assert_refused(lambda: edges(reverse_edge_types={RATES: VIEWS}), ValueError, "does not run")


@pytest.mark.parametrize("format", FORMATS)
def test_the_links_of_a_hidden_type_can_be_predicted(view, format):
    data = view("market", format)
    del data[RATES]
    for batch in loader(data, (RATES, "test"), edge_label="stars", exclude="reverse"):
        ids = np.asarray(batch[RATES].edge_label_id)
        assert links_of(batch, RATES) == as_pairs(MARKET[RATES]["edge_index"][:, ids])
        assert np.array_equal(batch[RATES].edge_label, MARKET[RATES]["stars"][ids])
        assert RATES not in batch.edge_index_dict
        assert not {pair[::-1] for pair in pairs_of(batch, RATED)} & set(links_of(batch, RATES))


def test_the_ways_to_name_an_edge_type(view):
    data = view("market")
    expected = epoch(loader(data, RATES))
    for links in (list(RATES), ("user", "item"), "rates", data[RATES].edge_index, ("rates", None)):
        assert epoch(loader(data, links)) == expected


def test_an_empty_list_gives_no_batches(view):
    for links in ([[], []], np.zeros(200, bool)):
        assert list(loader(view("random"), links, edge_label=[], neg_sampling="binary")) == []


@pytest.mark.parametrize(
    "other",
    [
        {"links": "test"},
        {"exclude": "self"},
        {"edge_label": "stars"},
        {"neg_sampling": "triplet"},
        {"strict_negatives": True},
        {"neg_sampling": {"mode": "binary", "dst_weight": "fame"}},
    ],
)
def test_a_state_resumes_and_is_refused_for_other_settings(view, other):
    data = view("random")
    saved = {"links": "train", "exclude": "reverse", "neg_sampling": "binary", "shuffle": True}
    stopped, resumed = loader(data, **saved), loader(data, **saved, seed=None)
    list(islice(stopped, 3))
    state = json.loads(json.dumps(stopped.state_dict()))
    resumed.load_state_dict(state)
    assert epoch(resumed) == epoch(loader(data, **saved))[3:]
    with pytest.raises(hopfeed.ArgumentError, match="the state was saved with"):
        loader(data, **saved | other).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ("links=None", ValueError, "edge_label_index must name"),
        ("links=[[0], [0]]", ValueError, "edge_label_index must name"),
        ("links=('user', 'likes', 'item')", ValueError, "edge_label_index.*no edge type"),
        ("links=(RATES, [[0], [20]])", IndexError, r"targets in edge_label_index.*\[20\]"),
        ("links=(RATES, [[-1], [0]])", IndexError, "sources in edge_label_index"),
        ("links=(RATES, np.zeros((3, 2), int))", ValueError, r"shape \[2, links\]"),
        ("links=(RATES, [[0.0], [1.0]])", ValueError, "float64"),
        ("links=(RATES, [[0, 1], [1]])", ValueError, "equal length"),
        ("links=(RATES, np.ones(7, bool))", ValueError, "edge_label_index has 7 rows"),
        ("links=(RATES, data[SELLS].train)", ValueError, "edge_label_index is a column of"),
        ("links=(RATES, data[RATED].edge_index)", ValueError, "one type"),
        ("links=(RATES, 'w')", ValueError, "edge_label_index is float32"),
        ("links=(RATES, 'nope')", KeyError, "edge_label_index names 'nope'"),
        ("edge_label=[1, 2]", ValueError, "edge_label.*each of the 120"),
        ("edge_label='nope'", KeyError, "edge_label names"),
        ("edge_label=['a'] * 120", ValueError, "edge_label must hold numbers"),
        ("links=(RATES, [[0], [0]]), edge_label='stars'", ValueError, "given links"),
        ("edge_label='stars', neg_sampling='triplet'", ValueError, "no edge_label"),
        ("time_attr='at'", ValueError, "time_attr needs edge_label_time"),
        ("edge_label_time='at'", ValueError, "edge_label_time needs time_attr"),
        ("neg_sampling='hard'", ValueError, "neg_sampling is one of"),
        ("neg_sampling=('binary', 0)", ValueError, "amount of neg_sampling"),
        ("neg_sampling=('triplet', 1.5)", ValueError, "whole number"),
        ("neg_sampling={'mode': 'binary', 'ratio': 1}", ValueError, "unknown.*ratio"),
        ("neg_sampling=('triplet', 1, 'fame')", ValueError, "src_weight"),
        ("neg_sampling=('binary', 1, np.ones(20))", ValueError, "src_weight has 20 rows"),
        ("neg_sampling=('binary', 1, None, np.zeros(20))", ValueError, "dst_weight"),
        ("neg_sampling_ratio=-1", ValueError, "neg_sampling_ratio"),
        ("neg_sampling='binary', neg_sampling_ratio=1", ValueError, "keep one"),
        ("strict_negatives=True", ValueError, "strict_negatives needs"),
        ("exclude='both'", ValueError, "exclude is one of"),
        ("edge_mask=np.ones(120, bool)", ValueError, "edge_mask.*dict by type"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_made(view, options, error, cause):
    data = view("market")
    options = {"links": RATES} | eval(f"dict({options})", globals() | {"data": data})
    assert_refused(lambda: loader(data, **options), error, cause)


@pytest.mark.parametrize("labels", [("stars", "at"), (EDGES["stars"], EDGES["at"]), ("a", "b")])
def test_a_state_is_refused_for_other_labels(view, labels):
    data = view("random")
    data.a, data.b = EDGES["stars"], EDGES["at"]
    saved, other = (loader(data, edge_label=each) for each in labels)
    loader(data, edge_label=labels[0]).load_state_dict(saved.state_dict())
    assert_refused(lambda: other.load_state_dict(saved.state_dict()), ValueError, "edge_label=")
