"""Servers that come and go, a name for them, and epochs to compare with a quiet one."""

import contextlib
import hashlib
import socket
import threading

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pytest
from hopfeed._transport import channel, replicas
from support import Server, eventually

NAME = "sampler.test"


def loader_of(data, **options):
    options = {"input_nodes": range(480), "batch_size": 20, "shuffle": True, "seed": 0} | options
    return hopfeed.NeighborLoader(data, [3, 3], **options)


def digest(batch):
    arrays = (np.asarray(batch[name]) for name in ("n_id", "e_id", "edge_index", "x", "input_id"))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def digests(batches, faults=None):
    """`faults` has functions to call, by the number of batches that are in hand by then."""
    found = []
    for batch in batches:
        found.append(digest(batch))
        (faults or {}).get(len(found), lambda: None)()
    return found


def connect(*servers, **options):
    return hopfeed.connect([each.uri for each in servers], **{"format": "numpy"} | options)


def until_used(data, *servers):
    """A replica gets calls only once it has answered a probe."""
    before = [len(each.streams_started()) for each in servers]

    def are_used():
        data._graph.types["node"].columns["y"]._fetch(range(1))
        counts = (len(each.streams_started()) for each in servers)
        return all(now > then for now, then in zip(counts, before, strict=True))

    eventually(are_used)
    return data


def calls_in_flight():
    return [each for each in threading.enumerate() if each.name == "hopfeed"]


@contextlib.contextmanager
def _passed_on():
    """Keeps a server's status free of this process's traceback."""
    try:
        yield
    except pa.ArrowException as error:
        raise flight.FlightServerError(str(error)) from None


class Slow(flight.FlightServerBase):
    """Passes calls on, and holds up those of some kinds while it goes on answering pings."""

    def __init__(self, server, *held):
        super().__init__("grpc://127.0.0.1:0")
        self.uri, self._upstream = f"grpc://127.0.0.1:{self.port}", flight.connect(server.uri)
        self.held, self.seconds, self.calls, self.released = held, 0, [], threading.Event()

    def _note(self, kind):
        self.calls.append(kind)
        self.released.wait(self.seconds if kind in self.held else 0)

    def do_action(self, context, action):
        self._note(action.type)
        with _passed_on():
            return list(self._upstream.do_action(action))

    def do_get(self, context, ticket):
        self._note("get")
        with _passed_on():
            stream = self._upstream.do_get(ticket)
        chunks = [(chunk.data, chunk.app_metadata) for chunk in stream]
        return flight.GeneratorStream(stream.schema, iter(chunks))

    def __exit__(self, *exception):
        self.released.set()
        super().__exit__(*exception)


@pytest.fixture
def start():
    """Starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *arguments, **place: servers.enter_context(Server(*arguments, **place))


@pytest.fixture(params=["direct", "pyarrow"])
def reader(request, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(channel, "_MOST_DECLINES", 0)


@pytest.fixture
def dns(monkeypatch):
    """The list of `NAME`'s addresses. While it is empty, the name is unknown."""
    hosts, real = [], socket.getaddrinfo
    with socket.socket() as trial:
        try:
            trial.bind(("127.0.0.2", 0))
        except OSError:
            pytest.skip("this system has only one loopback address")

    def getaddrinfo(host, *arguments, **options):
        if host != NAME:
            return real(host, *arguments, **options)
        if found := [each for known in hosts for each in real(known, *arguments, **options)]:
            return found
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(replicas, "_LOOKUP_SECONDS", 0.1)
    return hosts
