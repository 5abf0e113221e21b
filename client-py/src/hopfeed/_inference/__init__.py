"""Exact inference for every node, a layer at a time.

`tracing` records the model on a small graph as `values`, `passes` cuts those at the hops, and
`running` takes each pass over the nodes, with `tables` between one and the next.
"""

import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._base.arguments import one_of, whole_number
from .._base.errors import ArgumentError
from .._base.formats import checked_device
from .._base.type_keys import by_type
from .._seeds.seeds import Seeds, parse_seeds
from .._tables.rows import DTYPES
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .._view.type_storage import NodeStorage
from .arguments import Arguments
from .passes import Planner
from .results import Inferred, MemorySink, ParquetSink, Sink, replacing
from .running import Runner
from .scratch import checked_folder
from .steps import Steps
from .tables import Tables
from .tracing import Tracing, borrowed
from .values import Value
from .visible import Visible

__all__ = ["Inferred", "infer"]


def infer(
    model: Any,
    data: RemoteData,
    *,
    inputs: Mapping[str, Any] | None = None,
    input_nodes: Any = None,
    transform: Callable[[Any], Any] | None = None,
    path: Any = None,
    at: Any = None,
    time_attr: Any = None,
    edge_mask: Any = None,
    mask_reverses: bool | None = None,
    reverse_edge_types: Any = None,
    batch_size: int = 8192,
    batch_edges: int = 100_000,
    prefetch: int = 2,
    device: Any = None,
    table_dtype: Any = None,
    scratch: Any = None,
    reduce_on_server: bool = True,
    progress: bool = False,
) -> Any:
    """What `model.eval()` would give on the whole graph, to rounding, without holding the graph.

    A model for which batches cannot give that is an `ArgumentError`, before any work is done.

    Args:
        model: A module, a method of one, or a list of layers and functions.
        inputs: By parameter of the model: a column, its name, or a constant. Required parameters
            get the column of their own name by default.
        input_nodes: The nodes whose results are wanted, as in the loaders, or a dict by type.
        transform: Applied to the model's output, as in ``lambda out: out.argmax(-1)``.
        path: A Parquet file to write, or a dict of files by the keys of the model's output.
        at: A number or a date. The graph is then cut as for a loader's seed of that time: later
            nodes and edges send no messages and count towards no degree, and later nodes have no
            results. Columns have the values of the view's version.
        time_attr: With `at`, as in the loaders. By default the times that the store declares.
        edge_mask: As in the loaders, with `mask_reverses` and `reverse_edge_types`.
        batch_size: The most nodes in a batch.
        batch_edges: The most edges in a batch whose edges travel, unless one node has more.
        prefetch: Batches to have on their way, besides the one being computed.
        device: Where the model runs; by default, where it is.
        table_dtype: ``"float16"`` or ``"bfloat16"`` rounds the rows between layers to that.
        scratch: A folder in which this process keeps the rows between layers. By default the
            server keeps them, or with shards the system's temporary folder.
        reduce_on_server: With False, edges and neighbours' rows travel for sums and means too.
        progress: Whether to show a bar for each pass.

    Returns:
        An `Inferred`, or a dict of them where the model gives a dict. With `path`, None.
    """
    data = checked_view(data)
    sizes = (
        whole_number("batch_size", batch_size, 1, 24),
        whole_number("batch_edges", batch_edges, 1, 62),
        whole_number("prefetch", prefetch, 0, 10),
    )
    if table_dtype is not None:
        table_dtype = one_of("table_dtype", str(table_dtype).removeprefix("torch."), DTYPES)
    folder = checked_folder(scratch)
    if not (transform is None or callable(transform)):
        raise ArgumentError(f"transform is a function of the model's output, not {transform!r}")
    module, function = _unwrapped(model)
    if isinstance(transform, torch.nn.Module):
        module = torch.nn.ModuleDict({"model": module, "transform": transform})
    chosen = _chosen_nodes(data, input_nodes)
    visible = Visible(
        data,
        at,
        time_attr=time_attr,
        edge_mask=edge_mask,
        mask_reverses=mask_reverses,
        reverse_edge_types=reverse_edge_types,
    )
    chosen = {owner: visible.among(each) for owner, each in chosen.items()}
    arguments = Arguments(function, data, inputs)

    with ExitStack() as stack:
        device = stack.enter_context(borrowed(module, checked_device(device, "torch")))
        tracing = Tracing(module, arguments, data._types, device)
        traced = tracing.outputs(
            transform or (lambda output: output), lambda output: _wanted(output, chosen, path)
        )
        outputs: dict[Hashable, Value] = traced if isinstance(traced, dict) else {None: traced}
        if missing := chosen.keys() - {value.owner for value in outputs.values()}:
            keys = [each.key for each in missing]
            raise ArgumentError(f"input_nodes names {keys}, for which the model has no result")
        paths = _paths(path, outputs)
        files = {key: stack.enter_context(replacing(each)) for key, each in paths.items()}
        sinks: dict[Hashable, Sink] = {}
        for key, value in outputs.items():
            store = data._store_of(value.owner)
            assert isinstance(store, NodeStorage)
            parts = (store, value, chosen.get(value.owner) or visible.nodes(value.owner))
            if files:
                sinks[key] = stack.enter_context(closing(ParquetSink(*parts, files[key])))
            else:
                sinks[key] = MemorySink(*parts)
        with Tables(table_dtype, folder) as tables:
            runner = Runner(data, visible, tables, device, *sizes, bool(progress))
            runner.run(Planner(outputs, bool(reduce_on_server)).passes(), sinks)
        results = {key: sink.finish() for key, sink in sinks.items()}
    return None if files else results if isinstance(traced, dict) else results[None]


