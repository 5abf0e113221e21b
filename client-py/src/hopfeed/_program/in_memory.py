"""Takes PyG's and DGL's graphs apart into types and columns. Neither library is imported."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numpy
from .._base.rows import inner_rows, num_rows, runs_along_last_axis
from .._base.type_keys import (
    DGL_PLAIN_EDGES,
    PLAIN_EDGES,
    PLAIN_NODES,
    STORED_BATCH,
    is_named_for_edges,
)

EdgeType = tuple[str, str, str]

_DGL_NODE_NAMES = {"feat": "x", "label": "y", "labels": "y"}
_DGL_EDGE_NAMES = {"feat": "edge_attr"}
# A model cannot do without these, so a wrong length is an error and not a warning.
_ESSENTIAL = ("x", "edge_attr", "edge_weight")


@dataclass
class Nodes:
    count: int
    columns: dict[str, Any] = field(default_factory=dict)
    # Nodes without edges may follow the last one that the count covers.
    is_guessed: bool = False


@dataclass
class Edges:
    edge_index: NDArray[Any]
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(self.edge_index.shape[1])


@dataclass
class InMemoryGraph:
    """Columns stay as the caller gave them, so that only one at a time is copied off a GPU."""

    nodes: dict[str, Nodes] = field(default_factory=dict)
    edges: dict[EdgeType, Edges] = field(default_factory=dict)
    # Whether even one node type with one edge type is to stay a `HeteroData`.
    is_heterogeneous: bool = False
    # What the caller is to be warned of.
    notes: list[str] = field(default_factory=list)


def take_apart(data: Any) -> InMemoryGraph:
    tables = (
        list(data.values()) if isinstance(data, Mapping) and "edge_index" not in data else [data]
    )
    if tables and all(type(each).__name__ == "DataFrame" for each in tables):
        raise ArgumentError(
            "data holds only tables; save them and draft a spec with `hopfeed init`, or pass "
            "RelBench's Database"
        )
    if isinstance(data, Mapping):
        return _from_attributes(dict(data))
    if hasattr(data, "canonical_etypes"):
        return _from_dgl(data)
    if hasattr(data, "node_items") and hasattr(data, "edge_items"):
        return _from_hetero_data(data)
    if hasattr(data, "to_dict"):
        return _from_attributes(_attributes(data) | {"num_nodes": _stated_count(data)})
    raise ArgumentError(
        f"data is a {type(data).__name__}; pass a Data, a HeteroData or a DGL graph, such as "
        "dataset[0]"
    )


def describe(name: str, owner: str | EdgeType) -> str:
    """An attribute, for a message."""
    return name if owner in (PLAIN_NODES, PLAIN_EDGES) else f"{name} of {owner!r}"


def as_array(what: str, value: Any) -> NDArray[Any]:
    if is_tensor(value):
        import torch

        if value.layout != torch.strided:
            raise ArgumentError(f"{what} is sparse; a store holds dense rows, so call to_dense()")
        # numpy has no bfloat16, and saves it as two raw bytes.
        if value.dtype == torch.bfloat16:
            return to_numpy(value.view(torch.int16)).view("V2")
    if np.ma.is_masked(value):
        raise ArgumentError(f"{what} has masked values; a store has none, so call filled()")
    is_array = hasattr(value, "__array__") or isinstance(value, list | tuple | range)
    # numpy refuses rows of unequal length.
    with contextlib.suppress(ValueError):
        if is_array and (array := to_numpy(value)).dtype.kind in "biuf":
            return array
    raise _cannot_store(what, value)


def _cannot_store(what: str, value: Any) -> ArgumentError:
    return ArgumentError(
        f"{what} ({type(value).__name__}) has a row for each node or edge, and a column is one "
        "dense array of numbers or booleans, or as the nodes' tf a TensorFrame; convert it, or "
        "delete it before the build and assign it to the connection, which gives batches its rows"
    )


def _attributes(store: Any) -> dict[str, Any]:
    """Without the counts and offsets by which a PyG `Batch` finds its graphs again."""
    attributes = store.to_dict()
    vectors = (name for name in attributes if name == "batch" or name.endswith("_batch"))
    unwanted = {"_num_nodes", *(f"{name.removesuffix('batch')}ptr" for name in vectors)}
    return {name: value for name, value in attributes.items() if name not in unwanted}


def _from_attributes(attributes: dict[str, Any]) -> InMemoryGraph:
    attributes = {name: value for name, value in attributes.items() if value is not None}
    edges = _pop_edges(attributes, PLAIN_EDGES)
    count = attributes.pop("num_nodes", None)
    count = num_rows(attributes.get("x")) if count is None else count
    nodes = _count_nodes(PLAIN_NODES, count, attributes, _ids_needed(edges.edge_index), edges.count)
    graph = InMemoryGraph({PLAIN_NODES: nodes}, {PLAIN_EDGES: edges})
    _deal(attributes, PLAIN_NODES, [nodes, edges], graph.notes)
    return graph


def _from_hetero_data(data: Any) -> InMemoryGraph:
    graph = InMemoryGraph()
    # Indexing a HeteroData would add the types that it lacks.
    node_stores = dict(data.node_items())
    ids_needed = dict.fromkeys(node_stores, 0)
    for edge_type, store in data.edge_items():
        attributes = dict(store.items()) or {"edge_index": np.zeros((2, 0), np.int64)}
        edges = graph.edges[edge_type] = _pop_edges(attributes, edge_type)
        _deal(attributes, edge_type, [edges], graph.notes)
        for name, ids in zip(edge_type[::2], edges.edge_index, strict=True):
            ids_needed[name] = max(ids_needed.get(name, 0), _ids_needed(ids))
    for name, needed in ids_needed.items():
        store = node_stores.get(name)
        attributes, count = (
            ({}, None) if store is None else (_attributes(store), _stated_count(store))
        )
        attributes.pop("num_nodes", None)
        nodes = graph.nodes[name] = _count_nodes(name, count, attributes, needed)
        _deal(attributes, name, [nodes], graph.notes)
    counts = {each.count for of_kind in (graph.nodes, graph.edges) for each in of_kind.values()}
    for name, value in data.stores[0].items():
        if {num_rows(value), *inner_rows(value)} & counts - {0, 1}:
            raise ArgumentError(
                f"{name!r} has a row for each node or edge of a type, and belongs to none; assign "
                "it as data[TYPE].NAME, or delete it before the build"
            )
        graph.notes.append(_left_out(repr(name)))
    graph.is_heterogeneous = len(graph.nodes) == len(graph.edges) == 1
    return graph


def _stated_count(store: Any) -> Any:
    """None where PyG cannot tell, or warns that it guesses from the edges."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        try:
            return store.num_nodes
        except UserWarning:
            return None


