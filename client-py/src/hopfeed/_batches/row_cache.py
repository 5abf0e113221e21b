"""Rows of one node column, kept as they travel. The core finds a batch's rows among them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._core import Field
from .._draws.uploads import Uploaded
from .._transport.reply import Reply, numpy_dtype
from .._transport.stats import Stats
from .._view.graph import Column, GraphType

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

    def field(self, timeout: float) -> Field:
        """The server says whether the rows are worth quantizing."""
        return self.read(range(0), None, timeout).fields[self.column.owner.name, self.column.name]

    def read(
        self, nodes: range | NDArray[np.int64], pool: _core.BufferPool | None, timeout: float
    ) -> Reply:
        return self.column.read(nodes, pool, self.transfer_dtype, timeout)


def row_bytes(field: Field) -> int:
    return field.width * numpy_dtype(field.dtype).itemsize + 4 * bool(field.scales)


class NodeSet:
    """The nodes whose rows are cached. They ascend, and their rows lie in that order."""

    def __init__(self, owner: GraphType, nodes: NDArray[np.int64]) -> None:
        self.core = _core.NodeSet(owner.count, nodes)
        bits = np.frombuffer(self.core.bits(), np.uint8)
        self.uploaded = Uploaded("the set of cached nodes", owner, bits, dtype="bit")


class RowCache:
    """`nodes` is None for a whole column. `rows` are flat, and nothing changes them once filled."""

    core: _core.RowCache

    def __init__(self, source: Cacheable, field: Field, nodes: NodeSet | None, count: int) -> None:
        self.source, self.field, self.nodes = source, field, nodes
        # A device first reads a row that the cache lacks from slot 0, so there has to be one.
        count = max(count, 1)
        # The memory of `rows` and `scales`, unless they are on a device.
        self._memory: list[_core.Exported] = []
        self.rows = self._zeros((count, field.width), numpy_dtype(field.dtype))
        self.scales = self._zeros((count * bool(field.scales),), np.dtype(np.float32))

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        self._memory.append(memory := _core.Exported.zeroed(math.prod(shape) * dtype.itemsize))
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    def _write(self, table: Any, start: int, values: NDArray[Any]) -> None:
        table[start : start + len(values)] = values

    def fill(self, nodes: range | NDArray[np.int64], stats: Stats, timeout: float) -> None:
        field, source, pool = self.field, self.source, _core.BufferPool()
        pool.keep_at_least(1)
        step = min(max(_READ_BYTES // row_bytes(field), 1), _READ_ROWS)
        for start in range(0, len(nodes), step):
            reply = source.read(nodes[start : start + step], pool, timeout)
            self._write(self.rows, start, reply.arrays[field.key].reshape(-1, field.width))
            if field.scales:
                self._write(self.scales, start, reply.arrays[field.scales])
            stats.fill_bytes += reply.core.bytes
            del reply
        cached = self.nodes.core if self.nodes else None
        levels = []
        if field.levels:
            levels = source.read(range(0), None, timeout).arrays[field.levels].ravel().tolist()
        self.core = _core.RowCache(field, levels, cached, len(nodes), self._memory or None)


Caches = dict[tuple[str, str], RowCache]
