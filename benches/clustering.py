"""Cuts graphs into parts with `hopfeed cluster` and with METIS. See `docs/benchmarks.md`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import hopfeed
import numpy as np
import psutil
from make_graph import CHUNK, SHAPES, planted_blocks
from mode_graphs import Array, once
from options import built_store, graph_arguments, linked_copy, positive, save, shaped_store
from processes import BENCHES, load_into_page_cache, measured
from report import number, table
from turns import Figures, take_turns

REAL = {
    "slashdot": ("slashdot/soc-Slashdot0902.txt.gz", None),
    "ogbl_ddi": ("ogbl_ddi/raw/edge.csv.gz", ","),
}
REAL_PARTS = [2, 8, 32, 128]
MODEL_NODES, MODEL_BLOCKS, MODEL_DEGREE = 100_000, 100, 20
# The share of the model's edges that ignore the blocks.
MIXING = [0.2, 0.4, 0.6, 0.7, 0.8]
MEMORY_SHARE = 0.9


@dataclass(frozen=True)
class Graph:
    name: str
    # It holds edge_index.npy, with each edge in both directions.
    folder: Path
    store: Path
    nodes: int
    part_counts: list[int]
    blocks: Array | None = None
    is_large: bool = False

    def edges(self) -> Array:
        edges: Array = np.load(self.folder / "edge_index.npy", mmap_mode="r")
        return edges


def simple_graph(
    name: str, pairs: Callable[[], Array], args: argparse.Namespace, **fields: Any
) -> Graph:
    """The undirected graph of these pairs, without loops and parallel edges."""

    def write(folder: Path) -> None:
        ends = pairs()
        ends = ends[:, ends[0] != ends[1]]
        np.save(folder / "edge_index.npy", np.unique(np.hstack([ends, ends[::-1]]), axis=1))

    folder = once(args.data / "clustering" / name.replace(" ", "-").replace(".", "_"), write)
    nodes = int(np.load(folder / "edge_index.npy").max()) + 1
    flags = [f"--edges={folder / 'edge_index.npy'}", f"--num-nodes={nodes}"]
    return Graph(name, folder, built_store(folder / "store", args.hopfeed, flags), nodes, **fields)


def real_graphs(args: argparse.Namespace) -> Iterator[Graph]:
    for name, (file, delimiter) in REAL.items():
        pairs = partial(
            np.loadtxt, args.real_data / file, np.int64, delimiter=delimiter, unpack=True
        )
        yield simple_graph(name, pairs, args, part_counts=args.counts or REAL_PARTS)


def block_models(args: argparse.Namespace) -> Iterator[Graph]:
    size, count = MODEL_NODES // MODEL_BLOCKS, MODEL_NODES * MODEL_DEGREE // 2
    # The ids are shuffled, so that their order does not give the blocks away.
    ids = np.random.default_rng(0).permutation(MODEL_NODES)

    def pairs(mixing: float) -> Array:
        rng = np.random.default_rng(1)
        first, anywhere = rng.integers(MODEL_NODES, size=(2, count))
        inside = first // size * size + anywhere % size
        return np.stack([ids[first], ids[np.where(rng.random(count) < mixing, anywhere, inside)]])

    for mixing in MIXING:
        fields = {"part_counts": args.counts or [MODEL_BLOCKS], "blocks": np.argsort(ids) // size}
        yield simple_graph(f"synthetic blocks at {mixing}", partial(pairs, mixing), args, **fields)


def shaped_graphs(args: argparse.Namespace) -> Iterator[Graph]:
    store, shape = shaped_store(args, has_copies=False), SHAPES[args.shape]
    name, folder = f"synthetic {args.shape}-shaped", args.data / args.shape
    counts = args.counts or [shape.cluster_gcn_parts]
    yield Graph(name, folder, store, shape.nodes, counts, planted_blocks(shape), is_large=True)


GRAPHS = {"real": real_graphs, "blocks": block_models, "shaped": shaped_graphs}


def write_csr(graph: Graph, folder: Path) -> None:
    """METIS takes no loops, and parallel edges only as a weight. The cut is the same."""
    sources, targets = graph.edges()
    keys, weights = np.unique(
        (sources * graph.nodes + targets)[sources != targets], return_counts=True
    )
    offsets = np.searchsorted(keys, np.arange(graph.nodes + 1) * graph.nodes)
    for name, array in {
        "offsets": offsets,
        "targets": keys % graph.nodes,
        "weights": weights,
    }.items():
        np.save(folder / f"{name}.npy", array.astype(np.int32))


def recovery(parts: Array, blocks: Array) -> Figures:
    """Purity is the share of nodes that are of their part's commonest block."""

    def pairs(counts: Array) -> float:
        return float((counts * (counts - 1)).sum() / 2)

    width = int(blocks.max()) + 1
    cells, counts = np.unique(parts.astype(np.int64) * width + blocks, return_counts=True)
    commonest = np.zeros(parts.max() + 1, np.int64)
    np.maximum.at(commonest, cells // width, counts)
    in_parts, in_blocks = pairs(np.bincount(parts)), pairs(np.bincount(blocks))
    by_chance = in_parts * in_blocks / pairs(np.array([len(parts)]))
    rand = (pairs(counts) - by_chance) / ((in_parts + in_blocks) / 2 - by_chance)
    return {"adjusted_rand": rand, "purity": float(commonest.sum() / len(parts))}


def quality(graph: Graph, count: int, parts: Array) -> Figures:
    edges, sizes = graph.edges(), np.bincount(parts, minlength=count)
    chunks = (parts[edges[:, at : at + CHUNK]] for at in range(0, edges.shape[1], CHUNK))
    cut = sum(int(np.count_nonzero(ends[0] != ends[1])) for ends in chunks) / edges.shape[1]
    figures = {"cut": cut, "smallest": float(sizes.min()), "largest": float(sizes.max())}
    return figures if graph.blocks is None else figures | recovery(parts, graph.blocks)


def our_turn(graph: Graph, count: int, args: argparse.Namespace) -> Figures:
    copy = linked_copy(graph.store, args.data / "clustering" / "copy")
    load_into_page_cache(copy)
    figures = measured([args.hopfeed, "cluster", copy, f"--parts={count}"], copy)
    with hopfeed.open(copy, format="numpy") as data:
        figures |= quality(graph, count, data.cluster[:])
    shutil.rmtree(copy)
    return figures


def metis_turn(graph: Graph, count: int, args: argparse.Namespace) -> Figures:
    home = args.data / "clustering" / f"metis-{graph.folder.name}"
    csr, result = once(home / "csr", partial(write_csr, graph)), home / f"{count}-parts"

    def cut(folder: Path) -> None:
        command = [args.peers / "pyg/bin/python", BENCHES / "metis.py", csr, str(count), folder]
        figures = measured(command, folder, MEMORY_SHARE * psutil.virtual_memory().available)
        figures["wall_seconds"] = float((folder / "seconds").read_text())
        figures |= quality(graph, count, np.load(folder / "parts.npy"))
        (folder / "figures.json").write_text(json.dumps(figures))

    if not graph.is_large:
        shutil.rmtree(result, ignore_errors=True)
    return dict(json.loads((once(result, cut) / "figures.json").read_text()))


def race(graph: Graph, count: int, args: argparse.Namespace) -> dict[str, Any]:
    print(f"{graph.name}, {count} parts", file=sys.stderr)
    turns = {"hopfeed": partial(our_turn, graph, count, args)}
    if args.only_hopfeed:
        return take_turns(turns, args.rounds)
    try:
        return take_turns({"METIS": partial(metis_turn, graph, count, args)} | turns, args.rounds)
    except subprocess.CalledProcessError as error:
        if error.cmd[0] == args.hopfeed:
            raise
        print(f"METIS failed, or was stopped for its memory: {error}", file=sys.stderr)
        return take_turns(turns, args.rounds)


def rows(label: str, results: dict[str, Any]) -> Iterator[list[str]]:
    for name, each in results.items():
        cells = {
            "cut": f"{each['cut']:.1%}",
            "wall_seconds": number(each["wall_seconds"]),
            "peak_rss_bytes": number(each["peak_rss_bytes"] / 1e6),
            "peak_heap_bytes": number(each["peak_heap_bytes"] / 1e6),
        }
        if name == "hopfeed" and (peer := results.get("METIS")):
            cells = {
                key: f"{text} (**{each[key] / peer[key]:.2f}x**)" for key, text in cells.items()
            }
        sizes = "{smallest:,.0f} to {largest:,.0f}".format(**each)
        found = "{adjusted_rand:.3f}, {purity:.1%}".format(**each) if "purity" in each else ""
        yield [label, name, sizes, *cells.values(), found]


def main() -> None:
    parser = graph_arguments(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="holds the pyg prefix")
    parser.add_argument("--parts", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument(
        "--counts", type=positive, nargs="+", help="of parts to cut each graph into"
    )
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--only-hopfeed", action="store_true", help="skip METIS")
    args = parser.parse_args()
    if "real" in args.parts and not args.real_data:
        parser.error("give the folder that holds slashdot and ogbl_ddi, or --parts blocks shaped")

    lines: list[list[str]] = []
    for part in args.parts:
        results = {}
        for graph in GRAPHS[part](args):
            for count in graph.part_counts:
                label = f"{graph.name}, {count:,}"
                results[label] = race(graph, count, args)
                lines += rows(label, results[label])
                save(args, f"clustering-{part}{'-hopfeed' * args.only_hopfeed}", results)
    header = ["graph, parts", "by", "nodes in a part", "edges cut", "seconds", "resident MB"]
    print(table([*header, "heap MB", "adjusted Rand index, purity"], lines))


if __name__ == "__main__":
    main()
