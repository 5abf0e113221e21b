"""Each subgraph loader by name, a graph with planted blocks, and a check of induced subgraphs."""

import hopfeed
import numpy as np
from sampling_support import EDGE, NODE


def _clusters(data, **options):
    options = {"batch_size": 2, "shuffle": True} | options
    return hopfeed.ClusterLoader(hopfeed.ClusterData(data, 9), **options)


def _random_nodes(data, **options):
    return hopfeed.RandomNodeLoader(data, 5, **{"shuffle": True} | options)


def _saint(kind, *sizes):
    return lambda data, **options: kind(data, *sizes, **{"sample_coverage": 3} | options)


def _shadow(data, **options):
    return hopfeed.ShaDowKHopSampler(data, 2, 2, range(30), **{"batch_size": 6} | options)


# Each takes a view and options, and has five steps.
SAINT = {
    "nodes": _saint(hopfeed.GraphSAINTNodeSampler, 20, 5),
    "edges": _saint(hopfeed.GraphSAINTEdgeSampler, 10, 5),
    "walks": _saint(hopfeed.GraphSAINTRandomWalkSampler, 8, 2, 5),
}
SEEDLESS = {"clusters": _clusters, "random nodes": _random_nodes, **SAINT}
LOADERS = SEEDLESS | {"shadow": _shadow}


def planted(blocks, size, inside=8, outside=1, seed=0):
    """A stochastic block model, with so many edges for each node. Returns it and the blocks."""
    rng, count = np.random.default_rng(seed), blocks * size
    sources = np.arange(count).repeat(inside + outside)
    is_inside = np.tile(np.arange(inside + outside) < inside, count)
    near = sources // size * size + rng.integers(0, size, len(sources))
    targets = np.where(is_inside, near, rng.integers(0, count, len(sources)))
    numbers = rng.permutation(count)
    graph = {"edge_index": numbers[np.stack([sources, targets])], "num_nodes": count}
    return graph, np.argsort(numbers) // size


def as_source(graph):
    """A graph for `hopfeed.build`, by type."""
    of_edges = {name: each for name, each in graph.items() if name.startswith("edge_")}
    return {NODE: {n: each for n, each in graph.items() if n not in of_edges}, EDGE: of_edges}


def check_induced(batch, source, eligible=None, roots_only=()):
    """It has the source's own rows, and by target exactly the edges among its distinct nodes.

    In a disjoint batch that holds for each subgraph. `eligible` has masks by edge type.
    """
    part = batch.__getitem__ if hasattr(batch, "node_types") else lambda key: batch
    nodes = {}
    for key in (each for each in source if isinstance(each, str)):
        ids = np.asarray(part(key).n_id)
        graphs = np.asarray(part(key).batch) if "batch" in part(key) else np.zeros_like(ids)
        nodes[key] = list(zip(graphs.tolist(), ids.tolist(), strict=True))
        assert len(set(nodes[key])) == len(ids)
    for key, arrays in source.items():
        ids = np.asarray(part(key).n_id if key in nodes else part(key).e_id)
        for name, array in arrays.items():
            if isinstance(array, np.ndarray) and name not in ("edge_index", *roots_only):
                np.testing.assert_array_equal(np.asarray(part(key)[name]), array[ids])
        if key in nodes:
            continue
        sources, targets = ({n: row for row, n in enumerate(nodes[end])} for end in key[::2])
        ends = np.asarray(arrays["edge_index"])
        allowed = (eligible or {}).get(key, np.ones(ends.shape[1], bool))
        expected = [
            (targets[graph, target], sources[graph, start], edge)
            for graph, target in targets
            for edge in np.flatnonzero((ends[1] == target) & allowed).tolist()
            if (graph, start := int(ends[0, edge])) in sources
        ]
        rows = np.asarray(part(key).edge_index).tolist()
        assert sorted(zip(rows[1], rows[0], ids.tolist(), strict=True)) == sorted(expected)
        assert rows[1] == sorted(rows[1])
