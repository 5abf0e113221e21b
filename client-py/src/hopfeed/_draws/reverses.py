"""Which edge types hold the reverses of a type's edges."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from .._base.errors import ArgumentError
from .._base.type_keys import by_type
from .._view.data import RemoteData
from .._view.graph import GraphType


class Reverses:
    """`declared` is the argument `reverse_edge_types`. Hidden types count where they are named."""

    def __init__(self, data: RemoteData, declared: Any) -> None:
        self._types = {key: each for key, each in data._graph.types.items() if each.is_edge_type}
        self._visible = [each for each in data._types if each.is_edge_type]
        self._declared: dict[GraphType, list[GraphType]] = {}
        if declared is None:
            return
        if not isinstance(declared, Mapping):
            raise ArgumentError("reverse_edge_types is a dict from an edge type to its reverse")
        for key, query in by_type("reverse_edge_types", declared, self._types, "edge type").items():
            self._declare(self._types[key], query)

    def _declare(self, edges: GraphType, query: Any) -> None:
        self._declared.setdefault(edges, [])
        if query is None:
            return
        [key] = by_type("reverse_edge_types", {query: None}, self._types, "edge type")
        reverse = self._types[key]
        if not _run_opposite(edges, reverse):
            raise ArgumentError(
                f"reverse_edge_types pairs {edges.key} with {key}, which does not run from "
                f"{edges.key[2]!r} to {edges.key[0]!r}; choose a type that does"
            )
        for one, other in ((edges, reverse), (reverse, edges)):
            if other not in self._declared.setdefault(one, []):
                self._declared[one].append(other)

    def twins(self, edges: GraphType) -> list[GraphType]:
        """The types that are declared to be its reverse, or else are named so."""
        if edges in self._declared:
            return self._declared[edges]
        source, name, target = edges.name.split("/")
        names = [f"rev_{name}", *([name.removeprefix("rev_")] * name.startswith("rev_"))]
        return [
            self._types[key] for each in names if (key := (target, each, source)) in self._types
        ]

    def all(self, edges: GraphType, argument: str) -> list[GraphType]:
        """Its twins and, with equal ends, itself; or else the only type that runs the other way."""
        found = self.twins(edges)
        is_open = edges not in self._declared
        if edges.is_undirected or (is_open and _run_opposite(edges, edges)):
            return list(dict.fromkeys([*found, edges]))
        if found or not is_open:
            return found
        found = self.candidates(edges)
        if len(found) > 1:
            raise ArgumentError(
                f"{argument} needs the reverse of {edges.key}, which could be any of "
                f"{[each.key for each in found]}; pass reverse_edge_types={{{edges.key}: TYPE}}, "
                "with None if it has no reverse"
            )
        return found

    def candidates(self, edges: GraphType) -> list[GraphType]:
        """The other types that could be its reverse, where nothing says so of either."""
        if self._is_settled(edges):
            return []
        opposite = [each for each in self._visible if _run_opposite(edges, each)]
        return [each for each in opposite if each is not edges and not self._is_settled(each)]

    def _is_settled(self, edges: GraphType) -> bool:
        return edges in self._declared or edges.is_undirected or bool(self.twins(edges))

    def warn_of_unreached(
        self, edges: GraphType, argument: str, reached: Collection[GraphType]
    ) -> None:
        """Nothing tells whether `cited_by` is the reverse of `cites`, or another relation."""
        if keys := [each.key for each in self.candidates(edges) if each not in reached]:
            warnings.warn(
                f"{argument} covers {edges.key} and not {keys}, which could hold its reverses; "
                f"pass reverse_edge_types={{{edges.key}: TYPE}} with the type that does, or None",
                stacklevel=2,
            )


def _run_opposite(one: GraphType, other: GraphType) -> bool:
    return one.key[::2] == other.key[::-2]
