"""`Loader.sample`: one batch now, for seeds that the loader has not seen."""

import dataclasses
import os
from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.times import to_times
from .._batches.seed_maker import Pick
from .._draws.sources import flat
from .._seeds.sampled import Sampled, takes_new_rows
from .._seeds.seeds import Seeds
from .._transport.reply import Reply
from .._transport.stats import Stats
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .feed import Feed
from .new_rows import NewRows
from .options import Options
from .plan import Plan

# One makes the loader's own plan with its caches, and the other a plan for other options.
Planners = tuple[Callable[[], Plan], Callable[[Options], Plan]]


class _Ready(NamedTuple):
    plan: Plan
    # By the splits that replace the plan's own.
    feeds: dict[str | None, Feed]
    # What the view held when the plan was made.
    view: list[Any]
    process: int
    # Whether the loader lists its seeds' times, and the plan takes them from their rows instead.
    is_only_for_new_seeds: bool


def contents_of(data: RemoteData) -> list[Any]:
    """Any assignment, deletion or `to` changes the identity of one of these."""
    held: list[Any] = []
    for store in data.stores:
        values, devices = store._values, store._devices
        held += (store, *values, *values.values(), *devices, *devices.values())
    return held


class OnDemand:
    """Keeps a plan for each kind of call. Threads may make the same one twice, and need no lock."""

    def __init__(self) -> None:
        # By the kind of the times, and whether there are new rows.
        self._ready: dict[tuple[str | None, bool], _Ready] = {}

    def sample(
        self,
        data: RemoteData,
        options: Options,
        planners: Planners,
        seed: int,
        sampled: Sampled,
        time: Any,
        new: NewRows | None,
        transform: Callable[[Any], Any] | None,
    ) -> Any:
        seeds, count = sampled.seeds, sampled.seeds.count
        if new and sampled.are_new_rows and time is not None:
            count = new.count_of(seeds.owner)
        times, kind = _parse_times(options, count, time)
        ready = self._ready_for(data, options, planners, kind, new is not None)
        plan = ready.plan
        if (splits := plan.splits_for(sampled, new)) not in ready.feeds:
            ready.feeds[splits] = plan.feed(seed, 0, Stats(), splits)
        pick = _pick(options.seeds, seeds, count)
        pick.times = None if times is None else plan.requests.in_own_unit(times)
        fields = plan.requests.completed(sampled.request(), pick)
        streams = new.streams if new else ()
        batch = ready.feeds[splits].start(0, fields, pick, True, streams).result()
        if new:
            reply, owner = batch.reply, seeds.owner
            plan.contents.check_assigned(reply)
            if sampled.are_new_rows:
                batch.pick = _pick(options.seeds, seeds, len(_seed_ids(reply, owner)))
                batch.pick.times = pick.times
            elif ready.is_only_for_new_seeds and _has_stored(reply, seeds):
                raise _needs_time(options)
        return batch.finish(transform)

    def _ready_for(
        self,
        data: RemoteData,
        options: Options,
        planners: Planners,
        kind: str | None,
        has_new: bool,
    ) -> _Ready:
        ready, view = self._ready.get((kind, has_new)), contents_of(data)
        if ready and ready.process == os.getpid() and are_same(ready.view, view):
            return ready
        self._ready.pop((kind, has_new), None)
        own = planners[0]()
        plan = plan_beside(data, own, planners[1], kind, has_new)
        ready = _Ready(plan, {}, view, os.getpid(), not kind and own.requests.times is not None)
        # A `History` that is loaded after its loss is another table, perhaps at another server.
        if not (plan.reads_held_values or plan.extras.has_tables):
            self._ready[kind, has_new] = ready
        return ready


def are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def _seed_ids(reply: Reply, nodes: GraphType) -> NDArray[np.int64]:
    return reply.arrays[nodes.name, "n_id"][reply.seed_rows(nodes.name)]


def _has_stored(reply: Reply, seeds: Seeds) -> bool:
    return bool((_seed_ids(reply, seeds.owner) < seeds.owner.count).any())


def _pick(own: Seeds, seeds: Seeds, count: int) -> Pick:
    types = None
    if own.counts and (counts := seeds.counts):
        types = np.repeat([own.owners.index(each) for each in counts], list(counts.values()))
    return Pick(count, count, np.arange(count) if seeds.input_id_is_position else seeds.ids, types)


def plan_beside(
    data: RemoteData, own: Plan, planner: Callable[[Options], Plan], kind: str | None, has_new: bool
) -> Plan:
    """For an empty list of the loader's kind of seeds. It sees no edge that the loader's do not."""
    options, seeds = own.options, own.options.seeds
    seed_time = options.seed_time if kind is None else np.empty(0, kind)
    if kind is None and own.requests.times is not None:
        column = own.times_of(seeds.owner)
        if not (has_new and takes_new_rows(seeds) and isinstance(column, Column)):
            raise _needs_time(options)
        seed_time = data._lazy(column, None)
    if kind is None and seeds.owner.is_edge_type and options.sampling.time_attr is not None:
        raise ArgumentError("with time_attr, each link needs a time; pass time")
    ids = np.empty((2, 0) if seeds.owner.is_edge_type else 0, np.int64)
    counts = seeds.counts and dict.fromkeys(seeds.counts, 0)
    plan = planner(
        dataclasses.replace(
            options,
            seeds=Seeds(seeds.owner, 0, input_id_is_position=True, ids=ids, counts=counts),
            seed_time=seed_time,
            time_argument=options.time_argument if kind is None else "time",
            batching=options.batching.of_no_seeds(),
            shapes=options.shapes and options.shapes.of_samples,
        )
    )
    plan.follow(own, has_new)
    plan.separate_seeds()
    return plan


def _needs_time(options: Options) -> ArgumentError:
    return ArgumentError(
        f"this loader has a time for each seed in {options.time_argument}, so sample needs one "
        "too; pass time"
    )


def _parse_times(options: Options, count: int, time: Any) -> tuple[NDArray[Any] | None, Any]:
    """With a dtype that stands for their kind."""
    if time is None:
        return None, None
    if options.sampling.time_attr is None:
        raise ArgumentError("time needs a loader with time_attr; pass that, or leave time out")
    times, are_dates = to_times("time", time)
    times = flat("time", times) if times.ndim else times.repeat(count)
    if len(times) != count:
        raise ArgumentError(
            f"time has {len(times)} entries; give one time, or one for each of the {count} seeds"
        )
    return times, "datetime64[ns]" if are_dates else "int64"
