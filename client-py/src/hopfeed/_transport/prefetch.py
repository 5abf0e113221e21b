"""Keeps a few calls ahead of the trainer, and hands their results over in order."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from .call import Call

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """A call starts only once there is room for its result, so no stream ever waits for a reader.

    After an error the same index is asked for again. Dropping the prefetcher cancels its calls.
    """

    def __init__(self, start: Callable[[int], Call[T]], indices: range, ahead: int) -> None:
        self._start, self._ahead = start, ahead
        self.next_index, self._stop = indices.start, indices.stop
        self._calls: deque[Call[T]] = deque()
        self._fill(ahead)

    def _fill(self, wanted: int) -> None:
        while len(self._calls) < min(wanted, self._stop - self.next_index):
            self._calls.append(self._start(self.next_index + len(self._calls)))

    @property
    def is_finished(self) -> bool:
        return self.next_index >= self._stop

    def take(self, finish: Callable[[T], object]) -> object:
        """The next result, which counts as taken only if `finish` succeeds on it too."""
        index = self.next_index
        try:
            self._fill(1)
            result = self._calls.popleft().result()
            self.next_index += 1
            self._fill(self._ahead)
            return finish(result)
        except BaseException:
            self.next_index = index
            self._cancel()
            raise

    def _cancel(self) -> None:
        while self._calls:
            self._calls.pop().cancel()

    def __del__(self) -> None:
        self._cancel()
