"""Batches whose seeds all have one time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._core import mixed
from .order import shuffled
from .samplers import Drawn, Sampler


class SameTimeBatches:
    """Each time's seeds are cut into full batches, and those that are left over are not visited."""

    def __init__(self, times: NDArray[Any], batch_size: int) -> None:
        self.batch_size = batch_size
        _, self._groups, sizes = np.unique(times, return_inverse=True, return_counts=True)
        within = np.arange(len(times)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        # For the seeds in order of time: whether each is in a full batch.
        self._is_kept = within < np.repeat(sizes - sizes % batch_size, sizes)
        self._length = int((sizes // batch_size).sum())
        if len(times) and not self._length:
            raise ArgumentError(
                f"share_same_time makes only full batches of {batch_size}, and no time has more "
                f"than {sizes.max()} rows; lower batch_size, or leave share_same_time out"
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.tolist() for batch in self.of_epoch(0, 0))

    def of_epoch(self, seed: int, epoch: int) -> NDArray[np.int64]:
        """A row of positions for each batch."""
        count, length = len(self._groups), self._length
        order = shuffled(range(count), count, seed, epoch)
        by_time = order[np.argsort(self._groups[order], kind="stable")]
        batches = by_time[self._is_kept].reshape(length, self.batch_size)
        return batches[shuffled(range(length), length, mixed(seed, count), epoch)]


class SameTimeSampler(Sampler):
    """An epoch follows from the loader's seed alone, so a checkpoint need not hold it."""

    def __init__(self, times: NDArray[Any], batch_size: int) -> None:
        super().__init__(SameTimeBatches(times, batch_size), True, len(times), has_ranks=False)
        self.argument = "share_same_time"

    def draw(self, seed: int, epoch: int) -> Drawn:
        positions, size = self.given.of_epoch(seed, epoch).reshape(-1), self.given.batch_size
        return Drawn(positions, list(range(size, len(positions) + 1, size)))

    def state(self, drawn: Drawn) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any], seed: int, epoch: int) -> Drawn:
        return self.draw(seed, epoch)
