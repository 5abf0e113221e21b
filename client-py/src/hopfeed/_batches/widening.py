"""Narrow rows back to their stored dtype. numpy and torch give the same bits.

An int8 value is `q * scale`, taken in float32 and then rounded to the stored dtype.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.formats import Format, from_numpy
from .._transport.reply import Field

# Writes its first argument from rows and their scales. The rows are flat.
Widen = Callable[[NDArray[Any], NDArray[Any], NDArray[np.float32] | None], None]


def widen_tensors(out: Any, rows: Any, scales: Any) -> None:
    """On any device."""
    if scales is None:
        out.copy_(rows)
    elif out.dtype == scales.dtype:
        # `torch.mul` would first make a float copy of the rows.
        out.copy_(rows).mul_(scales[:, None])
    else:
        out.copy_(rows.float().mul_(scales[:, None]))


def host_widener(field: Field, format: Format) -> Widen:
    """For the calling thread. torch's loops are faster than numpy's, for float16 seven times."""
    if format == "numpy":
        return partial(_with_numpy, field)
    _stay_on_this_thread()
    return partial(_with_torch, field)


def _with_torch(
    field: Field, out: NDArray[Any], rows: NDArray[Any], scales: NDArray[np.float32] | None
) -> None:
    widen_tensors(
        from_numpy(out, field.wide_dtype, "torch"),
        from_numpy(_readable_by_torch(rows), field.dtype, "torch"),
        None if scales is None else from_numpy(scales, "", "torch"),
    )


def _with_numpy(
    field: Field, out: NDArray[Any], rows: NDArray[Any], scales: NDArray[np.float32] | None
) -> None:
    if field.dtype == "float16":
        np.copyto(out, rows)
        return
    floats = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
    bits = floats.view(np.uint32)
    if scales is None:
        np.left_shift(rows, 16, out=bits, dtype=np.uint32)
    else:
        np.multiply(rows, scales[:, None], out=floats)
    if field.wide_dtype == "bfloat16":
        # To the nearest, and ties to even. The values are finite.
        out[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    elif floats is not out:
        np.copyto(out, floats)


def _readable_by_torch(array: NDArray[Any]) -> NDArray[Any]:
    """torch warns of a read-only array, such as a chunk, even where it only reads."""
    if not array.flags.aligned:
        return array.copy()
    if array.flags.writeable:
        return array
    interface = dict(array.__array_interface__)
    interface["data"] = (interface["data"][0], False)
    return np.asarray(SimpleNamespace(__array_interface__=interface, kept=array))


def _stay_on_this_thread() -> None:
    """Otherwise each call's thread would start a team of threads, which spin on the model's cores.

    OpenMP's own setting is for one thread, where `torch.set_num_threads` reaches others too.
    """
    import torch

    # torch overwrites the setting at a thread's first use, so that has to come before.
    if torch.get_num_threads() > 1 and (set_threads := _openmp_setter()):
        set_threads(1)


@cache
def _openmp_setter() -> Any:
    import torch

    # Looked up through torch's own library, it is that of the OpenMP which torch was linked to.
    try:
        return ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    except (AttributeError, OSError):
        return None
