"""Tables of (entity, time, label) as seeds, and times in seconds."""

import datetime
import json
import pickle
from types import SimpleNamespace

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hetero_support import contents
from hopfeed import ArgumentError, BlockLoader, LinkNeighborLoader, NeighborLoader, TaskTable
from hopfeed._transport.description import agreed
from support import needs_pyg_lib
from task_support import (
    BUYER,
    BUYS,
    CUSTOMERS,
    DAY,
    LABELS,
    NEXT,
    PAID,
    START,
    WHEN,
    WHO,
    build_shop,
    check_past,
    dates,
    entity_rows,
    link_task,
    past,
    pyg_shop,
    seen,
    subgraphs,
)

HALF = np.timedelta64(500, "ms")


def task_of(data, rows=None, **arguments):
    return TaskTable(data, rows or entity_rows(), "customer", **{"id": "customer"} | arguments)


def check_rows(batch):
    seeds = batch["customer"]
    rows = np.asarray(seeds.input_id)
    assert seeds.n_id[: seeds.batch_size].tolist() == WHO[rows].tolist()
    np.testing.assert_array_equal(seeds.y, LABELS[rows], strict=True)
    np.testing.assert_array_equal(seeds.seed_time, WHEN[rows], strict=True)
    check_past(batch, "customer")
    return rows


def written(form, folder):
    table = pa.table(entity_rows())
    if form in ("arrow", "zoned", "text"):
        kind = {"zoned": pa.timestamp("us", "Asia/Tokyo"), "text": pa.string()}.get(form)
        return table.set_column(1, "at", table["at"].cast(kind or pa.timestamp("s")))
    if form == "pandas":
        pytest.importorskip("pandas")
        return table.to_pandas().astype({"customer": "category"}).set_index("at")
    suffix, write = ("csv", pa.csv.write_csv) if "csv" in form else ("parquet", pq.write_table)
    if "folder" not in form:
        write(table, folder / f"task.{suffix}")
        return folder / f"task.{suffix}"
    write(table[:40], folder / f"a.{suffix}")
    write(table[40:], folder / f"b.{suffix}")
    (folder / "_SUCCESS").touch()
    return str(folder)


@pytest.mark.parametrize(
    "form", ["arrow", "zoned", "text", "pandas", "csv", "parquet", "csv folder", "parquet folder"]
)
def test_each_row_is_a_seed_with_its_label_and_its_past(shop, form, tmp_path):
    time = "at" if form == "text" else None
    task = TaskTable(shop, written(form, tmp_path), "customer", id="customer", time=time)
    assert (len(task), task.nodes.tolist(), task.y.tolist()) == (90, WHO.tolist(), LABELS.tolist())
    loader = NeighborLoader(shop, [-1], task, batch_size=32, shuffle=True)
    assert sorted(np.concatenate([check_rows(batch) for batch in loader])) == list(range(90))


def test_labels_follow_their_rows_across_ranks_and_checkpoints(shop):
    def loader(rank, task):
        return NeighborLoader(shop, [-1], task, batch_size=8, shuffle=True, rank=rank, world_size=2)

    task = task_of(shop)
    rows = [check_rows(batch) for rank in (0, 1) for batch in loader(rank, task)]
    assert sorted(np.concatenate(rows)) == list(range(90))

    first, resumed = loader(0, task), pickle.loads(pickle.dumps(loader(1, task)))
    next(iter(first))
    state = json.loads(json.dumps(first.state_dict()))
    resumed.load_state_dict(state)
    assert [check_rows(batch).tolist() for batch in resumed] == [e.tolist() for e in rows[7:]]
    relabelled = task_of(shop, entity_rows() | {"spend": 1 - LABELS})
    with pytest.raises(ArgumentError, match="task labels"):
        loader(0, relabelled).load_state_dict(state)


def test_blocks_have_the_tasks_labels_in_place_of_stored_ones(shop):
    rows = entity_rows() | {"spend": [[each, -each] for each in LABELS]}
    [(_, _, [block])] = BlockLoader(shop, [-1], task_of(shop, rows), batch_size=90)
    frame = block.dstnodes["customer"].data
    assert frame["y"].tolist() == frame["label"].tolist() == rows["spend"]
    assert frame["seed_time"].tolist() == WHEN.tolist()


