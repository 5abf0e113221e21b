"""`loader.sample`, over Flight and with the engine in this process."""

import copy
import datetime
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pytest
import torch
from history_support import close, exact_means, filled, private
from hopfeed import (
    ArgumentError,
    BlockLoader,
    LinkBlockLoader,
    LinkNeighborLoader,
    NeighborLoader,
    NotFoundError,
    OutOfRangeError,
)
from hopfeed._loaders import on_demand
from sampling_support import EDGES, FOLLOWS, NODES, RATES, once
from support import Server, needs_pyg
from transfer_support import GRAPH, bits, quantized

SEEDS, PAIRS = [7, 0, 7, 19], [[3, 0, 3], [1, 19, 8]]
OF_NODES, OF_LINKS = (NeighborLoader, BlockLoader), (LinkNeighborLoader, LinkBlockLoader)
# With time or `disjoint`, `sample` draws otherwise than an epoch, unless it takes all neighbours.
WHOLE = [-1, -1]
pytestmark = once

SHOP = """
[nodes.user]
file = "users.csv"
id = "id"
[nodes.txn]
file = "txns.csv"
id = "id"
time = "paid_at"
[edges."txn/by/user"]
file = "txns.csv"
source = "id"
target = "user"
reverse = true
"""
BY = ("txn", "by", "user")


@pytest.fixture(params=["connect", "open"])
def backend(request):
    return request.param


@pytest.fixture
def view(sample_server, backend):
    start = getattr(sample_server, backend)
    return lambda name="random", format="numpy": start(graph=name, format=format)


@pytest.fixture
def wide(transfer_server, backend):
    with getattr(transfer_server, backend)(graph="plain", format="torch") as data:
        yield data


@pytest.fixture(scope="module")
def shop_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "users.csv").write_text("id\nann\nuser\nbob\n")
    payments = [("t9", "ann", 1), ("t3", "ann", 10), ("t5", "ann", 20), ("t1", "bob", 15)]
    rows = [f"{id},{user},2024-01-{day:02}T00:00:00Z\n" for id, user, day in payments]
    (folder / "txns.csv").write_text("id,user,paid_at\n" + "".join(rows))
    (folder / "shop.toml").write_text(SHOP)
    hopfeed.build(folder / "shop.toml", folder / "shop")
    with Server(folder / "shop") as server:
        yield server


@pytest.fixture
def shop(shop_server, backend):
    with getattr(shop_server, backend)() as data:
        yield data


def first_batch(kind, data, seeds, fanouts=(3, 2), **options):
    return bits(next(iter(kind(data, fanouts, seeds, batch_size=99, **{"seed": 5} | options))))


def in_edges(node, until=np.inf, since=-np.inf, among=True):
    is_timely = (since <= EDGES["at"]) & (EDGES["at"] <= until)
    return np.flatnonzero((EDGES["edge_index"][1] == node) & is_timely & among).tolist()


def edges_by_seed(batch):
    owners = batch.batch[batch.edge_index[1]]
    return [sorted(batch.e_id[owners == seed]) for seed in range(batch.batch_size)]


@pytest.mark.parametrize("format", ["numpy", "torch", pytest.param("pyg", marks=needs_pyg)])
@pytest.mark.parametrize(
    ("kinds", "graph", "own", "given", "listed"),
    [
        (OF_NODES, "random", None, SEEDS, SEEDS),
        (OF_NODES, "random", [], 7, [7]),
        (OF_NODES, "random", [1], torch.tensor(SEEDS)[0], [7]),
        (OF_NODES, "random", [1], NODES["chosen"], NODES["chosen"]),
        (OF_NODES, "market", "user", SEEDS, ("user", SEEDS)),
        (OF_NODES, "market", ("item", [1]), ("item", range(3)), ("item", range(3))),
        (OF_NODES, "market", ("shop", [1]), "shop", "shop"),
        (OF_NODES, "market", {"user": [1], "item": [2]}, *[{"user": SEEDS, "item": [4]}] * 2),
        (OF_NODES, "market", {"user": [1], "item": [2]}, *[{"item": [4], "user": SEEDS}] * 2),
        (
            OF_NODES,
            "market",
            {"user": [1], "item": [2]},
            {"item": SEEDS},
            {"user": [], "item": SEEDS},
        ),
        (OF_LINKS, "random", None, PAIRS, PAIRS),
        (OF_LINKS, "random", np.array([[1], [2]]), torch.tensor(PAIRS), PAIRS),
        (OF_LINKS, "market", RATES, PAIRS, (RATES, PAIRS)),
    ],
)
def test_it_is_the_first_batch_of_a_loader_with_those_seeds(
    view, format, kinds, graph, own, given, listed
):
    data = view(graph, format)
    options = {"neg_sampling": "binary", "exclude": "self"} if kinds is OF_LINKS else {}
    for kind in kinds:
        loader = kind(data, [3, 2], own, seed=5, shuffle=True, batch_size=2, **options)
        loader.set_epoch(3)
        expected = first_batch(kind, data, listed, **options)
        assert bits(loader.sample(given)) == bits(loader.sample(given)) == expected


