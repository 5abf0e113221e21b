"""Runs the passes, in batches that are bounded in both nodes and edges."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from .._seeds.seeds import Seeds
from .._transport.prefetch import Prefetcher
from .._transport.reply import Reply
from .._view.data import RemoteData
from .._view.graph import GraphType
from .passes import Pass
from .requests import Requests, n_id
from .results import Sink
from .sums import Degree
from .tables import Tables
from .values import Batch, Edges, Value
from .visible import Visible

# Nodes whose degrees are asked for in one call.
_COUNTED = 1 << 18


@dataclass
class Runner:
    data: RemoteData
    visible: Visible
    tables: Tables
    device: torch.device
    batch_size: int
    batch_edges: int
    prefetch: int
    shows_progress: bool
    _cuts: dict[tuple[GraphType, ...], list[range]] = field(default_factory=dict)

    def run(self, passes: list[Pass], sinks: Mapping[Hashable, Sink]) -> None:
        last_reader = {value: index for index, plan in enumerate(passes) for value in plan.read}
        for index, plan in enumerate(passes):
            plan.scratch_sums = [
                each for each in plan.sums if self.tables.in_scratch(each.source) is not None
            ]
            for value in plan.written:
                self.tables.add(value)
            sink = sinks[plan.result[0]] if plan.result else None
            seeds = sink.seeds if sink else self.visible.nodes(plan.owner)
            label = f"pass {index + 1} of {len(passes)}"
            with tqdm(
                None, label, seeds.count, unit="node", disable=not self.shows_progress
            ) as bar:
                self._each_batch(
                    plan, seeds, self._batches(plan, seeds), partial(self._work, plan, sink, bar)
                )
            self.tables.keep_only({value for value, last in last_reader.items() if last > index})

    def _work(self, plan: Pass, sink: Sink | None, bar: Any, batch: Batch, reply: Reply) -> None:
        ids = n_id(reply, plan.owner)[: batch.counts[plan.owner]]
        for step in plan.steps:
            batch.rows[step] = step.compute(batch)
        for value in plan.written:
            self.tables.write(value, ids, batch.rows[value])
        if sink and plan.result:
            sink.add(ids, batch.rows[plan.result[1]])
        bar.update(len(ids))

    def _each_batch(
        self, plan: Pass, seeds: Seeds, batches: list[range], work: Callable[[Batch, Reply], None]
    ) -> None:
        if not batches:
            return
        requests = Requests(self.data, self.visible, self.tables, plan, seeds)
        requests.prepare()
        start = requests.starter(self.prefetch + 1)
        calls = Prefetcher(lambda index: start(batches[index]), range(len(batches)), self.prefetch)

        def finish(places: range, reply: Reply) -> None:
            work(requests.batch(reply, len(places), self.device), reply)

        for places in batches:
            calls.take(partial(finish, places))

    def _batches(self, plan: Pass, seeds: Seeds) -> list[range]:
        if not plan.edge_types:
            return _even(seeds.count, self.batch_size)
        if seeds is not self.visible.nodes(plan.owner):
            return self._by_degree(plan, seeds)
        key = (plan.owner, *plan.edge_types)
        if key not in self._cuts:
            self._cuts[key] = self._by_degree(plan, seeds)
        return self._cuts[key]

    def _by_degree(self, plan: Pass, seeds: Seeds) -> list[range]:
        degrees: list[Value] = [Degree(Edges(each)) for each in plan.edge_types]
        batches: list[range] = []

        def cut(batch: Batch, reply: Reply) -> None:
            totals = sum(batch.rows[each].cpu().numpy() for each in degrees)
            batches.extend(self._cut(np.cumsum(totals), batches[-1].stop if batches else 0))

        self._each_batch(Pass(plan.owner, degrees), seeds, _even(seeds.count, _COUNTED), cut)
        return batches

    def _cut(self, edges_so_far: np.typing.NDArray[np.int64], offset: int) -> Iterator[range]:
        """A node with more edges than a batch may have is a batch by itself."""
        start = 0
        while start < len(edges_so_far):
            limit = (int(edges_so_far[start - 1]) if start else 0) + self.batch_edges
            fitting = int(np.searchsorted(edges_so_far, limit, side="right"))
            stop = min(max(fitting, start + 1), start + self.batch_size)
            yield range(offset + start, offset + stop)
            start = stop


def _even(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
