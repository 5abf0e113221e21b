"""The arguments that stand for a column which steers the draws: weights, times and masks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, NotFoundError
from .._base.formats import to_numbers
from .._base.times import SECOND, to_times
from .._base.type_keys import by_type
from .._view.data import RemoteData
from .._view.frame import StoredFrame
from .._view.graph import Column, GraphType
from .._view.lazy import column_of
from .._view.storage import Local
from .uploads import DateUnit, Uploaded

Source = Column | Uploaded
Role = Literal["mask", "part", "time", "seed_time", "weight"]

_MAX_WEIGHT = 3.4e38
# Seconds in a year, which is above dates such as 20240131 too.
_YEAR = 365 * 86_400


def stored_column(data: RemoteData, value: Any) -> Column | None:
    """What a lazy column stands for, if this graph holds the same."""
    column = column_of(value)
    return column and data._graph.own(column)


def find_column(data: RemoteData, owner: GraphType, name: str) -> Column | Local | None:
    """A type's column as the view has it. A hidden type has its stored ones. A frame is none."""
    store = data._store_of(owner)
    value = (store._values if store is not None else owner.columns).get(name)
    if isinstance(value, StoredFrame | None) or (isinstance(value, Local) and value.axis):
        return None
    return value if value.owner is owner else None


def no_such_column(
    data: RemoteData, argument: str, name: str, owners: Sequence[GraphType]
) -> NotFoundError:
    known = [
        each
        for each in data.keys()  # noqa: SIM118
        if each != "edge_index" and any(find_column(data, owner, each) for owner in owners)
    ]
    keys = [owner.key for owner in owners]
    return NotFoundError(
        f"{argument} names {name!r}, which is no column of {keys}; choose from {known}"
    )


def counts_seconds(data: RemoteData, time_attr: Any) -> bool:
    """Whether the store has times in seconds, and `time_attr` names none in nanoseconds instead."""
    types = data._graph.types.values()
    if time_attr is None or not any(c.is_seconds for each in types for c in each.columns.values()):
        return False
    given = list(time_attr.values()) if isinstance(time_attr, Mapping) else [time_attr]
    names = [each for each in given if isinstance(each, str)]
    named = [find_column(data, owner, name) for owner in data._types for name in names]
    named += [stored_column(data, each) for each in given]
    return not any(isinstance(each, Column) and each.is_timestamp for each in named)


def check_seconds(data: RemoteData, argument: str, times: NDArray[Any]) -> None:
    """RelBench's `to_unix_time` takes any timestamps for nanoseconds, which puts others into 1970.

    The server sees one batch, whose seeds may well be from then if the store's rows go back so far.
    """
    if not times.any() or np.abs(times).max() >= _YEAR:
        return
    stored = (each.columns[each.time_column] for each in data._types if each.time_column)
    for column in (each for each in stored if each.is_seconds and each.num_rows):
        rows = np.linspace(0, column.num_rows - 1, 33).astype(np.int64)
        if np.median(np.abs(column.take(rows))) >= 10 * _YEAR:
            raise ArgumentError(
                f"the store's times are seconds since 1970, and all of {argument} are within a "
                "year of that; give dates, or all times in seconds"
            )