def test_a_stored_split_may_be_the_seeds(view):
    data = view()
    sampled = NeighborLoader(data, [3, 2], [1], seed=5).sample(data.chosen)
    assert bits(sampled) == first_batch(NeighborLoader, data, data.chosen)


def test_without_a_seed_it_is_that_of_seed_0_and_leaves_the_generator_alone(view):
    data = view(format="torch")
    loader = NeighborLoader(data, [3, 2], batch_size=20)
    list(loader)
    state = torch.get_rng_state()
    assert bits(loader.sample(SEEDS)) == first_batch(NeighborLoader, data, SEEDS, seed=0)
    assert bits(loader.sample(SEEDS)) != first_batch(NeighborLoader, data, SEEDS, seed=1)
    assert torch.equal(torch.get_rng_state(), state)


def test_no_seeds_give_an_empty_batch(view):
    batch = NeighborLoader(view(), [2]).sample([])
    assert (batch.batch_size, batch.x.shape, batch.edge_index.shape) == (0, (0, 2), (2, 0))
    typed = NeighborLoader(view("market"), [2], {"user": [1], "item": [2]}).sample({"item": []})
    assert [len(typed[key].n_id) for key in typed.node_types] == [0, 0, 0]


def test_the_loaders_own_labels_and_ids_stay_with_its_seeds(view):
    data, own = view(), {"input_id": [70, 80, 90]}
    assert NeighborLoader(data, [1], [1, 2, 3], **own).sample([3, 2]).input_id.tolist() == [0, 1]
    links = LinkNeighborLoader(data, [1], PAIRS, edge_label=[4, 5, 6], **own)
    assert "edge_label" not in links.sample(PAIRS)
    by_ids = LinkBlockLoader(data, [1], np.array([5, 6, 7]), label_columns=["stars"])
    assert set(by_ids.sample(PAIRS)[1].edata) == {"input_id"}


@pytest.mark.parametrize(
    "time", [300, 299.5, np.int32(300), [0, 200, 400, 600], torch.ones(4) * 90]
)
@pytest.mark.parametrize("own", [[5], "born"])
def test_each_seed_sees_the_edges_up_to_its_time(view, time, own):
    options = {"time_attr": "at", "time_window": 250}
    batch = NeighborLoader(view(), [-1], [1], input_time=own, **options).sample(SEEDS, time)
    times = np.broadcast_to(time, 4)
    assert batch.seed_time.tolist() == times.tolist()
    expected = [in_edges(node, now, now - 250) for node, now in zip(SEEDS, times, strict=True)]
    assert edges_by_seed(batch) == expected
    assert any(expected)


def test_without_a_time_seeds_have_theirs_as_in_the_loader(view):
    data = view()
    for options in (
        {"time_attr": "born"},
        {"time_attr": "at", "input_time": "born"},
        {"time_attr": "at", "input_time": data.born},
    ):
        for kind in OF_NODES:
            sampled = kind(data, WHOLE, seed=5, **options).sample(SEEDS)
            assert bits(sampled) == first_batch(kind, data, SEEDS, WHOLE, **options)


def test_times_follow_the_order_in_which_types_are_given(view):
    data, seeds = view("market"), {"item": [4, 5], "user": [7]}
    options = {"time_attr": "born", "input_time": [100, 300, 500]}
    for kind in OF_NODES:
        loader = kind(data, WHOLE, {"user": [1, 2], "item": [2]}, seed=5, **options)
        sampled = loader.sample(seeds, options["input_time"])
        assert bits(sampled) == first_batch(kind, data, seeds, WHOLE, **options)


