"""A loader's `cache`, and the columns named in `data.to`: what is kept, and when it is filled."""

import copy
import gc
import math
import numbers
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._base.cuda import is_cuda
from .._base.errors import ArgumentError, LimitError
from .._base.memory import free_bytes, parse_size
from .._core import Field
from .._draws.uploads import MOST_BYTES
from .._transport.call import log
from .._transport.reply import numpy_dtype
from .._transport.stats import Stats
from .._view.graph import Column, GraphType
from . import auto_cache
from .maker import Delivered
from .row_cache import Cacheable, Caches, NodeSet, RowCache, row_bytes
from .staging import DeviceRowCache

# A shorter row costs more to look up than to receive.
_WIDE_ROW_BYTES = 64
# Of what is free on a device, the most that one whole column may take.
_SHARE_OF_FREE = 0.25

# Takes each type's bytes a row and the budget, and returns each type's nodes.
AskHottest = Callable[[dict[str, int], int], Mapping[str, NDArray[np.int64]]]


def _parse(given: Any) -> int | float | Literal["auto"] | None:
    """A count of bytes, or as a float a share of the rows."""
    if given is None:
        return None
    if isinstance(given, str):
        if given == "auto":
            return "auto"
        # "0.2" would be no bytes.
        if (size := parse_size(given)) is not None and (size or "." not in given):
            return size
    elif isinstance(given, numbers.Integral):
        if given is not True and 0 <= int(given) < 1 << 63:
            return int(given)
    elif isinstance(given, numbers.Real) and 0 <= float(given) <= 1:
        return float(given)
    raise ArgumentError(
        "cache is an int of bytes, a size such as '2GB', a float up to 1.0 for a share of the "
        f"rows, or 'auto', not {given!r}"
    )


def stored_row_bytes(column: Column) -> int:
    return math.prod(column.shape[1:]) * numpy_dtype(column.dtype).itemsize


def _with_rows(delivered: Sequence[Delivered]) -> list[Delivered]:
    of_nodes = (each for each in delivered if each.column.kind == "node_column")
    return [each for each in of_nodes if math.prod(each.column.shape)]


def _wide(delivered: Sequence[Delivered]) -> list[Delivered]:
    return [
        each
        for each in _with_rows(delivered)
        if each.is_x or stored_row_bytes(each.column) >= _WIDE_ROW_BYTES
    ]


def worth_caching(delivered: Sequence[Delivered]) -> list[Delivered]:
    """Those that "auto" covers."""
    return [
        each
        for each in _wide(delivered)
        # An engine in this process reads the store as fast as it would a cache on the host.
        if (is_cuda(each.device) if each.device else not each.column.graph.connection.is_embedded)
        # The server is told the cached nodes in a bit for each.
        and each.column.owner.count <= 8 * MOST_BYTES
    ]


def _empty(source: Cacheable, field: Field, nodes: NodeSet | None, count: int) -> RowCache:
    return (DeviceRowCache if source.device else RowCache)(source, field, nodes, count)


