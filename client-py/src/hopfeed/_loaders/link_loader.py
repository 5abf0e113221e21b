"""`LinkNeighborLoader`."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._base.arguments import one_of
from .._base.cuda import pin_values
from .._base.errors import ArgumentError
from .._base.formats import from_numpy, is_tensor, to_numbers
from .._base.rows import take_rows
from .._base.type_keys import AUXILIARY, TypeKey
from .._batches.batch import Attributes, assemble
from .._batches.seed_maker import BatchSeeds, SeedsByType, SeedValues
from .._draws.negatives import parse_negatives
from .._seeds.links import MaskWatch, parse_links
from .._seeds.seeds import Seeds
from .._seeds.task_table import task_as_links
from .._seeds.values import Listed, copied, joined_by_type, seed_values
from .._view.data import RemoteData, checked_view
from .._view.graph import Column
from .._view.storage import Local
from .argument_order import checks_order
from .loader import Loader
from .plan import Plan

# A view may hold these for the whole graph, as `RandomLinkSplit` leaves them.
_LINK_ATTRIBUTES = ("edge_label_index", "edge_label", "edge_label_time")


class LinkNeighborLoader(Loader):
    """PyG's `LinkNeighborLoader`, with the sampling and gathering done by a server.

    Args:
        data: From `hopfeed.connect`, `open` or `serve`.
        num_neighbors: As for `NeighborLoader`.
        edge_label_index: Pairs of node numbers, or a boolean edge column; by default all edges.
            With several edge types, ``TYPE`` or ``(TYPE, pairs_or_mask)``, or a dict of those by
            type. The type of pairs need not be in the store. Or ``(TYPE, a TaskTable)``.
        edge_label: A row for each link, or an edge column where the links are the graph's edges.
            Likewise `edge_label_time`. With several types, also a dict by type.
        exclude: ``"self"`` keeps a batch's positive links out of its edges, and ``"reverse"``
            their reverses too.
        strict_negatives: Whether a negative must be neither an edge nor a positive of its batch.
        options: Those of torch's `DataLoader` and of `Loader`.

    The others are as in PyG.
    """

    _time_argument = "edge_label_time"
    # Whether a batch's `edge_label` covers the negatives too, as in PyG.
    _labels_negatives: ClassVar[bool] = True
    # Whether the links have been turned round, to match a graph with reversed edges.
    _has_reversed_links = False

    @checks_order
    def __init__(
        self,
        data: RemoteData | tuple[Any, Any],
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: Any = None,
        weight_attr: Any = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: None = None,
        directed: bool = True,
        *,
        exclude: str | None = None,
        strict_negatives: bool = False,
        **options: Any,
    ) -> None:
        data = checked_view(data)
        self._negatives = parse_negatives(
            neg_sampling, neg_sampling_ratio, strict_negatives, self._has_reversed_links
        )
        self._exclude = None if exclude is None else one_of("exclude", exclude, ("self", "reverse"))
        is_triplet = self._negatives and self._negatives.is_triplet
        if edge_label is not None and is_triplet and self._labels_negatives:
            raise ArgumentError(
                "triplet neg_sampling has no edge_label; leave it out, and use the batch's "
                "src_index, dst_pos_index and dst_neg_index"
            )
        options |= {"edge_label_time": edge_label_time, "time_attr": time_attr}
        edge_label_index, options = task_as_links(data, edge_label_index, options)
        seeds = parse_links(data, edge_label_index)
        self._edge_label = copied(joined_by_type(seeds, "edge_label", edge_label))
        self._shifts_labels = False
        # By stored column, whether its least label is 0.
        self._starts_at_zero: dict[Column, bool] = {}
        self._mask_watch = MaskWatch(data, seeds, edge_label_index, options.get("edge_mask"))
        super().__init__(
            data,
            num_neighbors,
            seeds,
            joined_by_type(seeds, "edge_label_time", options.pop("edge_label_time")),
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            weight_attr=weight_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            neighbor_sampler=neighbor_sampler,
            directed=directed,
            **options,
        )

    def _ready_plan(self) -> Plan:
        self._mask_watch.check(self.data)
        return super()._ready_plan()

    def _seed_values(self) -> SeedValues:
        if self._edge_label is None:
            return super()._seed_values()
        labels = seed_values(self.data, self._options.seeds, "edge_label", self._edge_label)
        if not isinstance(labels, Column) and to_numbers(labels.value[:1]).dtype.kind not in "biuf":
            raise ArgumentError("edge_label must hold numbers; number the classes")
        if isinstance(labels, Local) and isinstance(labels.value, list | tuple):
            labels = Local(np.asarray(labels.value), labels.owner)
        if self._negatives and self._labels_negatives:
            self._shifts_labels = self._is_zero_based(labels)
        return super()._seed_values() | {"edge_label": labels}

    def _is_zero_based(self, labels: Column | Local | Listed) -> bool:
        seeds = self._options.seeds
        if not seeds.count:
            return False
        if isinstance(labels, Column):
            if labels not in self._starts_at_zero:
                self._starts_at_zero[labels] = _least_label(seeds, labels) == 0
            return self._starts_at_zero[labels]
        if isinstance(labels, Listed) or seeds.count == seeds.owner.count:
            return bool(to_numbers(labels.value).min() == 0)
        return _least_label(seeds, labels) == 0

    def _assemble(self, attributes: Attributes, seeds: SeedsByType) -> Any:
        for key, own in seeds.items():
            # With several types, the triplets of two could claim one node type's attributes.
            keys: list[TypeKey | None] = [key] * 3 if len(seeds) > 1 else [key[0], key, key[2]]
            keys = [None] * 3 if self.data._graph.is_plain else keys
            self._add_links(own, *(attributes.setdefault(each, {}) for each in keys))
        return assemble(attributes, self._options.format)

    def _add_links(
        self,
        seeds: BatchSeeds,
        sources: dict[str, Any],
        links: dict[str, Any],
        targets: dict[str, Any],
    ) -> None:
        for name in _LINK_ATTRIBUTES:
            links.pop(name, None)
        values, count = seeds.values, seeds.count
        pairs, times = values.pop("edge_label_index"), values.pop("seed_time", None)
        links |= values
        if self._negatives and self._negatives.is_triplet:
            negatives = pairs[1, count:]
            if (amount := int(self._negatives.amount)) > 1:
                negatives = negatives.reshape(amount, count).T.reshape(-1).reshape(count, amount)
            sources["src_index"] = pairs[0, :count]
            targets |= {"dst_pos_index": pairs[1, :count], "dst_neg_index": negatives}
            if times is not None:
                sources["seed_time"] = targets["seed_time"] = times
        else:
            links["edge_label_index"] = pairs
            if self._negatives:
                links["edge_label"] = self._with_negatives(values.get("edge_label"), pairs, count)
            if times is not None:
                positives = np.arange(pairs.shape[1]) % max(count, 1)
                links["edge_label_time"] = take_rows(times, positives)
        if self._options.pins:
            pin_values(links, targets)

    def _with_negatives(self, labels: Any, pairs: Any, count: int) -> Any:
        """Zero marks a negative."""
        if labels is None:
            ones = (np.arange(pairs.shape[1]) < count).astype(np.float32)
            return from_numpy(
                ones, "", self._options.format, pairs.device if is_tensor(pairs) else None
            )
        labels = labels + 1 if self._shifts_labels else labels
        shape = (pairs.shape[1], *labels.shape[1:])
        padded = labels.new_zeros(shape) if is_tensor(labels) else np.zeros(shape, labels.dtype)
        padded[:count] = labels
        return padded


def _least_label(seeds: Seeds, labels: Column | Local) -> float:
    """Over a stored list, which only the server knows. It is read in parts, and not kept."""
    if isinstance(labels, Column) and seeds.listing and labels.name.startswith(AUXILIARY):
        # A split's own labels are ones, and then the negatives' zeros.
        return float(labels.fetch(range(seeds.count - 1, seeds.count))[0])
    if isinstance(labels, Column):
        return float(np.min([part.min() for part in seeds.parts(labels)]))
    values = to_numbers(labels.value)
    return float(np.min([values[ids].min() for ids in seeds.parts()]))