def _unwrapped(model: Any) -> tuple[torch.nn.Module, Any]:
    """The module that holds the layers, and what to call."""
    if isinstance(model, list | tuple | torch.nn.ModuleList):
        model = Steps(list(model))
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    # `_orig_mod` is what `torch.compile` was given.
    while isinstance(model, wrappers) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, wrappers) else model._orig_mod
    module = getattr(model, "__self__", model)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(
            f"model is a {type(model).__name__}; pass a torch module, one of its methods, or a "
            "list of layers and functions"
        )
    return module, model


def _chosen_nodes(data: RemoteData, input_nodes: Any) -> dict[GraphType, Seeds]:
    if isinstance(input_nodes, Mapping):
        given = list(by_type("input_nodes", input_nodes, data.node_types, "node type").items())
        if not given:
            raise ArgumentError("input_nodes is an empty dict; name a node type")
    else:
        given = [] if input_nodes is None else [input_nodes]
    chosen = [parse_seeds(data, each) for each in given]
    if any(each.ids is not None and len(np.unique(each.ids)) < each.count for each in chosen):
        raise ArgumentError("input_nodes lists a node twice; pass torch.unique of it")
    return {each.owner: each for each in chosen}


def _wanted(output: Any, chosen: Mapping[GraphType, Seeds], path: Any) -> Any:
    """Of a dict, the entries that `input_nodes` and `path` do not rule out."""
    if not isinstance(output, dict):
        return output
    wanted = {key: each for key, each in output.items() if each is not None}
    if chosen:
        types = next(iter(chosen)).graph.types
        wanted = {k: v for k, v in wanted.items() if k not in types or types[k] in chosen}
    if isinstance(path, Mapping):
        wanted = {key: each for key, each in wanted.items() if key in path}
    if not wanted:
        raise ArgumentError(f"the model gives {list(output)}, and input_nodes or path wants none")
    return wanted


def _paths(path: Any, outputs: Mapping[Hashable, Value]) -> dict[Hashable, Path]:
    if path is None:
        return {}
    given = path if isinstance(path, Mapping) else {next(iter(outputs)): path}
    if given.keys() != outputs.keys():
        results = "one tensor" if None in outputs else list(outputs)
        raise ArgumentError(
            f"the model gives {results}; path is a file for one result, or else a dict with a file "
            "for each that is wanted"
        )
    if not all(isinstance(each, str | os.PathLike) for each in given.values()):
        raise ArgumentError(f"path names files, and is {path!r}")
    paths = {key: Path(each).absolute() for key, each in given.items()}
    if len(set(paths.values())) < len(paths):
        raise ArgumentError("path names one file for two results; give each its own")
    return paths
