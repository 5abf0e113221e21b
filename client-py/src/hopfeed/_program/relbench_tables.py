"""The tables of a RelBench database, in memory or in files, as streams of Arrow batches."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as parquet

from .._base.errors import ArgumentError

# Rows of text or embeddings may take kilobytes.
_BATCH_ROWS = 1 << 14
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_OLD_METADATA = (b"pkey_col", b"time_col", b"fkey_col_to_pkey_table")


class Dates:
    """Reads a column as timestamps. Text keeps the format of its first cell, as in pandas."""

    def __init__(self, what: str, in_utc: bool) -> None:
        """Without `in_utc` a time is as the clocks of its zone showed it, as in PyTorch Frame."""
        self._what, self._in_utc = what, in_utc
        self._format: str | None = None

    def __call__(self, array: pa.Array) -> pa.Array:
        if pa.types.is_date(array.type) or pa.types.is_null(array.type):
            array = array.cast(pa.timestamp("ms"))
        elif not pa.types.is_timestamp(array.type):
            array = self._parsed(array)
        if array.type.tz and not self._in_utc:
            return pc.local_timestamp(array)
        return array.cast(pa.timestamp(array.type.unit))

    def _parsed(self, array: pa.Array) -> pa.Array:
        import pandas as pd
        from pandas.tseries.api import guess_datetime_format

        cells = array.to_pandas()
        if self._format is None:
            first = next((each for each in cells.dropna() if each != ""), None)
            self._format = guess_datetime_format(first) if isinstance(first, str) else None
        try:
            return pa.array(pd.to_datetime(cells, format=self._format, utc=self._in_utc))
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"{self._what} cannot be read as times: {error}") from None


@dataclass
class Table:
    name: str
    # A data frame, or the path of a Parquet file.
    source: Any
    pkey: str | None
    time: str | None
    # By column, the table that it refers to.
    fkeys: dict[str, str]
    # A timestamp in UTC. Rows with a later time, or with none, are left out.
    upto: Any = None

    @property
    def columns(self) -> list[str]:
        if not isinstance(self.source, Path):
            return list(self.source.columns)
        schema = parquet.read_schema(self.source)
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        return [name for name in schema.names if name not in index]

    def batches(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Each has a count of rows, and at least these columns. There is at least one."""
        cut_by = self.time if self.upto is not None else None
        names = list(dict.fromkeys([*names, cut_by] if cut_by else names))
        if missing := [name for name in names if name not in self.columns]:
            raise ArgumentError(
                f"the table {self.name!r} has no column {missing[0]!r}; it has {self.columns}"
            )
        dates = Dates(f"{cut_by!r} of {self.name!r}", in_utc=True)
        for count, batch in self._all_batches(names):
            if cut_by:
                is_kept = self._is_kept(batch[cut_by], dates)
                batch = {name: each.filter(is_kept) for name, each in batch.items()}
                count = len(batch[cut_by])
            yield count, {name: _decoded(each) for name, each in batch.items()}

    def _is_kept(self, times: pa.Array, dates: Dates) -> pa.Array:
        if pa.types.is_integer(times.type) or pa.types.is_floating(times.type):
            raise ArgumentError(
                f"the times of {self.name!r} are numbers, which a timestamp cannot cut; pass "
                "upto=False"
            )
        times = dates(_decoded(times))
        # Python's integers do not overflow where the column's unit is the finer one.
        last = int(self.upto.asm8.astype(np.int64)) * PER_SECOND[times.type.unit]
        last = min(max(last // PER_SECOND[self.upto.unit], -(1 << 63)), (1 << 63) - 1)
        return pc.less_equal(times.cast(pa.int64()), last).fill_null(False)

    def _all_batches(self, names: list[str]) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        if not isinstance(self.source, Path):
            arrays, total = {name: self._converted(name) for name in names}, len(self.source)
            for start in range(0, max(total, 1), _BATCH_ROWS):
                part = {name: each.slice(start, _BATCH_ROWS) for name, each in arrays.items()}
                yield (
                    min(total - start, _BATCH_ROWS),
                    {n: a.combine_chunks() for n, a in part.items()},
                )
            return
        # Without a buffer, Arrow reads each column of a row group whole.
        with parquet.ParquetFile(self.source, buffer_size=1 << 20, pre_buffer=False) as file:
            if not (names and (total := file.metadata.num_rows)):
                types = {name: file.schema_arrow.field(name).type for name in names}
                yield file.metadata.num_rows, {n: pa.array([], each) for n, each in types.items()}
                return
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
                yield len(batch), {name: batch.column(name) for name in names}

    def _converted(self, name: str) -> pa.ChunkedArray:
        cells = self.source[name]
        try:
            if cells.dtype == object:
                # A NaN within a list is a value, which `from_pandas` would make a null.
                array = pa.array(cells.to_numpy(), mask=cells.isna().to_numpy(), from_pandas=False)
            else:
                array = pa.array(cells)
        except pa.ArrowException as error:
            raise ArgumentError(f"{name!r} of {self.name!r} has no one type: {error}") from None
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])

    def sample(self, count: int, most: int) -> Any:
        """A data frame of the same rows each time, out of its `count`."""
        rows = np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))
        if not isinstance(self.source, Path):
            if self.time and self.upto is not None:
                dates = Dates(f"{self.time!r} of {self.name!r}", in_utc=True)
                is_kept = self._is_kept(self._converted(self.time).combine_chunks(), dates)
                rows = np.flatnonzero(is_kept)[rows]
            return self.source.iloc[rows]
        parts, start = [], 0
        for size, batch in self.batches(self.columns):
            own = rows[(rows >= start) & (rows < start + size)] - start
            parts.append(pa.table(batch).take(own))
            start += size
        frame = pa.concat_tables(parts).to_pandas()
        # RelBench reads text as objects.
        return frame.astype(dict.fromkeys(frame.select_dtypes("string").columns, object))


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def in_utc(argument: str, given: Any) -> Any:
    """A timestamp of pandas, without a zone."""
    import pandas as pd

    try:
        if not isinstance(given, int | float) and (time := pd.Timestamp(given)) is not pd.NaT:
            return time.tz_convert(None) if time.tz else time
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"{argument} is a date or a timestamp, not {given!r}")


