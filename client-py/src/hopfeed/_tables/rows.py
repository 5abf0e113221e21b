"""What a script gives to a table, checked and copied into the form in which it travels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, OutOfRangeError
from .._base.formats import to_numbers
from .._view.lazy import check_range

DTYPES = ("float32", "float16", "bfloat16")


def checked_ids(given: Any, num_nodes: int) -> NDArray[np.int64]:
    ids = to_numbers(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ArgumentError(
            f"the nodes are a list of their numbers, not {ids.dtype} of shape {list(ids.shape)}"
        )
    check_range("nodes", ids, 0, num_nodes)
    return ids.astype(np.int64)


def checked_rows(given: Any, shape: tuple[int, int], dtype: str, is_finite: bool) -> NDArray[Any]:
    """bfloat16 comes back as its bits, in uint16."""
    try:
        rows = to_numbers(given)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ArgumentError(f"the rows are not a dense array of numbers: {error}") from None
    if rows.shape != shape or rows.dtype.kind not in "fiu":
        raise ArgumentError(
            f"the rows are {rows.dtype} of shape {list(rows.shape)}; give numbers of shape "
            f"{list(shape)}, a row of the table's width for each node"
        )
    try:
        with np.errstate(over="raise"):
            copy = rows.astype("float32" if dtype == "bfloat16" else dtype, order="C")
    except FloatingPointError:
        raise OutOfRangeError(
            f"the rows have a value that is too large for {dtype}; use a table of a wider dtype"
        ) from None
    if is_finite and not np.isfinite(copy).all():
        raise OutOfRangeError(
            "the rows hold NaN or infinity, which would spread to all their neighbours' means; "
            "lower the learning rate, or leave those rows out"
        )
    return _bfloat16_bits(copy) if dtype == "bfloat16" else copy


def _bfloat16_bits(rows: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to the nearest, and ties to even, as torch does. It uses `rows` up."""
    # Rounding would carry some NaNs over into other values.
    rows[np.isnan(rows)] = np.nan
    bits = rows.view(np.uint32)
    bits += 0x7FFF + ((bits >> 16) & 1)
    return (bits >> 16).astype(np.uint16)
