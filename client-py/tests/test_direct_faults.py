"""The direct reader when a call is cut, refused, frozen or cancelled."""

import gc
import itertools
import random
import signal
import socket
import string
import struct
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.flight as flight
import pytest
import reframing as h2
from direct_support import (
    LARGE,
    SAMPLE,
    channel_to,
    check,
    expected,
    get,
    read,
    serve_large,  # noqa: F401
)
from hopfeed._base.errors import from_flight
from hopfeed._transport import hpack
from hopfeed._transport.call import Progress
from hopfeed._transport.direct import Declined, Refused
from reframing import Reframer, frame, recut
from relays import Relay
from support import Server, eventually


@pytest.mark.parametrize(("name", "request_"), [("server", SAMPLE), ("large_server", LARGE)])
def test_a_link_cut_at_any_byte_gives_no_reply(request, name, request_):
    server = request.getfixturevalue(name)
    size = expected(server, request_)[-1]
    with Relay(server.port) as relay:
        channel = channel_to(relay.port)
        for relay.budget in [0, 8, 9, size, *random.Random(0).sample(range(size), 25)]:
            with pytest.raises(ConnectionError):
                get(channel, request_)
        relay.budget = None
        check(channel, server, request_)


def test_a_stream_that_is_reset_or_ended_at_any_frame_gives_no_reply(server):
    seen = []

    def ends_at(place, last):
        numbers = itertools.count()

        def rewrite(kind, flags, stream, payload):
            # Halved, so that it also ends inside a message.
            for part in (payload[:99], payload[99:]) if kind == h2.DATA else (payload,):
                seen.extend([kind] if stream else [])
                yield (
                    last if stream and next(numbers) == place else frame(kind, flags, stream, part)
                )

        return rewrite

    def trailers(code):
        block = hpack.encode([(b"grpc-status", code)])
        return frame(h2.HEADERS, h2.END_STREAM | h2.END_HEADERS, 1, block)

    errors = {
        frame(h2.RST_STREAM, 0, 1, bytes(4)): ConnectionError,
        frame(h2.GOAWAY, 0, 0, bytes(8)): ConnectionError,
        trailers(b"14"): ConnectionError,
        trailers(b"0"): Declined,
        frame(h2.DATA, h2.END_STREAM, 1): Declined,
        frame(h2.DATA, h2.PADDED, 1, b"\5"): Declined,
        frame(h2.DATA, 0, 3, b"stray"): Declined,
    }
    with Reframer(server.port, ends_at(None, b"")) as relay:
        get(channel_to(relay.port), read(300))
    count = len(seen)
    assert count > 10
    for place, last in itertools.product(range(count), errors):
        if (place, last) != (count - 1, trailers(b"0")):
            with Reframer(server.port, ends_at(place, last)) as relay, pytest.raises(errors[last]):
                get(channel_to(relay.port), read(300))


@pytest.mark.parametrize("times", [0, 2])
def test_a_chunk_that_is_missing_or_repeated_is_declined(server, times):
    def rewrite(*parts):
        return [frame(*parts)] * (times if b'"offset":"498"' in parts[-1] else 1)

    with Reframer(server.port, rewrite) as relay, pytest.raises(Declined, match="does not fit"):
        get(channel_to(relay.port), read(300))


def test_values_that_a_flight_proxy_has_moved_are_never_misread(server):
    class Reencoding(flight.FlightServerBase):
        def do_get(self, context, ticket):
            reader = flight.connect(server.uri).do_get(ticket)
            chunks = [(chunk.data, chunk.app_metadata) for chunk in reader]
            return flight.GeneratorStream(reader.schema, iter(chunks))

    with Reencoding("grpc://127.0.0.1:0") as proxy, pytest.raises(Declined, match="not where"):
        get(channel_to(proxy.port), SAMPLE)


def test_a_refusal_has_the_servers_words_and_leaves_the_connection_usable(server):
    # Short codes are what make the server compress the text.
    odd = [string.punctuation + " é" + "e" * 200, string.ascii_letters + string.digits]
    with Reframer(server.port, recut(0, [1 << 20])) as relay:
        channel = channel_to(relay.port)
        for request in [{"nonsense": 1}, read(501), *(read(1, name) for name in odd)]:
            with pytest.raises(Refused) as direct:
                get(channel, request)
            with pytest.raises(pa.ArrowException) as plain:
                expected(server, request)
            assert repr(from_flight(direct.value, "")) == repr(from_flight(plain.value, ""))
        check(channel, server, SAMPLE)
        assert relay.connections == 1


def test_a_refusal_may_come_after_some_chunks(tmp_path):
    x = np.zeros((500, 8), np.float32)
    x[-1] = 1e9
    hopfeed.build({"edge_index": np.array([[0], [499]]), "x": x}, tmp_path / "store")
    request, progress = read(500), Progress()
    request["read"]["transfer_dtype"] = "float16"
    with Server(tmp_path / "store", "--chunk-bytes=200") as server:
        channel = channel_to(server.port)
        with pytest.raises(Refused, match=r"^\[OUT_OF_RANGE\]"):
            get(channel, request, progress=progress)
        assert progress.steps > 5
        check(channel, server, read(500))


