"""Refuses to find positions in a column whose ids have gaps: they would be taken for ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .graph import Column

_ALWAYS = {"argwhere", "flatnonzero", "nonzero", "nonzero_static", "searchsorted"}
# By function: which argument is the axis, and its default. None stands for all axes.
_ALONG_AN_AXIS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("argmax", "argmin", "nanargmax", "nanargmin"), (1, None)),
    "argsort": (1, -1),
    "argpartition": (2, -1),
}
# torch's also give the positions of their values, unless there is no axis.
_WITH_INDICES: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("cummax", "cummin", "max", "median", "min", "nanmedian"), (1, None)),
    **dict.fromkeys(("mode", "sort"), (1, -1)),
    **dict.fromkeys(("kthvalue", "topk"), (2, -1)),
}


def refuse_positions(
    name: str, arguments: Sequence[Any], named: Mapping[str, Any], of_torch: bool = False
) -> None:
    """For a call of the function `name`. A method's first argument is its column."""
    column = getattr(arguments[0] if arguments else named.get("input"), "_column", None)
    if not (isinstance(column, Column) and column.has_gaps):
        return
    finds_rows = name in _ALWAYS or (name == "where" and len(arguments) + len(named) == 1)
    if rule := _ALONG_AN_AXIS.get(name) or (of_torch and _WITH_INDICES.get(name)):
        place, default = rule
        axis = arguments[place] if place < len(arguments) else default
        axis = named.get("dim", named.get("axis", axis))
        if isinstance(axis, int | np.integer):
            finds_rows = int(axis) % len(column.shape) == column.row_axis
        else:
            finds_rows = name in _ALONG_AN_AXIS
    if finds_rows:
        raise ArgumentError(
            f"the build dropped or merged edges, so {name} of {column.name!r} would give "
            "positions, and a list of edges means ids; choose edges with a boolean mask, or use "
            "positions only on whole copies, such as data.edge_index[:]"
        )


def array_function(self: Any, function: Any, types: Any, arguments: Any, named: Any) -> Any:
    """A lazy column's `__array_function__`: numpy's own way, after the check."""
    refuse_positions(function.__name__, arguments, named)
    return np.empty(0).__array_function__(function, (np.ndarray,), arguments, named)
