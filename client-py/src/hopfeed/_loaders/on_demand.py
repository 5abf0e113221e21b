"""`Loader.sample`: one batch now, for seeds that the loader has not seen."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError
from .._base.formats import to_numpy
from .._base.times import to_times
from .._base.type_keys import by_type, matching_types
from .._batches.seed_maker import Pick
from .._draws.sources import flat
from .._seeds.links import is_typed, parse_pairs
from .._seeds.seeds import Seeds, joined_seeds, named_types, seeds_of_type
from .._transport.stats import Stats
from .._view.data import RemoteData
from .._view.graph import GraphType
from .._view.type_storage import look_up
from .feed import Feed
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


def _contents_of(data: RemoteData) -> list[Any]:
    """Any assignment, deletion or `to` changes the identity of one of these."""
    held: list[Any] = []
    for store in data.stores:
        values, devices = store._values, store._devices
        held += (store, *values, *values.values(), *devices, *devices.values())
    return held


class OnDemand:
    """Keeps a plan for each kind of time. Threads may make the same one twice, and need no lock."""

    def __init__(self) -> None:
        self._ready: dict[str | None, _Ready] = {}

    def sample(
        self,
        data: RemoteData,
        options: Options,
        planners: Planners,
        seed: int,
        seeds: Seeds,
        time: Any,
        transform: Callable[[Any], Any] | None,
    ) -> Any:
        times, kind = _parse_times(options, seeds, time)
        ready, view = self._ready.get(kind), _contents_of(data)
        if not (ready and ready.process == os.getpid() and _are_same(ready.view, view)):
            self._ready.pop(kind, None)
            ready = _Ready(_plan(options, planners, kind), {}, view, os.getpid())
            # A `History` that is loaded after its loss is another table, perhaps at another server.
            if not (ready.plan.reads_held_values or ready.plan.extras.has_tables):
                self._ready[kind] = ready
        if (splits := ready.plan.splits_for(seeds)) not in ready.feeds:
            ready.feeds[splits] = ready.plan.feed(seed, 0, Stats(), splits)
        positions, types = np.arange(seeds.count), None
        if (own := options.seeds.counts) and (counts := seeds.counts):
            types = np.repeat([list(own).index(each) for each in counts], list(counts.values()))
        times = None if times is None else ready.plan.requests.in_own_unit(times)
        input_ids = positions if seeds.input_id_is_position else seeds.ids
        pick = Pick(seeds.count, seeds.count, input_ids, types, times)
        fields = ready.plan.requests.completed(seeds.request(positions), pick)
        return ready.feeds[splits].start(0, fields, pick, on_demand=True).result().finish(transform)


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_, old, new))


def _plan(options: Options, planners: Planners, kind: str | None) -> Plan:
    """For an empty list of the loader's kind of seeds. It sees no edge that the loader's do not."""
    own, seeds = planners[0](), options.seeds
    if kind is None and own.requests.times is not None:
        raise ArgumentError(
            f"this loader has a time for each seed in {options.time_argument}, so sample needs one "
            "too; pass time"
        )
    if kind is None and seeds.owner.is_edge_type and options.sampling.time_attr is not None:
        raise ArgumentError("with time_attr, each link needs a time; pass time")
    ids = np.empty((2, 0) if seeds.owner.is_edge_type else 0, np.int64)
    counts = seeds.counts and dict.fromkeys(seeds.counts, 0)
    plan = planners[1](
        dataclasses.replace(
            options,
            seeds=Seeds(seeds.owner, 0, input_id_is_position=True, ids=ids, counts=counts),
            seed_time=options.seed_time if kind is None else np.empty(0, kind),
            time_argument=options.time_argument if kind is None else "time",
            batching=options.batching.of_no_seeds(),
            shapes=options.shapes and options.shapes.of_samples,
        )
    )
    plan.follow(own)
    return plan


def _parse_times(options: Options, seeds: Seeds, time: Any) -> tuple[NDArray[Any] | None, Any]:
    """With a dtype that stands for their kind."""
    if time is None:
        return None, None
    if options.sampling.time_attr is None:
        raise ArgumentError("time needs a loader with time_attr; pass that, or leave time out")
    times, are_dates = to_times("time", time)
    times = flat("time", times) if times.ndim else times.repeat(seeds.count)
    if len(times) != seeds.count:
        raise ArgumentError(
            f"time has {len(times)} entries; give one time, or one for each of the "
            f"{seeds.count} seeds"
        )
    return times, "datetime64[ns]" if are_dates else "int64"


def parse_sampled(data: RemoteData, own: Seeds, nodes: Any, ids: Any) -> Seeds:
    """The seeds of `Loader.sample`, which are of the types that the loader's `own` are."""
    if (nodes is None) == (ids is None):
        raise ArgumentError("sample takes either node numbers, or original ids as ids=")
    first = nodes[0] if isinstance(nodes, list) and nodes else nodes
    if isinstance(first, str) and not matching_types(first, data.node_types):
        raise ArgumentError(f"{first!r} is no node number or type; pass original ids as ids=")
    if own.owner.is_edge_type:
        return _sampled_links(data, own, nodes, ids)
    types, argument = data._graph.types, "nodes" if ids is None else "ids"
    # Two original ids look like a type and its nodes, so the second has to be a list.
    is_pair = isinstance(ids, tuple) and len(ids) == 2 and np.ndim(ids[1]) > 0
    if ids is not None and not (is_pair or isinstance(ids, Mapping)):
        given = {_only_type(own).name: ids}
    else:
        named = named_types(data, nodes if ids is None else ids, argument)
        given = named or {_only_type(own).name: nodes if ids is None else ids}
    if others := [name for name in given if types[name] not in own.owners]:
        raise ArgumentError(
            f"this loader's seeds are of {[each.name for each in own.owners]}, and not of "
            f"{others[0]!r}; make a loader for that type"
        )
    if ids is not None:
        given = {name: look_up(types[name], each).reshape(-1) for name, each in given.items()}
    parts = [seeds_of_type(data, name, _as_list(each), "nodes") for name, each in given.items()]
    if own.counts:
        return joined_seeds(parts)
    [seeds] = parts
    if seeds.ids is not None:
        return seeds
    return dataclasses.replace(seeds, split=None, ids=joined_seeds(parts).ids)


