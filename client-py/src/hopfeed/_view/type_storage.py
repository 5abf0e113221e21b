"""What a view knows about one node type, and about one edge type."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, NotFoundError
from .._base.formats import from_numpy, to_numpy
from .._base.original_ids import id_texts
from .._base.type_keys import TypeKey
from . import structure
from .frame_stats import col_stats
from .graph import Column, GraphType
from .lazy import check_range
from .storage import Local, Storage


class Splits(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if name == "val":
            return self["valid"]
        raise NotFoundError(f"there is no split {name!r}; choose from {list(self)}")


def look_up(nodes: GraphType, ids: Any, default: int | None = None) -> NDArray[np.int64]:
    fields = {} if default is None else {"unknown": whole_number("default", default, -(2**63), 63)}
    texts, shape = id_texts(ids, may_be_unknown=default is not None)
    numbers = nodes.translate("lookup", "original_ids", texts, "numbers", **fields)
    return np.array(list(map(int, numbers)), np.int64).reshape(shape)


class _UnlessColumn:
    """A method whose name PyG leaves free, so that a script may have a column called so."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    def __get__(self, store: Storage | None, kind: type | None = None) -> Any:
        if store is None:
            return self._method
        return store.get(self._method.__name__, MethodType(self._method, store))


class NodeStorage(Storage):
    @property
    def _nodes(self) -> GraphType:
        return self._owners[0]

    @property
    def num_nodes(self) -> int:
        return self._nodes.count

    @property
    def num_node_features(self) -> int:
        return self._width("x" if "x" in self._values else "tf")

    @property
    def num_features(self) -> int:
        return self.num_node_features

    @property
    def num_classes(self) -> int:
        """The largest label in `y` plus one, or the width of `y` where it has several columns."""
        if "num_classes" in self:
            return int(self["num_classes"])
        labels = self._values.get("y")
        if labels is None or self._width("y") > 1:
            return self._width("y")
        if isinstance(labels, Local):
            return int(np.nanmax(to_numpy(labels.value))) + 1
        if not isinstance(labels, Column) or labels.num_classes is None:
            raise ArgumentError("y holds fractions, not classes, so there is no num_classes")
        return labels.num_classes

    @property
    def col_stats(self) -> dict[str, dict[Any, Any]]:
        """PyTorch Frame's statistics for each feature of the stored `tf`."""
        if "col_stats" in self._values:
            return self["col_stats"]  # type: ignore[no-any-return]
        return col_stats(self._frame, self._format) if self._frame else {}

    def class_names(self, column: str = "y") -> list[str]:
        """What each value of a column stands for, where the build numbered its labels."""
        labels = self._values.get(column)
        if not isinstance(labels, Column) or labels.class_names is None:
            raise ArgumentError(f"{column!r} is no column that was built from text labels")
        return list(labels.class_names)

    def get_idx_split(self) -> dict[str, Any]:
        """The node numbers of each ``NAME_mask``, under OGB's keys: train, valid and test."""
        splits = Splits()
        for name, value in self._values.items():
            key = name.removesuffix("_mask")
            key = "valid" if key == "val" else key
            if not name.endswith("_mask"):
                continue
            if isinstance(value, Column) and value.split:
                splits[key] = self._lazy(value.split, None)
            elif isinstance(value, Local) and value.owner is self._nodes:
                splits[key] = self._ids(np.flatnonzero(to_numpy(value.value)))
        return splits

    def lookup(self, ids: Any, default: int | None = None) -> Any:
        """The node numbers of ids as they were in the build's input.

        An id that no node has is an error, unless `default` is a number for it, such as -1.
        """
        return self._ids(look_up(self._nodes, ids, default))

    def original_ids(self, n_id: Any) -> NDArray[Any]:
        """The input's ids of these nodes: int64, or Python objects for text and larger integers."""
        numbers = to_numpy(n_id)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise ArgumentError(f"original_ids takes node numbers, not {numbers.dtype}")
        listed = numbers.reshape(-1).tolist()
        ids = self._nodes.translate("original_ids", "numbers", listed, "original_ids")
        if not self._nodes.has_text_ids:
            ids = list(map(int, ids))
        fit = not self._nodes.has_text_ids and all(-(2**63) <= each < 2**63 for each in ids)
        return np.array(ids, np.int64 if fit else object).reshape(numbers.shape)

    def _ids(self, numbers: NDArray[Any]) -> Any:
        return from_numpy(numbers, "int64", self._format)


