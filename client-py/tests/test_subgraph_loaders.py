"""What the cluster, random node, GraphSAINT and ShaDow loaders share, and the first two's own."""

import copy
import pickle

import hetero_support
import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import CITES, NODE_COUNTS, PRINTS, SOURCE, TAGS
from hopfeed import ArgumentError, ClusterData, ClusterLoader, LimitError, RandomNodeLoader
from sampling_support import EDGE, NODE, as_pairs, assert_refused, epoch, once
from shard_support import Group, copy_shards
from subgraph_support import LOADERS, SAINT, SEEDLESS, as_source, check_induced
from support import Server, build_types, random_graph, with_engine
from transfer_support import bits

each_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
each_seedless = pytest.mark.parametrize("make", SEEDLESS.values(), ids=SEEDLESS)

GRAPH = random_graph(nodes=90, edges=900, width=16)
OWN_PARTS = np.arange(90) * 7 % 6
HELD_OUT = np.random.default_rng(1).random(900) < 0.4
# The reverse of a held-out edge is held out too.
_PAIRS = as_pairs(GRAPH["edge_index"])
_HELD_PAIRS = set(as_pairs(GRAPH["edge_index"][:, HELD_OUT]))
FOR_TRAINING = ~HELD_OUT & np.array([pair[::-1] not in _HELD_PAIRS for pair in _PAIRS])


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subgraphs")
    hopfeed.build(GRAPH | {"own": OWN_PARTS}, folder / "plain", partitions=4)
    splits = {"edge_train_mask": ~HELD_OUT, "edge_test_mask": HELD_OUT}
    hopfeed.build(GRAPH | splits, folder / "split", partitions=4)
    counted = {
        k: v | {"count": NODE_COUNTS[k]} if k in NODE_COUNTS else v for k, v in SOURCE.items()
    }
    build_types(counted, folder / "typed")
    hopfeed.build(folder / "graph.toml", folder / "typed", partitions=4, overwrite=True)
    return [folder / name for name in ("plain", "split", "typed")]


@pytest.fixture(scope="module")
def server(stores):
    with Server(*stores, "--chunk-bytes=2000") as server:
        yield server


@pytest.fixture
def data(server):
    with server.view(graph="plain") as data:
        yield data


@pytest.fixture
def typed(server):
    with server.view(graph="typed") as data:
        yield data


def check(batch, eligible=None):
    eligible = None if eligible is None else {EDGE: eligible}
    check_induced(batch, as_source(GRAPH), eligible, ["y"] if "ptr" in batch else [])


def nodes_of(batches):
    return [batch.n_id.tolist() for batch in batches]


@each_loader
def test_batches_are_induced_subgraphs(make, data):
    batches = list(loader := make(data, seed=0))
    assert len(loader) == len(batches) == 5
    assert type(loader).__name__ in repr(loader)
    for batch in batches:
        check(batch)
        assert batch.edge_index.shape[1] > 0


@each_seedless
def test_a_batch_says_nothing_about_seeds(make, data):
    batch = next(iter(loader := make(data)))
    assert not {"batch_size", "input_id", "num_sampled_nodes", "padding"} & set(batch.keys())
    assert_refused(lambda: loader.sample([0]), ArgumentError, "NeighborLoader")
    assert_refused(lambda: loader.export_request("node"), ArgumentError, "no seeds")


@each_loader
def test_batches_follow_from_the_seed_and_the_epoch(make, data, server):
    loader = make(data, seed=3)
    first, second = epoch(loader), epoch(loader)
    assert first != second
    assert first != epoch(make(data, seed=4))
    for reach in (server.connect, server.open):
        with reach(graph="plain") as other:
            assert epoch(make(other, seed=3)) == first


@each_loader
def test_a_checkpoint_resumes_within_an_epoch(make, data):
    loader = make(data, seed=3)
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    resumed = make(data)
    resumed.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))
    pickled = pickle.loads(pickle.dumps(resumed))
    rest = epoch(batches)
    assert len(rest) == 3
    assert epoch(resumed) == rest == epoch(pickled)
    assert epoch(resumed) == epoch(loader)


