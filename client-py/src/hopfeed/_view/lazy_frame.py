"""A frame that stays on the server until its rows are indexed."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, LimitError
from .._base.formats import Format, from_numpy, to_numpy
from .._transport.parts import in_parts
from .._transport.reply import numpy_dtype
from .frame import StoredFrame, torch_frame
from .frame_builder import OFFSETS, FrameBuilder, Lists
from .graph import Column
from .lazy import check_range

Rows = range | NDArray[np.int64]

# Rows of lists in one call.
_RAGGED_ROWS = 1 << 16


def read_lists(column: Column, rows: Rows) -> Lists:
    """Rows of a ragged column, up to the connection's `fetch_limit`."""
    offsets, values = [np.zeros(1, np.int64)], [np.empty(0, numpy_dtype(column.dtype))]
    size = 0
    for reply in in_parts(len(rows), _RAGGED_ROWS, lambda part: column.read(rows[part])):
        own, name = reply.arrays, column.owner.name
        offsets.append(own[name, OFFSETS + column.name][1:] + offsets[-1][-1])
        values.append(own[name, column.name])
        size += offsets[-1].nbytes + values[-1].nbytes
        _check_size(column, size)
    return np.concatenate(offsets), np.concatenate(values)


def _check_size(column: Column, size: int) -> None:
    if size > (limit := column.graph.fetch_limit):
        raise LimitError(
            f"these rows of the frame of {column.owner.key!r} are over the fetch_limit of "
            f"{limit:,} bytes; index fewer rows, or connect with a higher limit"
        )


def _row_bytes(column: Column) -> float:
    """For a ragged column, on average."""
    count, itemsize = math.prod(column.shape[1:]), numpy_dtype(column.dtype).itemsize
    if column.num_values is None:
        return count * itemsize
    return 8 * count + itemsize * column.num_values / max(column.num_rows, 1)


class LazyFrame:
    """Describes itself as a `TensorFrame` does, and gives one when its rows are indexed."""

    # A store keeps labels as columns.
    y = None

    def __init__(self, frame: StoredFrame, format: Format, device: Any) -> None:
        self._frame, self._format, self._device = frame, format, device

    @property
    def col_names_dict(self) -> dict[Any, list[str]]:
        key = str if self._format == "numpy" else torch_frame().stype
        features = self._frame.features
        return {key(stype): [each.name for each in features[stype]] for stype in features}

    @property
    def stypes(self) -> list[Any]:
        return list(self.col_names_dict)

    @property
    def num_rows(self) -> int:
        return self._frame.owner.count

    @property
    def num_cols(self) -> int:
        return sum(map(len, self._frame.features.values()))

    @property
    def shape(self) -> tuple[int, int]:
        return self.num_rows, self.num_cols

    def __len__(self) -> int:
        return self.num_rows

    def __repr__(self) -> str:
        names = [each.name for features in self._frame.features.values() for each in features]
        return f"<remote frame: {self.num_rows} rows of {names}>"

    def drop(self, *names: str) -> "LazyFrame":
        """The frame without these features. Assign it as `tf` to leave them out of batches."""
        return LazyFrame(self._frame.without(names), self._format, self._device)

    def __getitem__(self, index: Any) -> Any:
        rows, columns = self._rows(index), self._frame.columns
        builder = FrameBuilder(self._frame, self._format, self._placed)
        if columns:
            _check_size(columns[0], int(len(rows) * sum(map(_row_bytes, columns))))
        parts = builder.parts(
            len(rows),
            lambda column: from_numpy(column.take(rows), column.dtype, "numpy"),
            lambda column: read_lists(column, rows),
        )
        return builder.frame({name: self._placed(each) for name, each in parts.items()})

    def _placed(self, array: NDArray[Any]) -> Any:
        return from_numpy(array, "", self._format, self._device)

    def _rows(self, index: Any) -> Rows:
        count = self.num_rows
        if isinstance(index, slice):
            rows = range(count)[index]
            return rows if rows.step == 1 else np.arange(rows.start, rows.stop, rows.step)
        ids = to_numpy(index)
        if ids.dtype == bool and ids.shape == (count,):
            return np.flatnonzero(ids)
        if isinstance(index, tuple) or ids.ndim > 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError(
                "a stored frame is indexed by rows: a number, a slice, a list of numbers or a "
                "mask of all rows; for fewer features, use its drop"
            )
        check_range("rows of the frame", ids.reshape(-1), -count, count)
        return ids.reshape(-1).astype(np.int64) % max(count, 1)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"a stored frame has no {name!r} until it is fetched; index it first, as in tf[:1000]"
        )
