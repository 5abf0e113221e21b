"""Times each mode of sampling, on one thread, beside the peers. See `docs/benchmarks.md`.

PyG expands only a hop's new nodes, where DGL and GraphBolt make blocks. So a mode has a race for
each layout that some peer has, and hopfeed runs in that layout.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from mode_graphs import BATCH_SIZE, MAG_FANOUTS, MAG_SEED_TYPE, Graphs
from processes import BINARY, in_process, in_process_program, peer_sampler, train_request
from report import modes_table

# The batches of hopfeed's turn, and the least length of a peer's.
BATCHES = 12
SECONDS = 1.0
# A peer runs at all its settings for this many rounds, and from then on at the fastest.
TRIAL_ROUNDS = 2
EDGES_TOLERANCE = 0.1

BOTH_LAYOUTS = {"DIRECTIONAL": ["pyg"], "BLOCKS": ["dgl", "graphbolt"]}

Figures = dict[str, float]
# A contestant's turn at each of its settings, by the setting's name.
Turns = dict[str, Callable[[], Figures]]


@dataclass(frozen=True)
class Mode:
    store: str
    peers_by_layout: dict[str, list[str]]
    # What the mode changes in a request for plain sampling, and in its seeds.
    request: dict[str, Any] = field(default_factory=dict)
    seeds: dict[str, Any] = field(default_factory=dict)


EDGE_TYPE = "node/to/node"
MODES = {
    "plain": Mode("plain", {"DIRECTIONAL": ["pyg"]}),
    "blocks": Mode("plain", {"BLOCKS": ["dgl", "graphbolt"]}),
    "heterogeneous": Mode(
        "mag",
        BOTH_LAYOUTS,
        {"edge_fanouts": {name: {"hops": hops} for name, hops in MAG_FANOUTS.items()}},
        {"node_type": MAG_SEED_TYPE},
    ),
    "link": Mode(
        "plain",
        BOTH_LAYOUTS,
        {"negatives": {"amount": 1}},
        {"edge_type": EDGE_TYPE, "all": True, "split": ""},
    ),
    "weighted": Mode("plain", BOTH_LAYOUTS, {"edge_rules": {EDGE_TYPE: {"weight": "weight"}}}),
    "temporal": Mode(
        "timed",
        {"DIRECTIONAL": ["pyg"], "BLOCKS": ["graphbolt"]},
        {"time": {}, "edge_rules": {EDGE_TYPE: {"time": "time"}}},
        {"time_column": "seed_time"},
    ),
    "labor": Mode("plain", {"BLOCKS": ["dgl", "graphbolt"]}, {"method": "LABOR"}),
}


def request(mode: Mode, layout: str) -> dict[str, Any]:
    plain = train_request(BATCH_SIZE)
    no_columns: dict[str, Any] = {"node_columns": {}, "edge_columns": {}}
    return (
        plain | no_columns | mode.request | {"layout": layout, "seeds": plain["seeds"] | mode.seeds}
    )


def settings(peer: str, mode: str) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {ids: {"ids": ids} for ids in ("int32", "int64")}
    if peer == "dgl" and mode != "labor":
        named |= {f"{name} fused": setting | {"fused": True} for name, setting in named.items()}
    return named


def race(contestants: dict[str, Turns], rounds: int) -> dict[str, Any]:
    turns: dict[str, dict[str, list[Figures]]] = {name: defaultdict(list) for name in contestants}
    fastest: dict[str, str] = {}
    for number in range(rounds):
        for name, by_setting in contestants.items():
            for setting in by_setting if number < TRIAL_ROUNDS else [fastest[name]]:
                turns[name][setting].append(by_setting[setting]())
            if number < TRIAL_ROUNDS:
                # Noise only ever adds time, so a setting is judged by its best turn.
                _, fastest[name] = min(
                    (turn["sample_ms"], setting)
                    for setting, taken in turns[name].items()
                    for turn in taken
                )
    return {name: summary(turns[name], setting) for name, setting in fastest.items()}


def summary(turns: dict[str, list[Figures]], setting: str) -> dict[str, Any]:
    taken = turns[setting]
    figures: Figures = {
        key: (median if key.endswith("_ms") else mean)([turn[key] for turn in taken])
        for key in ("sample_ms", "prepare_ms", "nodes", "edges")
        if key in taken[0]
    }
    ms = {name: [turn["sample_ms"] for turn in each] for name, each in turns.items()}
    return {**figures, "setting": setting, "rounds_ms": ms}


def ratio_to_fastest(figures: dict[str, Any]) -> float | None:
    ours, *peers = figures.values()
    if any(abs(peer["edges"] / ours["edges"] - 1) > EDGES_TOLERANCE for peer in peers):
        print("warning: these batches differ in size, so the ratio misleads", file=sys.stderr)
    return min((peer["sample_ms"] / ours["sample_ms"] for peer in peers), default=None)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--peers", type=Path, help="holds the pyg and dgl prefixes")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-hopfeed", action="store_true", help="skip the peers")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="builds the stores")
    parser.add_argument("--in-process", type=Path, help="the built bench; by default cargo's")
    args = parser.parse_args()
    if not (args.peers or args.only_hopfeed):
        parser.error("give --peers or --only-hopfeed")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = arguments()
    program = args.in_process or in_process_program()
    graphs = Graphs(args.data, args.shape)
    # Everything is written before anything is timed.
    stores = {name: graphs.store(MODES[name].store, args.hopfeed) for name in args.modes}
    arrays = {
        name: graphs.mag_csc() if MODES[name].store == "mag" else graphs.csc()
        for name in ([] if args.only_hopfeed else args.modes)
    }
    report = args.data / f"modes-{args.shape}{'-hopfeed' if args.only_hopfeed else ''}.json"
    results: list[dict[str, Any]] = []
    with ExitStack() as stack:
        samplers = {
            peer: stack.enter_context(peer_sampler(peer, args.peers))
            for peer in ([] if args.only_hopfeed else ["pyg", "dgl", "graphbolt"])
        }
        for name in args.modes:
            for layout, peers in MODES[name].peers_by_layout.items():
                print(f"{name}, {layout.lower()}", file=sys.stderr)
                ours = request(MODES[name], layout)
                contestants: dict[str, Turns] = {
                    "hopfeed": {"": partial(in_process, program, stores[name], 1, BATCHES, ours)}
                }
                for peer in [] if args.only_hopfeed else peers:
                    task = {"mode": name, "folder": str(arrays[name])}
                    contestants[peer] = {
                        label: partial(samplers[peer], {"task": task | setting, "seconds": SECONDS})
                        for label, setting in settings(peer, name).items()
                    }
                figures = race(contestants, args.rounds)
                ratio = ratio_to_fastest(figures)
                results.append({"mode": name, "layout": layout, "ratio": ratio, "figures": figures})
                # Now, so that a later failure does not cost these figures.
                report.write_text(json.dumps(results, indent=1))
    print(modes_table(results))


if __name__ == "__main__":
    main()
