"""Where a loader is in its epochs, and whether a saved position fits it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._base.errors import ArgumentError, GraphChangedError
from .._seeds.samplers import Drawn
from .._transport.description import saved_version
from .._transport.messages import Transform
from .._view.graph import Graph

# A state of release 0.1 lacks the first, and has under the others what that client derived.
_UNSAID_IN_FIRST_RELEASE = ("edge_rules", "mask_reverses", "reverse_edge_types")


class EpochSeed(NamedTuple):
    seed: int
    # The loader's epoch that is number 0 in the draws of this seed.
    first_epoch: int = 0


@dataclass
class Position:
    """The next batch that the trainer would receive."""

    epoch: int
    batch: int = 0
    drawn: Drawn | None = None
    seed: EpochSeed | None = None
    # Whether `set_epoch` has named the epoch.
    is_set: bool = False
    # The batches that this rank took in earlier iterations of the epoch, which it left unfinished.
    abandoned: int = 0
    # As in `Schedule`.
    whole_steps: int = 0
    # With several ranks, a position stays at the end of its epoch, for a checkpoint to save.
    is_over: bool = False
    # The batches that an iteration has yielded from here, and whether they include its last.
    taken: int = 0
    has_taken_last: bool = False
    was_peeked_at: bool = False
    # The settings and digests of that iteration, which later assignments do not reach.
    pinned: dict[str, Any] | None = None
    # The iterations of one epoch share this, so that an outer loop goes on after a peek within it.
    identity: object = field(default_factory=object)


class Cursor:
    """Where a loader's next iteration starts.

    Ranks do not talk, and one cannot know whether the others too have left an iteration early. So
    with ranks only a finished iteration moves on to the next epoch, which has other shares.
    """

    def __init__(self, has_ranks: bool, keeps_drawn: bool) -> None:
        """`keeps_drawn`: a sampler is drawn once an epoch, as its generator is on other ranks."""
        self._has_ranks, self._keeps_drawn = has_ranks, has_ranks and keeps_drawn
        self.position = Position(epoch=0)
        self.iterations = 0
        # Whether an iteration has taken the position up, and whether it was set after that.
        self._is_taken = self.was_set = False

    def move_to(self, position: Position) -> None:
        self.position, self._is_taken, self.was_set = position, False, True

    def set_epoch(self, epoch: int) -> None:
        self._take_back_peek()
        old = self.position
        if epoch == old.epoch and old.batch and not old.taken:
            self.move_to(replace(old, is_over=False))
        else:
            is_unfinished = epoch == old.epoch and not self._is_finished
            self.move_to(Position(epoch, drawn=self._kept if is_unfinished else None, is_set=True))

    @property
    def _kept(self) -> Drawn | None:
        return self.position.drawn if self._keeps_drawn else None

    @property
    def _is_finished(self) -> bool:
        """`zip` stops without asking for the end. A single batch may have been a peek."""
        position = self.position
        return position.is_over or (position.has_taken_last and position.taken > 1)

    def _take_back_peek(self) -> None:
        """After a checkpoint is loaded, the other ranks have just the rest of its epoch to take."""
        old = self.position
        is_peek = old.taken == 1 and old.batch > 1 and not (old.is_over or old.was_peeked_at)
        if self._has_ranks and is_peek:
            self.position = replace(old, batch=old.batch - 1, taken=0, was_peeked_at=True)

    def take(self) -> Position:
        self._take_back_peek()
        old = self.position
        if self._is_finished or (self._is_taken and not self._has_ranks):
            self.position = Position(old.epoch + 1)
        elif old.taken:
            abandoned = old.abandoned + old.batch
            self.position = Position(
                old.epoch, drawn=self._kept, abandoned=abandoned, identity=old.identity
            )
        else:
            self.position = replace(old)
        self.iterations += 1
        self._is_taken, self.was_set = True, False
        return self.position

    def advance(self, position: Position, is_last: bool) -> None:
        """The iteration at `position` has yielded a batch."""
        position.batch, position.taken = position.batch + 1, position.taken + 1
        position.has_taken_last = is_last
        if self._is_current(position):
            self.position, self._is_taken = position, True

    def end_epoch(self, position: Position) -> None:
        if not self._is_current(position):
            return
        self._is_taken = False
        if self._has_ranks:
            self.position = replace(position, is_over=True, taken=1, pinned=None, identity=object())
        else:
            self.position = Position(position.epoch + 1)

    def _is_current(self, position: Position) -> bool:
        return position.identity is self.position.identity


def check_keys(state: Mapping[str, Any]) -> None:
    if missing := {"seed", "epoch", "batch", "settings", "digests"} - state.keys():
        raise ArgumentError(f"this is not a loader's state_dict: it lacks {sorted(missing)}")


def check_pinned(state: Mapping[str, Any], settings: dict[str, Any], graph: Graph) -> None:
    """Raises unless the state was saved with these settings, for this graph's data."""
    pins = state["digests"]
    migrated = {
        each.name: each.former_digest
        for each in graph.types.values()
        if each.former_digest and pins.get(each.name) == each.former_digest
    }
    digests = graph.stored_digests(graph.digests) | migrated
    changed = [name for name, pin in pins.items() if digests.get(name) != pin]
    version = saved_version(state)
    # This comes first, since an append also changes the settings that count the seeds.
    if changed and graph.version not in (0, version):
        raise GraphChangedError(
            f"the state was saved at version {version}, and version {graph.version} has other "
            f"data in {changed[:5]}; connect or open with version={version}, if the store still "
            "has it, or start an epoch afresh with set_epoch"
        )
    _check_transforms(state.get("transforms", []), graph.steps_of_view)
    unsaid = () if "edge_rules" in state["settings"] else _UNSAID_IN_FIRST_RELEASE
    for name in (each for each in settings | state["settings"] if each not in unsaid):
        saved, own = state["settings"].get(name), settings.get(name)
        # A given column was hashed with a row for each of the earlier ids, so its hash has changed.
        if saved != own and not (migrated and _unhashed(saved) == _unhashed(own)):
            raise ArgumentError(
                f"the state was saved with {name}={saved!r} and this loader has {own!r}; make "
                "them agree, or start an epoch afresh with set_epoch"
            )
    if changed:
        raise GraphChangedError(
            f"the state was saved for other data in {changed}; serve the earlier store, or "
            "start an epoch afresh with set_epoch"
        )


def _check_transforms(saved: list[Transform], own: list[Transform]) -> None:
    if saved == own:
        return
    seeds = [[each["split"]["seed"] for each in steps if "split" in each] for steps in (saved, own)]
    remedy = "apply the same hopfeed.transforms, and take the same part of a split"
    if all(seeds) and seeds[0][0] != seeds[1][0]:
        remedy = f"pass seed={seeds[0][0]} to RandomLinkSplit"
    raise ArgumentError(
        f"the state was saved for a view with other transforms than this loader's; {remedy}, or "
        "start an epoch afresh with set_epoch"
    )


def _unhashed(setting: Any) -> str:
    return re.sub(r":[0-9a-f]{64}", "", repr(setting))
