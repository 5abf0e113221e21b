"""DOMINANT: its AUC beside PyGOD's, and its cost on a large graph. See `docs/benchmarks.md`.

Each fit runs in PyG's environment, since PyGOD's own loader needs pyg-lib.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import psutil
from meters import cpu_seconds
from options import built_store, positive, save, shaped_store
from processes import BENCHES, BINARY, server
from report import number, table

REAL = "inj_cora"
NAMES = {"hopfeed": "hopfeed", "pygod": "PyGOD"}


def fitted(peers: Path, **task: Any) -> Any:
    command: list[str | Path] = [peers / "pyg/bin/python", BENCHES / "outlier_fits.py"]
    environment = os.environ | {"PYTHONPATH": str(BENCHES.parent / "client-py/src")}
    return json.loads(subprocess.check_output([*command, json.dumps(task)], env=environment))


def accuracy(args: argparse.Namespace) -> str:
    folder = args.real_data / REAL
    flags = [f"--edges={folder / 'edges.csv'}", f"--nodes={folder / 'nodes.csv'}"]
    flags += [f"--node-column=x={folder / 'features.npy.gz'}", "--node-column=y=label"]
    with server(built_store(args.data / REAL, args.hopfeed, flags), args.hopfeed) as (uri, _):
        aucs = {
            label: fitted(args.peers, kind="aucs", uri=uri, package=package, seeds=args.seeds)
            for package, label in NAMES.items()
        }
    (args.data / f"outliers-{REAL}.json").write_text(json.dumps(aucs, indent=1))
    rows = [
        [label, *(f"{summary(runs):.4f}" for summary in (mean, stdev, min, max))]
        for label, runs in aucs.items()
    ]
    return table([f"AUC on {REAL}, {args.seeds} seeds", "mean", "deviation", "least", "most"], rows)


def cost(args: argparse.Namespace) -> str:
    with server(shaped_store(args), args.hopfeed) as (uri, pid):
        result = fitted(args.peers, kind="cost", uri=uri, epochs=args.epochs, seconds=args.seconds)
        result["server_cpu_seconds"] = cpu_seconds(psutil.Process(pid))
    save(args, "outliers", result)
    batches = result["batches"]
    times = {
        "ms a batch": "seconds",
        "trainer CPU ms": "trainer_cpu_seconds",
        "server CPU ms": "server_cpu_seconds",
    }
    cells = {
        "graph": f"{args.shape}-shaped",
        "epochs": f"{batches / result['batches_in_an_epoch']:.2f}",
        "batches": f"{batches:,}",
        "seconds": number(result["seconds"]),
        **{label: number(1000 * result[name] / batches) for label, name in times.items()},
        "peak trainer GB": f"{result['peak_bytes'] / 1e9:.2f}",
        "after half the batches": f"{result['halfway_peak_bytes'] / 1e9:.2f}",
        "after the imports": f"{result['imported_bytes'] / 1e9:.2f}",
        "GB of PyGOD's dense adjacency": f"{4 * result['nodes'] ** 2 / 1e9:,.0f}",
    }
    return table(list(cells), [list(cells.values())])


def main() -> None:
    parts = {"accuracy": accuracy, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' environments")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--seeds", type=positive, default=10, help=f"on {REAL}")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    parser.add_argument("--epochs", type=positive, default=10, help="on the shaped graph")
    parser.add_argument("--seconds", type=positive, help="stops that fit early, after so long")
    args = parser.parse_args()
    if "accuracy" in args.parts and not args.real_data:
        parser.error(f"give --real-data, the folder that holds {REAL}, or --parts cost")
    if args.seeds < 2:
        parser.error("--seeds is at least 2, for a deviation")
    for name in args.parts:
        print(parts[name](args), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
