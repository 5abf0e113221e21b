"""What the batches of one epoch share, and the request for each."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._base.cuda import SideStreams, hand_over
from .._base.errors import ArgumentError, NotFoundError
from .._base.times import to_times
from .._batches.aggregate import find_aggregated
from .._batches.batch import Attributes
from .._batches.caching import Caches
from .._batches.delivery import Delivery
from .._batches.landing import BatchLanding, Route
from .._batches.maker import BatchMaker, choose_columns
from .._batches.narrowing import narrowed_columns
from .._batches.seed_maker import Pick, SeedMaker, SeedsByType, SeedValues
from .._blocks.history_plan import HistoryPlan
from .._draws.edge_rules import EdgeRules
from .._draws.sources import Sources, find_column, flat
from .._draws.supply import Supplied, fingerprint
from .._seeds.permutation import DRAW_VERSION
from .._seeds.samplers import Drawn
from .._seeds.values import Listed, is_column, listed, seed_weights, value_settings
from .._transport.call import Call
from .._transport.connection import Connection
from .._transport.pool import BufferPool
from .._transport.reply import Field, Landing, Reply
from .._transport.visit import Send, kept_extras
from .._view.graph import Column
from .._view.storage import Local
from .seed_requests import SeedRequests

if TYPE_CHECKING:
    from .loader import Loader

# The attribute that takes a batch's history to its blocks. No column's name has a slash.
BATCH_HISTORY = "sampled/history"

# The last is by GPU: the event after which the batch is ready.
Received = tuple[Reply, Pick, Attributes, SeedsByType, dict[Any, Any]]


class Plan:
    """A loader's arguments, resolved against the view as it is now."""

    def __init__(self, loader: "Loader") -> None:
        data, seeds = loader.data, loader._seeds
        self._loader, self._seeds, self._batching = loader, seeds, loader._batching
        ends = (
            seeds.owner.key[::2]
            if seeds.owner.is_edge_type
            else [each.name for each in seeds.owners]
        )
        if hidden := [end for end in ends if end not in data.node_types]:
            raise NotFoundError(f"{seeds.argument} are of {hidden[0]!r}, which has been deleted")
        self._sources = Sources(data)
        self._rules = EdgeRules(data, loader._sampling, self._sources, seeds.owner, loader._exclude)
        self._sample: dict[str, Any] = {
            **loader._fanouts.request(data),
            **loader._sampling.request(),
            **self._rules.request(),
            **({"layout": loader._layout} if loader._layout else {}),
            "draw_version": DRAW_VERSION,
        }
        if negatives := loader._negatives:
            times = self._rules.times
            self._sample["negatives"] = negatives.request(seeds.owner, self._sources, times)
        self._requests = SeedRequests(seeds, self._batching, {"shuffle": self._batching.shuffle})
        self._take_weights()
        self._values = loader._seed_values()
        self._take_contents(self._take_times() | self._values)

        used = [*self._sources.all, *([seeds.split] if seeds.split else [])]
        self._supplied = [each for each in used if isinstance(each, Supplied)]
        stored = [each for each in used if isinstance(each, Column)] + self._seed_columns
        types = [*data._types, seeds.owner, *self._rules.types]
        self._start = data._graph.request(types, [c.path for c in self._sent + stored])
        if len(order := data._graph.edge_type_order(self._start["digests"])) > 1:
            self._start["edge_type_order"] = order

    def _take_weights(self) -> None:
        loader, given = self._loader, self._batching.input_weight
        if given is None:
            return
        weights = seed_weights(loader.data, self._seeds, given, self._sources)
        if isinstance(weights, np.ndarray):
            self._requests.weights = weights
        elif self._seeds.count:
            self._requests.order_fields = {
                "weight": weights.name,
                "num_draws": self._batching.length,
            }

    def _take_times(self) -> SeedValues:
        loader, seeds, rules = self._loader, self._seeds, self._rules
        argument, given = loader._time_argument, loader._seed_time
        if loader._sampling.time_attr is None:
            if given is not None:
                raise ArgumentError(f"{argument} needs time_attr; pass that, or leave it out")
            return {}
        if given is None:
            if seeds.owner.is_edge_type or seeds.counts or seeds.owner not in rules.times:
                raise ArgumentError(
                    f"time_attr needs {argument}: pass a time for each seed"
                    + (", or the name of a column that has them" if seeds.has_columns else "")
                )
            self._requests.fields["time_column"] = rules.times[seeds.owner].name
            return {}
        if not is_column(loader.data, seeds, argument, given):
            times, are_dates = to_times(argument, listed(seeds, argument, given))
            self._requests.times = flat(argument, times).copy()
            if are_dates:
                rules.check_dates(argument)
            return {"seed_time": Listed(self._requests.times)}
        column = self._sources.of(argument, given, "time", seeds.owner)
        if column.is_timestamp:
            rules.check_dates(argument)
        self._requests.fields["time_column"] = column.name
        if isinstance(column, Column):
            return {"seed_time": column}
        return {"seed_time": Local(column.values, seeds.owner)}

    def _take_contents(self, values: SeedValues) -> None:
        loader, data, seeds = self._loader, self._loader.data, self._seeds
        chosen = choose_columns(data, loader._node_columns, loader._edge_columns)
        chosen, seed_names = loader._choose_columns(chosen)
        format, device = loader._format, loader._device
        aggregated = find_aggregated(data, loader._aggregate)
        self._maker = BatchMaker(
            data, chosen, aggregated, loader._edge_ids, loader._sampling, format, device
        )
        if seeds.owner.is_edge_type and not seeds.has_columns:
            seed_names = ()
        self._seed_makers = {}
        for owner in seeds.owners:
            columns: SeedValues = {
                name: column for name in seed_names if (column := find_column(data, owner, name))
            }
            store = data._store_of(owner)
            delivery = Delivery(data if store is None else store, format, device)
            self._seed_makers[owner.key] = SeedMaker(
                seeds, owner, values, columns, self._batching.ranks.is_given, delivery
            )
        makers = self._seed_makers.values()
        self._requests.needs_positions = any(maker.needs_positions for maker in makers)
        self._seed_columns = [each for maker in makers for each in maker.stored]
        if names := [each.path if seeds.counts else each.name for each in self._seed_columns]:
            self._requests.fields["columns"] = names
        self._sample |= self._maker.request()
        self._history = HistoryPlan(loader, loader._history, chosen) if loader._history else None
        self._sent = self._maker.used() + (self._history.columns if self._history else [])
        self._narrowed = narrowed_columns(data, loader._transfer_dtype, self._sent)
        if dtypes := {column.path: dtype for column, dtype in self._narrowed.items()}:
            self._sample["transfer_dtypes"] = dtypes
        self._caches: Caches = {}
        # So that a cache with nothing to keep fails when the loader is made.
        loader._caching.choose(self._maker.delivered)

    def use_caches(self) -> None:
        """Fills the loader's caches if they are not yet, and leaves their rows out of requests."""
        loader = self._loader
        if not self._seeds.count:
            return
        self._caches = loader._caching.filled(
            self._maker.delivered, self._narrowed, self._ask_hottest, loader.stats, loader._timeout
        )
        sets = {each.source.column: each.nodes for each in self._caches.values()}
        self._sample |= self._maker.request([column for column in sets if not sets[column]])
        if supplied := {column.path: nodes.supplied for column, nodes in sets.items() if nodes}:
            self._sample["cached"] = {path: each.name for path, each in supplied.items()}
            self._supplied += dict.fromkeys(supplied.values())

    def _ask_hottest(self, row_bytes: dict[str, int], budget: int) -> dict[str, NDArray[np.int64]]:
        """It can take a scan of the edges for each hop, so it has no deadline."""
        sample = self._sample | {"seeds": self._requests.whole_list()}
        hottest = {"sample": sample, "row_bytes": row_bytes, "budget": budget}
        return self._seeds.owner.graph.connection.stream(
            self._start | {"hottest": hottest},
            BufferPool(0),
            lambda reply: {name: reply.arrays[name, "n_id"] for name in row_bytes},
            math.inf,
            self._resupply,
        ).result()

    def pinned(self) -> dict[str, Any]:
        """Plain values that fix the batches, for a checkpoint."""
        return {"settings": self._settings(), "digests": dict(self._start["digests"])}

    def _settings(self) -> dict[str, Any]:
        loader, seeds = self._loader, self._seeds
        settings = {
            loader._fanout_argument: loader._fanouts.setting(loader.data),
            "input_type": None if loader.data._graph.is_plain else seeds.owner.name,
            seeds.argument: seeds.fingerprint,
            **self._batching.settings(),
            **loader._sampling.settings(),
            **(loader._negatives.settings() if loader._negatives else {}),
            "exclude": loader._exclude,
            "aggregate": loader._aggregate,
            "transfer_dtype": loader._transfer_dtype,
            **self._sources.settings(),
            **self._rules.settings(),
            **value_settings(self._values),
            "draw_version": DRAW_VERSION,
        }
        times, weights = self._requests.times, self._requests.weights
        for name, values in ((loader._time_argument, times), ("input_weight", weights)):
            if values is not None:
                settings[name] = fingerprint(values)
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def indexes(self) -> list[Any] | None:
        """What the server has to prepare for, as a value to compare. None if there is nothing."""
        is_stored_links = self._seeds.owner.is_edge_type and self._seeds.ids is None
        needs = [self._sample.get(name) for name in ("edge_rules", "negatives")]
        needs += [self._requests.order_fields.get("weight"), is_stored_links]
        needs.append(kept_extras(self._history.extras if self._history else ()))
        return needs if any(needs) else None

    def _connection(self) -> Connection:
        return self._history.connection() if self._history else self._loader.data._graph.connection

    def prepare(self, seed: int) -> None:
        """Has the server build its indexes, and try the weights and the first batch's negatives."""
        batching = self._batching
        length = self._seeds.count if batching.sampler else batching.length
        places = range(min(batching.batch_size, length))
        request, _ = self._requester(seed, 0, length, None)(0, places)
        try:
            self._connection().long_action("prepare", request, self._resupply)
        except ArgumentError as error:
            arguments = self._sources.named_in(str(error))
            if not arguments and "negatives" in str(error):
                arguments = ["neg_sampling"]
            if not arguments:
                raise
            raise ArgumentError(f"in {' or '.join(arguments)}, {error}") from None

    def _resupply(self, send: Send) -> None:
        for column in self._supplied:
            column.send_again(send)

    def _ask_positions(self, request: dict[str, Any]) -> NDArray[np.int64]:
        return self._seeds.read(request | self._start, "input/position", self._resupply)

    def _requester(
        self, seed: int, epoch: int, length: int, drawn: Drawn | None
    ) -> Callable[[int, range], tuple[dict[str, Any], Pick]]:
        sample = self._sample | {"seed": seed, "epoch": epoch}
        if self._history:
            sample["extras"] = self._history.extras
        seeds_at = self._requests.of_epoch(seed, epoch, length, drawn, self._ask_positions)

        def request(index: int, places: range) -> tuple[dict[str, Any], Pick]:
            seeds, pick = seeds_at(places)
            return self._start | {"sample": sample | {"batch_index": index, "seeds": seeds}}, pick

        return request

    def starter(
        self, seed: int, epoch: int, drawn: Drawn | None
    ) -> Callable[[int], Call[Received]]:
        """Returns the function that asks for this rank's batch of one step."""
        loader, ranks = self._loader, self._batching.ranks
        schedule = self._batching.schedule(drawn)
        request_for = self._requester(seed, epoch, schedule.length, drawn)
        resupply = self._resupply if self._supplied else None
        connection, stats, history = self._connection(), loader.stats, self._history
        if history:
            history.warn_if_apart()
        # The trainer holds its last batch while it is handed the next.
        connection.batch_pool.keep_at_least(loader._prefetch + 2)
        # A pinned buffer is free again once its batch is on the GPU, apart from those of ids.
        connection.pinned_pool.keep_at_least(loader._prefetch + 1)
        of_seeds = (device for each in self._seed_makers.values() for device in each.all_devices)
        streams = SideStreams([*self._maker.all_devices, *of_seeds])
        staged = self._maker.staged() | (history.staged() if history else {})
        route = Route(loader._format, self._caches, staged, streams, connection.pinned_pool)

        def land(fields: list[Field], pool: BufferPool) -> Landing:
            return BatchLanding(fields, pool, route)

        def start(step: int) -> Call[Received]:
            index = step * ranks.size + ranks.rank
            request, pick = request_for(index, schedule.places(index))

            def convert(reply: Reply) -> Received:
                seeds = {key: each.convert(reply, pick) for key, each in self._seed_makers.items()}
                attributes = self._maker.convert(reply)
                if history:
                    attributes[None][BATCH_HISTORY] = history.convert(reply)
                return reply, pick, attributes, seeds, streams.record()

            wait = history.after_writes() if history else None
            return connection.stream(
                request,
                connection.batch_pool,
                convert,
                loader._timeout,
                resupply,
                land,
                stats,
                wait,
            )

        return start

    def finish(self, received: Received) -> Any:
        reply, pick, attributes, seeds, events = received
        if self._history:
            self._history.check()
        of_seeds = (group for each in seeds.values() for group in (each.values, each.columns))
        groups: list[dict[Any, Any]] = [reply.on_device, *attributes.values(), *of_seeds]
        hand_over(events, (value for group in groups for value in group.values()))
        self._maker.join(reply, attributes)
        for key, maker in self._seed_makers.items():
            maker.join(reply, pick, seeds[key])
        return self._loader._assemble(attributes, seeds)
