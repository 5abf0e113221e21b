"""One pass over a loader."""

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .._core import mixed
from .._transport.prefetch import Prefetcher
from .._transport.stats import Stats
from .feed import PendingBatch, PendingBatches
from .plan import Plan
from .seeding import Seeding
from .state import Cursor

Step = PendingBatch | PendingBatches


class _Loader(Protocol):
    """A script may replace these at any time."""

    transform: Callable[[Any], Any] | None
    stats: Stats

    def __len__(self) -> int: ...


class _Timed:
    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self._transform, self.seconds = transform, 0.0

    def __call__(self, batch: Any) -> Any:
        started = time.perf_counter()
        batch = self._transform(batch)
        self.seconds += time.perf_counter() - started
        return batch


class Epoch(Iterator[Any]):
    def __init__(
        self,
        loader: _Loader,
        cursor: Cursor,
        seeding: Seeding,
        begin: Callable[[], Plan],
        starter: Callable[..., Callable[[int], Step]] = Plan.starter,
    ) -> None:
        """`begin` returns a plan that is ready for its first batch."""
        self._loader, self._cursor, self._seeding = loader, cursor, seeding
        self._begin, self._starter, self._is_new = begin, starter, True
        # When the trainer was handed the batch that it is working on.
        self._handed: float | None = None
        self._take_position()

    def _take_position(self) -> None:
        self._plan = self._begin()
        self._position, self._number = self._cursor.take(), self._cursor.iterations
        self._seed = self._position.seed = self._seeding.begin(self._position)
        self._position.pinned = self._plan.pinned()
        # As in torch, a sampler is not asked before the first batch is.
        # Nor is a table, which the script may fill until then.
        waits = self._plan.options.batching.sampler or self._plan.extras.has_tables
        self._prefetcher = None if waits else self._start()

    def _start(self) -> Prefetcher[Step]:
        position, batching = self._position, self._plan.options.batching
        seed, epoch = self._seed.seed, position.epoch - self._seed.first_epoch
        # A rank that begins an epoch again keeps its share of the seeds, and draws anew.
        own_seed = mixed(seed, position.abandoned) if position.abandoned else seed
        if sampler := batching.sampler:
            is_anew = position.abandoned and not position.batch and sampler.has_replacement
            if is_anew or position.drawn is None:
                position.drawn = sampler.draw(own_seed if sampler.has_replacement else seed, epoch)
        drawn = position.drawn
        schedule = batching.schedule(drawn, position.whole_steps)
        # After one peek only the first two steps change places, so that a later checkpoint still
        # fits the ranks that did not peek.
        swaps = batching.is_shuffled and position.abandoned == 1 and schedule.steps > 1
        if swaps:
            own_seed = seed
        elif batching.is_shuffled and position.abandoned:
            order = self._plan.requests.shuffled(batching.length, seed, epoch)
            drawn = batching.reshuffled(drawn, order, mixed(own_seed, epoch, batching.ranks.rank))
            schedule = batching.schedule(drawn)
        start = self._starter(self._plan, own_seed, epoch, drawn, schedule, self._loader.stats)
        return Prefetcher(
            lambda step: start(1 - step if swaps and step < 2 else step),
            range(position.batch, schedule.steps),
            self._plan.options.prefetch,
        )

    def _before_first_batch(self) -> None:
        # Lightning makes its iterator first, and then says which epoch it is for.
        if self._cursor.was_set and self._cursor.iterations == self._number:
            self._take_position()
        self._is_new = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader, asked = self._loader, time.perf_counter()
        if self._handed is not None:
            loader.stats.step_seconds += asked - self._handed
            self._handed = None
        if self._is_new:
            self._before_first_batch()
        prefetcher = self._prefetcher = self._prefetcher or self._start()
        if prefetcher.is_finished:
            self._cursor.end_epoch(self._position)
            raise StopIteration

        # What came before is the start of the epoch, which no batch is to blame for.
        begun = time.perf_counter()
        transform = _Timed(loader.transform) if loader.transform else None

        def finish(pending: Step) -> Any:
            batch = pending.finish(transform)
            stats, self._handed = loader.stats, time.perf_counter()
            stats._add(pending.replies, self._handed - asked, self._plan.setup)
            transformed = transform.seconds if transform else 0.0
            stats.transform_seconds += transformed
            busy = self._handed - begun - pending.idle_seconds - transformed
            stats.finishing_seconds += max(busy, 0.0)
            return batch

        batch = prefetcher.take(finish)
        self._cursor.advance(self._position, prefetcher.is_finished)
        return batch
