"""`TaskTable`: rows of (entity, time, label), as a loader's seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._base.errors import ArgumentError, GraphChangedError
from .._base.formats import from_numpy
from .._draws.sources import find_column
from .._view.data import RemoteData, checked_view
from .._view.graph import GraphType
from .links import is_typed, type_and_links
from .seeds import Seeds, named_types

# A column's name, None to find it, or False to do without.
Named = str | Literal[False] | None


@dataclass(frozen=True)
class Targets:
    """For each row, a list of nodes: `nodes[offsets[row] : offsets[row + 1]]`."""

    offsets: NDArray[np.int64]
    nodes: NDArray[np.int64]


class TaskTable:
    """A table of (entity, time, label), which a loader takes in place of its seeds.

    Each row is a seed that sees the graph as it was at the row's time, and a batch has the labels
    of its seeds as `y`. An entity may have many rows.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`.
        table: A pandas or Arrow table, a dict of columns, the path of a Parquet or CSV file or of
            a folder of those, or a task's `Table` from RelBench, which needs no further argument.
        node_type: That of the entities. It may be left out where the graph has only one.
        id: The column of the entities' ids, as the build's input had them.
        time: The column of times; by default the only one of dates. False for none.
        label: The column of labels; by default the only one that is left. False for none.
        target_type: For recommendation, a node type. Each label is then an id of that type, or a
            list of such ids.
    """

    def __init__(
        self,
        data: RemoteData,
        table: Any,
        node_type: str | None = None,
        *,
        id: str | None = None,
        time: Named = None,
        label: Named = None,
        target_type: str | None = None,
    ) -> None:
        from . import task_files as files

        data = checked_view(data)
        keys: dict[str, str] = {}
        if hasattr(table, "fkey_col_to_pkey_table"):
            keys, time = table.fkey_col_to_pkey_table, table.time_col if time is None else time
            table = table.df
        given, table = table, files.read_table(table, [n for n in (id, target_type and label) if n])
        columns = files.own_columns(table)
        if id is None:
            names = [each for each in keys if each in columns and each != label]
            names = [each for each in names if not files.holds_lists(table[each])]
            id = _only("id", names or columns)
        if time is None:
            others = [each for each in columns if each not in (id, label)]
            dates = [each for each in others if files.holds_dates(table, each)]
            is_timed = any(t.time_column or find_column(data, t, "time") for t in data._types)
            if dates or is_timed or {"time", "timestamp"}.intersection(others):
                time = _only("time", dates, ", or time=False to let the seeds see the future")
        if label is None and (left := [n for n in columns if n not in (id, time)]):
            label = _only("label", left, ", or label=False")
        if target_type and not label:
            raise ArgumentError("target_type needs label, the column of the targets' ids")
        # Only now are a CSV file's columns of ids known.
        table = files.with_ids_as_text(given, table, [id, label] if target_type and label else [id])

        entities = _node_type(data, node_type or keys.get(id), "node_type")
        self.node_type = entities.name
        self._format, self._digests = data._format, {entities.name: _digest(entities)}
        self._nodes = files.node_numbers(entities, id, files.column_named(table, id))
        self._time = files.times_in(time, files.column_named(table, time)) if time else None
        self._labels: NDArray[Any] | None = None
        self._targets: Targets | None = None
        self.target_type: str | None = None
        if label and (target_type := target_type or keys.get(label)):
            targets = _node_type(data, target_type, "target_type")
            self.target_type, self._digests[targets.name] = targets.name, _digest(targets)
            rows, nodes = files.node_lists(targets, label, files.column_named(table, label))
            self._targets = _as_sets(rows, nodes, len(self), targets.count)
        elif label:
            self._labels = files.labels_in(label, files.column_named(table, label))

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        targets = f", target_type={self.target_type!r}" if self.target_type else ""
        return f"TaskTable({self.node_type!r}, rows={len(self)}{targets})"

    @property
    def nodes(self) -> Any:
        """Each row's node number."""
        return from_numpy(self._nodes.copy(), "", self._format)

    @property
    def y(self) -> Any:
        """Each row's label. None without labels, and for recommendation."""
        return None if self._labels is None else from_numpy(self._labels.copy(), "", self._format)

    def _seeds(self, data: RemoteData) -> Seeds:
        if changed := [n for n, own in self._digests.items() if data._graph.digests.get(n) != own]:
            raise GraphChangedError(
                f"the TaskTable was made for other nodes of {changed[0]!r}; make it with this view"
            )
        owner = data._graph.types[self.node_type]
        return Seeds(owner, len(self), input_id_is_position=True, ids=self._nodes)

    def _with_times(
        self, data: RemoteData, options: dict[str, Any], argument: str, rows: Any = slice(None)
    ) -> dict[str, Any]:
        """A loader's `options` with the times of these rows, and by default the store's times."""
        if self._time is None:
            return options
        if options.get(argument) is not None:
            raise ArgumentError(f"the TaskTable has the seeds' times; leave {argument} out")
        time_attr = options.get("time_attr")
        if time_attr is None:
            # A type that declares none may have been assigned times under the others' name.
            declared = sorted({each.time_column for each in data._types if each.time_column})
            time_attr = {
                each.key: name
                for each in data._types
                for name in ([each.time_column] if each.time_column else declared)
                if find_column(data, each, name)
            }
            if not time_attr:
                raise ArgumentError(
                    "the TaskTable has times, and the graph declares none; pass time_attr, or make "
                    "the TaskTable with time=False"
                )
        return options | {argument: self._time[rows], "time_attr": time_attr}

    def _lists(self) -> Targets:
        if self._targets is None:
            raise ArgumentError("this TaskTable has no links; make it with label and target_type")
        return self._targets


def task_as_links(
    data: RemoteData, edge_label_index: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Turns (TYPE, TaskTable) into pairs and their times. Anything else stays as it is."""
    if isinstance(edge_label_index, Mapping) and len(edge_label_index) == 1:
        [pair] = edge_label_index.items()
        edge_label_index = pair if isinstance(pair[1], TaskTable) else edge_label_index
    if isinstance(edge_label_index, TaskTable) or _is_among(edge_label_index):
        raise ArgumentError("a TaskTable is the only links of its loader; pass (TYPE, the table)")
    if not (is_typed(edge_label_index) and isinstance(task := edge_label_index[1], TaskTable)):
        return edge_label_index, options
    targets = task._lists()
    rows = np.repeat(np.arange(task._seeds(data).count), np.diff(targets.offsets))
    links = (edge_label_index[0], np.stack([task._nodes[rows], targets.nodes]))
    if (key := type_and_links(data, links)[0].key)[::2] != (task.node_type, task.target_type):
        raise ArgumentError(
            f"edge_label_index names {key}, and the TaskTable's links lead from "
            f"{task.node_type!r} to {task.target_type!r}; name a type with those ends"
        )
    return links, task._with_times(data, options, "edge_label_time", rows)


def task_as_nodes(input_nodes: Any) -> TaskTable | None:
    if _is_among(input_nodes) or _is_second(input_nodes):
        raise ArgumentError("a TaskTable knows its node type; pass it by itself as input_nodes")
    return input_nodes if isinstance(input_nodes, TaskTable) else None


def _is_among(given: Any) -> bool:
    return isinstance(given, Mapping) and any(isinstance(v, TaskTable) for v in given.values())


def _is_second(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], TaskTable)


def _only(argument: str, names: list[str], or_else: str = "") -> str:
    if len(names) != 1:
        among = f"which of {names}" if names else "which column"
        raise ArgumentError(
            f"it cannot be told {among} is the task's {argument}; pass {argument}=NAME{or_else}"
        )
    return names[0]


def _node_type(data: RemoteData, name: str | None, argument: str) -> GraphType:
    if name is None and len(data.node_types) != 1:
        raise ArgumentError(f"{argument} must name one of the node types {data.node_types}")
    [found] = named_types(data, {name or data.node_types[0]: None}, argument)
    return data._graph.types[found]


def _digest(nodes: GraphType) -> str:
    return nodes.graph.digests[nodes.name]


def _as_sets(rows: NDArray[Any], nodes: NDArray[Any], num_rows: int, num_nodes: int) -> Targets:
    """As in RelBench, a target that a row lists twice counts once."""
    firsts = np.sort(np.unique(rows * num_nodes + nodes, return_index=True)[1])
    return Targets(np.searchsorted(rows[firsts], np.arange(num_rows + 1)), nodes[firsts])
