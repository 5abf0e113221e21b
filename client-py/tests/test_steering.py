"""What steers the draws of neighbours: weights, times, LABOR and the kind of subgraph."""

import datetime
import json
import pickle
from itertools import islice

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed import NeighborLoader
from hopfeed._draws.uploads import Uploaded
from hopfeed._transport.connection import Calls
from sampling_support import (
    EDGE,
    EDGES,
    FOLLOWS,
    MARKET,
    NODES,
    RATED,
    RATES,
    SELLS,
    SOLD,
    as_pairs,
    assert_frequencies,
    assert_refused,
    epoch,
    once,
    pairs_of,
    seeds_of,
)
from support import Server, cli, needs_pyg

pytestmark = once


def loader(data, input_nodes=None, fanouts=(3, 2), **options):
    options = {"batch_size": 8, "seed": 1} | options
    return NeighborLoader(data, fanouts, input_nodes, **options)


def edges_by_seed(batch):
    owners = batch.batch[batch.edge_index[1]]
    return [sorted(batch.e_id[owners == seed].tolist()) for seed in range(batch.batch_size)]


@pytest.mark.parametrize("fanout", [-1, 2, 3])
def test_an_edge_of_weight_zero_is_never_drawn(view, fanout):
    [batch] = loader(view("three_in"), [0] * 8, [fanout], weight_attr="w")
    assert batch.e_id.tolist() == [1] * 8


def test_edges_are_drawn_by_their_weights(view):
    options = {"weight_attr": np.array([1, 2, 5]), "batch_size": 4000}
    [batch] = loader(view("three_in"), [0] * 4000, [1], **options)
    assert_frequencies(batch.e_id, [1, 2, 5])


@pytest.mark.parametrize(
    ("argument", "name"), [("weight_attr", "w"), ("time_attr", "born"), ("edge_mask", "train")]
)
def test_a_column_steers_alike_however_it_is_given(view, argument, name):
    data, values = view("random", "torch"), torch.as_tensor((NODES | EDGES)[name])
    data.renamed, data.assigned = data[name], values

    def batches(given):
        return epoch(loader(data, **{argument: given}))

    expected = batches(name)
    assert expected != batches(None)
    for given in (data[name], "renamed", "assigned", values, values.numpy()):
        assert batches(given) == expected


def test_stored_columns_are_pinned_and_never_fetched(sample_server):
    data = sample_server.connect(graph="random", fetch_limit=0)
    options = {"weight_attr": data.w, "time_attr": "at", "input_time": data.born}
    options |= {"edge_mask": data.train, "input_weight": data.fame}
    steered = loader(data, data.chosen, node_columns=[], edge_columns=[], **options)
    assert list(steered)
    pinned = {name.rpartition("/")[2] for name in steered.state_dict()["digests"]}
    assert pinned == {"node", "w", "at", "born", "train", "fame", "chosen"}


def test_assigned_values_are_taken_up_each_epoch_and_sent_only_when_new(view, monkeypatch):
    data, actions = view("three_in"), []
    upload, prepare = Uploaded.upload, Calls.prepare

    def recorded_upload(self, name):
        # With a name, it is only held ready for a replica that lacks it.
        actions.extend([] if name else ["supply"])
        return upload(self, name)

    monkeypatch.setattr(Uploaded, "upload", recorded_upload)
    monkeypatch.setattr(Calls, "prepare", lambda *a: actions.append("prepare") or prepare(*a))
    data.own = np.array([1.0, 0, 0])
    steered = loader(data, [0] * 9, [1], weight_attr="own", batch_size=1, prefetch=0)
    assert {batch.e_id[0] for batch in steered} == {0}
    batches = iter(steered)
    next(batches)
    data.own[:] = [0, 0, 1]
    assert {batch.e_id[0] for batch in batches} == {0}
    assert actions == ["supply", "prepare"]
    assert {batch.e_id[0] for batch in steered} == {2}
    assert actions == ["supply", "prepare"] * 2


