"""Servers that come and go, a name for them, and epochs to compare with a quiet one."""

import contextlib
import hashlib
import socket

import hopfeed
import numpy as np
import pytest
from hopfeed import _channel, _replicas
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


@pytest.fixture
def start():
    """Starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *arguments, **place: servers.enter_context(Server(*arguments, **place))


@pytest.fixture(params=["direct", "pyarrow"])
def reader(request, monkeypatch):
    if request.param == "pyarrow":
        monkeypatch.setattr(_channel, "_MOST_DECLINES", 0)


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
    monkeypatch.setattr(_replicas, "_LOOKUP_SECONDS", 0.1)
    return hosts
