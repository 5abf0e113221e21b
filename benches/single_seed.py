"""Times one batch for one new seed, beside NVIDIA's DiskGraph. See `docs/benchmarks.md`."""

import argparse
from pathlib import Path

from mode_graphs import once
from options import built_store
from processes import BINARY
from report import table
from shop import build_flags, shop
from shop_contestants import PEER, Workload, contestants, diskgraph_ingest, race

FANOUT = [15, 10]
WORKLOAD = Workload(calls=1000, batch_size=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graph (2 GB)")
    parser.add_argument("--peers", type=Path, required=True, help="holds the diskgraph folder")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    folder = shop(args.data)
    store = built_store(folder / "store", BINARY, build_flags(folder))
    peer_store = once(folder / "diskgraph", lambda out: diskgraph_ingest(folder, out, args.peers))
    with contestants(store, peer_store, args.peers, FANOUT, ["numpy", "pyg"]) as scripts:
        results = race(scripts, WORKLOAD, args.rounds)
    peer = results[PEER]["ms"]
    rows = [
        [name, f"{each['ms']:.3f}", f"{each['p99_ms']:.3f}", f"**{peer / each['ms']:.2f}x**"]
        for name, each in results.items()
    ]
    print(table(["one new seed", "median ms", "99th percentile", "against DiskGraph"], rows))


if __name__ == "__main__":
    main()
