"""Building from Parquet as pyarrow writes it: folders of parts, and Arrow's types."""

from datetime import datetime
from decimal import Decimal
from pathlib import Path

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from format_support import assert_same, build, original_edges, parquet, refusal, served

TABLES = "--edges=edges.parquet --nodes=nodes.parquet"
IDS = [30, 10, 20]
EDGES = {"src": [10, 20, 30], "dst": [20, 30, 10]}
X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet("edges.parquet", EDGES)


def with_column(values):
    """Returns the flags that store the values as `v`. Each row is in a row group of its own."""
    parquet("nodes.parquet", {"id": IDS, "cells": values}, row_group_size=1)
    return f"{TABLES} --node-column=v=cells"


@pytest.mark.parametrize("source", ["parts", "parts/", "parts/part.*", "par?s/*.parquet"])
def test_parts_follow_in_natural_order_without_their_markers(source):
    for number in (10, 2, 1):
        parquet(f"parts/part.{number}.parquet", {"src": [number], "dst": [0]})
    parquet("parts/part.3.parquet", pa.table(EDGES).slice(0, 0))
    parquet("parts/_common_metadata", EDGES)
    Path("parts/_SUCCESS").touch()
    Path("parts/.part.1.parquet.crc").write_bytes(b"crc\0")
    with served(f"--edges={source}") as data:
        assert original_edges(data) == [[1, 2, 10], [0, 0, 0]]


@pytest.mark.parametrize("marker", ["_temporary", "_delta_log"])
def test_a_folder_whose_files_are_not_the_table_is_refused(marker):
    parquet("parts/part-0.parquet", EDGES)
    Path("parts", marker).mkdir()
    assert marker in refusal("--edges=parts")


@pytest.mark.parametrize("source", ["parts", "parts/*.parquet"])
def test_finding_no_parts_is_an_error(source):
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    assert "parts" in refusal(f"--edges={source}")


def test_hive_folders_become_text_columns():
    nodes = {"id": IDS, "split": ["train", "test", "val"], "region": ["n/a", "a b", "a b"]}
    pq.write_to_dataset(pa.table(nodes), "nodes", partition_cols=["split", "region"])
    flags = "--edges=edges.parquet --nodes=nodes --split=split --node-column=region=region"
    assert class_names(build(flags), "region") == ["a b", "n/a"]
    with hopfeed.serve("g", format="numpy") as data:
        splits = {
            name: data.original_ids(n[:]).tolist() for name, n in data.get_idx_split().items()
        }
        assert splits == {"train": [30], "valid": [20], "test": [10]}
        assert data.region[data.lookup(IDS)].tolist() == [1, 0, 0]


@pytest.mark.parametrize("ends", ["", "--source-column=src --target-column=dst"])
def test_parts_may_differ_in_column_order_and_integer_width(ends):
    narrow = {"src": [1], "dst": [2], "w": [3]}
    parquet("parts/0.parquet", {name: np.int16(values) for name, values in narrow.items()})
    parquet("parts/1.parquet", {"w": [2**40], "dst": [2**41], "src": np.uint8([4])})
    with served(f"--edges=parts --edge-column=w=w {ends}") as data:
        assert original_edges(data) == [[1, 4], [2, 2**41]]
        assert data.w[:].tolist() == [3, 2**40]


def test_a_part_that_lacks_a_column_is_named():
    parquet("parts/0.parquet", EDGES)
    parquet("parts/1.parquet", {"src": [10], "other": [20]})
    assert "1.parquet" in refusal("--edges=parts")


