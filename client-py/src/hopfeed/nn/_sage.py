"""First layers for a last hop that is in `x_agg`.

They are PyG's own classes with one more argument, so the parameters have PyG's names and
initial values, and `HeteroConv` and `to_hetero` take them as they take PyG's.
"""

from typing import Any, ClassVar, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import OptPairTensor

from .._base.errors import ArgumentError
from .._batches.aggregate import loaders_reduction

_REDUCTIONS = {pyg.MeanAggregation: "mean", pyg.SumAggregation: "sum"}


class _WithAggregate(NamedTuple):
    """Takes `x_agg` to the first layer through a `forward` that passes on only `x`."""

    x: Any
    x_agg: Tensor


def _check_layer(conv: Any) -> None:
    if type(conv.aggr_module) not in _REDUCTIONS:
        raise ArgumentError(
            f"aggr={conv.aggr!r} cannot be taken on the server; use 'mean' or 'sum', or PyG's "
            "SAGEConv with a loader without aggregate"
        )
    if conv.project:
        raise ArgumentError(
            "project=True transforms each neighbour's row before the reduction, which the server "
            "cannot do; leave it out, or use PyG's SAGEConv with a loader without aggregate"
        )
    if conv.flow != "source_to_target":
        raise ArgumentError(f"x_agg is over a node's in-edges; leave out flow={conv.flow!r}")


class SAGEConv(pyg.SAGEConv):  # type: ignore[misc]
    """PyG's `SAGEConv` as a model's first layer. Given `x_agg`, it reads that and not the edges.

    It has PyG's arguments and `state_dict`. `aggr` is "mean" or "sum", as the loader's `aggregate`.
    """

    # PyG would look for this in its own class's source, but it keeps sources by the class's name.
    propagate_type: ClassVar = {"x": OptPairTensor}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_layer(self)

    def forward(
        self, x: Any, edge_index: Any = None, size: Any = None, x_agg: Tensor | None = None
    ) -> Any:
        """`x` is a tensor, or a pair of the sources' and the targets' rows."""
        if isinstance(x, _WithAggregate):
            x, x_agg = x
        if x_agg is None:
            self._check_edges(edge_index)
            return super().forward(x, edge_index, size)

        sources, targets = (x, x) if isinstance(x, Tensor) else x
        self._check_aggregate(x_agg, sources, targets)
        out = self.lin_l(x_agg.to(self.lin_l.weight.dtype))
        if self.root_weight and targets is not None:
            out = out + self.lin_r(targets)
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out

    @staticmethod
    def _check_edges(edge_index: Any) -> None:
        if edge_index is None:
            raise ArgumentError("the layer needs edge_index or x_agg")
        if loaders_reduction(edge_index):
            raise ArgumentError(
                "edge_index is from a loader with aggregate, so it lacks the last hop; pass x_agg "
                "too, and use PyG's SAGEConv for the later layers"
            )

    def _check_aggregate(self, x_agg: Any, sources: Tensor | None, targets: Tensor | None) -> None:
        if not isinstance(x_agg, Tensor):
            raise ArgumentError(
                f"x_agg must be a tensor, not a {type(x_agg).__name__}; give to_hetero "
                "input_map={'x_agg': 'edge'}, and HeteroConv x_agg_dict"
            )
        if not x_agg.is_floating_point():
            raise ArgumentError("x_agg is still quantized; pass it through hopfeed.nn.Dequantize")
        own, sent = _REDUCTIONS[type(self.aggr_module)], loaders_reduction(x_agg)
        if sent not in (None, own):
            raise ArgumentError(
                f"the layer takes a {own}, but x_agg is a {sent}; give the loader "
                f"aggregate={own!r}, or the layer aggr={sent!r}"
            )
        if targets is not None and targets.size(-2) != x_agg.size(-2):
            raise ArgumentError(
                f"x_agg has {x_agg.size(-2)} rows, but x has {targets.size(-2)} targets; pass both "
                "whole, as the batch has them"
            )
        if sources is not None and sources.requires_grad and not x_agg.requires_grad:
            raise ArgumentError(
                "x is learnt, but x_agg is of the stored rows, so no gradient would reach the "
                "neighbours; use a loader without aggregate, or pass (None, x) if only a node's "
                "own row is meant to be learnt"
            )


def first_layer(layer: Any) -> Any:
    """PyG's `SAGEConv`, or a `HeteroConv` of them, as a layer that also reads `x_agg`.

    The two share their parameters, and have the same `state_dict`.
    """
    if isinstance(layer, pyg.HeteroConv):
        convs = {key: first_layer(conv) for key, conv in layer.convs.items()}
        return pyg.HeteroConv(convs, layer.aggr).train(layer.training)
    # A subclass may send other messages than the rows as they are.
    if type(layer) not in (pyg.SAGEConv, SAGEConv):
        raise ArgumentError(
            f"only PyG's own SAGEConv can be made to read x_agg, and this is a "
            f"{type(layer).__name__}; use a loader without aggregate"
        )
    _check_layer(layer)
    options = {name: getattr(layer, name) for name in ("normalize", "root_weight", "node_dim")}
    # Lazy parameters take nothing from torch's generator, so a seeded script runs as before.
    made = SAGEConv(-1, layer.out_channels, _REDUCTIONS[type(layer.aggr_module)], **options)
    made.in_channels, made.lin_l = layer.in_channels, layer.lin_l
    if layer.root_weight:
        made.lin_r = layer.lin_r
    return made.train(layer.training)


def _first_input(x: Any, edge_index: Any, x_agg: Any) -> Any:
    """`edge_index` is here so that `to_hetero` calls this for each edge type."""
    return x if x_agg is None else _WithAggregate(x, x_agg)


# Tracing would otherwise settle its branches once and for all.
torch.fx.wrap("_first_input")


class GraphSAGE(pyg.GraphSAGE):  # type: ignore[misc]
    """PyG's `GraphSAGE`, with its arguments and `state_dict`. `forward` also takes `x_agg`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.convs[0] = first_layer(self.convs[0])

    # With older versions of torch, `to_hetero` fails on annotations such as `Tensor | None`.
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_weight: Any = None,
        edge_attr: Any = None,
        batch: Any = None,
        batch_size: Any = None,
        num_sampled_nodes_per_hop: Any = None,
        num_sampled_edges_per_hop: Any = None,
        x_agg: Any = None,
    ) -> Any:
        nodes, edges = num_sampled_nodes_per_hop, num_sampled_edges_per_hop
        x = _first_input(x, edge_index, x_agg)
        return super().forward(
            x, edge_index, edge_weight, edge_attr, batch, batch_size, nodes, edges
        )
