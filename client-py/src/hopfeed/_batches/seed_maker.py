"""What a batch says about its seeds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.type_keys import TypeKey
from .._seeds.seeds import Seeds
from .._seeds.values import TASK_LABELS, Listed, ListedByType
from .._transport.reply import Key, Reply, numpy_dtype
from .._view.graph import Column, GraphType
from .._view.storage import Local
from .delivery import Delivery

SeedValues = dict[str, Column | Local | Listed | ListedByType]
_OfOneType = dict[str, Column | Local | Listed]


@dataclass(slots=True)
class BatchSeeds:
    # Of the seeds, or the positive links.
    count: int
    # `input_id`, and where they apply `padding` and `seed_time`. For links also `edge_label`,
    # `edge_label_id` and `edge_label_index`, which alone covers the negatives too.
    values: dict[str, Any]
    # The columns that the loader asked for the seeds alone.
    columns: dict[str, Any]
    # The reply's arrays, which are on the host wherever the batch is.
    arrays: dict[Key, NDArray[Any]]
    # Of `count`, those at the end that only fill a fixed shape.
    num_padded: int = 0


# By the key of each type that the list of seeds has, even if this batch has none of it.
SeedsByType = dict[TypeKey, BatchSeeds]


@dataclass(slots=True)
class Pick:
    """The seeds of one batch, as far as the client knows them before the reply."""

    count: int
    # Those from here on are padding.
    num_real: int
    # In the list of seeds.
    positions: NDArray[np.int64] | None
    # Where the list has several types, which of them each seed is of.
    types: NDArray[np.intp] | None = None
    times: NDArray[Any] | None = None

    def of_type(self, seeds: Seeds, owner: GraphType) -> "Pick":
        if self.types is None or self.positions is None:
            return self
        is_own = self.types == seeds.owners.index(owner)
        count, num_real = int(is_own.sum()), int(is_own[: self.num_real].sum())
        times = None if self.times is None else self.times[is_own]
        return Pick(count, num_real, self.positions[is_own], None, times)


class SeedMaker:
    """For the seeds of one type. Made at the start of each epoch, like a `BatchMaker`."""

    def __init__(
        self,
        seeds: Seeds,
        owner: GraphType,
        values: SeedValues,
        columns: SeedValues,
        marks_padding: bool,
        has_roots: bool,
        delivery: Delivery,
    ) -> None:
        """`has_roots`: the seeds are not the first rows, so a batch says where they are."""
        self._seeds, self.owner, self._has_roots = seeds, owner, has_roots
        self._values, self._columns = self._own(values), self._own(columns)
        self._marks_padding, self.delivery = marks_padding, delivery
        wanted = [*self._values.values(), *self._columns.values()]
        self.stored = list(dict.fromkeys(each for each in wanted if isinstance(each, Column)))
        named = [*self._values.items(), *self._columns.items()]
        self.assigned = [name for name, each in named if isinstance(each, Local)]
        is_listed = any(isinstance(each, Listed) for each in wanted)
        self.needs_positions = seeds.input_id_is_position or is_listed

    def _own(self, values: SeedValues) -> _OfOneType:
        own: _OfOneType = {}
        for name, each in values.items():
            if not isinstance(each, ListedByType):
                own["y" if name == TASK_LABELS else name] = each
            elif self.owner in each.values:
                first = self._seeds.first_position(self.owner)
                own[name] = Listed(each.values[self.owner], first)
        return own

    def held(self) -> list[tuple[str, Any]]:
        """By name, the values in this process of which it takes rows."""
        wanted = [*self._values.items(), *self._columns.items()]
        return [(name, each.value) for name, each in wanted if not isinstance(each, Column)]

    def convert(self, reply: Reply, pick: Pick) -> BatchSeeds:
        seeds, pick = self._seeds, pick.of_type(self._seeds, self.owner)
        arrays: dict[str, NDArray[Any]] = {}
        if "input_id" not in self._values:
            by_position = seeds.input_id_is_position
            ids = self._positions(reply, pick) if by_position else self._ids(reply, pick)
            arrays["input_id"] = ids.copy()
        if self._has_roots:
            arrays["root_n_id"] = self._roots(reply)
        if self._marks_padding:
            arrays["padding"] = np.arange(pick.count) >= pick.num_real
        if pick.times is not None:
            arrays["seed_time"] = pick.times
        if seeds.owner.is_edge_type:
            arrays["edge_label_index"] = reply.arrays[self.owner.name, "input/pairs"]
            if seeds.has_columns:
                arrays["edge_label_id"] = self._ids(reply, pick)
        values = {name: self.delivery.converted(name, each) for name, each in arrays.items()}
        values |= self._rows(reply, pick, self._values)
        return BatchSeeds(pick.count, values, self._rows(reply, pick, self._columns), reply.arrays)

    def _rows(self, reply: Reply, pick: Pick, wanted: _OfOneType) -> dict[str, Any]:
        values = {}
        for name, each in wanted.items():
            if isinstance(each, Column):
                rows = self._stored_rows(reply, pick, each)
                values[name] = self.delivery.converted(name, rows, each.dtype)
            elif isinstance(each, Listed):
                positions = self._positions(reply, pick) - each.first
                values[name] = self.delivery.joined(name, each.value, positions)
            else:
                values[name] = self.delivery.joined(name, each.value, self._ids(reply, pick))
        return values

    def _stored_rows(self, reply: Reply, pick: Pick, column: Column) -> NDArray[Any]:
        if self._seeds.counts and not pick.count:
            # A batch without seeds of this type may not have asked for them.
            return np.empty((0, *column.shape[1:]), numpy_dtype(column.dtype))
        # The rows are copied, since one column may be both the label and the time.
        return reply.arrays[column.owner.name, f"seed/{column.name}"].copy()

    def _positions(self, reply: Reply, pick: Pick) -> NDArray[np.int64]:
        if pick.positions is not None:
            return pick.positions
        return reply.arrays[self._seeds.list_owner.name, "input/position"]

    def _roots(self, reply: Reply) -> NDArray[np.int64]:
        """A batch without seeds of this type may not have asked for them."""
        return reply.arrays.get((self.owner.name, "input/rows"), np.empty(0, np.int64))

    def _ids(self, reply: Reply, pick: Pick) -> NDArray[np.int64]:
        owner = self.owner
        ids = reply.arrays[owner.name, "input/e_id" if owner.is_edge_type else "n_id"]
        rows = self._roots(reply) if self._has_roots else slice(pick.count)
        return ids[rows].astype(np.int64, copy=False)
