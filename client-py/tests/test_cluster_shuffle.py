"""`shuffle="cluster"`, against a plain listing of its order and a graph of planted communities."""

import copy
import pickle
from collections import Counter

import hopfeed
import hopfeed.relbench
import numpy as np
import pytest
from hopfeed import ArgumentError, BlockLoader, LinkBlockLoader, LinkNeighborLoader, NeighborLoader
from hopfeed._core import mixed
from hopfeed._seeds import cluster_shuffle
from hopfeed._seeds.order import shuffled
from sampling_support import RATES, assert_frequencies, assert_refused, seeds_of
from shard_support import PARTITIONS, Group, copy_shards
from support import Server, cli, contents
from task_support import WHO, check_past, entity_rows, link_task
from transfer_support import bits

NODES, SIZE = 960, 40
_rng = np.random.default_rng(0)
PLANTED = _rng.permutation(NODES) // SIZE
_members = np.argsort(PLANTED, kind="stable").reshape(-1, SIZE)
_inside = _members[_rng.integers(0, len(_members), 9000), _rng.integers(0, SIZE, (2, 9000))]
EDGES = np.hstack([_inside, _rng.integers(0, NODES, (2, 300))])
GRAPH = {
    "edge_index": EDGES,
    "x": _rng.standard_normal((NODES, 16), np.float32),
    "train_mask": _rng.random(NODES) < 0.6,
    "cluster": PLANTED.astype(np.int32),
    "picked": _rng.random(EDGES.shape[1]) < 0.05,
}
TRAIN = np.flatnonzero(GRAPH["train_mask"])
OPTIONS = {"shuffle": "cluster", "cluster_mix": 4, "batch_size": 20, "seed": 3}
PLAIN = {"shuffle": True, "cluster_mix": None}


@pytest.fixture(scope="module")
def planted_server(tmp_path_factory):
    store = tmp_path_factory.mktemp("planted") / "planted"
    hopfeed.build(GRAPH, store, partitions=PARTITIONS)
    with Server(store) as server:
        yield server


@pytest.fixture
def planted(planted_server):
    with planted_server.view() as data:
        yield data


def loader_of(data, seeds=None, fanouts=(3, 3), **options):
    return NeighborLoader(data, list(fanouts), seeds, **OPTIONS | options)


def without_column(data):
    data = copy.copy(data)
    del data.cluster
    return data


def listed(labels, window=80, seed=3, epoch=0):
    """An epoch's positions, with the whole list written out."""

    def permuted(values, *key):
        order = shuffled(range(len(values)), len(values), mixed(seed, *key), epoch)
        return [values[each] for each in order]

    groups = permuted([np.flatnonzero(labels == each).tolist() for each in np.unique(labels)], 0)
    in_turn = []
    for turn, group in enumerate(groups):
        within = len(in_turn) % window
        stop = len(in_turn) + len(group)
        is_inside = 0 < within < window - len(group) and stop < len(labels)
        in_turn += group if is_inside else permuted(group, 1, turn)
    windows = [in_turn[start : start + window] for start in range(0, len(labels), window)]
    return [each for index, own in enumerate(windows) for each in permuted(own, 2, index)]


def positions(batches):
    return np.concatenate([batch.input_id for batch in batches]).tolist()


def most_communities(batches):
    return max(len(set(PLANTED[batch.n_id[: batch.batch_size]])) for batch in batches)


@pytest.mark.parametrize(("size", "mix"), [(20, 1), (20, None), (7, 3), (100, 2), (1, 5)])
def test_an_epoch_lists_communities_in_turn_and_shuffles_its_windows(planted, size, mix):
    seeds = np.random.default_rng(1).integers(0, NODES, 450)
    loader = loader_of(planted, seeds, [], batch_size=size, cluster_mix=mix)
    window = size * (mix or 16)
    epochs = [positions(loader) for _ in range(2)]
    assert epochs == [listed(PLANTED[seeds], window, epoch=each) for each in range(2)]
    assert epochs[0] != epochs[1]
    for order in epochs:
        assert sorted(order) == list(range(450))
        windows = [set(PLANTED[seeds[order[at : at + window]]]) for at in range(0, 450, window)]
        # Only the community at a border is in two windows.
        assert sum(map(len, windows)) < len(set(PLANTED[seeds])) + len(windows)


def test_a_seed_is_as_likely_at_any_place(planted):
    planted.cluster = np.arange(NODES) // 6
    loader = loader_of(planted, range(18), [], batch_size=4, cluster_mix=1, node_columns=[])
    places = np.array([np.argsort(seeds_of(loader)) for _ in range(360)])
    for seed in (0, 8, 17):
        assert_frequencies(places[:, seed], np.ones(18))


@pytest.mark.parametrize("has_column", [True, False])
def test_batches_have_fewer_nodes_the_less_they_mix(planted, has_column):
    data = planted if has_column else without_column(planted)
    choices = [{"cluster_mix": 1}, {}, {"cluster_mix": 16}, PLAIN]
    rows = [sum(len(b.n_id) for b in loader_of(data, data.train_mask, **c)) for c in choices]
    assert rows == sorted(set(rows))
    assert rows[0] < 0.6 * rows[-1]


