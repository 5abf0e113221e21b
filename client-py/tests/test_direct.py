"""The reader that speaks HTTP/2 itself, against its twin on pyarrow and on awkward links."""

import gc
import itertools
import json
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
from hopfeed import NeighborLoader, _hpack, _http2
from hopfeed._call import Progress
from hopfeed._direct import Declined, DirectChannel, Refused
from hopfeed._errors import from_flight
from hopfeed._pool import BufferPool
from hopfeed._reply import Landing, read_reply
from reframing import Reframer, frame, recut
from support import Relay, Server, eventually
from transfer_support import LOADERS, bits, loader

SAMPLE = {"sample": {"seeds": {"ids": [0, 5, 9]}, "fanout": [3, 3]}}
# Megabytes, on the wide graph.
LARGE = {"sample": {"seeds": {"ids": list(range(200))}, "fanout": [4, 3]}}
OPTIONS = [
    {},
    {"transfer_dtype": "float16"},
    {"cache": 0.3},
    {"transfer_dtype": "int8", "cache": 0.3, "aggregate": "mean"},
]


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


@pytest.fixture(scope="module")
def large_server(wide_store):
    """Its chunks are long enough to be received in place."""
    with Server(wide_store, "--chunk-bytes=600000") as server:
        yield server


@pytest.fixture(scope="module", params=[200, 1 << 21])
def chunked_server(request, transfer_stores):
    with Server(*transfer_stores, f"--chunk-bytes={request.param}") as server:
        yield server


@pytest.fixture
def by_both(monkeypatch):
    """Runs a function with each reader alone."""

    def run(function):
        outcomes, direct = [], DirectChannel.get

        def watched(*arguments):
            outcomes.append(False)
            reply = direct(*arguments)
            outcomes.append(True)
            return reply

        def declined(*_):
            raise Declined

        monkeypatch.setattr(DirectChannel, "get", watched)
        first = function()
        assert outcomes.count(True) == outcomes.count(False) > 0
        monkeypatch.setattr(DirectChannel, "get", declined)
        return first, function()

    return run


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("kind", LOADERS)
def test_both_readers_give_the_same_batches(chunked_server, by_both, kind, options):
    def epoch():
        with chunked_server.connect(graph=LOADERS[kind][0], format="torch") as data:
            aggregated = {"node_columns": ["x"]} if "aggregate" in options else {}
            return bits(loader(data, kind, **options | aggregated))

    direct, plain = by_both(epoch)
    assert direct == plain


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_both_readers_give_the_same_large_batches(large_server, by_both, options):
    def epoch():
        with large_server.connect() as data:
            return bits(NeighborLoader(data, [5, 3], range(900), batch_size=450, seed=0, **options))

    direct, plain = by_both(epoch)
    assert direct == plain


def test_reads_and_empty_replies_follow_each_other_on_one_connection(server):
    no_edges = {"sample": {"seeds": {"ids": [1]}, "fanout": [0]}}
    with Reframer(server.port) as relay:
        channel = channel_to(relay.port)
        for request in [read(500), read(0), no_edges, read(9, "train_mask"), read(1, "y"), SAMPLE]:
            check(channel, server, request)
        assert relay.connections == 1


def test_a_huge_ticket_and_huge_headers_keep_within_the_servers_limits(server):
    ticket = json.dumps(SAMPLE).encode().ljust(127 << 20)
    channel = channel_to(server.port)
    reply = channel.get(ticket, [], BufferPool(0), Landing, Progress(), 0)
    assert content(reply) == expected(server, SAMPLE)
    for length in (126, 127, 128, 255, 9000):
        check(channel, server, SAMPLE, headers=[(b"X-Filler", b"a" * length)])


