"""The loader of `Node2Vec` and `MetaPath2Vec`, and `random_walk`."""

import inspect
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.formats import from_numpy, is_tensor, to_numpy
from .._batches.batch import Attributes
from .._batches.caching import Caching
from .._batches.maker import Chosen
from .._batches.quantizing import parse_transfer_dtype
from .._batches.seed_maker import SeedsByType
from .._batches.windows import Windows
from .._draws.selection import Selection
from .._draws.walks import Route, Walks, only_edge_type, parse_bias, parse_metapath, view_of_edges
from .._seeds.seeds import Seeds, seeds_of_type
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .extras import Extras
from .loader import Loader
from .options import Options

# The arguments of `Loader` that mean something for walks. The others are about subgraphs.
_OPTIONS = {
    *("batch_size", "shuffle", "drop_last", "sampler", "batch_sampler", "generator", "seed"),
    *("rank", "world_size", "pad", "device", "prefetch", "timeout", "transform"),
    *("transfer_dtype", "cache"),
}
_OF_SUBGRAPHS = {
    name
    for name, parameter in inspect.signature(Loader.__init__).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in _OPTIONS
}
_OF_MODELS = ("weight_attr", "edge_mask", "reverse_edge_types")
# The most node numbers in one call of `random_walk`. The walks of a seed depend on it.
_PLACES_IN_A_CALL = 1 << 20


def check_walk_options(options: dict[str, Any]) -> None:
    if refused := sorted(options.keys() & _OF_SUBGRAPHS):
        remedy = "pass it to the model" if refused[0] in _OF_MODELS else "leave it out"
        raise ArgumentError(f"a loader of walks has no {refused[0]}; {remedy}")
    if isinstance(shuffle := options.get("shuffle"), str):
        raise ArgumentError(f"a loader of walks has no shuffle={shuffle!r}; pass True or False")


class _WalkTensors(Extras):
    is_whole_batch = True

    def __init__(self, data: RemoteData, walks: Walks, windows: Windows, options: Options) -> None:
        super().__init__(data)
        self._windows, self._format, self._pins = windows, options.format, options.pins
        # As in PyG's loaders, node numbers stay on the host unless the loader has a device.
        self._device = None if str(options.device or "cpu") == "cpu" else options.device
        names = ["sampled/walks", *["sampled/negative_walks"] * bool(walks.negatives)]
        self._keys = [(options.seeds.owner.name, name) for name in names]
        self._lacks_negatives = walks.negatives == 0
        self._offsets = None
        if self._device and windows.offsets:
            self._offsets = from_numpy(np.array(windows.offsets), "", "torch", self._device)

    def staged(self) -> dict[Key, Any]:
        return dict.fromkeys(self._keys, self._device) if self._device else {}

    def whole_batch(self, reply: Reply) -> tuple[Any, ...]:
        if self._device:
            cut = [self._windows.on_device(reply.on_device[k], self._offsets) for k in self._keys]
        else:
            cut = [self._on_host(reply.arrays[key]) for key in self._keys]
        return (cut[0], cut[0][:0]) if self._lacks_negatives else tuple(cut)

    def _on_host(self, walks: NDArray[np.uint32]) -> Any:
        shape = (self._windows.count(walks), self._windows.size)
        windows: Any
        if self._pins:
            import torch

            windows = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=True)
        else:
            windows = from_numpy(np.empty(shape, np.int64), "", self._format)
        self._windows.on_host(walks, windows if self._format == "numpy" else windows.numpy())
        return windows


def start_nodes(route: Route, nodes: Any, argument: str) -> Seeds:
    return seeds_of_type(route.data._on(route.graph), route.metapath[0][0], nodes, argument)


