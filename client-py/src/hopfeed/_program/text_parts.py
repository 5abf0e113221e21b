"""Embeds one column of text into parts on disk, and goes on from those that a run has left."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import to_numbers
from .._view.graph import Column
from .._view.lazy_frame import read_lists

# A part ends at either, which bound the memory and what a kill loses.
_PART_BYTES = 64 << 20
_PART_SECONDS = 30.0
# Rows of text in one read, unless a batch has more.
_READ_ROWS = 4096
# Of each saved part, this many of the longest texts are embedded again.
_CHECKED_TEXTS = 4
# Relative to a row's length. A model's rounding varies with the device and with the batch.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Embedder:
    function: Callable[[list[str]], Any]
    batch_size: int

    def rows(self, texts: list[str], what: str, width: int | None) -> NDArray[np.float32]:
        """Those of one batch. `what` names the column in errors."""
        torch, count = sys.modules.get("torch"), len(texts)
        with torch.no_grad() if torch else contextlib.nullcontext():
            result = self.function(texts)
        problem = f"for {count} texts in {what}, text_embedder gives"
        try:
            rows = to_numbers(result)
        except (TypeError, ValueError):
            rows = np.empty(0, object)
        if rows.dtype.kind not in "iuf":
            raise ArgumentError(f"{problem} a {type(result).__name__} that is no array of numbers")
        if rows.ndim != 2 or not rows.size or rows.shape != (count, width or rows.shape[1]):
            raise ArgumentError(
                f"{problem} the shape {list(rows.shape)}, not [{count}, {width or 'width'}]"
            )
        # It is a copy, since the function may fill the same buffer again.
        with np.errstate(over="ignore"):
            copy = np.array(rows, np.float32, order="C")
        if not np.isfinite(copy).all():
            raise ArgumentError(
                f"{problem} NaN or an infinity, which would spoil a model's weights"
            )
        return copy


class TextParts:
    """A part is an array that is named by its first row. `folder` is for this very text."""

    def __init__(self, column: Column, embedder: Embedder, folder: Path) -> None:
        self._column, self._embedder, self._folder = column, embedder, folder
        self._what = f"{column.features[0]['name']!r} of {column.owner.key!r}"
        self._width: int | None = None

    def complete(self, advance: Callable[[int], Any]) -> list[Path]:
        """Returns all parts, in order. `advance` is told of the rows that are done."""
        self._folder.mkdir(parents=True, exist_ok=True)
        paths, start, total = [], 0, self._column.num_rows
        if not total:
            # Only the function knows its width.
            self._save(0, [self._embedded([""])[:0]])
            return [self._path(0)]
        while start < total:
            paths.append(self._path(start))
            if paths[-1].exists():
                advance(count := self._check_part(start))
            else:
                count = self._write_part(start, advance)
            start += count
        return paths

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:012d}.npy"

    def _texts(self, start: int, stop: int) -> list[str]:
        offsets, values = read_lists(self._column, range(start, stop))
        text = values.tobytes()
        return [text[first:last].decode() for first, last in pairwise(offsets.tolist())]

    def _write_part(self, start: int, advance: Callable[[int], Any]) -> int:
        batch_size, total = self._embedder.batch_size, self._column.num_rows
        step = max(_READ_ROWS // batch_size, 1) * batch_size
        done: list[NDArray[np.float32]] = []
        size, deadline = 0, time.monotonic() + _PART_SECONDS
        try:
            for first in range(start, total, step):
                texts = self._texts(first, min(first + step, total))
                for place in range(0, len(texts), batch_size):
                    done.append(self._embedded(texts[place : place + batch_size]))
                    advance(len(done[-1]))
                    size += done[-1].nbytes
                    if size >= _PART_BYTES or time.monotonic() >= deadline:
                        return sum(map(len, done))
            return total - start
        finally:
            # Also after an error or Ctrl-C.
            if done:
                self._save(start, done)

    def _save(self, start: int, batches: list[NDArray[np.float32]]) -> None:
        partial = self._folder / "partial"
        with partial.open("wb") as file:
            np.save(file, np.concatenate(batches))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path(start))

    def _check_part(self, start: int) -> int:
        """Returns its count of rows. A function has no name that changes with its weights."""
        path = self._path(start)
        try:
            saved = np.load(path, mmap_mode="r")
            if saved.ndim != 2 or not 0 < len(saved) <= self._column.num_rows - start:
                raise ValueError(f"its shape is {saved.shape}")
        except (EOFError, ValueError) as error:
            raise ArgumentError(f"{str(path)!r} is damaged ({error}); delete it") from None
        longest: dict[str, int] = {}
        for first in range(0, len(saved), _READ_ROWS):
            texts = self._texts(start + first, start + min(first + _READ_ROWS, len(saved)))
            longest |= {text: first + row for row, text in enumerate(texts)}
            kept = sorted(longest, key=len)[-min(_CHECKED_TEXTS, self._embedder.batch_size) :]
            longest = {text: longest[text] for text in kept}
        then, now = saved[list(longest.values())], self._embedded(list(longest))
        if then.shape != now.shape or (_norms(now - then) > _TOLERANCE * _norms(then)).any():
            raise ArgumentError(
                f"an earlier run left other embeddings of {self._what} than text_embedder gives; "
                f"pass the same function, without dropout, or delete {str(self._folder)!r}"
            )
        return len(saved)

    def _embedded(self, texts: list[str]) -> NDArray[np.float32]:
        rows = self._embedder.rows(texts, self._what, self._width)
        self._width = rows.shape[1]
        return rows


def _norms(rows: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.linalg.norm(rows.astype(np.float64), axis=1))
