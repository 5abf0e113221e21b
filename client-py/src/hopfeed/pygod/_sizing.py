"""Whether a whole graph fits a device as one batch, and what would."""

from collections.abc import Callable
from dataclasses import dataclass

from .._base.errors import LimitError

_FLOAT_BYTES = 4
# For each node and layer: the input, the output, and their gradients.
_COPIES_OF_A_ROW = 4
# For each edge, a layer at a time: the gathered row and the weighted one.
_COPIES_OF_A_MESSAGE = 2
# Batches around hubs are far above the mean.
_HEADROOM = 8
_SIZES = (4096, 2048, 1024, 512, 256)
_FANOUT_CAPS = (10, 5, 3, 2)


@dataclass(frozen=True)
class Workload:
    nodes: int
    edges: int
    features: int
    hidden: int
    fanouts: list[int]
    # The cells of the structure product, for a batch's seeds and nodes.
    cells: Callable[[float, float], float]

    def batch_bytes(self, seeds: int, fanouts: list[int]) -> float:
        """A rough figure, for nodes of the mean degree."""
        degree = self.edges / self.nodes
        nodes = frontier = float(min(seeds, self.nodes))
        edges = 0.0
        for fanout in fanouts:
            drawn = frontier * (degree if fanout < 0 else min(fanout, degree))
            frontier = min(drawn, self.nodes - nodes)
            nodes, edges = nodes + frontier, edges + drawn
        rows = _COPIES_OF_A_ROW * nodes * (self.features + len(fanouts) * self.hidden)
        messages = _COPIES_OF_A_MESSAGE * edges * max(self.features, self.hidden)
        return _FLOAT_BYTES * (rows + messages + self.cells(min(seeds, self.nodes), nodes))

    def suggestion(self, free: int) -> str:
        """Smaller batches come before fewer neighbours."""
        capped = [
            [cap if each < 0 else min(each, cap) for each in self.fanouts] for cap in _FANOUT_CAPS
        ]
        choices = [(size, fanouts) for fanouts in [self.fanouts, *capped] for size in _SIZES]
        fitting = (each for each in choices if self.batch_bytes(*each) * _HEADROOM <= free)
        size, fanouts = next(fitting, choices[-1])
        return f"batch_size={size}" + ("" if fanouts == self.fanouts else f", num_neigh={fanouts}")

    def check_whole(self, device: str, free: int) -> None:
        if (needed := self.batch_bytes(self.nodes, self.fanouts)) > free > 0:
            raise LimitError(
                f"batch_size=0 means the whole graph at once, and {self.nodes:,} nodes with "
                f"{self.edges:,} edges are reckoned at {needed / 1e9:,.1f} GB, where {device} has "
                f"{free / 1e9:,.1f} GB free; try {self.suggestion(free)}"
            )
