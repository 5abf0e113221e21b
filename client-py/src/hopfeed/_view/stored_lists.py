"""Questions about a list of nodes or edges that the server holds, with no neighbours drawn."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from .. import _core
from .._transport import messages
from .graph import GraphType

# Entries that are read in one call.
_PART = 1 << 20


def bare_request(
    owner: GraphType, seeds: messages.Seeds, paths: Sequence[str] = ()
) -> messages.Request:
    """`paths` are the columns that `seeds` names."""
    nothing: messages.SampleRequest = {"node_columns": {}, "edge_columns": {}, "edge_ids": False}
    return owner.graph.request([owner], paths) | {"sample": nothing | {"seeds": seeds}}


def in_parts(count: int) -> Iterator[messages.Seeds]:
    """The fields of `seeds` that pick each part of a list in turn."""
    for start in range(0, count, _PART):
        yield {"places": {"start": start, "stop": min(start + _PART, count)}}


def read_tensor(
    owner: GraphType, request: messages.Request, tensor: str, uploads: Sequence[_core.Upload] = ()
) -> NDArray[Any]:
    """One tensor of the answer to a `bare_request`."""
    reply = owner.graph.connection.get(request, None, _core.CallOptions(uploads=uploads))
    return reply.arrays[owner.name, tensor]
