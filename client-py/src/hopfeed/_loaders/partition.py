"""`ClusterData.partition`, which a script may read and no loader needs."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, LimitError
from .._base.formats import from_numpy
from .._batches.delivery import Delivery
from .._seeds.parts import Parts
from .._view.data import RemoteData
from .._view.graph import Column
from .._view.storage import Local


class _Edges(NamedTuple):
    """In the order of the parts, compressed by one end."""

    pointers: NDArray[np.int64]
    other_ends: NDArray[np.int64]
    ids: NDArray[np.int64]


def _pointers(numbers: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return np.append(0, np.bincount(numbers, minlength=count).cumsum())


class Partition:
    """PyG's `Partition`. With several types, nodes and edges count on from one type to the next."""

    def __init__(self, data: RemoteData, parts: Parts, sparse_format: str) -> None:
        self._data, self._parts, self.sparse_format = data, parts, sparse_format
        if (size := 8 * data.num_nodes) > (limit := data._graph.fetch_limit):
            raise LimitError(
                f"partition takes {size:,} bytes, over the fetch_limit of {limit:,}; no loader "
                "needs it, so leave it unread, or connect with a higher limit"
            )
        by_type = [parts.of_nodes(each, range(each.count)) for each in parts.node_types]
        of_nodes = np.concatenate(by_type)
        self._order = np.argsort(of_nodes, kind="stable")
        self._starts = _pointers(of_nodes, parts.count)
        self.node_perm, self.partptr = self._delivered(self._order), self._delivered(self._starts)

    def _delivered(self, array: NDArray[np.int64]) -> Any:
        return from_numpy(array, "", self._data._format)

    @cached_property
    def _edges(self) -> _Edges:
        nodes = self._parts.node_types
        counts = np.array([each.count for each in nodes])
        firsts = dict(zip((each.key for each in nodes), counts.cumsum() - counts, strict=True))
        by_type = [
            each.columns["edge_index"].whole() + [[firsts[end]] for end in each.key[::2]]
            for each in self._parts.edge_types
        ]
        places = np.argsort(self._order)
        ends = places[np.concatenate([np.empty((2, 0), np.int64), *by_type], axis=1)]
        own, other = ends if self.sparse_format == "csr" else ends[::-1]
        ids = np.lexsort((other, own))
        return _Edges(_pointers(own, len(places)), other[ids], ids)

    @property
    def indptr(self) -> Any:
        return self._delivered(self._edges.pointers)

    @property
    def index(self) -> Any:
        return self._delivered(self._edges.other_ends)

    @property
    def edge_perm(self) -> Any:
        return self._delivered(self._edges.ids)

    def add_outer_edges(self, part: Any, number: int) -> None:
        """As in PyG, it gets all its nodes' edges, whose other ends count in `node_perm`."""
        data = self._data
        names = [name for name in data._values if data.is_edge_attr(name)]
        has_splits = any("_mask" in name for name in names)
        if has_splits or not data._graph.is_plain:
            graph = "edge masks" if has_splits else "several types"
            raise ArgumentError(
                f"with keep_inter_cluster_edges, a graph with {graph} has no cluster_data[i]; "
                "leave it out, since ClusterLoader keeps the edges between its parts anyway"
            )
        start, stop = self._starts[number : number + 2]
        pointers = self._edges.pointers[start : stop + 1]
        span = slice(pointers[0], pointers[-1])
        own = np.repeat(np.arange(stop - start), np.diff(pointers))
        other = self._edges.other_ends[span]
        ends = np.stack([own, other] if self.sparse_format == "csr" else [other, own])
        delivery = Delivery(data, data._format, None, as_pyg=True)
        ids = self._edges.ids[span].copy()
        part.edge_index = delivery.converted("edge_index", ends)
        part.e_id = delivery.converted("e_id", ids)
        for name in names:
            value = data._values[name]
            if isinstance(value, Local):
                rows = delivery.joined(name, value.value, ids, axis=value.axis)
            else:
                assert isinstance(value, Column)
                rows = delivery.converted(name, value.take(ids), value.dtype)
            setattr(part, name, rows)
