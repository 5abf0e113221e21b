"""Measures finished batches of TensorFrames on the shop graph, beside RelBench's graph and loader.

A batch has the latest 128 and 64 neighbours of 512 timed customers. The trainer's memory is also
measured on tables of a tenth of the size.
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from options import built_store, positive
from processes import BENCHES, BINARY, Script, load_into_page_cache, running, server
from report import number, table
from shop import FRAMES_SPEC, shop
from turns import Figures, take_turns

PEER = "RelBench"


def contestants(stack: ExitStack, data: Path, peers: Path, scale: float) -> dict[str, Script]:
    """All run in PyG's environment, so that they have the same torch. They start one by one."""
    folder = shop(data, scale)
    store = built_store(folder / "frames", BINARY, [f"--spec={folder / FRAMES_SPEC}"])
    uri, _ = stack.enter_context(server(store))
    python, script = peers / "pyg/bin/python", BENCHES / "frame_contestants.py"
    scripts, client = {}, str(BENCHES.parent / "client-py/src")
    for name, place in {PEER: folder, "`open`": store, "over Flight": uri}.items():
        role = "relbench" if name == PEER else "hopfeed"
        process = running([python, script, role, str(place)], PYTHONPATH=client)
        scripts[name] = Script(stack.enter_context(process))
        scripts[name].receive()
    load_into_page_cache(store)
    return scripts


def race(scripts: dict[str, Script], batches: int, rounds: int) -> dict[str, Figures]:
    """The peer runs with the count of worker processes that proves fastest."""
    counts = range(len(os.sched_getaffinity(0)) + 1)
    best = max(counts, key=lambda workers: scripts[PEER].ask([batches, workers])["rate"])
    turns = {
        name: partial(each.ask, [batches, best * (name == PEER)]) for name, each in scripts.items()
    }
    results = take_turns(turns, rounds)
    if len({(each["nodes"], each["edges"]) for each in results.values()}) > 1:
        raise RuntimeError("the contestants' subgraphs differ in size")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graph (2 GB)")
    parser.add_argument("--peers", type=Path, required=True, help="holds PyG's environment")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each table's rows")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--batches", type=positive, default=400, help="in each turn")
    args = parser.parse_args()

    results = []
    for scale, rounds in ((args.scale / 10, 1), (args.scale, args.rounds)):
        with ExitStack() as stack:
            scripts = contestants(stack, args.data, args.peers, scale)
            results.append(race(scripts, args.batches, rounds))
    small, full = results
    rows = [
        [
            name,
            number(each["rate"]),
            f"**{each['rate'] / full[PEER]['rate']:.1f}x**",
            *(number(of["mb"]) for of in (small[name], each)),
            number(each["setup_seconds"]),
        ]
        for name, each in full.items()
    ]
    memory = ["MB at a tenth of the rows", "MB at full size"]
    print(table(["frames", "batches a second", "ratio", *memory, "seconds to start"], rows))
    print("\nA batch has {nodes:,.0f} nodes and {edges:,.0f} edges.".format(**full[PEER]))
    print(f"{PEER} ran with {full[PEER]['workers']:.0f} workers.")


if __name__ == "__main__":
    main()
