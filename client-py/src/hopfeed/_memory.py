"""Sizes of memory: as an argument gives them, and what a device has free."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from ._cuda import free_on_gpu, is_cuda

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.I)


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
    # In a container that is the machine's. These are the limits of cgroups 2 and 1.
    group = Path("/sys/fs/cgroup")
    for limit, used in (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError):
            path = group / limit
            left = int(path.read_text()) - _number_after(used, path.with_name("memory.stat"))
            free = min(free, max(left, 0))
    return free


def _number_after(word: str, path: Path) -> int:
    words = path.read_text().split()
    return int(words[words.index(word) + 1])
