"""Copies an array's rows into longer segments. On a GPU, nothing here makes the host wait."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import is_tensor


@dataclass(frozen=True)
class Segment:
    # Its rows in the array without padding, and in the padded one the same rows and those after.
    source: slice
    real: slice
    padding: slice


class Segments:
    """Each has `counts` real rows, and then padding up to its size."""

    def __init__(self, counts: Sequence[int], sizes: Sequence[int]) -> None:
        self._all: list[Segment] = []
        self.count = self.size = 0
        for count, size in zip(counts, sizes, strict=True):
            assert count <= size
            source, stop = slice(self.count, self.count + count), self.size + count
            self._all.append(Segment(source, slice(self.size, stop), slice(stop, self.size + size)))
            self.count, self.size = self.count + count, self.size + size

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._all)

    def __getitem__(self, index: int) -> Segment:
        return self._all[index]

    def mask(self) -> NDArray[np.bool_]:
        """True at the real rows."""
        mask = np.zeros(self.size, np.bool_)
        for segment in self:
            mask[segment.real] = True
        return mask

    def padded(self, name: str, value: Any, axis: int, fill: int, pins: bool) -> Any:
        """`axis` is 0 or -1."""
        if value.shape[axis] != self.count:
            raise ArgumentError(
                f"fixed_shapes cannot pad {name!r}, which has {value.shape[axis]} rows where the "
                f"batch has {self.count}; leave one out"
            )
        shape = list(value.shape)
        shape[axis] = self.size
        out, before = _empty(value, shape, pins), (...,) * bool(axis)
        for segment in self:
            out[(*before, segment.real)] = value[(*before, segment.source)]
            out[(*before, segment.padding)] = fill
        return out

    def padded_edges(
        self, ends: Any, sources: "Segments", targets: "Segments", has_hops: bool, pins: bool
    ) -> Any:
        """An `edge_index` with these segments, between the padded nodes' rows.

        Padded edges lead inward by one hop, as real ones do. So they survive `trim_to_layer` along
        with their ends, and keep the edges sorted by target. They are spread over the padded nodes,
        since a sum over all of them at one node could overflow, and would be slow on a GPU.
        """
        out = _empty(ends, [2, self.size], pins)
        places = sources._places(ends), targets._places(ends)
        for hop, segment in enumerate(self):
            for row in (0, 1):
                _take(places[row], ends[row, segment.source], out[row, segment.real])
            if count := _length(segment.padding):
                steps = _arange(ends, count)
                outer, inner = sources[hop + has_hops].padding, targets[hop].padding
                out[0, segment.padding] = outer.start + steps % _length(outer)
                out[1, segment.padding] = inner.start + steps * _length(inner) // count
        return out

    def _places(self, like: Any) -> Any:
        """Where each real row goes."""
        places = _arange(like, self.count)
        for segment in self:
            places[segment.source] += segment.real.start - segment.source.start
        return places


def _length(rows: slice) -> int:
    return int(rows.stop - rows.start)


def _empty(like: Any, shape: list[int], pins: bool) -> Any:
    if not is_tensor(like):
        return np.empty(shape, like.dtype)
    import torch

    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or like.requires_grad or not size:
        out = like.new_empty(shape)
    elif pins:
        out = torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=True)
    else:
        # numpy asks for huge pages, and with torch's small ones the faults cost more than the copy.
        out = torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)
    # `hopfeed.nn` reads the marks of `x_agg` and `edge_index`.
    vars(out).update(vars(like))
    return out


def _arange(like: Any, stop: int) -> Any:
    if not is_tensor(like):
        return np.arange(stop, dtype=np.int64)
    import torch

    return torch.arange(stop, device=like.device)


def _take(table: Any, indices: Any, out: Any) -> None:
    if is_tensor(table):
        import torch

        torch.index_select(table, 0, indices, out=out)
    else:
        # The default mode would write to a buffer first.
        np.take(table, indices, out=out, mode="clip")
