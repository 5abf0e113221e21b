"""One pass over a loader, and how far it has come."""

import copy
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._seeds.samplers import Drawn
from .._transport.call import check_not_forked
from .._transport.prefetch import Prefetcher
from .plan import Received

if TYPE_CHECKING:
    from .loader import Loader


@dataclass
class Position:
    """The next batch that the trainer would receive."""

    epoch: int
    batch: int = 0
    drawn: Drawn | None = None
    is_repeat: bool = False
    # With several ranks, a position stays at the end of its epoch, for a checkpoint to save.
    is_over: bool = False
    # Whether an iteration has yielded from here.
    has_moved: bool = False
    # The settings and digests of that iteration, which later assignments do not reach.
    pinned: dict[str, Any] | None = None


class Cursor:
    """Where a loader's next iteration starts. With several ranks only `set_epoch` moves it on."""

    def __init__(self, moves_by_itself: bool) -> None:
        self._moves_by_itself = moves_by_itself
        self.position = Position(epoch=0)
        self.iterations = 0
        # Whether an iteration has taken the position up, and whether it was set after that.
        self._is_taken = self.was_set = False

    def move_to(self, position: Position) -> None:
        self.position, self._is_taken, self.was_set = position, False, True

    def set_epoch(self, epoch: int) -> None:
        position = self.position
        is_kept = epoch == position.epoch and not (position.has_moved or position.is_over)
        self.move_to(position if is_kept else Position(epoch))
        self.position.is_repeat = False

    def end_epoch(self) -> None:
        position, self._is_taken = self.position, False
        if self._moves_by_itself:
            self.position = Position(position.epoch + 1)
        else:
            self.position = Position(position.epoch, position.batch, position.drawn, is_over=True)

    def take(self) -> Position:
        if self._is_taken and (self._moves_by_itself or self.position.has_moved):
            self.end_epoch()
        if self.position.is_over:
            self.position = Position(self.position.epoch, is_repeat=True)
        self.position = copy.copy(self.position)
        self.iterations += 1
        self._is_taken, self.was_set = True, False
        return self.position


class Epoch(Iterator[Any]):
    def __init__(self, loader: "Loader") -> None:
        self._loader, self._is_new = loader, True
        self._take_position()

    def _take_position(self) -> None:
        loader = self._loader
        self._plan, self._seed = loader._prepared_plan(), loader._fixed_seed()
        self._position, self._number = loader._cursor.take(), loader._cursor.iterations
        self._position.pinned = self._plan.pinned()
        # As in torch, a sampler is not asked before the first batch is.
        # Nor is a table, which the script may fill until then.
        self._prefetcher = None if loader._batching.sampler or loader._has_tables else self._start()

    def _start(self) -> Prefetcher[Received]:
        position, batching = self._position, self._loader._batching
        if batching.sampler and position.drawn is None:
            position.drawn = batching.sampler.draw(self._seed, position.epoch)
        steps = range(position.batch, batching.schedule(position.drawn).steps)
        start = self._plan.starter(self._seed, position.epoch, position.drawn)
        return Prefetcher(start, steps, self._loader._prefetch)

    def _before_first_batch(self) -> None:
        cursor = self._loader._cursor
        # Lightning makes its iterator first, and then says which epoch it is for.
        if cursor.was_set and cursor.iterations == self._number:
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
            if loader._cursor.position is self._position:
                loader._cursor.end_epoch()
            raise StopIteration

        def finish(received: Received) -> Any:
            waited = time.perf_counter() - asked
            batch = self._plan.finish(received)
            batch = loader.transform(batch) if loader.transform else batch
            loader.stats._add(received[0], waited)
            return batch

        batch = prefetcher.take(finish)
        self._position.batch, self._position.has_moved = prefetcher.next_index, True
        return batch