@pytest.mark.parametrize(
    ("options", "sees_itself"),
    [
        ({"edge_label_time": "at"}, False),
        ({"edge_label_time": "at", "time_strict": False}, True),
        ({"edge_label_time": EDGES["at"]}, True),
        ({"edge_label_time": EDGES["at"], "time_strict": True}, False),
    ],
)
def test_a_link_sees_its_own_time_only_if_the_loaders_links_do(view, options, sees_itself):
    loader = LinkNeighborLoader(view(), [-1], time_attr="at", **options)
    for edge in range(5):
        pair, now = EDGES["edge_index"][:, [edge]], EDGES["at"][edge]
        seen = [each for end in pair[:, 0] for each in in_edges(end, now - (not sees_itself))]
        assert sorted(loader.sample(pair, now).e_id) == sorted(seen)
        assert (edge in seen) == sees_itself


def test_any_link_sees_no_more_than_the_loaders_links_see(view):
    data, ends = view(), EDGES["edge_index"]
    data.train_mask, data.test_mask = EDGES["train"].copy(), EDGES["test"].copy()
    # A mask for one direction holds out the other too.
    held_out = set(map(tuple, ends[::-1, EDGES["test"]].T))
    shown = EDGES["train"] & [tuple(pair) not in held_out for pair in ends.T]
    training = LinkNeighborLoader(data, [-1], "train_mask")
    whole = LinkNeighborLoader(data, [-1], edge_mask=True)
    for pairs in (ends[:, EDGES["test"]], ends[:, EDGES["train"]], np.array([[0, 1], [0, 1]])):
        is_near = np.isin(ends[1], pairs)
        assert sorted(training.sample(pairs).e_id) == np.flatnonzero(is_near & shown).tolist()
        assert sorted(whole.sample(pairs).e_id) == np.flatnonzero(is_near).tolist()


@pytest.mark.parametrize("own", ["test_mask", None, np.empty((2, 0), int), [[0], [0]]])
def test_a_held_out_link_sees_no_more_than_in_a_loader_of_its_own(view, own):
    data, ends = view(), EDGES["edge_index"]
    # Parallel edges and reverses are in one split.
    split = ends.sum(axis=0) % 3
    data.train_mask, data.val_mask, data.test_mask = (split == each for each in range(3))
    loader = LinkNeighborLoader(data, [-1, -1], own)
    for held_out in (1, 2):
        seen = np.asarray(loader.sample(ends[:, split == held_out]).e_id)
        assert len(seen)
        assert split[seen].max() < held_out
        # Neither other splits' links nor negatives hide it, however many they are.
        one, nowhere = ends[:, split == held_out][:, :1], no_edge(ends)
        for others in (ends[:, split == 0], ends[:, split == 2], np.tile(ends, 40)[:, 1:]):
            for extra in (nowhere, nowhere[:, :0]):
                seen = loader.sample(np.hstack([others[:, :1], one, others, extra])).e_id
                assert split[seen].max() < held_out


@pytest.mark.parametrize("own", ["test_mask", None])
def test_a_disjoint_link_sees_the_same_splits_whatever_the_others_of_its_call(view, own):
    data, ends = view(), EDGES["edge_index"]
    split = ends.sum(axis=0) % 3
    data.train_mask, data.val_mask, data.test_mask = (split == each for each in range(3))
    loader = LinkNeighborLoader(data, [-1, -1], own, disjoint=True)

    def subgraphs(links):
        batch = loader.sample(links)
        of_edges = batch.batch[batch.edge_index[1]]
        return [sorted(batch.e_id[of_edges == each]) for each in range(links.shape[1])]

    training, validating, testing = (ends[:, split == each][:, :3] for each in range(3))
    for links, most in ((np.hstack([training, testing, no_edge(ends)]), 1), (validating, 0)):
        found = subgraphs(links)
        assert found == [subgraphs(link[:, None])[0] for link in links.T]
        assert max(split[edge] for each in found for edge in each) == most
    for others in (training, testing, no_edge(ends)):
        with pytest.raises(ArgumentError, match="in a call of their own"):
            loader.sample(np.hstack([others, validating[:, :1]]))


