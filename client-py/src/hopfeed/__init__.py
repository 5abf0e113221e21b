"""Loaders that look like PyG's and take their batches from a hopfeed server or store."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._base.errors import (
    AccessError,
    ArgumentError,
    BuildError,
    DeadlineError,
    Error,
    ForkError,
    GraphChangedError,
    LimitError,
    LostTableError,
    NotFoundError,
    OutOfRangeError,
    ServerError,
    UnavailableError,
)
from ._batches.batch import Batch, HeteroBatch
from ._blocks.block import Block, PairGraph
from ._blocks.dgl_view import DGLGraph
from ._blocks.estimate import estimate_mean
from ._blocks.link_loader import LinkBlockLoader
from ._blocks.node_loader import BlockLoader
from ._loaders.cluster_loader import ClusterData, ClusterLoader
from ._loaders.graph_saint import (
    GraphSAINTEdgeSampler,
    GraphSAINTNodeSampler,
    GraphSAINTRandomWalkSampler,
)
from ._loaders.link_loader import LinkNeighborLoader
from ._loaders.node_loader import NeighborLoader
from ._loaders.shadow import ShaDowKHopSampler
from ._loaders.subgraph_loader import RandomNodeLoader
from ._loaders.walk_loader import random_walk
from ._program.append import append
from ._program.build import build, embed
from ._program.serve import serve
from ._seeds.task_table import TaskTable
from ._tables.history import History
from ._transport.stats import Stats
from ._view.connect import connect
from ._view.connect import open as open
from ._view.data import RemoteData

# It lacks `open`, so that `import *` does not hide Python's own.
__all__ = [
    "AccessError",
    "ArgumentError",
    "Batch",
    "Block",
    "BlockLoader",
    "BuildError",
    "ClusterData",
    "ClusterLoader",
    "DGLGraph",
    "DeadlineError",
    "Error",
    "ForkError",
    "GraphChangedError",
    "GraphSAINTEdgeSampler",
    "GraphSAINTNodeSampler",
    "GraphSAINTRandomWalkSampler",
    "HeteroBatch",
    "History",
    "LimitError",
    "LinkBlockLoader",
    "LinkNeighborLoader",
    "LostTableError",
    "NeighborLoader",
    "NotFoundError",
    "OutOfRangeError",
    "PairGraph",
    "RandomNodeLoader",
    "RemoteData",
    "ServerError",
    "ShaDowKHopSampler",
    "Stats",
    "TaskTable",
    "UnavailableError",
    "append",
    "build",
    "connect",
    "embed",
    "estimate_mean",
    "random_walk",
    "serve",
]

# Pickles, reprs and tracebacks are to name no private module, since those may move.
for _name in (*__all__, "open"):
    globals()[_name].__module__ = __name__

# These import PyG, Lightning or Ray, so they are loaded on use, and `import *` leaves them out.
_ON_USE = {
    "._inference": ("Inferred", "infer"),
    "._view.pyg_stores": ("FeatureStore", "GraphStore"),
}
_SUBMODULES = ("lightning", "nn", "pygod", "ray", "relbench", "transforms")

if TYPE_CHECKING:
    from ._inference import Inferred as Inferred
    from ._inference import infer as infer
    from ._view.pyg_stores import FeatureStore as FeatureStore
    from ._view.pyg_stores import GraphStore as GraphStore
else:

    def __getattr__(name):
        if name in _SUBMODULES:
            return import_module(f".{name}", __name__)
        for path, names in _ON_USE.items():
            if name in names:
                module = import_module(path, __name__)
                for each in names:
                    getattr(module, each).__module__ = __name__
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
