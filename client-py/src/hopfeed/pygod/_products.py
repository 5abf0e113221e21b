"""Sums over the cells of the product `h @ h.T`, in memory that follows `h` and not the product."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A block of this many cells stays in the processor's cache.
_BLOCK_CELLS = 1 << 19
# With fewer rows, a matrix product is slow.
_LEAST_ROWS = 64
# The limits in torch's `binary_cross_entropy`, which decide its value where a sigmoid saturates.
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12


class Cell(NamedTuple):
    """A function of a cell's sigmoid, and its slope in the logit. Both may overwrite the input."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def _entropy_slope(chance: Tensor, target: int) -> Tensor:
    damping = (1 - chance).mul_(chance).div_(_LEAST_VARIANCE).clamp_(max=1)
    return chance.sub_(target).mul_(damping)


SQUARE = Cell(lambda p: p.square_(), lambda p: (1 - p).mul_(p.square_()).mul_(2))
ENTROPY_TO_ONE = Cell(lambda p: p.log_().clamp_(_LEAST_LOG).neg_(), lambda p: _entropy_slope(p, 1))
ENTROPY_TO_ZERO = Cell(lambda p: ENTROPY_TO_ONE.value(1 - p), lambda p: _entropy_slope(p, 0))


def _sigmoid_blocks(rows: Tensor, h: Tensor) -> Iterator[tuple[slice, Tensor]]:
    step = max(_BLOCK_CELLS // len(h), _LEAST_ROWS)
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        yield block, (rows[block] @ h.T).sigmoid_()


class _RowSums(torch.autograd.Function):
    """The backward pass computes each block again, so none is kept."""

    @staticmethod
    def forward(context: Any, rows: Tensor, h: Tensor, cell: Cell) -> Tensor:
        context.save_for_backward(rows, h)
        context.cell = cell
        sums = rows.new_empty(len(rows))
        for block, chances in _sigmoid_blocks(rows, h):
            sums[block] = cell.value(chances).sum(1)
        return sums

    @staticmethod
    def backward(context: Any, of_sums: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, h = context.saved_tensors
        of_rows, of_h = torch.empty_like(rows), torch.zeros_like(h)
        for block, chances in _sigmoid_blocks(rows, h):
            slopes, scale = context.cell.slope(chances), of_sums[block, None]
            of_rows[block] = slopes @ h * scale
            of_h.addmm_(slopes.T, rows[block] * scale)
        return of_rows, of_h, None


def row_sums(rows: Tensor, h: Tensor, cell: Cell) -> Tensor:
    """`cell.value(sigmoid(rows @ h.T)).sum(1)`."""
    sums: Tensor = _RowSums.apply(rows, h, cell)
    return sums


def _linked_cells(h: Tensor, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each pair that `edges` join: its row, its cell of the product, and its count of edges."""
    cells, counts = torch.unique(edges[0] * len(h) + edges[1], return_counts=True)
    rows = cells // len(h)
    # One gather, since the gradient of each is as large as `h`.
    ends = h.index_select(0, torch.cat([rows, cells % len(h)]))
    sources, targets = ends.view(2, len(rows), h.shape[1])
    return rows, (sources * targets).sum(1), counts


def squared_errors(h: Tensor, seeds: int, seed_edges: Tensor, sigmoid: bool) -> Tensor:
    """For each seed, the squared distance from its row of the product to its row of edge counts.

    That is the row's own sum of squares, corrected at the few cells that have edges.
    """
    # The correction cancels most of the sum where the reconstruction is good.
    wide = h.double()
    rows, cells, counts = _linked_cells(wide, seed_edges)
    if sigmoid:
        squares, cells = row_sums(h[:seeds], h, SQUARE).double(), cells.sigmoid()
    else:
        # |H s|^2 is s' (H' H) s, and H' H is only as large as the width squared.
        of_seeds = wide[:seeds]
        squares = (of_seeds @ (wide.T @ wide) * of_seeds).sum(1)
    errors = squares.index_add(0, rows, counts * (counts - 2 * cells)).to(h.dtype)
    # Rounding may leave it below zero, and a square root has no slope at zero.
    return errors.clamp(torch.finfo(h.dtype).tiny)


def linked_entropies(h: Tensor, seeds: int, seed_edges: Tensor) -> Tensor:
    """For each seed, the cross-entropy of the sigmoids of its cells that have edges, summed."""
    rows, cells, _ = _linked_cells(h, seed_edges)
    return h.new_zeros(seeds).index_add(0, rows, ENTROPY_TO_ONE.value(cells.sigmoid()))


def mean_over_ends(h: Tensor, edge_index: Tensor, cell: Cell) -> Tensor:
    """`cell.value(sigmoid(h @ h.T)[edge_index]).mean()`, and zero without edges.

    That index takes the whole row of each end of each edge, so a row counts as often as it is one.
    """
    ends, counts = torch.unique(edge_index, return_counts=True)
    shares: Tensor = counts.to(h.dtype) / (edge_index.numel() * len(h))
    return row_sums(h.index_select(0, ends), h, cell) @ shares
