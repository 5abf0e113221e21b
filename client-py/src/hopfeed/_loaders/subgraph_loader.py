"""The base of the loaders whose batches are subgraphs without seeds, and `RandomNodeLoader`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from .._base.errors import ArgumentError
from .._batches.batch import Attributes, assemble
from .._batches.seed_maker import SeedsByType
from .._draws.selection import Selection
from .._seeds.parts import parse_part_count
from .._seeds.server_lists import ServerList, all_nodes
from .._view.data import RemoteData, checked_view
from .loader import Loader

# By reason, the shared arguments that such a loader lacks.
_REFUSED = {
    "a batch has every edge among its nodes, and no hops": (
        *("replace", "subgraph_type", "directed", "method", "layer_dependency", "weight_attr"),
        *("aggregate", "ppr_alpha", "ppr_eps"),
    ),
    "a batch has no seeds": ("disjoint", "seed_edges", "input_id", "input_weight", "num_samples"),
    "a batch has no seeds whose time would hold (for one cut-off, pass an edge_mask)": (
        *("time_attr", "input_time", "temporal_strategy", "time_window", "time_strict"),
    ),
}


def without_refused(
    loader: Loader, options: Mapping[str, Any], refused: Mapping[str, tuple[str, ...]]
) -> dict[str, Any]:
    """`refused` has names by reason. A script may pass those as None."""
    reasons = {name: reason for reason, names in refused.items() for name in names}
    for name, reason in reasons.items():
        if options.get(name) is not None:
            raise ArgumentError(
                f"{type(loader).__name__} has no {name}, since {reason}; leave it out"
            )
    return {name: value for name, value in options.items() if name not in reasons}


class SubgraphLoader(Loader):
    def __init__(
        self, data: RemoteData, nodes: ServerList, selection: Selection, /, **options: Any
    ) -> None:
        self._selection = replace(selection, has_seeds=False, holds_out_edges=True)
        options = without_refused(self, options, _REFUSED)
        super().__init__(data, [], nodes, None, subgraph_type="induced", **options)

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        return assemble(attributes, self._options.format)

    def _refuse_seeds(self, method: str) -> NoReturn:
        raise ArgumentError(
            f"{type(self).__name__} has no seeds, and so no {method}; for the subgraph among given "
            "nodes, use that of NeighborLoader(data, [], subgraph_type='induced')"
        )

    def sample(
        self, nodes: Any = None, time: Any = None, *, ids: Any = None, new: Any = None
    ) -> Any:
        """It is refused, since a batch has no seeds."""
        self._refuse_seeds("sample")

    def export_request(self, new: str, *, pin_version: bool = False) -> str:
        """It is refused, since a batch has no seeds."""
        self._refuse_seeds("export_request")


class RandomNodeLoader(SubgraphLoader):
    """PyG's `RandomNodeLoader`. An epoch cuts all nodes into parts, and yields their subgraphs.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, with any number of types.
        num_parts: A batch has this share of the nodes, rounded up.
        options: Those of torch's `DataLoader` and of `Loader`. As in PyG, the parts are random
            only with ``shuffle=True``.
    """

    def __init__(self, data: RemoteData, num_parts: int, **options: Any) -> None:
        data = checked_view(data)
        self.num_nodes = data.num_nodes
        self.num_parts = parse_part_count(data, num_parts)
        sizes = ("batch_size", "batch_sampler")
        options = without_refused(self, options, {"num_parts decides a batch's size": sizes})
        selection = Selection(
            settings={"num_parts": self.num_parts}, size_arguments=f"num_parts={self.num_parts}"
        )
        size = -(-self.num_nodes // self.num_parts)
        super().__init__(data, all_nodes(data), selection, batch_size=size, **options)