def test_a_refusal_may_come_before_the_request_is_sent(store, tmp_path):
    (tmp_path / "token").write_text("a-long-enough-secret-token")
    with Server(store, f"--token-file={tmp_path / 'token'}") as server:
        channel = channel_to(server.port)
        with pytest.raises(Refused, match=r"^\[UNAUTHENTICATED\]"):
            get(channel, {"x": "y" * (20 << 20)})
        assert get(
            channel, SAMPLE, [(b"authorization", b"Bearer a-long-enough-secret-token")]
        ).bytes


@pytest.mark.parametrize(
    ("status", "error"),
    [
        ({}, Declined),
        ({b"grpc-status": b"14", b"grpc-message": b"no healthy upstream"}, ConnectionError),
        ({b"grpc-status": b"12", b"grpc-message": b"no such method"}, Declined),
        ({b"grpc-status": b"14", b"grpc-message": b"[UNAVAILABLE]%20stalled"}, Refused),
    ],
)
def test_a_whole_batch_is_no_reply_without_an_ok_status(server, status, error):
    def failing(kind, flags, stream, payload):
        if kind == h2.HEADERS and flags & h2.END_STREAM:
            payload, flags = bytes(5) + hpack.encode(list(status.items())), flags | h2.PRIORITY
        return [frame(kind, flags, stream, payload)]

    with Reframer(server.port, failing) as relay, pytest.raises(error) as raised:
        get(channel_to(relay.port), SAMPLE)
    assert raised.type is error


def test_another_protocol_is_declined_and_a_closed_port_is_an_error(server):
    http1 = Reframer(server.port, lambda *_: [b"HTTP/1.1 400 Bad Request\r\n\r\n"])
    with http1, pytest.raises(Declined, match="HTTP/2"):
        get(channel_to(http1.port), SAMPLE)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError):
            get(channel_to(unused.getsockname()[1]), SAMPLE)


def test_a_call_outlives_a_polite_goaway_and_the_next_connects_anew(server):
    def draining(kind, *rest):
        goaway = [frame(h2.GOAWAY, 0, 0, struct.pack(">II", 1, 0))] if kind == h2.DATA else []
        return [*goaway, frame(kind, *rest)]

    with Reframer(server.port, draining) as relay:
        channel = channel_to(relay.port)
        for _ in range(3):
            check(channel, server, SAMPLE)
        assert relay.connections == 3


def test_a_server_that_restarted_between_calls_is_no_error(store):
    with Server(store) as first:
        channel = channel_to(first.port)
        check(channel, first, SAMPLE)
    with Server(store, port=first.port) as second:
        check(channel, second, SAMPLE)


def test_a_frozen_server_times_out_and_a_slow_one_is_waited_for(wide_server):
    held = []

    def slow(*parts):
        """Holds the call's frames back until the fifth ping is answered."""
        held.append(parts)
        if [kind for kind, *_ in held].count(h2.PING) < 5:
            return [] if parts[2] else [frame(*parts)]
        relay.rewrite = lambda *parts: [frame(*parts)]
        return [frame(*each) for each in held if each[2]]

    with Reframer(wide_server.port, slow) as relay:
        check(channel_to(relay.port, timeout=0.4), wide_server, SAMPLE)
    wide_server.process.send_signal(signal.SIGSTOP)
    progress = Progress()
    with pytest.raises(TimeoutError, match="no sign of life"):
        get(channel_to(wide_server.port, timeout=0.1), SAMPLE, progress=progress)
    assert progress.steps == 0


def cancelled_once(is_ready, port, request):
    progress = Progress()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(get, channel_to(port, 1000), request, progress=progress)
        eventually(lambda: is_ready(progress))
        progress.cancel()
        assert isinstance(call.exception(30), OSError)


def test_a_call_is_cancelled_while_it_sends_or_receives(large_server):
    def first_half(kind, flags, stream, payload):
        if len(payload) > 300_000:
            relay.rewrite = lambda *_: []
        return [frame(kind, flags, stream, payload)[:300_000]]

    with Reframer(large_server.port, first_half) as relay:
        cancelled_once(lambda progress: progress.steps, relay.port, read(3000))
    with Reframer(large_server.port, lambda *_: []) as relay:
        cancelled_once(lambda _: len(relay.sent) > 5, relay.port, {"x": "y" * (1 << 20)})
    progress = Progress()
    progress.cancel()
    with pytest.raises(ConnectionAbortedError):
        get(channel_to(large_server.port), SAMPLE, progress=progress)


@pytest.mark.skipif(not psutil.LINUX, reason="relies on how Linux treats a full backlog")
def test_connecting_times_out_or_is_cancelled():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        address, waited = listener.getsockname(), threading.Event()
        with socket.create_connection(address):
            with pytest.raises(TimeoutError, match="no connection"):
                get(channel_to(address[1], timeout=0.2), SAMPLE)
            threading.Timer(0.2, waited.set).start()
            cancelled_once(lambda _: waited.is_set(), address[1], SAMPLE)


def test_a_dropped_channel_closes_quietly(server):
    channel = channel_to(server.port)
    get(channel, SAMPLE)
    link = channel._http2.wire._socket
    with warnings.catch_warnings(action="error"):
        del channel
        assert link.fileno() == -1
        gc.collect()
