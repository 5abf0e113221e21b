"""Checks a loader's arguments. One that cannot be honoured is an error, never ignored."""

import operator
from typing import Any

from .errors import ArgumentError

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
_REFUSED = {
    "collate_fn": "has no place, since the server makes the batch; use transform",
    "custom_cls": "is for PyG's feature stores; convert the batch with transform",
    "neighbor_sampler": "cannot run on the server; pass its settings as the loader's arguments",
    "transform_sampler_output": "would have to run before the server gathers rows; use transform",
}


def check_others(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _ACCEPTED and name not in _REFUSED:
            raise ArgumentError(f"there is no argument {name!r}; check its spelling")
        if name in _REFUSED and value is not None:
            raise ArgumentError(f"{name} {_REFUSED[name]}")


def one_of(name: str, given: Any, choices: tuple[str, ...]) -> str:
    # PyG's enums hold the same strings.
    value = getattr(given, "value", given)
    if not (isinstance(value, str) and value in choices):
        raise ArgumentError(f"{name} is one of {list(choices)}, not {given!r}")
    return value


def whole_number(name: str, value: Any, least: int, bits: int = 64) -> int:
    try:
        if least <= (number := operator.index(value)) < 1 << bits:
            return number
    except TypeError:
        pass
    raise ArgumentError(f"{name} is a whole number from {least} to below 2**{bits}, not {value!r}")
