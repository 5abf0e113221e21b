"""`shuffle="cluster"`: which community each seed is in."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.formats import to_numbers
from .._draws.sources import find_column
from .._draws.uploads import fingerprint, uploads
from .._transport.parts import in_parts
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.storage import Local
from .cluster_order import Communities
from .parts import STORED_PARTS, Parts
from .seeds import Seeds

# Less mixing can ruin training where labels follow communities.
_DEFAULT_MIX = 16
# Seeds that are read in one call.
_READ_AT_ONCE = 1 << 20
_MOST_PARTS = 1 << 16

# A stored column, an assigned one, or what the server is to work out.
_Labels = Column | NDArray[Any] | Parts


class ClusterShuffle:
    """It keeps the seeds' communities for as long as the view has the same."""

    def __init__(self, mix: int, batch_size: int) -> None:
        self.mix, self.window, self._batch_size = mix, mix * batch_size, batch_size
        self._kept: tuple[dict[GraphType, Any], Communities] | None = None

    def communities(self, data: RemoteData, seeds: Seeds) -> Communities:
        ends = {owner: _deciding_end(data, owner) for owner in seeds.owners}
        node_types = [_node_type(owner, end) for owner, end in ends.items()]
        labels = self._labels(data, seeds, node_types)
        key = {n: fingerprint(v) if isinstance(v, np.ndarray) else v for n, v in labels.items()}
        if self._kept is None or self._kept[0] != key:
            if seeds.count <= self.window:
                # They are all mixed anyway, so the server need not cluster the graph.
                found = [np.zeros(seeds.count, np.uint8)]
            else:
                found = [
                    _labels_at(labels[nodes], nodes, ids)
                    for (owner, end), nodes in zip(ends.items(), node_types, strict=True)
                    for ids in _node_numbers(seeds, owner, end)
                ]
            self._kept = key, Communities(np.concatenate(found))
        return self._kept[1]

    def _labels(
        self, data: RemoteData, seeds: Seeds, node_types: list[GraphType]
    ) -> dict[GraphType, _Labels]:
        columns = {nodes: find_column(data, nodes, STORED_PARTS) for nodes in node_types}
        if not any(columns.values()):
            return dict.fromkeys(node_types, self._parts(data, seeds))
        if lacking := [nodes.name for nodes, column in columns.items() if not column]:
            raise ArgumentError(
                f"shuffle='cluster' goes by the column {STORED_PARTS!r}, which {lacking} lack and "
                "other seeds have; assign it to those too, or delete it so that the server works "
                "it out"
            )
        return {nodes: _checked(nodes, column) for nodes, column in columns.items() if column}

    def _parts(self, data: RemoteData, seeds: Seeds) -> Parts:
        """About one for each batch. As a power of two, the count suits similar loaders too."""
        count = 1 << (max(seeds.count // self._batch_size, 1).bit_length() - 1)
        return Parts.of_view(data, min(count, _MOST_PARTS, data.num_nodes))


def parse_cluster_shuffle(shuffle: Any, mix: Any, batch_size: int) -> ClusterShuffle | None:
    if not isinstance(shuffle, str):
        if mix is not None:
            raise ArgumentError("cluster_mix needs shuffle='cluster'; pass that, or leave it out")
        return None
    if shuffle != "cluster":
        raise ArgumentError(f"shuffle is True, False or 'cluster', not {shuffle!r}")
    mix = _DEFAULT_MIX if mix is None else whole_number("cluster_mix", mix, 1, 63)
    return ClusterShuffle(mix, batch_size)


def _node_type(owner: GraphType, end: int) -> GraphType:
    return owner.graph.types[owner.key[2 * end]] if owner.is_edge_type else owner


def _deciding_end(data: RemoteData, owner: GraphType) -> int:
    """A link goes with its source, unless only its target has the column."""
    has_column = (find_column(data, _node_type(owner, end), STORED_PARTS) for end in (0, 1))
    return next((end for end, column in enumerate(has_column) if column), 0)


def _checked(nodes: GraphType, column: Column | Local) -> _Labels:
    values = column if isinstance(column, Column) else to_numbers(column.value)
    if "int" not in str(values.dtype) or values.shape not in ((nodes.count,), (nodes.count, 1)):
        raise ArgumentError(
            f"shuffle='cluster' goes by the column {STORED_PARTS!r} of {nodes.name!r}, which is "
            f"{values.dtype} of shape {list(values.shape)}; give each node one integer, or delete "
            "the column so that the server works it out"
        )
    return values if isinstance(values, Column) else np.ascontiguousarray(values).reshape(-1)


def _labels_at(labels: _Labels, nodes: GraphType, ids: range | NDArray[np.int64]) -> NDArray[Any]:
    if isinstance(labels, Column):
        return labels.fetch(ids).reshape(-1)
    if isinstance(labels, Parts):
        return labels.of_nodes(nodes, ids)
    return labels[slice(ids.start, ids.stop) if isinstance(ids, range) else ids]


def _node_numbers(seeds: Seeds, owner: GraphType, end: int) -> Iterator[range | NDArray[np.int64]]:
    """Those of one type's seeds, or of one end of its links, a part at a time."""
    if seeds.ids is not None:
        first, count = seeds.first_position(owner), (seeds.counts or {owner: seeds.count})[owner]
        yield (seeds.ids[end] if owner.is_edge_type else seeds.ids)[first : first + count]
        return
    if not (seeds.split or owner.is_edge_type):
        yield range(seeds.count)
        return

    def ask(part: slice) -> NDArray[np.int64]:
        request = seeds.bare_request({"places": {"start": part.start, "stop": part.stop}})
        options = _core.CallOptions(uploads=uploads(seeds.sources))
        arrays = owner.graph.connection.get(request, None, options).arrays
        ids = arrays[_node_type(owner, end).name, "n_id"]
        return ids[arrays[owner.name, "input/pairs"][end]] if owner.is_edge_type else ids

    yield from in_parts(seeds.count, _READ_AT_ONCE, ask)
