"""Stops PyG's loaders and transforms before they download a view's edges, and names a remedy.

PyG has no hook for this, and would read all edges before the first thing that a view refuses.
"""

import inspect

from .._base.errors import ArgumentError

# By PyG's module, what a script has called and hopfeed has under the same name.
_TRANSFORMS = {
    "transforms.add_self_loops": "AddSelfLoops",
    "transforms.random_link_split": "RandomLinkSplit",
    "transforms.remove_self_loops": "RemoveSelfLoops",
    "transforms.to_undirected": "ToUndirected",
}
_LOADERS = {
    "loader.cluster": "ClusterData",
    "loader.random_node_loader": "RandomNodeLoader",
    "loader.shadow": "ShaDowKHopSampler",
}
_REMEDIES = {
    **{
        module: (name, f"use hopfeed.{package}{name}, with the same arguments")
        for package, names in (("transforms.", _TRANSFORMS), ("", _LOADERS))
        for module, name in names.items()
    },
    "loader.graph_saint": ("GraphSAINT sampler", "import the class of that name from hopfeed"),
    "sampler.hgt_sampler": ("HGTLoader", "use hopfeed.NeighborLoader, or keep the graph in memory"),
    "transforms.add_metapaths": (
        "AddMetaPaths",
        "add the relation before hopfeed.build, or give its edges to the model beside the view's",
    ),
    "transforms.to_sparse_tensor": ("ToSparseTensor", "pass it as the loader's transform"),
    "utils._train_test_split_edges": (
        "train_test_split_edges",
        "use hopfeed.transforms.RandomLinkSplit(split_labels=True)",
    ),
}
# This function, up to four of the view's methods or PyG's helpers, and the caller.
_DEPTH = 6


def refuse_pygs_callers() -> None:
    """For what they ask of a graph first, such as `edge_index`, `edge_stores` or `__copy__`."""
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None:
            return
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        if package == "torch_geometric" and module in _REMEDIES:
            name, remedy = _REMEDIES[module]
            raise ArgumentError(
                f"PyG's {name} needs the edges in memory, and data is a view of a server's; "
                f"{remedy}"
            )
        frame = frame.f_back
