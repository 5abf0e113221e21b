"""Counts, takes and moves the rows of whatever a script keeps beside its nodes or edges."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cuda import pinned
from .formats import from_numpy, is_tensor, to_numpy

_SCALARS = (str, bytes, int, float, np.generic, type, type(None))
# How far to look into containers, which may hold themselves.
_DEPTH = 4


def num_rows(value: Any) -> int | None:
    """None for a scalar, and for a dict, whose entries are columns."""
    if isinstance(value, _SCALARS):
        return None
    if is_tensor(value):
        return int(value.size(0)) if value.dim() else None
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return int(shape[0]) if shape else None
    # torch_sparse's matrices have neither a shape nor a length.
    if hasattr(value, "sparse_sizes"):
        return int(value.sparse_sizes()[0])
    return len(value) if hasattr(value, "__len__") and not isinstance(value, Mapping) else None


def inner_rows(value: Any, depth: int = _DEPTH) -> Iterator[int]:
    """The row counts of what a container or a record holds."""
    if not depth or isinstance(value, _SCALARS) or is_tensor(value) or hasattr(value, "shape"):
        return
    parts: Iterable[Any]
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value
    elif hasattr(value, "state_dict"):
        # A module's weights are no data, even where it embeds each node.
        return
    else:
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        in_slots = (getattr(value, name, None) for name in slots if not name.startswith("__"))
        parts = [*in_slots, *getattr(value, "__dict__", {}).values()]
    for part in parts:
        if (rows := num_rows(part)) is not None:
            yield rows
        yield from inner_rows(part, depth - 1)


def runs_along_last_axis(name: str, value: Any) -> bool:
    """PyG reads an array that is named like `edge_index` by its columns."""
    is_array = is_tensor(value) or isinstance(value, np.ndarray)
    return is_array and value.ndim > 1 and ("index" in name or name == "face")


def is_dense(value: Any) -> bool:
    """Whether it is one array of numbers, to torch or to numpy."""
    if is_tensor(value):
        return str(value.layout) == "torch.strided" and not value.is_nested
    if not hasattr(value, "__array__") or isinstance(value, np.ma.MaskedArray):
        return False
    is_data_frame = hasattr(value, "iloc") and value.ndim == 2
    dtypes = value.dtypes if is_data_frame else [getattr(value, "dtype", None)]
    return all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes)


def is_tensor_frame(value: Any) -> bool:
    library = sys.modules.get("torch_frame")
    return library is not None and isinstance(value, library.TensorFrame)


def take_rows(value: Any, ids: NDArray[Any], axis: int = 0) -> Any:
    """The result is of the value's own kind, but a list for any sequence. `axis` is for arrays."""
    if num_rows(value) is None:
        if isinstance(value, Mapping):
            return {key: take_rows(each, ids) for key, each in value.items()}
        return value
    ids = ids.astype(np.int64, copy=False)
    if is_tensor(value):
        return value.index_select(axis, from_numpy(ids, "int64", "torch", value.device))
    if axis:
        return value.take(ids, axis)
    if isinstance(value, Sequence):
        return [value[each] for each in ids.tolist()]
    # Brackets mean labels to pandas, and columns to Arrow's tables.
    if hasattr(value, "iloc") or type(value).__module__.startswith("pyarrow"):
        return value.take(ids)
    if _is_on_a_device(value):
        device = value.device() if callable(value.device) else value.device
        return value[from_numpy(ids, "int64", "torch", device)]
    return value[ids]


def joined_rows(parts: Sequence[Any]) -> Any:
    """A tensor if all parts are tensors, and otherwise an array."""
    # An empty tensor is float32, and would round the others.
    parts = [each for each in parts if len(each)] or parts
    if all(map(is_tensor, parts)):
        import torch

        return torch.cat(list(parts))
    return np.concatenate([to_numpy(each) for each in parts])


def slice_rows(value: Any, start: int, stop: int) -> Any:
    """A view, where the value has those."""
    # An empty slice of a frame loses the shape of its embeddings.
    has_slices = isinstance(value, np.ndarray | list) or (is_tensor_frame(value) and start < stop)
    if has_slices or (is_tensor(value) and not value.is_sparse):
        return value[start:stop]
    return take_rows(value, np.arange(start, stop))


def moved(value: Any, device: Any, non_blocking: bool = False, pins: bool = False) -> Any:
    """Tensors, and what is made of them, go to `device`. Anything else stays as it is."""
    if _is_on_a_device(value):
        return (pinned(value) if pins else value).to(device, non_blocking=non_blocking)
    if type(value) is dict and any(map(_is_on_a_device, value.values())):
        return {key: moved(each, device, non_blocking, pins) for key, each in value.items()}
    if type(value) is list and value and _is_on_a_device(value[0]):
        return [moved(each, device, non_blocking, pins) for each in value]
    return value


def _is_on_a_device(value: Any) -> bool:
    """A tensor, or something like a `TensorFrame`."""
    return hasattr(type(value), "to") and hasattr(type(value), "device")
