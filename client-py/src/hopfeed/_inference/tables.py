"""The tables that hold values from one pass to a later one, on the server or in scratch files."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._base.errors import ArgumentError, Error
from .._tables.table import Table
from .passes import TABLE_DTYPES
from .scratch import ScratchTable
from .values import Value


class Tables:
    """A value of a dtype that tables lack is kept exactly, as floats of one or two of its bytes."""

    def __init__(self, dtype: str | None, scratch: Path | None) -> None:
        self._job, self._dtype, self._opened = os.urandom(16).hex(), dtype, 0
        self._scratch = scratch
        self.open: dict[Value, Table | ScratchTable] = {}

    def add(self, value: Value) -> None:
        self._opened += 1
        if value.dtype in TABLE_DTYPES:
            width, dtype = value.width, self._dtype or TABLE_DTYPES[value.dtype]
        else:
            width, dtype = value.width * value.dtype.itemsize // _piece(value).itemsize, "float32"
        if self._scratch is None:
            # Shards refuse every table so, and a server one whose rows are too wide for it.
            with suppress(ArgumentError):
                name = f"inference {self._opened}"
                self.open[value] = Table(value.owner, self._job, name, width, dtype)
                return
        self.open[value] = ScratchTable(self._scratch, (value.owner.count, width), dtype)

    def in_scratch(self, value: Value) -> Tensor | None:
        """All of the value's rows, if this process keeps them."""
        table = self.open.get(value)
        return table.rows if isinstance(table, ScratchTable) else None

    def write(self, value: Value, n_id: NDArray[np.int64], tensor: Tensor) -> None:
        rows = value.flattened(tensor)
        if value.dtype not in TABLE_DTYPES:
            rows = rows.flatten().contiguous().view(_piece(value)).view(len(rows), -1).float()
        self.open[value].write(n_id, rows)

    @staticmethod
    def unpacked(value: Value, rows: Tensor) -> Tensor:
        return rows if value.dtype in TABLE_DTYPES else rows.to(_piece(value)).view(value.dtype)

    def keep_only(self, needed: Collection[Value]) -> None:
        """Also waits for the writes to those that stay."""
        for value in list(self.open):
            if value in needed:
                self.open[value].flush()
            else:
                self.open.pop(value).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Tables are left only after a failure, which a second one should not hide.
        while self.open:
            with suppress(Error):
                self.open.popitem()[1].close()


def _piece(value: Value) -> torch.dtype:
    return torch.uint8 if value.dtype.itemsize == 1 else torch.int16
