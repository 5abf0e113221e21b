"""`ShaDowKHopSampler`, for shaDow-GNN (Zeng and others, 2021)."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from .._base.arguments import whole_number
from .._base.cuda import pin_values
from .._batches.batch import Attributes, assemble
from .._batches.maker import Chosen
from .._batches.seed_maker import SeedsByType
from .._draws.selection import Selection
from .._draws.sources import find_column
from .._view.data import RemoteData, checked_view
from .loader import Loader
from .subgraph_loader import without_refused

_REFUSED = {
    "each root has an induced subgraph of its own": (
        *("subgraph_type", "directed", "disjoint", "method", "layer_dependency", "aggregate"),
        "seed_edges",
    )
}


class ShaDowKHopSampler(Loader):
    """PyG's `ShaDowKHopSampler`. Each root has an induced subgraph of its own.

    A batch has `root_n_id`, `batch` and `ptr`, and `y` for the roots alone.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`. As in PyG, what is assigned to it later
            does not reach the batches.
        depth: The hops from each root.
        num_neighbors: In-edges to draw for each node at each hop; -1 for all.
        node_idx: The roots, as `input_nodes` of `NeighborLoader`.
        replace: Whether a node with more in-edges than that may draw one twice.
        options: Those of torch's `DataLoader` and of `Loader`, and `input_time`.
    """

    _seeds_argument = "node_idx"

    def __init__(
        self,
        data: RemoteData,
        depth: int,
        num_neighbors: int,
        node_idx: Any = None,
        replace: bool = False,
        **options: Any,
    ) -> None:
        data = copy.copy(checked_view(data))
        self.depth = whole_number("depth", depth, 0, 8)
        self.num_neighbors = whole_number("num_neighbors", num_neighbors, -1, 63)
        self.replace = replace
        options = {"input_time": None, "time_attr": None} | without_refused(self, options, _REFUSED)
        seeds, options = self._take_nodes(data, node_idx, options)
        sizes = f"depth={self.depth}, num_neighbors={self.num_neighbors}"
        self._selection = Selection(
            fields={"revisit": True, "sort_nodes": True},
            settings={"depth": self.depth},
            size_arguments=f"{sizes}, batch_size={options.get('batch_size', 1)}",
            holds_out_edges=True,
        )
        super().__init__(
            data,
            [self.num_neighbors] * self.depth,
            seeds,
            options.pop("input_time"),
            replace=replace,
            subgraph_type="induced",
            disjoint=True,
            **options,
        )

    def _choose_columns(self, chosen: Chosen) -> tuple[Chosen, Collection[str]]:
        owners = self._options.seeds.owners
        labelled = [o for o in owners if "y" in chosen[o.key] and find_column(self.data, o, "y")]
        for key in (owner.key for owner in labelled):
            chosen[key] = {name: None for name in chosen[key] if name != "y"}
        return chosen, ["y"] if labelled else []

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        is_plain = self.data._graph.is_plain
        for key, own in seeds.items():
            of_nodes = attributes[None if is_plain else key]
            of_nodes.update(own.columns | own.values, batch_size=own.count - own.num_padded)
        count = sum(own.count for own in seeds.values())
        for key in self.data.node_types:
            of_nodes = attributes[None if is_plain else key]
            of_nodes["ptr"] = _pointers(of_nodes["batch"], count)
            if self._options.pins:
                pin_values(of_nodes)
        return assemble(attributes, self._options.format, count)


def _pointers(batch: Any, count: int) -> Any:
    """Where each subgraph starts, and the last one ends. The host does not wait for a GPU."""
    if isinstance(batch, np.ndarray):
        return np.searchsorted(batch, np.arange(count + 1))
    import torch

    if batch.is_cpu:
        # torch's own would wake its threads, which then spin on the sampler's cores.
        return torch.from_numpy(_pointers(batch.numpy(), count))
    return torch.searchsorted(batch, torch.arange(count + 1, device=batch.device))
