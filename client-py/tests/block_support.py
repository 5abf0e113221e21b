"""Checks of blocks against the graph that they came from. They fit light blocks and DGL's."""

from importlib.util import find_spec

import numpy as np
import pytest

ID = "_ID"
needs_dgl = pytest.mark.skipif(not find_spec("dgl"), reason="needs DGL: run `make test-peers`")
FORMATS = ["numpy", "torch", pytest.param("dgl", marks=needs_dgl)]


def same(ours, expected):
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(expected), strict=True)


def global_ends(graph, etype=None):
    """The edges of a block or a pair graph, as node numbers."""
    key = etype or graph.canonical_etypes[0]
    sides = (graph.srcnodes, graph.dstnodes) if graph.is_block else (graph.nodes, graph.nodes)
    rows = zip(sides, key[::2], graph.edges(etype=key), strict=True)
    return np.stack([np.asarray(side[end].data[ID][row]) for side, end, row in rows])


def edge_list(graph, etype=None):
    return [tuple(pair) for pair in global_ends(graph, etype).T.tolist()]


def check_blocks(source, blocks):
    """The layers fit together, and every row and edge is the source's own.

    `source` holds arrays by type, or those of a plain graph side by side.
    """
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        for name in block.srctypes:
            sources, targets = block.srcnodes[name].data, block.dstnodes[name].data
            assert len(sources[ID]) == block.num_src_nodes(name)
            same(targets[ID], sources[ID][: block.num_dst_nodes(name)])
            if following is not None:
                same(targets[ID], following.srcnodes[name].data[ID])
            for frame in (sources, targets):
                if "x" in (arrays := source.get(name, source)):
                    same(frame["x"], arrays["x"][np.asarray(frame[ID])])
        for key in block.canonical_etypes:
            arrays, frame = source.get(key, source), block.edges[key].data
            e_id = np.asarray(frame[ID])
            assert len(e_id) == block.num_edges(key)
            same(global_ends(block, key), arrays["edge_index"][:, e_id])
            if "edge_attr" in arrays:
                same(frame["edge_attr"], arrays["edge_attr"][e_id])


def contents(batches):
    """Equal for equal batches, of nodes or of links."""
    graphs = ([*batch[1:-1], *batch[-1]] for batch in batches)
    return [
        [edge_list(g, key) for g in each if hasattr(g, "edata") for key in g.canonical_etypes]
        for each in graphs
    ]
