"""PyG's transforms that change the edges. Each takes a view, and returns views of its store.

Every other name is PyG's own, so that a script can write ``import hopfeed.transforms as T``.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import Any as _Any

from ._link_split import RandomLinkSplit
from ._loops import AddSelfLoops, RemoveSelfLoops
from ._undirected import ToUndirected

__all__ = ["AddSelfLoops", "RandomLinkSplit", "RemoveSelfLoops", "ToUndirected"]

# Pickles, reprs and tracebacks are to name no private module, since those may move.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> _Any:
    # Tools probe modules for names such as `__wrapped__`, which must not import PyG.
    if name[:1].isupper() and _find_spec("torch_geometric"):
        return getattr(_import_module("torch_geometric.transforms"), name)
    raise AttributeError(f"{__name__} has no {name!r}; it has {__all__}, and PyG's if installed")
