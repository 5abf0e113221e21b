"""Small graphs for walks, and the exact chances of each step, from the edge lists alone."""

from collections import Counter, defaultdict
from itertools import cycle

import hopfeed
import numpy as np
import pytest
from sampling_support import EDGE, NODE, plain
from shard_support import SHARDS
from support import Server, build_types

WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
IN, PRINTS = ("paper", "in", "venue"), ("venue", "prints", "paper")
CITES = ("paper", "cites", "paper")
# The name of the paper's metapath: author, paper, venue, paper, author.
APVPA = [WRITES, IN, PRINTS, WRITTEN]


def _edges(rng, edge_index):
    count = np.shape(edge_index)[1]
    return {
        "edge_index": np.asarray(edge_index),
        "w": rng.uniform(0.2, 3, count).astype(np.float32),
        "stars": rng.integers(0, 3, count),
        "at": rng.permutation(count),
        "keep": rng.random(count) < 0.8,
    }


def _some(rng, sources, targets, count):
    return _edges(rng, [rng.integers(0, sources, count), rng.integers(0, targets, count)])


def _sources():
    rng = np.random.default_rng(3)
    # It has loops and parallel edges. Node 10 is a dead end, and 11 has no edge.
    directed = _some(rng, 10, 11, 60)
    pairs = np.stack(np.triu_indices(9, 1))[:, rng.permutation(36)[:18]]
    simple = _edges(rng, np.hstack([pairs, pairs[::-1]]))
    # The hub 0 and its neighbours, of which only two are neighbours of each other.
    spokes = np.array([[0] * 40 + [1], [*range(1, 41), 2]])
    is_held_out = rng.random(60) < 0.25
    return {
        "directed": plain(12, **directed),
        "by_time": plain(12, **directed, time="at"),
        "split": plain(12, **directed, train_mask=~is_held_out, test_mask=is_held_out),
        "simple": plain(9, **simple),
        "undirected": plain(9, **_edges(rng, pairs), undirected=True),
        "hub": plain(41, **_edges(rng, np.hstack([spokes, spokes[::-1]]))),
        # No step is left to chance: 0 to 4 are a ring, and 5 leads to the dead end 7.
        "ring": plain(8, [[0, 1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 0, 6, 7]], bad=[1.0] * 6 + [-1.0]),
        # Author 5 has written nothing, and paper 7 is in no venue.
        "library": {
            "venue": {"count": 3},
            "paper": {"count": 8},
            "author": {"count": 6},
            WRITES: _some(rng, 5, 8, 16) | {"reverse": True},
            IN: {"edge_index": np.stack([np.arange(7), np.arange(7) % 3])},
            PRINTS: _edges(rng, [np.arange(7) % 3, np.arange(7)]),
            CITES: _some(rng, 8, 8, 20),
        },
    }


GRAPHS = _sources()
DIRECTED, LIBRARY = GRAPHS["directed"][EDGE], GRAPHS["library"]


@pytest.fixture(scope="session")
def walk_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walks")
    for name, source in GRAPHS.items():
        build_types(source, folder / name)
        hopfeed.build(folder / "graph.toml", folder / name, partitions=SHARDS, overwrite=True)
    return {name: folder / name for name in GRAPHS}


@pytest.fixture(scope="session")
def walk_server(walk_stores):
    with Server(*walk_stores.values()) as server:
        yield server


@pytest.fixture
def graph_of(walk_server):
    return lambda name, format="torch": walk_server.view(graph=name, format=format)


def count_of(name):
    return GRAPHS[name][NODE]["count"]


def out_edges(edge_index, weights=None):
    """By source, the weight of each target. Parallel edges add up, and no weight is 0."""
    sources, targets = np.asarray(edge_index).tolist()
    weights = [1] * len(sources) if weights is None else np.asarray(weights).tolist()
    found = defaultdict(Counter)
    for source, target, weight in zip(sources, targets, weights, strict=True):
        if weight:
            found[source][target] += weight
    return found


def library_edges(key, weight=None):
    edges = LIBRARY[WRITES if key == WRITTEN else key]
    return out_edges(edges["edge_index"][:: -1 if key == WRITTEN else 1], edges.get(weight))


def step_weights(edges, before, node, p, q):
    """As in Grover and Leskovec's paper. It is empty at a dead end."""

    def bias(target):
        if before is None or (target != before and before in edges[target]):
            return 1
        return 1 / p if target == before else 1 / q

    return {target: weight * bias(target) for target, weight in edges[node].items()}


def misfits(walks, metapath, p=1, q=1, stay=True):
    """The steps that are taken more or less often than they should be, given the last two nodes.

    `metapath` has the `out_edges` of each step in turn. Walks that do not stay go on with -1.
    """
    walks, taken = np.asarray(walks), defaultdict(Counter)
    for step in range(1, walks.shape[1]):
        # One number for each triple, since numpy is slow to find distinct rows.
        columns = walks[:, max(step - 2, 0) : step + 1].T + 1
        shape = [walks.max() + 2] * len(columns)
        codes, counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
        rows = (np.stack(np.unravel_index(codes, shape), 1) - 1).tolist()
        for (*before, node, target), count in zip(rows, counts.tolist(), strict=True):
            taken[(step - 1) % len(metapath), next(iter(before), None), node][target] += count
    found = []
    for (turn, before, node), counts in taken.items():
        weights = step_weights(metapath[turn], before, node, p, q) or {node if stay else -1: 1}
        for target in counts.keys() | weights.keys():
            chance = weights.get(target, 0) / sum(weights.values())
            expected = chance * counts.total()
            allowed = 5 * np.sqrt(expected * (1 - chance)) + 3 * (0 < chance < 1)
            if abs(counts[target] - expected) > allowed:
                found.append((before, node, target, counts[target], expected))
    return found


def starts(count, each=3000):
    return np.tile(np.arange(count), each)


def windows_of(walks, size):
    """In PyG's order."""
    walks = np.asarray(walks)
    return np.vstack([walks[:, at : at + size] for at in range(walks.shape[1] - size + 1)])


def walks_of(windows, length):
    """The walks of `length` nodes that the windows were cut from. It checks all the windows."""
    windows = np.asarray(windows)
    size = windows.shape[1]
    first, *later = np.split(windows, length - size + 1)
    walks = np.hstack([first, *(each[:, -1:] for each in later)])
    assert np.array_equal(windows_of(walks, size), windows)
    return walks


def types_along(metapath, steps):
    return [metapath[0][0], *(key[2] for _, key in zip(range(steps), cycle(metapath)))]


def within_types(model, walks):
    """From the rows of a `MetaPath2Vec`'s embedding to node numbers, and -1."""
    types = types_along(model.metapath, model.walk_length)
    first, end = (np.array([bounds[each] for each in types]) for bounds in (model.start, model.end))
    has_ended = walks == model.dummy_idx
    assert (has_ended | ((first <= walks) & (walks < end))).all()
    return np.where(has_ended, -1, walks - first)


def as_lists(batches):
    return [[each.tolist() for each in batch] for batch in batches]