def test_a_checkpoint_fits_no_other_loader(data):
    loaders = [make(data, seed=0) for make in LOADERS.values()]
    loaders += [
        ClusterLoader(ClusterData(data, 6, cluster_attr=parts), batch_size=2, shuffle=True, seed=0)
        for parts in (None, "own", OWN_PARTS[::-1])
    ]
    loaders += [
        hopfeed.GraphSAINTRandomWalkSampler(data, 8, length, 5, seed=0) for length in (2, 3)
    ]
    loaders += [hopfeed.GraphSAINTEdgeSampler(data, 8, steps, seed=0) for steps in (5, 6)]
    loaders.append(hopfeed.GraphSAINTNodeSampler(data, 8, 5, seed=0))
    for saved in loaders:
        for other in (each for each in loaders if each is not saved):
            with pytest.raises(ArgumentError, match="the state was saved with"):
                other.load_state_dict(saved.state_dict())


@once
def test_shards_give_the_same_batches(stores, server, tmp_path):
    cases = [("plain", make) for make in LOADERS.values()]
    cases += [("split", make) for make in LOADERS.values()]
    cases += [("typed", LOADERS[name]) for name in ("clusters", "random nodes")]
    for parts in ("own", OWN_PARTS):

        def by_column(data, parts=parts, **options):
            return ClusterLoader(ClusterData(data, 6, cluster_attr=parts), **options)

        cases.append(("plain", by_column))
    with Group(copy_shards(stores, tmp_path)).wait_for("serving") as group:
        for graph, make in cases:
            with server.connect(graph=graph) as whole:
                expected = epoch(make(whole, seed=1))
            with hopfeed.connect(group.uris[1], graph=graph, format="numpy") as sharded:
                assert epoch(make(sharded, seed=1)) == expected
                assert epoch(make(sharded, seed=1, cache=0.3)) == expected


@each_loader
def test_a_cache_changes_no_batch_and_rows_travel_quantized(make, data):
    expected = epoch(make(data, seed=0))
    cached = make(data, seed=0, cache=0.5)
    assert epoch(cached) == expected
    assert cached.stats.hit_rate > 0.3
    for batch, exact in zip(make(data, seed=0, transfer_dtype="float16"), expected, strict=True):
        assert batch.x.tolist() == np.array(exact["x"], np.float16).tolist()


@each_loader
def test_assigned_values_arrive(make, server):
    with server.view(graph="plain", format="torch") as data:
        data.edge_weight, data.rank, data.note = torch.arange(900.0), torch.arange(90) * 2, "all"
        data.mean = torch.ones(3)
        for batch in make(data, edge_ids=False, node_columns=["rank"]):
            edges = batch.edge_weight.long()
            assert np.array_equal(batch.n_id[batch.edge_index], GRAPH["edge_index"][:, edges])
            assert batch.rank.equal(batch.n_id * 2)
            assert (batch.note, batch.mean.tolist()) == ("all", [1, 1, 1])
            assert not {"x", "y", "e_id"} & set(batch.keys())


@pytest.mark.parametrize("name", LOADERS)
def test_a_later_assignment_arrives_where_it_does_in_pyg(name, data):
    loader = LOADERS[name](data)
    data.late = np.arange(90)
    assert ("late" in next(iter(loader))) == (name not in ("clusters", "shadow"))


@each_loader
def test_held_out_edges_are_in_no_batch_unless_asked_for(make, data, server):
    with server.view(graph="split") as split:
        stored = list(make(split, seed=0))
        for batch in stored:
            check(batch, FOR_TRAINING)
        for batch in make(split, edge_mask=True):
            check(batch)
    for batch in make(data, edge_mask=~HELD_OUT, mask_reverses=False):
        check(batch, ~HELD_OUT)
    assert nodes_of(make(data, seed=0, edge_mask=~HELD_OUT)) == nodes_of(stored)
    data.edge_train_mask, data.edge_test_mask = ~HELD_OUT, HELD_OUT
    assert epoch(make(data, seed=0), without=["own"]) == epoch(stored)


@each_loader
def test_fixed_shapes_pad_the_same_subgraphs(make, data):
    shapes = set()
    sizes = {"nodes": [91], "edges": [400]}
    for batch, plain in zip(
        make(data, seed=0, fixed_shapes=sizes), make(data, seed=0), strict=True
    ):
        nodes, edges = batch.pad_node_mask, batch.pad_edge_mask
        assert np.array_equal(batch.x[nodes], plain.x)
        assert np.array_equal(batch.edge_index[:, edges], plain.edge_index)
        assert not nodes[batch.edge_index[:, ~edges]].any()
        if "node_norm" in plain:
            assert np.array_equal(batch.node_norm[nodes], plain.node_norm)
            assert not batch.node_norm[~nodes].any()
            assert not batch.edge_norm[~edges].any()
        shapes.add(tuple(np.shape(batch[name]) for name in batch.keys()))  # noqa: SIM118
    assert len(shapes) == 1