class WalkLoader(Loader):
    """Yields the windows of its seeds' walks, and those of the negative walks if there are any."""

    def __init__(
        self,
        walks: Walks,
        windows: Windows,
        seeds: Seeds,
        lengths: dict[str, int],
        *,
        size_arguments: str | None = None,
        transfer_dtype: Any = None,
        cache: Any = None,
        **options: Any,
    ) -> None:
        """`lengths` are the arguments that `walks.steps` and `windows.size` follow from."""
        # These two never change a batch, and walks have no rows for them to work on.
        parse_transfer_dtype(transfer_dtype)
        Caching(cache, 1)
        self._walks, self._windows, route = walks, windows, walks.route
        self._selection = Selection(
            fields=walks.request(),
            settings=lengths | walks.settings(),
            size_arguments=size_arguments,
            has_seeds=False,
            holds_out_edges=True,
            drawn_types=route.out_edges,
        )
        nothing: dict[str, Any] = {"node_columns": [], "edge_columns": [], "edge_ids": False}
        super().__init__(route.data, [], seeds, None, **route.edge_rules, **nothing, **options)

    def _planned_view(self) -> RemoteData:
        return self.data._on(self._walks.route.graph)

    def _extras(self, chosen: Chosen) -> Extras:
        return _WalkTensors(self.data, self._walks, self._windows, self._options)

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> NoReturn:
        raise AssertionError("the extras make the whole batch")

    def sample(self, *arguments: Any, **named: Any) -> NoReturn:
        raise ArgumentError("for the walks of other nodes, call the model's sample")

    def export_request(self, *arguments: Any, **named: Any) -> NoReturn:
        raise ArgumentError("walks cannot start at new rows, so there is no request to export")

    def __repr__(self) -> str:
        settings = [f"{name}={value}" for name, value in self._selection.settings.items()]
        batches = [] if self._options.batching.sampler else [f"batches={len(self)}"]
        return f"WalkLoader({', '.join(settings[:2] + batches)})"


def random_walk(
    data: Any,
    start: Any,
    walk_length: int,
    p: float = 1.0,
    q: float = 1.0,
    *,
    metapath: Any = None,
    weight_attr: Any = None,
    edge_mask: Any = None,
    reverse_edge_types: Any = None,
    stay: bool | None = None,
    seed: int | None = None,
) -> Any:
    """One walk along out-edges from each start node, as int64 of shape [starts, walk_length + 1].

    Args:
        data: A view, or its `edge_index` or `edge_index_dict`.
        start: Node numbers, which may repeat, or a mask; None for all nodes. The walks are
            delivered on its device.
        walk_length: The steps of a walk.
        p: As in node2vec, it divides the weight of a step back.
        q: It divides the weight of a step that leads away from the node before.
        metapath: The edge types that the steps take in turn. Each node is numbered within its type.
        weight_attr: Edge weights, as for a loader.
        edge_mask: The edges that may be taken; True for all. By default those of the train split.
        reverse_edge_types: As for a loader, where names do not tell what a held-out edge hides.
        stay: Whether a walk stays at a dead end, as in torch-cluster, or has -1 from there on, as
            in DGL. By default it stays, unless there is a `metapath` or `data` is a `DGLGraph`.
        seed: Fixes the walks. By default they follow from torch's or numpy's global generator.
    """
    view, keys = view_of_edges(data, "data")
    steps = whole_number("walk_length", walk_length, 0, 31)
    p, q = parse_bias("p", p), parse_bias("q", q)
    if stay is None:
        stay = metapath is None and not hasattr(data, "_wrapped_view")
    if metapath is None:
        path = [only_edge_type(keys, "data", "give a metapath")]
    else:
        path = parse_metapath(metapath, keys, steps)
    if (p, q) != (1, 1) and (len(set(path)) > 1 or path[0][0] != path[0][2]):
        raise ArgumentError(
            "p and q are for one edge type within one node type, and metapath has others; leave "
            "them out"
        )
    if stay and any(key[0] != key[2] for key in path):
        raise ArgumentError("a walk cannot stay where metapath changes its type; leave stay out")
    route = Route(
        view, path[:1] if len(set(path)) == 1 else path, weight_attr, edge_mask, reverse_edge_types
    )
    seeds = start_nodes(route, start, "start")
    loader = WalkLoader(
        Walks(route=route, steps=steps, p=p, q=q, stay=bool(stay)),
        Windows(steps + 1, ended=None if stay else -1),
        seeds,
        {"walk_length": steps},
        # Only a single walk can be longer than a call is meant to be.
        size_arguments=f"walk_length={steps}" if steps >= _PLACES_IN_A_CALL else None,
        batch_size=(size := max(_PLACES_IN_A_CALL // (steps + 1), 1)),
        seed=seed,
    )
    walks = np.empty((seeds.count, steps + 1), np.int64)
    for index, (part,) in enumerate(loader):
        walks[index * size : (index + 1) * size] = to_numpy(part)
    return from_numpy(walks, "", view._format, start.device if is_tensor(start) else None)
