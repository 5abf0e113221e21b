"""`AddSelfLoops` and `RemoveSelfLoops`."""

from functools import partial
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numbers, to_numpy
from .._base.rows import is_dense, joined_rows
from .._transport import messages
from .._view.data import RemoteData
from .._view.type_storage import EdgeStorage
from ._reducing import (
    check_can_reduce,
    holds_classes,
    holds_times,
    parse_reduction,
    reduced,
    stored_columns,
)
from ._views import Move, Transform, changed_view, origin_column, rows_at_origins


class AddSelfLoops(Transform):
    """PyG's `AddSelfLoops`: every node gets a further loop, in each relation within its type.

    Args:
        attr: The edge column that `fill_value` is for. In any other, a loop has what it has in a
            store that was built with loops.
        fill_value: A number, a row, or a reduction of the node's in-edges: ``"add"``, ``"mean"``,
            ``"min"`` or ``"max"``. For an assigned column also ``"mul"``, or a row for each node.
    """

    def __init__(self, attr: str = "edge_weight", fill_value: Any = 1.0) -> None:
        self.attr, self.fill_value = attr, fill_value
        self._fill()

    def _fill(self) -> Any:
        if isinstance(given := self.fill_value, str):
            return parse_reduction("fill_value", given)
        if given is not None and to_numbers(given).dtype.kind not in "biuf":
            raise ArgumentError(f"fill_value is a number, a tensor or a reduction, not {given!r}")
        return 1 if given is None else given

    def _apply(self, data: RemoteData) -> RemoteData:
        stores = _within_one_type(data)
        steps: list[messages.Transform] = [
            {"edge_type": store._edges.name, "add_loops": self._request(store)} for store in stores
        ]
        moves = [Move(store, store._edges.key, partial(self._rows, store)) for store in stores]
        return changed_view(data, data._graph.transformed(steps), moves)

    def _request(self, store: EdgeStorage) -> messages.AddLoops:
        column, fill = stored_columns(store).get(self.attr), self._fill()
        if column is None:
            return {}
        if isinstance(fill, str):
            check_can_reduce("fill_value", fill, {self.attr: column})
            return {"column": column.name, "reduce": fill}
        rows = self._spread(to_numbers(fill), store, column.shape)
        if len(rows) > 1 and rows.strides[0]:
            raise ArgumentError(
                f"a fill_value by node is for an assigned column, and {self.attr!r} is stored; "
                "assign its .clone(), or give one row for all loops"
            )
        row = rows[:1].reshape(-1)
        if column.dtype == "bool":
            row = row != 0
        # As in torch, a fraction is cut off where the column has whole numbers.
        is_cut = row.dtype.kind == "b" or ("int" in column.dtype and np.isfinite(row).all())
        numbers = [int(each) if is_cut else each for each in row.tolist() or [1]]
        return {"column": column.name, "fill": list(map(repr, numbers))}

    def _spread(self, fill: Any, store: EdgeStorage, shape: tuple[int, ...]) -> Any:
        """As a row for each loop, without a copy."""
        wanted = (store._graph.types[store._edges.key[0]].count, *shape[1:])
        try:
            return fill.expand(wanted) if is_tensor(fill) else np.broadcast_to(fill, wanted)
        except (RuntimeError, ValueError):
            raise ArgumentError(
                f"fill_value has the shape {list(fill.shape)}, and the loops' rows of "
                f"{self.attr!r} have {list(wanted)}; give a number or one such row"
            ) from None

    def _rows(self, store: EdgeStorage, name: str, value: Any) -> Any:
        if not is_dense(value):
            raise ArgumentError(
                f"{name!r} ({type(value).__name__}) is no array of numbers, so a loop can have no "
                "row of it; delete it, and assign it to the result"
            )
        value, edges = value if is_tensor(value) else to_numpy(value), store._edges
        fill = self._fill() if name == self.attr else _as_in_a_build(store, name, value)
        if isinstance(fill, str):
            targets = edges.columns["edge_index"].fetch(range(edges.count))[1].astype(np.int64)
            loops = reduced(value, targets, store._graph.types[edges.key[2]].count, fill)
        elif is_tensor(value):
            fill = fill.to(value) if is_tensor(fill) else value.new_tensor(fill)
            loops = self._spread(fill, store, value.shape)
        else:
            loops = self._spread(to_numbers(fill).astype(value.dtype), store, value.shape)
        return joined_rows([value, loops])


class RemoveSelfLoops(Transform):
    """PyG's `RemoveSelfLoops`. Every edge column loses the loops' rows, and not only `attr`."""

    def __init__(self, attr: str = "edge_weight") -> None:
        self.attr = attr

    def _apply(self, data: RemoteData) -> RemoteData:
        columns = [(store, origin_column(store)) for store in _within_one_type(data)]
        graph = data._graph.transformed(
            [
                {"edge_type": store._edges.name, "remove_loops": True, "origin_column": column}
                for store, column in columns
            ]
        )
        moves = [
            Move(store, store._edges.key, rows_at_origins(graph.types[store._edges.key], column))
            for store, column in columns
        ]
        return changed_view(data, graph, moves)


def _within_one_type(data: RemoteData) -> list[EdgeStorage]:
    return [store for store in data.edge_stores if not store.is_bipartite()]


def _as_in_a_build(store: EdgeStorage, name: str, value: Any) -> Any:
    """What a loop has in a column that no argument is about."""
    dtype = to_numbers(value[:0]).dtype
    if dtype.kind == "b":
        return name.endswith("train_mask")
    if holds_times(store, name):
        # A loop is older than every seed.
        return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
    return -1 if holds_classes(store, name) and dtype.kind != "u" else 1
