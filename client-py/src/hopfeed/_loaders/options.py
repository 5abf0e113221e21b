"""A loader's arguments, once they have been checked."""

from dataclasses import dataclass
from typing import Any

from .._base.cuda import has_cuda
from .._base.formats import Format
from .._batches.quantizing import TransferDtype
from .._batches.shapes import FixedShapes
from .._draws.fanouts import Fanouts
from .._draws.negatives import Negatives
from .._draws.sampling import Sampling
from .._draws.selection import Selection
from .._seeds.batching import Batching
from .._seeds.seeds import Seeds
from .._transport import messages


@dataclass(frozen=True)
class Options:
    """Columns are still as they were given, since each epoch looks them up in the view anew."""

    seeds: Seeds
    seed_time: Any
    batching: Batching
    fanouts: Fanouts
    sampling: Sampling
    selection: Selection
    # In place of the layout that `subgraph_type` would ask for.
    layout: messages.Layout | None
    negatives: Negatives | None
    exclude: str | None
    aggregate: str | None
    transfer_dtype: TransferDtype
    dequantize: bool
    shapes: FixedShapes | None
    edge_ids: bool
    format: Format
    device: Any
    pin_memory: bool
    prefetch: int
    timeout: float
    # What this kind of loader calls `fanouts` and `seed_time`.
    fanout_argument: str
    time_argument: str

    @property
    def pins(self) -> bool:
        """As in torch, `pin_memory` does nothing without a GPU."""
        return self.pin_memory and self.format != "numpy" and has_cuda()
