"""`ShaDowKHopSampler`: each root's subgraph, and what a batch says about the roots."""

import hopfeed
import numpy as np
import pytest
from hopfeed import ArgumentError, ShaDowKHopSampler
from sampling_support import (
    EDGE,
    EDGES,
    MARKET,
    NODE,
    NODES,
    RATED,
    RATES,
    assert_frequencies,
    assert_refused,
    values_of,
)
from subgraph_support import check_induced
from support import needs_pyg, with_engine


def subgraphs(batch):
    return [each.tolist() for each in np.split(batch.n_id, batch.ptr[1:-1])]


def within(root, depth, eligible=True):
    nodes, (sources, targets) = {root}, EDGES["edge_index"]
    for _ in range(depth):
        nodes |= set(sources[np.isin(targets, list(nodes)) & eligible].tolist())
    return sorted(nodes)


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("options", [(-1, False), (40, False), (40, True)], ids=str)
def test_a_root_has_its_whole_neighbourhood_where_the_fan_out_allows(depth, options, view):
    roots = [31, 2, 31, 17]
    count, replace = options
    [batch] = ShaDowKHopSampler(view("random"), depth, count, roots, replace, batch_size=4)
    assert subgraphs(batch) == [within(root, depth) for root in roots]
    assert batch.n_id[batch.root_n_id].tolist() == roots
    assert batch.batch[batch.root_n_id].tolist() == batch.input_id.tolist() == [0, 1, 2, 3]
    assert (batch.y.tolist(), batch.num_graphs) == (NODES["y"][roots].tolist(), 4)
    check_induced(batch, {NODE: NODES, EDGE: EDGES}, roots_only=["y"])


def test_a_stored_mask_and_assigned_labels_go_by_the_roots(view):
    data = view("random")
    data.y = np.arange(40) * 3
    batches = list(ShaDowKHopSampler(data, 2, 2, data.chosen, batch_size=7, shuffle=True))
    for batch in batches:
        assert batch.input_id.tolist() == batch.n_id[batch.root_n_id].tolist()
        assert batch.y.tolist() == (batch.input_id * 3).tolist()
    roots = np.concatenate([batch.input_id for batch in batches])
    assert sorted(roots) == np.flatnonzero(NODES["chosen"]).tolist()


def test_a_node_that_is_drawn_again_is_expanded_again(view):
    """The star's centre is expanded at hops 1 and 3, and draws one of its two leaves each time."""
    [batch] = ShaDowKHopSampler(view("star"), 3, 1, [0] * 2000, batch_size=2000, seed=0)
    assert_frequencies([[[0, 1], [0, 2], [0, 1, 2]].index(n) for n in subgraphs(batch)], [1, 1, 2])


def test_times_and_weights_steer_the_draws(view):
    timed = {"time_attr": "at", "input_time": [200, 450], "batch_size": 2}
    [batch] = ShaDowKHopSampler(view("random"), 2, -1, [3, 9], **timed)
    assert subgraphs(batch) == [within(3, 2, EDGES["at"] <= 200), within(9, 2, EDGES["at"] <= 450)]
    assert (batch.at <= batch.seed_time[batch.batch[batch.edge_index[1]]]).all()
    [batch] = ShaDowKHopSampler(view("three_in"), 1, 2, [0], weight_attr="w")
    assert batch.n_id.tolist() == [0, 2]


def test_sample_gives_the_subgraphs_of_other_roots(view):
    loader = ShaDowKHopSampler(view("random"), 2, 2, [0], seed=5)
    both = loader.sample([12, 30])
    assert values_of(both) == values_of(loader.sample([12, 30]))
    assert both.n_id[both.root_n_id].tolist() == [12, 30]
    assert both.y.tolist() == NODES["y"][[12, 30]].tolist()
    check_induced(both, {NODE: NODES, EDGE: EDGES}, roots_only=["y"])


