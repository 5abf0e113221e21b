"""A table of hundreds of columns is read once, sent in few chunks, and kept within limits."""

import json

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from support import Server, cli

NODES, COLUMNS = 500, 512
NAMES = [f"c{index}" for index in range(COLUMNS)]


def values(nodes, index):
    return nodes * COLUMNS + index


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    """The folder of a store that got its columns from shuffled rows, and the log of that."""
    folder, nodes = tmp_path_factory.mktemp("columns"), np.arange(NODES)
    np.save(folder / "edges.npy", np.stack([nodes, np.roll(nodes, 1)]))
    ids = np.random.default_rng(0).permutation(NODES)
    table = {"id": ids} | {name: values(ids, index) for index, name in enumerate(NAMES)}
    pq.write_table(pa.table(table), folder / "nodes.parquet")
    assert cli("build", "g", "--edges=edges.npy", cwd=folder).returncode == 0
    columns = [f"--node-column={name}={name}" for name in NAMES]
    done = cli("add", "g", "--nodes=nodes.parquet", *columns, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "g", done.stderr


@pytest.fixture(scope="module")
def server(added):
    with Server(added[0], "--chunk-bytes=16384") as server:
        yield server


def test_a_table_is_read_once_for_all_its_columns(added):
    [dealing] = (line for line in added[1].splitlines() if "shuffling rows" in line)
    assert f" {NODES} rows" in dealing


def test_a_batch_has_every_column(server):
    loader = hopfeed.NeighborLoader(server.view(), [1], batch_size=NODES, node_columns=NAMES)
    [batch] = loader
    for index, name in enumerate(NAMES):
        np.testing.assert_array_equal(batch[name], values(batch.n_id, index))


def test_chunks_grow_with_the_columns_only_for_a_client_that_asks(server):
    ticket = json.dumps({"sample": {"seeds": {"ids": list(range(100))}, "fanout": [0]}})

    def chunks(*headers):
        options = flight.FlightCallOptions(headers=list(headers))
        with flight.connect(server.uri) as client:
            return sum(1 for _ in client.do_get(flight.Ticket(ticket), options))

    # The rows are 25 times 16 KiB.
    assert chunks() == 26
    assert chunks((b"hopfeed-chunks", b"large")) == 9


def test_an_addition_past_the_limit_of_files_is_refused_beforehand(added, tmp_path):
    inputs, store = added[0].parent, tmp_path / "g"
    # These columns alone would have 60,000 files.
    assert cli("build", store, "--edges=edges.npy", "--partitions=120", cwd=inputs).returncode == 0
    before = sorted(store.iterdir())
    columns = [f"--node-column={name}={name}" for name in NAMES[:500]]
    done = cli("add", store, "--nodes=nodes.parquet", *columns, cwd=inputs)
    assert "would have 60120 files, over the limit of 60000" in done.stderr
    assert done.returncode == 1
    assert sorted(store.iterdir()) == before
