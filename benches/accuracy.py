"""Test accuracy with each option, against plain with the same seeds. See `docs/benchmarks.md`.

Nothing is timed, so the machine need not be quiet.
"""

import argparse
import json
import os
import sys
from math import sqrt
from pathlib import Path
from statistics import mean, stdev

import hopfeed
from options import (
    OPTIONS,
    PLAIN,
    built_store,
    chosen_options,
    common_arguments,
    positive,
    shaped_store,
)
from processes import server
from report import table
from training import Recipe, Training, shaped_split

REAL = ("cora", "citeseer")
REAL_RECIPE, REAL_EPOCHS = Recipe(fanout=[10, 10], batch_size=64, hidden=64), 20
SHAPED_RECIPE = Recipe(hidden=64)


def real_store(name: str, args: argparse.Namespace) -> Path:
    folder = args.real_data / name
    flags = [f"--edges={folder / 'edges.csv'}", f"--nodes={folder / 'nodes.csv'}", "--split=split"]
    flags += [f"--node-column=x={folder / 'features.npy.gz'}", "--node-column=y=label"]
    return built_store(args.data / "accuracy" / name, args.hopfeed, [*flags, "--dtype=x=float32"])


def accuracies(graph: str, args: argparse.Namespace) -> dict[str, list[float]]:
    is_real = graph in REAL
    store = real_store(graph, args) if is_real else shaped_store(args)
    results: dict[str, list[float]] = {}
    with server(store, args.hopfeed) as (uri, _), hopfeed.connect(uri, format="pyg") as data:
        split = (
            (data.train_mask, data.test_mask) if is_real else shaped_split(args.data / args.shape)
        )
        for name, options in chosen_options(args).items():
            results[name] = []
            for seed in range(args.real_seeds if is_real else args.shaped_seeds):
                run = Training(
                    data, split, REAL_RECIPE if is_real else SHAPED_RECIPE, options, seed
                )
                run.train(REAL_EPOCHS * run.steps_per_epoch if is_real else args.steps)
                results[name].append(100 * run.accuracy())
            print(f"{graph}, {name}: {mean(results[name]):.2f}", file=sys.stderr)
    return results


def cell(runs: list[float], plain: list[float]) -> str:
    """The mean, and the mean difference from plain with its standard error."""
    if runs is plain:
        return f"{mean(runs):.2f}"
    differences = [run - base for run, base in zip(runs, plain, strict=True)]
    error = f" ± {stdev(differences) / sqrt(len(runs)):.2f}" if len(runs) > 1 else ""
    return f"{mean(runs):.2f} ({mean(differences):+.2f}{error})"


def main() -> None:
    parser = common_arguments(__doc__, list(OPTIONS))
    graphs = [*REAL, "shaped"]
    parser.add_argument("--graphs", nargs="+", choices=graphs, default=graphs)
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--real-seeds", type=positive, default=5)
    parser.add_argument("--shaped-seeds", type=positive, default=1)
    parser.add_argument("--steps", type=positive, default=30, help="on the shaped graph")
    args = parser.parse_args()
    if set(args.graphs) & set(REAL) and not args.real_data:
        parser.error("give the folder that holds cora and citeseer, or --graphs shaped")

    results = {}
    for graph in args.graphs:
        label = graph if graph in REAL else f"{args.shape}-shaped"
        results[label] = accuracies(graph, args)
        (args.data / f"accuracy-{label}.json").write_text(json.dumps(results[label], indent=1))
    rows = [
        [name, *(cell(each[name], each[PLAIN]) for each in results.values())]
        for name in chosen_options(args)
    ]
    print(table(["loader", *results], rows))


if __name__ == "__main__":
    main()
