"""The faults of the soak test."""

import argparse
import random
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from soak_processes import Bench, Replica, Report

CUTS = 5


@contextmanager
def cutting_relay(port: int, offsets: list[int]) -> Iterator[str]:
    """Yields its URI. It cuts a connection after each offset's bytes, and then no more."""

    def forward(source: socket.socket, sink: socket.socket, may_cut: bool) -> None:
        carried = 0
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if may_cut and offsets and carried + len(data) >= offsets[-1]:
                    sink.sendall(data[: offsets.pop() - carried])
                    break
                sink.sendall(data)
                carried += len(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept(listener: socket.socket) -> None:
        # Closed here: closed from outside, its descriptor could be another socket's by the call.
        with listener, suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for way in ((client, server, False), (server, client, True)):
                    threading.Thread(target=forward, args=way, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, args=[listener], daemon=True).start()
    try:
        yield f"grpc://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        listener.shutdown(socket.SHUT_RDWR)


class Faults:
    """Signals go to one replica, and bad clients to the other, which stays up."""

    def __init__(self, args: argparse.Namespace, servers: list[Replica], batch_bytes: int) -> None:
        self._args, self._batch_bytes = args, batch_bytes
        self._steady, self._failing = servers
        self._random = random.Random(args.seed)
        self.counts: Counter[str] = Counter()
        self.bad_clients: list[Report] = []

    def inject_until(self, deadline: float) -> None:
        """In rounds of all five, each in a seeded order. One starts only if it has time to end."""
        kinds: list[Callable[[], None]] = [self.kill, self.freeze, self.drain, self.cut, self.stall]
        while True:
            for fault in self._random.sample(kinds, len(kinds)):
                self._wait()
                if time.monotonic() + 3 * self._args.fault_seconds > deadline:
                    return
                print(f"fault: {fault.__name__}", file=sys.stderr)
                fault()
                self.counts[fault.__name__] += 1

    def _wait(self) -> None:
        time.sleep(self._args.fault_seconds * self._random.uniform(0.5, 1.5))

    def kill(self) -> None:
        self._failing.stop(signal.SIGKILL)
        self._wait()
        self._failing.start()

    def freeze(self) -> None:
        self._failing.process.send_signal(signal.SIGSTOP)
        self._wait()
        self._failing.process.send_signal(signal.SIGCONT)

    def drain(self) -> None:
        if code := self._failing.stop(signal.SIGTERM):
            raise RuntimeError(f"a replica left with {code} after SIGTERM")
        self._failing.start()

    def cut(self) -> None:
        """One more client, since a relay in Python is too slow for the others."""
        offsets = [self._random.randrange(1 << 16, self._batch_bytes) for _ in range(CUTS)]
        with (
            cutting_relay(self._steady.port, offsets) as uri,
            closing(Bench(self._args, [uri], 1, 0.001)) as bench,
        ):
            self.bad_clients.append(bench.report())

    def stall(self) -> None:
        """Four more clients, which stop reading for longer than the server waits."""
        seconds = self._args.fault_seconds
        with closing(Bench(self._args, [self._steady.uri], 4, seconds)) as bench:
            time.sleep(seconds / 2)
            bench.process.send_signal(signal.SIGSTOP)
            time.sleep(2 * seconds)
            bench.process.send_signal(signal.SIGCONT)
            self.bad_clients.append(bench.report())
