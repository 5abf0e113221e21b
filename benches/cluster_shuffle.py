"""What `shuffle="cluster"` saves, and what it costs in accuracy. See `docs/benchmarks.md`."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import hopfeed
import torch
from accuracy import REAL, SHAPED_RECIPE, cell, real_store
from contestant import endless
from options import PLAIN, graph_arguments, positive, save, shaped_store
from processes import load_into_page_cache, server
from report import number, table
from training import Recipe, Training, shaped_split
from trials import metered
from turns import Figures, take_turns

# The public splits would fit in one window, so the real graphs train on all but their test nodes.
REAL_RECIPE, REAL_EPOCHS = Recipe(fanout=[10, 10], batch_size=32, hidden=64), 3
WARM_UP, BATCHES, SECONDS = 6, 18, 2.0

Orders = dict[str, dict[str, Any]]


def speed(
    data: Any, seeds: torch.Tensor, recipe: Recipe, orders: Orders, pid: int, rounds: int
) -> dict[str, Any]:
    def turn(loader: Any, setup_seconds: float) -> Figures:
        nodes: list[int] = []
        stream = map(nodes.append, (len(batch.x) for batch in endless(loader)))
        figures = metered(stream, WARM_UP, BATCHES, SECONDS, pid)
        return figures | {"nodes": mean(nodes), "setup_seconds": setup_seconds}

    turns: dict[str, Callable[[], Figures]] = {}
    for name, order in orders.items():
        options: dict[str, Any] = {"batch_size": recipe.batch_size, "node_columns": ["x", "y"]}
        started = time.perf_counter()
        loader = hopfeed.NeighborLoader(data, recipe.fanout, seeds, **options, **order)
        turns[name] = partial(turn, loader, time.perf_counter() - started)
    return take_turns(turns, rounds)


def measure(graph: str, orders: Orders, args: argparse.Namespace) -> dict[str, Any]:
    is_real = graph in REAL
    store = real_store(graph, args) if is_real else shaped_store(args, has_copies=False)
    recipe, epochs = (REAL_RECIPE, REAL_EPOCHS) if is_real else (SHAPED_RECIPE, args.epochs)
    results: dict[str, Any] = {name: {} for name in orders}
    with server(store, args.hopfeed) as (uri, pid), hopfeed.connect(uri, format="pyg") as data:
        if is_real:
            # A few of CiteSeer's nodes have no label.
            split = (~data.test_mask[:] & (data.y[:] >= 0), data.test_mask)
        else:
            split = shaped_split(args.data / args.shape)
        if "speed" in args.parts:
            load_into_page_cache(store)
            results = speed(data, split[0], recipe, orders, pid, args.rounds)
        for name, order in orders.items() if "accuracy" in args.parts else ():
            runs = results[name]["accuracies"] = []
            for seed in range(args.real_seeds if is_real else args.shaped_seeds):
                run = Training(data, split, recipe, {}, seed, order=order)
                # Only whole epochs show every community to the model.
                run.train(epochs * run.steps_per_epoch)
                runs.append(100 * run.accuracy())
            print(f"{graph}, {name}: {mean(runs):.2f}", file=sys.stderr)
    return results


def row(each: dict[str, Any], plain: dict[str, Any]) -> list[str]:
    cells = []
    if "ms" in each:
        rate = f"{number(1e3 / each['ms'])} (**{plain['ms'] / each['ms']:.1f}x**)"
        cells += [f"{each['nodes']:,.0f}", number(each["mb"]), rate, number(each["setup_seconds"])]
    return cells + ([cell(each["accuracies"], plain["accuracies"])] if "accuracies" in each else [])


def main() -> None:
    parser = graph_arguments(__doc__)
    columns = {
        "speed": ["nodes a batch", "MB a batch", "batches a second", "seconds to make the loader"],
        "accuracy": ["test accuracy"],
    }
    graphs = [*REAL, "shaped"]
    parser.add_argument("--parts", nargs="+", choices=columns, default=list(columns))
    parser.add_argument("--graphs", nargs="+", choices=graphs, default=graphs)
    parser.add_argument("--mixes", type=positive, nargs="+", default=[1, 4, 16], help="cluster_mix")
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--real-seeds", type=positive, default=5)
    parser.add_argument("--shaped-seeds", type=positive, default=1)
    parser.add_argument("--epochs", type=positive, default=1, help="on the shaped graph")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    if set(args.graphs) & set(REAL) and not args.real_data:
        parser.error("give the folder that holds cora and citeseer, or --graphs shaped")

    orders: Orders = {PLAIN: {"shuffle": True}}
    orders |= {f"mix {mix}": {"shuffle": "cluster", "cluster_mix": mix} for mix in args.mixes}
    parts, rows = [part for part in columns if part in args.parts], []
    for graph in args.graphs:
        results = measure(graph, orders, args)
        save(args, "-".join(["cluster-shuffle", *parts, graph]), results)
        label = graph if graph in REAL else f"synthetic {args.shape}-shaped"
        rows += [[label, name, *row(each, results[PLAIN])] for name, each in results.items()]
    print(table(["graph", "shuffle", *(name for part in parts for name in columns[part])], rows))


if __name__ == "__main__":
    main()
