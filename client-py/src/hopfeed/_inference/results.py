"""Where the rows of a result go: into memory, or into a Parquet file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import ArgumentError
from .._seeds.seeds import Seeds
from .._view.type_storage import NodeStorage
from .values import Value

# Ids travel as text, which takes many times their size while it is parsed.
_IDS_AT_ONCE = 1 << 16
_ROW_GROUP_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Inferred:
    """The results of one node type, on the CPU, with each row's node number and original id."""

    values: Tensor
    n_id: Tensor
    ids: NDArray[Any]


def _original_ids(store: NodeStorage, numbers: Any) -> Iterator[NDArray[Any]]:
    for start in range(0, max(len(numbers), 1), _IDS_AT_ONCE):
        yield store.original_ids(np.asarray(numbers[start : start + _IDS_AT_ONCE], np.int64))


class MemorySink:
    def __init__(self, store: NodeStorage, value: Value, seeds: Seeds) -> None:
        self.seeds, self._store, self._axis, self._filled = seeds, store, value.axis, 0
        self._values = torch.empty(value.shape_for(seeds.count), dtype=value.dtype, device="cpu")
        self._n_id = np.empty(seeds.count, np.int64)

    def add(self, n_id: NDArray[np.int64], rows: Tensor) -> None:
        self._values.narrow(self._axis, self._filled, len(n_id)).copy_(rows)
        self._n_id[self._filled : self._filled + len(n_id)] = n_id
        self._filled += len(n_id)

    def finish(self) -> Inferred:
        ids = np.concatenate(list(_original_ids(self._store, self._n_id)))
        return Inferred(self._values, torch.from_numpy(self._n_id), ids)


@contextmanager
def replacing(path: Path) -> Iterator[Any]:
    """Yields a file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    if path.is_dir():
        raise ArgumentError(f"path is the folder {str(path)!r}; name a file")
    try:
        file = partial.open("xb")
    except OSError as error:
        raise ArgumentError(f"{str(path)!r} cannot be written: {error.strerror}") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class ParquetSink:
    def __init__(self, store: NodeStorage, value: Value, seeds: Seeds, file: Any) -> None:
        self.seeds, self._store, self._value = seeds, store, value
        # Arrow has no bfloat16.
        self._dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        kind = pa.from_numpy_dtype(torch.empty(0, dtype=self._dtype, device="cpu").numpy().dtype)
        kind = pa.list_(kind, value.width) if len(value.shape) > 1 else kind
        self._schema = pa.schema({"id": _id_type(store), "n_id": pa.int64(), "value": kind})
        self._writer = parquet.ParquetWriter(file, self._schema, use_dictionary=False)
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def add(self, n_id: NDArray[np.int64], rows: Tensor) -> None:
        ids = np.concatenate(list(_original_ids(self._store, n_id))).tolist()
        if self._schema.field("id").type == pa.string():
            ids = list(map(str, ids))
        flat = self._value.flattened(rows).to("cpu", self._dtype).flatten()
        values = pa.array(flat.numpy())
        if len(self._value.shape) > 1:
            values = pa.FixedSizeListArray.from_arrays(values, self._value.width)
        self._waiting.append(pa.record_batch([ids, n_id, values], schema=self._schema))
        self._waiting_bytes += self._waiting[-1].nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self.finish()

    def finish(self) -> None:
        """Ends a row group."""
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        self._writer.close()


def _id_type(store: NodeStorage) -> pa.DataType:
    """A file's schema comes first, and only the ids themselves tell how large they get."""
    if store._nodes.has_text_ids:
        return pa.string()
    least = most = 0
    for ids in _original_ids(store, range(store.num_nodes)):
        least, most = min(least, int(ids.min(initial=0))), max(most, int(ids.max(initial=0)))
    if least >= -(2**63) and most < 2**63:
        return pa.int64()
    return pa.uint64() if least >= 0 and most < 2**64 else pa.string()


Sink = MemorySink | ParquetSink
