"""Loaders that look like PyG's and stream their batches from a hopfeed server."""

from ._batch import Batch
from ._build import build
from ._data import RemoteData, connect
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
