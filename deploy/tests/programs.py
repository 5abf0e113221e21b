"""Outside programs: finding them, running them, and waiting for what they do."""

import contextlib
import itertools
import json
import os
import random
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
BINARY = Path(os.environ.get("HOPFEED_BIN", ROOT / "target/debug/hopfeed")).absolute()
TOOLS = ROOT / ".cache/deploy-tools/bin"
# The kernel hands out higher ports by itself, also to other tests while a chosen one is unused.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(12_000, 30_000), 18_000))


def tool(name):
    path = shutil.which(name, path=TOOLS) or shutil.which(name)
    return path or pytest.skip(f"{name} is not installed: see `make test-deploy` in the docs")


def attempt(*command, env=None, timeout=300, **options):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        timeout=timeout,
        capture_output=True,
        text=True,
        **options,
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout.strip()


@contextlib.contextmanager
def running(*command, **options):
    """Its output goes to pytest, which shows it if the test fails."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def serving(*arguments):
    """Yields the gRPC and HTTP addresses of a local server of the demo graph."""
    http = f"127.0.0.1:{free_port()}"
    flags = ("--demo", "--listen=127.0.0.1:0", f"--http={http}", *arguments)
    with running(BINARY, "serve", *flags, stdout=subprocess.PIPE) as server:
        uri = server.stdout.readline().strip()
        assert uri, "the server did not start"
        yield uri.partition("://")[2], http


def eventually(condition, *needed):
    """A port that is not open yet counts as false. The processes in `needed` must last."""
    deadline, error = time.monotonic() + 180, None
    while time.monotonic() < deadline:
        for process in needed:
            assert process.poll() is None, f"{process.args[0]} has ended"
        try:
            if result := condition():
                return result
        except OSError as caught:
            error = caught
        time.sleep(0.1)
    raise AssertionError("it never happened") from error


def free_port():
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", next(_PORTS))) as held,
        ):
            return held.getsockname()[1]


def fetch(url, context=None, **request):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    opener = urllib.request.build_opener(*handlers)
    with opener.open(urllib.request.Request(url, **request), timeout=30) as reply:
        return reply.read().decode()


def ask_prometheus(address, expression):
    """Pairs of labels and a value."""
    reply = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
    return [(row["metric"], float(row["value"][1])) for row in json.loads(reply)["data"]["result"]]