def test_supplied_columns_survive_a_restart_and_pickling(sample_stores):
    def links(data):
        options = {"weight_attr": EDGES["w"], "batch_size": 16, "shuffle": True, "seed": 1}
        return hopfeed.LinkNeighborLoader(data, [2], EDGES["train"], **options)

    with Server(sample_stores["random"]) as first:
        expected = epoch(links(first.connect()))
        running = links(first.connect())
        pickled = pickle.dumps(running)
    with Server(sample_stores["random"], port=first.port):
        assert epoch(running) == expected
    with Server(sample_stores["random"], port=first.port):
        assert epoch(pickle.loads(pickled)) == expected


def test_too_large_a_column_points_to_the_store(view, monkeypatch):
    monkeypatch.setattr(hopfeed._draws.uploads, "MOST_BYTES", 799)
    with pytest.raises(hopfeed.LimitError, match=r"weight_attr is 800 bytes.*hopfeed add"):
        loader(view("random"), weight_attr=EDGES["w"])


def test_each_seed_sees_the_edges_up_to_its_own_time(view):
    [batch] = loader(view("two_in"), [0, 0], [-1], time_attr="at", input_time=[5, 10])
    assert edges_by_seed(batch) == [[0], [0, 1]]
    assert (batch.n_id.tolist(), batch.batch.tolist()) == ([0, 0, 1, 1, 2], [0, 1, 0, 1, 1])
    assert (batch.seed_time.tolist(), batch.batch.dtype) == ([5, 10], np.int64)


@pytest.mark.parametrize(
    ("name", "times"), [("late", [2**62, 2**62 + 1, 2**62 + 2]), ("f", [0.1 - 1e-16, 0.1, 0.2])]
)
def test_times_keep_their_precision(view, name, times):
    [batch] = loader(view("two_in"), [0] * 3, [-1], time_attr=name, input_time=times)
    assert edges_by_seed(batch) == [[], [0], [0, 1]]


@pytest.mark.parametrize("graph", ["random", "by_time"])
@pytest.mark.parametrize("time_attr", ["at", "born"])
@pytest.mark.parametrize(("strict", "window"), [(False, None), (True, None), (False, 150)])
def test_the_bounds_and_the_latest_edges(view, graph, time_attr, strict, window):
    sources, targets = EDGES["edge_index"]
    when = EDGES["at"] if time_attr == "at" else NODES["born"][sources]
    if (graph, time_attr) == ("by_time", "born"):
        time_attr = {"node": "born", EDGE: None}
    # Each seed is at the time of one of its edges, so that the bound matters.
    options = {"time_attr": time_attr, "input_time": when, "batch_size": 200}
    options |= {"time_strict": strict, "time_window": window}
    [full] = loader(view(graph), targets, [-1], **options)
    [last] = loader(view(graph), targets, [2], temporal_strategy="last", **options)
    for seed, now, all_, latest in zip(
        targets, when, *map(edges_by_seed, (full, last)), strict=True
    ):
        eligible = (targets == seed) & (when <= now - strict) & (when >= now - (window or 600))
        assert all_ == np.flatnonzero(eligible).tolist()
        assert latest == sorted(sorted(all_, key=when.__getitem__)[-2:])


def test_seed_times_may_be_a_tensor_a_column_or_the_seeds_own(view):
    data, mask = view("random"), NODES["chosen"]
    data.assigned = NODES["born"]

    def batches(seeds, input_time, without=()):
        options = {"time_attr": "born", "input_time": input_time, "shuffle": True}
        return epoch(loader(data, seeds, **options), without)

    expected = batches(mask, NODES["born"][mask])
    for seeds in (mask, data.chosen):
        for input_time in (NODES["born"][mask], data.born, "born", "assigned"):
            assert batches(seeds, input_time) == expected
        assert batches(seeds, None) == batches(mask, "born", without=["seed_time"])


