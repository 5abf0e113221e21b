"""The first layer for rows that are still quantized."""

from typing import Any

import torch
from torch import Tensor

from .._base.errors import ArgumentError
from .._base.quantized import dequantized
from .._batches.aggregate import loaders_reduction
from .._batches.quantizing import LEVELS, SCALE


def _dequantize(rows: Tensor, scale: Tensor | None, levels: Tensor | None, dtype: Any) -> Tensor:
    stored = "or for a column that is stored as integers, use .float()"
    if rows.dtype == torch.uint8 and (scale is None or levels is None):
        raise ArgumentError(
            f"int4 rows need their scale and levels; pass x_scale and x_levels, {stored}"
        )
    if rows.dtype == torch.int8 and scale is None:
        raise ArgumentError(f"int8 rows need their scale; pass x_scale, {stored}")
    if rows.dtype != torch.uint8 and levels is not None:
        raise ArgumentError(
            f"levels are for int4, which comes as uint8, and these are {rows.dtype}"
        )
    if scale is not None and (rows.is_floating_point() or scale.shape != rows.shape[:1]):
        raise ArgumentError(
            f"a scale of the shape {tuple(scale.shape)} does not go with {len(rows)} rows of "
            f"{rows.dtype}; slice a scale as its rows"
        )
    if levels is not None and rows.shape[1:] != ((levels[0].numel() + 1) // 2,):
        raise ArgumentError(
            f"levels of {levels[0].numel()} features do not go with int4 rows of the shape "
            f"{tuple(rows.shape)}; pass those of the same column and type"
        )
    values: Tensor = dequantized(rows, scale, levels, dtype)
    if reduction := loaders_reduction(rows):
        values.hopfeed_aggregate = reduction  # type: ignore[attr-defined]
    return values


torch.fx.wrap("_dequantize")


class Dequantize(torch.nn.Module):
    """Makes floats of the rows that a loader with ``dequantize=False`` delivers.

    It gives the values that the loader itself would, in `dtype`. It has no parameters.
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Any, scale: Any = None, levels: Any = None) -> Any:
        """For `batch.x`, these are `batch.x_scale` and `batch.x_levels`, where it has them."""
        return _dequantize(x, scale, levels, self.dtype)

    def of(self, store: Any, name: str = "x") -> Any:
        """The attribute `name` of a batch, or of one of its types."""
        if not hasattr(store, name):
            raise ArgumentError(
                f"this {type(store).__name__} has no attribute {name!r}; pass one type of a batch, "
                "or call the layer with a block's rows, scale and levels"
            )
        scale, levels = (getattr(store, name + suffix, None) for suffix in (SCALE, LEVELS))
        return self(getattr(store, name), scale, levels)
