"""As much of an HTTP/2 client (RFC 9113) as one request at a time needs.

The response's body is read as one run of bytes, however it was cut into frames. Of its headers,
only the last block is read: gRPC's status is there.
"""

import struct

from . import hpack
from .call import Progress
from .wire import Wire

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The length shares a word with the type. Then come the flags and the stream.
_FRAME_HEADER = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING = 0, 1, 3, 4, 6
_GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 7, 8, 9
_END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
_HEADER_TABLE_SIZE, _ENABLE_PUSH, _INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 1, 2, 4, 5
_PRIORITY_BYTES = 5
_FIRST_WINDOW, _FIRST_FRAME_BYTES = 65_535, 16_384
_31_BITS = (1 << 31) - 1

# The most that the protocol allows. TCP's own window holds the server back.
_WINDOW, _FRAME_BYTES = _31_BITS, (1 << 24) - 1
# A large request is copied into frames this much at a time.
_SEND_BYTES = 1 << 20


class Declined(Exception):
    """The peer is there, but its answer is not one that this reader understands."""


def _word(payload: bytes | bytearray) -> int:
    return int.from_bytes(payload[:4]) & _31_BITS


class Http2:
    """After any exception but `EOFError` it is of no more use."""

    def __init__(self, host: str, port: int, timeout: float, progress: Progress) -> None:
        ping = _FRAME_HEADER.pack(8 << 8 | _PING, 0, 0) + bytes(8)
        self.wire, self._outbox = Wire(host, port, timeout, ping, progress), bytearray(_PREFACE)
        self._stream, self._has_settings, self._is_going_away = -1, False, False
        # The block of headers that ends the response, once it has begun.
        self._trailers: bytes | None = None
        self._has_ended = False
        # What the server allows. The stream's window is the initial one plus the credit.
        self._frame_bytes, self._stream_credit = _FIRST_FRAME_BYTES, 0
        self._connection_window = self._initial_window = _FIRST_WINDOW
        # What is left of the DATA frame in hand.
        self._data_bytes = self._padding = 0
        # Of the latest response.
        self.data_frames = 0
        # By how much the windows that the server sees fall short of `_WINDOW`.
        self._owed = _WINDOW - _FIRST_WINDOW
        settings = {
            _HEADER_TABLE_SIZE: 0,
            _ENABLE_PUSH: 0,
            _INITIAL_WINDOW_SIZE: _WINDOW,
            _MAX_FRAME_SIZE: _FRAME_BYTES,
        }
        self._queue(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))

    def resume(self, progress: Progress) -> bool:
        """Catches up on what came since the last response. Says whether a request may follow."""
        self.wire.begin(progress)
        try:
            while not self._is_going_away and self.wire.has_news():
                self._next_frame()
        except (OSError, Declined, struct.error):
            return False
        return not self._is_going_away and self._stream < _31_BITS

    def request(self, headers: hpack.Headers, body: bytes) -> None:
        self._stream, self.data_frames = self._stream + 2, 0
        self._stream_credit, self._trailers, self._has_ended = 0, None, False
        # A new stream has a full window. With the connection's full too, one count serves both.
        self._refill_windows(0)
        block, size = hpack.encode(headers), self._frame_bytes
        for start in range(0, len(block), size):
            flags = _END_HEADERS if start + size >= len(block) else 0
            kind = _CONTINUATION if start else _HEADERS
            self._queue(kind, flags, self._stream, block[start : start + size])
        rest = memoryview(body)
        while rest:
            window = min(self._connection_window, self._initial_window + self._stream_credit)
            if (count := min(window, self._frame_bytes, len(rest), _SEND_BYTES)) <= 0:
                self._flush()
                self._next_frame()
                if self._has_ended:
                    # It is refused. Only closing the connection ends the half-sent request.
                    self._is_going_away = True
                    return
                if self._data_bytes:
                    raise Declined("the server answered before it had the whole request")
                continue
            self._queue(_DATA, _END_STREAM if count == len(rest) else 0, self._stream, rest[:count])
            self._connection_window -= count
            self._stream_credit -= count
            rest = rest[count:]
            if len(self._outbox) >= _SEND_BYTES:
                self._flush()
        self._flush()

    def has_more(self) -> bool:
        """Waits for more of the body, or for the end of the trailers."""
        while not self._data_bytes and not self._has_ended:
            self._next_frame()
        return not self._has_ended

    def trailers(self) -> dict[bytes, bytes]:
        """Once there is no more."""
        return hpack.decode(self._trailers or b"")

    def read(self, count: int) -> bytes | bytearray:
        if count <= self._data_bytes:
            self._data_bytes -= count
            return self.wire.read(count)
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def read_into(self, target: memoryview) -> None:
        """Raises `EOFError` if the trailers come first."""
        while target:
            if not self.has_more():
                raise EOFError("the stream ended inside a message")
            count = min(len(target), self._data_bytes)
            self._data_bytes -= count
            # No DATA frame is the last, so another frame's header may as well come with it.
            following = 0 if self._data_bytes else self._padding + _FRAME_HEADER.size
            self.wire.read_into(target[:count], following)
            target = target[count:]

    def _next_frame(self) -> None:
        """Handles a frame, but leaves the payload of DATA to be read."""
        header = self.wire.read(self._padding + _FRAME_HEADER.size)
        word, flags, stream = _FRAME_HEADER.unpack_from(header, self._padding)
        length, kind, stream, self._padding = word >> 8, word & 255, stream & _31_BITS, 0
        if not self._has_settings and kind != _SETTINGS:
            raise Declined("the server does not speak HTTP/2")
        if kind == _DATA:
            self._begin_data(length, flags, stream)
        elif stream == 0:
            self._on_connection(kind, flags, self.wire.read(length))
        else:
            payload = self.wire.read(length)
            if stream == self._stream and not self._has_ended:
                self._on_stream(kind, flags, payload)

    def _begin_data(self, length: int, flags: int, stream: int) -> None:
        if stream != self._stream or self._has_ended or flags & _END_STREAM:
            raise Declined("the server sent data outside a call, or no trailers")
        self.data_frames += 1
        self._owed += length
        if self._owed > _WINDOW // 2:
            self._refill_windows(0, stream)
            self._flush()
        if flags & _PADDED:
            self._padding = self.wire.read(1)[0]
            length -= 1 + self._padding
        if length < 0:
            raise Declined("the server sent a frame that is shorter than its padding")
        self._data_bytes = length

    def _on_stream(self, kind: int, flags: int, payload: bytes | bytearray) -> None:
        if kind == _HEADERS and flags & _END_STREAM:
            start, padding = (1, payload[0]) if flags & _PADDED else (0, 0)
            start += _PRIORITY_BYTES if flags & _PRIORITY else 0
            self._trailers = bytes(payload[start : len(payload) - padding])
            self._has_ended = bool(flags & _END_HEADERS)
        elif kind == _CONTINUATION and self._trailers is not None:
            self._trailers += payload
            self._has_ended = bool(flags & _END_HEADERS)
        elif kind == _WINDOW_UPDATE:
            self._stream_credit += _word(payload)
        elif kind == _RST_STREAM:
            raise ConnectionResetError(f"the server reset the stream with code {_word(payload)}")

    def _on_connection(self, kind: int, flags: int, payload: bytes | bytearray) -> None:
        if kind == _SETTINGS and not flags & _ACK:
            settings = dict(_SETTING.iter_unpack(payload))
            self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window)
            self._frame_bytes = max(settings.get(_MAX_FRAME_SIZE, self._frame_bytes), 1)
            self._has_settings = True
            self._queue(_SETTINGS, _ACK, 0, b"")
        elif kind == _PING and not flags & _ACK:
            self._queue(_PING, _ACK, 0, payload)
        elif kind == _WINDOW_UPDATE:
            self._connection_window += _word(payload)
        elif kind == _GOAWAY:
            # A server that drains still finishes the streams up to the one that it names.
            self._is_going_away = True
            if _word(payload) < self._stream:
                raise ConnectionResetError("the server is going away")
        self._flush()

    def _refill_windows(self, *streams: int) -> None:
        for stream in streams if self._owed else ():
            self._queue(_WINDOW_UPDATE, 0, stream, self._owed.to_bytes(4))
        self._owed = 0

    def _queue(
        self, kind: int, flags: int, stream: int, payload: bytes | bytearray | memoryview
    ) -> None:
        self._outbox += _FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream)
        self._outbox += payload

    def _flush(self) -> None:
        if self._outbox:
            self.wire.send(self._outbox)
            self._outbox = bytearray()
