"""`connect`, and the view of a served graph that stands in for a PyG `Data`."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from ._connection import Connection
from ._errors import ArgumentError, NotFoundError
from ._formats import Format, checked_device, choose_format, from_numpy, is_tensor, to_numpy
from ._graph import Column, Graph
from ._lazy import column_of, lazy

# PyG answers None for these, where any other missing attribute is an error.
_OPTIONAL = frozenset({"x", "y", "edge_attr", "edge_weight", "pos", "time", "batch", "face"})


@dataclass(frozen=True)
class Local:
    """A value that the script assigned, and the ids by which a batch takes its rows."""

    value: Any
    joined_by: Literal["n_id", "e_id"] | None


def joined_by(value: Column | Local) -> str | None:
    if isinstance(value, Local):
        return value.joined_by
    return {"node_column": "n_id", "edge_column": "e_id"}.get(value.kind)


class _Splits(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if name == "val":
            return self["valid"]
        raise NotFoundError(f"there is no split {name!r}; choose from {list(self)}")


def connect(
    uri: str | Sequence[str],
    graph: str | None = None,
    token: str | None = None,
    timeout: float = 60.0,
    *,
    format: Format | None = None,
    fetch_limit: int = 1 << 30,
) -> "RemoteData":
    """Connects to a server and returns a view of one of its graphs.

    Args:
        uri: ``grpc://HOST:PORT``.
        graph: Its name, where the server holds several.
        token: Not supported yet.
        timeout: Seconds without progress after which a call fails.
        format: What columns and batches are made of. By default the first that is installed of
            ``"pyg"``, ``"torch"`` and ``"numpy"``.
        fetch_limit: The most bytes that one use of a lazy column may download.
    """
    uris = list(uri) if isinstance(uri, list | tuple) else [uri]
    if len(uris) != 1:
        raise ArgumentError(f"give one URI, not {len(uris)}: replicas are not supported yet")
    if token is not None:
        raise ArgumentError("token is not supported yet: the server has no access control")
    if not timeout > 0:
        raise ArgumentError(f"timeout is a positive number of seconds, not {timeout!r}")
    format = choose_format(format)
    return RemoteData(Graph(Connection(str(uris[0]), timeout), graph, fetch_limit), format)


class RemoteData:
    """A graph on a server. Its columns are lazy, and changes to the view stay in this process."""

    _graph: Graph
    _format: Format
    _values: dict[str, Column | Local]
    # By attribute; under None, for all the others.
    _devices: dict[str | None, Any]

    def __init__(self, graph: Graph, format: Format) -> None:
        vars(self).update(_graph=graph, _format=format, _values=dict(graph.columns), _devices={})

    @property
    def uri(self) -> str:
        return self._graph.connection.uri

    @property
    def num_nodes(self) -> int:
        return self._graph.num_nodes

    @property
    def num_edges(self) -> int:
        return self._graph.num_edges

    @property
    def num_node_features(self) -> int:
        return self._width("x")

    @property
    def num_features(self) -> int:
        return self._width("x")

    @property
    def num_edge_features(self) -> int:
        return self._width("edge_attr")

    def _width(self, name: str) -> int:
        if name not in self:
            return 0
        shape = self[name].shape
        return int(shape[-1]) if len(shape) > 1 else 1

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
        if labels.num_classes is None:
            raise ArgumentError("y holds fractions, not classes, so there is no num_classes")
        return labels.num_classes

    def class_names(self, column: str = "y") -> list[str]:
        """What each value of a column stands for, where the build numbered its labels."""
        labels = self._values.get(column)
        if not isinstance(labels, Column) or labels.class_names is None:
            raise ArgumentError(f"{column!r} is no column that was built from text labels")
        return list(labels.class_names)

    @property
    def node_types(self) -> list[str]:
        return [self._graph.node_type]

    @property
    def edge_types(self) -> list[tuple[str, ...]]:
        return [tuple(self._graph.edge_type.split("/"))]

    def metadata(self) -> tuple[list[str], list[tuple[str, ...]]]:
        return self.node_types, self.edge_types

    def get_idx_split(self) -> dict[str, Any]:
        """The node numbers of each ``NAME_mask``, under OGB's keys: train, valid and test."""
        splits = _Splits()
        for name, value in self._values.items():
            key = name.removesuffix("_mask")
            key = "valid" if key == "val" else key
            if not name.endswith("_mask"):
                continue
            if isinstance(value, Column) and value.split:
                splits[key] = lazy(value.split, self._format, None)
            elif isinstance(value, Local) and value.joined_by == "n_id":
                splits[key] = self._ids(np.flatnonzero(to_numpy(value.value)))
        return splits

    def lookup(self, ids: Any) -> Any:
        """The node numbers of ids as they were in the build's input."""
        given = np.asarray(ids if isinstance(ids, list) else to_numpy(ids), dtype=object)
        texts = [str(each) for each in given.reshape(-1)]
        numbers = self._graph.translate("lookup", "original_ids", texts, "numbers")
        return self._ids(np.array(list(map(int, numbers)), np.int64).reshape(given.shape))

    def original_ids(self, n_id: Any) -> np.typing.NDArray[Any]:
        """The input's ids of these nodes: int64, or Python objects for text and larger integers."""
        numbers = to_numpy(n_id)
        if numbers.size and numbers.dtype.kind not in "iu":
            raise ArgumentError(f"original_ids takes node numbers, not {numbers.dtype}")
        listed = numbers.reshape(-1).tolist()
        ids = self._graph.translate("original_ids", "numbers", listed, "original_ids")
        if not self._graph.has_text_ids:
            ids = list(map(int, ids))
        fit = not self._graph.has_text_ids and all(-(2**63) <= each < 2**63 for each in ids)
        return np.array(ids, np.int64 if fit else object).reshape(numbers.shape)

    def _ids(self, numbers: np.typing.NDArray[Any]) -> Any:
        return from_numpy(numbers, "int64", self._format)

    def to(self, device: Any, *names: str, non_blocking: bool = False) -> Self:
        """Sets where batches are delivered: the named attributes, or all. Nothing is fetched."""
        device = checked_device(device, self._format)
        if not names:
            self._devices.clear()
        self._devices.update(dict.fromkeys(names or [None], device))
        for name, value in self._values.items():
            if isinstance(value, Local) and is_tensor(value.value) and name in (names or [name]):
                self._values[name] = Local(value.value.to(device), value.joined_by)
        return self

    def cpu(self, *names: str) -> Self:
        return self.to("cpu", *names)

    def cuda(self, device: Any = None, *names: str, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, *names)

    def keys(self) -> list[str]:
        return list(self._values)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def items(self, *names: str) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in names or self.keys() if name in self]

    def to_dict(self) -> dict[str, Any]:
        return dict(self.items())

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.items())

    def __len__(self) -> int:
        return len(self._values)

    def size(self, dim: int | None = None) -> int | tuple[int, int]:
        return (self.num_nodes, self.num_nodes) if dim is None else self.num_nodes

    def is_node_attr(self, name: str) -> bool:
        return joined_by(self._values[name]) == "n_id"

    def is_edge_attr(self, name: str) -> bool:
        return joined_by(self._values[name]) == "e_id"

    @property
    def stores(self) -> list[Self]:
        """What PyG's transforms walk through."""
        return [self]

    node_stores = edge_stores = stores

    def contiguous(self, *names: str) -> Self:
        """Does nothing, like `pin_memory` and `share_memory_`: the columns are on the server."""
        return self

    pin_memory = share_memory_ = contiguous

    def __getitem__(self, name: str | tuple[str, ...]) -> Any:
        if isinstance(name, str) and name in self:
            value = self._values[name]
            if isinstance(value, Local):
                return value.value
            return lazy(value, self._format, self._devices.get(name, self._devices.get(None)))
        if name in (*self.node_types, *self.edge_types):
            return self
        raise NotFoundError(f"there is no column or type {name!r}; choose from {self.keys()}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self:
            return self[name]
        if name in _OPTIONAL:
            return None
        raise AttributeError(
            f"the graph has no {name!r}; its columns are {self.keys()}, and work on the whole "
            "graph belongs in PyG, before hopfeed.build"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("num_nodes", "num_edges") and value == getattr(self, name):
            return
        column = column_of(value)
        if name == "edge_index" and column is self._values[name]:
            return
        if name in ("edge_index", "num_nodes", "num_edges"):
            raise ArgumentError(
                f"{name} is fixed by the store; make the change in PyG, and write a new store "
                "with hopfeed.build"
            )
        if value is None:
            self._values.pop(name, None)
        elif column and column.graph is self._graph and column.kind.endswith("_column"):
            self._values[name] = column
        else:
            value = value[:] if column else value
            self._values[name] = Local(value, self._joined_by(name, value))
            if stored := self._graph.columns.get(name):
                stored.forget()

    __setitem__ = __setattr__

    def _joined_by(self, name: str, value: Any) -> Literal["n_id", "e_id"] | None:
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        graph, rows = self._graph, next(iter(shape), None)
        is_of_nodes, is_of_edges = rows == graph.num_nodes, rows == graph.num_edge_ids
        if stored := graph.columns.get(name):
            is_of_nodes &= stored.kind == "node_column"
            is_of_edges &= stored.kind == "edge_column"
        could_be_nodes = is_of_nodes and "edge" not in name
        if graph.has_edge_gaps and rows == graph.num_edges and not could_be_nodes:
            raise ArgumentError(
                f"the build dropped or merged edges, so the rows of {name!r} cannot be told apart "
                "by e_id; store the column with `hopfeed add`, a row for each row of the input"
            )
        # With as many nodes as edges, PyG goes by the name.
        if is_of_edges and ("edge" in name or not is_of_nodes):
            return "e_id"
        if is_of_nodes:
            return "n_id"
        if rows == graph.num_edges != graph.num_edge_ids:
            raise ArgumentError(
                f"both directions of an edge share an id in this store, so {name!r} needs one row "
                f"for each of its {graph.num_edge_ids} ids: assign value[:{graph.num_edge_ids}]"
            )
        if stored:
            raise ArgumentError(f"{name!r} needs {stored.num_rows} rows, as in the store")
        return None

    def __delattr__(self, name: str) -> None:
        if name == "edge_index":
            raise ArgumentError("edge_index cannot be hidden; for no edges, pass num_neighbors=[]")
        self._values.pop(name, None)

    __delitem__ = __delattr__

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _values=dict(self._values), _devices=dict(self._devices))
        return other

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def close(self) -> None:
        """Closes the connection that this view and its copies share, and stops its own server."""
        self._graph.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shapes = [f"{name}={list(getattr(value, 'shape', ()))}" for name, value in self]
        return f"RemoteData({', '.join(shapes)}, graph={self._graph.name!r}, uri={self.uri!r})"