class Caching:
    """What one loader keeps. It is filled for the first epoch, and again if the columns change."""

    def __init__(self, given: Any, processes: int) -> None:
        self._size, self._processes = _parse(given), processes
        self._filled_for: tuple[list[Cacheable], ...] | None = None
        self._caches: Caches = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Caching, (self._size, self._processes)

    @property
    def is_asked_for(self) -> bool:
        return bool(self._size)

    def choose(self, delivered: Sequence[Delivered]) -> tuple[list[Delivered], list[Delivered]]:
        """The columns to keep whole if they fit, and those of which `cache` keeps some rows."""
        if self._size == 0:
            return [], []
        named = [each for each in _with_rows(delivered) if each.is_named]
        if self._size is None:
            return named, []
        if self._size == "auto":
            return named, worth_caching(delivered)
        if not (wide := _wide(delivered)):
            raise ArgumentError(
                f"cache keeps rows of a stored x, or of node columns of {_WIDE_ROW_BYTES} bytes a "
                "row or more, and this loader is sent none; leave it out"
            )
        if isinstance(self._size, int) and self._size < min(
            stored_row_bytes(each.column) for each in wide
        ):
            raise ArgumentError(
                f"cache={self._size} is in bytes, and less than a row; for a share of the rows "
                "pass a float, such as 1.0"
            )
        return named, wide

    def filled(
        self,
        delivered: Sequence[Delivered],
        quantized: Mapping[Column, str],
        ask: AskHottest,
        stats: Stats,
        timeout: float,
    ) -> Caches:
        named, wide = (
            [Cacheable(each.column, quantized.get(each.column), each.device) for each in group]
            for group in self.choose(delivered)
        )
        if (named, wide) == self._filled_for:
            return self._caches
        # Let go first, so that the old rows and the new are not held together.
        self._filled_for, self._caches = None, {}
        started = time.perf_counter()
        wholes = (self._whole(each, stats, timeout) for each in named)
        caches = {cache.source: cache for cache in wholes if cache}
        if fields := {each: each.field(timeout) for each in wide if each not in caches}:
            caches |= self._hottest(fields, ask, stats, timeout)
        if caches:
            stats.fill_seconds += time.perf_counter() - started
        by_key = {cache.field.key: cache for cache in caches.values()}
        self._caches, self._filled_for = by_key, (named, wide)
        return by_key

    def _whole(self, source: Cacheable, stats: Stats, timeout: float) -> RowCache | None:
        connection, count = source.column.graph.connection, source.column.num_rows
        # The views that transforms make have the same rows as columns of their own.
        path = source.column.path
        key = (path, source.column.graph.digests[path], source.transfer_dtype, source.device)
        if key not in (kept := connection.whole_columns):
            if len(connection.clients.users) > 1:
                # The columns of views that `refresh` has replaced are in cycles, and take the room.
                gc.collect()
            field = source.field(timeout)
            room = _SHARE_OF_FREE * free_bytes(source.device)
            ranks = auto_cache.ranks_sharing(source.device, self._processes)
            if count * row_bytes(field) > room / ranks:
                return None
            cache = _empty(source, field, None, count)
            cache.fill(range(count), stats, timeout)
            kept[key] = cache
        found: RowCache = kept[key]
        if found.source != source:
            found = copy.copy(found)
            found.source = source
        return found

    def _hottest(
        self, fields: dict[Cacheable, Field], ask: AskHottest, stats: Stats, timeout: float
    ) -> dict[Cacheable, RowCache]:
        costs: Counter[GraphType] = Counter()
        for source, field in fields.items():
            costs[source.column.owner] += row_bytes(field)
        budget = self._size or 0
        if isinstance(budget, str):
            devices = {source.device for source in fields}
            budget = min(auto_cache.budget_on(each, self._processes) for each in devices)
            if budget < min(costs.values()):
                log.warning("cache='auto' finds no free memory to use; pass a size in its place")
                return {}
        elif isinstance(budget, float):
            budget = sum(int(budget * owner.count) * cost for owner, cost in costs.items())
        hottest = ask({owner.name: cost for owner, cost in costs.items()}, min(budget, 1 << 63))
        # A GPU refuses too much by itself. The host would grant it, and later kill the process.
        on_host = sum(
            row_bytes(field) * len(hottest[source.column.owner.name])
            for source, field in fields.items()
            if source.device is None
        )
        if 0 < (free := free_bytes(None)) < on_host:
            raise LimitError(
                f"the cache would take {on_host:,} bytes, and {free:,} are free; pass a smaller "
                "cache, or a narrower transfer_dtype"
            )
        sets = {owner: NodeSet(owner, hottest[owner.name]) for owner in costs}
        caches = {}
        for source, field in fields.items():
            nodes = hottest[source.column.owner.name]
            caches[source] = _empty(source, field, sets[source.column.owner], len(nodes))
            caches[source].fill(nodes, stats, timeout)
            if self._size == "auto":
                auto_cache.count_in(caches[source])
        return caches