def test_dates_and_durations(tmp_path):
    rows = ["source,target,at", "1,0,2024-01-01T00:00:00Z", "2,0,2024-01-03T00:00:00Z"]
    rows.append("3,1,2024-01-03T00:00:00Z")
    (tmp_path / "e.csv").write_text("\n".join(rows))
    assert cli("build", "g", "--edges=e.csv", "--edge-time=at", cwd=tmp_path).returncode == 0
    days = np.array(["2023-12-31", "2024-01-01", "2024-01-03"], "datetime64[D]")
    with hopfeed.serve(tmp_path / "g", format="numpy") as data:
        data.own = days[[1, 2, 2]]

        def drawn(times, time_attr="at", **options):
            [batch] = loader(data, [0] * 3, [-1], time_attr=time_attr, input_time=times, **options)
            assert np.array_equal(batch.seed_time.view("datetime64[ns]"), days)
            return edges_by_seed(batch)

        assert drawn(days) == drawn(days.tolist()) == drawn(days, "own") == [[], [0], [0, 1]]
        assert drawn(days, time_window=np.timedelta64(48, "h")) == [[], [0], [0, 1]]
        assert drawn(days, time_window=datetime.timedelta(hours=47)) == [[], [0], [1]]
        for wrong in ("NaT", "9999-01-01"):
            with pytest.raises(hopfeed.ArgumentError, match="input_time holds NaT, or"):
                drawn(np.array([wrong] * 3, "datetime64[D]"))


def test_an_edge_type_has_its_own_time_or_else_its_sources(view):
    data = view("market")
    data[RATES].when, data["item"].when = data[RATES].at, data["item"].born
    options = {"time_attr": {RATES: "when", RATED: None, "item": "when"}, "batch_size": 20}
    [batch] = loader(data, "item", [-1, -1], **options)
    now = MARKET["item"]["born"]
    assert (batch[RATES].at <= now[batch["item"].batch[batch[RATES].edge_index[1]]]).all()
    assert (batch["item"].born <= now[batch["item"].batch]).all()
    assert batch[RATED].e_id.size
    assert (batch[RATED].at > now[batch["user"].batch[batch[RATED].edge_index[1]]]).any()
    assert batch[SELLS].num_sampled_edges[0] == 40


def test_one_types_times_are_refused_where_others_have_times_too(view):
    data = view("market")
    options = {"time_attr": data[RATES].at, "input_time": np.zeros(20)}
    assert_refused(lambda: loader(data, "item", **options), ValueError, "time_attr.*rev_rates")


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float16, torch.bfloat16])
def test_assigned_weights_may_have_any_type(view, dtype):
    [batch] = loader(view("three_in"), [0], [-1], weight_attr=torch.tensor([1, 0, 1], dtype=dtype))
    assert batch.e_id.tolist() == [0, 2]


def test_a_weight_name_applies_to_every_type_that_has_it(view):
    data = view("market")
    [batch] = loader(data, "item", [-1, -1], weight_attr="stars", batch_size=20)
    assert all(batch[key].stars.min() == 1 for key in (RATES, RATED, FOLLOWS, SELLS))
    assert batch[SOLD].e_id.size
    [batch] = loader(data, "item", [-1, -1], weight_attr=data[RATES].stars, batch_size=20)
    assert (batch[RATES].stars.min(), batch[SELLS].stars.min()) == (1, 0)


@pytest.mark.parametrize("layer_dependency", [False, True])
def test_labor_reaches_fewer_nodes_and_has_a_weight_for_each_edge(view, layer_dependency):
    data, options = view("random"), {"method": "labor", "layer_dependency": layer_dependency}
    seeds = np.tile(np.arange(40), 10)
    ours, plain = list(loader(data, seeds, [2, 2], **options)), loader(data, seeds, [2, 2])
    assert sum(len(b.n_id) for b in ours) < sum(len(b.n_id) for b in plain)
    assert all(np.array_equal(b.labor_weight, np.ones(len(b.e_id), np.float32)) for b in ours)
    batch = next(iter(loader(view("market"), "item", **options)))
    assert all(len(batch[k].labor_weight) == len(batch[k].e_id) for k in batch.edge_types)


@needs_pyg
@pytest.mark.parametrize("options", [{"subgraph_type": "induced"}, {"directed": False}])
def test_an_induced_batch_is_pygs_subgraph(view, options):
    from torch_geometric.utils import subgraph

    edge_index = torch.as_tensor(EDGES["edge_index"])
    for batch in loader(view("random", "pyg"), fanouts=[1, 1], **options):
        ends, ids = subgraph(batch.n_id, edge_index, torch.arange(200), relabel_nodes=True)
        assert dict(zip(batch.e_id.tolist(), as_pairs(batch.edge_index), strict=True)) == dict(
            zip(ids.tolist(), as_pairs(ends), strict=True)
        )
        assert (len(ids), "num_sampled_edges" in batch) == (len(batch.e_id), False)
        assert np.array_equal(batch.w, EDGES["w"][batch.e_id])