def test_the_order_does_not_depend_on_where_seeds_and_labels_are(planted_server, monkeypatch):
    monkeypatch.setattr(cluster_shuffle, "_READ_AT_ONCE", 100)
    with planted_server.view(fetch_limit=64) as data:
        expected = TRAIN[listed(PLANTED[TRAIN])].tolist()
        for seeds in (data.train_mask, data.get_idx_split()["train"], TRAIN, GRAPH["train_mask"]):
            assert seeds_of(loader_of(data, seeds)) == expected
        assert seeds_of(loader_of(data)) == listed(PLANTED)
        for labels in (PLANTED - 1, PLANTED[:, None] << 40, PLANTED.astype(np.uint8)):
            data.cluster = labels
            assert seeds_of(loader_of(data, data.train_mask)) == expected
        data = without_column(data)
        assert seeds_of(loader_of(data, data.train_mask)) == seeds_of(loader_of(data, TRAIN))


def test_an_assigned_column_is_read_for_each_epoch(planted):
    planted.cluster = labels = PLANTED.copy()
    loader = loader_of(planted, fanouts=[])
    assert seeds_of(loader) == listed(PLANTED)
    labels[:] = np.arange(NODES) % 7
    assert seeds_of(loader) == listed(labels, epoch=1)


def test_the_commands_column_serves_also_after_an_append(tmp_path):
    store = tmp_path / "store"
    hopfeed.build({"edge_index": EDGES, "x": GRAPH["x"]}, store)
    done = cli("cluster", store, "--parts=24")
    assert done.returncode == 0, done.stderr
    hopfeed.append(store, {"nodes": {"x": np.zeros((30, 16), np.float32)}})
    with hopfeed.open(store, format="numpy") as data:
        labels = np.asarray(data.cluster)
        assert labels[NODES:].tolist() == [-1] * 30
        assert seeds_of(loader_of(data)) == listed(labels)


@pytest.mark.parametrize("has_column", [True, False])
def test_all_backends_and_a_cache_give_the_same_batches(planted_server, tmp_path, has_column):
    def epochs(data, **options):
        with data:
            data = data if has_column else without_column(data)
            nodes = loader_of(data, data.train_mask, node_columns=["x"], **options)
            links = LinkNeighborLoader(data, [2], "picked", node_columns=["x"], **OPTIONS)
            found = bits([nodes, links])
        assert bool(nodes.stats.hit_bytes) == bool(options)
        return found

    expected = epochs(planted_server.connect())
    assert epochs(planted_server.connect(), cache=0.3) == epochs(planted_server.open()) == expected
    with Group(copy_shards([*planted_server.stores.values()], tmp_path)) as group:
        assert epochs(hopfeed.connect(group.wait_for("serving").uris, format="numpy")) == expected


@pytest.mark.parametrize("has_column", [True, False])
def test_a_state_resumes_with_the_same_batches(planted_server, planted, has_column):
    def make(data):
        data = data if has_column else without_column(data)
        return loader_of(data, data.train_mask)

    whole, loader = make(planted), make(planted)
    expected, batches = contents([*whole, *whole]), iter(loader)
    for _ in range(6):
        next(batches)
    with planted_server.open() as other:
        for resumed in (make(other), pickle.loads(pickle.dumps(make(planted)))):
            resumed.load_state_dict(loader.state_dict())
            assert contents([*resumed, *resumed]) == expected[6:]


def test_a_state_is_refused_for_another_order(planted):
    state = loader_of(planted).state_dict()
    for other, cause in (
        (loader_of(planted, **PLAIN), "shuffle='cluster'"),
        (loader_of(planted, cluster_mix=2), "cluster_mix=4"),
        (loader_of(without_column(planted)), "cluster="),
    ):
        with pytest.raises(ArgumentError, match=cause):
            other.load_state_dict(state)


def test_ranks_deal_out_the_batches_of_one_process(planted):
    ranks = [list(loader_of(planted, rank=rank, world_size=3)) for rank in range(3)]
    dealt = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert contents(dealt) == contents(loader_of(planted))
    assert most_communities(dealt) == 2


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_rank_that_starts_again_keeps_its_share_and_its_communities(planted, drop_last):
    options = {"world_size": 2, "batch_size": 22, "cluster_mix": 1, "drop_last": drop_last}
    loader, other = (loader_of(planted, rank=rank, **options) for rank in range(2))
    firsts = {tuple(next(iter(loader)).input_id) for _ in range(6)}
    batches = list(loader)
    assert len(firsts) == 6
    # A batch is now made of two of the earlier ones, or of the tail.
    assert most_communities(batches) <= 5
    counts = Counter(seeds_of([*batches, *other]))
    assert (set(counts.values()), len(counts)) == ({1}, 924 if drop_last else NODES)


