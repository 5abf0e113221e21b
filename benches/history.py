"""Control-variate training: its accuracy on Cora, and its batches' time beside DGL's blocks.

See `docs/benchmarks.md`. The accuracy is not timed, so for that the machine need not be quiet.
"""

import argparse
import io
import json
import os
import runpy
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import hopfeed
import torch
from accuracy import cell, real_store
from contestant import endless
from options import positive, shaped_store
from processes import BENCHES, BINARY, contestant, server
from report import number, table
from turns import take_turns

BATCH_SIZE = 6000
WIDTHS = (16, 128)
WAYS: dict[str, dict[str, Any]] = {
    "fan-out 2/2": {"fanouts": [2, 2]},
    "fan-out 2/2, staleness 0": {"fanouts": [2, 2], "staleness": 0},
    "fan-out 0/2": {"fanouts": [0, 2]},
    "fan-out 0/2, staleness 0": {"fanouts": [0, 2], "staleness": 0},
}
BATCHES, PEER_BATCHES = 12, 4

FULL = "whole neighbourhoods"
TRAININGS = {
    FULL: ["--plain", "--fanout", "-1", "-1"],
    "one neighbour, with control variates": [],
    "one neighbour, plain": ["--plain"],
}


def accuracies(args: argparse.Namespace) -> None:
    example = runpy.run_path(str(BENCHES.parent / "client-py/examples/train_vrgcn.py"))
    results: dict[str, list[float]] = {name: [] for name in TRAININGS}
    store = real_store("cora", args)
    with server(store, args.hopfeed) as (uri, _), hopfeed.connect(uri, format="torch") as data:
        for seed, (name, flags) in product(range(args.seeds), TRAININGS.items()):
            options = example["arguments"]().parse_args([*flags, f"--seed={seed}", "--device=cpu"])
            with redirect_stdout(io.StringIO()):
                results[name].append(100 * example["run"](data, options))
            print(f"seed {seed}, {name}: {results[name][-1]:.1f}", file=sys.stderr)
    (args.data / "history-cora.json").write_text(json.dumps(results, indent=1))
    rows = [[name, cell(runs, results[FULL])] for name, runs in results.items()]
    print(table(["training", f"Cora, mean of {args.seeds} seeds"], rows))


def make_loader(data: Any, history: hopfeed.History, way: dict[str, Any]) -> hopfeed.BlockLoader:
    options: dict[str, Any] = way | {"batch_size": BATCH_SIZE, "shuffle": True, "drop_last": True}
    return hopfeed.BlockLoader(
        data, input_nodes=data.train_mask, history=["x", history], node_columns=["x"], **options
    )


def turn(data: Any, history: hopfeed.History, way: dict[str, Any]) -> dict[str, float]:
    """From an idle loader to the last write's arrival, so all of the batches' work is timed."""
    loader = make_loader(data, history, way)
    hidden = torch.rand(3 * BATCH_SIZE, history.width)
    batches: Iterator[Any] = endless(loader)
    started = time.perf_counter()
    for _ in range(BATCHES):
        n_id = next(batches)[2][0].dstdata["_ID"]
        history.write(n_id, hidden[: len(n_id)])
    history.flush()
    return {
        "ms": 1e3 * (time.perf_counter() - started) / BATCHES,
        "mb": loader.stats.bytes / BATCHES / 1e6,
    }


def peer_settings() -> list[dict[str, int]]:
    cores = len(os.sched_getaffinity(0))
    counts = sorted({1, max(1, cores // 2), cores})
    return [{"workers": 0, "threads": count} for count in counts] + [
        {"workers": count, "threads": 1} for count in counts if count > 1
    ]


def speed(args: argparse.Namespace) -> None:
    store = shaped_store(args)
    with (
        server(store, args.hopfeed) as (uri, _),
        hopfeed.connect(uri, format="torch") as data,
        contestant("dgl_history", args.data / args.shape, args.peers) as dgl,
    ):
        histories = {width: hopfeed.History(data, str(width), width) for width in WIDTHS}
        started = time.perf_counter()
        make_loader(data, histories[WIDTHS[0]], WAYS["fan-out 2/2"])
        kept_seconds = time.perf_counter() - started
        for history in histories.values():
            history.write(range(data.num_nodes), torch.rand(history.shape))
            turn(data, history, WAYS["fan-out 2/2"])

        def peer_turn(setting: dict[str, int]) -> dict[str, float]:
            # Workers deliver together, so whole rounds of theirs are timed.
            group = max(1, setting["workers"])
            return {"ms": dgl.ms(BATCH_SIZE, setting, group, group * -(-PEER_BATCHES // group))}

        tried = [(peer_turn(each)["ms"], each) for each in peer_settings()]
        best = min(tried, key=lambda each: each[0])[1]
        ours = {
            f"width {width}, {name}": partial(turn, data, history, way)
            for (width, history), (name, way) in product(histories.items(), WAYS.items())
        }
        results = take_turns({"dgl": partial(peer_turn, best), **ours}, args.rounds)
        for history in histories.values():
            history.close()
    saved = results | {"dgl_settings": tried, "kept_seconds": kept_seconds}
    (args.data / f"history-{args.shape}.json").write_text(json.dumps(saved, indent=1))
    peer_ms = results.pop("dgl")["ms"]
    rows = [["DGL's blocks alone ({workers}w {threads}t)".format(**best), number(peer_ms), "", ""]]
    rows += [
        [name, number(each["ms"]), number(each["mb"]), f"**{peer_ms / each['ms']:.1f}x**"]
        for name, each in results.items()
    ]
    print(table([f"{args.shape}-shaped, {BATCH_SIZE}", "ms", "MB received", "ratio"], rows))
    print(f"\nThe input layer's mean took {kept_seconds:.1f} s, once.")


def main() -> None:
    parts = {"accuracy": accuracies, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--peers", type=Path, help="holds the dgl prefix")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--shape", choices=["reddit", "arxiv"], default="reddit")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--seeds", type=positive, default=30)
    args = parser.parse_args()
    if "accuracy" in args.parts and not args.real_data:
        parser.error("give the folder that holds cora as --real-data, or --parts speed")
    if "speed" in args.parts and not args.peers:
        parser.error("give --peers, or --parts accuracy")
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
