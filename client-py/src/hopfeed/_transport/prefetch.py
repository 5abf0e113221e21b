"""Keeps a few calls ahead of the trainer, and hands their results over in order."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Pending(Protocol[T_co]):
    """A call in flight. Dropping it cancels it."""

    def work_ahead(self) -> None:
        """Does without waiting what can be done before the result is wanted."""

    def result(self) -> T_co: ...


class Prefetcher(Generic[T_co]):
    """A call starts only once there is room for its result, so no stream ever waits for a reader.

    After an error the same index is asked for again. It has no finalizer, since Python drops a
    Ctrl-C that arrives in one.
    """

    def __init__(self, start: Callable[[int], Pending[T_co]], indices: range, ahead: int) -> None:
        self._start, self._ahead = start, ahead
        self.next_index, self._stop = indices.start, indices.stop
        self._calls: deque[Pending[T_co]] = deque()
        self._fill(ahead)

    def _fill(self, wanted: int) -> None:
        while len(self._calls) < min(wanted, self._stop - self.next_index):
            self._calls.append(self._start(self.next_index + len(self._calls)))

    @property
    def is_finished(self) -> bool:
        return self.next_index >= self._stop

    def take(self, finish: Callable[[T_co], object]) -> object:
        """The next result, which counts as taken only if `finish` succeeds on it too."""
        index = self.next_index
        try:
            self._fill(1)
            result = self._calls.popleft().result()
            self.next_index += 1
            self._fill(self._ahead)
            if self._calls:
                self._calls[0].work_ahead()
            return finish(result)
        except BaseException:
            self.next_index = index
            self._calls.clear()
            raise
