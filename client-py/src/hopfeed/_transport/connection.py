"""The way to a graph's engine, and the kinds of call that are made on it."""

import gc
import json
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.errors import Error, UnavailableError
from .._base.formats import as_bytes
from . import messages
from .backends import Embedded, Servers, patience
from .call import log, result_of
from .description import agreed
from .reply import Reply

Answer = dict[str, Any]

_PAUSE_WHILE_BEHIND = 0.25


class Clients:
    """One for each process, a forked one too. The views of a graph's versions share them."""

    def __init__(self, backend: Servers | Embedded, timeout: float) -> None:
        self.backend, self.timeout = backend, timeout
        # It stops the server, where this process started it.
        self.stop_server: Callable[[], object] | None = None
        self.users: weakref.WeakSet[Connection] = weakref.WeakSet()
        # By process. Loaders share the pool, so those of other splits hold no memory as they rest.
        self._started: dict[int, tuple[_core.Client, _core.BufferPool]] = {}

    def of_this_process(self) -> tuple[_core.Client, _core.BufferPool]:
        return self._started.get(os.getpid()) or self._started.setdefault(
            os.getpid(), (self.backend.start(self.timeout), _core.BufferPool())
        )

    def release(self, user: "Connection") -> None:
        self.users.discard(user)
        if self.users and (self.stop_server or isinstance(self.backend, Embedded)):
            # After `data = data.refresh()` the earlier view is in a cycle, and must not keep these.
            gc.collect()
        if self.users:
            return
        while self._started:
            client, pool = self._started.popitem()[1]
            client.close()
            pool.clear()
        if self.stop_server:
            self.stop_server()


# A pickle that is loaded in the process of its engine finds that engine's tables.
_engines: weakref.WeakValueDictionary[Embedded, Clients] = weakref.WeakValueDictionary()


def _unpickled(backend: Servers | Embedded, timeout: float, identity: bytes = b"") -> "Connection":
    clients = _engines.get(backend) if isinstance(backend, Embedded) else None
    if not (clients and clients.users):
        clients = Clients(backend, timeout)
    found = next((each for each in clients.users if each.identity == identity), None)
    return found or Connection(clients, identity)


class Calls:
    """The calls that can be made on all replicas, or on one."""

    client: _core.Client
    uri: str
    timeout: float

    def get(
        self,
        request: messages.Request,
        route: _core.Route | None = None,
        options: _core.CallOptions | None = None,
    ) -> Reply:
        """By default, ids are int64 and all else is as it travels."""
        given = (_core.Request(request), route or _core.Route(), options or _core.CallOptions())
        return Reply(result_of(self.client.get(*given, on_demand=True)))

    def action(self, name: str, request: dict[str, Any]) -> Answer:
        return answer_of(self.client.act(name, request, _core.CallOptions()))

    def long_action(self, name: str, request: Mapping[str, Any]) -> Answer:
        """For one that may scan all edges. It has no deadline while the server is alive."""
        return answer_of(self.client.act(name, request, _core.CallOptions(is_patient=True)))

    def prepare(self, request: messages.Request, uploads: Sequence[_core.Upload] = ()) -> Answer:
        """It has no deadline while the server is alive, unless another has the indexes."""
        options = _core.CallOptions(is_patient=True, uploads=uploads)
        return answer_of(self.client.act("prepare", request, options))


def answer_of(call: "_core.Call[bytes]") -> Answer:
    answer: Answer = json.loads(result_of(call))
    return answer


