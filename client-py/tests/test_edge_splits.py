"""Links of a split see what `RandomLinkSplit` would show them."""

import json

import hopfeed
import numpy as np
import pyarrow.flight as flight
import pytest
from hopfeed import LinkNeighborLoader, NeighborLoader
from leak_support import get, tensors
from sampling_support import assert_refused, once
from support import Server, build_types, cli

pytestmark = once

# A star, so that every link sees every edge that it may. The last edge is in no split.
WORDS = ["train"] * 6 + ["val"] * 2 + ["test"] * 2 + ["none"]
STAR = np.stack([np.arange(1, 12), np.zeros(11, int)])
TRAIN, TRAIN_AND_VAL, ALL = list(range(6)), list(range(8)), list(range(11))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    rows = "".join(f"{index + 1},0,{word}\n" for index, word in enumerate(WORDS))
    (folder / "e.csv").write_text(f"source,target,split\n{rows}")
    (folder / "n.csv").write_text("id,split\n" + "".join(f"{n},train\n" for n in range(12)))
    edges = ("--edges=e.csv", "--edge-split=split")
    builds = {
        "star": edges,
        "both_ways": (*edges, "--undirected"),
        "with_nodes": (*edges, "--nodes=n.csv", "--split=split"),
    }
    for name, flags in builds.items():
        done = cli("build", name, *flags, cwd=folder)
        assert done.returncode == 0, done.stderr
    graph = {"edge_index": STAR, "num_nodes": 12}
    hopfeed.build(graph | {"test_mask": np.arange(11) >= 8}, folder / "test_only")
    hopfeed.build(graph, folder / "whole")
    with Server(*(folder / name for name in [*builds, "test_only", "whole"])) as server:
        yield server


def seen(data, links, **options):
    """The edges that each batch of one link has, which must all be the same."""
    batches = LinkNeighborLoader(data, [-1], links, **options)
    [ids] = {tuple(sorted(batch.e_id.tolist())) for batch in batches}
    return list(ids)


@pytest.mark.parametrize(("graph", "prefix"), [("star", ""), ("with_nodes", "edge_")])
@pytest.mark.parametrize(
    ("split", "expected"), [("train", TRAIN), ("val", TRAIN), ("test", TRAIN_AND_VAL)]
)
def test_a_split_and_the_lists_that_are_taken_from_it(server, graph, prefix, split, expected):
    data, name = server.view(graph=graph), f"{prefix}{split}_mask"
    pairs = data.edge_index[:, data[name]]
    for links in (name, data[name], data[name][:], pairs, pairs[:, :1]):
        assert seen(data, links) == expected
    seeds = {"edge_type": "", "split": name}
    assert sorted(get(server, graph, seeds=seeds, fanout=[-1])["e_id"]) == expected


def test_lists_of_several_splits(server):
    data = server.view(graph="star")
    assert seen(data, ~data.train_mask) == seen(data, data.val_mask | data.test_mask) == TRAIN
    assert seen(data, data.train_mask | data.val_mask) == TRAIN_AND_VAL
    assert seen(data, None) == seen(data, STAR) == ALL
    assert sorted(next(iter(NeighborLoader(data, [-1]))).e_id) == ALL


def test_negatives_in_a_list_see_what_its_positives_see(server):
    # The last negative is a training edge by chance.
    pairs = np.hstack([STAR[:, 8:10], [[0, 0, 0, 1], [1, 2, 3, 0]]])
    assert seen(server.view(graph="star"), pairs) == TRAIN_AND_VAL
    seeds = {"edge_type": "", "ids": pairs[0].tolist(), "target_ids": pairs[1].tolist()}
    request = {"graph": "star", "sample": {"seeds": seeds | {"batch_size": 1}, "fanout": [-1]}}
    with flight.connect(server.uri) as client:
        epoch = client.get_flight_info(flight.FlightDescriptor.for_command(json.dumps(request)))
        batches = [tensors(client.do_get(each.ticket).read_all()) for each in epoch.endpoints]
    assert [sorted(batch["e_id"]) for batch in batches] == [TRAIN_AND_VAL] * 6


def test_no_list_with_negatives_sees_a_test_edge(server):
    data = server.view(graph="star")
    hard = np.hstack([np.tile(STAR[:, 8:10], 3), STAR[:, :6], [[0], [1]]])
    for pairs in (hard, [[0, 0], [1, 2]], STAR[::-1, 8:10]):
        assert seen(data, pairs) == TRAIN_AND_VAL
    assert seen(data, np.hstack([hard, STAR[:, 6:7]])) == TRAIN


