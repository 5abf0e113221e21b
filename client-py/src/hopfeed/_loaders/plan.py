"""What the requests of one epoch share, and the call for each batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.errors import ArgumentError, LimitError
from .._batches.caching import Caching
from .._batches.row_cache import Caches
from .._core import DRAW_VERSION
from .._draws.edge_rules import EdgeRules
from .._draws.sources import Source, Sources, counts_seconds
from .._draws.uploads import Uploaded, fingerprint, uploads
from .._seeds.sampled import Sampled
from .._seeds.samplers import Drawn
from .._seeds.schedule import GivenBatches, Schedule
from .._seeds.values import value_settings
from .._transport import messages
from .._transport.bottleneck import Setup
from .._transport.stats import Stats
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .contents import Contents, Wanted
from .feed import Feed, PendingBatch
from .new_rows import NewRows
from .options import Options
from .seed_requests import SeedRequests
from .setup import find_setup

# Of more links than this that the client holds, an even sample stands for all.
_LINKS_SHOWN = 4096


class Plan:
    """A loader's options, resolved against the view as it is now."""

    def __init__(self, data: RemoteData, options: Options, wanted: Wanted) -> None:
        seeds, batching = options.seeds, options.batching
        self.options, self.extras = options, wanted.extras
        self._data, self._seed_values = data, wanted.seed_values
        self._sources = sources = Sources(data, counts_seconds(data, options.sampling.time_attr))
        self._rules = EdgeRules(
            data,
            options.sampling,
            sources,
            seeds.owner,
            options.exclude,
            holds_out=options.selection.holds_out_edges,
            drawn_types=options.selection.drawn_types,
            is_split_anew=not seeds.split and all(map(data._graph.has_split, seeds.owners)),
        )
        self.requests = SeedRequests(seeds, batching, {"shuffle": batching.shuffle})
        self.requests.take_weights(data, sources)
        times = self.requests.take_times(data, options, sources, self._rules)
        self._sample = self._how_to_draw()
        self.contents = Contents(data, options, wanted, times)
        self._ask_for_contents()
        # It may take long, so the arguments are checked first.
        self.requests.take_communities(data)
        self._caches: Caches = {}
        self.setup = Setup()

        used = [*sources.all, *self._rules.stand_ins.all, *seeds.sources]
        self._uploaded = [each for each in used if isinstance(each, Uploaded)]
        stored = [each for each in used if isinstance(each, Column)]
        columns = self.contents.columns + stored + self.contents.seed_columns
        types = [*data._types, *seeds.owners, seeds.list_owner, *self._rules.types]
        self._start = data._graph.request(types, [column.path for column in columns])
        # The script may edit these in place, after which the plan no longer holds.
        self.reads_held_values = bool(self._uploaded) or self.contents.maker.has_containers
        self.adopt({})

    def adopt(self, decided: dict[str, Any]) -> None:
        """Takes over what the server chose in `prepare`, so that every batch has the same."""
        graph, digests = self._data._graph, self._start["digests"]
        used = [name for name in decided.get("digests", ()) if name in graph.digests]
        digests |= {name: graph.digests[name] for name in used}
        if len(order := graph.edge_type_order(digests)) > 1:
            self._start["edge_type_order"] = order
        if self.options.seeds.owner.is_edge_type and "splits" in decided:
            self._sample["splits"] = decided["splits"]

    def _how_to_draw(self) -> messages.SampleRequest:
        options = self.options
        fields = options.fanouts.request(self._data) | options.sampling.request()
        fields |= self._rules.request() | {"draw_version": DRAW_VERSION}
        if options.layout:
            fields["layout"] = options.layout
        if negatives := options.negatives:
            fields["negatives"] = negatives.request(options.seeds.owners, self._sources)
        return fields | options.selection.fields

    def _ask_for_contents(self) -> None:
        contents, has_types = self.contents, self.options.seeds.counts
        self.requests.needs_positions = contents.needs_positions
        if names := [each.path if has_types else each.name for each in contents.seed_columns]:
            self.requests.fields["columns"] = names
        if has_types and self.options.seeds.owner.is_edge_type:
            # The links of `Loader.sample` may lack some, or have them in another order.
            self.requests.fields["edge_types"] = [each.name for each in has_types]
        self._sample |= contents.maker.request()
        if dtypes := {column.path: dtype for column, dtype in contents.quantized.items()}:
            self._sample["transfer_dtypes"] = dtypes

    def use_caches(self, caching: Caching, stats: Stats) -> None:
        """Fills the caches if they are not yet, and leaves their rows out of requests."""
        if not self.options.seeds.count:
            return
        maker, quantized = self.contents.maker, self.contents.quantized
        self._leave_out(
            caching.filled(
                maker.delivered, quantized, self._ask_hottest, stats, self.options.timeout
            )
        )
        self.setup = find_setup(
            self._data, self.options, self.contents, self._caches, caching.is_asked_for
        )

    def _leave_out(self, caches: Caches) -> None:
        self._caches = caches
        sets = {each.source.column: each.nodes for each in caches.values()}
        self._sample |= self.contents.maker.request([column for column in sets if not sets[column]])
        if uploaded := {column.path: nodes.uploaded for column, nodes in sets.items() if nodes}:
            self._sample["cached"] = {path: each.name for path, each in uploaded.items()}
            self._uploaded += dict.fromkeys(uploaded.values())

    def follow(self, own: "Plan", has_new_rows: bool = False) -> None:
        """For other seeds than a loader's: takes over the edges that it sees, and its caches."""
        self.extras.is_on_demand = True
        self.adopt({"digests": own._start["digests"]})
        if time := self._sample.get("time"):
            time |= {"strict": own._sample["time"].get("strict")}
        # Where the loader's links see all edges, the engine judges each call by its own links.
        if own._sample.get("splits", "ALL") != "ALL":
            self._sample["splits"] = own._sample["splits"]
        columns = {each.column for each in self.contents.maker.delivered}
        caches = {key: each for key, each in own._caches.items() if each.source.column in columns}
        if has_new_rows:
            # A column that is cached whole is never sent, so it would lack them. They may also move
            # the levels of int4, for which the cached codes would then be wrong.
            caches = {
                key: each for key, each in caches.items() if each.nodes and not each.field.levels
            }
        self._leave_out(caches)

    def separate_seeds(self) -> None:
        """In a disjoint batch, a seed's draws then go by its original id, and by no other seed."""
        # The draws of `revisit` go by their place in the batch.
        is_separable = not self._sample.get("revisit")
        self._sample["independent"] = self.options.sampling.disjoint and is_separable

    @property
    def has_uploads(self) -> bool:
        return bool(self._uploaded)

    def times_of(self, nodes: GraphType) -> Source | None:
        return self._rules.times_of(nodes)

    def splits_for(self, sampled: Sampled, new: NewRows | None) -> messages.Splits | None:
        """For `Loader.sample`: those that keep each held-out link out. None for the plan's own."""
        links, own = sampled.seeds, self._sample.get("splits", "ALL")
        if (
            not links.owner.is_edge_type
            or own == "TRAIN"
            or self.options.sampling.edge_mask is True
        ):
            return None
        # This saves a call, but a `History` has to know the answer beforehand.
        if own == "ALL" and not self.extras.has_tables:
            return "BY_EACH_LINK"
        about = self._about_links(sampled.request())
        about |= {"splits": "BY_EACH_LINK", "independent": self._sample["independent"]}
        request = self._start | {"sample": about, "new_rows": new.request() if new else []}
        decided = self._prepared(request).get("splits", "ALL")
        return own if decided == "ALL" else decided

    def _ask_hottest(self, row_bytes: dict[str, int], budget: int) -> dict[str, NDArray[np.int64]]:
        """It can take a scan of the edges for each hop, so it has no deadline."""
        sample = self._sample | {"seeds": self.requests.whole_list()}
        hottest = messages.HottestRequest(sample=sample, row_bytes=row_bytes, budget=budget)
        options = _core.CallOptions(is_patient=True, uploads=uploads(self._uploaded))
        reply = self._data._graph.connection.get(self._start | {"hottest": hottest}, None, options)
        return {name: reply.arrays[name, "n_id"] for name in row_bytes}

    def _edge_rules(self) -> dict[str, Any]:
        """Empty unless the requests have a rule for some type, other than that it is hidden."""
        rules = {edges.name: self._sample["edge_rules"][edges.name] for edges in self._rules.types}
        return rules and rules | {"mask_reverses": self._sample.get("mask_reverses")}

    def pinned(self) -> dict[str, Any]:
        """Plain values that fix the batches, for a checkpoint."""
        graph = self._data._graph
        # What the steps make follows from these, and `connect` can look only for stored data.
        digests = graph.stored_digests(self._start["digests"])
        pinned = {"settings": self._settings(), "digests": digests, "version": graph.version}
        return pinned | ({"transforms": steps} if (steps := graph.steps_of_view) else {})

    def _settings(self) -> dict[str, Any]:
        options, seeds = self.options, self.options.seeds
        settings = {
            options.fanout_argument: options.fanouts.setting(self._data),
            "input_type": None if self._data._graph.is_plain else seeds.owner.name,
            seeds.argument: seeds.fingerprint,
            **options.batching.settings(),
            **options.sampling.settings(),
            **(options.negatives.settings() if options.negatives else {}),
            "exclude": options.exclude,
            "aggregate": options.aggregate,
            "transfer_dtype": options.transfer_dtype,
            **self._sources.settings(),
            **self._rules.settings(),
            **value_settings(self._seed_values),
            **options.selection.settings,
            "draw_version": DRAW_VERSION,
        }
        if communities := self.requests.communities:
            settings["cluster"] = communities.fingerprint
        times, weights = self.requests.times, self.requests.weights
        for name, values in ((options.time_argument, times), ("input_weight", weights)):
            if values is not None:
                settings[name] = fingerprint(values)
        return {name: value for name, value in settings.items() if value is not None}

    @property
    def indexes(self) -> list[Any] | None:
        """What the server has to prepare for, as a value to compare. None if there is nothing."""
        options = self.options
        needs: list[Any] = [self._rules.request(), self._sample.get("negatives")]
        needs += [self.requests.order_fields.get("weight"), options.seeds.owner.is_edge_type]
        needs.append(options.sampling.subgraph_type == "bidirectional")
        needs.append(options.selection.size_arguments)
        # int4 needs its features' ranges, and any dtype may erase features.
        needs.append(options.transfer_dtype and self._sample.get("transfer_dtypes"))
        needs.append(
            [each for each in self.extras.requests if each.get("neighborhood", {}).get("keep")]
        )
        return needs if any(needs) else None

    def prepare(self, seed: int) -> dict[str, Any]:
        """Has the server build its indexes, and try the weights and the first batch's negatives.

        Returns what it has decided, for `adopt`.
        """
        if (links := self.options.seeds).owner.is_edge_type:
            shown = links.request(None if links.ids is None else links.spread(_LINKS_SHOWN))
            self.adopt(self._prepared(self._start | {"sample": self._about_links(shown)}))
        batching = self.options.batching
        length = self.options.seeds.count if batching.sampler else batching.length
        places = range(min(batching.batch_size, length))
        seeds, _ = self.requests.of_epoch(seed, 0, length, None, self._ask_positions)(places)
        sample = self._of_epoch(seed, 0) | {"seeds": seeds}
        if arguments := self.options.selection.size_arguments:
            self._try_size(sample, arguments)
        decided = self._prepared(self._start | {"sample": sample})
        return decided | {"digests": self._start["digests"] | decided.get("digests", {})}

    def _try_size(self, sample: messages.SampleRequest, arguments: str) -> None:
        """It leaves out the columns, and the norms, which take many batches to count."""
        bare = sample | {"node_columns": {}, "edge_columns": {}, "transfer_dtypes": {}}
        bare.pop("norms", None)
        request = self._start | {"sample": bare}
        options = _core.CallOptions(is_patient=True, uploads=uploads(self._uploaded))
        try:
            self._prepared(request)
            self.extras.connection().get(request, None, options)
        except LimitError as error:
            raise LimitError(f"with {arguments}, {error}") from None

    def _about_links(self, seeds: messages.Seeds) -> messages.SampleRequest:
        """Asks which splits the links may see. One batch could be judged otherwise than all."""
        rules = self._rules.request()
        rules.pop("time", None)
        return rules | {"seeds": seeds | {"batch_size": 1}}

    def _prepared(self, request: messages.Request) -> dict[str, Any]:
        try:
            return self.extras.connection().prepare(request, uploads(self._uploaded))
        except ArgumentError as error:
            # The server names a column, and the script may know it only as an argument.
            used = (self._sources, self._rules.stand_ins)
            if not (arguments := [name for each in used for name in each.giving(error._subject)]):
                raise
            raise ArgumentError(f"in {' or '.join(arguments)}, {error}") from None

    def _ask_positions(self, request: messages.Request) -> NDArray[np.int64]:
        return self.options.seeds.read(request | self._start, "input/position", self._uploaded)

    def _of_epoch(self, seed: int, epoch: int) -> messages.SampleRequest:
        return self._sample | {"seed": seed, "epoch": epoch, "extras": self.extras.requests}

    def request(self, seed: int, epoch: int) -> messages.Request:
        """It lacks only a batch's seeds."""
        return self._start | {"sample": self._of_epoch(seed, epoch)}

    def feed(
        self, seed: int, epoch: int, stats: Stats, splits: messages.Splits | None = None
    ) -> Feed:
        fields = self.request(seed, epoch)
        sample = fields["sample"]
        if splits:
            sample["splits"] = splits
        self.extras.before_epoch(self._edge_rules(), sample.get("splits", "ALL"))
        pool = self._data._graph.connection.pool
        # The trainer holds its last batch while it is handed the next.
        pool.keep_at_least(self.options.prefetch + 2)
        request = _core.Request(fields)
        columns = uploads(self._uploaded)
        options = partial(_core.CallOptions, timeout=self.options.timeout, uploads=columns)
        return Feed(self.contents, request, self._caches, pool, options, stats)

    def starter(
        self,
        seed: int,
        epoch: int,
        drawn: Drawn | None,
        schedule: Schedule | GivenBatches,
        stats: Stats,
    ) -> Callable[[int], PendingBatch]:
        """Returns the function that asks for this rank's batch of one step."""
        seeds_at = self.requests.of_epoch(seed, epoch, schedule.length, drawn, self._ask_positions)
        feed, ranks = self.feed(seed, epoch, stats), self.options.batching.ranks

        def start(step: int) -> PendingBatch:
            index = step * ranks.size + ranks.rank
            return feed.start(index, *seeds_at(schedule.places(index)))

        return start
