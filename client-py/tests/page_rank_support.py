"""A plain forward push, and the check of a batch of `method="ppr"` against it."""

from collections import defaultdict

import hopfeed
import numpy as np
import pytest
from sampling_support import EDGE, NODE

ALPHA, EPS = 0.15, 1e-4


def in_edges(source, weight=None, is_eligible=lambda key, edges: True):
    """By (type, number), a node's (source, weight) for each eligible in-edge."""
    found = defaultdict(list)
    for key, edges in source.items():
        if isinstance(key, str):
            continue
        sources, targets = np.asarray(edges["edge_index"])
        weights = np.asarray(edges.get(weight, np.ones(len(sources))), float)
        for at in np.flatnonzero((weights > 0) & is_eligible(key, edges)):
            ends = [(key[0], int(sources[at])), (key[2], int(targets[at]))]
            found[ends[1]].append((ends[0], weights[at]))
            if edges.get("reverse") or edges.get("undirected"):
                found[ends[0]].append((ends[1], weights[at]))
    return found


def push(edges, target, alpha=ALPHA, eps=EPS):
    """The score of each node that it reaches, other than the target."""
    received, residual, pushing = defaultdict(float), defaultdict(float), {target: 1.0}
    while pushing:
        for node, mass in pushing.items():
            total = sum(weight for _, weight in edges[node])
            for source, weight in edges[node]:
                share = (1 - alpha) * mass * weight / total
                received[source] += share
                residual[source] += share
        full = [node for node, mass in residual.items() if mass >= eps * max(1, len(edges[node]))]
        pushing = {node: residual.pop(node) for node in full}
    return {node: alpha * mass for node, mass in received.items() if node != target}


def stores_of(batch):
    """Its node types and its ranked types, whether the graph is plain or not."""
    if not isinstance(batch, hopfeed.HeteroBatch):
        return {NODE: batch}, {EDGE: batch}
    ranked = {key: batch[key] for key in batch.edge_types if key[1] == "ppr"}
    return {key: batch[key] for key in batch.node_types}, ranked


def check_ranked(found, scores, top):
    """`found` are one target's (node, score) of one type, and `scores` those of that type."""
    best = sorted(scores.values(), reverse=True)[: None if top < 0 else top]
    assert len(dict(found)) == len(found)
    assert [score for _, score in found] == pytest.approx(best, rel=1e-5)
    assert [scores[node] for node, _ in found] == pytest.approx(best, rel=1e-5)


def check_batch(batch, edges_for, tops, **settings):
    """`edges_for` gives a subgraph's `in_edges`, by its number. Returns the count of pairs."""
    nodes, ranked = stores_of(batch)
    pairs = defaultdict(list)
    for (source, _, target), store in ranked.items():
        hops = np.repeat(range(len(tops)), store.num_sampled_edges)
        assert store.ppr_weight.dtype == np.float32
        assert (np.diff(store.edge_index[1]) >= 0).all()
        for hop, row, at, score in zip(hops, *store.edge_index, store.ppr_weight, strict=True):
            pairs[hop, target, at, source].append((row, score))
    count, reached = sum(map(len, pairs.values())), set()

    def subgraph(key, row):
        return nodes[key].batch[row] if "batch" in nodes[key] else 0

    for key, store in nodes.items():
        hops = np.repeat(range(len(tops) + 1), store.num_sampled_nodes)
        assert len(hops) == len(store.n_id)
        # Only a seed may have a second row.
        names = [(subgraph(key, row), node) for row, node in enumerate(store.n_id)]
        assert all(names.index(names[row]) == row for row in np.flatnonzero(hops))
        for row in np.flatnonzero(hops < len(tops)):
            own, hop = subgraph(key, row), hops[row]
            scores = push(edges_for(own), (key, store.n_id[row]), **settings)
            for source, others in nodes.items():
                rows = pairs.pop((hop, key, row, source), [])
                of_type = {node: score for (kind, node), score in scores.items() if kind == source}
                check_ranked([(others.n_id[at], score) for at, score in rows], of_type, tops[hop])
                assert all(subgraph(source, at) == own for at, _ in rows)
                reached |= {(source, at) for at, _ in rows}
    assert not pairs
    for key, store in nodes.items():
        assert reached >= {(key, row) for row in range(store.num_sampled_nodes[0], len(store.n_id))}
    return count


def exact_ranks(edge_index, count, alpha):
    """A row for each target, of the ranks and of the most that a push at eps=1 leaves out."""
    steps = np.zeros((count, count))
    np.add.at(steps, (edge_index[1], edge_index[0]), 1)
    degrees = steps.sum(1).clip(1)
    ranks = alpha * np.linalg.inv(np.eye(count) - (1 - alpha) * steps / degrees[:, None])
    return ranks, degrees @ ranks
