#!/usr/bin/env python3
"""The arithmetic of docs/sizing.md: from what `shards.py` measured, to a graph of a billion nodes.

    shard_sizing.py .cache/bench/shards-products.json --cores 64 --step-ms 50

A batch's costs are taken to grow with its nodes, and the cost of sharding with the share of them
that other shards hold.
"""

import argparse
import json
from dataclasses import dataclass, fields
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

from options import BATCH_SIZE
from processes import FANOUT
from report import number, table

MEASURED_SHARDS = 4
SERVERS = (1, 2, 4, 8, 16, 32)
MOST_SERVERS = 4096
# `--paging auto` expects a store in memory while it fits this share of it.
RESIDENT_SHARE = 0.8
LABEL_BYTES = OFFSET_BYTES = 8
# The milliseconds in which a GPU takes a batch. `docs/sizing.md` says where they are from.
STEPS = {"GraphSAGE": 12.7, "R-GAT": 100.0}


@dataclass(frozen=True)
class Assumptions:
    nodes: float = 1e9
    edges: float = 1e10
    features: float = 80
    gpus: float = 16
    # Of each server.
    cores: float = 32
    memory_gb: float = 256
    link_gbit: float = 100
    # Room for bursts: a server is planned at this share of its cores and of its link.
    load: float = 0.7

    @property
    def topology_bytes(self) -> float:
        id_bytes = 8 if self.edges > 2**32 else 4
        return self.edges * (4 + id_bytes) + self.nodes * OFFSET_BYTES

    @property
    def batch_nodes(self) -> float:
        """Every node has the mean degree, and none is reached twice."""
        picks = (min(fanout, self.edges / self.nodes) for fanout in FANOUT)
        return float(BATCH_SIZE * (1 + sum(accumulate(picks, mul))))


@dataclass(frozen=True)
class Plan:
    label: str
    single: str
    sharded: str
    value_bytes: float
    scale_bytes: int = 0

    def store_bytes(self, given: Assumptions) -> float:
        """Of a store that keeps the features in this dtype alone."""
        row_bytes = self.value_bytes * given.features + self.scale_bytes + LABEL_BYTES
        return given.nodes * row_bytes + given.topology_bytes


PLANS = (
    Plan("float32", "single", "4", 4),
    Plan("int8", "single-int8", "4-int8", 1, scale_bytes=4),
    Plan("int4", "single-int4", "4-int4", 0.5, scale_bytes=4),
)
NEEDED = {"2", *(name for plan in PLANS for name in (plan.single, plan.sharded))}


def remote_share(shards: int) -> float:
    return (shards - 1) / shards


class Model:
    """A group of any size under one plan."""

    def __init__(self, results: dict[str, Any], plan: Plan, given: Assumptions) -> None:
        self.plan, self._given = plan, given
        self._single: dict[str, float] = results["settings"][plan.single]
        self._sharded: dict[str, float] = results["settings"][plan.sharded]
        nodes, measured_bytes = self._single["nodes"], self._single["bytes"]
        self._growth: float = given.batch_nodes / nodes
        more_bytes = nodes * (given.features - float(results["width"])) * plan.value_bytes
        self._width_growth: float = 1 + more_bytes / measured_bytes
        self.client_bytes = measured_bytes * self._width_growth * self._growth

    def _spread(self, shards: int) -> float:
        return remote_share(shards) / remote_share(MEASURED_SHARDS)

    def measured_batch_cpu_ms(self, shards: int) -> float:
        alone = self._single["cpu_ms"]
        return alone + (self._sharded["cpu_ms"] - alone) * self._spread(shards)

    def cpu_ms(self, shards: int) -> float:
        return self.measured_batch_cpu_ms(shards) * self._growth

    def peer_bytes(self, shards: int) -> float:
        rows = self._sharded["rows_bytes"] * self._width_growth
        rest = self._sharded["picks_bytes"] + self._sharded["other_bytes"]
        return (rows + rest) * self._growth * self._spread(shards)

    def memory_bytes(self, shards: int) -> float:
        """Of each. What is not for the store is for requests and the system."""
        return self.plan.store_bytes(self._given) / shards / RESIDENT_SHARE

    def rates(self, shards: int) -> dict[str, float]:
        """Batches a second, by what would bound them. Every byte leaves one server."""
        sent_bits = 8 * (self.client_bytes + self.peer_bytes(shards))
        return {
            "cores": shards * self._given.cores * 1e3 / self.cpu_ms(shards),
            "link": shards * self._given.link_gbit * 1e9 / sent_bits,
        }

    def shortages(self, shards: int, demand: float) -> list[str]:
        given, rates = self._given, self.rates(shards)
        found = [bound for bound, rate in rates.items() if rate * given.load < demand]
        return found + (["memory"] if self.memory_bytes(shards) > given.memory_gb * 1e9 else [])


