"""The synthetic graphs of `modes.py` and `subgraphs.py`: inputs, stores and the peers' arrays.

Each is written once, into a folder that gets its name only when it is complete.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from make_graph import SHAPES
from numpy.typing import NDArray
from processes import shaped_graph

BATCH_SIZE = 1024
TIME_BITS = 30
# Positive links for the peers to draw their batches from.
LINKS = 200_000

# The sizes of ogbn-mag.
MAG_NODES = {"author": 1_134_649, "field": 59_965, "institution": 8_740, "paper": 736_389}
MAG_EDGES = {
    "author/affiliated_with/institution": 1_043_998,
    "author/writes/paper": 7_145_660,
    "paper/cites/paper": 5_416_271,
    "paper/has_topic/field": 7_505_078,
}
MAG_TRAIN = 629_571
MAG_SEED_TYPE = "paper"
# Chosen so that a batch is about as large as one of the products-shaped graph.
MAG_FANOUTS = {
    "author/affiliated_with/institution": [5, 5, 5],
    "author/writes/paper": [5, 4, 2],
    "field/rev_has_topic/paper": [4, 2, 1],
    "institution/rev_affiliated_with/author": [2, 2, 1],
    "paper/cites/paper": [5, 3, 2],
    "paper/has_topic/field": [10, 10, 5],
    "paper/rev_cites/paper": [5, 3, 2],
    "paper/rev_writes/author": [10, 5, 3],
}

Array = NDArray[Any]


def once(folder: Path, write: Callable[[Path], object]) -> Path:
    if not folder.exists():
        print(f"writing {folder}", file=sys.stderr)
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        write(partial)
        partial.rename(folder)
    return folder


def _save(folder: Path, **arrays: Array) -> None:
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def _offsets(targets: Array, num_targets: int) -> Array:
    return np.concatenate([[0], np.cumsum(np.bincount(targets, minlength=num_targets))])


def _skewed_nodes(num_nodes: int, count: int, rng: np.random.Generator) -> Array:
    weight = rng.lognormal(0.0, 1.3, num_nodes)
    return rng.permutation(
        np.repeat(np.arange(num_nodes), rng.multinomial(count, weight / weight.sum()))
    )


def relation(edge_type: str) -> str:
    return edge_type.split("/")[1]


class Graphs:
    """A homogeneous graph of `shape`, and a mag-shaped one that shrinks along with it."""

    def __init__(self, data: Path, shape: str) -> None:
        self._data, self._shape = data.resolve(), shape
        self._home = self._data / f"modes-{shape}"
        self._scale = SHAPES[shape].nodes / SHAPES["products"].nodes
        self.mag_nodes = {name: int(count * self._scale) for name, count in MAG_NODES.items()}

    def store(self, name: str, binary: Path) -> Path:
        """`name` is "plain", "timed" or "mag"."""

        def build(folder: Path) -> None:
            flags = [f"--spec={self._mag() / 'graph.toml'}"] if name == "mag" else self._flags(name)
            subprocess.run([binary, "build", folder, "--overwrite", *flags], check=True, stdout=2)

        return once(self._home / f"store-{name}", build)

    def csc(self) -> Path:
        return once(self._home / "csc", self._write_csc)

    def csr(self) -> Path:
        return once(self._home / "csr", self._write_csr)

    def mag_csc(self) -> Path:
        return once(self._home / "mag-csc", self._write_mag_csc)

    def _graph(self) -> Path:
        return shaped_graph(self._shape, self._data / self._shape)

    def _columns(self) -> Path:
        return once(self._home / "columns", self._write_columns)

    def _mag(self) -> Path:
        return once(self._home / "mag", self._write_mag)

    def _flags(self, store: str) -> list[str]:
        graph, columns = self._graph(), self._columns()
        flags = [f"--edges={graph / 'edge_index.npy'}", f"--split=train={graph / 'train.npy'}"]
        flags.append(f"--node-column=seed_time={columns / 'seed_time.npy'}")
        if store == "timed":
            return [*flags, f"--edge-column=time={columns / 'time.npy'}", "--edge-time=time"]
        return [*flags, f"--edge-column=weight={columns / 'weight.npy'}"]

    def _write_columns(self, folder: Path) -> None:
        shape, rng = SHAPES[self._shape], np.random.default_rng(1)
        _save(folder, weight=rng.random(2 * shape.pairs, np.float32))
        _save(folder, time=rng.integers(1 << TIME_BITS, size=2 * shape.pairs))
        _save(folder, seed_time=rng.integers(1 << TIME_BITS, size=shape.nodes))

    def _write_csc(self, folder: Path) -> None:
        """In-edges are in order of time, which pyg-lib needs and the other modes do not mind."""
        edges = np.load(self._graph() / "edge_index.npy", mmap_mode="r")
        weight, time, seed_time = (
            np.load(self._columns() / f"{name}.npy", mmap_mode="r")
            for name in ("weight", "time", "seed_time")
        )
        order = np.argsort(edges[1] << TIME_BITS | time)
        _save(folder, sources=edges[0][order].astype(np.int32))
        _save(folder, weight=weight[order], time=time[order], seed_time=seed_time)
        links = edges[:, np.random.default_rng(2).integers(len(order), size=LINKS)].T.copy()
        train = np.load(self._graph() / "train.npy")
        _save(folder, offsets=_offsets(edges[1], len(seed_time)), links=links, train=train)

    def _write_csr(self, folder: Path) -> None:
        """The edges are in order of source and then of target, so that no peer has to sort them."""
        edges, nodes = (
            np.load(self._graph() / "edge_index.npy", mmap_mode="r"),
            SHAPES[self._shape].nodes,
        )
        order = np.argsort(edges[0] * nodes + edges[1])
        _save(folder, edge_index=edges.take(order, axis=1), offsets=_offsets(edges[0], nodes))
        _save(folder, weight=np.load(self._columns() / "weight.npy")[order])

    def _write_mag(self, folder: Path) -> None:
        rng = np.random.default_rng(3)
        train = rng.choice(self.mag_nodes[MAG_SEED_TYPE], int(MAG_TRAIN * self._scale), False)
        _save(folder, train=np.sort(train))
        spec = []
        for name, count in self.mag_nodes.items():
            spec += [f"[nodes.{name}]", f"count = {count}"]
            if name == MAG_SEED_TYPE:
                spec.append('split = { train = "train.npy" }')
        for name, count in MAG_EDGES.items():
            sizes = [self.mag_nodes[end] for end in name.split("/")[::2]]
            ends = [_skewed_nodes(size, int(count * self._scale), rng) for size in sizes]
            _save(folder, **{relation(name): np.stack(ends)})
            spec += [f'[edges."{name}"]', f'file = "{relation(name)}.npy"', "reverse = true"]
        (folder / "graph.toml").write_text("\n".join(spec))

    def _write_mag_csc(self, folder: Path) -> None:
        """A CSC for each edge type, and GraphBolt's single one over the nodes of all types."""
        type_offsets = np.cumsum([0, *self.mag_nodes.values()])
        first_node = dict(zip(self.mag_nodes, type_offsets, strict=False))
        fused = []
        for number, edge_type in enumerate(MAG_FANOUTS):
            source_type, name, target_type = edge_type.split("/")
            edges = np.load(self._mag() / f"{name.removeprefix('rev_')}.npy")
            sources, targets = edges[::-1] if name.startswith("rev_") else edges
            offsets = _offsets(targets, self.mag_nodes[target_type])
            ordered = sources[np.argsort(targets)].astype(np.int32)
            _save(folder, **{f"{name}_offsets": offsets, f"{name}_sources": ordered})
            ends = sources + first_node[source_type], targets + first_node[target_type]
            fused.append(np.stack([*ends, np.full_like(sources, number)]).astype(np.int32))
        sources, targets, types = np.concatenate(fused, axis=1)
        order = np.argsort(targets, kind="stable")
        _save(folder, offsets=_offsets(targets, type_offsets[-1]), sources=sources[order])
        _save(folder, types=types[order].astype(np.uint8), type_offsets=type_offsets)
        _save(folder, train=np.load(self._mag() / "train.npy"))
