"""Converts between numpy and torch. torch is imported only when a tensor is wanted."""

import sys
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .cuda import is_cuda, pinned
from .errors import ArgumentError

Format = Literal["pyg", "torch", "numpy"]

_NEEDS: dict[Format, tuple[str, ...]] = {
    "pyg": ("torch", "torch_geometric"),
    "torch": ("torch",),
    "numpy": (),
}


def choose_format(wanted: Format | None) -> Format:
    """By default, the richest format whose packages are installed."""
    if wanted is None:
        return next(name for name, needs in _NEEDS.items() if all(map(find_spec, needs)))
    if wanted not in _NEEDS:
        raise ArgumentError(f"format is one of {list(_NEEDS)}, not {wanted!r}")
    if missing := [package for package in _NEEDS[wanted] if not find_spec(package)]:
        raise ArgumentError(f"format={wanted!r} needs {missing}; install them with pip")
    return wanted


def checked_device(device: Any, format: Format) -> Any:
    """A `torch.device`, or None where there is nothing to move."""
    if device is None or (format == "numpy" and str(device) == "cpu"):
        return None
    if format == "numpy":
        raise ArgumentError(f"numpy batches cannot go to {device!r}; use format='torch'")
    import torch

    try:
        # "cuda" means the calling thread's current GPU, which may change before a batch is moved.
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"the device {device!r} cannot be used: {error}") from None


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> NDArray[Any]:
    try:
        return np.asarray(value.detach().cpu() if is_tensor(value) else value)
    except TypeError:
        if not isinstance(value, list | tuple):
            raise
    # numpy cannot read a list of tensors that are on a GPU.
    return np.asarray([to_numpy(each) for each in value])


def to_numbers(value: Any) -> NDArray[Any]:
    """Also for bfloat16, which numpy lacks."""
    is_bfloat16 = is_tensor(value) and str(value.dtype) == "torch.bfloat16"
    return to_numpy(value.float() if is_bfloat16 else value)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """It shares the array's memory, if that is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_numpy(array: NDArray[Any], dtype: str, format: Format, device: Any = None) -> Any:
    """Shares the array's memory where it can. `dtype` tells bfloat16 from the uint16 it is in."""
    if format == "numpy":
        # numpy has no bfloat16. Each is the upper half of the float32 of the same value.
        return (array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array
    import torch

    tensor = torch.from_numpy(array)
    if dtype == "bfloat16":
        tensor = tensor.view(torch.bfloat16)
    if is_cuda(device):
        # A copy from pageable memory would wait for all the work that the GPU has queued.
        return pinned(tensor).to(device, non_blocking=True)
    return tensor if device is None else tensor.to(device)
