"""The clients of `appends.py`, each in its own process: callers for one payment, and trainers."""

import json
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from typing import Any

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
from processes import Script, running
from shop import PARENTS, SECONDS, START, features, timestamps
from turns import Figures

FANOUT = [15, 10]
BATCH_SIZE = 1024
LATEST: dict[str, Any] = {"time_attr": "time", "temporal_strategy": "last"}
STORED, NEW = "a stored seed", "a new payment"
STOCK_STORED, STOCK_NEW = (f"{kind}, stock Flight" for kind in (STORED, NEW))
# A payment has one edge from each parent, which has the second hop's full share.
EDGES = len(PARENTS) * (1 + FANOUT[1])


def txn_loader(data: Any, **options: Any) -> hopfeed.NeighborLoader:
    return hopfeed.NeighborLoader(data, FANOUT, "txn", batch_size=BATCH_SIZE, seed=0, **options)


class Payments:
    """Recent transactions whose parents have enough earlier ones for a subgraph of `EDGES`."""

    def __init__(self, folder: Path) -> None:
        stored = pq.read_table(folder / "txn.parquet", columns=["id", *PARENTS])
        self._count, cut = len(stored), len(stored) * 9 // 10
        is_full = np.ones(self._count - cut, bool)
        for keys in (stored[parent].to_numpy() for parent in PARENTS):
            is_full &= np.bincount(keys[:cut], minlength=keys.max() + 1)[keys[cut:]] >= FANOUT[1]
        self._recent, self._random = stored.slice(cut).filter(is_full), np.random.default_rng(3)

    def _draw(self, count: int) -> pa.Table:
        return self._recent.take(self._random.integers(len(self._recent), size=count))

    def stored(self, count: int) -> list[int]:
        return list(self._draw(count)["id"].to_pylist())

    def new(self, count: int) -> list[pa.Table]:
        """Tables of one row, each of which could be the store's next."""
        columns = {
            "id": np.full(count, self._count),
            "x": features("txn", count, self._random),
            "time": timestamps(np.full(count, START + SECONDS)),
        }
        rows = pa.table(columns | {parent: self._draw(count)[parent] for parent in PARENTS})
        return [rows.take([row]) for row in range(count)]


class Caller:
    def __init__(self, uri: str, folder: Path) -> None:
        self._loader = txn_loader(hopfeed.connect(uri, format="numpy"), **LATEST)
        self._payments, self._client = Payments(folder), flight.connect(uri)
        command = self._loader.export_request(new="txn")
        self._descriptor = flight.FlightDescriptor.for_command(command)
        self._request = json.loads(command)
        del self._request["new_rows"]
        self._calls: dict[str, Callable[[Any], Any]] = {
            STORED: self._loader.sample,
            NEW: lambda row: self._loader.sample(new={"txn": row}),
            STOCK_STORED: lambda ticket: self._client.do_get(ticket).read_all(),
            STOCK_NEW: self._exchange,
        }
        self._kind = STORED
        self._inputs: list[Any] = []

    def _exchange(self, row: pa.Table) -> pa.Table:
        writer, reader = self._client.do_exchange(self._descriptor)
        with writer:
            writer.begin(row.schema)
            writer.write_table(row)
            writer.done_writing()
            return reader.read_all()

    def _ticket(self, seed: int) -> flight.Ticket:
        sample = self._request["sample"] | {"seeds": {"node_type": "txn", "ids": [seed]}}
        return flight.Ticket(json.dumps(self._request | {"sample": sample}))

    def _check_stock_client(self) -> None:
        [seed], [row] = self._payments.stored(1), self._payments.new(1)
        pairs = [
            (self._calls[STORED](seed), self._calls[STOCK_STORED](self._ticket(seed))),
            (self._calls[NEW](row), self._calls[STOCK_NEW](row)),
        ]
        for batch, reply in pairs:
            x = reply["txn/x"].combine_chunks().flatten().to_numpy()
            if not np.array_equal(x, batch["txn"].x.ravel()):
                raise RuntimeError("stock Flight gets other rows than the loader")

    def prepare(self, kind: str, calls: int) -> Figures:
        """Makes the inputs of the next turn, so that this is not timed."""
        self._check_stock_client()
        self._kind, is_new = kind, kind in (NEW, STOCK_NEW)
        drawn: list[Any] = self._payments.new(calls) if is_new else self._payments.stored(calls)
        self._inputs = list(map(self._ticket, drawn)) if kind == STOCK_STORED else drawn
        return {}

    def run(self, pause_ms: float) -> Figures:
        """Random pauses let calls arrive at any moment, and not only when the server is free."""
        call, seconds, nodes = self._calls[self._kind], [], []
        pauses = np.random.default_rng(4).exponential(pause_ms / 1e3, len(self._inputs))
        for given, pause in zip(self._inputs, pauses.tolist(), strict=True):
            if pause:
                time.sleep(pause)
            started = time.perf_counter()
            batch = call(given)
            seconds.append(time.perf_counter() - started)
            if self._kind in (STORED, NEW):
                nodes.append(batch.num_nodes)
                if batch.num_edges != EDGES:
                    raise RuntimeError(f"a subgraph has {batch.num_edges} edges, and not {EDGES}")
        times = {"ms": 1e3 * median(seconds), "p99_ms": 1e3 * float(np.quantile(seconds, 0.99))}
        return times | ({"nodes": float(np.mean(nodes))} if nodes else {})


def answer_calls(uri: str, folder: str) -> None:
    caller = Caller(uri, Path(folder))
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(caller, method)(*arguments)), flush=True)


def pull_batches(uri: str) -> None:
    """One line starts it, and is answered when batches flow. The next line stops it."""
    loader = txn_loader(hopfeed.connect(uri, format="numpy"), shuffle=True, **LATEST)
    batches = chain.from_iterable(repeat(loader))
    while sys.stdin.readline():
        next(batches)
        print("{}", flush=True)
        count, started = 0, time.perf_counter()
        while not select.select([sys.stdin], [], [], 0)[0]:
            next(batches)
            count += 1
        sys.stdin.readline()
        print(json.dumps({"rate": count / (time.perf_counter() - started)}), flush=True)


@contextmanager
def started(role: Callable[..., None], *arguments: str | Path) -> Iterator[Script]:
    with running([sys.executable, __file__, role.__name__, *arguments]) as process:
        yield Script(process)


if __name__ == "__main__":
    roles: list[Callable[..., None]] = [answer_calls, pull_batches]
    {role.__name__: role for role in roles}[sys.argv[1]](*sys.argv[2:])
