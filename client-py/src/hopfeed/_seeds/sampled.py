"""The seeds of `Loader.sample`, which are of the types that the loader's own are."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import ArgumentError
from .._base.formats import to_numpy
from .._base.original_ids import id_texts
from .._base.type_keys import by_type, matching_types
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import GraphType
from .links import is_typed, parse_pairs
from .seeds import Seeds, joined_seeds, named_types, seeds_of_type


class Sampled(NamedTuple):
    # Where the server finds the node numbers, these have only their types and their count.
    seeds: Seeds
    # The fields that then take the place of `ids` and `target_ids`.
    names: messages.Seeds | None = None

    @property
    def are_new_rows(self) -> bool:
        """Only the reply tells how many those are."""
        return self.names is not None and "new" in self.names

    def request(self) -> messages.Seeds:
        if self.are_new_rows:
            return {"node_type": self.seeds.owner.name, "new": True}
        fields = self.seeds.request(np.arange(self.seeds.count))
        if self.names is None:
            return fields
        del fields["ids"]
        fields.pop("target_ids", None)
        return fields | self.names


def parse_sampled(data: RemoteData, own: Seeds, nodes: Any, ids: Any, has_new: bool) -> Sampled:
    if has_new and nodes is None and ids is None:
        if not takes_new_rows(own):
            raise ArgumentError(
                "the new rows are the seeds only in a loader of nodes of one type; name the seeds "
                "with ids="
            )
        return Sampled(Seeds(own.owner, 0, input_id_is_position=True), {"new": True})
    if (nodes is None) == (ids is None):
        raise ArgumentError("sample takes either node numbers, or original ids as ids=")
    first = nodes[0] if isinstance(nodes, list) and nodes else nodes
    if isinstance(first, str) and not matching_types(first, data.node_types):
        raise ArgumentError(f"{first!r} is no node number or type; pass original ids as ids=")
    return (_links if own.owner.is_edge_type else _nodes)(data, own, nodes, ids)


def takes_new_rows(own: Seeds) -> bool:
    """Whether the rows of a table can be the seeds of a loader with these."""
    return not (own.counts or own.owner.is_edge_type)


def _nodes(data: RemoteData, own: Seeds, nodes: Any, ids: Any) -> Sampled:
    types, argument = data._graph.types, "nodes" if ids is None else "ids"
    # Two original ids look like a type and its nodes, so the second has to be a list.
    is_pair = isinstance(ids, tuple) and len(ids) == 2 and np.ndim(ids[1]) > 0
    if ids is not None and not (is_pair or isinstance(ids, Mapping)):
        given = {_only_type(own).name: ids}
    else:
        named = named_types(data, nodes if ids is None else ids, argument)
        given = named or {_only_type(own).name: nodes if ids is None else ids}
    if others := [name for name in given if types[name] not in own.owners]:
        raise ArgumentError(
            f"this loader's seeds are of {[each.name for each in own.owners]}, and not of "
            f"{others[0]!r}; make a loader for that type"
        )
    if ids is not None:
        return _named(own, {types[name]: [id_texts(each)[0]] for name, each in given.items()})
    parts = [seeds_of_type(data, name, _as_list(each), "nodes") for name, each in given.items()]
    if own.counts:
        return Sampled(joined_seeds(parts))
    [seeds] = parts
    if seeds.ids is not None:
        return Sampled(seeds)
    return Sampled(dataclasses.replace(seeds, split=None, ids=joined_seeds(parts).ids))


def _links(data: RemoteData, own: Seeds, pairs: Any, ids: Any) -> Sampled:
    given, argument = (pairs, "nodes") if ids is None else (ids, "ids")
    known = {each.key: each for each in own.owners}
    if ids is None and is_typed(given):
        given = {given[0] if isinstance(given[0], str) else tuple(given[0]): given[1]}
    if not (isinstance(given, Mapping) and given and (own.counts or ids is None)):
        given = {_only_type(own).key: given}
    if others := [query for query in given if not matching_types(query, known)]:
        raise ArgumentError(
            f"this loader's links are of {' and '.join(map(str, known))}, and not of {others[0]}; "
            "make a loader for that type"
        )
    given = by_type(argument, given, known, "type of the links")
    if ids is not None:
        return _named(own, {known[key]: _ends(links) for key, links in given.items()})
    parts = [parse_pairs(data, known[key], links, argument) for key, links in given.items()]
    return Sampled(joined_seeds(parts) if own.counts else parts[0])


def _ends(links: Any) -> list[list[str]]:
    is_sized = hasattr(links, "__len__") and not isinstance(links, str | Mapping)
    if not is_sized or len(links) != 2:
        raise ArgumentError("the ids of links are a pair: their sources, and their targets")
    sources, targets = (id_texts(each)[0] for each in links)
    if len(sources) != len(targets):
        raise ArgumentError("ids has two rows, which must be of equal length")
    return [sources, targets]


def _named(own: Seeds, given: dict[GraphType, list[list[str]]]) -> Sampled:
    """Each type has one list of original ids, or for links two."""
    counts = {owner: len(ends[0]) for owner, ends in given.items()}
    count, is_of_links = sum(counts.values()), own.owner.is_edge_type
    names = messages.Seeds(original_ids=[each for ends in given.values() for each in ends[0]])
    if is_of_links:
        names["original_target_ids"] = [each for ends in given.values() for each in ends[1]]
    blanks = np.zeros((2, count) if is_of_links else count, np.int64)
    seeds = Seeds(next(iter(given)), count, True, ids=blanks, counts=own.counts and counts)
    return Sampled(seeds, names)


def _as_list(nodes: Any) -> Any:
    """One node may be a number, or an element of a tensor."""
    is_one = isinstance(nodes, numbers.Integral) or getattr(nodes, "shape", None) == ()
    return to_numpy(nodes).reshape(1) if is_one else nodes


def _only_type(own: Seeds) -> GraphType:
    if own.counts:
        raise ArgumentError("this loader has seeds of several types, so give a dict by type")
    return own.owner
