"""The view of a served graph, and its form that stands in for a PyG `Data`."""

import copy
import numbers
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, ClassVar, Self

from .._base.errors import ArgumentError, GraphChangedError, NotFoundError, OutOfRangeError
from .._base.formats import Format
from .._base.type_keys import TypeKey, matching_types
from .._transport import messages
from . import structure
from .graph import Column, Graph, GraphType, out_edges_key
from .storage import Local, Storage
from .type_storage import EdgeStorage, NodeStorage

# PyG answers None for these, where any other missing attribute is an error.
_OPTIONAL = frozenset({"x", "y", "edge_attr", "edge_weight", "pos", "time", "batch", "face"})
# What PyG asks of a graph only where it needs all of it in memory.
_NEEDS_MEMORY = {
    "is_cuda": (
        "PyG's own loaders cannot sample from a view, which has no 'is_cuda'; use "
        "hopfeed.NeighborLoader or hopfeed.LinkNeighborLoader, with the same arguments"
    ),
    "_store": (
        "this part of PyG needs the whole graph in memory, and data is a view of a server's; use "
        "hopfeed's loaders and hopfeed.transforms, and run any other before hopfeed.build"
    ),
}
_NEEDS_MEMORY |= dict.fromkeys(
    ("__cat_dim__", "_to_canonical", "subgraph"), _NEEDS_MEMORY["_store"]
)


class _NotInMemoryError(ArgumentError, AttributeError):
    """`hasattr` survives it."""


class RemoteData(Storage, ABC):
    """A graph on a server. Its columns are lazy, and changes to the view stay in this process."""

    _pyg_class: ClassVar[str]

    @property
    @abstractmethod
    def stores(self) -> list[Storage]:
        """The view itself, then its types where it has several. PyG's transforms walk these."""

    @property
    def node_stores(self) -> list[NodeStorage]:
        return [store for store in self.stores if isinstance(store, NodeStorage)]

    @property
    def edge_stores(self) -> list[EdgeStorage]:
        return [store for store in self.stores if isinstance(store, EdgeStorage)]

    @property
    def _types(self) -> list[GraphType]:
        """Those that are not hidden, in the store's order."""
        return [owner for store in self.stores for owner in store._owners]

    def _store_of(self, owner: GraphType) -> Storage | None:
        """None if the type is hidden."""
        return next((store for store in self.stores if owner in store._owners), None)

    def _shown(self, owner: GraphType) -> Storage:
        """The storage of a type that a transform has made, perhaps in place of a hidden one."""
        return self

    def _on(self, graph: Graph) -> Self:
        """A copy of the view, for a graph that has only gained auxiliary types."""
        if (graph.version, graph.steps_of_view) != (self._graph.version, self._graph.steps_of_view):
            raise GraphChangedError(
                "the loader follows the out-edges of a view with another version or other "
                "transforms than its data now has; make a new loader from that view"
            )
        view = type(self)(graph, self._format)
        view._take_over(self, drop_stale=False)
        return view

    def _with_out_edges(
        self, edge_types: Iterable[TypeKey], by_weight: bool
    ) -> tuple[Self, dict[TypeKey, GraphType]]:
        """A copy of the view, and for each edge type the type whose in-edges are its out-edges.

        That is a hidden type with the same edge ids and stored columns. But a symmetric type stands
        for itself, unless `by_weight` says that an edge's own id or values matter.
        """
        keys: dict[TypeKey, TypeKey] = {}
        steps: list[messages.Transform] = []
        for key in dict.fromkeys(edge_types):
            edges = self._graph.types[key]
            may_stand_in = not by_weight and key[0] == key[2]
            if may_stand_in and (edges.is_undirected or edges.inspect().is_symmetric):
                keys[key] = key
                continue
            keys[key] = out_edges_key(key)
            steps.append({"edge_type": edges.name, "into": "/".join(keys[key]), "reverse": True})
        view = self._on(self._graph.transformed(steps))
        return view, {key: view._graph.types[found] for key, found in keys.items()}

    @property
    def node_types(self) -> list[str]:
        return [each.key for each in self._types if isinstance(each.key, str)]

    @property
    def edge_types(self) -> list[tuple[str, ...]]:
        return [each.key for each in self._types if isinstance(each.key, tuple)]

    @property  # type: ignore[misc]
    def __class__(self) -> type["RemoteData"]:
        """`isinstance` reads this, so PyG, once loaded, takes the view for one of its graphs."""
        if stood_for := getattr(sys.modules.get("torch_geometric.data"), self._pyg_class, None):
            stood_for.register(type(self))
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name in _NEEDS_MEMORY and not self._has(name):
            raise _NotInMemoryError(_NEEDS_MEMORY[name])
        return super().__getattr__(name)

    def metadata(self) -> tuple[list[str], list[tuple[str, ...]]]:
        return self.node_types, self.edge_types

    @property
    def num_nodes(self) -> int:
        return sum(each.count for each in self._types if not each.is_edge_type)

    @property
    def node_offsets(self) -> dict[Any, int]:
        """Where each type's nodes start among all. PyG's `to_networkx` reads it."""
        stores = self.node_stores
        starts = accumulate((store.num_nodes for store in stores), initial=0)
        return {store._key: start for store, start in zip(stores, starts, strict=False)}

    @property
    def num_edges(self) -> int:
        return sum(each.count for each in self._types if each.is_edge_type)

    def size(self, dim: int | None = None) -> int | tuple[int, int]:
        return (self.num_nodes, self.num_nodes) if dim is None else self.num_nodes

    def validate(self, raise_on_error: bool = True) -> bool:
        """The build has refused all that PyG looks for."""
        return True

    def is_sorted_by_time(self) -> bool:
        times = (store._values.get("time") for store in self.stores)
        return all(
            structure.is_ascending(each) for each in times if isinstance(each, Column | Local)
        )

    @property
    def processed_dir(self) -> Any:
        """None. Scripts pass their data set's as `save_dir`, and the server keeps its own work."""
        return self.get("processed_dir")

    def _as_only_graph(self, index: Any) -> Self:
        """`dataset[0]`. As in PyG, it applies a `transform` that was assigned to the data set."""
        if int(index) not in (0, -1):
            raise OutOfRangeError(f"there is no graph {int(index)}; a view is one graph, data[0]")
        if not callable(transform := self.get("transform")):
            return self
        view = copy.copy(self)
        del view["transform"]
        return transform(view)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.items())

    @property
    def uri(self) -> str:
        return self._graph.connection.uri

    @property
    def version(self) -> int:
        """The store's version that this view shows. Appends and compactions leave it as it is."""
        # A column of this name was there before stores had versions.
        return self.get("version", self._graph.version)  # type: ignore[no-any-return]

    def refresh(self, *, drop_stale: bool = False) -> Self:
        """Returns a view of the store's newest version. This view and its loaders stay on theirs.

        The new view hides and renames what this one does, and has its devices and assigned values.
        Assigned rows are an error if their type has changed, since they would no longer fit. With
        `drop_stale` they are left out, so a stored column that they replaced shows again.

        It repeats the view's transforms. A `RandomLinkSplit` of edges that have changed is an error
        too, since it would hold out other links. With `drop_stale` they are split anew.

        It waits up to `timeout` for a server that cannot serve the newest version yet, or cannot
        read its store, and then raises `UnavailableError`.

        Each rank of a job gets what is newest when it asks. So let all ranks make their loaders of
        the new view, even if its version is the same. They then check that they agree.
        """
        graph = self._graph.newest()
        try:
            if graph.is_plain != self._graph.is_plain:
                raise GraphChangedError(f"{graph.name!r} was built anew with other types; connect")
            view = type(self)(graph.changed_like(self._graph, drop_stale), self._format)
            view._take_over(self, drop_stale)
        except BaseException:
            graph.connection.close()
            raise
        return view

    def close(self) -> None:
        """Closes this view and its copies.

        The connection, and its own server or engine, end once no view from `refresh` needs them.
        """
        self._graph.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = (f"graph={self._graph.name!r}", f"version={self._graph.version}")
        parts = [*self._shapes(), *place, f"uri={self.uri!r}"]
        return f"RemoteData({', '.join(parts)})"


