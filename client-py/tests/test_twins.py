"""What holds for an edge type must not be undone through its reverse."""

import numpy as np
import pytest
from hopfeed import LinkNeighborLoader, NeighborLoader
from sampling_support import CITED, CITES, MARKET, RATED, RATES, SELLS, assert_refused, once

pytestmark = [once, pytest.mark.filterwarnings("error::UserWarning")]

AT, TRAIN = MARKET[RATES]["at"], MARKET[RATES]["train"]


def loader(data, links=RATES, **options):
    return LinkNeighborLoader(data, [-1], links, seed=1, **{"batch_size": 120} | options)


def timed(data, time_attr, times=AT):
    options = {"time_strict": True, "reverse_edge_types": {SELLS: None}}
    return loader(data, time_attr=time_attr, edge_label_time=times, **options)


def sees_the_future(batches):
    [batch] = batches
    now = AT[batch["user"].batch[batch[RATED].edge_index[1]]]
    assert len(now)
    return (AT[batch[RATED].e_id] >= now).any()


def test_times_of_one_twin_alone_are_refused(view):
    data = view("market")
    data[RATES].when = AT
    for time_attr in ("when", {RATES: AT}, {RATES: "when", "item": "born"}):
        with pytest.raises(ValueError, match=r"none for its reverse.*rev_rates"):
            timed(data, time_attr)
    options = {"time_attr": "when", "input_time": np.zeros(20)}
    assert_refused(lambda: NeighborLoader(data, [1], "item", **options), ValueError, "reverse")
    assert sees_the_future(timed(data, {"rates": "when", "rev_rates": None}))
    assert not sees_the_future(timed(data, {"rates": "at"}))
    data[RATED].when = AT
    assert not sees_the_future(timed(data, "when"))
    del data[RATED]
    assert list(timed(data, "when"))


@pytest.mark.parametrize("changed", [RATES, RATED])
@pytest.mark.parametrize(
    ("argument", "name"), [("time_attr", "at"), ("edge_mask", "train"), ("weight_attr", "w")]
)
def test_a_column_that_is_reassigned_on_one_twin_is_refused(view, argument, name, changed):
    data = view("market")
    options = {"edge_label_time": AT} if argument == "time_attr" else {}
    options["reverse_edge_types"] = {SELLS: None}
    by_name = loader(data, **{argument: name}, **options)
    by_dict = loader(data, **{argument: {RATES: name, RATED: name}}, **options)
    data[changed][name] = MARKET[RATES][name][::-1]
    for each in (by_name, by_dict):
        assert_refused(each.__iter__, ValueError, f"{argument} is assigned.*assign both")
    data[changed][name] = data[changed]["test" if name == "train" else "stars"]
    assert_refused(by_name.__iter__, ValueError, "assign both")


def test_times_that_are_reassigned_on_both_twins_hold(view):
    data = view("market")
    data[RATES].at = data[RATED].at = AT * 1000
    assert not sees_the_future(timed(data, "at", AT * 1000))


def test_a_new_mask_rules_both_twins_if_it_alone_is_named(view):
    data = view("market")
    data[RATES].train = ~TRAIN
    [batch] = loader(data, edge_mask={RATES: "train"})
    for key in (RATES, RATED):
        assert sorted(batch[key].e_id) == np.flatnonzero(~TRAIN).tolist()
    del data[RATED]
    assert_refused(lambda: loader(data, edge_mask="train"), ValueError, "name just one")


@pytest.mark.parametrize(
    ("options", "left"), [({"exclude": "reverse"}, []), ({"edge_mask": "train"}, [0, 2])]
)
def test_another_type_with_the_same_ends_must_be_settled(view, options, left):
    data = view("cited")
    cause = "needs the reverse of.*cites.*cited_by.*reverse_edge_types"
    assert_refused(lambda: loader(data, CITES, **options), ValueError, cause)
    if "edge_mask" in options:
        assert_refused(lambda: NeighborLoader(data, [1], **options), ValueError, cause)
    [batch] = loader(data, CITES, reverse_edge_types={CITES: CITED}, **options)
    assert sorted(batch[CITED].e_id) == sorted(batch[CITES].e_id) == left
    [batch] = loader(data, CITES, reverse_edge_types={CITES: None}, **options)
    assert sorted(batch[CITED].e_id) == [0, 1, 2]
    del data[CITED]
    loader(data, CITES, **options)


def test_a_likely_reverse_without_times_is_refused(view):
    data, cause = view("market"), "future.*sold_by.*reverse_edge_types"
    options = {"time_attr": "at", "edge_label_time": "at"}
    assert_refused(lambda: loader(data, SELLS, **options), ValueError, cause)
    options = {"time_attr": "at", "input_time": "born"}
    assert_refused(lambda: NeighborLoader(data, [1], "item", **options), ValueError, cause)
    options["time_attr"] = {SELLS: "at", "sold_by": None}
    assert list(NeighborLoader(data, [1], "item", batch_size=20, **options))


def test_the_twin_of_another_type_is_no_reverse(view):
    [batch] = loader(view("rated_and_bought"), edge_mask="train", exclude="reverse")
    assert sorted(batch["rev_buys"].e_id) == [0, 1]
