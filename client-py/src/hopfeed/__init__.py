"""Loaders that look like PyG's and stream their batches from a hopfeed server."""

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
from ._blocks.estimate import estimate_mean
from ._blocks.link_loader import LinkBlockLoader
from ._blocks.node_loader import BlockLoader
from ._loaders.link_loader import LinkNeighborLoader
from ._loaders.node_loader import NeighborLoader
from ._program.build import build
from ._program.serve import serve
from ._tables.history import History
from ._transport.stats import Stats
from ._view.connect import connect
from ._view.data import RemoteData

__all__ = [
    "AccessError",
    "ArgumentError",
    "Batch",
    "Block",
    "BlockLoader",
    "BuildError",
    "DeadlineError",
    "Error",
    "ForkError",
    "GraphChangedError",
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
    "RemoteData",
    "ServerError",
    "Stats",
    "UnavailableError",
    "build",
    "connect",
    "estimate_mean",
    "serve",
]

# These import PyG, Lightning or Ray, so they are loaded on use, and `import *` leaves them out.
if TYPE_CHECKING:
    from ._inference import Inferred as Inferred
    from ._inference import infer as infer
    from ._view.pyg_stores import FeatureStore as FeatureStore
    from ._view.pyg_stores import GraphStore as GraphStore
else:

    def __getattr__(name):
        if name in ("FeatureStore", "GraphStore"):
            return getattr(import_module("._view.pyg_stores", __name__), name)
        if name in ("Inferred", "infer"):
            return getattr(import_module("._inference", __name__), name)
        if name in ("lightning", "nn", "pygod", "ray"):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
