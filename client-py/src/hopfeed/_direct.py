"""Makes a DoGet without gRPC, so that the kernel copies a tensor's bytes straight into its array.

pyarrow's reader in `_reply` is the plain twin. It also serves TLS, and what is declined here.
"""

import json
import re
import struct
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ._call import Progress
from ._errors import ServerError
from ._hpack import Headers, varint
from ._http2 import Declined, Http2
from ._pool import BufferPool
from ._reply import Assembly, Field, Land, Piece, Reply, numpy_dtype, unshaped_fields
from ._wire import IS_SUPPORTED, check_not_cancelled

__all__ = ["Declined", "DirectChannel", "Refused"]

# Whether a gRPC message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
# The protobuf keys of `Ticket.ticket`, and of the fields of `FlightData`.
_TICKET, _DATA_HEADER, _APP_METADATA, _DATA_BODY = (n << 3 | 2 for n in (1, 2, 3, 1000))
# How an Arrow header lists a buffer: its start in the body, and its length.
_BUFFER = struct.Struct("<qq")
# The list's validity and offsets, then the values' validity and the values.
_BUFFERS_PER_TENSOR = 4
# In Arrow's flatbuffers, the numbers of the fields `Message.header` and `RecordBatch.buffers`.
_PATH_TO_BUFFERS = (2, 2)
# A proxy's status is not of this form.
_OWN_STATUS = re.compile(r"\[[A-Z_]+\] ")
_OK, _UNAVAILABLE = b"0", b"14"
_MALFORMED = (ServerError, ValueError, LookupError, TypeError, AttributeError, struct.error)


class Refused(Declined):
    """The server ended the call with a status of its own, and this is its "[CODE] text"."""


