"""A writable table on one server, with a row for each node of a type."""

import math
import numbers
import os
import time
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import one_of, whole_number
from .._base.errors import ArgumentError, LostTableError
from .._transport import messages
from .._transport.connection import PinnedConnection, answer_of
from .._transport.reply import numpy_dtype
from .._view.graph import GraphType
from .home import Agree, choose_home, find_home
from .rows import DTYPES, checked_ids, checked_rows
from .writer import Write, Writer, wait_for_dropped, writers_of

LEASE_SECONDS = 300.0

# A read fits a client's share of a server in a container of 512 MiB.
_READ_BYTES, _READ_ROWS = 16 << 20, 1 << 18

# By open table, its job and its server.
_homes: weakref.WeakKeyDictionary["Table", tuple[str, str]] = weakref.WeakKeyDictionary()


class Table:
    """Makes a table of zeros, or joins the one that has this job and name.

    It is released by `close`, at garbage collection, or at exit. `same_as` is the id of a table
    that has to be there. With `must_hear_all`, none is made while a replica is silent. With
    `is_finite`, it refuses NaN and infinity.
    """

    owner: GraphType
    job: str
    name: str
    width: int
    dtype: str
    # To the replica that holds it, and that server's id.
    connection: PinnedConnection
    server: str
    _is_finite: bool
    _writer: Writer

    def __init__(
        self,
        owner: GraphType,
        job: str,
        name: str,
        width: int,
        dtype: Any = "float32",
        lease: float = LEASE_SECONDS,
        *,
        agree: Agree | None = None,
        same_as: str | None = None,
        must_hear_all: bool = False,
        is_finite: bool = False,
    ) -> None:
        if not (isinstance(lease, numbers.Real) and 0 < float(lease) < math.inf):
            raise ArgumentError(f"lease is a positive number of seconds, not {lease!r}")
        self.owner, self.job, self.name, self._is_finite = owner, job, name, is_finite
        self.width = whole_number("width", width, 1, 32)
        self.dtype = one_of("dtype", _dtype_name(dtype), DTYPES)
        holder = os.urandom(16).hex()
        request = {
            **owner.graph.stored_request([owner]),
            "job": job,
            "name": name,
            "node_type": owner.name,
            "width": self.width,
            "dtype": self.dtype,
            "holder": holder,
            "lease_seconds": float(lease),
        }
        # Otherwise chance would decide whether it starts with the rows of one that was dropped.
        wait_for_dropped(job, name)
        homes = {server for own, server in _homes.copy().values() if own == job}
        self.connection, self.server = (
            find_home(owner.graph.connection, request, same_as)
            if same_as
            else choose_home(owner.graph.connection, request, homes, agree, must_hear_all)
        )
        opened = self.connection.action("open_table", request)
        self.id: str = opened["table"]
        self.lease: float = opened["lease_seconds"]
        self.is_new: bool = opened.get("is_new", False)
        self.is_on_disk: bool = opened.get("is_on_disk", False)
        self._writer = Writer(self.connection, job, name, opened, holder)
        self._stop: weakref.finalize[[], Table] = weakref.finalize(self, self._writer.stop)
        if opened["server"] != self.server or same_as not in (None, self.id):
            self.close()
            raise LostTableError(
                f"the table {name!r} was lost while it was opened: {self.connection.uri} has "
                "restarted, or is a balancer; connect to the replicas' own addresses"
            )
        _homes[self] = job, self.server

    def write(self, ids: Any, rows: Any) -> None:
        """Checks and copies them, and sends them in the background. It waits if much is unsent."""
        made_at = time.monotonic()
        self.check()
        ids = checked_ids(ids, self.owner.count)
        rows = checked_rows(rows, (len(ids), self.width), self.dtype, self._is_finite)
        if len(ids):
            self._writer.add(ids, rows, made_at)

    def unfinished_writes(self) -> list[Write]:
        """Once these have ended, so have all of this process's writes so far."""
        return [write for writer in writers_of(self.id) for write in writer.unfinished()]

    def check(self, keeps_failure: bool = False) -> None:
        """Raises the error of a write that has failed since the last check."""
        if not self._stop.alive:
            raise ArgumentError(f"the table {self.name!r} is closed; open it again")
        for writer in {self._writer, *writers_of(self.id)}:
            writer.raise_failure(keeps_failure)

    def flush(self) -> None:
        for write in self.unfinished_writes():
            write.ended.wait()
        self.check()

    def read(self, ids: Any) -> NDArray[Any]:
        """After a flush. `ids` may be a range. bfloat16 comes as its bits, in uint16."""
        count = self.owner.count
        if not (isinstance(ids, range) and ids.step == 1 and 0 <= ids.start <= ids.stop <= count):
            ids = checked_ids(ids, count)
        self.flush()
        dtype = numpy_dtype(self.dtype)
        step = max(1, min(_READ_ROWS, _READ_BYTES // (self.width * dtype.itemsize)))
        if 0 < len(ids) <= step:
            return self._read(ids)
        rows = np.empty((len(ids), self.width), dtype)
        for start in range(0, len(ids), step):
            rows[start : start + step] = self._read(ids[start : start + step])
        return rows

    def _read(self, ids: range | NDArray[np.int64]) -> NDArray[Any]:
        read = messages.rows_at(ids) | {"table": self.id}
        request = self.owner.graph.stored_request([self.owner]) | {"read": read}
        [rows] = self.connection.get(request).arrays.values()
        return rows

    def renew(self) -> None:
        """Fails if the table is lost. It does not wait for a server that is not there."""
        answer_of(self.connection.start_action("renew_table", {"table": self.id}))

    def abandon(self) -> None:
        """Lets go of it without waiting, and drops the writes that are not yet sent."""
        self._writer.is_abandoned = True
        self._stop()
        _homes.pop(self, None)

    def close(self) -> None:
        """Flushes, and lets go of the table, which ends with its last holder."""
        if not self._stop.alive or self._writer.is_inherited:
            return
        try:
            self.flush()
        finally:
            self._stop()
            _homes.pop(self, None)
            self._writer.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _dtype_name(dtype: Any) -> str:
    """Of torch's, numpy's, or a name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
