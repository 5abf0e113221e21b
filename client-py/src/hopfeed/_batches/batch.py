"""The objects that a loader yields, and their stand-ins where PyG is not wanted."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from .._base.errors import NotCollectedError
from .._base.formats import Format
from .._base.rows import moved
from .._base.type_keys import TypeKey, find_type

# By type. Under None are those of the batch as a whole, which is all that a plain graph's has.
Attributes = dict[TypeKey | None, dict[str, Any]]


def assemble(attributes: Attributes, format: Format, num_graphs: int | None = None) -> Any:
    """With `num_graphs` it is PyG's `Batch` of that many graphs."""
    own = attributes[None]
    types = {key: values for key, values in attributes.items() if key is not None}
    if format != "pyg":
        own = own if num_graphs is None else own | {"num_graphs": num_graphs}
        stores = {key: Batch(**values) for key, values in types.items()}
        return HeteroBatch(stores, own) if types else Batch(**own)
    from torch_geometric import data

    kind = data.HeteroData if types else data.Data
    make = kind if num_graphs is None else partial(data.Batch, _base_cls=kind)
    if not types:
        return make(**own)
    batch = make()
    for key, values in types.items():
        store = batch.get_node_store(key) if isinstance(key, str) else batch.get_edge_store(*key)
        # `update` raises and catches two errors for each name, to clear a cache that is empty.
        store._mapping.update(values)
    for name, value in own.items():
        batch[name] = value
    if num_graphs is not None:
        # PyG counts them by the `ptr` of a plain graph, and looks at no type's.
        batch._num_graphs = num_graphs
    return batch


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
            setattr(self, name, moved(value, device, non_blocking))
        return self


class HeteroBatch:
    """A heterogeneous batch without PyG: a `Batch` for each type, reached as in a `HeteroData`."""

    def __init__(self, stores: dict[TypeKey, Batch], own: dict[str, Any]) -> None:
        vars(self).update(own)
        self._stores = stores

    @property
    def node_types(self) -> list[str]:
        return [key for key in self._stores if isinstance(key, str)]

    @property
    def edge_types(self) -> list[tuple[str, ...]]:
        return [key for key in self._stores if isinstance(key, tuple)]

    def metadata(self) -> tuple[list[str], list[tuple[str, ...]]]:
        return self.node_types, self.edge_types

    @property
    def num_nodes(self) -> int:
        return sum(self._stores[key].num_nodes for key in self.node_types)

    @property
    def num_edges(self) -> int:
        return sum(ends.shape[1] for ends in self.collect("edge_index", True).values())

    def _own(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stores"}

    def keys(self) -> list[str]:
        of_types = (name for store in self._stores.values() for name in vars(store))
        return list(dict.fromkeys([*self._own(), *of_types]))

    def __contains__(self, name: str) -> bool:
        return name in self.keys()

    def __getitem__(self, query: Any) -> Any:
        if isinstance(query, str) and query in vars(self):
            return vars(self)[query]
        return self._stores[find_type(query, self._stores, "type")]

    def collect(self, name: str, allow_empty: bool = False) -> dict[TypeKey, Any]:
        """An attribute of each type that has it. ``batch.x_dict`` is ``batch.collect("x")``."""
        found = {key: store[name] for key, store in self._stores.items() if name in store}
        if not found and not allow_empty:
            raise NotCollectedError(f"no type has {name!r}; the batch has {self.keys()}")
        return found

    def __getattr__(self, name: str) -> Any:
        if not name.endswith("_dict"):
            raise AttributeError(f"the batch has no {name!r}; for a type's, use batch[TYPE].{name}")
        return self.collect(name.removesuffix("_dict"))

    def to(self, device: Any, non_blocking: bool = False) -> "HeteroBatch":
        for store in self._stores.values():
            store.to(device, non_blocking)
        vars(self).update(vars(Batch(**self._own()).to(device, non_blocking)))
        return self

    def __repr__(self) -> str:
        return f"HeteroBatch({self._own() | self._stores})"