@pytest.mark.parametrize(
    ("kind", "ids"),
    [
        (pa.int8(), [-128, 127, 0]),
        (pa.int64(), [2**53 + 1, 2**53, -(2**63)]),
        (pa.uint64(), [2**64 - 1, 2**63, 5]),
        (pa.string(), ["007", "7", "é, x"]),
        (pa.large_string(), ["007", "7", "x"]),
        (pa.dictionary(pa.int32(), pa.string()), ["b", "c", "a"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("node_table", [False, True])
def test_ids_are_kept_exactly(kind, ids, node_table):
    ends = [ids, ids[1:] + ids[:1]]
    parquet("edges.parquet", {"a": pa.array(ends[0], kind), "b": pa.array(ends[1], kind)})
    parquet("nodes.parquet", {"id": pa.array(ids, kind)})
    nodes = ids if node_table else sorted(ids)
    with served(TABLES if node_table else "--edges=edges.parquet") as data:
        assert original_edges(data) == ends
        assert data.lookup(nodes).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [
        ("edges", EDGES | {"src": [10.0, 20.0, 30.0]}, "float"),
        ("nodes", {"id": [30.0, 10.0, 20.0]}, "float"),
        ("edges", EDGES | {"dst": [20, 30, None]}, "index 2"),
        ("nodes", {"id": [30, 10, 20, None]}, "index 3"),
        ("nodes", {"id": [30, 10, 20, 10]}, "index 3"),
        ("edges", EDGES | {"dst": [20, 30, 99]}, "index 2"),
    ],
)
def test_bad_ids_are_refused_with_their_place(name, columns, cause):
    parquet("nodes.parquet", {"id": IDS})
    parquet(f"{name}.parquet", columns, row_group_size=2)
    message = refusal(TABLES)
    assert f"{name}.parquet" in message
    assert cause in message.lower()


@pytest.mark.parametrize("kind", [pa.float32(), pa.timestamp("ms")], ids=["float", "timestamp"])
def test_ids_of_another_type_are_refused(kind):
    parquet("edges.parquet", {"first": pa.array([1, 2], kind), "card": [1, 2], "shop": [3, 4]})
    assert "edges.parquet" in refusal("--edges=edges.parquet")


def test_a_row_is_counted_within_its_part():
    parquet("parts/0.parquet", EDGES)
    parquet("parts/1.parquet", EDGES | {"src": [10, None, 30]})
    message = refusal("--edges=parts")
    assert "1.parquet" in message
    assert "index 1" in message


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (pa.list_(pa.float32()), X),
        (pa.large_list(pa.float64()), X.astype(np.float64)),
        (pa.list_(pa.int16(), 4), X.astype(np.int16)),
        (pa.list_(pa.bool_()), X % 3 == 0),
        (pa.list_(pa.float32()), X[:, :1]),
        (pa.list_(pa.list_(pa.float32())), X.reshape(3, 2, 2)),
        (pa.large_list(pa.list_(pa.float32(), 1)), X.reshape(3, 4, 1)),
    ],
)
def test_lists_become_rows_of_their_shape_and_type(kind, expected):
    with served(with_column(pa.array(expected.tolist(), kind))) as data:
        assert_same(data.v, expected)


@pytest.mark.parametrize(
    "cells",
    [
        [[1.0, 2.0], [3.0, 4.0], [5.0]],
        [[1.0, 2.0], [3.0, 4.0], []],
        [[1.0, 2.0], [3.0, 4.0], None],
        [[1.0, 2.0], [3.0, 4.0], [5.0, None]],
        [[[1], [2]], [[3], [4]], [[5, 6], []]],
        [1.0, 2.0, None],
        [True, False, None],
    ],
    ids=str,
)
def test_a_ragged_or_null_row_is_refused_with_its_place(cells):
    message = refusal(with_column(cells))
    assert "nodes.parquet" in message
    assert "index 2" in message


def test_rows_that_are_ragged_but_add_up_are_refused():
    parquet("nodes.parquet", {"id": IDS, "x": [[1, 2], [3], [4, 5, 6]]})
    assert "index 1" in refusal(f"{TABLES} --node-column=x=x")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([None, [1.0, None], [3.0, 4.0]], [[-1, -1], [1, -1], [3, 4]]),
        ([None, 2**53 + 1, None], [-1, 2**53 + 1, -1]),
    ],
)
def test_fill_stands_in_for_nulls(cells, expected):
    with_column(cells)
    Path("graph.toml").write_text("""
        [nodes.node]
        file = "nodes.parquet"
        columns.v = { column = "cells", fill = -1 }
        [edges."node/to/node"]
        file = "edges.parquet"
    """)
    with served("--spec=graph.toml") as data:
        assert data.v[:].tolist() == expected


