"""How the places of an epoch are cut into batches and dealt to ranks."""

from dataclasses import dataclass
from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    pad: bool
    # Whether batches have `padding`.
    is_given: bool

    def settings(self) -> dict[str, Any]:
        """Without the rank: all ranks are at the same step, so one's state serves them all."""
        return {"world_size": self.size, "pad": self.pad} if self.size > 1 else {}


def parse_ranks(rank: Any, world_size: Any, pad: bool) -> Ranks:
    size = 1 if world_size is None else whole_number("world_size", world_size, 1, 31)
    if rank is None and size > 1:
        raise ArgumentError("world_size needs rank; pass torch.distributed.get_rank()")
    rank = 0 if rank is None else whole_number("rank", rank, 0)
    if rank >= size:
        raise ArgumentError(f"rank is {rank}, so pass a world_size above that, not {world_size}")
    return Ranks(rank, size, bool(pad), world_size is not None)


@dataclass(frozen=True)
class Schedule:
    """Batch `step * world_size + rank` is a range of places. Those from `length` on are padding."""

    length: int
    batch_size: int
    drop_last: bool
    ranks: Ranks

    @property
    def steps(self) -> int:
        full, rest = divmod(self.length, self.batch_size * self.ranks.size)
        return full + (rest > 0 and not self.drop_last)

    def places(self, index: int) -> range:
        size, world = self.batch_size, self.ranks.size
        even_steps, rest = divmod(self.length, size * world)
        uneven_batches = world
        if 0 < rest < world and even_steps and not (self.ranks.pad or self.drop_last):
            # Too few are left for each rank to get one, so the step before shares its seeds.
            even_steps, rest, uneven_batches = even_steps - 1, rest + size * world, 2 * world
        turn = index - even_steps * world
        if turn < 0:
            return range(index * size, (index + 1) * size)
        each, extra = divmod(rest, uneven_batches)
        if self.ranks.pad and extra:
            each, extra = each + 1, 0
        start = even_steps * size * world + turn * each + min(turn, extra)
        return range(start, start + each + (turn < extra))


@dataclass(frozen=True)
class GivenBatches:
    """The schedule of a batch sampler, whose batches stay whole. Each ends at one of `stops`."""

    stops: list[int]
    ranks: Ranks

    @property
    def length(self) -> int:
        return self.stops[-1] if self.stops else 0

    @property
    def steps(self) -> int:
        return -(-len(self.stops) // self.ranks.size)

    def places(self, index: int) -> range:
        laps, turn = divmod(index, len(self.stops))
        if laps and not self.ranks.pad:
            return range(0)
        offset = laps * self.length
        return range(offset + (self.stops[turn - 1] if turn else 0), offset + self.stops[turn])
