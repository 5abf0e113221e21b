"""Waits for a call of the core. The core's threads never take the GIL, so they report from here."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from .. import _core

if TYPE_CHECKING:
    from .._core import Call

T = TypeVar("T")

log = logging.getLogger("hopfeed")

# Python sees Ctrl-C only between two waits.
_WAIT_SECONDS = 0.05


def _relay_log() -> None:
    for level, line in _core.take_log():
        log.log(level, "%s", line)


def result_of(call: "Call[T]", meanwhile: Callable[[], None] | None = None) -> T:
    """The result can be taken once. An interruption cancels the call."""
    try:
        while not call.wait(_WAIT_SECONDS):
            _relay_log()
            if meanwhile:
                meanwhile()
        return call.result()
    except BaseException:
        call.cancel()
        raise
    finally:
        _relay_log()
