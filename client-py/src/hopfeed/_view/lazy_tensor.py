"""A lazy column that is a `torch.Tensor`.

Anything less would not do: PyG tests `isinstance`, and torch reads a short sequence in
`out[mask]` as a tuple of indices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._base.formats import from_numpy
from .graph import Column
from .lazy import describe, fetch_for, refuse_edit
from .read_only import call_on_rows, protect_views

# What the empty shell can answer by itself.
_METADATA = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn")
    ),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "nbytes")
    ),
    *(
        getattr(torch.Tensor, name)
        for name in ("size", "dim", "numel", "element_size", "is_floating_point", "__len__")
    ),
    torch.is_floating_point,
    torch.numel,
}
_IDENTITIES = {torch.Tensor.contiguous, torch.Tensor.data.__get__}  # type: ignore[attr-defined]
_CASTS: dict[Any, torch.dtype] = {
    torch.Tensor.bool: torch.bool,
    torch.Tensor.long: torch.int64,
    torch.Tensor.half: torch.float16,
    torch.Tensor.float: torch.float32,
}
_ROW_READS = {torch.index_select, torch.Tensor.index_select}


class LazyTensor(torch.Tensor):
    _column: Column

    def __new__(cls, column: Column, device: torch.device | None) -> "LazyTensor":
        dtype = getattr(torch, column.dtype)
        shell: LazyTensor = torch.Tensor._make_wrapper_subclass(
            cls, column.shape, dtype=dtype, device=device or torch.device("cpu")
        )
        shell._column = column
        return shell

    def __init__(self, column: Column, device: torch.device | None) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return describe(self._column)

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return id(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return LazyTensor, (self._column, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyTensor":
        return self

    def __getitem__(self, key: Any) -> torch.Tensor:
        array, key = fetch_for(self._column, key)
        rows = self._tensor(array)
        found: torch.Tensor = protect_views(rows[key], rows, self._column)
        return found

    def __iter__(self) -> Any:
        return iter(self[:])

    def _whole(self) -> torch.Tensor:
        return self._tensor(self._column.whole())

    def _tensor(self, array: np.typing.NDArray[Any]) -> torch.Tensor:
        # An inference tensor has no version counter, by which edits are noticed.
        with torch.inference_mode(False):
            tensor: torch.Tensor = from_numpy(array, self._column.dtype, "torch").to(self.device)
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if args and isinstance(column := args[0], LazyTensor):
            if getattr(func, "__name__", "") in ("__set__", "requires_grad_"):
                refuse_edit(column._column)
            # As in torch, these give the tensor itself: `data.x = data.x.float()` stays lazy.
            if func in _IDENTITIES or _CASTS.get(func) == column.dtype:
                return column
            if func in _ROW_READS and args[1:2] == (column._column.row_axis,) and len(args) == 3:
                return column[(slice(None),) * args[1] + (args[2],)]
        return call_on_rows(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_on_rows(func, args, kwargs or {})
