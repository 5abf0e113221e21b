"""Which seeds a batch gets: ranks, torch's samplers and weighted draws."""

import itertools
import json
import pickle
import warnings
from itertools import islice

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed import LinkNeighborLoader, NeighborLoader
from hopfeed._seeds.schedule import GivenBatches, Ranks, Schedule
from sampling_support import (
    EDGES,
    NODES,
    assert_frequencies,
    assert_refused,
    epoch,
    once,
    seeds_of,
)
from support import needs_pyg
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

pytestmark = once

CHOSEN = np.flatnonzero(NODES["chosen"])


def loader(data, input_nodes=None, **options):
    return NeighborLoader(data, [2], input_nodes, **options)


def on_ranks(world_size, make, *arguments, **options):
    return [
        make(*arguments, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]


def restored(saved, fresh):
    fresh.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    return fresh


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[[0, 1], [3]], [[2], [4]]]),
        ({"pad": False}, [[[0, 1], [3]], [[2], [4]]]),
        ({"drop_last": True}, [[[0, 1]], [[2, 3]]]),
    ],
)
def test_five_seeds_on_two_ranks(view, options, expected):
    ranks = [
        list(each)
        for each in on_ranks(2, loader, view("random"), range(5), batch_size=2, **options)
    ]
    assert [[seeds_of([batch]) for batch in batches] for batches in ranks] == expected
    real = np.concatenate([b.input_id[~b.padding] for batches in ranks for b in batches])
    assert sorted(real) == list(range(4 if options.get("drop_last") else 5))


def test_every_small_schedule_counts_each_place_once():
    for length, size, world, pad in itertools.product(range(30), (1, 2, 5), (1, 2, 3, 7), (0, 1)):
        schedule = Schedule(length, size, False, Ranks(0, world, pad, True))
        batches = [schedule.places(index) for index in range(schedule.steps * world)]
        places = [place for batch in batches for place in batch]
        assert places == list(range(max(length, len(batches)) if pad else length))
        assert all(len(batch) <= size for batch in batches)
        assert all(batches) or (length < len(batches) and not pad)


def test_every_small_batch_sampler_is_cut_so_that_each_place_counts_once():
    for count, world in itertools.product(range(1, 6), (2, 3, 7)):
        for sizes in itertools.product((1, 2, 5), repeat=count):
            stops = list(itertools.accumulate(sizes))
            schedule = GivenBatches(stops, Ranks(0, world, True, True)).evened(0)
            batches = [schedule.places(index) for index in range(-(-count // world) * world)]
            places = [place for batch in batches for place in batch]
            assert places == list(range(max(stops[-1], len(batches))))
            assert all(batches)
            assert set(stops) <= {batch.stop for batch in batches}


@pytest.mark.parametrize("pad", [True, False])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"input_weight": "fame", "num_samples": 25}])
def test_ranks_share_the_batches_of_one_process(view, pad, order):
    data, options = view("random"), {"batch_size": 3, "seed": 5} | order
    alone = epoch(loader(data, data.chosen, world_size=1, **options))
    stored, listed = (
        [epoch(each) for each in on_ranks(4, loader, data, seeds, pad=pad, **options)]
        for seeds in (data.chosen, NODES["chosen"])
    )
    assert stored == listed
    dealt = [batch for step in zip(*stored, strict=True) for batch in step]
    even = len(dealt) - 8
    assert dealt[:even] == alone[:even]
    order, seen = ([i for batch in each for i in batch["input_id"]] for each in (alone, dealt))
    padding = [flag for batch in dealt for flag in batch["padding"]]
    assert (seen, any(padding)) == (order, False)


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("neg_sampling", ["binary", ("triplet", 2)])
@pytest.mark.parametrize("links", [np.arange(200) < 2, EDGES["edge_index"][:, :2]])
def test_more_ranks_than_links(view, links, neg_sampling, format):
    options = {"neg_sampling": neg_sampling, "time_attr": "at", "edge_label_time": [500, 600]}
    for pad, ids in [(True, [[0], [1], [0], [1], [0]]), (False, [[0], [1], [], [], []])]:
        ranks = on_ranks(
            5, LinkNeighborLoader, view("random", format), [2], links, pad=pad, **options
        )
        batches = [batch for each in ranks for batch in each]
        assert [batch.input_id.tolist() for batch in batches] == ids
        assert sum((~batch.padding).sum() for batch in batches) == 2
        assert batches[0].keys() == batches[-1].keys()


@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}])
def test_an_unused_iterator_follows_a_later_set_epoch(view, ranks):
    options = {"batch_size": 8, "shuffle": True, "seed": 1} | ranks
    early, plain = (loader(view("random"), **options) for _ in range(2))
    plain.set_epoch(3)
    with warnings.catch_warnings(action="error"):
        iter(early)
        batches = iter(early)
        early.set_epoch(3)
        assert epoch(islice(batches, 2)) == epoch(islice(plain, 2))
    assert early.state_dict() == plain.state_dict()


