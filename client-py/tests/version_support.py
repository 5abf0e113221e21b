"""A small synthetic graph, rows to append to it, and what the two make together."""

import hopfeed
import numpy as np
from support import contents, random_graph

FIRST = random_graph(60, 400)
MORE = random_graph(10, 90, seed=1) | {
    "edge_index": np.random.default_rng(1).integers(0, 70, (2, 90))
}
SECOND = {
    name: np.concatenate([FIRST[name], MORE[name]], int(name == "edge_index")) for name in FIRST
}


def loader_of(data, **options):
    return hopfeed.NeighborLoader(data, [3, 3], batch_size=8, shuffle=True, seed=0, **options)


def epoch(data, **options):
    return contents(loader_of(data, **options))
