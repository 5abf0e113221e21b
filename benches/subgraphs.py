"""Races subgraph loaders, walks and transforms against the peers'. See `docs/benchmarks.md`."""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import hopfeed
import numpy as np
from make_graph import SHAPES
from mode_graphs import Graphs, once
from options import graph_arguments, linked_copy, positive, save, shaped_store
from processes import BENCHES, Script, load_into_page_cache, running, server
from report import number, table
from turns import take_turns

OPEN, FLIGHT = "`open`", "over Flight"
SIZE_TOLERANCE = 0.1

PEERS: dict[str, dict[str, Any]] = {
    "PyG": {"library": "torch_geometric"},
    "PyG, 2 workers": {"library": "torch_geometric", "workers": 2},
    "pyg-lib": {"library": "pyg_lib"},
    "torch-cluster": {"library": "torch_cluster"},
    "DGL, int32": {"library": "dgl", "int32": True},
    "DGL, int64": {"library": "dgl"},
}
PYG, DGL = ("PyG", "PyG, 2 workers"), ("DGL, int32", "DGL, int64")


@dataclass(frozen=True)
class Race:
    part: str
    # A function of `subgraph_contestants.py`.
    kind: str
    store: str = "features"
    peers: tuple[str, ...] = PYG
    # For a peer that lacks the time or the memory for the large graph.
    shape: str | None = None


_LOADER = Race("loaders", "subgraph_loader")
_TRANSFORM = Race("first-use", "first_use", peers=("PyG",))
RACES = {
    "cluster": Race("loaders", "subgraph_loader", "clustered"),
    "random-nodes": _LOADER,
    "saint-nodes": _LOADER,
    "saint-edges": Race("loaders", "subgraph_loader", shape="arxiv"),
    "saint-walks": _LOADER,
    "shadow-5": _LOADER,
    "shadow-10": _LOADER,
    "ppr": Race("loaders", "page_ranks", peers=("PyG",)),
    "uniform": Race("walks", "walks", peers=("pyg-lib", "torch-cluster", *DGL)),
    "weighted": Race("walks", "walks", "plain", DGL),
    "biased": Race("walks", "walks", peers=("torch-cluster", *DGL)),
    "metapath": Race("walks", "walks", "mag", DGL),
    "node2vec": Race("walk-loaders", "walk_loader"),
    "metapath2vec": Race("walk-loaders", "walk_loader", "mag"),
    "out-edges": Race("first-use", "first_use", "plain", ("PyG",)),
    "AddSelfLoops": _TRANSFORM,
    "RemoveSelfLoops": _TRANSFORM,
    "ToUndirected": replace(_TRANSFORM, shape="arxiv"),
    "RandomLinkSplit": replace(_TRANSFORM, shape="arxiv"),
}
PARTS = list(dict.fromkeys(race.part for race in RACES.values()))


def store_of(race: Race, args: argparse.Namespace) -> Path:
    if race.store in ("plain", "mag"):
        return Graphs(args.data, args.shape).store(race.store, args.hopfeed)
    store, parts = shaped_store(args, has_copies=False), SHAPES[args.shape].cluster_gcn_parts
    if race.store == "features":
        return store

    def cluster(folder: Path) -> None:
        copy = linked_copy(store, folder / "store")
        subprocess.run([args.hopfeed, "cluster", copy, f"--parts={parts}"], check=True, stdout=2)
        with hopfeed.open(copy, format="numpy") as data:
            np.save(folder / "parts.npy", data.cluster[:])

    return once(args.data / f"clustered-{args.shape}-{parts}", cluster) / "store"


