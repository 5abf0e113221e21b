"""PyGOD's detectors, trained and scored on a server's batches. See `docs/pygod.md`."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from .._base.errors import ArgumentError

if _missing := [name for name in ("pygod", "torch_geometric") if not find_spec(name)]:
    raise ModuleNotFoundError(
        f"hopfeed.pygod needs {' and '.join(_missing)}; install hopfeed with its pygod extra",
        name=_missing[0],
    )

from ._detectors import DOMINANT, GAAN, GAE, OCGNN, CoLA

__all__ = ["DOMINANT", "GAAN", "GAE", "OCGNN", "CoLA"]

for _name in __all__:
    globals()[_name].__module__ = __name__

_WHOLE_ROWS = "its layers take a node's whole row of the adjacency matrix as input"
_NO_BATCHES = "it has no batches, and learns matrices with a row for each node"
_UNSUPPORTED = {
    "ANOMALOUS": _NO_BATCHES,
    "AdONE": _WHOLE_ROWS,
    "AnomalyDAE": "its attribute encoder has an input for each node of the graph",
    "CONAD": "it augments each batch by rewriting whole rows of the adjacency matrix",
    "DMGD": _WHOLE_ROWS,
    "DONE": _WHOLE_ROWS,
    "GADNR": "its own training loop rebuilds each batch edge by edge in Python",
    "GUIDE": "it first lists the small connected subgraphs of the whole graph",
    "ONE": _NO_BATCHES,
    "Radar": _NO_BATCHES,
    "SCAN": "it is a traversal of the whole graph, and no neural network",
}


class _UnsupportedError(ArgumentError, ImportError):
    """Not an `AttributeError`, whose message `from hopfeed.pygod import NAME` would discard."""


if not TYPE_CHECKING:

    def __getattr__(name):
        if name in _UNSUPPORTED:
            raise _UnsupportedError(
                f"{name} cannot work on a server's batches: {_UNSUPPORTED[name]}; use one of "
                f"{__all__}, or pygod.detector.{name} on a graph in memory"
            )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
