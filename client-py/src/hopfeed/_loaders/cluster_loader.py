"""`ClusterData` and `ClusterLoader`, for Cluster-GCN (Chiang and others, 2019)."""

import copy
import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np

from .._base.arguments import one_of
from .._base.errors import ArgumentError, OutOfRangeError
from .._batches.seed_maker import Pick
from .._draws.selection import Selection
from .._seeds.parts import find_parts
from .._seeds.server_lists import all_parts
from .._transport.stats import Stats
from .._view.data import RemoteData, checked_view
from .partition import Partition
from .subgraph_loader import SubgraphLoader


class ClusterData:
    """PyG's `ClusterData`: the graph in communities of about equal size, which stay on the server.

    The parts are the column `cluster`, if `hopfeed cluster` has stored `num_parts` of them for the
    view's nodes. Otherwise the server works them out in the same way, and keeps them.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`, with any number of types. As in PyG, what
            is assigned to it later does not reach the batches.
        num_parts: At most as many as there are nodes.
        keep_inter_cluster_edges: As in PyG, it changes only ``cluster_data[i]``. A loader's batch
            always has the edges between its parts.
        sparse_format: Whether `partition` lists the edges by source or by target.
        cluster_attr: Parts of the script's own, from 0 to below `num_parts`: the name of a node
            column, a tensor, or a dict of those by type.

    `recursive`, `save_dir`, `filename` and `log` are accepted and not needed.
    """

    def __init__(
        self,
        data: RemoteData,
        num_parts: int,
        recursive: bool = False,
        save_dir: str | None = None,
        filename: str | None = None,
        log: bool = True,
        keep_inter_cluster_edges: bool = False,
        sparse_format: Literal["csr", "csc"] = "csr",
        *,
        cluster_attr: Any = None,
    ) -> None:
        self.sparse_format = one_of("sparse_format", sparse_format, ("csr", "csc"))
        self.recursive, self.keep_inter_cluster_edges = recursive, keep_inter_cluster_edges
        self.data = copy.copy(checked_view(data))
        self._parts = find_parts(self.data, num_parts, cluster_attr)
        self.num_parts = self._parts.count

    @cached_property
    def partition(self) -> Partition:
        """As in PyG. It fetches a number for each node, and all edges if those are asked for."""
        return Partition(self.data, self._parts, self.sparse_format)

    @cached_property
    def _loader(self) -> "ClusterLoader":
        return ClusterLoader(self, seed=0, cache=0, prefetch=0)

    def __len__(self) -> int:
        return self.num_parts

    def __getitem__(self, index: int) -> Any:
        """The subgraph of one part."""
        if not -self.num_parts <= (index := operator.index(index)) < self.num_parts:
            raise OutOfRangeError(f"there is no part {index}; the parts are {self.num_parts}")
        part = self._loader._part(index % self.num_parts)
        if self.keep_inter_cluster_edges:
            self.partition.add_outer_edges(part, index % self.num_parts)
        return part

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.num_parts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_parts})"


class ClusterLoader(SubgraphLoader):
    """PyG's `ClusterLoader`. A batch has the nodes of some parts, and every edge among them.

    Args:
        cluster_data: A `hopfeed.ClusterData`.
        options: Those of torch's `DataLoader` and of `Loader`. `batch_size` counts parts, and a
            sampler yields their numbers.
    """

    def __init__(self, cluster_data: ClusterData, **options: Any) -> None:
        if not isinstance(cluster_data, ClusterData):
            kind = type(cluster_data)
            is_view = isinstance(cluster_data, RemoteData)
            name = "view" if is_view else f"{kind.__module__}.{kind.__name__}"
            raise ArgumentError(
                f"cluster_data is a {name}; pass hopfeed.ClusterData(data, num_parts)"
            )
        self.cluster_data, parts = cluster_data, cluster_data._parts
        selection = Selection(
            settings={"num_parts": parts.count, "cluster_attr": parts.fingerprint},
            size_arguments=f"num_parts={parts.count}, batch_size={options.get('batch_size', 1)}",
        )
        super().__init__(cluster_data.data, all_parts(parts), selection, **options)

    def _part(self, number: int) -> Any:
        pick = Pick(1, 1, np.array([number]))
        seeds = self._options.seeds.request(pick.positions)
        feed = self._ready_plan().feed(0, 0, Stats())
        return feed.start(0, seeds, pick, on_demand=True).result().finish(None)
