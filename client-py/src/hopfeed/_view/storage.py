"""The attributes of a view or of one of its types: stored columns, and what a script assigned."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np

from .._base.errors import ArgumentError, GraphChangedError, NotFoundError
from .._base.formats import Format, checked_device
from .._base.rows import is_dense, moved
from .._base.type_keys import AUXILIARY, STORED_BATCH, TypeKey
from .assigned import owner_and_axis
from .frame import TF, StoredFrame
from .graph import Column, Graph, GraphType
from .lazy import LazyArray, column_of, editable
from .lazy_frame import LazyFrame


@dataclass(frozen=True)
class Local:
    """A value that the script assigned, and the type by whose ids a batch takes its rows."""

    value: Any
    owner: GraphType | None
    # -1 where the rows are its columns, as in `edge_index`.
    axis: int = 0


def refuse_change(what: str) -> NoReturn:
    raise ArgumentError(
        f"{what} is fixed by the store; use hopfeed.transforms, which has ToUndirected, "
        "AddSelfLoops, RemoveSelfLoops and RandomLinkSplit, or make the change in PyG and write a "
        "new store with hopfeed.build"
    )


class Storage:
    """Like PyG's storage classes, and like them it calls its type `_key`.

    `_owners` are the types whose columns it holds: both types of a plain graph, one type of a
    heterogeneous graph, or none for the attributes of that graph as a whole.
    """

    _graph: Graph
    _format: Format
    _key: TypeKey | None
    _owners: tuple[GraphType, ...]
    _values: dict[str, Column | StoredFrame | Local]
    # What `RandomLinkSplit` has listed, such as `edge_label_index`. Each is owned by an auxiliary
    # type, so no batch takes its rows. The default is for a view that an earlier release pickled.
    _links: dict[str, Column | Local] = {}  # noqa: RUF012
    # By attribute; under None, for all the others.
    _devices: dict[str | None, Any]

    def __init__(self, graph: Graph, format: Format, *owners: GraphType) -> None:
        key = owners[0].key if len(owners) == 1 else None
        vars(self).update(_graph=graph, _format=format, _key=key, _owners=owners, _devices={})
        vars(self).update(_values=self._as_in_store(), _links={})

    def _as_in_store(self) -> dict[str, Column | StoredFrame | Local]:
        has_frame = self._owners and self._owners[0].frame_columns
        return {**self._stored(), **({TF: StoredFrame(self._owners[0])} if has_frame else {})}

    def _take_over(self, earlier: Self, drop_stale: bool) -> None:
        """Repeats what the script did to the storage of an earlier version."""
        vars(self)["_devices"] = dict(earlier._devices)
        # What was hidden may be a label, which must not come back unnoticed.
        for name in earlier._as_in_store().keys() - earlier._values.keys():
            self._values.pop(name, None)
        stored = earlier._stored()
        for name, value in (earlier._values | earlier._links).items():
            if value is stored.get(name):
                continue
            if (carried := self._carried(value)) is not None:
                held: dict[str, Any] = self._links if name in earlier._links else self._values
                held[name] = carried
            elif not drop_stale:
                assert value.owner
                key = self._owners[-1].key if name in earlier._links else value.owner.key
                raise GraphChangedError(
                    f"{name!r} was assigned for version {value.owner.graph.version}, and version "
                    f"{self._graph.version} has other rows of {key!r}; call "
                    "refresh(drop_stale=True), and assign it to the new view"
                )

    def _carried(self, value: Column | StoredFrame | Local) -> Column | StoredFrame | Local | None:
        """None if the value does not fit this version."""
        if value.owner is None:
            return value
        owner = self._graph.types.get(value.owner.key)
        if owner and isinstance(value, StoredFrame):
            return StoredFrame(owner, value.hidden)
        if owner and isinstance(value, Column) and value.name in owner.columns:
            return owner.columns[value.name]
        if owner and isinstance(value, Local) and owner.has_rows_of(value.owner):
            return replace(value, owner=owner)
        return None

    def _stored(self) -> dict[str, Column]:
        columns = {name: each for owner in self._owners for name, each in owner.columns.items()}
        if self._graph.transforms:
            columns = {name: each for name, each in columns.items() if name[0] != AUXILIARY}
        if STORED_BATCH in columns:
            columns["batch"] = columns.pop(STORED_BATCH)
        return dict(sorted(columns.items(), key=lambda item: item[0] != "edge_index"))

    def _list_links(self, name: str, labels: Column | Local, ends: Column) -> None:
        for own, value in ((name, labels), (f"{name}_index", ends)):
            self._values.pop(own, None)
            self._links[own] = value

    @property
    def _frame(self) -> StoredFrame | None:
        """None also where the script has hidden or replaced it."""
        frame = self._values.get(TF)
        return frame if isinstance(frame, StoredFrame) else None

    def _width(self, name: str) -> int:
        if name not in self._values:
            return 0
        value = self[name]
        if hasattr(value, "num_cols"):
            return int(value.num_cols)
        shape = np.shape(value)
        return int(shape[-1]) if len(shape) > 1 else 1

    def to(self, device: Any, *names: str, non_blocking: bool = False) -> Self:
        """Sets where batches are delivered: the named attributes, or all. Nothing is fetched."""
        device = checked_device(device, self._format)
        if not names:
            self._devices.clear()
        self._devices.update(dict.fromkeys(names or [None], device))
        for held in (self._values, self._links):
            for name, value in held.items():
                if isinstance(value, Local) and device and name in (names or [name]):
                    held[name] = replace(value, value=moved(value.value, device))
        return self

    def cpu(self, *names: str) -> Self:
        return self.to("cpu", *names)

    def cuda(self, device: Any = None, *names: str, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, *names)

    def contiguous(self, *names: str) -> Self:
        """Does nothing, like `pin_memory` and `share_memory_`: the columns are on the server."""
        return self

    pin_memory = share_memory_ = contiguous

    def keys(self) -> list[str]:
        return [*self._values, *self._links]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._has(name)

    def _has(self, name: str) -> bool:
        """As its own attribute, and not as that of one of its types."""
        return name in self._values or name in self._links

    def __len__(self) -> int:
        return len(self.keys())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if self._has(name) else default

    def items(self, *names: str) -> list[tuple[str, Any]]:
        wanted = names or [*self._values, *self._links]
        return [(name, self[name]) for name in wanted if self._has(name)]

    def to_dict(self) -> dict[Any, Any]:
        return dict(self.items())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def is_node_attr(self, name: str) -> bool:
        owner = None if name in self._links else self._values[name].owner
        return owner is not None and not owner.is_edge_type

    def is_edge_attr(self, name: str) -> bool:
        owner = None if name in self._links else self._values[name].owner
        return owner is not None and owner.is_edge_type and name != "edge_index"

    def __getitem__(self, name: Any) -> Any:
        value = self._values.get(name) or self._links.get(name)
        if value is None:
            raise NotFoundError(f"there is no column {name!r}; choose from {self.keys()}")
        if isinstance(value, Local):
            return value.value
        if isinstance(value, StoredFrame):
            return LazyFrame(value, self._format, self._device_of(name))
        lazy = self._lazy(value, self._device_of(name))
        if name == "edge_index":
            # A model that is given only the edges still has to find their assigned weights.
            lazy._edge_storage = self
        return lazy

    def _device_of(self, name: str) -> Any:
        return self._devices.get(name, self._devices.get(None))

    def _lazy(self, column: Column, device: Any) -> Any:
        if self._format == "numpy":
            return LazyArray(column)
        from .lazy_tensor import LazyTensor

        return LazyTensor(column, device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if self._has(name) else self._missing(name)

    def _missing(self, name: str) -> Any:
        holder = "the graph" if self._key is None else repr(self._key)
        raise AttributeError(
            f"{holder} has no {name!r}; its columns are {self.keys()}, and work on the whole "
            "graph belongs in PyG, before hopfeed.build"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            refuse_change(f"the type {name!r}")
        if name in ("num_nodes", "num_edges") and value == getattr(self, name, None):
            return
        column = column_of(value)
        if name == "edge_index" and column and column is self._values.get(name):
            return
        if name in ("edge_index", "num_nodes", "num_edges"):
            refuse_change(name)
        if value is None:
            self._drop(name)
        elif listed := self._links.get(name):
            is_own = column and column.owner is listed.owner
            self._links[name] = (
                column
                if column and is_own
                else Local(editable(value[:] if column else value), listed.owner)
            )
        else:
            self._assign(name, value, self._owners)

    def _drop(self, name: str) -> None:
        self._values.pop(name, None)
        self._links.pop(name, None)

    def _assign(self, name: str, value: Any, owners: tuple[GraphType, ...]) -> None:
        """`owners` are the types whose rows `value` may have."""
        column, is_frame = column_of(value), isinstance(value, LazyFrame)
        if column and column.graph.connection is self._graph.connection:
            # It may be from this view before or after a transform.
            column = self._graph.own(column) or column
        if column and column.owner in owners and column.kind.endswith("_column"):
            self._values[name] = column
        elif is_frame and name == TF and value._frame.owner in owners:
            self._values[name] = value._frame
        else:
            value = editable(value[:] if column or is_frame else value)
            stored = self._stored().get(name)
            self._values[name] = Local(value, *owner_and_axis(name, value, owners, stored))
            if stored:
                stored.forget()

    def _check_assigned(self) -> None:
        """A list or a dict may have been filled since it was assigned."""
        for name, each in self._values.items():
            if isinstance(each, Local) and not is_dense(each.value):
                owners = (each.owner,) if each.owner else self._owners
                found = owner_and_axis(name, each.value, owners, self._stored().get(name))
                if found != (each.owner, each.axis):
                    self._values[name] = Local(each.value, *found)

    def __setitem__(self, name: str, value: Any) -> None:
        self.__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "edge_index":
            remedy = "pass num_neighbors=[]" if self._graph.is_plain else "delete the edge type"
            raise ArgumentError(
                f"edge_index cannot be hidden; for no edges, {remedy}, and to split them use "
                "hopfeed.transforms.RandomLinkSplit"
            )
        self._drop(name)

    def __delitem__(self, name: Any) -> None:
        self.__delattr__(name)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _values=dict(self._values), _devices=dict(self._devices))
        vars(other)["_links"] = dict(self._links)
        return other

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _shapes(self) -> list[str]:
        return [f"{name}={list(getattr(value, 'shape', ()))}" for name, value in self.items()]

    def __repr__(self) -> str:
        return f"{{{', '.join(self._shapes())}}}"