def test_iterators_of_two_epochs_keep_their_own(view):
    both, plain = (loader(view("random"), batch_size=8, shuffle=True, seed=1) for _ in range(2))
    first = iter(both)
    both.set_epoch(1)
    second = epoch(both)
    assert [epoch(first), second] == [epoch(plain), epoch(plain)]


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": RandomSampler(range(40))}])
def test_the_state_of_one_rank_resumes_every_rank(view, order):
    def ranks(**options):
        return on_ranks(3, loader, view("random"), batch_size=3, **order, **options)

    saved = ranks(seed=4)[0]
    saved.set_epoch(2)
    list(islice(saved, 2))
    seen = []
    for plain, fresh in zip(ranks(seed=4), ranks(), strict=True):
        plain.set_epoch(2)
        expected = epoch(plain)
        assert epoch(restored(saved, fresh)) == expected[2:]
        seen += [np.array(b["input_id"])[~np.array(b["padding"])] for b in expected]
    assert sorted(np.concatenate(seen)) == list(range(40))
    with pytest.raises(hopfeed.ArgumentError, match="world_size=3"):
        restored(saved, loader(view("random"), batch_size=3, **order))


@pytest.mark.parametrize(
    ("name", "saved", "other"),
    [
        ("seed", 1, 2),
        ("input_id", np.arange(40), np.arange(40)[::-1]),
        ("batch_sampler", BatchSampler(range(40), 2, False), BatchSampler(range(40), 5, False)),
        ("batch_sampler", BatchSampler(range(40), 3, False), BatchSampler(range(40), 3, True)),
        ("sampler", *(DistributedSampler(range(40), 2, 0, seed=seed) for seed in (0, 1))),
    ],
)
def test_a_state_is_refused_for_another_order(view, name, saved, other):
    stopped, same, changed = (loader(view("random"), **{name: v}) for v in (saved, saved, other))
    next(iter(stopped))
    assert len(list(restored(stopped, same))) == len(same) - 1
    assert_refused(lambda: restored(stopped, changed), ValueError, f"saved with {name}=")


def _take_share(rank, ranks, folder):
    (folder / str(rank)).write_bytes(pickle.dumps(epoch(ranks[rank])))


def test_loaders_can_be_passed_to_spawned_processes(view, tmp_path):
    data = view("random", "torch")
    data.own = torch.as_tensor(EDGES["w"])
    options = {"edge_label": data.stars, "weight_attr": "own", "neg_sampling": "binary"}
    ranks = on_ranks(2, LinkNeighborLoader, data, [2], ~data.test, batch_size=32, **options)
    torch.multiprocessing.spawn(_take_share, (ranks, tmp_path), nprocs=2)
    for rank, own in enumerate(ranks):
        assert pickle.loads((tmp_path / str(rank)).read_bytes()) == epoch(own)


def test_a_sampler_indexes_the_list_of_seeds(view):
    data, indices = view("random"), [5, 0, 0, 7, 2]
    for seeds in (data.chosen, NODES["chosen"], CHOSEN):
        sampled = loader(data, seeds, sampler=indices, batch_size=2)
        assert (len(sampled), sampled.sampler, len(sampled.dataset)) == (3, indices, len(CHOSEN))
        assert seeds_of(sampled) == CHOSEN[indices].tolist()
    assert len(list(loader(data, sampler=iter(indices), batch_size=2, drop_last=True))) == 2
    [batch] = LinkNeighborLoader(data, [2], data.test, sampler=torch.tensor(indices), batch_size=5)
    assert batch.input_id.tolist() == indices
    assert np.array_equal(batch.edge_label_id, np.flatnonzero(EDGES["test"])[indices])


def test_a_batch_samplers_batches_stay_whole_but_for_the_last(view):
    data, batches = view("random"), [[3, 1, 4], [1], [5, 9]]

    def shares(**options):
        return [(b.input_id.tolist(), b.padding.sum()) for b in loader(data, **options)]

    whole = [(batch, 0) for batch in batches]
    assert shares(batch_sampler=batches, world_size=1) == whole
    assert shares(sampler=batches, batch_size=None, world_size=1) == whole
    second = {"batch_sampler": batches, "rank": 1, "world_size": 2}
    assert shares(**second) == [([1], 0), ([9], 0)]
    assert shares(**second, pad=False) == [([1], 0), ([], 0)]
    assert (len(loader(data, **second)), loader(data, **second).batch_size) == (2, None)


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_sampler_with_its_own_generator_resumes(view, in_batches):
    def sampled(generator_seed):
        sampler = RandomSampler(range(40), generator=torch.Generator().manual_seed(generator_seed))
        if in_batches:
            return loader(view("random"), batch_sampler=BatchSampler(sampler, 7, False), seed=1)
        return loader(view("random"), sampler=sampler, batch_size=7, seed=1)

    saved = sampled(1)
    list(islice(saved, 2))
    assert epoch(restored(saved, sampled(2))) == epoch(sampled(1))[2:]


