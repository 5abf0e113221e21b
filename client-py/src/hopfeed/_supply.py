"""Columns that this process holds and the server needs, such as assigned weights."""

import base64
import hashlib
import threading
import time
from typing import Any

from numpy.typing import NDArray

from ._errors import LimitError
from ._graph import GraphType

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
        self._lock, self._sent_at = threading.Lock(), 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Supplied, ("", self.owner, self.values, self.is_timestamp, self._dtype)

    @property
    def name(self) -> str:
        """What the server calls it. The values are sent unless this connection has sent them."""
        names = self.owner.graph.connection.supplied_names
        key = (self.owner.name, self._dtype, self.fingerprint)
        if key not in names:
            names[key] = self._send()
        return names[key]

    def send_again(self, asked_at: float) -> None:
        """Calls in flight miss a column together, and one of them sends it for all."""
        with self._lock:
            if self._sent_at < asked_at:
                self._send()
                self._sent_at = time.perf_counter()

    def _send(self) -> str:
        owner = self.owner
        request = owner.graph.request([owner]) | {
            "edge_type" if owner.is_edge_type else "node_type": owner.name,
            "dtype": self._dtype,
            "values": base64.b64encode(self.values.data).decode(),
        }
        return str(owner.graph.connection.long_action("supply", request)["name"])


def fingerprint(values: NDArray[Any]) -> str:
    return f"{values.dtype.name}:{hashlib.sha256(values.reshape(-1).data).hexdigest()}"
