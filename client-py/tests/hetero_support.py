"""A small heterogeneous graph, and checks of batches against it."""

import numpy as np
import pytest
from hopfeed import NeighborLoader
from support import Server, build_types, needs_pyg

WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
CITES, EXTENDS = ("paper", "cites", "paper"), ("paper", "extends", "paper")
PRINTS, TAGS = ("venue", "prints", "paper"), ("paper", "has", "tag")
EDGE_COUNTS = {WRITES: 150, WRITTEN: 150, CITES: 60, EXTENDS: 0, PRINTS: 40, TAGS: 30}
# Papers, authors and citations are equally many, so that a mix-up fails no length check.
NODE_COUNTS = {"paper": 60, "author": 60, "venue": 5, "tag": 7}
FORMATS = ["numpy", "torch", pytest.param("pyg", marks=needs_pyg)]


def random_source():
    """By type, its arrays. Venues have no features, and no edge leads from a tag."""
    rng = np.random.default_rng(0)
    source = {key: {} for key in NODE_COUNTS}
    for key, width in [("paper", 4), ("author", 3), ("tag", 2)]:
        source[key]["x"] = rng.standard_normal((NODE_COUNTS[key], width), np.float32)
    source["paper"] |= {"y": rng.integers(0, 3, 60), "val_mask": rng.random(60) < 0.4}
    for key in ("paper", "author"):
        source[key]["train_mask"] = rng.random(60) < 0.5
    source["paper"]["val_mask"] &= ~source["paper"]["train_mask"]
    for key, count in EDGE_COUNTS.items():
        ends = [rng.integers(0, NODE_COUNTS[end], count) for end in key[::2]]
        source[key] = {"edge_index": np.stack(ends)}
    for key in (WRITES, CITES, TAGS):
        source[key]["edge_attr"] = rng.standard_normal((EDGE_COUNTS[key], 2), np.float32)
    return source


SOURCE = random_source()


def build(source, path):
    counted = {
        key: arrays | ({"count": NODE_COUNTS[key]} if isinstance(key, str) else {})
        for key, arrays in source.items()
    }
    return build_types(counted, path)


# A module that imports these two has this graph as its `store`, `server` and `data`.
@pytest.fixture(scope="module", name="store")
def hetero_store(tmp_path_factory):
    return build(SOURCE, tmp_path_factory.mktemp("hetero") / "g")


@pytest.fixture(scope="module", name="server")
def hetero_server(store):
    with Server(store, "--chunk-bytes=2000") as server:
        yield server


def shuffled(data, input_nodes="paper", num_neighbors=(3, 2), **options):
    options = {"batch_size": 16, "shuffle": True, "seed": 1} | options
    return NeighborLoader(data, num_neighbors, input_nodes, **options)


def first_batch(data, *arguments, **options):
    return next(iter(shuffled(data, *arguments, prefetch=0, **options)))


def contents(batches):
    names = ("n_id", "e_id", "edge_index", "input_id")
    return [[v.tolist() for name in names for v in b.collect(name).values()] for b in batches]


def check_batch(batch, source=SOURCE):
    """It has the source's types and no others, and every row and edge is the source's own."""
    assert {*batch.node_types, *batch.edge_types} == set(source)
    for key, arrays in source.items():
        part, is_of_nodes = batch[key], isinstance(key, str)
        ids = np.asarray(part.n_id if is_of_nodes else part.e_id)
        assert len(ids) == sum(part.num_sampled_nodes if is_of_nodes else part.num_sampled_edges)
        for name, array in arrays.items():
            if name == "edge_index":
                rows = zip(key[::2], part.edge_index, strict=True)
                ends = [np.asarray(batch[end].n_id[row]) for end, row in rows]
                np.testing.assert_array_equal(np.stack(ends), array[:, ids], strict=True)
            else:
                np.testing.assert_array_equal(np.asarray(part[name]), array[ids], strict=True)


def without(*keys):
    return {key: arrays for key, arrays in SOURCE.items() if key not in keys}