def test_entities_without_a_key_go_by_row_number(shop):
    task = TaskTable(shop, {"row": [7.0, 3.0], "at": dates(PAID[[7, 3]])}, "txn", id="row")
    [batch] = NeighborLoader(shop, [-1], task, batch_size=2)
    assert batch["customer"].n_id.tolist() == BUYER[[7, 3]].tolist()


def test_a_table_may_lack_labels_or_rows_or_times(shop):
    assert task_of(shop, label=False).y is None
    assert (
        list(
            NeighborLoader(
                shop, [1], TaskTable(shop, pa.table(entity_rows())[:0], "customer", id="customer")
            )
        )
        == []
    )
    timeless = task_of(shop, {"customer": CUSTOMERS[:1]}, time=False)
    [batch] = NeighborLoader(shop, [-1], timeless)
    assert sorted(batch["txn"].n_id) == past(BUYER, 0, np.inf)


@pytest.mark.parametrize(
    ("changed", "arguments", "message"),
    [
        ({"customer": ["nobody"] * 90}, {}, "column 'customer'.*nobody"),
        ({"customer": [None, *CUSTOMERS[WHO[1:]]]}, {}, "lacks 1 of its values"),
        ({"customer": [0.5] * 90}, {}, "does not hold ids"),
        ({"at": np.full(90, "NaT", "M8[s]")}, {}, "lacks 90 of its values"),
        ({"at": WHEN}, {}, "task's time; pass time=NAME, or time=False"),
        ({"at": ["soon"] * 90}, {"time": "at"}, "times are dates or numbers"),
        ({"until": dates(WHEN)}, {}, r"which of \['at', 'until'\]"),
        ({"other": LABELS}, {}, "task's label"),
        ({"spend": LABELS * np.nan}, {}, "lacks 90 of its values"),
        ({"spend": ["much"] * 90}, {}, "number the classes"),
        ({"spend": NEXT}, {}, "unequal length"),
        ({"spend": [[7]] * 90}, {"label": "spend", "target_type": "product"}, "for 'product'"),
        ({"spend": [1]}, {}, "cannot be read"),
        ({}, {"id": None}, "task's id"),
        ({}, {"label": "nope"}, "no single column 'nope'"),
        ({}, {"label": "spend", "target_type": "nope"}, "no node type 'nope'"),
    ],
)
def test_a_bad_table_is_refused(shop, changed, arguments, message):
    with pytest.raises(hopfeed.Error, match=message):
        task_of(shop, entity_rows() | changed, **arguments)


def test_a_task_is_refused_where_it_does_not_fit(shop, data, tmp_path):
    task = task_of(shop)
    with pytest.raises(hopfeed.GraphChangedError, match="other nodes"):
        NeighborLoader(data, [1], task)
    with pytest.raises(ArgumentError, match="leave input_time out"):
        NeighborLoader(shop, [1], task, WHEN)
    with pytest.raises(ArgumentError, match="graph declares none"):
        NeighborLoader(data, [1], TaskTable(data, {"id": [1], "at": dates([START])}, id="id"))
    with pytest.raises(ArgumentError, match="has no links"):
        LinkNeighborLoader(shop, [1], (BUYS, task))
    with pytest.raises(ArgumentError, match="name a type with those ends"):
        LinkNeighborLoader(shop, [1], (BUYS[::-1], link_task(shop)))
    for path in (tmp_path, tmp_path / "absent.csv"):
        with pytest.raises(hopfeed.NotFoundError, match=tmp_path.name):
            task_of(shop, path)


def test_a_link_loader_visits_every_link_of_a_task_at_its_time(shop):
    expected = [(a, b, t) for a, own, t in zip(WHO, NEXT, WHEN, strict=True) for b in own]
    [batch] = LinkNeighborLoader(shop, [1], (BUYS, link_task(shop)), batch_size=999)
    sources, targets = batch[BUYS].edge_label_index
    ends = batch["customer"].n_id[sources], batch["product"].n_id[targets]
    assert list(zip(*ends, batch[BUYS].edge_label_time, strict=True)) == expected