def test_a_hidden_type_adds_nothing_to_an_induced_batch(view):
    data = view("market")
    del data[FOLLOWS]
    induced = loader(data, "user", subgraph_type="induced")
    edges = sum(batch.num_edges for batch in induced)
    assert induced.stats.edges == edges > 0


def test_bidirectional_batches_mirror_into_the_reverse_types(view):
    data = view("market")
    for batch in loader(data, "item", subgraph_type="bidirectional"):
        for one, other in [(RATES, RATED), (SELLS, SOLD), (FOLLOWS, FOLLOWS)]:
            assert set(pairs_of(batch, one)) == {pair[::-1] for pair in pairs_of(batch, other)}
        for key in (RATES, SELLS, SOLD):
            assert pairs_of(batch, key) == as_pairs(MARKET[key]["edge_index"][:, batch[key].e_id])
    del data[SOLD]
    options = {"subgraph_type": "bidirectional"}
    assert_refused(lambda: loader(data, "item", **options), ValueError, "sells.*no reverse")
    assert list(loader(data, "item", reverse_edge_types={SELLS: None}, **options))


def test_seeds_of_several_types_share_batches(view):
    data, seen = view("market"), {"user": [], "item": []}
    seeds = {"item": [3, 3, 7], "user": data["user"].chosen}
    listed = np.array([3, 3, 7, *np.flatnonzero(MARKET["user"]["chosen"])])
    times = np.arange(len(listed)) * 30
    options = {"time_attr": {RATES: "at"}, "input_time": times}
    for batch in loader(data, seeds, shuffle=True, batch_size=4, **options):
        now = np.concatenate([batch["user"].seed_time, batch["item"].seed_time])
        assert (batch[RATES].at <= now[batch["item"].batch[batch[RATES].edge_index[1]]]).all()
        for key in seen:
            assert np.array_equal(batch[key].seed_time, times[batch[key].input_id])
            assert seeds_of([batch[key]]) == listed[batch[key].input_id].tolist()
            seen[key] += batch[key].input_id.tolist()
    assert (sorted(seen["item"]), sorted(seen["user"])) == ([0, 1, 2], [*range(3, len(listed))])


def test_input_id_may_be_given(view):
    data = view("random")
    names = np.flatnonzero(NODES["chosen"]) + 100
    for batch in loader(data, data.chosen, input_id=names, shuffle=True):
        assert np.array_equal(batch.input_id, batch.n_id[: batch.batch_size] + 100)


