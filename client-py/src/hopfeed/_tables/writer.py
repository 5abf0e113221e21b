"""The thread that holds a table: it sends the writes in order, renews the lease, and lets go."""

import atexit
import copy
import os
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.errors import Error, ForkError
from .._transport.call import log
from .._transport.connection import PinnedConnection, answer_of

# A DoPut takes four times its size of the server's memory.
_PUT_BYTES = 8 << 20
# With this much unsent, the next write waits.
_MOST_QUEUED_BYTES, _MOST_QUEUED_WRITES = 64 << 20, 32
# So that two in a row may fail.
_RENEWALS_PER_LEASE = 4
_EXIT_SECONDS = 10.0


@dataclass
class Write:
    ids: NDArray[np.int64]
    rows: NDArray[Any]
    made_at: float
    # Threads wait for the event, and calls for the latch, until it has been applied or has failed.
    ended: threading.Event = field(default_factory=threading.Event)
    latch: _core.Latch = field(default_factory=_core.Latch)


_running: set["Writer"] = set()
# A forked child has none of their threads.
os.register_at_fork(after_in_child=_running.clear)


def writers_of(table: str) -> list["Writer"]:
    """A process may hold a table several times."""
    return [
        writer for writer in _running.copy() if writer.table == table and not writer.is_abandoned
    ]


def wait_for_dropped(job: str, name: str) -> None:
    """Until the server knows of the holds on such a table that this process has given up."""
    for writer in _running.copy():
        if (writer.job, writer.name) == (job, name) and writer.is_ending:
            writer.join()


class Writer:
    """It has no reference to its `Table`, whose end stops it."""

    def __init__(
        self, connection: PinnedConnection, job: str, name: str, opened: dict[str, Any], holder: str
    ) -> None:
        self.table: str = opened["table"]
        self._connection, self.job, self.name = connection, job, name
        self._hold = {"table": self.table, "holder": holder}
        self._rest_seconds = opened["lease_seconds"] / _RENEWALS_PER_LEASE
        self._sequence, self.is_abandoned, self._is_stopped = 0, False, False
        self._unsent: deque[Write] = deque()
        self._failure: Exception | None = None
        self._lock = threading.Lock()
        # True for a write, and False to stop. The garbage collector may put into it at any time.
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hopfeed-table", daemon=True)
        self._process = os.getpid()
        _running.add(self)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def _check_not_inherited(self) -> None:
        if self.is_inherited:
            raise ForkError(
                f"the table {self.name!r} was opened before the process was forked, and is the "
                "parent's; open it in the child"
            )

    def add(self, ids: NDArray[np.int64], rows: NDArray[Any], made_at: float) -> None:
        self._check_not_inherited()
        while True:
            with self._lock:
                self._raise_failure()
                size = sum(each.ids.nbytes + each.rows.nbytes for each in self._unsent)
                if size < _MOST_QUEUED_BYTES and len(self._unsent) < _MOST_QUEUED_WRITES:
                    self._unsent.append(Write(ids, rows, made_at))
                    self._signals.put(True)
                    return
                oldest = self._unsent[0].ended
            oldest.wait()

    def unfinished(self) -> list[Write]:
        """The last write so far, unless it has ended."""
        self._check_not_inherited()
        with self._lock:
            return [self._unsent[-1]] if self._unsent else []

    def raise_failure(self, keeps: bool) -> None:
        """Once for each failure unless it `keeps` it, and so only on a thread of the script's."""
        self._check_not_inherited()
        with self._lock:
            if keeps and self._failure:
                raise copy.copy(self._failure)
            self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def stop(self) -> None:
        """After the writes so far. It does not wait."""
        self._is_stopped = True
        self._signals.put(False)

    @property
    def is_ending(self) -> bool:
        """Not if it is abandoned, since it may then wait long for a server that is gone."""
        return self._is_stopped and not self.is_abandoned

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            while self._take_turn():
                pass
            # Failing that, the lease runs out.
            with suppress(Error):
                answer_of(self._connection.start_action("close_table", self._hold))
            if self._failure and not self.is_abandoned:
                log.warning("%s", self._failure)
        finally:
            _running.discard(self)

    def _take_turn(self) -> bool:
        try:
            goes_on = self._signals.get(timeout=self._rest_seconds)
        except queue.Empty:
            with suppress(Error):
                # If the table is lost, its next use says so.
                answer_of(self._connection.start_action("renew_table", {"table": self.table}))
            return True
        if self._unsent:
            self._send_oldest()
        return goes_on

    def _send_oldest(self) -> None:
        write = self._unsent[0]
        failure: Exception | None = None
        step = max(1, _PUT_BYTES // (write.ids.itemsize + write.rows[0].nbytes))
        try:
            for start in range(0, len(write.ids), step):
                if self.is_abandoned:
                    break
                ids, rows = write.ids[start : start + step], write.rows[start : start + step]
                self._sequence += 1
                age = time.monotonic() - write.made_at
                about = {"sequence": self._sequence, "num_rows": len(ids), "age_seconds": age}
                self._connection.write(self._hold | about, ids, rows)
        except Error as error:
            failure = type(error)(
                f"a write to the table {self.name!r} failed, and those queued behind it were "
                f"dropped: {error}"
            )
        except Exception as error:
            failure = error
        with self._lock:
            self._failure = failure
            for _ in range(len(self._unsent) if failure else 1):
                write = self._unsent.popleft()
                write.ended.set()
                write.latch.open()


@atexit.register
def _release_tables() -> None:
    writers = list(_running)
    for writer in writers:
        writer.stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    for writer in writers:
        writer.join(max(0.0, deadline - time.monotonic()))
        if writer.unfinished():
            log.warning("the process ends with writes to a table unsent; call flush() before")
