"""Checks a loader's arguments. One that cannot be honoured is an error, never ignored."""

import operator
from typing import Any

from ._errors import ArgumentError

# These tune a loader that works inside the trainer, and cannot change a batch.
_ACCEPTED = frozenset(
    {
        "filter_per_worker",
        "in_order",
        "is_sorted",
        "multiprocessing_context",
        "num_workers",
        "persistent_workers",
        "pin_memory",
        "pin_memory_device",
        "prefetch_factor",
        "worker_init_fn",
    }
)
# Not supported yet, so only these values pass.
_ONLY: dict[str, tuple[Any, ...]] = {
    "aggregate": (),
    "batch_sampler": (),
    "cache": (),
    "collate_fn": (),
    "custom_cls": (),
    "directed": (True,),
    "disjoint": (False,),
    "edge_mask": (),
    "input_id": (),
    "input_time": (),
    "method": (),
    "neighbor_sampler": (),
    "rank": (0,),
    "sampler": (),
    "subgraph_type": ("directional",),
    "temporal_strategy": ("uniform",),
    "time_attr": (),
    "transfer_dtype": (),
    "transform_sampler_output": (),
    "weight_attr": (),
    "world_size": (1,),
}


def check_others(arguments: dict[str, Any]) -> None:
    for name, given in arguments.items():
        if name in _ACCEPTED:
            continue
        if name not in _ONLY:
            raise ArgumentError(f"there is no argument {name!r}; check its spelling")
        # PyG's enums hold the same strings.
        value = getattr(given, "value", given)
        if value is not None and not (isinstance(value, int | str) and value in _ONLY[name]):
            remedy = f"pass {_ONLY[name][0]!r}" if _ONLY[name] else "leave it out"
            raise ArgumentError(f"this value of {name} is not supported yet; {remedy}")


def whole_number(name: str, value: Any, least: int, bits: int = 64) -> int:
    try:
        if least <= (number := operator.index(value)) < 1 << bits:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{name} is a whole number from {least} to below 2**{bits}, not {value!r}")
