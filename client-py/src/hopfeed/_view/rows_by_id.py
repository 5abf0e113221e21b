"""Values that come with a row for each edge, in a store that keeps a row for each edge id."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import to_numbers
from .graph import GraphType
from .stored_lists import bare_request, in_parts, read_tensor

_EDGE_IDS: WeakKeyDictionary[GraphType, NDArray[np.int64]] = WeakKeyDictionary()


def rows_by_id(what: str, value: Any, owner: GraphType) -> Any:
    """`value` has a row for each id, or for each column of `edge_index`, as `~data.mask` has."""
    rows, ids = len(value), owner.num_ids
    if rows not in (ids, owner.count):
        raise ArgumentError(f"{what} has {rows} rows; give {ids}, one for each of {owner.key!r}")
    if rows == ids and not (owner.has_gaps and rows == owner.count):
        return value
    if rows in (ids, 0):
        raise ArgumentError(
            f"the build dropped or merged edges, and the {rows} rows of {what} could be one for "
            "each edge or for each id; store the column with `hopfeed add`"
        )
    if getattr(value, "requires_grad", False):
        raise ArgumentError(f"{what} is trained, so it needs a row for each of the {ids} edge ids")
    edge_ids = _edge_ids(owner)
    # An id without an edge takes the first row, which nothing reads.
    positions = np.zeros(ids, np.int64)
    positions[edge_ids] = np.arange(rows)
    is_list = isinstance(value, list | tuple)
    if owner.is_undirected:
        array = np.fromiter(value, object, rows) if is_list else to_numbers(value)
        kept = array[positions[edge_ids]]
        if not ((kept == array) | ((kept != kept) & (array != array))).all():
            raise ArgumentError(
                f"both directions of an edge share an id in this store, and {what} differs "
                f"between them; make them equal, or give a row for each of the {ids} ids"
            )
    return [value[each] for each in positions.tolist()] if is_list else value[positions]


def _edge_ids(edges: GraphType) -> NDArray[np.int64]:
    """Of each column of `edge_index`."""
    if not edges.has_gaps and edges.count == 2 * edges.num_ids:
        return np.tile(np.arange(edges.num_ids), 2)
    if edges not in _EDGE_IDS:
        links = {"edge_type": edges.name, "all": True}
        prepare = bare_request(edges, links | {"batch_size": 1})
        edges.graph.connection.long_action("prepare", prepare)
        requests = (bare_request(edges, links | part) for part in in_parts(edges.count))
        parts = [read_tensor(edges, request, "input/e_id") for request in requests]
        _EDGE_IDS[edges] = np.concatenate(parts)
    return _EDGE_IDS[edges]
