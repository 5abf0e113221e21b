"""The processes that a benchmark drives: builds, contestants, servers and the in-process bench."""

import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).parent
BINARY = BENCHES.parent / "target/release/hopfeed"
CORE = BENCHES.parent / "client-py/src/hopfeed/_core.abi3.so"

POLL_SECONDS = 0.01
# From the seeds outward.
FANOUT = [15, 10, 5]


class CannotRun(Exception):
    """The machine lacks something that a benchmark needs."""


def set_up(*command: str) -> str:
    """Runs a system tool, and returns what it prints."""
    if not shutil.which(command[0]):
        raise CannotRun(f"{command[0]} is not installed")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise CannotRun(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout.strip()


def pin(pid: int, cores: Collection[int]) -> None:
    """Confines all its threads. A later thread takes after the one that starts it."""
    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def memory_bytes(pid: int, field: str) -> int:
    """Zero once the process has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def shaped_graph(shape: str, folder: Path) -> Path:
    """The folder of one of `make_graph.py`'s graphs, which is written if need be."""
    if not (folder / "train.npy").exists():
        subprocess.run([sys.executable, BENCHES / "make_graph.py", shape, folder], check=True)
    return folder


def shaped_graph_flags(shape: str, folder: Path) -> list[str]:
    shaped_graph(shape, folder)
    flags = [f"--edges={folder / 'edge_index.npy'}", f"--split=train={folder / 'train.npy'}"]
    return flags + [f"--node-column={name}={folder / name}.npy" for name in ("x", "y")]


def measured_build(store: Path, flags: list[str]) -> dict[str, float]:
    return measured([BINARY, "build", store, *flags], store.parent)


def measured(command: list[str | Path], disk: Path, heap_limit: float = inf) -> dict[str, float]:
    """Disk use is the fall in free space, so it counts whatever else writes to that disk.

    The command is killed if its heap passes `heap_limit` bytes.
    """
    free_before = least_free = shutil.disk_usage(disk).free
    heap = resident = 0
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            heap = max(heap, memory_bytes(process.pid, "RssAnon"))
            # Not ru_maxrss, which starts at the size of the parent.
            resident = max(resident, memory_bytes(process.pid, "VmHWM"))
            least_free = min(least_free, shutil.disk_usage(disk).free)
            if heap > heap_limit:
                # Popen.kill might reap the process, which is left to wait4.
                os.kill(process.pid, signal.SIGKILL)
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


def _answer(process: subprocess.Popen[str]) -> dict[str, float]:
    assert process.stdout
    # DGL greets on standard output.
    for line in process.stdout:
        if line.startswith("{"):
            return dict(json.loads(line))
    raise RuntimeError(f"{process.args!r} ended early")


class Script:
    """A process that answers a line of JSON with another."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def tell(self, message: Any) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def receive(self) -> dict[str, float]:
        return _answer(self._process)

    def ask(self, message: Any) -> dict[str, float]:
        self.tell(message)
        return self.receive()


class Contestant(Script):
    def __init__(self, process: subprocess.Popen[str]) -> None:
        super().__init__(process)
        self.setup_seconds = self.receive()["setup_seconds"]

    def send(self, batch_size: int, setting: dict[str, Any], warm_up: int, batches: int) -> None:
        trial = {"kind": "timed", "batch_size": batch_size, "setting": setting}
        self.tell(trial | {"warm_up": warm_up, "batches": batches})

    def trial(
        self, kind: str, batch_size: int, setting: dict[str, Any], **arguments: Any
    ) -> dict[str, float]:
        """`kind` names a function of `trials.py`, which gets the `arguments`."""
        return self.ask({"kind": kind, "batch_size": batch_size, "setting": setting} | arguments)

    def ms(self, batch_size: int, setting: dict[str, Any], warm_up: int, batches: int) -> float:
        self.send(batch_size, setting, warm_up, batches)
        return self.receive()["ms"]


def require_release_core() -> None:
    if CORE.resolve().parent.name != "release":
        sys.exit("the client's core is not the release build; run `make release`")


@contextmanager
def running(command: list[str | Path], **variables: str) -> Iterator[subprocess.Popen[str]]:
    require_release_core()
    environment = os.environ | {"HOPFEED_LOG": "warn", "DGLBACKEND": "pytorch"} | variables
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def _peer_python(name: str, peers: Path) -> Path:
    return peers / ("pyg" if name.startswith("pyg") else "dgl") / "bin/python"


@contextmanager
def contestant(
    name: str, place: str | Path, peers: Path = Path(), within: Sequence[str] = ()
) -> Iterator[Contestant]:
    """`within` goes before the command, to run it in a namespace or a container."""
    python = sys.executable if name == "hopfeed" else _peer_python(name, peers)
    with running([*within, python, BENCHES / "contestant.py", name, place]) as process:
        yield Contestant(process)


@contextmanager
def peer_sampler(name: str, peers: Path) -> Iterator[Callable[[dict[str, Any]], dict[str, float]]]:
    """Yields a function that runs a trial of `mode_peers.py`."""
    command: list[str | Path] = [_peer_python(name, peers), BENCHES / "mode_peers.py", name]
    with running(command, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1") as process:

        def run(trial: dict[str, Any]) -> dict[str, float]:
            print(json.dumps(trial), file=process.stdin, flush=True)
            return _answer(process)

        yield run


@contextmanager
def training_script(task: dict[str, Any], peers: Path) -> Iterator[Script]:
    """Our loader runs in PyG's environment too, so that the model has the same torch."""
    python, client = _peer_python("pyg", peers), BENCHES.parent / "client-py/src"
    command: list[str | Path] = [python, BENCHES / "training.py", json.dumps(task)]
    with running(command, PYTHONPATH=str(client)) as process:
        yield Script(process)


@contextmanager
def server(
    store: Path,
    binary: Path = BINARY,
    flags: Sequence[str] = (),
    host: str = "127.0.0.1",
    within: Sequence[str] = (),
) -> Iterator[tuple[str, int]]:
    """Yields its URI and its process id."""
    with running([*within, binary, "serve", store, f"--listen={host}:0", *flags]) as process:
        assert process.stdout
        if not (uri := process.stdout.readline().strip()):
            raise RuntimeError(f"{process.args!r} ended early")
        yield uri, process.pid


@contextmanager
def loopback_certificate() -> Iterator[tuple[str, list[str]]]:
    """Yields its file, and the server's flags for it."""
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = f"{folder}/certificate.pem", f"{folder}/key.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=benchmark"
        request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        set_up(*request.split(), "-keyout", key, "-out", certificate)
        yield certificate, [f"--tls-cert={certificate}", f"--tls-key={key}"]


@cache
def in_process_program() -> Path:
    """Builds it if need be, so call this before anything is timed."""
    command = ["cargo", "bench", "--locked", "--bench=in_process", "--no-run"]
    output = subprocess.check_output([*command, "--message-format=json"], cwd=BENCHES.parent)
    built = [json.loads(line) for line in output.splitlines()]
    is_bench = [each for each in built if each.get("target", {}).get("kind") == ["bench"]]
    return Path(is_bench[-1]["executable"])


def train_request(batch_size: int) -> dict[str, Any]:
    seeds = {"split": "train_mask", "batch_size": batch_size, "shuffle": True}
    return {"seeds": seeds, "fanout": FANOUT}


def in_process(
    program: Path, store: Path, threads: int, batches: int, request: dict[str, Any]
) -> dict[str, float]:
    arguments = map(str, (store, threads, batches, json.dumps(request)))
    return dict(json.loads(subprocess.check_output([program, *arguments])))


def evict(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_into_page_cache(folder: Path) -> None:
    """Some hosts evict idle files, which would slow only the contestants that map theirs.

    The pages are faulted in as the engine does it, since `read` would bring back small ones.
    """
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open() as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                mapped.madvise(mmap.MADV_HUGEPAGE)
                _ = mapped[:: mmap.PAGESIZE]
