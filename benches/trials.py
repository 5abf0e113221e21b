"""The ways in which a contestant measures a stream of batches. Each returns figures a batch."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from meters import disk_mb_read, settled_usage, socket_bytes
from processes import pin

Figures = dict[str, float]


def _seconds(stream: Iterator[Any], count: int) -> float:
    started = time.perf_counter()
    taken = sum(1 for _ in islice(stream, count))
    assert taken == count, "the epoch is too short"
    return time.perf_counter() - started


def in_flow(stream: Iterator[Any], batches: int, least_seconds: float) -> tuple[int, float]:
    """Batches in flight together arrive together, so whole groups of `batches` are timed."""
    count, seconds = batches, _seconds(stream, batches)
    while seconds < least_seconds:
        count, seconds = count + batches, seconds + _seconds(stream, batches)
    return count, seconds


def timed(stream: Iterator[Any], warm_up: int, batches: int) -> Figures:
    """The loader is in full flow both when the clock starts and when it stops."""
    _seconds(stream, warm_up)
    return {"ms": 1e3 * _seconds(stream, batches) / batches}


def metered(
    stream: Iterator[Any], warm_up: int, batches: int, seconds: float, server_pid: int | None = None
) -> Figures:
    """The loader's queue is full at both readings, so they differ by the batches taken."""
    next(stream)
    before = settled_usage(server_pid)
    _seconds(stream, warm_up)
    count, seconds = in_flow(stream, batches, seconds)
    after = settled_usage(server_pid)
    usage = {name: (after[name] - before[name]) / (warm_up + count) for name in after}
    return {"ms": 1e3 * seconds / count, **usage}


def start(stream: Iterator[Any]) -> Figures:
    """What making a loader adds to its first batch. The loader must not prefetch."""
    totals, seconds = [socket_bytes()], []
    for _ in range(2):
        seconds.append(_seconds(stream, 1))
        totals.append(socket_bytes())
    first, second = totals[1] - totals[0], totals[2] - totals[1]
    return {"seconds": seconds[0] - seconds[1], "mb": (first - second) / 1e6}


def from_disk(stream: Iterator[Any], batches: int, seconds: float) -> Figures:
    """The warm-up is to fill the page cache."""
    in_flow(stream, batches, seconds / 2)
    before = disk_mb_read()
    count, seconds = in_flow(stream, batches, seconds)
    return {"ms": 1e3 * seconds / count, "disk_mb": (disk_mb_read() - before) / count}


def _small_training_step() -> Callable[[], None]:
    """So small that it is mostly Python, as a step is whose kernels run on a GPU."""
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    model = torch.nn.Sequential(linear(32, 32), relu(), linear(32, 32), relu(), linear(32, 8))
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(16, 32), torch.randint(8, (16,))

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()

    step()
    return step


def beside_training(
    stream: Iterator[Any], batches: int, step_ms: float, cores: list[int]
) -> Figures:
    """Trains for `step_ms` on each batch, and as long with the loader idle.

    The loop has the first core to itself, so little but the GIL can keep it from running.
    """
    step, (own, *others) = _small_training_step(), cores

    def train(between: Callable[[], object]) -> Figures:
        steps, seconds, running = 0, 0.0, 0.0
        for _ in range(batches):
            between()
            os.sched_setaffinity(0, [own])
            cpu_before, started = time.thread_time(), time.perf_counter()
            while time.perf_counter() - started < step_ms / 1e3:
                step()
                steps += 1
            seconds += time.perf_counter() - started
            running += time.thread_time() - cpu_before
            # The loader starts its threads from this one.
            os.sched_setaffinity(0, others)
        return {"step_seconds": seconds / steps, "stalled": 1 - running / seconds}

    pin(os.getpid(), others)
    alone = train(lambda: None)
    _seconds(stream, 4)
    beside = train(lambda: next(stream))
    pin(os.getpid(), cores)
    return {
        "stalled": beside["stalled"],
        "stalled_alone": alone["stalled"],
        "slow_down": beside["step_seconds"] / alone["step_seconds"],
    }


TRIALS: dict[str, Callable[..., Figures]] = {
    trial.__name__: trial for trial in (timed, metered, start, from_disk, beside_training)
}
