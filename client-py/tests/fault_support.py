"""Servers that come and go, and epochs to compare with a quiet one."""

import contextlib
import hashlib

import hopfeed
import numpy as np
import pytest
from hopfeed import _core
from support import Server, eventually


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


def read_labels(data, count):
    """One call, whatever the view has read before."""
    data._graph.types["node"].columns["y"]._fetch(range(count))


def until_used(data, *servers):
    """A replica gets calls only once it has answered a probe."""
    before = [len(each.streams_started()) for each in servers]

    def are_used():
        read_labels(data, 1)
        counts = (len(each.streams_started()) for each in servers)
        return all(now > then for now, then in zip(counts, before, strict=True))

    eventually(are_used)
    return data


def calls_in_flight():
    return _core.count_tasks()


@pytest.fixture
def start():
    """Starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *arguments, **place: servers.enter_context(Server(*arguments, **place))
