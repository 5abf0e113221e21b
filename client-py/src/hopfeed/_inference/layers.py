"""Records message-passing layers: as sums where that is all they take, and otherwise whole."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from .recorder import Note, Recorder, Refusal, UntraceableError
from .steps import Step
from .sums import Normalisation, Sum
from .trees import leaves, mapped
from .values import Around, Edges, Operation, RowCount, Value

_NO_SUM = Refusal("a layer's `propagate` is called outside its `forward`; call the layer itself")


@contextmanager
def watching(recorder: Recorder, model: torch.nn.Module) -> Iterator[None]:
    """It adds attributes to the modules, which the caller has to take away."""
    for name, module in model.named_modules():
        kind = type(module).__name__
        place = f"{name} ({kind})" if name else kind
        place = module.place if isinstance(module, Step) else place
        vars(module)["forward"] = _watched(recorder, module, place)
        if isinstance(module, pyg.MessagePassing):
            vars(module)["propagate"] = functools.partial(
                _propagate, recorder, module, module.propagate
            )
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    homes = {sys.modules.get(kind.__module__) for kind in kinds}
    scopes = [vars(home) for home in homes if getattr(home, "gcn_norm", None) is gcn_norm]
    try:
        for scope in scopes:
            scope["gcn_norm"] = functools.partial(_gcn_norm, recorder)
        with recorder:
            yield
    finally:
        for scope in scopes:
            scope["gcn_norm"] = gcn_norm


def _watched(recorder: Recorder, module: Any, place: str) -> Callable[..., Any]:
    forward = module.forward
    is_layer = isinstance(module, pyg.MessagePassing | Step)

    @functools.wraps(forward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if recorder.is_paused:
            return forward(*args, **kwargs)
        recorder.places.append(place)
        try:
            if not is_layer:
                return forward(*args, **kwargs)
            if _projects_first(module, args):
                return _whole(
                    recorder, _unprojected(module), (module.lin(args[0]), *args[1:]), kwargs
                )
            return _layer(recorder, forward, args, kwargs)
        finally:
            recorder.places.pop()

    return watched


def _projects_first(conv: Any, args: Any) -> bool:
    """Whether to apply its linear map once a node, and not in each batch that the node is in."""
    if type(conv) is not pyg.GATConv or not (args and isinstance(args[0], Tensor)):
        return False
    is_shared = conv.lin is not None and getattr(conv, "res", None) is None
    return is_shared and conv.lin.out_channels <= conv.lin.in_channels


def _unprojected(conv: Any) -> Any:
    twin = copy.copy(conv)
    del twin.forward, twin.propagate
    twin._modules = conv._modules | {"lin": torch.nn.Identity()}
    return twin.forward


def _layer(recorder: Recorder, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        result = forward(*args, **kwargs)
        if not leaves(mapped(recorder.noted, result), Refusal):
            return result
    except UntraceableError:
        pass
    return _whole(recorder, forward, args, kwargs)


def _whole(recorder: Recorder, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def explain(operation: Operation, arguments: Any, tensor: Tensor) -> Note:
        owners = {each.owner for each in leaves(arguments, Value)}
        if len(owners) == 1 and not leaves(arguments, Edges | Normalisation):
            return recorder.row_by_row(operation, arguments, tensor)
        nodes = [each for each in recorder.probe.counts if not each.is_edge_type]
        recorder.probe.failure = None
        if value := recorder.checked(operation, _layouts(*arguments), tensor, nodes):
            return value
        if failure := recorder.probe.failure:
            return Refusal(
                f"{recorder.places[-1]} fails on a batch, which may be a single node, "
                f"with {failure}; make it accept that, or use another layer"
            )
        return Refusal(
            f"{recorder.places[-1]} needs more than a node's in-edges and the rows at their ends: "
            "it hops again, uses its neighbours' degrees other than through PyG's gcn_norm, mixes "
            "all rows, or is random; use one hop a layer, or a loader that takes all neighbours"
        )

    with recorder.paused():
        return recorder.record(forward, (args, kwargs), "forward", explain)


def _layouts(args: Any, kwargs: Any) -> Iterator[Any]:
    """Ways to give a layer a batch, from the fewest rows computed to the most."""

    def is_of_nodes(leaf: Any) -> bool:
        return isinstance(leaf, Value | RowCount) and not leaf.owner.is_edge_type

    def around(tree: Any) -> Any:
        return mapped(lambda leaf: Around(leaf) if is_of_nodes(leaf) else leaf, tree)

    edges = set(leaves((args, kwargs), Edges))

    def paired(argument: Any) -> Any:
        is_pair = isinstance(argument, tuple | list) and len(argument) == 2
        if is_pair and getattr(argument[1], "owner", None) is next(iter(edges)).ends[1]:
            return type(argument)((around(argument[0]), argument[1]))
        return around(argument)

    def laid_out(args: Any) -> Any:
        return tuple(map(paired, args)), {name: paired(each) for name, each in kwargs.items()}

    if len(edges) == 1:
        if args and isinstance(args[0], Value):
            yield laid_out(((args[0], args[0]), *args[1:]))
        yield laid_out(args)
    yield around((args, kwargs))


def _gcn_norm(recorder: Recorder, *args: Any, **kwargs: Any) -> Any:
    """Another thread may call this too. Its tensors are unknown to the recorder."""
    bound = inspect.signature(gcn_norm).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    edges, weight = recorder.noted(given["edge_index"]), recorder.noted(given["edge_weight"])
    if (
        recorder.is_paused
        or not (isinstance(edges, Edges) and edges.ends[0] is edges.ends[1])
        or not (weight is None or _is_weight(weight, edges))
        or recorder.noted(given["num_nodes"]) != RowCount(edges.ends[1])
        or given["flow"] != "source_to_target"
    ):
        return gcn_norm(*args, **kwargs)
    norm = Normalisation(edges, weight, bool(given["add_self_loops"]), bool(given["improved"]))
    with recorder.paused():
        edge_index, edge_weight = gcn_norm(*args, **kwargs)
        recorder.note(edge_index, norm if norm.adds_loops else edges)
        recorder.note(edge_weight, norm)
    return edge_index, edge_weight


def _is_weight(note: Any, edges: Edges) -> bool:
    return isinstance(note, Value) and note.owner is edges.owner and note.width == 1


def _propagate(recorder: Recorder, conv: Any, propagate: Any, *args: Any, **kwargs: Any) -> Any:
    def explain(operation: Operation, arguments: Any, tensor: Tensor) -> Note:
        total = _as_sum(conv, recorder.probe.device, *arguments)
        if total is None or total.dtype != tensor.dtype:
            return _NO_SUM
        if tensor.shape != total.shape_for(recorder.probe.counts[total.owner]):
            return _NO_SUM
        return total if total.normalisation or recorder.agrees(total, tensor) else _NO_SUM

    if recorder.is_paused:
        return propagate(*args, **kwargs)
    with recorder.paused():
        return recorder.record(propagate, (args, kwargs), "propagate", explain)


def _as_sum(conv: Any, device: torch.device, args: Any, kwargs: Any) -> Sum | None:
    """What a call of `propagate` is, if it is a sum or a mean of rows, perhaps weighted."""
    names = list(inspect.signature(conv.message).parameters)
    of_sources = [name for name in names if name.endswith("_j")]
    weights = [n for n in names if n not in of_sources and kwargs.get(n, True) is not None]
    if not _only_adds(conv) or len(of_sources) != 1 or len(weights) > 1:
        return None
    source = kwargs.get(of_sources[0].removesuffix("_j"))
    source = source[0] if isinstance(source, tuple | list) else source
    edges = args[0] if args else kwargs["edge_index"]
    weight = kwargs.get(weights[0], True) if weights else None
    is_mean, norm = type(conv.aggr_module) is pyg.MeanAggregation, None
    if isinstance(weight, Normalisation):
        if is_mean or edges != (weight if weight.adds_loops else weight.edges):
            return None
        norm, edges, weight = weight, weight.edges, weight.weight
    if not (isinstance(edges, Edges) and isinstance(source, Value)):
        return None
    fits = source.owner is edges.ends[0] and source.axis == conv.node_dim % len(source.shape)
    if not (fits and source.dtype.is_floating_point):
        return None
    if not (weight is None or _is_weight(weight, edges)):
        return None

    # Values of both signs and many sizes, so that a clamp or an activation shows.
    count = 64
    ramp = torch.logspace(-4, 4, count * source.width, device=device)
    rows = source.unflattened((ramp * (ramp * 1e4).sin()).view(count, -1))
    trial, expected = dict.fromkeys(names) | {of_sources[0]: rows}, rows
    if weights:
        factors = torch.linspace(-3, 3, count, device=device).to(source.dtype)
        trial[weights[0]] = factors if norm or not weight else factors.view(weight.shape)
        expected = source.unflattened(source.flattened(rows) * factors[:, None])
    if not torch.equal(conv.message(**trial), expected):
        return None
    return Sum(source, edges, weight, is_mean=is_mean, normalisation=norm)


def _only_adds(conv: Any) -> bool:
    hooks = ("_propagate_forward", "_message_forward", "_aggregate_forward")
    return (
        type(conv.aggr_module) in (pyg.SumAggregation, pyg.MeanAggregation)
        and type(conv).aggregate is pyg.MessagePassing.aggregate
        and type(conv).update is pyg.MessagePassing.update
        and conv.flow == "source_to_target"
        and not conv.explain
        and not any(value for name, value in vars(conv).items() if name.startswith(hooks))
    )
