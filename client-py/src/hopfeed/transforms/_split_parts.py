"""The sizes of a random split of links, and the steps that make each of its three graphs."""

import json
import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._base.errors import ArgumentError, GraphChangedError
from .._base.type_keys import AUXILIARY, TypeKey
from .._transport import messages
from .._view.graph import Change, Graph, GraphType

# Of a list of labels that takes none of the stored columns.
ONES = f"{AUXILIARY}label"


class Shares(NamedTuple):
    """`RandomLinkSplit`'s arguments of these names. An int is a count, and a float a share."""

    num_val: int | float
    num_test: int | float
    disjoint_train_ratio: int | float
    neg_sampling_ratio: float
    add_negative_train_samples: bool


class Places(NamedTuple):
    """What one of the three graphs has, of the shuffled links and of the shuffled negatives."""

    messages: range
    positives: range
    negatives: range


def _count(share: int | float, total: int) -> int:
    return int(share * total) if isinstance(share, float) else share


def split_places(edges: GraphType, is_undirected: bool, shares: Shares) -> tuple[Places, ...]:
    """For training, validation and testing, with PyG's counts."""
    links = (edges.count + edges.inspect().num_loops) // 2 if is_undirected else edges.count
    val, test = _count(shares.num_val, links), _count(shares.num_test, links)
    train = links - val - test
    if train <= 0:
        raise ArgumentError(
            f"num_val and num_test take {val + test} links, and {edges.key} has {links}, so none "
            "is left for training; lower them"
        )
    if (disjoint := _count(shares.disjoint_train_ratio, train)) >= train:
        raise ArgumentError(
            f"disjoint_train_ratio takes {disjoint} links, and {edges.key} has {train} for "
            "training, so none is left to carry messages; lower it"
        )
    predicted = disjoint or train
    positives = (predicted * shares.add_negative_train_samples, val, test)
    wanted = [int(each * shares.neg_sampling_ratio) for each in positives]
    for_train, for_val, for_test = _available(edges, wanted)
    held_out = for_val + for_test
    return (
        Places(range(disjoint, train), range(predicted), range(held_out, held_out + for_train)),
        Places(range(train), range(train, train + val), range(for_val)),
        Places(range(train + val), range(train + val, links), range(for_val, held_out)),
    )


def _available(edges: GraphType, wanted: list[int]) -> list[int]:
    """As in PyG, the three share the pairs that are no edges, if those are too few."""
    sources, targets = (edges.graph.types[end].count for end in edges.key[::2])
    pairs, total = sources * (targets - (edges.key[0] == edges.key[2])), sum(wanted)
    if not total or total <= pairs - edges.count:
        return wanted
    if total <= (found := pairs - edges.inspect().num_pairs):
        return wanted
    warnings.warn(
        f"{edges.key} leaves {found} pairs of nodes without an edge, and neg_sampling_ratio asks "
        f"for {total}; the split has that many negatives fewer",
        stacklevel=2,
    )
    train, val = (int(each / total * found) for each in wanted[:2])
    return [train, val, found - train - val]


def check_symmetric(edges: GraphType) -> None:
    if not edges.inspect().is_symmetric:
        raise ArgumentError(
            f"is_undirected is True, and some edges of {edges.key} have no reverse, so the split "
            "would lose them or make one up; apply ToUndirected first, or leave is_undirected out"
        )


@dataclass(frozen=True)
class TypeSplit:
    """The split of one edge type. It names its types, since it outlives their version."""

    key: TypeKey
    reverses: tuple[TypeKey, ...]
    # The reverses of those, such as `rev_sold_by` for `sells`, which have its own edges again.
    copies: tuple[TypeKey, ...]
    is_undirected: bool
    seed: int
    # The stored column of labels, or else `ONES`.
    labels: str
    # The names for `origin_column`, of the edges and of the labels. They are empty if not needed.
    edge_origins: str
    label_origins: str
    places: tuple[Places, ...]
    # The lineage of the store and the count of the edges, which together fix the random order.
    drawn_for: tuple[str, int]


@dataclass(frozen=True)
class SplitPart(Change):
    """Makes the graph for training, validation or testing, which are the parts 0, 1 and 2."""

    part: int
    splits: tuple[TypeSplit, ...]
    shares: Shares
    has_split_labels: bool
    # Tells its lists of labels from those of an earlier split.
    number: int

    def lists(self, split: TypeSplit) -> dict[str, TypeKey]:
        """The hidden types that list the links to predict, by the prefix of their attributes."""
        prefixes = [""]
        if self.has_split_labels:
            prefixes = ["pos_", "neg_"] if split.places[self.part].negatives else ["pos_"]
        source, relation, target = tuple(split.key)
        return {
            prefix: (source, f"{AUXILIARY}{prefix}links.{self.number}.{relation}", target)
            for prefix in prefixes
        }

    def steps(self) -> list[messages.Transform]:
        steps: list[messages.Transform] = []
        for split in self.splits:
            name, places = "/".join(split.key), split.places[self.part]
            order: messages.LinkSplit = {"seed": split.seed, "undirected": split.is_undirected}
            for prefix, key in self.lists(split).items():
                positives = range(0) if prefix == "neg_" else places.positives
                labels: messages.Labels = {
                    "column": split.labels,
                    "count_from_one": split.labels != ONES and bool(places.negatives),
                    "negatives": messages.range_of(
                        range(0) if prefix == "pos_" else places.negatives
                    ),
                }
                listed = order | {"links": messages.range_of(positives), "labels": labels}
                into, origins = "/".join(key), split.label_origins
                steps.append(
                    {"edge_type": name, "into": into, "origin_column": origins, "split": listed}
                )
            kept = order | {"links": messages.range_of(places.messages)}
            steps.append({"edge_type": name, "origin_column": split.edge_origins, "split": kept})
            for key in split.reverses + split.copies:
                source = "/".join(split.reverses[0]) if key in split.copies else name
                steps.append({"edge_type": source, "into": "/".join(key), "reverse": True})
        return steps

    def for_version(self, graph: Graph, may_differ: bool) -> Change:
        splits = []
        for split in self.splits:
            if (edges := graph.types.get(split.key)) is None:
                raise GraphChangedError(
                    f"{graph.name!r} was built anew without {split.key}; connect"
                )
            if (drawn_for := (graph.lineage, edges.count)) != split.drawn_for:
                if not may_differ:
                    raise GraphChangedError(
                        f"version {graph.version} has other edges of {split.key}, whose split "
                        "would hold out links that were for training; to split them anew, call "
                        "refresh(drop_stale=True) on all three views, and train afresh"
                    )
                if split.is_undirected:
                    check_symmetric(edges)
                places = split_places(edges, split.is_undirected, self.shares)
                split = replace(split, places=places, drawn_for=drawn_for)
            splits.append(split)
        return replace(self, splits=tuple(splits))

    def held_out(self) -> list[str]:
        return [self._edges_of(part) for part in range(self.part + 1)]

    def _edges_of(self, part: int) -> str:
        return json.dumps(
            [
                [
                    each.key,
                    each.seed,
                    each.is_undirected,
                    messages.range_of(each.places[part].messages),
                ]
                for each in self.splits
            ]
        )
