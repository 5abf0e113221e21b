"""Calls by the direct reader, and the same by pyarrow's."""

import json

import pyarrow.flight as flight
import pytest
from hopfeed._transport.call import Progress
from hopfeed._transport.direct import DirectChannel
from hopfeed._transport.pool import BufferPool
from hopfeed._transport.reply import Landing, read_reply
from support import Server

SAMPLE = {"sample": {"seeds": {"ids": [0, 5, 9]}, "fanout": [3, 3]}}
# Megabytes, on the wide graph.
LARGE = {"sample": {"seeds": {"ids": list(range(200))}, "fanout": [4, 3]}}


def read(stop, column="x"):
    return {"read": {"node_column": column, "range": {"start": 0, "stop": stop}}}


def channel_to(port, timeout=30):
    return DirectChannel("127.0.0.1", port, f"127.0.0.1:{port}", timeout)


def content(reply):
    arrays = {key: (each.dtype, each.shape, each.tobytes()) for key, each in reply.arrays.items()}
    return arrays, reply.fields, reply.header, reply.bytes


def get(channel, request, headers=(), progress=None, pool=None):
    ticket, pool = json.dumps(request).encode(), pool or BufferPool(0)
    return channel.get(ticket, list(headers), pool, Landing, progress or Progress(), 0)


def expected(server, request):
    with flight.connect(server.uri) as client:
        reader = client.do_get(flight.Ticket(json.dumps(request)))
        return content(read_reply(reader, BufferPool(0), Landing, Progress(), 0))


def check(channel, server, request, **options):
    assert content(get(channel, request, **options)) == expected(server, request)


@pytest.fixture(scope="module", name="large_server")
def serve_large(wide_store):
    """Its chunks are long enough to be received in place."""
    with Server(wide_store, "--chunk-bytes=600000") as server:
        yield server
