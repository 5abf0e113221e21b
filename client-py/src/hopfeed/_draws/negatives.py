"""A link loader's `neg_sampling`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.arguments import one_of
from .._base.errors import ArgumentError
from .._transport import messages
from .._view.graph import GraphType
from .sources import Sources

_FIELDS = ("mode", "amount", "src_weight", "dst_weight")


@dataclass(frozen=True)
class Negatives:
    is_triplet: bool
    amount: float
    is_strict: bool
    src_weight: Any
    dst_weight: Any
    # Whether the request has each link from its target to its source.
    is_reversed: bool = False

    def request(self, types: Sequence[GraphType], sources: Sources) -> messages.Negatives:
        def column(argument: str, weight: Any, end: int) -> str:
            if weight is None:
                return ""
            ends = dict.fromkeys(each.graph.types[each.key[end]] for each in types)
            found = (sources.of(argument, weight, "weight", nodes).name for nodes in ends)
            if len(ends) == 1:
                return next(found)
            if not (isinstance(weight, str) and set(found) == {weight}):
                raise ArgumentError(
                    f"{argument} is for the nodes of {[each.name for each in ends]}; pass the name "
                    "of a stored column that they all have"
                )
            return weight

        fields: messages.Negatives = {
            "amount": float(self.amount),
            "triplet": self.is_triplet,
            "strict": self.is_strict,
        }
        if self.is_reversed:
            return fields | {
                "source_weight": column("dst_weight", self.dst_weight, 0),
                "target_weight": column("src_weight", self.src_weight, 2),
            }
        return fields | {
            "target_weight": column("dst_weight", self.dst_weight, 2),
            "source_weight": column("src_weight", self.src_weight, 0),
        }

    def settings(self) -> dict[str, Any]:
        return {
            "neg_sampling": ["triplet" if self.is_triplet else "binary", self.amount],
            "strict_negatives": self.is_strict,
        }


def parse_negatives(
    given: Any, ratio: Any, is_strict: bool, is_reversed: bool = False
) -> Negatives | None:
    argument = "neg_sampling"
    if ratio is not None and ratio != 0:
        if given is not None:
            raise ArgumentError("neg_sampling and neg_sampling_ratio are both given; keep one")
        given, argument = ("binary", ratio), "neg_sampling_ratio"
    if given is None:
        if is_strict:
            raise ArgumentError("strict_negatives needs neg_sampling; pass that, or leave it out")
        return None
    fields = _fields(given)
    is_triplet = one_of("neg_sampling", fields.get("mode"), ("binary", "triplet")) == "triplet"
    if is_triplet and is_reversed:
        raise ArgumentError(
            "edge_dir='out' cannot be combined with triplet neg_sampling or DGL's Uniform, since "
            "the server would keep each link's target; use GlobalUniform or neg_sampling='binary'"
        )
    amount = fields.get("amount", 1)
    if not (isinstance(amount, numbers.Real) and 0 < float(amount) < math.inf):
        raise ArgumentError(f"the amount of {argument} is a positive number, not {amount!r}")
    if is_triplet and not float(amount).is_integer():
        raise ArgumentError(f"the amount of triplet neg_sampling is a whole number, not {amount}")
    if is_triplet and fields.get("src_weight") is not None:
        raise ArgumentError("triplet neg_sampling draws no sources; leave src_weight out")
    weights = fields.get("src_weight"), fields.get("dst_weight")
    return Negatives(is_triplet, float(amount), bool(is_strict), *weights, is_reversed)


def _fields(given: Any) -> dict[str, Any]:
    """PyG takes its `NegativeSampling`, that class's arguments as a dict or a tuple, or a mode."""
    if isinstance(given, tuple) and len(given) <= len(_FIELDS):
        return dict(zip(_FIELDS, given, strict=False))
    if hasattr(given, "mode") and hasattr(given, "amount"):
        given = {name: value for name, value in vars(given).items() if value is not None}
    if not isinstance(given, Mapping):
        return {"mode": given}
    if unknown := [name for name in given if name not in _FIELDS]:
        raise ArgumentError(f"neg_sampling has the unknown {unknown}; choose from {list(_FIELDS)}")
    return dict(given)
