"""What the batches of one epoch hold, and how each is made from its reply."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.cuda import pin_values
from .._base.errors import ArgumentError
from .._batches.aggregate import find_aggregated, transform_both
from .._batches.batch import Attributes
from .._batches.delivery import Delivery
from .._batches.maker import BatchMaker, Chosen
from .._batches.quantizing import quantized_columns
from .._batches.seed_maker import Pick, SeedMaker, SeedsByType, SeedValues
from .._draws.sources import find_column
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .._view.graph import GraphType
from .extras import Extras
from .options import Options
from .padding import Padding


@dataclass(frozen=True)
class Wanted:
    """What a kind of loader wants in its batches, of the view as it is now."""

    # For all rows, and of the seeds' type for the seeds alone.
    columns: Chosen
    seed_columns: Collection[str]
    seed_values: SeedValues
    extras: Extras
    # Makes the object that the loader yields.
    assemble: Callable[[Attributes, SeedsByType], Any]


class Contents:
    def __init__(
        self, data: RemoteData, options: Options, wanted: Wanted, times: SeedValues
    ) -> None:
        self.extras, self._assemble = wanted.extras, wanted.assemble
        self._is_aggregated, self._pins = options.aggregate is not None, options.pins
        self._marks_repeats = options.batching.ranks.is_given and not options.selection.has_seeds
        self.maker = BatchMaker(
            data,
            wanted.columns,
            find_aggregated(data, options.aggregate, options.fanouts),
            options.edge_ids,
            options.sampling,
            options.selection,
            options.format,
            options.device,
            is_for_blocks=options.layout is not None,
            pins=options.pins,
        )
        self._seed_makers = {
            owner.key: _seed_maker(data, options, owner, wanted, times)
            for owner in options.seeds.owners
            if options.selection.has_seeds
        }
        makers = self._seed_makers.values()
        self.needs_positions = any(maker.needs_positions for maker in makers)
        # The stored columns that are read for the seeds alone, and all others.
        self.seed_columns = [column for maker in makers for column in maker.stored]
        self.columns = self.maker.used() + self.extras.columns
        self.quantized = quantized_columns(data, options.transfer_dtype, self.columns)
        # The values of this process that are read by number: their names, their types, and whether
        # only the seeds' rows are.
        self.assigned = [
            (name, each.owner, False)
            for part in self.maker.parts.values()
            for name, each in part.local.items()
            if each.owner
        ]
        self.assigned += [(name, each.owner, True) for each in makers for name in each.assigned]
        if not options.dequantize:
            self._keep_quantized()
        self._padding = options.shapes and Padding(
            options.shapes, options, self.maker, self._seed_makers
        )

    def _keep_quantized(self) -> None:
        if not self.quantized:
            raise ArgumentError(
                "dequantize=False delivers quantized rows, and this loader is sent none; pass "
                "transfer_dtype, or leave it out"
            )
        if not self.quantized.keys().isdisjoint(self.extras.columns):
            raise ArgumentError(
                "history subtracts stored rows from the batch's, so it cannot be combined with "
                "dequantize=False; leave one out"
            )
        self.maker.keep_quantized(self.quantized)

    def staged(self) -> dict[Key, Any]:
        """The tensors of a reply that go to another device, or with None to pinned memory."""
        devices = ({} if self.extras.is_whole_batch else self.maker.staged()) | self.extras.staged()
        return {key: device for key, device in devices.items() if device or self._pins}

    def check_assigned(self, reply: Reply) -> None:
        """For a request with new rows, which are numbered after those of the view."""
        for name, owner, is_of_seeds in self.assigned:
            ids = reply.arrays[owner.name, "e_id" if owner.is_edge_type else "n_id"]
            ids = ids[reply.seed_rows(owner.name)] if is_of_seeds else ids
            if len(ids) and ids.max() >= owner.count:
                raise ArgumentError(
                    f"{name!r} was assigned in this process, so it has no values for the new rows "
                    f"of {owner.key!r}; store it with `hopfeed add` and give the new rows that "
                    "column, or leave it out of the loader's columns"
                )

    def _mark_repeats(self, attributes: Attributes, is_repeated: bool) -> None:
        """Without seeds, `padding` is about nodes. A rank repeats either all of them or none."""
        for key, values in attributes.items():
            if "n_id" in values:
                marks = np.full(len(values["n_id"]), is_repeated)
                values["padding"] = self.maker.parts[key].delivery.converted("padding", marks)

    def make(self, reply: Reply, pick: Pick, transform: Callable[[Any], Any] | None) -> Any:
        self.extras.check()
        if self.extras.is_whole_batch:
            batch = self.extras.whole_batch(reply)
            return transform(batch) if transform else batch
        seeds = {key: each.convert(reply, pick) for key, each in self._seed_makers.items()}
        attributes = self.maker.convert(reply)
        self.extras.convert(reply, attributes)
        if self._padding:
            self._padding.pad(reply, attributes, seeds)
        if self._marks_repeats:
            self._mark_repeats(attributes, not pick.num_real)
        if self._pins:
            of_seeds = (part for each in seeds.values() for part in (each.values, each.columns))
            pin_values(*attributes.values(), *of_seeds)
        self.maker.finish(attributes)
        batch = self._assemble(attributes, seeds)
        if not transform:
            return batch
        return transform_both(transform, batch) if self._is_aggregated else transform(batch)


def _seed_maker(
    data: RemoteData, options: Options, owner: GraphType, wanted: Wanted, times: SeedValues
) -> SeedMaker:
    seeds = options.seeds
    names = () if seeds.owner.is_edge_type and not seeds.has_columns else wanted.seed_columns
    columns: SeedValues = {
        name: column for name in names if (column := find_column(data, owner, name))
    }
    store = data._store_of(owner)
    store, as_pyg = data if store is None else store, options.layout is None
    delivery = Delivery(store, options.format, options.device, as_pyg)
    marks_padding = options.batching.ranks.is_given
    has_roots = options.selection.fields.get("sort_nodes", False)
    values = times | wanted.seed_values
    return SeedMaker(seeds, owner, values, columns, marks_padding, has_roots, delivery)
