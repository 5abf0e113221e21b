"""Which edges of each type may be drawn: weights, times, masks and excluded links."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .._base.errors import ArgumentError
from .._base.times import parse_window
from .._base.type_keys import by_type
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .reverses import Reverses
from .sampling import Sampling
from .sources import Source, Sources, find_column, stored_column


class EdgeRules:
    """Made at the start of each epoch, from the view as it is then."""

    def __init__(
        self,
        data: RemoteData,
        sampling: Sampling,
        sources: Sources,
        seed_type: GraphType,
        exclude: str | None,
    ) -> None:
        self._sampling, self._sources = sampling, sources
        self._reverses = Reverses(data, sampling.reverse_edge_types)
        self._types = data._graph.types
        self._visible = [each for each in data._types if each.is_edge_type]
        self._hidden = [
            each for each in self._types.values() if each.is_edge_type and each not in self._visible
        ]
        self._rules: dict[GraphType, dict[str, Any]] = defaultdict(dict)
        weights = sources.by_type("weight_attr", sampling.weight_attr, "weight", self._visible)
        for edges, weight in weights.items():
            self._check_one_origin("weight_attr", weights, edges, self._reverses.twins(edges))
            self._rules[edges]["weight"] = weight.name
        # By node type or edge type.
        self.times = sources.by_type("time_attr", sampling.time_attr, "time", data._types)
        self._check_lone_times(data)
        self._check_times_of_reverses(seed_type)
        self._add_times()
        self._add_masks(seed_type.is_edge_type)
        if exclude:
            self._add_exclusion(seed_type, exclude)
        if sampling.subgraph_type == "bidirectional":
            self._add_mirrors()
        if not sampling.has_hops:
            for edges in self._hidden:
                self._rules[edges]["ignored"] = True

    @property
    def types(self) -> list[GraphType]:
        """Those that a rule is about, hidden ones too."""
        return [edges for edges, rule in self._rules.items() if rule.keys() != {"ignored"}]

    def request(self) -> dict[str, Any]:
        rules = {edges.name: rule for edges, rule in self._rules.items()}
        return {"edge_rules": rules} if rules else {}

    def settings(self) -> dict[str, Any]:
        def of(field: str) -> dict[str, Any] | None:
            rules = self._rules.items()
            return {edges.name: rule[field] for edges, rule in rules if field in rule} or None

        return {
            "mask_reverses": of("mask_reverses_of"),
            "reverse_edge_types": [of("mirror_of"), of("exclude_reversed_links")]
            if of("mirror_of") or of("exclude_reversed_links")
            else None,
        }

    def check_dates(self, argument: str) -> None:
        """For an argument that was given as dates or as a duration."""
        for source in self.times.values():
            if not source.is_timestamp:
                raise ArgumentError(
                    f"{argument} is in calendar units, and the times of {source.owner.key!r} are "
                    "plain numbers; give it as numbers in their unit"
                )

    def _check_lone_times(self, data: RemoteData) -> None:
        """One type's column would let the future in through the others, its reverse above all."""
        if column := stored_column(data, self._sampling.time_attr):
            others = [each for each in data._types if each is not column.owner]
            if keys := [each.key for each in others if find_column(data, each, column.name)]:
                raise ArgumentError(
                    f"time_attr is the column of {column.owner.key!r}, and {keys} have one of that "
                    f"name too; pass {column.name!r} for all of them, or a dict by type"
                )

    def _check_times_of_reverses(self, seed_type: GraphType) -> None:
        """A reverse without an edge's time shows that edge before it has happened."""
        given = self._sampling.time_attr
        named = (
            by_type("time_attr", given, self._types, "type") if isinstance(given, Mapping) else {}
        )
        settled = [each for each in self._visible if each in self.times or each.key in named]
        for edges in (each for each in self._visible if each in self.times):
            twins = self._reverses.twins(edges)
            self._check_one_origin("time_attr", self.times, edges, twins)
            if keys := [t.key for t in twins if t in self._visible and t not in settled]:
                raise ArgumentError(
                    f"time_attr has times for {edges.key} and none for its reverse {keys[0]}, "
                    "which would let the future in; give that type its times too, or None in a "
                    "dict by type"
                )
            if edges is seed_type:
                self._reverses.warn_of_unreached(edges, "time_attr", settled)

    def _check_one_origin(
        self,
        argument: str,
        sources: Mapping[GraphType, Source],
        edges: GraphType,
        reverses: list[GraphType],
    ) -> None:
        """An assignment to one of two twins leaves the other with values that are out of date."""
        is_one_name = isinstance(getattr(self._sampling, argument), str)

        def origin(source: Source) -> str | bool:
            return isinstance(source, Column) and (source.name if is_one_name else True)

        for reverse in reverses:
            if reverse in sources and origin(sources[reverse]) != origin(sources[edges]):
                or_one = ", or name just one in a dict by type" if argument == "edge_mask" else ""
                raise ArgumentError(
                    f"{argument} is assigned for one of {edges.key} and its reverse {reverse.key}, "
                    f"and stored for the other, so they may disagree; assign both{or_one}"
                )

    def _add_times(self) -> None:
        for edges in self._visible:
            if own := self.times.get(edges):
                self._rules[edges]["time"] = own.name
            elif of_source := self.times.get(self._types[edges.key[0]]):
                self._rules[edges]["source_time"] = of_source.name
        window = self._sampling.time_window
        if window is not None and parse_window(window)[1]:
            self.check_dates("time_window")

    def _add_masks(self, of_links: bool) -> None:
        sampling = self._sampling
        owners = self._visible + self._hidden
        masks = self._sources.by_type("edge_mask", sampling.edge_mask, "mask", owners)
        reaches_all = of_links if sampling.mask_reverses is None else sampling.mask_reverses
        for edges, mask in masks.items():
            if reaches_all:
                reverses = self._reverses.all(edges, "edge_mask")
                self._reverses.warn_of_unreached(edges, "edge_mask", [*reverses, *masks])
            else:
                reverses = self._reverses.twins(edges) if sampling.mask_reverses is None else []
            reverses = [each for each in reverses if each in self._visible or each is edges]
            twins = [each for each in self._reverses.twins(edges) if each in self._visible]
            self._check_one_origin("edge_mask", masks, edges, reverses + twins)
            if not any(each in self._visible for each in (edges, *reverses)):
                continue
            self._rules[edges]["mask"] = mask.name
            for reverse in reverses:
                self._rules[reverse].setdefault("mask_reverses_of", []).append(edges.name)

    def _add_exclusion(self, links: GraphType, exclude: str) -> None:
        reverses = []
        if exclude == "reverse":
            reverses = self._reverses.all(links, "exclude")
            self._reverses.warn_of_unreached(links, "exclude", reverses)
        # Where a type holds its own reverses, its twin holds a copy of each of those too.
        for edges in reverses if links in reverses else [links]:
            if edges in self._visible:
                self._rules[edges]["exclude_links"] = True
        for edges in reverses:
            if edges in self._visible:
                self._rules[edges]["exclude_reversed_links"] = True

    def _add_mirrors(self) -> None:
        for edges in self._visible:
            reverses = self._reverses.all(edges, "subgraph_type='bidirectional'")
            mirror = next((each for each in reverses if each in self._visible), None)
            if mirror and mirror is not edges:
                self._rules[edges]["mirror_of"] = mirror.name
            elif edges.key[0] != edges.key[2]:
                warnings.warn(
                    f"{edges.key} has no reverse edge type, so its edges stay one-way in "
                    "bidirectional batches; build the store with reverse = true",
                    stacklevel=2,
                )
