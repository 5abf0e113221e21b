"""The form of the view that stands in for a PyG `HeteroData`."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Self

from .._base.errors import ArgumentError, NotCollectedError, NotFoundError
from .._base.formats import Format
from .._base.type_keys import TypeKey, by_type, find_type, matching_types
from . import structure
from .data import RemoteData, is_position
from .frame import TF
from .graph import Graph, GraphType
from .storage import Storage, refuse_change
from .type_storage import EdgeStorage, NodeStorage, Splits


class HeteroView(RemoteData):
    """Any number of types, each with its own columns. Its own attributes go into batches whole."""

    _pyg_class = "HeteroData"
    _stores: dict[TypeKey, Storage]

    def __init__(self, graph: Graph, format: Format) -> None:
        super().__init__(graph, format)
        stores: dict[TypeKey, Storage] = {
            key: (EdgeStorage if each.is_edge_type else NodeStorage)(graph, format, each)
            for key, each in graph.types.items()
            if not each.is_auxiliary
        }
        self._hold(stores)

    def _hold(self, stores: dict[TypeKey, Storage]) -> None:
        vars(self)["_stores"] = stores
        # Storages that held each other would live on until the garbage collector runs.
        siblings = {key: store._values for key, store in stores.items() if isinstance(key, tuple)}
        for key in siblings:
            vars(stores[key])["_siblings"] = siblings

    @classmethod
    def _around(cls, given: dict[TypeKey, EdgeStorage]) -> Self:
        """A view of these edge types' graph, which sees what is assigned to any edge type."""
        first = next(iter(given.values()))
        view = cls(first._graph, first._format)
        for key, values in first._siblings.items():
            vars(view._shown(first._graph.types[key]))["_values"] = values
        view._stores.update(given)
        return view

    @property
    def stores(self) -> list[Storage]:
        return [self, *self._stores.values()]

    def _take_over(self, earlier: Self, drop_stale: bool) -> None:
        super()._take_over(earlier, drop_stale)
        for key in earlier._graph.types.keys() & self._graph.types.keys():
            if self._graph.types[key].is_auxiliary:
                continue
            if key not in earlier._stores:
                del self[key]
            elif key in self._stores:
                self._stores[key]._take_over(earlier._stores[key], drop_stale)

    def _shown(self, owner: GraphType) -> Storage:
        if owner.key not in self._stores:
            stores = self._stores | {owner.key: EdgeStorage(self._graph, self._format, owner)}
            self._hold({key: stores[key] for key in self._graph.types if key in stores})
        return self._stores[owner.key]

    def node_items(self) -> list[tuple[str, NodeStorage]]:
        return list(zip(self.node_types, self.node_stores, strict=True))

    def edge_items(self) -> list[tuple[tuple[str, ...], EdgeStorage]]:
        return list(zip(self.edge_types, self.edge_stores, strict=True))

    @property
    def num_node_features(self) -> dict[str, int]:
        return {key: store.num_node_features for key, store in self.node_items()}

    @property
    def num_features(self) -> dict[str, int]:
        return self.num_node_features

    @property
    def num_edge_features(self) -> dict[tuple[str, ...], int]:
        return {key: store.num_edge_features for key, store in self.edge_items()}

    @property
    def num_classes(self) -> int:
        """That of the one node type that has `y`."""
        if "num_classes" in self._values:
            return int(self["num_classes"])
        labelled = {key: store for key, store in self.node_items() if "y" in store}
        if len(labelled) > 1:
            raise ArgumentError(f"{list(labelled)} all have y; use data[TYPE].num_classes")
        return next((store.num_classes for store in labelled.values()), 0)

    @property
    def col_stats(self) -> dict[str, dict[str, dict[Any, Any]]]:
        """RelBench's `col_stats_dict`: by node type with a stored `tf`, and then by feature."""
        if "col_stats" in self._values:
            return self["col_stats"]  # type: ignore[no-any-return]
        return {key: store.col_stats for key, store in self.node_items() if store._frame}

    def is_undirected(self) -> bool:
        """As in PyG, an edge's reverse may be of any type, and columns do not count."""
        return structure.are_symmetric_together(store._edges for store in self.edge_stores)

    def is_directed(self) -> bool:
        return not self.is_undirected()

    def has_self_loops(self) -> bool:
        return any(store.has_self_loops() for store in self.edge_stores)

    def has_isolated_nodes(self) -> bool:
        """Whether a node has no edge of any type, other than loops."""
        types = [store._edges for store in self.edge_stores]
        return any(structure.has_isolated(store._nodes, types) for store in self.node_stores)

    def is_sorted(self, sort_by_row: bool = True) -> bool:
        return all(store.is_sorted(sort_by_row) for store in self.edge_stores)

    def is_coalesced(self) -> bool:
        return all(store.is_coalesced() for store in self.edge_stores)

    def validate(self, raise_on_error: bool = True) -> bool:
        """As in PyG, node types without any edge type are worth a warning."""
        ends = {end for key in self.edge_types for end in key[::2]}
        if unused := [key for key in self.node_types if key not in ends]:
            warnings.warn(
                f"the node types {unused} are isolated: no edge type has them", stacklevel=2
            )
        return super().validate(raise_on_error)

    def remove_columns(self, columns: Iterable[tuple[str, str]]) -> Self:
        """Leaves features out of `tf`, given as RelBench's (table, column) pairs."""
        frames = {key: store._frame for key, store in self.node_items() if store._frame}
        for pair in columns:
            if isinstance(pair, str) or len(pair) != 2:
                raise ArgumentError(f"remove_columns takes (type, feature) pairs, not {pair!r}")
            key = str(find_type(pair[0], frames, "type with a stored frame"))
            frames[key] = frames[key].without([pair[1]])
        for key, frame in frames.items():
            self._stores[key]._values[TF] = frame
        return self

    def get_idx_split(self) -> dict[str, Any]:
        """As OGB has it: by split, and then by node type."""
        splits = Splits()
        for key, store in self.node_items():
            for name, ids in store.get_idx_split().items():
                splits.setdefault(name, {})[key] = ids
        return splits

    def collect(self, name: str, allow_empty: bool = False) -> dict[TypeKey, Any]:
        """An attribute of each type that has it. ``data.x_dict`` is ``data.collect("x")``."""
        found = {
            key: store[name] if name in store else getattr(store, name)
            for key, store in self._stores.items()
            if name in store or isinstance(getattr(type(store), name, None), property)
        }
        if not found and not allow_empty:
            raise NotCollectedError(f"no type has {name!r}; the columns are {self.keys()}")
        return found

    def set_value_dict(self, name: str, values: Mapping[Any, Any] | None) -> Self:
        for key, value in by_type(f"{name}_dict", values or {}, self._stores, "type").items():
            self._stores[key][name] = value
        return self

    def to(self, device: Any, *names: str, non_blocking: bool = False) -> Self:
        for store in self._stores.values():
            store.to(device, *names)
        return super().to(device, *names)

    def keys(self) -> list[str]:
        return list(dict.fromkeys(name for store in self.stores for name in Storage.keys(store)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and any(store._has(name) for store in self.stores)

    def to_dict(self) -> dict[Any, Any]:
        types = {key: store.to_dict() for key, store in self._stores.items()}
        return {"_global_store": super().to_dict(), **types}

    def __getitem__(self, query: Any) -> Any:
        if is_position(query):
            return self._as_only_graph(query)
        if isinstance(query, str) and query in self._values:
            return super().__getitem__(query)
        try:
            return self._stores[find_type(query, self._stores, "type")]
        except NotFoundError as error:
            # PyG's `ToUndirected` ends here, when it asks for a reverse type.
            reverse = " or hopfeed.transforms.ToUndirected" if isinstance(query, tuple) else ""
            raise NotFoundError(
                f"{error}, or make a new type with hopfeed.build{reverse}"
            ) from None

    def _missing(self, name: str) -> Any:
        if name.endswith("_dict"):
            return self.collect(name.removesuffix("_dict"))
        for key, store in self._stores.items():
            if name in store or hasattr(type(store), name):
                raise AttributeError(f"{name!r} belongs to a type; write data[{key!r}].{name}")
        return super()._missing(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or name in self._graph.types:
            refuse_change(f"the type {name!r}")
        is_dict = name.endswith("_dict") and isinstance(value, Mapping)
        # Kept whole, as PyG would, it would take the place of every batch's own `x_dict`.
        if is_dict and any(matching_types(query, self._graph.types) for query in value):
            self.set_value_dict(name.removesuffix("_dict"), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in self._values and (name in self or name in self._stores):
            raise ArgumentError(
                f"{name!r} is not the graph's own attribute; write `del data[TYPE].NAME` to hide "
                "a column, or `del data[TYPE]` to hide a type"
            )
        super().__delattr__(name)

    def __delitem__(self, query: Any) -> None:
        """Hides a type. A node type takes along the edge types that start or end at it."""
        if isinstance(query, str) and query in self._values:
            super().__delitem__(query)
            return
        # A script may well go on to delete the edge types that went with their node type.
        known = self._stores if matching_types(query, self._stores) else self._graph.types
        hidden = find_type(query, known, "type")
        for key in list(self._stores):
            if key == hidden or (isinstance(key, tuple) and hidden in key[::2]):
                del self._stores[key]

    def __copy__(self) -> Self:
        other = super().__copy__()
        other._hold({key: copy.copy(store) for key, store in self._stores.items()})
        return other

    def _shapes(self) -> list[str]:
        return super()._shapes() + [f"{key!r}: {store}" for key, store in self._stores.items()]
