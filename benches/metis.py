"""`metis.py CSR_FOLDER PARTS OUT_FOLDER` saves METIS's parts, and the seconds that it took."""

import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np


def main(graph: str, parts: str, out: str) -> None:
    pymetis = import_module("pymetis")
    # In METIS's own integers, so that it copies nothing.
    offsets, targets, weights = (
        np.load(Path(graph, f"{name}.npy")).astype(pymetis.zero_copy_dtype(), copy=False)
        for name in ("offsets", "targets", "weights")
    )
    adjacency, started = pymetis.CSRAdjacency(offsets, targets), time.perf_counter()
    # PyG's ClusterData cuts k ways too, where pymetis would bisect for a few parts.
    _, found = pymetis.part_graph(int(parts), adjacency, eweights=weights, recursive=False)
    Path(out, "seconds").write_text(str(time.perf_counter() - started))
    np.save(Path(out, "parts.npy"), np.asarray(found, np.int32))


if __name__ == "__main__":
    main(*sys.argv[1:])
