"""Finds the edge types of a view that hold another type's edges the other way round."""

from .data import RemoteData
from .graph import GraphType

_PREFIX = "rev_"


def reverse_key(edges: GraphType) -> tuple[str, str, str]:
    source, relation, target = tuple(edges.key)
    return target, _PREFIX + relation, source


def _opposed(data: RemoteData, edges: GraphType) -> list[GraphType]:
    others = (store._edges for store in data.edge_stores if store._edges is not edges)
    return [other for other in others if other.key[::-2] == edges.key[::2]]


def are_named_reverses(one: GraphType, other: GraphType) -> bool:
    """As `rates` and `rev_rates` are, in either order."""
    return other.key == reverse_key(one) or one.key == reverse_key(other)


def named_reverse(data: RemoteData, edges: GraphType) -> GraphType | None:
    return next((each for each in _opposed(data, edges) if are_named_reverses(edges, each)), None)


def holds_reverses(one: GraphType, other: GraphType) -> bool:
    """Whether the one has just the reverses of the other's edges, in any order."""
    return one.count == other.count and one.inspect().hash == other.inspect().reverse_hash


def exact_reverses(data: RemoteData, edges: GraphType) -> list[GraphType]:
    return [other for other in _opposed(data, edges) if holds_reverses(other, edges)]
