"""A block loader's `history` and `staleness`: what to ask for, and where in the blocks it goes."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from .. import _core
from .._base.errors import ArgumentError
from .._base.type_keys import by_type
from .._batches.batch import Attributes
from .._batches.delivery import HISTORY, Delivery
from .._batches.maker import Chosen
from .._draws.sources import find_column, no_such_column, stored_column
from .._loaders.extras import Extras
from .._loaders.options import Options
from .._tables.history import History
from .._tables.table import Table
from .._transport import messages
from .._transport.connection import Calls
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .block import Block

HISTORY_MEAN = "history_mean"
# The attribute that takes a batch's history to its blocks. No column's name has a slash.
BATCH_HISTORY = "sampled/history"

# A layer's history: by node type, a column's name or a table.
Layer = dict[GraphType, str | History]


def mean_key(edge_type: tuple[str, ...]) -> str:
    """Several edge types may lead to one node type, whose frame then holds all their means."""
    return "/".join((HISTORY_MEAN, *edge_type))


def parse_history(data: RemoteData, given: Any) -> list[Layer]:
    if not isinstance(given, list | tuple):
        raise ArgumentError(
            "history is a list with an entry for each layer, input layer first, such as "
            f"['x', table], and not {given!r}"
        )
    layers = [_layer(data, entry) for entry in given]
    if not any(layers):
        raise ArgumentError("history gives no layer a column or a History; leave it out")
    return layers


def tables_in(layers: Sequence[Layer]) -> list[History]:
    return [entry for layer in layers for entry in layer.values() if isinstance(entry, History)]


def _layer(data: RemoteData, entry: Any) -> Layer:
    owners = {each.key: each for each in data._types if not each.is_edge_type}
    if not isinstance(entry, Mapping):
        return _sources(data, entry, list(owners.values()))
    layer: Layer = {}
    for key, each in by_type("history", entry, owners, "node type").items():
        layer |= _sources(data, each, [owners[key]])
    return layer


def _sources(data: RemoteData, entry: Any, owners: list[GraphType]) -> Layer:
    """For those of `owners` that `entry` fits."""
    if entry is None:
        return {}
    if isinstance(entry, History):
        graph, own = entry._owner.graph, data._graph
        if (graph.name, entry._digest) != (own.name, own.digests.get(entry.node_type)):
            raise ArgumentError(f"in history, {entry!r} is of another graph; open it with data")
        fitting = [each for each in owners if each.name == entry.node_type]
    elif isinstance(entry, str):
        if not any(find_column(data, each, entry) for each in owners) and entry == "feat":
            entry = "x"
        if not (fitting := [each for each in owners if find_column(data, each, entry)]):
            raise no_such_column(data, "history", entry, owners)
    elif (column := stored_column(data, entry)) and (name := _name_in_view(data, column)):
        entry, fitting = name, [each for each in owners if each is column.owner]
    else:
        raise ArgumentError(
            "an entry of history is a stored node column, a hopfeed.History, None, or a dict of "
            f"those by node type, and not a {type(entry).__name__}"
        )
    if not fitting:
        keys = [each.key for each in owners]
        raise ArgumentError(f"in history, {entry!r} is not of {keys}; give each type its own")
    return dict.fromkeys(fitting, entry)


def _name_in_view(data: RemoteData, column: Column) -> str | None:
    names = data.keys()
    return next((name for name in names if find_column(data, column.owner, name) is column), None)


@dataclass(frozen=True)
class _Place:
    """Of one tensor, in the blocks."""

    block: int
    owner: GraphType
    name: str
    # The tensor of a reply, or else the name of a column that the block has anyway.
    source: Key | str


@dataclass(frozen=True)
class BatchHistory:
    places: Sequence[_Place]
    tensors: Mapping[Key, Any]

    def add_to(self, blocks: Sequence[Block]) -> None:
        for place in self.places:
            block, source = blocks[place.block], place.source
            frame = (block.srcnodes if place.name == HISTORY else block.dstnodes)[place.owner.key]
            frame.data[place.name] = (
                frame.data[source] if isinstance(source, str) else self.tensors[source]
            )


class HistoryPlan(Extras):
    def __init__(
        self, data: RemoteData, options: Options, layers: Sequence[Layer], chosen: Chosen
    ) -> None:
        _check_options(options, layers)
        super().__init__(data)
        self._options, self._chosen = options, chosen
        taken = (chosen[key] for key in self._data.node_types)
        if hidden := sorted({HISTORY, HISTORY_MEAN} & {name for each in taken for name in each}):
            raise ArgumentError(f"history would hide {hidden}; leave them out with node_columns")
        self._places: list[_Place] = []
        self._deliveries: dict[Key, Delivery] = {}
        self._histories = tables_in(layers)
        self.has_tables = bool(self._histories)
        # The edges that the epoch may see, as a value to compare, and as in `History._read_with`.
        self._edges = ""
        self._harmless: set[str] | None = None
        for number, layer in enumerate(layers):
            for owner, entry in layer.items():
                if owner in self._data._types:
                    self._add(number - bool(options.aggregate), len(layers) - number, owner, entry)

    def _add(self, block: int, hops: int, owner: GraphType, entry: str | History) -> None:
        """`hops` lead from the seeds to the block's sources."""
        graph = self._data._graph
        if isinstance(entry, History):
            source: messages.Extra = {"table": entry._id}
        else:
            source = {"column": self._stored(owner, entry).path}
        if isinstance(entry, str) and entry in self._chosen[owner.key]:
            self._places.append(_Place(block, owner, HISTORY, entry))
        else:
            self._ask(block, owner, HISTORY, source | {"hops": hops})
        for key in (key for key in self._data.edge_types if key[0] == owner.key):
            edges, is_fixed = graph.types[key].name, "column" in source
            neighborhood = messages.Neighborhood(edge_type=edges, reduction="MEAN", keep=is_fixed)
            extra = source | {"hops": hops - 1, "neighborhood": neighborhood}
            name = HISTORY_MEAN if graph.has_one_type_of_each_kind else mean_key(key)
            self._ask(block, graph.types[key[2]], name, extra)

    def _stored(self, owner: GraphType, name: str) -> Column:
        column = find_column(self._data, owner, name)
        if not isinstance(column, Column):
            raise ArgumentError(
                f"history is averaged by the server, and {name!r} "
                f"{'was assigned in this process' if column else 'has been deleted'}; store it "
                "with `hopfeed add`, or write it to a hopfeed.History"
            )
        self.columns.append(column)
        return column

    def _ask(self, block: int, owner: GraphType, name: str, extra: messages.Extra) -> None:
        number = str(len(self.requests))
        key, options = (owner.name, f"extra/{number}"), self._options
        store = self._data._store_of(owner)
        assert store is not None
        self.requests.append(extra | {"name": number})
        self._places.append(_Place(block, owner, name, key))
        self._deliveries[key] = Delivery(store, options.format, options.device)

    @property
    def _tables(self) -> list[Table]:
        return [each._table for each in self._histories]

    def connection(self) -> Calls:
        """To the replica that holds the tables, if there are any."""
        tables = self._tables
        if len({each.server for each in tables}) > 1:
            raise ArgumentError(
                f"the tables in history, {[each.name for each in tables]}, are on different "
                "servers; open them with the same data and job"
            )
        return tables[0].connection if tables else super().connection()

    def staged(self) -> dict[Key, Any]:
        return {key: each.staging_device(HISTORY) for key, each in self._deliveries.items()}

    def before_epoch(self, edge_rules: dict[str, Any], splits: str) -> None:
        for history in self._histories:
            history._job.check_shared(self._options.batching.ranks.size, history._is_pickled)
        graph, shown = self._data._graph, self._data._types
        types = (each for each in graph.types.values() if not each.is_auxiliary)
        hidden = [each.name for each in types if each not in shown]
        # For each `RandomLinkSplit`, the parts whose edges this view has. Its own is the last.
        parts = [names for change in graph.changes if (names := change.held_out())]

        def edges(stored_splits: str, of_parts: Iterable[str]) -> str:
            return json.dumps([edge_rules, hidden, stored_splits, *of_parts], sort_keys=True)

        self._edges = edges(splits, [names[-1] for names in parts])
        harmless = {edges(one, some) for one in (splits, "TRAIN") for some in product(*parts)}
        self._harmless = harmless if edge_rules or hidden or splits != "ALL" or parts else None

    def check(self) -> None:
        """Raises the error of a write that has failed, or of one that could leak edges."""
        for history in self._histories:
            history._read_with(self._edges, self._harmless)
        for table in self._tables:
            # A thread that only scores must not take the news of a lost write from the trainer.
            table.check(keeps_failure=self.is_on_demand)

    def before_call(self) -> list[_core.Latch]:
        """Makes a call wait for the writes so far."""
        self.check()
        return [write.latch for each in self._tables for write in each.unfinished_writes()]

    def convert(self, reply: Reply, attributes: Attributes) -> None:
        tensors = {
            key: delivery.received(HISTORY, reply, key, reply.fields[key].wide_dtype)
            for key, delivery in self._deliveries.items()
        }
        attributes[None][BATCH_HISTORY] = BatchHistory(self._places, tensors)


def _check_options(options: Options, layers: Sequence[Layer]) -> None:
    if len(layers) != (hops := options.fanouts.hops):
        raise ArgumentError(
            f"history has {len(layers)} entries and fanouts {hops}; give each layer one, or None"
        )
    if options.aggregate and layers[0]:
        raise ArgumentError(
            "aggregate replaces the input layer's block, so that layer can have no history; make "
            "its entry None, or leave aggregate out and make its fan-out 0, which is exact"
        )
    sampling = options.sampling
    for argument, is_given in (
        ("weight_attr", sampling.weight_attr is not None),
        ("temporal_strategy='last'", sampling.temporal_strategy == "last"),
    ):
        if is_given:
            raise ArgumentError(
                f"history's mean counts all eligible edges alike, and {argument} draws some more "
                "often, which would bias the estimate; leave one out"
            )
    for argument, given, unseen in (
        ("time_attr", sampling.time_attr, "edges that are later than a seed"),
        ("exclude", options.exclude, "the links that a batch excludes"),
    ):
        if given is not None and tables_in(layers):
            raise ArgumentError(
                f"a History cannot be combined with {argument}: other batches write its rows, from "
                f"{unseen}; give history only stored columns and None, or leave {argument} out"
            )
