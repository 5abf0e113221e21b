"""Loaders that look like PyG's and stream their batches from a hopfeed server."""

from ._batch import Batch, HeteroBatch
from ._build import build
from ._connect import connect
from ._data import RemoteData
from ._errors import (
    ArgumentError,
    BuildError,
    DeadlineError,
    Error,
    ForkError,
    GraphChangedError,
    LimitError,
    NotFoundError,
    OutOfRangeError,
    ServerError,
    UnavailableError,
)
from ._loader import NeighborLoader
from ._serve import serve
from ._stats import Stats

__all__ = [
    "ArgumentError",
    "Batch",
    "BuildError",
    "DeadlineError",
    "Error",
    "ForkError",
    "GraphChangedError",
    "HeteroBatch",
    "LimitError",
    "NeighborLoader",
    "NotFoundError",
    "OutOfRangeError",
    "RemoteData",
    "ServerError",
    "Stats",
    "UnavailableError",
    "build",
    "connect",
    "serve",
]