@needs_pyg_lib
def test_relbenchs_tables_and_inputs_give_pygs_batches(shop_server):
    pytest.importorskip("relbench")
    import pandas as pd
    from relbench.base import Table, TaskType
    from relbench.modeling.graph import get_node_train_table_input
    from torch_geometric.loader import NeighborLoader as PygLoader

    def table(ids):
        frame = pd.DataFrame({"at": dates(WHEN).astype("M8[ns]"), "who": ids, "spend": LABELS})
        return Table(frame, {"who": "customer"}, time_col="at")

    task = SimpleNamespace(
        entity_col="who", entity_table="customer", target_col="spend", task_type=TaskType.REGRESSION
    )
    given = get_node_train_table_input(table(WHO), task)
    options = {"input_nodes": given.nodes, "input_time": given.time, "transform": given.transform}
    options |= {"time_attr": "time", "batch_size": 32, "num_workers": 0}
    with shop_server.view(format="pyg") as data:
        by_table = NeighborLoader(
            data, [-1, -1], TaskTable(data, table(CUSTOMERS[WHO])), batch_size=32
        )
        loaders = NeighborLoader(data, [-1, -1], **options), by_table
        for theirs, *ours in zip(PygLoader(pyg_shop(), [-1, -1], **options), *loaders, strict=True):
            for batch in ours:
                assert subgraphs(batch) == subgraphs(theirs)
                for name in ("y", "seed_time", "input_id"):
                    own, expected = batch["customer"][name], theirs["customer"][name]
                    np.testing.assert_array_equal(own.numpy(), expected.numpy(), strict=True)


def at_first_txn(data, time, **options):
    """The batch of the first transaction's buyer."""
    options = {"time_attr": "time"} | options
    [batch] = NeighborLoader(data, [-1], ("customer", BUYER[:1]), time, **options)
    return batch


@pytest.mark.parametrize("halves", [-1, 0, 1])
def test_dates_become_seconds_and_let_no_future_in(shop, halves):
    time, second = dates(PAID[:1]) + halves * HALF, int(PAID[0]) - (halves < 0)
    batch = at_first_txn(shop, time)
    assert batch["customer"].seed_time.tolist() == [second]
    assert seen(batch, 0) == past(BUYER, BUYER[0], second)

    scorer = NeighborLoader(shop, [-1], ("customer", []), [], time_attr="time")
    for given in (time[0], second):
        sampled = scorer.sample(BUYER[0], given)
        assert contents([sampled]) == contents([batch])
        assert sampled["customer"].seed_time.tolist() == [second]
    links = (BUYS, [BUYER[:1], [0]])
    [batch] = LinkNeighborLoader(shop, [-1], links, edge_label_time=time, time_attr="time")
    assert batch[BUYS].edge_label_time.tolist() == [second]
    shop["customer"].asked = time.repeat(30)
    assert at_first_txn(shop, "asked")["customer"].seed_time.tolist() == [second]


def test_a_window_becomes_seconds(shop):
    until = PAID[0] + 10 * DAY
    for window, seconds in [
        (datetime.timedelta(days=10), 10 * DAY),
        (np.timedelta64(10, "D") - HALF, 10 * DAY - 1),
        (10 * DAY, 10 * DAY),
    ]:
        batch = at_first_txn(shop, dates([until]), time_window=window)
        assert seen(batch, 0) == past(BUYER, BUYER[0], until, until - seconds)


def test_assigned_dates_are_rounded_up(shop):
    shop["txn"].time = dates(PAID) + HALF
    for options in ({}, {"time_attr": {"product": "time"}}):
        assert 0 not in seen(at_first_txn(shop, PAID[:1], **options), 0)
        assert 0 in seen(at_first_txn(shop, dates(PAID[:1] + 1), **options), 0)
        with pytest.raises(ArgumentError, match="name as input_time"):
            NeighborLoader(shop, [1], "txn", **{"time_attr": "time"} | options)
    [batch] = NeighborLoader(shop, [1], "txn", "time", time_attr="time", batch_size=300)
    assert batch["txn"].seed_time.tolist() == PAID.tolist()


def test_the_unit_follows_the_store_and_replicas_agree_on_it(shop, tmp_path):
    with hopfeed.open(build_shop(tmp_path, head='time_unit = "ns"\n'), format="numpy") as finer:
        [batch] = NeighborLoader(finer, [-1], task_of(finer), batch_size=90)
        assert batch["customer"].seed_time.tolist() == (WHEN * 10**9).tolist()
    with pytest.raises(ArgumentError, match="seconds"):
        at_first_txn(shop, PAID[:1] * 10**9)

    info = shop._graph.connection.describe("")
    plain = json.loads(json.dumps(info).replace('"is_seconds": true', '"is_seconds": false'))
    with pytest.raises(hopfeed.GraphChangedError, match="the unit of product/time"):
        agreed({"one": info, "other": plain}, {})


