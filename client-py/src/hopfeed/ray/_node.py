"""What runs on a node of the cluster: the `hopfeed` program, on one ticket."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ray

from .._binary import find_binary
from .._errors import BuildError, ServerError

# These stand for flags of `hopfeed build`, so they must be the same for all of its processes.
FLAG_VARIABLES = "HOPFEED_BUILD_"
# Ray's cancellation is seen only between calls that block.
POLL_SECONDS = 0.1
NEEDS = (
    "Every node needs the same version of hopfeed, and must see the spec, the inputs and the store "
    "at the same paths."
)


class NodeError(BuildError):
    """A ticket could not be run here and now. Ray tries it again."""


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
        folder = None if Path(spec).is_absolute() else os.getcwd()
        variables = {
            name: value for name, value in os.environ.items() if name.startswith(FLAG_VARIABLES)
        }
        return cls(os.path.abspath(binary), _version(binary), arguments, folder, variables)


def run_ticket(command: Command, ticket: str) -> Any:
    """Returns the report for the driver. Bad input is such a report, so Ray does not retry it."""
    try:
        binary = _own_binary(command)
        if (version := _version(binary)) != command.version:
            raise NodeError(f"{binary} is {version}, and the build runs {command.version}")
        return json.loads(_run([binary, *command.arguments, f"--ticket={ticket}"], command))
    except (NodeError, OSError, ServerError) as error:
        node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
        raise NodeError(f"on the node {node}: {error}\n{NEEDS}") from None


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


def _run(arguments: list[str], command: Command) -> str:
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
            report, log = _wait(process)
        finally:
            process.kill()
            process.wait()
    if process.returncode:
        cause = f"\n{log}".partition("\nerror: ")[2].strip()
        raise NodeError(cause or f"hopfeed ended with status {process.returncode} {log}".strip())
    return report


def _wait(process: subprocess.Popen[str]) -> tuple[str, str]:
    while True:
        try:
            return process.communicate(timeout=POLL_SECONDS)
        except subprocess.TimeoutExpired:
            continue
