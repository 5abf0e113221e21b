"""The nodes whose rows are cached: which a batch has, and where their rows lie."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._draws.supply import Supplied
from .._view.graph import GraphType

# By a byte of the bitmap and one of its bits: the set bits below it, or far under 0 if it is clear.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_WITHIN_BYTE = np.where(_BITS, np.cumsum(_BITS, axis=1, dtype=np.int64) - 1, -1 << 40).reshape(-1)


@dataclass(frozen=True, slots=True)
class Lookup:
    # For each row of the batch, its row in the cache; negative where it has none.
    slots: NDArray[Any]
    # The rows of the batch that the server sends.
    missing: NDArray[np.intp]


def all_found(n_id: NDArray[Any]) -> Lookup:
    """In a cache of a whole column."""
    return Lookup(n_id, np.empty(0, np.intp))


class NodeSet:
    """`nodes` ascend, so a node's slot is the count of those before it."""

    def __init__(self, owner: GraphType, nodes: NDArray[np.int64], cache_bytes: int) -> None:
        bits = np.zeros(-(-owner.count // 8), np.uint8)
        np.bitwise_or.at(bits, nodes >> 3, (1 << (nodes & 7)).astype(np.uint8))
        self.supplied = Supplied("the set of cached nodes", owner, bits, dtype="bit")
        # A table of all nodes' slots is the faster, where it adds at most a quarter to the cache.
        self._slots: NDArray[np.int32] | None = None
        if 4 * owner.count <= cache_bytes // 4 and len(nodes) < 1 << 31:
            self._slots = np.full(owner.count, -1, np.int32)
            self._slots[nodes] = np.arange(len(nodes), dtype=np.int32)
        else:
            counts = _BITS.sum(axis=1, dtype=np.uint8)[bits]
            self._before_byte = np.cumsum(counts, dtype=np.uint32)
            self._before_byte -= counts

    def find(self, n_id: NDArray[Any]) -> Lookup:
        slots: NDArray[Any]
        if self._slots is not None:
            slots = self._slots.take(n_id)
        else:
            at = n_id >> 3
            codes = self.supplied.values.take(at).astype(np.uint16) << 3
            codes |= n_id.astype(np.uint16) & 7
            slots = _WITHIN_BYTE.take(codes)
            slots += self._before_byte.take(at)
        return Lookup(slots, np.flatnonzero(slots < 0))
