#!/usr/bin/env python3
"""Write a synthetic graph of card transactions, in Parquet folders as Spark writes them.

    make_transactions.py OUT --nodes 10000000 --edges 100000000 --features 80
    hopfeed build STORE --spec OUT/graph.toml

Every cell is a pure function of the seed and its row. So parts are written independently in bounded
memory, and what a server returns can be checked without reading the input. Labels are noise: this
graph measures builds, not learning.
"""

import argparse
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

Words = NDArray[np.uint64]

LABELLED = "payment"
HUB_EDGES = "payment/goes_to/merchant"
NODE_PERCENT = {"card": 28, "merchant": 2, "payment": 70}
# The three form a cycle, so sampling goes on for any number of hops without reverse relations.
EDGE_PERCENT = {"card/makes/payment": 35, "merchant/charges/card": 25, HUB_EDGES: 40}
SPLITS = ["train"] * 8 + ["val", "test"]

# Spark's default size for a row group, which a reader has to cope with inside its budget.
PART_BYTES = 128 << 20
# Arithmetic on this many values stays in the processor's cache.
BLOCK_VALUES = 1 << 15
MAX_WORKERS = 8
# A prime above any count of nodes, so multiplying by it permutes them.
STRIDE = 4_294_967_311


def mix(words: Words) -> Words:
    """The finaliser of SplitMix64: a bijection whose output looks random."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def divide(total: int, percents: dict[str, int]) -> dict[str, int]:
    """The last takes what rounding leaves."""
    *others, last = percents
    counts = {name: total * percents[name] // 100 for name in others}
    return counts | {last: total - sum(counts.values())}


def skewed_ranks(words: Words, count: int) -> Words:
    """Ranks below `count`, of which the first thousandth is drawn a tenth of the time."""
    uniform = (words >> np.uint64(24)).view(np.int64) * 2.0**-40
    return np.asarray(uniform * uniform * uniform * count, np.uint64)


def scatter(ranks: Words, count: int) -> Words:
    """The row of each rank. Popular nodes side by side would flatter every cache."""
    return (ranks * np.uint64(STRIDE % count) + np.uint64(count // 3)) % np.uint64(count)


@dataclass(frozen=True)
class Transactions:
    nodes: int
    edges: int
    features: int
    seed: int = 0

    def count(self, type_name: str) -> int:
        return (divide(self.nodes, NODE_PERCENT) | divide(self.edges, EDGE_PERCENT))[type_name]

    def ids(self, node_type: str, rows: Words) -> NDArray[np.int64]:
        return self._hash(f"{node_type} id", rows).view(np.int64)

    def x(self, node_type: str, rows: Words) -> NDArray[np.float32]:
        cells = rows[:, None] * np.uint64(self.features) + np.arange(self.features, dtype=np.uint64)
        bits = self._hash(f"{node_type} x", cells).view(np.int64) >> 40
        return bits.astype(np.float32) * np.float32(2.0**-23)

    def labels(self, rows: Words) -> NDArray[np.int64]:
        return np.asarray(self._hash("label", rows) % np.uint64(50) == 0, np.int64)

    def splits(self, rows: Words) -> Words:
        """Positions in `SPLITS`."""
        return self._hash("split", rows) % np.uint64(len(SPLITS))

    def ends(self, edge_type: str, rows: Words) -> tuple[Words, Words]:
        """The rows of the edges' sources and targets."""
        source_type, _, target_type = edge_type.split("/")
        sources, targets = self.count(source_type), self.count(target_type)
        source_ranks = skewed_ranks(self._hash(f"{edge_type} source", rows), sources)
        words = self._hash(f"{edge_type} target", rows)
        if edge_type == HUB_EDGES:
            # A quarter of this type is a tenth of all edges.
            is_ordinary = words & np.uint64(3) != 0
            target_ranks = (skewed_ranks(words, targets - 1) + np.uint64(1)) * is_ordinary
        else:
            target_ranks = skewed_ranks(words, targets)
        return scatter(source_ranks, sources), scatter(target_ranks, targets)

    def _hash(self, purpose: str, rows: Words) -> Words:
        key = zlib.crc32(f"{self.seed} {purpose}".encode()) << 32
        return mix(rows + np.uint64(key))


