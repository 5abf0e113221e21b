"""Tensors for another device. They go up as they travelled, and torch finishes them there."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.cuda import is_cuda, on_side_stream, pinned, pinned_bytes
from .._base.formats import from_numpy
from .._base.quantized import dequantized
from .._core import Field
from .._transport.reply import Key, Reply
from .row_cache import Caches, RowCache

# Batches vary in size, and one that outgrows its pinned buffer has to be copied into another.
_HEADROOM = 1.25

# By tensor, pinned bytes for the core to receive it in.
Lent = dict[Key, Any]


def _bits(array: NDArray[Any]) -> Any:
    """As signed integers: torch cannot index tensors of every dtype, nor numpy name them all."""
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}"))


class DeviceRowCache(RowCache):
    """Only the side stream touches it, so its memory is not reused while a batch reads it."""

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with on_side_stream(self.source.device, {}):
            return _bits(np.empty(0, dtype)).new_zeros(shape, device=self.source.device)

    def _write(self, table: Any, start: int, values: NDArray[Any]) -> None:
        with on_side_stream(self.source.device, {}):
            table[start : start + len(values)].copy_(_bits(values))


class Staging:
    """For the batches of one epoch. `devices` says where tensors go; None is pinned memory."""

    def __init__(self, devices: dict[Key, Any], caches: Caches, quantized: Collection[Key]) -> None:
        """The tensors in `quantized` are not dequantized."""
        self._devices, self._caches, self._quantized = devices, caches, quantized
        self.has_gpu = any(map(is_cuda, devices.values()))
        # The most bytes so far of each array that is pinned.
        self._sizes: dict[Key, int] = {}

    def lend(self) -> Lent:
        # Another thread's `Loader.sample` may add a size meanwhile.
        sizes = self._sizes.copy()
        return {key: pinned_bytes(int(size * _HEADROOM)) for key, size in sizes.items()}

    def upload(self, reply: Reply, lent: Lent) -> dict[Any, Any]:
        """Fills `reply.on_device`. Returns, by GPU, the event after which its tensors are ready."""
        lent = {key: lent[key] for key in reply.core.lent}
        events: dict[Any, Any] = {}
        for device in dict.fromkeys(self._devices.values()):
            with on_side_stream(device, events):
                for key in (key for key, own in self._devices.items() if own == device):
                    reply.on_device[key] = self._finished(reply, lent, reply.fields[key], device)
        return events

    def _up(self, reply: Reply, lent: Lent, key: Key, device: Any) -> Any:
        host = _bits(reply.arrays[key])
        if is_cuda(device):
            return self._pinned(host, lent, key).to(device, non_blocking=True)
        return host.to(device)

    def _pinned(self, host: Any, lent: Lent, key: Key) -> Any:
        if not (size := host.numel() * host.element_size()):
            return host
        self._sizes[key] = max(self._sizes.get(key, 0), size)
        # torch keeps pinned memory from reuse while a copy reads it, if it reads torch's tensor.
        return lent[key][:size].view(host.dtype).view(host.shape) if key in lent else pinned(host)

    def _ids(self, reply: Reply, lent: Lent, key: Key, device: Any) -> Any:
        ids = self._up(reply, lent, key, device).long()
        return ids.bitwise_and_(0xFFFFFFFF) if reply.arrays[key].dtype == np.uint32 else ids

    def _finished(self, reply: Reply, lent: Lent, field: Field, device: Any) -> Any:
        import torch

        (owner, name), stays_quantized = field.key, field.key in self._quantized
        if device is None:
            # The core has finished it.
            dtype = field.dtype if stays_quantized else field.wide_dtype
            host = from_numpy(reply.arrays[field.key], dtype, "torch")
            return self._pinned(host, lent, field.key)
        if name in _core.IDS:
            return self._ids(reply, lent, field.key, device)
        rows = self._up(reply, lent, field.key, device)
        rows = rows.view(len(rows), field.width)
        # There are no scales where no rows are sent.
        scales = None
        if field.scales and field.scales in reply.arrays:
            scales = self._up(reply, lent, field.scales, device)
        if cache := self._caches.get(field.key):
            slots, missing = (
                self._ids(reply, lent, (owner, f"{kind}/{name}"), device)
                for kind in ("slots", "missing")
            )
            rows = _joined(cache.rows, slots, missing, rows)
            scales = _joined(cache.scales, slots, missing, scales) if field.scales else None
        rows, levels = rows.view(getattr(torch, field.dtype)), None
        if scales is not None:
            scales = scales.view(torch.float32)
        if field.levels:
            levels = self._up(reply, lent, field.levels, device).view(torch.float32)
        else:
            rows = rows.view(len(rows), *field.row_shape)
        if not stays_quantized:
            return dequantized(rows, scales, levels, getattr(torch, field.wide_dtype))
        companions = {field.scales: scales, field.levels: levels}
        reply.on_device |= {key: each for key, each in companions.items() if key}
        return rows


def _joined(table: Any, slots: Any, missing: Any, sent: Any) -> Any:
    rows = table.index_select(0, slots)
    return rows.index_put_((missing,), sent) if len(missing) else rows
