"""Bytes, speed and CPU time of each option, beside DGL and PyG. See `docs/benchmarks.md`."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from options import (
    BATCH_SIZE,
    BEST,
    OPTIONS,
    PLAIN,
    chosen_options,
    common_arguments,
    positive,
    save,
    shaped_store,
)
from processes import Contestant, contestant, pin, server
from report import number, table
from run import fastest_setting
from turns import Figures, take_turns

WITHOUT_COPY = "int8, without a copy"
DGL_ALONE = "DGL (0w 1t)"
_QUANTIZED = {"dequantize": False}
# With `hopfeed.open`, where a cache would save nothing.
OPENED: dict[str, dict[str, Any]] = {
    "open, plain": {},
    "open, int8, quantized": OPTIONS["int8"] | _QUANTIZED,
    "open, int4, quantized": OPTIONS["int4"] | _QUANTIZED,
    "open, int4, aggregate, quantized": OPTIONS["int4"] | OPTIONS["aggregate"] | _QUANTIZED,
}
# A turn is whole groups of six batches, which suits queues of one, two, three or six.
TURN = {"warm_up": 6, "batches": 6, "seconds": 2.5}
TRAINING_BATCHES = 6


def peer_setting(text: str) -> dict[str, int]:
    if not (found := re.fullmatch(r"(\d+)w([1-9]\d*)t", text)):
        raise argparse.ArgumentTypeError("give workers and threads, such as 0w2t")
    return {"workers": int(found[1]), "threads": int(found[2])}


def peer_turns(stack: ExitStack, args: argparse.Namespace) -> dict[str, Callable[[], Figures]]:
    dgl, pyg = (
        stack.enter_context(contestant(name, args.data / args.shape, args.peers))
        for name in ("dgl", "pyg")
    )
    dgl_setting = args.dgl or fastest_setting(dgl, BATCH_SIZE)
    entries: list[tuple[str, Contestant, dict[str, Any]]] = [
        ("DGL", dgl, dgl_setting),
        ("DGL, float16", dgl, dgl_setting | {"float16": True}),
        ("PyG", pyg, args.pyg or fastest_setting(pyg, BATCH_SIZE)),
        # These are slower, but spend no CPU time on workers or on threads that spin.
        ("DGL", dgl, {"workers": 0, "threads": 1}),
        ("PyG", pyg, {"workers": 0, "threads": 1}),
    ]
    return {
        "{} ({workers}w {threads}t)".format(name, **setting): partial(
            peer.trial, "metered", BATCH_SIZE, setting, **TURN
        )
        for name, peer, setting in entries
    }


def measure(args: argparse.Namespace) -> dict[str, Any]:
    stores = [shaped_store(args, has_copies) for has_copies in (True, False)]
    options = chosen_options(args)
    with ExitStack() as stack:
        (uri, pid), (plain_uri, plain_pid) = (
            stack.enter_context(server(store, args.hopfeed)) for store in stores
        )
        trainer = stack.enter_context(contestant("hopfeed", uri))
        peers = peer_turns(stack, args) if args.peers else {}

        def ours(kind: str, setting: dict[str, Any], **arguments: Any) -> Callable[[], Figures]:
            return partial(trainer.trial, kind, BATCH_SIZE, setting, **arguments)

        # The stores are mapped and read once before anything counts.
        for place in (uri, plain_uri, str(stores[0])):
            trainer.ms(BATCH_SIZE, {"uri": place}, 0, 6)
        fills = {
            name: ours("start", {"options": each | {"prefetch": 0}})()
            for name, each in options.items()
            if "cache" in each
        }
        turns = {
            name: ours("metered", {"options": each}, server_pid=pid, **TURN)
            for name, each in options.items()
        }
        converted = {"uri": plain_uri, "options": OPTIONS["int8"]}
        turns[WITHOUT_COPY] = ours("metered", converted, server_pid=plain_pid, **TURN)
        for name, each in OPENED.items():
            turns[name] = ours("metered", {"uri": str(stores[0]), "options": each}, **TURN)
        results = {"fills": fills, "loaders": take_turns(turns | peers, args.rounds)}
        save(args, "transfer", results)

        print("beside a training loop", file=sys.stderr)
        turns, cores = {}, sorted(os.sched_getaffinity(0))
        pin(pid, cores[1:])
        for name in (name for name in (PLAIN, BEST) if name in options):
            # As fast as the loader can go on a core fewer.
            step_ms = results["loaders"][name]["ms"] * len(cores) / (len(cores) - 1)
            pace = {"step_ms": step_ms, "batches": TRAINING_BATCHES, "cores": cores}
            turns[name] = ours("beside_training", {"options": options[name]}, **pace)
        return results | {"training": take_turns(turns, args.rounds)}


def loaders_table(loaders: dict[str, Any]) -> str:
    def least(key: str, *peers: str) -> float | None:
        figures = [each[key] for name, each in loaders.items() if name.split()[0] in peers]
        return min(figures, default=None)

    def ratio(reference: float | None, value: float) -> str:
        return f"**{reference / value:.1f}x**" if reference and value else ""

    rows = [
        [
            name,
            number(each["mb"]) if each["server_cpu_ms"] else "",
            ratio(loaders[PLAIN]["mb"], each["mb"]) if each["server_cpu_ms"] else "",
            number(1e3 / each["ms"]),
            ratio(least("ms", "DGL", "PyG"), each["ms"]),
            number(each["trainer_cpu_ms"]),
            ratio(least("trainer_cpu_ms", "PyG"), each["trainer_cpu_ms"]),
            number(each["server_cpu_ms"]) if each["server_cpu_ms"] else "",
            ratio(loaders.get(DGL_ALONE, {}).get("trainer_cpu_ms"), each["server_cpu_ms"]),
        ]
        for name, each in loaders.items()
    ]
    header = ["loader", "MB a batch", "fewer", "batches a second", "against the float32 peer"]
    cpu = ["trainer CPU ms", "against PyG", "server CPU ms", "against DGL on one thread"]
    return table(header + cpu, rows)


def tables(results: dict[str, Any]) -> str:
    fills = [
        [name, number(fill["mb"]), number(fill["seconds"])]
        for name, fill in results["fills"].items()
    ]
    training = [
        [
            name,
            f"{each['stalled']:.1%}",
            f"{each['stalled_alone']:.1%}",
            f"{each['slow_down']:.2f}x",
        ]
        for name, each in results["training"].items()
    ]
    stalls = ["training loop stalled", "with the loader idle", "slow-down"]
    return "\n\n".join(
        [
            loaders_table(results["loaders"]),
            table(["loader", "cache's fill, MB", "seconds"], fills),
            table(["loader", *stalls], training),
        ]
    )


def main() -> None:
    parser = common_arguments(__doc__, list(OPTIONS))
    parser.add_argument("--peers", type=Path, help="holds their prefixes; without it, no peers")
    for peer in ("--dgl", "--pyg"):
        parser.add_argument(peer, type=peer_setting, help="such as 0w2t; by default, searched for")
    parser.add_argument("--rounds", type=positive, default=5)
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs two cores")
    results = measure(args)
    save(args, "transfer", results)
    print(tables(results))


if __name__ == "__main__":
    main()
