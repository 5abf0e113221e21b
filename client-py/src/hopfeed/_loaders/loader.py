"""What all loaders share: their arguments, their epochs and their state."""

import contextlib
import copy
import dataclasses
import numbers
import os
import sys
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

from .._base.arguments import check_others, whole_number
from .._base.errors import ArgumentError
from .._base.formats import Format, checked_device, choose_format
from .._batches.aggregate import parse_aggregate
from .._batches.batch import Attributes
from .._batches.caching import Caching
from .._batches.maker import Chosen, ColumnChoice, choose_columns
from .._batches.quantizing import parse_transfer_dtype
from .._batches.seed_maker import SeedsByType, SeedValues
from .._batches.shapes import parse_fixed_shapes
from .._draws.fanouts import parse_fanouts
from .._draws.negatives import Negatives
from .._draws.page_rank import by_page_rank, check_ranked
from .._draws.sampling import Sampling
from .._draws.selection import Selection
from .._seeds.batching import Batching
from .._seeds.sampled import parse_sampled, takes_new_rows
from .._seeds.schedule import parse_ranks
from .._seeds.seeds import Seeds, parse_seeds
from .._seeds.task_table import task_as_nodes
from .._seeds.values import TASK_LABELS, Listed, copied, listed
from .._transport import messages
from .._transport.bottleneck import PREFETCH
from .._transport.stats import Stats
from .._view.data import RemoteData
from .contents import Wanted
from .epoch import Epoch
from .export import exported
from .extras import Extras
from .new_rows import NewRows, check_takes_new_rows
from .on_demand import OnDemand, plan_beside
from .options import Options
from .plan import Plan
from .same_data import check_same_data
from .seeding import Seeding
from .state import Cursor, Position, check_keys, check_pinned

# The fields of a `Position` that a state has only with several ranks.
_OF_RANKS = ("abandoned", "whole_steps", "is_over")


