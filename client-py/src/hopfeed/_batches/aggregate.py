"""A loader's `aggregate`: which columns the server reduces in place of sending the last hop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._base.formats import is_tensor
from .._draws.fanouts import Fanouts
from .._draws.sampling import Sampling
from .._draws.sources import find_column
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import Column, GraphType

X_AGG = "x_agg"


@dataclass(frozen=True)
class Aggregated:
    reduction: str | None
    # By edge type, the features of its sources.
    columns: dict[GraphType, Column]

    def request(self) -> messages.SampleRequest:
        paths = list(dict.fromkeys(column.path for column in self.columns.values()))
        return {"aggregate": {"columns": paths, "mean": self.reduction == "mean"}} if paths else {}

    def with_last_hop(self, counts: list[int]) -> list[int]:
        """PyG's trimming counts hops from the last, so the one that was reduced stays, as 0."""
        return [*counts, 0] if self.reduction else counts

    def mark(self, values: dict[str, Any]) -> None:
        """By this, `hopfeed.nn` refuses the wrong reduction, and edges that lack their last hop."""
        for name in (X_AGG, "edge_index") if self.reduction and X_AGG in values else ():
            if is_tensor(values.get(name)):
                values[name].hopfeed_aggregate = self.reduction


def loaders_reduction(tensor: Any) -> str | None:
    """What `Aggregated.mark` has put on it. A copy loses the mark."""
    return getattr(tensor, "hopfeed_aggregate", None)


def parse_aggregate(given: Any, sampling: Sampling, hops: int) -> str | None:
    if given is None:
        return None
    aggregate = one_of("aggregate", given, ("mean", "sum"))
    if not sampling.has_hops:
        raise ArgumentError(
            "aggregate replaces the last hop, so it cannot be combined with "
            f"{sampling.subgraph_argument}; leave one out"
        )
    if sampling.is_ranked:
        raise ArgumentError(
            "aggregate reduces over drawn edges, so it cannot be combined with method='ppr'; leave "
            "one out"
        )
    if not hops:
        raise ArgumentError("aggregate replaces the last hop, and there is none; give a fan-out")
    return aggregate


def find_aggregated(data: RemoteData, reduction: str | None, fanouts: Fanouts) -> Aggregated:
    """An edge type that draws nothing in the last hop loses nothing, so it needs no features."""
    if reduction is None:
        return Aggregated(None, {})
    types, found = data._graph.types, {}
    for key in data.edge_types:
        sources = types[key[0]]
        x = find_column(data, sources, "x")
        if isinstance(x, Column):
            found[types[key]] = x
        elif data._graph.is_plain or fanouts.by_edge_type[key][-1]:
            raise _no_stored_x(data, key, is_assigned=x is not None)
    if not found:
        raise ArgumentError(
            "aggregate needs edges whose sources have a stored x; for a column of another name, "
            "assign data[TYPE].x = data[TYPE].NAME"
        )
    return Aggregated(reduction, found)


def can_aggregate(data: RemoteData, sampling: Sampling, fanouts: Fanouts) -> bool:
    try:
        find_aggregated(data, parse_aggregate("mean", sampling, fanouts.hops), fanouts)
    except ArgumentError:
        return False
    return True


def _no_stored_x(data: RemoteData, key: tuple[str, ...], is_assigned: bool) -> ArgumentError:
    if is_assigned:
        state, remedy = "was assigned in this process", "store it with `hopfeed add`"
    elif "x" in data._graph.types[key[0]].columns:
        state, remedy = "has been deleted", "keep it"
    else:
        state, remedy = "does not exist", "store one, assign a stored column as x"
    whose = "x"
    if not data._graph.is_plain:
        whose = f"the last hop of {key} would be lost, since the x of {key[0]!r}"
        remedy += ", give that edge type a fan-out of 0 in the hop farthest from the seeds"
    return ArgumentError(
        f"aggregate is done by the server over a stored x, and {whose} {state}; {remedy}, or "
        "leave aggregate out"
    )


def transform_both(transform: Callable[[Any], Any], batch: Any) -> Any:
    """Refuses a transform that changes the values of `x` and passes over those in `x_agg`."""
    before = [(x, x._version, x_agg, x_agg._version) for x, x_agg in _rows_and_aggregates(batch)]
    batch = transform(batch)
    for new_x, new_agg in _rows_and_aggregates(batch):
        for x, version, x_agg, agg_version in before:
            if new_agg is not x_agg or x_agg._version != agg_version:
                continue
            is_alike = (new_x.shape, new_x.dtype, new_x.device) == (x.shape, x.dtype, x.device)
            if x._version != version or (new_x is not x and is_alike and not new_x.equal(x)):
                raise ArgumentError(
                    "transform changed x, and x_agg is still of the stored rows; store the "
                    "transformed rows, transform x_agg too, or leave aggregate out"
                )
    return batch


def _rows_and_aggregates(batch: Any) -> list[tuple[Any, Any]]:
    """Each `x_agg` with the `x` of its sources, where torch counts their edits."""
    if hasattr(type(batch), "edge_types"):
        stores = [(batch[key[0]], batch[key]) for key in batch.edge_types]
    else:
        stores = [(batch, batch)]
    pairs: list[tuple[Any, Any]] = [
        (getattr(nodes, "x", None), getattr(edges, X_AGG, None)) for nodes, edges in stores
    ]
    return [pair for pair in pairs if all(is_tensor(v) and not v.is_inference() for v in pair)]


def block_key(edge_type: tuple[str, ...]) -> str:
    """Several edge types may lead to one node type, whose frame then holds all their rows."""
    return "/".join((X_AGG, *edge_type))
