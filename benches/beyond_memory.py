"""Features four times the memory allowed, beside PyG on a memmap. See `docs/benchmarks.md`.

Needs Docker, which sets the cap. Our server and trainer share one cap.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from capped import capped, empty_image
from make_graph import SHAPES, write_features
from mode_graphs import Graphs, once
from options import built_store, positive, save
from processes import BENCHES, BINARY, CannotRun, contestant, evict, server, shaped_graph
from report import number, table
from turns import Figures, take_turns

WIDTH = 768
BATCH_SIZE = 32
PYG_SETTINGS: dict[str, dict[str, Any]] = {
    "PyG on a memmap": {"workers": 0, "threads": 2},
    # Threads that gather a batch wait for their pages together, and cost less memory than workers.
    "PyG, no read-ahead, 32 threads": {"workers": 0, "threads": 32, "random_access": True},
}


class Files:
    """A shaped graph with wide features, as a store and as the arrays that PyG reads."""

    def __init__(self, args: argparse.Namespace) -> None:
        graph, home = shaped_graph(args.shape, args.data / args.shape), args.data / "beyond-memory"
        csc = Graphs(args.data, args.shape).csc()

        def write(folder: Path) -> None:
            shape, labels = replace(SHAPES[args.shape], width=WIDTH), np.load(graph / "y.npy")
            write_features(folder / "x.npy", shape, labels, np.random.default_rng(0))
            np.save(folder / "y.npy", labels)
            for name in ("offsets", "sources", "train"):
                np.save(folder / f"{name}.npy", np.load(csc / f"{name}.npy").astype(np.int32))

        self.arrays = once(home / f"{args.shape}-arrays", write)
        flags = [f"--edges={graph / 'edge_index.npy'}", f"--split=train={graph / 'train.npy'}"]
        flags += [f"--node-column={name}={self.arrays / name}.npy" for name in ("x", "y")]
        self.store = built_store(home / f"{args.shape}-store", args.hopfeed, flags)
        self.feature_bytes = (self.arrays / "x.npy").stat().st_size


def measure(args: argparse.Namespace, image: str) -> dict[str, Any]:
    files = Files(args)
    limit = args.memory_mb * 10**6 if args.memory_mb else files.feature_bytes // 4
    print(f"{files.feature_bytes / 1e9:.2f} GB of features under a cap of {limit / 1e9:.2f} GB")
    programs = [Path(sys.prefix), Path(sys.base_prefix), BENCHES.parent, args.peers, args.hopfeed]

    def cold(stack: ExitStack, folder: Path) -> list[str]:
        # A cached page is charged to whoever read it first, and would be free to the next reader.
        evict(folder.iterdir())
        return stack.enter_context(capped(image, limit, [*programs, folder]))

    def ours(paging: str) -> Figures:
        with ExitStack() as stack:
            within, flags = cold(stack, files.store), [f"--paging={paging}"]
            uri, _ = stack.enter_context(server(files.store, args.hopfeed, flags, within=within))
            trainer = stack.enter_context(contestant("hopfeed", uri, within=within))
            # PyG looks up no edge ids in its ready CSC either.
            setting = {"options": {"edge_ids": False}}
            return trainer.trial("from_disk", BATCH_SIZE, setting, batches=3, seconds=args.seconds)

    def pyg(setting: dict[str, Any]) -> Figures:
        with ExitStack() as stack:
            within = cold(stack, files.arrays)
            peer = stack.enter_context(contestant("pyg_memmap", files.arrays, args.peers, within))
            return peer.trial("from_disk", BATCH_SIZE, setting, batches=1, seconds=args.seconds)

    turns = {f"hopfeed, --paging {paging}": partial(ours, paging) for paging in args.paging}
    turns |= {name: partial(pyg, setting) for name, setting in PYG_SETTINGS.items()}
    return take_turns(turns, args.rounds)


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=absolute, required=True, help="a folder for 22 GB of files")
    parser.add_argument("--peers", type=absolute, required=True, help="holds the pyg prefix")
    parser.add_argument("--hopfeed", type=absolute, default=BINARY, help="the server's binary")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    parser.add_argument("--memory-mb", type=positive, help="by default a quarter of the features")
    parser.add_argument(
        "--paging", nargs="+", choices=["auto", "resident", "disk"], default=["auto"]
    )
    parser.add_argument("--seconds", type=positive, default=6, help="the least that a turn times")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        try:
            image = stack.enter_context(empty_image())
        except CannotRun as reason:
            print(f"skipped: memory cannot be capped here: {reason}")
            return
        results = measure(args, image)
    save(args, "beyond-memory", results)
    rows = [
        [
            name,
            number(each["ms"]),
            number(each["disk_mb"]),
            *(f"**{number(results[peer]['ms'] / each['ms'])}x**" for peer in PYG_SETTINGS),
        ]
        for name, each in results.items()
    ]
    header = ["loader", "ms a batch", "MB read a batch", "against PyG", "against the tuned PyG"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
