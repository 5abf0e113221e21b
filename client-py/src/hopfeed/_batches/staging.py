"""Tensors for another device. They go up as they travelled, and torch finishes them there."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.cuda import is_cuda
from .._transport.reply import IDS, Field
from .node_set import Lookup
from .row_cache import RowCache
from .widening import widen_tensors


def _bits(array: NDArray[Any]) -> Any:
    """As signed integers: torch cannot index tensors of every dtype, nor numpy name them all."""
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}"))


def _up(array: NDArray[Any], device: Any) -> Any:
    """On a GPU the copy goes on after this returns, so `array` has to be kept."""
    return _bits(array).to(device, non_blocking=is_cuda(device))


def _ids(array: NDArray[Any], device: Any) -> Any:
    ids = _up(array, device).long()
    return ids.bitwise_and_(0xFFFFFFFF) if array.dtype == np.uint32 else ids


class DeviceRowCache(RowCache):
    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return _bits(np.empty(0, dtype)).new_zeros(shape, device=self.source.device)

    def _write(self, table: Any, start: int, values: NDArray[Any]) -> None:
        # This copy blocks, so the rows are there for any stream.
        table[start : start + len(values)].copy_(_bits(values))


def upload(
    field: Field,
    sent: NDArray[Any],
    sent_scales: NDArray[np.float32] | None,
    cached: tuple[RowCache, Lookup] | None,
    device: Any,
) -> Any:
    """The finished tensor. The scales are None where no rows are sent, too."""
    import torch

    if field.key[1] in IDS:
        return _ids(sent, device)
    rows = _up(sent.reshape(len(sent), field.width), device)
    scales = None if sent_scales is None else _up(sent_scales, device)
    if cached:
        cache, lookup = cached
        slots, missing = _ids(lookup.slots, device).clamp(min=0), _ids(lookup.missing, device)
        rows = _joined(cache.rows, slots, missing, rows)
        scales = _joined(cache.scales, slots, missing, scales) if field.scales else None
    rows = rows.view(getattr(torch, field.dtype))
    if field.is_narrowed:
        narrow, rows = rows, torch.empty_like(rows, dtype=getattr(torch, field.wide_dtype))
        widen_tensors(rows, narrow, None if scales is None else scales.view(torch.float32))
    return rows.view(len(rows), *field.shape[1:])


def _joined(table: Any, slots: Any, missing: Any, sent: Any) -> Any:
    rows = table.index_select(0, slots)
    return rows.index_copy_(0, missing, sent) if len(missing) else rows
