"""Dequantizes with torch, on any device, to the same bits as the core."""

from typing import Any


def dequantized(rows: Any, scale: Any, levels: Any, dtype: Any) -> Any:
    """`scale` has a factor for each row. With `levels`, `rows` are int4, two to a byte."""
    import torch

    if scale is None and levels is None:
        return rows.to(dtype)
    if levels is None:
        values = rows.float()
    else:
        lowest, steps = levels.to(rows.device).flatten(1)
        codes = torch.cat([rows & 15, rows >> 4], 1)[:, : len(steps)]
        # The core rounds the product before it adds, which `addcmul` need not.
        values = codes.float().mul_(steps).add_(lowest).view(len(rows), *levels.shape[1:])
    if scale is not None:
        values.mul_(scale.view(-1, *[1] * (values.dim() - 1)))
    return values.to(dtype)
