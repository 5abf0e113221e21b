"""PyG's transforms that change the edges. Each takes a view, and returns views of its store."""

from ._link_split import RandomLinkSplit
from ._loops import AddSelfLoops, RemoveSelfLoops
from ._undirected import ToUndirected

__all__ = ["AddSelfLoops", "RandomLinkSplit", "RemoveSelfLoops", "ToUndirected"]

# Pickles, reprs and tracebacks are to name no private module, since those may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
