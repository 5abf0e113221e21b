"""`LinkBlockLoader` on graphs whose answers can be checked by eye."""

from collections import Counter

import hetero_support as hetero
import hopfeed
import numpy as np
import pytest
import torch
from block_support import FORMATS, ID, check_blocks, contents, edge_list, global_ends, same
from hetero_support import WRITES, WRITTEN
from hopfeed import LinkBlockLoader
from support import Server, cli, with_engine

# 0 <-> 1, 0 <-> 2, 3 -> 2 and 4 -> 3.
PATHS = {
    "edge_index": np.array([[1, 0, 2, 0, 3, 4], [0, 1, 0, 2, 2, 3]]),
    "x": np.arange(10, dtype=np.float32).reshape(5, 2),
    "edge_attr": np.arange(6, dtype=np.float32) / 2,
    "y": np.arange(6) * 10,
    "train_mask": np.array([True, True, False, False, True, True]),
    "time": np.array([4, 4, 2, 6, 1, 5]),
}
EDGES = [tuple(pair) for pair in PATHS["edge_index"].T.tolist()]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("link_blocks")
    hopfeed.build(PATHS, folder / "paths")
    with Server(folder / "paths", hetero.build(hetero.SOURCE, folder / "typed")) as server:
        yield server


@pytest.fixture
def paths(stores):
    with stores.connect(graph="paths", format="torch") as data:
        yield data


@pytest.fixture
def typed(stores):
    with stores.connect(graph="typed", format="torch") as data:
        yield data


def one(data, fanouts, links=None, **options):
    [batch] = LinkBlockLoader(data, fanouts, links, batch_size=1000, **{"seed": 0} | options)
    return batch


@pytest.mark.parametrize("format", FORMATS)
def test_the_pair_graphs_nodes_are_the_last_destinations(paths, format):
    inputs, pairs, blocks = one(paths, [-1, -1], np.array([[4, 1], [2, 4]]), format=format)
    assert edge_list(pairs) == [(4, 2), (1, 4)]
    assert pairs.ndata[ID].tolist() == blocks[1].dstdata[ID].tolist() == [1, 2, 4]
    assert pairs.num_nodes() == 3
    same(pairs.ndata["feat"], PATHS["x"][[1, 2, 4]])
    same(inputs, blocks[0].srcdata[ID])
    assert set(pairs.edata) == {"input_id"}
    check_blocks(PATHS, blocks)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("links", ["all", "split", "mask", "ids", "dict", "every id"])
def test_stored_links_have_their_ids_and_labels(paths, format, links):
    given, ids = {
        "all": (None, range(6)),
        "split": (paths.train_mask, [0, 1, 4, 5]),
        "mask": (PATHS["time"] > 4, [3, 5]),
        "ids": (torch.tensor([5, 2, 2]), [2, 2, 5]),
        "dict": ({"to": [4, 1]}, [1, 4]),
        "every id": (torch.arange(6), range(6)),
    }[links]
    _, pairs, [block] = one(paths, [-1], given, shuffle=True, format=format)
    e_id = pairs.edata[ID].tolist()
    assert sorted(e_id) == list(ids)
    assert edge_list(pairs) == [EDGES[each] for each in e_id]
    assert pairs.edata["label"].tolist() == [10 * each for each in e_id]
    assert "y" not in block.edata


@pytest.mark.parametrize("links", [None, [3, 0]], ids=str)
def test_label_columns_may_be_stored_or_assigned(paths, links):
    paths.edge_rank = -torch.arange(6)
    _, pairs, _ = one(paths, [1], links, prefetch_labels=["edge_rank", "feat"])
    same(pairs.edata["edge_rank"], -pairs.edata[ID])
    same(pairs.edata["feat"], PATHS["edge_attr"][pairs.edata[ID]])


