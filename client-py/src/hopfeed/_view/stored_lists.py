"""Questions about a list of nodes or edges that the server holds, with no neighbours drawn."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from .._transport.pool import BufferPool
from .graph import GraphType

# Entries that are read in one call.
_PART = 1 << 20


def bare_request(
    owner: GraphType, seeds: dict[str, Any], paths: Sequence[str] = ()
) -> dict[str, Any]:
    """`paths` are the columns that `seeds` names."""
    nothing = {"node_columns": {}, "edge_columns": {}, "edge_ids": False}
    return owner.graph.request([owner], paths) | {"sample": nothing | {"seeds": seeds}}


def in_parts(count: int) -> Iterator[dict[str, Any]]:
    """The fields of `seeds` that pick each part of a list in turn."""
    for start in range(0, count, _PART):
        yield {"places": {"start": start, "stop": min(start + _PART, count)}}


def read_tensor(
    owner: GraphType, request: dict[str, Any], tensor: str, resupply: Any = None
) -> NDArray[Any]:
    """One tensor of the answer to a `bare_request`."""
    call = owner.graph.connection.stream(
        request, BufferPool(0), lambda reply: reply.arrays, resupply=resupply
    )
    return call.result()[owner.name, tensor]
