"""A loader's `input_nodes`: a list that the server holds, or one that travels batch by batch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._data import RemoteData
from ._errors import ArgumentError, NotFoundError
from ._formats import to_numpy
from ._lazy import check_range, column_of
from ._permutation import shuffled

# Positions shuffled at once: few enough not to delay a batch, and enough to amortise numpy's calls.
_BLOCK = 1 << 14


@dataclass(frozen=True)
class Seeds:
    node_type: str
    count: int
    # As in PyG: node numbers for a mask, and positions for a list.
    input_id_is_position: bool
    # One of these, or neither for all nodes.
    split: str | None = None
    ids: NDArray[np.int64] | None = None

    @cached_property
    def fingerprint(self) -> str:
        if self.ids is not None:
            return hashlib.sha256(self.ids.tobytes()).hexdigest()
        return self.split or "all"


def _type_and_nodes(data: RemoteData, input_nodes: Any) -> tuple[str, Any]:
    if isinstance(input_nodes, str):
        input_nodes = (input_nodes, None)
    is_pair = isinstance(input_nodes, tuple | list) and len(input_nodes) == 2
    if not (is_pair and isinstance(input_nodes[0], str)):
        if len(data.node_types) != 1:
            raise ArgumentError(
                f"input_nodes must name one of the node types {data.node_types}; pass TYPE, or "
                "(TYPE, a mask or node numbers)"
            )
        return data.node_types[0], input_nodes
    if input_nodes[0] not in data.node_types:
        holder = "data" if data._graph.is_plain else "data[TYPE]"
        raise NotFoundError(
            f"input_nodes names the node type {input_nodes[0]!r}, and the graph has only "
            f"{data.node_types}; for a split pass {holder}.train_mask, and for original ids "
            f"{holder}.lookup(ids)"
        )
    return input_nodes[0], input_nodes[1]


def parse_seeds(data: RemoteData, input_nodes: Any) -> Seeds:
    node_type, input_nodes = _type_and_nodes(data, input_nodes)
    graph = data._graph
    count = graph.types[node_type].count
    if input_nodes is None:
        return Seeds(node_type, count, input_id_is_position=False)

    column = column_of(input_nodes)
    if column and column.graph.digests.get(column.path) == graph.digests.get(column.path):
        split = column if column.kind == "split" else column.split
        if split and split.owner.name != node_type:
            raise ArgumentError(
                f"input_nodes names the node type {node_type!r}, and gives {split.name!r} of "
                f"{split.owner.name!r}; take both from one type"
            )
        if split:
            return Seeds(
                node_type, split.num_rows, input_id_is_position=split is column, split=split.path
            )

    given = to_numpy(input_nodes)
    if given.dtype == bool:
        if given.shape != (count,):
            raise ArgumentError(
                f"input_nodes is a mask of shape {list(given.shape)}, and {node_type!r} has "
                f"{count} nodes; give one boolean a node"
            )
        ids = np.flatnonzero(given)
        return Seeds(node_type, len(ids), input_id_is_position=False, ids=ids)
    if given.shape == (count,) and given.size > 2 and np.isin(given, (0, 1)).all():
        raise ArgumentError(
            f"input_nodes has a 0 or 1 for each node, but as {given.dtype}, so it would be a list "
            "of the nodes 0 and 1; for a mask use .bool(), or build with --dtype NAME=bool"
        )
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ArgumentError(
            f"input_nodes is {given.dtype} of shape {list(given.shape)}; give a mask or a flat "
            "list of node numbers (data.lookup turns original ids into numbers)"
        )
    check_range("input_nodes", given, 0, count)
    return Seeds(node_type, len(given), input_id_is_position=True, ids=given.astype(np.int64))


def epoch_order(
    count: int, shuffle: bool, seed: int, epoch: int
) -> Callable[[range], NDArray[np.int64]]:
    """Maps places in an epoch to positions in the list, without holding the whole order."""
    block, positions = range(0), np.empty(0, np.int64)

    def order(places: range) -> NDArray[np.int64]:
        nonlocal block, positions
        if not shuffle:
            return np.arange(places.start, places.stop)
        if places.start < block.start or places.stop > block.stop:
            block = range(places.start, min(max(places.stop, places.start + _BLOCK), count))
            positions = shuffled(block, count, seed, epoch)
        return positions[places.start - block.start : places.stop - block.start].copy()

    return order