class EdgeStorage(Storage):
    # The attributes of each edge type of its view, since another's mask may hold out its edges.
    _siblings: dict[TypeKey, dict[str, Any]] = {}  # noqa: RUF012

    @property
    def _edges(self) -> GraphType:
        return self._owners[-1]

    @property
    def num_edges(self) -> int:
        return self._edges.count

    @property
    def num_edge_features(self) -> int:
        return self._width("edge_attr")

    @property
    def num_features(self) -> int:
        return self._width("edge_attr")

    def size(self, dim: int | None = None) -> int | tuple[int, int]:
        """The counts of the source type's nodes and of the target type's."""
        source, target = (self._graph.types[end].count for end in self._edges.key[::2])
        return (source, target) if dim is None else (source, target)[dim]

    def is_bipartite(self) -> bool:
        return structure.is_bipartite(self._edges)

    def is_undirected(self) -> bool:
        """As in PyG, an edge and its reverse must also agree in `edge_attr`."""
        values = self._values.get("edge_attr")
        if isinstance(values, Column | Local) and values.owner is self._edges:
            return structure.is_symmetric(self._edges, values)
        return structure.is_symmetric(self._edges)

    def is_directed(self) -> bool:
        return not self.is_undirected()

    def has_self_loops(self) -> bool:
        return structure.has_loops(self._edges)

    def has_isolated_nodes(self) -> bool:
        """As in PyG, loops do not count, and between two node types only the targets do."""
        return structure.has_isolated(self._graph.types[self._edges.key[2]], [self._edges])

    def is_sorted(self, sort_by_row: bool = True) -> bool:
        edges = structure.reversal(self._edges) if sort_by_row else self._edges
        return edges.inspect().is_sorted_by_target

    def is_coalesced(self) -> bool:
        return structure.reversal(self._edges).inspect().is_coalesced_by_target

    @_UnlessColumn
    def in_degrees(self, nodes: Any = None) -> Any:
        """The count of in-edges of all targets, or of those in a mask or a list of numbers."""
        return self._degrees(nodes, of_out_edges=False)

    @_UnlessColumn
    def out_degrees(self, nodes: Any = None) -> Any:
        """The count of out-edges of all sources, or of those in a mask or a list of numbers."""
        return self._degrees(nodes, of_out_edges=True)

    def _degrees(self, nodes: Any, of_out_edges: bool) -> Any:
        count = self._graph.types[self._edges.key[0 if of_out_edges else 2]].count
        numbers = None if nodes is None else _node_numbers(nodes, count)
        column = (structure.out_degrees if of_out_edges else structure.in_degrees)(self._edges)
        if numbers is None:
            found = column.whole()
        else:
            found = column.take(numbers.reshape(-1)).reshape(numbers.shape)
        return from_numpy(found, "int64", self._format, self._devices.get(None))


def _node_numbers(nodes: Any, count: int) -> NDArray[np.int64]:
    numbers = to_numpy(nodes)
    if numbers.dtype == bool and numbers.shape == (count,):
        return np.flatnonzero(numbers)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise ArgumentError(
            f"the nodes are {numbers.dtype} of shape {list(numbers.shape)}; give node numbers, or "
            f"a mask of all {count} nodes"
        )
    check_range("nodes", numbers.reshape(-1), 0, count)
    return numbers.astype(np.int64)
