"""Times one batch for one new seed, beside NVIDIA's DiskGraph. See `docs/benchmarks.md`.

The shop graph is synthetic: customers, merchants and timed transactions with two foreign keys.
DiskGraph holds cloud addresses among its defaults, so it runs in a namespace without a network.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from options import built_store
from processes import BINARY, Script, load_into_page_cache, running, server
from report import table
from turns import take_turns

# By table, its rows and its features.
TABLES = {"customer": (200_000, 8), "merchant": (20_000, 8), "txn": (5_000_000, 16)}
PARENTS = ("customer", "merchant")
START, SECONDS = 1_700_000_000, 365 * 86_400
FANOUT = [15, 10]
CALLS = 1000

# Takes a customer and a time in seconds, and returns a function that counts the subgraph's nodes.
Sample = Callable[[int, int], Callable[[], int]]


def write_shop(folder: Path) -> None:
    random, spec = np.random.default_rng(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for name, (rows, width) in TABLES.items():
        x = pa.FixedSizeListArray.from_arrays(random.random(rows * width, np.float32), width)
        columns = {"id": np.arange(rows), "x": x.cast(pa.list_(pa.float32()))}
        spec.append(f'[nodes.{name}]\nfile = "{name}.parquet"\nid = "id"\ncolumns.x = "x"')
        if name == "txn":
            columns["customer"] = random.integers(TABLES["customer"][0], size=rows)
            columns["merchant"] = (random.random(rows) ** 3 * TABLES["merchant"][0]).astype(int)
            times = START + np.sort(random.integers(SECONDS, size=rows))
            columns["time"] = (times * 1000).astype("datetime64[ms]")
            spec.append('time = "time"')
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    for parent in PARENTS:
        spec.append(f'[edges."txn/of/{parent}"]\nfile = "txn.parquet"\nreverse = true')
        spec.append(f'source = "id"\ntarget = "{parent}"')
    (folder / "graph.toml").write_text("\n".join(spec))


def diskgraph(place: str) -> Sample:
    import diskgraph

    folder, out = Path(place), Path(place, "diskgraph")
    tables: list[dict[str, Any]] = [
        {
            "name": name,
            "source": {"type": "parquet", "paths": [str(folder / f"{name}.parquet")]},
            "columns": [
                {"name": "id", "ingested_dtype": "int64"},
                {"name": "x", "ingested_dtype": "float32_array"},
            ],
            "primary_key": "id",
        }
        for name in TABLES
    ]
    by_time = {"time": {"table": "txn", "column": "time", "bitwidth": 32, "unit": "s"}}
    tables[-1]["columns"] += [{"name": parent, "ingested_dtype": "int64"} for parent in PARENTS]
    tables[-1]["columns"].append({"name": "time", "ingested_dtype": "timestamp"})
    tables[-1]["create_time"] = "time"
    tables[-1]["fkeys"] = [
        {"src_column": parent, "dst_table": parent, "forward": {}, "reverse": by_time}
        for parent in PARENTS
    ]
    if not out.exists():
        config = {"dataset_name": "shop", "num_shards": 1, "tables": tables}
        diskgraph.ingest(json.dumps(config), str(out), col_stats=False)
    latest = {"mode": "temporal_most_recent", "absent_key_policy": "uniform_fallback"}
    layers = [{"fanouts": {}, "default_fanout": latest | {"fanout": each}} for each in FANOUT]
    engine, plan = diskgraph.SamplerEngine(str(out)), json.dumps({"layers": layers})

    def sample(customer: int, seconds: int) -> Callable[[], int]:
        seeds, times = {"customer": [customer]}, {"customer": [seconds]}
        parts = list(engine.sample(seeds, plan, True, times, None, diskgraph.TimeUnit.Seconds))
        return lambda: int(json.loads(parts[-1]["stats"])["total_nodes"])

    return sample


def hopfeed(place: str, format: Any) -> Sample:
    import hopfeed

    data = (hopfeed.connect if "://" in place else hopfeed.open)(place, format=format)
    latest: dict[str, Any] = {"time_attr": "time", "temporal_strategy": "last"}
    loader = hopfeed.NeighborLoader(data, FANOUT, ("customer", [0]), [START * 10**9], **latest)

    def sample(customer: int, seconds: int) -> Callable[[], int]:
        batch = loader.sample([customer], time=np.datetime64(seconds, "s"))
        return lambda: int(batch.num_nodes)

    return sample


def answer_turns(sample: Sample) -> None:
    """A turn's number fixes its seeds, so all contestants have the same."""
    for line in sys.stdin:
        random, seconds, nodes = np.random.default_rng(json.loads(line)), [], 0
        customers = random.integers(TABLES["customer"][0], size=CALLS).tolist()
        moments = (START + random.integers(SECONDS // 2, SECONDS, size=CALLS)).tolist()
        for customer, moment in zip(customers, moments, strict=True):
            started = time.perf_counter()
            count = sample(customer, moment)
            seconds.append(time.perf_counter() - started)
            nodes += count()
        slow = float(np.quantile(seconds, 0.99))
        figures = {"ms": 1e3 * median(seconds), "p99_ms": 1e3 * slow, "nodes": nodes / CALLS}
        print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graph (2 GB)")
    parser.add_argument("--peers", type=Path, required=True, help="holds the diskgraph folder")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    folder = (args.data / "shop").absolute()
    if not (folder / "graph.toml").exists():
        write_shop(folder)
    store = built_store(folder / "store", BINARY, [f"--spec={folder / 'graph.toml'}"])
    with ExitStack() as stack:
        uri, _ = stack.enter_context(server(store))
        own: list[str | Path] = [sys.executable, __file__, "contestant"]
        commands = {"DiskGraph": ["unshare", "--net", "--map-root-user", *own, "diskgraph", folder]}
        for format in ("numpy", "pyg"):
            commands[f"`open`, {format}"] = [*own, "hopfeed", store, format]
            commands[f"over Flight, {format}"] = [*own, "hopfeed", uri, format]
        turns = {}
        for name, command in commands.items():
            path = {"PYTHONPATH": str(args.peers / "diskgraph")} if name == "DiskGraph" else {}
            script = Script(stack.enter_context(running(command, **path)))
            script.ask(0)
            numbers = iter(range(1, args.rounds + 1))
            turns[name] = partial(lambda script, each: script.ask(next(each)), script, numbers)
        for each in (store, folder / "diskgraph"):
            load_into_page_cache(each)
        results = take_turns(turns, args.rounds)
    if len({each["nodes"] for each in results.values()}) > 1:
        raise RuntimeError("the contestants' subgraphs differ in size")
    peer = results["DiskGraph"]["ms"]
    rows = [
        [name, f"{each['ms']:.3f}", f"{each['p99_ms']:.3f}", f"**{peer / each['ms']:.2f}x**"]
        for name, each in results.items()
    ]
    print(table(["one new seed", "median ms", "99th percentile", "against DiskGraph"], rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["contestant"]:
        makers: dict[str, Callable[..., Sample]] = {"diskgraph": diskgraph, "hopfeed": hopfeed}
        answer_turns(makers[sys.argv[2]](*sys.argv[3:]))
    else:
        main()
