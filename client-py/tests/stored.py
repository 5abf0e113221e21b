"""Reads a whole store back through stock Flight tickets, whatever its types."""

import json

import numpy as np
import pyarrow.flight as flight
from support import Server, cli

NODES, EDGES = "node", "node/to/node"


def read_store(path):
    """By type: its columns, and `num_nodes` or `edge_index`."""
    done = cli("info", path, "--json")
    assert done.returncode == 0, done.stderr
    info, types = json.loads(done.stdout), {}
    with Server(path) as server, flight.connect(server.uri) as client:

        def read(kind, name, rows):
            request = {"read": {kind: name, "range": {"stop": rows}}}
            table = client.do_get(flight.Ticket(json.dumps(request))).read_all()
            [field] = table.schema
            shape = [rows if size < 0 else size for size in json.loads(field.metadata[b"shape"])]
            values = table[0].combine_chunks().flatten().to_numpy().reshape(shape)
            return values.astype(bool) if field.metadata[b"dtype"] == b"bool" else values

        def columns(kind, owner, rows):
            names = [column["name"] for column in owner.get("columns", ())]
            return {name: read(kind, f"{owner['name']}/{name}", rows) for name in names}

        for nodes in info["node_types"]:
            rows = int(nodes.get("num_nodes", 0))
            types[nodes["name"]] = {"num_nodes": rows} | columns("node_column", nodes, rows)
        for edges in info.get("edge_types", ()):
            rows = int(edges.get("num_edges", 0))
            ends = read("edge_index", edges["name"], rows).astype(np.int64)
            types[edges["name"]] = {"edge_index": ends} | columns("edge_column", edges, rows)
    return types


def assert_store_holds(path, expected):
    """The same types and columns and no others, with the same dtypes, shapes and values."""
    found = read_store(path)
    assert {name: set(found[name]) for name in found} == {
        name: set(expected[name]) for name in expected
    }
    for owner, columns in expected.items():
        for name, value in columns.items():
            ours, theirs = np.asarray(found[owner][name]), np.asarray(value)
            np.testing.assert_array_equal(ours, theirs, f"{owner}/{name}", strict=True)
