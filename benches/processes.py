"""The processes that a benchmark drives: builds, contestants, servers and the in-process bench."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).parent
BINARY = BENCHES.parent / "target/release/hopfeed"

POLL_SECONDS = 0.01


def memory_bytes(pid: int, field: str) -> int:
    """Zero once the process has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def shaped_graph_flags(shape: str, folder: Path) -> list[str]:
    """The flags that build one of `make_graph.py`'s graphs, which is written if need be."""
    if not (folder / "train.npy").exists():
        subprocess.run([sys.executable, BENCHES / "make_graph.py", shape, folder], check=True)
    flags = [f"--edges={folder / 'edge_index.npy'}", f"--split=train={folder / 'train.npy'}"]
    return flags + [f"--node-column={name}={folder / name}.npy" for name in ("x", "y")]


def measured_build(store: Path, flags: list[str]) -> dict[str, float]:
    """Disk use is the fall in free space, so it counts whatever else writes to that disk."""
    free_before = least_free = shutil.disk_usage(store.parent).free
    heap = resident = 0
    started = time.perf_counter()
    with subprocess.Popen([BINARY, "build", store, *flags], stdout=sys.stderr) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            heap = max(heap, memory_bytes(process.pid, "RssAnon"))
            # Not ru_maxrss, which starts at the size of the parent.
            resident = max(resident, memory_bytes(process.pid, "VmHWM"))
            least_free = min(least_free, shutil.disk_usage(store.parent).free)
            time.sleep(POLL_SECONDS)
        wall_seconds = time.perf_counter() - started
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return {
        "wall_seconds": wall_seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "system_seconds": usage.ru_stime,
        "peak_heap_bytes": heap,
        "peak_rss_bytes": resident,
        "peak_disk_bytes": free_before - least_free,
    }


class Contestant:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process
        self.setup_seconds = self.receive()["setup_seconds"]

    def send(self, batch_size: int, setting: dict[str, Any], warm_up: int, batches: int) -> None:
        trial = {"batch_size": batch_size, "setting": setting}
        trial |= {"warm_up": warm_up, "batches": batches}
        print(json.dumps(trial), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, float]:
        assert self._process.stdout
        # DGL greets on standard output.
        for line in self._process.stdout:
            if line.startswith("{"):
                return dict(json.loads(line))
        raise RuntimeError(f"{self._process.args!r} ended early")

    def ms(self, batch_size: int, setting: dict[str, Any], warm_up: int, batches: int) -> float:
        self.send(batch_size, setting, warm_up, batches)
        return self.receive()["ms"]


@contextmanager
def _running(command: list[str | Path]) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {"HOPFEED_LOG": "warn", "DGLBACKEND": "pytorch"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def contestant(name: str, place: str | Path, peers: Path) -> Iterator[Contestant]:
    environment = "pyg" if name == "pyg" else "dgl"
    python = sys.executable if name == "hopfeed" else peers / environment / "bin/python"
    with _running([python, BENCHES / "contestant.py", name, place]) as process:
        yield Contestant(process)


@contextmanager
def server(store: Path) -> Iterator[tuple[str, int]]:
    """Yields its URI and its process id."""
    with _running([BINARY, "serve", store, "--listen=127.0.0.1:0"]) as process:
        assert process.stdout
        yield process.stdout.readline().strip(), process.pid


@cache
def in_process_program() -> str:
    """Builds it if need be, so call this before anything is timed."""
    command = ["cargo", "bench", "--locked", "--bench=in_process", "--no-run"]
    output = subprocess.check_output([*command, "--message-format=json"], cwd=BENCHES.parent)
    built = [json.loads(line) for line in output.splitlines()]
    is_bench = [each for each in built if each.get("target", {}).get("kind") == ["bench"]]
    return str(is_bench[-1]["executable"])


def in_process(store: Path, batch_size: int, threads: int, batches: int) -> dict[str, float]:
    arguments = map(str, (store, batch_size, threads, batches))
    return dict(json.loads(subprocess.check_output([in_process_program(), *arguments])))
