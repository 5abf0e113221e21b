"""Which epoch an iteration is: on ranks that do not talk, and after the script seeds its run."""

import itertools
import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hopfeed import BlockLoader, LinkNeighborLoader, NeighborLoader
from sampling_support import epoch, once, seeds_of
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

pytestmark = once

ALL = list(range(40))


class ShuffledByPython:
    def __iter__(self):
        return iter(random.sample(ALL, 40))


def with_generator():
    return RandomSampler(ALL, generator=torch.Generator().manual_seed(3))


ORDERS = {
    "on the server": lambda: {"shuffle": True},
    "of a list": lambda: {"shuffle": True, "input_nodes": ALL[::-1]},
    "single seeds": lambda: {"shuffle": True, "batch_size": 1},
    "sampler": lambda: {"sampler": RandomSampler(ALL)},
    "own generator": lambda: {"sampler": with_generator()},
    "Python's generator": lambda: {"sampler": ShuffledByPython()},
    "batches": lambda: {"batch_sampler": BatchSampler(with_generator(), 2, False), "batch_size": 1},
}


def loader(data, **options):
    return NeighborLoader(data, [2], **{"batch_size": 3} | options)


def ranks(data, order=ORDERS["on the server"], size=3, **options):
    return [loader(data, rank=rank, world_size=size, **order(), **options) for rank in range(size)]


def real_seeds(batches):
    return [seed for b in batches for seed in b.n_id[: b.batch_size][~b.padding].tolist()]


def assert_shared_out(shares):
    assert len(set(map(len, shares))) == 1
    assert sorted(real_seeds(itertools.chain(*shares))) == ALL


def restored(saved, fresh):
    fresh.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    return fresh


def test_ranks_go_on_to_the_next_epoch_by_themselves(view):
    plain, told = ranks(view("random")), ranks(view("random"))
    for number in range(3):
        for each in told:
            each.sampler.set_epoch(number)
        # `zip` never asks the later ranks for the end of their epoch.
        shares = list(zip(*zip(*plain, strict=False), strict=True))
        assert_shared_out(shares)
        assert list(map(epoch, shares)) == list(map(epoch, told))
    assert sum(len(each.sampler) for each in plain) == 40


@pytest.mark.parametrize("order", ORDERS)
def test_peeks_on_one_rank_leave_the_shares_apart(view, order):
    loaders, seen = ranks(view("random"), ORDERS[order]), []
    for peeks, rank in [([1], 0), ([2], 1), ([1, 1, 3], 2), ([], 0)]:
        for count in peeks:
            list(islice(loaders[rank], count))
        shares = [list(each) for each in loaders]
        assert_shared_out(shares)
        seen.append(frozenset(real_seeds(shares[0])))
    assert len(set(seen)) == 4

    next(iter(loaders[1]))
    for each in loaders:
        each.set_epoch(4)
    assert_shared_out([list(each) for each in loaders])


def test_a_peek_within_the_loop_leaves_the_next_epoch_alike(view):
    peeking, other = ranks(view("random"), size=2)
    assert_shared_out([[batch for batch in peeking if next(iter(peeking))], list(other)])
    assert_shared_out([list(peeking), list(other)])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("taken", [1, 2])
def test_ranks_that_break_early_get_other_seeds_each_time(view, order, taken):
    loaders = ranks(view("random"), ORDERS[order], size=2)
    batches = [[list(islice(each, taken)) for each in loaders] for _ in range(6)]
    assert len({tuple(first[0].e_id) for first, _ in batches}) == 6
    passes = [tuple(tuple(seeds_of(each)) for each in own) for own in batches]
    # Two shuffles of so few batches may begin alike.
    assert len(set(passes)) >= 5
    assert not any(set(first) & set(second) for first, second in passes)


@pytest.mark.parametrize("options", [{}, {"sampler": SequentialSampler(ALL)}, {"sampler": ALL}])
def test_a_fixed_order_stays_and_its_neighbours_are_drawn_anew(view, options):
    own = loader(view("random"), rank=1, world_size=2, **options)
    passes = [list(islice(own, 1)) for _ in range(3)]
    assert [seeds_of(each) for each in passes] == [[3, 4, 5]] * 3
    assert len({tuple(batch.e_id) for [batch] in passes}) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_last": True},
        {"input_weight": np.ones(40), "num_samples": 36},
        {"sampler": WeightedRandomSampler([1] * 40, 36)},
    ],
)
def test_no_seed_is_left_out_for_good_by_ranks_that_always_break(view, options):
    loaders = [
        loader(view("random"), batch_size=6, rank=r, world_size=2, **options) for r in (0, 1)
    ]
    assert {s for _ in range(14) for each in loaders for s in seeds_of(islice(each, 2))} == set(ALL)


def test_links_and_blocks_keep_their_shares_too(view):
    data, options = view("random"), {"batch_size": 4, "shuffle": True, "world_size": 2}
    links = [LinkNeighborLoader(data, [1], data.test, rank=r, **options) for r in (0, 1)]
    blocks = [BlockLoader(data, [1], data.chosen, rank=r, **options) for r in (0, 1)]
    for loaders, mask, ids in (
        (links, data.test, lambda batch: batch.edge_label_id),
        (blocks, data.chosen, lambda batch: batch[1]),
    ):
        for _ in range(2):
            next(iter(loaders[0]))
        seen = np.concatenate([ids(batch) for each in loaders for batch in each])
        assert sorted(seen) == np.flatnonzero(mask[:]).tolist()


