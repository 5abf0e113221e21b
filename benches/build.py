"""Measures `hopfeed build` on synthetic graphs. See `docs/benchmarks.md`.

`small`, `narrow` and `large` build transaction graphs under one memory budget, then serve each
store and check it against the generator. `products` takes turns with PyG on the same files.
Inputs are generated once and kept; stores are deleted.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.flight as flight
from make_transactions import (
    EDGE_PERCENT,
    LABELLED,
    NODE_PERCENT,
    SPLITS,
    Transactions,
    spec,
    write,
)
from numpy.testing import assert_array_equal
from numpy.typing import NDArray
from processes import contestant, measured_build, server, shaped_graph_flags

RUNS = ("small", "narrow", "large", "products")
SMALL = Transactions(nodes=10_000_000, edges=100_000_000, features=80)
# The small graph with the features of the large, so that only the size differs.
NARROW = Transactions(nodes=10_000_000, edges=100_000_000, features=4)
LARGE = Transactions(nodes=100_000_000, edges=1_000_000_000, features=4)
MEMORY_GB = 2
# The third hop follows the merchants' in-edges, among them the hub's.
FANOUT = [10, 10, 5]
BATCH_SIZE = 1024
BATCHES = 20

Figures = dict[str, float]
Batch = dict[str, NDArray[Any]]


@contextmanager
def temporary_store(data: Path) -> Iterator[Path]:
    with TemporaryDirectory(prefix="store-", dir=data) as folder:
        yield Path(folder, "store")


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def act(client: Any, action: str, **body: Any) -> Any:
    [result] = client.do_action(flight.Action(action, json.dumps(body).encode()))
    return json.loads(result.body.to_pybytes())


def sample(client: Any, index: int) -> Any:
    seeds = {"node_type": LABELLED, "split": "train_mask", "batch_size": BATCH_SIZE}
    request = {"seeds": seeds | {"shuffle": True}, "fanout": FANOUT, "batch_index": index}
    return client.do_get(flight.Ticket(json.dumps({"sample": request}))).read_all()


def tensors(table: Any) -> Batch:
    shapes = {field.name: json.loads(field.metadata[b"shape"]) for field in table.schema}
    return {
        name: table[name].combine_chunks().flatten().to_numpy().reshape(shape)
        for name, shape in shapes.items()
    }


def check_counts(graph: Transactions, client: Any) -> None:
    info = act(client, "describe")
    counts = {each["name"]: int(each["num_nodes"]) for each in info["node_types"]}
    counts |= {each["name"]: int(each["num_edges"]) for each in info["edge_types"]}
    assert counts == {name: graph.count(name) for name in NODE_PERCENT | EDGE_PERCENT}, counts


def check_edges(graph: Transactions, batch: Batch) -> None:
    for name in EDGE_PERCENT:
        e_id = batch[f"{name}/e_id"].astype(np.uint64)
        assert len(np.unique(e_id)) == len(e_id) > 0, f"{name}: no edges, or one twice"
        node_types, sampled = name.split("/")[::2], batch[f"{name}/edge_index"]
        for node_type, end, rows in zip(node_types, sampled, graph.ends(name, e_id), strict=True):
            assert_array_equal(batch[f"{node_type}/n_id"][end], rows, name)


def check_nodes(graph: Transactions, batch: Batch, client: Any) -> None:
    for name in NODE_PERCENT:
        rows = batch[f"{name}/n_id"].astype(np.uint64)
        assert_array_equal(batch[f"{name}/x"], graph.x(name, rows), f"{name}/x")
        numbers, ids = rows.tolist(), list(map(str, graph.ids(name, rows).tolist()))
        found = act(client, "original_ids", node_type=name, numbers=numbers)["original_ids"]
        assert found == ids, f"{name}: wrong original ids"
        found = act(client, "lookup", node_type=name, original_ids=ids)["numbers"]
        assert list(map(int, found)) == numbers, f"{name}: wrong numbers"

    rows = batch[f"{LABELLED}/n_id"].astype(np.uint64)
    assert_array_equal(batch[f"{LABELLED}/y"], graph.labels(rows), "labels")
    splits = np.array(SPLITS)[graph.splits(rows)]
    assert_array_equal(splits[:BATCH_SIZE], "train", "seeds")
    for split in set(SPLITS):
        assert_array_equal(batch[f"{LABELLED}/{split}_mask"], splits == split, split)


def sample_and_check(graph: Transactions, store: Path) -> Figures:
    ms, edges = [], []
    with server(store) as (uri, _), flight.connect(uri) as client:
        check_counts(graph, client)
        for index in range(BATCHES):
            started = time.perf_counter()
            table = sample(client, index)
            ms.append(1e3 * (time.perf_counter() - started))
            batch = tensors(table)
            check_edges(graph, batch)
            check_nodes(graph, batch, client)
            edges.append(sum(len(batch[f"{name}/e_id"]) for name in EDGE_PERCENT))
    return {"first_batch_ms": ms[0], "batch_ms": median(ms[1:]), "batch_edges": median(edges)}


def measure_transactions(graph: Transactions, folder: Path) -> Figures:
    spec_path = folder / "graph.toml"
    if not spec_path.exists() or spec_path.read_text() != spec(graph):
        print(f"writing {graph}", file=sys.stderr)
        write(graph, folder)
    with temporary_store(folder.parent) as store:
        figures = measured_build(store, [f"--spec={spec_path}", f"--memory={MEMORY_GB}GB"])
        figures |= {"input_bytes": folder_bytes(folder), "store_bytes": folder_bytes(store)}
        figures["cpu_ns_per_edge"] = 1e9 * figures["cpu_seconds"] / graph.edges
        # Now, so that a failed check does not cost the figures of a long build.
        print_build(graph, figures)
        figures |= sample_and_check(graph, store)
    print(
        "  served and checked: {batch_ms:.1f} ms a batch of {batch_edges:,.0f} edges, "
        "{first_batch_ms:.0f} ms for the first".format(**figures)
    )
    return figures


def print_build(graph: Transactions, figures: Figures) -> None:
    gb = {name.removesuffix("_bytes"): value / 1e9 for name, value in figures.items()}
    lines = [
        f"{graph.nodes:,} nodes, {graph.edges:,} edges, {graph.features} features",
        "{wall_seconds:.1f} s; CPU {cpu_seconds:.1f} s, of which system {system_seconds:.1f} s; "
        "{cpu_ns_per_edge:.0f} CPU ns an edge".format(**figures),
        f"peak heap {gb['peak_heap']:.2f} GB, {gb['peak_heap'] / MEMORY_GB:.2f}x the budget; "
        f"peak RSS {gb['peak_rss']:.2f} GB",
        "input {input:.1f} GB, store {store:.1f} GB, peak disk {peak_disk:.1f} GB".format(**gb),
    ]
    print("\n  ".join(lines), flush=True)


def measure_products(folder: Path, peers: Path, rounds: int) -> dict[str, list[float]]:
    flags = shaped_graph_flags("products", folder)
    seconds: dict[str, list[float]] = {"hopfeed": [], "pyg": []}
    for _ in range(1 + rounds):
        with temporary_store(folder.parent) as store:
            seconds["hopfeed"].append(measured_build(store, flags)["wall_seconds"])
        with contestant("pyg", folder, peers) as pyg:
            seconds["pyg"].append(pyg.setup_seconds)
    # The first round brings the files into the page cache, at the cost of whoever goes first.
    seconds = {name: each[1:] for name, each in seconds.items()}
    ours, theirs = map(median, seconds.values())
    print(f"products-shaped files, medians of {rounds} rounds")
    print(f"  hopfeed build {ours:.1f} s, PyG's loader {theirs:.1f} s: {ours / theirs:.2f}x")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for inputs and stores")
    parser.add_argument("--peers", type=Path, required=True, help="holds the pyg prefix")
    parser.add_argument("--only", default=",".join(RUNS), help="default: %(default)s")
    parser.add_argument("--large-edges", type=int, default=LARGE.edges, help="for a small disk")
    parser.add_argument("--rounds", type=int, default=5, help="of products")
    args = parser.parse_args()
    runs = args.only.split(",")
    if unknown := set(runs) - set(RUNS):
        parser.error(f"--only takes {', '.join(RUNS)}, not {', '.join(unknown)}")

    large = Transactions(LARGE.nodes, args.large_edges, LARGE.features)
    graphs = {"small": SMALL, "narrow": NARROW, "large": large}
    results: dict[str, Any] = {}
    for run in runs:
        if run in graphs:
            results[run] = measure_transactions(graphs[run], args.data / run)
        else:
            results[run] = measure_products(args.data / run, args.peers, args.rounds)
        (args.data / f"build-{run}.json").write_text(json.dumps(results[run], indent=1))
    for run in ("small", "narrow"):
        if {run, "large"} <= results.keys():
            ratio = results["large"]["cpu_ns_per_edge"] / results[run]["cpu_ns_per_edge"]
            print(f"CPU time an edge, large against {run}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