class Loader(ABC):
    """The arguments that all loaders have, besides PyG's.

    Args:
        seed: Fixes every batch. By default the batches follow from `generator`, or from torch's
            global generator (numpy's, for numpy batches); with several ranks, the seed is 0.
        shuffle: With ``"cluster"``, a batch's seeds come from a few communities, so that it has
            fewer nodes. Those are the node column `cluster`, or else the server works them out.
        cluster_mix: Over how many batches' worth of seeds the communities mix; by default 16.
        device: Where batches are delivered; by default as set by `data.to`.
        prefetch: Batches to have ready or on their way, besides the trainer's own.
        timeout: Seconds without progress, from any replica, after which a batch fails; 0 for the
            connection's.
        node_columns: The node columns to deliver; by default all. A list of names, or a dict of
            such lists by type. Likewise `edge_columns`.
        edge_ids: Whether to deliver `e_id`.
        format: ``"pyg"``, ``"torch"`` or ``"numpy"``; by default the connection's.
        time_window: How much older than its seed an edge may be.
        time_strict: Whether an edge must be older than its seed, and not just as old. By default
            only where `edge_label_time` names a column, so that a link is not in its own subgraph.
        method: ``"labor"`` shares draws between the nodes of a hop, and with `layer_dependency`
            between hops too. Batches then have `labor_weight`. With ``"ppr"``, each hop takes its
            targets' nodes of the highest personalised PageRank, and `ppr_weight` has the scores.
        ppr_alpha: The chance of going back to the target at each step; by default 0.15.
        ppr_eps: The scores' tolerance; by default 1e-4. The work grows with its inverse.
        edge_mask: Only edges at which this boolean column is true carry messages; True for all.
            By default all do, but links of a split see what `RandomLinkSplit` would show them, and
            the subgraph samplers see the training edges.
        mask_reverses: With False, the reverse of an edge that is held out may carry messages.
        reverse_edge_types: A dict from an edge type to its reverse, where names do not tell.
        seed_edges: Adds `seed_edge_index`: every eligible edge from a seed to a node of the batch,
            drawn or not. Not for blocks.
        rank: Which share of each step this process takes, out of `world_size`.
        pad: Whether a rank's batch that would be empty repeats a seed, which `batch.padding` marks.
        input_weight: Draws `num_samples` seeds an epoch by these weights, with replacement.
        aggregate: ``"mean"`` or ``"sum"``. The last hop is left out, and `x_agg` holds that
            reduction of `x` over each node's drawn neighbours.
        transfer_dtype: ``"float16"``, ``"bfloat16"``, ``"int8"`` or ``"int4"``, in which the
            features travel; or a dict of those by column. They are delivered in their stored dtype.
        dequantize: With False, they are delivered as they travel, with `x_scale` and `x_levels`
            for `hopfeed.nn.Dequantize`.
        cache: How much to keep on the device of the rows most likely to be drawn: bytes, a size
            such as ``"2GB"``, a float share of the rows, or ``"auto"`` for a share of the device's
            free memory. 0 also turns off the caching of the columns named in `data.to`. It never
            changes a batch.
        fixed_shapes: Pads every batch to the same shapes, for `torch.compile` and CUDA graphs, and
            adds `pad_node_mask`, `pad_edge_mask` and `pad_input_mask`. With True the sizes follow
            from the first batch, and grow if they must. A dict like `fixed_shapes` sets them.

    `pin_memory` pins what stays on the host. `num_workers` and its kin are accepted and not needed.
    """

    _fanout_argument: ClassVar[str] = "num_neighbors"
    _seeds_argument: ClassVar[str] = "input_nodes"
    _time_argument: ClassVar[str] = "input_time"
    _layout: ClassVar[messages.Layout | None] = None

    _negatives: Negatives | None = None
    _exclude: str | None = None
    _selection = Selection()
    # Those of a `TaskTable`.
    _labels: Any = None

    def __init__(
        self,
        data: RemoteData,
        fanouts: Any,
        seeds: Seeds,
        seed_time: Any,
        /,
        *,
        batch_size: int | None = 1,
        shuffle: bool | str | None = False,
        cluster_mix: int | None = None,
        drop_last: bool = False,
        sampler: Any = None,
        batch_sampler: Any = None,
        input_weight: Any = None,
        num_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        replace: bool = False,
        subgraph_type: Any = "directional",
        directed: bool = True,
        disjoint: bool = False,
        method: str | None = "neighbor",
        layer_dependency: bool = False,
        ppr_alpha: float | None = None,
        ppr_eps: float | None = None,
        weight_attr: Any = None,
        time_attr: Any = None,
        temporal_strategy: str = "uniform",
        time_window: Any = None,
        time_strict: bool | None = None,
        edge_mask: Any = None,
        mask_reverses: bool | None = None,
        reverse_edge_types: Any = None,
        seed_edges: bool = False,
        input_id: Any = None,
        transform: Callable[[Any], Any] | None = None,
        generator: Any = None,
        seed: int | None = None,
        device: Any = None,
        prefetch: int = PREFETCH,
        timeout: float = 0,
        node_columns: ColumnChoice = None,
        edge_columns: ColumnChoice = None,
        edge_ids: bool = True,
        format: Format | None = None,
        aggregate: str | None = None,
        transfer_dtype: Any = None,
        dequantize: bool = True,
        cache: float | str | None = None,
        fixed_shapes: bool | Mapping[str, Any] | None = False,
        **others: Any,
    ) -> None:
        check_others(others)
        self.data, self.transform, self.stats = data, transform, Stats()
        fanouts = parse_fanouts(data, fanouts, self._fanout_argument)
        self._input_id = None if input_id is None else listed(seeds, "input_id", copied(input_id))
        batching = Batching(
            seeds.count,
            parse_ranks(rank, world_size, pad),
            batch_size=batch_size,
            shuffle=shuffle,
            cluster_mix=cluster_mix,
            drop_last=drop_last,
            sampler=sampler,
            batch_sampler=batch_sampler,
            input_weight=input_weight,
            num_samples=num_samples,
        )
        if batching.by_cluster and not self._selection.has_seeds:
            raise ArgumentError(
                f"shuffle='cluster' groups seeds, and {type(self).__name__} has none; pass True"
            )
        sampling = Sampling(
            replace=replace,
            subgraph_type=subgraph_type,
            directed=directed,
            disjoint=disjoint,
            method=method or "neighbor",
            layer_dependency=layer_dependency,
            ppr_alpha=ppr_alpha,
            ppr_eps=ppr_eps,
            weight_attr=weight_attr,
            time_attr=time_attr,
            temporal_strategy=temporal_strategy,
            time_window=time_window,
            time_strict=time_strict,
            edge_mask=edge_mask,
            mask_reverses=mask_reverses,
            reverse_edge_types=reverse_edge_types,
            seed_edges=seed_edges,
        )
        if self._layout and not sampling.has_hops:
            raise ArgumentError(
                f"{type(self).__name__} has no {sampling.subgraph_argument}; leave it out"
            )
        if self._layout and seed_edges:
            raise ArgumentError(f"{type(self).__name__} has no seed_edges; leave it out")
        selection = self._selection
        if sampling.is_ranked:
            check_ranked(sampling, edge_columns, fixed_shapes)
            selection = by_page_rank(selection, fanouts, self._fanout_argument, sampling)
        aggregate = parse_aggregate(aggregate, sampling, fanouts.hops)
        self._hops = fanouts.hops - bool(aggregate) if sampling.has_hops else None
        shapes = parse_fixed_shapes(data, fixed_shapes, self._hops, batching.most_seeds)
        if shapes and seed_edges:
            raise ArgumentError("fixed_shapes does not pad seed_edges; leave one out")
        self._options = Options(
            seeds=seeds,
            seed_time=copied(seed_time),
            batching=batching,
            fanouts=fanouts,
            sampling=sampling,
            selection=selection,
            layout=self._layout,
            negatives=self._negatives,
            exclude=self._exclude,
            aggregate=aggregate,
            transfer_dtype=parse_transfer_dtype(transfer_dtype),
            shapes=shapes,
            dequantize=bool(dequantize),
            edge_ids=bool(edge_ids) and sampling.has_stored_edges,
            format=choose_format(format or data._format),
            device=device,
            pin_memory=bool(others.get("pin_memory")),
            prefetch=whole_number("prefetch", prefetch, 0, 10),
            timeout=_parse_timeout(timeout),
            fanout_argument=self._fanout_argument,
            time_argument=self._time_argument,
        )
        self._device = device
        self._resolve_device()
        self._node_columns, self._edge_columns = node_columns, edge_columns
        self._caching = Caching(cache, batching.ranks.size)
        has_ranks, own_order = batching.ranks.size > 1, batching.sampler
        self._seeding = Seeding(seed, generator, self._options.format, has_ranks)
        self._cursor = Cursor(has_ranks, keeps_drawn=not (own_order and own_order.has_epochs))
        self._on_demand = OnDemand()
        # By process, since a fork may copy a lock that is held.
        self._planning: dict[int, threading.Lock] = {}
        self._prepared: Any = None
        self._decided: dict[str, Any] = {}
        self._checked_plan()

    def _resolve_device(self) -> None:
        """Each thread has a current GPU of its own, and `sample` is to use the trainer's."""
        if self._device is not None:
            device = checked_device(self._device, self._options.format)
            self._options = dataclasses.replace(self._options, device=device or self._device)

    def _planned_view(self) -> RemoteData:
        """The view that requests are about. It may have hidden types that `data` lacks."""
        return self.data

    def _choose_columns(self, chosen: Chosen) -> tuple[Chosen, Collection[str]]:
        """The columns to deliver for all rows, and those of the seeds' type for the seeds alone."""
        return chosen, ()

    def _seed_values(self) -> SeedValues:
        """What `BatchSeeds.values` is to hold for each seed, besides its time."""
        given = {"input_id": self._input_id, TASK_LABELS: self._labels}
        return {name: Listed(rows) for name, rows in given.items() if rows is not None}

    def _take_nodes(
        self, data: RemoteData, input_nodes: Any, options: dict[str, Any]
    ) -> tuple[Seeds, dict[str, Any]]:
        """The seeds, and the options with a `TaskTable`'s `input_time` and `time_attr`."""
        if (task := task_as_nodes(input_nodes)) is None:
            return parse_seeds(data, input_nodes, self._seeds_argument), options
        self._labels = task._labels
        return task._seeds(data), task._with_times(data, options, "input_time")

    def _extras(self, chosen: Chosen) -> Extras:
        return Extras(self.data)

    @abstractmethod
    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        """Makes the object that the loader yields."""

    @property
    def batch_size(self) -> int | None:
        """As in torch, None where there is a `batch_sampler`."""
        return self._options.batching.batch_size if self.batch_sampler is None else None

    @property
    def drop_last(self) -> bool:
        return self._options.batching.drop_last

    @property
    def fixed_shapes(self) -> dict[str, Any] | None:
        """The sizes that batches are padded to, as the argument takes them, once there are some."""
        return self._options.shapes.plain(self.data) if self._options.shapes else None

    @property
    def dataset(self) -> range:
        """As in PyG, one index for each seed."""
        return range(self._options.seeds.count)

    @property
    def sampler(self) -> Any:
        """The one that was given. Otherwise its `set_epoch` is the loader's."""
        sampler = self._options.batching.sampler
        return sampler.given if sampler and not sampler.is_of_batches else _OwnSampler(self)

    @property
    def batch_sampler(self) -> Any:
        sampler = self._options.batching.sampler
        return sampler.given if sampler and sampler.is_of_batches else None

    def __len__(self) -> int:
        return self._options.batching.steps()

    def __repr__(self) -> str:
        fanouts = f"{self._fanout_argument}={self._options.fanouts.setting(self.data)}"
        batches = "" if self._options.batching.sampler else f", batches={len(self)}"
        return f"{type(self).__name__}({self._selection.size_arguments or fanouts}{batches})"

    def __getstate__(self) -> dict[str, Any]:
        # Another process may reach another server, and have another current GPU.
        own: dict[str, Any] = {
            "_cursor": copy.deepcopy(self._cursor),
            "_seeding": copy.copy(self._seeding),
        }
        shapes = copy.deepcopy(self._options.shapes)
        own["_options"] = dataclasses.replace(self._options, device=self._device, shapes=shapes)
        return vars(self) | own | {"_prepared": None, "_on_demand": OnDemand(), "_planning": {}}

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next iteration is. A restored position in that epoch is kept."""
        epoch = whole_number("epoch", epoch, 0)
        self._cursor.set_epoch(epoch)
        if self._options.batching.sampler:
            self._options.batching.sampler.set_epoch(epoch)

    def enable_cpu_affinity(self, *cores: Any, **named: Any) -> contextlib.nullcontext[None]:
        """Does nothing: PyG and DGL pin their worker processes with it, and here there are none."""
        return contextlib.nullcontext()

    def __iter__(self) -> Iterator[Any]:
        return Epoch(self, self._cursor, self._seeding, self._begin_epoch)

    def sample(
        self, nodes: Any = None, time: Any = None, *, ids: Any = None, new: Any = None
    ) -> Any:
        """One batch now, with this loader's options. Any thread may call it at any time.

        The same arguments give the same batch, which follows from `seed`, or 0. With `disjoint` or
        `time_attr`, a seed's subgraph does not depend on the call's other seeds, so validation
        links may need a call of their own. The loader's position stays as it is, and `stats` count
        only the fill of a cache.

        Args:
            nodes: Node numbers, of the type of the loader's seeds; with several types, a dict by
                type. For a loader of links, their ends, of shape [2, links]; likewise by type.
            time: With `time_attr`: one time for all seeds, or one for each. By default they have
                their times as the loader's seeds do. Where those were given one by one, a new node
                has the time in its row, and any other needs `time`.
            ids: In place of `nodes`, the ids that the build's input or `new` has.
            new: At most 10,000 rows that are in no store, by table, as for `hopfeed.append`. Nodes
                may lack labels and splits. The batch is what it would be after their append.
                Without `nodes` and `ids`, the new nodes of the loader's type are the seeds.
        """
        data, options, seed = self.data, self._options, self._seeding.given or 0
        if new is not None:
            check_takes_new_rows(data._graph)
        rows = None if new is None else NewRows(new)
        seeds = parse_sampled(data, options.seeds, nodes, ids, rows is not None)
        plans = (self._ready_plan, self._plan)
        return self._on_demand.sample(data, options, plans, seed, seeds, time, rows, self.transform)

    def export_request(self, new: str, *, pin_version: bool = False) -> str:
        """The JSON with which any Flight client makes the call ``sample(new={new: rows})``.

        It is the command of a `DoExchange`, whose record batches are the rows. The reply has the
        batch's tensors under their stored names, in the plain form of the protocol. A loader whose
        batches need this process, for a `transform` or an assigned column, has no such request.

        Args:
            new: The table whose rows are the seeds.
            pin_version: Whether the rows are laid over the view's version, for as long as the
                store keeps that. By default each call takes the server's newest, until a new build.
        """
        data, own = self.data, self._options.seeds
        if not (isinstance(new, str) and new):
            raise ArgumentError(f"new is the name of a table, such as 'txn', not {new!r}")
        check_takes_new_rows(data._graph)
        if not takes_new_rows(own):
            raise ArgumentError(
                "the seeds of an exported request are its new rows, so it needs a loader of nodes "
                "of one type"
            )
        if self.transform:
            raise ArgumentError(
                "transform runs in this process, and the server's reply would lack it; export the "
                "request of a loader without one"
            )
        with self._planning_lock():
            plan = plan_beside(data, self._checked_plan(), self._plan, None, has_new=True)
        seeds = parse_sampled(data, own, None, None, has_new=True)
        return exported(data, plan, self._seeding.given or 0, seeds, new, pin_version)

    def _planning_lock(self) -> threading.Lock:
        """One thread at a time, or each would fill a cache, and might adopt outdated splits."""
        return self._planning.setdefault(os.getpid(), threading.Lock())

    def _ready_plan(self) -> Plan:
        with self._planning_lock():
            plan = self._checked_plan()
            plan.use_caches(self._caching, self.stats)
        return plan

    def _begin_epoch(self) -> Plan:
        if self._options.batching.ranks.size > 1:
            check_same_data(self.data._graph)
        # The plans of `sample` would keep values alive that the view has since dropped.
        self._on_demand = OnDemand()
        self._resolve_device()
        return self._ready_plan()

    def _plan(self, other: Options | None = None) -> Plan:
        """`other` are the options of `sample`, whose seeds have no labels or ids."""
        data = self._planned_view()
        self._options.seeds.check_in(data)
        values = {} if other else self._seed_values()
        chosen = choose_columns(data, self._node_columns, self._edge_columns)
        chosen, seed_columns = self._choose_columns(chosen)
        if other and self._labels is not None:
            # A stored `y` would pass for the task's labels.
            chosen.get(self._options.seeds.owner.key, {}).pop("y", None)
            seed_columns = [name for name in seed_columns if name != "y"]
        # The loader keeps the plans of `sample`, and a cycle would keep its cache and its server.
        assemble = partial(type(self)._assemble, weakref.proxy(self) if other else self)
        wanted = Wanted(chosen, seed_columns, values, self._extras(chosen), assemble)
        plan = Plan(data, other or self._options, wanted)
        plan.adopt({} if other else self._decided)
        # So that a cache with nothing to keep fails when the loader is made.
        self._caching.choose(plan.contents.maker.delivered)
        return plan

    def _checked_plan(self) -> Plan:
        plan = self._plan()
        if plan.indexes not in (None, self._prepared):
            self._decided = plan.prepare(self._seeding.seed)
            for warning in self._decided.get("warnings", ()):
                warnings.warn(warning, stacklevel=4)
            plan.adopt(self._decided)
            self._prepared = plan.indexes
        return plan

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received, as plain values."""
        position, sampler = self._cursor.position, self._options.batching.sampler
        state = self._seeding.state(position) | {"epoch": position.epoch, "batch": position.batch}
        if self._options.batching.ranks.size > 1:
            state |= {name: getattr(position, name) for name in _OF_RANKS}
        if sizes := self.fixed_shapes:
            state["fixed_shapes"] = sizes
        drawn = {"sampler": sampler.state(position.drawn)} if sampler and position.drawn else {}
        return state | copy.deepcopy(position.pinned or self._plan().pinned()) | drawn

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next iteration go on from a saved position, with the same batches."""
        check_keys(state)
        check_pinned(state, self._plan().pinned()["settings"], self.data._graph)
        epoch, batch = (whole_number(key, state[key], 0) for key in ("epoch", "batch"))
        position = Position(epoch, batch, seed=self._seeding.restore(state))
        batching = self._options.batching
        if batching.ranks.size > 1:
            # In the states of release 0.1, padded ranks took every step whole but the last.
            position.whole_steps = batch if batching.ranks.pad else 0
            saved = {key: state[key] for key in _OF_RANKS if key in state}
            position = dataclasses.replace(position, **saved)
        if batching.sampler and "sampler" in state:
            assert position.seed is not None
            seed, first_epoch = position.seed
            position.drawn = batching.sampler.restore(state["sampler"], seed, epoch - first_epoch)
        if shapes := self._options.shapes:
            shapes.restore(self.data, state.get("fixed_shapes"), self._hops)
        self._cursor.move_to(position)


def _parse_timeout(given: Any) -> float:
    if not (isinstance(given, float | numbers.Real) and float(given) >= 0):
        raise ArgumentError(
            f"timeout is a number of seconds, or 0 for the connection's, not {given!r}"
        )
    # For a call, infinity would mean the connection's timeout while no server is up.
    return min(float(given), sys.float_info.max)


class _OwnSampler:
    """Stands where scripts and Lightning look for `set_epoch`, and for this rank's seed count."""

    def __init__(self, loader: Loader) -> None:
        self.set_epoch, self._options = loader.set_epoch, loader._options

    def __len__(self) -> int:
        schedule, ranks = self._options.batching.schedule(None), self._options.batching.ranks
        indices = range(ranks.rank, schedule.steps * ranks.size, ranks.size)
        return sum(len(schedule.places(index)) for index in indices)
