"""What a script says about random walks: whose edges they follow, and how they step."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Any

from .._base.errors import ArgumentError, NotFoundError
from .._base.type_keys import TypeKey, by_type, find_type
from .._transport import messages
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .._view.hetero_data import HeteroView
from .._view.lazy import storage_of
from .reverse_types import exact_reverse, parse_reverses
from .sources import Sources


def view_of_edges(given: Any, argument: str) -> tuple[RemoteData, list[TypeKey]]:
    """From a view, its `edge_index` or its `edge_index_dict`: a view, and the edge types given."""
    lazies = list(given.values()) if isinstance(given, Mapping) else [given]
    stores = [storage_of(each) for each in lazies]
    if not stores or any(each is None for each in stores):
        if isinstance(given, Mapping) or hasattr(given, "shape"):
            raise ArgumentError(
                f"{argument} has edges that are in this process, and the server can walk only on "
                "its own; pass a view or its edge_index as it is, without .to(device), and change "
                "its edges with hopfeed.transforms"
            )
        data = checked_view(given)
        return data, list(data.edge_types)
    graph, keys = stores[0]._graph, [each._edges.key for each in stores]
    if any(each._graph is not graph for each in stores):
        raise ArgumentError(f"{argument} has the edges of several views; take all from one")
    for name, key in zip(given if isinstance(given, Mapping) else keys, keys, strict=True):
        if name != key:
            raise ArgumentError(f"{argument} has the edges of {key} under {name!r}; use their name")
    if graph.is_plain:
        return stores[0], keys
    return HeteroView._around(dict(zip(keys, stores, strict=True))), keys


def only_edge_type(keys: Sequence[TypeKey], argument: str, remedy: str) -> TypeKey:
    """For walks without a metapath."""
    if len(keys) != 1:
        raise ArgumentError(
            f"{argument} has the edge types {list(keys)}, and these walks follow one; pass "
            f"data[TYPE].edge_index, or {remedy}"
        )
    if keys[0][0] != keys[0][2]:
        raise ArgumentError(
            f"{argument} leads from {keys[0][0]!r} to {keys[0][2]!r}, where a walk cannot go on; "
            f"{remedy}"
        )
    return keys[0]


def parse_metapath(given: Any, known: Sequence[TypeKey], steps: int) -> list[TypeKey]:
    if not isinstance(given, list | tuple) or not given:
        raise ArgumentError(f"metapath is a list of edge types, not {given!r}")
    queries = [tuple(each) if isinstance(each, list) else each for each in given]
    try:
        metapath = [find_type(each, known, "edge type") for each in queries]
    except (ArgumentError, NotFoundError) as error:
        raise type(error)(f"in metapath, {error}") from None
    for one, following in pairwise(metapath):
        if one[2] != following[0]:
            raise ArgumentError(
                f"metapath does not connect: {one} ends at {one[2]!r}, and {following} starts at "
                f"{following[0]!r}; let each edge type start where the one before it ends"
            )
    if steps > len(metapath) and metapath[-1][2] != metapath[0][0]:
        raise ArgumentError(
            f"metapath has to repeat for walk_length={steps}, but it ends at {metapath[-1][2]!r} "
            f"and starts at {metapath[0][0]!r}; lead it back, or pass a walk_length of at most "
            f"{len(metapath)}"
        )
    return metapath


def parse_bias(argument: str, given: Any) -> float:
    """For node2vec's `p` and `q`."""
    if not (isinstance(given, numbers.Real) and 1e-12 <= float(given) <= 1e12):
        raise ArgumentError(f"{argument} is a number from 1e-12 to 1e12, not {given!r}")
    return float(given)


class Route:
    """The edge types that walks take in turn. The server builds any index of out-edges now."""

    def __init__(
        self,
        data: RemoteData,
        metapath: Sequence[TypeKey],
        weight_attr: Any,
        edge_mask: Any,
        reverse_edge_types: Any,
    ) -> None:
        if isinstance(weight_attr, Mapping):
            # It may be the whole graph's `edge_weight_dict`.
            named = by_type("weight_attr", weight_attr, data.edge_types, "edge type")
            weight_attr = {key: each for key, each in named.items() if key in metapath}
        self.data, self.metapath = data, list(metapath)
        # As the arguments of a loader.
        self.edge_rules = {
            "weight_attr": weight_attr,
            "edge_mask": edge_mask,
            "reverse_edge_types": reverse_edge_types,
        }
        owners = [data._graph.types[key] for key in dict.fromkeys(metapath)]
        # So that wrong weights are refused before the index is built.
        Sources(data).by_type("weight_attr", weight_attr, "weight", owners)
        stated = parse_reverses(data._graph, reverse_edge_types)
        # A reverse relation may have other weights.
        reverses = {e.key: exact_reverse(e, stated) for e in owners if weight_attr is None}
        # With other reverse types, an edge may be held out while its reverse is not.
        is_one_way = weight_attr is not None or bool(stated)
        others = [key for key in metapath if not reverses.get(key)]
        view, hidden = data._with_out_edges(others, is_one_way)
        self.graph = view._graph
        # The server's walks follow in-edges, so they run on these types.
        self.out_edges = {key: (reverses.get(key) or hidden[key]).key for key in metapath}

    def node_types(self, steps: int) -> list[GraphType]:
        """For each place of a walk."""
        ends = [self.metapath[0][0], *(key[2] for key in islice(cycle(self.metapath), steps))]
        return [self.graph.types[end] for end in ends]


@dataclass(frozen=True, kw_only=True)
class Walks:
    route: Route
    steps: int
    per_node: int = 1
    # For each walk. None where batches have no negative walks, not even an empty tensor.
    negatives: int | None = None
    p: float = 1.0
    q: float = 1.0
    # Whether a walk stays at a dead end.
    stay: bool = False

    def request(self) -> messages.SampleRequest:
        # A metapath that does not repeat may be longer than the walks.
        taken = self.route.metapath[: max(self.steps, 1)]
        walks = messages.Walks(
            edge_types=["/".join(self.route.out_edges[key]) for key in taken],
            steps=self.steps,
            per_seed=self.per_node,
            negatives=self.negatives or 0,
            stay=self.stay,
            p=self.p,
            q=self.q,
        )
        return {"walks": walks, "edge_fanouts": {}}

    def settings(self) -> dict[str, Any]:
        return {
            "metapath": ["/".join(key) for key in self.route.metapath],
            "walks_per_node": self.per_node,
            "num_negative_samples": self.negatives,
            "p": self.p,
            "q": self.q,
        }
