"""Makes a `TensorFrame` of the rows of a frame's columns, or for numpy a dict by feature.

PyTorch Frame's constructors check their arguments, which takes longer than all the rest for a
small table and makes the host wait for a GPU. So they run once, and their results are copied.
"""

from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.formats import Format
from .frame import EMBEDDING, RAGGED, Feature, StoredFrame, torch_frame
from .graph import Column

# The rows of each stype as one array. A ragged one has its values, and under `OFFSETS` its offsets.
Parts = dict[str, Any]
OFFSETS = "offsets/"
# The offsets and the values of a ragged column's rows.
Lists = tuple[NDArray[np.int64], NDArray[Any]]

_CODES = ("categorical", "multicategorical", "timestamp")


def _runs(features: list[Feature]) -> list[tuple[Column, slice | None]]:
    """Neighbours in a row are cut out together. None stands for a column's whole row."""
    runs = []
    for (column, _), group in groupby(
        enumerate(features), lambda each: (each[1].column, each[1].index - each[0])
    ):
        places = [feature.index for _, feature in group]
        if column:
            is_whole = len(places) == len(column.features)
            runs.append((column, None if is_whole else slice(places[0], places[-1] + 1)))
    return runs


def _joined(pieces: list[Any], dtype: str) -> Any:
    """Side by side. A lone piece of that dtype is not copied."""
    if isinstance(pieces[0], np.ndarray):
        if len(pieces) == 1:
            return np.ascontiguousarray(pieces[0], dtype)
        return np.concatenate(pieces, 1, dtype=dtype)
    import torch

    pieces = [each.to(getattr(torch, dtype)) for each in pieces]
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, 1)


def _some_lists(lists: Lists, width: int, places: list[int]) -> Lists:
    """Of each row's `width` lists, those at `places`, which ascend."""
    offsets, values = lists
    lengths = np.diff(offsets).reshape(-1, width)
    is_kept = np.zeros(lengths.shape, np.bool_)
    is_kept[:, places] = True
    kept = np.concatenate([[0], lengths[is_kept].cumsum()], dtype=np.int64)
    return kept, values[np.repeat(is_kept.ravel(), lengths.ravel())]


def _copy_with(template: Any, **changes: Any) -> Any:
    made = object.__new__(type(template))
    made.__dict__ = template.__dict__ | changes
    return made


class FrameBuilder:
    """`place` takes an array to the format and the device of the frames."""

    def __init__(
        self, frame: StoredFrame, format: Format, place: Callable[[NDArray[Any]], Any]
    ) -> None:
        frame.check_embedded()
        self._features = frame.features
        self._runs = {stype: _runs(features) for stype, features in self._features.items()}
        widths = (each.width for each in self._features.get(EMBEDDING, ()))
        self._starts = list(accumulate(widths, initial=0))
        self._empty = None if format == "numpy" else self._empty_frame(place)

    def _empty_frame(self, place: Callable[[NDArray[Any]], Any]) -> Any:
        import torch

        library, tensors, names = torch_frame(), {}, {}
        for stype, features in self._features.items():
            key, count = library.stype(stype), len(features)
            names[key], tensor = [each.name for each in features], torch.empty(0, count)
            if stype in RAGGED:
                tensor = library.data.MultiNestedTensor(0, count, torch.empty(0), torch.zeros(1))
            elif stype == EMBEDDING:
                starts = np.array(self._starts, np.int64)
                tensor = library.data.MultiEmbeddingTensor(0, count, tensor, starts)
                tensor.offset = place(starts)
            tensors[key] = tensor
        return library.TensorFrame(tensors, names)

    def parts(
        self, count: int, dense: Callable[[Column], Any], ragged: Callable[[Column], Lists]
    ) -> Parts:
        """With PyTorch Frame's dtypes, for `count` rows. `dense` gives arrays or tensors."""
        parts: Parts = {}
        for stype, runs in self._runs.items():
            dtype = "int64" if stype in _CODES else "float32"
            if not runs:
                parts[stype] = np.ones((count, 1), dtype)
            elif stype in RAGGED:
                column, cut = runs[0]
                lists = ragged(column)
                if cut:
                    places = [each.index for each in self._features[stype]]
                    lists = _some_lists(lists, len(column.features), places)
                parts[OFFSETS + stype], parts[stype] = lists[0], lists[1].astype(dtype, copy=False)
            elif stype == EMBEDDING:
                flat = zip(runs, self._features[stype], strict=True)
                pieces = [dense(column).reshape(count, each.width) for (column, _), each in flat]
                parts[stype] = _joined(pieces, dtype)
            else:
                pieces = [dense(column)[:, cut] if cut else dense(column) for column, cut in runs]
                parts[stype] = _joined(pieces, dtype)
        return parts

    def frame(self, parts: Parts) -> Any:
        """`parts` are in the format of the frames, and on their device."""
        if self._empty is None:
            return self._by_feature(parts)
        tensors = {}
        for stype, (key, empty) in zip(self._features, self._empty.feat_dict.items(), strict=True):
            tensor = parts[stype]
            if stype in RAGGED:
                offset = parts[OFFSETS + stype]
                count = (offset.shape[0] - 1) // empty.num_cols
                tensor = _copy_with(empty, num_rows=count, values=tensor, offset=offset)
            elif stype == EMBEDDING:
                tensor = _copy_with(empty, num_rows=tensor.shape[0], values=tensor)
            tensors[key] = tensor
        names = {key: each.copy() for key, each in self._empty.col_names_dict.items()}
        return _copy_with(self._empty, feat_dict=tensors, col_names_dict=names)

    def _by_feature(self, parts: Parts) -> dict[str, Any]:
        arrays = {}
        for stype, features in self._features.items():
            values = parts[stype]
            for place, feature in enumerate(features):
                if stype in RAGGED:
                    import pyarrow as pa

                    lists = _some_lists((parts[OFFSETS + stype], values), len(features), [place])
                    arrays[feature.name] = pa.LargeListArray.from_arrays(*lists)
                elif stype == EMBEDDING:
                    arrays[feature.name] = values[:, self._starts[place] : self._starts[place + 1]]
                else:
                    arrays[feature.name] = values[:, place]
        return arrays
