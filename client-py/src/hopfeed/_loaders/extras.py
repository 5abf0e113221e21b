"""Tensors that a kind of loader asks for beside a batch's columns."""

from typing import Any

from .. import _core
from .._batches.batch import Attributes
from .._transport import messages
from .._transport.connection import Calls
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .._view.graph import Column


class Extras:
    """This class asks for none. Made at the start of each epoch, from the view as it is then."""

    has_tables = False
    # Whether the batches are those of `Loader.sample`.
    is_on_demand = False
    # Whether a batch holds nothing else, so that `whole_batch` makes it.
    is_whole_batch = False

    def __init__(self, data: RemoteData) -> None:
        self._data = data
        # The `extras` of a sample request, and the stored columns that they read.
        self.requests: list[messages.Extra] = []
        self.columns: list[Column] = []

    def connection(self) -> Calls:
        """On which the batches are asked for."""
        return self._data._graph.connection

    def staged(self) -> dict[Key, Any]:
        """As `BatchMaker.staged`."""
        return {}

    def before_epoch(self, edge_rules: dict[str, Any], splits: str) -> None:
        """`edge_rules` and `splits` are those of the epoch's requests."""

    def before_call(self) -> list[_core.Latch]:
        """Returns what a batch's call is to wait for."""
        return []

    def convert(self, reply: Reply, attributes: Attributes) -> None:
        """Adds to the attributes."""

    def whole_batch(self, reply: Reply) -> Any:
        raise NotImplementedError

    def check(self) -> None:
        """Raises what should keep the next batch from the trainer."""
