"""First layers for what a loader leaves to the model. All but `Dequantize` need PyG."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._dequantize import Dequantize

__all__ = ["Dequantize", "GraphSAGE", "SAGEConv", "first_layer"]

Dequantize.__module__ = __name__

if TYPE_CHECKING:
    from ._sage import GraphSAGE, SAGEConv, first_layer
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        sage = import_module("._sage", __name__)
        for each in __all__[1:]:
            getattr(sage, each).__module__ = __name__
        return getattr(sage, name)
