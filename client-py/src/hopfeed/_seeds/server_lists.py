"""Lists that only lead to a batch's nodes, and that the server makes from a few fields."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .._draws.sources import Source
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import GraphType
from .parts import Parts
from .seeds import Seeds


@dataclass(frozen=True)
class ServerList(Seeds):
    """`count` is the length of an epoch."""

    # The node types that it leads to, the fields that name it, and the columns among those.
    types: tuple[GraphType, ...] = ()
    fields: messages.Seeds = field(default_factory=messages.Seeds)
    columns: tuple[Source, ...] = ()

    @property
    def owners(self) -> list[GraphType]:
        return list(self.types)

    @property
    def sources(self) -> list[Source]:
        return list(self.columns)

    @property
    def argument(self) -> str:
        return "nodes"

    def request(self, positions: NDArray[np.int64] | None = None) -> messages.Seeds:
        fields = self.fields | {"all": True}
        return fields if positions is None else fields | {"positions": {"values": positions}}


def _listed(
    types: list[GraphType], count: int, fields: messages.Seeds, *columns: Source
) -> ServerList:
    return ServerList(types[0], count, False, types=(*types,), fields=fields, columns=columns)


def all_nodes(data: RemoteData) -> ServerList:
    """One type after another."""
    types = [each for each in data._types if not each.is_edge_type]
    if len(types) == 1:
        return _listed(types, data.num_nodes, {"node_type": types[0].name})
    return _listed(types, data.num_nodes, {"node_types": [each.name for each in types]})


def drawn_nodes(nodes: GraphType, drawn: messages.Drawn, count: int) -> ServerList:
    return _listed([nodes], count, {"node_type": nodes.name, "drawn": drawn, "num_draws": count})


def all_parts(parts: Parts) -> ServerList:
    fields: messages.Seeds = {"parts": parts.request()}
    return _listed(parts.node_types, parts.count, fields, *parts.columns.values())
