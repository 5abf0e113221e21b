"""Groups of shards on loopback, each of which serves a folder with only its own files."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import memory_bytes

_START_LIMIT_SECONDS = 600
_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Layout:
    # With none, it is a single server.
    shards: int
    whole_topology: bool = False
    relays: bool = False
    # The share of the other shards' rows that each has room for.
    hot_share: float = 0.0


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass(frozen=True)
class Member:
    process: subprocess.Popen[bytes]
    folder: Path
    uri: str
    http: str

    def metrics(self) -> dict[str, float]:
        with _WITHOUT_PROXY.open(f"http://{self.http}/metrics") as page:
            lines = page.read().decode().splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if line.startswith("hopfeed_"))
        return {name.removeprefix("hopfeed_"): float(value) for name, value in samples}

    def wait_for(self, metric: str) -> None:
        deadline = time.monotonic() + _START_LIMIT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self.metrics()[metric]:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"hopfeed_{metric} never rose at {self.process.args!r}")

    def footprint(self) -> dict[str, float]:
        return {
            "disk_bytes": folder_bytes(self.folder),
            "mapped_bytes": memory_bytes(self.process.pid, "RssFile"),
            "heap_bytes": memory_bytes(self.process.pid, "RssAnon"),
            "hot_row_bytes": self.metrics()["hot_row_bytes"],
        }


def summed_metrics(members: list[Member]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for member in members:
        totals.update(member.metrics())
    return dict(totals)


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def _link_files(binary: Path, store: Path, layout: Layout, index: int, folder: Path) -> None:
    """Hard links take no room, on the disk or in the page cache."""
    flags = [f"--shard={index}", f"--shards={layout.shards}"]
    flags += ["--topology"] if layout.whole_topology else []
    for name in subprocess.check_output([binary, "shard", store, *flags], text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).hardlink_to(store / name)


def _remote_row_bytes(store: Path, folder: Path) -> int:
    node_types = json.loads((store / "manifest.json").read_text())["node_types"]
    columns = (column for each in node_types for column in each["columns"])
    forms = (form for column in columns for form in (column, *column.get("quantized", ())))
    parts = (part for form in forms for part in form["parts"])
    return sum(part["bytes"] for part in parts if not (folder / part["path"]).exists())


@contextmanager
def group(binary: Path, store: Path, layout: Layout) -> Iterator[list[Member]]:
    """Yields them once they serve, and have their hot rows."""
    count = max(layout.shards, 1)
    addresses = _free_addresses(2 * count)
    uris = [f"grpc://{address}" for address in addresses[:count]]
    with ExitStack() as stack:
        links = Path(stack.enter_context(TemporaryDirectory(dir=store.parent)))
        members = []
        for index, uri in enumerate(uris):
            listen, http = addresses[index::count]
            folder, flags = store, [f"--listen={listen}", f"--http={http}", "--stop-with-stdin"]
            if layout.shards:
                folder = links / str(index) / store.name
                _link_files(binary, store, layout, index, folder)
                flags += [f"--shard={index}", f"--peers={','.join(uris)}"]
                flags.append(f"--topology={'whole' if layout.whole_topology else 'own'}")
                hot_bytes = round(layout.hot_share * _remote_row_bytes(store, folder))
                flags += [f"--hot-rows={hot_bytes}"] + ["--relay"] * layout.relays
            # Like shards with a token, these then do not look up the user of each new connection.
            flags.append("--allow-anonymous")
            process = subprocess.Popen(
                [binary, "serve", folder, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env={"HOPFEED_LOG": "error"} | os.environ,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            members.append(Member(process, folder, uri, http))
        for member in members:
            member.wait_for("hot_row_bytes" if layout.hot_share else "serving")
        yield members
