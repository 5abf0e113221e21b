"""Decides what a batch holds, and makes it from a reply."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._base.errors import ArgumentError, NotFoundError
from .._base.formats import Format
from .._base.type_keys import TypeKey, by_type
from .._draws.page_rank import ranked_tensors
from .._draws.sampling import Sampling
from .._draws.selection import Selection
from .._transport import messages
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .._view.frame import TF
from .._view.graph import Column, GraphType
from .._view.storage import Local, Storage
from .aggregate import X_AGG, Aggregated
from .batch import Attributes
from .delivery import Delivery
from .frames import FrameMaker
from .quantizing import LEVELS, SCALE

# Names for every type that has them, names by type, or None for all.
ColumnChoice = Sequence[str] | Mapping[Any, Sequence[str]] | None
# The names are keys, which keep their order and are found at once.
Chosen = dict[TypeKey, dict[str, None]]
# By type, and then by attribute: the tensors of a reply that are no columns.
_Tensors = dict[GraphType, dict[str, str]]


@dataclass(frozen=True)
class Delivered:
    """A stored column of a batch. It travels once, however many names it has."""

    column: Column
    is_x: bool
    # Where it is finished. None for this process's own memory.
    device: Any
    # Whether `data.to` named it.
    is_named: bool


def chosen_names(
    argument: str, choice: ColumnChoice, known: dict[TypeKey, list[str]], what: str
) -> Chosen:
    if choice is None:
        return {key: dict.fromkeys(names) for key, names in known.items()}
    if not isinstance(choice, Mapping):
        of_any_type = list(dict.fromkeys(name for names in known.values() for name in names))
        return dict.fromkeys(known, _checked(argument, choice, of_any_type))
    given = by_type(argument, choice, known, what)
    return {key: _checked(f"{argument}[{key!r}]", given.get(key, ()), known[key]) for key in known}


def _checked(argument: str, names: Any, known: list[str]) -> dict[str, None]:
    if isinstance(names, str) or not isinstance(names, Collection):
        example = f": write [{names!r}]" if isinstance(names, str) else ""
        raise ArgumentError(f"{argument} is a list of names{example}")
    allowed = set(known)
    if unknown := [name for name in names if not isinstance(name, str) or name not in allowed]:
        raise NotFoundError(f"{argument} has the unknown {unknown}; choose from {known}")
    return dict.fromkeys(names)


def _columns_by_type(stores: Sequence[Storage], of_edges: bool) -> dict[TypeKey, list[str]]:
    return {
        owner.key: [
            name
            for name, value in store._values.items()
            if value.owner is owner and name != "edge_index"
        ]
        for store in stores
        for owner in store._owners
        if owner.is_edge_type == of_edges
    }


def choose_columns(
    data: RemoteData, node_columns: ColumnChoice, edge_columns: ColumnChoice
) -> Chosen:
    for store in data.stores:
        store._check_assigned()
    of_nodes, of_edges = (_columns_by_type(data.stores, each) for each in (False, True))
    chosen = chosen_names("node_columns", node_columns, of_nodes, "node type")
    return chosen | chosen_names("edge_columns", edge_columns, of_edges, "edge type")


class BatchMaker:
    """Made at the start of each epoch, from the view as it is then."""

    def __init__(
        self,
        data: RemoteData,
        chosen: Chosen,
        aggregated: Aggregated,
        edge_ids: bool,
        sampling: Sampling,
        selection: Selection,
        format: Format,
        device: Any,
        is_for_blocks: bool,
        pins: bool,
    ) -> None:
        tensors = {each: _tensors(each, edge_ids, sampling, aggregated) for each in data._types}
        for owner, own in tensors.items():
            own.update(selection.edge_tensors if owner.is_edge_type else selection.node_tensors)
        delivery = partial(Delivery, format=format, device=device, as_pyg=not is_for_blocks)
        self.parts = {
            key: _Part(store, chosen, own, sampling, delivery(store), is_for_blocks, pins)
            for key, (store, own) in _by_store(data, tensors, sampling).items()
        }
        self.delivered = [each for part in self.parts.values() for each in part.delivered()]
        self._frames = {key: part.frame for key, part in self.parts.items() if part.frame}
        self._columns = [each.column for each in self.delivered]
        self._columns += [column for each in self._frames.values() for column in each.ragged]
        assigned = (each.value for part in self.parts.values() for each in part.local.values())
        # A list or a dict may be filled later, and then has other rows.
        self.has_containers = any(isinstance(each, list | dict) for each in assigned)
        self._edge_ids, self._aggregated = edge_ids, aggregated
        # The tensors of a reply that are delivered as they travel.
        self.undequantized: set[Key] = set()

    def keep_quantized(self, columns: Collection[Column]) -> None:
        """These columns and their aggregates are not to be dequantized."""
        for part in self.parts.values():
            part.keep_quantized(columns, self._aggregated)
            self.undequantized.update(part.undequantized.values())

    def staged(self) -> dict[Key, Any]:
        """Where each tensor of a reply is finished. None is this process's own memory."""
        devices = {key: each for part in self.parts.values() for key, each in part.structure()}
        return devices | {_key(each.column): each.device for each in self.delivered}

    def used(self) -> list[Column]:
        """Those that are delivered or aggregated."""
        return [*self._columns, *self._aggregated.columns.values()]

    def request(self, held: Collection[Column] = ()) -> messages.SampleRequest:
        """The fields of a sample request that say what to send. `held` are cached whole."""
        unsent = set(held)
        sent = [column for column in self._columns if column not in unsent]
        owners = (each.owner for part in self.parts.values() for each in part.local.values())
        return self._aggregated.request() | {
            "node_columns": {"names": [c.path for c in sent if c.kind == "node_column"]},
            "edge_columns": {"names": [c.path for c in sent if c.kind == "edge_column"]},
            "edge_ids": self._edge_ids or any(owner and owner.is_edge_type for owner in owners),
        }

    def convert(self, reply: Reply) -> Attributes:
        attributes = {}
        for key, part in self.parts.items():
            values = attributes[key] = part.convert(reply, self._aggregated)
            self._aggregated.mark(values)
            if part.local:
                part.join(reply, values)
        return attributes

    def finish(self, attributes: Attributes) -> None:
        """It follows whatever works on a batch's tensors one by one."""
        for key, frame in self._frames.items():
            frame.finish(attributes[key])


