"""Seeded random combinations of loader, sampling mode, transfer options and layout.

To try more, set HOPFEED_COMBINATIONS to a range of seeds, such as 1000:5000.
"""

import os

import hopfeed
import pytest
from combination_batches import flatten
from combination_draws import LOADERS, Case
from combination_graphs import LAYOUTS, OPEN, SIMPLEST, combination_views  # noqa: F401
from combination_refusals import ARGUMENTS, REFUSED, attempt, joined, names_both, refusals_of
from combination_rows import check_rows
from combination_seeds import check_epoch
from combination_verifier import Verifier, in_edges
from sampling_support import once
from transfer_support import bits

pytestmark = once

# A short range that exercises every option.
SEEDS = range(*map(int, os.environ.get("HOPFEED_COMBINATIONS", "500:662").split(":")))
SAMPLING = ["replace", "disjoint", "weight_attr", "edge_mask", "time_attr", "method", "world_size"]
TRANSFER = ["transfer_dtype", "cache", "aggregate", "node_columns", "edge_columns", "edge_ids"]
OF_ORDER = {"shuffle", "sampler", "batch_sampler", "input_weight", "num_samples", "drop_last"}
OF_ORDER |= {"rank", "world_size", "pad"}
OF_SUBGRAPHS, OF_LINKS = ["subgraph_type", "seed_edges"], ["neg_sampling", "exclude"]


def epoch(case, data, options):
    loader = case.make(data, options)
    batches = [flatten(case, batch, options) for batch in loader]
    assert len(batches) == len(loader)
    return batches


def assert_same(batches, others):
    assert [bits(vars(each)) for each in batches] == [bits(vars(each)) for each in others]


def check_ranks(case, data, options, own):
    """Together they visit the epoch, and their full steps are those of a single process."""
    size = case.ranks.get("world_size", 1)
    ranks = [
        own if rank == case.ranks.get("rank", 0) else epoch(case, data, options | {"rank": rank})
        for rank in range(size)
    ]
    check_epoch(case, ranks)
    if size > 1:
        alone = epoch(case, data, options | {"world_size": 1, "rank": 0})
        dealt = [batch for step in zip(*ranks, strict=True) for batch in step]
        # The last step but one may share its seeds too.
        full = max(len(own) - 2, 0) * size
        assert_same(dealt[:full], alone[:full])


def check_sample(case, data, options):
    """It draws for the whole list what an epoch's only batch does, with the seeds in order.

    That epoch's disjoint seeds have to be independent too, which no argument of a loader asks for.
    """
    in_order = {name: each for name, each in options.items() if name not in OF_ORDER}
    whole = case.make(data, in_order | {"batch_size": len(case.listed)})
    whole.set_epoch(0)
    plan = whole._begin_epoch()
    plan.separate_seeds()
    whole._begin_epoch = lambda: plan
    [expected] = (flatten(case, batch, in_order) for batch in whole)
    if case.of_links:
        seeds = [[link[end] for link in case.listed] for end in (0, 1)]
    else:
        seeds = {key: [n for k, n in case.listed if k == key] for key, _ in case.listed}
    times = options.get("edge_label_time" if case.of_links else "input_time")
    if isinstance(times, str):
        times = expected.seeds[case.seed_type]["seed_time"] if case.of_links else None
    sampled = flatten(case, case.make(data, options).sample(seeds, times), in_order)
    for each in (sampled, expected):
        # Other values of the seeds go with their places in the loader's own list.
        each.seeds = {key: values.get("ends") for key, values in each.seeds.items()}
    assert_same([sampled], [expected])


def check_case(case, views):
    simplest, allowed = views[SIMPLEST, case.graph], in_edges(case)
    ordinary_options = case.options | case.ranks
    all_options = ordinary_options | case.transfer
    batches = epoch(case, views[case.layout, case.graph], all_options)
    assert_same(batches, epoch(case, simplest, all_options))
    assert_same(batches, epoch(case, views[OPEN, case.graph], all_options))

    check_sample(case, views[OPEN if case.number % 2 else case.layout, case.graph], all_options)

    options = ordinary_options | {"subgraph_type": "directional"}
    ordinary = directional = epoch(case, simplest, options)
    check_ranks(case, simplest, options, directional)
    if "subgraph_type" in case.options:
        ordinary = epoch(case, simplest, ordinary_options)
    for drawn, plain, batch in zip(directional, ordinary, batches, strict=True):
        verifier = Verifier(case, allowed, drawn, options)
        if plain is not drawn:
            verifier.check_subgraph(plain)
        check_rows(verifier, batch, plain, all_options)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_combination_gives_right_batches_or_is_in_the_table(views, seed):
    case = Case(seed)
    print(case)
    if not (refusals := refusals_of(case)):
        check_case(case, views)
        return
    for layout in (case.layout, OPEN):
        with pytest.raises(hopfeed.Error) as caught:
            case.make(views[layout, case.graph], case.options | case.ranks | case.transfer)
        assert any(names_both(str(caught.value), *pair) for pair in refusals), caught.value


def test_the_seeds_exercise_every_option():
    cases = [Case(seed) for seed in SEEDS]
    run = [case for case in cases if not refusals_of(case)]
    assert len(cases) > len(run) > len(cases) / 2
    assert set().union(*(c.taken for c in run)) == set().union(*(c.offered for c in cases))

    def options_of(cases):
        return {name for case in cases for name in case.options | case.transfer | case.ranks}

    for loader in LOADERS:
        own = (["history"] if "Block" in loader else OF_SUBGRAPHS) + OF_LINKS * ("Link" in loader)
        used = options_of(case for case in run if case.loader == loader)
        assert used >= {*SAMPLING, *TRANSFER, *own}, loader
    for layout in LAYOUTS:
        used = options_of(case for case in run if case.layout == layout)
        assert used >= {*SAMPLING, *TRANSFER, *OF_SUBGRAPHS, *OF_LINKS, "history"}, layout


@pytest.mark.parametrize(("option", "relation", "other"), REFUSED)
def test_a_row_of_the_table_is_refused_by_both_names(views, option, relation, other):
    if relation == "with":
        allowed, refused = [joined(option), joined(other)], joined(option, other)
    else:
        allowed, refused = [joined(option, other)], joined(option)
        # A phrase brings along what it needs.
        if other.strip("`") in refused:
            del refused[other.strip("`")]
    for arguments in allowed:
        attempt(views, SIMPLEST, **arguments)
    with pytest.raises(hopfeed.Error) as caught:
        attempt(views, SIMPLEST, **refused)
    assert names_both(str(caught.value), option, other), caught.value


def test_the_table_has_every_phrase():
    assert {phrase for option, _, other in REFUSED for phrase in (option, other)} == set(ARGUMENTS)
