"""Rows of one node column, kept as they travel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._transport.pool import BufferPool
from .._transport.reply import Field, Reply, numpy_dtype
from .._transport.stats import Stats
from .._view.graph import Column
from .node_set import NodeSet

# Of one read. It bounds what the fill needs beside the cache.
_READ_BYTES = 32 << 20
_READ_ROWS = 1 << 20


@dataclass(frozen=True)
class Cacheable:
    """A column as a loader receives it. Loaders that agree on this can share its rows."""

    column: Column
    transfer_dtype: str | None
    # None for this process's own memory.
    device: Any

    def read(self, rows: range | NDArray[np.int64], pool: BufferPool, timeout: float) -> Reply:
        return self.column.read(rows, pool, self.transfer_dtype, timeout)

    def field(self, timeout: float) -> Field:
        """The server says whether the rows are worth narrowing."""
        reply = self.read(range(0), BufferPool(0), timeout)
        return reply.fields[self.column.owner.name, self.column.name]


def row_bytes(field: Field) -> int:
    return field.width * numpy_dtype(field.dtype).itemsize + 4 * bool(field.scales)


class RowCache:
    """`nodes` is None for a whole column. `rows` are flat, and nothing changes them once filled."""

    def __init__(self, source: Cacheable, field: Field, nodes: NodeSet | None, count: int) -> None:
        self.source, self.field, self.nodes = source, field, nodes
        # A row that the cache lacks is first read from slot 0, so there has to be one.
        count = max(count, 1)
        self.rows = self._zeros((count, field.width), numpy_dtype(field.dtype))
        self.scales = self._zeros((count,), np.dtype(np.float32)) if field.scales else None

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.zeros(shape, dtype)

    def _write(self, table: Any, start: int, values: NDArray[Any]) -> None:
        table[start : start + len(values)] = values

    def fill(self, nodes: range | NDArray[np.int64], stats: Stats, timeout: float) -> None:
        field, pool = self.field, BufferPool(1)
        step = min(max(_READ_BYTES // row_bytes(field), 1), _READ_ROWS)
        for start in range(0, len(nodes), step):
            reply = self.source.read(nodes[start : start + step], pool, timeout)
            self._write(self.rows, start, reply.arrays[field.key].reshape(-1, field.width))
            if field.scales:
                self._write(self.scales, start, reply.arrays[field.scales])
            stats.fill_bytes += reply.bytes
            del reply
