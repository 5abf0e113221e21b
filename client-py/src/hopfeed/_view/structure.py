"""PyG's questions about a whole graph, and degrees. The server answers them, and sends no edges."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.formats import from_numpy, to_numbers
from .._base.type_keys import AUXILIARY, TypeKey
from .._transport import messages
from .._transport.parts import in_parts
from .graph import Column, GraphType, out_edges_key
from .storage import Local

# Rows that are looked at in one call.
_PART = 1 << 21


def is_bipartite(edges: GraphType) -> bool:
    return edges.key[0] != edges.key[2]


def has_loops(edges: GraphType) -> bool:
    return not is_bipartite(edges) and edges.inspect().num_loops > 0


def is_symmetric(edges: GraphType, values: Column | Local | None = None) -> bool:
    """Whether each edge has a reverse of its own within the type, with the same row of `values`."""
    if is_bipartite(edges):
        return False
    if isinstance(values, Column):
        return edges.inspect(values.name).is_symmetric
    if not edges.inspect().is_symmetric:
        return False
    if values is None:
        return True
    # Only this process has the rows, so the edges have to come here.
    ends, rows = edges.columns["edge_index"].whole(), to_numbers(values.value)
    return np.array_equal(rows[np.lexsort(ends)], rows[np.lexsort(ends[::-1])])


def are_symmetric_together(types: Iterable[GraphType]) -> bool:
    """Whether each edge has a reverse of its own in any of the types."""
    balance: Counter[tuple[str, str]] = Counter()
    for edges in types:
        source, target = edges.key[0], edges.key[2]
        balance[source, target] += edges.inspect().hash
        balance[target, source] -= edges.inspect().reverse_hash
    return not any(each % 2**64 for each in balance.values())


def in_degrees(edges: GraphType) -> Column:
    known = vars(edges)
    if "_in_degrees" not in known:
        shape = (edges.graph.types[edges.key[2]].count,)
        known["_in_degrees"] = Column(edges, "degree", edges.name, "int64", shape)
    column: Column = known["_in_degrees"]
    return column


def out_degrees(edges: GraphType) -> Column:
    """The server needs an index of out-edges for them, unless the type is symmetric."""
    if edges.is_undirected or is_symmetric(edges):
        return in_degrees(edges)
    return in_degrees(reversal(edges))


def reversal(edges: GraphType) -> GraphType:
    """It keeps the edge ids, so its order by target is this type's by source."""
    return _derived(edges, out_edges_key(edges.key), {"reverse": True})


def _without_loops(edges: GraphType) -> GraphType:
    key = (edges.key[0], f"{AUXILIARY}loopless.{edges.key[1]}", edges.key[2])
    return _derived(edges, key, {"remove_loops": True}) if has_loops(edges) else edges


def _derived(edges: GraphType, key: TypeKey, step: messages.Transform) -> GraphType:
    known: dict[TypeKey, GraphType] = vars(edges).setdefault("_derived", {})
    if key not in known:
        step = step | {"edge_type": edges.name, "into": "/".join(key)}
        known[key] = edges.graph.transformed([step]).types[key]
    return known[key]


def has_isolated(nodes: GraphType, types: Sequence[GraphType]) -> bool:
    """Whether one of the nodes has no edge of these types, in or out, other than loops."""

    def degrees() -> Iterator[Column]:
        # Out-degrees cost an index, and are needed only if a node has no in-edge.
        yield from (in_degrees(_without_loops(e)) for e in types if e.key[2] == nodes.key)
        yield from (out_degrees(_without_loops(e)) for e in types if e.key[0] == nodes.key)

    def is_among(part: slice) -> bool:
        is_alone = np.ones(part.stop - part.start, bool)
        for column in degrees():
            is_alone &= _rows(column, part) == 0
            if not is_alone.any():
                return False
        return True

    return any(in_parts(nodes.count, _PART, is_among))


def is_ascending(values: Column | Local) -> bool:
    """A stored column is read in parts, up to the first that is out of order."""
    if isinstance(values, Local):
        rows = to_numbers(values.value)
        return bool((rows[:-1] <= rows[1:]).all())

    def holds_in(part: slice) -> bool:
        rows = _rows(values, slice(part.start, part.stop + 1))
        return bool((rows[:-1] <= rows[1:]).all())

    return all(in_parts(values.num_rows - 1, _PART, holds_in))


def _rows(column: Column, part: slice) -> NDArray[Any]:
    """They are not kept, so the fetch limit does not apply."""
    rows = column.fetch(range(part.start, part.stop))
    return np.asarray(from_numpy(rows, column.dtype, "numpy"))
