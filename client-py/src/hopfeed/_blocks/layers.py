"""Cuts a batch's tensors into blocks. Every block is a set of views, so nothing is copied."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from .._base.rows import slice_rows
from .block import Block, EdgeType, NodeFrames
from .frames import ID, Frame
from .history_plan import BatchHistory

Columns = dict[str, Any]


class Layers:
    """Hop `h` has the next edges of each type. They lead to the nodes of the hops before it."""

    def __init__(
        self,
        nodes: Mapping[str, Columns],
        edges: Mapping[EdgeType, Columns],
        aggregates: Mapping[tuple[str, str], Any],
        levels: Mapping[str, Any],
        history: BatchHistory | None,
    ) -> None:
        """`aggregates` are by node type and name."""
        self._aggregates, self.levels, self._history = aggregates, levels, history
        # DGL sorts its types.
        self._nodes = {key: dict(nodes[key]) for key in sorted(nodes)}
        self._edges = {key: dict(edges[key]) for key in sorted(edges)}
        self._node_stops, self._edge_starts, self._ends = {}, {}, {}
        for key, columns in self._nodes.items():
            self._node_stops[key] = list(accumulate(columns.pop("num_sampled_nodes")))
            columns[ID] = columns.pop("n_id")
            columns.pop("num_nodes", None)
        for relation, columns in self._edges.items():
            counts = columns.pop("num_sampled_edges")
            self._edge_starts[relation] = list(accumulate(counts, initial=0))
            self._ends[relation] = columns.pop("edge_index")
            if "e_id" in columns:
                columns[ID] = columns.pop("e_id")

    @property
    def edge_types(self) -> list[EdgeType]:
        return list(self._edges)

    def nodes(self, hop: int) -> NodeFrames:
        """Those that are expanded at this hop: at 0, the seeds."""
        return {
            key: _rows(columns, 0, self._node_stops[key][hop])
            for key, columns in self._nodes.items()
        }

    def blocks(self, hops: int) -> list[Block]:
        """Input layer first. Where no hop is left, a block without edges carries the columns."""
        blocks = [self._block(hop) for hop in reversed(range(hops))] or [self._seeds_alone()]
        for (key, name), rows in self._aggregates.items():
            blocks[0].srcnodes[key].data[name] = rows
        for block in blocks:
            block.levels = self.levels
        if self._history:
            self._history.add_to(blocks)
        return blocks

    def _seeds_alone(self) -> Block:
        ends = {key: each[:, :0] for key, each in self._ends.items()}
        frames = {key: _rows(columns, 0, 0) for key, columns in self._edges.items()}
        return Block(self.nodes(0), self.nodes(0), ends, frames)

    def _block(self, hop: int) -> Block:
        ends, frames = {}, {}
        for key, columns in self._edges.items():
            start, stop = self._edge_starts[key][hop : hop + 2]
            ends[key], frames[key] = self._ends[key][:, start:stop], _rows(columns, start, stop)
        return Block(self.nodes(hop + 1), self.nodes(hop), ends, frames)


def _rows(columns: Columns, start: int, stop: int) -> Frame:
    return Frame(
        stop - start, {name: slice_rows(each, start, stop) for name, each in columns.items()}
    )
