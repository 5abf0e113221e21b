"""Runs `hopfeed build` as a driver, and turns the assignments that it announces into Ray tasks."""

import contextlib
import json
import logging
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import ray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, BuildError
from .._base.places import absolute
from .._program.binary import find_binary, size_flag
from .._program.build import build_flags, check_outcome, spec_file
from ._node import Command, NodeError, run_assignment

# Scratch files grow in number with the pieces, of which there are four for each worker.
MOST_USUAL_WORKERS = 64
# How long the driver, and then the tasks, get to stop by themselves.
STOP_SECONDS = 5
# The build sets these for each task.
OWN_OPTIONS = ("max_retries", "memory", "name", "num_returns", "retry_exceptions")

logger = logging.getLogger("hopfeed.ray")


def build(
    spec: Any,
    store: str | os.PathLike[str],
    partitions: int = 1,
    *,
    overwrite: bool = False,
    memory: int | str = "1GB",
    quantize: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    retries: int = 3,
    ray_options: dict[str, Any] | None = None,
) -> None:
    """Builds the store that `hopfeed.build` would, with its tasks on a Ray cluster.

    Every node must have hopfeed, and see the spec, the inputs, `store` and `scratch` at the same
    paths. It uses the running Ray session, or else connects to a running cluster for the build.
    What lies in a bucket is moved by this process alone, through `scratch` or the store's folder.

    `memory` bounds each task: a number of bytes, or a size such as "2GB". `workers` is how many
    tasks to cut the work for, by default the cluster's CPUs, up to 64. A task whose worker or node
    is lost is run again up to `retries` times. `ray_options` go to each task's `.options()`.
    """
    store = beside = absolute(store)
    flags = build_flags(store, partitions, overwrite, quantize) + size_flag("memory", memory)
    if scratch is not None:
        flags.append(f"--scratch={absolute(scratch)}")
    if isinstance(store, str):
        if scratch is None or isinstance(shared := absolute(scratch), str):
            raise ArgumentError(
                "a store in a bucket is built in a folder that every node sees; give it as scratch"
            )
        flags.append(f"--cache-dir={shared}")
        beside = shared / "store"
    if taken := [name for name in OWN_OPTIONS if name in (ray_options or {})]:
        raise ArgumentError(f"ray_options cannot set {taken}; see `memory` and `retries`")
    # Ray would fill one node first, and these tasks need every node's path to the file system.
    options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **(ray_options or {})}
    options |= {"max_retries": whole_number("retries", retries, 0), "retry_exceptions": [NodeError]}
    workers = None if workers is None else whole_number("workers", workers, 1)
    binary = find_binary()

    with spec_file(spec, beside) as (path, contents), _session():
        command = Command.of(binary, ["build", *flags, f"--spec={path}"], path)
        status, log = _drive(command, workers or _usual_workers(), options)
    check_outcome(status, log, contents)


@contextlib.contextmanager
def _session() -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    try:
        # Without an address, Ray would quietly start a cluster of this one machine.
        ray.init(os.environ.get("RAY_ADDRESS") or "auto")
    except ConnectionError as error:
        raise BuildError(
            f"found no Ray cluster; call ray.init() first, or set RAY_ADDRESS ({error})"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _usual_workers() -> int:
    # A cluster that scales on demand may have no CPU yet.
    cpus = int(ray.cluster_resources().get("CPU", 0))
    return min(cpus or MOST_USUAL_WORKERS, MOST_USUAL_WORKERS)


def _drive(command: Command, workers: int, options: dict[str, Any]) -> tuple[int, str]:
    """Returns the driver's status and its log."""
    task = ray.remote(run_assignment)
    pending: list[Any] = []
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen(
            [command.binary, *command.arguments, f"--delegate={workers}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=1,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"HOPFEED_LOG": "info", "HOPFEED_LOG_FORMAT": "text"},
            # Ctrl-C is for this process, which then ends the others in order.
            start_new_session=True,
        ) as driver,
    ):
        assert driver.stdin
        assert driver.stdout
        assert driver.stderr
        log = reader.submit(_relay, driver.stderr)
        try:
            # A driver that has died is known by its status.
            with contextlib.suppress(BrokenPipeError), driver.stdin:
                for line in driver.stdout:
                    stage = json.loads(line)
                    needs = {"name": f"hopfeed: {stage['title']}", "memory": stage["memory"]}
                    of_stage = task.options(**options, **needs)
                    pending.extend(
                        of_stage.remote(command, assignment) for assignment in stage["assignments"]
                    )
                    _pass_reports(pending, stage["title"], driver.stdin)
            driver.wait()
        finally:
            # With its input closed, it withdraws the assignments and keeps the finished work.
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(STOP_SECONDS)
            driver.kill()
            _settle(pending)
            said = log.result()
    return driver.returncode, said


def _relay(log: IO[str]) -> str:
    lines = []
    for line in log:
        lines.append(line)
        if progress := re.match(r"\S+ +INFO (.*)", line):
            logger.info("%s", progress[1])
    return "".join(lines)


def _pass_reports(pending: list[Any], title: str, driver: IO[str]) -> None:
    """In the order of the assignments, up to the first failure."""
    report = "done"
    while pending and report == "done":
        report = _report(pending[0], title)
        del pending[0]
        print(json.dumps(report), file=driver)


def _report(running: Any, title: str) -> Any:
    cause = None
    try:
        if not isinstance(report := ray.get(running), NodeError):
            return report
        problem = str(report)
    except NodeError as error:
        problem = str(getattr(error, "cause", error))
    except ray.exceptions.RayError as error:
        problem, cause = f"Ray could not run a task: {error}", error
    raise BuildError(
        f"{title}: {problem}\nThe finished work is kept, and the same call goes on from it."
    ) from cause


def _settle(pending: list[Any]) -> None:
    """Tasks end by themselves once the driver has withdrawn its orders.

    Only those that get no turn are cancelled, because Ray 2.61 can abort the calling process when
    it cancels a task that is just finishing.
    """
    if pending:
        for waiting in ray.wait(pending, num_returns=len(pending), timeout=STOP_SECONDS)[1]:
            ray.cancel(waiting)
