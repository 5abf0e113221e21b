"""Makes a tensor in this process's memory as its chunks arrive, and writes each value once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.formats import Format
from .._transport.reply import Field
from .node_set import Lookup
from .row_cache import RowCache
from .widening import host_widener

# Of the finished tensor, a step. What a step reads twice stays in the processor's cache, and
# there are few enough steps that taking the GIL for each does not count.
_STEP_BYTES = 2 << 20

Scales = NDArray[np.float32] | None


class HostRows:
    """From narrow rows."""

    def __init__(self, field: Field, array: NDArray[Any], format: Format) -> None:
        self._out = array.reshape(len(array), field.width)
        self._widen = host_widener(field, format) if field.is_narrowed else None
        self._step = max(_STEP_BYTES // max(field.width * array.itemsize, 1), 1)

    def add(self, first: int, rows: NDArray[Any], scales: Scales) -> None:
        """Takes the rows that were sent from `first` on, and their scales."""
        assert self._widen
        out = self._out[first : first + len(rows)]
        for start in range(0, len(rows), self._step):
            step = slice(start, start + self._step)
            self._widen(out[step], rows[step], None if scales is None else scales[step])

    def complete(self) -> None:
        """Runs once all rows have come."""


class CachedHostRows(HostRows):
    """From a cache, and the rows that it lacks.

    A step gathers all its rows from the cache, puts those that were sent over the wrong ones, and
    widens them. So the finished tensor is written in order, and not by two scattered passes.
    """

    def __init__(
        self, field: Field, array: NDArray[Any], format: Format, cache: RowCache, lookup: Lookup
    ) -> None:
        super().__init__(field, array, format)
        self._cache, self._lookup, self._done = cache, lookup, 0
        if self._widen:
            self._narrow = np.empty((min(self._step, len(array)), field.width), cache.rows.dtype)

    def add(self, first: int, rows: NDArray[Any], scales: Scales) -> None:
        places = self._lookup.missing[first : first + len(rows)]
        if len(places):
            self._make(int(places[-1]) + 1, places, rows, scales)

    def complete(self) -> None:
        self._make(len(self._out), self._lookup.missing[:0], self._cache.rows[:0], None)

    def _make(
        self, stop: int, places: NDArray[np.intp], rows: NDArray[Any], scales: Scales
    ) -> None:
        """The rows up to `stop`, of which those at `places` are given."""
        cache, begin, self._done = self._cache, self._done, stop
        slots, all_scales = self._lookup.slots[begin:stop], None
        out, places = self._out[begin:stop], places - begin
        # "clip" reads slot 0 for a missing row. It also spares numpy a buffer for `out`.
        if cache.scales is not None:
            all_scales = cache.scales.take(slots, mode="clip")
            if scales is not None:
                all_scales[places] = scales
        for start in range(0, len(out), self._step):
            step = slice(start, start + self._step)
            narrow = self._narrow[: len(out[step])] if self._widen else out[step]
            cache.rows.take(slots[step], axis=0, out=narrow, mode="clip")
            given = slice(*places.searchsorted((step.start, step.stop)))
            _as_items(narrow)[places[given] - start] = _as_items(rows[given])
            if self._widen:
                self._widen(out[step], narrow, None if all_scales is None else all_scales[step])


def _as_items(rows: NDArray[Any]) -> NDArray[np.void]:
    """numpy scatters these a third faster than rows."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
