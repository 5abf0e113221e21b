"""Asks the server for the batches of a pass, and turns its replies into tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from .._base.formats import from_numpy
from .._seeds.seeds import Seeds
from .._tables.table import Table
from .._transport import messages
from .._transport.call import result_of
from .._transport.connection import Calls
from .._transport.reply import Key, Reply
from .._view.data import RemoteData
from .._view.graph import Column, GraphType
from .._view.storage import Local
from .arguments import local_rows
from .passes import Pass
from .sums import Degree, Sum
from .tables import Tables
from .values import Batch, Input, Value
from .visible import Visible


@dataclass
class PendingReply:
    call: "_core.Call[_core.Reply]"

    def work_ahead(self) -> None:
        pass

    def result(self) -> Reply:
        return Reply(result_of(self.call))


class Requests:
    def __init__(
        self, data: RemoteData, visible: Visible, tables: Tables, plan: Pass, seeds: Seeds
    ) -> None:
        self._plan, self._seeds, self._visible, self._tables = plan, seeds, visible, tables
        # By value, and whether it is for all the batch's nodes.
        self._extras: dict[tuple[Value, bool], messages.Extra] = {}
        self._columns: list[Column] = [*visible.columns]
        if isinstance(seeds.split, Column):
            self._columns.append(seeds.split)
        self._edge_types, hops = plan.edge_types, int(bool(plan.received_around or plan.edge_types))
        for value in plan.received_around:
            self._add_extra(value, is_around=True)
        of_edges = [
            each.column
            for each in plan.received
            if isinstance(each, Input) and each.owner in self._edge_types
        ]
        for value in plan.received:
            if not (value.owner.is_edge_type or value in plan.received_around):
                self._add_extra(value, is_around=False)
        stored = [each for each in of_edges if isinstance(each, Column)]
        self._sample = visible.rules.request() | {
            "fanout": [0] * hops,
            "edge_fanouts": {each.name: {"hops": [-1]} for each in self._edge_types},
            "node_columns": {},
            "edge_columns": {"names": [each.path for each in stored]},
            "edge_ids": len(stored) < len(of_edges),
            "extras": list(self._extras.values()),
        }
        paths = [each.path for each in self._columns + stored]
        self._start = data._graph.request([*data._types, *visible.rules.types], paths)
        pinned = (table.connection for table in tables.open.values() if isinstance(table, Table))
        self._connection: Calls = next(pinned, data._graph.connection)

    def _add_extra(self, value: Value, is_around: bool) -> None:
        extra: messages.Extra = {"name": str(len(self._extras)), "hops": int(is_around)}
        if value in self._plan.scratch_sums:
            return
        if isinstance(value, Degree):
            extra["neighborhood"] = value.neighborhood()
        elif total := next((each for each in self._plan.sums if each is value), None):
            extra |= self._source(total.source, is_summed=True)
            extra["neighborhood"] = total.neighborhood()
        elif source := self._source(value):
            extra |= source
        else:
            return
        self._extras[value, is_around] = extra

    def _source(self, value: Value, is_summed: bool = False) -> messages.Extra:
        """Empty for what this process has itself."""
        if not isinstance(value, Input) or (is_summed and value in self._tables.open):
            table = self._tables.open[value]
            return {"table": table.id} if isinstance(table, Table) else {}
        if isinstance(value.column, Column):
            self._columns.append(value.column)
            return {"column": value.column.path}
        return {}

    def _request(self, places: range) -> messages.Request:
        if self._seeds.ids is None:
            seeds = self._seeds.request() | {"places": messages.range_of(places)}
        else:
            seeds = self._seeds.request(np.arange(places.start, places.stop))
        return self._start | {"sample": self._sample | {"seeds": seeds}}

    def prepare(self) -> None:
        """The index of a mask or of times may take longer to build than a batch may take."""
        if self._sample.keys() & {"edge_rules", "time"}:
            self._connection.prepare(self._request(range(1)), self._visible.uploads())

    def starter(self, most_held: int) -> Callable[[range], PendingReply]:
        pool = _core.BufferPool()
        pool.keep_at_least(most_held)
        route, options = _core.Route(pool), _core.CallOptions(uploads=self._visible.uploads())
        return lambda places: PendingReply(
            self._connection.client.get(_core.Request(self._request(places)), route, options)
        )

    def batch(self, reply: Reply, count: int, device: torch.device) -> Batch:
        plan, types = self._plan, self._plan.owner.graph.types.values()
        around = {each: len(n_id(reply, each)) for each in types if not each.is_edge_type}
        edge_index = {
            each: _tensor(reply, (each.name, "edge_index")).to(device) for each in self._edge_types
        }
        counts = {plan.owner: count} | {each: ends.size(1) for each, ends in edge_index.items()}
        batch = Batch(device, counts, around, edge_index)
        for value in plan.received_around:
            rows = self._rows(reply, value, True, around[value.owner])
            batch.rows_around[value] = value.unflattened(rows.to(device))
        for value in plan.received:
            if value in batch.rows_around:
                batch.rows[value] = (
                    batch.rows_around[value].narrow(value.axis, 0, count).contiguous()
                )
            else:
                rows = self._rows(reply, value, False, counts.get(value.owner, 0))
                batch.rows[value] = value.unflattened(rows.to(device))
        return batch

    def _rows(self, reply: Reply, value: Value, is_around: bool, count: int) -> Tensor:
        owner = value.owner
        if not count:
            return torch.empty(0, value.width, dtype=value.dtype)
        if extra := self._extras.get((value, is_around)):
            rows = _tensor(reply, (owner.name, f"extra/{extra['name']}"))
            return Tables.unpacked(value, rows) if "table" in extra else rows
        if not isinstance(value, Input):
            return self._from_scratch(reply, value, count)
        if isinstance(value.column, Column):
            return _tensor(reply, (owner.name, value.column.name))
        ids = reply.arrays[owner.name, "e_id" if owner.is_edge_type else "n_id"][:count]
        is_local = isinstance(value.column, Local)
        return local_rows(value.column, ids) if value.column and is_local else torch.from_numpy(ids)

    def _from_scratch(self, reply: Reply, value: Value, count: int) -> Tensor:
        total = value if isinstance(value, Sum) and value in self._plan.scratch_sums else None
        stored = total.source if total else value
        table, ids = self._tables.in_scratch(stored), torch.from_numpy(n_id(reply, stored.owner))
        assert table is not None
        if total is None:
            return Tables.unpacked(value, table.index_select(0, ids[:count]))
        edge_index = _tensor(reply, (total.edges.owner.name, "edge_index"))
        return total.of_table(table, ids, edge_index, count)


def n_id(reply: Reply, owner: GraphType) -> NDArray[np.int64]:
    return reply.arrays[owner.name, "n_id"]


def _tensor(reply: Reply, key: Key) -> Tensor:
    tensor: Tensor = from_numpy(reply.arrays[key], reply.fields[key].dtype, "torch")
    return tensor
