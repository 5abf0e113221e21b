"""What a script says about the edges that may be drawn, as the fields of a request.

The server adds what the store declares, and decides which edges the request may see.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from .._base.errors import ArgumentError
from .._base.formats import to_numbers
from .._base.times import parse_window
from .._base.type_keys import TypeKey, by_type
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import Column, GraphType, out_edges_key
from .reverse_types import SPLIT_NAME, Masks, check_own_masks, is_stated, parse_reverses
from .sampling import Sampling
from .sources import Role, Source, Sources, find_column, stored_column
from .uploads import Uploaded

_EXCLUDED: dict[str, messages.Exclude] = {"self": "LINKS", "reverse": "LINKS_AND_REVERSES"}


class EdgeRules:
    """Made at the start of each epoch, from the view as it is then."""

    def __init__(
        self,
        data: RemoteData,
        sampling: Sampling,
        sources: Sources,
        seed_type: GraphType,
        exclude: str | None,
        is_timed: bool = False,
        holds_out: bool = False,
        drawn_types: Mapping[TypeKey, TypeKey] | None = None,
        is_split_anew: bool = False,
    ) -> None:
        """With `is_timed`, the declared times hold even without a `time_attr`.

        With `holds_out`, seeds that are nodes see only the training edges. `drawn_types` are as in
        `Selection`. With `is_split_anew`, `RandomLinkSplit` has taken the stored splits' place.
        """
        self._data, self._sampling, self._sources = data, sampling, sources
        self._of_links, self._exclude = seed_type.is_edge_type, exclude
        self._holds_out, self._is_split_anew = holds_out, is_split_anew
        # What the view has assigned in place of the store's times and splits.
        self.stand_ins = Sources(data, sources.in_seconds)
        self._edge_types = {
            key: each for key, each in data._graph.types.items() if each.is_edge_type
        }
        visible = [each for each in data._types if each.is_edge_type]
        hidden = [each for each in self._edge_types.values() if each not in visible]
        self._reverses = parse_reverses(data._graph, sampling.reverse_edge_types)
        self._rules: dict[GraphType, messages.EdgeRule] = defaultdict(messages.EdgeRule)
        drawn = {self._edge_types[a]: self._edge_types[b] for a, b in (drawn_types or {}).items()}
        for edges, weight in self._weights(visible, drawn).items():
            if weight:
                self._rules[edges]["weight"] = weight.name
        # By node type or edge type. None says that it has no times.
        self._times = self._by_type("time_attr", "time", data._types)
        self._assigned_times: dict[GraphType, Source] = {}
        # The request's `time`, to which the seeds' times may add.
        is_timed = is_timed or sampling.time_attr is not None
        self.time: messages.Time = self._time() if is_timed else {}
        # By edge type: its `edge_mask`, or None for all its edges, and the view's other masks.
        self._masks: dict[GraphType, Source | None] = {}
        self._assigned_masks: dict[GraphType, dict[str, Source]] = defaultdict(dict)
        if sampling.edge_mask is not True:
            self._add_masks([each for each in visible + hidden if not each.is_auxiliary])
        if drawn:
            self._pair_drawn(drawn)
        # A fan-out of 0 is all that keeps plain hops off the hidden types.
        is_plain = sampling.has_hops and not sampling.is_ranked
        # The server would take a split's list of links for a type to mirror edges into.
        is_plain &= sampling.subgraph_type != "bidirectional" or not data._graph.transforms
        if self._rules or self.time or self._of_links or holds_out or not is_plain:
            for edges in hidden:
                self._rules[edges]["ignored"] = True

    @property
    def types(self) -> list[GraphType]:
        """Those that a rule is about, hidden ones too."""
        return [edges for edges, rule in self._rules.items() if rule.keys() != {"ignored"}]

    def request(self) -> messages.SampleRequest:
        """It is empty where all edges are eligible."""
        fields: messages.SampleRequest = {}
        if self._rules:
            fields["edge_rules"] = {edges.name: rule for edges, rule in self._rules.items()}
        if self.time:
            fields["time"] = self.time
        if self._sampling.edge_mask is True or self._is_split_anew:
            fields["splits"] = "ALL"
        elif self._holds_out:
            fields["splits"] = "TRAIN"
        if self._exclude:
            fields["exclude"] = _EXCLUDED[self._exclude]
        if self._reverses:
            fields["reverse_edge_types"] = self._reverses
        if self._sampling.is_mask_one_way:
            fields["mask_reverses"] = False
        return fields

    def settings(self) -> dict[str, Any]:
        """What the other settings leave unsaid. The entry marks a state as having these."""
        sampling, rules = self._sampling, self._rules.items()
        said = {
            "mask_reverses": "False" * sampling.is_mask_one_way,
            "reverse_edge_types": self._reverses,
            "time_strict": "False" * (self._of_links and sampling.time_strict is False),
            "without time_attr": [owner.name for owner, each in self._times.items() if not each],
            "without edge_mask": sampling.edge_mask is True
            or [edges.name for edges, rule in rules if "unmasked" in rule],
        }
        said = {name: value for name, value in said.items() if value} | self.stand_ins.settings()
        has_rules = self._rules or self.time or self._of_links or not sampling.has_hops
        return {"edge_rules": said} if said or has_rules else {}

    def has_times(self, nodes: GraphType) -> bool:
        return bool(self._times.get(nodes, nodes.time_column))

    def times_of(self, owner: GraphType) -> Source | None:
        if not self.has_times(owner):
            return None
        given = self._times.get(owner) or self._assigned_times.get(owner)
        return given or owner.columns[str(owner.time_column)]

    def check_own_times(self, nodes: GraphType, argument: str) -> None:
        """For seeds that have their type's times. Rounded up, those would let the future in."""
        source = self.times_of(nodes)
        if isinstance(source, Uploaded) and source.is_rounded_up:
            raise ArgumentError(
                f"the store counts seconds, and the assigned times of {nodes.key!r} have fractions "
                f"of one, so they cannot be the seeds' too; pass the column's name as {argument}"
            )

    def take_dates(self, argument: str, name: str, in_seconds: bool) -> None:
        """For an argument that was given as dates or as a duration. The request calls it `name`."""
        self._check_dates(argument)
        if not in_seconds:
            self.time.setdefault("in_nanoseconds", []).append(name)

    def _check_dates(self, argument: str) -> None:
        for source in self._times.values():
            if source and not (source.is_timestamp or source.is_seconds):
                raise ArgumentError(
                    f"{argument} is in calendar units, and the times of {source.owner.key!r} are "
                    "plain numbers; give it, or a TaskTable's times, as numbers in their unit"
                )

    def _pair_drawn(self, drawn: Mapping[GraphType, GraphType]) -> None:
        """Sees to it that the types which are drawn from hold out what the view's own do."""
        stated = dict(self._reverses)
        masks = {each: self._masks_of(each) for each in self._edge_types.values()}
        for edges, own in drawn.items():
            if own.is_auxiliary:
                if self._sampling.edge_mask is not True:
                    check_own_masks(edges, stated, masks)
                if is_stated(edges, stated):
                    # The type is then not its own reverse either.
                    self._reverses[own.name] = ""
            elif edges.key[0] != edges.key[2]:
                # The server would not guess at a reverse that the view hides.
                self._reverses.setdefault(edges.name, own.name)

    def _masks_of(self, edges: GraphType) -> Masks:
        if edges in self._masks:
            return {"edge_mask": mask} if (mask := self._masks[edges]) else {}
        masks = edges.columns | self._assigned_masks[edges]
        return {name: each for name, each in masks.items() if SPLIT_NAME.fullmatch(name)}

    def _weights(
        self, visible: list[GraphType], drawn: Mapping[GraphType, GraphType]
    ) -> Mapping[GraphType, Source | None]:
        argument = "weight_attr"
        if not drawn:
            return self._by_type(argument, "weight", visible)
        given = Sources(self._data).by_type(
            argument, self._sampling.weight_attr, "weight", [*drawn]
        )
        self._check_one_origin(argument, given, isinstance(self._sampling.weight_attr, str))
        return {
            drawn[edges]: self._sources.moved(argument, each, drawn[edges])
            for edges, each in given.items()
        }

    def _by_type(
        self, argument: str, role: Role, owners: Sequence[GraphType]
    ) -> dict[GraphType, Source | None]:
        """Has None for the types to which a dict gives that."""
        given = getattr(self._sampling, argument)
        found: dict[GraphType, Source | None] = {}
        if isinstance(given, Mapping) and role != "weight":
            known = {owner.key: owner for owner in owners}
            named = by_type(argument, given, known, "fitting type")
            found = {known[key]: each for key, each in named.items() if each is None}
            if named and len(found) == len(named):
                return found
        sources = self._sources.by_type(argument, given, role, owners)
        self._check_one_origin(argument, sources, is_one_name=isinstance(given, str))
        return found | sources

    def _check_one_origin(
        self, argument: str, sources: Mapping[GraphType, Source], is_one_name: bool
    ) -> None:
        """An assignment to a relation leaves the copy in its reverse out of date."""

        def origin(source: Source) -> str | bool:
            return isinstance(source, Column) and (source.name if is_one_name else True)

        for one, other in combinations([each for each in sources if each.is_edge_type], 2):
            could_be_copies = one.key[::2] == other.key[::-2] and one.count == other.count
            if could_be_copies and origin(sources[one]) != origin(sources[other]):
                or_one = ", or name just one in a dict by type" if argument == "edge_mask" else ""
                raise ArgumentError(
                    f"{argument} is assigned for one of {one.key} and its reverse {other.key}, "
                    f"and stored for the other, so they may disagree; assign both{or_one}"
                )

    def _time(self) -> messages.Time:
        self._check_lone_times()
        assigned, in_seconds = self._assigned_times, self._sources.in_seconds
        for owner in self._data._types:
            name = owner.time_column
            if name and owner not in self._times and self._is_assigned(owner, name):
                assigned[owner] = self.stand_ins.of(f"the column {name!r}", name, "time", owner)
        times = self._times | assigned
        dates = [
            each.name
            for each in times.values()
            if each and each.is_timestamp and not isinstance(each, Column)
        ]
        window = self._sampling.time_window
        if window is not None and parse_window(window)[1]:
            self._check_dates("time_window")
            dates += [] if in_seconds else ["window"]
        columns = {owner.name: each.name if each else "" for owner, each in times.items()}
        return self._sampling.time(in_seconds) | {"columns": columns, "in_nanoseconds": dates}

    def _check_lone_times(self) -> None:
        """One type's column would let the future in through the others of that name."""
        data = self._data
        if column := stored_column(data, self._sampling.time_attr):
            others = [o for o in data._types if o is not column.owner and not o.time_column]
            if keys := [each.key for each in others if find_column(data, each, column.name)]:
                raise ArgumentError(
                    f"time_attr is the column of {column.owner.key!r}, and {keys} have one of that "
                    f"name too; pass {column.name!r} for all of them, or a dict by type"
                )

    def _is_assigned(self, owner: GraphType, name: str) -> bool:
        value = find_column(self._data, owner, name)
        return value is not None and value is not owner.columns.get(name)

    def _add_masks(self, owners: list[GraphType]) -> None:
        masks = self._masks = self._by_type("edge_mask", "mask", owners)
        for edges, mask in masks.items():
            self._rules[edges].update({"mask": mask.name} if mask else {"unmasked": True})
            for out in _out_edges(edges):
                own = mask and self.stand_ins.moved("edge_mask", mask, out)
                self._rules[out].update({"mask": own.name} if own else {"unmasked": True})
        if not (self._of_links or self._holds_out):
            return
        names = [name for name in self._data.keys() if name.endswith("_mask")]  # noqa: SIM118
        for edges in (each for each in owners if each not in masks):
            for name in (each for each in names if self._is_assigned(edges, each)):
                if (mask := _as_mask(self._data, edges, name)) is not None:
                    column = self.stand_ins.of(f"the column {name!r}", mask, "mask", edges)
                    self._assigned_masks[edges][name] = column
                    self._rules[edges].setdefault("split_columns", {})[name] = column.name
                    for out in _out_edges(edges):
                        own = self.stand_ins.moved(f"the column {name!r}", column, out)
                        self._rules[out].setdefault("split_columns", {})[name] = own.name


def _out_edges(edges: GraphType) -> list[GraphType]:
    """The hidden type that holds them, if the graph has it. It has the same ids."""
    out = edges.graph.types.get(out_edges_key(edges.key))
    return [out] if out else []


def _as_mask(data: RemoteData, edges: GraphType, name: str) -> Any:
    """None unless it has a boolean for each edge, or 0 and 1 as DGL's masks do."""
    value = find_column(data, edges, name)
    assert value is not None
    rows = value if isinstance(value, Column) else to_numbers(value.value)
    if tuple(rows.shape) not in ((edges.count,), (edges.count, 1)):
        return None
    if str(rows.dtype) == "bool":
        return name
    if isinstance(rows, Column) or rows.dtype.kind not in "iuf":
        return None
    mask = rows == 1
    return mask if (mask == rows).all() else None
