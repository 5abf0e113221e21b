"""Runs `hopfeed append`, on files or on rows that are in memory."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, BuildError
from .._base.places import absolute
from .binary import size_flag
from .build import run, scratch_folder
from .in_memory import as_array


def append(
    path: str | os.PathLike[str],
    tables: Any = None,
    *,
    columns: Mapping[str, Any] | None = None,
    update: bool = False,
    name: str | None = None,
    spec: str | os.PathLike[str] | None = None,
    text_embedder: Any = None,
    memory: int | str | None = None,
) -> int:
    """Adds rows to a store as a new version, and returns that version's number.

    The rows are read as those of the build were. Node numbers, edge ids and class codes stay as
    they are. If any row is refused, nothing changes. A view stays on its version until `refresh`.

    Args:
        path: The store's folder, or an ``s3://``, ``gs://`` or ``az://`` URL.
        tables: The new rows, by node type or edge type. "nodes" and "edges" stand for a graph's
            only type of that kind. Each is an Arrow table or record batch, a data frame, a dict
            of columns, a list of rows as dicts, or one or several paths of files. A frame's index
            is a column if it has a name. Where the nodes' ids are their numbers, a dict may have an
            `edge_index` for "src" and "dst".

            Or a `Data` or a `HeteroData` with only what is new. Its `num_nodes` counts the new
            nodes, and its `edge_index` has the store's node numbers, in which those follow the
            old. Or RelBench's `Database` of the new rows, whose keys go on counting.
        columns: Arrays or files, by a column's name or by "TYPE/NAME", that its table lacks. Their
            rows are in the order of that table's.
        update: Whether a row whose id the store has replaces that node's columns. Where nodes have
            no ids, a column `n_id` names them.
        name: A second append of this name does nothing, and returns the version of the first. So
            a pipeline can retry.
        spec: The spec of the build, for a store that an earlier release built.
        text_embedder: What has embedded the store's text, as for `embed`. Without it, the rows
            need a column "tf.embedding.NAME" for each text that has embeddings.
        memory: As for `build`. The new rows have to fit into it.
    """
    # It imports pyarrow, which most scripts never need.
    from .later_rows import Stored, tables_by_name

    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path is a {type(path).__name__}; the order is append(path, tables)")
    if not (name is None or (isinstance(name, str) and "\0" not in name)):
        raise ArgumentError(f"name is some text, such as the day of the rows, not {name!r}")
    if not (columns is None or isinstance(columns, Mapping)):
        raise ArgumentError("columns is a dict of arrays or files, by a column's name")
    store = absolute(os.path.expanduser(path))
    flags = ["--json", *size_flag("memory", memory), *["--update"] * bool(update)]
    flags += [] if name is None else [f"--name={name}"]
    flags += [] if spec is None else [f"--spec={os.fspath(spec)}"]
    given = tables_by_name({} if tables is None else tables, Stored(store), text_embedder)
    if not (given or columns or spec):
        raise ArgumentError("there are no tables to append; pass them as {NAME: table}")
    with _Files(store) as files:
        for table, rows in given.items():
            flags += [f"--table={table}={each}" for each in files.of_table(table, rows)]
        for column, rows in (columns or {}).items():
            flags.append(f"--column={column}={files.of_column(column, rows)}")
        try:
            return int(json.loads(run(["append", str(store), *flags], files.contents))["version"])
        except BuildError as error:
            raise BuildError(_reworded(str(error))) from None


def _reworded(message: str) -> str:
    """It names each table once, and speaks of arguments where the program speaks of flags."""
    message = re.sub(r"^(the (?:table|column) [^:]*): in the table \S*: ", r"\1: ", message)
    # A data frame's index is something else than a row's position.
    message = re.sub(r"^(the table '[^:]*), index (\d+)", r"\1, row \2 (counted from 0)", message)
    message = message.replace("--update", "update=True").replace("--spec", "spec=")
    message = message.replace("--memory", "memory")
    if re.search(r'no column "tf\.embedding\.', message):
        message += "; pass that column, or for embedded text the store's text_embedder"
    return message


class _Files(ExitStack):
    """Writes what is in memory for the program to read."""

    def __init__(self, store: Path | str) -> None:
        super().__init__()
        self._store, self._folder = store, ""
        # By a file's name, what it holds.
        self.contents: dict[str, str] = {}

    def _new(self, what: str, suffix: str) -> Path:
        if not self._folder:
            if isinstance(self._store, Path) and not self._store.exists():
                raise BuildError(f"{str(self._store)!r} does not exist; build the store first")
            self._folder = self.enter_context(scratch_folder(self._store))
        # No file of the user's has such a name, so messages about those stay as they are.
        file = Path(self._folder, f"hopfeed_rows{len(self.contents)}{suffix}")
        self.contents[file.name] = what
        return file

    def of_table(self, name: str, rows: Any) -> list[str]:
        import pyarrow as pa

        if not isinstance(rows, pa.Table):
            return list(map(os.fspath, rows))
        file = self._new(f"the table {name!r}", ".arrow")
        # A file has one dictionary for each column.
        with pa.ipc.new_file(str(file), rows.schema) as writer:
            writer.write_table(rows.unify_dictionaries(), max_chunksize=1 << 16)
        return [str(file)]

    def of_column(self, name: str, rows: Any) -> str:
        if isinstance(rows, str | os.PathLike):
            return os.fspath(rows)
        what = f"the column {name!r}"
        np.save(file := self._new(what, ".npy"), as_array(what, rows))
        return str(file)