def _count_nodes(
    name: str, stated: Any, attributes: dict[str, Any], ids_needed: int, edges: int | None = None
) -> Nodes:
    """`edges` is the row count of the edges' attributes, where those are among `attributes`."""
    if stated is not None:
        return Nodes(whole_number(describe("num_nodes", name), stated, 0))
    labels = [each for key, each in attributes.items() if key == "y" or str(key).endswith("_mask")]
    counts = [
        rows for rows in map(num_rows, labels) if rows and rows >= ids_needed and rows != edges
    ]
    return Nodes(max(counts, default=ids_needed), is_guessed=not counts)


def _from_dgl(source: Any) -> InMemoryGraph:
    """DGL treats one node type with one edge type as homogeneous, whatever their names."""
    if source.is_block:
        raise ArgumentError("data is a sampled block; pass the graph that it came from")
    is_plain = source.ntypes == ["_N"] and source.canonical_etypes == [DGL_PLAIN_EDGES]
    graph = InMemoryGraph()
    for name in source.ntypes:
        columns = _dgl_columns(source.nodes[name].data, _DGL_NODE_NAMES)
        graph.nodes[PLAIN_NODES if is_plain else name] = Nodes(source.num_nodes(name), columns)
    for edge_type in source.canonical_etypes:
        # A graph that is kept only as CSC or CSR cannot list its edges in order of id.
        sources, targets, ids = map(to_numpy, source.edges("all", order=None, etype=edge_type))
        ends = np.empty((2, len(ids)), sources.dtype)
        ends[0, ids], ends[1, ids] = sources, targets
        columns = _dgl_columns(source.edges[edge_type].data, _DGL_EDGE_NAMES)
        graph.edges[PLAIN_EDGES if is_plain else edge_type] = Edges(ends, columns)
    _separate_names(graph)
    return graph


