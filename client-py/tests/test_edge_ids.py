"""Edge ids are positions in `edge_index`, also where the build dropped, merged or added edges."""

import numpy as np
import pytest
from hopfeed import LinkBlockLoader, LinkNeighborLoader, NeighborLoader
from sampling_support import EDGE, SOURCES, epoch, once

pytestmark = once
CHANGED = ["undirected", "looped", "gaps", "looped_gaps", "merged", "added_loops"]


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("graph", CHANGED)
def test_what_is_computed_from_edge_index_is_indexed_by_e_id(view, graph, format):
    data = view(graph, format)
    edge_index = np.asarray(data.edge_index)
    norm = 1 / np.bincount(edge_index[1])[edge_index[1]]
    data.edge_norm = norm
    [batch] = NeighborLoader(data, [-1], batch_size=40)
    n_id, e_id, rows = (np.asarray(batch[name]) for name in ("n_id", "e_id", "edge_index"))
    assert sorted(e_id) == list(range(data.num_edges))
    assert np.array_equal(data.edge_index[:, batch.e_id], n_id[rows])
    assert np.array_equal(edge_index[:, e_id], n_id[rows])
    assert np.array_equal(norm[e_id], 1 / np.bincount(rows[1])[rows[1]])
    assert np.array_equal(batch.edge_norm, norm[e_id])


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("graph", ["undirected", "looped", "gaps", "looped_gaps"])
def test_values_computed_from_stored_columns_act_as_those(view, graph, format):
    data = view(graph, format)
    data.kept, data.names = ~data.test, list(map(str, data.at.tolist()))

    def batches(links, mask, weight):
        options = {"edge_mask": mask, "weight_attr": weight, "batch_size": 200, "seed": 1}
        return epoch(LinkNeighborLoader(data, [2], links, **options))

    expected = batches("test", "train", "w")
    assert batches(~data.train, ~data.test, data.w[:]) == expected
    assert batches("test", "kept", "w") == expected
    [batch] = NeighborLoader(data, [-1], batch_size=40)
    assert np.array_equal(data.w[:][batch.e_id], batch.w)
    assert batch.names == list(map(str, batch.at.tolist()))
    assert data.at[int(data.at.argmax())] == data.at.max()


@pytest.mark.parametrize("links", ["all", "edge_index", "mask"])
def test_added_loops_carry_messages_and_are_no_links(view, links):
    data, listed = view("added_loops"), SOURCES["added_loops"][EDGE]
    given = {"all": None, "edge_index": data.edge_index, "mask": np.ones(data.num_edges, bool)}
    options = {"edge_label": listed["stars"], "batch_size": 200}
    [batch] = LinkNeighborLoader(data, [-1], given[links], **options)
    assert np.array_equal(batch.n_id[batch.edge_label_index], listed["edge_index"])
    assert np.array_equal(batch.edge_label, listed["stars"])
    assert (batch.edge_index[0] == batch.edge_index[1]).any()


def test_added_loops_are_not_among_all_edge_ids_as_links(view):
    data = view("added_loops")
    [(_, pairs, _)] = LinkBlockLoader(data, [1], np.arange(data.num_edges), batch_size=200)
    assert pairs.num_edges() == data.num_edges - data.num_nodes
