"""Loaders that look like PyG's and stream their batches from a hopfeed server."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._batch import Batch, HeteroBatch
from ._block import Block, PairGraph
from ._block_link_loader import LinkBlockLoader
from ._block_loader import BlockLoader
from ._build import build
from ._connect import connect
from ._data import RemoteData
from ._errors import (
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
from ._estimate import estimate_mean
from ._history import History
from ._link_loader import LinkNeighborLoader
from ._node_loader import NeighborLoader
from ._serve import serve
from ._stats import Stats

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
    from ._pyg_stores import FeatureStore as FeatureStore
    from ._pyg_stores import GraphStore as GraphStore
else:

    def __getattr__(name):
        if name in ("FeatureStore", "GraphStore"):
            return getattr(import_module("._pyg_stores", __name__), name)
        if name in ("Inferred", "infer"):
            return getattr(import_module("._inference", __name__), name)
        if name in ("lightning", "nn", "pygod", "ray"):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