def test_growing_shapes_follow_the_nodes_of_a_part_and_not_the_count_of_parts(server):
    with server.view(graph="plain") as data:
        [batch] = ClusterLoader(ClusterData(data, 1), fixed_shapes=True)
    assert 90 < len(batch.x) < 2 * 90


@pytest.mark.parametrize("world_size", [2, 4, 7])
@pytest.mark.parametrize("name", ["clusters", "random nodes"])
def test_ranks_share_the_nodes(name, world_size, data):
    options = {"batch_size": 1} if name == "clusters" else {}
    ranks = [
        list(LOADERS[name](data, rank=rank, world_size=world_size, **options))
        for rank in range(world_size)
    ]
    assert len(set(map(len, ranks))) == 1
    batches = [batch for rank in ranks for batch in rank]
    assert all(len(batch.n_id) for batch in batches)
    assert sorted(np.concatenate([b.n_id[~b.padding] for b in batches])) == list(range(90))
    assert any(batch.padding.any() for batch in batches) == (name == "clusters")


@pytest.mark.parametrize("make", SAINT.values(), ids=SAINT)
def test_ranks_share_whole_steps_of_graph_saint(make, data):
    whole = nodes_of(make(data, seed=0))
    for options, steps in (({}, 3), ({"drop_last": True}, 2)):
        ranks = [nodes_of(make(data, rank=rank, world_size=2, **options)) for rank in range(2)]
        assert list(map(len, ranks)) == [steps, steps]
        assert (ranks[0][:2], ranks[1][:2]) == (whole[0:4:2], whole[1:4:2])


