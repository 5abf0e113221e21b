"""What each parameter of a model's `forward` is given, from the columns of the view."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .._base.errors import ArgumentError
from .._base.formats import from_numpy, is_tensor, to_numpy
from .._base.rows import is_dense
from .._draws.sources import find_column, no_such_column, stored_column
from .._view.data import RemoteData
from .._view.frame import TF
from .._view.graph import Column, GraphType
from .._view.lazy_frame import LazyFrame
from .._view.storage import Local
from .steps import parameters_of
from .trees import leaves, mapped
from .values import Edges, Input

_SAMPLED_ROWS = 256
_NO_FRAMES = (
    "infer takes tensors, and the model would be given the frame 'tf'; score it with a loader, or "
    "hide the frame with `del data[TYPE].tf`"
)


class Arguments:
    """`given` and `optional` are by parameter, and hold inputs, edges and constants."""

    def __init__(self, function: Any, data: RemoteData, inputs: Mapping[str, Any] | None) -> None:
        if not isinstance(inputs, Mapping | None):
            raise ArgumentError("inputs is a dict from a parameter of the model to a column's name")
        self._function, self._data, inputs = function, data, dict(inputs or {})
        self._inputs: dict[tuple[GraphType, int], Input] = {}
        parameters = parameters_of(function) or {"x": True, "edge_index": True}
        if unknown := [name for name in inputs if name not in parameters]:
            raise ArgumentError(
                f"inputs names {unknown[0]!r}, and the model's parameters are {list(parameters)}"
            )
        self.given: dict[str, Any] = {}
        # The view has a column of their name, which the model may or may not have been trained on.
        self.optional: dict[str, Any] = {}
        self._order = list(parameters)
        self._graph_parameter: str | None = None
        for place, (name, is_required) in enumerate(parameters.items()):
            column = name.removesuffix("_dict")
            if name in inputs:
                self.given[name] = self._chosen(name, inputs[name])
            elif place == 0 and name in ("data", "batch", "graph"):
                self._graph_parameter, self.given[name] = name, self._whole_graph()
            elif found := self._columns(column):
                is_usual = is_required or column in ("x", "edge_index")
                (self.given if is_usual else self.optional)[name] = self._shaped(name, found)
            elif is_required and place < 2 and (found := self._by_place(place, name)):
                self.given[name] = self._shaped(name, found)
            elif is_required:
                raise ArgumentError(
                    f"the model takes {name!r}, and the view has only {data.keys()}; pass "
                    f"inputs={{{name!r}: COLUMN}}, or assign data.{column}"
                )

    def _by_place(self, place: int, name: str) -> dict[GraphType, Any]:
        """As in `forward(h, edges)`. An `adj_t` would be a sparse matrix, the other way round."""
        return {} if name.startswith("adj") else self._columns(("x", "edge_index")[place])

    def _columns(self, name: str) -> dict[GraphType, Any]:
        types = self._data._types
        if name == TF and any(store._frame for store in self._data.stores):
            raise ArgumentError(_NO_FRAMES)
        if name == "edge_index":
            return {owner: Edges(owner) for owner in types if owner.is_edge_type}
        found = {owner: find_column(self._data, owner, name) for owner in types}
        if name == "n_id":
            return {o: self._input(o, found[o]) for o in types if not o.is_edge_type}
        return {o: self._input(o, each) for o, each in found.items() if _is_numeric(each)}

    def _input(self, owner: GraphType, column: Column | Local | None) -> Input:
        if isinstance(column, Column):
            shape, dtype = column.shape[1:], getattr(torch, column.dtype)
        elif column:
            none = local_rows(column, np.empty(0, np.int64))
            shape, dtype = tuple(none.shape[1:]), none.dtype
        else:
            shape, dtype = (), torch.int64
        value = Input(owner, (-1, *shape), dtype, column)
        return self._inputs.setdefault((owner, id(column)), value)

    def _shaped(self, parameter: str, found: dict[GraphType, Any]) -> Any:
        if self._data._graph.is_plain and not parameter.endswith("_dict"):
            return next(iter(found.values()))
        return {owner.key: each for owner, each in found.items()}

    def _chosen(self, parameter: str, choice: Any) -> Any:
        if isinstance(choice, str):
            if found := self._columns(choice):
                return self._shaped(parameter, found)
            raise no_such_column(self._data, f"inputs[{parameter!r}]", choice, self._data._types)
        return mapped(self._column_or_constant, choice)

    def _column_or_constant(self, leaf: Any) -> Any:
        if isinstance(leaf, LazyFrame):
            raise ArgumentError(_NO_FRAMES)
        if (column := stored_column(self._data, leaf)) and not column.owner.is_auxiliary:
            if column.kind == "edge_index":
                return Edges(column.owner)
            if column.kind != "split":
                return self._input(column.owner, column)
        for store in self._data.stores:
            for each in store._values.values():
                if isinstance(each, Local) and each.value is leaf and each.owner:
                    if each.axis or not _is_numeric(each):
                        raise ArgumentError(
                            f"inputs has a {type(leaf).__name__}; infer takes dense rows of numbers"
                        )
                    return self._input(each.owner, each)
        return leaf

    def _whole_graph(self) -> dict[Any, dict[str, Any]]:
        by_type: dict[Any, dict[str, Any]] = {each.key: {} for each in self._data._types}
        for name in [*self._data.keys(), "n_id"]:
            for owner, each in self._columns(name).items():
                by_type[owner.key][name] = each
        return by_type

    @property
    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(leaves((self.given, self.optional), Input)))

    def features(self) -> list[Input]:
        return leaves(list(self._columns("x").values()), Input)

    def call(self, fill: Callable[[Any], Any], also: str | None = None) -> Any:
        """Runs the model. `also` is one of the optional parameters."""
        named = mapped(fill, self.given | ({also: self.optional[also]} if also else {}))
        if name := self._graph_parameter:
            if self._data._graph.is_plain:
                nodes, edges = named[name].values()
                named[name] = Data(**nodes, **edges)
            else:
                named[name] = HeteroData.from_dict(named[name])
        # Some models take only `*args`, and a list's own parameters after two are only named.
        leading = []
        for name in self._order[:2]:
            if name not in named:
                break
            leading.append(named.pop(name))
        return self._function(*leading, **named)


def _is_numeric(column: Column | Local | None) -> bool:
    if isinstance(column, Local):
        if isinstance(column.value, list | tuple | range):
            return to_numpy(column.value[:1]).dtype.kind in "biuf"
        return is_dense(column.value)
    return column is not None


def local_rows(column: Local, ids: Any) -> Tensor:
    if is_tensor(column.value):
        rows: Tensor = column.value.detach()[torch.from_numpy(ids)]
        return rows
    if isinstance(column.value, list | tuple):
        return torch.tensor([column.value[each] for each in [0, *ids.tolist()]])[1:]
    return torch.from_numpy(np.asarray(column.value)[ids])


def sampled_rows(value: Input) -> Tensor:
    """A few of its real rows."""
    owner, column = value.owner, value.column
    if not owner.count:
        return torch.zeros(value.shape_for(1), dtype=value.dtype)
    ids = np.unique(np.linspace(0, owner.count - 1, _SAMPLED_ROWS).astype(int))
    if isinstance(column, Column):
        tensor: Tensor = from_numpy(column.take(ids), column.dtype, "torch")
        return tensor
    return local_rows(column, ids).cpu() if column else torch.from_numpy(ids)
