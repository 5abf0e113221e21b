"""Makes the view of a changed graph, with all that the script did to the view before."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.rows import take_rows
from .._base.type_keys import AUXILIARY, TypeKey
from .._view.data import RemoteData
from .._view.frame import StoredFrame
from .._view.graph import Column, Graph, GraphType
from .._view.storage import Local
from .._view.type_storage import EdgeStorage

# From the name and the rows of an assigned value, its rows for the changed edges.
NewRows = Callable[[str, Any], Any]


class Move(NamedTuple):
    """The changed graph's type `key` has been made from the edges of `source`."""

    source: EdgeStorage
    key: TypeKey
    rows: NewRows = lambda name, value: value
    # The attributes that it is to have, if not all.
    names: Collection[str] | None = None


class Transform:
    """It needs no PyG, whose `Compose` takes any callable."""

    def __call__(self, data: Any) -> Any:
        return self.forward(data)

    def forward(self, data: Any) -> Any:
        if not isinstance(data, RemoteData):
            name = type(self).__name__
            raise ArgumentError(
                f"hopfeed's {name} takes the view that hopfeed.connect or hopfeed.open returns, "
                f"not a {type(data).__name__}; for a graph or a batch in memory, use "
                f"torch_geometric.transforms.{name}"
            )
        for store in data.edge_stores:
            store._check_assigned()
        return self._apply(data)

    def _apply(self, data: RemoteData) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def follows_edges(store: EdgeStorage, name: str) -> bool:
    """Whether an assigned value has a row for each edge. A list of links is only as long."""
    value = store._values[name]
    is_of_edges = isinstance(value, Local) and value.owner is store._edges and not value.axis
    return is_of_edges and (name == "edge" or f"{name}_index" not in store)


def origin_column(store: EdgeStorage) -> str:
    """The name for a step's `origin_column`. It is empty where no assigned value needs one."""
    is_needed = any(follows_edges(store, name) for name in store._values)
    return f"{AUXILIARY}origin.{len(store._graph.changes)}" if is_needed else ""


def origins(edges: GraphType, column: str) -> NDArray[np.int64]:
    """The script holds a row for each edge anyway, so the fetch limit does not apply."""
    return edges.columns[column].fetch(range(edges.count))


def rows_at_origins(edges: GraphType, column: str) -> NewRows:
    ids = origins(edges, column) if column else np.empty(0, np.int64)
    taken: dict[str, Any] = {}

    def rows(name: str, value: Any) -> Any:
        # A type and its reverses share the rows, as in PyG.
        if name not in taken:
            taken[name] = take_rows(value, ids)
        return taken[name]

    return rows


def changed_view(data: RemoteData, graph: Graph, moves: Iterable[Move]) -> RemoteData:
    view = type(data)(graph, data._format)
    view._take_over(data, drop_stale=True)
    for move in moves:
        source, edges = move.source, graph.types[move.key]
        store, is_in_place = view._shown(edges), move.key == source._edges.key
        values: dict[str, Column | StoredFrame | Local] = {}
        for name, value in source._values.items():
            if value.owner is not source._edges:
                if is_in_place:
                    values[name] = store._values[name]
            elif move.names is not None and name not in move.names:
                continue
            elif isinstance(value, Column):
                values[name] = edges.columns[value.name]
            elif isinstance(value, StoredFrame):
                values[name] = StoredFrame(edges, value.hidden)
            elif follows_edges(source, name):
                values[name] = Local(move.rows(name, value.value), edges)
            elif is_in_place:
                values[name] = Local(value.value, None)
        # Its siblings hold this very dict.
        store._values.clear()
        store._values.update(values)
        vars(store)["_devices"] = dict(source._devices)
        if not is_in_place:
            vars(store)["_links"] = {}
    return view