def test_a_validation_link_is_held_out_from_either_end(tmp_path):
    split = np.arange(300) % 3
    ends = np.arange(600).reshape(-1, 2).T
    masks = {f"{name}_mask": split == at for at, name in enumerate(("train", "val", "test"))}
    hopfeed.build({"edge_index": ends, "num_nodes": 600} | masks, tmp_path / "g")
    flipped, testing = ends[::-1, split == 1], ends[:, split == 2]
    with hopfeed.open(tmp_path / "g", format="numpy") as data:

        def splits_seen(links):
            [batch] = LinkNeighborLoader(data, [-1], links, batch_size=200)
            return set(split[batch.e_id])

        assert splits_seen(flipped) == splits_seen(flipped[:, :1]) == set()
        # Among a test list's negatives, one is there by chance.
        mixed = np.hstack([testing, flipped[:, :1]])
        assert splits_seen(mixed) == {1}
        for own in ("test_mask", None):
            assert not len(LinkNeighborLoader(data, [-1], own).sample(mixed).e_id)
        whole = LinkNeighborLoader(data, [-1], edge_mask=True)
        assert set(split[whole.sample(mixed).e_id]) == {1, 2}


def no_edge(ends):
    taken = set(map(tuple, ends.T))
    return np.array([next(pair for pair in np.ndindex(40, 40) if pair not in taken)]).T


@pytest.mark.parametrize("own", ["test_mask", None])
def test_one_held_out_link_counts_among_thousands(view, own):
    data, ends = view(), EDGES["edge_index"]
    split = ends.sum(axis=0) % 3
    data.train_mask, data.val_mask, data.test_mask = (split == each for each in range(3))
    links = np.tile(ends[:, split == 2][:, :1], 10_000)
    links[:, 1] = ends[:, split == 1][:, 0]
    assert split[LinkNeighborLoader(data, [-1], own).sample(links).e_id].max() == 0


@pytest.mark.parametrize("own", ["test_mask", None])
def test_a_history_of_more_edges_than_the_links_may_see_is_refused(view, own):
    data, ends = view(), EDGES["edge_index"]
    split = ends.sum(axis=0) % 3
    data.train_mask, data.val_mask, data.test_mask = (split == each for each in range(3))
    with private(data) as history:
        loader = LinkBlockLoader(data, [2], own, history=[history])
        loader.sample(ends[:, split == 1])
        next(iter(loader))
        history.write([0], np.ones((1, 4)))
        with pytest.raises(ArgumentError, match="a History of its own"):
            loader.sample(ends[:, split == 1])


@pytest.mark.parametrize(
    "time",
    [
        np.datetime64("2024-01-10"),
        datetime.date(2024, 1, 10),
        datetime.datetime.fromisoformat("2024-01-20T01:00+02:00"),
        [datetime.datetime(2024, 1, 12)],
        np.array(["2024-01-19T23:59:59"], "datetime64[s]"),
    ],
)
def test_times_may_be_dates(shop, time):
    loader = NeighborLoader(shop, [-1], ("user", []), [], time_attr="paid_at")
    # The plan for numbers must not be taken for dates, or the other way round.
    for _ in range(2):
        assert not len(loader.sample(ids="ann", time=0)["txn"].n_id)
        found = loader.sample(ids="ann", time=time)["txn"].n_id
        assert sorted(found) == sorted(shop["txn"].lookup(["t9", "t3"]))


def test_seeds_may_be_given_by_their_original_ids(shop):
    users, txns = shop["user"].lookup(["user", "bob"]), shop["txn"].lookup(["t1", "t9"])
    for kind in OF_NODES:
        loader = kind(shop, [2, 2], "user")
        # The first id is a type's name too.
        assert bits(loader.sample(ids=["user", "bob"])) == bits(loader.sample(users))
        assert bits(loader.sample(ids={"user": "bob"})) == bits(loader.sample(users[1]))
        both = kind(shop, [2, 2], {"user": None, "txn": None})
        by_id = both.sample(ids={"txn": np.array(["t1", "t9"]), "user": ("user", "bob")})
        assert bits(by_id) == bits(both.sample({"txn": txns, "user": users}))
    for kind in OF_LINKS:
        loader = kind(shop, [2, 2], BY)
        by_id = loader.sample(ids=(["t1", "t9"], ["user", "bob"]))
        assert bits(by_id) == bits(loader.sample([txns, users]))
        assert bits(by_id) == bits(loader.sample((BY, [txns, users])))
        with pytest.raises(ArgumentError, match="make a loader for that type"):
            loader.sample((("user", "rev_by", "txn"), [users, txns]))
        assert bits(loader.sample(ids=("t1", "user"))) == bits(loader.sample([txns[:1], users[:1]]))
        for bad in ("t1", ["t1"], {"txn": "t1", "user": "bob"}, (["t1", "t9"], ["bob"])):
            with pytest.raises(ArgumentError, match=r"a pair|equal length"):
                loader.sample(ids=bad)
    with pytest.raises(NotFoundError, match="nobody"):
        NeighborLoader(shop, [2], "user").sample(ids=["ann", "nobody"])


