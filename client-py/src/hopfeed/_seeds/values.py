"""The arguments that have a value for each seed: times, labels, ids and weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import from_numpy, is_tensor, to_numbers, to_numpy
from .._base.rows import joined_rows, num_rows
from .._base.type_keys import by_type
from .._draws.sources import (
    Source,
    Sources,
    check_weights,
    find_column,
    flat,
    no_such_column,
    stored_column,
)
from .._draws.uploads import fingerprint
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.lazy import column_of
from .._view.storage import Local
from .seeds import Seeds

# Among the seeds' values, the labels of a `TaskTable`. A link's column `y` is not pinned by value.
TASK_LABELS = "task labels"


@dataclass(frozen=True)
class Listed:
    """A row for each position in the list of seeds, from `first` on."""

    value: Any
    first: int = 0


@dataclass(frozen=True)
class ListedByType:
    """For some of the seeds' types, a row for each seed of that type."""

    values: dict[GraphType, Any]


@dataclass(frozen=True)
class Deferred:
    """An argument whose rows, one for each position, are read anew for each epoch."""

    read: Callable[[], Any]


def is_column(data: RemoteData, seeds: Seeds, argument: str, given: Any) -> bool:
    """Whether `given` is to be read at the seeds' ids, and not at their positions."""
    if isinstance(given, str):
        if not seeds.has_columns:
            raise ArgumentError(
                f"{argument} names a column, which given links and seeds of several types do not "
                "have; pass a tensor with a row for each"
            )
        return True
    column = stored_column(data, given)
    if not (column and column.owner is seeds.owner and seeds.has_columns):
        return False
    _check_one_reading(seeds, argument)
    return column.kind.endswith("_column")


def _check_one_reading(seeds: Seeds, argument: str) -> None:
    """Refuses where a row for each id would fit as well as one for each seed, and differ."""
    owner, ids = seeds.owner, seeds.ids
    if ids is not None and len(ids) == owner.count and not np.array_equal(ids, np.arange(len(ids))):
        raise ArgumentError(
            f"{argument} could have a row for each id of {owner.key!r} or for each entry of "
            f"{seeds.argument}, which are equally many; to go by id, pass the name of a column"
        )


def seed_values(
    data: RemoteData, seeds: Seeds, argument: str, given: Any
) -> Column | Local | Listed:
    column = stored_column(data, given)
    if column and column.owner is seeds.listing and column.kind == "edge_column":
        return column
    if not is_column(data, seeds, argument, given):
        return Listed(listed(seeds, argument, given))
    if column:
        return column
    if given != "edge_index" and (found := find_column(data, seeds.owner, given)):
        return found
    raise no_such_column(data, argument, given, [seeds.owner])


def listed(seeds: Seeds, argument: str, given: Any) -> Any:
    """A tensor or an array with a row for each seed."""
    given = given.read() if isinstance(given, Deferred) else given
    given = given[:] if column_of(given) else given
    try:
        value = given if is_tensor(given) else to_numpy(given)
    except ValueError:
        raise ArgumentError(f"{argument} has rows of unequal length; pad them") from None
    if tuple(value.shape[:1]) != (seeds.count,):
        by_name = (
            ", or the name of a column" if seeds.has_columns and argument != "input_id" else ""
        )
        raise ArgumentError(
            f"{argument} has the shape {list(value.shape)}; give a row for each of the "
            f"{seeds.count} entries of {seeds.argument}{by_name}"
        )
    return value


def seed_weights(
    data: RemoteData, seeds: Seeds, given: Any, sources: Sources
) -> Source | NDArray[np.float64]:
    """A column for the server to draw a stored list by, or else a weight for each position."""
    argument, owner = "input_weight", seeds.owner
    by_id = is_column(data, seeds, argument, given)
    if not by_id and seeds.has_columns:
        _check_one_reading(seeds, argument)
        by_id = seeds.count != owner.count and tuple(np.shape(given)[:1]) == (owner.count,)
    if not by_id:
        # Unlike labels, weights may be edited between epochs, so they are not copied.
        if not isinstance(given, Deferred) and seeds.was_edited:
            raise ArgumentError(
                f"{seeds.argument} has been edited since the loader copied it, so {argument} may "
                "no longer line up with the copy; make a new loader"
            )
        weights = flat(argument, to_numbers(listed(seeds, argument, given)))
    elif seeds.ids is None:
        return sources.of(argument, given, "weight", owner)
    else:
        weights = _at_nodes(data, seeds, given, sources)
    check_weights(argument, weights)
    if len(weights) and not weights.any():
        raise ArgumentError(f"{argument} is 0 for every seed; give at least one a weight")
    return weights.astype(np.float64)


def _at_nodes(data: RemoteData, seeds: Seeds, given: Any, sources: Sources) -> NDArray[Any]:
    argument, ids = "input_weight", seeds.ids
    assert ids is not None
    if is_column(data, seeds, argument, given):
        values = seed_values(data, seeds, argument, given)
        if isinstance(values, Column):
            sources.of(argument, given, "weight", seeds.owner)
            if values not in seeds.fetched:
                seeds.fetched[values] = values.take(ids)
            return np.reshape(from_numpy(seeds.fetched[values], values.dtype, "numpy"), -1)
        given = values.value
    return flat(argument, to_numbers(given))[ids]


def copied(given: Any) -> Any:
    """Seeds are copied when a loader is made, so values that go by their position must be too."""
    if column_of(given):
        return given
    return given.clone() if is_tensor(given) else copy.copy(given)


def joined_by_type(seeds: Seeds, argument: str, given: Any) -> Any:
    """Joins a dict that has rows for each type of the seeds. Anything else stays as it is."""
    if not isinstance(given, Mapping):
        return given
    counts = seeds.counts or {seeds.owner: seeds.count}
    named = by_type(argument, given, [each.key for each in counts], "type of the seeds")
    for owner, count in counts.items():
        if num_rows(named.get(owner.key)) != count:
            raise ArgumentError(f"{argument} needs {count} rows for {owner.key}, one for each seed")
    parts = [named[each.key][:] for each in counts]
    kinds = (to_numbers(each).dtype.kind.replace("u", "i") for each in parts if len(each))
    if "time" in argument and len(set(kinds)) > 1:
        # As floats, whole times might be rounded into the future.
        raise ArgumentError(f"the types' {argument} differ in their dtypes; give all the same one")
    return joined_rows(parts)


def value_settings(values: Mapping[str, Column | Local | Listed | ListedByType]) -> dict[str, str]:
    """Tells the seeds' labels and ids apart in a checkpoint."""
    settings = {}
    for name in sorted(values.keys() & {"edge_label", "edge_label_id", "input_id", TASK_LABELS}):
        each = values[name]
        if isinstance(each, Column):
            settings[name] = each.path
            continue
        parts = each.values.values() if isinstance(each, ListedByType) else [each.value]
        arrays = [np.ascontiguousarray(to_numbers(part)) for part in parts]
        if all(array.dtype.kind in "biufSU" for array in arrays):
            settings[name] = ",".join(map(fingerprint, arrays))
    return settings
