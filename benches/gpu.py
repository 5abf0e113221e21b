"""Runs the CUDA tests, then times epochs and how long the GPU waits. See `docs/benchmarks.md`.

With `--device cpu` the same steps run without a GPU.
"""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import hopfeed
import torch
from options import BEST, chosen_options, common_arguments, positive, save, shaped_store
from processes import BENCHES, load_into_page_cache, server
from report import number, table
from training import Recipe, Training, shaped_split
from turns import take_turns

WARM_UP_STEPS = 8
HELD_BATCHES = 16
WAYS = ("over Flight", "open")
# With `aggregate` the model has less to do, so it has a floor of its own.
FLOORS: dict[str, dict[str, Any]] = {"floor": {}, "floor, aggregate": {"aggregate": "mean"}}


def run_cuda_tests(args: argparse.Namespace) -> None:
    tests = [sys.executable, "-m", "pytest", "-m", "cuda", str(BENCHES.parent / "client-py")]
    environment = os.environ | {"HOPFEED_BIN": str(args.hopfeed.resolve())}
    if subprocess.run(tests, env=environment).returncode:
        raise SystemExit("the CUDA tests did not pass, so nothing was timed")


def measure(args: argparse.Namespace, loaders: dict[str, dict[str, Any]]) -> dict[str, Any]:
    store, split = shaped_store(args), shaped_split(args.data / args.shape)
    load_into_page_cache(store)
    training = partial(Training, split=split, recipe=Recipe(), device=args.device)
    with ExitStack() as stack:
        uri, _ = stack.enter_context(server(store, args.hopfeed, ["--http=off"]))
        remote = stack.enter_context(hopfeed.connect(uri, format="pyg"))
        local = stack.enter_context(hopfeed.open(store, format="pyg"))
        floors = {name: training(local, options=options) for name, options in FLOORS.items()}
        for run in floors.values():
            run.hold(HELD_BATCHES)
        ahead = {"prefetch": args.prefetch} if args.prefetch else {}
        fed = {
            f"{name}, {way}": training(data, options=options | ahead)
            for name, options in loaders.items()
            for way, data in zip(WAYS, (remote, local), strict=True)
        }
        runs = floors | fed
        [steps] = {args.steps or run.steps_per_epoch for run in runs.values()}
        for run in runs.values():
            run.train(WARM_UP_STEPS)
        turns = {name: partial(run.train, steps) for name, run in runs.items()}
        results = take_turns(turns, args.rounds)
        for name, each in results.items():
            each["ms"] = 1e3 * each["seconds"] / steps
            if name in fed:
                print(f"{name}: {fed[name].loader.stats.bottleneck}", file=sys.stderr)
                each |= {"accuracy": fed[name].accuracy(), "stats": asdict(fed[name].loader.stats)}
    return results


def row(name: str, options: dict[str, Any], results: dict[str, Any]) -> list[str]:
    floor = results["floor, aggregate" if "aggregate" in options else "floor"]["ms"]
    cells, own = [name, number(floor)], [results[f"{name}, {way}"] for way in WAYS]
    for each in own:
        cells += [f"{number(each['ms'])} (**{each['ms'] / floor:.2f}x**)", f"{each['waiting']:.0%}"]
    return [*cells, ", ".join(f"{each['accuracy']:.1%}" for each in own)]


def main() -> None:
    parser = common_arguments(__doc__, ["int8", "int4, cache", BEST])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=positive, help="of a turn; by default a whole epoch")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--prefetch", type=positive, help="by default the loader's")
    parser.add_argument("--no-tests", action="store_true", help="leaves the CUDA tests out")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu tries the script without one")
    if not args.no_tests:
        run_cuda_tests(args)

    loaders = chosen_options(args) | {"automatic cache": {"cache": "auto"}}
    results = measure(args, loaders)
    save(args, f"gpu-{args.device}", results)
    device = torch.cuda.get_device_name() if args.device == "cuda" else "no GPU"
    print(f"{device}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")
    header = ["loader", "floor", *(cell for way in WAYS for cell in (way, "the GPU waits"))]
    rows = [row(name, options, results) for name, options in loaders.items()]
    print(table([*header, "test accuracy"], rows))


if __name__ == "__main__":
    main()
