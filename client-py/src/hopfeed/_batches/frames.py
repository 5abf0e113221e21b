"""The stored frame of one node type in a batch."""

from functools import partial
from typing import Any

import numpy as np

from .._base.cuda import pinned
from .._base.formats import from_numpy
from .._transport.reply import Reply
from .._view.frame import TF, StoredFrame
from .._view.frame_builder import OFFSETS, FrameBuilder, Lists
from .._view.graph import Column
from .delivery import Delivery

# No column has a name with a slash.
_PREFIX = f"{TF}/"
# Padded rows have no category and no time.
FILLS = {f"{_PREFIX}categorical": -1, f"{_PREFIX}timestamp": -1}


class FrameMaker:
    """A frame's tensors are attributes until `finish`, so they are padded and pinned like those."""

    def __init__(self, frame: StoredFrame, delivery: Delivery, pins: bool) -> None:
        self.frame, self._owner, self._delivery, self._pins = (
            frame,
            frame.owner.name,
            delivery,
            pins,
        )
        self.dense = [each for each in frame.columns if each.num_values is None]
        # These are finished on the host, and neither cached nor quantized.
        self.ragged = [each for each in frame.columns if each.num_values is not None]
        self._builder = FrameBuilder(frame, delivery.format, self._placed_for_all)
        self.names = [_PREFIX + stype for stype in frame.features]
        self.names += [_PREFIX + OFFSETS + each.stype for each in self.ragged]

    def _placed_for_all(self, array: Any) -> Any:
        tensor = self._delivery.converted(TF, array)
        return pinned(tensor) if self._pins else tensor

    def _dense(self, reply: Reply, column: Column) -> Any:
        if (key := (self._owner, column.name)) in reply.on_device:
            return reply.on_device[key]
        return from_numpy(reply.arrays[key], column.dtype, "numpy")

    def _lists(self, reply: Reply, column: Column) -> Lists:
        owner, name = self._owner, column.name
        return reply.arrays[owner, OFFSETS + name], reply.arrays[owner, name]

    def convert(self, reply: Reply, values: dict[str, Any]) -> None:
        count = len(reply.arrays[self._owner, "n_id"])
        parts = self._builder.parts(count, partial(self._dense, reply), partial(self._lists, reply))
        for name, part in parts.items():
            is_array = isinstance(part, np.ndarray)
            values[_PREFIX + name] = self._delivery.converted(TF, part) if is_array else part

    def finish(self, values: dict[str, Any]) -> None:
        parts = {name[len(_PREFIX) :]: values.pop(name) for name in self.names}
        values[TF] = self._builder.frame(parts)
