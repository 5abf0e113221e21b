"""Makes a recorded model cheaper to run, by changes that alter only its rounding."""

from collections import Counter
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .sums import Sum, expanded, node_factors
from .trees import leaves, mapped
from .values import Around, Computed, Operation, Value, in_order


def rewritten(outputs: Any) -> Any:
    """`outputs` is a tree of values. They are used up."""
    factors = cache(node_factors)

    def expand(value: Computed, users: Counter[Value]) -> Value:
        if isinstance(value, Sum) and value.normalisation:
            return expanded(value, factors(value.normalisation, value.weight, value.dtype))
        return value

    return _with_each(expand, _with_each(_narrowed, outputs))


def _with_each(change: Any, outputs: Any) -> Any:
    wanted = leaves(outputs)
    computed = [value for value in in_order(wanted) if isinstance(value, Computed)]
    users = Counter([*wanted, *(part for each in computed for part in each.own + each.sources)])
    replaced: dict[Value, Value] = {}

    def current(leaf: Any) -> Any:
        if isinstance(leaf, Around):
            return Around(current(leaf.inner))
        return replaced.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    for value in computed:
        if isinstance(value, Sum):
            updated: Computed = value.of(current(value.source), current(value.weight))
        else:
            value.arguments, updated = mapped(current, value.arguments), value
        replaced[value] = change(updated, users)
        users[replaced[value]] = users[value]
    return mapped(current, outputs)


def _narrowed(value: Computed, users: Counter[Value]) -> Value:
    """A sum costs edges times width, so a linear map goes on the side where the sum is narrower."""
    if isinstance(value, Sum) and users[value.source] == 1 and (parts := _linear(value.source)):
        rows, weight, bias = parts
        if bias is None and rows.width < value.width:
            return _mapped_by(weight, value.of(rows, value.weight))
    if not (parts := _linear(value)):
        return value
    rows, weight, bias = parts
    sums = []
    while isinstance(rows, Sum) and users[rows] == 1 and value.width < rows.width:
        sums.append(rows)
        rows = rows.source
    if not sums:
        return value
    result: Value = _mapped_by(weight, rows)
    for total in reversed(sums):
        result = total.of(result, total.weight)
    if bias is None:
        return result
    return Computed(value.owner, value.shape, value.dtype, torch.add, (result, bias))


def _linear(value: Value) -> tuple[Value, Tensor, Tensor | None] | None:
    """The rows, weight and bias of a plain linear layer."""
    if not (isinstance(value, Computed) and value.function == Operation(linear)):
        return None
    args, kwargs = value.arguments
    padded: list[Any] = [*args, None, None]
    rows, weight, bias = padded[:3]
    is_plain = not kwargs and value.own == [rows] and isinstance(weight, Tensor)
    if is_plain and rows.shape == (-1, weight.size(-1)) and rows.dtype == value.dtype:
        return (rows, weight, bias) if weight.dim() == 2 else None
    return None


def _mapped_by(weight: Tensor, rows: Value) -> Computed:
    shape = (-1, len(weight))
    return Computed(rows.owner, shape, rows.dtype, Operation(linear), ((rows, weight), {}))
