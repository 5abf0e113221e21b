"""Light stand-ins for DGL's blocks and pair graphs. They hold views into one batch's tensors."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, Self

from .._base.errors import ArgumentError
from .._base.formats import is_tensor
from .._base.type_keys import TypeKey, find_type
from .._batches.aggregate import X_AGG, block_key
from .frames import Frame, FramesByType, data_view

EdgeType = tuple[str, ...]
NodeFrames = dict[str, Frame]


def _one_type(query: Any, known: Mapping[Any, Any], what: str) -> Any:
    if query is not None:
        return find_type(query, known, what)
    if len(known) != 1:
        raise ArgumentError(f"name one {what} of {list(known)}")
    return next(iter(known))


def _count(frames: Mapping[Any, Frame], query: Any, what: str) -> int:
    if query is None:
        return sum(frame.num_rows for frame in frames.values())
    return frames[find_type(query, frames, what)].num_rows


def _moved(frames: Mapping[Any, Frame], device: Any, non_blocking: bool) -> dict[Any, Frame]:
    return {key: frame.to(device, non_blocking) for key, frame in frames.items()}


def _moved_levels(levels: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(levels, Mapping):
        return {key: _moved_levels(each, device, non_blocking) for key, each in levels.items()}
    return levels.to(device, non_blocking=non_blocking) if is_tensor(levels) else levels


def _counts(frames: Mapping[Any, Frame]) -> Any:
    counts = {key: frame.num_rows for key, frame in frames.items()}
    return counts if len(counts) != 1 else sum(counts.values())


class _EdgeView(FramesByType):
    """As in DGL, ``graph.edges[type].data``, or ``graph.edges()`` for the sources and targets."""

    def __init__(self, frames: Mapping[Any, Frame], ends: Mapping[EdgeType, Any]) -> None:
        super().__init__(frames)
        self._ends = ends

    def __call__(self, *, etype: TypeKey | None = None) -> tuple[Any, Any]:
        edge_index = self._ends[_one_type(etype, self._ends, "edge type")]
        return edge_index[0], edge_index[1]


class _Edges:
    """What a block and a pair graph have in common."""

    # With `dequantize=False`, those of the int4 columns: by name, and with several types by type.
    levels: Mapping[str, Any] = {}

    def __init__(self, ends: dict[EdgeType, Any], frames: dict[EdgeType, Frame]) -> None:
        self.edge_index_dict, self._edge_frames = ends, frames

    @property
    def edge_index(self) -> Any:
        """Row 0 holds the sources and row 1 the targets, as rows of this graph's own nodes."""
        if len(self.edge_index_dict) != 1:
            raise ArgumentError("there are several edge types; use edge_index_dict")
        return next(iter(self.edge_index_dict.values()))

    @property
    def canonical_etypes(self) -> list[EdgeType]:
        return list(self._edge_frames)

    @property
    def etypes(self) -> list[str]:
        return [key[1] for key in self._edge_frames]

    def num_edges(self, etype: TypeKey | None = None) -> int:
        return _count(self._edge_frames, etype, "edge type")

    number_of_edges = num_edges

    @property
    def edata(self) -> MutableMapping[str, Any]:
        return data_view(self._edge_frames)

    @property
    def edges(self) -> _EdgeView:
        return _EdgeView(self._edge_frames, self.edge_index_dict)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """A copy on that device; as in DGL, this one stays. A column moves when it is read."""
        if not all(map(is_tensor, self.edge_index_dict.values())) and str(device) != "cpu":
            raise ArgumentError(f"numpy batches cannot go to {device!r}; use format='torch'")
        moved = copy.copy(self)
        moved._edge_frames = _moved(self._edge_frames, device, non_blocking)
        moved.edge_index_dict = {
            key: ends.to(device, non_blocking=non_blocking) if is_tensor(ends) else ends
            for key, ends in self.edge_index_dict.items()
        }
        moved.levels = _moved_levels(self.levels, device, non_blocking)
        return moved

    def _with_levels(self, levels: Mapping[str, Any]) -> Self:
        self.levels = levels
        return self


