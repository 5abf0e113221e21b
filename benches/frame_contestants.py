"""A trainer's process that takes batches of frames from RelBench's graph, or from hopfeed."""

import gc
import json
import os
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hopfeed
import numpy as np
import pandas as pd
import torch
import torch_frame
from processes import memory_bytes
from relbench.base import Database, Table
from relbench.modeling.graph import make_pkey_fkey_graph
from shop import FRAMES_SPEC, SECONDS, START
from torch_geometric.loader import NeighborLoader
from turns import Figures

BATCH_SIZE, WARM_UP = 512, 10
OPTIONS = {"num_neighbors": [128, 64], "time_attr": "time", "temporal_strategy": "last"}


def relbench_graph(place: str) -> Any:
    tables, stypes = {}, {}
    for name, spec in tomllib.loads(Path(place, FRAMES_SPEC).read_text())["nodes"].items():
        rows = pd.read_parquet(Path(place, spec["file"]))
        if "time" in spec:
            # RelBench takes any timestamps for nanoseconds.
            rows["time"] = rows["time"].astype("datetime64[ns]")
        tables[name] = Table(rows, spec.get("foreign_keys", {}), spec["id"], spec.get("time"))
        stypes[name] = {column: torch_frame.stype(of) for column, of in spec["stypes"].items()}
    return make_pkey_fkey_graph(Database(tables), stypes)[0]


def turn(make_loader: Callable[..., Any], data: Any, batches: int, workers: int) -> Figures:
    """Every turn has the same seeds. The loader's first batches are not timed."""
    # PyG's last loader is in a cycle, and holds a copy of the edges.
    gc.collect()
    random, count = np.random.default_rng(0), (WARM_UP + batches) * BATCH_SIZE
    seeds = torch.from_numpy(random.integers(data["customer"].num_nodes, size=count))
    times = torch.from_numpy(START + random.integers(SECONDS // 2, SECONDS, size=count))
    loader = make_loader(
        data,
        input_nodes=("customer", seeds),
        input_time=times,
        batch_size=BATCH_SIZE,
        **OPTIONS,
        **({"num_workers": workers} if workers else {}),
    )
    nodes = edges = heap = 0
    for index, batch in enumerate(loader, 1):
        if index == WARM_UP:
            nodes, edges, started = 0, 0, time.perf_counter()
        else:
            nodes += sum(store.tf.num_rows for store in batch.node_stores)
            edges += sum(store.edge_index.shape[1] for store in batch.edge_stores)
        if index % WARM_UP == 0:
            heap = max(heap, memory_bytes(os.getpid(), "RssAnon"))
    rate = batches / (time.perf_counter() - started)
    return {"rate": rate, "nodes": nodes / batches, "edges": edges / batches, "mb": heap / 1e6}


def main(role: str, place: str) -> None:
    imported, started = memory_bytes(os.getpid(), "RssAnon"), time.perf_counter()
    if role == "relbench":
        make_loader, data = NeighborLoader, relbench_graph(place)
    else:
        make_loader = hopfeed.NeighborLoader
        data = hopfeed.connect(place) if "://" in place else hopfeed.open(place)
    setup = {"setup_seconds": time.perf_counter() - started}
    print(json.dumps(setup), flush=True)
    for batches, workers in map(json.loads, sys.stdin):
        figures = turn(make_loader, data, batches, workers) | setup | {"workers": workers}
        print(json.dumps(figures | {"mb": figures["mb"] - imported / 1e6}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
