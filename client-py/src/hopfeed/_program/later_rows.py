"""Turns what a script appends into tables: a dict of them, PyG's graphs, or RelBench's database."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .._base.arguments import whole_number
from .._base.arrow import arrow_table, by_table_name
from .._base.errors import ArgumentError, NotFoundError
from .._base.formats import to_numpy
from .._base.rows import is_tensor_frame
from .._base.type_keys import STORED_BATCH
from .._transport.description import Info
from .._view.frame import CONSTANT, EMBEDDING, TEXT, TF, embedding_column
from .build import run
from .embedding import embedders_of, parse_embedders
from .relbench_spec import as_text, later_rows
from .relbench_tables import tables_of
from .tensor_frames import frame_table

# An Arrow table, or the paths of its files.
Rows = Any


class Stored:
    """The store's description, which is read only if the rows cannot be converted without it."""

    def __init__(self, store: Path | str) -> None:
        self._store = store

    @cached_property
    def info(self) -> Info:
        info: Info = json.loads(run(["info", str(self._store), "--json"]))
        return info

    def nodes(self, table: str) -> Info | None:
        """None for a table of edges."""
        types = self.info["node_types"]
        only = types[0] if table == "nodes" and len(types) == 1 else None
        return next((each for each in types if each["name"] == table), only)

    def ends(self, table: str) -> list[Info]:
        """The node types that a table of edges may join."""
        keys = (each["name"].split("/") for each in self.info.get("edge_types", ()))
        names = {
            end for key in keys if table in ("edges", key[1], "/".join(key)) for end in key[::2]
        }
        return [each for each in self.info["node_types"] if each["name"] in names]

    def features(self, table: str) -> list[tuple[str, Info]]:
        """Each with its stype."""
        columns = (self.nodes(table) or {}).get("columns", ())
        return [(of["stype"], each) for of in columns for each in of.get("features", ())]

    def names(self, table: str, stype: str) -> list[str]:
        return [each["name"] for own, each in self.features(table) if own == stype]


def tables_by_name(given: Any, stored: Stored, text_embedder: Any) -> dict[str, Rows]:
    if "table_dict" in getattr(given, "__dict__", ()):
        given = _of_database(given, stored)
    elif hasattr(given, "node_items") and hasattr(given, "edge_items"):
        stores = (*given.node_items(), *given.edge_items())
        given = {key: store.to_dict() for key, store in stores if len(store)}
    elif hasattr(given, "node_stores"):
        given = _of_attributes(given.to_dict(), stored)
    elif not isinstance(given, Mapping):
        raise ArgumentError(
            f"tables is a {type(given).__name__}; pass a dict by type, such as {{'edges': table}}"
        )
    elif "edge_index" in given:
        given = _of_attributes(given, stored)
    tables = {name: _rows(name, table, stored) for name, table in by_table_name(given).items()}
    return tables if text_embedder is None else _with_embeddings(tables, stored, text_embedder)


def _rows(name: str, table: Any, stored: Stored) -> Rows:
    paths = table if isinstance(table, list | tuple) else [table]
    if paths and all(isinstance(each, str | os.PathLike) for each in paths):
        return paths
    return arrow_table(_flat(name, table, stored) if isinstance(table, Mapping) else table, name)


def _flat(name: str, attributes: Mapping[Any, Any], stored: Stored) -> dict[Any, Any]:
    """PyG's attributes as columns."""
    columns = dict(attributes)
    if "edge_index" in columns:
        ends = to_numpy(columns.pop("edge_index"))
        if ends.ndim != 2 or len(ends) != 2:
            raise ArgumentError(
                f"edge_index of {name!r} has the shape {list(ends.shape)}, not [2, E]"
            )
        if types := [each["name"] for each in stored.ends(name) if each.get("has_own_ids")]:
            raise ArgumentError(
                f"edge_index has node numbers, and the nodes of {types[0]!r} are appended by their "
                "original ids; pass those as the columns src and dst"
            )
        columns = {"src": ends[0], "dst": ends[1]} | columns
    if np.ndim(count := columns.get("num_nodes", ())) == 0:
        # A table without columns would have no rows.
        columns["num_nodes"] = np.zeros(whole_number("num_nodes", count, 0), np.bool_)
    if "batch" in columns:
        columns.setdefault(STORED_BATCH, columns["batch"])
    if is_tensor_frame(columns.get(TF)):
        columns |= _frame_columns(name, columns.pop(TF), stored)
    return columns


