"""Every declared time applies, and all times of a request have one unit."""

import datetime

import hopfeed
import numpy as np
import pyarrow as pa
import pytest
from hopfeed import LinkNeighborLoader, NeighborLoader
from leak_support import get
from sampling_support import assert_refused, once
from support import Server

pytestmark = once

PAYS, WRITES = ("payment", "by", "user"), ("review", "by", "user")
DAYS = np.array(["2024-01-01", "2024-01-10", "2024-01-20"], "datetime64[D]")
NOW, WEEK = np.array(["2024-01-15"], "datetime64[ns]"), np.timedelta64(7, "D")
SPEC = """
[nodes.user]
count = 1
[nodes.payment]
file = "t.csv"
id = "id"
time = "paid_at"
columns.seconds = "seconds"
columns.nanoseconds = "nanoseconds"
[nodes.review]
file = "t.csv"
id = "id"
time = "written_at"
[edges."payment/by/user"]
file = "t.csv"
source = "id"
target = "user"
columns.at = "paid_at"
columns.rating = "id"
[edges."review/by/user"]
file = "t.csv"
source = "id"
target = "user"
"""


def in_unit(dates, unit):
    return dates.astype(f"datetime64[{unit}]").astype(np.int64)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("times")
    rows = [
        f"{index},0,{day}T00:00:00Z,{day}T00:00:00Z,{in_unit(day, 's')},{in_unit(day, 'ns')}\n"
        for index, day in enumerate(DAYS)
    ]
    (folder / "t.csv").write_text(
        "id,user,paid_at,written_at,seconds,nanoseconds\n" + "".join(rows)
    )
    (folder / "shop.toml").write_text(SPEC)
    hopfeed.build(folder / "shop.toml", folder / "shop")
    graph = {"edge_index": np.array([[1, 2, 3], [0, 0, 0]]), "num_nodes": 4}
    hopfeed.build(graph | {"t": np.array([3, 5, 5]), "rating": np.ones(3)}, folder / "plain")
    with Server(folder / "shop", folder / "plain") as server:
        yield server


def seen(data, time_attr="paid_at", input_time=NOW, **options):
    [batch] = NeighborLoader(data, [-1], "user", input_time, time_attr=time_attr, **options)
    return [sorted(batch[key].n_id) for key in ("payment", "review")]


def test_every_declared_time_applies_unless_a_dict_gives_its_type_none(server):
    data = server.view(graph="shop")
    for time_attr in (
        "paid_at",
        "written_at",
        "at",
        {"payment": "paid_at"},
        data["review"].written_at,
    ):
        assert seen(data, time_attr) == [[0, 1], [0, 1]]
    for time_attr in ({"payment": "paid_at", "review": None}, {"review": None}):
        assert seen(data, time_attr) == [[0, 1], [0, 1, 2]]
    assert seen(data, time_window=WEEK) == [[1], [1]]


def test_a_declared_time_follows_the_view(server):
    data = server.view(graph="shop")
    data["review"].written_at = DAYS[::-1]
    assert seen(data) == [[0, 1], [1, 2]]
    del data["review"].written_at
    assert seen(data) == [[0, 1], [0, 1]]


def test_a_ticket_with_seed_times_needs_no_edge_rules(server):
    seeds = {"node_type": "user", "ids": [0], "times": [str(in_unit(NOW, "ns")[0])]}
    batch = get(server, "shop", seeds=seeds, fanout=[-1], time={})
    assert sorted(batch["payment/n_id"]) == sorted(batch["review/n_id"]) == [0, 1]
    batch = get(server, "shop", seeds=seeds, fanout=[-1], time={"columns": {"review": ""}})
    assert sorted(batch["review/n_id"]) == [0, 1, 2]
    with pytest.raises(pa.ArrowInvalid, match="declares no times"):
        get(server, "plain", seeds={"ids": [0], "times": ["4"]}, fanout=[-1], time={})


@pytest.mark.parametrize("unit", ["D", "s", "ms", "us"])
def test_numbers_in_another_unit_than_the_timestamps_are_refused(server, unit):
    data, window = server.view(graph="shop"), int(WEEK / np.timedelta64(1, unit))
    times, cause = in_unit(NOW, unit), "unit is nanoseconds"
    assert_refused(lambda: seen(data, input_time=times), ValueError, f"{cause}.*seed's time")
    assert_refused(lambda: seen(data, time_window=window), ValueError, f"{cause}.*window")
    data["user"].now, data["review"].own = times, in_unit(DAYS, unit)
    assert_refused(lambda: seen(data, input_time="now"), ValueError, f"input_time.*{cause}")
    now = in_unit(NOW, "ns")
    assert_refused(lambda: seen(data, "own", now), ValueError, f"time_attr.*{cause}")
    for seed_time, time in ((times, {}), (now, {"window": str(window)})):
        seeds = {"node_type": "user", "ids": [0], "times": [str(seed_time[0])]}
        with pytest.raises(pa.ArrowInvalid, match=cause):
            get(server, "shop", seeds=seeds, fanout=[-1], time=time)


def test_stored_and_assigned_columns_of_different_units_are_refused(server):
    data = server.view(graph="shop")
    assert_refused(lambda: seen(data, "seconds", in_unit(NOW, "ns")), ValueError, "has times such")
    data["review"].written_at = in_unit(DAYS, "s")
    assert_refused(lambda: seen(data), ValueError, "the column 'written_at', .*has times such")
    data = server.view(graph="plain")
    data.day = DAYS
    options = {"time_attr": "day", "input_time": in_unit(NOW, "s")}
    assert_refused(lambda: NeighborLoader(data, [1], [0], **options), ValueError, "nanoseconds")


def test_numbers_that_can_be_nanoseconds_are_taken(server):
    data, now = server.view(graph="shop"), in_unit(NOW, "ns")
    assert seen(data, input_time=now) == seen(data, "nanoseconds", now) == [[0, 1], [0, 1]]
    assert seen(data, input_time=[0]) == [[], []]
    assert seen(data, input_time=np.array(["1970-01-02"], "datetime64[D]")) == [[], []]
    assert seen(data, input_time=now, time_window=7 * 86400 * 10**9) == [[1], [1]]
    for window in (0, 3600 * 10**9, 3600 * 10**9 - 1, datetime.timedelta(microseconds=5)):
        assert seen(data, input_time=DAYS[1:2], time_window=window) == [[1], [1]]


def test_a_links_time_is_strict_if_it_is_given_by_name(server):
    data = server.view(graph="plain")

    def edges(times, **options):
        options |= {"edge_label": "rating", "edge_label_time": times, "time_attr": "t"}
        return [sorted(batch.e_id) for batch in LinkNeighborLoader(data, [-1], **options)]

    assert edges("t") == edges([3, 5, 5], time_strict=True) == [[], [0], [0]]
    assert edges(data.t, edge_label_index=[False, True, True]) == [[0], [0]]
    as_in_pyg = [[0], [0, 1, 2], [0, 1, 2]]
    assert edges("t", time_strict=False) == edges([3, 5, 5]) == edges(data.t) == as_in_pyg
