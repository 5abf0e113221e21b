"""A link loader's `edge_label_index`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, NotFoundError
from .._base.formats import to_numpy
from .._base.rows import num_rows
from .._base.type_keys import TypeKey, by_type, matching_types
from .._draws.sources import Sources, find_column, identity, stored_column
from .._draws.uploads import uploads
from .._view.data import RemoteData
from .._view.graph import GraphType
from .._view.lazy import check_range
from .._view.storage import Local
from .seeds import Seeds, joined_seeds, origin_of

_ARGUMENT = "edge_label_index"


def parse_links(data: RemoteData, edge_label_index: Any) -> Seeds:
    parts = [links_of_type(data, *each) for each in links_by_type(data, edge_label_index).items()]
    return parts[0] if len(parts) == 1 else joined_seeds(parts)


def links_by_type(data: RemoteData, given: Any) -> dict[GraphType, Any]:
    if not isinstance(given, Mapping):
        return dict([type_and_links(data, given)])
    found = [(_link_type(data, query, links), links) for query, links in given.items()]
    if not found or len({edges.key for edges, _ in found}) < len(found):
        raise ArgumentError(f"{_ARGUMENT} is a dict that is empty, or names an edge type twice")
    if len(found) > 1 and data._graph.is_plain:
        raise ArgumentError(
            f"{_ARGUMENT} names {len(found)} edge types, and a batch of a graph with one type of "
            "nodes and edges has room for one; make a loader for each"
        )
    return dict(found)


def links_of_type(data: RemoteData, edges: GraphType, given: Any) -> Seeds:
    column = stored_column(data, given)
    if column and column.kind == "edge_index" and column.owner is not edges:
        if column.owner.key[::2] != edges.key[::2]:
            raise ArgumentError(
                f"{_ARGUMENT} names {edges.key} and gives the edges of {column.owner.key}; take "
                "both from one type"
            )
        if column.owner.is_auxiliary and edges.is_stored:
            return Seeds(edges, column.num_rows, input_id_is_position=True, listing=column.owner)
    elif given is None or (column and column.kind == "edge_index"):
        return Seeds(edges, edges.num_links, input_id_is_position=True)
    if isinstance(given, str) or (column and column.kind != "edge_index"):
        return _masked(data, edges, given)

    pairs = _as_array(given, _ARGUMENT)
    return _masked(data, edges, pairs) if pairs.dtype == bool else parse_pairs(data, edges, given)


def _as_array(given: Any, argument: str) -> NDArray[Any]:
    try:
        return to_numpy(given)
    except ValueError:
        raise ArgumentError(f"{argument} has two rows, which must be of equal length") from None


def parse_pairs(data: RemoteData, edges: GraphType, given: Any, argument: str = _ARGUMENT) -> Seeds:
    pairs = _as_array(given, argument)
    if pairs.ndim != 2 or len(pairs) != 2 or (pairs.size and pairs.dtype.kind not in "iu"):
        raise ArgumentError(
            f"{argument} is {pairs.dtype} of shape {list(pairs.shape)}; give node numbers of "
            "shape [2, links]" + ", or a boolean for each edge" * (argument == _ARGUMENT)
        )
    for ends, key, end in zip(pairs, edges.key[::2], ("sources", "targets"), strict=True):
        check_range(f"the {end} in {argument}", ends, 0, data._graph.types[key].count)
    ids = pairs.astype(np.int64)
    return Seeds(
        edges, ids.shape[1], input_id_is_position=True, ids=ids, origins=origin_of(given, ids)
    )


def type_and_links(data: RemoteData, given: Any) -> tuple[GraphType, Any]:
    """A hidden type may be named: its links are then predicted, and carry no messages."""
    known = _edge_types(data)
    query: Any = None
    links = given
    if _is_type(given):
        is_pair = len(given) == 2 and isinstance(given, tuple | list)
        if is_pair and not matching_types(tuple(given), known) and matching_types(given[0], known):
            query, links = given
        elif not (data._graph.is_plain and isinstance(given, str) and given in data):
            query, links = given, None
    elif is_typed(given):
        query, links = given
    if query is not None:
        query = query if isinstance(query, str) else tuple(query)
    elif len(data.edge_types) == 1:
        [query] = data.edge_types
    elif (column := stored_column(data, given)) and column.owner.is_edge_type:
        owner = column.owner
        query = data._graph.labelled_by(owner) if owner.is_auxiliary else owner.key
    else:
        raise ArgumentError(
            f"{_ARGUMENT} must name one of the edge types {data.edge_types}; pass TYPE, or "
            "(TYPE, pairs or a mask)"
        )
    return _link_type(data, query, links), links


def _edge_types(data: RemoteData) -> dict[TypeKey, GraphType]:
    types = data._graph.types.items()
    return {key: each for key, each in types if each.is_edge_type and not each.is_auxiliary}


def _link_type(data: RemoteData, query: Any, links: Any) -> GraphType:
    """Pairs may be of a type that the store does not hold, if it is written in full."""
    known = _edge_types(data)
    is_full = isinstance(query, tuple) and len(query) == 3 and _is_type(query)
    if is_full and not matching_types(query, known) and are_pairs(links):
        nodes = [key for key in data._graph.types if isinstance(key, str)]
        [source], [target] = (by_type(_ARGUMENT, {e: 0}, nodes, "node type") for e in query[::2])
        if not query[1] or "/" in query[1]:
            raise ArgumentError(f"the relation in {_ARGUMENT} is empty or has a slash; rename it")
        unstored = GraphType(data._graph, {"name": f"{source}/{query[1]}/{target}"})
        edges = known.get(unstored.key, unstored)
    else:
        [key] = by_type(_ARGUMENT, {query: None}, known, "edge type")
        edges = known[key]
    if hidden := [end for end in edges.key[::2] if end not in data.node_types]:
        raise NotFoundError(f"{_ARGUMENT} has ends of {hidden[0]!r}, which has been deleted")
    return edges


def are_pairs(links: Any) -> bool:
    if isinstance(links, list | tuple):
        return len(links) == 2 and None not in map(num_rows, links)
    return len(getattr(links, "shape", ())) == 2


def is_typed(given: Any) -> bool:
    """Whether it is (TYPE, links)."""
    return isinstance(given, tuple | list) and len(given) == 2 and _is_type(given[0])


def _is_type(given: Any) -> bool:
    is_listed = isinstance(given, tuple | list) and len(given) in (2, 3)
    return isinstance(given, str) or (is_listed and all(isinstance(each, str) for each in given))


def _masked(data: RemoteData, edges: GraphType, mask: Any) -> Seeds:
    split = Sources(data).of(_ARGUMENT, mask, "mask", edges)
    seeds = Seeds(edges, 0, input_id_is_position=True, split=split)
    # The server counts them, since the mask may be large, and added loops are no links.
    request = seeds.bare_request({"batch_size": 1})
    answer = data._graph.connection.prepare(request, uploads([split]))
    return dataclasses.replace(seeds, count=int(answer.get("num_seeds", 0)))


class MaskWatch:
    """The links are fixed, while `edge_mask` is read anew each epoch.

    After a new split, the links to predict would be among the edges that carry messages.
    """

    def __init__(
        self, data: RemoteData, seeds: Seeds, edge_label_index: Any, edge_mask: Any
    ) -> None:
        self._seeds = seeds
        given = next(iter(links_by_type(data, edge_label_index).values()))
        # Names, or values that can be edited in place.
        self._masks = [given] if seeds.split else []
        edge_masks = edge_mask.values() if isinstance(edge_mask, Mapping) else [edge_mask]
        has_name = any(isinstance(each, str) for each in edge_masks)
        if seeds.split and (has_name or edge_mask is None):
            # Beside a name or the view's splits, `data.train_mask` seems to follow assignments too.
            for name in (n for n in data.keys() if has_name or n.endswith("_mask")):  # noqa: SIM118
                column = find_column(data, seeds.owner, name)
                if column is seeds.split or (isinstance(column, Local) and column.value is given):
                    self._masks.append(name)

    def check(self, data: RemoteData) -> None:
        edges, split = self._seeds.owner, self._seeds.split
        for mask in self._masks:
            is_name = isinstance(mask, str)
            if not split or (is_name and not find_column(data, edges, mask)):
                continue
            if identity(Sources(data).of(_ARGUMENT, mask, "mask", edges)) != identity(split):
                raise ArgumentError(
                    f"{_ARGUMENT} is {repr(mask) if is_name else 'a mask'}, which has changed "
                    "since the loader took its links from it; make a new loader"
                )
