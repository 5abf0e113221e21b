"""One version of a served graph, and reads of its columns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._base.errors import LimitError, ServerError
from .._base.type_keys import AUXILIARY, TypeKey
from .._transport import messages
from .._transport.connection import Connection
from .._transport.description import DERIVED, Info, changed_between, digests_of, version_of
from .._transport.parts import in_parts
from .._transport.reply import Reply, numpy_dtype

Kind = Literal["node_column", "edge_column", "edge_index", "split", "degree"]

# Rows in one call. A range is cheap to send, and each read of edges costs the server a scan.
_LISTED_ROWS = 1 << 20
_RANGE_ROWS = 1 << 23
# Ids in one call. They travel as JSON, which takes the server many times their size.
_TRANSLATED_IDS = 1 << 14
# A column up to this size that is indexed again is fetched whole: it is probably read in a loop.
_SMALL_BYTES = 16 << 20
# What scripts fetch a whole column for, and how to do without.
_WITH_INFER = "; to run a model on the whole graph, use hopfeed.infer"
_IN_PLACE_OF_ALL = {
    "node_column": _WITH_INFER,
    "edge_index": (
        "; hopfeed's loaders, hopfeed.transforms, in_degrees() and out_degrees() leave the edges "
        f"on the server{_WITH_INFER}"
    ),
}


def out_edges_key(key: TypeKey) -> TypeKey:
    """That of the auxiliary type whose in-edges are this type's out-edges."""
    return key[2], f"{AUXILIARY}out.{key[1]}", key[0]


class Inspection(NamedTuple):
    # Whether each pair of nodes has as many edges one way as the other.
    is_symmetric: bool
    num_loops: int
    # Sums of 64 bits over the edges, as they are and reversed. Those of several types add up.
    hash: int
    reverse_hash: int
    # Whether `edge_index` ascends by target, and whether strictly by target and then by source.
    is_sorted_by_target: bool
    is_coalesced_by_target: bool
    # The distinct pairs of a source and a target, without loops.
    num_pairs: int


class Change(ABC):
    """What one transform does to a graph, in a form that `refresh` can repeat."""

    @abstractmethod
    def steps(self) -> list[messages.Transform]: ...

    def for_version(self, graph: "Graph", may_differ: bool) -> "Change":
        """The same change of another version. With `may_differ`, it may be drawn anew."""
        return self

    def held_out(self) -> list[str]:
        """For a split: names for the edges of its parts, up to this one. Each has those before."""
        return []


@dataclass(frozen=True)
class _Steps(Change):
    listed: tuple[messages.Transform, ...]

    def steps(self) -> list[messages.Transform]:
        return list(self.listed)


