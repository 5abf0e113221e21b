"""How many bytes `cache="auto"` takes.

A cache is filled before the first step, when the activations, the gradients and the optimizer have
not yet taken their memory. So all such caches together leave half of what is free, and each takes
half of what the earlier ones have left of the other half: a quarter, an eighth, and so on.
"""

import math
import weakref
from typing import Any

from .._base.cuda import count_gpus, is_cuda
from .._base.memory import free_bytes, ranks_on_this_machine
from .row_cache import RowCache

# Those that this process sized so, and still holds.
_caches: weakref.WeakSet[RowCache] = weakref.WeakSet()


def count_in(cache: RowCache) -> None:
    _caches.add(cache)


def budget_on(device: Any, world_size: int) -> int:
    """0 where the free memory cannot be told."""
    held = sum(each.rows.nbytes for each in list(_caches) if each.source.device == device)
    return max(int(free_bytes(device) / ranks_sharing(device, world_size) - held) // 4, 0)


def ranks_sharing(device: Any, world_size: int) -> int:
    """They fill at the same time, and so all find the same memory free."""
    if is_cuda(device):
        return math.ceil(ranks_on_this_machine() / max(count_gpus(), 1))
    return ranks_on_this_machine(default=world_size)