class Sources:
    """Resolves such arguments against the view as it is now, and remembers what they came to."""

    def __init__(self, data: RemoteData, in_seconds: bool = False) -> None:
        """`in_seconds`: whether dates become seconds, and not nanoseconds."""
        self._data, self.in_seconds = data, in_seconds
        self._used: dict[str, dict[GraphType, Source]] = {}

    def by_type(
        self, argument: str, given: Any, role: Role, owners: Sequence[GraphType]
    ) -> dict[GraphType, Source]:
        """`given` is None, a name, a lazy column, a tensor, or a dict of these by type."""
        if given is None:
            return {}
        if isinstance(given, Mapping):
            known = {owner.key: owner for owner in owners}
            named = by_type(argument, given, known, "fitting type")
            chosen = {known[key]: each for key, each in named.items() if each is not None}
            if not chosen:
                raise ArgumentError(f"{argument} gives no type a column; name one, or leave it out")
        else:
            chosen = dict.fromkeys(self._fitting(argument, given, owners), given)
        return {owner: self.of(argument, each, role, owner) for owner, each in chosen.items()}

    def of(self, argument: str, given: Any, role: Role, owner: GraphType) -> Source:
        """`given` is a name, a lazy column or a tensor, for this one type."""
        self._fitting(argument, given, [owner])
        source = self._source(argument, given, role, owner)
        self._used.setdefault(argument, {})[owner] = source
        return source

    def moved(self, argument: str, source: Source, owner: GraphType) -> Source:
        """The same values for a type with the same ids and stored columns, such as a reverse."""
        own: Source
        if isinstance(source, Column):
            own = owner.columns[source.name]
        else:
            own = Uploaded(argument, owner, source.values)
        self._used.setdefault(argument, {})[owner] = own
        return own

    def _fitting(self, argument: str, given: Any, owners: Sequence[GraphType]) -> list[GraphType]:
        data = self._data
        if isinstance(given, str):
            if found := [owner for owner in owners if find_column(data, owner, given)]:
                return found
            raise no_such_column(data, argument, given, owners)
        if column := stored_column(data, given):
            if column.owner in owners:
                return [column.owner]
            raise ArgumentError(
                f"{argument} is a column of {column.owner.key!r}; take it from one of "
                f"{[owner.key for owner in owners]}"
            )
        found = [owner for owner in owners if owner in data._types] or list(owners)
        if len(found) > 1 and data._graph.is_plain:
            rows = np.shape(given)[:1]
            found = [each for each in found if rows == (each.count,)]
        if len(found) != 1:
            raise ArgumentError(
                f"it cannot be told which of {[owner.key for owner in owners]} the values of "
                f"{argument} are for; pass a dict by type, or assign them to data and pass the name"
            )
        return found

    def _source(self, argument: str, given: Any, role: Role, owner: GraphType) -> Source:
        value = find_column(self._data, owner, given) if isinstance(given, str) else given
        column = value if isinstance(value, Column) else stored_column(self._data, value)
        if column is None:
            value = value.value if isinstance(value, Local) else value
            return uploaded(argument, value, role, owner, self.in_seconds)
        if not column.kind.endswith("_column") or np.prod(column.shape[1:]) != 1:
            raise ArgumentError(
                f"{argument} is {column.name!r} of shape {list(column.shape)}; it needs one value "
                f"for each row of {owner.key!r}"
            )
        _check_dtype(argument, column.dtype, role)
        return column

    @property
    def all(self) -> list[Source]:
        return [source for sources in self._used.values() for source in sources.values()]

    def giving(self, name: str) -> list[str]:
        """The arguments that stand for the column which the server knows by this name."""
        return [
            argument
            for argument, sources in self._used.items()
            if any(each.name == name for each in sources.values())
        ]

    def settings(self) -> dict[str, dict[str, str]]:
        return {
            argument: {owner.name: identity(source) for owner, source in sources.items()}
            for argument, sources in self._used.items()
        }


def identity(source: Source) -> str:
    """Tells columns apart in a checkpoint, where digests cover the contents of stored ones."""
    return source.path if isinstance(source, Column) else source.fingerprint


def uploaded(
    argument: str, value: Any, role: Role, owner: GraphType, in_seconds: bool = False
) -> Uploaded:
    unit: DateUnit | None = None
    values, are_dates = to_times(argument, value) if "time" in role else (to_numbers(value), False)
    if are_dates and in_seconds:
        # Seeds get earlier and what they might see gets later, so no future comes in.
        values, rest = np.divmod(values, SECOND)
        unit = "s"
        if role == "time" and rest.any():
            values, unit = values + (rest > 0), "s, rounded up"
    elif are_dates:
        unit = "ns"
    values = flat(argument, values)
    _check_dtype(argument, values.dtype.name, role)
    if role == "weight":
        check_weights(argument, values)
    if len(values) != owner.count:
        raise ArgumentError(
            f"{argument} has {len(values)} rows; give {owner.count}, one for each of {owner.key!r}"
        )
    return Uploaded(argument, owner, values, unit)


def flat(argument: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.ndim == 0 or np.prod(values.shape[1:]) != 1:
        raise ArgumentError(f"{argument} has the shape {list(values.shape)}; give one value a row")
    return values.reshape(-1)


def check_weights(argument: str, weights: NDArray[Any]) -> None:
    if weights.dtype.kind not in "biuf":
        raise ArgumentError(f"{argument} holds {weights.dtype}; weights are numbers")
    wrong = np.flatnonzero(~((weights >= 0) & (weights.astype(np.float64) <= _MAX_WEIGHT)))
    if len(wrong):
        raise ArgumentError(
            f"{argument} is {weights[wrong[0]]} in row {wrong[0]}; weights are from 0 to "
            f"{_MAX_WEIGHT}"
        )


def _check_dtype(argument: str, dtype: str, role: Role) -> None:
    if role == "mask" and dtype != "bool":
        raise ArgumentError(
            f"{argument} is {dtype}, and a mask is boolean; pass the column's values with .bool(), "
            "or store it as booleans"
        )
    if role == "part" and "int" not in dtype:
        raise ArgumentError(f"{argument} is {dtype}; give each node's part as a whole number")
    if "time" in role and dtype == "bool":
        raise ArgumentError(f"{argument} is boolean, and times are numbers")
