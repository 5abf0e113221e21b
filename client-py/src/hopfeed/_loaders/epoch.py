"""One pass over a loader."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .._transport.call import check_not_forked
from .._transport.prefetch import Prefetcher
from .._transport.stats import Stats
from .contents import Received
from .plan import Plan
from .state import Cursor


class _Loader(Protocol):
    """A script may replace these at any time."""

    transform: Callable[[Any], Any] | None
    stats: Stats

    def __len__(self) -> int: ...


class Epoch(Iterator[Any]):
    def __init__(
        self, loader: _Loader, cursor: Cursor, begin: Callable[[], tuple[Plan, int]]
    ) -> None:
        """`begin` returns a plan that is ready for its first batch, and the loader's seed."""
        self._loader, self._cursor, self._begin, self._is_new = loader, cursor, begin, True
        self._take_position()

    def _take_position(self) -> None:
        self._plan, self._seed = self._begin()
        self._position, self._number = self._cursor.take(), self._cursor.iterations
        self._position.pinned = self._plan.pinned()
        # As in torch, a sampler is not asked before the first batch is.
        # Nor is a table, which the script may fill until then.
        waits = self._plan.options.batching.sampler or self._plan.extras.has_tables
        self._prefetcher = None if waits else self._start()

    def _start(self) -> Prefetcher[Received]:
        position, batching = self._position, self._plan.options.batching
        if batching.sampler and position.drawn is None:
            position.drawn = batching.sampler.draw(self._seed, position.epoch)
        steps = range(position.batch, batching.schedule(position.drawn).steps)
        start = self._plan.starter(self._seed, position.epoch, position.drawn, self._loader.stats)
        return Prefetcher(start, steps, self._plan.options.prefetch)

    def _before_first_batch(self) -> None:
        # Lightning makes its iterator first, and then says which epoch it is for.
        if self._cursor.was_set and self._cursor.iterations == self._number:
            self._take_position()
        if self._position.is_repeat:
            warnings.warn(
                f"epoch {self._position.epoch} is repeated with the same batches; with "
                "world_size > 1, call loader.set_epoch(epoch) on every rank before each epoch",
                stacklevel=3,
            )
        self._is_new = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        check_not_forked()
        loader, asked = self._loader, time.perf_counter()
        if self._is_new:
            self._before_first_batch()
        prefetcher = self._prefetcher = self._prefetcher or self._start()
        if prefetcher.is_finished:
            if self._cursor.position is self._position:
                self._cursor.end_epoch()
            raise StopIteration

        def finish(received: Received) -> Any:
            waited = time.perf_counter() - asked
            batch = self._plan.contents.finish(received)
            batch = loader.transform(batch) if loader.transform else batch
            loader.stats._add(received.reply, waited)
            return batch

        batch = prefetcher.take(finish)
        self._position.batch, self._position.has_moved = prefetcher.next_index, True
        return batch
