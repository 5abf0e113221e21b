"""Measures ingest, the store's size and sampling on the shop graph, beside NVIDIA's DiskGraph.

A batch has the latest 128 and 64 neighbours of 512 timed customers, with their features. A ratio
is our median over DiskGraph's.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from options import positive
from processes import measured_build
from report import number, table
from shop import build_flags, shop
from shop_contestants import PEER, Workload, contestants, diskgraph_ingest, race
from turns import Figures, take_turns

FANOUT = [128, 64]
BATCH_SIZE = 512
INGEST_FIGURES = {
    "cpu_seconds": "ingest, CPU seconds",
    "wall_seconds": "ingest, seconds",
    "mb": "store, MB",
}


def ingested(out: Path, ingest: Callable[[Path], Figures]) -> Figures:
    if out.exists():
        shutil.rmtree(out)
    figures = ingest(out)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    return figures | {"mb": size / 1e6}


def row(name: str, peer: float, ours: float) -> list[str]:
    return [name, number(peer), number(ours), f"**{ours / peer:.2f}x**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graph (2 GB)")
    parser.add_argument("--peers", type=Path, required=True, help="holds the diskgraph folder")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each table's rows")
    parser.add_argument("--ingests", type=positive, default=3, help="rounds of ingest")
    parser.add_argument("--rounds", type=positive, default=7, help="rounds of sampling")
    parser.add_argument("--batches", type=positive, default=100, help="in each turn")
    args = parser.parse_args()

    folder, cores = shop(args.data, args.scale), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(dir=folder) as stores:
        store, peer_store = Path(stores, "store"), Path(stores, "diskgraph")
        theirs = partial(diskgraph_ingest, folder, peers=args.peers)
        ours = partial(measured_build, flags=build_flags(folder))
        turns = {
            PEER: partial(ingested, peer_store, theirs),
            "hopfeed": partial(ingested, store, ours),
        }
        built = take_turns(turns, args.ingests)
        with contestants(store, peer_store, args.peers, FANOUT, ["numpy"]) as scripts:
            workload = partial(Workload, args.batches, BATCH_SIZE, scale=args.scale)
            races = {each: race(scripts, workload(each), args.rounds) for each in {1, cores}}

    rows = [row(name, built[PEER][of], built["hopfeed"][of]) for of, name in INGEST_FIGURES.items()]
    for callers, results in sorted(races.items()):
        for name in (name for name in results if name != PEER):
            label = f"batches a second, {callers} at a time: {name}"
            rows.append(row(label, results[PEER]["rate"], results[name]["rate"]))
    print(table(["shop graph", PEER, "hopfeed", "ratio"], rows))
    print(
        "\nOn both sides a batch has {nodes:,.0f} nodes and {edges:,.0f} edges.".format(
            **races[1][PEER]
        )
    )


if __name__ == "__main__":
    main()
