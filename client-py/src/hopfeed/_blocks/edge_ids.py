"""Links given by edge id, as in DGL. The server takes them as pairs, so they are read once."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import Format, from_numpy, is_tensor, to_numpy
from .._base.rows import joined_rows
from .._batches.delivery import Delivery
from .._draws.sources import find_column, no_such_column, stored_column
from .._seeds.values import Deferred
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.lazy import check_range, column_of


class ListedEdges:
    def __init__(self, edges: GraphType, ids: NDArray[Any]) -> None:
        self._edges, self.ids = edges, ids.astype(np.int64)
        is_as_long = len(ids) == edges.count
        # The server has this list already.
        self.is_whole = is_as_long and np.array_equal(ids, np.arange(edges.count))
        if is_as_long and len(ids) > 2 and np.isin(ids, (0, 1)).all():
            raise ArgumentError(
                f"edge_label_index has a 0 or 1 for each edge, but as {ids.dtype}, so it would be "
                "a list of the edges 0 and 1; for a mask use .bool()"
            )
        if not self.is_whole:
            check_range("the edge ids in edge_label_index", ids, 0, edges.count)
        self._fetched: dict[Column, NDArray[Any]] = {}

    def ends(self) -> NDArray[Any]:
        return self._edges.columns["edge_index"].take(self.ids)

    def deferred(self, data: RemoteData, argument: str, given: Any) -> Any:
        """A column that is named or lazy is read at these edges. Any other value stays as it is."""
        column = stored_column(data, given)
        if isinstance(given, str) or (column and column.owner is self._edges):
            return Deferred(partial(self.rows, data, argument, given, data._format))
        return given

    def rows(self, data: RemoteData, argument: str, given: Any, format: Format) -> Any:
        """These edges' rows of a column that is named or lazy."""
        column = stored_column(data, given) or find_column(data, self._edges, given)
        if not column or (isinstance(column, Column) and column.kind == "edge_index"):
            raise no_such_column(data, argument, given, [self._edges])
        if not isinstance(column, Column):
            return Delivery(data, format, "cpu").joined(argument, column.value, self.ids)
        if column not in self._fetched:
            self._fetched[column] = column.take(self.ids)
        return from_numpy(self._fetched[column], column.dtype, format)


def deferred_for_all(
    data: RemoteData, listed: Sequence[ListedEdges], argument: str, name: str
) -> Deferred:
    """The column of this name, at the edges of each type in turn."""
    return Deferred(partial(_joined, [each.deferred(data, argument, name) for each in listed]))


def _joined(parts: Sequence[Deferred]) -> Any:
    return joined_rows([each.read() for each in parts])


def listed_edges(edges: GraphType, links: Any) -> ListedEdges | None:
    """None where `links` is anything but a flat list of numbers."""
    if column_of(links):
        return None
    if is_tensor(links) or isinstance(links, np.ndarray):
        is_flat = links.ndim == 1
    else:
        is_flat = isinstance(links, range | list | tuple) and not any(map(np.ndim, links[:1]))
    if not is_flat or (ids := to_numpy(links)).dtype == bool:
        return None
    if ids.size and ids.dtype.kind not in "iu":
        raise ArgumentError(f"edge_label_index is a flat list of {ids.dtype}; edge ids are whole")
    return ListedEdges(edges, ids)