def _gb(size: float) -> str:
    return f"{size / 1e9:.0f}"


def storage_table(given: Assumptions) -> str:
    rows = []
    for shards in SERVERS:
        sizes = [plan.store_bytes(given) / shards for plan in PLANS]
        rows.append([str(shards), *map(_gb, [*sizes, given.topology_bytes * remote_share(shards)])])
    return table(["shards", *(plan.label for plan in PLANS), "more with the whole topology"], rows)


def _needs(model: Model, given: Assumptions, step_ms: float) -> list[str]:
    demand = given.gpus * 1e3 / step_ms

    def gbit(batch_bytes: float) -> str:
        return number(8 * batch_bytes * demand / 1e9)

    count = next((n for n in range(1, MOST_SERVERS) if not model.shortages(n, demand)), None)
    if count is None:
        return ["no number is enough", *[""] * 6]
    peer_bytes = model.peer_bytes(count)
    return [
        f"**{count}**",
        ", ".join(model.shortages(count - 1, demand)) if count > 1 else "",
        _gb(model.memory_bytes(count)),
        number(model.cpu_ms(count) * demand / 1e3 / count),
        gbit((model.client_bytes + peer_bytes) / count),
        gbit(peer_bytes),
        gbit(model.client_bytes / given.gpus),
    ]


def needs_table(models: list[Model], given: Assumptions, steps: dict[str, float]) -> str:
    rows = [
        [name, model.plan.label, *_needs(model, given, step_ms)]
        for name, step_ms in steps.items()
        for model in models
    ]
    each = ["each: GB of memory", "busy cores", "Gbit/s out"]
    traffic = ["Gbit/s between all shards", "Gbit/s to each GPU"]
    return table(["model", "rows", "servers", "one fewer lacks", *each, *traffic], rows)


def scaling_table(models: list[Model]) -> str:
    def cell(model: Model, shards: int) -> str:
        bound, rate = min(model.rates(shards).items(), key=lambda pair: pair[1])
        return f"{rate:.0f} ({rate / min(model.rates(1).values()):.1f}x, {bound})"

    rows = [[str(shards), *(cell(model, shards) for model in models)] for shards in SERVERS]
    return table(["shards", *(model.plan.label for model in models)], rows)


def tables(results: dict[str, Any], given: Assumptions, steps: dict[str, float]) -> str:
    models = [Model(results, plan, given) for plan in PLANS]
    check = (
        f"For 2 shards of the measured graph, this rule gives "
        f"{models[0].measured_batch_cpu_ms(2):.0f} ms of CPU time a batch, "
        f"and {results['settings']['2']['cpu_ms']:.0f} ms were measured."
    )
    parts = [storage_table(given), needs_table(models, given, steps), scaling_table(models), check]
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the JSON file that shards.py wrote")
    for field in fields(Assumptions):
        flag = f"--{field.name.replace('_', '-')}"
        parser.add_argument(flag, type=float, default=field.default, help="default: %(default)g")
    parser.add_argument("--step-ms", type=float, help=f"default: each of {STEPS}")
    values = vars(parser.parse_args())
    results = json.loads(values.pop("results").read_text())
    if missing := NEEDED - results["settings"].keys():
        parser.error(f"the results lack the settings {', '.join(sorted(missing))}")
    if bad := [name for name, value in values.items() if value is not None and not value > 0]:
        parser.error(f"--{bad[0].replace('_', '-')} must be above 0")
    step_ms = values.pop("step_ms")
    print(
        tables(results, Assumptions(**values), {f"{step_ms:g} ms": step_ms} if step_ms else STEPS)
    )


if __name__ == "__main__":
    main()
