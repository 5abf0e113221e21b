"""LABOR in blocks: fewer nodes, and weights that keep the estimate unbiased."""

import hopfeed
import numpy as np
import pytest
from block_support import FORMATS, ID, check_blocks, same
from hopfeed import BlockLoader
from support import with_engine


@pytest.mark.parametrize("format", FORMATS)
def test_labor_draws_as_many_edges_from_fewer_nodes(data, graph, format):
    def sizes(**options):
        loader = BlockLoader(data, [2, 2], batch_size=100, seed=0, format=format, **options)
        batches = [blocks for _, _, blocks in loader]
        check_blocks(graph, batches[0])
        if options:
            # Only a target with parallel edges needs weights other than 1.
            ends, edges = np.asarray(graph["edge_index"]), batches[0][0].edata
            pairs, copies = np.unique(ends, axis=1, return_counts=True)
            is_simple = ~np.isin(ends[1, np.asarray(edges[ID])], pairs[1, copies > 1])
            assert is_simple.any()
            same(np.asarray(edges["edge_weights"])[is_simple], np.ones(is_simple.sum(), "f4"))
        return np.sum([(last.num_edges(), first.num_src_nodes()) for first, last in batches], 0)

    plain, labor = sizes(), sizes(method="labor")
    dependent = sizes(method="labor", layer_dependency=True)
    assert plain[0] == labor[0] == dependent[0]
    assert dependent[1] < labor[1] < 0.9 * plain[1]


@pytest.mark.parametrize("prob", [None, "p"])
def test_the_weighted_mean_over_drawn_edges_is_unbiased(tmp_path, prob):
    # Many copies of one star, so that one batch holds many independent draws.
    copies, weights = 20_000, np.array([0, 1, 1, 2, 4, 8], np.float32)
    messages = np.array([100, -3, 5, 0, 2, 1.0])
    edges = np.arange(copies * 6)
    source = {"edge_index": np.stack([copies + edges, edges // 6]), "p": weights[edges % 6]}
    hopfeed.build(source, tmp_path / "g")
    with with_engine(tmp_path / "g", format="numpy") as data:
        options = {"batch_size": copies, "method": "labor", "prob": prob, "seed": 0}
        [(_, _, [block])] = BlockLoader(data, [2], range(copies), **options)
    terms = block.edata["edge_weights"] * messages[block.edata[ID] % 6]
    estimates = terms.reshape(copies, 2).mean(axis=1)
    expected = np.average(messages, weights=weights if prob else None)
    assert estimates.mean() == pytest.approx(expected, abs=4 * estimates.std() / copies**0.5)
    assert estimates.std() < (3 if prob else 30)