class Graph:
    # For a view that an earlier release pickled, as part of a `History`.
    version = 0
    transforms: messages.Transforms | None = None
    changes: tuple[Change, ...] = ()

    def __init__(self, connection: Connection, info: Info, fetch_limit: int) -> None:
        self.connection, self.fetch_limit = connection, fetch_limit
        self.name: str = info["name"]
        self.version, self.digests = version_of(info), digests_of(info)
        self.lineage: str = info.get("lineage", "")
        nodes, edges = info["node_types"], info.get("edge_types", [])
        self.is_plain = len(nodes) == len(edges) == 1 and not info.get("heterogeneous")
        types = (GraphType(self, described) for described in (*nodes, *edges))
        # In the store's order, node types first.
        self.types: dict[TypeKey, GraphType] = {each.key: each for each in types}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        return self

    def request(self, types: Iterable["GraphType"], paths: Iterable[str] = ()) -> messages.Request:
        """The start of a request that gets these types and columns as they are in this version."""
        names = [*(each.name for each in types if each.is_stored), *paths]
        digests = {name: self.digests[name] for name in names}
        start: messages.Request = {"graph": self.name, "digests": digests}
        if self.version:
            start["version"] = self.version
        return start | {"transforms": self.transforms} if self.transforms else start

    def stored_request(
        self, types: Iterable["GraphType"], paths: Iterable[str] = ()
    ) -> messages.Request:
        """The same for a call that is about nodes alone, which no transform changes."""
        start = self.request(types, paths)
        start.pop("transforms", None)
        return start | {"digests": _without_derived(start["digests"])}

    @property
    def has_one_type_of_each_kind(self) -> bool:
        """DGL calls that homogeneous, also where PyG has a `HeteroData`."""
        kinds = [each.is_edge_type for each in self.types.values() if not each.is_auxiliary]
        return kinds == [False, True]

    @property
    def steps(self) -> list[messages.Transform]:
        return self.transforms["steps"] if self.transforms else []

    @property
    def steps_of_view(self) -> list[messages.Transform]:
        """Without those that a loader has added to follow out-edges."""

        def is_for_out_edges(step: messages.Transform) -> bool:
            return _reverses_all(step) or ("reverse" in step and f"/{AUXILIARY}" in step["into"])

        return [step for step in self.steps if not is_for_out_edges(step)]

    def transformed(self, steps: Sequence[messages.Transform]) -> "Graph":
        """The graph after these further steps, which the server works out now."""
        return self.changed(_Steps(tuple(steps))) if steps else self

    def changed(self, change: Change) -> "Graph":
        steps, pins = [*self.steps, *change.steps()], self.stored_digests(self.digests)
        # Request's own digests are of the result, in which a step may have replaced these.
        asked: messages.Transforms = {"steps": steps, "digests": pins}
        info = self.connection.long_action(
            "derive", self.stored_request([]) | {"transforms": asked}
        )
        # A server answers from any version that has the digests.
        graph = Graph(self.connection, info | {"version": self.version}, self.fetch_limit)
        graph.is_plain, graph.changes = self.is_plain, (*self.changes, change)
        # Later requests pin what they read themselves, and from here only what the steps do.
        inputs = {step.get("edge_type", "") for step in steps}
        read = {
            name: pin
            for name, pin in info["transforms"]["digests"].items()
            if "/" not in name or _is_of_edge_type(name, inputs)
        }
        graph.transforms = {"steps": steps, "digests": dict(sorted(read.items()))}
        return graph

    def changed_like(self, earlier: "Graph", may_differ: bool) -> "Graph":
        """This stored graph, with the transforms of another version's."""
        graph = self
        for change in earlier.changes:
            graph = graph.changed(change.for_version(graph, may_differ))
        return graph

    def stored_digests(self, digests: Mapping[str, str]) -> dict[str, str]:
        """Those of the stored data from which the types and columns in `digests` follow."""
        return _without_derived(digests) | (self.transforms["digests"] if self.transforms else {})

    def own(self, column: "Column") -> "Column | None":
        """This graph's column that holds the same as one of any graph."""
        if column.graph.digests[column.path] != self.digests.get(column.path):
            return None
        own = self.types[column.owner.key].columns[column.name]
        return own.split if column.kind == "split" else own

    def has_split(self, edges: "GraphType") -> bool:
        """Whether a step has split this type. A loader may have reversed it since."""
        key = edges.key[::-1] if sum(map(_reverses_all, self.steps)) % 2 else edges.key
        return any(
            tuple(step["edge_type"].split("/")) == key for step in self.steps if "split" in step
        )

    def labelled_by(self, links: "GraphType") -> TypeKey:
        """The type of whose split an auxiliary type lists the links."""
        step = next(each for each in self.steps if each.get("into") == links.name)
        return tuple(step["edge_type"].split("/"))

    def newest(self) -> "Graph":
        """As it is stored. It has a connection of its own, with the same clients."""
        info = self.connection.describe(self.name)
        if version_of(info) < self.version:
            # The replicas that answered may all be behind, and a view must not go back.
            info = self.connection.describe(self.name, self.version)
        return Graph(Connection(self.connection.clients), info, self.fetch_limit)

    def edge_type_order(self, among: Container[str]) -> list[str]:
        """It decides the order of a batch's nodes, and no digest covers it."""
        types = self.types.values()
        return [each.name for each in types if each.is_edge_type and each.name in among]


def _without_derived(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: pin for name, pin in digests.items() if not pin.startswith(DERIVED)}


def _reverses_all(step: messages.Transform) -> bool:
    return "reverse" in step and "into" not in step


def _is_of_edge_type(path: str, names: Container[str]) -> bool:
    """Whether it is one of these edge types, or a column of one. The empty name stands for all."""
    parts = path.split("/")
    return len(parts) > 2 and ("" in names or "/".join(parts[:3]) in names)


