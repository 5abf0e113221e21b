"""Which nodes GraphSAINT's samplers draw, and their norms."""

import numpy as np
import pytest
from hopfeed import (
    ArgumentError,
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
    LimitError,
)
from sampling_support import (
    EDGES,
    FOLLOWS,
    as_pairs,
    assert_frequencies,
    assert_refused,
    epoch,
    plain,
)
from subgraph_support import SAINT
from support import build_types, with_engine

each_sampler = pytest.mark.parametrize("make", SAINT.values(), ids=SAINT)
BARE = {"node_columns": [], "edge_columns": [], "seed": 0}
# Node 4 is a dead end, and node 5 has no edges.
SMALL = np.array([[0, 0, 0, 1, 2, 3, 3], [1, 2, 3, 2, 4, 1, 4]])


@pytest.fixture
def small(tmp_path):
    with with_engine(build_types(plain(6, SMALL), tmp_path / "small"), format="numpy") as data:
        yield data


def assert_sets(loader, chances):
    sets = list(chances)
    drawn = [sets.index(tuple(batch.n_id.tolist())) for batch in loader]
    assert_frequencies(drawn, list(chances.values()))


def test_the_node_sampler_draws_the_source_of_a_uniform_edge(small):
    assert_sets(GraphSAINTNodeSampler(small, 1, 1500, **BARE), {(0,): 3, (1,): 1, (2,): 1, (3,): 2})


def test_the_edge_sampler_weighs_the_sources_in_degree_and_the_targets_out_degree(small):
    outs, ins = (np.bincount(ends, minlength=6) for ends in SMALL)
    chances = {tuple(sorted(pair)): ins[pair[0]] + outs[pair[1]] for pair in as_pairs(SMALL)}
    assert_sets(GraphSAINTEdgeSampler(small, 1, 1500, **BARE), chances)


def test_edges_that_all_weigh_nothing_are_equally_likely(tmp_path):
    source = plain(4, [[0, 0, 1], [2, 3, 3]])
    with with_engine(build_types(source, tmp_path / "two_sides"), format="numpy") as data:
        assert_sets(GraphSAINTEdgeSampler(data, 1, 600, **BARE), {(0, 2): 1, (0, 3): 1, (1, 3): 1})


def test_walks_follow_out_edges_from_uniform_roots_and_stop_at_a_dead_end(small):
    from_0 = {(0, 1, 2): 2, (0, 2, 4): 2, (0, 1, 3): 1, (0, 3, 4): 1}
    others = {(1, 2, 4): 6, (2, 4): 6, (1, 2, 3): 3, (3, 4): 3, (4,): 6, (5,): 6}
    assert_sets(GraphSAINTRandomWalkSampler(small, 1, 2, 1500, **BARE), from_0 | others)
    assert_sets(GraphSAINTRandomWalkSampler(small, 1, 0, 300, **BARE), {(n,): 1 for n in range(6)})


@pytest.mark.parametrize("graph", ["random", "undirected", "both_ways"])
@pytest.mark.parametrize("options", [{}, {"mask_reverses": False}], ids=str)
def test_no_walk_takes_a_held_out_edge(graph, options, view):
    data = view(graph)
    for mask in ("train", np.asarray(data.train).copy()):
        loader = GraphSAINTRandomWalkSampler(data, 1, 1, 200, edge_mask=mask, **options | BARE)
        pairs = [batch for batch in loader if len(batch.n_id) == 2]
        assert len(pairs) > 100
        assert all((batch.edge_index[0] != batch.edge_index[1]).any() for batch in pairs)


@each_sampler
def test_nodes_ascend_and_norms_come_only_with_coverage(make, view):
    data = view("random")
    batches = epoch(make(data, seed=0, sample_coverage=0, shuffle=True))
    assert all(batch["n_id"] == sorted(batch["n_id"]) for batch in batches)
    assert batches == epoch(make(data, seed=0), without=("node_norm", "edge_norm"))


@each_sampler
def test_norms_make_sums_over_a_batch_unbiased(make, view):
    loader = make(view("random"), sample_coverage=2000, **BARE)
    batches = [batch for _ in range(200) for batch in loader]
    nodes, edges, sources = np.zeros(40), np.zeros(200), EDGES["edge_index"][0]
    node_norm, edge_norm = np.zeros(40), np.zeros(200)
    for batch in batches:
        assert batch.node_norm.dtype == batch.edge_norm.dtype == np.float32
        nodes[batch.n_id] += 1
        edges[batch.e_id] += 1
        node_norm[batch.n_id], edge_norm[batch.e_id] = batch.node_norm, batch.edge_norm
    for found, counts in (
        (node_norm * nodes * 40 / len(batches), nodes),
        (edge_norm * edges / np.maximum(nodes[sources], 1), edges),
    ):
        is_seen = counts > 20
        assert is_seen.mean() > 0.6
        assert (np.abs(found - 1)[is_seen] < 4.5 / np.sqrt(counts[is_seen])).all()


@each_sampler
def test_norms_are_the_same_for_every_seed_and_finite_at_any_coverage(make, view):
    norms = {}
    for seed in range(8):
        for batch in make(view("random"), sample_coverage=1, seed=seed):
            assert np.isfinite(batch.node_norm).all()
            assert ((batch.edge_norm > 0) & (batch.edge_norm <= 1e4)).all()
            for node, norm in zip(batch.n_id.tolist(), batch.node_norm.tolist(), strict=True):
                assert norms.setdefault(node, norm) == norm


@pytest.mark.parametrize(
    ("steps", "coverage", "named"), [(1, 10_001, "sample_coverage"), (10**9, 1, "num_steps")]
)
def test_norms_that_would_take_too_long_are_refused(view, steps, coverage, named):
    with pytest.raises(LimitError, match=f"lower {named}"):
        GraphSAINTNodeSampler(view("random"), 4, steps, coverage)


@each_sampler
def test_several_types_are_refused_until_the_others_are_hidden(make, view):
    data = view("market")
    assert_refused(lambda: make(data), ArgumentError, "one node type")
    del data["item"], data["shop"]
    batch = next(iter(make(data)))
    assert len(batch["user"].node_norm) == len(batch["user"].x)
    assert len(batch[FOLLOWS].edge_norm) == len(batch[FOLLOWS].w)


def test_bad_arguments_are_named(small):
    good = {"batch_size": 2, "walk_length": 1}
    for name, value in (
        *[("batch_size", 0), ("walk_length", -1), ("num_steps", 0), ("sample_coverage", 0.5)],
        *[("sampler", [0]), ("batch_sampler", [[0]])],
    ):
        with pytest.raises(ArgumentError, match=name):
            GraphSAINTRandomWalkSampler(small, **good | {name: value})
    small.node_norm = np.ones(6)
    assert_refused(lambda: GraphSAINTNodeSampler(small, 2, 1, 5), ArgumentError, "node_norm")