def _frame_columns(name: str, frame: Any, stored: Stored) -> dict[str, Any]:
    for stype, each in stored.features(name):
        categories = each.get("categories", [])
        if stype == TEXT or categories != list(map(str, range(len(categories)))):
            raise ArgumentError(
                f"the store has converted {each['name']!r} of {name!r} itself, and a TensorFrame "
                "has only the result; append the table's own rows"
            )
    table = frame_table(f"the tf of {name!r}", frame)
    arrays = {feature: table.arrays[of["column"]] for feature, of in table.stypes.items()}
    return arrays | table.embeddings


def _of_attributes(attributes: Mapping[str, Any], stored: Stored) -> dict[str, dict[str, Any]]:
    """Counts do not tell whose an attribute is, since few rows may be new. The store does."""
    nodes, edges = stored.info["node_types"], stored.info.get("edge_types", [])
    if not len(nodes) == len(edges) == 1:
        raise ArgumentError("the store has several types; pass a HeteroData, or a dict by type")
    of_edges = {"edge_index", *(each["name"] for each in edges[0].get("columns", ()))}
    of_nodes = {"num_nodes", "n_id", TF, *(each["name"] for each in nodes[0].get("columns", ()))}
    of_nodes |= {"batch"} if STORED_BATCH in of_nodes else set()
    given = {name: value for name, value in attributes.items() if value is not None}
    if unknown := [name for name in given if name not in of_nodes | of_edges]:
        raise NotFoundError(
            f"the store has no column {unknown[0]!r}, and an append adds only rows; leave it out"
        )
    tables = {
        nodes[0]["name"]: {name: given[name] for name in given if name not in of_edges},
        edges[0]["name"]: {name: given[name] for name in given if name in of_edges},
    }
    return {name: columns for name, columns in tables.items() if columns}


def _of_database(database: Any, stored: Stored) -> dict[str, pa.Table]:
    tables = {}
    for table in tables_of(database, False):
        # Text comes last, since its embeddings have its name.
        features = sorted(stored.features(table.name), key=lambda each: each[0] == TEXT)
        stypes = {each["name"]: stype for stype, each in features if each["name"] != CONSTANT}
        tables[table.name] = later_rows(table, stypes)
    return tables


def _with_embeddings(tables: dict[str, Rows], stored: Stored, given: Any) -> dict[str, Rows]:
    types = [each["name"] for each in stored.info["node_types"]]
    texts = [(owner, name) for owner in types for name in stored.names(owner, TEXT)]
    embedders = dict(zip(texts, embedders_of(texts, parse_embedders(given, None)), strict=True))
    for table, rows in tables.items():
        nodes = stored.nodes(table) or {}
        for name in stored.names(table, TEXT):
            embedder, column = embedders[nodes["name"], name], embedding_column(name)
            if not embedder or name not in stored.names(table, EMBEDDING):
                continue
            if not (isinstance(rows, pa.Table) and name in rows.column_names):
                raise ArgumentError(
                    f"text_embedder needs the table {table!r} in memory, with its text in a column "
                    f"{name!r}"
                )
            if column in rows.column_names or not len(rows):
                continue
            [width] = next(each["row_shape"] for each in nodes["columns"] if each["name"] == column)
            cells = [each or "" for each in as_text(rows[name]).to_pylist()]
            step, what = embedder.batch_size, f"{name!r} of {table!r}"
            batches = (cells[start : start + step] for start in range(0, len(cells), step))
            vectors = np.concatenate([embedder.rows(each, what, int(width)) for each in batches])
            rows = tables[table] = rows.append_column(
                column, pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), int(width))
            )
    return tables