def test_links_of_a_reverse_relation_without_splits_go_by_its_types(tmp_path):
    likes, liked = ("a", "likes", "b"), ("b", "rev_likes", "a")
    is_test = np.arange(11) >= 8
    source = {"a": {"count": 12}, "b": {"count": 1}, liked: {"edge_index": STAR[::-1]}}
    source[likes] = {"edge_index": STAR, "train_mask": ~is_test, "test_mask": is_test}
    with hopfeed.serve(build_types(source, tmp_path / "g"), format="numpy") as data:
        for links in (STAR[::-1, 8:], is_test):
            [batch] = LinkNeighborLoader(data, [-1, -1], (liked, links), batch_size=3)
            assert sorted(batch[likes].e_id) == sorted(batch[liked].e_id) == TRAIN_AND_VAL


def test_both_directions_of_an_undirected_edge_are_held_out(server):
    data = server.view(graph="both_ways")
    [batch] = LinkNeighborLoader(data, [-1, -1], data.test_mask, batch_size=9)
    assert (len(batch.e_id), batch.test_mask.any()) == (16, False)


def test_without_a_train_split_the_other_edges_are_for_training(server):
    data = server.view(graph="test_only")
    assert seen(data, data.test_mask) == seen(data, ~data.test_mask) == TRAIN_AND_VAL


def test_edge_mask_says_otherwise(server):
    data = server.view(graph="star")
    assert seen(data, data.test_mask, edge_mask="train_mask") == TRAIN
    assert seen(data, data.test_mask, edge_mask=True) == ALL
    assert seen(data, data.test_mask, edge_mask={"to": None}) == ALL
    seeds = {"edge_type": "", "split": "test_mask"}
    assert sorted(get(server, "star", seeds=seeds, fanout=[-1], splits="ALL")["e_id"]) == ALL


@pytest.mark.parametrize("graph", ["star", "whole"])
def test_a_split_that_is_assigned_takes_the_place_of_the_stores(server, graph):
    data, ids = server.view(graph=graph), np.arange(11)
    data.train_mask, data.val_mask, data.test_mask = ids > 3, ids == 3, ids < 3
    assert seen(data, data.train_mask) == seen(data, STAR[:, 3:4]) == ALL[4:]
    assert seen(data, "test_mask") == ALL[3:]
    loader = LinkNeighborLoader(data, [-1], data.test_mask)
    data.test_mask = ids < 2
    assert_refused(loader.__iter__, ValueError, "make a new loader")


@pytest.mark.parametrize("graph", ["star", "whole"])
@pytest.mark.parametrize(("dtype", "shape"), [("uint8", 11), ("float32", 11), ("bool", (11, 1))])
def test_an_assigned_split_may_be_of_0_and_1(server, graph, dtype, shape):
    data, ids = server.view(graph=graph), np.arange(11)
    for name, mask in {"train": ids > 3, "val": ids == 3, "test": ids < 3}.items():
        data[f"{name}_mask"] = mask.astype(dtype).reshape(shape)
    data.soft_mask = ids / 11
    assert seen(data, ids > 3) == ALL[4:]
    assert seen(data, ids < 3) == ALL[3:]


def test_a_state_pins_the_splits_that_the_server_chose(server):
    data = server.view(graph="star")
    state = LinkNeighborLoader(data, [1], STAR[:, 8:10], edge_columns=[]).state_dict()
    assert {f"node/to/node/{split}_mask" for split in ("train", "val")} < state["digests"].keys()
    other = LinkNeighborLoader(data, [1], STAR[:, 8:10], edge_mask=True)
    assert_refused(lambda: other.load_state_dict(state), ValueError, "without edge_mask")


def test_a_state_of_the_first_release_loads_where_a_default_has_changed(server):
    data = server.view(graph="star")
    settings = {"num_neighbors": [-1], "edge_label_index": "node/to/node/train_mask"}
    settings |= {"batch_size": 1, "shuffle": False, "drop_last": False, "replace": False}
    settings |= {"draw_version": 1}
    masked = {
        "exclude": "reverse",
        "edge_mask": {"node/to/node": "node/to/node/train_mask"},
        "mask_reverses": {"node/to/node": ["node/to/node"]},
        "reverse_edge_types": [None, {"node/to/node": True}],
    }
    for options, saved in (({}, {}), ({"exclude": "reverse", "edge_mask": "train_mask"}, masked)):
        loader = LinkNeighborLoader(data, [-1], data.train_mask, **options)
        state = {"seed": 1, "epoch": 0, "batch": 4, "settings": settings | saved, "digests": {}}
        loader.load_state_dict(state)
        assert [batch.input_id.item() for batch in loader] == [4, 5]
