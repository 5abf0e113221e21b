"""Times appends, and requests with new rows, on the shop graph with a hub.

A ratio is of two medians, whose turns alternate. See `docs/benchmarks.md`.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import hopfeed
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from append_callers import (
    BATCH_SIZE,
    LATEST,
    NEW,
    STOCK_NEW,
    STOCK_STORED,
    STORED,
    Payments,
    answer_calls,
    pull_batches,
    started,
    txn_loader,
)
from meters import cpu_seconds, settled_usage
from options import positive
from processes import BINARY, Script, evict, load_into_page_cache, require_release_core, server
from report import number, table
from shop import TABLES, Arrivals, build_flags, num_rows, shop
from turns import Figures, take_turns

APPENDED_ROWS = 10_000
APPENDS = 24
# The share of the rows in each append, and whether an update of as many follows them.
CHANGES = ((0.001, False), (0.01, False), (0.01, True))
SAMPLING: dict[str, dict[str, Any]] = {
    "no time": {},
    "time, uniform": {"time_attr": "time"},
    "time, latest": LATEST,
}
TRAINERS, PAUSE_MS, CALLERS_A_CORE = 2, 2.0, 2

Rows = list[list[str]]


def timed_command(*arguments: str | Path) -> Figures:
    begun = time.perf_counter()
    quiet = os.environ | {"HOPFEED_LOG": "warn"}
    subprocess.run([BINARY, *arguments], check=True, stdout=subprocess.DEVNULL, env=quiet)
    return {"ms": 1e3 * (time.perf_counter() - begun)}


def require_same_batch(ours: Any, theirs: Any, fault: str) -> None:
    names = ["n_id", "x", "time", "edge_index", "e_id"]
    for key, name in product([*ours.node_types, *ours.edge_types], names):
        if name in ours[key] and not np.array_equal(ours[key][name], theirs[key][name]):
            raise RuntimeError(f"{fault}: {name} of {key} differs")


class Store:
    """A store of the shop, with the rows that arrive for it."""

    def __init__(self, path: Path, tables: Path, scale: float) -> None:
        self.path, self.tables, self.scale = path, tables, scale
        self.arrivals = Arrivals(scale)

    def share(self, share: float) -> int:
        return max(1, round(share * num_rows("txn", self.scale)))

    def written(self, tables: dict[str, pa.Table]) -> list[str]:
        """The flags that append these tables, from files beside the store."""
        for name, rows in tables.items():
            pq.write_table(rows, self.path.with_name(f"{name}_new.parquet"))
        return [f"--table={name}={self.path.with_name(name)}_new.parquet" for name in tables]

    def append(self, rows: int) -> Figures:
        return timed_command("append", self.path, *self.written(self.arrivals.take(rows)))

    def update(self, rows: int) -> None:
        """Gives random transactions their own rows again."""
        stored = pq.read_table(self.tables / "txn.parquet")
        chosen = stored.take(np.random.default_rng(7).choice(len(stored), rows, replace=False))
        timed_command("append", self.path, "--update", *self.written({"txn": chosen}))

    def check_counts(self) -> None:
        with hopfeed.open(self.path, format="numpy") as data:
            if (counts := {name: data[name].num_nodes for name in TABLES}) != self.arrivals.counts:
                raise RuntimeError(f"the store has {counts}, and not {self.arrivals.counts}")


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self._scratch = args, scratch

    @contextmanager
    def store(self, factor: float = 1.0) -> Iterator[Store]:
        """A copy of a new build, in a folder of its own."""
        scale = self.args.scale * factor
        tables, built = shop(self.args.data, scale, has_hub=True), self._scratch / f"{scale:g}"
        if not built.exists():
            timed_command("build", built, *build_flags(tables))
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            yield Store(copied(built, Path(folder, "store")), tables, scale)

    def race(self, turns: Mapping[str, Callable[[], Figures]]) -> list[Any]:
        """The medians of each, after a turn to warm up."""
        for turn in turns.values():
            turn()
        return list(take_turns(turns, self.args.rounds).values())


def cache_afresh(store: Path) -> None:
    """A copy leaves small pages in the cache, and hopfeed's own writes leave huge ones."""
    # A timed append would otherwise wait while the copy goes to disk.
    os.sync()
    evict(store.iterdir())
    load_into_page_cache(store)


def copied(store: Path, copy: Path) -> Path:
    shutil.copytree(store, copy)
    cache_afresh(copy)
    return copy


def compared(label: str, ours: float, other: float, is_speed_up: bool = False) -> list[str]:
    ratio = f"{number(other / ours)}x faster" if is_speed_up else f"{ours / other:.2f}x"
    return [label, number(ours), number(other), f"**{ratio}**"]


