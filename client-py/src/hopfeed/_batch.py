"""Decides what a batch holds, and makes it from a reply."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._data import Local, RemoteData, joined_by
from ._errors import ArgumentError, NotFoundError
from ._formats import Format, checked_device, from_numpy, is_tensor, to_numpy
from ._graph import Column
from ._reply import Reply


class Batch(SimpleNamespace):
    """A batch without PyG: the same attributes, as torch tensors or numpy arrays."""

    def keys(self) -> list[str]:
        return list(vars(self))

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        for name, value in vars(self).items():
            if is_tensor(value):
                setattr(self, name, value.to(device, non_blocking=non_blocking))
        return self


def _chosen(
    data: RemoteData, ids: str, names: Sequence[str] | None, argument: str
) -> dict[str, Column | Local]:
    known = {name: value for name, value in data._values.items() if joined_by(value) == ids}
    if names is None:
        return known
    if isinstance(names, str):
        raise ArgumentError(f"{argument} is a list of names: write [{names!r}]")
    if unknown := [name for name in names if name not in known]:
        raise NotFoundError(f"{argument} has the unknown {unknown}; choose from {list(known)}")
    return {name: known[name] for name in names}


class BatchMaker:
    """Made at the start of each epoch, from the view as it is then."""

    def __init__(
        self,
        data: RemoteData,
        node_columns: Sequence[str] | None,
        edge_columns: Sequence[str] | None,
        edge_ids: bool,
        format: Format,
        device: Any,
    ) -> None:
        chosen = _chosen(data, "n_id", node_columns, "node_columns")
        chosen |= _chosen(data, "e_id", edge_columns, "edge_columns")
        self._remote = {name: each for name, each in chosen.items() if isinstance(each, Column)}
        self._local = {
            name: each
            for name, each in data._values.items()
            if isinstance(each, Local) and (name in chosen or each.joined_by is None)
        }
        self._graph, self._edge_ids, self._format = data._graph, edge_ids, format
        devices = dict(data._devices) if device is None else {None: device}
        self._devices = {name: checked_device(each, format) for name, each in devices.items()}

    def paths(self) -> list[str]:
        return [column.path for column in self._remote.values()]

    def request(self) -> dict[str, Any]:
        """The fields of a sample request that say what to send."""
        columns = self._remote.values()
        joins_edges = any(local.joined_by == "e_id" for local in self._local.values())
        return {
            "node_columns": {"names": [c.path for c in columns if c.kind == "node_column"]},
            "edge_columns": {"names": [c.path for c in columns if c.kind == "edge_column"]},
            "edge_ids": self._edge_ids or joins_edges,
        }

    def convert(self, reply: Reply, input_id: NDArray[np.int64] | None) -> dict[str, Any]:
        """The attributes that come from the server. This runs ahead of the trainer."""
        arrays, header = reply.arrays, reply.header
        nodes = header["num_sampled_nodes"][self._graph.node_type]["hops"]
        edges = header["num_sampled_edges"][self._graph.edge_type].get("hops", [])
        ids = {"edge_index": arrays["edge_index"], "n_id": arrays["n_id"]}
        if self._edge_ids:
            ids["e_id"] = arrays["e_id"]
        ids["input_id"] = arrays["n_id"][: nodes[0]].copy() if input_id is None else input_id

        values = {name: self._converted(name, array, "int64") for name, array in ids.items()}
        used = set()
        for name, column in self._remote.items():
            # A column under two names must not make an edit of one show in the other.
            array = arrays[column.name].copy() if column in used else arrays[column.name]
            values[name] = self._converted(name, array, column.dtype)
            used.add(column)
        values.update(num_sampled_nodes=nodes, num_sampled_edges=edges, batch_size=nodes[0])
        # PyG counts the nodes by `x`, and a graph without it has `num_nodes` instead.
        if self._format != "pyg" or "x" not in values.keys() | self._local.keys():
            values["num_nodes"] = len(arrays["n_id"])
        return values

    def finish(self, reply: Reply, values: dict[str, Any]) -> Any:
        """Joins assigned values. That waits for the trainer, which may be changing them."""
        for name, local in self._local.items():
            if local.joined_by:
                values[name] = self._joined(name, local.value, reply.arrays[local.joined_by])
            else:
                values.setdefault(name, self._moved(name, local.value))
        if self._format != "pyg":
            return Batch(**values)
        from torch_geometric.data import Data

        return Data(**values)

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