class _Part:
    """Makes the attributes of a batch that stem from one storage of the view."""

    def __init__(
        self,
        store: Storage,
        chosen: Chosen,
        tensors: _Tensors,
        sampling: Sampling,
        delivery: Delivery,
        is_for_blocks: bool,
        pins: bool,
    ) -> None:
        self.owners, self._tensors = tuple(tensors), tensors
        # By attribute, its tensors that are delivered as they travel.
        self.undequantized: dict[str, Key] = {}
        # As in PyG, a column takes the place of `n_id` or `e_id`, but not of what was drawn.
        drawn = {name for each in self._tensors.values() for name in each} - {"n_id", "e_id"}
        values = {
            name: value
            for name, value in store._values.items()
            if name not in drawn
            and (
                value.owner is None or (value.owner in tensors and name in chosen[value.owner.key])
            )
        }
        self.remote = {name: each for name, each in values.items() if isinstance(each, Column)}
        self.local = {name: each for name, each in values.items() if isinstance(each, Local)}
        frame = store._frame if TF in values else None
        self.frame = frame and FrameMaker(frame, delivery, pins)
        # A column under two names is copied, so that an edit of one does not show in the other.
        first_names = {column: name for name, column in reversed(self.remote.items())}
        self._columns = {
            name: (_key(column), column.dtype, first_names[column] != name)
            for name, column in self.remote.items()
        }
        if is_for_blocks:
            # A block is cut out of the batch by rows.
            self.local = {name: v for name, v in self.local.items() if v.owner and not v.axis}
        self.delivery, self._has_hops = delivery, sampling.has_hops
        # PyG counts the nodes by `x`, and a graph without it has `num_nodes` instead.
        self._states_num_nodes = delivery.format != "pyg" or "x" not in values

    def keep_quantized(self, columns: Collection[Column], aggregated: Aggregated) -> None:
        if self.frame and any(each in columns for each in self.frame.dense):
            raise ArgumentError(
                "dequantize=False delivers codes, and a frame holds its embeddings as floats; "
                "leave it out, or quantize only other columns than 'tf'"
            )
        kept = {name: _key(each) for name, each in self.remote.items() if each in columns}
        for owner, tensors in self._tensors.items():
            if aggregated.columns.get(owner) in columns:
                kept[X_AGG] = (owner.name, tensors[X_AGG])
        added = {name + suffix for name in kept for suffix in (SCALE, LEVELS)}
        if taken := added & {*self.remote, *self.local}:
            raise ArgumentError(
                f"dequantize=False adds {min(taken)!r}, and the graph has a column of that name; "
                "leave it out with node_columns or edge_columns"
            )
        self.undequantized = kept

    def rows(self) -> dict[str, tuple[TypeKey, int]]:
        """For each attribute with a row for each node or edge: of which type, and on which axis.

        `fixed_shapes` pads those that a batch has, and leaves all others as they are.
        """
        rows: dict[str, tuple[TypeKey, int]] = {
            name: (owner.key[2] if name == X_AGG else owner.key, 0)
            for owner, tensors in self._tensors.items()
            for name in tensors
        }
        rows |= {name: (column.owner.key, 0) for name, column in self.remote.items()}
        if self.frame:
            rows |= dict.fromkeys(self.frame.names, (self.frame.frame.owner.key, 0))
        rows |= {name + SCALE: rows[name] for name in self.undequantized}
        return rows | {name: (v.owner.key, v.axis) for name, v in self.local.items() if v.owner}

    def structure(self) -> list[tuple[Key, Any]]:
        """Its tensors that are no columns, and where each is finished."""
        return [
            ((owner.name, tensor), self.delivery.staging_device(name))
            for owner, tensors in self._tensors.items()
            for name, tensor in tensors.items()
        ]

    def delivered(self) -> list[Delivered]:
        names: dict[Column, list[str]] = {}
        for name, column in self.remote.items():
            names.setdefault(column, []).append(name)
        names |= {column: [TF] for column in (self.frame.dense if self.frame else ())}
        return [self._delivered(column, own) for column, own in names.items()]

    def _delivered(self, column: Column, names: list[str]) -> Delivered:
        """After `data.x = data.feat` it is known as `x`, and is kept if `to` named either."""
        named = [name for name in names if name in self.delivery.named]
        leading = "x" if "x" in (named or names) else (named or names)[0]
        device = self.delivery.staging_device(leading)
        return Delivered(column, "x" in names, device, bool(named))

    def convert(self, reply: Reply, aggregated: Aggregated) -> dict[str, Any]:
        values: dict[str, Any] = {}
        received = self.delivery.received
        for owner, tensors in self._tensors.items():
            for name, tensor in tensors.items():
                if name not in self.undequantized:
                    values[name] = received(name, reply, (owner.name, tensor))
            if self._has_hops:
                counts = "num_sampled_edges" if owner.is_edge_type else "num_sampled_nodes"
                values[counts] = aggregated.with_last_hop(reply.core.counts_by_hop(owner.name))
            if self._states_num_nodes and not owner.is_edge_type:
                values["num_nodes"] = len(reply.arrays[owner.name, "n_id"])
        for name, (key, dtype, is_repeated) in self._columns.items():
            if name not in self.undequantized:
                values[name] = received(name, reply, key, dtype, is_repeated)
        for name, key in self.undequantized.items():
            field, is_repeated = reply.fields[key], name != X_AGG and self._columns[name][2]
            for suffix, own in (("", key), (SCALE, field.scales), (LEVELS, field.levels)):
                if own:
                    dtype = "" if suffix else field.dtype
                    values[name + suffix] = received(name, reply, own, dtype, is_repeated)
        if self.frame:
            self.frame.convert(reply, values)
        return values

    def join(self, reply: Reply, values: dict[str, Any]) -> None:
        """Adds the values that the script has assigned."""
        for name, local in self.local.items():
            if owner := local.owner:
                key = (owner.name, "e_id" if owner.is_edge_type else "n_id")
                ids = (reply.arrays[key], reply.on_device.get(key))
                values[name] = self.delivery.joined(name, local.value, *ids, local.axis)
            else:
                values.setdefault(name, self.delivery.moved(name, local.value))