def against_build(bench: Bench) -> Rows:
    """The build reads the shop's tables and the first append's."""
    with bench.store() as store, tempfile.TemporaryDirectory(dir=store.path.parent) as name:
        folder, rows = Path(name), store.share(0.01)
        store.append(rows)
        for each in store.path.parent.glob("*.parquet"):
            shutil.copy(each, folder)
        for each in store.tables.glob("*.parquet"):
            (folder / each.name).symlink_to(each)
        spec = (store.tables / "graph.toml").read_text()
        (folder / "graph.toml").write_text(spec.replace(".parquet", "*.parquet"))

        def build() -> Figures:
            shutil.rmtree(folder / "store", ignore_errors=True)
            figures = timed_command("build", folder / "store", *build_flags(folder))
            # The next append is not to wait for what the build has left to the disk.
            os.sync()
            return figures

        appended, built = bench.race({"append": partial(store.append, rows), "build": build})
        store.check_counts()
        with (
            hopfeed.open(store.path, format="numpy", version=2) as ours,
            hopfeed.open(folder / "store", format="numpy") as theirs,
        ):
            seeds = np.arange(theirs["txn"].num_nodes)[-rows:][:BATCH_SIZE]
            first, second = (txn_loader(data, **LATEST).sample(seeds) for data in (ours, theirs))
            require_same_batch(first, second, "an append differs from a build")
    return [compared("appending 1%, against building anew", appended["ms"], built["ms"], True)]


def against_small_store(bench: Bench) -> Rows:
    with bench.store() as large, bench.store(0.1) as small:
        stores = {"large store": large, "small store": small}
        ours, other = bench.race({n: partial(s.append, APPENDED_ROWS) for n, s in stores.items()})
        for store in stores.values():
            store.check_counts()
    label = f"appending {APPENDED_ROWS:,} rows, against a store of a tenth the size"
    return [compared(label, ours["ms"], other["ms"])]


def timed_batches(loader: hopfeed.NeighborLoader, seeds: Any) -> Figures:
    seconds = []
    for each in seeds:
        begun = time.perf_counter()
        loader.sample(each)
        seconds.append(time.perf_counter() - begun)
    return {"ms": 1e3 * median(seconds)}


def against_compaction(bench: Bench, share: float, has_update: bool) -> Rows:
    """The engine is in this process, so that no transport hides a difference."""
    with bench.store() as store, ExitStack() as stack:
        for _ in range(APPENDS):
            store.append(store.share(share))
        if has_update:
            store.update(store.share(share))
        store.check_counts()
        compacted = shutil.copytree(store.path, store.path.with_name("compacted"))
        timed_command("compact", compacted, "--keep=1")
        paths = {"appended": store.path, "compacted": compacted}
        for path in paths.values():
            cache_afresh(path)
        views = [stack.enter_context(hopfeed.open(each, format="numpy")) for each in paths.values()]
        firsts = {"all rows": 0, "the appended rows": num_rows("txn", store.scale)}
        rows, shape = [], (bench.args.batches, BATCH_SIZE)
        for (mode, options), (among, first) in product(SAMPLING.items(), firsts.items()):
            for path in paths.values():
                load_into_page_cache(path)
            seeds = np.random.default_rng(5).integers(first, store.arrivals.counts["txn"], shape)
            loaders = [txn_loader(data, **options) for data in views]
            before, after = (loader.sample(seeds[0]) for loader in loaders)
            require_same_batch(before, after, "compaction has changed a batch")
            turns = (partial(timed_batches, loader, seeds) for loader in loaders)
            ours, other = bench.race(dict(zip(paths, turns, strict=True)))
            changes = f"{APPENDS} appends{' and an update' * has_update} of {100 * share:g}%"
            label = f"a batch after {changes}, against compacted"
            rows.append(compared(f"{label}: {mode}, seeds from {among}", ours["ms"], other["ms"]))
    return rows


def after_appends(bench: Bench) -> Rows:
    return [row for changes in CHANGES for row in against_compaction(bench, *changes)]


def calls(caller: Script, kind: str, count: int, pause_ms: float = 0.0) -> Figures:
    caller.ask(["prepare", kind, count])
    return caller.ask(["run", pause_ms])


def check_against_append(store: Store, uri: str) -> None:
    [row] = Payments(store.tables).new(1)
    with hopfeed.connect(uri, format="numpy") as data:
        live = txn_loader(data, **LATEST).sample(new={"txn": row})
        timed_command("append", store.path, *store.written({"txn": row}))
        stored = txn_loader(data.refresh(), **LATEST).sample(ids=row["id"].to_pylist())
    require_same_batch(live, stored, "a new row's subgraph differs from that after its append")


