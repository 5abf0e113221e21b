"""Which columns blocks carry, and the names that DGL's scripts know them by."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base.type_keys import TypeKey, by_type
from .._batches.maker import Chosen, ColumnChoice, chosen_names
from .._batches.quantizing import SCALE
from .._draws.sources import find_column
from .._view.data import RemoteData
from .._view.graph import GraphType
from .frames import ID

LABELS = ("y", "label", "labels")

# `hopfeed.build` renames DGL's columns the other way.
_OF_NODES = {"feat": ("x",), "label": ("y",), "labels": ("y",)}
_OF_EDGES = {
    "feat": ("edge_attr",),
    "label": ("edge_label", "y"),
    "labels": ("edge_label", "y"),
    "edge_weights": ("labor_weight",),
}
# A column of such a name would take the place of the batch's own structure.
_STRUCTURE = (ID, "n_id", "e_id", "num_sampled_nodes", "num_sampled_edges")


def _dgl_names(data: RemoteData, owner: GraphType) -> dict[str, tuple[str, ...]]:
    """What each may stand for. A column that really has the name keeps it, even if not sent."""
    names = _OF_EDGES if owner.is_edge_type else _OF_NODES
    return {name: own for name, own in names.items() if not find_column(data, owner, name)}


def with_dgl_names(data: RemoteData, owner: GraphType, columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {
        name + suffix: columns[own + suffix]
        for name, candidates in _dgl_names(data, owner).items()
        for own in reversed(candidates)
        for suffix in ("", SCALE)
        if own + suffix in columns
        and not (suffix and (own + suffix in data or name + suffix in data))
    }


def in_own_names(
    data: RemoteData, argument: str, choice: ColumnChoice, owners: Sequence[GraphType]
) -> ColumnChoice:
    """Anything that is wrong with `choice` is left for its later check."""
    if isinstance(choice, Mapping):
        known = {each.key: each for each in owners}
        named = by_type(argument, choice, known, "fitting type")
        return {key: _own_names(data, names, [known[key]]) for key, names in named.items()}
    return None if choice is None else _own_names(data, choice, owners)


def by_own_names(data: RemoteData, given: Any) -> Any:
    """For an argument that may be a dict by column."""
    if not isinstance(given, Mapping):
        return given
    return {own: given[name] for name in given for own in _own_names(data, [name], data._types)}


def _own_names(data: RemoteData, names: Sequence[str], owners: Sequence[GraphType]) -> Any:
    def meanings(name: str) -> list[str]:
        return [
            own
            for owner in owners
            for own in _dgl_names(data, owner).get(name, [name])
            if find_column(data, owner, own)
        ]

    if not isinstance(names, list | tuple | set):
        return names
    return list(dict.fromkeys(own for name in names for own in meanings(name) or [name]))


def for_all_rows(chosen: Chosen, without_labels: Sequence[GraphType]) -> Chosen:
    unwanted = {owner.key: LABELS for owner in without_labels}
    return {
        key: {name: None for name in names if name not in _STRUCTURE + unwanted.get(key, ())}
        for key, names in chosen.items()
    }


def label_names(data: RemoteData, choice: ColumnChoice, owners: Sequence[GraphType]) -> list[str]:
    """Of `label_columns`. Each of the seeds' types gets those that it has."""
    known: dict[TypeKey, list[str]] = {}
    for owner in owners:
        names = dict.fromkeys([*data.keys(), *owner.columns])
        known[owner.key] = [n for n in names if n != "edge_index" and find_column(data, owner, n)]
    if choice is None:
        return [name for name in LABELS if any(name in each for each in known.values())]
    chosen = chosen_names("label_columns", choice, known, "type of the seeds")
    return list(dict.fromkeys(name for names in chosen.values() for name in names))