def _dgl_columns(frame: Mapping[str, Any], pyg_names: Mapping[str, str]) -> dict[str, Any]:
    columns = {}
    for name, value in frame.items():
        # Several of DGL's data sets keep their masks as bytes.
        if str(name).endswith("_mask") and str(value.dtype).endswith("uint8"):
            value = value != 0
        columns[name] = value
    for old, new in pyg_names.items():
        _rename_if_free(columns, old, new)
    return columns


def _separate_names(graph: InMemoryGraph) -> None:
    """A batch of one node type and one edge type has all its columns side by side."""
    if len(graph.nodes) == len(graph.edges) == 1:
        [nodes], [edges] = graph.nodes.values(), graph.edges.values()
        for name in nodes.columns:
            if _rename_if_free(edges.columns, name, new := f"edge_{name}"):
                graph.notes.append(
                    f"nodes and edges both have {name!r}, so the edges' column is {new!r}"
                )


def _rename_if_free(columns: dict[str, Any], old: str, new: str) -> bool:
    if renames := old in columns and new not in columns:
        columns[new] = columns.pop(old)
    return renames


def _pop_edges(attributes: dict[str, Any], owner: EdgeType) -> Edges:
    what = describe("edge_index", owner)
    if "edge_index" not in attributes:
        raise ArgumentError(f"data has no {what}; build the store before making it sparse")
    edge_index = as_array(what, attributes.pop("edge_index"))
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise ArgumentError(f"{what} has the shape {list(edge_index.shape)}, not [2, E]")
    # `torch.empty(2, 0)` holds floats.
    return Edges(edge_index if edge_index.size else np.zeros((2, 0), np.int64))


def _deal(
    attributes: dict[str, Any],
    owner: str | EdgeType,
    candidates: list[Nodes | Edges],
    notes: list[str],
) -> None:
    """Makes each attribute a column of the nodes or edges that it has a row for."""
    counts = {each.count for each in candidates}
    for name, value in attributes.items():
        rows, what = num_rows(value), describe(repr(name), owner)
        if name in ("n_id", "e_id") and np.array_equal(to_numpy(value), np.arange(rows or 0)):
            continue
        # These are links to predict, even if there are as many as edges.
        if str(name).endswith("edge_label_index"):
            notes.append(_left_out(what))
        elif fitting := [each for each in candidates if each.count == rows]:
            holder = fitting[-1 if is_named_for_edges(str(name)) else 0]
            holder.columns[STORED_BATCH if name == "batch" else name] = value
        elif runs_along_last_axis(str(name), value) and value.shape[-1] in counts:
            raise ArgumentError(
                f"{what} has a column for each node or edge, and a store holds rows; transpose it, "
                "or delete it before the build and assign it to the connection"
            )
        elif set(inner_rows(value)) & counts - {0, 1}:
            raise _cannot_store(what, value)
        elif name in _ESSENTIAL or _may_be_of_more_nodes(candidates[0], str(name), rows or 0):
            said = (f"{each.count} {type(each).__name__.lower()}" for each in candidates)
            raise ArgumentError(
                f"{describe(name, owner)} has {rows} rows, and there are {' and '.join(said)}; "
                "correct or delete it, or set num_nodes"
            )
        else:
            notes.append(_left_out(what))


def _may_be_of_more_nodes(holder: Nodes | Edges, name: str, rows: int) -> bool:
    is_guessed = isinstance(holder, Nodes) and holder.is_guessed
    return is_guessed and rows > holder.count and not is_named_for_edges(name)


def _left_out(what: str) -> str:
    return (
        f"{what} is not an array with a row for each node or edge, so the store leaves it out; "
        "assign it to the connection to have it in batches"
    )


def _ids_needed(ids: NDArray[Any]) -> int:
    return max(int(ids.max()) + 1, 0) if ids.size else 0