class GraphType:
    """A node type or an edge type. `name` is what the server calls it, and `key` what PyG does."""

    # For a view that an earlier release pickled.
    is_auxiliary = False

    def __init__(self, graph: Graph, info: dict[str, Any]) -> None:
        self.graph = graph
        self.name: str = info["name"]
        self.is_edge_type = "/" in self.name
        # Only the type of a loader's links may not be.
        self.is_stored = "digest" in info
        self.key: TypeKey = tuple(self.name.split("/")) if self.is_edge_type else self.name
        # No view shows it.
        is_derived = info.get("digest", "").startswith(DERIVED)
        self.is_auxiliary = is_derived and self.key[1].startswith(AUXILIARY)
        self.count = int(info.get("num_edges" if self.is_edge_type else "num_nodes", 0))
        if info.get("has_gaps") or int(info.get("num_ids", self.count)) != self.count:
            raise ServerError(
                f"this server's ids of {self.name!r} are not positions in edge_index; upgrade it, "
                "and run `hopfeed migrate` on its store"
            )
        # What checkpoints from before `hopfeed migrate` know the type by.
        self.former_digest: str | None = info.get("former_digest")
        # The edges that can be predicted: all but the loops that the build added.
        self.num_links = self.count - int(info.get("num_added_loops", 0))
        self.is_undirected: bool = info.get("undirected", False)
        self.time_column: str | None = info.get("time_column")
        self.has_text_ids: bool = info.get("text_ids", False)
        columns = [self._column(each) for each in info.get("columns", ())]
        self.columns = {each.name: each for each in columns if not each.stype}
        # These make up its frame, and are no attributes.
        self.frame_columns = [each for each in columns if each.stype]
        if self.is_edge_type:
            ends = Column(self, "edge_index", self.name, "int64", (2, self.count))
            self.columns["edge_index"] = ends

    def _column(self, info: dict[str, Any]) -> "Column":
        kind: Kind = "edge_column" if self.is_edge_type else "node_column"
        path = f"{self.name}/{info['name']}"
        shape = (self.count, *map(int, info.get("row_shape", ())))
        column = Column(self, kind, path, info["dtype"], shape)
        if "split_size" in info:
            column.split = Column(self, "split", path, "int64", (int(info["split_size"]),))
        if "num_classes" in info:
            column.num_classes = int(info["num_classes"])
        if "num_values" in info:
            column.num_values = int(info["num_values"])
        column.stype, column.features = info.get("stype", ""), info.get("features", [])
        column.quantized = tuple(info.get("quantized", ()))
        column.is_only_quantized = info.get("is_only_quantized", False)
        column.class_names = info.get("class_names")
        column.is_timestamp = info.get("is_timestamp", False)
        column.is_seconds = info.get("is_seconds", False)
        return column

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphType":
        return self

    def has_rows_of(self, other: "GraphType") -> bool:
        """Whether the type of another version has the same nodes or edges, with the same values."""
        changed = changed_between(self.graph.digests, other.graph.digests)
        return not any(self.name in (path, path.rpartition("/")[0]) for path in changed)

    def inspect(self, column: str | None = None) -> Inspection:
        """With `column`, an edge and its reverse must also agree in that stored column."""
        known = vars(self).setdefault("_inspections", {})
        if column not in known:
            paths = [self.columns[column].path] if column else []
            fields = {"edge_type": self.name, "column": column or ""}
            request = {**self.graph.request([self], paths), **fields}
            found = self.graph.connection.long_action("inspect", request)
            kinds = Inspection.__annotations__.items()
            known[column] = Inspection(*(kind(found.get(name, 0)) for name, kind in kinds))
        inspection: Inspection = known[column]
        return inspection

    def translate(
        self, action: str, given: str, values: list[Any], wanted: str, **fields: Any
    ) -> list[Any]:
        start = self.graph.stored_request(self.graph.types.values())
        request = {**start, "node_type": self.name} | fields

        def ask(part: slice) -> Any:
            return self.graph.connection.action(action, request | {given: values[part]})[wanted]

        return [each for part in in_parts(len(values), _TRANSLATED_IDS, ask) for each in part]


