"""Columns that this process holds and the server needs, such as assigned weights."""

import hashlib
from collections.abc import Iterable
from typing import Any, Literal

from numpy.typing import NDArray

from .. import _core
from .._base.errors import LimitError
from .._base.formats import as_bytes
from .._transport.connection import answer_of
from .._view.graph import GraphType

# It has to fit into a request beside the seeds.
MOST_BYTES = 95 << 20

DateUnit = Literal["ns", "s", "s, rounded up"]


class Uploaded:
    """A copy of one value for each id of a type, which later edits do not reach."""

    def __init__(
        self,
        argument: str,
        owner: GraphType,
        values: NDArray[Any],
        date_unit: DateUnit | None = None,
        dtype: str | None = None,
    ) -> None:
        if values.nbytes > MOST_BYTES:
            raise LimitError(
                f"{argument} is {values.nbytes:,} bytes, and a loader sends at most "
                f"{MOST_BYTES:,}; store it with `hopfeed add`, and pass the column's name"
            )
        self.owner, self._date_unit, self._dtype = owner, date_unit, dtype or values.dtype.name
        self.is_timestamp, self.is_seconds = date_unit == "ns", date_unit in ("s", "s, rounded up")
        self.is_rounded_up = date_unit == "s, rounded up"
        self.values = values.astype(values.dtype.newbyteorder("<"), order="C")
        self.fingerprint = fingerprint(self.values)
        # Views that share a connection may have other edges under one name.
        self._key = (
            owner.graph.digests.get(owner.name, "") + owner.name,
            self._dtype,
            self.fingerprint,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Uploaded, ("", self.owner, self.values, self._date_unit, self._dtype)

    @property
    def sent_name(self) -> str | None:
        """What the server calls it, once this connection has sent it."""
        return self.owner.graph.connection.uploaded_names.get(self._key)

    @property
    def name(self) -> str:
        """The values are sent if they were not yet. The name follows from them, at any replica."""
        connection = self.owner.graph.connection
        if (name := self.sent_name) is None:
            call = connection.client.upload(self.upload(""), _core.CallOptions(is_patient=True))
            name = connection.uploaded_names[self._key] = str(answer_of(call)["name"])
        return name

    def upload(self, name: str) -> _core.Upload:
        owner = self.owner
        fields = {
            "edge_type" if owner.is_edge_type else "node_type": owner.name,
            "dtype": self._dtype,
        }
        return _core.Upload(name, {**owner.graph.request([owner]), **fields}, as_bytes(self.values))


def uploads(sources: Iterable[object]) -> list[_core.Upload]:
    """For a replica that lacks some of the columns that a request names."""
    uploaded = {each.sent_name: each for each in sources if isinstance(each, Uploaded)}
    return [each.upload(name) for name, each in uploaded.items() if name]


def fingerprint(values: NDArray[Any]) -> str:
    return f"{values.dtype.name}:{hashlib.sha256(values.reshape(-1).data).hexdigest()}"
