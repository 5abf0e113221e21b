"""Which position in the list of seeds each place of an epoch has."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.formats import as_bytes

Order = Callable[[range], NDArray[np.int64]]

# Places worked out at once: few enough not to delay a batch, and enough to amortise a call.
_BLOCK = 1 << 14


def in_list_order(places: range) -> NDArray[np.int64]:
    return np.arange(places.start, places.stop)


def shuffled(
    places: range | NDArray[np.int64], length: int, seed: int, epoch: int
) -> NDArray[np.int64]:
    """The positions in a list of `length` that the engine's epoch visits at these places."""
    positions = in_list_order(places) if isinstance(places, range) else places.copy()
    _core.shuffle(positions, length, seed, epoch)
    return positions


def weighted(places: range, sums: NDArray[np.float64], seed: int, epoch: int) -> NDArray[np.int64]:
    """The positions that an epoch draws at these places, given the running sums of the weights."""
    positions = in_list_order(places)
    _core.draw_weighted(positions, as_bytes(sums), seed, epoch)
    return positions


def in_blocks(order: Order, length: int, stride: int) -> Order:
    """Works ahead, without holding the whole order. A rank's batches are `stride` places apart."""
    if stride > _BLOCK // 4:
        return order
    block, positions = range(0), np.empty(0, np.int64)

    def cached(places: range) -> NDArray[np.int64]:
        nonlocal block, positions
        if places.start < block.start or places.stop > block.stop:
            wanted = range(places.start, min(max(places.stop, places.start + _BLOCK), length))
            block, positions = wanted, order(wanted)
        return positions[places.start - block.start : places.stop - block.start]

    return cached


def wrapped(order: Order, length: int) -> Order:
    """Past its last place, an epoch starts over."""

    def positions(places: range) -> NDArray[np.int64]:
        if places and places.stop <= length:
            return order(places)
        parts, start = [np.empty(0, np.int64)], places.start
        while start < places.stop:
            first = start % length
            parts.append(order(range(first, min(first + places.stop - start, length))))
            start += len(parts[-1])
        return np.concatenate(parts)

    return positions
