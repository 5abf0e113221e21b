"""Where the tensors of a batch go. On their way, rows are widened and joined with the cache's."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from .._base.cuda import SideStreams, is_cuda
from .._base.errors import ServerError
from .._base.formats import Format
from .._transport.pool import BufferPool
from .._transport.reply import IDS, Field, Key, Landing, Piece, numpy_dtype
from .caching import Caches
from .host_rows import CachedHostRows, HostRows
from .node_set import Lookup, NodeSet, all_found
from .row_cache import RowCache, row_bytes
from .staging import upload


@dataclass(frozen=True)
class Route:
    """What the landings of one epoch share."""

    format: Format
    caches: Caches
    # The tensors that are finished on another device.
    devices: dict[Key, Any]
    streams: SideStreams
    pinned_pool: BufferPool


class BatchLanding(Landing):
    def __init__(self, fields: list[Field], pool: BufferPool, route: Route) -> None:
        route.streams.enter()
        self._route, self._format, self._caches = route, route.format, route.caches
        self._staged = route.devices | {
            field.scales: route.devices[field.key]
            for field in fields
            if field.scales and field.key in route.devices
        }
        self._lookups: dict[NodeSet, Lookup] = {}
        # The tensors that are made here from what is sent, each begun with its first rows.
        self._made: dict[Key, HostRows | None] = {}
        # Of a column that is cached whole, no rows are sent.
        unsent = [each.field for each in self._caches.values() if each.nodes is None]
        super().__init__(fields + unsent, pool)

    def _make_room(self, field: Field) -> None:
        if device := self._staged.get(field.key):
            pool = self._route.pinned_pool if is_cuda(device) else self._pool
            self.arrays[field.key] = pool.empty(field.key, field.shape, numpy_dtype(field.dtype))
        elif field.is_narrowed or field.key in self._caches:
            self._made[field.key] = None
        else:
            super()._make_room(field)

    def place_for(self, field: Field, offset: int, count: int) -> NDArray[Any] | None:
        return None if field.key in self._made else super().place_for(field, offset, count)

    def take(self, pieces: list[Piece]) -> None:
        # Scales come after their rows, in the same message.
        super().take([piece for piece in pieces if piece[0].key not in self._made])
        for field, offset, values in pieces:
            if field.key in self._made:
                self._add(field, offset, values)

    def _add(self, field: Field, offset: int, values: NDArray[Any]) -> None:
        first, (count, rest) = offset // field.width, divmod(len(values), field.width)
        if rest or (field.scales and self.received[field.scales] < first + count):
            raise ServerError("the server sent part of a row, or a row without its scale")
        scales = self.arrays[field.scales][first : first + count] if field.scales else None
        self._rows(field).add(first, values.reshape(count, field.width), scales)

    def _rows(self, field: Field) -> HostRows:
        rows = self._made[field.key] = self._made[field.key] or self._begin(field)
        return rows

    def _begin(self, field: Field) -> HostRows:
        dtype, cache = numpy_dtype(field.wide_dtype), self._caches.get(field.key)
        if cache is None:
            array = self.arrays[field.key] = self._pool.empty(field.key, field.shape, dtype)
            return HostRows(field, array, self._format)
        lookup = self._look_up(field, cache)
        shape = (len(lookup.slots), *field.shape[1:])
        array = self.arrays[field.key] = self._pool.empty(field.key, shape, dtype)
        return CachedHostRows(field, array, self._format, cache, lookup)

    def _look_up(self, field: Field, cache: RowCache) -> Lookup:
        """Once for each column. It fails unless the server left out just what the cache has."""
        ids = (field.key[0], "n_id")
        if not self.is_full(ids):
            raise ServerError("the server sent a cached column before its n_id")
        if cache.nodes and cache.nodes not in self._lookups:
            self._lookups[cache.nodes] = cache.nodes.find(self.arrays[ids])
        lookup = self._lookups[cache.nodes] if cache.nodes else all_found(self.arrays[ids])
        lacking = replace(cache.field, shape=(len(lookup.missing), *cache.field.shape[1:]))
        if field != lacking:
            raise ServerError(
                f"the server sent {field.key[1]!r} as {field.dtype} {list(field.shape)}, and the "
                f"cache lacks {lacking.dtype} {list(lacking.shape)}"
            )
        self.hit_bytes += (len(lookup.slots) - len(lookup.missing)) * row_bytes(field)
        self.missed_bytes += len(lookup.missing) * row_bytes(field)
        return lookup

    def complete(self) -> None:
        for key in self._made:
            self._rows(self.fields[key]).complete()
        try:
            for key, device in self._route.devices.items():
                self.on_device[key] = self._upload(self.fields[key], device)
        finally:
            # Until then, copies read the arrays and kernels the caches.
            self._route.streams.synchronize()
        for key in self._staged:
            if key[1] not in IDS:
                del self.arrays[key]

    def _upload(self, field: Field, device: Any) -> Any:
        cache = self._caches.get(field.key)
        cached = (cache, self._look_up(field, cache)) if cache else None
        scales = self.arrays.get(field.scales) if field.scales else None
        return upload(field, self.arrays[field.key], scales, cached, device)
