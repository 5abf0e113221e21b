"""Stops PyG's transforms of edges before they download a view's, and names hopfeed's own.

PyG has no hook for this, and would read all edges before the first thing that a view refuses.
"""

import inspect

from .._base.errors import ArgumentError

_BY_MODULE = {
    "torch_geometric.transforms.add_self_loops": "AddSelfLoops",
    "torch_geometric.transforms.random_link_split": "RandomLinkSplit",
    "torch_geometric.transforms.remove_self_loops": "RemoveSelfLoops",
    "torch_geometric.transforms.to_undirected": "ToUndirected",
}
# This function, two methods of the view, `copy.copy` and the transform.
_DEPTH = 5


def refuse_pygs_transforms() -> None:
    """For the methods that they call first: `edge_stores` and `__copy__`."""
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None:
            return
        if name := _BY_MODULE.get(frame.f_globals.get("__name__", "")):
            raise ArgumentError(
                f"PyG's {name} needs the edges in memory, and data is a view of a server's; use "
                f"hopfeed.transforms.{name}, with the same arguments"
            )
        frame = frame.f_back
