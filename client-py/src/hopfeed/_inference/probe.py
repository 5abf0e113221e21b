"""A small random graph with the view's types, on which a model is recorded and checked."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._view.graph import GraphType
from .values import Batch, Computed, Edges, Input, Value

_LEAST_NODES = 150
_EDGES_PER_NODE = 3
# The last nodes of a type have no edges, and the first is a hub.
_ISOLATED = 3
_HUB_SHARE = 0.05


def unusual_sizes(taken: Collection[int], least: int) -> Iterator[int]:
    """Primes, so that the length of an axis tells whose rows it counts."""
    for size in itertools.count(least):
        if size not in taken and all(size % each for each in range(2, math.isqrt(size) + 1)):
            yield size


@dataclass
class _Piece:
    """A batch of the probe: by type, the positions of its own rows and of all its nodes."""

    own: dict[GraphType, Tensor]
    around: dict[GraphType, Tensor]
    edge_index: dict[GraphType, Tensor]


class Probe:
    """It has loops, parallel edges, a hub and isolated nodes. `taken` are sizes to avoid."""

    def __init__(
        self, types: Sequence[GraphType], taken: Collection[int], device: torch.device
    ) -> None:
        self.device, self._random = device, np.random.default_rng(len(taken))
        nodes = [each for each in types if not each.is_edge_type]
        edges = [each for each in types if each.is_edge_type]
        self.counts = dict(zip(nodes, unusual_sizes(taken, _LEAST_NODES), strict=False))
        least_edges = _EDGES_PER_NODE * max(self.counts.values())
        self.counts |= zip(edges, unusual_sizes(taken, least_edges), strict=False)
        self.owners = {count: owner for owner, count in self.counts.items()}
        self._ends = {each: self._draw_edges(each) for each in edges}
        # What the latest check in batches raised.
        self.failure: str | None = None
        self._rows: dict[Input, Tensor] = {}
        self._pieces: dict[tuple[GraphType, ...], list[_Piece]] = {}

    def _draw_edges(self, owner: GraphType) -> NDArray[np.int64]:
        count, ends = self.counts[owner], Edges(owner).ends
        sources, targets = (
            self._random.integers(0, self.counts[end] - _ISOLATED, count) for end in ends
        )
        targets[self._random.random(count) < _HUB_SHARE] = 0
        # Of two weighted loops at one node, PyG keeps either.
        sources[sources == targets] += 1
        sources[:5] = targets[:5] = range(5)
        sources[-5:], targets[-5:] = sources[5:10], targets[5:10]
        return np.stack([sources, targets])

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array, device=self.device)

    def take_rows(self, value: Input, real: Tensor) -> None:
        """Real rows keep categories valid. Noise keeps equal rows from hiding a mix-up."""
        count = self.counts[value.owner]
        rows = real[torch.from_numpy(self._random.integers(0, len(real), count))]
        if rows.is_floating_point():
            rows = rows.double().nan_to_num(0, 0, 0)
            noise = torch.from_numpy(self._random.random(rows.shape))
            rows = rows + noise * (0.1 * float(rows.abs().mean()) or 1)
        self._rows[value] = rows

    def filled(self, leaf: Any) -> Any:
        """A new tensor each time, since a model may change its input."""
        if isinstance(leaf, Input):
            return self._rows[leaf].to(self.device, leaf.dtype, copy=True)
        return self._tensor(self._ends[leaf.owner]) if isinstance(leaf, Edges) else leaf

    def whole(self) -> Batch:
        edge_index = {owner: self._tensor(ends) for owner, ends in self._ends.items()}
        rows: dict[Value, Tensor] = {value: self.filled(value) for value in self._rows}
        return Batch(self.device, self.counts, self.counts, edge_index, rows, rows)

    def agrees_in_batches(
        self, value: Computed, expected: Tensor, known: Mapping[Value, Tensor]
    ) -> bool:
        """Whether batches give the rows that the whole graph gave. `known` has its parts."""

        def rows_at(parts: list[Value], places: dict[GraphType, Tensor]) -> dict[Value, Tensor]:
            none = torch.empty(0, dtype=torch.int64, device=self.device)
            return {
                part: known[part].index_select(part.axis, places.get(part.owner, none))
                for part in parts
            }

        key = (value.owner, *value.edge_types)
        if key not in self._pieces:
            self._pieces[key] = [self._piece(key, each) for each in self._cut(value.owner)]
        found, self.failure = torch.empty_like(expected), None
        for piece in self._pieces[key]:
            counts, around = (
                {owner: len(places) for owner, places in side.items()}
                for side in (piece.own, piece.around)
            )
            rows = rows_at(value.own, piece.own), rows_at(value.sources, piece.around)
            try:
                result = value.compute(Batch(self.device, counts, around, piece.edge_index, *rows))
                found.index_copy_(value.axis, piece.own[value.owner], result)
            except Exception as error:
                # A layer may object in any way to a batch, or to a pair in place of `x`.
                self.failure = repr(error)
                return False
        return is_close(found, expected)

    def _cut(self, owner: GraphType) -> list[NDArray[np.int64]]:
        """An isolated node alone, the hub alone, and the others in two shuffled parts."""
        last = self.counts[owner] - 1
        others = self._random.permutation(np.arange(1, last))
        return [np.array([last]), np.array([0]), *np.split(others, [last // 3])]

    def _piece(self, types: tuple[GraphType, ...], targets: NDArray[np.int64]) -> _Piece:
        owner, *edge_types = types
        places = {owner: {node: row for row, node in enumerate(targets.tolist())}}
        own, edge_index = {owner: self._tensor(targets)}, {}
        for edges in edge_types:
            sources = places.setdefault(Edges(edges).ends[0], {})
            # In the server's order, which is not that of the whole graph.
            chosen = sorted(
                (places[owner][target], source, position)
                for position, (source, target) in enumerate(self._ends[edges].T.tolist())
                if places[owner].get(target, len(targets)) < len(targets)
            )
            rows = [
                (sources.setdefault(source, len(sources)), target, position)
                for target, source, position in chosen
            ]
            table = self._tensor(np.array(rows, np.int64).reshape(-1, 3).T.copy())
            edge_index[edges], own[edges] = table[:2], table[2]
        around = {key: self._tensor(np.fromiter(rows, np.int64)) for key, rows in places.items()}
        return _Piece(own, around, edge_index)


def is_close(found: Tensor, expected: Tensor, share_of_ties: float = 0) -> bool:
    """To rounding. Rounding may also tip some comparisons, and so some whole numbers."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return int((found != expected).sum()) <= share_of_ties * expected.numel()
    precision = max(torch.finfo(expected.dtype).eps, torch.finfo(torch.float32).eps)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, 0, math.sqrt(precision) * scale, equal_nan=True)
