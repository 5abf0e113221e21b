"""Reuses the memory of batches, because filling fresh pages costs several times the copy itself."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Below this the allocator reuses memory well enough by itself.
_SMALLEST_POOLED = 64 << 10
# Batches differ in size. Pages that are never written cost nothing.
_HEADROOM = 1.25
_ALIGNMENT = 64


class _Lease:
    """The base of an array in pooled memory, and so of every view and tensor made from it."""

    def __init__(self, memory: NDArray[np.uint8], idle: deque[NDArray[np.uint8]]) -> None:
        self._memory, self._idle = memory, idle
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        # This runs on any thread at any time, so it may not take a lock.
        self._idle.append(self._memory)


def _pageable_bytes(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


class BufferPool:
    """Has buffers for each tensor apart, so that keeping a batch's labels frees its features.

    It never blocks: with no buffer idle it makes one, and it keeps at most `most_idle` a tensor.
    """

    def __init__(
        self, most_idle: int, allocate: Callable[[int], NDArray[np.uint8]] = _pageable_bytes
    ) -> None:
        self._most_idle, self._allocate = most_idle, allocate
        self._idle: dict[Hashable, deque[NDArray[np.uint8]]] = {}

    def keep_at_least(self, most_idle: int) -> None:
        if most_idle > self._most_idle:
            self._most_idle, self._idle = most_idle, {}

    def empty(self, tensor: Hashable, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_POOLED:
            return np.empty(shape, dtype)
        idle = self._idle.setdefault(tensor, deque(maxlen=self._most_idle))
        try:
            memory = idle.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = self._allocate(int(size * _HEADROOM))
            memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        return np.asarray(_Lease(memory, idle))[:size].view(dtype).reshape(shape)
