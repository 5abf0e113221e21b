"""The `seeds` of each batch's request: places for the server to look up, or the seeds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.times import SECOND, to_times
from .._batches.seed_maker import Pick, SeedValues
from .._core import DRAW_VERSION
from .._draws.edge_rules import EdgeRules
from .._draws.sources import Sources, check_seconds, flat
from .._seeds.batching import Batching
from .._seeds.cluster_order import ClusterOrder, Communities
from .._seeds.order import Order, in_blocks, in_list_order, shuffled, weighted, wrapped
from .._seeds.samplers import Drawn
from .._seeds.seeds import Seeds
from .._seeds.values import Deferred, is_column, listed, seed_weights
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import Column
from .._view.lazy import column_of
from .._view.storage import Local
from .options import Options

# Of a longer list that the client holds, an even sample stands for the whole.
_MOST_RANKED = 1 << 21
_USUAL_BATCH_SIZE = 1024

# Sends a request about the list of seeds, and returns the positions in its answer.
AskPositions = Callable[[messages.Request], NDArray[np.int64]]


@dataclass
class SeedRequests:
    seeds: Seeds
    batching: Batching
    # The fields that make the server's order, and those that every batch has.
    order_fields: messages.Seeds
    fields: messages.Seeds = field(default_factory=messages.Seeds)
    # By position in the list, where the client holds them.
    times: NDArray[Any] | None = None
    weights: NDArray[np.float64] | None = None
    communities: Communities | None = None
    needs_positions: bool = False
    # Whether the seeds' times were dates, and the request counts seconds.
    counts_seconds: bool = False

    def take_communities(self, data: RemoteData) -> None:
        if self.batching.by_cluster:
            self.communities = self.batching.by_cluster.communities(data, self.seeds)

    def take_weights(self, data: RemoteData, sources: Sources) -> None:
        if (given := self.batching.input_weight) is None:
            return
        weights = seed_weights(data, self.seeds, given, sources)
        if isinstance(weights, np.ndarray):
            self.weights = weights
        elif self.seeds.count:
            self.order_fields = {"weight": weights.name, "num_draws": self.batching.length}

    def take_times(
        self, data: RemoteData, options: Options, sources: Sources, rules: EdgeRules
    ) -> SeedValues:
        """Returns what a batch is to say about its seeds' times."""
        seeds, argument, given = self.seeds, options.time_argument, options.seed_time
        if options.sampling.time_attr is None:
            if given is not None:
                raise ArgumentError(f"{argument} needs time_attr; pass that, or leave it out")
            return {}
        if given is None:
            if seeds.owner.is_edge_type or seeds.counts or not rules.has_times(seeds.owner):
                raise ArgumentError(
                    f"time_attr needs {argument}: pass a time for each seed"
                    + (", or the name of a column that has them" if seeds.has_columns else "")
                )
            rules.check_own_times(seeds.owner, argument)
            return {}
        if seeds.owner.is_edge_type:
            # What has a row for each link is as in PyG, where a link sees its own time.
            lazy = column_of(given)
            is_named = isinstance(given, str | Deferred) or (lazy and lazy.num_rows != seeds.count)
            rules.time.setdefault("strict", bool(is_named))
        if not is_column(data, seeds, argument, given):
            times, are_dates = to_times(argument, listed(seeds, argument, given))
            self.counts_seconds = are_dates and sources.in_seconds
            self.times = self.in_own_unit(flat(argument, times))
            if are_dates:
                rules.take_dates(argument, "times", sources.in_seconds)
            elif sources.in_seconds:
                check_seconds(data, argument, self.times)
            return {}
        column = sources.of(argument, given, "seed_time", seeds.owner)
        if column.is_timestamp and sources.in_seconds:
            raise ArgumentError(
                f"{argument} is stored in nanoseconds, and the graph's times in seconds; pass its "
                "values as datetime64"
            )
        if column.is_timestamp or column.is_seconds:
            rules.take_dates(argument, column.name, column.is_seconds)
        self.fields["time_column"] = column.name
        if isinstance(column, Column):
            return {"seed_time": column}
        return {"seed_time": Local(column.values, seeds.owner)}

    def in_own_unit(self, times: NDArray[Any]) -> NDArray[Any]:
        """A new array. Dates are rounded down, so that no future comes in."""
        return times // SECOND if self.counts_seconds else times.copy()

    def of_epoch(
        self, seed: int, epoch: int, length: int, drawn: Drawn | None, ask: AskPositions
    ) -> Callable[[range], tuple[messages.Seeds, Pick]]:
        """Returns the function from a batch's places to its `seeds`."""
        seeds, times = self.seeds, self.times
        order = self._order(seed, epoch, length, drawn, ask)
        is_ordered_here = drawn or any(
            each is not None for each in (seeds.ids, times, self.weights, self.communities)
        )
        stored: messages.Seeds = {} if is_ordered_here else seeds.request() | self.order_fields
        if self.needs_positions:
            stored["send_positions"] = True

        def request(places: range) -> tuple[messages.Seeds, Pick]:
            pick = Pick(len(places), max(length - places.start, 0), None)
            if not is_ordered_here:
                return self.completed(stored | {"places": messages.range_of(places)}, pick), pick
            positions = pick.positions = order(places)
            pick.types = seeds.type_numbers(positions) if seeds.counts else None
            pick.times = None if times is None else times[positions]
            return self.completed(seeds.request(positions), pick), pick

        return request

    def completed(self, fields: messages.Seeds, pick: Pick) -> messages.Seeds:
        """Adds to the fields that name a batch's seeds."""
        fields |= self.fields
        if pick.times is not None:
            # For Python's own numbers this is `decimal`, without a call of Python for each seed.
            fields["times"] = list(map(repr, pick.times.tolist()))
        if self.seeds.counts and not pick.count:
            # Without seeds, a request is of one type, and cannot name the others' columns.
            fields.pop("columns", None)
        return fields

    def whole_list(self) -> messages.Seeds:
        """The `seeds` by which the server ranks nodes. It knows nothing of a sampler's choices."""
        seeds, batching, positions = self.seeds, self.batching, None
        if seeds.ids is not None:
            positions = np.arange(0, seeds.count, -(-seeds.count // _MOST_RANKED))
            if self.weights is not None:
                positions = weighted(range(len(positions)), np.cumsum(self.weights), 0, 0)
        size = batching.batch_size
        if batching.sampler and batching.sampler.is_of_batches:
            size = getattr(batching.sampler.given, "batch_size", None) or _USUAL_BATCH_SIZE
        return seeds.request(positions) | self.order_fields | {"batch_size": size}

    def shuffled(
        self, length: int, seed: int, epoch: int
    ) -> Callable[[range | NDArray[np.int64]], NDArray[np.int64]]:
        """The order that `shuffle` gives an epoch."""
        if self.communities and (by_cluster := self.batching.by_cluster):
            return ClusterOrder(self.communities, by_cluster.window, seed, epoch)
        return partial(shuffled, length=length, seed=seed, epoch=epoch)

    def _order(
        self, seed: int, epoch: int, length: int, drawn: Drawn | None, ask: AskPositions
    ) -> Order:
        """The positions at an epoch's places. The server is asked only about its own weights."""

        def asked(places: range) -> NDArray[np.int64]:
            fields = self.order_fields | {
                "places": messages.range_of(places),
                "send_positions": True,
            }
            request = self.seeds.bare_request(fields)
            request["sample"] |= {"seed": seed, "epoch": epoch, "draw_version": DRAW_VERSION}
            return ask(request)

        if drawn:
            return wrapped(lambda places: drawn.positions[places.start : places.stop], length)
        order: Order
        if self.weights is not None:
            order = partial(weighted, sums=np.cumsum(self.weights), seed=seed, epoch=epoch)
        elif "weight" in self.order_fields:
            order = asked
        elif self.communities:
            return wrapped(self.shuffled(length, seed, epoch), length)
        elif self.batching.shuffle:
            order = self.shuffled(length, seed, epoch)
        else:
            return wrapped(in_list_order, length)
        stride = self.batching.batch_size * self.batching.ranks.size
        return wrapped(in_blocks(order, length, stride), length)
