"""Runs a blocking network call on a thread, so that waiting for it can time out or be interrupted.

pyarrow offers only a deadline for a whole call, which a large batch on a slow link would miss.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from .._base.errors import Error, ForkError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 2.0


class Progress:
    """What a call's thread shares with its owner."""

    def __init__(self) -> None:
        self.steps = 0
        self.cancelled = False
        # How long the owner has been blocked on it. A batch that nobody wants yet has no deadline.
        self.waited = 0.0
        # Set while the call does something that may take long without a sign of progress.
        self.is_patient = False
        # Set while a replica is given columns or builds indexes, which may take as long.
        self.is_preparing = False
        self.has_prepared_alternative: Callable[[], bool] = lambda: False
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

    @property
    def has_deadline(self) -> bool:
        return not self.is_patient and (not self.is_preparing or self.has_prepared_alternative())

    def interrupt_with(self, interrupt: Callable[[], None] | None) -> None:
        """Says how to unblock the call from now on."""
        with self._lock:
            self._interrupt = interrupt
            if self.cancelled and interrupt:
                interrupt()

    def cancel(self) -> None:
        self.cancelled = True
        # The garbage collector may cancel on the thread that holds the lock. Then, and in any
        # other race, the holder or the next chunk sees the flag.
        if self._lock.acquire(blocking=False):
            try:
                if self._interrupt:
                    self._interrupt()
            finally:
                self._lock.release()


_running: dict[threading.Thread, Progress] = {}
_grpc_process: int | None = None


def is_forked() -> bool:
    return _grpc_process not in (None, os.getpid())


def check_not_forked() -> None:
    if is_forked():
        raise ForkError(
            "this process was forked after hopfeed was used, and gRPC does not survive a fork; "
            "start it with the 'spawn' method instead (loaders need no worker processes)"
        )


class _Run(Generic[T]):
    """Starts `work` at once."""

    def __init__(self, work: Callable[[Progress], T]) -> None:
        self.progress, self.done = Progress(), threading.Event()
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        thread = threading.Thread(target=self._run, args=(work,), name="hopfeed", daemon=True)
        _running[thread] = self.progress
        thread.start()

    def _run(self, work: Callable[[Progress], T]) -> None:
        try:
            self.results.append(work(self.progress))
        except BaseException as error:
            # Kept, an unwanted error's traceback would hold a half-filled batch in a cycle.
            if not self.progress.cancelled:
                self.errors.append(error)
        finally:
            self.done.set()
            del _running[threading.current_thread()]

    def ends(self, timeout: float) -> bool:
        """Waits for as long as it makes progress."""
        # Counting polls, not reading a clock, forgives the time that this process was suspended.
        progress = self.progress
        idle, steps = 0.0, progress.steps
        while not self.done.wait(_POLL_SECONDS):
            progress.waited += _POLL_SECONDS
            is_idle = steps == progress.steps and progress.has_deadline
            idle = idle + _POLL_SECONDS if is_idle else 0.0
            steps = progress.steps
            if idle >= timeout:
                return False
        return True


class Call(Generic[T]):
    """Starts `work` at once. `on_silence` gives the error for a timeout, or None to start again."""

    def __init__(
        self,
        work: Callable[[Progress], T],
        timeout: float,
        on_silence: Callable[[Progress], Error | None],
    ) -> None:
        global _grpc_process
        check_not_forked()
        _grpc_process = os.getpid()
        self._work, self._timeout, self._on_silence = work, timeout, on_silence
        self._run = _Run(work)

    def result(self) -> T:
        """Waits for as long as the call makes progress. The result can be taken once."""
        check_not_forked()
        try:
            while not self._run.ends(self._timeout):
                self.cancel()
                if error := self._on_silence(self._run.progress):
                    raise error
                self._run = _Run(self._work)
        except BaseException:
            self.cancel()
            raise
        if self._run.errors:
            raise self._run.errors.pop()
        return self._run.results.pop()

    def cancel(self) -> None:
        if not is_forked():
            self._run.progress.cancel()


@atexit.register
def _end_calls() -> None:
    """A thread that leaves C++ while the interpreter shuts down would abort the process."""
    if is_forked():
        return
    running = dict(_running)
    for progress in running.values():
        progress.cancel()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in running:
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
