"""Reduces the assigned rows of several edges to one, as PyG's `scatter` does."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._base.formats import from_numpy, is_tensor, to_numpy
from .._view.graph import Column
from .._view.type_storage import EdgeStorage

_IN_TORCH = {"sum": "sum", "mean": "mean", "min": "amin", "max": "amax", "mul": "prod"}
_IN_NUMPY: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "mul": np.multiply,
}


def parse_reduction(argument: str, given: Any) -> str:
    name = one_of(argument, given, ("add", *_IN_TORCH))
    return "sum" if name == "add" else name


def holds_times(store: EdgeStorage, name: str) -> bool:
    """For an assigned value: by the stored column that it replaces, or else by its name."""
    stored = store._edges.columns.get(name)
    if stored and (stored.is_timestamp or stored.is_seconds or name == store._edges.time_column):
        return True
    return not {"time", "timestamp"}.isdisjoint(re.split(r"[\W_]+", name.lower()))


def holds_classes(store: EdgeStorage, name: str) -> bool:
    stored = store._edges.columns.get(name)
    return stored is not None and stored.class_names is not None


def stored_columns(store: EdgeStorage) -> dict[str, Column]:
    """Those of the view's attributes that are stored columns of the edges."""
    return {
        name: value
        for name, value in store._values.items()
        if isinstance(value, Column) and value.kind == "edge_column"
    }


def check_can_reduce(argument: str, how: str, columns: dict[str, Column]) -> None:
    """The server has no product, and keeps a column's dtype, where PyG's means are floats."""
    if how == "mul" and columns:
        raise ArgumentError(
            f"{argument}='mul' is for assigned values, and {list(columns)} are stored; assign "
            f"their .clone(), or choose another {argument}"
        )
    whole = [name for name, each in columns.items() if "float" not in each.dtype]
    if how == "mean" and whole:
        raise ArgumentError(
            f"{argument}='mean' gives fractions, and {whole} are stored as whole numbers; assign "
            f"their .float(), delete them, or choose another {argument}"
        )


def reduced(rows: Any, groups: NDArray[np.int64], count: int, how: str) -> Any:
    """A row for each of `count` groups. An empty group has 0, or 1 in a product."""
    shape, empty = (count, *rows.shape[1:]), int(how == "mul")
    if is_tensor(rows):
        index = from_numpy(groups, "int64", "torch", rows.device)
        index = index.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
        if how == "mean" and not rows.is_floating_point():
            rows = rows.float()
        numbers = rows.long() if str(rows.dtype) == "torch.bool" else rows
        start = numbers.new_full(shape, empty)
        found = start.scatter_reduce(0, index, numbers, _IN_TORCH[how], include_self=False)
        return found.to(rows.dtype)
    rows, order = to_numpy(rows), np.argsort(groups, kind="stable")
    if how == "mean" and rows.dtype.kind != "f":
        rows = rows.astype(np.float32)
    filled, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    totals = _IN_NUMPY[how].reduceat(rows[order], starts)
    if how == "mean":
        totals = totals / sizes.reshape(-1, *[1] * (rows.ndim - 1))
    found = np.full(shape, empty, rows.dtype)
    found[filled] = totals
    return found
