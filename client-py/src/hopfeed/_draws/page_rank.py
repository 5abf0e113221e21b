"""`method="ppr"`: each hop takes its targets' nodes of the highest personalised PageRank."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._base.errors import ArgumentError
from .._transport import messages
from .._view.data import RemoteData
from .._view.graph import GraphType
from .fanouts import Fanouts
from .sampling import Sampling
from .selection import Selection

PPR_WEIGHT = "ppr_weight"
_RELATION = "ppr"
_DEFAULT_ALPHA, _DEFAULT_EPS = 0.15, 1e-4


def check_ranked(sampling: Sampling, edge_columns: Any, fixed_shapes: Any) -> None:
    if fixed_shapes:
        raise ArgumentError(
            "fixed_shapes does not pad the ranked pairs of method='ppr'; leave one out"
        )
    lists = edge_columns.values() if isinstance(edge_columns, Mapping) else [edge_columns]
    if any(lists) and not sampling.has_stored_edges:
        raise ArgumentError(
            "the edges of method='ppr' are not stored ones, so they have no edge_columns; leave "
            "those out, or use a NeighborLoader with subgraph_type='induced'"
        )


def by_page_rank(
    selection: Selection, fanouts: Fanouts, argument: str, sampling: Sampling
) -> Selection:
    """`argument` is what the loader calls its fan-outs."""
    alpha: Any = _DEFAULT_ALPHA if sampling.ppr_alpha is None else sampling.ppr_alpha
    eps: Any = _DEFAULT_EPS if sampling.ppr_eps is None else sampling.ppr_eps
    if not (isinstance(alpha, numbers.Real) and 0.001 <= float(alpha) < 1):
        raise ArgumentError(
            "ppr_alpha is the chance of going back to the target, from 0.001 to below 1, not "
            f"{alpha!r}"
        )
    if not (isinstance(eps, numbers.Real) and 1e-9 <= float(eps) <= 1):
        raise ArgumentError(f"ppr_eps is a number from 1e-9 to 1, not {eps!r}")
    top, *others = list(fanouts.by_edge_type.values()) or [[0] * fanouts.hops]
    if any(each != top for each in others):
        raise ArgumentError(
            f"method='ppr' ranks nodes along all edge types at once, so {argument} cannot differ "
            "by type; give one list, and delete from the view the edge types not to follow"
        )
    page_rank = messages.PageRank(top=top, alpha=float(alpha), epsilon=float(eps))
    return replace(
        selection,
        fields={"page_rank": page_rank, "fanout": [], "edge_fanouts": {}},
        settings={**selection.settings, "ppr_alpha": float(alpha), "ppr_eps": float(eps)},
        size_arguments=f"this batch_size, {argument} and ppr_eps",
    )


def ranked_tensors(data: RemoteData, is_induced: bool) -> dict[GraphType, dict[str, str]]:
    """For each pair of node types that a path joins: by attribute, its tensors in a reply."""
    if taken := [key for key in data.edge_types if key[1] == _RELATION]:
        raise ArgumentError(
            f"method='ppr' names its edge types as the stored {taken[0]} is named; build the store "
            "with another name for that relation"
        )
    joined, names = {key[::2] for key in data.edge_types}, data.node_types
    for middle in names:
        before = [each for each in names if (each, middle) in joined]
        after = [each for each in names if (middle, each) in joined]
        joined.update((source, target) for source in before for target in after)
    ends = "ppr_edge_index" if is_induced else "edge_index"
    tensors = {ends: "sampled/ppr_edges", PPR_WEIGHT: "sampled/ppr_weight"}
    return {
        GraphType(data._graph, {"name": f"{source}/{_RELATION}/{target}"}): tensors
        for source in names
        for target in names
        if (source, target) in joined
    }
