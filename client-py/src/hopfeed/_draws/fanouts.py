"""A loader's `num_neighbors`: the fan-out of each edge type at each hop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.type_keys import TypeKey, by_type
from .._transport import messages
from .._view.data import RemoteData

_MAX_HOPS = 256


@dataclass(frozen=True)
class Fanouts:
    hops: int
    by_edge_type: dict[TypeKey, list[int]]

    def _in_use(self, data: RemoteData) -> dict[str, list[int]]:
        return {"/".join(key): list(self.by_edge_type[key]) for key in data.edge_types}

    def request(self, data: RemoteData) -> messages.SampleRequest:
        """The zeros are for edge types that the view hides, or that came after it connected."""
        named = {name: messages.Fanout(hops=hops) for name, hops in self._in_use(data).items()}
        return {"fanout": [0] * self.hops, "edge_fanouts": named}

    def setting(self, data: RemoteData) -> Any:
        """Plain values. They keep the order of the edge types, since it changes the draws."""
        in_use = self._in_use(data)
        if data._graph.is_plain or not in_use:
            return next(iter(in_use.values()), [0] * self.hops)
        return [[name, hops] for name, hops in in_use.items()]


def parse_fanouts(data: RemoteData, given: Any, argument: str) -> Fanouts:
    default = None
    # PyG's `NumNeighbors`.
    if hasattr(given, "values") and hasattr(given, "default"):
        given, default = given.values, given.default
    if not isinstance(given, Mapping):
        given, default = {}, _checked(argument, given)
    lists = by_type(argument, given, data.edge_types, "edge type")
    if default is None and (missing := [key for key in data.edge_types if key not in lists]):
        raise ArgumentError(
            f"{argument} lacks the edge types {missing}; give zeros to those not to follow"
        )
    checked: dict[TypeKey, list[int]] = {
        key: _checked(argument, lists.get(key, default)) for key in data.edge_types
    }
    lengths = {len(each) for each in checked.values()}
    if len(lengths) > 1:
        raise ArgumentError(
            f"{argument} has lists of the lengths {sorted(lengths)}; every edge type needs a "
            "fan-out for each hop, so pad with zeros"
        )
    return Fanouts(lengths.pop() if lengths else len(default or ()), checked)


def _checked(argument: str, fanouts: Any) -> list[int]:
    if not hasattr(fanouts, "__len__") or len(fanouts) > _MAX_HOPS:
        raise ArgumentError(f"{argument} lists a fan-out for each hop, of at most {_MAX_HOPS}")
    return [whole_number(f"a fan-out in {argument}", each, -1, 63) for each in fanouts]
