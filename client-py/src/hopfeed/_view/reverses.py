"""Finds the edge types of a view that hold another type's edges the other way round."""

from .data import RemoteData
from .graph import GraphType

_PREFIX = "rev_"


def reverse_key(edges: GraphType) -> tuple[str, str, str]:
    source, relation, target = tuple(edges.key)
    return target, _PREFIX + relation, source


def opposed(edges: GraphType) -> list[GraphType]:
    """The other types from its target type to its source type, also those that a view hides."""
    others = (each for each in edges.graph.types.values() if each.is_edge_type)
    others = (each for each in others if each is not edges and not each.is_auxiliary)
    return [each for each in others if each.key[::-2] == edges.key[::2]]


def _shown_opposed(data: RemoteData, edges: GraphType) -> list[GraphType]:
    return [each for each in opposed(edges) if data._store_of(each) is not None]


def are_named_reverses(one: GraphType, other: GraphType) -> bool:
    """As `rates` and `rev_rates` are, in either order."""
    return other.key == reverse_key(one) or one.key == reverse_key(other)


def named_reverse(data: RemoteData, edges: GraphType) -> GraphType | None:
    others = _shown_opposed(data, edges)
    return next((each for each in others if are_named_reverses(edges, each)), None)


def holds_reverses(one: GraphType, other: GraphType) -> bool:
    """Whether the one has just the reverses of the other's edges, in any order."""
    return one.count == other.count and one.inspect().hash == other.inspect().reverse_hash


def exact_reverses(data: RemoteData, edges: GraphType) -> list[GraphType]:
    return [other for other in _shown_opposed(data, edges) if holds_reverses(other, edges)]