class Connection(Calls):
    """That of a view and its copies, with what is kept for the view's version."""

    def __init__(self, clients: Clients, identity: bytes = b"") -> None:
        # It tells the pickles of this view from those of others with the same engine.
        self.identity = identity or os.urandom(16)
        self._backend, self.uri = clients.backend, clients.backend.uri
        self.timeout, self.is_embedded = clients.timeout, isinstance(self._backend, Embedded)
        # None once it is closed, so that the clients end with the other views that have them.
        self._clients: Clients | None = clients
        # The columns that were sent to the server, by their type, dtype and fingerprint.
        self.uploaded_names: dict[tuple[str, str, str], str] = {}
        # The caches of the columns that `data.to` has named.
        self.whole_columns: dict[Any, Any] = {}
        clients.users.add(self)
        if isinstance(self._backend, Embedded):
            _engines[self._backend] = clients

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._backend, self.timeout, self.identity)

    @property
    def clients(self) -> Clients:
        if (clients := self._clients) is None:
            remedy = "open it again" if self.is_embedded else "connect again"
            raise UnavailableError(f"the connection to {self.uri} is closed; {remedy}")
        return clients

    @property
    def client(self) -> _core.Client:  # type: ignore[override]
        return self.clients.of_this_process()[0]

    @property
    def pool(self) -> _core.BufferPool:
        return self.clients.of_this_process()[1]

    def close(self) -> None:
        clients, self._clients = self._clients, None
        self.whole_columns.clear()
        if clients:
            clients.release(self)

    def describe(
        self, graph: str, version: int = 0, saved: Mapping[str, str] | None = None
    ) -> Answer:
        """Version 0 is the newest. `saved` digests choose among replicas that differ.

        It is a view's first call. A wrong address is likelier then than a restart, so it fails at
        once.
        """
        deadline = time.monotonic() + self.timeout
        # A checkpoint asks for its own data, and not for the newest.
        while "behind" in (info := self._describe_once(graph, version, saved or {})) and not saved:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"the server cannot give the newest version of {info['name']!r}: "
                    f"{info['behind']}; try again later, or connect with version={info['version']}"
                )
            time.sleep(_PAUSE_WHILE_BEHIND)
        return info

    def _describe_once(self, graph: str, version: int, saved: Mapping[str, str]) -> Answer:
        request = {"graph": graph} | ({"version": version} if version else {})
        if answers := self._ask_replicas("describe", request):
            return agreed(answers, saved, partial(self._described_by, graph))
        # This asks a single server, or says what is wrong with all.
        return answer_of(self.client.act("describe", request, _core.CallOptions(fails_fast=True)))

    def _described_by(self, graph: str, uri: str, version: int) -> Answer | None:
        request = {"graph": graph, "version": version}
        for replica in (each for each in self.each_replica() if each.uri == uri):
            with suppress(Error):
                return answer_of(replica.start_action("describe", request))
        return None

    def _ask_replicas(self, action: str, request: dict[str, Any]) -> dict[str, Answer]:
        """The answers by URI, if there are several replicas."""
        if len(replicas := self.each_replica()) < 2:
            return {}
        calls = {each.uri: each.start_action(action, request) for each in replicas}
        answers, refusals = {}, {}
        for uri, call in calls.items():
            try:
                answers[uri] = answer_of(call)
            except UnavailableError:
                # The core reports it, unless it is a name's address that never had a server.
                continue
            except Error as error:
                refusals[uri] = str(error)
        for uri, refusal in refusals.items() if answers else ():
            log.warning("going on without %s for now: %s", uri, refusal)
        return answers

    def each_replica(self) -> list["PinnedConnection"]:
        return [PinnedConnection(self, each) for each in result_of(self.client.each_replica())]


class PinnedConnection(Calls):
    """To one replica of `whole`, which it keeps alive and whose clients it ends with."""

    def __init__(self, whole: Connection, client: _core.Client) -> None:
        self._whole, self.client, self.uri, self.timeout = whole, client, client.name, whole.timeout

    def start_action(self, name: str, request: dict[str, Any]) -> "_core.Call[bytes]":
        """It does not wait for a server that is not there, nor long for one that is frozen."""
        options = _core.CallOptions(timeout=2 * patience(self.timeout), fails_fast=True)
        return self.client.act(name, request, options)

    def write(self, request: dict[str, Any], ids: NDArray[np.int64], rows: NDArray[Any]) -> Answer:
        given = (as_bytes(ids), as_bytes(rows), rows.dtype.name, rows.shape[1])
        return answer_of(self.client.write(request, *given))
