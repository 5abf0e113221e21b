"""Runs hopfeed beside PyG, DGL and GraphBolt on synthetic graphs. See `docs/benchmarks.md`.

A shared machine's speed drifts by the minute, so the contestants take turns in short rounds, and
every figure is a median over the rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from processes import (
    BINARY,
    POLL_SECONDS,
    Contestant,
    contestant,
    in_process,
    in_process_program,
    load_into_page_cache,
    loopback_certificate,
    memory_bytes,
    server,
    shaped_graph_flags,
    train_request,
)
from report import draw_chart, tables

PEERS = ("pyg", "dgl", "graphbolt")
CORES = len(os.sched_getaffinity(0))
# By batch size: batches to warm up with, and batches to time.
COUNTS = {1024: (6, 18), 32: (24, 144)}
TRAINERS = 4
FINALISTS = 4


def prepare(shape: str, folder: Path) -> Path:
    """The store is built anew, so that it is of today's format and in the page cache."""
    flags = ["--overwrite", *shaped_graph_flags(shape, folder)]
    subprocess.run([BINARY, "build", folder / "store", *flags], check=True, stdout=sys.stderr)
    return folder / "store"


def fastest_setting(peer: Contestant, batch_size: int) -> dict[str, int]:
    workers = sorted({1, max(CORES // 2, 1), CORES, CORES + 1})
    settings = [{"workers": 0, "threads": threads} for threads in sorted({1, CORES})]
    settings += [{"workers": count, "threads": 1} for count in workers]
    settings += [{"workers": count, "threads": CORES} for count in sorted({1, CORES})]
    warm_up, batches = COUNTS[batch_size]

    def trial(setting: dict[str, int]) -> float:
        return peer.ms(batch_size, setting, warm_up, batches * 2 // 3)

    # One slow moment of the host must not cost a peer its best setting, so these take turns.
    finalists = sorted(settings, key=trial)[:FINALISTS]
    turns = [list(map(trial, finalists)) for _ in range(3)]
    medians = list(map(median, zip(*turns, strict=True)))
    return finalists[medians.index(min(medians))]


def race(
    store: Path,
    contestants: dict[str, Contestant],
    with_tls: dict[str, str],
    batch_size: int,
    rounds: int,
) -> dict[str, Any]:
    settings = {name: fastest_setting(contestants[name], batch_size) for name in PEERS}
    counts, program, request = COUNTS[batch_size], in_process_program(), train_request(batch_size)
    ms = defaultdict(list)
    for _ in range(rounds):
        for name in PEERS:
            ms[name].append(contestants[name].ms(batch_size, settings[name], *counts))
        ms["pyg_sampler"].append(contestants["pyg"].ms(batch_size, {"sample_only": True}, *counts))
        load_into_page_cache(store)
        for name in ("open", "hopfeed"):
            ms[name].append(contestants[name].ms(batch_size, {}, *counts))
        ms["tls"].append(contestants["hopfeed"].ms(batch_size, with_tls, *counts))
        one, two = (in_process(program, store, threads, counts[1], request) for threads in (1, 2))
        ms["hopfeed_sampler"].append(one["sample_ms"])
        ms["one_thread"].append(one["sample_and_gather_ms"])
        ms["two_threads"].append(two["sample_and_gather_ms"])
    medians = {name: median(each) for name, each in ms.items()}
    return {"settings": settings, "ms": medians, "rounds": ms}


def seconds_to_first_batch(store: Path, trainer: Contestant) -> float:
    started = time.perf_counter()
    with server(store) as (uri, _):
        trainer.ms(1024, {"uri": uri}, 0, 1)
        return time.perf_counter() - started


def footprint(store: Path, peers: Path) -> dict[str, float]:
    with ExitStack() as stack:
        uri, pid = stack.enter_context(server(store))
        trainers = [stack.enter_context(contestant("hopfeed", uri, peers)) for _ in range(TRAINERS)]
        for trainer in trainers:
            trainer.send(1024, {}, 0, 40)
        heap = 0.0
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(trainer.receive) for trainer in trainers]
            while not all(answer.done() for answer in answers):
                heap = max(heap, memory_bytes(pid, "RssAnon") / 1e6)
                time.sleep(POLL_SECONDS)
        return {
            "server_heap_mb": heap,
            "trainer_mb": max(answer.result()["peak_mb_above_imports"] for answer in answers),
            "start_seconds": median(seconds_to_first_batch(store, trainers[0]) for _ in range(5)),
        }


def measure(shape: str, data: Path, peers: Path, rounds: int) -> dict[str, Any]:
    store = prepare(shape, data / shape)
    result: dict[str, Any] = {"footprint": footprint(store, peers), "races": {}}
    with ExitStack() as stack:
        uri, _ = stack.enter_context(server(store))
        certificate, flags = stack.enter_context(loopback_certificate())
        tls_uri, _ = stack.enter_context(server(store, flags=flags))
        with_tls = {"uri": tls_uri, "tls_ca": certificate}
        places = {"hopfeed": uri, "open": str(store)} | dict.fromkeys(PEERS, str(data / shape))
        contestants = {
            name: stack.enter_context(contestant(name if name in PEERS else "hopfeed", at, peers))
            for name, at in places.items()
        }
        pyg = contestants["pyg"]
        pyg.send(1024, {"workers": 0, "threads": CORES}, 0, 1)
        first = pyg.receive()
        result["footprint"]["pyg_start_seconds"] = pyg.setup_seconds + first["ms"] / 1e3
        result["footprint"]["pyg_mb"] = first["peak_mb_above_imports"]
        for batch_size in COUNTS:
            print(f"{shape}-shaped graph, batch {batch_size}", file=sys.stderr)
            result["races"][str(batch_size)] = race(
                store, contestants, with_tls, batch_size, rounds
            )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graphs (5 GB)")
    parser.add_argument("--peers", type=Path, required=True, help="holds the pyg and dgl prefixes")
    parser.add_argument("--chart", type=Path, required=True, help="the SVG file to draw")
    parser.add_argument("--shapes", nargs="+", default=["products", "arxiv"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    in_process_program()
    results = {shape: measure(shape, args.data, args.peers, args.rounds) for shape in args.shapes}
    (args.data / "results.json").write_text(json.dumps(results, indent=1))
    print(tables(results))
    draw_chart(args.shapes[0], results[args.shapes[0]]["races"]["1024"]["ms"], CORES, args.chart)


if __name__ == "__main__":
    main()