class PlainView(RemoteData, NodeStorage, EdgeStorage):
    """One node type and one edge type, with their columns side by side."""

    _pyg_class = "Data"

    def __init__(self, graph: Graph | None = None, format: Format = "pyg") -> None:
        if graph is None:
            # PyG's GraphSAINT samplers start each batch as an empty graph of their data's class.
            raise _NotInMemoryError(_NEEDS_MEMORY["_store"])
        shown = (each for each in graph.types.values() if not each.is_auxiliary)
        super().__init__(graph, format, *shown)

    @property
    def stores(self) -> list[Storage]:
        return [self]

    def _names_a_type(self, query: Any) -> bool:
        return query not in self and bool(matching_types(query, self._graph.types))

    def __call__(self, *names: str) -> Iterator[tuple[str, Any]]:
        """As in PyG: those of the named attributes that the graph has, with their names."""
        return iter(self.items(*names))

    def __getitem__(self, query: Any) -> Any:
        if is_position(query):
            return self._as_only_graph(query)
        if self._names_a_type(query):
            return self
        if query not in self:
            raise NotFoundError(f"there is no column or type {query!r}; choose from {self.keys()}")
        return super().__getitem__(query)

    def __delitem__(self, query: Any) -> None:
        if self._names_a_type(query):
            raise ArgumentError(f"{query!r} is the graph's only type of its kind, so it must stay")
        super().__delitem__(query)

    def _missing(self, name: str) -> Any:
        return None if name in _OPTIONAL else super()._missing(name)


def is_position(query: Any) -> bool:
    """Whether a view is indexed as the data set that it stands for."""
    return isinstance(query, numbers.Integral)


def checked_view(data: Any) -> RemoteData:
    """As in PyG, `data` may also be a feature store and a graph store. Or a `DGLGraph`."""
    if isinstance(data, tuple) and data and hasattr(data[0], "_shared_view"):
        data = data[0]._shared_view(*data[1:])
    data = getattr(data, "_wrapped_view", data)
    if isinstance(data, tuple) and data and isinstance(data[0], RemoteData):
        raise ArgumentError(
            f"data is a tuple of {len(data)} views, as RandomLinkSplit returns; pass one of them"
        )
    if not isinstance(data, RemoteData):
        raise ArgumentError(
            f"data is a {type(data).__name__}; write it to a store with hopfeed.build, and "
            "pass what hopfeed.open or hopfeed.connect returns"
        )
    return data
