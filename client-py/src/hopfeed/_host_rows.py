"""Makes a tensor in this process's memory as its chunks arrive, and writes each value once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._formats import Format
from ._reply import Field
from ._widening import host_widener

# Of the finished tensor, a step. What a step reads twice stays in the processor's cache, and
# there are few enough steps that taking the GIL for each does not count.
_STEP_BYTES = 2 << 20

Scales = NDArray[np.float32] | None


class HostRows:
    """From narrow rows."""

    def __init__(self, field: Field, array: NDArray[Any], format: Format) -> None:
        self._out = array.reshape(len(array), field.width)
        self._widen = host_widener(field, format) if field.is_narrowed else None
        self._step = max(_STEP_BYTES // max(field.width * array.itemsize, 1), 1)

    def add(self, first: int, rows: NDArray[Any], scales: Scales) -> None:
        """Takes the rows that were sent from `first` on, and their scales."""
        assert self._widen
        out = self._out[first : first + len(rows)]
        for start in range(0, len(rows), self._step):
            step = slice(start, start + self._step)
            self._widen(out[step], rows[step], None if scales is None else scales[step])
