#!/usr/bin/env python3
"""What sharding costs: CPU time, bytes and calls between shards, and what each shard holds.

`hopfeed bench` asks every server of a group for batches, and the servers' own metrics are read
before and after. The settings take turns, each figure is the median of the rounds, and every
batch's digest must be the same in all settings that send the same dtype.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import shard_sizing
from make_graph import SHAPES
from options import BATCH_SIZE, COPIES, built_store, positive, save
from processes import BINARY, FANOUT, shaped_graph_flags
from report import number, table
from shard_groups import Layout, Member, folder_bytes, group, summed_metrics

Figures = dict[str, float]

PARTITIONS = 16
KINDS = ("rows", "picks", "other")
# By name: the row's label, the servers, and the dtype in which rows travel.
SETTINGS = {
    "single": ("a single server", Layout(0), "float32"),
    "2": ("2 shards", Layout(2), "float32"),
    "4": ("4 shards", Layout(4), "float32"),
    "4-whole": ("4 shards, whole topology", Layout(4, whole_topology=True), "float32"),
    "4-relay": ("4 shards that relay", Layout(4, relays=True), "float32"),
    "4-hot": ("4 shards that relay, a fifth hot", Layout(4, relays=True, hot_share=0.2), "float32"),
    "single-int8": ("a single server, int8", Layout(0), "int8"),
    "4-int8": ("4 shards, int8", Layout(4), "int8"),
    "single-int4": ("a single server, int4", Layout(0), "int4"),
    "4-int4": ("4 shards, int4", Layout(4), "int4"),
}
BASELINES = {"float32": "single", "int8": "single-int8", "int4": "single-int4"}


def turn(
    args: argparse.Namespace, members: list[Member], dtype: str, digests: dict[str, str]
) -> Figures:
    """Figures a batch. `digests` has those seen so far, and gains the new ones."""
    flags = [f"--batch-size={BATCH_SIZE}", f"--fanout={','.join(map(str, FANOUT))}"]
    flags += ["--node-columns=x,y", f"--clients={args.clients}", "--digests", "--json"]
    flags += [f"--duration={round(args.seconds * 1e3)}ms", "--timeout=10m"]
    flags += [] if dtype == "float32" else [f"--transfer-dtype={dtype}"]
    uris = [member.uri for member in members]
    before = summed_metrics(members)
    report = json.loads(subprocess.check_output([args.hopfeed, "bench", *uris, *flags]))
    after = summed_metrics(members)
    if report["retries"]:
        print(f"warning: the figures include retries: {report['retries']}", file=sys.stderr)
    for index, digest in report["digests"].items():
        if digests.setdefault(index, digest) != digest:
            raise RuntimeError(f"batch {index} differs at {members[0].process.args!r}")

    def a_batch(metric: str) -> float:
        return (after[metric] - before[metric]) / int(report["batches"])

    figures = {name: report["per_batch"][name] for name in ("bytes", "nodes", "edges")}
    figures["cpu_ms"] = 1e3 * a_batch("cpu_seconds_total")
    figures["client_cpu_ms"] = report["per_batch"]["client_cpu_ms"]
    figures["batches_per_second"] = report["batches_per_second"]
    for kind in KINDS:
        for unit in ("bytes", "calls"):
            figures[f"{kind}_{unit}"] = a_batch(f'peer_{unit}_total{{kind="{kind}"}}')
    return figures


def measure(args: argparse.Namespace, store: Path) -> dict[str, Any]:
    chosen = {name: each for name, each in SETTINGS.items() if name in args.settings}
    rounds: dict[str, list[Figures]] = {name: [] for name in chosen}
    digests: dict[str, dict[str, str]] = {dtype: {} for dtype in BASELINES}
    with ExitStack() as stack:
        layouts = dict.fromkeys(layout for _, layout, _ in chosen.values())
        groups = {each: stack.enter_context(group(args.hopfeed, store, each)) for each in layouts}
        # The first round warms up.
        for count in range(args.rounds + 1):
            for name, (label, layout, dtype) in chosen.items():
                figures = turn(args, groups[layout], dtype, digests[dtype])
                print(f"round {count}, {label}: {figures['cpu_ms']:.0f} ms", file=sys.stderr)
                rounds[name] += [figures] if count else []
        held = {layout: [member.footprint() for member in groups[layout]] for layout in layouts}

    settings = {}
    for name, (_, layout, _) in chosen.items():
        turns, footprints = rounds[name], held[layout]
        settings[name] = {
            **{key: statistics.median(each[key] for each in turns) for key in turns[0]},
            **{key: max(each[key] for each in footprints) for key in footprints[0]},
            "rounds": turns,
        }
    width = SHAPES[args.shape].width
    return {"store_bytes": folder_bytes(store), "width": width, "settings": settings}


def tables(results: dict[str, Any]) -> str:
    costs, holdings, settings = [], [], results["settings"]
    for name, figures in settings.items():
        label, layout, dtype = SETTINGS[name]
        single = settings.get(BASELINES[dtype])
        between = [number(figures[f"{kind}_bytes"] / 1e6) for kind in KINDS]
        # Sampling asks all peers at once and waits. The calls for rows overlap.
        trips = (figures["picks_calls"] + figures["other_calls"]) / max(layout.shards - 1, 1)
        between += [f"{figures['rows_calls']:.0f}", f"{trips:.1f}"]
        ratio = f"**{figures['cpu_ms'] / single['cpu_ms']:.2f}x**" if single else ""
        cells = [label, number(figures["cpu_ms"]), ratio, number(figures["client_cpu_ms"])]
        cells.append(number(figures["bytes"] / 1e6))
        costs.append(cells + (between if layout.shards > 1 else [""] * len(between)))
        if dtype == "float32":
            share = f"**{figures['disk_bytes'] / results['store_bytes']:.2f}**"
            sizes = ("disk_bytes", "mapped_bytes", "heap_bytes", "hot_row_bytes")
            holdings.append([label, share, *(f"{figures[key] / 1e6:.0f}" for key in sizes)])
    cost = ["a batch at", "CPU ms, summed", "against a single server", "client CPU ms"]
    cost += [
        "MB to the client",
        "MB between shards: rows",
        "picks",
        "other",
        "calls for rows",
        "round trips of sampling",
    ]
    holding = ["the largest of", "share of the store", "MB on disk", "resident MB: mapped"]
    return "\n\n".join([table(cost, costs), table([*holding, "heap", "hot rows in it"], holdings)])


def verdicts(results: dict[str, Any]) -> list[str]:
    settings, found = results["settings"], []
    if four := settings.get("4"):
        share = four["disk_bytes"] / results["store_bytes"]
        found.append((share <= 0.35, f"a shard of 4 holds {share:.3f} of the store; at most 0.35"))
        if single := settings.get("single"):
            ratio = four["cpu_ms"] / single["cpu_ms"]
            text = f"4 shards take {ratio:.2f}x the CPU time; at most 1.4x, and the aim is 1.15x"
            found.append((ratio <= 1.4, text))
        share = sum(four[f"{kind}_bytes"] for kind in KINDS) / four["bytes"]
        found.append((share <= 0.05, f"{share:.1%} of the bytes go between shards; at most 5%"))
    if (hot := settings.get("4-hot")) and (relay := settings.get("4-relay")):
        cut = 1 - hot["rows_bytes"] / relay["rows_bytes"]
        found.append((cut >= 0.45, f"hot rows cut the row bytes by {cut:.1%}; at least 45%"))
    return [f"{'met' if is_met else 'MISSED'}: {text}" for is_met, text in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each turn")
    parser.add_argument("--clients", type=positive, default=4)
    args = parser.parse_args()

    flags = [*shaped_graph_flags(args.shape, args.data / args.shape), f"--partitions={PARTITIONS}"]
    folder = args.data / f"shards-{args.shape}-with-copies" / args.shape
    store = built_store(folder, args.hopfeed, flags + COPIES)
    results = measure(args, store)
    save(args, "shards", results)
    print(tables(results), "\n".join(verdicts(results)), sep="\n\n")
    if results["settings"].keys() >= shard_sizing.NEEDED:
        print(f"\n{shard_sizing.tables(results, shard_sizing.Assumptions(), shard_sizing.STEPS)}")


if __name__ == "__main__":
    main()
