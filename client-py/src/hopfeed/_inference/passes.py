"""Cuts the values into passes over the nodes of one type, with tables between them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from .._tables.rows import DTYPES
from .._view.graph import Column, GraphType
from .sums import Degree, Sum
from .values import Computed, Input, Value, in_order

TABLE_DTYPES: dict[torch.dtype, str] = {getattr(torch, name): name for name in DTYPES}


@dataclass(eq=False)
class Pass:
    owner: GraphType
    # Rows that come with a batch: those of its targets and edges, and those of all its nodes.
    received: list[Value] = field(default_factory=list)
    received_around: list[Value] = field(default_factory=list)
    # Sums that the server takes, as part of `received`. Others there come from their tables.
    sums: list[Sum] = field(default_factory=list)
    # Those of `sums` whose rows are in a scratch file, so that this process has to take them.
    scratch_sums: list[Sum] = field(default_factory=list)
    steps: list[Computed] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    # The output's key, and its value.
    result: tuple[Hashable, Value] | None = None

    @property
    def edge_types(self) -> list[GraphType]:
        """Those whose edges travel."""
        steps = [*self.steps, *(each for each in self.scratch_sums if each.owner is self.owner)]
        return list(dict.fromkeys(each for step in steps for each in step.edge_types))

    @property
    def read(self) -> list[Value]:
        return [*self.received, *self.received_around, *(each.source for each in self.sums)]


def is_float_column(value: Value) -> bool:
    column = value.column if isinstance(value, Input) else None
    return isinstance(column, Column) and column.dtype in DTYPES


class Planner:
    """A value's level is the number of passes that have to be over before it can be computed."""

    def __init__(self, outputs: Mapping[Hashable, Value], reduce_on_server: bool) -> None:
        self._outputs, self._reduces_on_server = outputs, reduce_on_server
        self._values = in_order(outputs.values())
        self._levels: dict[Value, int] = {}
        # Those that get a table, as an ordered set.
        self._kept: dict[Value, None] = {}
        for value in self._values:
            self._levels[value] = 0
            if not isinstance(value, Computed) or isinstance(value, Degree):
                continue
            levels = [self._levels[each] for each in value.own]
            levels += [self._levels[each] + 1 for each in value.sources]
            self._levels[value] = max([*levels, value.is_hop])
            for source in value.sources:
                is_at_hand = is_float_column if self._is_on_server(value) else _is_input
                if not is_at_hand(source):
                    self._kept[source] = None

    def _is_on_server(self, value: Value) -> bool:
        is_plain = isinstance(value, Sum) and value.weight is None
        return self._reduces_on_server and is_plain and value.dtype in TABLE_DTYPES

    def passes(self) -> list[Pass]:
        """They are planned from the last, since each decides what earlier ones have to keep."""
        backward = []
        for level in range(max(self._levels.values()), -1, -1):
            for key, value in reversed(list(self._outputs.items())):
                if self._levels[value] == level:
                    backward.append(self._planned(Pass(value.owner, result=(key, value)), level))
            kept = [value for value in self._kept if self._levels[value] == level]
            for owner in dict.fromkeys(value.owner for value in kept):
                written = [value for value in kept if value.owner is owner]
                backward.append(self._planned(Pass(owner, written=written), level))
        return backward[::-1]

    def _planned(self, plan: Pass, level: int) -> Pass:
        worth_keeping = self._worth_keeping()
        wanted = [plan.result[1]] if plan.result else plan.written

        def is_kept(value: Value) -> bool:
            if self._levels[value] < level:
                return value in worth_keeping
            return plan.result is not None and value in self._kept

        def is_received(value: Value) -> bool:
            return isinstance(value, Input | Degree) or is_kept(value) or self._is_on_server(value)

        for value in in_order(wanted, lambda each: [] if is_received(each) else each.own):
            if not is_received(value):
                assert isinstance(value, Computed)
                plan.steps.append(value)
                continue
            plan.received.append(value)
            if isinstance(value, Computed) and not isinstance(value, Degree) and is_kept(value):
                self._kept[value] = None
            elif isinstance(value, Sum):
                plan.sums.append(value)
        plan.received_around = list(dict.fromkeys(s for step in plan.steps for s in step.sources))
        return plan

    def _worth_keeping(self) -> set[Value]:
        """What a later pass should read from a table, and not compute again from its parts."""
        costs: dict[Value, int] = {}
        worth = set(self._kept)
        for value in self._values:
            size = value.width * value.dtype.itemsize
            if not isinstance(value, Computed) or isinstance(value, Degree) or value in self._kept:
                costs[value] = size
                continue
            # A new table is written as well as read.
            again = sum(costs[part] for part in value.own)
            if not value.owner.is_edge_type and (value.is_hop or 2 * size < again):
                worth.add(value)
            costs[value] = 2 * size if value in worth else again
        return worth


def _is_input(value: Value) -> bool:
    return isinstance(value, Input)