def test_a_request_is_cut_to_the_frames_and_windows_that_the_peer_allows(server):
    def stingy(kind, flags, stream, payload):
        # The relay is stricter than the protocol, so that the server takes headers of two frames.
        smaller = struct.pack(">HI", 5, 100) if kind == h2.SETTINGS and not flags else b""
        return [frame(kind, flags, stream, payload + smaller)]

    with Reframer(server.port, stingy) as relay:
        channel = channel_to(relay.port)
        check(channel, server, SAMPLE)
        relay.sent.clear()
        request = {"read": {"node_column": "y", "ids": list(range(100))}}
        check(channel, server, request, headers=[(b"x-filler", b"a" * 100)])
    assert max(len(payload) for *_, payload in relay.sent) == 100
    assert h2.CONTINUATION in [kind for kind, *_ in relay.sent]


@pytest.mark.parametrize(("sizes", "dribble"), [([0, 1, 2, 7], 1 << 20), ([5, 900], 3)])
def test_small_frames_may_be_cut_and_padded_anywhere(server, sizes, dribble):
    with Reframer(server.port, recut(0, sizes), dribble) as relay:
        channel = channel_to(relay.port)
        for request in (SAMPLE, read(200), SAMPLE):
            check(channel, server, request)
        assert relay.connections == 1
        eventually(lambda: (h2.PING, h2.ACK, 0, b"relayed!") in relay.sent)
        assert (h2.SETTINGS, h2.ACK, 0, b"") in relay.sent


@pytest.mark.parametrize("sizes", [[16_384], [3, 5_000, 131_072, 140_001, 1 << 20]])
@pytest.mark.parametrize("dribble", [4_099, 1 << 24])
def test_large_frames_may_be_cut_and_padded_anywhere(large_server, sizes, dribble):
    with Reframer(large_server.port, recut(1, sizes), dribble) as relay:
        channel, progress = channel_to(relay.port), Progress()
        for request in (LARGE, read(3000), LARGE):
            check(channel, large_server, request, progress=progress)
    assert progress.steps >= 3000 * 2048 // 600_000


@pytest.mark.parametrize(("name", "request_"), [("server", SAMPLE), ("large_server", LARGE)])
def test_a_link_cut_at_any_byte_gives_no_reply(request, name, request_):
    server = request.getfixturevalue(name)
    size = expected(server, request_)[-1]
    with Relay(server.port) as relay:
        channel = channel_to(int(relay.uri.rpartition(":")[2]))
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
        block = _hpack.encode([(b"grpc-status", code)])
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
        assert progress.steps > 10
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
            payload, flags = bytes(5) + _hpack.encode(list(status.items())), flags | h2.PRIORITY
        return [frame(kind, flags, stream, payload)]

    with Reframer(server.port, failing) as relay, pytest.raises(error) as raised:
        get(channel_to(relay.port), SAMPLE)
    assert raised.type is error


def test_headers_decode_as_in_the_examples_of_rfc_7541():
    custom = "828785bf408825a849e95ba97d7f8925a849e95bb8e8b4bf"
    assert _hpack.decode(bytes.fromhex(custom)) == {b"custom-key": b"custom-value"}
    with pytest.raises(ValueError, match="ends inside"):
        _hpack.decode(bytes.fromhex(custom)[:-1])
    long = {b"name": b"v" * 1337}
    assert _hpack.decode(_hpack.encode(list(long.items()))) == long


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


def test_one_connection_carries_more_than_its_window(large_server, wide_graph):
    channel, pool, received = channel_to(large_server.port), BufferPool(1), 0
    get(channel, SAMPLE)
    first = channel._http2
    while received < (1 << 31) + (1 << 26):
        reply = get(channel, read(20_000), pool=pool)
        received += reply.bytes
    assert channel._http2 is first
    assert np.array_equal(*reply.arrays.values(), wide_graph["x"])


def test_one_call_carries_more_than_its_window(large_server, monkeypatch):
    monkeypatch.setattr(_http2, "_WINDOW", 300_000)
    channel = channel_to(large_server.port)
    for request in (LARGE, SAMPLE, read(3000)):
        check(channel, large_server, request)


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