@each_seedless
@pytest.mark.parametrize(
    "option",
    [
        {"time_attr": "y"},
        {"weight_attr": "edge_attr"},
        {"disjoint": True},
        {"subgraph_type": "bidirectional"},
        {"method": "ppr"},
        {"aggregate": "mean"},
        {"input_weight": "y"},
        {"shuffle": "cluster"},
        {"num_neighbours": 3},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_about_seeds_and_hops_are_refused(make, option, data):
    assert_refused(lambda: make(data, **option), ArgumentError, next(iter(option)))


@pytest.mark.parametrize("flag", ["--max-batch-nodes=12", "--max-batch-edges=3"])
def test_a_subgraph_past_the_limits_is_refused_when_the_loader_is_made(flag, stores):
    named = {"clusters": "num_parts=9", "random nodes": "num_parts=5", "walks": "walk_length=2"}
    with Server(stores[0], flag) as server, server.connect() as data:
        for name, make in LOADERS.items():
            assert_refused(lambda m=make: m(data), LimitError, named.get(name, "batch_size="))


def test_the_largest_batch_of_parts_counts_and_not_the_first(stores):
    parts = np.minimum(np.arange(90) // 10, 3)
    with Server(stores[0], "--max-batch-nodes=65") as server, server.connect() as data:
        clusters = ClusterData(data, 4, cluster_attr=parts)
        assert len(list(ClusterLoader(clusters))) == 4
        assert_refused(lambda: ClusterLoader(clusters, batch_size=2), LimitError, "batch_size=2")


@pytest.mark.parametrize("kind", [ClusterData, RandomNodeLoader])
def test_the_count_of_parts_is_checked(kind, data):
    assert len(kind(data, 90)) == 90
    for count in (91, 0, 2.5, None):
        assert_refused(lambda c=count: kind(data, c), ArgumentError, "num_parts")
    assert_refused(lambda: kind(GRAPH, 2), ArgumentError, "hopfeed.build")


def test_random_parts_are_as_large_as_pygs(data):
    assert nodes_of(RandomNodeLoader(data, 4)) == [
        list(range(start, min(start + 23, 90))) for start in range(0, 90, 23)
    ]
    assert len(RandomNodeLoader(data, 4, drop_last=True)) == 3
    shuffled = np.hstack(nodes_of(RandomNodeLoader(data, 4, shuffle=True))).tolist()
    assert shuffled != sorted(shuffled) == list(range(90))
    assert nodes_of(RandomNodeLoader(data, 45, sampler=[7, 3, 9])) == [[7, 3], [9]]
    assert_refused(lambda: RandomNodeLoader(data, 4, batch_size=2), ArgumentError, "num_parts")


@pytest.mark.parametrize("name", ["clusters", "random nodes"])
@pytest.mark.parametrize("hidden", [(), ("tag", TAGS), (CITES,), ("venue", PRINTS, CITES)], ids=str)
def test_an_epoch_has_each_node_of_each_visible_type_once(name, hidden, typed):
    for key in hidden:
        del typed[key]
    source, batches = hetero_support.without(*hidden), list(LOADERS[name](typed))
    for batch in batches:
        assert {*batch.node_types, *batch.edge_types} == set(source)
        check_induced(batch, source)
    for key in typed.node_types:
        found = np.concatenate([batch[key].n_id for batch in batches])
        assert sorted(found) == list(range(NODE_COUNTS[key]))


def test_random_nodes_count_on_from_type_to_type(typed):
    first = np.cumsum([0, *(NODE_COUNTS[key] for key in typed.node_types)])
    [batch] = RandomNodeLoader(typed, 2, sampler=[first[2] + 1, 5, first[1] + 3, 2])
    assert [batch[key].n_id.tolist() for key in typed.node_types] == [[5, 2], [3], [1], []]


@pytest.mark.parametrize(
    "given", ["own", "assigned", OWN_PARTS, OWN_PARTS.astype(np.uint8)[:, None]]
)
def test_a_script_may_bring_its_own_parts(given, data):
    data.assigned = OWN_PARTS
    clusters = ClusterData(data, 7, cluster_attr=given)
    members = [np.flatnonzero(part == OWN_PARTS).tolist() for part in range(7)]
    assert nodes_of(clusters) == nodes_of(ClusterLoader(clusters)) == members
    assert clusters.partition.node_perm.tolist() == np.argsort(OWN_PARTS, kind="stable").tolist()
    [batch] = ClusterLoader(clusters, batch_sampler=[[4, 6, 1]])
    assert batch.n_id.tolist() == members[4] + members[1]
    check(batch)


def test_parts_of_the_script_are_checked(data, typed):
    for given, count, cause in (
        ("own", 5, "cluster_attr.*num_parts=5"),
        (OWN_PARTS - 1, 6, "cluster_attr.*-1"),
        (OWN_PARTS[1:], 6, "cluster_attr has 89 rows"),
        (OWN_PARTS / 2, 6, "cluster_attr is float64"),
        ("x", 6, "cluster_attr.*one value"),
    ):
        with pytest.raises(ArgumentError, match=cause):
            ClusterData(data, count, cluster_attr=given)
    assert_refused(lambda: ClusterData(data, 6, cluster_attr="no"), KeyError, "cluster_attr")
    assert_refused(lambda: ClusterData(typed, 3, cluster_attr="y"), ArgumentError, "'author'")
    by_type = {key: np.arange(count) % 3 for key, count in NODE_COUNTS.items()}
    part = ClusterData(typed, 3, cluster_attr=by_type)[2]
    assert [part[key].n_id.tolist() for key in ("venue", "tag")] == [[2], [2, 5]]
    assert_refused(lambda: ClusterLoader(data), ArgumentError, "hopfeed.ClusterData")


def test_cluster_data_is_a_sequence_of_its_parts(data, tmp_path):
    clusters = ClusterData(data, 6, True, tmp_path, "parts.pt", False)
    assert (len(clusters), clusters.num_parts, repr(clusters)) == (6, 6, "ClusterData(6)")
    parts, partition = list(clusters), clusters.partition
    assert epoch(parts) == epoch(ClusterLoader(clusters)) == epoch(copy.deepcopy(clusters))
    assert bits(clusters[-1]) == bits(clusters[np.int64(5)]) == bits(parts[5])
    assert np.hstack(nodes_of(parts)).tolist() == partition.node_perm.tolist()
    assert np.diff(partition.partptr).tolist() == [len(part.n_id) for part in parts] == [15] * 6
    assert_refused(lambda: clusters[6], IndexError, "no part 6")
    assert not list(tmp_path.iterdir())


def test_outer_edges_are_refused_where_they_would_leak_or_have_no_numbers(server, typed):
    with server.view(graph="split") as split:
        for data in (split, typed):
            clusters = ClusterData(data, 3, keep_inter_cluster_edges=True)
            assert epoch(ClusterLoader(clusters)) == epoch(ClusterData(data, 3))
            assert_refused(lambda c=clusters: c[0], ArgumentError, "keep_inter_cluster_edges")


def test_a_graph_without_edges_has_parts_and_no_graph_saint(tmp_path):
    source = {NODE: {"count": 4}, EDGE: {"edge_index": np.empty((2, 0), np.int64)}}
    with with_engine(build_types(source, tmp_path / "bare"), format="numpy") as data:
        assert [len(part.n_id) for part in ClusterData(data, 2)] == [2, 2]
        for make in SAINT.values():
            assert_refused(lambda m=make: m(data), ArgumentError, "no edges")
