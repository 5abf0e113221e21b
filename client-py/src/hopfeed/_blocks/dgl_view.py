"""`DGLGraph`: a view under the names that DGL's scripts use for their graph."""

import copy
import numbers
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from .._base.errors import ArgumentError, NotFoundError
from .._base.rows import num_rows
from .._base.type_keys import DGL_PLAIN_EDGES, PLAIN_EDGES, TypeKey, find_type
from .._draws.sources import find_column
from .._view.data import RemoteData, checked_view
from .._view.frame import TF
from .._view.graph import GraphType
from .._view.storage import Storage
from .columns import with_dgl_names
from .frames import FramesByType, data_view


class _Columns(MutableMapping[str, Any]):
    """One type's part of a view. It lists the view's names, and also answers to DGL's."""

    def __init__(self, data: RemoteData, store: Storage, owner: GraphType) -> None:
        self._data, self._store, self.owner = data, store, owner

    def __iter__(self) -> Iterator[str]:
        names = (name for name in self._store._values if name != "edge_index")
        own = [name for name in names if find_column(self._data, self.owner, name)]
        has_frame = self._store._frame and not self.owner.is_edge_type
        return iter([*own, TF] if has_frame else own)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _own_name(self, name: str) -> str:
        meanings = with_dgl_names(self._data, self.owner, {each: each for each in self})
        if name not in meanings:
            raise NotFoundError(f"{self.owner.key!r} has no {name!r}; choose from {list(meanings)}")
        return str(meanings[name])

    def __getitem__(self, name: str) -> Any:
        return self._store[self._own_name(name)]

    def __delitem__(self, name: str) -> None:
        del self._store[self._own_name(name)]

    def __setitem__(self, name: str, value: Any) -> None:
        # New features must replace `x`, or `aggregate` would go on reducing the old ones.
        if name == "feat" and name in self:
            name = self._own_name(name)
        others = (each for each in self._store._owners if each is not self.owner)
        if name == "edge_index" or any(
            name in each.columns or find_column(self._data, each, name) for each in others
        ):
            raise ArgumentError(
                f"{name!r} is taken: the nodes and edges of a plain graph share one set of names"
            )
        if (rows := num_rows(value)) != self.owner.count:
            raise ArgumentError(f"{name!r} needs {self.owner.count} rows, and has {rows}")
        self._store._assign(name, value, (self.owner,))

    def __repr__(self) -> str:
        return repr(dict(self))


class _NodesOrEdges(FramesByType):
    """DGL's ``g.nodes`` and ``g.edges``, which are both indexed and called."""

    def __init__(self, frames: Mapping[TypeKey, _Columns], listing: Callable[..., Any]) -> None:
        super().__init__(frames)
        self._listing = listing

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._listing(*arguments, **named)


class DGLGraph:
    """Stands where a DGL script has its graph. Columns are lazy, and changes go to `data`.

    Loaders take it in place of `data`, and block loaders then give DGL's own blocks.
    """

    def __init__(self, data: RemoteData) -> None:
        self._wrapped_view = checked_view(data)
        if self._wrapped_view._format == "numpy":
            raise ArgumentError("a DGLGraph holds tensors; connect with format='torch'")

    def _frames(self, of_edges: bool) -> dict[TypeKey, _Columns]:
        """In DGL's order, which is by name."""
        data = self._wrapped_view
        frames = {
            owner.key: _Columns(data, store, owner)
            for store in data.stores
            for owner in store._owners
            if owner.is_edge_type == of_edges
        }
        return dict(sorted(frames.items()))

    def _chosen(self, query: Any, of_edges: bool) -> list[GraphType]:
        frames = self._frames(of_edges)
        what = "edge type" if of_edges else "node type"
        keys = frames if query is None else [find_type(query, frames, what)]
        return [frames[key].owner for key in keys]

    def _one(self, query: Any, of_edges: bool) -> GraphType:
        chosen = self._chosen(query, of_edges)
        if len(chosen) != 1:
            raise ArgumentError(f"name one of the types {[each.key for each in chosen]}")
        return chosen[0]

    @property
    def ndata(self) -> MutableMapping[str, Any]:
        return data_view(self._frames(of_edges=False))

    @property
    def edata(self) -> MutableMapping[str, Any]:
        return data_view(self._frames(of_edges=True))

    @property
    def nodes(self) -> _NodesOrEdges:
        return _NodesOrEdges(self._frames(of_edges=False), self._node_numbers)

    @property
    def edges(self) -> _NodesOrEdges:
        return _NodesOrEdges(self._frames(of_edges=True), self._ends)

    def _node_numbers(self, ntype: str | None = None) -> Any:
        import torch

        return torch.arange(self._one(ntype, of_edges=False).count, device=self.device)

    def _ends(self, *, etype: Any = None) -> tuple[Any, Any]:
        sources, targets = self._wrapped_view[self._one(etype, of_edges=True).key].edge_index
        return sources, targets

    def num_nodes(self, ntype: str | None = None) -> int:
        return sum(each.count for each in self._chosen(ntype, of_edges=False))

    def num_edges(self, etype: Any = None) -> int:
        return sum(each.count for each in self._chosen(etype, of_edges=True))

    number_of_nodes = num_nodes
    number_of_edges = num_edges

    def in_degrees(self, v: Any = None, etype: Any = None) -> Any:
        """Of all targets, or of these. As in DGL, one number gives a number."""
        return self._degrees(v, etype, of_out_edges=False)

    def out_degrees(self, u: Any = None, etype: Any = None) -> Any:
        return self._degrees(u, etype, of_out_edges=True)

    def _degrees(self, nodes: Any, etype: Any, of_out_edges: bool) -> Any:
        edges = self._wrapped_view[self._one(etype, of_edges=True).key]
        degrees = edges._degrees(nodes, of_out_edges)
        return int(degrees) if isinstance(nodes, numbers.Integral) else degrees.reshape(-1)

    @property
    def _has_default_types(self) -> bool:
        """`hopfeed.build` renames these, and blocks have them back."""
        data = self._wrapped_view
        return len(data.node_types) == 1 and data.edge_types == [PLAIN_EDGES]

    @property
    def ntypes(self) -> list[str]:
        is_default = self._has_default_types
        return [DGL_PLAIN_EDGES[0]] if is_default else sorted(self._wrapped_view.node_types)

    @property
    def canonical_etypes(self) -> list[tuple[str, ...]]:
        is_default = self._has_default_types
        return [DGL_PLAIN_EDGES] if is_default else sorted(self._wrapped_view.edge_types)

    @property
    def etypes(self) -> list[str]:
        return [key[1] for key in self.canonical_etypes]

    @property
    def device(self) -> Any:
        import torch

        return torch.device(self._wrapped_view._devices.get(None) or "cpu")

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """A copy whose columns and batches are delivered to `device`. Nothing is fetched."""
        moved = type(self)(copy.copy(self._wrapped_view).to(device))
        return self if moved.device == self.device else moved

    def create_formats_(self) -> None:
        """Does nothing: the server has the one format that it samples from."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a served graph has no {name!r}; work on the whole graph belongs in DGL, before "
            "hopfeed.build"
        )

    def __repr__(self) -> str:
        return f"DGLGraph({self._wrapped_view!r})"


def default_format(data: Any) -> Any:
    """Of a block loader that is given `data`."""
    return "dgl" if isinstance(data, DGLGraph) else None