def test_a_distributed_sampler_sets_the_order_and_resumes_on_every_rank(view):
    def sampled(rank):
        return loader(view("random"), sampler=DistributedSampler(range(40), 2, rank), batch_size=4)

    saved = sampled(0)
    batches = iter(saved)
    saved.sampler.set_epoch(3)
    assert seeds_of(islice(batches, 2)) == list(saved.sampler)[:8] != list(sampled(0).sampler)[:8]
    for rank in (0, 1):
        expected = sampled(rank)
        expected.set_epoch(3)
        assert seeds_of(restored(saved, sampled(rank))) == list(expected.sampler)[8:]


@needs_pyg
@pytest.mark.parametrize("form", ["data", "labels"])
def test_pygs_imbalanced_sampler_balances_the_classes(view, form):
    from torch_geometric.loader import ImbalancedSampler

    data = view("random", "pyg")
    sampler = ImbalancedSampler(data if form == "data" else data.y, data.chosen, num_samples=3000)
    [batch] = loader(data, data.chosen, sampler=sampler, batch_size=3000, seed=1)
    assert NODES["chosen"][batch.input_id].all()
    assert_frequencies(batch.y[:3000], [1, 1])


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_the_server_and_the_client_draw_weighted_seeds_alike(view, seed):
    data, fame = view("random"), NODES["fame"]
    data.assigned = fame

    def drawn(seeds, weight, **options):
        options |= {"num_samples": 20_000, "batch_size": 9000, "seed": seed}
        weighted = NeighborLoader(data, [], seeds, input_weight=weight, **options)
        weighted.set_epoch(7)
        assert len(weighted) == 3
        return seeds_of(weighted)

    expected = drawn(data.chosen, "fame")
    assert_frequencies(expected, fame * NODES["chosen"])
    for seeds, weight in itertools.product(
        (data.chosen, CHOSEN), (data.fame, "assigned", fame, fame[CHOSEN])
    ):
        assert drawn(seeds, weight) == expected


def test_weighted_links_keep_their_own_labels_and_times(view):
    data, mask = view("random"), EDGES["test"]
    times, stars = EDGES["at"][mask], EDGES["stars"][mask]

    def batches(links, weight):
        options = {"input_weight": weight, "time_attr": "at", "batch_size": 16, "seed": 1}
        weighted = LinkNeighborLoader(data, [2], links, stars, times, **options)
        return epoch(weighted, without=["edge_label_id"])

    assert batches(data.test, "w") == batches(EDGES["edge_index"][:, mask], EDGES["w"][mask])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"world_size": 2}, "world_size needs rank"),
        ({"rank": 1}, "world_size"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"rank": 0, "world_size": 0}, "world_size"),
        ({"rank": 0, "world_size": 2, "generator": torch.Generator()}, "pass seed"),
        ({"seed": 1, "generator": torch.Generator()}, "generator.*keep one"),
        ({"timeout": None}, "timeout is a number"),
        ({"sampler": [0], "shuffle": True}, "sampler cannot.*shuffle"),
        ({"sampler": [0], "input_weight": "fame"}, "sampler cannot.*input_weight"),
        ({"sampler": 3}, "sampler is an iterable"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler cannot.*batch_size"),
        ({"batch_sampler": [[0]], "sampler": [0], "drop_last": True}, "drop_last or sampler"),
        ({"sampler": DistributedSampler(range(40), 2, 0), "rank": 0, "world_size": 2}, "split"),
        ({"num_samples": 5}, "num_samples needs input_weight"),
        ({"input_weight": "fame", "num_samples": 0}, "num_samples"),
        ({"input_weight": np.ones(7)}, "input_weight has the shape"),
        ({"input_weight": np.zeros(40)}, "input_weight is 0 for every seed"),
        ({"input_weight": -np.ones(40)}, "input_weight is -1"),
        ({"input_weight": np.ones(40), "input_nodes": [2] * 40}, "equally many"),
        ({"input_weight": "x"}, "input_weight.*one value"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_made(view, options, cause):
    assert_refused(lambda: loader(view("random"), **options), ValueError, cause)


def test_stored_weights_that_are_all_zero_fail_when_the_loader_is_made(view):
    data = view("random")
    weights = ~NODES["chosen"] * 1.0
    assert_refused(
        lambda: loader(data, data.chosen, input_weight=weights), ValueError, "input_weight"
    )


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"sampler": [40]}, IndexError, r"sampler is out of range: \[40\]"),
        ({"sampler": [0.5]}, ValueError, "whole numbers"),
        ({"sampler": [[0], [1, 2]]}, ValueError, "whole numbers"),
        ({"batch_sampler": [0]}, ValueError, "list of indices"),
        ({"sampler": itertools.repeat(0)}, hopfeed.LimitError, "make it end"),
    ],
)
def test_a_bad_sampler_fails_at_the_first_batch(view, options, error, cause):
    assert_refused(lambda: next(iter(loader(view("random"), **options))), error, cause)