class DirectChannel:
    """One plaintext connection, for one call at a time. It connects when it is first used.

    A server that is silent for a second is pinged, and has `connect_timeout` to answer that too.
    """

    def __init__(self, host: str, port: int, authority: str, connect_timeout: float) -> None:
        self._address = (host, port, connect_timeout)
        self._headers = [
            (b":method", b"POST"),
            (b":scheme", b"http"),
            (b":path", b"/arrow.flight.protocol.FlightService/DoGet"),
            (b":authority", authority.encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
        ]
        self._http2: Http2 | None = None
        # For the parts of a message's body that do not go straight into place.
        self._scratch = np.empty(0, np.uint8)

    def get(
        self,
        ticket: bytes,
        headers: Headers,
        pool: BufferPool,
        land: Land,
        progress: Progress,
        started: float,
    ) -> Reply:
        """Raises `Refused`, `Declined`, or `OSError` if the call is cut off or cancelled."""
        if not IS_SUPPORTED:
            raise Declined("this system's sockets cannot scatter what they receive")
        try:
            http2 = self._connected(progress)
            progress.interrupt_with(http2.wire.interrupt)
            try:
                http2.request(self._headers + headers, _request(ticket))
                assembly = self._receive(http2, pool, land, progress)
            finally:
                progress.interrupt_with(None)
            # A late cancellation has still shut the socket down.
            check_not_cancelled(progress)
            return assembly.finish(progress, started)
        except Refused:
            raise
        except BaseException as error:
            progress.is_patient = False
            if self._http2:
                # Closing alone would not stop the server if a forked child has the socket too.
                self._http2.wire.interrupt()
            self.close()
            if isinstance(error, _MALFORMED):
                raise Declined(f"the reply cannot be read: {error!r}") from error
            raise

    def close(self) -> None:
        if self._http2:
            self._http2.wire.close()
        self._http2 = None

    def _connected(self, progress: Progress) -> Http2:
        """A connection that the server ended while it was idle is no failure of this call."""
        if self._http2 is None or not self._http2.resume(progress):
            self.close()
            self._http2 = Http2(*self._address, progress)
        return self._http2

    def _receive(self, http2: Http2, pool: BufferPool, land: Land, progress: Progress) -> Assembly:
        try:
            assembly = self._messages(http2, pool, land, progress)
        except EOFError:
            # A proxy that loses its server gives a status, wherever it was in the stream.
            assembly = None
        _check_status(http2.trailers())
        if assembly is None:
            raise Declined("the call ended without a whole batch")
        return assembly

    def _messages(
        self, http2: Http2, pool: BufferPool, land: Land, progress: Progress
    ) -> Assembly | None:
        unshaped = assembly = None
        while http2.has_more():
            header, app_metadata, body_bytes = _up_to_body(http2)
            if unshaped is None:
                unshaped = _schema(header)
                http2.read(body_bytes)
                continue
            check_not_cancelled(progress)
            progress.steps += 1
            metadata = json.loads(app_metadata)
            assembly = assembly or Assembly(unshaped, metadata, pool, land)
            self._read_body(http2, body_bytes, _spans(metadata, header), assembly)
            assembly.footer = metadata.get("footer")
        return assembly

    def _read_body(
        self, http2: Http2, size: int, spans: list[tuple[Any, int, int]], assembly: Assembly
    ) -> None:
        if len(self._scratch) < size:
            self._scratch = np.empty(size + size // 4, np.uint8)
        scratch, landing = self._scratch.data, assembly.landing
        unplaced: list[Piece] = []
        read = listed = 0
        for piece, start, stop in spans:
            field = assembly.fields[piece.get("tensor", 0)]
            dtype = numpy_dtype(field.dtype)
            count, rest = divmod(stop - start, dtype.itemsize)
            if rest or not listed <= start <= stop <= size:
                raise Declined("a piece lies outside its part of the message")
            offset, listed = assembly.admit(field, piece, count), stop
            if (place := landing.place_for(field, offset, count)) is None:
                unplaced.append((field, offset, self._scratch[start:stop].view(dtype)))
            else:
                http2.read_into(scratch[read:start])
                http2.read_into(place.view(np.uint8).data)
                read = stop
        http2.read_into(scratch[read:size])
        landing.take(unplaced)


def _request(ticket: bytes) -> bytes:
    key = varint(_TICKET) + varint(len(ticket))
    return _PREFIX.pack(0, len(key) + len(ticket)) + key + ticket


def _check_status(trailers: dict[bytes, bytes]) -> None:
    if (code := trailers.get(b"grpc-status")) != _OK:
        text = unquote(trailers.get(b"grpc-message", b""))
        if _OWN_STATUS.match(text):
            raise Refused(text)
        if code == _UNAVAILABLE:
            raise ConnectionError(f"a proxy cannot reach the server: {text}")
        raise Declined(f"the call ended with the status {code!r}: {text}")


def _read_varint(http2: Http2) -> tuple[int, int]:
    """Its value, and the bytes that it took."""
    value = 0
    for index in range(5):
        [byte] = http2.read(1)
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, index + 1
    raise Declined("the server sent a number that is too long")


def _up_to_body(http2: Http2) -> tuple[bytes, bytes, int]:
    """Of the next `FlightData`: Arrow's header, the metadata, and the length of the body."""
    is_compressed, left = _PREFIX.unpack(http2.read(_PREFIX.size))
    fields = {_DATA_HEADER: b"", _APP_METADATA: b""}
    while left:
        (key, key_bytes), (length, length_bytes) = _read_varint(http2), _read_varint(http2)
        left -= key_bytes + length_bytes
        if key == _DATA_BODY and length == left:
            break
        if is_compressed or key not in fields or length > left:
            raise Declined("the server sent a message of an unexpected form")
        fields[key] = bytes(http2.read(length))
        left -= length
    return fields[_DATA_HEADER], fields[_APP_METADATA], left


@lru_cache(maxsize=64)
def _schema(header: bytes) -> list[Field]:
    # Flight leaves out the marker and the length that begin an IPC message.
    message = struct.pack("<ii", -1, len(header)) + header
    try:
        return unshaped_fields(pa.ipc.read_schema(pa.py_buffer(message)))
    except (OSError, pa.ArrowException) as error:
        raise Declined(f"the stream does not begin with a schema: {error}") from None


def _first_buffer(header: bytes) -> int:
    """Where a record batch's header begins to list its buffers."""

    def number(format: str, at: int) -> int:
        return int(struct.unpack_from(format, header, at)[0])

    at = number("<I", 0)
    for field in _PATH_TO_BUFFERS:
        # A table begins with the distance back to its fields' offsets, which follow two sizes.
        at += number("<H", at - number("<i", at) + 4 + 2 * field)
        at += number("<I", at)
    # Past the length of the list.
    return at + 4


def _spans(metadata: dict[str, Any], header: bytes) -> list[tuple[Any, int, int]]:
    """Each piece, with its start and stop in the body."""
    spans, buffers = [], _first_buffer(header)
    for piece in metadata.get("pieces", []):
        start, length = piece.get("body_start", 0), piece.get("body_bytes", 0)
        index = (piece.get("tensor", 0) + 1) * _BUFFERS_PER_TENSOR - 1
        # A Flight proxy that encodes the batch anew moves the values, and passes on the JSON.
        if (start, length) != _BUFFER.unpack_from(header, buffers + index * _BUFFER.size):
            raise Declined("a piece is not where the chunk's metadata says")
        spans.append((piece, start, start + length))
    return spans
