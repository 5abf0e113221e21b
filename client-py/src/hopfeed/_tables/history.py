"""`History`."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._base.errors import (
    ArgumentError,
    DeadlineError,
    Error,
    GraphChangedError,
    LostTableError,
    UnavailableError,
)
from .._base.formats import Format, from_numpy, to_numbers
from .._base.type_keys import find_type
from .._transport.access import File
from .._transport.description import saved_version
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .files import RowsAt, parts, save_rows, saved_rows
from .job import find_job
from .rows import checked_rows
from .table import LEASE_SECONDS, Table


@contextmanager
def at_one_server() -> Iterator[None]:
    """Says why the other replicas were not asked."""
    try:
        yield
    except (UnavailableError, DeadlineError) as error:
        raise type(error)(
            f"{error}. A History is on one server, for which no replica can stand in; if that one "
            "has ended, load the History from a checkpoint"
        ) from None


class History:
    """A table on the server with a row for each node, at first of zeros.

    Each one that a process opens is a new table. The ranks of a job share their first of a name,
    their second, and so on. It ends when the last of them has closed it, dropped it or exited, or
    when none has been heard from for `lease` seconds.

    It has the nodes of its view's version. To go on with more nodes after `data.refresh()`, open
    one with the new view, and give that this one's `state_dict()`.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`.
        name: Tells it from the job's other tables.
        width: Values in a row.
        node_type: Needed where there are several.
        dtype: ``"float32"``, ``"float16"`` or ``"bfloat16"``, in which rows are kept and travel.
        job: A secret that the ranks know. By default ``HOPFEED_JOB``; or else one that the ranks
            of torchrun or `torch.distributed` agree on; or else one of this process.
        lease: It is renewed in the background, so it only says how long a killed job's table stays.
    """

    def __init__(
        self,
        data: RemoteData | tuple[Any, Any],
        name: str,
        width: int,
        *,
        node_type: str | None = None,
        dtype: Any = "float32",
        job: str | None = None,
        lease: float = LEASE_SECONDS,
    ) -> None:
        data = checked_view(data)
        if not (isinstance(name, str) and name):
            raise ArgumentError(f"a History's name is some text, not {name!r}")
        self._owner, self._format = _node_type(data, node_type), data._format
        self._job = find_job(job, data._graph.connection.is_embedded)
        self._lease, self._is_closed = lease, False
        self.name, self.width, self.dtype = name, width, dtype
        self._held: Table | None = None
        self._is_pickled = False
        # The edges that its latest loader may see, and those of each loader that led to a write.
        self._edges: str | None = None
        self._written_from: frozenset[str] = frozenset()
        # Its `edges` are those of the thread's own latest batch, since another thread may score.
        self._of_thread = threading.local()
        with self._job.next_table(self._owner.graph.name, name) as self._table_name:
            self._hold(self._open(must_hear_all=self._job.has_ranks_without_store))

    def _open(self, same_as: str | None = None, must_hear_all: bool = False) -> Table:
        return Table(
            *(self._owner, self._job.key, self._table_name, self.width, self.dtype, self._lease),
            agree=self._job.agree_on_server,
            same_as=same_as,
            must_hear_all=must_hear_all,
            is_finite=True,
        )

    def _hold(self, table: Table) -> Table:
        self._held, self._id, self.width, self.dtype = table, table.id, table.width, table.dtype
        return table

    @property
    def _table(self) -> Table:
        if self._is_closed:
            raise ArgumentError(f"the History {self.name!r} is closed; open it again")
        return self._held or self._hold(self._open(same_as=self._id))

    def __getstate__(self) -> dict[str, Any]:
        self._is_pickled = True
        return vars(self) | {"_held": None, "_of_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _of_thread=threading.local())
        # A pickle in a checkpoint outlives its table. Its first use says so, unless that is `load`.
        with suppress(Error):
            if not self._is_closed:
                self._hold(self._open(same_as=self._id))

    @property
    def node_type(self) -> str:
        return self._owner.name

    @property
    def shape(self) -> tuple[int, int]:
        return self._owner.count, self.width

    @property
    def is_on_disk(self) -> bool:
        """Whether it lies in the server's scratch file, since its memory for tables is used up."""
        return self._table.is_on_disk

    def __repr__(self) -> str:
        return f"History({self.name!r}, {self.node_type}: {self.dtype} {list(self.shape)})"

    def write(self, n_id: Any, rows: Any) -> None:
        """Sets these nodes' rows. They are checked and copied now, and sent in the background.

        If sending fails, the next write, flush, read or batch raises the error.
        """
        with at_one_server():
            self._table.write(n_id, rows)
        if (edges := getattr(self._of_thread, "edges", self._edges)) is not None:
            self._written_from |= {edges}

    def _read_with(self, edges: str, harmless: set[str] | None) -> None:
        """Notes the edges that a loader of it may see. A row sums up the edges that led to it.

        `harmless` are the edges that rows may come from, or None if the loader holds none out.
        """
        if harmless is not None and not self._written_from <= harmless:
            raise ArgumentError(
                f"the History {self.name!r} was written from the batches of a loader with another "
                "edge_mask, split or edge types, so its rows may show edges that this one holds "
                "out; give each loader a History of its own"
            )
        self._edges = self._of_thread.edges = edges

    def flush(self) -> None:
        """Waits until the server has this process's writes."""
        with at_one_server():
            self._table.flush()

    def __getitem__(self, nodes: Any) -> Any:
        """The rows of a node, a list, a slice or a mask, after this process's writes."""
        rows = self._read(self._ids(nodes), self._format)
        return rows if isinstance(nodes, slice) or np.ndim(nodes) else rows[0]

    def _read(self, ids: range | NDArray[Any], format: Format) -> Any:
        with at_one_server():
            return from_numpy(self._table.read(ids), self.dtype, format)

    def _ids(self, nodes: Any) -> range | NDArray[Any]:
        if isinstance(nodes, slice):
            return range(self._owner.count)[nodes]
        if isinstance(nodes, tuple):
            raise ArgumentError("a History is indexed by nodes alone; write history[nodes][:, ...]")
        ids = np.atleast_1d(to_numbers(nodes))
        return np.flatnonzero(ids) if ids.dtype == bool and ids.shape == self.shape[:1] else ids

    def state_dict(self) -> dict[str, Any]:
        """All rows, in this process's memory. `save` needs little."""
        return {"rows": self[:], "digest": self._digest, "version": self._owner.graph.version}

    @property
    def _digest(self) -> str:
        return self._owner.graph.digests[self._owner.name]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `load`. The state may be of an earlier version, and later nodes then get zeros."""
        if not (isinstance(state, Mapping) and {"rows", "digest"} <= state.keys()):
            raise ArgumentError("this is not a History's state_dict, which has rows and digest")
        rows, expected = state["rows"], (self._saved_count(state), self.width)
        if (shape := tuple(np.shape(rows))) != expected:
            raise ArgumentError(
                f"the state has the shape {list(shape)}, and the table {list(expected)}; open a "
                "History of that width"
            )

        def rows_at(part: range) -> Any:
            saved = rows[part.start : part.stop]
            if missing := len(part) - len(saved):
                return np.pad(to_numbers(saved), ((0, missing), (0, 0)))
            return saved

        self._restore(rows_at)

    def _saved_count(self, state: Mapping[str, Any]) -> int:
        """The versions that a store lists have only added nodes, since a build drops them all."""
        graph, version = self._owner.graph, saved_version(state)
        if state["digest"] == self._digest:
            return self._owner.count
        problem = f"the state was saved for other nodes than these of {self.node_type!r}"
        if version > graph.version > 0:
            raise GraphChangedError(f"{problem}; connect or open with version={version}")
        if version < graph.version:
            try:
                then = graph.connection.describe(graph.name, version)
            except GraphChangedError as error:
                raise GraphChangedError(f"{problem}, and {error}") from None
            for each in then["node_types"]:
                if (each["name"], each["digest"]) == (self.node_type, state["digest"]):
                    return int(each.get("num_nodes", 0))
        raise GraphChangedError(f"{problem}; serve the earlier store")

    def save(self, path: File) -> None:
        """Writes a `.npy` file, whole or not at all. bfloat16 is saved as float32."""
        save_rows(path, self.shape, lambda part: self._read(part, "numpy"))

    def load(self, path: File) -> None:
        """Replaces all rows by those of a `.npy` file. A table that was lost is made anew."""
        with saved_rows(path, self.shape) as rows_at:
            self._restore(rows_at)

    def _restore(self, rows_at: RowsAt) -> None:
        for part in parts(self.shape):
            checked_rows(rows_at(part), (len(part), self.width), self.dtype, is_finite=True)
        try:
            table = self._table
            table.renew()
        except (LostTableError, UnavailableError, DeadlineError):
            if self._held:
                self._held.abandon()
            # Until a new one is filled, this stays lost.
            self._held, table = None, self._open()
        # It no longer matters if an earlier write has failed.
        with suppress(Error):
            table.flush()
        for part in parts(self.shape):
            table.write(np.arange(part.start, part.stop), rows_at(part))
        table.flush()
        self._hold(table)

    def close(self) -> None:
        """Flushes, and lets go of the table."""
        held, self._held, self._is_closed = self._held, None, True
        if held:
            held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _node_type(data: RemoteData, given: Any) -> GraphType:
    if given is None and len(data.node_types) != 1:
        raise ArgumentError(f"a History is of one node type; pass node_type from {data.node_types}")
    key = data.node_types[0] if given is None else find_type(given, data.node_types, "node type")
    return data._graph.types[key]
