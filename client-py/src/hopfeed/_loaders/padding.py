"""Pads each hop of a batch, and its seeds, to the loader's `fixed_shapes`."""

import math
from collections import Counter
from typing import Any

from .._base.errors import ArgumentError
from .._base.rows import is_dense
from .._base.type_keys import TypeKey
from .._batches.batch import Attributes
from .._batches.delivery import Delivery
from .._batches.frames import FILLS
from .._batches.maker import BatchMaker
from .._batches.seed_maker import BatchSeeds, SeedMaker, SeedsByType
from .._batches.segments import Segments
from .._batches.shapes import FixedShapes, Reach, Sizes
from .._transport.reply import Reply
from .._view.frame import RAGGED
from .._view.graph import GraphType
from .options import Options

# The first two are the names that PyG's `Pad` gives them. All are true at the real rows.
NODE_MASK, EDGE_MASK = "pad_node_mask", "pad_edge_mask"
INPUT_MASK, LABEL_MASK = "pad_input_mask", "pad_label_mask"
# torch's losses ignore this class by default.
_NO_CLASS = -100


def _fill(name: str, value: Any) -> int:
    is_signed = str(value.dtype).removeprefix("torch.").startswith("int")
    return _NO_CLASS if name == "y" and is_signed else FILLS.get(name, 0)


