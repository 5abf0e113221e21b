"""Puts a batch's values into the loader's format, and on their devices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.cuda import is_cuda
from .._base.formats import Format, checked_device, from_numpy, is_tensor, to_numbers
from .._base.rows import is_dense, moved, take_rows
from .._transport.reply import Key, Reply
from .._view.storage import Storage
from .aggregate import X_AGG

HISTORY = "history"
_IDS = {"n_id", "e_id", "input_id"}


def _is_staged(device: Any) -> bool:
    return device is not None and device.type != "cpu"


class Delivery:
    """For the attributes of one storage of the view. `device` overrides what `to` has set."""

    def __init__(self, store: Storage, format: Format, device: Any, as_pyg: bool = False) -> None:
        self.format = format
        devices = dict(store._devices) if device is None else {None: device}
        self._devices = {name: checked_device(each, format) for name, each in devices.items()}
        if as_pyg and device is None:
            # PyG's loaders leave ids on the host, and scripts index the host's tensors with them.
            self._devices = dict.fromkeys(_IDS - store._values.keys()) | self._devices
        self._default = self._devices.get(None)
        # The attributes that `to` was given by name.
        self.named = store._devices.keys() - {None}
        if "x" in self._devices:
            self._devices = dict.fromkeys((X_AGG, HISTORY), self._devices["x"]) | self._devices

    def device(self, name: str) -> Any:
        return self._devices.get(name, self._default)

    def staging_device(self, name: str) -> Any:
        """Where a tensor is dequantized and assembled. None for this process's own memory."""
        return device if _is_staged(device := self.device(name)) else None

    def received(
        self, name: str, reply: Reply, key: Key, dtype: str = "", copy: bool = False
    ) -> Any:
        if key in reply.on_device:
            return reply.on_device[key].to(self.device(name) or "cpu", copy=copy)
        array = reply.arrays[key].copy() if copy else reply.arrays[key]
        return from_numpy(array, dtype, self.format, self._devices.get(name, self._default))

    def converted(self, name: str, array: NDArray[Any], dtype: str = "") -> Any:
        return from_numpy(array, dtype, self.format, self.device(name))

    def moved(self, name: str, value: Any) -> Any:
        if (device := self.device(name)) is None:
            return value
        return moved(value, device, non_blocking=is_cuda(device), pins=is_cuda(device))

    def joined(
        self, name: str, value: Any, ids: NDArray[Any], on_device: Any = None, axis: int = 0
    ) -> Any:
        """The rows `ids` of a value that this process holds. `on_device` are the same ids."""
        if is_tensor(value) and self.format != "numpy":
            if on_device is None or on_device.device != value.device:
                return self.moved(name, take_rows(value, ids, axis))
            return self.moved(name, value.index_select(axis, on_device))
        if axis:
            return self.converted(name, to_numbers(value).take(ids, axis))
        rows = take_rows(value, ids)
        if not is_dense(rows):
            return self.moved(name, rows)
        # pandas lends its arrays for reading only.
        return self.converted(name, np.require(to_numbers(rows), requirements="W"))
