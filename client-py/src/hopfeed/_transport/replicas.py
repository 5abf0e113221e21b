"""The servers behind a connection's URIs: which there are, which are up, and which is next."""

import itertools
import logging
import math
import random
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Mapping

from .addresses import Location
from .channel import Channel

log = logging.getLogger("hopfeed")

_MOST_IDLE_CHANNELS = 16
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
# How often names are looked up again: usually, and while no replica is up.
_LOOKUP_SECONDS, _URGENT_LOOKUP_SECONDS = 5.0, 0.5
# HTTP/2's preface and empty settings. A server answers them on a port with TLS too.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# The script's own generator is not to be drawn from, and its ranks may all have one seed.
_JITTER = random.SystemRandom()


def pause(failures: int) -> float:
    """Doubles with each failure. The jitter keeps trainers from coming back together."""
    longest = min(_FIRST_PAUSE_SECONDS * (1 << min(failures - 1, 16)), _LONGEST_PAUSE_SECONDS)
    return _JITTER.uniform(longest / 2, longest)


def _in_background(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="hopfeed", daemon=True).start()


class Replica:
    """One address. It is down until it has answered a call or a probe."""

    def __init__(self, named: Location, address: Location) -> None:
        self.named, self.address = named, address
        self.is_up = self.has_answered = self.is_being_probed = self.is_reported = False
        self.failures, self.probe_at = 0, 0.0
        # What went wrong last, unless a call has succeeded since.
        self.trouble = ""
        self.calls = self.last_turn = 0
        self.idle: deque[Channel] = deque(maxlen=_MOST_IDLE_CHANNELS)
        # The sets of indexes that it has built, and when each column was last sent to it.
        self.prepared: set[int] = set()
        # When it may next be asked for a set in the background: never, while it is being asked.
        self.prepare_at: dict[int, float] = {}
        self.supplied_at: dict[str, float] = {}
        self.supplying = threading.Lock()

    def __str__(self) -> str:
        return self.named.uri + (f" ({self.address.host})" if self.named.is_name else "")

    @property
    def is_absent(self) -> bool:
        """As the IPv6 address of a name is, whose server listens on IPv4."""
        return self.failures > 0 and not self.has_answered

    def succeeded(self) -> None:
        if self.trouble:
            log.info("%s serves again", self)
        self.is_up = self.has_answered = True
        self.failures, self.trouble = 0, ""

    def failed(self, trouble: str, rest: float = 0.0) -> None:
        self.is_up, self.trouble = False, trouble
        self.failures += 1
        self.probe_at = time.monotonic() + max(rest, pause(self.failures))
        # It may come back as a new process, to which an older gRPC's channels find no way.
        self.idle.clear()
        self.prepared.clear()


class Replicas:
    def __init__(self, locations: list[Location], patience: float) -> None:
        self._locations, self._patience = locations, patience
        self._found: dict[Location, list[Replica]] = {each: [] for each in locations}
        # For each name that has never had an address, why not.
        self.unknown_names: dict[Location, str] = {}
        self._has_names = any(each.is_name for each in locations)
        self._looked_up_at: float | None = None
        self._is_looking_up = False
        self._turns = itertools.count(1)
        self._lock = threading.Lock()

    @property
    def all(self) -> list[Replica]:
        return [replica for found in self._found.values() for replica in found]

    def current(self) -> list[Replica]:
        """All, with the names looked up just now, so that processes agree on them."""
        self._look_up()
        return self.all

    def only(self, replica: Replica) -> "Replicas":
        """That one, at the address that it has now."""
        alone = Replicas([replica.named], self._patience)
        alone._found[replica.named], alone._lock, alone._turns = [replica], self._lock, self._turns
        alone._has_names, alone._looked_up_at = False, time.monotonic()
        return alone

    def take(
        self, not_before: Mapping[Replica, float], unfit: Container[Replica], indexes: int | None
    ) -> Replica | None:
        """The least busy of those that are up with `indexes`, or else up, or else of all.

        None while the call has to pause.
        """
        with self._lock:
            if self._looked_up_at is None:
                self._look_up()
            now, replicas = time.monotonic(), self.all
            fit = [each for each in replicas if each not in unfit]
            up = [each for each in fit if each.is_up]
            # Only now, so that a quick probe cannot take the first call from the first URI.
            self._keep_watch(now, replicas, any(each.is_up for each in replicas))
            prepared = [each for each in up if indexes in each.prepared]
            ready = [each for each in prepared or up or fit if not_before.get(each, 0.0) <= now]
            if not ready:
                return None
            replica = min(ready, key=lambda each: (each.calls, each.last_turn))
            replica.calls += 1
            replica.last_turn = next(self._turns)
            return replica

    def take_unprepared(self, indexes: int, taken: Replica) -> list[Replica]:
        """The others that are due to build `indexes`. The caller sets their `prepare_at` after."""
        with self._lock:
            now = time.monotonic()
            up = (each for each in self.all if each.is_up and each is not taken)
            lacking = (each for each in up if indexes not in each.prepared)
            due = [each for each in lacking if each.prepare_at.get(indexes, 0.0) <= now]
            for each in due:
                each.prepare_at[indexes] = math.inf
            return due

    def give_back(self, replica: Replica) -> None:
        with self._lock:
            replica.calls -= 1

    def _keep_watch(self, now: float, replicas: list[Replica], is_any_up: bool) -> None:
        age = now - (self._looked_up_at or 0.0)
        is_stale = age > (_LOOKUP_SECONDS if is_any_up else _URGENT_LOOKUP_SECONDS)
        if self._has_names and is_stale and not self._is_looking_up:
            self._is_looking_up = True
            _in_background(self._look_up)
        for each in replicas if len(replicas) > 1 else ():
            if not each.is_up and not each.is_being_probed and each.probe_at <= now:
                each.is_being_probed = True
                _in_background(self._probe, each)
        for first, *others in filter(None, self._found.values()) if is_any_up else ():
            if not first.is_reported and all(each.is_absent for each in (first, *others)):
                first.is_reported = True
                log.warning("going on without %s for now: %s", first.named.uri, first.trouble)

    def _look_up(self) -> None:
        """A name that has no address just now keeps those that it had."""
        for named in self._locations:
            known = {each.address: each for each in self._found[named]}
            try:
                addresses = named.addresses()
            except OSError as error:
                if not known:
                    self.unknown_names[named] = f"its name cannot be resolved ({error})"
                continue
            self._found[named] = [known.get(each) or Replica(named, each) for each in addresses]
            self.unknown_names.pop(named, None)
        self._looked_up_at, self._is_looking_up = time.monotonic(), False

    def _probe(self, replica: Replica) -> None:
        """Any reaction will do: a call that fails at once costs little, and one that hangs much."""
        address, failures = replica.address, replica.failures
        try:
            with socket.create_connection((address.host, address.port), self._patience) as link:
                link.sendall(_GREETING)
                link.recv(1 << 10)
        except (ConnectionResetError, BrokenPipeError):
            pass
        except OSError as error:
            if not replica.is_up:
                replica.failed(replica.trouble or f"it does not answer ({error})")
            return
        finally:
            replica.is_being_probed = False
        if replica.failures == failures:
            replica.is_up = replica.has_answered = True