class Padding:
    """For the batches of one epoch. It works on a batch's values once they are on their devices."""

    def __init__(
        self,
        shapes: FixedShapes,
        options: Options,
        maker: BatchMaker,
        seed_makers: dict[TypeKey, SeedMaker],
    ) -> None:
        self._shapes, self._options, self._pins = shapes, options, options.pins
        self._parts, self._seed_makers = maker.parts, seed_makers
        self._rows = {key: part.rows() for key, part in self._parts.items()}
        self._has_hops = options.sampling.has_hops
        self._has_links = options.seeds.owner.is_edge_type
        # Negative `i` goes with positive `i % count`, so each round of them is padded by itself.
        self._rounds = 1 + (math.ceil(options.negatives.amount) if options.negatives else 0)
        self._reach = self._find_reach()
        self._check_values()
        if not self._has_links:
            shapes.check_seeds(self._reach)

    def _find_reach(self) -> Reach:
        options, seeds = self._options, self._options.seeds
        ends: Counter[TypeKey] = Counter()
        for key in seeds.node_types if options.selection.has_seeds else ():
            ends[key] += self._rounds
        # LABOR draws its fan-out only on average.
        is_bound = options.sampling.method != "labor"
        fanouts = {
            key: [count if count == 0 or (is_bound and count > 0) else math.inf for count in hops]
            for key, hops in options.fanouts.by_edge_type.items()
        }
        return Reach(ends, fanouts if self._has_hops else None, options.layout is not None)

    def _check_values(self) -> None:
        held = [each for part in self._parts.values() for each in part.local.items()]
        values = [(name, local.value) for name, local in held if local.owner]
        values += [each for maker in self._seed_makers.values() for each in maker.held()]
        for name, value in values:
            if not is_dense(value):
                raise ArgumentError(
                    f"fixed_shapes pads arrays of numbers, and {name!r} is a "
                    f"{type(value).__name__}; make it a dense tensor, or leave it out with "
                    "node_columns or edge_columns"
                )
        for frame in (part.frame.frame for part in self._parts.values() if part.frame):
            if ragged := [each.name for stype in RAGGED for each in frame.features.get(stype, ())]:
                raise ArgumentError(
                    f"fixed_shapes cannot pad the lists in {ragged} of {frame.owner.key!r}; leave "
                    "them out with tf.drop, or leave fixed_shapes out"
                )
        names = {name for rows in self._rows.values() for name in rows}
        if taken := names & {NODE_MASK, EDGE_MASK, INPUT_MASK, LABEL_MASK}:
            raise ArgumentError(
                f"fixed_shapes adds the mask {min(taken)!r}, and the graph has a column of that "
                "name; leave it out with node_columns or edge_columns"
            )

    def pad(self, reply: Reply, attributes: Attributes, seeds: SeedsByType) -> None:
        """It replaces the values in `attributes` and `seeds`."""
        counts = {
            owner.key: self._counts(reply, owner)
            for part in self._parts.values()
            for owner in part.owners
        }
        real = Sizes(sum(each.count for each in seeds.values()), counts)
        sizes = self._shapes.fit(real, self._reach)
        segments = {key: Segments(each, sizes.rows[key]) for key, each in counts.items()}
        for key, part in self._parts.items():
            if self._options.sampling.disjoint and len(seeds) > 1 and isinstance(key, str):
                attributes[key]["batch"] = self._renumbered(attributes[key]["batch"], seeds, sizes)
            self._pad_rows(attributes[key], key, segments, sizes)
            for owner in part.owners:
                self._describe(attributes[key], owner, segments[owner.key], sizes, part.delivery)
        for key, own in seeds.items():
            self._pad_seeds(own, key, segments, sizes)

    def _seed_rows(self, key: TypeKey, sizes: Sizes) -> int:
        if self._options.layout and not self._has_links:
            # The seeds' values join the frame of the last block's destinations.
            return sizes.rows[key][0]
        return sizes.seeds + self._options.sampling.disjoint

    def _renumbered(self, batch: Any, seeds: SeedsByType, sizes: Sizes) -> Any:
        """`batch` counts through the seeds type by type, and each type's grow."""
        moved, end = batch, 0
        # Nodes go in the store's order of types, and links in their own.
        for key in seeds if self._has_links else self._options.seeds.owner.graph.types:
            if key in seeds:
                end += seeds[key].count
                moved = moved + (batch >= end) * (self._seed_rows(key, sizes) - seeds[key].count)
        return moved

    def _counts(self, reply: Reply, owner: GraphType) -> list[int]:
        if self._has_hops:
            return reply.core.counts_by_hop(owner.name)
        return [reply.arrays[owner.name, "edge_index" if owner.is_edge_type else "n_id"].shape[-1]]

    def _pad_rows(
        self,
        values: dict[str, Any],
        part: TypeKey | None,
        segments: dict[TypeKey, Segments],
        sizes: Sizes,
    ) -> None:
        last_seed = sum(self._seed_rows(each, sizes) for each in self._seed_makers) - 1
        for name, (key, axis) in self._rows[part].items():
            if name not in values:
                continue
            value, own = values[name], segments[key]
            if name == "edge_index":
                ends = segments[key[0]], segments[key[2]]
                values[name] = own.padded_edges(value, *ends, self._has_hops, self._pins)
                continue
            # Padded nodes belong to a padded seed, so that they are pooled with no real one.
            is_of_seeds = name == "batch" and self._options.sampling.disjoint
            fill = last_seed if is_of_seeds else _fill(name, value)
            values[name] = own.padded(name, value, axis, fill, self._pins)

    def _describe(
        self,
        values: dict[str, Any],
        owner: GraphType,
        segments: Segments,
        sizes: Sizes,
        delivery: Delivery,
    ) -> None:
        mask = EDGE_MASK if owner.is_edge_type else NODE_MASK
        values[mask] = delivery.converted(mask, segments.mask())
        if self._has_hops:
            counts = values["num_sampled_edges" if owner.is_edge_type else "num_sampled_nodes"]
            # A hop that the server reduced stays at the end, as 0.
            counts[: len(sizes.rows[owner.key])] = sizes.rows[owner.key]
        if not owner.is_edge_type and "num_nodes" in values:
            values["num_nodes"] = segments.size

    def _pad_seeds(
        self, seeds: BatchSeeds, key: TypeKey, segments: dict[TypeKey, Segments], sizes: Sizes
    ) -> None:
        size = self._seed_rows(key, sizes)
        own, delivery = Segments([seeds.count], [size]), self._seed_makers[key].delivery
        pairs = seeds.values.pop("edge_label_index") if self._has_links else None
        for values in (seeds.values, seeds.columns):
            for name, value in values.items():
                # Scripts that drop the seeds which ranks repeat then drop these too.
                is_mark = name == "padding" and values is seeds.values
                fill = True if is_mark else _fill(name, value)
                values[name] = own.padded(name, value, 0, fill, self._pins)
        seeds.values[INPUT_MASK] = delivery.converted(INPUT_MASK, own.mask())
        if pairs is not None:
            left = (pairs.shape[1] - each * seeds.count for each in range(self._rounds))
            links = Segments([min(max(n, 0), seeds.count) for n in left], [size] * self._rounds)
            # The ends are in the first hop, whose rows have not moved.
            pairs = links.padded("edge_label_index", pairs, -1, 0, self._pins)
            for row, end in enumerate(key[::2]):
                for segment in links:
                    pairs[row, segment.padding] = segments[end][0].padding.start
            seeds.values["edge_label_index"] = pairs
            seeds.values[LABEL_MASK] = delivery.converted(LABEL_MASK, links.mask())
        seeds.count, seeds.num_padded = size, size - seeds.count
