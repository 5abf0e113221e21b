"""The arguments that have a value for each seed: times, labels, ids and weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._data import RemoteData
from ._errors import ArgumentError, NotFoundError
from ._formats import from_numpy, is_tensor, to_numbers
from ._graph import Column
from ._lazy import column_of
from ._seeds import Seeds
from ._sources import (
    Source,
    Sources,
    check_weights,
    find_column,
    flat,
    no_such_column,
    stored_column,
)
from ._storage import Local


@dataclass(frozen=True)
class Listed:
    """A row for each position in the list of seeds."""

    value: Any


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
    ids = seeds.ids
    if ids is not None and len(ids) == seeds.owner.count and (ids != np.arange(len(ids))).any():
        raise ArgumentError(
            f"{argument} could have a row for each node or for each entry of input_nodes, which "
            "are equally many; to go by node, pass the name of a column of data"
        )


def seed_values(
    data: RemoteData, seeds: Seeds, argument: str, given: Any
) -> Column | Local | Listed:
    if not is_column(data, seeds, argument, given):
        return Listed(listed(seeds, argument, given))
    if not isinstance(given, str):
        given = stored_column(data, given)
    elif not (found := find_column(data, seeds.owner, given)) or given == "edge_index":
        raise NotFoundError(no_such_column(data, argument, given, [seeds.owner]))
    else:
        given = found
    assert isinstance(given, Column | Local)
    return given


def listed(seeds: Seeds, argument: str, given: Any) -> Any:
    """A tensor or an array with a row for each seed."""
    given = given[:] if column_of(given) else given
    value = given if is_tensor(given) else np.asarray(given)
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
        rows = np.shape(given)[:1]
        is_whole = seeds.split is None and seeds.ids is None and seeds.count == owner.num_ids
        by_id = rows != (seeds.count,) or (is_whole and not owner.has_gaps)
        if rows == (owner.count,):
            _check_one_reading(seeds, argument)
    if by_id and seeds.ids is None:
        source = sources.one(argument, given, "weight", owner)
        assert source
        return source

    if not by_id:
        weights = flat(argument, to_numbers(listed(seeds, argument, given)))
    elif isinstance(values := _by_node(data, seeds, given), Column):
        assert seeds.ids is not None
        sources.one(argument, given, "weight", owner)
        weights = _read(values, seeds.ids)
    else:
        weights = values[seeds.ids]
    check_weights(argument, weights)
    if len(weights) and not weights.any():
        raise ArgumentError(f"{argument} is 0 for every seed; give at least one a weight")
    return weights.astype(np.float64)


def _by_node(data: RemoteData, seeds: Seeds, given: Any) -> Column | NDArray[Any]:
    argument = "input_weight"
    if is_column(data, seeds, argument, given):
        values = seed_values(data, seeds, argument, given)
        if isinstance(values, Column):
            return values
        given = values.value
    weights = flat(argument, to_numbers(given))
    if len(weights) != seeds.owner.count:
        raise ArgumentError(
            f"{argument} has {len(weights)} rows; give one for each of the {seeds.count} seeds, or "
            f"for each of the {seeds.owner.count} nodes"
        )
    return weights


def _read(column: Column, ids: NDArray[np.int64]) -> NDArray[Any]:
    return np.reshape(from_numpy(column._fetch(ids), column.dtype, "numpy"), -1)
