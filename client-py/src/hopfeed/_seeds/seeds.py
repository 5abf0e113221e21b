"""A loader's seeds: a list that the server holds, or one that travels batch by batch."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, GraphChangedError, NotFoundError
from .._base.formats import from_numpy, to_numpy
from .._base.type_keys import by_type, matching_types
from .._draws.sources import Source, identity, stored_column
from .._draws.uploads import uploads
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.lazy import check_range, column_of
from .._view.stored_lists import bare_request, in_parts, read_tensor


@dataclass(frozen=True)
class Seeds:
    """Nodes, or links where `owner` is an edge type."""

    owner: GraphType
    count: int
    # As in PyG: node numbers for a mask of nodes, and positions for any other list.
    input_id_is_position: bool
    # One of these, or neither for all of the type. The ids of links have two rows.
    split: Source | None = None
    ids: NDArray[np.int64] | None = None
    # For seeds of several types: how many of `ids` each type has, in turn. `owner` is the first.
    counts: dict[GraphType, int] | None = None
    # What the caller gave for `ids`, each with a copy of it as it was.
    origins: tuple[tuple[Any, NDArray[Any]], ...] = ()
    # The rows at `ids` of the stored columns that every epoch needs.
    fetched: dict[Column, NDArray[Any]] = field(default_factory=dict)
    # For the links of a split: the auxiliary type whose edges they are.
    listing: GraphType | None = None

    @property
    def list_owner(self) -> GraphType:
        """The type that has the positions and the seeds' columns in a reply."""
        return self.listing or self.owner

    @property
    def was_edited(self) -> bool:
        return not all(np.array_equal(to_numpy(given), old) for given, old in self.origins)

    @property
    def owners(self) -> list[GraphType]:
        return list(self.counts or [self.owner])

    @property
    def sources(self) -> list[Source]:
        """The columns that `request` names."""
        return [self.split] if self.split else []

    @property
    def node_types(self) -> list[str]:
        """Of links, each type's source and target."""
        return [end for each in self.owners for end in each.name.split("/")[::2]]

    def check_in(self, data: RemoteData) -> None:
        """Raises if the view is of another version, or has hidden one of the seeds' node types."""
        if (own := self.owner.graph.version) != data._graph.version:
            raise GraphChangedError(
                f"the loader's seeds are those of version {own}, and its data is now version "
                f"{data._graph.version}; make a new loader from that view"
            )
        are_edges = self.owner.is_edge_type and self.ids is None
        if are_edges and self.owner.graph.steps != data._graph.steps:
            raise GraphChangedError(
                "the loader's links are those of a view with other transforms than its data now "
                "has; make a new loader from that view"
            )
        if hidden := [end for end in self.node_types if end not in data.node_types]:
            raise NotFoundError(f"{self.argument} are of {hidden[0]!r}, which has been deleted")

    def type_numbers(self, positions: NDArray[np.int64]) -> NDArray[np.intp]:
        """Which of `owners` the seed at each position is of."""
        assert self.counts
        return np.searchsorted(np.cumsum(list(self.counts.values())), positions, side="right")

    @property
    def argument(self) -> str:
        return "edge_label_index" if self.owner.is_edge_type else "input_nodes"

    @property
    def has_columns(self) -> bool:
        """Whether one column has a value for each seed. Given links need not be edges."""
        are_given = self.owner.is_edge_type and (self.ids is not None or self.listing)
        return not (self.counts or are_given)

    @cached_property
    def fingerprint(self) -> str:
        if self.ids is not None:
            counts = "".join(f"{each.name}:{n}," for each, n in (self.counts or {}).items())
            return counts + hashlib.sha256(self.ids.tobytes()).hexdigest()
        if self.listing:
            return self.listing.name
        return identity(self.split) if self.split else "all"

    def request(self, positions: NDArray[np.int64] | None = None) -> messages.Seeds:
        """The fields that name the list, or the seeds at these positions of it."""
        fields: messages.Seeds = {}
        fields["edge_type" if self.owner.is_edge_type else "node_type"] = self.owner.name
        if self.ids is None:
            fields.update({"split": self.split.name} if self.split else {"all": True})
            if self.listing:
                fields["list_edge_type"] = self.listing.name
            if positions is not None:
                fields["positions"] = {"values": positions}
        elif self.owner.is_edge_type:
            fields["ids"], fields["target_ids"] = self.ids[:, positions]
        else:
            fields["ids"] = self.ids[positions]
        if self.counts and positions is not None and (len(positions) or self.owner.is_edge_type):
            names = [each.name for each in self.counts]
            fields["id_types"] = np.array(names)[self.type_numbers(positions)].tolist()
            if self.owner.is_edge_type:
                del fields["edge_type"]
                fields["edge_types"] = names
            else:
                del fields["node_type"]
        return fields

    def bare_request(self, fields: messages.Seeds, paths: Sequence[str] = ()) -> messages.Request:
        """Asks about a stored list, with no neighbours or columns."""
        split = [self.split.path] if isinstance(self.split, Column) else []
        listed = [self.listing.name] if self.listing else []
        return bare_request(self.owner, self.request() | fields, [*split, *listed, *paths])

    def read(
        self, request: messages.Request, tensor: str, sources: Sequence[Source] = ()
    ) -> NDArray[Any]:
        """One tensor of the answer to a `bare_request`, which may name `sources` too."""
        return read_tensor(self.list_owner, request, tensor, uploads([self.split, *sources]))

    def parts(self, column: Column | None = None) -> Iterator[NDArray[Any]]:
        """A column along a stored list of links, or else their ids. Only the server knows them."""
        for fields in in_parts(self.count):
            if column is None:
                yield self.read(self.bare_request(fields), "input/e_id")
            else:
                request = self.bare_request(fields | {"columns": [column.name]}, [column.path])
                yield from_numpy(self.read(request, f"seed/{column.name}"), column.dtype, "numpy")

    def edge_ids(self) -> NDArray[np.int64]:
        """Those of a stored list of links, all at once."""
        return np.concatenate([np.empty(0, np.int64), *self.parts()], dtype=np.int64)

    def spread(self, most: int) -> NDArray[np.int64]:
        """Evenly spaced positions, of which each type has up to `most`."""
        counts = list((self.counts or {self.owner: self.count}).values())
        parts = zip(accumulate(counts, initial=0), counts, strict=False)
        return np.concatenate([first + np.arange(0, n, n // (most + 1) + 1) for first, n in parts])

    def first_position(self, owner: GraphType) -> int:
        """Where a type's seeds start in the list."""
        return sum(list((self.counts or {}).values())[: self.owners.index(owner)])


def origin_of(given: Any, copy: NDArray[Any]) -> tuple[tuple[Any, NDArray[Any]], ...]:
    """For `Seeds.origins`. A range or a lazy column cannot be edited."""
    return () if isinstance(given, range) or column_of(given) else ((given, copy),)


def named_types(data: RemoteData, nodes: Any, argument: str = "nodes") -> dict[str, Any]:
    """The nodes by type, from a dict, a pair or a type's name. It is empty if they name none."""
    if isinstance(nodes, Mapping):
        if not nodes:
            raise ArgumentError(f"{argument} is an empty dict; name a node type")
        given = by_type(argument, nodes, data.node_types, "node type")
        return {str(key): each for key, each in given.items()}
    if isinstance(nodes, str):
        nodes = (nodes, None)
    if not (isinstance(nodes, tuple | list) and len(nodes) == 2 and isinstance(nodes[0], str)):
        return {}
    if not (found := matching_types(nodes[0], data.node_types)):
        holder = "data" if data._graph.is_plain else "data[TYPE]"
        raise NotFoundError(
            f"{argument} names the node type {nodes[0]!r}, and the graph has only "
            f"{data.node_types}; for a split pass {holder}.train_mask, and for original ids "
            f"{holder}.lookup(ids)"
        )
    return {str(found[0]): nodes[1]}


def parse_seeds(data: RemoteData, input_nodes: Any, argument: str = "input_nodes") -> Seeds:
    if not (given := named_types(data, input_nodes, argument)):
        if len(data.node_types) != 1:
            raise ArgumentError(
                f"{argument} must name one of the node types {data.node_types}; pass TYPE, or "
                "(TYPE, a mask or node numbers)"
            )
        given = {data.node_types[0]: input_nodes}
    parts = [seeds_of_type(data, *pair, argument) for pair in given.items()]
    return parts[0] if len(parts) == 1 else joined_seeds(parts)


def joined_seeds(parts: list[Seeds]) -> Seeds:
    """As one list that this process holds."""
    ids = np.concatenate([numbers_of(part) for part in parts], axis=-1)
    counts = {part.owner: part.count for part in parts}
    origins = tuple(origin for part in parts for origin in part.origins)
    return Seeds(
        parts[0].owner,
        ids.shape[-1],
        input_id_is_position=True,
        ids=ids,
        counts=counts,
        origins=origins,
    )


def numbers_of(seeds: Seeds) -> NDArray[np.int64]:
    if seeds.listing:
        return seeds.listing.columns["edge_index"].whole().astype(np.int64)
    if seeds.owner.is_edge_type and seeds.ids is None:
        return seeds.owner.columns["edge_index"].take(seeds.edge_ids()).astype(np.int64)
    if isinstance(seeds.split, Column):
        return seeds.split.whole().astype(np.int64)
    return np.arange(seeds.count) if seeds.ids is None else seeds.ids


def seeds_of_type(data: RemoteData, node_type: str, input_nodes: Any, argument: str) -> Seeds:
    nodes = data._graph.types[node_type]
    count = nodes.count
    if input_nodes is None:
        return Seeds(nodes, count, input_id_is_position=False)

    column = stored_column(data, input_nodes)
    if column and (split := column if column.kind == "split" else column.split):
        if split.owner is not nodes:
            raise ArgumentError(
                f"{argument} names the node type {node_type!r}, and gives {split.name!r} of "
                f"{split.owner.name!r}; take both from one type"
            )
        return Seeds(nodes, split.num_rows, input_id_is_position=split is column, split=split)

    try:
        given = to_numpy(input_nodes)
    except ValueError:
        raise ArgumentError(f"{argument} is ragged; give a flat list of node numbers") from None
    if given.dtype == bool:
        if given.shape != (count,):
            raise ArgumentError(
                f"{argument} is a mask of shape {list(given.shape)}, and {node_type!r} has "
                f"{count} nodes; give one boolean a node"
            )
        ids = np.flatnonzero(given)
        origins = origin_of(input_nodes, given.copy())
        return Seeds(nodes, len(ids), input_id_is_position=False, ids=ids, origins=origins)
    if given.shape == (count,) and given.size > 2 and np.isin(given, (0, 1)).all():
        raise ArgumentError(
            f"{argument} has a 0 or 1 for each node, but as {given.dtype}, so it would be a list "
            "of the nodes 0 and 1; for a mask use .bool(), or store the column as booleans"
        )
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ArgumentError(
            f"{argument} is {given.dtype} of shape {list(given.shape)}; give a mask or a flat "
            "list of node numbers (data.lookup turns original ids into numbers)"
        )
    check_range(argument, given, 0, count)
    ids = given.astype(np.int64)
    return Seeds(
        nodes, len(ids), input_id_is_position=True, ids=ids, origins=origin_of(input_nodes, ids)
    )
