"""A loader's `fixed_shapes`: the sizes that its batches are padded to, and when those grow."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, LimitError
from .._base.type_keys import TypeKey, by_type
from .._transport.call import log
from .._view.data import RemoteData

# A batch's rows are a sum over its seeds, so they vary by about 1 / sqrt(seeds) of their mean, and
# those of a rare type by about sqrt(rows). Sizes leave room for this many times both.
_DEVIATIONS = 4
# Seeds that are not shuffled drift, however many they are.
_LEAST_HEADROOM = 0.03
# Keeps the rows aligned for a GPU's matrix products.
_MULTIPLE = 8


@dataclass(frozen=True)
class Sizes:
    """The rows that a batch has, or those that it is padded to."""

    seeds: int
    # By type, for each hop. The hops of nodes start with the seeds. A subgraph has just one.
    rows: dict[TypeKey, list[int]]


@dataclass(frozen=True)
class Reach:
    """What bounds a batch, however its draws fall."""

    # By node type, the most nodes that one seed brings.
    ends: dict[TypeKey, int]
    # By edge type, the most edges that a node draws at each hop. None for a subgraph.
    fanouts: dict[TypeKey, list[float]] | None
    # In blocks, each hop draws again for the nodes of all hops before it.
    redraws: bool

    def most(self, real: Sizes, seeds: int) -> dict[TypeKey, list[float]]:
        most: dict[TypeKey, list[float]] = {
            key: [math.inf if self.fanouts is None else 0] * len(counts)
            for key, counts in real.rows.items()
        }
        if self.fanouts is None:
            return most
        for key, count in self.ends.items():
            most[key][0] = count * seeds
        edge_types = [key for key in most if isinstance(key, tuple)]
        for hop in range(len(most[edge_types[0]]) if edge_types else 0):
            for key in edge_types:
                targets = sum(most[key[2]][0 if self.redraws else hop : hop + 1])
                fanout = self.fanouts[key][hop]
                most[key][hop] = targets * fanout if targets and fanout else 0
                most[key[0]][hop + 1] += most[key][hop]
        return most


def _spare(key: TypeKey) -> int:
    """Padded edges need a padded node in each hop."""
    return int(isinstance(key, str))


def _with_headroom(count: int, seeds: int) -> int:
    share = max(_DEVIATIONS / math.sqrt(max(seeds, 1)), _LEAST_HEADROOM)
    rows = count * (1 + share) + _DEVIATIONS * math.sqrt(count) + 1
    return _MULTIPLE * math.ceil(rows / _MULTIPLE)


class FixedShapes:
    """Sizes follow from the batches that were taken, in their order, and never from timing."""

    def __init__(self, given: Sizes | None, most_seeds: int | None) -> None:
        """`most_seeds` is None where a batch may have any number."""
        self.sizes, self.is_given, self._most_seeds = given, given is not None, most_seeds
        # `Loader.sample` has sizes of its own, so that it never changes the batches of an epoch.
        self.of_samples = copy.copy(self)
        self.of_samples._most_seeds = None

    def check_seeds(self, reach: Reach) -> None:
        """Scripts take as many rows of the output as the mask of the seeds has."""
        if self.sizes and self.is_given:
            for key in reach.ends:
                if (rows := self.sizes.rows[key][0]) <= self.sizes.seeds:
                    raise ArgumentError(
                        f"fixed_shapes gives the seeds' nodes {rows} rows, and a batch may have "
                        f"{self.sizes.seeds} seeds; raise the first size of 'nodes' above that"
                    )

    def fit(self, real: Sizes, reach: Reach) -> Sizes:
        """The sizes for this batch."""
        sizes = self.sizes
        if sizes and not (excess := _excess(real, sizes)):
            return sizes
        if sizes and self.is_given:
            raise LimitError(
                f"{excess}, and nothing is dropped to make a batch fit; raise that size, or pass "
                "fixed_shapes=True for sizes that grow"
            )
        if sizes:
            log.info("the fixed shapes grow, since %s", excess)
        self.sizes = sizes = self._grown(real, sizes or Sizes(0, {}), reach)
        return sizes

    def _grown(self, real: Sizes, old: Sizes, reach: Reach) -> Sizes:
        """Any growth costs a compilation, so all parts get their headroom back at once."""
        seeds = max(self._most_seeds or 1, old.seeds)
        if real.seeds > seeds:
            seeds = 1 << (real.seeds - 1).bit_length()
        most, rows = reach.most(real, seeds), {}
        # A subgraph without seeds is a sum over its nodes.
        nodes = sum(counts[0] for key, counts in real.rows.items() if isinstance(key, str))
        terms = real.seeds if reach.ends else nodes
        for key, counts in real.rows.items():
            wanted = [_with_headroom(count, terms) for count in counts]
            if key in reach.ends:
                # The first hop has room for as many seeds as a batch may have.
                wanted[0] = max(wanted[0], seeds)
            before = old.rows.get(key) or [0] * len(counts)
            rows[key] = [
                max(int(max(min(roomy, bound), count)) + _spare(key), size)
                for roomy, bound, count, size in zip(wanted, most[key], counts, before, strict=True)
            ]
        return Sizes(seeds, old.rows | rows)

    def plain(self, data: RemoteData) -> dict[str, Any] | None:
        """As the argument takes them, in values that JSON has."""
        if not (sizes := self.sizes):
            return None
        plain: dict[str, Any] = {"seeds": sizes.seeds}
        for name, keys in _types(data).items():
            lists = {_name(key): list(sizes.rows[key]) for key in keys if key in sizes.rows}
            plain[name] = next(iter(lists.values())) if data._graph.is_plain else lists
        return plain

    def restore(self, data: RemoteData, saved: Any, hops: int | None) -> None:
        """Dropout draws by shape, so a resumed run needs the sizes of the unbroken one."""
        if not self.is_given:
            self.sizes = saved and _parse_sizes(data, saved, hops, self._most_seeds)


def _excess(real: Sizes, sizes: Sizes) -> str | None:
    """What of a batch does not fit."""
    if real.seeds > sizes.seeds:
        return f"a batch has {real.seeds:,} seeds, and fixed_shapes has room for {sizes.seeds:,}"
    for key, counts in real.rows.items():
        if key not in sizes.rows:
            return f"a batch has the type {key!r}, for which fixed_shapes has no sizes"
        what = "nodes" if isinstance(key, str) else "edges"
        for hop, (count, size) in enumerate(zip(counts, sizes.rows[key], strict=True)):
            if count + _spare(key) > size:
                return (
                    f"a batch needs {count + _spare(key):,} {what} of {key!r} at index {hop} of "
                    f"fixed_shapes[{what!r}], which is {size:,}"
                )
    return None


def _types(data: RemoteData) -> dict[str, list[Any]]:
    return {"nodes": data.node_types, "edges": data.edge_types}


def _name(key: TypeKey) -> str:
    return key if isinstance(key, str) else "__".join(key)


def parse_fixed_shapes(
    data: RemoteData, given: Any, hops: int | None, most_seeds: int | None
) -> FixedShapes | None:
    """`hops` are those that a batch has, and None for a subgraph."""
    if given is None or given is False:
        return None
    sizes = None if given is True else _parse_sizes(data, given, hops, most_seeds)
    return FixedShapes(sizes, most_seeds)


def _parse_sizes(data: RemoteData, given: Any, hops: int | None, most_seeds: int | None) -> Sizes:
    if not (isinstance(given, Mapping) and given.keys() - {"seeds"} == {"nodes", "edges"}):
        raise ArgumentError(
            "fixed_shapes is True, or a dict of 'nodes', 'edges' and perhaps 'seeds', as "
            f"loader.fixed_shapes has it, not {given!r}"
        )
    if "seeds" not in given and most_seeds is None:
        raise ArgumentError("with a batch_sampler, fixed_shapes needs the most 'seeds' of a batch")
    rows = {}
    for name, keys in _types(data).items():
        argument, lists, is_of_nodes = f"fixed_shapes[{name!r}]", given[name], name == "nodes"
        if isinstance(lists, Mapping):
            lists = by_type(argument, lists, keys, f"{name[:-1]} type")
        else:
            lists = dict.fromkeys(keys, lists)
        if missing := [key for key in keys if key not in lists]:
            raise ArgumentError(f"{argument} lacks the types {missing}; give sizes for each")
        length = 1 if hops is None else hops + is_of_nodes
        for key, sizes in lists.items():
            if not isinstance(sizes, list | tuple) or len(sizes) != length:
                meaning = ("the seeds and " if is_of_nodes else "") + "each hop that a batch has"
                raise ArgumentError(
                    f"{argument} is a list of {length}, with a size for "
                    f"{'the whole subgraph' if hops is None else meaning}, not {sizes!r}"
                )
            rows[key] = [whole_number(f"a size in {argument}", n, _spare(key), 40) for n in sizes]
    return Sizes(whole_number("fixed_shapes['seeds']", given.get("seeds", most_seeds), 1, 40), rows)
