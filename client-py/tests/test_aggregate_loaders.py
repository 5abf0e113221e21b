"""Where each loader puts `x_agg`, and what it refuses."""

import hopfeed
import numpy as np
import pytest
from block_support import needs_dgl
from hetero_support import (
    CITES,
    EDGE_COUNTS,
    PRINTS,
    WRITES,
    first_batch,
    hetero_server,  # noqa: F401
    hetero_store,  # noqa: F401
    shuffled,
)
from hopfeed import ArgumentError, BlockLoader, LinkBlockLoader, NeighborLoader
from support import with_engine

WITH_FEATURES = EDGE_COUNTS.keys() - {PRINTS}


def summed(x, edge_index, rows):
    total = np.zeros((rows, x.shape[1]), np.float32)
    np.add.at(total, np.asarray(edge_index[1]), np.asarray(x[edge_index[0]]))
    return total


def test_a_batch_has_it_for_each_edge_type_with_features(data):
    fanouts = dict.fromkeys(WITH_FEATURES, (3, 2)) | {PRINTS: [3, 0]}
    whole, batch = (first_batch(data, "paper", fanouts, aggregate=how) for how in (None, "sum"))
    assert batch.x_agg_dict.keys() == WITH_FEATURES
    for key, rows in batch.x_agg_dict.items():
        expected = summed(whole[key[0]].x, whole[key].edge_index, whole[key[2]].num_nodes)
        assert np.array_equal(rows, expected[: batch[key[2]].num_nodes])


@pytest.mark.parametrize("format", ["numpy", "torch", pytest.param("dgl", marks=needs_dgl)])
@pytest.mark.parametrize("fanouts", [[3], [3, 2], [2, 2, 2]])
@pytest.mark.parametrize(("kind", "seeds"), [(BlockLoader, "paper"), (LinkBlockLoader, CITES)])
def test_the_first_remaining_block_carries_it(data, kind, seeds, fanouts, format):
    del data[PRINTS]

    def blocks(**options):
        return next(iter(kind(data, fanouts, seeds, batch_size=8, seed=1, **options)))[-1]

    whole, left = blocks()[0], blocks(aggregate="sum", format=format)
    assert len(left) == max(len(fanouts) - 1, 1)
    assert (left[0].num_edges() == 0) == (len(fanouts) == 1)
    for key in WITH_FEATURES:
        x, rows = whole.srcdata["x"][key[0]], whole.num_dst_nodes(key[2])
        found = left[0].srcnodes[key[2]].data["/".join(("x_agg", *key))]
        assert np.array_equal(found, summed(x, whole.edge_index_dict[key], rows))
        assert format == "dgl" or left[0].x_agg_dict[key] is found
    assert np.array_equal(left[0].srcdata["x"]["paper"], whole.dstdata["x"]["paper"])


def test_plain_blocks_have_it_under_its_own_name(tmp_path, graph):

    hopfeed.build(graph, tmp_path / "plain")
    with with_engine(tmp_path / "plain") as data:
        [(_, _, [whole])] = BlockLoader(data, [-1], [3, 4], batch_size=2)
        [(_, _, [block])] = BlockLoader(data, [-1], [3, 4], batch_size=2, aggregate="sum")
        assert np.array_equal(
            block.srcdata["x_agg"], summed(whole.srcdata["x"], whole.edge_index, 2)
        )
        assert np.array_equal(block.dstdata["y"], graph["y"][[3, 4]])
        data.renamed = data.x
        del data.x
        with pytest.raises(ArgumentError, match="x has been deleted"):
            NeighborLoader(data, [1], aggregate="sum")
        data.x = data.renamed
        [batch] = NeighborLoader(data, [-1], [3, 4], batch_size=2, aggregate="sum", node_columns=[])
        assert np.array_equal(batch.x_agg, block.srcdata["x_agg"])


def test_only_a_stored_x_is_aggregated(data):
    del data[PRINTS]
    data["author"].x = data["author"].x[:] * 2
    with pytest.raises(ArgumentError, match="'author' was assigned"):
        shuffled(data, aggregate="mean")
    del data[WRITES]
    assert WRITES not in first_batch(data, aggregate="mean").x_agg_dict
    for key in data.edge_types:
        del data[key]
    with pytest.raises(ArgumentError, match="sources have a stored x"):
        shuffled(data, aggregate="mean")


def test_it_goes_where_x_goes_and_is_a_setting(data):
    del data[PRINTS]
    batch = first_batch(data.to("meta", "x"), aggregate="mean")
    assert batch[CITES].x_agg.is_meta
    assert not batch[CITES].edge_index.is_meta
    with pytest.raises(ArgumentError, match="aggregate='mean'"):
        shuffled(data).load_state_dict(shuffled(data, aggregate="mean").state_dict())
