"""The reader that speaks HTTP/2 itself, against its twin on pyarrow and under any framing."""

import io
import itertools
import json
import random
import struct

import numpy as np
import pytest
import reframing as h2
from direct_support import (
    LARGE,
    SAMPLE,
    channel_to,
    check,
    content,
    expected,
    get,
    read,
    serve_large,  # noqa: F401
)
from hopfeed import NeighborLoader
from hopfeed._transport import direct as direct_module
from hopfeed._transport import flight_data, hpack, http2
from hopfeed._transport.call import Progress
from hopfeed._transport.direct import Declined, DirectChannel
from hopfeed._transport.pool import BufferPool
from hopfeed._transport.reply import Landing
from reframing import Reframer, frame, recut
from support import Server, eventually
from transfer_support import LOADERS, bits, loader

OPTIONS = [
    {},
    {"transfer_dtype": "float16"},
    {"cache": 0.3},
    {"transfer_dtype": "int8", "cache": 0.3, "aggregate": "mean"},
]


@pytest.fixture(scope="module", params=[200, 1 << 21])
def chunked_server(request, transfer_stores):
    with Server(*transfer_stores, f"--chunk-bytes={request.param}") as server:
        yield server


@pytest.fixture
def any_frames(monkeypatch):
    monkeypatch.setattr(direct_module, "_MOST_EXTRA_FRAMES", 1 << 30)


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
def test_small_frames_may_be_cut_and_padded_anywhere(server, any_frames, sizes, dribble):
    with Reframer(server.port, recut(0, sizes), dribble) as relay:
        channel = channel_to(relay.port)
        for request in (SAMPLE, read(200), SAMPLE):
            check(channel, server, request)
        assert relay.connections == 1
        eventually(lambda: (h2.PING, h2.ACK, 0, b"relayed!") in relay.sent)
        assert (h2.SETTINGS, h2.ACK, 0, b"") in relay.sent


@pytest.mark.parametrize("sizes", [[16_384], [3, 5_000, 131_072, 140_001, 1 << 20]])
@pytest.mark.parametrize("dribble", [4_099, 1 << 24])
def test_large_frames_may_be_cut_and_padded_anywhere(large_server, any_frames, sizes, dribble):
    with Reframer(large_server.port, recut(1, sizes), dribble) as relay:
        channel, progress = channel_to(relay.port), Progress()
        for request in (LARGE, read(3000), LARGE):
            check(channel, large_server, request, progress=progress)
    assert progress.steps >= 3000 * 2048 // 600_000


def test_large_replies_in_a_proxys_small_frames_are_left_to_pyarrow(large_server):
    with Reframer(large_server.port, recut(0, [16_384])) as relay:
        channel = channel_to(relay.port)
        for request in (read(500), read(500), read(3000)):
            check(channel, large_server, request)
        with pytest.raises(Declined, match="small frames"):
            get(channel, SAMPLE)


def test_the_servers_own_frames_are_never_taken_for_a_proxys(wide_server, monkeypatch):
    monkeypatch.setattr(direct_module, "_MOST_EXTRA_FRAMES", 0)
    channel = channel_to(wide_server.port)
    for request in (LARGE, read(3000), SAMPLE, SAMPLE):
        check(channel, wide_server, request)


def test_headers_decode_as_in_the_examples_of_rfc_7541():
    custom = "828785bf408825a849e95ba97d7f8925a849e95bb8e8b4bf"
    assert hpack.decode(bytes.fromhex(custom)) == {b"custom-key": b"custom-value"}
    with pytest.raises(ValueError, match="ends inside"):
        hpack.decode(bytes.fromhex(custom)[:-1])
    long = {b"name": b"v" * 1337}
    assert hpack.decode(hpack.encode(list(long.items()))) == long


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
    monkeypatch.setattr(http2, "_WINDOW", 300_000)
    channel = channel_to(large_server.port)
    for request in (LARGE, SAMPLE, read(3000)):
        check(channel, large_server, request)


@pytest.mark.parametrize("header_bytes", [0, 1, 4, 5, 6, 127, 128, 20_000])
def test_a_message_is_read_up_to_its_body_whatever_the_lengths(header_bytes):
    def field(number, value):
        return hpack.varint(number << 3 | 2) + hpack.varint(len(value)) + value if value else b""

    rng = random.Random(0)
    for lengths in itertools.product([header_bytes], [0, 1, 3, 200], [0, 1, 4, 5, 1 << 21]):
        header, metadata, body = map(rng.randbytes, lengths)
        message = field(2, header) + field(3, metadata) + field(1000, body)
        stream = io.BytesIO(struct.pack(">BI", 0, len(message)) + message + b"next")
        *found, gone, size = flight_data.up_to_body(stream.read)
        assert (found, size) == ([header, metadata], len(body))
        # A list's two offsets come before its values.
        assert gone <= 8
        assert stream.read() == body[gone:] + b"next"


@pytest.mark.parametrize(
    "message", [b"\1\0\0\0\3\x12\1a", b"\0\0\0\0\3\x0a\1a", b"\0\0\0\0\3\x12\2a"]
)
def test_a_compressed_foreign_or_overlong_field_is_declined(message):
    with pytest.raises(Declined):
        flight_data.up_to_body(io.BytesIO(message).read)
