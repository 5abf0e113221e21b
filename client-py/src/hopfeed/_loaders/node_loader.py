"""`NeighborLoader`."""

import sys
from collections.abc import Callable
from typing import Any

from .._batches.batch import Attributes, assemble
from .._batches.seed_maker import SeedsByType
from .._view.data import RemoteData, checked_view
from .argument_order import checks_order
from .loader import Loader
from .pyg_inference import NodeSampler, check_for_inference, class_wanted_by


class NodeLoader(Loader):
    """Makes PyG's batches around nodes."""

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        for key, own in seeds.items():
            of_nodes = attributes[None if self.data._graph.is_plain else key]
            of_nodes.update(own.values, batch_size=own.count - own.num_padded)
        return assemble(attributes, self._options.format)


class NeighborLoader(NodeLoader):
    """PyG's `NeighborLoader`, with the sampling and gathering done by a server.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`.
        num_neighbors: In-edges to draw for each node, from the seeds outward; -1 for all. One
            list for all edge types, or a dict with a list for each.
        input_nodes: A mask or a list of node numbers; by default all nodes. With several node
            types, ``"paper"`` or ``("paper", mask_or_numbers)``, or a dict of those by type.
            Or a `TaskTable`, which brings its times and labels.
        input_time: A time for each seed, or a node column. By default the seeds' `time_attr`.
        options: Those of torch's `DataLoader` and of `Loader`.

    The others are as in PyG.
    """

    @checks_order
    def __init__(
        self,
        data: RemoteData | tuple[Any, Any],
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: Any = None,
        weight_attr: Any = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        **options: Any,
    ) -> None:
        data = checked_view(data)
        options |= {"input_time": input_time, "time_attr": time_attr}
        seeds, options = self._take_nodes(data, input_nodes, options)
        super().__init__(
            data,
            num_neighbors,
            seeds,
            options.pop("input_time"),
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            weight_attr=weight_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            neighbor_sampler=neighbor_sampler,
            directed=directed,
            **options,
        )

    @property
    def node_sampler(self) -> NodeSampler:
        """It has `num_neighbors`, for PyG's `BasicGNN.inference`."""
        return NodeSampler(self._options.fanouts.setting(self.data))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this."""
        if wanted := class_wanted_by(sys._getframe().f_back):
            check_for_inference(self.data, self._options)
        return wanted or type(self)