def one_payment(bench: Bench) -> Rows:
    with (
        bench.store() as store,
        server(store.path) as (uri, _),
        started(answer_calls, uri, store.tables) as caller,
    ):
        kinds = (NEW, STORED, STOCK_NEW, STOCK_STORED)
        turns = {kind: partial(calls, caller, kind, bench.args.calls) for kind in kinds}
        new, stored, stock_new, stock_stored = bench.race(turns)
        if abs(new["nodes"] / stored["nodes"] - 1) > 0.02:
            raise RuntimeError("the subgraphs of new and stored payments differ in size")
        check_against_append(store, uri)
    label = "one new payment over Flight, against one stored seed"
    return [
        compared(label, new["ms"], stored["ms"]),
        compared("the same, both from stock pyarrow", stock_new["ms"], stock_stored["ms"]),
    ]


def beside_trainers(bench: Bench) -> Rows:
    with bench.store() as store, server(store.path) as (uri, pid), ExitStack() as stack:
        caller = stack.enter_context(started(answer_calls, uri, store.tables))
        trainers = [stack.enter_context(started(pull_batches, uri)) for _ in range(TRAINERS)]
        paced = partial(calls, caller, NEW, bench.args.calls, PAUSE_MS)

        def busy() -> Figures:
            for trainer in trainers:
                trainer.ask("start")
            figures = paced()
            rates = [trainer.ask("stop")["rate"] for trainer in trainers]
            if not all(rates):
                raise RuntimeError("a trainer got no batch")
            return figures | {"batches_a_second": sum(rates)}

        def idle() -> Figures:
            settled_usage(pid)
            return paced()

        ours, other = bench.race({"beside trainers": busy, "idle": idle})
    rate = f"{ours['batches_a_second']:.0f} batches a second"
    label = f"its 99th percentile beside {TRAINERS} trainers ({rate}), against an idle server"
    return [
        compared(label, ours["p99_ms"], other["p99_ms"]),
        compared("its median in the same turns", ours["ms"], other["ms"]),
    ]


def request_rate(bench: Bench) -> Rows:
    cores = len(os.sched_getaffinity(0))
    with bench.store() as store, server(store.path) as (uri, pid), ExitStack() as stack:
        start = partial(started, answer_calls, uri, store.tables)
        callers = [stack.enter_context(start()) for _ in range(CALLERS_A_CORE * cores)]

        def turn(kind: str) -> Figures:
            for caller in callers:
                caller.ask(["prepare", kind, bench.args.calls])
            cpu_before, begun = cpu_seconds(psutil.Process(pid)), time.perf_counter()
            for caller in callers:
                caller.tell(["run", 0.0])
            for caller in callers:
                caller.receive()
            seconds, requests = time.perf_counter() - begun, len(callers) * bench.args.calls
            cpu = cpu_seconds(psutil.Process(pid)) - cpu_before
            return {"by_cpu": requests / cpu, "sustained": requests / seconds / cores}

        new, stored = bench.race({kind: partial(turn, kind) for kind in (NEW, STORED)})
    labels = {
        "by_cpu": "by the server's CPU time",
        "sustained": f"sustained, with {len(callers)} callers on the same {cores} cores",
    }
    return [
        compared(f"new payments a second and core, against stored: {label}", new[of], stored[of])
        for of, label in labels.items()
    ]


def first_batch(bench: Bench) -> Rows:
    with (
        bench.store() as store,
        server(store.path) as (uri, _),
        hopfeed.connect(uri, format="numpy") as data,
    ):

        def turn() -> Figures:
            tables = store.arrivals.take(APPENDED_ROWS)
            flags, newest = store.written(tables), tables["txn"].slice(APPENDED_ROWS - 1)
            begun = time.perf_counter()
            figures = timed_command("append", store.path, *flags)
            batch = txn_loader(data.refresh(), **LATEST).sample(ids=newest["id"].to_pylist())
            figures["batch_ms"] = 1e3 * (time.perf_counter() - begun)
            if batch["txn"].x[0].tolist() != newest["x"][0].as_py():
                raise RuntimeError("the batch does not have the appended row")
            return figures

        [figures] = bench.race({"append and sample": turn})
    label = f"from the start of an append of {APPENDED_ROWS:,} rows to a batch with them"
    return [compared(f"{label}, against the append alone", figures["batch_ms"], figures["ms"])]


PARTS = {
    "build": against_build,
    "size": against_small_store,
    "sampling": after_appends,
    "payment": one_payment,
    "trainers": beside_trainers,
    "rate": request_rate,
    "first-batch": first_batch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the graph (4 GB)")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each table's rows")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--batches", type=positive, default=30, help="in a turn of sampling")
    parser.add_argument("--calls", type=positive, default=1000, help="in a turn of one caller")
    args = parser.parse_args()
    if not args.scale >= 0.001:
        parser.error("--scale is at least 0.001, so that the small store has two merchants")
    require_release_core()

    args.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.data.absolute()) as scratch:
        bench = Bench(args, Path(scratch))
        rows = [row for part in args.parts for row in PARTS[part](bench)]
    print(table(["milliseconds, or a rate", "measured", "against", "ratio"], rows))


if __name__ == "__main__":
    main()
