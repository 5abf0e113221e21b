"""Sizes of memory: as an argument gives them, and what a device has free."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .cuda import free_on_gpu, is_cuda

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.I)
# For cgroups 2 and 1: where they are, the limits' files, and the use that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "anon"),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "total_rss"),
}
# Each `ulimit` on memory, and what counts against it. Only Slurm enforces the last.
_ULIMITS = {
    "Max address space": "VmSize:",
    "Max data size": "VmData:",
    "Max resident set": "VmRSS:",
}
# What the launchers of torch, Open MPI and MPICH call the number of ranks on this machine.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def ranks_on_this_machine(default: int = 1) -> int:
    """Slurm is left out, since it gives each task cores of its own."""
    sizes = (os.environ.get(name, "") for name in _LOCAL_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal() and int(size)), default)


def parse_size(text: str) -> int | None:
    """As on the command line: a GB is 10**9 bytes, and a GiB 2**30."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def free_bytes(device: Any) -> int:
    """0 where it cannot be told."""
    if is_cuda(device):
        return free_on_gpu(device)
    return _free_on_host() if device is None or device.type == "cpu" else 0


def _free_on_host() -> int:
    try:
        free = 1024 * _number_after("MemAvailable:", Path("/proc/meminfo"))
    except (OSError, ValueError):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        return 0
    # That is the whole machine's, and a container or a Slurm job may be allowed much less.
    return max(min([free, *_left_in_cgroups(Path("/")), *_left_under_ulimits()]), 1)


def _left_under_ulimits() -> Iterator[int]:
    limits = Path("/proc/self/limits").read_text()
    for name, used in _ULIMITS.items():
        if soft := re.search(rf"^{name} +(\d+)", limits, re.M):
            yield int(soft[1]) - 1024 * _number_after(used, Path("/proc/self/status"))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """In each of this process's groups and their parents that has a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            kind = "memory" if "memory" in controllers.split(",") else controllers
            if kind not in _CGROUP_FILES:
                continue
            mount, limits, used = _CGROUP_FILES[kind]
            # A container may have its own group at the top of the mount, under another name.
            for group in (Path(own), *Path(own).parents):
                folder = root / mount / group.relative_to("/")
                for limit in limits:
                    with contextlib.suppress(OSError, ValueError):
                        allowed = int((folder / limit).read_text())
                        yield allowed - _number_after(used, folder / "memory.stat")


def _number_after(word: str, path: Path) -> int:
    words = path.read_text().split()
    return int(words[words.index(word) + 1])