DAYS = [-1, 0, 19_000]
SECONDS = np.array(DAYS) * 86_400
NANOSECONDS = SECONDS * 10**9
DECIMALS = [Decimal("-1.25"), Decimal("0.10"), Decimal("1234567.89")]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pa.array(DECIMALS, pa.decimal128(12, 2)), np.array(DECIMALS, np.float64)),
        (pa.array(DECIMALS, pa.decimal256(50, 2)), np.array(DECIMALS, np.float64)),
        (pa.array(SECONDS, pa.timestamp("s")), NANOSECONDS),
        (pa.array(SECONDS * 10**3, pa.timestamp("ms", "Asia/Tokyo")), NANOSECONDS),
        (pa.array(SECONDS * 10**6, pa.timestamp("us", "-05:00")), NANOSECONDS),
        (pa.array(NANOSECONDS + 1, pa.timestamp("ns", "UTC")), NANOSECONDS + 1),
        (pa.array(DAYS, pa.date32()), NANOSECONDS),
        (pa.array(SECONDS * 10**3, pa.date64()), NANOSECONDS),
        (pa.array(np.float16([1, 0.1, -2])), np.float16([1, 0.1, -2])),
        (pa.array(np.uint64([2**64 - 1, 0, 1])), np.uint64([2**64 - 1, 0, 1])),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_scalar_types_become_numbers(cells, expected):
    with served(with_column(cells)) as data:
        assert_same(data.v, expected)


def test_timestamps_in_sparks_old_encoding():
    times = pa.array(NANOSECONDS + 1000, pa.timestamp("ns"))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet("edges.parquet", EDGES | {"at": times}, **options)
    with served("--edges=edges.parquet --edge-column=at=at") as data:
        assert_same(data.at, NANOSECONDS + 1000)


@pytest.mark.parametrize("int96", [False, True])
def test_a_time_beyond_the_range_of_nanoseconds_is_refused(int96):
    times = [datetime(2020, 1, 1), datetime(2021, 1, 1), datetime(9999, 12, 31)]
    options = {"use_deprecated_int96_timestamps": int96, "store_schema": False}
    parquet("edges.parquet", EDGES | {"at": times}, **options)
    assert "index 2" in refusal("--edges=edges.parquet --edge-column=at=at")


def test_a_list_of_times_in_sparks_old_encoding_does_not_wrap_around():
    flags = "--edges=edges.parquet --edge-column=at=at"
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    times = [[datetime(1970, 1, 1, second=second)] for second in range(3)]
    parquet("edges.parquet", EDGES | {"at": times}, **options)
    with served(flags) as data:
        assert data.at[:].tolist() == [[0], [10**9], [2 * 10**9]]
    parquet("edges.parquet", EDGES | {"at": [*times[:2], [datetime(9999, 12, 31)]]}, **options)
    assert "index 2" in refusal(flags)


def class_names(info, name):
    [column] = [each for each in info["node_types"][0]["columns"] if each["name"] == name]
    return column["class_names"]


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_words_become_classes_in_sorted_order(kind):
    info = build(with_column(pa.array(["ok", None, "fraud"], kind)))
    assert class_names(info, "v") == ["fraud", "ok"]
    with hopfeed.serve("g", format="numpy") as data:
        assert_same(data.v, np.int64([1, -1, 0]))


def test_several_columns_make_a_row_in_the_order_asked():
    parquet("nodes.parquet", {"id": IDS} | {f"f{at}": X[:, at] for at in range(4)})
    columns = "--node-column=a=f0..f3 --node-column=b=f2,f0 --node-column=c=f1"
    with served(f"{TABLES} {columns}") as data:
        assert_same(data.a, X)
        assert_same(data.b, X[:, [2, 0]])
        assert_same(data.c, X[:, 1])


def test_columns_of_different_types_share_a_row():
    parquet("nodes.parquet", {"id": IDS, "a": [1, 2, 3], "b": [0.5] * 3, "c": [True, False, True]})
    with served(f"{TABLES} --node-column=x=a..c") as data:
        assert data.x[:].tolist() == [[1, 0.5, 1], [2, 0.5, 0], [3, 0.5, 1]]


def test_columns_that_are_not_asked_for_may_hold_anything():
    parquet("edges.parquet", EDGES | {"note": [{"a": b"\xff"}] * 3, "nothing": [None] * 3})
    with served("--edges=edges.parquet") as data:
        assert original_edges(data) == list(EDGES.values())
    assert "note" in refusal("--edges=edges.parquet --edge-column=w=note")


def test_the_index_that_pandas_saves_is_not_mistaken_for_data():
    pandas = pytest.importorskip("pandas", reason="pandas is not installed")
    pandas.DataFrame(EDGES, index=[7, 3, 5]).to_parquet("edges.parquet")
    pandas.DataFrame({"age": [10, 20, 30]}, pandas.Index(IDS, name="id")).to_parquet(
        "nodes.parquet"
    )
    with served(f"{TABLES} --node-column=age=age") as data:
        assert original_edges(data) == list(EDGES.values())
        assert data.age[data.lookup(IDS)].tolist() == [10, 20, 30]
