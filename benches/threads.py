"""Times the engine at several numbers of threads. See `docs/benchmarks.md`."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import hopfeed
from options import BATCH_SIZE, positive, save, shaped_store
from processes import BINARY, FANOUT, load_into_page_cache, require_release_core
from report import number, table
from turns import Figures, take_turns

# By case: the columns, and how many batches are under way for each thread.
CASES: dict[str, tuple[list[str], int]] = {
    "sampling, in flow": ([], 2),
    "with columns, in flow": (["x", "y"], 2),
    "sampling, one at a time": ([], 0),
    "with columns, one at a time": (["x", "y"], 0),
}


def in_groups(batches: Iterator[Any], group: int, seconds: float) -> float:
    """The ms a batch. Batches under way together arrive together, so whole groups are timed."""
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(group):
            next(batches)
        count += group
    return 1e3 * elapsed / count


def turn(data: Any, columns: list[str], prefetch: int, seconds: float) -> Figures:
    # All nodes are seeds, so that few turns meet the end of an epoch.
    loader = hopfeed.NeighborLoader(
        data, FANOUT, batch_size=BATCH_SIZE, shuffle=True, node_columns=columns, prefetch=prefetch
    )
    batches, group = chain.from_iterable(repeat(loader)), max(prefetch, 1)
    # The first groups fault their buffers in.
    for _ in range(2 * group + 2):
        next(batches)
    return {"ms": in_groups(batches, group, seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the binary that builds")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    cores = len(os.sched_getaffinity(0))
    doubling = [1 << power for power in range(cores.bit_length())]
    parser.add_argument("--threads", type=positive, nargs="+", default=doubling)
    parser.add_argument("--seconds", type=positive, default=1, help="of a turn")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()

    require_release_core()
    store = shaped_store(args)
    load_into_page_cache(store)
    with ExitStack() as stack:
        turns = {}
        for threads in args.threads:
            data = stack.enter_context(hopfeed.open(store, threads=threads, format="numpy"))
            for case, (columns, ahead) in CASES.items():
                run = partial(turn, data, columns, ahead * threads, args.seconds)
                turns[f"{case}, {threads}"] = run
        results = take_turns(turns, args.rounds)

    save(args, "threads", results)

    def cell(case: str, threads: int) -> str:
        first, own = (results[f"{case}, {each}"]["ms"] for each in (args.threads[0], threads))
        return f"{number(own)} (**{first / own:.1f}x**)"

    rows = [[str(count), *(cell(case, count) for case in CASES)] for count in args.threads]
    print(table(["threads", *CASES], rows))


if __name__ == "__main__":
    main()
