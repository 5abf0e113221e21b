"""A node type's stored frame: its features, and the columns that hold them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from .._base.errors import ArgumentError, NotFoundError
from .graph import Column, GraphType

# The attribute under which views and batches have it.
TF = "tf"
# RelBench gives a table without features this one, which is 1 in every row.
CONSTANT = "__const__"
EMBEDDING, TEXT = "embedding", "text_embedded"
RAGGED = ("multicategorical", "sequence_numerical")
# In the order of `TensorFrame.stypes`.
STYPES = ("numerical", "categorical", *RAGGED, "timestamp", EMBEDDING)


@dataclass(frozen=True)
class Feature:
    name: str
    # None for the constant that stands in once all features are hidden.
    column: Column | None = None
    # Its place along the column's row.
    index: int = 0

    @property
    def info(self) -> dict[str, Any]:
        """What the server says of it."""
        return self.column.features[self.index] if self.column else {}

    @property
    def width(self) -> int:
        """Of an embedding."""
        return math.prod(self.column.shape[1:]) if self.column else 1


def embedding_column(feature: str) -> str:
    return f"{TF}.{EMBEDDING}.{feature}"


def features_of(owner: GraphType, stype: str) -> list[Feature]:
    return [
        Feature(info["name"], column, index)
        for column in owner.frame_columns
        if column.stype == stype
        for index, info in enumerate(column.features)
    ]


@dataclass(frozen=True, eq=False)
class StoredFrame:
    owner: GraphType
    hidden: frozenset[str] = frozenset()

    @cached_property
    def _stored(self) -> dict[str, list[Feature]]:
        """As in PyTorch Frame, the embeddings of text follow the others."""
        found = {stype: features_of(self.owner, stype) for stype in STYPES}
        vectors = {each.name: each for each in found[EMBEDDING]}
        of_text = [vectors.pop(each.name, each) for each in features_of(self.owner, TEXT)]
        return found | {EMBEDDING: [*vectors.values(), *of_text]}

    @cached_property
    def features(self) -> dict[str, list[Feature]]:
        """By stype. Text that has yet to be embedded is among the embeddings."""
        shown = {
            stype: kept
            for stype, features in self._stored.items()
            if (kept := [each for each in features if each.name not in self.hidden])
        }
        return shown or {"numerical": [Feature(CONSTANT)]}

    @cached_property
    def columns(self) -> list[Column]:
        features = (each for of_stype in self.features.values() for each in of_stype)
        return list(dict.fromkeys(each.column for each in features if each.column))

    @property
    def embeddings(self) -> list[Column]:
        return [each for each in self.columns if each.stype == EMBEDDING]

    def without(self, names: Iterable[str]) -> "StoredFrame":
        """A misspelt name is an error, since the feature that was meant may be a label."""
        known = [each.name for features in self._stored.values() for each in features]
        names = list(names)
        if unknown := [name for name in names if name not in known]:
            raise NotFoundError(
                f"the tf of {self.owner.key!r} has no feature {unknown[0]!r}; choose from {known}"
            )
        return replace(self, hidden=self.hidden.union(names))

    def check_embedded(self) -> None:
        if texts := [each.features[0]["name"] for each in self.columns if each.stype == TEXT]:
            holder = "data" if self.owner.graph.is_plain else f"data[{self.owner.key!r}]"
            raise ArgumentError(
                f"the text in {texts} of {self.owner.key!r} has not been embedded; call "
                "hopfeed.embed(store, text_embedder) and then data.refresh(), or leave "
                f"it out with {holder}.tf = {holder}.tf.drop({', '.join(map(repr, texts))})"
            )


def torch_frame() -> Any:
    if not find_spec("torch_frame"):
        raise ArgumentError(
            "a stored frame is delivered as a TensorFrame, which needs PyTorch Frame; install "
            "hopfeed's `frame` extra, use format='numpy', or hide the frame with `del data.tf`"
        )
    import torch_frame

    return torch_frame
