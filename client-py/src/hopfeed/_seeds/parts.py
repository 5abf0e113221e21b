"""Which part each node is in: by a column, or as the server works it out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.arguments import whole_number
from .._base.errors import ArgumentError, LimitError
from .._draws.sources import Source, Sources, find_column, identity
from .._draws.uploads import Uploaded, uploads
from .._transport import messages
from .._transport.parts import in_parts
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.stored_lists import bare_request

# The column that `hopfeed cluster` writes.
STORED_PARTS = "cluster"
# Rows that are read in one call.
_READ = 1 << 20


@dataclass(frozen=True)
class Parts:
    count: int
    node_types: list[GraphType]
    edge_types: list[GraphType]
    # For each node type. Without them, the server works the parts out from the edge types.
    columns: Mapping[GraphType, Source]

    @classmethod
    def of_view(cls, data: RemoteData, count: int) -> "Parts":
        """Those that the server works out from the types that the view shows."""
        nodes = [each for each in data._types if not each.is_edge_type]
        return cls(count, nodes, [each for each in data._types if each.is_edge_type], {})

    def request(self) -> messages.Parts:
        if self.columns:
            names = {nodes.name: column.name for nodes, column in self.columns.items()}
            return {"count": self.count, "columns": names}
        return {
            "count": self.count,
            "node_types": {"names": [each.name for each in self.node_types]},
            "edge_types": {"names": [each.name for each in self.edge_types]},
        }

    @property
    def fingerprint(self) -> str:
        """Tells parts apart in a checkpoint, whose digests cover what is stored."""
        return ",".join([str(self.count), *map(identity, self.columns.values())])

    def of_nodes(self, nodes: GraphType, rows: range | NDArray[np.int64]) -> NDArray[np.int64]:
        """The part of each of these nodes."""
        column = self.columns.get(nodes)
        if isinstance(column, Uploaded):
            key = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            return column.values[key].astype(np.int64)
        if column:
            return column.fetch(rows).reshape(-1).astype(np.int64)

        def read(part: slice) -> NDArray[Any]:
            what: messages.ReadRequest = {
                "part": {"node_type": nodes.name, "parts": self.request()}
            }
            request = self._start() | {"read": messages.rows_at(rows[part]) | what}
            reply = nodes.graph.connection.get(request, None, _core.CallOptions(is_patient=True))
            return reply.arrays[nodes.name, STORED_PARTS]

        found = in_parts(len(rows), _READ, read)
        return np.concatenate([np.empty(0, np.int64), *found], dtype=np.int64)

    def _start(self) -> messages.Request:
        paths = [each.path for each in self.columns.values() if isinstance(each, Column)]
        return self.node_types[0].graph.request([*self.node_types, *self.edge_types], paths)

    def _ask_for_last(self) -> messages.Request:
        places = messages.range_of(range(self.count - 1, self.count))
        seeds: messages.Seeds = {"all": True, "parts": self.request(), "places": places}
        return bare_request(self.node_types[0], seeds) | self._start()

    def prepare(self) -> None:
        """Has the server work the parts out, or check their columns."""
        connection = self.node_types[0].graph.connection
        connection.prepare(self._ask_for_last(), uploads(self.columns.values()))

    def has_last(self) -> bool:
        """Whether any node is in the last part."""
        reply = self.node_types[0].graph.connection.get(self._ask_for_last())
        return any(len(reply.arrays[each.name, "n_id"]) for each in self.node_types)


def parse_part_count(data: RemoteData, given: Any) -> int:
    if (count := whole_number("num_parts", given, 1, 63)) > data.num_nodes:
        raise ArgumentError(
            f"num_parts is {count:,}, and the graph has only {data.num_nodes:,} nodes; ask for "
            "fewer parts"
        )
    return count


def find_parts(data: RemoteData, num_parts: Any, cluster_attr: Any) -> Parts:
    computed = Parts.of_view(data, parse_part_count(data, num_parts))
    nodes = computed.node_types
    try:
        if cluster_attr is not None:
            return _checked(replace(computed, columns=_given_columns(data, cluster_attr, nodes)))
        stored = replace(computed, columns=_stored_columns(data, nodes))
        if stored.columns and _fits(stored):
            return stored
        computed.prepare()
        return computed
    except LimitError as error:
        raise LimitError(f"with num_parts={computed.count}, {error}") from None


def _given_columns(data: RemoteData, attr: Any, nodes: list[GraphType]) -> dict[GraphType, Source]:
    columns = Sources(data).by_type("cluster_attr", attr, "part", nodes)
    if missing := [each.key for each in nodes if each not in columns]:
        raise ArgumentError(
            f"cluster_attr gives no parts to {missing}, so no batch would have their nodes; give "
            "them a column too, or hide them with `del data[TYPE]`"
        )
    return columns


def _checked(parts: Parts) -> Parts:
    try:
        parts.prepare()
    except ArgumentError as error:
        if not error._subject:
            raise
        raise ArgumentError(f"in cluster_attr with num_parts={parts.count}, {error}") from None
    return parts


def _stored_columns(data: RemoteData, nodes: list[GraphType]) -> dict[GraphType, Source]:
    """Empty if the view leaves out nodes or edges, by which `hopfeed cluster` has gone."""
    graph = data._graph
    shown = [each for each in graph.types.values() if not each.is_auxiliary]
    if len(shown) > len(data._types) or any("split" in step for step in graph.steps):
        return {}
    columns: dict[GraphType, Source] = {}
    for each in nodes:
        column = find_column(data, each, STORED_PARTS)
        if not (isinstance(column, Column) and column.dtype == "int32" and len(column.shape) == 1):
            return {}
        columns[each] = column
    return columns


def _fits(stored: Parts) -> bool:
    """The columns may have more parts or fewer, or nodes that were appended since."""
    try:
        stored.prepare()
    except LimitError:
        # Fewer parts are larger. If they are as many, the server's own are refused too.
        return False
    except ArgumentError as error:
        if not error._subject:
            raise
        return False
    return stored.has_last()
