"""Small graphs with weights, times and edge splits, which the `view` fixture serves."""

from importlib.util import find_spec

import hopfeed
import numpy as np
import pytest

NODE, EDGE = "node", ("node", "to", "node")
RATES, RATED = ("user", "rates", "item"), ("item", "rev_rates", "user")
FOLLOWS = ("user", "follows", "user")
SELLS, SOLD = ("shop", "sells", "item"), ("item", "sold_by", "shop")
CITES, CITED = ("paper", "cites", "paper"), ("paper", "cited_by", "paper")

once = pytest.mark.skipif(
    bool(find_spec("pyg_lib") or find_spec("dgl")),
    reason="needs no peer, so it runs in the main environment only",
)


def plain(count, edge_index, nodes=None, **edges):
    return {NODE: {"count": count, **(nodes or {})}, EDGE: {"edge_index": edge_index, **edges}}


def _nodes(rng, count):
    return {
        "count": count,
        "x": rng.standard_normal((count, 2), np.float32),
        "y": (rng.random(count) < 0.2).astype(np.int64),
        "born": rng.permutation(count) * (600 // count),
        "fame": rng.integers(0, 4, count) * rng.random(count),
        "chosen": rng.random(count) < 0.5,
    }


def _edges(rng, sources, targets, count):
    """No two are parallel or at the same time, so that "the latest" is one answer."""
    cells = rng.choice(sources * targets, count, replace=False)
    held_out = rng.random(count) < 0.3
    return {
        "edge_index": np.stack(np.divmod(cells, targets)),
        "at": rng.permutation(600)[:count],
        "w": (0.1 + rng.random(count) ** 3).astype(np.float32),
        "stars": rng.integers(0, 3, count),
        "train": ~held_out,
        "test": held_out,
    }


def _sources():
    rng = np.random.default_rng(0)
    nodes, edges = _nodes(rng, 40), _edges(rng, 40, 40, 200)
    one_way = edges["edge_index"][0] < edges["edge_index"][1]
    half = {name: values[..., one_way] for name, values in edges.items()}
    # Only one direction of each held-out edge is marked.
    both = {
        "edge_index": np.hstack([half["edge_index"], half["edge_index"][::-1]]),
        "train": np.hstack([half["train"], np.ones(one_way.sum(), bool)]),
        "test": np.hstack([half["test"], np.zeros(one_way.sum(), bool)]),
    }
    multigraph = {"undirected": True, "multigraph": True}
    sells = _edges(rng, 5, 20, 40)
    return {
        "random": {NODE: nodes, EDGE: edges},
        "by_time": {NODE: nodes, EDGE: edges | {"time": "at"}},
        "undirected": {NODE: nodes, EDGE: half | {"undirected": True}},
        "gaps": {NODE: nodes, EDGE: edges | {"self_loops": "remove"}},
        "both_ways": {NODE: nodes, EDGE: both},
        "twinned": {NODE: nodes, EDGE: both | {"reverse": True}},
        "market": {
            "user": _nodes(rng, 30),
            "item": _nodes(rng, 20),
            "shop": {"count": 5},
            RATES: _edges(rng, 30, 20, 120) | {"reverse": True},
            FOLLOWS: _edges(rng, 30, 30, 60),
            SELLS: sells,
            # The same pairs under other ids, and without columns.
            SOLD: {"edge_index": sells["edge_index"][::-1, ::-1]},
        },
        "three_in": plain(4, [[1, 2, 3], [0, 0, 0]], w=[0.0, 1.0, 0.0], bad=[1.0, -1.0, 1.0]),
        "two_in": plain(4, [[1, 2], [0, 0]], at=[3, 9], late=[2**62 + 1, 2**62 + 2], f=[0.1, 0.2]),
        "star": plain(3, [[0, 1, 0, 2], [1, 0, 2, 0]]),
        "looped": {NODE: nodes, EDGE: edges | multigraph},
        "looped_gaps": {NODE: nodes, EDGE: edges | multigraph | {"self_loops": "remove"}},
        "added_loops": {NODE: nodes, EDGE: half | {"self_loops": "add"}},
        "merged": plain(3, [[0, 1, 0, 2], [1, 0, 2, 0]], undirected=True, coalesce=True),
        "cited": {
            "paper": {"count": 4},
            CITES: {"edge_index": [[0, 1, 2], [1, 2, 3]], "train": [True, False, True]},
            CITED: {"edge_index": [[1, 2, 3], [0, 1, 2]]},
        },
        "rated_and_bought": {
            "user": {"count": 2},
            "item": {"count": 2},
            RATES: {"edge_index": [[0, 1], [0, 1]], "train": [True, False]},
            ("user", "buys", "item"): {"edge_index": [[0, 1], [0, 1]], "reverse": True},
        },
        "bought": {
            "user": {"count": 5},
            "item": {"count": 2},
            RATES: {"edge_index": [[0], [0]]},
            ("user", "views", "item"): {"edge_index": [[0, 0], [0, 1]]},
            ("item", "suits", "user"): {"edge_index": [[0], [0]]},
        },
    }


SOURCES = _sources()
NODES, EDGES = SOURCES["random"][NODE], SOURCES["random"][EDGE]
MARKET = SOURCES["market"]


def values_of(batch):
    """Every attribute as plain values, so that batches can be compared."""
    if isinstance(batch, hopfeed.HeteroBatch):
        return {key: values_of(batch[key]) for key in batch.node_types + batch.edge_types}
    return {name: np.asarray(batch[name]).tolist() for name in batch.keys()}  # noqa: SIM118


def epoch(loader, without=()):
    def trimmed(values):
        kept = {name: each for name, each in values.items() if name not in without}
        return {
            name: trimmed(each) if isinstance(each, dict) else each for name, each in kept.items()
        }

    return [trimmed(values_of(batch)) for batch in loader]


def pairs_of(batch, key=None, name="edge_index"):
    """As (source, target) node numbers."""
    sources, part, targets = (batch[k] for k in (key[0], key, key[2])) if key else [batch] * 3
    rows = part[name]
    return list(zip(sources.n_id[rows[0]].tolist(), targets.n_id[rows[1]].tolist(), strict=True))


def as_pairs(edge_index):
    return list(map(tuple, np.asarray(edge_index).T.tolist()))


def seeds_of(batches):
    return np.concatenate([batch.n_id[: batch.batch_size] for batch in batches]).tolist()


def assert_frequencies(values, weights):
    """Each of `range(len(weights))` is within 4.5 standard deviations of its share."""
    expected = np.asarray(weights, float) / np.sum(weights) * len(values)
    counts = np.bincount(values, minlength=len(weights))
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + (expected > 0)).all()


def assert_refused(make, error, cause):
    with pytest.raises(error, match=cause) as caught:
        make()
    assert isinstance(caught.value, hopfeed.Error)
    assert len(str(caught.value)) < 1000
