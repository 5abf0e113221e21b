"""Runs a server for the life of a script."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from .._base.arguments import whole_number
from .._base.errors import ServerError
from .._transport.access import LocalAccess
from .._transport.backends import Servers
from .._view.connect import open_view
from .._view.data import RemoteData
from .binary import find_binary, size_flag


def serve(
    path: str | os.PathLike[str] | None = None,
    *,
    demo: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    index_memory: int | str | None = None,
    table_memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    scratch_size: int | str | None = None,
    max_lease: float | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> RemoteData:
    """Starts a server for one store on a free loopback port, and connects to it.

    It wants a random token, which only the view and this user's pickles of it have.

    The server stops at the end of a ``with`` block, on ``close()``, or when the view, its copies
    and its loaders are gone. A view from ``refresh()`` keeps it running in the same way.

    The named arguments are the server's flags. A size is a number of bytes, or such as "2GB".
    `max_lease` is seconds, or such as "10m". `options` are `graph`, `timeout`, `format`,
    `fetch_limit`, `checkpoint` and `version`, as in `connect`.
    """
    command = [find_binary(), "serve", "--listen=127.0.0.1:0", "--http=off", "--stop-with-stdin"]
    if threads is not None:
        command.append(f"--threads={whole_number('threads', threads, 1)}")
    command += size_flag("memory", memory) + size_flag("index_memory", index_memory)
    command += size_flag("table_memory", table_memory, 0)
    command += size_flag("scratch_size", scratch_size, 0)
    if scratch is not None:
        command.append(f"--scratch={os.fspath(scratch)}")
    if cache_dir := cache_dir or os.environ.get("HOPFEED_CACHE_DIR"):
        command.append(f"--cache-dir={os.path.expanduser(cache_dir)}")
    if max_lease is not None:
        command.append(f"--max-lease={max_lease}{'' if isinstance(max_lease, str) else 's'}")
    command += ["--demo"] * demo + ([] if path is None else ["--", os.fspath(path)])
    token_file = _new_token_file()
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=_environment() | {"HOPFEED_TOKEN_FILE": str(token_file)},
            # Ctrl-C in a terminal or a notebook is meant for the script.
            start_new_session=True,
        )
    except BaseException:
        token_file.unlink()
        raise
    assert process.stdout
    assert process.stderr
    try:
        with process.stdout:
            uri = process.stdout.readline().strip()
        if not uri:
            with process.stderr:
                cause = process.stderr.read().strip().removeprefix("error: ")
            raise ServerError(f"the server did not start: {cause}")
        threading.Thread(target=_relay, args=(process.stderr,), daemon=True).start()
        data = open_view(Servers(uri, LocalAccess(token_file), may_restart=False), **options)
    except BaseException:
        _stop(process, token_file, os.getpid())
        raise
    clients = data._graph.connection.clients
    clients.stop_server = weakref.finalize(clients, _stop, process, token_file, os.getpid())
    return data


def _new_token_file() -> Path:
    """Only this user can read it."""
    descriptor, name = tempfile.mkstemp(prefix="hopfeed-token-")
    with open(descriptor, "w") as file:
        file.write(secrets.token_hex(32))
    return Path(name)


def _environment() -> dict[str, str]:
    """Without the variables of the server's flags: they are meant for a service."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("HOPFEED_")}
    return others | {"HOPFEED_LOG": os.environ.get("HOPFEED_LOG") or "warn"}


def _relay(log: IO[str]) -> None:
    with log:
        for line in log:
            # The script's own log may be full or closed.
            with suppress(OSError, ValueError):
                sys.stderr.write(line)


def _stop(process: subprocess.Popen[str], token_file: Path, parent: int) -> None:
    # A forked child inherits this duty, but not the server.
    if os.getpid() == parent:
        # The server has nothing to save, and nobody is left to drain for.
        process.kill()
        process.wait()
        assert process.stdin
        process.stdin.close()
        token_file.unlink(missing_ok=True)
