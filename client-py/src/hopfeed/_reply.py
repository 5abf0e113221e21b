"""Reads a DoGet stream chunk by chunk into the arrays where it will stay."""

import json
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
from numpy.typing import NDArray

from ._call import Progress
from ._errors import ServerError
from ._pool import BufferPool

# Ids travel as narrow as they are stored, and PyG indexes with int64.
_IDS = frozenset(
    {"n_id", "e_id", "edge_index", "sampled/batch", "input/pairs", "input/position", "input/e_id"}
)


@dataclass(frozen=True)
class Reply:
    """`arrays` are by type and name; bfloat16 is held as its bits, in uint16."""

    arrays: dict[tuple[str, str], NDArray[Any]]
    header: dict[str, Any]
    footer: dict[str, float]
    bytes: int
    seconds: float


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


class _Tensor:
    def __init__(self, field: pa.Field, dims: list[str], pool: BufferPool) -> None:
        metadata = field.metadata
        name = metadata[b"name"].decode()
        self.key = ((metadata.get(b"node_type") or metadata[b"edge_type"]).decode(), name)
        self._sent_as = numpy_dtype(metadata[b"dtype"].decode())
        dtype = np.int64 if name in _IDS else self._sent_as
        self.array = pool.empty(field.name, tuple(map(int, dims)), dtype)
        self._flat = self.array.reshape(-1)
        self._filled = 0

    def append(self, values: pa.Array, offset: int) -> None:
        count = len(values)
        if offset != self._filled or offset + count > self._flat.size:
            raise ServerError("the server sent a chunk that does not fit its batch")
        start = values.offset * self._sent_as.itemsize
        self._filled += count
        # numpy lets go of the GIL for the copy, and takes a misaligned source in its stride.
        self._flat[offset : self._filled] = np.frombuffer(
            values.buffers()[1], self._sent_as, count, start
        )

    @property
    def is_full(self) -> bool:
        return self._filled == self._flat.size

    @property
    def bytes_sent(self) -> int:
        return self._filled * self._sent_as.itemsize


def read_reply(
    reader: flight.FlightStreamReader, pool: BufferPool, progress: Progress, started: float
) -> Reply:
    """Returns only a reply that is whole: every value, the footer and an OK status."""
    schema = reader.schema
    tensors: list[_Tensor] = []
    header = footer = None
    while not progress.cancelled:
        try:
            chunk = reader.read_chunk()
        except StopIteration:
            break
        progress.steps += 1
        metadata = json.loads(chunk.app_metadata.to_pybytes())
        if header is None:
            header = metadata["header"]
            shapes = zip(schema, header["shapes"], strict=True)
            tensors = [_Tensor(field, shape["dims"], pool) for field, shape in shapes]
        for piece in metadata.get("pieces", ()):
            index = piece.get("tensor", 0)
            tensors[index].append(chunk.data.column(index).values, int(piece.get("offset", 0)))
        footer = metadata.get("footer")
        # Freed before the next read, the chunk's memory is reused while it is still in cache.
        del chunk
    if header is None or footer is None or not all(tensor.is_full for tensor in tensors):
        raise ServerError("the stream ended before its batch was complete")
    return Reply(
        arrays={tensor.key: tensor.array for tensor in tensors},
        header=header,
        footer=footer,
        bytes=sum(tensor.bytes_sent for tensor in tensors),
        seconds=time.perf_counter() - started,
    )
