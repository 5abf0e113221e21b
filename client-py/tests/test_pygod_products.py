"""The sums over a structure product, against the dense matrices that they avoid."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

pytest.importorskip("pygod", reason="PyGOD is not installed")

from hopfeed.pygod import _products

NODES, SEEDS = 50, 20


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_products, "_BLOCK_CELLS", 1)
    monkeypatch.setattr(_products, "_LEAST_ROWS", 7)
    torch.manual_seed(0)


def edges_from_seeds(count):
    """Many are parallel, and some are loops."""
    return torch.stack([torch.randint(SEEDS, (count,)), torch.randint(NODES, (count,))])


def dense(edges):
    return torch.zeros(SEEDS, NODES).index_put(tuple(edges), torch.ones(()), accumulate=True)


def assert_alike(fast, plain, h):
    """In value, and in the gradient of a random mix of the values."""
    torch.testing.assert_close(fast, plain, rtol=1e-4, atol=1e-6)
    mix = torch.rand_like(plain)
    [own], [expected] = (torch.autograd.grad(each, h, mix) for each in (fast, plain))
    torch.testing.assert_close(own, expected, rtol=1e-3, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("count", [0, 400])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_squared_errors(sigmoid, count):
    h, edges = torch.randn(NODES, 8, requires_grad=True), edges_from_seeds(count)
    product = h[:SEEDS] @ h.T
    plain = ((product.sigmoid() if sigmoid else product) - dense(edges)).square().sum(1)
    assert_alike(_products.squared_errors(h, SEEDS, edges, sigmoid), plain, h)


def test_a_perfect_reconstruction_has_no_error_and_a_finite_gradient():
    rotation = torch.linalg.qr(torch.randn(5, 5)).Q
    h = rotation[torch.arange(NODES) % 5].requires_grad_()
    edges = (h[:SEEDS] @ h.T > 0.5).nonzero().T
    distances = _products.squared_errors(h, SEEDS, edges, sigmoid=False).sqrt()
    assert distances.max() < 1e-5
    assert torch.autograd.grad(distances.sum(), h)[0].isfinite().all()


# Whole numbers make the logits exact. The larger ones saturate the sigmoid at both ends.
@pytest.mark.parametrize("scale", [0.25, 4.0])
@pytest.mark.parametrize("target", [0, 1])
def test_the_mean_over_the_rows_of_each_edge(target, scale):
    h = (scale * torch.randint(-2, 3, (NODES, 8))).requires_grad_()
    edge_index = edges_from_seeds(60)
    rows = (h @ h.T).sigmoid()[edge_index]
    plain = binary_cross_entropy(rows, torch.full_like(rows, target))
    cell = _products.ENTROPY_TO_ONE if target else _products.ENTROPY_TO_ZERO
    assert_alike(_products.mean_over_ends(h, edge_index, cell), plain, h)


def test_without_edges_the_mean_is_zero():
    h = torch.randn(NODES, 8, requires_grad=True)
    mean = _products.mean_over_ends(h, edges_from_seeds(0), _products.ENTROPY_TO_ONE)
    assert mean == 0
    assert not torch.autograd.grad(mean, h)[0].any()


def test_entropies_count_parallel_edges_once():
    h, edges = torch.randn(NODES, 8), edges_from_seeds(400)
    linked = dense(edges).clamp(max=1)
    cells = binary_cross_entropy((h[:SEEDS] @ h.T).sigmoid(), linked, reduction="none")
    torch.testing.assert_close(_products.linked_entropies(h, SEEDS, edges), (cells * linked).sum(1))
