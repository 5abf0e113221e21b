"""`RandomLinkSplit`."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numbers, to_numpy
from .._base.rows import is_dense, joined_rows, take_rows
from .._base.type_keys import AUXILIARY, by_type
from .._loaders.seeding import Seeding
from .._tables.job import common_seed
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.reverses import exact_reverses, named_reverse
from .._view.storage import Local
from .._view.type_storage import EdgeStorage
from ._split_parts import ONES, Shares, SplitPart, TypeSplit, check_symmetric, split_places
from ._views import Move, Transform, changed_view, origin_column, origins, rows_at_origins


class _Related(NamedTuple):
    """The types that are split with another, as in `TypeSplit`."""

    reverses: tuple[GraphType, ...] = ()
    copies: tuple[GraphType, ...] = ()


class RandomLinkSplit(Transform):
    """PyG's `RandomLinkSplit`: the views for training, validation and testing, of one store.

    Their `edge_label_index` and `edge_label` are lazy, and a link loader does not download them.

    Args:
        is_undirected: Whether an edge and its reverse are one link. By default they are in a type
            that has the reverse of each of its edges.
        rev_edge_types: For each of `edge_types`, the type that holds its reverses, which is split
            with it. By default these are found by their edges. None in a list says there is none.
        seed: Fixes the split and its negatives. By default each call draws one from torch's global
            generator (numpy's, for a view of that format), on which the ranks of a job agree.

    The others are as in PyG.
    """

    def __init__(
        self,
        num_val: int | float = 0.1,
        num_test: int | float = 0.2,
        is_undirected: bool | None = None,
        key: str = "edge_label",
        split_labels: bool = False,
        add_negative_train_samples: bool = True,
        neg_sampling_ratio: float = 1.0,
        disjoint_train_ratio: int | float = 0.0,
        edge_types: Any = None,
        rev_edge_types: Any = None,
        *,
        seed: int | None = None,
    ) -> None:
        self.num_val, self.num_test, self.is_undirected = num_val, num_test, is_undirected
        self.key, self.split_labels = key, split_labels
        self.add_negative_train_samples = add_negative_train_samples
        self.neg_sampling_ratio, self.disjoint_train_ratio = (
            neg_sampling_ratio,
            disjoint_train_ratio,
        )
        self.edge_types, self.rev_edge_types = edge_types, rev_edge_types
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        if not (isinstance(key, str) and key) or key in ("edge", "edge_index"):
            raise ArgumentError(
                f"key is the name for the labels, such as 'edge_label', not {key!r}"
            )
        self._shares()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_val={self.num_val}, num_test={self.num_test})"

    def _shares(self) -> Shares:
        ratio = self.neg_sampling_ratio
        if not (isinstance(ratio, float | numbers.Real) and 0 <= float(ratio) < math.inf):
            raise ArgumentError(f"neg_sampling_ratio is a number from 0 up, not {ratio!r}")
        return Shares(
            _parse_share("num_val", self.num_val),
            _parse_share("num_test", self.num_test),
            _parse_share("disjoint_train_ratio", self.disjoint_train_ratio),
            float(ratio),
            bool(self.add_negative_train_samples),
        )

    def _apply(self, data: RemoteData) -> tuple[RemoteData, ...]:
        shares, seed = self._shares(), self.seed
        if seed is None:
            seed = common_seed(Seeding(None, None, data._format, has_ranks=False).fix())
        chosen = enumerate(self._chosen(data).items())
        splits = tuple(
            # Two types with equally many edges are not to have the same order.
            self._split(_store(data, edges), related, (seed + index) % 2**64, shares)
            for index, (edges, related) in chosen
        )
        how = (splits, shares, bool(self.split_labels), len(data._graph.changes))
        return tuple(self._view(data, SplitPart(part, *how)) for part in range(3))

    def _chosen(self, data: RemoteData) -> dict[GraphType, _Related]:
        if data._graph.is_plain:
            return {data.edge_stores[0]._edges: _Related()}
        if not self.edge_types:
            raise ArgumentError(
                f"a heterogeneous graph needs edge_types; choose from {data.edge_types}"
            )
        queries, stated = self.edge_types, self.rev_edge_types
        if not isinstance(queries, list):
            queries = [queries]
            stated = stated if stated is None or isinstance(stated, list) else [stated]
        if stated is not None and not (isinstance(stated, list) and len(stated) == len(queries)):
            raise ArgumentError("rev_edge_types needs an entry for each of edge_types")
        types = [_edge_type(data, "edge_types", query) for query in queries]
        if stated is None:
            related = [_found_reverses(data, edges) for edges in types]
        else:
            related = [_stated_reverses(data, *pair) for pair in zip(types, stated, strict=True)]
        used = [*types, *(other for each in related for other in each.reverses + each.copies)]
        if twice := [each.key for each in used if used.count(each) > 1]:
            raise ArgumentError(
                f"{twice[0]} would be split twice, since a type's reverse is split with it; name "
                "each relation once in edge_types, in one direction"
            )
        return dict(zip(types, related, strict=True))

    def _split(self, store: EdgeStorage, related: _Related, seed: int, shares: Shares) -> TypeSplit:
        edges, is_undirected = store._edges, self._is_undirected(store, bool(related.reverses))
        places = split_places(edges, is_undirected, shares)
        labels = self._labels(store, any(each.negatives for each in places))
        return TypeSplit(
            edges.key,
            tuple(each.key for each in related.reverses),
            tuple(each.key for each in related.copies),
            is_undirected,
            seed,
            labels.name if isinstance(labels, Column) else ONES,
            origin_column(store),
            f"{AUXILIARY}origin" if isinstance(labels, Local) else "",
            places,
            (edges.graph.lineage, edges.count),
        )

    def _is_undirected(self, store: EdgeStorage, has_reverse_type: bool) -> bool:
        if store.is_bipartite() or not (self.is_undirected or self.is_undirected is None):
            return False
        # As in PyG, True is satisfied by a reverse type.
        if self.is_undirected and not has_reverse_type:
            check_symmetric(store._edges)
        return store._edges.inspect().is_symmetric

    def _labels(self, store: EdgeStorage, has_negatives: bool) -> Column | Local | None:
        if (labels := store._values.get(self.key)) is None:
            return None
        is_rows = isinstance(labels, Local) and is_dense(labels.value) and not labels.axis
        if labels.owner is not store._edges or not (is_rows or isinstance(labels, Column)):
            raise ArgumentError(
                f"key names {self.key!r}, which has no row of numbers for each edge of "
                f"{store._edges.key}; delete it, or choose another key"
            )
        assert isinstance(labels, Column | Local)
        dtype = labels.dtype if isinstance(labels, Column) else to_numbers(labels.value[:0]).dtype
        if has_negatives and "int" not in str(dtype):
            raise ArgumentError(
                f"{self.key!r} holds {dtype}, and negatives need classes, among which they are 0; "
                "pass neg_sampling_ratio=0.0, or choose another key"
            )
        return labels

    def _view(self, data: RemoteData, part: SplitPart) -> RemoteData:
        graph, moves = data._graph.changed(part), []
        for split in part.splits:
            store = _store(data, data._graph.types[split.key])
            rows = rows_at_origins(graph.types[split.key], split.edge_origins)
            moves.append(Move(store, split.key, rows))
            # As in PyG, a reverse keeps only those attributes that both types have.
            related = split.reverses + split.copies
            moves += [Move(store, key, rows, data[key].keys()) for key in related]
        view = changed_view(data, graph, moves)
        for split in part.splits:
            given = _store(data, data._graph.types[split.key])._values.get(self.key)
            store = _store(view, graph.types[split.key])
            for prefix in ("", "pos_", "neg_"):
                for name in (f"{prefix}{self.key}", f"{prefix}{self.key}_index"):
                    store._links.pop(name, None)
            store._drop(self.key)
            for prefix, key in part.lists(split).items():
                listed = graph.types[key]
                labels: Column | Local = listed.columns[split.labels]
                if isinstance(given, Local):
                    shifts = bool(split.places[part.part].negatives)
                    rows = _assigned_labels(given.value, listed, split.label_origins, shifts)
                    labels = Local(rows, listed)
                store._list_links(f"{prefix}{self.key}", labels, listed.columns["edge_index"])
        return view


def _parse_share(argument: str, given: Any) -> int | float:
    if isinstance(given, numbers.Integral):
        return whole_number(argument, given, 0)
    if not (isinstance(given, float | numbers.Real) and 0 <= float(given) <= 1):
        raise ArgumentError(f"{argument} is a count, or a float from 0 to 1, not {given!r}")
    return float(given)


def _store(data: RemoteData, edges: GraphType) -> EdgeStorage:
    store = data._store_of(edges)
    assert isinstance(store, EdgeStorage)
    return store


def _edge_type(data: RemoteData, argument: str, query: Any) -> GraphType:
    query = tuple(query) if isinstance(query, list) else query
    [key] = by_type(argument, {query: None}, data.edge_types, "edge type")
    return data._graph.types[key]


def _found_reverses(data: RemoteData, edges: GraphType) -> _Related:
    found, named = exact_reverses(data, edges), named_reverse(data, edges)
    if named and named not in found:
        raise ArgumentError(
            f"{named.key} is named as the reverse of {edges.key}, and has other edges; give it in "
            "rev_edge_types to have it replaced, or pass rev_edge_types=[None] to keep it whole"
        )
    theirs = (other for each in found for other in exact_reverses(data, each))
    copies = dict.fromkeys(each for each in theirs if each is not edges and each not in found)
    return _Related(tuple(found), tuple(copies))


def _stated_reverses(data: RemoteData, edges: GraphType, query: Any) -> _Related:
    if query is None or (other := _edge_type(data, "rev_edge_types", query)) is edges:
        return _Related()
    if other.key[::-2] != edges.key[::2]:
        raise ArgumentError(
            f"rev_edge_types gives {other.key} for {edges.key}; a reverse runs from "
            f"{edges.key[2]!r} to {edges.key[0]!r}"
        )
    return _Related((other,))


def _assigned_labels(value: Any, listed: GraphType, column: str, shifts: bool) -> Any:
    """The links' rows, and then zeros for the negatives, which have no origin."""
    value, ids = value if is_tensor(value) else to_numpy(value), origins(listed, column)
    rows = take_rows(value, ids[ids >= 0])
    shape = (len(ids) - len(rows), *rows.shape[1:])
    zeros = rows.new_zeros(shape) if is_tensor(rows) else np.zeros(shape, rows.dtype)
    return joined_rows([rows + 1 if shifts else rows, zeros])
