"""A TCP connection that reads long runs of bytes into place, and seldom lets go of the GIL.

Beside a busy thread, getting the GIL back takes 5 ms. So a long run is one system call, and the
few bytes between two runs, which have nearly always arrived, are fetched with the GIL held.
"""

import contextlib
import ctypes
import errno
import os
import selectors
import socket
import struct
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from .call import Progress

T = TypeVar("T")

IS_SUPPORTED = hasattr(socket.socket, "recvmsg_into")

_INBOX_BYTES = 1 << 20
# A shorter run is copied from the inbox sooner than the GIL changes hands.
_LONG_RUN_BYTES = 128 << 10
# Between long runs, a read takes this much more than it needs.
_AHEAD_BYTES = 4 << 10
_POLL_SECONDS = 0.05
_DONTWAIT = int(socket.MSG_DONTWAIT) if IS_SUPPORTED else 0
# After this much silence, the server is asked for a sign of life.
_QUIET_SECONDS = 1.0
# macOS calls the first of these by the second's name.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


@cache
def _recv_holding_gil() -> Any:
    recv = ctypes.PyDLL(None, use_errno=True).recv
    recv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    recv.restype = ctypes.c_ssize_t
    return recv


def check_not_cancelled(progress: Progress) -> None:
    if progress.cancelled:
        raise ConnectionAbortedError("the call was cancelled")


def _connect(link: socket.socket, address: Any, timeout: float, progress: Progress) -> None:
    """Polls, because on macOS nothing that another thread does interrupts `connect`."""
    link.setblocking(False)
    code, waited = link.connect_ex(address), 0.0
    if code == errno.EINPROGRESS:
        with selectors.DefaultSelector() as selector:
            selector.register(link, selectors.EVENT_WRITE)
            while not selector.select(_POLL_SECONDS):
                check_not_cancelled(progress)
                if (waited := waited + _POLL_SECONDS) >= timeout:
                    raise TimeoutError(f"no connection within {timeout:g} seconds")
        code = link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if code:
        raise OSError(code, os.strerror(code))
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _connected(host: str, port: int, timeout: float, progress: Progress) -> socket.socket:
    *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)

    def attempt(family: int, *rest: Any) -> socket.socket:
        check_not_cancelled(progress)
        link = socket.socket(family)
        try:
            _connect(link, rest[-1], timeout, progress)
        except BaseException:
            link.close()
            raise
        return link

    for address in others:
        with contextlib.suppress(OSError):
            return attempt(*address)
    return attempt(*last)


class Wire:
    """`timeout` is for connecting, and for an answer to `ping`, which is sent after a silence."""

    def __init__(
        self, host: str, port: int, timeout: float, ping: bytes, progress: Progress
    ) -> None:
        self._socket = _connected(host, port, timeout, progress)
        self.close = weakref.finalize(self, self._socket.close)
        # At exit a call's thread may still be reading.
        self.close.atexit = False
        self._timeout, self._quiet, self._ping = timeout, min(timeout, _QUIET_SECONDS), ping
        # Python's own timeouts would make the socket non-blocking, and so undo MSG_WAITALL.
        timeval = struct.pack("ll", *divmod(max(int(self._quiet * 1e6), 1), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)
        inbox = np.empty(_INBOX_BYTES, np.uint8)
        self._inbox, self._inbox_address = inbox.data, inbox.ctypes.data
        # What has been received and not yet read.
        self._start = self._stop = 0
        self.begin(progress)

    def begin(self, progress: Progress) -> None:
        """For each call."""
        self._progress = progress
        # Until there is one, as in a small batch or behind a proxy, reads fill the whole inbox.
        self._has_long_runs = False

    def interrupt(self) -> None:
        """From any thread. Every read and write fails from then on."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(self._socket.send, rest, ping=b"") :]

    def has_news(self) -> bool:
        """Whether a read would find something at once, be it only the end."""
        if self._start < self._stop or self._receive_at_hand(1, socket.MSG_PEEK | _DONTWAIT) >= 0:
            return True
        return ctypes.get_errno() != errno.EAGAIN

    def read(self, count: int) -> bytes | bytearray:
        start = self._start
        if start + count <= self._stop:
            self._start += count
            return self._inbox[start : start + count].tobytes()
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def read_into(self, target: memoryview, sure_to_follow: int = 0) -> None:
        """With a long run, it also waits for the bytes that are sure to follow it."""
        while True:
            count = min(len(target), self._stop - self._start)
            target[:count] = self._inbox[self._start : self._start + count]
            self._start += count
            if not (target := target[count:]):
                return
            if len(target) >= _LONG_RUN_BYTES:
                self._has_long_runs = True
                both = [target, self._inbox[:sure_to_follow]]
                got = self._receive(self._socket.recvmsg_into, both, 0, socket.MSG_WAITALL)[0]
                self._keep(got, max(got - len(target), 0))
                self._progress.steps += 1
                target = target[got:]
            elif self._has_long_runs:
                wanted = len(target) + _AHEAD_BYTES
                if (got := self._receive_at_hand(wanted)) < 0:
                    got = self._receive(self._socket.recv_into, self._inbox, wanted)
                self._keep(got, got)
            else:
                got = self._receive(self._socket.recv_into, self._inbox)
                self._keep(got, got)

    def _receive(self, call: Callable[..., T], *arguments: Any) -> T:
        return self._patiently(call, *arguments, ping=self._ping)

    def _patiently(self, call: Callable[..., T], *arguments: Any, ping: bytes) -> T:
        # Counting waits, not reading a clock, forgives the time that this process was suspended.
        waited = 0.0
        while True:
            try:
                return call(*arguments)
            except BlockingIOError:
                check_not_cancelled(self._progress)
            if waited >= self._timeout:
                raise TimeoutError(f"the server gave no sign of life for {waited:g} seconds")
            if not waited:
                self.send(ping)
            waited += self._quiet

    def _receive_at_hand(self, most: int, flags: int = _DONTWAIT) -> int:
        """Into the empty inbox. Negative if nothing has come, or the connection has failed."""
        return int(_recv_holding_gil()(self._socket.fileno(), self._inbox_address, most, flags))

    def _keep(self, received: int, in_inbox: int) -> None:
        if not received:
            raise ConnectionResetError("the server closed the connection")
        check_not_cancelled(self._progress)
        self._start, self._stop = 0, in_inbox
