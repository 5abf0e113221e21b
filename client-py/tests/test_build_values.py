"""Typed strings, binary ids, NaN and masks, as Parquet, numpy and `hopfeed.build` give them."""

import uuid

import hopfeed
import numpy as np
import pyarrow as pa
import pytest
from format_support import assert_same, build, original_edges, parquet, refusal, served

TABLES = "--edges=edges.parquet --nodes=nodes.parquet"
RING = np.array([[0, 1, 2], [1, 2, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parquet("edges.parquet", {"src": RING[0], "dst": RING[1]})


def with_columns(**columns):
    parquet("nodes.parquet", {"id": [0, 1, 2]} | columns)
    return " ".join([TABLES, *(f"--node-column={name}={name}" for name in columns)])


def test_a_typed_string_stays_the_string_that_it_is():
    columns = {"zip": ["01234", "1234", "NA"], "code": ["1234", None, "01234"]}
    numbers = {"price": ["1.5", "NA", "2"], "day": ["1970-01-01", "1970-01-02", "1970-01-01"]}
    flags = with_columns(**columns, **numbers)
    assert "--dtype" in refusal(flags)
    with served(f"{flags} --fill=zip=-1 --dtype=price=float32 --fill=price=0") as data:
        assert (data.class_names("zip"), data.zip[:].tolist()) == (columns["zip"], [0, 1, 2])
        assert (data.class_names("code"), data.code[:].tolist()) == (["01234", "1234"], [1, -1, 0])
        assert_same(data.price, np.float32([1.5, 0, 2]))
        assert data.day[:].tolist() == [0, 86_400 * 10**9, 0]


def test_a_typed_id_is_never_a_missing_value():
    parquet("edges.parquet", {"src": ["NA", "nan", None], "dst": ["nan", "NA", "NA"]})
    with served("--edges=edges.parquet --drop-unknown") as data:
        assert original_edges(data) == [["NA", "nan"], ["nan", "NA"]]


UUIDS = [uuid.UUID(int=1), uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")]


@pytest.mark.parametrize(
    ("kind", "ids", "spelled"),
    [
        (pa.binary(16), [one.bytes for one in UUIDS], [str(one) for one in UUIDS]),
        (pa.binary(), [one.bytes for one in UUIDS], [str(one) for one in UUIDS]),
        (pa.binary(), [b"\xff", b"ff"], [r"\xff", "ff"]),
        (pa.large_binary(), [b"\xff", rb"\xff"], [r"\xff", r"\x5c786666"]),
        (pa.binary(2), [b"\0\1", "é".encode()], [r"\x0001", "é"]),
    ],
)
def test_binary_ids_are_spelled_as_uuids_or_in_hex(kind, ids, spelled):
    parquet("edges.parquet", {"src": pa.array(ids, kind), "dst": pa.array(ids[::-1], kind)})
    parquet("nodes.parquet", {"id": spelled})
    with served(TABLES) as data:
        assert original_edges(data) == [spelled, spelled[::-1]]


def test_a_null_foreign_key_is_named_with_its_remedy():
    parquet("edges.parquet", {"src": [0, 1, 2], "dst": [None, 2, None]})
    flags = with_columns()
    assert "null" in refusal(flags)
    assert "--drop-unknown" in refusal(flags)
    with served(f"{flags} --drop-unknown") as data:
        assert original_edges(data) == [[1], [2]]


def test_fill_stands_in_for_nan():
    np.save("x.npy", np.float32([[1, np.nan], [np.nan, 2], [3, 4]]))
    flags = with_columns(y=[0, 1, np.nan]) + " --node-column=x=x.npy --split=train=1"
    with served(f"{flags} --fill=x=0 --fill=y=-1 --dtype=y=int64") as data:
        assert_same(data.x, np.float32([[1, 0], [0, 2], [3, 4]]))
        assert_same(data.y, np.int64([0, 1, -1]))
        assert data.train_mask[:].tolist() == [True, True, False]


def test_a_far_date_is_named_as_such():
    assert "1678 to 2261" in refusal(with_columns(until=["2024-01-31", "9999-12-31", None]))
    build(with_columns(until=["2024-01-31", "2261-12-31", "1678-01-01"]))


FOLDS = np.array([[True, False], [False, True], [False, False]])


@pytest.mark.parametrize(
    "masks",
    [
        {"train_mask": FOLDS[:, 0], "val_mask": FOLDS.any(1)},
        {"train_mask": FOLDS, "test_mask": FOLDS[:, 1]},
        {"valid_mask": FOLDS, "test_mask": np.uint8([[0, 1], [0, 1], [1, 1]])},
    ],
)
def test_a_graph_in_memory_may_not_have_overlapping_splits(masks):
    with pytest.raises(hopfeed.BuildError, match="overlap in 1 nodes"):
        hopfeed.build({"edge_index": RING} | masks, "g")


def test_each_fold_is_a_split_of_its_own():
    masks = {"train_mask": FOLDS, "val_mask": FOLDS[:, ::-1], "test_mask": np.uint8([0, 0, 1])}
    hopfeed.build({"edge_index": RING} | masks, "g")
    with hopfeed.serve("g", format="numpy") as data:
        assert_same(data.val_mask, masks["val_mask"])
        assert_same(data.test_mask, np.array([False, False, True]))
