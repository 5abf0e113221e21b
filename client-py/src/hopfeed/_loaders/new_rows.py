"""The `new` of `Loader.sample`: tables that travel with one request."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._transport import messages
from .._view.graph import Graph, GraphType


def check_takes_new_rows(graph: Graph) -> None:
    if graph.transforms:
        raise ArgumentError(
            "new rows are laid over the store, and this loader's view has transformed edges; have "
            "the build change the edges, as with --undirected or --self-loops, or append the rows "
            "and call refresh()"
        )


class NewRows:
    def __init__(self, given: Any) -> None:
        # Importing pyarrow takes long, and most scripts never need it.
        from .._base.arrow import arrow_table, by_table_name

        if not isinstance(given, Mapping):
            raise ArgumentError(
                "new is a dict from a table's name to its rows, such as {'txn': table}, and not "
                f"this {type(given).__name__}"
            )
        self._tables = {
            name: arrow_table(rows, name) for name, rows in by_table_name(given).items()
        }
        self.streams = [(name, _stream(table)) for name, table in self._tables.items()]

    def count_of(self, nodes: GraphType) -> int:
        """The rows of a node type's own table."""
        table = self._tables.get(nodes.name, self._tables.get("nodes"))
        if table is None:
            raise ArgumentError(
                f"new has no table of {nodes.key!r}, so time cannot be matched with the seeds; "
                "name them with ids="
            )
        return int(table.num_rows)

    def request(self) -> list[messages.NewRows]:
        """For an action, which takes only JSON."""
        return [
            {"table": name, "arrow": base64.b64encode(stream.data).decode()}
            for name, stream in self.streams
        ]


def _stream(table: Any) -> NDArray[np.uint8]:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)
