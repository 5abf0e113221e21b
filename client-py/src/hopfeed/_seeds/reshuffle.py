"""Another order for one rank's share of an epoch, which takes no seed from the other ranks."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .order import in_blocks, in_list_order, shuffled
from .samplers import Drawn
from .schedule import GivenBatches, Schedule

PositionsAt = Callable[[NDArray[np.int64]], NDArray[np.int64]]


class ReshuffledShare:
    """The positions at the places of this rank's batches, worked out as they are asked for.

    The rank's own places are numbered as slots: first those of the full steps, then the tail.
    With `keeps_runs` they only start at another slot, so that a community's seeds stay together.
    """

    def __init__(
        self, schedule: Schedule, positions_at: PositionsAt, seed: int, keeps_runs: bool
    ) -> None:
        self._schedule, self._positions_at, self._seed = schedule, positions_at, seed
        size, ranks, length = schedule.batch_size, schedule.ranks, schedule.length
        self._stride, self._first = size * ranks.size, size * ranks.rank
        self._in_full_steps = schedule.full_steps * size
        indices = range(schedule.full_steps * ranks.size, schedule.steps * ranks.size)
        last = (schedule.places(index) for index in indices[ranks.rank :: ranks.size])
        tail = [place for places in last for place in places if place < length]
        if schedule.drop_last:
            # Otherwise the same seeds would be left out of every iteration.
            tail += range(schedule.steps * self._stride + ranks.rank, length, ranks.size)
        self._tail = np.array(tail, np.int64)
        self._count = self._in_full_steps + len(tail)
        self._at_slots = (
            self._rotated if keeps_runs else in_blocks(self._reshuffled, self._count, size)
        )

    def _reshuffled(self, slots: range) -> NDArray[np.int64]:
        return self._positions_of(shuffled(slots, self._count, self._seed, 0))

    def _rotated(self, slots: range) -> NDArray[np.int64]:
        return self._positions_of((in_list_order(slots) + self._seed % self._count) % self._count)

    def _positions_of(self, others: NDArray[np.int64]) -> NDArray[np.int64]:
        steps, within = np.divmod(others, self._schedule.batch_size)
        places = steps * self._stride + self._first + within
        is_in_tail = others >= self._in_full_steps
        places[is_in_tail] = self._tail[others[is_in_tail] - self._in_full_steps]
        return self._positions_at(places)

    def __len__(self) -> int:
        return self._schedule.length

    def __getitem__(self, places: slice) -> NDArray[np.int64]:
        step, within = divmod(places.start, self._stride)
        if step < self._schedule.full_steps:
            slot = step * self._schedule.batch_size + within - self._first
        else:
            slot = self._in_full_steps + int(np.searchsorted(self._tail, places.start))
        # Padding is at another rank's place, and any seed will do for it.
        if not 0 <= slot < self._count:
            return self._positions_at(np.arange(places.start, places.stop))
        return self._at_slots(range(slot, slot + places.stop - places.start))


def reshuffled_batches(schedule: GivenBatches, drawn: Drawn, seed: int) -> Drawn:
    """This rank's batches change places with each other, and stay whole."""
    ranks, stops = schedule.ranks, schedule.stops
    batches = np.split(drawn.positions[:], stops[:-1])
    own = batches[ranks.rank :: ranks.size]
    order = shuffled(range(len(own)), len(own), seed, 0)
    batches[ranks.rank :: ranks.size] = [own[each] for each in order]
    return Drawn(np.concatenate(batches), list(accumulate(map(len, batches))))
