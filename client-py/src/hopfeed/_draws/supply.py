"""Columns that this process holds and the server needs, such as assigned weights."""

import base64
import hashlib
from typing import Any

from numpy.typing import NDArray

from .._base.errors import LimitError
from .._transport.visit import Send
from .._view.graph import GraphType

# In base64 this nearly fills a request.
_MOST_BYTES = 95 << 20


class Supplied:
    """A copy of one value for each id of a type, which later edits do not reach."""

    def __init__(
        self,
        argument: str,
        owner: GraphType,
        values: NDArray[Any],
        is_timestamp: bool = False,
        dtype: str | None = None,
    ) -> None:
        if values.nbytes > _MOST_BYTES:
            raise LimitError(
                f"{argument} is {values.nbytes:,} bytes, and a loader sends at most "
                f"{_MOST_BYTES:,}; store it with `hopfeed add`, and pass the column's name"
            )
        self.owner, self.is_timestamp, self._dtype = owner, is_timestamp, dtype or values.dtype.name
        self.values = values.astype(values.dtype.newbyteorder("<"), order="C")
        self.fingerprint = fingerprint(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Supplied, ("", self.owner, self.values, self.is_timestamp, self._dtype)

    @property
    def name(self) -> str:
        """What the server calls it. The values are sent unless this connection has sent them."""
        connection = self.owner.graph.connection
        names, key = connection.supplied_names, (self.owner.name, self._dtype, self.fingerprint)
        if key not in names:
            names[key] = str(connection.long_action("supply", self._request())["name"])
        return names[key]

    def send_again(self, send: Send) -> None:
        """To a replica that lacks it. The name follows from the values, so it is the same there."""
        send(self.name, self._request)

    def _request(self) -> dict[str, Any]:
        owner = self.owner
        return owner.graph.request([owner]) | {
            "edge_type" if owner.is_edge_type else "node_type": owner.name,
            "dtype": self._dtype,
            "values": base64.b64encode(self.values.data).decode(),
        }


def fingerprint(values: NDArray[Any]) -> str:
    return f"{values.dtype.name}:{hashlib.sha256(values.reshape(-1).data).hexdigest()}"