def run(name: str, scripts: dict[str, Script], args: argparse.Namespace) -> dict[str, Any]:
    race = RACES[name]
    store, graphs = store_of(race, args), Graphs(args.data, args.shape)
    arrays = graphs.mag_csc() if race.store == "mag" else graphs.csr()
    common = {"kind": race.kind, "race": name, "seconds": args.seconds}
    common |= {"graph": str(args.data / args.shape), "arrays": str(arrays)}

    def our_turn(script: Script, place: str) -> dict[str, float]:
        load_into_page_cache(store)
        return script.ask(common | {"library": "hopfeed", "place": place})

    with ExitStack() as stack:
        turns = {OPEN: partial(our_turn, scripts[OPEN], str(store))}
        if race.kind != "first_use":
            uri, _ = stack.enter_context(server(store, args.hopfeed))
            turns[FLIGHT] = partial(our_turn, scripts[FLIGHT], uri)
        for peer in [] if args.only_hopfeed else race.peers:
            message = common | PEERS[peer] | {"place": str(store.parent)}
            turns[peer] = partial(scripts["dgl" if peer in DGL else "pyg"].ask, message)
        print(name, file=sys.stderr)
        results = take_turns(turns, args.rounds)
        # Each forgets the race, since the peers' graphs would not all fit in memory.
        for script in scripts.values():
            script.ask(None)
    save(args, f"subgraphs-{name}{'-hopfeed' * args.only_hopfeed}", results)
    return results


def row(name: str, results: dict[str, Any], shape: str) -> list[str]:
    def cell(figures: dict[str, Any]) -> str:
        # Ours count for all, since some peers go on counting at a dead end.
        return number(ours["steps"] / figures["ms"] / 1e3 if is_walk else figures["ms"])

    race, ours = RACES[name], results[OPEN]
    is_walk, peers = race.kind == "walks", [peer for peer in race.peers if peer in results]
    fastest = min((results[peer] for peer in peers), key=lambda each: each["ms"], default=ours)
    cells = dict.fromkeys((OPEN, FLIGHT), "")
    for each in cells.keys() & results:
        ratio = f" (**{fastest['ms'] / results[each]['ms']:.1f}x**)" if peers else ""
        cells[each] = cell(results[each]) + ratio
    sizes = [key for key in ours if key not in ("ms", "rounds")]
    if name != "ppr" and any(abs(fastest[key] / ours[key] - 1) > SIZE_TOLERANCE for key in sizes):
        print(
            f"warning: the results of {name} differ in size, so the ratio misleads", file=sys.stderr
        )
    return [
        name,
        f"{'mag' if race.store == 'mag' else shape}-shaped",
        *cells.values(),
        "; ".join(f"{cell(results[peer])} ({peer})" for peer in peers),
        "; ".join(f"{ours[key]:,.0f} and {fastest[key]:,.0f} {key}" for key in sizes),
    ]


def main() -> None:
    parser = graph_arguments(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="holds the pyg and dgl prefixes")
    parser.add_argument(
        "--parts", nargs="+", choices=[*PARTS, *RACES], default=PARTS, help="parts or single races"
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="the least length of a turn")
    parser.add_argument("--only-hopfeed", action="store_true", help="skip the peers")
    args = parser.parse_args()

    rows: dict[str, list[list[str]]] = {}
    with ExitStack() as stack:
        # Ours run in PyG's environment too, so that they have the same torch.
        scripts, client = {}, str(BENCHES.parent / "client-py/src")
        for name in (OPEN, FLIGHT, "pyg", "dgl"):
            python = args.peers / ("dgl" if name == "dgl" else "pyg") / "bin/python"
            process = running([python, BENCHES / "subgraph_contestants.py"], PYTHONPATH=client)
            scripts[name] = Script(stack.enter_context(process))
            scripts[name].ask(None)
        for name, race in RACES.items():
            if {name, race.part} & set(args.parts):
                shape = race.shape if race.shape and not args.only_hopfeed else args.shape
                results = run(name, scripts, argparse.Namespace(**vars(args) | {"shape": shape}))
                rows.setdefault(race.part, []).append(row(name, results, shape))
    for part, each in rows.items():
        unit = {"walks": "million steps a second", "first-use": "ms"}.get(part, "ms a batch")
        header = [unit, "synthetic graph", OPEN, FLIGHT, "peers", "ours and the fastest peer's"]
        print(table(header, each), end="\n\n")


if __name__ == "__main__":
    main()
