"""`edge_dir="out"`: a block loader samples the graph with all its edges reversed.

Masks, times, splits and exclusion then need no second set of rules, since each edge keeps its id
and its columns. A script goes on naming types and links as they are stored.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._base.errors import ArgumentError
from .._base.type_keys import find_type, matching_types
from .._draws.sources import stored_column
from .._loaders.on_demand import are_same, contents_of
from .._seeds.links import are_pairs, is_typed
from .._view.data import RemoteData
from .._view.frame import StoredFrame
from .._view.graph import Column, GraphType
from .._view.hetero_data import HeteroView
from .._view.storage import Local

# The options that may be an edge column, or a dict by edge type.
_OF_EDGES = {
    *("prob", "weight_attr", "mask", "edge_mask", "time_attr"),
    *("edge_columns", "prefetch_edge_feats", "label_columns", "prefetch_labels"),
    *("edge_label", "edge_label_time", "input_weight", "input_id"),
}


class Reversal:
    """`view` is the script's view with its edges reversed."""

    def __init__(self, data: RemoteData) -> None:
        self._given = data
        self._graph = data._graph.transformed([{"reverse": True}])
        self.view = type(data)(self._graph, data._format)
        self._seen: list[Any] = []
        self.follow()

    def follow(self) -> None:
        """Takes over what the script has since assigned, hidden or moved."""
        if are_same(self._seen, contents := contents_of(self._given)):
            return
        view = type(self.view)(self._graph, self._given._format)
        if isinstance(view, HeteroView):
            kept = {self._type(each).key for each in self._given._types}
            vars(view)["_stores"] = {key: s for key, s in view._stores.items() if key in kept}
        for given, store in zip(self._given.stores, view.stores, strict=True):
            values = {name: self._value(each) for name, each in given._values.items()}
            links = {name: self._value(each) for name, each in given._links.items()}
            vars(store).update(_values=values, _links=links, _devices=dict(given._devices))
        vars(self.view).update(vars(view))
        self._seen = contents

    def _type(self, owner: GraphType) -> GraphType:
        key = owner.key[::-1] if owner.is_edge_type else owner.key
        if not owner.is_stored:
            return GraphType(self._graph, {"name": "/".join(key)})
        return self._graph.types[key]

    def _value(self, value: Column | StoredFrame | Local) -> Column | StoredFrame | Local:
        if isinstance(value, Column):
            return self._type(value.owner).columns[value.name]
        if isinstance(value, StoredFrame):
            return StoredFrame(self._type(value.owner), value.hidden)
        return replace(value, owner=value.owner and self._type(value.owner))

    def _key(self, argument: str, query: Any) -> Any:
        """A node type and a bare relation stay as they are."""
        types = self._given._graph.types
        if not (isinstance(query, tuple) or ("__" in str(query) and matching_types(query, types))):
            return query
        try:
            key = find_type(query, types, "edge type")
        except (ArgumentError, KeyError) as error:
            raise ArgumentError(f"in {argument}, {error}") from None
        return key[::-1] if isinstance(key, tuple) else key

    def argument(self, name: str, given: Any) -> Any:
        """With the reversed types and their columns in place of the stored ones."""
        if isinstance(given, Mapping):
            return {self._key(name, key): self.argument(name, each) for key, each in given.items()}
        column = stored_column(self._given, given)
        if column and column.owner.is_edge_type:
            own = self._type(column.owner).columns[column.name]
            return self.view._lazy(own.split if column.kind == "split" and own.split else own, None)
        return given

    def fanouts(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self.argument("fanouts", each) for each in given]
        return self.argument("fanouts", given)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        options = dict(given)
        for name in _OF_EDGES & given.keys():
            options[name] = self.argument(name, given[name])
        if isinstance(pairs := given.get(name := "reverse_edge_types"), Mapping):
            options[name] = {self._key(name, a): self._key(name, b) for a, b in pairs.items()}
        return options

    def links(self, links: Mapping[GraphType, Any]) -> dict[GraphType, Any]:
        """Edge ids and masks stay as they are."""
        return {self._type(edges): self._links(each) for edges, each in links.items()}

    def _links(self, given: Any) -> Any:
        if stored_column(self._given, given) or not are_pairs(given):
            return self.argument("edge_label_index", given)
        return _swapped(given)

    def sampled_links(self, given: Any, may_be_typed: bool) -> Any:
        """For `Loader.sample`. Two original ids would look like a type and its links."""
        if may_be_typed and is_typed(given):
            given = {given[0] if isinstance(given[0], str) else tuple(given[0]): given[1]}
        if not isinstance(given, Mapping):
            return _swapped(given)
        # The links' type need not be in the store.
        return {
            key[::-1] if isinstance(key, tuple) else self._key("sample", key): _swapped(each)
            for key, each in given.items()
        }


def _swapped(pairs: Any) -> Any:
    """The rows stay views, so that an edit in place is still noticed. Faults are left for later."""
    is_sized = hasattr(pairs, "__len__") and getattr(pairs, "ndim", None) != 0
    is_pair = is_sized and not isinstance(pairs, str) and len(pairs) == 2
    return [pairs[1], pairs[0]] if is_pair else pairs