def _by_store(
    data: RemoteData, tensors: _Tensors, sampling: Sampling
) -> dict[TypeKey | None, tuple[Storage, _Tensors]]:
    """For each part of a batch: the storage that has its columns, and its types' tensors."""
    found: dict[TypeKey | None, tuple[Storage, _Tensors]] = {}
    for store in data.stores:
        owners = (e for e in store._owners if sampling.has_stored_edges or not e.is_edge_type)
        if (own := {each: tensors[each] for each in owners}) or store is data:
            found[store._key] = store, own
    ranked = ranked_tensors(data, sampling.has_stored_edges) if sampling.is_ranked else {}
    if data._graph.is_plain:
        found[data._key][1].update(ranked)
    elif ranked:
        no_columns = Storage(data._graph, data._format)
        no_columns._devices.update(data._devices)
        found |= {owner.key: (no_columns, {owner: own}) for owner, own in ranked.items()}
    return found


def _key(column: Column) -> Key:
    return column.owner.name, column.name


def _tensors(
    owner: GraphType, edge_ids: bool, sampling: Sampling, aggregated: Aggregated
) -> dict[str, str]:
    """By attribute, a type's tensors in a reply that follow from the draws and are no columns."""
    if not owner.is_edge_type:
        return {"n_id": "n_id"} | ({"batch": "sampled/batch"} if sampling.disjoint else {})
    tensors = {"edge_index": "edge_index"} | ({"e_id": "e_id"} if edge_ids else {})
    if sampling.method == "labor" and sampling.has_hops:
        tensors["labor_weight"] = "sampled/weight"
    if sampling.seed_edges:
        tensors["seed_edge_index"] = "sampled/seed_edges"
    if column := aggregated.columns.get(owner):
        tensors[X_AGG] = f"aggregate/{column.name}"
    return tensors