TIMED = {"time_attr": "born"}


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"weight_attr": "w"}, {"weight_attr": None}),
        ({"weight_attr": EDGES["w"]}, {"weight_attr": EDGES["w"] + 1}),
        ({"edge_mask": "train"}, {"edge_mask": "test"}),
        ({"edge_mask": "train"}, {"mask_reverses": False}),
        (TIMED | {"input_time": np.arange(40) * 15}, {"input_time": np.arange(40)}),
        (TIMED, {"temporal_strategy": "last"}),
        (TIMED | {"time_window": 300}, {"time_window": 301}),
        (TIMED, {"time_strict": True}),
        ({"disjoint": True}, {"disjoint": False}),
        ({"subgraph_type": "induced"}, {"subgraph_type": "bidirectional"}),
        ({"method": "labor"}, {"layer_dependency": True}),
        ({"input_weight": "fame"}, {"num_samples": 41}),
    ],
)
def test_a_state_resumes_and_is_refused_for_other_settings(view, saved, other):
    data, saved = view("random"), saved | {"shuffle": True}
    stopped, resumed = loader(data, **saved), loader(data, **saved, seed=None)
    list(islice(stopped, 2))
    state = json.loads(json.dumps(stopped.state_dict()))
    resumed.load_state_dict(state)
    assert epoch(resumed) == epoch(loader(data, **saved))[2:]
    with pytest.raises(hopfeed.ArgumentError, match=next(iter(other))):
        loader(data, **saved | other).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ("weight_attr='nope'", KeyError, "weight_attr names 'nope'.*'stars'"),
        ("weight_attr='fame'", KeyError, "weight_attr"),
        ("weight_attr=data.fame", ValueError, "weight_attr is a column of 'node'"),
        ("weight_attr=data.edge_index", ValueError, "weight_attr.*one value"),
        ("weight_attr=np.ones(3)", ValueError, "weight_attr has 3 rows; give 200"),
        ("weight_attr=np.ones((200, 2))", ValueError, "weight_attr.*shape"),
        ("weight_attr=-np.arange(200)", ValueError, "weight_attr is -1 in row 1"),
        ("weight_attr=np.full(200, np.nan)", ValueError, "weight_attr is nan"),
        ("weight_attr={'nope': 'w'}", ValueError, "in weight_attr"),
        ("weight_attr={}", ValueError, "weight_attr gives no type"),
        ("edge_mask={}", ValueError, "edge_mask gives no type"),
        ("time_attr={}, input_time='born'", ValueError, "time_attr gives no type"),
        ("edge_mask='stars'", ValueError, r"edge_mask is int64.*\.bool\(\), or store it"),
        ("edge_mask='w'", ValueError, "edge_mask is float32"),
        ("edge_mask=np.ones(200, int)", ValueError, r"edge_mask.*\.bool\(\)"),
        ("mask_reverses=True", ValueError, "mask_reverses needs edge_mask"),
        ("time_attr='at'", ValueError, "time_attr needs input_time"),
        ("time_attr='x'", ValueError, "time_attr.*one value"),
        ("time_attr='chosen'", ValueError, "time_attr is boolean"),
        ("input_time=np.arange(40)", ValueError, "input_time needs time_attr"),
        ("time_attr='at', input_time=[1, 2]", ValueError, "input_time.*each of the 40"),
        ("time_attr='at', input_time=data.at", ValueError, "input_time.*each of the 40"),
        ("time_attr='at', input_time=np.full(40, np.nan)", ValueError, "input_time holds NaN"),
        ("time_attr='at', input_time=np.zeros(40, 'M8[s]')", ValueError, "input_time.*calendar"),
        ("time_attr='at', input_time=data.born, input_nodes=[2] * 40", ValueError, "equally many"),
        ("time_attr='born', time_window=-1", ValueError, "time_window"),
        (
            "time_attr='born', time_window=datetime.timedelta(1)",
            ValueError,
            "time_window.*calendar",
        ),
        ("time_attr='born', temporal_strategy='first'", ValueError, "temporal_strategy is one of"),
        ("temporal_strategy='last'", ValueError, "temporal_strategy needs time_attr"),
        ("time_window=3", ValueError, "time_window needs"),
        ("time_strict=True", ValueError, "time_strict needs"),
        ("subgraph_type='both'", ValueError, "subgraph_type is one of"),
        ("subgraph_type='bidirectional', directed=False", ValueError, "directed"),
        ("method='ladies'", ValueError, "method is one of"),
        ("layer_dependency=True", ValueError, "layer_dependency needs"),
        ("method='labor', replace=True", ValueError, "labor.*replace"),
        ("method='labor', disjoint=True", ValueError, "labor.*disjoint"),
        ("method='labor', time_attr='born'", ValueError, "labor.*time_attr"),
        ("input_id=[1]", ValueError, "input_id"),
        ("reverse_edge_types=[EDGE]", ValueError, "reverse_edge_types is a dict"),
    ],
)
def test_bad_arguments_fail_when_the_loader_is_made(view, options, error, cause):
    data = view("random")
    options = eval(f"dict({options})", globals() | {"data": data, "EDGE": EDGE})
    assert_refused(lambda: loader(data, **options), error, cause)


def test_bad_stored_weights_fail_when_the_loader_is_made(view):
    assert_refused(
        lambda: loader(view("three_in"), weight_attr="bad"), ValueError, "in weight_attr.*bad"
    )


def test_making_a_loader_leaves_torchs_generator_alone(view):
    before = torch.get_rng_state()
    loader(view("random", "torch"), weight_attr="w", shuffle=True, seed=None)
    assert torch.equal(before, torch.get_rng_state())