@dataclass(eq=False)
class Column:
    """Something on the server whose rows can be read."""

    owner: GraphType
    kind: Kind
    path: str
    dtype: str
    shape: tuple[int, ...]
    # For a mask: the list of its true rows.
    split: "Column | None" = None
    num_classes: int | None = None
    class_names: list[str] | None = None
    # Whether it holds dates: as nanoseconds since 1970, or as seconds.
    is_timestamp: bool = False
    is_seconds: bool = False
    # The dtypes of its stored copies, and whether the store has nothing but its one copy.
    quantized: tuple[str, ...] = ()
    is_only_quantized: bool = False
    # For a part of a frame: its stype, and the `FeatureInfo` of each place along a row.
    stype: str = ""
    features: list[dict[str, Any]] = field(default_factory=list, repr=False)
    # Only for a ragged column: the values in all its lists.
    num_values: int | None = None
    _whole: NDArray[Any] | None = field(default=None, repr=False)
    _was_read: bool = field(default=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_whole": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Column":
        return self

    @property
    def graph(self) -> Graph:
        return self.owner.graph

    @property
    def name(self) -> str:
        return self.kind if self.kind in ("edge_index", "degree") else self.path.rpartition("/")[2]

    @property
    def row_axis(self) -> int:
        return int(self.kind == "edge_index")

    @property
    def num_rows(self) -> int:
        return self.shape[self.row_axis]

    def whole(self) -> NDArray[Any]:
        """A new copy of all rows, which are fetched only once."""
        if self._whole is None:
            self._whole = self._fetch(range(self.num_rows))
        return self._whole.copy()

    def forget(self) -> None:
        self._whole = None

    def take(self, rows: range | NDArray[np.int64]) -> NDArray[Any]:
        size = math.prod(self.shape) * numpy_dtype(self.dtype).itemsize
        is_small = size <= min(_SMALL_BYTES, self.graph.fetch_limit)
        if self._whole is None and self._was_read and is_small:
            self._whole = self._fetch(range(self.num_rows))
        self._was_read = True
        if isinstance(rows, range) and (rows.step != 1 or self._whole is not None):
            rows = np.arange(rows.start, rows.stop, rows.step)
        return self._fetch(rows) if self._whole is None else self._whole.take(rows, self.row_axis)

    def _fetch(self, rows: range | NDArray[np.int64]) -> NDArray[Any]:
        size = math.prod(self._shape_of(rows)) * numpy_dtype(self.dtype).itemsize
        if size > self.graph.fetch_limit:
            hint = _IN_PLACE_OF_ALL.get(self.kind, "") if len(rows) == self.num_rows else ""
            if self.owner.is_edge_type and self.kind != "degree" and not hint:
                # PyG's `RandomLinkSplit` starts with a share of each column's rows.
                hint = "; to split the edges on the server, use hopfeed.transforms"
            raise LimitError(
                f"these rows of {self.name!r} are {size:,} bytes, over the fetch_limit of "
                f"{self.graph.fetch_limit:,}; index fewer rows, or connect with a higher limit"
                + hint
            )
        return self.fetch(rows)

    def _shape_of(self, rows: range | NDArray[np.int64]) -> list[int]:
        shape = list(self.shape)
        shape[self.row_axis] = len(rows)
        return shape

    def fetch(self, rows: range | NDArray[np.int64]) -> NDArray[Any]:
        """Whatever the fetch limit. The rows are not kept."""
        rows = rows if isinstance(rows, range) else rows.astype(np.int64, copy=False)
        step = _RANGE_ROWS if isinstance(rows, range) else _LISTED_ROWS
        parts = list(in_parts(len(rows), step, lambda part: self._read(rows[part])))
        if not parts:
            return np.empty(self._shape_of(rows), numpy_dtype(self.dtype))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, self.row_axis)

    def _read(self, rows: range | NDArray[np.int64]) -> NDArray[Any]:
        [array] = self.read(rows).arrays.values()
        return array

    def read(
        self,
        rows: range | NDArray[np.int64],
        pool: _core.BufferPool | None = None,
        transfer_dtype: str | None = None,
        timeout: float = 0,
    ) -> Reply:
        """In one call, and as the rows travel."""
        read = messages.rows_at(rows) | {"transfer_dtype": transfer_dtype or ""}
        read[self.kind] = self.path
        # The server may have dropped the transforms' work, and nodes do not need it.
        start = self.graph.request if self.owner.is_edge_type else self.graph.stored_request
        request = start(self.graph.types.values(), [self.path]) | {"read": read}
        return self.graph.connection.get(
            request, _core.Route(pool), _core.CallOptions(timeout=timeout)
        )
