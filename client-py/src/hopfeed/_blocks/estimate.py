"""`estimate_mean`. It needs torch alone, so that it serves DGL's blocks and light ones."""

from collections.abc import Mapping
from typing import Any

from .._base.errors import ArgumentError
from .._base.formats import is_tensor
from .._batches.delivery import HISTORY
from .history_plan import HISTORY_MEAN, mean_key


def estimate_mean(block: Any, h: Any) -> Any:
    """For each destination, an estimate of the mean of `h` over all its in-edges.

    That is the mean of the history over all of them, plus the mean of ``h - history`` over the
    block's. Where the loader has no history, it is the plain mean over the block's edges.

    Args:
        block: From a `BlockLoader` or a `LinkBlockLoader`, with tensors.
        h: The layer's input, with a row for each source. A dict of those by node type gives a
            dict by edge type, for those whose source type is in it.
    """
    edge_types = block.canonical_etypes
    if isinstance(h, Mapping):
        return {key: _estimate(block, key, h[key[0]]) for key in edge_types if key[0] in h}
    if len(edge_types) != 1:
        raise ArgumentError("the block has several edge types; pass h as a dict by node type")
    return _estimate(block, edge_types[0], h)


def _estimate(block: Any, key: tuple[str, ...], h: Any) -> Any:
    sources, targets = block.edges(etype=key)
    if not (is_tensor(h) and is_tensor(sources)):
        raise ArgumentError("estimate_mean takes tensors; give the loader format='torch'")
    if len(h) != (count := block.num_src_nodes(key[0])):
        raise ArgumentError(
            f"h has {len(h)} rows, and the block {count} sources; pass each block its layer's input"
        )
    history = block.srcnodes[key[0]].data.get(HISTORY)
    if history is not None and history.shape != h.shape:
        raise ArgumentError(
            f"h has the shape {list(h.shape)}, and its history {list(history.shape)}; the loader's "
            "history lists each layer's input, input layer first"
        )
    import torch

    # A small difference of large values would be lost in 16 bits.
    dtype = torch.promote_types(h.dtype, torch.float32)
    if h is history and not h.requires_grad:
        # The input layer's differences are all zero.
        sources = sources[:0]
    targets, values = targets[: len(sources)], h.index_select(0, sources).to(dtype)
    if history is None:
        start = values.new_zeros(block.num_dst_nodes(key[2]), *h.shape[1:])
    else:
        frame = block.dstnodes[key[2]].data
        start = frame[HISTORY_MEAN if HISTORY_MEAN in frame else mean_key(key)].to(dtype)
        values = values - history.index_select(0, sources)
    ones = values.new_ones(len(targets))
    counts = values.new_zeros(len(start)).index_add_(0, targets, ones)
    shares = block.edges[key].data.get("labor_weight", ones)[: len(ones)] / counts[targets]
    mean = start.index_add(0, targets, values * shares.view(-1, *[1] * (h.ndim - 1)))
    return mean.to(h.dtype) if h.is_floating_point() else mean
