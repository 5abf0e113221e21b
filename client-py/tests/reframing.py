"""A proxy that sends a server's HTTP/2 frames on in other forms that the protocol allows."""

import random
import struct

from relays import Proxy

DATA, HEADERS, RST_STREAM, SETTINGS, PING = 0, 1, 3, 4, 6
GOAWAY, WINDOW_UPDATE, CONTINUATION = 7, 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 1, 1, 4, 8, 32
PREFACE_BYTES = 24


def frame(kind, flags=0, stream=0, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def frames(file):
    while len(header := file.read(9)) == 9:
        word, flags, stream = struct.unpack(">IBI", header)
        yield word & 255, flags, stream, file.read(word >> 8)


def recut(seed, sizes):
    """Cuts frames into parts of these sizes, pads them, and puts pings and unknown ones between."""
    rng = random.Random(seed)

    def rewrite(kind, flags, stream, payload):
        if kind == HEADERS:
            yield frame(HEADERS, flags & END_STREAM | PADDED, stream, b"\2" + payload[:1] + b"\0\0")
            yield frame(CONTINUATION, 0, stream, payload[1:2])
            yield frame(CONTINUATION, END_HEADERS, stream, payload[2:])
        elif kind != DATA:
            yield frame(kind, flags, stream, payload)
        while kind == DATA and payload:
            size, padding = rng.choice(sizes), rng.choice([None, None, 0, 1, 255])
            part, payload = payload[:size], payload[size:]
            padded = part if padding is None else bytes([padding]) + part + bytes(padding)
            yield frame(DATA, 0 if padding is None else PADDED, stream, padded)
            if rng.random() < 0.1:
                yield rng.choice([frame(PING, 0, 0, b"relayed!"), frame(0xEE, 255, stream, b"?")])

    return rewrite


class Reframer(Proxy):
    """`rewrite` makes a list of writes of each frame from the server.

    `sent` has the client's frames. With `dribble`, no write is longer than that.
    """

    def __init__(self, port, rewrite=lambda *parts: [frame(*parts)], dribble=1 << 25):
        self.rewrite, self.sent, self._dribble = rewrite, [], dribble
        super().__init__(port)

    def _requests(self, client, server):
        with client.makefile("rb") as file:
            server.sendall(file.read(PREFACE_BYTES))
            for parts in frames(file):
                self.sent.append(parts)
                # Small updates count the padding too, and would overflow the server's window.
                is_refill = parts[0] == WINDOW_UPDATE and int.from_bytes(parts[-1]) < 1 << 30
                if not is_refill and parts[-1] != b"relayed!":
                    server.sendall(frame(*parts))

    def _replies(self, server, client):
        with server.makefile("rb") as file:
            for data in (data for parts in frames(file) for data in self.rewrite(*parts)):
                for start in range(0, len(data), self._dribble):
                    client.sendall(data[start : start + self._dribble])
