"""A whole reply, as the core hands it over."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core

# A tensor's type and name.
Key = tuple[str, str]


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


class Reply:
    """bfloat16 is held as its bits, in uint16."""

    def __init__(self, core: _core.Reply) -> None:
        self.core = core
        self.arrays: dict[Key, NDArray[Any]] = core.arrays
        # The tensors that torch has made of the arrays, on another device or in pinned memory.
        self.on_device: dict[Key, Any] = {}

    @cached_property
    def fields(self) -> dict[Key, _core.Field]:
        return {field.key: field for field in self.core.fields()}

    def seed_rows(self, type_name: str) -> NDArray[np.int64] | slice:
        """The seeds come first, unless the request has `sort_nodes`."""
        rows = self.arrays.get((type_name, "input/rows"))
        return slice(self.core.counts_by_hop(type_name)[0]) if rows is None else rows