@pytest.mark.parametrize("kind", OF_NODES)
@pytest.mark.parametrize(
    "options",
    [
        {"cache": 0.3},
        {"cache": 1.0, "transfer_dtype": "int8", "aggregate": "mean"},
        {"transfer_dtype": {"x": "bfloat16"}, "node_columns": ["x"], "edge_ids": False},
        {"method": "labor"},
        {"edge_mask": GRAPH["edge_attr"][:, 0] > 0, "weight_attr": GRAPH["edge_attr"][:, 1].abs()},
    ],
    ids=" ".join,
)
def test_it_has_the_loaders_options(wide, kind, options):
    uncached = {name: each for name, each in options.items() if name != "cache"}
    expected = first_batch(kind, wide, SEEDS, **uncached)
    for data in (wide, copy.copy(wide).to("cpu", "x", "y")):
        assert bits(kind(data, [3, 2], seed=5, **options).sample(SEEDS)) == expected


def test_rows_come_from_the_loaders_cache_which_is_filled_once(wide):
    loader = NeighborLoader(wide, [3], node_columns=["x"], cache=1.0, transfer_dtype="int8")
    ready = threading.Barrier(6)

    def sample(node):
        ready.wait()
        return loader.sample(node)

    with ThreadPoolExecutor(6) as threads:
        for batch in threads.map(sample, range(6)):
            assert bits(batch.x) == bits(quantized(GRAPH["x"][batch.n_id], "int8"))
    next(iter(loader))
    assert loader.stats.fill_bytes == 500 * (37 + 4)
    [cache] = loader._caching._caches.values()
    cache.scales[:] = 0
    assert not loader.sample(1).x.any()


def test_the_transform_is_applied_as_it_is_now(view):
    loader = NeighborLoader(view(), [0], transform=lambda batch: batch.n_id.tolist())
    assert loader.sample(SEEDS) == SEEDS
    loader.transform = lambda batch: batch.batch_size
    assert loader.sample(SEEDS) == 4


def test_it_sees_every_write_to_a_history(view):
    data = view()
    history, rows = filled(data)
    loader = BlockLoader(data, [2, 2], history=["x", history])
    for _ in range(3):
        first, second = loader.sample(SEEDS)[2]
        close(first.srcdata["history"], NODES["x"][first.srcdata["_ID"]], 0)
        close(second.srcdata["history"], rows[second.srcdata["_ID"]], 0)
        close(second.dstdata["history_mean"], exact_means(EDGES["edge_index"], rows, SEEDS))
        rows += 1
        history.write(range(40), rows)
    history.close()
    with pytest.raises(ArgumentError, match="closed"):
        loader.sample(SEEDS)


def test_scoring_on_another_thread_does_not_taint_the_trainers_writes(view):
    data = view()
    with private(data) as history, ThreadPoolExecutor(1) as scorer:
        scoring = BlockLoader(data, [2], history=[history])
        training = BlockLoader(data, [2], SEEDS[:1], history=[history], edge_mask="train")
        for step in range(3):
            [(_, _, [block])] = training
            assert block.srcdata["history"][0, 0] == step
            scorer.submit(scoring.sample, SEEDS).result()
            history.write(SEEDS[:1], np.full((1, 4), step + 1))


def test_a_small_batch_does_not_hold_the_memory_of_a_large_one(wide_server, backend):
    with getattr(wide_server, backend)(format="numpy") as data:
        loader = NeighborLoader(data, [0], batch_size=4000)
        large = {batch.x.ctypes.data for batch in loader}
        assert loader.sample(range(4000)).x.ctypes.data in large
        assert loader.sample(range(100)).x.ctypes.data not in large