@pytest.mark.parametrize("mode", ["binary", "triplet"])
def test_given_labels_stay_as_they_are(paths, mode):
    options = {"edge_label": torch.tensor([0, 2]), "neg_sampling": mode}
    _, pairs, negatives, _ = one(paths, [1], torch.tensor([[4, 1], [2, 4]]), **options)
    assert pairs.edata["edge_label"].tolist() == pairs.edata["label"].tolist() == [0, 2]
    assert (negatives.num_edges(), "label" in negatives.edata) == (2, False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("disjoint", [False, True])
def test_a_links_negatives_lie_together_as_in_dgl(paths, format, disjoint):
    options = {"neg_sampling": {"mode": "triplet", "amount": 3}, "disjoint": disjoint}
    _, pairs, negatives, [block] = one(paths, [1], format=format, **options)
    same(global_ends(negatives)[0], global_ends(pairs)[0].repeat(3))
    same(negatives.ndata[ID], block.dstdata[ID])
    if disjoint:
        same(negatives.ndata["batch"][negatives.edges()[1]], np.arange(6).repeat(3))


def test_the_two_graphs_do_not_share_what_is_assigned(paths):
    _, pairs, negatives, [block] = one(paths, [1], neg_sampling="binary")
    pairs.ndata["h"] = torch.ones(pairs.num_nodes())
    assert ("h" in negatives.ndata, "h" in block.dstdata) == (False, False)
    assert pairs.to("meta").ndata["h"].is_meta


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [(None, []), ("self", [(1, 0)]), ("reverse", EDGES[:2]), ("reverse_id", EDGES[:2])],
    ids=str,
)
def test_excluded_edges_are_in_no_layer(paths, exclude, gone):
    _, _, (first, last) = one(paths, [-1, -1], [0], exclude=exclude, edge_mask=True)
    assert set(edge_list(last)) == set(EDGES[:3]) - set(gone)
    assert set(edge_list(first)) == set(EDGES[:5]) - set(gone)


def test_an_id_of_an_undirected_store_is_one_link_and_excludes_both_ways(tmp_path):
    np.save(tmp_path / "edges.npy", np.array([[0, 1], [0, 2], [1, 2]]))
    assert cli("build", "g", "--edges=edges.npy", "--undirected", cwd=tmp_path).returncode == 0
    with with_engine(tmp_path / "g", format="numpy") as data:
        _, pairs, [block] = one(data, [-1], [1], exclude="reverse_id")
    assert (edge_list(pairs), edge_list(block)) == ([(0, 2)], [(1, 0), (1, 2)])


def test_held_out_edges_are_in_no_layer(paths):
    _, pairs, blocks = one(paths, [-1, -1], [2, 3], edge_mask="train_mask")
    assert edge_list(pairs) == [(2, 0), (0, 2)]
    assert {edge for block in blocks for edge in edge_list(block)} == {*EDGES[:2], *EDGES[4:]}


def test_dgls_mask_leaves_the_reverses_in(paths):
    paths.edge_open = torch.arange(6) != 0
    assert (0, 1) in edge_list(one(paths, [-1], mask="edge_open")[2][0])
    assert (0, 1) not in edge_list(one(paths, [-1], edge_mask="edge_open")[2][0])


@pytest.mark.parametrize("links", [None, [5, 0, 2]], ids=str)
def test_links_see_only_their_past(paths, links):
    times = PATHS["time"][links or slice(None)]
    options = {"time_attr": "time", "edge_label_time": "time", "time_strict": True}
    _, pairs, blocks = one(paths, [-1, -1], links, **options)
    same(pairs.edata["seed_time"], times)
    for block in blocks:
        owners = block.dstdata["batch"][block.edges()[1]]
        assert len(owners) > 0
        assert (block.edata["time"] < pairs.edata["seed_time"][owners]).all()


