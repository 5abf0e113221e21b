"""Finds whose rows an assigned value has, so that no batch gets a table of all nodes or edges."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.rows import inner_rows, is_dense, num_rows, runs_along_last_axis, take_rows
from .._base.type_keys import is_named_for_edges
from .graph import Column, GraphType

# Whole in every batch, these would give a model the rows of other nodes or edges.
_ALWAYS_JOINED = ("x", "edge_attr", "tf")
_TRIAL_ROWS = 5


def owner_and_axis(
    name: str, value: Any, owners: tuple[GraphType, ...], stored: Column | None
) -> tuple[GraphType | None, int]:
    """No type for a value that goes into batches whole. `stored` is what the value replaces."""
    owners = (stored.owner,) if stored else owners
    owners = tuple(sorted(owners, key=lambda each: each.is_edge_type != is_named_for_edges(name)))
    rows = _common_rows(value)
    for owner in owners:
        if rows == owner.count:
            _try_rows(name, value, owner)
            return owner, 0
    for owner in owners:
        if runs_along_last_axis(name, value) and value.shape[-1] == owner.count and not stored:
            return owner, -1
    if stored:
        raise ArgumentError(
            f"{name!r} needs {stored.owner.count} rows, as in the store; to split or change the "
            "graph, use hopfeed.transforms, or do so in PyG before hopfeed.build"
        )
    if owners and name in _ALWAYS_JOINED:
        counts = " or ".join(str(owner.count) for owner in owners)
        raise ArgumentError(f"{name!r} needs {counts} rows, one for each id, and has {rows}")
    _check_whole(name, value, owners)
    return None, 0


def _common_rows(value: Any) -> int | None:
    """A dict has rows if its entries agree, apart from scalars."""
    if (rows := num_rows(value)) is not None or not isinstance(value, Mapping):
        return rows
    entries = [
        each for each in value.values() if num_rows(each) is not None or any(inner_rows(each))
    ]
    counts = set(map(_common_rows, entries))
    return counts.pop() if len(counts) == 1 else None


def _try_rows(name: str, value: Any, owner: GraphType) -> None:
    """So that it fails here, and not in the first batch."""
    if is_dense(value) or not owner.count:
        return
    is_sparse = getattr(value, "is_sparse", False) or hasattr(value, "nnz")
    if is_sparse and ("adj" in name or "edge_index" in name):
        raise ArgumentError(
            f"{name!r} is a sparse adjacency matrix of the whole graph; make one of each batch's "
            "edge_index, in the loader's transform"
        )
    problem = (
        f"{name!r} ({type(value).__name__}) has a row for each of {owner.key!r}, and cannot be "
        "indexed by a batch's ids; assign a dense or COO tensor, an array, a CSR matrix or a list"
    )
    try:
        taken = take_rows(value, np.zeros(_TRIAL_ROWS, np.int64))
    except Exception as error:
        raise ArgumentError(problem) from error
    if _common_rows(taken) != _TRIAL_ROWS:
        raise ArgumentError(problem)


def _check_whole(name: str, value: Any, owners: tuple[GraphType, ...]) -> None:
    counts = set(inner_rows(value)) if owners else set()
    if isinstance(value, Mapping) and all(number in value for number in range(len(value))):
        counts.add(len(value))
    for owner in owners:
        if owner.count > 1 and owner.count in counts:
            raise ArgumentError(
                f"{name!r} ({type(value).__name__}) holds a row for each of {owner.key!r}, and "
                "batches would get them all; assign each such part by itself, as a tensor or a "
                "list, or a dict of parts that are equally long"
            )
