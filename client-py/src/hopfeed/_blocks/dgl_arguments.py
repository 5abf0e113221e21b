"""Turns the arguments of DGL's samplers and `DataLoader` into the loaders' own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._base.type_keys import TypeKey, by_type
from .._draws.fanouts import Fanouts
from .._view.data import RemoteData

# These tune a loader that works inside the trainer, and cannot change a batch.
_ACCEPTED = ("fused", "gpu_cache", "pin_prefetcher", "use_alternate_streams", "use_prefetch_thread")
# DGL's default, and what to do in place of any other value.
_ONLY_DEFAULT = {
    "use_ddp": (False, "ranks are never detected, so pass rank and world_size"),
    "ddp_seed": (0, "pass seed"),
    "importance_sampling": (0, "LABOR draws exactly the fan-out here, so leave it out"),
    "batch_dependency": (1, "each batch is drawn on its own, so leave it out"),
}
_RENAMED = {
    "prob": "weight_attr",
    "mask": "edge_mask",
    "prefetch_node_feats": "node_columns",
    "prefetch_edge_feats": "edge_columns",
    "prefetch_labels": "label_columns",
}


def own_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in _ACCEPTED}
    for name, (default, remedy) in _ONLY_DEFAULT.items():
        if (value := options.pop(name, default)) != default:
            raise ArgumentError(f"{name}={value!r} cannot be honoured; {remedy}")
    # DGL's mask holds out just the edges that it names.
    if options.get("mask") is not None and options.get("mask_reverses") is None:
        options["mask_reverses"] = False
    for name, own in _RENAMED.items():
        value = options.pop(name, None)
        # In DGL an empty list fetches nothing ahead, and leaves every column within reach.
        is_empty = name.startswith("prefetch_") and isinstance(value, list | dict) and not value
        if value is not None and not is_empty:
            _set_once(options, own, value, name)
    # DGL's sampler writes there, and its loader then moves the batch to `device`.
    output_device = options.pop("output_device", None)
    if options.get("device") is None:
        options["device"] = output_device
    return options


def _set_once(options: dict[str, Any], own: str, value: Any, spelling: str) -> None:
    if options.get(own) is not None:
        raise ArgumentError(f"{spelling} and {own} are both given, and mean the same; keep one")
    options[own] = value


def from_the_seeds(data: RemoteData, fanouts: Any) -> Any:
    """DGL lists the input layer first, and a request the hop at the seeds."""
    if isinstance(fanouts, Mapping):
        return {key: _layers(each)[::-1] for key, each in fanouts.items()}
    hops = _layers(fanouts)[::-1]
    if not any(isinstance(hop, Mapping) for hop in hops):
        return hops
    known = data.edge_types
    lists: dict[TypeKey, list[Any]] = {key: [] for key in known}
    for hop in hops:
        named = hop if isinstance(hop, Mapping) else dict.fromkeys(known, hop)
        named = by_type("fanouts", named, known, "edge type")
        if missing := [key for key in known if key not in named]:
            raise ArgumentError(
                f"a layer of fanouts lacks the edge types {missing}; give 0 to those not to follow"
            )
        for key, fanout in named.items():
            lists[key].append(fanout)
    return lists


def _layers(fanouts: Any) -> list[Any]:
    try:
        if layers := list(fanouts):
            return layers
    except TypeError:
        pass
    raise ArgumentError(f"fanouts lists a fan-out for each layer, at least one, not {fanouts!r}")


class LayerFanouts(Fanouts):
    """Shows fan-outs in the order in which they were given."""

    def setting(self, data: RemoteData) -> Any:
        given = {key: hops[::-1] for key, hops in self.by_edge_type.items()}
        return Fanouts(self.hops, given).setting(data)


def take_exclusion(options: dict[str, Any], exclude: Any, reverse_etypes: Any) -> None:
    if exclude is not None:
        exclude = one_of("exclude", exclude, ("self", "reverse", "reverse_id", "reverse_types"))
        options["exclude"] = "self" if exclude == "self" else "reverse"
    if reverse_etypes is not None:
        _set_once(options, "reverse_edge_types", reverse_etypes, "reverse_etypes")
    if exclude == "reverse_types" and options.get("reverse_edge_types") is None:
        raise ArgumentError(
            "exclude='reverse_types' needs reverse_etypes; exclude='reverse' goes by their names"
        )


@dataclass(frozen=True)
class NegativeFilter:
    """What DGL's `GlobalUniform` leaves out. As there, a batch may so have fewer negatives."""

    drops_loops: bool
    drops_repeats: bool

    def kept(self, sources: NDArray[Any], targets: NDArray[Any], has_loops: bool) -> NDArray[Any]:
        """The positions of the negatives that stay. The ends are node numbers, of 32 bits."""
        kept = np.arange(len(sources))
        if self.drops_repeats:
            pairs = sources.astype(np.uint64) << np.uint64(32) | targets.astype(np.uint64)
            kept = np.sort(np.unique(pairs, return_index=True)[1])
        return kept[(sources != targets)[kept]] if self.drops_loops and has_loops else kept


def take_negative_sampler(options: dict[str, Any], sampler: Any) -> NegativeFilter | None:
    if sampler is None:
        return None
    # A subclass may draw in its own way, so only the classes themselves will do.
    kind = type(sampler).__name__ if type(sampler).__module__.startswith("dgl.") else None
    if kind == "PerSourceUniform":
        _set_once(options, "neg_sampling", ("triplet", sampler.k), "negative_sampler")
        return None
    if kind == "GlobalUniform":
        _set_once(options, "neg_sampling", ("binary", sampler.k), "negative_sampler")
        options["strict_negatives"] = True
        return NegativeFilter(bool(sampler.exclude_self_loops), not sampler.replace)
    raise ArgumentError(
        "negative_sampler is DGL's Uniform, PerSourceUniform or GlobalUniform, since other code "
        "cannot run on the server; to draw by weights, pass neg_sampling with dst_weight"
    )
