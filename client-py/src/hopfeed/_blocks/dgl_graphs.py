"""Makes DGL's own graphs of light ones, over the same tensors."""

from collections.abc import Mapping
from typing import Any

from .._base.errors import ArgumentError
from .._base.formats import is_tensor
from .._base.type_keys import DGL_PLAIN_EDGES, PLAIN_EDGES
from .._view.data import RemoteData
from .block import Block, PairGraph


def check_possible(data: RemoteData) -> None:
    if not data.edge_types:
        raise ArgumentError("a DGL block needs an edge type, and data has none; leave format out")
    try:
        import dgl  # noqa: F401
    except ImportError as error:
        raise ArgumentError(
            f"format='dgl' needs DGL ({error}); install it, or leave format out for light blocks"
        ) from None


def to_dgl(graph: Block | PairGraph) -> Any:
    made = _block(graph) if isinstance(graph, Block) else _pair_graph(graph)
    made.levels = graph.levels
    return made


def _block(block: Block) -> Any:
    import dgl

    names = _dgl_names(block, block.srctypes)
    made = dgl.create_block(
        {
            names[key]: _csc(ends, block.num_dst_nodes(key[2]))
            for key, ends in block.edge_index_dict.items()
        },
        {names[key]: block.num_src_nodes(key) for key in block.srctypes},
        {names[key]: block.num_dst_nodes(key) for key in block.dsttypes},
        node_count_check=False,
    )
    _fill(made, "srcnodes", block, block.srctypes, names)
    _fill(made, "dstnodes", block, block.dsttypes, names)
    _fill(made, "edges", block, block.canonical_etypes, names)
    return made


def _csc(edge_index: Any, num_targets: int) -> tuple[str, tuple[Any, ...]]:
    """DGL aggregates over CSC. Edges come sorted by target, so counting them is all it takes."""
    import torch

    sources, targets = edge_index
    starts = targets.new_zeros(num_targets + 1)
    # `bincount` would wait for a GPU, to learn the largest target.
    starts[1:].scatter_add_(0, targets, targets.new_ones(1).expand_as(targets)).cumsum_(0)
    # DGL documents that the ids may be left out, but some of its kernels then fail.
    return "csc", (starts, sources, torch.arange(len(sources), device=sources.device))


def _pair_graph(pairs: PairGraph) -> Any:
    import dgl

    names = _dgl_names(pairs, pairs.ntypes)
    ends = {names[key]: tuple(each) for key, each in pairs.edge_index_dict.items()}
    counts = {names[key]: pairs.num_nodes(key) for key in pairs.ntypes}
    # `dgl.heterograph` would wait for a GPU, to check the largest id of each end.
    index, relation = dgl.heterograph_index, dgl.convert.create_from_edges
    meta, ntypes, etypes, keys = index.create_metagraph_index(counts, ends)
    parts = [relation("coo", ends[k], *k, counts[k[0]], counts[k[2]])._graph for k in keys]
    sizes = dgl.utils.toindex([counts[key] for key in ntypes])
    made = dgl.DGLGraph(index.create_heterograph_from_relations(meta, parts, sizes), ntypes, etypes)
    _fill(made, "nodes", pairs, pairs.ntypes, names)
    _fill(made, "edges", pairs, pairs.canonical_etypes, names)
    return made


def _dgl_names(graph: Block | PairGraph, node_types: list[str]) -> dict[Any, Any]:
    if len(node_types) == 1 and graph.canonical_etypes == [PLAIN_EDGES]:
        return {PLAIN_EDGES[0]: DGL_PLAIN_EDGES[0], PLAIN_EDGES: DGL_PLAIN_EDGES}
    return {key: key for key in (*node_types, *graph.canonical_etypes)}


def _fill(made: Any, view: str, light: Any, keys: list[Any], names: Mapping[Any, Any]) -> None:
    device = made.device
    for key in keys:
        frame = getattr(made, view)[names[key]].data
        for name, value in getattr(light, view)[key].data.items():
            if not is_tensor(value):
                raise ArgumentError(
                    f"a DGL graph holds only tensors, and {name!r} is none; leave it out with "
                    "node_columns or edge_columns"
                )
            if value.device != device:
                raise ArgumentError(
                    f"a DGL graph is on one device, and {name!r} is on {value.device} with its "
                    f"edges on {device}; pass the loader a device"
                )
            frame[name] = value
