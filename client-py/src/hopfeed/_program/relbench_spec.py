"""Writes a spec and its tables for the graph that RelBench's `make_pkey_fkey_graph` would make."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as parquet

from .._base.errors import ArgumentError
from .._view.frame import EMBEDDING, STYPES, TEXT, embedding_column
from .relbench_tables import PER_SECOND, Dates, Table, in_utc, tables_of
from .spec_text import spec_key, spec_value

# RelBench reads a null time as the least int64 of nanoseconds, so such a row is older than all.
_NULL_SECONDS = -(1 << 63) // 10**9
# As many as RelBench looks at.
_SAMPLED_ROWS = 1000
# PyTorch Frame takes text for lists if one of these parts it.
_SEPARATORS = "|,"
# The names of written columns that cannot have their own.
_TIME, _FEATURE, _ROW = "hopfeed_time", "hopfeed_feature", "hopfeed_row"
_TIME_AS_FEATURE = "hopfeed_time_feature"

# By column, what a spec says of its feature.
Stypes = dict[str, dict[str, Any]]
# By the name of a written column, the table's column and what converts it.
_Written = dict[str, tuple[str, Callable[[pa.Array], pa.Array]]]


def write_database(
    data: Any, folder: Path, col_to_stype_dict: Any = None, fit_until: Any = None, upto: Any = None
) -> tuple[Path, dict[str, str]]:
    """Returns the spec, and what each file holds."""
    tables = tables_of(data, upto)
    counts = {table.name: _count_rows(table) for table in tables}
    lines, contents = ['time_unit = "s"'], {}
    if (last := fit_until) is not None:
        if isinstance(last, numbers.Real):
            last = np.asarray(last).item()
        else:
            last = in_utc("fit_until", last).isoformat() + "Z"
        lines.append(f"fit_until = {spec_value(last)}")
    chosen = [_stypes(table, counts[table.name], col_to_stype_dict) for table in tables]
    for number, (table, stypes) in enumerate(zip(tables, chosen, strict=True)):
        path = folder / f"table{number}.parquet"
        contents[path.name] = f"the table {table.name!r}"
        lines += [f"[nodes.{spec_key(table.name)}]", f'file = "{path.name}"', "id = false"]
        keys = _write_table(table, stypes, counts, path)
        lines += [f"{key} = {spec_value(value)}" for key, value in keys.items()]
    (spec := folder / "graph.toml").write_text("\n".join(lines), encoding="ascii")
    return spec, contents


def _count_rows(table: Table) -> int:
    """Task tables name an entity by its key, so that has to be its node's number."""
    total = 0
    for count, batch in table.batches([table.pkey] if table.pkey else []):
        keys = batch[table.pkey].to_numpy(zero_copy_only=False) if table.pkey else None
        if keys is not None and not np.array_equal(keys, np.arange(total, total + count)):
            cut = ", with those after the cut at the end" if table.time and table.upto else ""
            raise ArgumentError(
                f"{table.pkey!r} of {table.name!r} does not number its rows from 0{cut}, as "
                "RelBench requires; reindex the table, or build from a spec, which takes any keys"
            )
        total += count
    return total


def _stypes(table: Table, count: int, given: Any) -> Stypes:
    named: Any
    if given is None:
        named = _proposal(table.name, table.sample(count, _SAMPLED_ROWS))
    elif not (isinstance(given, Mapping) and isinstance(named := given.get(table.name), Mapping)):
        raise ArgumentError(
            f"col_to_stype_dict has a dict of stypes for each table, and lacks {table.name!r}"
        )
    stypes = {}
    for name, each in named.items():
        if name != table.pkey and name not in table.fkeys:
            entry = dict(each) if isinstance(each, Mapping) else {"stype": each}
            stypes[name] = entry | {"stype": str(entry.get("stype"))}
            if stypes[name]["stype"] not in (*STYPES, TEXT):
                raise ArgumentError(
                    f"{name!r} of {table.name!r} is {stypes[name]['stype']}, which cannot be "
                    f"stored; choose from {[*STYPES, TEXT]}, or leave it out"
                )
    return stypes


@contextlib.contextmanager
def _seeded_numpy() -> Iterator[None]:
    state = np.random.get_state()
    np.random.seed(0)
    try:
        yield
    finally:
        np.random.set_state(state)


def _proposal(name: str, sample: Any) -> dict[str, Any]:
    try:
        import relbench.base
        from relbench.modeling.utils import get_stype_proposal
    except ImportError as error:
        raise ArgumentError(
            f"RelBench cannot propose stypes ({error}); install hopfeed's `relbench` extra, or "
            "pass col_to_stype_dict"
        ) from None
    # It shuffles the rows with numpy's global generator.
    with _seeded_numpy():
        database = relbench.base.Database({name: relbench.base.Table(sample, {})})
        proposed: dict[str, Any] = get_stype_proposal(database)[name]
    for column, stype in proposed.items():
        if str(stype) == "multicategorical" and isinstance(sample[column].dropna().iloc[0], str):
            separator = max(_SEPARATORS, key="".join(sample[column].dropna()).count)
            proposed[column] = {"stype": stype, "separator": separator}
    return proposed


