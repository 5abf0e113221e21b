"""The calls for a loader's batches, from the request to the object that the loader yields."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from .. import _core
from .._base.cuda import hand_over
from .._batches.row_cache import Caches
from .._batches.seed_maker import Pick
from .._batches.staging import Lent, Staging
from .._transport import messages
from .._transport.call import result_of
from .._transport.reply import Reply
from .._transport.stats import Stats
from .contents import Contents


class Feed:
    """What the calls of one epoch share, or those of `Loader.sample`."""

    def __init__(
        self,
        contents: Contents,
        request: _core.Request,
        caches: Caches,
        pool: _core.BufferPool,
        options: Callable[..., _core.CallOptions],
        stats: Stats,
    ) -> None:
        self.contents, self._request, self._stats = contents, request, stats
        staged, self._retries = contents.staged(), _core.Retries()
        quantized = list(contents.maker.undequantized)
        self.staging = Staging(staged, caches, quantized) if staged else None
        on_devices = [key for key, device in staged.items() if device]
        cores = [each.core for each in caches.values()]
        self._route = _core.Route(pool, True, on_devices, cores, quantized)
        self._options, self._connection = (
            options(retries=self._retries),
            contents.extras.connection(),
        )

    def start(
        self,
        index: int,
        seeds: messages.Seeds,
        pick: Pick,
        on_demand: bool = False,
        new_rows: Sequence[tuple[str, Any]] = (),
    ) -> "PendingBatch":
        """With `on_demand`, the call runs on the thread that waits for it."""
        lent = self.staging.lend() if self.staging else {}
        request = self._request.of_batch(index, seeds)
        call = self._connection.client.get(
            request.with_new_rows(list(new_rows)) if new_rows else request,
            self._route,
            self._options,
            after=self.contents.extras.before_call(),
            lent={key: each.numpy() for key, each in lent.items()},
            on_demand=on_demand,
        )
        return PendingBatch(self, call, pick, lent)

    def count_retries(self) -> None:
        retries, failovers = self._retries.take()
        self._stats.retries += retries
        self._stats.failovers += failovers


class PendingBatch:
    reply: Reply

    def __init__(self, feed: Feed, call: "_core.Call[_core.Reply]", pick: Pick, lent: Lent) -> None:
        self._feed, self.pick, self._lent = feed, pick, lent
        self._call: _core.Call[_core.Reply] | None = call
        self._failure: Exception | None = None
        # By GPU, the event after which the batch is ready.
        self._events: dict[Any, Any] = {}
        # How long the trainer's thread did nothing but wait for the reply.
        self.idle_seconds = 0.0

    @property
    def replies(self) -> list[_core.Reply]:
        return [self.reply.core]

    def work_ahead(self) -> None:
        """Starts the upload to a GPU, which then runs beside the step before."""
        staging = self._feed.staging
        if staging and staging.has_gpu and self._call and self._call.wait(0):
            try:
                self.result()
            except Exception as error:
                # It is this batch's error, and the one before is whole.
                self._failure = error

    def result(self) -> "PendingBatch":
        if self._failure:
            raise self._failure
        feed, call, self._call = self._feed, self._call, None
        if call:
            try:
                started = time.perf_counter()
                self.reply = Reply(result_of(call, feed.count_retries))
                self.idle_seconds = time.perf_counter() - started
            finally:
                feed.count_retries()
            if feed.staging:
                self._events = feed.staging.upload(self.reply, self._lent)
        return self

    def finish(self, transform: Callable[[Any], Any] | None) -> Any:
        """The object that the loader yields. It follows `result`."""
        if self._events:
            hand_over(self._events, self.reply.on_device.values())
        return self._feed.contents.make(self.reply, self.pick, transform)


class PendingBatches:
    """The calls of a step that yields a tuple of batches."""

    def __init__(self, calls: list[PendingBatch]) -> None:
        self._calls = calls

    @property
    def replies(self) -> list[_core.Reply]:
        return [each.reply.core for each in self._calls]

    @property
    def idle_seconds(self) -> float:
        return sum(each.idle_seconds for each in self._calls)

    def work_ahead(self) -> None:
        for each in self._calls:
            each.work_ahead()

    def result(self) -> "PendingBatches":
        for each in self._calls:
            each.result()
        return self

    def finish(self, transform: Callable[[Any], Any] | None) -> tuple[Any, ...]:
        return tuple(each.finish(transform) for each in self._calls)
