"""Builds in the current folder, for the tests of input formats."""

import json
from pathlib import Path

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import cli


def parquet(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)


def build(flags):
    """Returns the store's description."""
    done = cli("build", "g", "--overwrite", *flags.split())
    assert done.returncode == 0, done.stderr
    return json.loads(cli("info", "g", "--json").stdout)


def served(flags):
    build(flags)
    return hopfeed.serve("g", format="numpy")


def refusal(flags):
    """Returns the message, without the log above it, which names the files too."""
    before = set(Path().iterdir())
    done = cli("build", "refused", *flags.split())
    assert (done.returncode, "panicked" in done.stderr) == (1, False), done.stderr
    assert set(Path().iterdir()) == before
    return done.stderr[done.stderr.index("error: ") :]


def digests(info):
    owners = info["node_types"] + info["edge_types"]
    parts = owners + [column for owner in owners for column in owner.get("columns", ())]
    return {part["name"]: part["digest"] for part in parts}


def original_edges(data):
    return data.original_ids(data.edge_index[:]).tolist()


def assert_same(column, expected):
    np.testing.assert_array_equal(column[:], expected, strict=True)
