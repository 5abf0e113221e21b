"""Columns that stay on the server until they are indexed or used as an array."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, OutOfRangeError, first_few
from .._base.formats import from_numpy, is_tensor, to_numpy
from .._base.type_keys import AUXILIARY
from .._transport.reply import numpy_dtype
from .graph import Column


def column_of(value: Any) -> Column | None:
    """What a lazy column stands for; None for any other value."""
    column = getattr(value, "_column", None)
    return column if isinstance(column, Column) else None


def storage_of(value: Any) -> Any:
    """The part of a view whose lazy `edge_index` this is; None for any other value."""
    return getattr(value, "_edge_storage", None)


def describe(column: Column) -> str:
    return f"<remote {column.name.removeprefix(AUXILIARY)}: {column.dtype} {list(column.shape)}>"


def refuse_edit(column: Column) -> NoReturn:
    if column.owner.is_auxiliary:
        raise ArgumentError(
            "a split's links and labels are on the server and cannot be changed in place; edit a "
            "copy from .clone(), or numpy's .copy(), and assign that"
        )
    holder = "data" if column.graph.is_plain else f"data[{column.owner.key!r}]"
    raise ArgumentError(
        f"{column.name!r} is on the server and cannot be changed in place, nor through a slice or "
        "view; edit a copy from .clone(), or numpy's .copy(), and assign that: "
        f"{holder}.{column.name} = {holder}.{column.name}.clone()"
    )


class _Lent:
    """Owns fetched rows for arrays that may only read them, and marks those arrays."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, interface = array, array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], True)}


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """For what would be a view of the column, since an edit of it would never reach a batch."""
    return np.asarray(_Lent(array))


def editable(value: Any) -> Any:
    """A read-only view becomes the script's own when it is assigned, since batches then read it."""
    if is_tensor(value):
        return value._editable() if hasattr(value, "_editable") else value
    owner = value
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return value.copy() if isinstance(owner, _Lent) else value


def check_range(what: str, values: NDArray[Any], start: int, stop: int) -> None:
    outside = values[(values < start) | (values >= stop)]
    if len(outside):
        raise OutOfRangeError(
            f"{what} out of range: {first_few(outside[:8].tolist(), len(outside))}; use numbers "
            f"from 0 to below {stop} (data.lookup turns original ids into numbers)"
        )


def fetch_for(column: Column, key: Any) -> tuple[NDArray[Any], tuple[Any, ...]]:
    """Fetches just the rows that `key` touches. Returns them, and the key that applies to them."""
    keys = list(key) if isinstance(key, tuple) else [key]
    axis, count = column.row_axis, column.num_rows
    if len(keys) <= axis or not all(isinstance(before, int | slice) for before in keys[:axis]):
        return column.whole(), tuple(keys)
    index = keys[axis]
    if isinstance(index, slice) and index != slice(None):
        keys[axis] = slice(None)
        return column.take(range(count)[index]), tuple(keys)
    if not (is_tensor(index) or isinstance(index, int | np.integer | np.ndarray | list | range)):
        return column.whole(), tuple(keys)

    rows = to_numpy(index)
    if rows.dtype == bool and rows.shape == (count,):
        rows = np.flatnonzero(rows)
    # torch reads a uint8 index as a mask, so that is left to it.
    elif rows.size and (rows.dtype.kind not in "iu" or rows.dtype == np.uint8):
        return column.whole(), tuple(keys)
    check_range(f"rows of {column.name!r}", rows.reshape(-1), -count, count)
    keys[axis] = np.arange(rows.size).reshape(rows.shape) if rows.ndim else 0
    return column.take(rows.reshape(-1).astype(np.int64) % max(count, 1)), tuple(keys)


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Acts as a read-only numpy array."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self.shape, self.ndim, self.size = column.shape, len(column.shape), math.prod(column.shape)
        self.dtype = self._widened(np.empty(0, numpy_dtype(column.dtype))).dtype

    def _widened(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(from_numpy(array, self._column.dtype, "numpy"))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __repr__(self) -> str:
        return describe(self._column)

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (self._column,)

    def __getitem__(self, key: Any) -> Any:
        rows, key = fetch_for(self._column, key)
        rows = self._widened(rows)
        found = rows[key]
        return read_only(found) if np.may_share_memory(found, rows) else found

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_edit(self._column)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = np.asarray(self._widened(self._column.whole()), dtype)
        return array if copy or array.dtype != self.dtype else read_only(array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, LazyArray) for target in written):
            refuse_edit(self._column)
        arrays = [np.asarray(each) if isinstance(each, LazyArray) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