def test_a_new_row_is_a_root(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    (tmp_path / "users.csv").write_text("id,age\nann,30\nbob,40\n")
    (tmp_path / "posts.csv").write_text("id,user,size\np0,bob,1\np1,ann,2\n")
    (tmp_path / "spec.toml").write_text(
        '[nodes.user]\nfile = "users.csv"\nid = "id"\ncolumns = { age = "age" }\n'
        '[nodes.post]\nfile = "posts.csv"\nid = "id"\ncolumns = { size = "size" }\n'
        'foreign_keys = { user = "user" }\n'
    )
    hopfeed.build(tmp_path / "spec.toml", tmp_path / "posts")
    with with_engine(tmp_path / "posts", format="numpy") as data:
        rows = pyarrow.table({"id": ["p2"], "user": ["bob"], "size": [7]})
        posts = ShaDowKHopSampler(data, 2, 5, "post").sample(new={"post": rows})["post"]
    assert (posts.size.tolist(), posts.root_n_id.tolist(), posts.batch_size) == ([1, 7], [1], 1)


@pytest.mark.parametrize("roots", [{"user": [4, 1, 9]}, {"user": [4], "item": [2, 7, 8]}], ids=str)
def test_with_several_types_each_has_its_share_of_a_subgraph(roots, view):
    reversed_rates = MARKET[RATES] | {"edge_index": MARKET[RATES]["edge_index"][::-1]}
    batches = list(ShaDowKHopSampler(view("market"), 2, 2, roots, batch_size=2))
    for batch in batches:
        check_induced(batch, MARKET | {RATED: reversed_rates}, roots_only=["y"])
        for key in batch.node_types:
            sizes = np.bincount(batch[key].batch, minlength=batch.num_graphs)
            assert np.diff(batch[key].ptr).tolist() == sizes.tolist()
    for key, nodes in roots.items():
        parts = [batch[key] for batch in batches]
        assert np.concatenate([each.n_id[each.root_n_id] for each in parts]).tolist() == nodes
        assert (
            np.concatenate([each.y for each in parts]).tolist() == MARKET[key]["y"][nodes].tolist()
        )


def test_padded_nodes_are_a_subgraph_of_their_own(view):
    options = {"node_idx": [5, 6, 7], "batch_size": 2, "seed": 0}
    *_, plain = ShaDowKHopSampler(view("random"), 2, 2, **options)
    *_, padded = ShaDowKHopSampler(view("random"), 2, 2, fixed_shapes=True, **options)
    real, rows = len(plain.n_id), len(padded.n_id)
    assert (padded.ptr.tolist(), padded.num_graphs) == ([0, real, real, rows], 3)
    assert padded.y.tolist() == [*plain.y, -100, -100]
    assert padded.root_n_id[padded.pad_input_mask].tolist() == plain.root_n_id.tolist()


def test_ranks_share_the_roots(view):
    ranks = [
        ShaDowKHopSampler(view("random"), 1, 2, [4, 5], rank=r, world_size=3) for r in range(3)
    ]
    found = [values_of(batch) for [batch] in ranks]
    assert [(each["input_id"], each["padding"]) for each in found] == [
        *(([0], [False]), ([1], [False]), ([0], [True]))
    ]


@needs_pyg
def test_a_batch_is_one_of_pygs_batches_of_graphs(view):
    from torch_geometric.data import Batch, Data, HeteroData

    for graph, roots, kind in (("random", None, Data), ("market", "user", HeteroData)):
        batch = next(iter(ShaDowKHopSampler(view(graph, "pyg"), 2, 2, roots, batch_size=5)))
        assert isinstance(batch, Batch)
        assert isinstance(batch, kind)
        assert batch.to("cpu").num_graphs == 5


def test_bad_arguments_are_named(view):
    for name, value in (
        *[("depth", -1), ("num_neighbors", [3, 2]), ("node_idx", [40]), ("node_idx", [0.5])],
        *[("disjoint", False), ("subgraph_type", "directional"), ("method", "labor")],
    ):
        with pytest.raises(hopfeed.Error, match=name):
            ShaDowKHopSampler(view("random"), **{"depth": 2, "num_neighbors": 3, name: value})
    assert_refused(lambda: ShaDowKHopSampler(view("market"), 2, 3), ArgumentError, "node_idx")