@pytest.mark.parametrize("format", FORMATS)
def test_padding_marks_links_and_their_negatives(paths, format):
    options = {"world_size": 2, "batch_size": 2, "format": format}
    options["neg_sampling"] = {"mode": "triplet", "amount": 2}
    real, steps = [], Counter()
    for rank in (0, 1):
        for _, pairs, negatives, _ in LinkBlockLoader(paths, [1], range(5), rank=rank, **options):
            padding = pairs.edata["padding"]
            same(negatives.edata["padding"], np.asarray(padding).repeat(2))
            real += pairs.edata[ID][~padding].tolist()
            steps[rank] += 1
    assert (sorted(real), steps[0]) == ([0, 1, 2, 3, 4], steps[1])


def test_a_resumed_epoch_goes_on_alike(paths):
    options = {"batch_size": 2, "shuffle": True, "neg_sampling": "binary", "exclude": "self"}
    first, resumed = (LinkBlockLoader(paths, [1, 1], [5, 4, 1, 0, 2], **options) for _ in range(2))
    epoch = iter(first)
    next(epoch)
    resumed.load_state_dict(first.state_dict())
    assert contents(resumed) == contents(epoch) != []


@pytest.mark.parametrize("format", FORMATS)
def test_heterogeneous_links(typed, format):
    options = {"neg_sampling": "binary", "format": format, "prefetch_labels": {"writes": ["feat"]}}
    inputs, pairs, negatives, blocks = one(typed, [2, 2], {"writes": [7, 3]}, **options)
    check_blocks(hetero.SOURCE, blocks)
    same(global_ends(pairs, WRITES), hetero.SOURCE[WRITES]["edge_index"][:, [7, 3]])
    same(pairs.edata["feat"][WRITES], hetero.SOURCE[WRITES]["edge_attr"][[7, 3]])
    assert pairs.edata[ID][WRITES].tolist() == [7, 3]
    for graph in (pairs, negatives):
        assert graph.canonical_etypes == blocks[0].canonical_etypes
        assert graph.num_edges() == graph.num_edges("writes") == graph["writes"].num_edges() == 2
        for name in inputs:
            same(graph.ndata[ID][name], blocks[1].dstdata[ID][name])


def test_reverse_types_are_excluded_as_named(typed):
    # The relations of this graph are unrelated, so predict the mirror image of a real edge.
    paper, author = hetero.SOURCE[WRITTEN]["edge_index"][:, 0].tolist()
    link = (WRITES, np.array([[author], [paper]]))
    for options, is_kept in [
        ({"exclude": "self"}, True),
        ({"exclude": "reverse_types", "reverse_etypes": {"writes": "rev_writes"}}, False),
    ]:
        [block] = one(typed, [-1], link, **options)[2]
        assert ((paper, author) in edge_list(block, WRITTEN)) == is_kept


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"edge_label_index": {"writes": [0], ("author", "paper"): [0]}},
            "edge_label_index.*twice",
        ),
        ({"edge_label_index": {"reads": [0]}}, "edge_label_index.*'reads'"),
        ({"edge_label_index": {"writes": [150]}}, "edge_label_index.*150"),
        ({"edge_label_index": {"writes": [0.5]}}, "edge_label_index.*whole"),
        ({"edge_label_index": {"writes": np.arange(150) % 2}}, "edge_label_index.*bool"),
        ({"edge_label_index": [0, 1]}, "edge_label_index.*edge type"),
        ({"edge_label_index": (WRITES, [[0], [0]]), "label_columns": ["feat"]}, "edge_label"),
        ({"negative_sampler": lambda graph, ids: None}, "negative_sampler.*neg_sampling"),
        ({"exclude": lambda ids: ids}, "exclude"),
        ({"exclude": "reverse_types"}, "reverse_etypes"),
        ({"reverse_etypes": {"writes": "reads"}, "exclude": "reverse_types"}, "'reads'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_when_the_loader_is_made(typed, options, words):
    with pytest.raises(hopfeed.Error, match=words):
        LinkBlockLoader(typed, [1], **{"edge_label_index": WRITES} | options)
