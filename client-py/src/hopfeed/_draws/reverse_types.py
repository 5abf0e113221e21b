"""Which types hold the reverses of a type's edges, for walks along its out-edges.

The server holds out the reverse of each held-out edge, but pairs a hidden type of out-edges with no
other. So walks take the in-edges of a reverse relation where they can, which also needs no index.
Elsewhere, the walked type's own masks must say all that its reverse's do.
"""

import re
from collections.abc import Mapping
from typing import Any

from .._base.errors import ArgumentError
from .._base.type_keys import by_type
from .._view.graph import Column, Graph, GraphType
from .._view.reverses import are_named_reverses, holds_reverses, opposed
from .sources import Source

# By a type's name, that of its reverse, or "" if it has none.
Stated = Mapping[str, str]
# By name, the columns that hold out a type's edges: `edge_mask`, or else its splits.
Masks = Mapping[str, Source]

SPLIT_NAME = re.compile(r"(edge_)?(train|val|valid|test)(_edge)?_mask")


def parse_reverses(graph: Graph, given: Any) -> dict[str, str]:
    """For the argument `reverse_edge_types`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ArgumentError("reverse_edge_types is a dict from an edge type to its reverse")
    known = [key for key, each in graph.types.items() if each.is_edge_type]

    def by_name(named: Any) -> dict[str, Any]:
        found = by_type("reverse_edge_types", named, known, "edge type")
        return {graph.types[key].name: value for key, value in found.items()}

    return {
        name: "" if query is None else next(iter(by_name({query: None})))
        for name, query in by_name(given).items()
    }


def is_stated(edges: GraphType, stated: Stated) -> bool:
    return edges.name in stated or edges.name in stated.values()


def _paired(edges: GraphType, stated: Stated) -> list[GraphType]:
    if not is_stated(edges, stated):
        return [each for each in opposed(edges) if are_named_reverses(edges, each)]
    pairs = [set(pair) for pair in stated.items()]
    return [each for each in opposed(edges) if {edges.name, each.name} in pairs]


def _possible_reverses(edges: GraphType, stated: Stated) -> list[GraphType]:
    def is_open(one: GraphType) -> bool:
        return not (is_stated(one, stated) or _paired(one, stated))

    return list(filter(is_open, opposed(edges))) if is_open(edges) else _paired(edges, stated)


def exact_reverse(edges: GraphType, stated: Stated) -> GraphType | None:
    """The one type that is beyond doubt its reverse, if its in-edges are just the out-edges."""
    found = _possible_reverses(edges, stated)
    if len(found) != 1 or _possible_reverses(found[0], stated) != [edges]:
        return None
    # Within one node type, only a name or the script can tell a reverse from another relation.
    is_certain = edges.key[0] != edges.key[2] or _paired(edges, stated)
    return found[0] if is_certain and holds_reverses(found[0], edges) else None


def check_own_masks(edges: GraphType, stated: Stated, masks: Mapping[GraphType, Masks]) -> None:
    """For a type whose out-edges are hidden. `masks` has those of every type."""
    own = masks[edges]
    for other in _possible_reverses(edges, stated):
        # A type's `edge_mask` takes the place of its reverse's splits too.
        names = [name for name in masks[other] if name == "edge_mask" or "edge_mask" not in own]
        for name in names:
            if not _agree(own.get(name), masks[other][name]):
                raise ArgumentError(
                    f"{other.key} holds edges out by its {name}, and walks along {edges.key} could "
                    f"take them backwards; give both types the same {name}, or give the second "
                    "None in reverse_edge_types if it is no reverse of the first"
                )


def _agree(one: Source | None, other: Source) -> bool:
    if isinstance(one, Column) and isinstance(other, Column):
        return one.owner.inspect(one.name).hash == other.owner.inspect(other.name).reverse_hash
    # A reverse relation has its edges in the same order.
    return not (isinstance(one, Column | None) or isinstance(other, Column)) and (
        one.fingerprint == other.fingerprint
    )