def test_it_goes_on_with_a_history_that_was_lost_and_loaded(sample_stores):
    with Server(sample_stores["random"]) as first:
        data = first.connect()
        history, rows = filled(data)
        loader, state = BlockLoader(data, [0], history=[history]), history.state_dict()
        loader.sample([3])
    with Server(sample_stores["random"], port=first.port):
        with pytest.raises(hopfeed.LostTableError):
            loader.sample([3])
        history.load_state_dict(state)
        close(loader.sample([3])[2][0].srcdata["history"], rows[[3]], 0)
        history.close()


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_it_follows_assignments_and_edits_in_place(view, format):
    data = view(format=format)
    loader = NeighborLoader(data, [0], cache=0.5)
    assert loader.sample(SEEDS).y.tolist() == NODES["y"][SEEDS].tolist()
    data.y = data.born
    assert loader.sample(SEEDS).y.tolist() == NODES["born"][SEEDS].tolist()
    for own in (np.arange(40), torch.arange(40), list(range(40))):
        data.y = own
        assert list(loader.sample(SEEDS).y) == SEEDS
        own[0] = 99
        assert list(loader.sample(SEEDS).y) == [7, 99, 7, 19]
    del data.y
    assert "y" not in loader.sample(SEEDS)


def test_it_follows_the_masks_and_types_that_hide_edges(view):
    data, near = view("three_in"), {0, 1, 2}
    data.shown = np.ones(3, bool)
    loader = NeighborLoader(data, [-1], edge_mask="shown")
    assert set(loader.sample(0).e_id) == near
    data.shown[1] = False
    assert set(loader.sample(0).e_id) == near - {1}

    market = view("market")
    loader = NeighborLoader(market, [-1], "user")
    assert len(loader.sample(SEEDS)[FOLLOWS].e_id)
    del market[FOLLOWS]
    assert FOLLOWS not in loader.sample(SEEDS).edge_types


def test_a_link_loader_refuses_once_its_links_are_of_an_older_split(view):
    data = view()
    data.train_mask, data.test_mask = EDGES["train"].copy(), EDGES["test"].copy()
    loader = LinkNeighborLoader(data, [-1], "test_mask")
    loader.sample(PAIRS)
    data.train_mask, data.test_mask = data.test_mask, data.train_mask
    with pytest.raises(ArgumentError, match="make a new loader"):
        loader.sample(PAIRS)


@pytest.mark.parametrize("graph", ["random", "market"])
def test_an_unchanged_view_is_planned_for_once(view, graph, monkeypatch):
    plans, plan = [], on_demand.plan_beside
    monkeypatch.setattr(on_demand, "plan_beside", lambda *a: plans.append(None) or plan(*a))
    data = view(graph)
    loader = NeighborLoader(data, [2], data.node_types[0])
    for node in range(3):
        loader.sample(node)
    assert len(plans) == 1


def test_batches_share_no_memory_with_each_other_or_the_arguments(view):
    loader = NeighborLoader(view(), [3], [1], [5], time_attr="at", cache=0.5)
    nodes, times = np.array(SEEDS), np.full(4, 400)
    first, second = loader.sample(nodes, times), loader.sample(nodes, times)
    expected = bits(first)
    for array in (nodes, times, second.x, second.n_id, second.seed_time, second.input_id):
        array[:] = 1
    assert bits(first) == bits(loader.sample(SEEDS, 400)) == expected


def test_many_threads_sample_during_an_epoch_and_leave_it_alone(wide):
    options = {"batch_size": 20, "shuffle": True, "seed": 5, "transfer_dtype": "int8"}
    quiet, busy = (NeighborLoader(wide, [3, 2], cache=size, **options) for size in (0, 0.3))
    lists = [[node] * (1 + node % 3) + [499 - node] for node in range(120)]
    with ThreadPoolExecutor(8) as threads:
        sampled = threads.map(busy.sample, lists)
        assert bits(busy) == bits(quiet)
        sampled = list(sampled)
    assert busy.state_dict() == quiet.state_dict()
    assert (busy.stats.batches, busy.stats.nodes) == (quiet.stats.batches, quiet.stats.nodes)
    assert bits(sampled) == bits(map(quiet.sample, lists))


