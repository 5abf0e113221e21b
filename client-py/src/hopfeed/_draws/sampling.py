"""The arguments that say how neighbours are drawn, checked against each other."""

from dataclasses import dataclass
from typing import Any

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._base.times import parse_window
from .._transport import messages

_LAYOUTS: dict[str, messages.Layout] = {
    "directional": "DIRECTIONAL",
    "bidirectional": "BIDIRECTIONAL",
    "induced": "INDUCED",
}


@dataclass(kw_only=True)
class Sampling:
    """Its fields are the loader's arguments of the same names."""

    replace: bool
    subgraph_type: str
    directed: bool
    disjoint: bool
    method: str
    layer_dependency: bool
    weight_attr: Any
    time_attr: Any
    temporal_strategy: str
    time_window: Any
    # With None, it follows from how the seeds' times are given.
    time_strict: bool | None
    edge_mask: Any
    mask_reverses: bool | None
    reverse_edge_types: Any
    seed_edges: bool
    ppr_alpha: Any = None
    ppr_eps: Any = None

    def __post_init__(self) -> None:
        self.subgraph_type = one_of("subgraph_type", self.subgraph_type, tuple(_LAYOUTS))
        if not self.directed:
            if self.subgraph_type == "bidirectional":
                raise ArgumentError("directed=False means subgraph_type='induced'; keep one")
            self.subgraph_type = "induced"
        self.method = one_of("method", self.method, ("neighbor", "labor", "ppr"))
        self.temporal_strategy = one_of(
            "temporal_strategy", self.temporal_strategy, ("uniform", "last")
        )
        self._check_needs()
        if self.is_ranked:
            self._check_ranked()
        self.disjoint = bool(self.disjoint) or self.time_attr is not None

    def _check_needs(self) -> None:
        has_time, is_labor = self.time_attr is not None, self.method == "labor"
        for argument, is_given, needed, is_met in (
            ("temporal_strategy", self.temporal_strategy == "last", "time_attr", has_time),
            ("time_window", self.time_window is not None, "time_attr", has_time),
            ("time_strict", self.time_strict, "time_attr", has_time),
            ("layer_dependency", self.layer_dependency, "method='labor'", is_labor),
            ("ppr_alpha", self.ppr_alpha is not None, "method='ppr'", self.is_ranked),
            ("ppr_eps", self.ppr_eps is not None, "method='ppr'", self.is_ranked),
            ("mask_reverses", self.mask_reverses, "edge_mask", self.edge_mask is not None),
        ):
            if is_given and not is_met:
                raise ArgumentError(f"{argument} needs {needed}; pass that, or leave it out")
        refused = {"disjoint": self.disjoint, "time_attr": has_time, "replace": self.replace}
        if is_labor and (names := [name for name, is_given in refused.items() if is_given]):
            raise ArgumentError(
                f"method='labor' shares draws between nodes, so it cannot be combined with "
                f"{' or '.join(names)}; leave one out"
            )

    def _check_ranked(self) -> None:
        refused = {
            "replace": self.replace,
            "temporal_strategy='last'": self.temporal_strategy == "last",
            "subgraph_type='bidirectional'": self.subgraph_type == "bidirectional",
            "seed_edges": self.seed_edges,
        }
        if names := [name for name, is_given in refused.items() if is_given]:
            raise ArgumentError(
                "method='ppr' ranks nodes and draws no edges, so it cannot be combined with "
                f"{' or '.join(names)}; leave one out"
            )

    @property
    def is_ranked(self) -> bool:
        return self.method == "ppr"

    @property
    def has_stored_edges(self) -> bool:
        """Whether a batch has any of the graph's own edges."""
        return not self.is_ranked or self.subgraph_type == "induced"

    @property
    def has_hops(self) -> bool:
        return self.subgraph_type == "directional"

    @property
    def is_mask_one_way(self) -> bool:
        return self.mask_reverses is not None and not self.mask_reverses

    @property
    def subgraph_argument(self) -> str:
        """As it was given, for a message."""
        return f"subgraph_type={self.subgraph_type!r}" if self.directed else "directed=False"

    def request(self) -> messages.SampleRequest:
        labor: messages.Method = "LABOR_ACROSS_HOPS" if self.layer_dependency else "LABOR"
        return {
            "replace": bool(self.replace),
            "layout": _LAYOUTS[self.subgraph_type],
            "method": labor if self.method == "labor" else "NEIGHBOR",
            "disjoint": self.disjoint,
            "seed_edges": bool(self.seed_edges),
        }

    def time(self, in_seconds: bool = False) -> messages.Time:
        time: messages.Time = {"last": self.temporal_strategy == "last"}
        if self.time_strict is not None:
            time["strict"] = bool(self.time_strict)
        if self.time_window is not None:
            time["window"] = parse_window(self.time_window, in_seconds)[0]
        return time

    def settings(self) -> dict[str, Any]:
        time = self.time()
        return {
            "replace": bool(self.replace),
            "subgraph_type": None if self.has_hops else self.subgraph_type,
            "disjoint": self.disjoint or None,
            "method": None if self.method == "neighbor" else self.method,
            "layer_dependency": bool(self.layer_dependency) or None,
            "temporal_strategy": "last" if time["last"] else None,
            "time_window": time.get("window"),
            "time_strict": time.get("strict") or None,
        }
