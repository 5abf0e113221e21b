"""The arguments that say which seeds an epoch visits, and how many at a time."""

from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .cluster_shuffle import parse_cluster_shuffle
from .reshuffle import PositionsAt, ReshuffledShare, reshuffled_batches
from .samplers import Drawn, Sampler
from .schedule import GivenBatches, Ranks, Schedule


class Batching:
    def __init__(
        self,
        count: int,
        ranks: Ranks,
        *,
        batch_size: int | None,
        shuffle: bool | str | None,
        drop_last: bool,
        sampler: Any,
        batch_sampler: Any,
        input_weight: Any,
        num_samples: int | None,
        cluster_mix: int | None = None,
    ) -> None:
        if batch_size is None and sampler is not None and batch_sampler is None:
            # To torch, that sampler yields whole batches.
            batch_size, sampler, batch_sampler = 1, None, sampler
        self.batch_size = whole_number("batch_size", batch_size, 1, 63)
        self.ranks, self.shuffle, self.drop_last = ranks, bool(shuffle), bool(drop_last)
        self.input_weight = input_weight
        self.by_cluster = parse_cluster_shuffle(shuffle, cluster_mix, self.batch_size)
        if self.by_cluster and input_weight is not None:
            raise ArgumentError(
                "shuffle='cluster' visits each seed once, so it cannot be combined with "
                "input_weight; leave one out"
            )
        self.sampler: Sampler | None = None
        if sampler is not None or batch_sampler is not None:
            is_of_batches = batch_sampler is not None
            given = batch_sampler if is_of_batches else sampler
            if not isinstance(given, Sampler):
                given = Sampler(given, is_of_batches, count, ranks.size > 1)
            self.sampler = given
            self._check_exclusions(given, has_both=is_of_batches and sampler is not None)
        self.length = count
        if num_samples is not None:
            if input_weight is None:
                raise ArgumentError("num_samples needs input_weight; pass that, or leave it out")
            self.length = whole_number("num_samples", num_samples, 1, 62)
            if not count:
                raise ArgumentError("num_samples cannot be drawn from no seeds; leave it out")

    def _check_exclusions(self, sampler: Sampler, has_both: bool) -> None:
        others = {"shuffle": self.shuffle, "input_weight": self.input_weight is not None}
        if sampler.is_of_batches:
            others |= {"batch_size": self.batch_size != 1, "drop_last": self.drop_last}
            others["sampler"] = has_both
        if names := [name for name, is_given in others.items() if is_given]:
            raise ArgumentError(
                f"{sampler.argument} cannot be combined with {' or '.join(names)}; leave one out"
            )
        if sampler.rank is not None and self.ranks.size > 1:
            raise ArgumentError(
                f"{sampler.argument} takes one rank's share, and world_size would split that "
                "again; leave one out"
            )

    @property
    def most_seeds(self) -> int | None:
        """Of one batch. None where a `batch_sampler` decides."""
        if self.sampler:
            return None if self.sampler.is_of_batches else self.batch_size
        return max(min(self.batch_size, self.length), 1)

    def of_no_seeds(self, ranks: Ranks | None = None) -> "Batching":
        return Batching(
            0,
            ranks or Ranks(0, 1, pad=False, is_given=False),
            batch_size=1,
            shuffle=False,
            drop_last=False,
            **dict.fromkeys(("sampler", "batch_sampler", "input_weight", "num_samples")),
        )

    def schedule(self, drawn: Drawn | None, whole_steps: int = 0) -> Schedule | GivenBatches:
        if drawn and drawn.stops is not None:
            return GivenBatches(drawn.stops, self.ranks).evened(whole_steps)
        return self._cut(len(drawn.positions) if drawn else self.length, whole_steps)

    def _cut(self, length: int, whole_steps: int = 0) -> Schedule:
        return Schedule(length, self.batch_size, self.drop_last, self.ranks, whole_steps)

    @property
    def is_shuffled(self) -> bool:
        """Whether ranks share out one random order, and so must agree on it."""
        if self.sampler:
            return self.sampler.is_shuffled
        return self.shuffle and self.input_weight is None

    def reshuffled(self, drawn: Drawn | None, own_order: PositionsAt, other_seed: int) -> Drawn:
        """The seeds that this rank has in an epoch, in the order that `other_seed` gives."""
        schedule = self.schedule(drawn)
        if isinstance(schedule, GivenBatches):
            assert drawn is not None
            return reshuffled_batches(schedule, drawn, other_seed)
        positions_at = drawn.positions[:].take if drawn else own_order
        share = ReshuffledShare(schedule, positions_at, other_seed, bool(self.by_cluster))
        return Drawn(share, None)

    def steps(self) -> int:
        """As in torch, this is a `TypeError` if a sampler has no length."""
        if self.sampler and self.sampler.is_of_batches:
            return -(-len(self.sampler.given) // self.ranks.size)
        return self._cut(len(self.sampler.given) if self.sampler else self.length).steps

    def settings(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch_size,
            "shuffle": "cluster" if self.by_cluster else self.shuffle,
            "cluster_mix": self.by_cluster and self.by_cluster.mix,
            "drop_last": self.drop_last,
            "num_samples": None if self.input_weight is None else self.length,
            **self.ranks.settings(),
            **(self.sampler.settings() if self.sampler else {}),
        }
