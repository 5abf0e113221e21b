"""A loader's `aggregate`: which columns the server reduces in place of sending the last hop."""

from dataclasses import dataclass
from typing import Any

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._base.formats import is_tensor
from .._draws.sampling import Sampling
from .._draws.sources import find_column
from .._view.data import RemoteData
from .._view.graph import Column, GraphType

X_AGG = "x_agg"


@dataclass(frozen=True)
class Aggregated:
    reduction: str | None
    # By edge type, the features of its sources.
    columns: dict[GraphType, Column]

    def request(self) -> dict[str, Any]:
        paths = list(dict.fromkeys(column.path for column in self.columns.values()))
        return {"aggregate": {"columns": paths, "mean": self.reduction == "mean"}} if paths else {}

    def mark(self, values: dict[str, Any]) -> None:
        """By this, `hopfeed.nn` refuses the wrong reduction, and edges that lack their last hop."""
        for name in (X_AGG, "edge_index") if self.reduction else ():
            if is_tensor(values.get(name)):
                values[name].hopfeed_aggregate = self.reduction


def parse_aggregate(given: Any, sampling: Sampling, hops: int) -> str | None:
    if given is None:
        return None
    aggregate = one_of("aggregate", given, ("mean", "sum"))
    if not sampling.has_hops:
        raise ArgumentError(
            "aggregate replaces the last hop, so it cannot be combined with "
            f"{sampling.subgraph_argument}; leave one out"
        )
    if not hops:
        raise ArgumentError("aggregate replaces the last hop, and there is none; give a fan-out")
    return aggregate


def find_aggregated(data: RemoteData, reduction: str | None) -> Aggregated:
    """An edge type whose sources never had features is left out."""
    if reduction is None:
        return Aggregated(None, {})
    types, found = data._graph.types, {}
    for key in data.edge_types:
        sources = types[key[0]]
        x = find_column(data, sources, "x")
        if isinstance(x, Column):
            found[types[key]] = x
        elif x or "x" in sources.columns:
            whose = "x" if data._graph.is_plain else f"the x of {sources.name!r}"
            state = "was assigned in this process" if x else "has been deleted"
            remedy = "store it with `hopfeed add`" if x else "keep it"
            raise ArgumentError(
                f"aggregate is done by the server over a stored x, and {whose} {state}; "
                f"{remedy}, or leave aggregate out"
            )
    if not found:
        raise ArgumentError(
            "aggregate needs edges whose sources have a stored x; for a column of another name, "
            "assign data.x = data.NAME"
        )
    return Aggregated(reduction, found)


def block_key(edge_type: tuple[str, ...]) -> str:
    """Several edge types may lead to one node type, whose frame then holds all their rows."""
    return "/".join((X_AGG, *edge_type))
