"""A reply on its way into the arrays where it will stay, its checks, and pyarrow's reader of it."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
from numpy.typing import NDArray

from .._base.errors import ServerError
from .call import Progress
from .pool import BufferPool

# Ids travel as narrow as they are stored, and PyG indexes with int64.
IDS = frozenset(
    {"n_id", "e_id", "edge_index", "sampled/batch", "sampled/seed_edges"}
    | {"input/pairs", "input/position", "input/e_id"}
)

_INCOMPLETE = "the stream ended before its batch was complete"

# A tensor's type and name.
Key = tuple[str, str]


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


@dataclass(frozen=True, slots=True)
class Field:
    """A tensor as it travels. `wide_dtype` is what it was before it was narrowed."""

    key: Key
    dtype: str
    wide_dtype: str
    shape: tuple[int, ...]

    @property
    def is_narrowed(self) -> bool:
        return self.dtype != self.wide_dtype

    @property
    def scales(self) -> Key | None:
        is_scaled = self.is_narrowed and self.dtype == "int8"
        return (self.key[0], f"scale/{self.key[1]}") if is_scaled else None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


@dataclass(frozen=True)
class Reply:
    """bfloat16 is held as its bits, in uint16."""

    arrays: dict[Key, NDArray[Any]]
    # The tensors that went to another device. Of these, only ids are in `arrays` too, as sent.
    on_device: dict[Key, Any]
    fields: dict[Key, Field]
    header: dict[str, Any]
    footer: dict[str, float]
    bytes: int
    seconds: float
    # Of the cached columns, as they would travel: what the cache had, and what it lacked.
    hit_bytes: int
    missed_bytes: int


# A tensor's values from an offset on. They lie in the reader's memory, which is soon reused.
Piece = tuple[Field, int, NDArray[Any]]


class Landing:
    """Where the tensors of one reply go: here, each into an array as it comes."""

    def __init__(self, fields: list[Field], pool: BufferPool) -> None:
        self.fields, self._pool = {field.key: field for field in fields}, pool
        self.arrays: dict[Key, NDArray[Any]] = {}
        self.on_device: dict[Key, Any] = {}
        # Values so far, with those of the message in hand.
        self.received = dict.fromkeys(self.fields, 0)
        self.hit_bytes = self.missed_bytes = 0
        for field in fields:
            self._make_room(field)

    def _make_room(self, field: Field) -> None:
        dtype = np.int64 if field.key[1] in IDS else numpy_dtype(field.dtype)
        self.arrays[field.key] = self._pool.empty(field.key, field.shape, dtype)

    def place_for(self, field: Field, offset: int, count: int) -> NDArray[Any] | None:
        """Where values that need no work belong. A reader may write them there, and skip `take`."""
        array = self.arrays[field.key]
        is_as_sent = array.itemsize == numpy_dtype(field.dtype).itemsize
        return array.reshape(-1)[offset : offset + count] if is_as_sent else None

    def take(self, pieces: list[Piece]) -> None:
        """Those of one message."""
        for field, offset, values in pieces:
            # numpy lets go of the GIL for the copy, and takes a misaligned source in its stride.
            self.arrays[field.key].reshape(-1)[offset : offset + len(values)] = values

    def is_full(self, key: Key) -> bool:
        return self.received[key] == math.prod(self.fields[key].shape)

    def complete(self) -> None:
        """Runs once everything has come."""

    def reply(self, header: dict[str, Any], footer: dict[str, float], started: float) -> Reply:
        sizes = (numpy_dtype(field.dtype).itemsize for field in self.fields.values())
        sent = sum(size * count for size, count in zip(sizes, self.received.values(), strict=True))
        seconds, cached = time.perf_counter() - started, (self.hit_bytes, self.missed_bytes)
        tensors = (self.arrays, self.on_device, self.fields)
        return Reply(*tensors, header, footer, sent, seconds, *cached)


Land = Callable[[list[Field], BufferPool], Landing]


def unshaped_fields(schema: pa.Schema) -> list[Field]:
    fields = []
    for metadata in (field.metadata for field in schema):
        owner, dtype = metadata.get(b"node_type") or metadata[b"edge_type"], metadata[b"dtype"]
        key = (owner.decode(), metadata[b"name"].decode())
        fields.append(Field(key, dtype.decode(), metadata.get(b"wide_dtype", dtype).decode(), ()))
    return fields


class Assembly:
    """Follows a stream from its first chunk's metadata on, and checks that it adds up."""

    def __init__(
        self, unshaped: list[Field], first: dict[str, Any], pool: BufferPool, land: Land
    ) -> None:
        self._header = first["header"]
        self.fields = [
            Field(field.key, field.dtype, field.wide_dtype, tuple(map(int, shape["dims"])))
            for field, shape in zip(unshaped, self._header["shapes"], strict=True)
        ]
        self.landing = land(self.fields, pool)
        # That of the latest chunk.
        self.footer: dict[str, float] | None = None

    def admit(self, field: Field, piece: dict[str, Any], count: int) -> int:
        """Counts a piece's values as received, and returns their offset."""
        offset, received = int(piece.get("offset", 0)), self.landing.received
        if offset != received[field.key] or offset + count > math.prod(field.shape):
            raise ServerError("the server sent a chunk that does not fit its batch")
        received[field.key] += count
        return offset

    def finish(self, progress: Progress, started: float) -> Reply:
        """Once the stream has ended."""
        landing = self.landing
        if self.footer is None or not all(map(landing.is_full, landing.fields)):
            raise ServerError(_INCOMPLETE)
        # What is left is this process's own work.
        progress.is_patient = True
        landing.complete()
        return landing.reply(self._header, self.footer, started)


def _pieces(batch: pa.RecordBatch, listed: list[dict[str, Any]], assembly: Assembly) -> list[Piece]:
    pieces = []
    for piece in listed:
        index = piece.get("tensor", 0)
        field, values = assembly.fields[index], batch.column(index).values
        count, dtype = len(values), numpy_dtype(field.dtype)
        offset, start = assembly.admit(field, piece, count), values.offset * dtype.itemsize
        pieces.append((field, offset, np.frombuffer(values.buffers()[1], dtype, count, start)))
    return pieces


def read_reply(
    reader: flight.FlightStreamReader,
    pool: BufferPool,
    land: Land,
    progress: Progress,
    started: float,
) -> Reply:
    """Returns only a reply that is whole: every value, the footer and an OK status."""
    schema, assembly = reader.schema, None
    while not progress.cancelled:
        try:
            chunk = reader.read_chunk()
        except StopIteration:
            break
        progress.steps += 1
        metadata = json.loads(chunk.app_metadata.to_pybytes())
        assembly = assembly or Assembly(unshaped_fields(schema), metadata, pool, land)
        assembly.landing.take(_pieces(chunk.data, metadata.get("pieces", []), assembly))
        assembly.footer = metadata.get("footer")
        # Freed before the next read, the chunk's memory is reused while it is still in cache.
        del chunk
    if assembly is None:
        raise ServerError(_INCOMPLETE)
    return assembly.finish(progress, started)
