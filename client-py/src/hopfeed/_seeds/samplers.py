"""torch's `sampler` and `batch_sampler`, drawn an epoch at a time so that it can be resumed."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, LimitError, OutOfRangeError, first_few
from .._base.formats import to_numpy

# From a sampler that states no length. An endless one has to fail before memory does.
_MOST_UNSIZED = 1 << 24


class Positions(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, places: slice, /) -> NDArray[np.int64]: ...


@dataclass(frozen=True)
class Drawn:
    """An epoch's positions in the list of seeds, and where a batch sampler ended each batch."""

    positions: Positions
    stops: list[int] | None


class Sampler:
    def __init__(self, given: Any, is_of_batches: bool, count: int, has_ranks: bool) -> None:
        self.given: Any = given
        self._has_ranks = has_ranks
        self.is_of_batches, self._count = is_of_batches, count
        self.argument = "batch_sampler" if is_of_batches else "sampler"
        if not isinstance(given, Iterable) or isinstance(given, str):
            raise ArgumentError(f"{self.argument} is an iterable, not a {type(given).__name__}")
        # torch's `BatchSampler` wraps the one that has the order.
        self._inner: Any = getattr(given, "sampler", given) if is_of_batches else given

    @property
    def rank(self) -> int | None:
        """That of a `DistributedSampler`, or of one that works alike."""
        is_distributed = hasattr(self._inner, "num_replicas") and hasattr(self._inner, "rank")
        return int(self._inner.rank) if is_distributed else None

    @property
    def has_epochs(self) -> bool:
        return hasattr(self.given, "set_epoch") or hasattr(self._inner, "set_epoch")

    @property
    def has_replacement(self) -> bool:
        """Then each draw stands alone, and ranks need not agree on them."""
        return bool(getattr(self._inner, "replacement", False))

    @property
    def is_shuffled(self) -> bool:
        """Taken to hold for any sampler that is not known to have a fixed order."""
        inner = self._inner
        is_listed = isinstance(inner, Sequence) or hasattr(inner, "tolist")
        is_fixed = is_listed or type(inner).__name__ == "SequentialSampler"
        return not (is_fixed or self.has_replacement)

    def set_epoch(self, epoch: int) -> None:
        for each in (self.given, self._inner):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
                return

    def settings(self) -> dict[str, Any]:
        described: dict[str, Any] = {"class": type(self._inner).__name__}
        sizes = ["batch_size", "drop_last"] if self.is_of_batches else []
        # Another rank draws its own share of a saved epoch again, from these.
        shares = [] if self.rank is None else ["num_replicas", "seed", "shuffle"]
        for sampler, names in ((self.given, sizes), (self._inner, shares)):
            values = {name: getattr(sampler, name, None) for name in names}
            described |= {n: int(each) for n, each in values.items() if isinstance(each, Integral)}
        return {self.argument: described}

    def draw(self, seed: int, epoch: int) -> Drawn:
        with _seeded(seed, epoch, self._has_ranks):
            items = self._items()
        if not self.is_of_batches:
            return Drawn(self._checked(items), None)
        try:
            batches = [each.tolist() if hasattr(each, "tolist") else list(each) for each in items]
            stops = list(accumulate(map(len, batches)))
        except TypeError:
            raise ArgumentError("batch_sampler must yield a list of indices a batch") from None
        return Drawn(self._checked(list(chain.from_iterable(batches))), stops)

    def _items(self) -> list[Any]:
        if hasattr(self.given, "tolist"):
            return list(self.given.tolist())
        most = _MOST_UNSIZED
        if self.is_of_batches:
            most //= max(getattr(self.given, "batch_size", None) or 1, 16)
        with contextlib.suppress(TypeError, ValueError):
            most = max(most, len(self.given))
        items = list(islice(self.given, most + 1))
        if len(items) > most:
            raise LimitError(
                f"{self.argument} yields more than {most:,} items, and an epoch is drawn at its "
                "start; make it end, and give it a __len__"
            )
        return items

    def _checked(self, indices: Any) -> NDArray[np.int64]:
        try:
            positions = to_numpy(indices)
        except ValueError:
            positions = np.asarray(None)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise ArgumentError(
                f"{self.argument} must yield whole numbers: indices of loader.dataset"
            )
        outside = positions[(positions < -self._count) | (positions >= self._count)]
        if len(outside):
            few = first_few(outside[:8].tolist(), len(outside))
            raise OutOfRangeError(
                f"{self.argument} is out of range: {few}; "
                f"it indexes the {self._count} seeds of loader.dataset, not the graph"
            )
        return positions.astype(np.int64) % max(self._count, 1)

    def state(self, drawn: Drawn) -> dict[str, Any]:
        """A sampler may have a generator of its own, so its draws are kept and not made again."""
        state = {"positions": drawn.positions[:].tolist(), "stops": drawn.stops, "rank": self.rank}
        return state | {"epoch": None if self.rank is None else getattr(self._inner, "epoch", None)}

    def restore(self, state: dict[str, Any], seed: int, epoch: int) -> Drawn:
        if state["epoch"] is not None:
            self.set_epoch(state["epoch"])
        if state["rank"] != self.rank:
            # The saved seeds are another rank's.
            return self.draw(seed, epoch)
        return Drawn(self._checked(state["positions"]), state["stops"])


@contextlib.contextmanager
def _seeded(seed: int, epoch: int, has_ranks: bool) -> Iterator[None]:
    """Makes what a sampler takes from torch's global generator follow from the loader's seed.

    With ranks, numpy's and Python's follow too, or ranks would cut shares from different orders.
    """
    mixed = int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])
    with contextlib.ExitStack() as restore:
        if has_ranks:
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state(legacy=False))
            random.seed(mixed)
            np.random.seed(mixed)
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(mixed)
        yield
