"""Reads a task's table into Arrow, and its columns into arrays."""

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._base.errors import ArgumentError, NotFoundError
from .._view.graph import GraphType
from .._view.type_storage import look_up

_SAVED_INDEX = ("__index_level_", "Unnamed: ")


def read_table(given: Any, id_columns: list[str]) -> Any:
    """A CSV file's `id_columns` stay text, so that an id such as 007 keeps its zeros."""
    try:
        if isinstance(given, str | os.PathLike):
            return _read_files(os.fspath(given), id_columns)
        if hasattr(given, "iloc"):
            # An index that has a name may hold the ids or the times.
            return pa.Table.from_pandas(given, preserve_index=any(given.index.names))
        return pa.table(given)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ArgumentError(f"the task's table cannot be read: {error}") from None


def with_ids_as_text(given: Any, table: Any, id_columns: list[str]) -> Any:
    """`table` was read from `given`, which is read again if that may have changed an id."""
    is_csv = isinstance(given, str | os.PathLike) and _are_csv(_files(os.fspath(given)))
    kinds = [field.type for field in table.schema if field.name in id_columns]
    return read_table(given, id_columns) if is_csv and set(kinds) != {pa.string()} else table


def _files(path: str) -> list[Path]:
    root = Path(path).absolute()
    if not root.exists():
        # A URL may hold a secret, so it is not repeated.
        raise NotFoundError(
            "a task's table is no URL; read it with pyarrow, and pass the result"
            if "://" in path
            else f"the task's table {path!r} does not exist"
        )
    files = [root]
    if root.is_dir():
        # As in Arrow's own reader, names such as _SUCCESS are no parts.
        inside = (each.relative_to(root) for each in sorted(root.rglob("*")) if each.is_file())
        files = [root / each for each in inside if not any(p[0] in "._" for p in each.parts)]
    if not files:
        raise NotFoundError(f"the task's folder {path!r} has no files")
    return files


def _are_csv(files: list[Path]) -> bool:
    return all(".csv" in each.suffixes for each in files)


def _read_files(path: str, id_columns: list[str]) -> Any:
    from pyarrow import csv, parquet

    if not _are_csv(files := _files(path)):
        return parquet.read_table(Path(path).absolute())
    options = csv.ConvertOptions(column_types=dict.fromkeys(id_columns, pa.string()))
    parts = [csv.read_csv(each, convert_options=options) for each in files]
    if len(names := parts[0].column_names) == 1 and {";", "\t"}.intersection(names[0]):
        raise ArgumentError(f"{path!r} has the one column {names[0]!r}; part its cells by commas")
    return pa.concat_tables(parts, promote_options="permissive")


def own_columns(table: Any) -> list[str]:
    """Without an index that pandas has saved, which would pass for labels."""
    return [each for each in table.column_names if each and not each.startswith(_SAVED_INDEX)]


def _parsed(column: Any) -> Any:
    """Text in ISO 8601 as timestamps, and anything else as it is."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        # Arrow reads an offset only into a type with a zone, and text without one into none.
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                return column.cast(pa.timestamp("ns", zone))
    return column


def holds_dates(table: Any, name: str) -> bool:
    kind = _parsed(column_named(table, name).drop_null()[:1]).type
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def holds_lists(column: Any) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def column_named(table: Any, name: Any) -> Any:
    if table.column_names.count(name) != 1:
        raise NotFoundError(
            f"the task's table has no single column {name!r}; choose from {table.column_names}"
        )
    column = table[name]
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _whole(name: str, column: Any) -> Any:
    if missing := pc.sum(column.is_null(nan_is_null=True)).as_py():
        raise ArgumentError(
            f"the task's column {name!r} lacks {missing:,} of its values; drop those rows"
        )
    return column


def node_numbers(nodes: GraphType, name: str, column: Any) -> NDArray[np.int64]:
    """Each id is looked up once, however often it occurs."""
    if not len(_whole(name, column)):
        return np.empty(0, np.int64)
    try:
        if pa.types.is_floating(column.type):
            # pandas makes floats of whole numbers, and large ones are then other numbers.
            exact_below = 2 << np.finfo(column.type.to_pandas_dtype()).nmant
            column = column.cast(pa.int64())
            if pc.max(pc.abs(column)).as_py() >= exact_below:
                raise pa.ArrowInvalid("its floats may have been rounded; write integers")
        distinct = column.unique()
        texts = distinct.cast(pa.large_string()).to_pylist()
        return look_up(nodes, texts)[np.asarray(pc.index_in(column, distinct), np.int64)]
    except pa.ArrowException as error:
        raise ArgumentError(f"the task's column {name!r} does not hold ids: {error}") from None
    except NotFoundError as error:
        raise NotFoundError(f"in the task's column {name!r}, for {nodes.name!r}: {error}") from None


def node_lists(nodes: GraphType, name: str, column: Any) -> tuple[NDArray[np.int64], ...]:
    """For each id in the column, its row and its node. A cell is one id, or a list of them."""
    if not holds_lists(column):
        if any(str(each).startswith("[") for each in column[:1].to_pylist()):
            raise ArgumentError(
                f"the task's column {name!r} has lists as text; write a row for each link"
            )
        return np.arange(len(column)), node_numbers(nodes, name, column)
    rows = np.repeat(np.arange(len(column)), _lengths(column))
    return rows, node_numbers(nodes, name, pc.list_flatten(column))


def _lengths(column: Any) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(column).fill_null(0).to_numpy(), np.int64)


def times_in(name: str, column: Any) -> NDArray[Any]:
    """Numbers, or dates in UTC."""
    times = np.array(_whole(name, _parsed(column)).to_numpy())
    if times.dtype.kind not in "iufM":
        raise ArgumentError(
            f"the task's column {name!r} holds {column.type}; times are dates or numbers, or valid "
            "dates in ISO 8601 of which all or none have an offset"
        )
    return times


def labels_in(name: str, column: Any) -> NDArray[Any]:
    """A list in each cell gives a matrix."""
    shape = [len(column)]
    if holds_lists(_whole(name, column)):
        if len(widths := np.unique(_lengths(column))) > 1:
            raise ArgumentError(
                f"the task's column {name!r} has lists of unequal length; pad them, or if they "
                "are ids, pass target_type"
            )
        shape, column = [len(column), int(widths.sum())], _whole(name, pc.list_flatten(column))
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    labels = np.array(column.to_numpy())
    if labels.dtype.kind not in "biuf":
        raise ArgumentError(
            f"the task's column {name!r} holds {column.type}, and labels are numbers; number the "
            "classes alike in all of the task's tables, or if they are ids, pass target_type"
        )
    return labels.reshape(shape)
