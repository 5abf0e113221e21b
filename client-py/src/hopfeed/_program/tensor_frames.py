"""Turns a `TensorFrame` into a table from which the build makes the same frame again."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numpy
from .._view.frame import EMBEDDING, RAGGED, STYPES, embedding_column
from .._view.frame_stats import time_parts
from .spec_text import spec_value


@dataclass
class FrameTable:
    arrays: dict[str, pa.Array] = field(default_factory=dict)
    # As in a spec.
    stypes: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By the names of their columns in the store, and in the frame's order.
    embeddings: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    def write(self, path: Path) -> list[str]:
        """Returns the lines that say so in a spec."""
        table = pa.table(self.arrays)
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=1 << 16)
        return [f'file = "{path.name}"', "id = false", f"stypes = {spec_value(self.stypes)}"]


def frame_table(what: str, frame: Any) -> FrameTable:
    """`what` names the frame in errors."""
    names = [name for of_stype in frame.col_names_dict.values() for name in of_stype]
    if frame.y is not None:
        raise ArgumentError(f"{what} has a y, and a stored frame has none; assign it as a column")
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ArgumentError(f"{what} needs features with distinct names, and has {names}")
    table = FrameTable()
    for key, tensor in frame.feat_dict.items():
        stype = str(key)
        _check_tensor(f"the {stype} features of {what}", stype, tensor)
        for place, name in enumerate(frame.col_names_dict[key]):
            if stype == EMBEDDING:
                start, stop = tensor.offset[place : place + 2].tolist()
                rows = to_numpy(tensor.values).reshape(len(frame), int(tensor.offset[-1]))
                table.embeddings[embedding_column(name)] = rows[:, start:stop]
                continue
            try:
                array, options = _feature(stype, tensor, place)
            except ValueError as error:
                raise ArgumentError(f"the feature {name!r} of {what} {error}") from None
            column = f"feature{len(table.arrays)}"
            table.arrays[column] = array
            table.stypes[name] = {"stype": stype, "column": column, "position": place, **options}
    return table


def _check_tensor(what: str, stype: str, tensor: Any) -> None:
    if stype not in STYPES:
        raise ArgumentError(
            f"{what} cannot be stored; a store has {list(STYPES)}, so embed them, or leave them out"
        )
    if stype in (*RAGGED, EMBEDDING):
        kind = "MultiNestedTensor" if stype in RAGGED else "MultiEmbeddingTensor"
        fits = type(tensor).__name__ == kind
    else:
        kind = "tensor of [rows, features, 7]" if stype == "timestamp" else "2-D tensor"
        fits = is_tensor(tensor) and tensor.shape[2:] == ((7,) if stype == "timestamp" else ())
    dtype = "torch.float32" if stype.endswith(("numerical", EMBEDDING)) else "torch.int64"
    if not fits or str(tensor.dtype) != dtype:
        raise ArgumentError(f"{what} come back from a store as a {kind} of {dtype}; convert them")


def _feature(stype: str, tensor: Any, place: int) -> tuple[pa.Array, dict[str, Any]]:
    """A `ValueError` says why it would not come back as it is."""
    if stype in RAGGED:
        offsets, values = np.zeros(1, np.int64), to_numpy(tensor.values)[:0]
        if len(tensor):
            lists = tensor[:, place]
            offsets, values = to_numpy(lists.offset), to_numpy(lists.values)
        if stype == "multicategorical":
            return _sets(offsets, values), _count_categories(values)
        return pa.LargeListArray.from_arrays(offsets, values), {}
    values = np.ascontiguousarray(to_numpy(tensor[:, place]))
    if stype == "categorical":
        return pa.array(values, mask=values == -1), _count_categories(values)
    return _timestamps(values) if stype == "timestamp" else pa.array(values), {}


def _count_categories(codes: NDArray[np.int64]) -> dict[str, int]:
    if codes.min(initial=0) < -1:
        raise ValueError(f"has the code {codes.min()}; codes count from 0, and -1 is missing")
    return {"categories": int(codes.max(initial=-1)) + 1}


def _sets(offsets: NDArray[np.int64], codes: NDArray[np.int64]) -> pa.Array:
    lengths = np.diff(offsets)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    is_missing = np.zeros(len(lengths), np.bool_)
    is_missing[rows[codes == -1]] = True
    pairs = np.sort(rows * (int(codes.max(initial=0)) + 2) + codes)
    if (lengths[is_missing] > 1).any() or (pairs[1:] == pairs[:-1]).any():
        raise ValueError("has a cell with a code twice, or with -1 among others; remove those")
    kept = np.concatenate([[0], np.where(is_missing, 0, lengths).cumsum()])
    return pa.LargeListArray.from_arrays(kept, codes[codes != -1], mask=pa.array(is_missing))


def _timestamps(parts: NDArray[np.int64]) -> pa.Array:
    is_missing = (parts == -1).all(1)
    year, month, day, _, hour, minute, second = parts.T
    months = ((year - 1970) * 12 + month).astype("M8[M]")
    seconds = months.astype("M8[s]").astype(np.int64) + ((day * 24 + hour) * 60 + minute) * 60
    seconds += second
    if (wrong := np.flatnonzero((time_parts(seconds) != parts).any(1) & ~is_missing)).size:
        raise ValueError(f"has {parts[wrong[0]].tolist()} in row {wrong[0]}, which is no time")
    return pa.array(np.where(is_missing, 0, seconds), pa.timestamp("s"), mask=is_missing)
