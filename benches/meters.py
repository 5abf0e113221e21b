"""The kernel's counts of what this process has used."""

import os
import socket
import stat
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil

# In Linux's `struct tcp_info`: tcpi_bytes_acked and tcpi_bytes_received.
_TCP_BYTES = struct.Struct("120xQQ")
_QUIET_SECONDS = 0.2
_QUIET_CPU_SHARE = 0.03
_SETTLE_LIMIT_SECONDS = 60

# By inode, so that a connection which closes does not take its bytes out of the total.
_bytes_by_socket: dict[int, int] = {}


def socket_bytes() -> int:
    """The payload sent and received over TCP, on each connection that has been open at a call."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # Some descriptors close meanwhile, and some sockets are not TCP.
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
                _bytes_by_socket[status.st_ino] = sum(_TCP_BYTES.unpack(info))
    return sum(_bytes_by_socket.values())


def cpu_seconds(process: psutil.Process) -> float:
    """User and system time of all its threads, and of its children, running or ended."""
    family = [process, *process.children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


def settled_usage(server_pid: int | None) -> dict[str, float]:
    """Totals, read once a loader has filled its queue and gone idle."""

    def usage() -> dict[str, float]:
        return {
            "mb": socket_bytes() / 1e6,
            "trainer_cpu_ms": 1e3 * cpu_seconds(psutil.Process()),
            "server_cpu_ms": 1e3 * cpu_seconds(psutil.Process(server_pid)) if server_pid else 0.0,
        }

    deadline, before = time.monotonic() + _SETTLE_LIMIT_SECONDS, usage()
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        now = usage()
        cpu_ms = sum(now[name] - before[name] for name in ("trainer_cpu_ms", "server_cpu_ms"))
        if now["mb"] == before["mb"] and cpu_ms < 1e3 * _QUIET_SECONDS * _QUIET_CPU_SHARE:
            return now
        before = now
    raise RuntimeError("the loader does not go idle")


def disk_mb_read() -> float:
    """By the whole machine."""
    counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counts["pgpgin"]) * 1024 / 1e6
