"""The hops that the server can take by itself, and the same hops in torch."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch_geometric.utils import add_remaining_self_loops

from .._transport import messages
from .values import Around, Computed, Edges, RowCount, Value


@dataclass(frozen=True)
class Normalisation:
    """Stands for the weights that PyG's `gcn_norm` gives."""

    edges: Edges
    weight: Value | None
    adds_loops: bool
    is_improved: bool


class Sum(Computed):
    """Of the rows of a node's in-neighbours. One with a `normalisation` has to be `expanded`."""

    def __init__(
        self,
        source: Value,
        edges: Edges,
        weight: Value | None = None,
        *,
        is_mean: bool = False,
        without_loops: bool = False,
        normalisation: Normalisation | None = None,
    ) -> None:
        target = edges.ends[1]
        arguments = (Around(source), edges, weight, RowCount(target))
        super().__init__(target, source.shape, source.dtype, self._sum, arguments)
        self.source, self.edges, self.weight = source, edges, weight
        self.is_mean, self.without_loops, self.normalisation = is_mean, without_loops, normalisation

    def of(self, source: Value, weight: Value | None) -> "Sum":
        """The same sum of other rows."""
        options = ("is_mean", "without_loops", "normalisation")
        return Sum(source, self.edges, weight, **{name: getattr(self, name) for name in options})

    def neighborhood(self) -> messages.Neighborhood:
        return _neighborhood(self.edges, "MEAN" if self.is_mean else "SUM", self.without_loops)

    def of_table(self, table: Tensor, n_id: Tensor, edge_index: Tensor, count: int) -> Tensor:
        """Flat rows. The table has a row for every node, and `n_id` names the batch's sources."""
        sources, targets = edge_index[:, _chosen(edge_index, self.without_loops)]
        if table.dtype == torch.float32:
            return self._reduced(table, n_id[sources], targets, None, count)
        return self._reduced(table.index_select(0, n_id).float(), sources, targets, None, count)

    def _sum(self, rows: Tensor, edge_index: Tensor, weight: Tensor | None, count: int) -> Tensor:
        chosen = _chosen(edge_index, self.without_loops)
        sources, targets = edge_index[:, chosen]
        rows = self.flattened(rows).to(torch.promote_types(self.dtype, torch.float32))
        weight = None if weight is None else weight.view(-1)[chosen].to(rows.dtype)
        return self.unflattened(self._reduced(rows, sources, targets, weight, count))

    def _reduced(
        self, rows: Tensor, sources: Tensor, targets: Tensor, weight: Tensor | None, count: int
    ) -> Tensor:
        degrees = torch.bincount(targets, minlength=count)
        # It makes no row for each edge, as a gather and a scatter would.
        total = torch.nn.functional.embedding_bag(
            sources, rows, degrees.cumsum(0) - degrees, mode="sum", per_sample_weights=weight
        )
        return total / degrees.clamp(min=1)[:, None] if self.is_mean else total


class Degree(Computed):
    def __init__(self, edges: Edges, without_loops: bool = False) -> None:
        target = edges.ends[1]
        super().__init__(target, (-1,), torch.int64, self._count, (edges, RowCount(target)))
        self.edges, self.without_loops = edges, without_loops

    def neighborhood(self) -> messages.Neighborhood:
        return _neighborhood(self.edges, "COUNT", self.without_loops)

    def _count(self, edge_index: Tensor, count: int) -> Tensor:
        targets = edge_index[1, _chosen(edge_index, self.without_loops)]
        return torch.bincount(targets, minlength=count)


def _neighborhood(
    edges: Edges, reduction: messages.Reduction, without_loops: bool
) -> messages.Neighborhood:
    return {"edge_type": edges.owner.name, "reduction": reduction, "without_loops": without_loops}


def _chosen(edge_index: Tensor, without_loops: bool) -> Tensor:
    """The positions of the edges that count, by target."""
    order = edge_index[1].argsort(stable=True)
    return order[(edge_index[0] != edge_index[1])[order]] if without_loops else order


def node_factors(norm: Normalisation, weight: Value | None, dtype: torch.dtype) -> Value:
    """For each node, its degree to the power -1/2, and the weight of the loop that it is given."""
    target, dtype = norm.edges.ends[1], torch.promote_types(dtype, torch.float32)
    if weight is None:
        degree = Degree(norm.edges, without_loops=norm.adds_loops)
        return Computed(target, (-1, 2), dtype, _counted_factors, (degree, norm.adds_loops, dtype))
    arguments = (norm.edges, weight, RowCount(target), dtype)
    return Computed(target, (-1, 2), dtype, partial(_weighted_factors, norm), arguments)


def _counted_factors(degrees: Tensor, adds_loops: bool, dtype: torch.dtype) -> Tensor:
    # Without weights, PyG gives loops the weight 1 even where it is asked for `improved`.
    return _factors(degrees.to(dtype), torch.full_like(degrees, adds_loops, dtype=dtype))


def _weighted_factors(
    norm: Normalisation, edge_index: Tensor, weight: Tensor, count: int, dtype: torch.dtype
) -> Tensor:
    weight = weight.view(-1).to(dtype)
    loops = weight.new_zeros(count)
    if norm.adds_loops:
        fill = 2.0 if norm.is_improved else 1.0
        edge_index, weight = add_remaining_self_loops(edge_index, weight, fill, count)
        edge_index, weight, loops = edge_index[:, :-count], weight[:-count], weight[-count:]
    return _factors(weight.new_zeros(count).index_add_(0, edge_index[1], weight), loops)


def _factors(degrees: Tensor, loops: Tensor) -> Tensor:
    scales = (degrees + loops).pow(-0.5)
    return torch.stack([scales.masked_fill(scales == torch.inf, 0), loops], dim=1)


def expanded(total: Sum, factors: Value) -> Value:
    """A normalised sum as a plain one, of rows that are scaled before it and again after it."""
    assert total.normalisation
    like = (total.owner, total.shape, total.dtype)
    along_rows = [-1 if size == -1 else 1 for size in total.shape]

    def column(factors: Tensor, index: int) -> Tensor:
        return factors[:, index].to(total.dtype).view(along_rows)

    def before(rows: Tensor, factors: Tensor) -> Tensor:
        return rows * column(factors, 0)

    def after(others: Tensor, own: Tensor | None, factors: Tensor) -> Tensor:
        return before(others if own is None else others.addcmul(own, column(factors, 1)), factors)

    adds_loops = total.normalisation.adds_loops
    scaled = Computed(*like, before, (total.source, factors))
    others = Sum(scaled, total.edges, total.weight, without_loops=adds_loops)
    return Computed(*like, after, (others, scaled if adds_loops else None, factors))