def test_it_leaves_the_position_and_the_stats_alone(view):
    data = view()
    quiet, loader = (NeighborLoader(data, [2], batch_size=9, shuffle=True, seed=1) for _ in "ab")
    batches = iter(loader)
    first = next(batches)
    before = loader.state_dict(), copy.copy(loader.stats)
    loader.sample(SEEDS)
    assert (loader.state_dict(), loader.stats) == before
    assert bits([first, *batches]) == bits(quiet)


def test_each_rank_is_given_all_the_seeds(view):
    data = view()
    loader = NeighborLoader(data, [3, 2], seed=5, rank=1, world_size=2, drop_last=True)
    assert bits(loader.sample(SEEDS)) == first_batch(NeighborLoader, data, SEEDS)


def test_a_loader_that_has_sampled_pickles_and_is_freed_at_once(view):
    loader = NeighborLoader(view(), [3, 2], cache=0.5)
    expected = bits(loader.sample(SEEDS))
    copies = [pickle.loads(pickle.dumps(loader)), copy.copy(loader)]
    gc.disable()
    try:
        held, loader = weakref.ref(loader), None
        assert held() is None
    finally:
        gc.enable()
    assert [bits(each.sample(SEEDS)) for each in copies] == [expected] * 2


TIMED = {"time_attr": "at", "input_nodes": [1], "input_time": [5]}


@pytest.mark.parametrize(
    ("options", "given", "error", "text"),
    [
        ({}, {}, ArgumentError, "either"),
        ({}, {"nodes": [1], "ids": [1]}, ArgumentError, "either"),
        ({}, {"nodes": [40]}, OutOfRangeError, r"nodes.*\[40\]"),
        ({}, {"nodes": -1}, OutOfRangeError, r"nodes.*\[-1\]"),
        ({}, {"nodes": 1 << 70}, ArgumentError, "node numbers"),
        ({}, {"nodes": [1.0]}, ArgumentError, "node numbers"),
        ({}, {"nodes": [[1], [2]]}, ArgumentError, "flat"),
        ({}, {"nodes": [[1], [2, 3]]}, ArgumentError, "flat"),
        ({}, {"nodes": [True]}, ArgumentError, "one boolean a node"),
        ({}, {"nodes": "t9"}, ArgumentError, "ids="),
        ({}, {"nodes": {}}, ArgumentError, "empty dict"),
        ({}, {"nodes": [1], "time": 3}, ArgumentError, "time_attr"),
        (TIMED, {"nodes": [1]}, ArgumentError, "input_time.*pass time"),
        (TIMED, {"nodes": [1, 2], "time": [3]}, ArgumentError, "each of the 2 seeds"),
        (TIMED, {"nodes": [1], "time": np.nan}, ArgumentError, "finite"),
        (TIMED, {"nodes": [1], "time": "born"}, ArgumentError, "numbers or datetime64"),
        (TIMED, {"nodes": [1], "time": np.datetime64("2024")}, ArgumentError, "plain numbers"),
    ],
)
def test_bad_nodes_and_times_are_named_and_do_no_harm(view, options, given, error, text):
    loader = NeighborLoader(view(), [0], **options)
    with pytest.raises(error, match=text):
        loader.sample(**given)
    assert loader.sample([2], 3 if options else None).n_id.tolist() == [2]


def test_seeds_of_the_wrong_type_or_kind_are_named(view):
    data = view("market")
    users, both = (NeighborLoader(data, [1], own) for own in ("user", {"user": [1], "item": [1]}))
    links = LinkNeighborLoader(data, [1], RATES, time_attr="born", edge_label_time="at")
    for call, error, text in [
        (lambda: users.sample({"item": [1]}), ArgumentError, "not of 'item'"),
        (lambda: users.sample({"nobody": [1]}), ArgumentError, "nobody"),
        (lambda: both.sample([1]), ArgumentError, "dict by type"),
        (lambda: links.sample([1, 2], 5), ArgumentError, r"\[2, links\]"),
        (lambda: links.sample([[1], [20]], 5), OutOfRangeError, "targets"),
        (lambda: links.sample([[1], [2]]), ArgumentError, "pass time"),
    ]:
        with pytest.raises(error, match=text):
            call()
    users.sample([1])
    data.close()
    with pytest.raises(hopfeed.UnavailableError, match="closed"):
        users.sample([1])
