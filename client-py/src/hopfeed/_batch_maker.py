"""Decides what a batch holds, and makes it from a reply."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._batch import Attributes, assemble
from ._data import RemoteData
from ._errors import ArgumentError, NotFoundError
from ._formats import Format, checked_device, from_numpy, is_tensor, to_numpy
from ._graph import Column, GraphType
from ._reply import Reply
from ._storage import Local, Storage
from ._type_keys import TypeKey, by_type

# Names for every type that has them, names by type, or None for all.
ColumnChoice = Sequence[str] | Mapping[Any, Sequence[str]] | None


def _chosen(
    argument: str, choice: ColumnChoice, known: dict[TypeKey, list[str]], what: str
) -> dict[TypeKey, Collection[str]]:
    if choice is None:
        return dict(known)
    if not isinstance(choice, Mapping):
        of_any_type = list(dict.fromkeys(name for names in known.values() for name in names))
        return dict.fromkeys(known, _checked(argument, choice, of_any_type))
    given = by_type(argument, choice, known, what)
    return {key: _checked(f"{argument}[{key!r}]", given.get(key, ()), known[key]) for key in known}


def _checked(argument: str, names: Any, known: list[str]) -> Collection[str]:
    if isinstance(names, str) or not isinstance(names, Collection):
        example = f": write [{names!r}]" if isinstance(names, str) else ""
        raise ArgumentError(f"{argument} is a list of names{example}")
    if unknown := [name for name in names if name not in known]:
        raise NotFoundError(f"{argument} has the unknown {unknown}; choose from {known}")
    return names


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


class BatchMaker:
    """Made at the start of each epoch, from the view as it is then."""

    def __init__(
        self,
        data: RemoteData,
        seed_type: str,
        node_columns: ColumnChoice,
        edge_columns: ColumnChoice,
        edge_ids: bool,
        format: Format,
        device: Any,
    ) -> None:
        if seed_type not in data.node_types:
            raise NotFoundError(f"input_nodes are of {seed_type!r}, which has been deleted")
        of_nodes, of_edges = (_columns_by_type(data.stores, each) for each in (False, True))
        chosen = _chosen("node_columns", node_columns, of_nodes, "node type")
        chosen |= _chosen("edge_columns", edge_columns, of_edges, "edge type")
        self._parts = {
            store._key: _Part(store, chosen, seed_type, edge_ids, format, device)
            for store in data.stores
        }
        self._columns = [column for part in self._parts.values() for column in part.remote.values()]
        self._edge_ids, self._format = edge_ids, format

    def paths(self) -> list[str]:
        return [column.path for column in self._columns]

    def request(self) -> dict[str, Any]:
        """The fields of a sample request that say what to send."""
        owners = (each.owner for part in self._parts.values() for each in part.local.values())
        return {
            "node_columns": {"names": [c.path for c in self._columns if c.kind == "node_column"]},
            "edge_columns": {"names": [c.path for c in self._columns if c.kind == "edge_column"]},
            "edge_ids": self._edge_ids or any(owner and owner.is_edge_type for owner in owners),
        }

    def convert(self, reply: Reply, input_id: NDArray[np.int64] | None) -> Attributes:
        """The attributes that come from the server. This runs ahead of the trainer."""
        return {key: part.convert(reply, input_id) for key, part in self._parts.items()}

    def finish(self, reply: Reply, attributes: Attributes) -> Any:
        """Joins assigned values. That waits for the trainer, which may be changing them."""
        for key, part in self._parts.items():
            part.join(reply, attributes[key])
        return assemble(attributes, self._format)


class _Part:
    """Makes the attributes of a batch that stem from one storage of the view."""

    def __init__(
        self,
        store: Storage,
        chosen: dict[TypeKey, Collection[str]],
        seed_type: str,
        edge_ids: bool,
        format: Format,
        device: Any,
    ) -> None:
        values = {
            name: value
            for name, value in store._values.items()
            if value.owner is None or name in chosen[value.owner.key]
        }
        self.remote = {name: each for name, each in values.items() if isinstance(each, Column)}
        self.local = {name: each for name, each in values.items() if isinstance(each, Local)}
        self._owners, self._seed_type, self._format = store._owners, seed_type, format
        self._edge_tensors = ("edge_index", "e_id") if edge_ids else ("edge_index",)
        # PyG counts the nodes by `x`, and a graph without it has `num_nodes` instead.
        self._states_num_nodes = format != "pyg" or "x" not in values
        devices = dict(store._devices) if device is None else {None: device}
        self._devices = {name: checked_device(each, format) for name, each in devices.items()}

    def convert(self, reply: Reply, input_id: NDArray[np.int64] | None) -> dict[str, Any]:
        values: dict[str, Any] = {}
        used = set()
        for name, column in self.remote.items():
            array = reply.arrays[column.owner.name, column.name]
            # A column under two names must not make an edit of one show in the other.
            array = array.copy() if column in used else array
            values[name] = self._converted(name, array, column.dtype)
            used.add(column)
        for owner in self._owners:
            if owner.is_edge_type:
                structure = self._edge_structure(owner, reply)
            else:
                structure = self._node_structure(owner, reply, input_id)
            values = structure | values
        return values

    def _edge_structure(self, edges: GraphType, reply: Reply) -> dict[str, Any]:
        values = {
            name: self._converted(name, reply.arrays[edges.name, name], "int64")
            for name in self._edge_tensors
        }
        values["num_sampled_edges"] = reply.header["num_sampled_edges"][edges.name].get("hops", [])
        return values

    def _node_structure(
        self, nodes: GraphType, reply: Reply, input_id: NDArray[np.int64] | None
    ) -> dict[str, Any]:
        n_id = reply.arrays[nodes.name, "n_id"]
        counts = reply.header["num_sampled_nodes"][nodes.name]["hops"]
        values = {"n_id": self._converted("n_id", n_id, "int64"), "num_sampled_nodes": counts}
        if nodes.name == self._seed_type:
            input_id = n_id[: counts[0]].copy() if input_id is None else input_id
            values["input_id"] = self._converted("input_id", input_id, "int64")
            values["batch_size"] = counts[0]
        if self._states_num_nodes:
            values["num_nodes"] = len(n_id)
        return values

    def join(self, reply: Reply, values: dict[str, Any]) -> None:
        for name, local in self.local.items():
            if owner := local.owner:
                ids = reply.arrays[owner.name, "e_id" if owner.is_edge_type else "n_id"]
                values[name] = self._joined(name, local.value, ids)
            else:
                values.setdefault(name, self._moved(name, local.value))

    def _device(self, name: str) -> Any:
        return self._devices.get(name, self._devices.get(None))

    def _converted(self, name: str, array: NDArray[Any], dtype: str) -> Any:
        return from_numpy(array, dtype, self._format, self._device(name))

    def _moved(self, name: str, value: Any) -> Any:
        device = self._device(name)
        return value.to(device) if is_tensor(value) and device is not None else value

    def _joined(self, name: str, value: Any, ids: NDArray[np.int64]) -> Any:
        if isinstance(value, list | tuple):
            return [value[each] for each in ids.tolist()]
        if is_tensor(value) and self._format != "numpy":
            rows = value.index_select(0, from_numpy(ids, "int64", "torch", value.device))
            return self._moved(name, rows)
        array = to_numpy(value)[ids]
        return self._converted(name, array, "") if array.dtype.kind in "biuf" else array
