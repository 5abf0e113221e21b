"""A model as a graph of values, each with a row for every node or edge of one type."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._view.graph import Column, GraphType
from .._view.storage import Local
from .trees import leaves, mapped


@dataclass(eq=False)
class Value:
    """`shape` has -1 for the rows."""

    owner: GraphType
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def axis(self) -> int:
        return self.shape.index(-1)

    @property
    def width(self) -> int:
        return -math.prod(self.shape)

    def shape_for(self, rows: int) -> tuple[int, ...]:
        return tuple(rows if size == -1 else size for size in self.shape)

    def flattened(self, tensor: Tensor) -> Tensor:
        """As a table holds it."""
        return tensor.movedim(self.axis, 0).reshape(tensor.size(self.axis), self.width)

    def unflattened(self, rows: Tensor) -> Tensor:
        others = (size for size in self.shape if size != -1)
        return rows.reshape(len(rows), *others).movedim(0, self.axis).to(self.dtype).contiguous()


@dataclass(eq=False)
class Input(Value):
    """A column of the view. Without one, the node numbers."""

    column: Column | Local | None


@dataclass(frozen=True)
class Edges:
    """Stands for `edge_index` in a function's arguments."""

    owner: GraphType

    @property
    def ends(self) -> tuple[GraphType, GraphType]:
        types = self.owner.graph.types
        return types[self.owner.key[0]], types[self.owner.key[2]]


@dataclass(frozen=True)
class RowCount:
    owner: GraphType


@dataclass(frozen=True)
class Around:
    """Of all the batch's nodes, targets first. A bare value or count is of the targets alone."""

    inner: Value | RowCount


@dataclass
class Batch:
    """Some targets, all their in-edges of some types, and the rows that are known so far."""

    device: torch.device
    # Of the targets and the edges. A type that is missing has none.
    counts: dict[GraphType, int]
    counts_around: dict[GraphType, int]
    edge_index: dict[GraphType, Tensor]
    rows: dict[Value, Tensor] = field(default_factory=dict)
    rows_around: dict[Value, Tensor] = field(default_factory=dict)

    def filled(self, leaf: Any) -> Any:
        match leaf:
            case Value():
                return self.rows[leaf]
            case RowCount(owner):
                return self.counts.get(owner, 0)
            case Around(RowCount(owner)):
                return self.counts_around.get(owner, 0)
            case Around(Value() as value):
                return self.rows_around[value]
            case Edges(owner) if owner in self.edge_index:
                return self.edge_index[owner]
            case Edges():
                return torch.empty(2, 0, dtype=torch.int64, device=self.device)
        return leaf


@dataclass(eq=False)
class Computed(Value):
    """What `function(*arguments)` gives. It is a hop if it looks beyond a node's own rows."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]

    @property
    def own(self) -> list[Value]:
        return list(dict.fromkeys(leaves(self.arguments, Value)))

    @property
    def sources(self) -> list[Value]:
        inner = [each.inner for each in leaves(self.arguments, Around)]
        return list(dict.fromkeys(leaves(inner, Value)))

    @property
    def edge_types(self) -> list[GraphType]:
        """Those whose edges lead to its nodes."""
        edges = leaves(self.arguments, Edges)
        return list(dict.fromkeys(each.owner for each in edges if each.ends[1] is self.owner))

    @property
    def is_hop(self) -> bool:
        return bool(leaves(self.arguments, Around | Edges))

    def compute(self, batch: Batch) -> Tensor:
        count = batch.counts.get(self.owner, 0)
        if not count:
            return torch.empty(self.shape_for(0), dtype=self.dtype, device=batch.device)
        if self.edge_types and not any(batch.counts.get(each) for each in self.edge_types):
            batch = self._with_spare_edge(batch)
        result = self.function(*mapped(batch.filled, self.arguments))
        if result.dim() == len(self.shape) and self.is_hop:
            result = result.narrow(self.axis, 0, count)
        # A `squeeze()` also takes away the rows' axis where a batch has one row.
        return result.reshape(self.shape_for(count))

    def _with_spare_edge(self, batch: Batch) -> Batch:
        """Some layers fail without edges. This one joins made-up nodes, so no result feels it."""
        edges, count = self.edge_types[0], batch.counts[self.owner]
        source = Edges(edges).ends[0]
        counts = {source: 1, edges: 1, self.owner: count + 1}

        def padded(value: Value, rows: Tensor) -> Tensor:
            spare = rows.new_zeros(value.shape_for(int(value.owner in counts)))
            kept = rows.narrow(value.axis, 0, count if value.owner is self.owner else 0)
            return torch.cat([kept, spare], value.axis)

        ends = torch.tensor([[counts[source] - 1], [count]], device=batch.device)
        own = {value: padded(value, batch.rows[value]) for value in self.own}
        around = {value: padded(value, batch.rows_around[value]) for value in self.sources}
        return Batch(batch.device, counts, counts, {edges: ends}, own, around)


@dataclass(frozen=True)
class Operation:
    """One tensor of what a recorded call gave, or else of the arguments that it changed."""

    function: Callable[..., Any]
    index: int = 0
    is_in_place: bool = False

    def __call__(self, args: Any, kwargs: Any) -> Tensor:
        if self.is_in_place:
            args, kwargs = mapped(_copied, (args, kwargs))
        tensor: Tensor = leaves((self.function(*args, **kwargs), args, kwargs), Tensor)[self.index]
        return tensor


def _copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def in_order(
    wanted: Iterable[Value],
    parts_of: Callable[[Computed], list[Value]] = lambda value: value.own + value.sources,
) -> list[Value]:
    """These and all that they are made of, each after its parts."""
    done: dict[Value, None] = {}
    # A deep model would overflow Python's stack.
    stack = [(value, False) for value in wanted][::-1]
    while stack:
        value, are_parts_done = stack.pop()
        if are_parts_done or value in done or not isinstance(value, Computed):
            done[value] = None
        else:
            stack += [(value, True), *((part, False) for part in parts_of(value))]
    return list(done)