def _write_table(
    table: Table, stypes: Stypes, counts: dict[str, int], path: Path
) -> dict[str, Any]:
    """Returns the other keys of its spec."""
    written: _Written = {name: (name, _ForeignKeys(table, name, counts)) for name in table.fkeys}
    time = _add_time(table, written)
    keys: dict[str, Any] = {"stypes": {}, "foreign_keys": table.fkeys}
    for number, (name, entry) in enumerate(stypes.items()):
        source = entry.get("column", name)
        column = _feature_column(table, source, written) or f"{_FEATURE}{number}"
        written[column] = source, _converter(table, name, entry["stype"])
        clock = {"local_clock": True} if entry["stype"] == "timestamp" else {}
        keys["stypes"][name] = entry | {"column": column} | clock
    if isinstance(table.pkey, str):
        keys["numbered_by"] = table.pkey
    with contextlib.ExitStack() as stack:
        writer = None
        for rows in _converted(table, written):
            if writer is None:
                writer = stack.enter_context(parquet.ParquetWriter(path, rows.schema))
            writer.write_table(rows)
    if time:
        fill = {"fill": _NULL_SECONDS} if pa.types.is_timestamp(rows[time].type) else {}
        keys |= {"time": "time", "columns": {"time": {"column": time, **fill}}}
    return keys


def later_rows(table: Table, stypes: Mapping[str, str]) -> pa.Table:
    """For an append, as the build has written the earlier ones. `stypes` are the store's."""
    written: _Written = {name: (name, _as_it_is) for name in table.fkeys}
    _add_time(table, written)
    if table.pkey:
        # The append then checks that the keys go on counting the nodes.
        written["n_id"] = table.pkey, _as_it_is
    for name, stype in stypes.items():
        stored = embedding_column(name) if stype == EMBEDDING else name
        column = _feature_column(table, name, written) or stored
        written[column] = name, _converter(table, name, stype)
    return pa.concat_tables(_converted(table, written))


def _converted(table: Table, written: _Written) -> Iterator[pa.Table]:
    for count, batch in table.batches([name for name, _ in written.values()]):
        arrays = {column: convert(batch[name]) for column, (name, convert) in written.items()}
        # A file without columns would have no rows.
        yield pa.table(arrays or {_ROW: np.zeros(count, np.bool_)})


def _is_free(name: Any, written: _Written) -> bool:
    """Columns keep their names where they can, since the store finds later rows' values by them."""
    return isinstance(name, str) and name.isidentifier() and name not in written


def _add_time(table: Table, written: _Written) -> str | None:
    if not table.time:
        return None
    column = table.time if _is_free(table.time, written) else _TIME
    written[column] = table.time, _Times(f"the time {table.time!r} of {table.name!r}")
    return column


def _feature_column(table: Table, source: str, written: _Written) -> str | None:
    column = _TIME_AS_FEATURE if source == table.time else source
    return column if _is_free(column, written) else None


def _as_it_is(array: pa.Array) -> pa.Array:
    return array


def _is_number(array: pa.Array) -> bool:
    return bool(pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def _in_whole_seconds(times: pa.Array) -> pa.Array:
    """Rounded down. Parquet has no unit above milliseconds."""
    ticks = times.cast(pa.int64()).fill_null(0).to_numpy()
    is_null = times.is_null().to_numpy(zero_copy_only=False)
    return pa.array(ticks // PER_SECOND[times.type.unit] * 1000, pa.timestamp("ms"), mask=is_null)


def _converter(table: Table, name: str, stype: str) -> Callable[[pa.Array], pa.Array]:
    if stype == "timestamp":
        dates = Dates(f"{name!r} of {table.name!r}", in_utc=False)
        return lambda array: _in_whole_seconds(dates(array))
    if stype == TEXT:
        return as_text
    return _as_it_is


def as_text(array: pa.Array) -> pa.Array:
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return array
    cells = array.to_pylist()
    return pa.array([None if each is None else str(each) for each in cells], pa.string())


class _Times:
    """As RelBench's `to_unix_time` takes them: numbers are cut to whole ones."""

    def __init__(self, what: str) -> None:
        self._what, self._dates = what, Dates(what, in_utc=True)

    def __call__(self, array: pa.Array) -> pa.Array:
        if not _is_number(array):
            return _in_whole_seconds(self._dates(array))
        values = array.to_numpy(zero_copy_only=False)
        if not np.isfinite(values).all():
            raise ArgumentError(f"{self._what} is a number, and is missing in some rows; fill them")
        return pa.array(values.astype(np.int64))


class _ForeignKeys:
    """RelBench's `get_db` takes a key beyond the last row for a null."""

    def __init__(self, table: Table, column: str, counts: dict[str, int]) -> None:
        self._what, self._target = f"{column!r} of {table.name!r}", table.fkeys[column]
        if self._target not in counts:
            raise ArgumentError(f"{self._what} refers to {self._target!r}, which is no table")
        self._count = counts[self._target]
        self._drops = isinstance(table.source, Path) or table.upto is not None

    def __call__(self, array: pa.Array) -> pa.Array:
        if not (_is_number(array) or pa.types.is_null(array.type)):
            raise ArgumentError(
                f"{self._what} holds {array.type}, and RelBench's keys are row numbers; reindex "
                "the tables, or build from a spec, which takes any keys"
            )
        # A null becomes NaN. Row numbers are far below what float64 would round.
        keys = pc.cast(array, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        is_wrong = (
            (keys < 0) | (keys > np.floor(keys)) | ((keys >= self._count) & (not self._drops))
        )
        if is_wrong.any():
            raise ArgumentError(
                f"{self._what} has the key {keys[is_wrong][0]:.15g}, and {self._target!r} has "
                f"{self._count} rows; make it null, or correct it"
            )
        is_kept = keys < self._count
        return pa.array(np.where(is_kept, keys, 0).astype(np.int64), mask=~is_kept)
