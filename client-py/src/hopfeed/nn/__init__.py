"""First layers for what a loader leaves to the model. All but `Dequantize` need PyG."""

from typing import TYPE_CHECKING, Any

from ._dequantize import Dequantize

__all__ = ["Dequantize", "GraphSAGE", "SAGEConv", "first_layer"]

if TYPE_CHECKING:
    from ._sage import GraphSAGE, SAGEConv, first_layer
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _sage

        return getattr(_sage, name)
