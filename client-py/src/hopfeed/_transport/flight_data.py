"""The bytes of a DoGet's messages: gRPC's prefix, Flight's protobuf, and Arrow's headers.

A chunk's values push this code out of the processor's cache, so for each chunk it does little.
"""

import json
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pyarrow as pa

from .hpack import varint
from .http2 import Declined
from .reply import Field, unshaped_fields

# A piece as the chunk's metadata lists it, with its start and stop in the body.
Span = tuple[dict[str, Any], int, int]

# Whether a gRPC message is compressed, and its length.
_PREFIX = struct.Struct(">BI")
# The protobuf keys of `Ticket.ticket`, and of the fields of `FlightData`.
_TICKET, _DATA_HEADER, _APP_METADATA, _DATA_BODY = (n << 3 | 2 for n in (1, 2, 3, 1000))
# The most that such a key and its field's length take.
_LEAD_BYTES = 7
# How an Arrow header lists a buffer: its start in the body, and its length.
_BUFFER = struct.Struct("<qq")
# The list's validity and offsets, then the values' validity and the values.
_BUFFERS_PER_TENSOR = 4
# In Arrow's flatbuffers, the numbers of the fields `Message.header` and `RecordBatch.buffers`.
_PATH_TO_BUFFERS = (2, 2)
_JSON = json.JSONDecoder()


def request(ticket: bytes) -> bytes:
    key = varint(_TICKET) + varint(len(ticket))
    return _PREFIX.pack(0, len(key) + len(ticket)) + key + ticket


def _varint_at(data: bytes | bytearray, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def up_to_body(read: Callable[[int], bytes | bytearray]) -> tuple[bytes, bytes, int, int]:
    """Of the next `FlightData`: Arrow's header, the metadata, the body's bytes read, its length.

    The few bytes of the body that come with its key are never values, which follow their offsets.
    """
    is_compressed, left = _PREFIX.unpack(read(_PREFIX.size))
    fields = {_DATA_HEADER: b"", _APP_METADATA: b""}
    lead = read(min(left, _LEAD_BYTES))
    while left:
        key, at = _varint_at(lead, 0)
        length, at = _varint_at(lead, at)
        left -= at
        if key == _DATA_BODY and length == left and not is_compressed:
            return fields[_DATA_HEADER], fields[_APP_METADATA], len(lead) - at, length
        if is_compressed or key not in fields or length > left:
            raise Declined("the server sent a message of an unexpected form")
        # With the field comes the lead of the next.
        data = lead[at:] + read(min(length + _LEAD_BYTES, left) - (len(lead) - at))
        fields[key], lead, left = bytes(data[:length]), data[length:], left - length
    return fields[_DATA_HEADER], fields[_APP_METADATA], 0, 0


def metadata_of(app_metadata: bytes) -> dict[str, Any]:
    # Spaces follow it.
    metadata: dict[str, Any] = _JSON.raw_decode(app_metadata.decode())[0]
    return metadata


@lru_cache(maxsize=64)
def schema(header: bytes) -> list[Field]:
    # Flight leaves out the marker and the length that begin an IPC message.
    message = struct.pack("<ii", -1, len(header)) + header
    try:
        return unshaped_fields(pa.ipc.read_schema(pa.py_buffer(message)))
    except (OSError, pa.ArrowException) as error:
        raise Declined(f"the stream does not begin with a schema: {error}") from None


# The full chunks of a tensor all have one header.
@lru_cache(maxsize=64)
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


def spans(metadata: dict[str, Any], header: bytes) -> list[Span]:
    found, buffers = [], _first_buffer(header)
    for piece in metadata.get("pieces", []):
        start, length = piece.get("body_start", 0), piece.get("body_bytes", 0)
        index = (piece.get("tensor", 0) + 1) * _BUFFERS_PER_TENSOR - 1
        # A Flight proxy that encodes the batch anew moves the values, and passes on the JSON.
        if (start, length) != _BUFFER.unpack_from(header, buffers + index * _BUFFER.size):
            raise Declined("a piece is not where the chunk's metadata says")
        found.append((piece, start, start + length))
    return found
