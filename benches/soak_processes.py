"""The servers and the clients of the soak test."""

import argparse
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
from processes import memory_bytes

Report = dict[str, Any]

BATCHES = 24


class Replica:
    """A server that comes back at the same address."""

    def __init__(self, args: argparse.Namespace, store: Path, flags: Sequence[str]) -> None:
        self._command = [args.hopfeed, "serve", store, "--stop-with-stdin", "--http=off", *flags]
        self._command.append(f"--stall-timeout={round(args.fault_seconds * 1e3)}ms")
        self.port = 0
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            [*self._command, f"--listen=127.0.0.1:{self.port}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={"HOPFEED_LOG": "error"} | os.environ,
        )
        assert self.process.stdout
        self.uri = self.process.stdout.readline().strip()
        if not self.uri:
            raise RuntimeError(f"{self.process.args!r} ended early")
        self.port = int(self.uri.rpartition(":")[2])

    def stop(self, how: signal.Signals) -> int:
        with self.process:
            self.process.send_signal(how)
            return self.process.wait()

    def close(self) -> None:
        self.stop(signal.SIGKILL)

    def cpu_ms(self) -> float:
        return 1e3 * float(sum(psutil.Process(self.process.pid).cpu_times()[:2]))

    def heap_mb(self) -> float:
        return memory_bytes(self.process.pid, "RssAnon") / 1e6


@contextmanager
def replicas(args: argparse.Namespace, store: Path, *flags: str) -> Iterator[list[Replica]]:
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Replica(args, store, flags))) for _ in range(2)]


class Bench:
    def __init__(
        self, args: argparse.Namespace, uris: list[str], clients: int, seconds: float, *flags: str
    ) -> None:
        command = [args.hopfeed, "bench", *uris, "--json", f"--batches={BATCHES}", *flags]
        # Behind 63 other clients on a slow machine, a batch that is asked for twice takes minutes.
        command.append("--timeout=5m")
        command += [f"--clients={clients}", f"--duration={round(seconds * 1e3)}ms"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def report(self) -> Report:
        """A run with wrong batches fails, but still reports."""
        if not (output := self.process.communicate()[0]):
            raise RuntimeError(f"{self.process.args!r} failed")
        return dict(json.loads(output))

    def close(self) -> None:
        with self.process:
            self.process.kill()
