"""A whole reply, as the core hands it over."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core

# A tensor's type and name.
Key = tuple[str, str]


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


@dataclass(frozen=True, slots=True)
class Field:
    """A tensor as it travels. `wide_dtype` is what it was before it was quantized."""

    key: Key
    dtype: str
    wide_dtype: str
    row_shape: list[int]

    @property
    def is_quantized(self) -> bool:
        return self.dtype != self.wide_dtype

    @property
    def scales(self) -> Key | None:
        is_scaled = self.is_quantized and self.dtype == "int8"
        return (self.key[0], f"scale/{self.key[1]}") if is_scaled else None

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)


class Reply:
    """bfloat16 is held as its bits, in uint16."""

    def __init__(self, core: _core.Reply) -> None:
        self.core = core
        self.arrays: dict[Key, NDArray[Any]] = core.arrays
        # The tensors that torch has made of the arrays, on another device or in pinned memory.
        self.on_device: dict[Key, Any] = {}

    @cached_property
    def fields(self) -> dict[Key, Field]:
        return {parts[0]: Field(*parts) for parts in self.core.fields()}
