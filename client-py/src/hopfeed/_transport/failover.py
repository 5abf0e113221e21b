"""Asks for one thing until a replica gives it. A request means the same at any of them."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from .._base.errors import (
    AccessError,
    DeadlineError,
    Error,
    GraphChangedError,
    NotFoundError,
    PassingError,
    ServerError,
    UnavailableError,
)
from .call import Progress
from .channel import BeyondReplica
from .replicas import Replica, Replicas, log, pause
from .stats import Stats

T = TypeVar("T")

_POLL_SECONDS = 0.02
# Nothing tells when a replica that answers pings but no call is well again.
_TIMEOUTS_OF_REST = 10
_LOST, _BUSY = ("gone", "frozen"), ("overloaded", "stalled")


def _cause(error: Error) -> str:
    return error.cause if isinstance(error, PassingError) else "refused"


def _log_level(replica: Replica, error: Error) -> int:
    """One warning for each loss or refusal. Draining and overload are routine."""
    is_lost = _cause(error) in (*_LOST, "peer") and replica.has_answered and not replica.trouble
    is_refusal = _cause(error) == "refused" and replica.trouble != str(error)
    return logging.WARNING if is_lost or is_refusal else logging.INFO


def _is_about_replica(error: Error) -> bool:
    """Otherwise it is about the request, and every replica would say the same."""
    lacks_graph = isinstance(error, NotFoundError) and str(error).startswith("there is no graph")
    return lacks_graph or isinstance(
        error, PassingError | GraphChangedError | AccessError | ServerError
    )


def note_background_failure(replica: Replica, error: Error) -> bool:
    """Says whether asking again soon may help."""
    is_about_replica = _is_about_replica(error)
    log.log(
        _log_level(replica, error) if is_about_replica else logging.INFO,
        "%s could not be prepared: %s",
        replica,
        error,
    )
    if is_about_replica and _cause(error) not in _BUSY:
        replica.failed(str(error))
    return _cause(error) != "refused"


class Failover(Generic[T]):
    """The tries of one call. It gives up when they have cost its owner `timeout` of waiting.

    Without `expects_restart`, it does not wait for a server that is not there. `prepare_others`
    is told of each try, and has the other replicas build `indexes`.
    """

    def __init__(
        self,
        replicas: Replicas,
        attempt: Callable[[Replica, Progress, str], T],
        uri: str,
        timeout: float,
        patience: float,
        *,
        expects_restart: bool,
        indexes: int | None,
        prepare_others: Callable[[Replica], None],
        stats: Stats | None,
    ) -> None:
        self._replicas, self._attempt, self._uri = replicas, attempt, uri
        self._timeout, self._patience = timeout, patience
        self._expects_restart = expects_restart
        self._indexes, self._prepare_others = indexes, prepare_others
        self._stats, self._id = stats, os.urandom(8).hex()
        self._errors: dict[Replica, Error] = {}
        # Those that are well, but cannot serve this request.
        self._unfit: dict[Replica, Error] = {}
        self._failures: Counter[Replica] = Counter()
        self._not_before: dict[Replica, float] = {}
        self._lost_seconds = 0.0
        self._previous: Replica | None = None
        # The try in progress, and how long the owner had waited when it began.
        self._current: tuple[Replica, float] | None = None
        self._has_started_again = False

    def run(self, progress: Progress, check_open: Callable[[], None]) -> T:
        progress.has_prepared_alternative = self._has_prepared_alternative
        try:
            return self._try_until_answered(progress, check_open)
        finally:
            # An idle channel keeps its last progress, which must not keep the loader's cache.
            progress.has_prepared_alternative = lambda: False

    def _try_until_answered(self, progress: Progress, check_open: Callable[[], None]) -> T:
        while True:
            replica = self._next_replica(progress, check_open)
            if self._stats and self._previous:
                self._stats._add_retry(is_failover=replica is not self._previous)
            waited, progress.is_patient = progress.waited, False
            self._previous, self._current = replica, (replica, waited)
            if self._has_started_again and self._indexes is not None:
                # This one too may have restarted unnoticed.
                replica.prepared.discard(self._indexes)
            try:
                self._prepare_others(replica)
                result = self._attempt(replica, progress, self._id)
            except BeyondReplica as refusal:
                self._unfit[replica], replica.has_answered = refusal.error, True
                if not self._verdict():
                    self._report(replica, refusal, logging.INFO)
            except Error as error:
                if progress.cancelled or not _is_about_replica(error):
                    raise
                check_open()
                level = _log_level(replica, error)
                self._note(replica, error)
                if not self._verdict():
                    self._report(replica, error, level)
            else:
                replica.succeeded()
                return result
            finally:
                self._replicas.give_back(replica)
            self._current, progress.is_patient, progress.is_preparing = None, False, False
            # A long try was useful work until it broke, so only its end counts as lost.
            most = max(self._timeout / 4, 2 * self._patience)
            self._lost_seconds += min(progress.waited - waited, most)

    def on_silence(self, progress: Progress) -> Error | None:
        """The owner has heard nothing for `timeout`. Returns the error, or None to start again."""
        current, indexes = self._current, self._indexes
        if current and progress.is_preparing and indexes is not None:
            # It may only be slow to build them, which it can go on with in the background.
            current[0].prepared.discard(indexes)
            self._current = None
            log.info("request %s waits no longer for the indexes of %s", self._id, current[0])
            return None
        if current and progress.waited - current[1] > self._timeout / 2:
            replica = current[0]
            has_others = any(each.is_up for each in self._replicas.all if each is not replica)
            # After a restart that went unnoticed, it may be building the indexes.
            is_hopeful = has_others or (indexes is not None and replica not in self._errors)
            rest = _TIMEOUTS_OF_REST * self._timeout if has_others or indexes is None else 0.0
            self._note(replica, silence := PassingError("frozen", "it sent nothing"), rest)
            if is_hopeful and not self._has_started_again:
                self._has_started_again, self._current = True, None
                self._report(replica, silence, logging.WARNING)
                return None
        return self._overdue()

    def _has_prepared_alternative(self) -> bool:
        current = self._current
        return current is not None and any(
            each.is_up and self._indexes in each.prepared
            for each in self._replicas.all
            if each is not current[0] and each not in self._unfit
        )

    def _next_replica(self, progress: Progress, check_open: Callable[[], None]) -> Replica:
        while True:
            check_open()
            if progress.cancelled:
                raise UnavailableError("the call was cancelled")
            if (self._errors or self._unfit) and (verdict := self._verdict()):
                raise verdict
            if self._lost_seconds >= self._timeout:
                raise self._overdue()
            if replica := self._replicas.take(self._not_before, self._unfit, self._indexes):
                return replica
            if verdict := self._verdict():
                raise verdict
            waited = progress.waited
            time.sleep(_POLL_SECONDS)
            self._lost_seconds += progress.waited - waited

    def _note(self, replica: Replica, error: Error, rest: float = 0.0) -> None:
        # Its tracebacks hold a half-filled batch.
        error.__traceback__ = error.__context__ = None
        self._errors[replica] = error
        self._failures[replica] += 1
        self._not_before[replica] = time.monotonic() + pause(self._failures[replica])
        replica.has_answered |= _cause(error) not in _LOST
        if _cause(error) not in _BUSY:
            replica.failed(str(error), rest)

    def _report(self, replica: Replica, error: Error, level: int) -> None:
        log.log(level, "asking again, since request %s failed at %s: %s", self._id, replica, error)

    def _verdict(self) -> Error | None:
        """The error, if no replica is worth waiting for."""
        refusals = []
        for replica in self._replicas.all:
            if replica in self._unfit:
                continue
            error = self._errors.get(replica)
            if error and _cause(error) == "refused":
                refusals.append(error)
            elif error and not self._expects_restart:
                if _cause(error) != "gone":
                    return None
            elif not replica.is_absent:
                return None
        if self._unfit:
            return self._first_limit()
        if refusals:
            is_alone = len(self._replicas.all) == 1 and not self._replicas.unknown_names
            return type(refusals[0])(str(refusals[0]) if is_alone else self._troubles())
        if self._expects_restart:
            return None
        return UnavailableError(
            f"no server answers at {self._uri}; start one with `hopfeed serve`, or check the "
            f"address ({self._troubles()})"
        )

    def _first_limit(self) -> Error:
        """A copy, whose traceback would otherwise hold this object in a cycle."""
        error = next(iter(self._unfit.values()))
        return type(error)(str(error))

    def _overdue(self) -> Error:
        if self._unfit:
            return self._first_limit()
        errors = [error for replica, error in self._errors.items() if not replica.is_absent]
        errors = errors or list(self._errors.values())
        is_frozen = all(_cause(error) == "frozen" for error in errors)
        if is_frozen and self._replicas.all:
            return DeadlineError(
                f"the server at {self._uri} sent nothing for {self._timeout:g} seconds; "
                "check that it is running, or connect with a longer timeout"
            )
        return UnavailableError(
            f"no server has answered in {self._timeout:g} seconds of asking again; connect with "
            f"a longer timeout to wait for one ({self._troubles()})"
        )

    def _troubles(self) -> str:
        troubles = {str(each): self._errors.get(each, each.trouble) for each in self._replicas.all}
        troubles |= {named.uri: why for named, why in self._replicas.unknown_names.copy().items()}
        return "; ".join(f"{name}: {trouble}" for name, trouble in troubles.items() if trouble)
