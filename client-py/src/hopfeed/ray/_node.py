"""What runs on a node of the cluster: the `hopfeed` program, on one assignment."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray

from .. import _core
from .._base.errors import BuildError, ServerError
from .._program.binary import find_binary

# These stand for flags of `hopfeed build`, so they must be the same for all of its processes.
FLAG_VARIABLES = "HOPFEED_BUILD_"
POLL_SECONDS = 0.25
NEEDS = (
    "Every node needs the same version of hopfeed, and must see the spec, the inputs and the store "
    "at the same paths."
)


class NodeError(BuildError):
    """An assignment could not be run on this node. When that is raised, Ray tries it again."""


@dataclass(frozen=True)
class Command:
    """The driver's own command line, and what it depends on."""

    binary: str
    version: str
    arguments: list[str]
    folder: str | None
    variables: dict[str, str]

    @classmethod
    def of(cls, binary: str, arguments: list[str], spec: str) -> Self:
        # Paths stay as they were given, so that messages and resuming are those of a local build.
        folder = None if Path(spec).is_absolute() or _core.is_url(spec) else os.getcwd()
        variables = {
            name: value for name, value in os.environ.items() if name.startswith(FLAG_VARIABLES)
        }
        return cls(os.path.abspath(binary), _version(binary), arguments, folder, variables)


def run_assignment(command: Command, assignment: str) -> Any:
    """Returns the report for the driver. Bad input is such a report, so Ray does not retry it."""
    orders = os.path.dirname(assignment)
    try:
        if _stands(orders):
            binary = _own_binary(command)
            if (version := _version(binary)) != command.version:
                raise NodeError(f"{binary} is {version}, and the build runs {command.version}")
            if report := _run(
                [binary, *command.arguments, f"--assignment={assignment}"], command, orders
            ):
                return json.loads(report)
        problem = ""
    except (NodeError, OSError, ServerError) as error:
        problem = str(error)
    if problem and _stands(orders):
        raise _on_this_node(problem)
    # The tasks of a build that has stopped end here too, so this is not tried again.
    return _on_this_node(f"it does not see the store's folder, where {orders!r} should be")


def _on_this_node(problem: str) -> NodeError:
    node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
    return NodeError(f"on the node {node}: {problem}\n{NEEDS}")


def _own_binary(command: Command) -> str:
    """The node's own, or else the driver's, which may lie on the shared file system."""
    try:
        return os.path.abspath(find_binary())
    except ServerError:
        if os.environ.get("HOPFEED_BIN") or not shutil.which(command.binary):
            raise
        return command.binary


def _version(binary: str) -> str:
    done = subprocess.run([binary, "--version"], capture_output=True, text=True, errors="replace")
    return done.stdout.strip() or f"no hopfeed that runs here ({done.stderr.strip()})"


def _stands(orders: str) -> bool:
    """NFS answers a `stat` from its cache, but asks the server at each `open`."""
    try:
        os.close(os.open(orders, os.O_RDONLY))
    except OSError:
        return False
    return True


def _run(arguments: list[str], command: Command, orders: str) -> str | None:
    others = {
        name: value for name, value in os.environ.items() if not name.startswith(FLAG_VARIABLES)
    }
    # The program ends when this pipe closes, as it does however this process dies.
    watched, held = os.pipe()
    with (
        open(watched, "rb") as lifeline,
        open(held, "wb"),
        subprocess.Popen(
            arguments,
            stdin=lifeline,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            cwd=command.folder,
            env=others | command.variables | {"HOPFEED_LOG": "error", "HOPFEED_LOG_FORMAT": "text"},
        ) as process,
    ):
        try:
            output = _wait(process, orders)
        finally:
            process.kill()
            process.wait()
    if output is None:
        return None
    report, log = output
    if process.returncode:
        cause = f"\n{log}".partition("\nerror: ")[2].strip()
        raise NodeError(cause or f"hopfeed ended with status {process.returncode} {log}".strip())
    return report


def _wait(process: subprocess.Popen[str], orders: str) -> tuple[str, str] | None:
    """Gives up when the build stops."""
    while _stands(orders):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=POLL_SECONDS)
    return None
