"""Models that learn from walks, and first layers for what a loader leaves to the model.

`GraphSAGE`, `SAGEConv` and `first_layer` need PyG.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._dequantize import Dequantize
from ._skip_gram import MetaPath2Vec, Node2Vec

__all__ = ["Dequantize", "GraphSAGE", "MetaPath2Vec", "Node2Vec", "SAGEConv", "first_layer"]

Dequantize.__module__ = MetaPath2Vec.__module__ = Node2Vec.__module__ = __name__

_WITH_PYG = ("GraphSAGE", "SAGEConv", "first_layer")

if TYPE_CHECKING:
    from ._sage import GraphSAGE, SAGEConv, first_layer
else:

    def __getattr__(name: str) -> Any:
        if name not in _WITH_PYG:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        sage = import_module("._sage", __name__)
        for each in _WITH_PYG:
            getattr(sage, each).__module__ = __name__
        return getattr(sage, name)
