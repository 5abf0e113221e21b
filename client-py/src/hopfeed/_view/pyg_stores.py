"""PyG's `FeatureStore` and `GraphStore` over a view. Importing this module imports PyG."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch_geometric.data as pyg

from .._base.errors import ArgumentError, LimitError, NotFoundError
from .._base.formats import is_tensor, to_numpy
from .._base.type_keys import find_type, matching_types
from .data import RemoteData, checked_view
from .frame import TF
from .graph import Column, GraphType
from .lazy import check_range
from .lazy_tensor import LazyTensor
from .storage import Local, Storage, refuse_change

# PyG learns of node types from their attributes, so a type without columns lists its numbers.
_NUMBERS = "n_id"
_BYTES_PER_EDGE = 16


class _TensorAttr(pyg.TensorAttr):  # type: ignore[misc]
    def is_set(self, key: str) -> bool:
        # PyG compares with `!=`, which a numpy index answers element by element.
        return isinstance(getattr(self, key), np.ndarray) or bool(super().is_set(key))


@dataclass
class _PlainTensorAttr(_TensorAttr):
    group_name: Any = None


class _PlainEdgeAttr(pyg.EdgeAttr):  # type: ignore[misc]
    def __init__(self, edge_type: Any = None, *others: Any, **named: Any) -> None:
        super().__init__(edge_type, *others, **named)


def _is_numeric(value: Any) -> bool:
    return is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _refuse_frame(storage: Storage) -> None:
    if storage._frame:
        raise ArgumentError(
            "a FeatureStore holds tensors, and the graph has the frame 'tf'; use hopfeed's "
            "loaders, which deliver it, or hide it with `del data[TYPE].tf`"
        )


def _is_row_list(index: Any) -> bool:
    return not (index is None or isinstance(index, slice) or to_numpy(index).dtype == bool)


def _is_every_row(index: Any, count: int) -> bool:
    if index is None or isinstance(index, slice):
        return range(count)[index or slice(None)] == range(count)
    rows = to_numpy(index)
    return rows.shape == (count,) and _is_row_list(rows) and bool((rows == np.arange(count)).all())


class FeatureStore(pyg.FeatureStore):  # type: ignore[misc]
    """The columns of `data`, fetched by row. A plain graph's group is None.

    Only node columns are listed, because PyG's loaders index all that is listed by node. Edge
    columns can be asked for by name. Putting and removing change the view, never the store.
    """

    def __init__(self, data: RemoteData) -> None:
        self.data = data = checked_view(data)
        super().__init__(_PlainTensorAttr if data._graph.is_plain else _TensorAttr)

    def _shared_view(self, *others: Any) -> RemoteData:
        """What a hopfeed loader samples when it is given `(self, *others)` as its data."""
        if [isinstance(each, GraphStore) and each.data is self.data for each in others] != [True]:
            raise ArgumentError(
                "data is a pair of stores that are not over one view; pass "
                "(hopfeed.FeatureStore(data), hopfeed.GraphStore(data)), or data itself"
            )
        return self.data

    def _group(self, name: Any) -> tuple[Storage, tuple[GraphType, ...]]:
        """Where a group's columns are, and the types that they may belong to."""
        data = self.data
        if name is None and data._graph.is_plain:
            return data, data._owners
        key = find_type(name, [each.key for each in data._types], "group")
        return data if data._graph.is_plain else data[key], (data._graph.types[key],)

    def _columns(self, group: Any) -> dict[str, Column | Local]:
        storage, owners = self._group(group)
        return {
            name: each
            for name, each in storage._values.items()
            if each.owner in owners and name != "edge_index"
            if isinstance(each, Column) or (isinstance(each, Local) and _is_numeric(each.value))
        }

    def _find(self, attr: Any) -> tuple[torch.Tensor, GraphType]:
        """The whole column, of which nothing has been fetched, and its type."""
        storage, owners = self._group(attr.group_name)
        name, columns = attr.attr_name, self._columns(attr.group_name)
        if name == TF:
            _refuse_frame(storage)
        found = columns.get(name)
        if isinstance(found, Column):
            device = storage._device_of(name)
            return LazyTensor(found, device), found.owner
        if found and found.owner:
            return torch.as_tensor(found.value), found.owner
        if name == _NUMBERS and not owners[0].is_edge_type:
            return torch.arange(owners[0].count), owners[0]
        raise NotFoundError(
            f"the group {attr.group_name!r} has no column {name!r}; choose from {list(columns)}"
        )

    def get_all_tensor_attrs(self) -> list[Any]:
        attrs = []
        for node_type in self.data.node_types:
            group = None if self.data._graph.is_plain else node_type
            _refuse_frame(self._group(node_type)[0])
            attrs += [
                pyg.TensorAttr(group, name) for name in self._columns(node_type) or [_NUMBERS]
            ]
        return attrs

    def _get_tensor(self, attr: Any) -> torch.Tensor:
        column, _ = self._find(attr)
        if _is_row_list(attr.index):
            rows = to_numpy(attr.index).reshape(-1)
            check_range(f"rows of {attr.attr_name!r}", rows, -len(column), len(column))
        return column[slice(None) if attr.index is None else attr.index]

    def _get_tensor_size(self, attr: Any) -> tuple[int, ...] | None:
        try:
            column, _ = self._find(attr)
        except NotFoundError:
            return None
        if attr.index is None:
            return tuple(column.shape)
        index = attr.index if isinstance(attr.index, slice) else to_numpy(attr.index)
        # Rows of no width take no memory, and are counted as any others.
        return (*np.empty((len(column), 0))[index].shape[:-1], *column.shape[1:])

    def _put_tensor(self, tensor: Any, attr: Any) -> bool:
        storage, owners = self._group(attr.group_name)
        name, rows = attr.attr_name, next(iter(tensor.shape), None)
        if any(rows == each.count and _is_every_row(attr.index, rows) for each in owners):
            storage[name] = tensor
            return True
        if attr.index is None or not isinstance(self._columns(attr.group_name).get(name), Local):
            counts = " or ".join(str(each.count) for each in owners)
            raise ArgumentError(
                f"{name!r} needs {counts} rows and index=None; some rows alone can be put only "
                "into a column that was first put whole, since the server's never change"
            )
        column, _ = self._find(attr)
        column[attr.index] = torch.as_tensor(tensor).to(column)
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        # PyG removes the column first, which would lose the rows that are not being updated.
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _remove_tensor(self, attr: Any) -> bool:
        try:
            if attr.attr_name not in self._columns(attr.group_name):
                return False
        except NotFoundError:
            return False
        del self._group(attr.group_name)[0][attr.attr_name]
        return True

    def __repr__(self) -> str:
        return f"FeatureStore({self.data})"