@pytest.mark.parametrize("links", ["picked", "assigned", "pairs", "all"])
def test_links_go_with_their_sources(planted, links):
    given = {"assigned": GRAPH["picked"], "pairs": EDGES[:, ::30], "all": None}.get(links, links)
    loader = LinkNeighborLoader(planted, [], given, **OPTIONS | {"batch_size": 50})
    in_order = LinkNeighborLoader(planted, [], given, batch_size=10_000)
    [whole] = in_order
    pairs = whole.n_id[whole.edge_label_index]
    order = listed(PLANTED[pairs[0]], 200)
    found = np.hstack([batch.n_id[batch.edge_label_index] for batch in loader])
    assert found.tolist() == pairs[:, order].tolist()


def test_block_loaders_have_the_same_order(planted):
    steps = BlockLoader(planted, [2], planted.train_mask, **OPTIONS)
    assert np.hstack([step[1] for step in steps]).tolist() == TRAIN[listed(PLANTED[TRAIN])].tolist()
    ids = np.arange(0, 9300, 31)
    steps = LinkBlockLoader(planted, [2], ids, **OPTIONS)
    found = np.hstack([step[1].edata["_ID"] for step in steps])
    assert found.tolist() == ids[listed(PLANTED[EDGES[0, ids]])].tolist()


def test_types_share_their_communities(view):
    data, options = view("market"), {"batch_size": 3, "cluster_mix": 2}
    seeds = {"user": None, "item": np.arange(19, 4, -1)}

    def windows(order):
        return [sorted(order[at : at + 6]) for at in range(0, len(order), 6)]

    def visited(loader, *keys):
        return [each for batch in loader for key in keys for each in batch[key].input_id.tolist()]

    assert sorted(visited(loader_of(data, seeds, **options), *seeds)) == list(range(45))
    data["item"].cluster = items = np.arange(20) % 5
    assert_refused(lambda: loader_of(data, seeds), ArgumentError, r"\['user'\] lack")
    links = LinkNeighborLoader(data, [], RATES, **OPTIONS | options)
    [whole] = LinkNeighborLoader(data, [], RATES, batch_size=120)
    targets = whole["item"].n_id[whole[RATES].edge_label_index[1]]
    assert visited(links, RATES) == listed(items[targets], 6)
    data["user"].cluster = users = np.arange(30) % 4
    expected = listed(np.hstack([users, items[seeds["item"]]]), 6)
    assert windows(visited(loader_of(data, seeds, **options), *seeds)) == windows(expected)


def test_the_rows_of_a_task_go_with_their_entities(shop):
    task = hopfeed.TaskTable(shop, entity_rows(), "customer", id="customer")
    options = OPTIONS | {"batch_size": 4}
    batches = list(NeighborLoader(shop, [-1], task, **options))
    assert sorted(positions(batch["customer"] for batch in batches)) == list(range(90))
    for batch in batches:
        check_past(batch, "customer")
    shop["customer"].cluster = labels = np.arange(30) % 6
    loader = NeighborLoader(shop, [], task, **options)
    assert positions(batch["customer"] for batch in loader) == listed(labels[WHO], 16)
    steps = hopfeed.relbench.LinkNeighborLoader(shop, [], link_task(shop), **options)
    assert positions(step[0]["customer"] for step in steps) == WHO[listed(labels[WHO], 16)].tolist()
    with pytest.raises(ArgumentError, match=r"share_same_time .* shuffle='cluster'"):
        hopfeed.relbench.LinkNeighborLoader(
            shop, [], link_task(shop), share_same_time=True, **options
        )


def test_lightning_groups_only_the_training_seeds(planted):
    pytest.importorskip("pytorch_lightning", reason="Lightning is not installed")
    from hopfeed.lightning import LightningNodeData

    options = OPTIONS | {"num_neighbors": [2], "cluster_mix": 2}
    module = LightningNodeData(planted, input_val_nodes=np.arange(200), **options)
    assert seeds_of(module.train_dataloader()) == TRAIN[listed(PLANTED[TRAIN], 40)].tolist()
    assert seeds_of(module.val_dataloader()) == list(range(200))


def test_few_seeds_and_huge_windows_are_one_shuffle(planted):
    assert list(loader_of(planted, [])) == []
    assert seeds_of(loader_of(planted, [5])) == [5]
    loader = loader_of(planted, fanouts=[], cluster_mix=2**62)
    assert seeds_of(loader) == listed(np.zeros(NODES), NODES)
    assert loader.sample([4, 2]).n_id.tolist() == [4, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shuffle": "clusters"}, "shuffle is True, False or 'cluster', not 'clusters'"),
        ({"shuffle": "False"}, "shuffle is"),
        ({"shuffle": ""}, "shuffle is"),
        ({"cluster_mix": 0}, "cluster_mix is a whole number"),
        ({"cluster_mix": 1.5}, "cluster_mix is a whole number"),
        ({"sampler": [0, 1]}, "sampler cannot be combined with shuffle"),
    ],
)
def test_bad_arguments_are_refused(planted, options, cause):
    assert_refused(lambda: loader_of(planted, **options), ArgumentError, cause)


def test_a_column_that_holds_no_communities_is_refused(planted):
    for column in (planted.x, planted.train_mask, PLANTED / 2, np.stack([PLANTED] * 2, 1)):
        planted.cluster = column
        assert_refused(lambda: loader_of(planted), ArgumentError, "give each node one integer")
