"""A script changes its tensors or its view after it has made a loader."""

import pickle

import numpy as np
import pytest
import torch
from hopfeed import LinkBlockLoader, LinkNeighborLoader, NeighborLoader
from sampling_support import EDGES, NODES, assert_refused, epoch, once

pytestmark = once


def loader(data, links=None, **options):
    return LinkNeighborLoader(data, [-1], links, batch_size=200, seed=1, **options)


@pytest.mark.parametrize("is_assigned", [False, True])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_new_split_needs_a_new_loader(view, is_assigned, by_name):
    data = view("random")
    if is_assigned:
        data.test = EDGES["test"].copy()

    def made():
        return loader(data, "test" if by_name else data.test, edge_mask="train")

    stale = made()
    data.train = EDGES["train"] & (EDGES["stars"] > 0)
    assert list(stale)
    data.train, data.test = EDGES["test"], EDGES["train"]
    assert_refused(stale.__iter__, ValueError, "'test', which has changed.*make a new loader")
    fresh = made()
    del data.test
    [batch] = fresh
    assert batch.edge_label_id.tolist() == np.flatnonzero(EDGES["train"]).tolist()
    assert not set(batch.edge_label_id) & set(batch.e_id)


def test_a_mask_of_links_may_not_be_edited_in_place(view):
    mask = torch.tensor(EDGES["test"])
    stale = loader(view("random"), mask)
    mask.logical_not_()
    assert_refused(stale.__iter__, ValueError, "a mask, which has changed")


def test_one_name_may_serve_several_loaders_that_take_only_values(view):
    data, loaders = view("random"), []
    for fold in range(2):
        data.fold = np.arange(200) % 2 == fold
        loaders.append(loader(data, data.fold, edge_mask=~data.fold))
    assert [set(batch.edge_label_id % 2) for [batch] in loaders] == [{0}, {1}]


@pytest.mark.parametrize("make", [np.array, torch.tensor, np.ndarray.tolist])
def test_values_by_position_are_copied_with_their_seeds(view, make):
    data = view("random")
    pairs, labels, times = (make(EDGES[name]) for name in ("edge_index", "stars", "at"))
    nodes, names = make(np.arange(200) % 40), make(np.arange(200))
    options = {"time_attr": "at", "input_id": names}
    loaders = [
        loader(data, pairs, edge_label=labels, edge_label_time=times, **options),
        NeighborLoader(data, [-1], nodes, times, batch_size=200, **options),
    ]
    expected = list(map(epoch, loaders))
    for values in (*pairs, labels, times, nodes, names):
        values[:] = make(np.asarray(values)[::-1].copy())
    assert list(map(epoch, loaders)) == expected


@pytest.mark.parametrize("kind", [NeighborLoader, LinkNeighborLoader, LinkBlockLoader])
def test_weights_by_position_may_be_edited_while_their_seeds_are_not(view, kind):
    seeds = np.array([[3, 4], [5, 6]] if kind is LinkNeighborLoader else [3, 4])
    weights = np.array([1.0, 0.0])
    weighted = kind(view("random"), [1], seeds, input_weight=weights, batch_size=2)
    weights[:] = [0, 1]
    [batch] = weighted
    input_id = batch[1].edata["input_id"] if kind is LinkBlockLoader else batch.input_id
    assert input_id.tolist() == [1, 1]
    seeds[:] = seeds[..., ::-1].copy()
    assert_refused(weighted.__iter__, ValueError, "input_weight may no longer line up")


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("links", [None, [7, 3, 9]], ids=str)
def test_named_columns_of_edge_ids_follow_assignments(view, links, format):
    data = view("random", format)
    options = {"edge_label": "stars", "input_weight": "w", "edge_label_time": "at"}
    blocks = LinkBlockLoader(data, [1], links, time_attr="at", batch_size=3, **options)
    data.stars, data.at, data.w = torch.arange(200) * 2, np.arange(200) * 3, np.arange(200) == 3
    for each in (blocks, pickle.loads(pickle.dumps(blocks))):
        edata = next(iter(each))[1].edata
        found = [edata[name].tolist() for name in ("_ID", "edge_label", "seed_time")]
        assert found == [[3] * 3, [6] * 3, [9] * 3]


def test_stored_weights_of_listed_seeds_are_fetched_once(sample_server):
    data = sample_server.view(graph="random")
    seeds = np.flatnonzero(NODES["chosen"])
    weighted = NeighborLoader(data, [1], seeds, input_weight="fame", batch_size=40)
    data._graph.fetch_limit = 0
    assert list(weighted)
