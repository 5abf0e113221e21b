"""First layers for what a loader leaves to the model. All but `Dequantize` need PyG."""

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
        from . import _sage

        for each in __all__[1:]:
            getattr(_sage, each).__module__ = __name__
        return getattr(_sage, name)
