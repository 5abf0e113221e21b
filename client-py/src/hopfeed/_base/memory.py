"""Sizes of memory: as an argument gives them, and what a device has free."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .cuda import free_on_gpu, is_cuda

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.I)
# For cgroups 2 and 1: where they are, the limit's file, and the use that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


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
    return max(min([free, *_left_in_cgroups(Path("/"))]), 1)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """In each of this process's groups and their parents that has a limit."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controllers not in _CGROUP_FILES:
                continue
            mount, limit, used = _CGROUP_FILES[controllers]
            # A container may have its own group at the top of the mount, under another name.
            for group in (Path(own), *Path(own).parents):
                folder = root / mount / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):
                    allowed = int((folder / limit).read_text())
                    yield allowed - _number_after(used, folder / "memory.stat")


def _number_after(word: str, path: Path) -> int:
    words = path.read_text().split()
    return int(words[words.index(word) + 1])
