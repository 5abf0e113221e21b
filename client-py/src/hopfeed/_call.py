"""Runs a blocking network call on a thread, so that waiting for it can time out or be interrupted.

pyarrow offers only a deadline for a whole call, which a large batch on a slow link would miss.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from ._errors import DeadlineError, ForkError

T = TypeVar("T")

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 2.0


class Progress:
    """What a call's thread shares with its owner."""

    def __init__(self) -> None:
        self.steps = 0
        self.cancelled = False
        # Set while the call does something that may take long without a sign of progress.
        self.is_patient = False
        self._interrupt: Callable[[], None] | None = None
        self._lock = threading.Lock()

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


def _is_forked() -> bool:
    return _grpc_process not in (None, os.getpid())


def check_not_forked() -> None:
    if _is_forked():
        raise ForkError(
            "this process was forked after hopfeed was used, and gRPC does not survive a fork; "
            "start it with the 'spawn' method instead (loaders need no worker processes)"
        )


class Call(Generic[T]):
    """Starts `work` at once."""

    def __init__(self, work: Callable[[Progress], T], uri: str, timeout: float) -> None:
        global _grpc_process
        check_not_forked()
        _grpc_process = os.getpid()
        self._uri, self._timeout = uri, timeout
        self._progress = Progress()
        self._done = threading.Event()
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        thread = threading.Thread(target=self._run, args=(work,), name="hopfeed", daemon=True)
        _running[thread] = self._progress
        thread.start()

    def _run(self, work: Callable[[Progress], T]) -> None:
        try:
            self._results.append(work(self._progress))
        except BaseException as error:
            # Kept, an unwanted error's traceback would hold a half-filled batch in a cycle.
            if not self._progress.cancelled:
                self._errors.append(error)
        finally:
            self._done.set()
            del _running[threading.current_thread()]

    def result(self) -> T:
        """Waits for as long as the call makes progress. The result can be taken once."""
        check_not_forked()
        try:
            self._wait()
        except BaseException:
            self.cancel()
            raise
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def _wait(self) -> None:
        # Counting polls, not reading a clock, forgives the time that this process was suspended.
        idle, steps = 0.0, self._progress.steps
        while not self._done.wait(_POLL_SECONDS):
            is_idle = steps == self._progress.steps and not self._progress.is_patient
            idle = idle + _POLL_SECONDS if is_idle else 0.0
            steps = self._progress.steps
            if idle >= self._timeout:
                raise DeadlineError(
                    f"the server at {self._uri} sent nothing for {self._timeout:g} seconds; "
                    "check that it is running, or connect with a longer timeout"
                )

    def cancel(self) -> None:
        if not _is_forked():
            self._progress.cancel()


@atexit.register
def _end_calls() -> None:
    """A thread that leaves C++ while the interpreter shuts down would abort the process."""
    if _is_forked():
        return
    running = dict(_running)
    for progress in running.values():
        progress.cancel()
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in running:
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))
