"""Lets `BasicGNN.inference`, which PyG's GraphSAGE, GCN, GAT and their kin have, take a loader."""

import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

from .._base.errors import ArgumentError
from .._view.data import RemoteData
from .options import Options


class NodeSampler(NamedTuple):
    """What `inference` reads of PyG's sampler. An assignment is an error, and is never ignored."""

    num_neighbors: object


def class_wanted_by(caller: FrameType | None) -> type | None:
    """PyG's `NeighborLoader`, if the caller is the assertion at the start of `inference`.

    That assertion has no message, and comes before `inference` reads anything of the loader. So
    only `__class__` can pass it, or point to `infer`. To any other caller the loader must not be a
    `DataLoader`, since Lightning would make it anew. If PyG moves the method, its assertion fails.
    """
    module = "torch_geometric.nn.models.basic_gnn"
    if (
        caller
        and caller.f_code.co_name == "inference"
        and caller.f_globals.get("__name__") == module
    ):
        kind: type = sys.modules["torch_geometric.loader"].NeighborLoader
        return kind
    return None


def check_for_inference(data: RemoteData, options: Options) -> None:
    """It joins the batches' rows in turn, and takes row `i` for node `i` in the next layer."""
    seeds, batching = options.seeds, options.batching
    is_whole = seeds.count == seeds.owner.count and (
        seeds.ids is None or np.array_equal(seeds.ids, np.arange(seeds.count))
    )
    faults = {
        "a heterogeneous graph": not data._graph.is_plain,
        f"num_neighbors for {options.fanouts.hops} hops": options.fanouts.hops != 1,
        "input_nodes": not is_whole,
        "shuffle": batching.shuffle,
        "drop_last": batching.drop_last,
        "a sampler": batching.sampler,
        "input_weight": batching.input_weight is not None,
        "world_size": batching.ranks.size > 1,
        "aggregate": options.aggregate,
        "fixed_shapes": options.shapes,
        "format='numpy'": options.format == "numpy",
    }
    if found := [name for name, is_given in faults.items() if is_given]:
        raise ArgumentError(
            "PyG's inference needs one hop around every node, in order, and this loader has "
            f"{' and '.join(found)}; call hopfeed.infer(model, data), which needs no loader, or "
            "pass NeighborLoader(data, [-1], batch_size=4096)"
        )
