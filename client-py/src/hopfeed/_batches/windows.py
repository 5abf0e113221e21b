"""Cuts walks into the windows that a skip-gram model reads.

The rows are in PyG's order: the first window of every walk, then the second of every walk, and so
on. The windows are many times the size of the walks, so all other work is done on the walks, and
each window is written once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# What the server's walks have after a dead end.
_ENDED = 0xFFFFFFFF


@dataclass(frozen=True)
class Windows:
    size: int
    # For each place of a walk, what is added to its node numbers.
    offsets: Sequence[int] | None = None
    # What takes the place of the nodes after a dead end. None where walks do not end.
    ended: int | None = None

    def count(self, walks: Any) -> int:
        return int(walks.shape[0] * (walks.shape[1] - self.size + 1))

    def on_host(self, walks: NDArray[np.uint32], out: NDArray[np.int64]) -> None:
        """Fills `out`, which has `count` rows."""
        if not len(walks):
            return
        is_whole = self.size == walks.shape[1]
        nodes = out if is_whole else np.empty(walks.shape, np.int64)
        if self.offsets:
            np.add(walks, np.array(self.offsets, np.int64), out=nodes)
        else:
            nodes[:] = walks
        if self.ended is not None and walks.max() == _ENDED:
            np.putmask(nodes, walks == _ENDED, self.ended)
        if not is_whole:
            # With a window as one item, numpy's inner loop runs over all walks.
            window, shape = np.dtype((np.void, 8 * self.size)), (len(out) // len(walks), len(walks))
            source: NDArray[Any] = np.ndarray(shape, window, nodes, strides=nodes.strides[::-1])
            out.view(window).reshape(shape)[:] = source

    def on_device(self, walks: Any, offsets: Any) -> Any:
        """Both are on the device, and `walks` are as they travelled."""
        import torch

        bits = walks.view(torch.int32)
        nodes = bits.long().bitwise_and_(_ENDED)
        if offsets is not None:
            nodes.add_(offsets)
        if self.ended is not None:
            nodes.masked_fill_(bits == -1, self.ended)
        return nodes.unfold(1, self.size, 1).transpose(0, 1).contiguous().view(-1, self.size)
