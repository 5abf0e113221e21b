"""`ToUndirected`."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numbers
from .._base.rows import is_dense, joined_rows, take_rows
from .._base.type_keys import TypeKey
from .._draws.reverse_types import SPLIT_NAME
from .._transport import messages
from .._view.data import RemoteData
from .._view.reverses import holds_reverses, named_reverse, reverse_key
from .._view.type_storage import EdgeStorage
from ._reducing import (
    check_can_reduce,
    holds_classes,
    holds_times,
    parse_reduction,
    reduced,
    stored_columns,
)
from ._views import Move, Transform, changed_view


class ToUndirected(Transform):
    """PyG's `ToUndirected`: every edge gets its reverse.

    Args:
        reduce: How the rows of merged edges become one: ``"add"``, ``"mean"``, ``"min"``,
            ``"max"``, or for assigned values also ``"mul"``. By default they are added up, but
            times and classes must agree, and then stay.
        merge: With False, a heterogeneous graph's relation within one node type gets a ``rev_``
            relation, as one between two types does.
    """

    def __init__(self, reduce: str | None = None, merge: bool = True) -> None:
        self.reduce, self.merge = reduce, merge
        self._reduction()

    def _reduction(self) -> str | None:
        return None if self.reduce is None else parse_reduction("reduce", self.reduce)

    def _apply(self, data: RemoteData) -> RemoteData:
        steps: list[messages.Transform] = []
        moves = []
        for store in data.edge_stores:
            edges = store._edges
            if data._graph.is_plain or (self.merge and not store.is_bipartite()):
                steps.append({"edge_type": edges.name, "undirected": self._request(store)})
                moves.append(Move(store, edges.key, _Merging(store, self._reduction()).rows))
            elif key := _missing_reverse(data, store):
                steps.append({"edge_type": edges.name, "into": "/".join(key), "reverse": True})
                moves.append(Move(store, key))
        return changed_view(data, data._graph.transformed(steps), moves)

    def _request(self, store: EdgeStorage) -> messages.Undirected:
        if (how := self._reduction()) is None:
            return {}
        check_can_reduce("reduce", how, stored_columns(store))
        # With a product no batch has the stored columns, and a maximum cannot fail.
        return {"reduce": "max" if how == "mul" else how}


def _missing_reverse(data: RemoteData, store: EdgeStorage) -> TypeKey | None:
    """None for a pair such as `rates` and `rev_rates`, to which PyG would add `rev_rev_rates`."""
    edges = store._edges
    if (other := named_reverse(data, edges)) is None:
        return reverse_key(edges)
    if not holds_reverses(other, edges):
        plain, named = sorted((edges.key, other.key), key=lambda key: len(key[1]))
        raise ArgumentError(
            f"{named} does not hold the reverses of {plain}, and ToUndirected would replace it; "
            f"first write `del data[{named}]`"
        )
    return None


class _Merging:
    """Merges assigned rows as the server does the stored ones."""

    def __init__(self, store: EdgeStorage, how: str | None) -> None:
        self._store, self._how = store, how

    @cached_property
    def _groups(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The id that each edge gets, and then each reverse. For each id, one of its edges."""
        edges = self._store._edges
        ends = edges.columns["edge_index"].fetch(range(edges.count)).astype(np.uint64)
        pairs = np.concatenate(
            [ends[0] << np.uint64(32) | ends[1], ends[1] << np.uint64(32) | ends[0]]
        )
        _, first, groups = np.unique(pairs, return_index=True, return_inverse=True)
        return groups, first % max(edges.count, 1)

    def rows(self, name: str, value: Any) -> Any:
        groups, origins = self._groups
        is_label = holds_times(self._store, name) or holds_classes(self._store, name)
        # A sum would put a held-out edge among the training edges, if its reverse is one.
        is_label |= bool(SPLIT_NAME.fullmatch(name))
        if is_dense(value) and (self._how or not is_label) and len(origins) < len(groups):
            return reduced(joined_rows([value, value]), groups, len(origins), self._how or "sum")
        kept, own = origins[groups], np.tile(np.arange(self._store.num_edges), 2)
        merged = kept != own
        if merged.any() and not _are_equal(value, kept[merged], own[merged]):
            remedy = "pass reduce='max' or 'min'" if is_dense(value) else "delete it"
            raise ArgumentError(
                f"{name!r} differs between edges that are merged, and its sum would mean nothing; "
                f"{remedy}, or assign it to the result"
            )
        return take_rows(value, origins)


def _are_equal(value: Any, one: NDArray[np.int64], other: NDArray[np.int64]) -> bool:
    rows = [take_rows(value, ids) for ids in (one, other)]
    if isinstance(value, list | tuple):
        return all(a is b or np.array_equal(a, b) for a, b in zip(*rows, strict=True))
    if not (is_dense(value) if is_tensor(value) else hasattr(value, "__array__")):
        return False
    first, second = map(to_numbers, rows)
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fmM")
