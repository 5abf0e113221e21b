"""Samples the shop graph with hopfeed and with NVIDIA's DiskGraph, each in a process of its own.

DiskGraph holds cloud addresses among its defaults, so it runs in a namespace without a network, and
only through its Python functions.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from processes import Script, load_into_page_cache, running, server
from shop import PARENTS, SECONDS, START, TABLES, num_rows
from turns import Figures, take_turns

PEER = "DiskGraph"

# Takes customers and their times in seconds. Returns a function that counts nodes and edges.
Sample = Callable[[list[int], list[int]], Callable[[], tuple[int, int]]]


class Workload(NamedTuple):
    """One turn: so many calls for the latest neighbours of timed customers, with their features."""

    calls: int
    batch_size: int
    callers: int = 1
    scale: float = 1.0


def diskgraph_config(folder: Path) -> str:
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
    return json.dumps({"dataset_name": "shop", "num_shards": 1, "tables": tables})


def timed_ingest(folder: str, out: str) -> Figures:
    """Python's start and the imports are not counted."""
    import diskgraph

    config = diskgraph_config(Path(folder))
    cpu, wall = time.process_time(), time.perf_counter()
    diskgraph.ingest(config, out, col_stats=False)
    return {"cpu_seconds": time.process_time() - cpu, "wall_seconds": time.perf_counter() - wall}


def diskgraph(fanout: list[int], place: str) -> Sample:
    import diskgraph

    latest = {"mode": "temporal_most_recent", "absent_key_policy": "uniform_fallback"}
    layers = [{"fanouts": {}, "default_fanout": latest | {"fanout": each}} for each in fanout]
    engine, plan = diskgraph.SamplerEngine(place), json.dumps({"layers": layers})

    def sample(customers: list[int], seconds: list[int]) -> Callable[[], tuple[int, int]]:
        seeds, times = {"customer": customers}, {"customer": seconds}
        parts = list(engine.sample(seeds, plan, True, times, None, diskgraph.TimeUnit.Seconds))

        def size() -> tuple[int, int]:
            stats = json.loads(parts[-1]["stats"])
            return stats["total_nodes"], stats["total_edges"]

        return size

    return sample


def hopfeed(fanout: list[int], place: str, format: Any) -> Sample:
    import hopfeed

    data = (hopfeed.connect if "://" in place else hopfeed.open)(place, format=format)
    latest: dict[str, Any] = {"time_attr": "time", "temporal_strategy": "last"}
    loader = hopfeed.NeighborLoader(data, fanout, ("customer", [0]), [START * 10**9], **latest)

    def sample(customers: list[int], seconds: list[int]) -> Callable[[], tuple[int, int]]:
        times = np.array(seconds, "datetime64[s]")
        batch = loader.sample(customers, time=times if len(times) > 1 else times[0])
        return lambda: (int(batch.num_nodes), int(batch.num_edges))

    return sample


def timed_turn(sample: Sample, number: int, workload: Workload) -> Figures:
    """A turn's number fixes its seeds, so all contestants have the same."""
    random, shape = np.random.default_rng(number), (workload.calls, workload.batch_size)
    customers = random.integers(num_rows("customer", workload.scale), size=shape).tolist()
    moments = (START + random.integers(SECONDS // 2, SECONDS, size=shape)).tolist()

    def call(seeds: list[int], times: list[int]) -> tuple[float, int, int]:
        started = time.perf_counter()
        size = sample(seeds, times)
        return time.perf_counter() - started, *size()

    with ThreadPoolExecutor(workload.callers) as pool:
        each: Callable[..., Iterator[Any]] = pool.map if workload.callers > 1 else map
        started = time.perf_counter()
        seconds, nodes, edges = zip(*each(call, customers, moments), strict=True)
        rate = workload.calls / (time.perf_counter() - started)
    times = {"ms": 1e3 * median(seconds), "p99_ms": 1e3 * float(np.quantile(seconds, 0.99))}
    return times | {"rate": rate, "nodes": float(np.mean(nodes)), "edges": float(np.mean(edges))}


@contextmanager
def _started(arguments: Sequence[str | Path], peers: Path | None = None) -> Iterator[Script]:
    """With `peers`, the process can import DiskGraph, and has no network."""
    within = ["unshare", "--net", "--map-root-user"] if peers else []
    path = {"PYTHONPATH": str(peers / "diskgraph")} if peers else {}
    with running([*within, sys.executable, __file__, *arguments], **path) as process:
        yield Script(process)


def diskgraph_ingest(folder: Path, out: Path, peers: Path) -> Figures:
    with _started(["ingest", folder, out], peers) as script:
        return script.receive()


@contextmanager
def contestants(
    store: Path, peer_store: Path, peers: Path, fanout: list[int], formats: Sequence[str]
) -> Iterator[dict[str, Script]]:
    """DiskGraph, and for each of the views' `formats` hopfeed in the process and over Flight."""
    with ExitStack() as stack:
        uri, _ = stack.enter_context(server(store))
        hops = json.dumps(fanout)
        scripts = {PEER: stack.enter_context(_started(["diskgraph", hops, peer_store], peers))}
        for format in formats:
            for name, place in (("`open`", str(store)), ("over Flight", uri)):
                script = stack.enter_context(_started(["hopfeed", hops, place, format]))
                scripts[f"{name}, {format}"] = script
        for each in (store, peer_store):
            load_into_page_cache(each)
        yield scripts


def race(scripts: Mapping[str, Script], workload: Workload, rounds: int) -> dict[str, Any]:
    """The results of `take_turns`, after a turn to warm up."""

    def warmed_up(script: Script) -> Callable[[], Figures]:
        script.ask([0, workload])
        numbers = count(1)
        return lambda: script.ask([next(numbers), workload])

    results = take_turns({name: warmed_up(script) for name, script in scripts.items()}, rounds)
    for turns in zip(*(each["rounds"] for each in results.values()), strict=True):
        if len({(turn["nodes"], turn["edges"]) for turn in turns}) > 1:
            raise RuntimeError("the contestants' subgraphs differ in size")
    return results


def main(role: str, *arguments: str) -> None:
    if role == "ingest":
        print(json.dumps(timed_ingest(*arguments)), flush=True)
        return
    makers: dict[str, Callable[..., Sample]] = {"diskgraph": diskgraph, "hopfeed": hopfeed}
    sample = makers[role](json.loads(arguments[0]), *arguments[1:])
    for number, workload in map(json.loads, sys.stdin):
        print(json.dumps(timed_turn(sample, number, Workload(*workload))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
