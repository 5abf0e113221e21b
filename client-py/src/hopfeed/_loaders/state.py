"""Where a loader is in its epochs, and whether a saved position fits it."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._base.errors import ArgumentError, GraphChangedError
from .._seeds.samplers import Drawn


@dataclass
class Position:
    """The next batch that the trainer would receive."""

    epoch: int
    batch: int = 0
    drawn: Drawn | None = None
    is_repeat: bool = False
    # With several ranks, a position stays at the end of its epoch, for a checkpoint to save.
    is_over: bool = False
    # Whether an iteration has yielded from here.
    has_moved: bool = False
    # The settings and digests of that iteration, which later assignments do not reach.
    pinned: dict[str, Any] | None = None


class Cursor:
    """Where a loader's next iteration starts. With several ranks only `set_epoch` moves it on."""

    def __init__(self, moves_by_itself: bool) -> None:
        self._moves_by_itself = moves_by_itself
        self.position = Position(epoch=0)
        self.iterations = 0
        # Whether an iteration has taken the position up, and whether it was set after that.
        self._is_taken = self.was_set = False

    def move_to(self, position: Position) -> None:
        self.position, self._is_taken, self.was_set = position, False, True

    def set_epoch(self, epoch: int) -> None:
        position = self.position
        is_kept = epoch == position.epoch and not (position.has_moved or position.is_over)
        self.move_to(position if is_kept else Position(epoch))
        self.position.is_repeat = False

    def end_epoch(self) -> None:
        position, self._is_taken = self.position, False
        if self._moves_by_itself:
            self.position = Position(position.epoch + 1)
        else:
            self.position = Position(position.epoch, position.batch, position.drawn, is_over=True)

    def take(self) -> Position:
        if self._is_taken and (self._moves_by_itself or self.position.has_moved):
            self.end_epoch()
        if self.position.is_over:
            self.position = Position(self.position.epoch, is_repeat=True)
        self.position = copy.copy(self.position)
        self.iterations += 1
        self._is_taken, self.was_set = True, False
        return self.position


def check_keys(state: Mapping[str, Any]) -> None:
    if missing := {"seed", "epoch", "batch", "settings", "digests"} - state.keys():
        raise ArgumentError(f"this is not a loader's state_dict: it lacks {sorted(missing)}")


def check_pinned(
    state: Mapping[str, Any], settings: dict[str, Any], digests: Mapping[str, str]
) -> None:
    """Raises unless the state was saved with these settings, for data with these digests."""
    for name in settings | state["settings"]:
        if (saved := state["settings"].get(name)) != (own := settings.get(name)):
            raise ArgumentError(
                f"the state was saved with {name}={saved!r} and this loader has {own!r}; make "
                "them agree, or start an epoch afresh with set_epoch"
            )
    if changed := [name for name, pin in state["digests"].items() if digests.get(name) != pin]:
        raise GraphChangedError(
            f"the state was saved for other data in {changed}; serve the earlier store, or "
            "start an epoch afresh with set_epoch"
        )
