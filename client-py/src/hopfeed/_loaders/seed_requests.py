"""The `seeds` of each batch's request: places for the server to look up, or the seeds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.times import decimal
from .._batches.seed_maker import Pick
from .._seeds.batching import Batching
from .._seeds.order import Order, in_blocks, in_list_order, wrapped
from .._seeds.permutation import DRAW_VERSION, shuffled, weighted
from .._seeds.samplers import Drawn
from .._seeds.seeds import Seeds

# Of a longer list that the client holds, an even sample stands for the whole.
_MOST_RANKED = 1 << 21
_USUAL_BATCH_SIZE = 1024

# Sends a request about the list of seeds, and returns the positions in its answer.
AskPositions = Callable[[dict[str, Any]], NDArray[np.int64]]


@dataclass
class SeedRequests:
    seeds: Seeds
    batching: Batching
    # The fields that make the server's order, and those that every batch has.
    order_fields: dict[str, Any]
    fields: dict[str, Any] = field(default_factory=dict)
    # By position in the list, where the client holds them.
    times: NDArray[Any] | None = None
    weights: NDArray[np.float64] | None = None
    needs_positions: bool = False

    def of_epoch(
        self, seed: int, epoch: int, length: int, drawn: Drawn | None, ask: AskPositions
    ) -> Callable[[range], tuple[dict[str, Any], Pick]]:
        """Returns the function from a batch's places to its `seeds`."""
        seeds, times = self.seeds, self.times
        order = self._order(seed, epoch, length, drawn, ask)
        is_ordered_here = drawn or any(
            each is not None for each in (seeds.ids, times, self.weights)
        )
        stored = {} if is_ordered_here else seeds.request() | self.order_fields
        if self.needs_positions:
            stored["send_positions"] = True

        def request(places: range) -> tuple[dict[str, Any], Pick]:
            positions = order(places) if is_ordered_here else None
            if positions is None:
                fields = stored | {"places": _range(places)}
            else:
                fields = seeds.request(positions)
                if times is not None:
                    fields["times"] = list(map(decimal, times[positions].tolist()))
            return fields | self.fields, Pick(len(places), max(length - places.start, 0), positions)

        return request

    def whole_list(self) -> dict[str, Any]:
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

    def _order(
        self, seed: int, epoch: int, length: int, drawn: Drawn | None, ask: AskPositions
    ) -> Order:
        """The positions at an epoch's places. The server is asked only about its own weights."""

        def asked(places: range) -> NDArray[np.int64]:
            fields = self.order_fields | {"places": _range(places), "send_positions": True}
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
        elif self.batching.shuffle:
            order = partial(shuffled, length=length, seed=seed, epoch=epoch)
        else:
            return wrapped(in_list_order, length)
        stride = self.batching.batch_size * self.batching.ranks.size
        return wrapped(in_blocks(order, length, stride), length)


def _range(places: range) -> dict[str, int]:
    return {"start": places.start, "stop": places.stop}