def _sampled_links(data: RemoteData, own: Seeds, pairs: Any, ids: Any) -> Seeds:
    given, argument = (pairs, "nodes") if ids is None else (ids, "ids")
    known = {each.key: each for each in own.owners}
    if ids is None and is_typed(given):
        given = {given[0] if isinstance(given[0], str) else tuple(given[0]): given[1]}
    if not (isinstance(given, Mapping) and given and (own.counts or ids is None)):
        given = {_only_type(own).key: given}
    if others := [query for query in given if not matching_types(query, known)]:
        raise ArgumentError(
            f"this loader's links are of {' and '.join(map(str, known))}, and not of {others[0]}; "
            "make a loader for that type"
        )
    parts = []
    for key, links in by_type(argument, given, known, "type of the links").items():
        if ids is not None:
            is_sized = hasattr(links, "__len__") and not isinstance(links, str | Mapping)
            if not is_sized or len(links) != 2:
                raise ArgumentError("the ids of links are a pair: their sources, and their targets")
            ends = zip(key[::2], links, strict=True)
            links = [look_up(data._graph.types[end], each).reshape(-1) for end, each in ends]
        parts.append(parse_pairs(data, known[key], links, argument))
    return joined_seeds(parts) if own.counts else parts[0]


def _as_list(nodes: Any) -> Any:
    """One node may be a number, or an element of a tensor."""
    is_one = isinstance(nodes, numbers.Integral) or getattr(nodes, "shape", None) == ()
    return to_numpy(nodes).reshape(1) if is_one else nodes


def _only_type(own: Seeds) -> GraphType:
    if own.counts:
        raise ArgumentError("this loader has seeds of several types, so give a dict by type")
    return own.owner