@pytest.mark.parametrize("order", ["on the server", "sampler", "batches"])
@pytest.mark.parametrize("peeks", [[1, 0], [0, 1], [2, 2]])
def test_one_ranks_state_fits_all_after_a_peek(view, order, peeks):
    loaders = ranks(view("random"), ORDERS[order], size=2)
    for each, count in zip(loaders, peeks, strict=True):
        list(islice(each, count))
    before = [list(islice(each, 2)) for each in loaders]
    fresh = [restored(loaders[0], each) for each in ranks(view("random"), ORDERS[order], size=2)]
    next(iter(fresh[1]))
    assert_shared_out([own + list(each) for own, each in zip(before, fresh, strict=True)])


@pytest.mark.parametrize("order", ["on the server", "sampler"])
def test_a_ranks_state_after_an_epoch_stands_at_its_end(view, order):
    saved, fresh = ranks(view("random"), ORDERS[order], size=2)
    fresh.set_epoch(3)
    expected = epoch(fresh)
    saved.set_epoch(2)
    list(saved)
    assert saved.state_dict()["epoch"] == 2
    assert epoch(restored(saved, fresh)) == expected
    restored(saved, fresh).set_epoch(2)
    assert (epoch(fresh), epoch(fresh)) == ([], expected)


OWN = torch.Generator()
GENERATORS = {
    "torch": ({}, torch.manual_seed, lambda count: torch.rand(count).tolist()),
    "numpy": ({"format": "numpy"}, np.random.seed, lambda count: np.random.rand(count).tolist()),
    "own": ({"generator": OWN}, OWN.manual_seed, lambda n: torch.rand(n, generator=OWN).tolist()),
}


def unseeded(view, **options):
    return loader(view("random", "torch"), shuffle=True, batch_size=20, **options)


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("sets_epochs", [False, True])
@pytest.mark.parametrize("dropout", [0, 5])
def test_a_run_does_not_depend_on_the_runs_before_it(view, generator, sets_epochs, dropout):
    options, seed_with, draw = GENERATORS[generator]

    def run(own, seed):
        seed_with(seed)
        seen = []
        for number in range(2):
            if sets_epochs:
                own.set_epoch(number)
            seen.append((epoch(own), draw(dropout)))
        assert seen[0][0] != seen[1][0]
        own.state_dict()
        next(iter(own))
        return seen

    shared = unseeded(view, **options)
    runs = [run(shared, seed) for seed in (0, 1, 1, 0)]
    assert runs[0] == runs[3] != runs[1] == runs[2] == run(unseeded(view, **options), 1)


def test_the_same_seed_with_a_larger_model_is_a_run_of_its_own(view):
    def run(own, weights):
        torch.manual_seed(0)
        torch.rand(weights)
        return epoch(own)

    shared = unseeded(view)
    run(shared, 10)
    assert run(shared, 1000) == run(unseeded(view), 1000)


def test_a_given_seed_and_a_named_epoch_do_not_follow_the_scripts_draws(view):
    given, plain, named = unseeded(view, seed=4), unseeded(view, seed=4), unseeded(view)
    expected, first = [epoch(plain), epoch(plain)], epoch(named)
    for number in range(2):
        torch.rand(3)
        named.set_epoch(0)
        assert (epoch(given), epoch(named)) == (expected[number], first)


@pytest.mark.parametrize("sets_epochs", [False, True])
@pytest.mark.parametrize("dropout", [0, 5])
def test_every_checkpoint_of_a_run_without_a_seed_resumes_it(view, sets_epochs, dropout):
    def train(own, first_epoch):
        """Yields each step's result, and None after each epoch."""
        for number in range(first_epoch, 3):
            if sets_epochs:
                own.set_epoch(number)
            for batch in own:
                yield epoch([batch]), torch.rand(dropout).tolist()
            yield None

    torch.manual_seed(0)
    expected = list(train(unseeded(view), 0))
    torch.manual_seed(0)
    saved, steps, checkpoints = unseeded(view), [], []
    for step in train(saved, 0):
        steps.append(step)
        checkpoints.append((torch.get_rng_state(), json.dumps(saved.state_dict())))
    assert steps == expected
    for done, (generator, text) in enumerate(checkpoints[:-1], 1):
        state, rest = json.loads(text), expected[done:]
        for is_generator_restored in (True, False):
            torch.manual_seed(7)
            fresh = unseeded(view)
            fresh.load_state_dict(state)
            if is_generator_restored:
                torch.set_rng_state(generator)
            resumed = list(train(fresh, state["epoch"]))
            count = len(rest) if sets_epochs or not dropout else rest.index(None)
            assert [s and s[0] for s in resumed[:count]] == [s and s[0] for s in rest[:count]]
            assert resumed == rest or not is_generator_restored


def test_a_state_from_before_the_first_epoch_gives_that_epoch(view):
    saved = unseeded(view)
    assert epoch(restored(saved, unseeded(view))) == epoch(saved)
