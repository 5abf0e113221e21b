"""The ways in which a script may name a node type or an edge type."""

from collections.abc import Collection
from typing import Any

from .errors import ArgumentError, NotFoundError

# "paper", or ("author", "writes", "paper").
TypeKey = str | tuple[str, ...]

PLAIN_NODES = "node"
PLAIN_EDGES = ("node", "to", "node")
DGL_PLAIN_EDGES = ("_N", "_E", "_N")
# A store keeps the name `batch` for disjoint sampling, so PyG's `batch` vector is stored as this.
STORED_BATCH = "pyg.batch"
# The relations and columns that are derived for hopfeed's own use start with this.
AUXILIARY = "~"

# `hopfeed.build` renames DGL's default types.
_FROM_DGL: list[tuple[TypeKey, TypeKey]] = [
    ("_N", PLAIN_NODES),
    ("_E", PLAIN_EDGES),
    (DGL_PLAIN_EDGES, PLAIN_EDGES),
]


def is_named_for_edges(attribute: str) -> bool:
    """With as many nodes as edges, PyG tells by this whose attribute it is."""
    return "edge" in attribute


def matching_types(query: Any, known: Collection[TypeKey]) -> list[TypeKey]:
    """As in PyG, an edge type also answers to its relation, its two ends, and ``"a__r__b"``."""
    if not isinstance(query, str | tuple):
        return []
    if exact := [key for key in known if key == query]:
        return exact
    edge_types = (key for key in known if isinstance(key, tuple) and key[1][:1] != AUXILIARY)
    found: list[TypeKey] = [
        key for key in edge_types if query in (key[1], key[::2], "__".join(key))
    ]
    return found or [own for name, own in _FROM_DGL if name == query and own in known]


def find_type(query: Any, known: Collection[TypeKey], what: str) -> TypeKey:
    """`what` completes "there is no ...", such as "edge type"."""
    found = matching_types(query, known)
    if len(found) > 1:
        raise ArgumentError(f"{query!r} could be any of {found}; write the edge type in full")
    if not found:
        raise NotFoundError(f"there is no {what} {query!r}; choose from {list(known)}")
    return found[0]


def by_type(argument: str, given: Any, known: Collection[TypeKey], what: str) -> dict[TypeKey, Any]:
    """An argument that is a dict by type, with its keys written in full."""
    resolved: dict[TypeKey, Any] = {}
    for query, value in given.items():
        try:
            key = find_type(query, known, what)
        except (ArgumentError, NotFoundError) as error:
            raise ArgumentError(f"in {argument}, {error}") from None
        if key in resolved:
            raise ArgumentError(f"{argument} names {key!r} twice; keep one")
        resolved[key] = value
    return resolved