def folder_name(type_name: str) -> str:
    return type_name.replace("/", "_")


def spec(graph: Transactions) -> str:
    lines = [f"# {graph}"]
    for name in NODE_PERCENT:
        lines += ["", f"[nodes.{name}]", f'file = "{name}"', f'id = "{name}_id"']
        if name == LABELLED:
            lines += ['columns.x = "features"', 'columns.y = "is_fraud"', 'split = "split"']
        else:
            lines += [f'columns.x = "f0..f{graph.features - 1}"']
    for name in EDGE_PERCENT:
        source, _, target = name.split("/")
        lines += ["", f'[edges."{name}"]', f'file = "{folder_name(name)}"']
        lines += [f'source = "{source}_id"', f'target = "{target}_id"']
    return "\n".join(lines) + "\n"


def node_block(graph: Transactions, name: str, rows: Words) -> dict[str, Any]:
    columns: dict[str, Any] = {f"{name}_id": graph.ids(name, rows)}
    x = graph.x(name, rows)
    if name != LABELLED:
        return columns | {f"f{at}": values for at, values in enumerate(x.T.copy())}
    offsets = np.arange(0, x.size + 1, graph.features, dtype=np.int32)
    return columns | {
        "features": pa.ListArray.from_arrays(offsets, x.ravel()),
        "is_fraud": graph.labels(rows),
        "split": pa.array(SPLITS).take(graph.splits(rows)),
    }


def edge_block(graph: Transactions, name: str, rows: Words) -> dict[str, Any]:
    ends = zip(name.split("/")[::2], graph.ends(name, rows), strict=True)
    return {f"{node_type}_id": graph.ids(node_type, end) for node_type, end in ends}


def cut(rows: range, size: int) -> Iterator[range]:
    return (rows[at : at + size] for at in range(0, len(rows), size))


def write_part(graph: Transactions, name: str, rows: range, path: Path) -> None:
    block, width = (edge_block, 1) if name in EDGE_PERCENT else (node_block, graph.features)
    batches = [
        pa.record_batch(block(graph, name, np.arange(each.start, each.stop, dtype=np.uint64)))
        for each in cut(rows, max(BLOCK_VALUES // width, 2048))
    ]
    table = pa.Table.from_batches(batches)
    pq.write_table(table, path, row_group_size=len(rows), compression="snappy", store_schema=False)


def write(graph: Transactions, out: Path) -> None:
    """`graph.toml` comes last, so it marks a whole graph and says which."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "graph.toml").unlink(missing_ok=True)
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS)) as pool:
        for name in NODE_PERCENT | EDGE_PERCENT:
            folder = out / folder_name(name)
            folder.mkdir(exist_ok=True)
            for stale in [*folder.glob("part-*.snappy.parquet"), *folder.glob("_SUCCESS")]:
                stale.unlink()
            row_bytes = 16 if name in EDGE_PERCENT else 8 + 4 * graph.features
            parts = [
                pool.submit(write_part, graph, name, rows, folder / f"part-{at:05}.snappy.parquet")
                for at, rows in enumerate(cut(range(graph.count(name)), PART_BYTES // row_bytes))
            ]
            for part in parts:
                part.result()
            (folder / "_SUCCESS").touch()
    (out / "graph.toml").write_text(spec(graph))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--nodes", type=int, required=True, help="of all types together")
    parser.add_argument("--edges", type=int, required=True, help="of all types together")
    parser.add_argument("--features", type=int, required=True, help="float32 values a node")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.nodes, args.edges) < 100 or args.features < 1:
        parser.error("the least is 100 nodes, 100 edges and 1 feature")
    write(Transactions(args.nodes, args.edges, args.features, args.seed), args.out)


if __name__ == "__main__":
    main()
