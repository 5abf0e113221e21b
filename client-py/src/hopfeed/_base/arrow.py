"""Makes an Arrow table of the rows that a script holds. pandas is not imported for that."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .errors import ArgumentError
from .formats import is_tensor, to_numpy


def by_table_name(tables: Mapping[Any, Any]) -> dict[str, Any]:
    """An edge type may be a tuple, as in PyG."""
    named = {}
    for key, table in tables.items():
        name = "/".join(map(str, key)) if isinstance(key, tuple) else key
        if not isinstance(name, str) or "=" in name or not name.isprintable() or name in named:
            raise ArgumentError(f"{key!r} names no table, or one that is given twice")
        named[name] = table
    return named


def arrow_table(table: Any, name: str) -> pa.Table:
    """`name` is for messages. An array with several axes is a column with a list in each row.

    `table` is Arrow's table or record batch, a data frame, a dict of columns, a list of rows as
    dicts, or whatever has `__arrow_c_stream__`. A frame's index is a column if it has a name.
    """
    if isinstance(table, pa.Table):
        return table
    if isinstance(table, pa.RecordBatch):
        return pa.Table.from_batches([table])
    if isinstance(table, Mapping):
        return _of_columns(table, name)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return _of_columns(_row_columns(table, name), name)
    if hasattr(table, "iloc") and hasattr(table, "columns"):
        return _of_columns(_frame_columns(table, name), name)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "iloc"):
        try:
            return pa.table(table)
        except pa.ArrowException as error:
            raise ArgumentError(f"the table {name!r} cannot be read: {error}") from None
    raise ArgumentError(
        f"the table {name!r} is a {type(table).__name__}; pass an Arrow table, a data frame, a "
        "dict of columns, or a list of rows as dicts"
    )


def _row_columns(rows: Sequence[Mapping[Any, Any]], name: str) -> dict[Any, Any]:
    """A key that is left out is no null, because a misspelled foreign key would lose its edge."""
    keys = rows[0].keys() if rows else ()
    for number, row in enumerate(rows):
        if row.keys() != keys:
            differences = [f"lacks {key!r}" for key in keys if key not in row][:1]
            differences += [f"has {key!r}" for key in row if key not in keys][:1]
            raise ArgumentError(
                f"row {number} of the table {name!r} {' and '.join(differences)}, unlike row 0; "
                "give all rows the same keys, with None for a null"
            )
    return {key: [row[key] for row in rows] for key in keys}


def _frame_columns(frame: Any, name: str) -> dict[Any, Any]:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ArgumentError(f"the table {name!r} has two columns {twice!r}; drop or rename one")
    levels = (each for each in frame.index.names if each is not None and each not in frame.columns)
    return {each: frame.index.get_level_values(each) for each in levels} | dict(frame.items())


def _of_columns(columns: Mapping[Any, Any], name: str) -> pa.Table:
    arrays = []
    for key, cells in columns.items():
        if isinstance(cells, str | bytes | Mapping) or not _has_length(cells):
            raise ArgumentError(
                f"{key!r} of the table {name!r} is a {type(cells).__name__}, and a dict holds "
                "whole columns; pass one row as [row]"
            )
        try:
            arrays.append(_array(cells))
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise ArgumentError(f"{key!r} of the table {name!r} has no one type: {error}") from None
        if len(arrays[-1]) != len(arrays[0]):
            raise ArgumentError(
                f"{key!r} of the table {name!r} has {len(arrays[-1])} rows, and "
                f"{next(iter(columns))!r} has {len(arrays[0])}"
            )
    return pa.Table.from_arrays(arrays, [str(key) for key in columns])


def _has_length(cells: Any) -> bool:
    return hasattr(cells, "__len__") and getattr(cells, "ndim", 1) > 0


def _array(cells: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if hasattr(cells, "isna"):
        if cells.dtype != object:
            return pa.array(cells)
        # A NaN within a list is a value, which `from_pandas` would make a null.
        return _of_objects(np.where(cells.isna(), None, cells.to_numpy()))
    if isinstance(cells, Sequence):
        return _of_objects(cells)
    values = _numpy(cells)
    if values.dtype == object and values.ndim == 1:
        return _of_objects(values)
    array = pa.array(_in_arrows_units(values).reshape(-1))
    for width in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def _of_objects(cells: Any) -> pa.Array:
    cells = [_cell(each) if hasattr(each, "ndim") else each for each in cells]
    try:
        return pa.array(cells)
    except OverflowError:
        # Hashed ids often need all 64 bits.
        return pa.array(cells, pa.uint64())


def _cell(value: Any) -> Any:
    """Arrow takes no tensor for a cell, and only those arrays that have one axis."""
    if isinstance(value, np.generic):
        return _in_arrows_units(value)
    array = _in_arrows_units(_numpy(value))
    return array if array.ndim == 1 else array[()] if array.ndim == 0 else list(map(_cell, array))


def _in_arrows_units(values: Any) -> Any:
    """Arrow's coarsest timestamps are in seconds. It takes days only as an array of dates."""
    if values.dtype.kind != "M":
        return values
    unit = np.datetime_data(values.dtype)[0]
    is_coarse = unit in ("Y", "M", "W", "h", "m") or (unit == "D" and not values.ndim)
    return values.astype("M8[s]") if is_coarse else values


def _numpy(values: Any) -> Any:
    if is_tensor(values) and str(values.dtype).endswith("bfloat16"):
        values = values.float()
    return values if isinstance(values, np.ndarray) else to_numpy(values)