def timed_chain(folder, **more):
    graph = {"edge_index": np.array([[1, 2, 3], [0, 0, 0]]), "time": np.array([0, 10, 20, 30])}
    hopfeed.build(graph | more, folder / "g")
    return hopfeed.open(folder / "g", format="numpy")


def test_times_that_are_numbers_are_not_dropped_or_taken_for_labels(tmp_path):
    with timed_chain(tmp_path, y=np.full(4, 7)) as data:
        for table in ({"id": [0], "time": [15]}, {"id": [0], "at": [15], "y": [1]}):
            with pytest.raises(ArgumentError, match="is the task's time"):
                TaskTable(data, table, id="id")
        task = TaskTable(data, {"id": [0], "at": [15], "y": [1]}, id="id", time="at")
        loader = NeighborLoader(data, [9], task, time_attr="time")
        [batch] = loader
        assert (batch.n_id.tolist(), batch.y.tolist()) == ([0, 1], [1])
        assert "y" not in loader.sample([0], time=15)
        for wrapped in (("node", task), {"node": task}):
            with pytest.raises(ArgumentError, match="pass it by itself"):
                NeighborLoader(data, [9], wrapped)


def test_a_saved_index_is_no_label_and_dates_in_text_are_times(tmp_path):
    with timed_chain(tmp_path) as data:
        for index in ("__index_level_0__", "", "Unnamed: 0"):
            assert TaskTable(data, {index: [9], "id": [0]}, time=False).y is None
        table = {"id": [0], "at": ["2023-03-01"], "end": [datetime.date(2023, 12, 1)]}
        with pytest.raises(ArgumentError, match=r"which of \['at', 'end'\] is the task's time"):
            TaskTable(data, table, id="id")
        (tmp_path / "task.csv").write_text("id;at\n0;5\n")
        with pytest.raises(ArgumentError, match="part its cells by commas"):
            TaskTable(data, tmp_path / "task.csv")


def test_links_keep_the_order_of_their_lists(tmp_path):
    with timed_chain(tmp_path) as data:
        table = {"id": [0, 2], "next": [[3, 0, 3, 2], [1]]}
        task = TaskTable(data, table, id="id", time=False, target_type="node")
        links, labels = {("node", "to", "node"): task}, np.array([30, 0, 20, 10])
        [batch] = LinkNeighborLoader(data, [], links, labels, batch_size=4)
        assert (10 * batch.n_id[batch.edge_label_index[1]]).tolist() == batch.edge_label.tolist()


def test_ids_are_not_changed_by_how_they_are_read(tmp_path):
    (tmp_path / "n.csv").write_text("id\n7\n007\n16777216\n")
    (tmp_path / "g.toml").write_text('nodes.n = { file = "n.csv", text_ids = true }')
    (tmp_path / "task.csv").write_text("who\n007\n")
    hopfeed.build(tmp_path / "g.toml", tmp_path / "g")
    with hopfeed.open(tmp_path / "g", format="numpy") as data:
        assert TaskTable(data, tmp_path / "task.csv").nodes.tolist() == [1]
        with pytest.raises(ArgumentError, match="may have been rounded"):
            TaskTable(data, {"who": np.array([16777217], np.float32)})


def test_seeds_that_relbench_has_put_into_1970_are_refused(tmp_path):
    days = np.arange("1950", "2020", dtype="datetime64[Y]").astype("datetime64[s]")
    pq.write_table(pa.table({"at": days, "next": range(70)}), tmp_path / "t.parquet")
    (tmp_path / "g.toml").write_text(
        'nodes.t = { file = "t.parquet", id = false, time = "at", stypes = {}, '
        'foreign_keys.next = "t" }\nnodes.u.count = 1'
    )
    hopfeed.build(tmp_path / "g.toml", tmp_path / "g")
    with hopfeed.open(tmp_path / "g", format="numpy") as data:
        options = {"input_nodes": ("t", [0, 1]), "time_attr": "time", "batch_size": 2}
        for times in ([1, 1], [-473_385, 1_262_304], [20230801] * 2):
            with pytest.raises(ArgumentError, match="within a year"):
                NeighborLoader(data, [1], input_time=times, **options)
        [batch] = NeighborLoader(data, [1], input_time=days[[20, 20]] + 5, **options)
        assert batch["t"].seed_time.tolist() == [5, 5]
