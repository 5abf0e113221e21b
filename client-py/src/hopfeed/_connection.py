"""The channels to one server, and the two kinds of call that are made on them."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight

from ._call import Call, Progress
from ._cuda import pinned_bytes
from ._errors import ArgumentError, DroppedError, LimitError, UnavailableError, from_flight
from ._pool import BufferPool
from ._reply import Land, Landing, Reply, read_reply

T = TypeVar("T")

_DEFAULT_PORT = 8815
_MAX_REQUEST_BYTES = 127 << 20
_MOST_IDLE_CHANNELS = 16
_WINDOW_BYTES = 4 << 20
_MOST_RESUPPLIES = 3

# Sends again the columns that a request names, unless that was done after the given time.
Resupply = Callable[[float], None]


def _normalised(uri: str) -> str:
    try:
        parts = urlsplit(uri.strip() if "://" in uri else f"grpc://{uri.strip()}")
        port = "" if parts.port else f":{_DEFAULT_PORT}"
        if parts.scheme in ("grpc", "grpc+tcp") and parts.hostname and parts.path in ("", "/"):
            return f"grpc://{parts.netloc}{port}"
    except ValueError:
        pass
    raise ArgumentError(
        f"{uri!r} is not of the form grpc://HOST:PORT; for a store's folder, use hopfeed.serve"
    )


def _encoded(request: dict[str, Any]) -> bytes:
    encoded = json.dumps(request, separators=(",", ":")).encode()
    if len(encoded) > _MAX_REQUEST_BYTES:
        raise LimitError(
            f"the request is {len(encoded)} bytes, over the limit of {_MAX_REQUEST_BYTES}; "
            "use a smaller batch_size"
        )
    return encoded


def _keep_freed_chunks() -> None:
    """Stops glibc from handing gRPC's buffers back to the kernel between one chunk and the next.

    Freeing one large block raises its trim threshold to twice that size (mallopt(3)). Without
    this, faulting the buffers in again takes a third of the client's time.
    """
    np.empty(30 << 20, np.uint8)


def _resupplied(
    work: Callable[[Progress], T], resupply: Resupply | None
) -> Callable[[Progress], T]:
    if resupply is None:
        return work

    def retried(progress: Progress) -> T:
        for _ in range(_MOST_RESUPPLIES):
            asked_at = time.perf_counter()
            try:
                return work(progress)
            except DroppedError:
                if progress.cancelled:
                    raise
            progress.is_patient = True
            resupply(asked_at)
            progress.is_patient = False
        try:
            return work(progress)
        except DroppedError:
            raise LimitError(
                "the server keeps dropping the columns that this loader sends; give it more "
                "--index-memory, or store them with `hopfeed add`"
            ) from None

    return retried


class Connection:
    """Pickles as its address. Copies of a view share it."""

    def __init__(self, uri: str, timeout: float) -> None:
        self.uri, self.timeout = _normalised(uri), timeout
        # Stops the server, where this process started it.
        self.stop_server: Callable[[], object] | None = None
        self._idle: deque[flight.FlightClient] = deque(maxlen=_MOST_IDLE_CHANNELS)
        self._make_pools()
        # What the server calls the columns sent to it, by their type, dtype and fingerprint.
        self.supplied_names: dict[tuple[str, str, str], str] = {}
        # The caches of the columns that `data.to` has named.
        self.whole_columns: dict[Any, Any] = {}
        self._is_closed = False
        _keep_freed_chunks()

    def _make_pools(self) -> None:
        # Shared, so that the loaders of a script's other splits hold no memory while they rest.
        self.batch_pool = BufferPool(most_idle=0)
        self.pinned_pool = BufferPool(most_idle=0, allocate=pinned_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.uri, self.timeout)

    def close(self) -> None:
        self._is_closed = True
        self._idle.clear()
        self.whole_columns.clear()
        self._make_pools()
        if self.stop_server:
            self.stop_server()

    def action(self, name: str, request: dict[str, Any]) -> dict[str, Any]:
        return self._call(self._act(name, request)).result()

    def long_action(
        self, name: str, request: dict[str, Any], resupply: Resupply | None = None
    ) -> dict[str, Any]:
        """Has no deadline. Unanswered pings end it if the server is gone."""
        return self._call(_resupplied(self._act(name, request), resupply), math.inf).result()

    def _act(self, name: str, request: dict[str, Any]) -> Callable[[Progress], dict[str, Any]]:
        def act(_: Progress) -> dict[str, Any]:
            with self._channel() as channel:
                [answer] = channel.do_action(flight.Action(name, _encoded(request)))
            return dict(json.loads(answer.body.to_pybytes()))

        return act

    def stream(
        self,
        request: dict[str, Any],
        pool: BufferPool,
        finish: Callable[[Reply], T],
        timeout: float = 0,
        resupply: Resupply | None = None,
        land: Land = Landing,
    ) -> Call[T]:
        """Starts a DoGet. `finish` runs on the call's thread."""

        def get(progress: Progress) -> T:
            started = time.perf_counter()
            with self._channel() as channel:
                reader = channel.do_get(flight.Ticket(_encoded(request)))
                progress.interrupt_with(reader.cancel)
                try:
                    reply = read_reply(reader, pool, land, progress, started)
                except BaseException:
                    # Otherwise pyarrow reads the rest of the stream before it lets go of it.
                    reader.cancel()
                    raise
                finally:
                    progress.interrupt_with(None)
            return finish(reply)

        return self._call(_resupplied(get, resupply), timeout)

    def _call(self, work: Callable[[Progress], T], timeout: float = 0) -> Call[T]:
        if self._is_closed:
            raise UnavailableError(f"the connection to {self.uri} is closed; connect again")
        return Call(work, self.uri, timeout or self.timeout)

    @contextmanager
    def _channel(self) -> Iterator[flight.FlightClient]:
        """Lends a TCP connection to one call. After a failure it is not used again."""
        try:
            try:
                channel = self._idle.pop()
            except IndexError:
                channel = flight.FlightClient(self.uri, generic_options=self._options())
            yield channel
        except (pa.ArrowException, OSError) as error:
            raise from_flight(error, self.uri) from None
        self._idle.append(channel)

    def _options(self) -> list[tuple[str, int]]:
        # A call that is abandoned before the server's first word has no handle to cancel it by.
        # Unanswered pings end it, after the deadline has had its say.
        milliseconds = int(min(self.timeout + 1, 3600) * 1000)
        return [
            ("grpc.keepalive_time_ms", milliseconds),
            ("grpc.keepalive_timeout_ms", milliseconds),
            # Newer versions go by this one.
            ("grpc.http2.ping_timeout_ms", milliseconds),
            # By default gRPC stops pinging after two, if it has sent nothing else.
            ("grpc.http2.max_pings_without_data", 0),
            # Left to grow, the window piles chunks up in gRPC until they fall out of the cache.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
            ("grpc.http2.max_frame_size", _WINDOW_BYTES),
            # Clusters set http_proxy for the internet, and gRPC would send batches through it.
            ("grpc.enable_http_proxy", 0),
        ]
