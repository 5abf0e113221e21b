"""A table's rows in a `.npy` file, a part at a time."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .._base.errors import ArgumentError, Error
from .._transport.access import File

_PART_BYTES = 16 << 20

RowsAt = Callable[[range], NDArray[Any]]


def parts(shape: tuple[int, int]) -> Iterator[range]:
    step = max(1, _PART_BYTES // (8 + 4 * shape[1]))
    return (range(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def save_rows(path: File, shape: tuple[int, int], rows_at: RowsAt) -> None:
    """The file that was there stays until the new one is whole."""
    partial = Path(f"{os.fspath(path)}.{os.urandom(4).hex()}.partial")
    header = npy.header_data_from_array_1_0(rows_at(range(0))) | {"shape": shape}
    try:
        with partial.open("wb") as file:
            npy.write_array_header_1_0(file, header)
            for part in parts(shape):
                file.write(rows_at(part).data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except Error:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def saved_rows(path: File, shape: tuple[int, int]) -> Iterator[RowsAt]:
    try:
        # Mapping it checks the header, and that the file is as long as that says.
        mapped = npy.open_memmap(path, "r")
        file = open(path, "rb")  # noqa: SIM115
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{os.fspath(path)!r} is not a whole .npy file: {error}") from None

    def rows_at(part: range) -> NDArray[Any]:
        # A mapping of its own, so that the pages of earlier parts do not stay in this process.
        order: Any = "C" if mapped.flags.c_contiguous else "F"
        return np.memmap(file, mapped.dtype, "r", mapped.offset, shape, order)[
            part.start : part.stop
        ]

    with file:
        if mapped.shape != shape:
            raise ArgumentError(
                f"{os.fspath(path)!r} has the shape {list(mapped.shape)}, and the table "
                f"{list(shape)}; load a file that such a table saved"
            )
        yield rows_at
