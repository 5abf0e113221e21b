"""A table in a file of this process's own, for servers that keep none."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import ArgumentError, LimitError
from .._base.formats import as_bytes, from_numpy
from .._base.memory import free_bytes
from .._tables.rows import checked_rows
from .._transport.reply import numpy_dtype

# Where nodes are skipped, the most rows in one write.
_BLOCK_ROWS = 8192


def checked_folder(given: Any) -> Path | None:
    if given is None:
        return None
    if not (isinstance(given, str | os.PathLike) and os.path.isdir(given)):
        raise ArgumentError(f"scratch is a folder that exists, not {given!r}")
    return Path(given).absolute()


class ScratchTable:
    """It is written once, in the order of the nodes, and then mapped. Skipped nodes have zeros.

    Writing through a mapping would meet a full disk as a signal, and not as an error. The file has
    no name, so it ends with this process however that ends.
    """

    rows: Tensor

    def __init__(self, folder: Path | None, shape: tuple[int, int], dtype: str) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        self._shape, self._dtype, self._next_node = shape, dtype, 0
        self._row_bytes = shape[1] * numpy_dtype(dtype).itemsize
        self._bytes = shape[0] * self._row_bytes
        try:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise ArgumentError(self._advice(error.strerror)) from None
        if (free := shutil.disk_usage(self._folder).free) < self._bytes:
            self.close()
            raise LimitError(self._advice(f"{free:,} bytes are free"))

    def _advice(self, cause: str | None) -> str:
        return (
            f"a table of {self._bytes:,} bytes cannot be kept in {str(self._folder)!r}: {cause}; "
            "name another folder as scratch, or pass a narrower table_dtype"
        )

    def write(self, n_id: NDArray[np.int64], rows: Tensor) -> None:
        assert (np.diff(n_id, prepend=self._next_node - 1) > 0).all()
        checked = checked_rows(rows, (len(n_id), self._shape[1]), self._dtype, is_finite=False)
        try:
            for first, block in _blocks(n_id, checked):
                self._file.seek(first * self._row_bytes)
                self._file.write(as_bytes(block).data)
            self._file.flush()
        except OSError as error:
            raise LimitError(self._advice(error.strerror)) from None
        self._next_node = int(n_id[-1]) + 1

    def flush(self) -> None:
        """Makes `rows` readable, once all are written."""
        if self._file.closed:
            return
        try:
            self._file.truncate(self._bytes)
        except OSError as error:
            raise LimitError(self._advice(error.strerror)) from None
        memory: mmap.mmap | bytearray = bytearray()
        if self._bytes:
            memory = mmap.mmap(self._file.fileno(), self._bytes)
            # Reading ahead of each scattered row would push the others out of the page cache.
            if 0 < free_bytes(None) < self._bytes:
                memory.madvise(mmap.MADV_RANDOM)
        self._file.close()
        rows = np.frombuffer(memory, numpy_dtype(self._dtype)).reshape(self._shape)
        self.rows = from_numpy(rows, self._dtype, "torch")

    def close(self) -> None:
        """The space is free once no tensor is left on `rows`."""
        vars(self).pop("rows", None)
        # After a failed write, closing tries the rest of it again.
        with suppress(OSError):
            self._file.close()


def _blocks(n_id: NDArray[np.int64], rows: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Runs of consecutive rows, each with its first node. Zeros save a write for each gap."""
    if n_id[-1] - n_id[0] < len(n_id):
        yield int(n_id[0]), rows
        return
    cuts = np.flatnonzero(np.diff(n_id // _BLOCK_ROWS)) + 1
    for nodes, part in zip(np.split(n_id, cuts), np.split(rows, cuts), strict=True):
        block = np.zeros((nodes[-1] - nodes[0] + 1, rows.shape[1]), rows.dtype)
        block[nodes - nodes[0]] = part
        yield int(nodes[0]), block