def tables_of(data: Any, upto: Any) -> list[Table]:
    """`upto` is a timestamp, False for all rows, or None for those that RelBench would use."""
    if hasattr(data, "table_dict"):
        tables = [
            Table(name, each.df, each.pkey_col, each.time_col, dict(each.fkey_col_to_pkey_table))
            for name, each in data.table_dict.items()
        ]
    elif ((folder := Path(getattr(data, "dataset_dir", data))) / "manifest.yaml").exists():
        tables, test_timestamp = _of_manifest(folder)
        upto = test_timestamp if upto is None else upto
    else:
        tables = _of_metadata(folder)
        if upto is None and any(each.time for each in tables):
            raise ArgumentError(
                f"RelBench leaves out the rows after a data set's test timestamp, which the files "
                f"in {str(folder)!r} do not give; pass it as upto, or upto=False for all rows"
            )
    for table in tables:
        table.upto = None if upto is None or upto is False else in_utc("upto", upto)
    return tables


def _require_relbench() -> None:
    if not find_spec("relbench"):
        raise ArgumentError("RelBench's files need hopfeed's `relbench` extra; install it")


def _of_manifest(folder: Path) -> tuple[list[Table], Any]:
    _require_relbench()
    from relbench.manifest import DatasetManifest, validate_dataset_manifest
    from yaml import YAMLError

    path = folder / "manifest.yaml"
    try:
        manifest = DatasetManifest.load(path)
        validate_dataset_manifest(manifest, folder / "db")
    except (AttributeError, KeyError, OSError, TypeError, ValueError, YAMLError) as error:
        raise ArgumentError(f"{str(path)!r} describes no RelBench data set: {error!r}") from None
    tables = [
        Table(name, folder / "db" / f"{name}.parquet", each.pkey, each.time_col, each.fkeys)
        for name, each in manifest.tables.items()
    ]
    return tables, manifest.test_timestamp


def _of_metadata(folder: Path) -> list[Table]:
    """Before version 3, RelBench kept a table's keys in its file."""
    files = sorted((folder / "db" if (folder / "db").is_dir() else folder).glob("*.parquet"))
    tables = []
    for file in files:
        try:
            metadata = parquet.read_schema(file).metadata or {}
        except (OSError, pa.ArrowException) as error:
            raise ArgumentError(f"{str(file)!r} cannot be read: {error}") from None
        if all(key in metadata for key in _OLD_METADATA):
            tables.append(Table(file.stem, file, *(json.loads(metadata[k]) for k in _OLD_METADATA)))
    if not files or len(tables) < len(files):
        raise ArgumentError(
            f"{str(folder)!r} is no .toml spec, and no folder of RelBench's with a manifest.yaml "
            "or with keys in each Parquet file; for other tables, run `hopfeed init`"
        )
    _require_relbench()
    return tables
