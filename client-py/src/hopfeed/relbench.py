"""RelBench's loader for recommendation. It needs neither RelBench nor PyG."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._base.arguments import whole_number
from ._base.errors import ArgumentError, first_few
from ._base.formats import is_tensor, to_numpy
from ._base.times import to_times
from ._batches.seed_maker import Pick
from ._draws.selection import Selection
from ._draws.sources import flat
from ._draws.uploads import fingerprint
from ._loaders.epoch import Epoch
from ._loaders.feed import PendingBatches
from ._loaders.node_loader import NodeLoader
from ._loaders.plan import Plan
from ._seeds.same_time import SameTimeSampler
from ._seeds.samplers import Drawn
from ._seeds.schedule import GivenBatches, Schedule
from ._seeds.seeds import Seeds, named_types, seeds_of_type
from ._seeds.task_table import Targets, TaskTable
from ._transport.stats import Stats
from ._view.data import RemoteData, checked_view
from ._view.lazy import check_range

__all__ = ["LinkNeighborLoader"]


class LinkNeighborLoader(NodeLoader):
    """`relbench.modeling.loader.LinkNeighborLoader`, with the sampling done by a server.

    It yields three batches of nodes at a time: the sources, a positive target of each, and a
    negative one. All three have the sources' times.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`.
        num_neighbors: As for `hopfeed.NeighborLoader`.
        src_nodes: ``(TYPE, node numbers)``. Or a `hopfeed.TaskTable` with a `target_type`, which
            stands for `dst_nodes` and `src_time` too.
        dst_nodes: ``(TYPE, a sparse tensor)``, whose row `i` has the targets of source `i`.
        num_dst_nodes: Negatives are uniform among this many nodes; by default all of the type.
        src_time: A time for each source.
        share_same_time: Whether a batch's sources have one time. The batches are then shuffled
            and full, and the rows of a time that fill no batch are left out of that epoch.
        options: Those of torch's `DataLoader` and of every loader, except `fixed_shapes`.

    The others are as in PyG.
    """

    _time_argument = "src_time"

    def __init__(
        self,
        data: RemoteData | tuple[Any, Any],
        num_neighbors: Any,
        src_nodes: Any,
        dst_nodes: Any = None,
        num_dst_nodes: int | None = None,
        src_time: Any = None,
        share_same_time: bool = False,
        subgraph_type: Any = "directional",
        temporal_strategy: str = "uniform",
        time_attr: Any = None,
        **options: Any,
    ) -> None:
        data = checked_view(data)
        options |= {"src_time": src_time, "time_attr": time_attr}
        if isinstance(task := src_nodes, TaskTable):
            if dst_nodes is not None:
                raise ArgumentError("the TaskTable has the targets; leave dst_nodes out")
            seeds, self._targets, target_type = task._seeds(data), task._lists(), task.target_type
            options = task._with_times(data, options, "src_time")
        else:
            source_type, sources = _typed(data, src_nodes, "src_nodes")
            # A stored split is fetched, since a source's targets are found by its position here.
            seeds = seeds_of_type(data, source_type, to_numpy(sources), "src_nodes")
            target_type, matrix = _typed(data, dst_nodes, "dst_nodes")
            self._targets = _rows_of(matrix, seeds.count)
        self._target_type = data._graph.types[str(target_type)]
        self._num_negatives = self._checked_targets(num_dst_nodes)
        options.setdefault("disjoint", True)
        times = _listed_times(options.pop("src_time"), options["time_attr"], seeds.count)
        if share_same_time:
            _share_times(options, times)
        if options.get("fixed_shapes") or options.get("input_id") is not None:
            raise ArgumentError("this loader has no fixed_shapes and no input_id; leave them out")
        targets = np.concatenate([self._targets.offsets, self._targets.nodes])
        settings = {
            "dst_nodes": f"{target_type}:{fingerprint(targets)}",
            "num_dst_nodes": self._num_negatives,
        }
        self._selection = Selection(settings=settings)
        super().__init__(
            data,
            num_neighbors,
            # As in RelBench, `input_id` holds node numbers.
            dataclasses.replace(seeds, input_id_is_position=False),
            times,
            subgraph_type=subgraph_type,
            temporal_strategy=temporal_strategy,
            **options,
        )

    def _checked_targets(self, num_dst_nodes: int | None) -> int:
        """Returns how many nodes the negatives are drawn from."""
        count, name = self._target_type.count, self._target_type.name
        check_range("the targets in dst_nodes", self._targets.nodes, 0, count)
        if len(empty := np.flatnonzero(np.diff(self._targets.offsets) == 0)):
            rows = first_few(empty[:8].tolist(), len(empty))
            raise ArgumentError(f"some rows have no target to draw: {rows}; drop them")
        wanted = whole_number("num_dst_nodes", count if num_dst_nodes is None else num_dst_nodes, 1)
        if wanted > count:
            raise ArgumentError(f"num_dst_nodes is {wanted}, and {name!r} has {count} nodes")
        return wanted

    def __iter__(self) -> Iterator[Any]:
        return Epoch(self, self._cursor, self._seeding, self._begin_epoch, self._starter)

    def _starter(
        self,
        plan: Plan,
        seed: int,
        epoch: int,
        drawn: Drawn | None,
        schedule: Schedule | GivenBatches,
        stats: Stats,
    ) -> Callable[[int], PendingBatches]:
        """As `Plan.starter`, for all three batches of a step."""
        options, ranks = plan.options, plan.options.batching.ranks
        none = Seeds(self._target_type, 0, input_id_is_position=False, ids=np.empty(0, np.int64))
        none.check_in(self.data)
        name = self._target_type.name
        no_times = None if options.seed_time is None else options.seed_time[:0]
        batching = options.batching.of_no_seeds(ranks)
        of_targets = self._plan(
            dataclasses.replace(options, seeds=none, seed_time=no_times, batching=batching)
        )
        of_targets.follow(plan)
        start_sources = plan.starter(seed, epoch, drawn, schedule, stats)
        feed = of_targets.feed(seed, epoch, stats)
        self.data._graph.connection.pool.keep_at_least(3 * (options.prefetch + 2))

        def start(step: int) -> PendingBatches:
            calls, index = [start_sources(step)], step * ranks.size + ranks.rank
            own = calls[0].pick
            assert own.positions is not None
            for nodes in self._draw(own.positions, (seed, epoch, index)):
                times = None if own.times is None else own.times.copy()
                pick = Pick(own.count, own.num_real, None, None, times)
                fields = of_targets.requests.completed({"node_type": name, "ids": nodes}, pick)
                calls.append(feed.start(index, fields, pick))
            return PendingBatches(calls)

        return start

    def _draw(self, rows: NDArray[np.int64], key: tuple[int, ...]) -> list[NDArray[np.int64]]:
        """A positive and a negative for each row. Only raw bits are alike in every numpy."""
        bits = np.random.PCG64(np.array(key, "<u8").view("<u4")).random_raw((2, len(rows)))
        positive, negative = (bits >> np.uint64(1)).astype(np.int64)
        starts, stops = self._targets.offsets[rows], self._targets.offsets[rows + 1]
        positives = self._targets.nodes[starts + positive % (stops - starts)]
        return [positives, negative % self._num_negatives]


def _typed(data: RemoteData, given: Any, argument: str) -> tuple[str, Any]:
    named = named_types(data, given, argument)
    if len(named) != 1 or (nodes := next(iter(named.values()))) is None:
        raise ArgumentError(f"{argument} is a pair of a node type and a tensor")
    return next(iter(named)), nodes


def _rows_of(matrix: Any, count: int) -> Targets:
    if not is_tensor(matrix) or matrix.dim() != 2 or len(matrix) != count:
        raise ArgumentError(
            f"dst_nodes needs a sparse tensor with a row for each of {count} sources"
        )
    if "sparse" not in str(matrix.layout):
        raise ArgumentError("dst_nodes needs a sparse tensor, in which a target is a column")
    rows = matrix.to_sparse_csr()
    return Targets(
        *(to_numpy(e).astype(np.int64) for e in (rows.crow_indices(), rows.col_indices()))
    )


def _listed_times(given: Any, time_attr: Any, count: int) -> NDArray[Any] | None:
    """The targets have their sources' times, so this process has to know them."""
    if given is None:
        if time_attr is not None:
            raise ArgumentError("time_attr needs src_time: pass a time for each source")
        return None
    times, are_dates = to_times("src_time", given)
    if len(times := flat("src_time", times)) != count:
        raise ArgumentError(
            f"src_time has {len(times)} entries; give one for each of {count} sources"
        )
    return times.view("datetime64[ns]") if are_dates else times


def _share_times(options: dict[str, Any], times: NDArray[Any] | None) -> None:
    if times is None:
        raise ArgumentError("share_same_time needs src_time; pass that, or leave it out")
    if given := [each for each in ("sampler", "batch_sampler") if options.get(each) is not None]:
        raise ArgumentError(f"share_same_time cannot be combined with {given[0]}; leave one out")
    if isinstance(shuffle := options.get("shuffle"), str):
        raise ArgumentError(
            f"share_same_time cannot be combined with shuffle={shuffle!r}; leave one out"
        )
    size = whole_number("batch_size", options.pop("batch_size", 1), 1, 63)
    options |= {"batch_sampler": SameTimeSampler(times, size), "shuffle": False, "drop_last": False}