class GraphStore(pyg.GraphStore):  # type: ignore[misc]
    """The edges of `data` in any layout, up to the connection's `fetch_limit`.

    A plain graph's edge type is None. COO is in the order of ``data.edge_index``.
    """

    def __init__(self, data: RemoteData) -> None:
        self.data = data = checked_view(data)
        super().__init__(_PlainEdgeAttr if data._graph.is_plain else None)

    def _find(self, edge_type: Any) -> GraphType | None:
        graph, known = self.data._graph, self.data.edge_types
        if edge_type is None and graph.is_plain:
            return graph.types[known[0]]
        if not matching_types(edge_type, known):
            return None
        return graph.types[find_type(edge_type, known, "edge type")]

    def _coo_attr(self, edges: GraphType) -> Any:
        graph = self.data._graph
        size = tuple(graph.types[end].count for end in edges.key[::2])
        return pyg.EdgeAttr(None if graph.is_plain else edges.key, "coo", size=size)

    def get_all_edge_attrs(self) -> list[Any]:
        return [self._coo_attr(each) for each in self.data._types if each.is_edge_type]

    def _check_size(self, types: list[GraphType]) -> None:
        size = _BYTES_PER_EDGE * sum(each.count for each in types)
        if size > (limit := self.data._graph.fetch_limit):
            raise LimitError(
                f"the edges are {size:,} bytes, over the fetch_limit of {limit:,}; sample them on "
                "the server with hopfeed.NeighborLoader or hopfeed.LinkNeighborLoader, or connect "
                "with a higher limit"
            )

    def _get_edge_index(self, edge_attr: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        edges = self._find(edge_attr.edge_type)
        if edges is None:
            return None
        self._check_size([edges])
        if edge_attr.layout != pyg.EdgeLayout.COO:
            row, col, _ = self._edge_to_layout(self._coo_attr(edges), edge_attr.layout)
            return row, col
        ends = torch.from_numpy(edges.columns["edge_index"].whole())
        if edge_attr.is_sorted:
            ends = ends[:, ends[1].argsort(stable=True)]
        return ends[0], ends[1]

    def _edges_to_layout(self, layout: Any, edge_types: Any = None, store: bool = False) -> Any:
        wanted = map(self._find, self.data.edge_types if edge_types is None else edge_types)
        self._check_size([each for each in wanted if each])
        # `store` asks that the layout can be had from `get_edge_index`, as every layout can.
        return super()._edges_to_layout(layout, edge_types, False)

    def _put_edge_index(self, edge_index: Any, edge_attr: Any) -> bool:
        refuse_change("edge_index")

    def _remove_edge_index(self, edge_attr: Any) -> bool:
        edges = self._find(edge_attr.edge_type)
        if edges:
            del self.data[edges.key]
        return edges is not None

    def __repr__(self) -> str:
        return f"GraphStore({self.data})"
