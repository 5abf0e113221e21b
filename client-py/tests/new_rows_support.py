"""Synthetic payments in tables, and later rows for them."""

import shutil
from collections.abc import Mapping

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from support import Server, cli
from transfer_support import bits, unpacked

SPEC = """
[nodes.customer]
file = "customer.parquet"
id = "id"
columns.x = { column = "x", quantize = "int8" }
stypes = { age = "numerical", tags = "multicategorical" }

[nodes.merchant]

[nodes.txn]
file = "txn.parquet"
id = "id"
time = "paid_at"
foreign_keys = { customer = "customer", merchant = "merchant" }
columns.x = "x"
columns.y = { column = "verdict", classes = true }
stypes = { amount = "numerical", channel = "categorical", paid_at = "timestamp" }

[edges."customer/knows/customer"]
file = "knows.parquet"
source = "one"
target = "other"
undirected = true
multigraph = true
time = "since"
columns.w = "w"
"""
COUNTS = {"customer": 30, "txn": 200, "knows": 80}
KNOWS, PAYS = ("customer", "knows", "customer"), ("txn", "f2p_customer", "customer")
START = np.datetime64("2024-01-01", "ns")


def tables(rng, counts, before=None):
    """The rows that follow the first `before` of each table. Times are in no order."""
    first = dict.fromkeys(COUNTS, 0) | (before or {})
    counts = dict.fromkeys(COUNTS, 0) | counts
    is_later = before is not None

    def customers(count):
        known = first["customer"] + counts["customer"]
        # Later rows often name the customers that come with them.
        least = np.where(rng.random(count) < 0.4 * is_later, known - 2, 0)
        return [f"c{number}" for number in rng.integers(least, known)]

    def features(count):
        return pa.FixedSizeListArray.from_arrays(rng.standard_normal(count * 24, np.float32), 24)

    def times(count):
        return START + rng.integers(0, 100, count) * np.timedelta64(1, "D")

    def words(choices, count):
        """Only later rows have the last."""
        return rng.choice(choices[: len(choices) - (not is_later)], count).tolist()

    count = counts["customer"]
    made = {
        "customer": {
            "id": [f"c{first['customer'] + row}" for row in range(count)],
            "x": features(count),
            "age": rng.integers(18, 90, count),
            "tags": [words(["tea", "wool", "oak", "new"], 1 + row % 3) for row in range(count)],
        }
    }
    count = counts["txn"]
    made["txn"] = {
        "id": 7 * (first["txn"] + np.arange(count)) + 1000,
        "customer": customers(count),
        "merchant": words(["m1", "m2", "m3", "m4"], count),
        "paid_at": times(count),
        "x": features(count),
        "verdict": words(["fine", "fraud", "unclear"], count),
        "amount": rng.random(count),
        "channel": words(["web", "shop", "app"], count),
    }
    count = counts["knows"]
    made["knows"] = {
        "one": customers(count),
        "other": customers(count),
        "since": times(count),
        "w": rng.random(count, np.float32),
    }
    return {name: pa.table(columns) for name, columns in made.items() if counts[name]}


def later(seed, **counts):
    return tables(np.random.default_rng(seed), counts, COUNTS)


def build_payments(folder, spec=SPEC):
    for name, table in tables(np.random.default_rng(0), COUNTS).items():
        parquet.write_table(table, folder / f"{name}.parquet")
    (folder / "graph.toml").write_text(spec)
    hopfeed.build(folder / "graph.toml", folder / "payments", partitions=4)
    return folder / "payments"


@pytest.fixture(scope="session")
def payments(tmp_path_factory):
    return build_payments(tmp_path_factory.mktemp("payments"))


@pytest.fixture(scope="session")
def payments_server(payments):
    with Server(payments) as server:
        yield server


def append(store, new):
    files = {name: store.with_name(f"later-{name}.parquet") for name in new}
    for name, table in new.items():
        parquet.write_table(table, files[name])
    done = cli("append", store, *(f"--table={name}={file}" for name, file in files.items()))
    assert done.returncode == 0, done.stderr


def appended(store, new, folder):
    """A copy of the store with these rows."""
    copy = shutil.copytree(store, folder / store.name)
    append(copy, new)
    return copy


def same(found, expected):
    """Of two batches, so that a failure names what differs."""
    found, expected = (dict(_leaves(each)) for each in (found, expected))
    assert found.keys() == expected.keys()
    assert [path for path in found if found[path] != expected[path]] == []


def _leaves(value, path=()):
    value = unpacked(value)
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(each, (*path, key))
    else:
        # The lists of a frame are Arrow's.
        yield path, value.to_pylist() if isinstance(value, pa.Array) else bits(value)


def subgraphs(batch):
    """For each seed of a disjoint batch, its edges as their types, ids and ends."""
    found = [[] for _ in range(batch["txn"].batch_size)]
    for key in batch.edge_types:
        sources, targets = batch[key[0]], batch[key[2]]
        for edge, source, target in zip(batch[key].e_id, *batch[key].edge_index, strict=True):
            found[targets.batch[target]].append(
                (key, edge, sources.n_id[source], targets.n_id[target])
            )
    return list(map(sorted, found))
