"""How a kind of loader chooses a batch's nodes, where fan-outs do not say it all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base.type_keys import TypeKey
from .._transport import messages


@dataclass(frozen=True, kw_only=True)
class Selection:
    """By default it adds nothing. A list of seeds of another kind is a subclass of `Seeds`."""

    # They replace those of the sample request that the shared arguments make.
    fields: messages.SampleRequest = field(default_factory=messages.SampleRequest)
    # By attribute of a batch, a tensor of the reply with a row for each node, or for each edge.
    node_tensors: Mapping[str, str] = field(default_factory=dict)
    edge_tensors: Mapping[str, str] = field(default_factory=dict)
    # By argument, the plain values that a checkpoint must agree on.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The arguments that decide a batch's size. With them, the loader tries its first batch when it
    # is made, and names them if that is past the server's limits.
    size_arguments: str | None = None
    # False where the seeds only lead to a batch's nodes, so that it says nothing about them.
    has_seeds: bool = True
    # Whether batches see only the training edges of a type that has splits, as training links do.
    holds_out_edges: bool = False
    # If only some of the view's edge types are followed: for each, the type that the server draws
    # from in its place. With `weight_attr`, that must have its edge ids.
    drawn_types: Mapping[TypeKey, TypeKey] = field(default_factory=dict)
