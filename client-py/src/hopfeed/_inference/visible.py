"""The part of the graph that `infer` sees: the edges of its mask, and what was known at a time."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.errors import ArgumentError
from .._base.formats import from_numpy
from .._base.times import SECOND, decimal, to_times
from .._draws.edge_rules import EdgeRules
from .._draws.sampling import Sampling
from .._draws.sources import Source, Sources, check_seconds, counts_seconds
from .._draws.uploads import uploads
from .._seeds.seeds import Seeds, numbers_of
from .._view.data import RemoteData
from .._view.graph import Column, GraphType

_NO_OTHER_RULES: dict[str, Any] = {
    **dict.fromkeys(("replace", "disjoint", "layer_dependency", "seed_edges"), False),
    **dict.fromkeys(("weight_attr", "time_window", "time_strict")),
    "subgraph_type": "directional",
    "directed": True,
    "method": "neighbor",
    "temporal_strategy": "uniform",
}
_TIMES_AT_ONCE = 1 << 20


class Visible:
    """`options` are the loaders' `time_attr` and arguments about masks, with their meaning."""

    def __init__(self, data: RemoteData, at: Any, **options: Any) -> None:
        sampling, is_timed = Sampling(**options, **_NO_OTHER_RULES), at is not None
        named = {} if sampling.time_attr is None else sampling.time_attr
        if sampling.time_attr is not None and not is_timed:
            raise ArgumentError("time_attr needs at; pass that, or leave it out")
        self._data, self._sources = data, Sources(data, is_timed and counts_seconds(data, named))
        self.rules = EdgeRules(data, sampling, self._sources, data._types[0], None, is_timed)
        self._times = {o: times for o in data._types if (times := self.rules.times_of(o))}
        self._at = self._take_time(at) if is_timed else None
        self._nodes: dict[GraphType, Seeds] = {}

    def _take_time(self, given: Any) -> int | float:
        if not self._times:
            raise ArgumentError(
                "at needs times, and the store declares none; name their column as time_attr"
            )
        time, is_date = to_times("at", given)
        if time.size != 1:
            raise ArgumentError(f"at is one time for all nodes, and has {time.size} entries")
        in_seconds = self._sources.in_seconds
        if is_date:
            self.rules.take_dates("at", "times", in_seconds)
        elif in_seconds:
            check_seconds(self._data, "at", time)
        # A date is rounded down, so that no future comes in.
        at: int | float = time.item() // SECOND if is_date and in_seconds else time.item()
        self.rules.time["at"] = decimal(at)
        self._check_units()
        return at

    def _check_units(self) -> None:
        """A time in a wrong unit may leave no node, and so no batch for the server to refuse."""
        data = self._data
        seeds = Seeds(data._types[0], 0, True, ids=np.empty(0, np.int64)).request(np.arange(0))
        sample = self.rules.request() | {"seeds": seeds, "fanout": [0]}
        sample["edge_fanouts"] = {o.name: {"hops": [-1]} for o in data._types if o.is_edge_type}
        start = data._graph.request(data._types, [each.path for each in self.columns])
        data._graph.connection.prepare(start | {"sample": sample}, self.uploads())

    @property
    def columns(self) -> list[Column]:
        used = [*self._sources.all, *(self._times.values() if self.rules.time else ())]
        return [each for each in used if isinstance(each, Column)]

    def uploads(self) -> list[_core.Upload]:
        return uploads([*self._sources.all, *self.rules.stand_ins.all])

    def nodes(self, owner: GraphType) -> Seeds:
        """Those that exist. No edge from any other is eligible, so its rows are never read."""
        if owner not in self._nodes:
            nodes = Seeds(owner, owner.count, input_id_is_position=False)
            if self._at is not None and owner in self._times:
                ids = _rows_until(self._times[owner], self._at)
                if len(ids) < owner.count:
                    nodes = Seeds(owner, len(ids), input_id_is_position=False, ids=ids)
            self._nodes[owner] = nodes
        return self._nodes[owner]

    def among(self, chosen: Seeds) -> Seeds:
        """A mask loses the nodes that do not exist yet. A list would lose its positions."""
        if (existing := self.nodes(chosen.owner).ids) is None:
            return chosen
        ids = numbers_of(chosen)
        exists = np.isin(ids, existing)
        if chosen.input_id_is_position and not exists.all():
            raise ArgumentError(
                f"input_nodes lists the node {ids[~exists][0]} of {chosen.owner.key!r}, whose time "
                "is after at; leave it out, or pass a mask, which skips such nodes"
            )
        return dataclasses.replace(chosen, count=int(exists.sum()), split=None, ids=ids[exists])


def _rows_until(times: Source, at: float) -> NDArray[np.int64]:
    if not isinstance(times, Column):
        return np.flatnonzero(_is_until(times.values, at))
    found = [np.empty(0, np.int64)]
    for start in range(0, times.num_rows, _TIMES_AT_ONCE):
        [part] = times.read(range(times.num_rows)[start : start + _TIMES_AT_ONCE]).arrays.values()
        found.append(start + np.flatnonzero(_is_until(from_numpy(part, times.dtype, "numpy"), at)))
    return np.concatenate(found)


def _is_until(times: NDArray[Any], at: float) -> NDArray[np.bool_]:
    """The server compares exactly, and numpy would round one side to the other's dtype."""
    if times.dtype.kind == "f":
        bound = math.nextafter(at, -math.inf) if float(at) > at else float(at)
        return times.astype(np.float64) <= bound
    limits = np.iinfo(times.dtype)
    if at < limits.min:
        return np.zeros(times.shape, bool)
    is_until: NDArray[np.bool_] = times <= times.dtype.type(min(math.floor(at), limits.max))
    return is_until