class Block(_Edges):
    """One layer's edges. Of each node type, the destinations are the first of the sources."""

    is_block = True

    def __init__(
        self,
        sources: NodeFrames,
        destinations: NodeFrames,
        ends: dict[EdgeType, Any],
        edges: dict[EdgeType, Frame],
    ) -> None:
        super().__init__(ends, edges)
        self._sources, self._destinations = sources, destinations

    @property
    def srctypes(self) -> list[str]:
        return list(self._sources)

    @property
    def dsttypes(self) -> list[str]:
        return list(self._destinations)

    def num_src_nodes(self, ntype: str | None = None) -> int:
        return _count(self._sources, ntype, "node type")

    def num_dst_nodes(self, ntype: str | None = None) -> int:
        return _count(self._destinations, ntype, "node type")

    number_of_src_nodes, number_of_dst_nodes = num_src_nodes, num_dst_nodes

    @property
    def srcdata(self) -> MutableMapping[str, Any]:
        return data_view(self._sources)

    @property
    def dstdata(self) -> MutableMapping[str, Any]:
        return data_view(self._destinations)

    @property
    def srcnodes(self) -> FramesByType:
        return FramesByType(self._sources)

    @property
    def dstnodes(self) -> FramesByType:
        return FramesByType(self._destinations)

    @property
    def size(self) -> tuple[int, int]:
        """The counts of sources and destinations, as PyG's layers take them."""
        if len(self._sources) != 1:
            raise ArgumentError("there are several node types; use size_dict")
        return self.num_src_nodes(), self.num_dst_nodes()

    @property
    def size_dict(self) -> dict[EdgeType, tuple[int, int]]:
        return {key: self[key].size for key in self._edge_frames}

    @property
    def x_agg_dict(self) -> dict[EdgeType, Any]:
        """With `aggregate`, the first block's `x_agg` by edge type, as a `HeteroData` has it."""
        return {
            key: self._sources[key[2]][name]
            for key in self._edge_frames
            for name in (X_AGG, block_key(key))
            if name in self._sources.get(key[2], ())
        }

    def bipartite(self, x: Any) -> Any:
        """The sources' rows as the pair that PyG's layers take: those, and the destinations'.

        A dict by node type becomes a dict of pairs by edge type, for `HeteroConv`.
        """
        if not isinstance(x, Mapping):
            return x, x[: self.size[1]]
        return {
            key: (x[key[0]], x[key[2]][: self.num_dst_nodes(key[2])])
            for key in self._edge_frames
            if key[0] in x and key[2] in x
        }

    def __getitem__(self, etype: TypeKey) -> "Block":
        """The block of one edge type. It shares this one's columns."""
        key = _one_type(etype, self._edge_frames, "edge type")
        return Block(
            {key[0]: self._sources[key[0]]},
            {key[2]: self._destinations[key[2]]},
            {key: self.edge_index_dict[key]},
            {key: self._edge_frames[key]},
        )._with_levels(self.levels)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        moved._sources = _moved(self._sources, device, non_blocking)
        moved._destinations = _moved(self._destinations, device, non_blocking)
        return moved

    def __repr__(self) -> str:
        return (
            f"Block(num_src_nodes={_counts(self._sources)}, "
            f"num_dst_nodes={_counts(self._destinations)}, num_edges={_counts(self._edge_frames)})"
        )


class PairGraph(_Edges):
    """A batch's links, or its negatives. Its nodes are the last block's destinations."""

    is_block = False

    def __init__(
        self, nodes: NodeFrames, ends: dict[EdgeType, Any], edges: dict[EdgeType, Frame]
    ) -> None:
        super().__init__(ends, edges)
        self._nodes = nodes

    @property
    def ntypes(self) -> list[str]:
        return list(self._nodes)

    def num_nodes(self, ntype: str | None = None) -> int:
        return _count(self._nodes, ntype, "node type")

    number_of_nodes = num_nodes

    @property
    def ndata(self) -> MutableMapping[str, Any]:
        return data_view(self._nodes)

    @property
    def nodes(self) -> FramesByType:
        return FramesByType(self._nodes)

    def __getitem__(self, etype: TypeKey) -> "PairGraph":
        """The graph of one edge type. It shares this one's columns."""
        key = _one_type(etype, self._edge_frames, "edge type")
        nodes = {end: self._nodes[end] for end in key[::2]}
        graph = PairGraph(nodes, {key: self.edge_index_dict[key]}, {key: self._edge_frames[key]})
        return graph._with_levels(self.levels)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        moved._nodes = _moved(self._nodes, device, non_blocking)
        return moved

    def __repr__(self) -> str:
        nodes, edges = _counts(self._nodes), _counts(self._edge_frames)
        return f"PairGraph(num_nodes={nodes}, num_edges={edges})"
