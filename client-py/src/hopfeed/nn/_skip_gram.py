"""`Node2Vec` and `MetaPath2Vec`: PyG's models, whose walks the server draws."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._base.arguments import whole_number
from .._base.errors import ArgumentError
from .._base.formats import is_tensor, to_numbers
from .._batches.windows import Windows
from .._draws.walks import Route, Walks, only_edge_type, parse_bias, parse_metapath, view_of_edges
from .._loaders.walk_loader import WalkLoader, check_walk_options, start_nodes

_SAMPLERS = ("pos_sample", "neg_sample", "sample", "_pos_sample", "_neg_sample", "_sample")


class _SkipGram(torch.nn.Module):
    """Learns an embedding that tells the windows of walks from those of random nodes."""

    EPS = 1e-15
    # What the argument `walk_length` counts besides the steps. The attribute counts only those.
    _first_node = 0

    def __init__(
        self,
        embedding_dim: int,
        walk_length: int,
        context_size: int,
        walks_per_node: int,
        num_negative_samples: int,
    ) -> None:
        super().__init__()
        self.embedding_dim = whole_number("embedding_dim", embedding_dim, 1, 31)
        self.walk_length = whole_number("walk_length", walk_length, 1, 31) - self._first_node
        self.context_size = whole_number("context_size", context_size, 1, 31)
        self.walks_per_node = whole_number("walks_per_node", walks_per_node, 1, 31)
        self.num_negative_samples = whole_number(
            "num_negative_samples", num_negative_samples, 0, 31
        )
        self._check_context()

    def _check_context(self) -> None:
        if self.context_size > (nodes := self.walk_length + 1):
            raise ArgumentError(
                f"context_size is {self.context_size}, and a walk has only {nodes} nodes; lower "
                "it, or raise walk_length"
            )

    def _set_up(self, route: Route, rows: int, sparse: bool) -> None:
        self._route = route
        self.embedding = torch.nn.Embedding(rows, self.embedding_dim, sparse=sparse)
        # PyG draws the weights a second time, so this gives its weights for the same seed.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.embedding.reset_parameters()

    def _walks_and_windows(self, **shared: Any) -> tuple[Walks, Windows]:
        raise NotImplementedError

    def _loader(self, nodes: Any, argument: str, negatives: int, **options: Any) -> WalkLoader:
        """It reads the attributes now, since a script may have changed them."""
        self._check_context()
        walks, windows = self._walks_and_windows(
            route=self._route,
            steps=self.walk_length,
            per_node=self.walks_per_node,
            negatives=negatives,
        )
        seeds = start_nodes(self._route, nodes, argument)
        lengths = {"walk_length": walks.steps + self._first_node, "context_size": windows.size}
        if argument == "batch":
            options["batch_size"] = max(seeds.count, 1)
        return WalkLoader(walks, windows, seeds, lengths, format="torch", **options)

    def loader(self, *, input_nodes: Any = None, **options: Any) -> WalkLoader:
        """Yields ``(pos_rw, neg_rw)``, each with a window of `context_size` nodes in a row.

        Args:
            input_nodes: A mask or a list of the nodes at which walks start; by default all.
            options: Those of torch's `DataLoader`, and as in hopfeed's other loaders `seed`,
                `device`, `prefetch`, `timeout`, `transform`, `rank`, `world_size` and `pad`.
        """
        check_walk_options(options)
        if replaced := self._replaced_samplers():
            raise ArgumentError(
                f"this model has its own {replaced[0]}, which the server's batches would bypass; "
                "use torch's DataLoader(range(num_nodes), collate_fn=model.sample, ...)"
            )
        sizes = (
            f"batch_size={options.get('batch_size', 1)}, walks_per_node={self.walks_per_node}, "
            f"walk_length={self.walk_length + self._first_node} and "
            f"num_negative_samples={self.num_negative_samples}"
        )
        negatives = self.num_negative_samples
        return self._loader(input_nodes, "input_nodes", negatives, size_arguments=sizes, **options)

    def _replaced_samplers(self) -> list[str]:
        """Those that a subclass or an assignment has replaced."""
        return [
            name
            for name in _SAMPLERS
            if getattr(getattr(self, name), "__func__", None) is not vars(_SkipGram)[name]
        ]

    def _draw(self, batch: Any, negatives: int) -> tuple[Tensor, Tensor]:
        device = batch.device if is_tensor(batch) else None
        for positive, negative in self._loader(batch, "batch", negatives, device=device):
            return positive, negative
        empty = torch.empty((0, self.context_size), dtype=torch.int64, device=device)
        return empty, empty

    # PyG's `MetaPath2Vec` has these three under private names, which scripts use and override.
    def _pos_sample(self, batch: Any) -> Tensor:
        return self._draw(batch, 0)[0]

    def _neg_sample(self, batch: Any) -> Tensor:
        return self._draw(batch, self.num_negative_samples)[1]

    def _sample(self, batch: Any) -> tuple[Tensor, Tensor]:
        if self._replaced_samplers():
            batch = torch.as_tensor(batch)
            return self.pos_sample(batch), self.neg_sample(batch)
        return self._draw(batch, self.num_negative_samples)

    def pos_sample(self, batch: Tensor | list[int]) -> Tensor:
        """The windows of new walks from these nodes. They follow from torch's global generator."""
        return self._pos_sample(batch)

    def neg_sample(self, batch: Tensor | list[int]) -> Tensor:
        """The same for walks that go on with uniform nodes."""
        return self._neg_sample(batch)

    def sample(self, batch: Tensor | list[int]) -> tuple[Tensor, Tensor]:
        """`pos_sample` and `neg_sample`, in one call."""
        return self._sample(batch)

    def _likeness(self, windows: Tensor) -> Tensor:
        """The model's chance that each later node of a window is near its first."""
        first, later = self.embedding(windows[:, :1]), self.embedding(windows[:, 1:])
        chances: Tensor = (first * later).sum(-1).sigmoid()
        return chances

    def loss(self, pos_rw: Tensor, neg_rw: Tensor) -> Tensor:
        positive = (self._likeness(pos_rw) + self.EPS).log().mean()
        negative = (1 - self._likeness(neg_rw) + self.EPS).log().mean()
        return -positive - negative

    def test(
        self,
        train_z: Tensor,
        train_y: Tensor,
        test_z: Tensor,
        test_y: Tensor,
        solver: str = "lbfgs",
        *args: Any,
        **kwargs: Any,
    ) -> float:
        """The accuracy of scikit-learn's `LogisticRegression`, which gets the further arguments."""
        from sklearn.linear_model import LogisticRegression

        classifier = LogisticRegression(*args, solver=solver, **kwargs)
        classifier.fit(to_numbers(train_z), to_numbers(train_y))
        return float(classifier.score(to_numbers(test_z), to_numbers(test_y)))


def _check_count(argument: str, given: Any, node_type: str, count: int) -> None:
    if given is not None and given != count:
        raise ArgumentError(
            f"{argument} is {given}, and the store has {count} of {node_type!r}, from all of which "
            "negatives are drawn; leave it out"
        )


class Node2Vec(_SkipGram):
    """PyG's `Node2Vec`, which holds no edges.

    Args:
        edge_index: A view, or its `edge_index`, which is not fetched.
        walk_length: The nodes of a walk. It stays at a node without out-edges.
        num_nodes: If it is given, it must be the view's.
        weight_attr: Edge weights, as for a loader. A step takes an edge in proportion to them.
        edge_mask: The edges that may be taken; True for all. By default those of the train split.
        reverse_edge_types: As for a loader, where names do not tell what a held-out edge hides.

    The others are as in PyG.
    """

    _first_node = 1

    def __init__(
        self,
        edge_index: Any,
        embedding_dim: int,
        walk_length: int,
        context_size: int,
        walks_per_node: int = 1,
        p: float = 1.0,
        q: float = 1.0,
        num_negative_samples: int = 1,
        num_nodes: int | None = None,
        sparse: bool = False,
        *,
        weight_attr: Any = None,
        edge_mask: Any = None,
        reverse_edge_types: Any = None,
    ) -> None:
        super().__init__(
            embedding_dim, walk_length, context_size, walks_per_node, num_negative_samples
        )
        self.p, self.q = parse_bias("p", p), parse_bias("q", q)
        data, keys = view_of_edges(edge_index, "edge_index")
        key = only_edge_type(keys, "edge_index", "use MetaPath2Vec")
        self.num_nodes = data._graph.types[key[0]].count
        _check_count("num_nodes", num_nodes, key[0], self.num_nodes)
        route = Route(data, [key], weight_attr, edge_mask, reverse_edge_types)
        self._set_up(route, self.num_nodes, sparse)

    def _walks_and_windows(self, **shared: Any) -> tuple[Walks, Windows]:
        p, q = parse_bias("p", self.p), parse_bias("q", self.q)
        return Walks(p=p, q=q, stay=True, **shared), Windows(self.context_size)

    def forward(self, batch: Tensor | None = None) -> Tensor:
        """The embeddings of these nodes, or of all."""
        return self.embedding.weight if batch is None else self.embedding.weight[batch]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_nodes}, {self.embedding_dim})"


class MetaPath2Vec(_SkipGram):
    """PyG's `MetaPath2Vec`, which holds no edges.

    The embedding has the rows `start[TYPE]` to `end[TYPE]` for each node type of the metapath, and
    then the row `dummy_idx`, which a walk has after a dead end.

    Args:
        edge_index_dict: A view, or its `edge_index_dict`, which is not fetched.
        walk_length: The steps of a walk.
        num_nodes_dict: If it is given, it must agree with the view.
        weight_attr: Edge weights, as for a loader. An edge type without them has uniform steps.
        edge_mask: The edges that may be taken; True for all. By default those of the train split.
        reverse_edge_types: As for a loader, where names do not tell what a held-out edge hides.

    The others are as in PyG.
    """

    def __init__(
        self,
        edge_index_dict: Any,
        embedding_dim: int,
        metapath: list[tuple[str, str, str]],
        walk_length: int,
        context_size: int,
        walks_per_node: int = 1,
        num_negative_samples: int = 1,
        num_nodes_dict: Mapping[str, int] | None = None,
        sparse: bool = False,
        *,
        weight_attr: Any = None,
        edge_mask: Any = None,
        reverse_edge_types: Any = None,
    ) -> None:
        super().__init__(
            embedding_dim, walk_length, context_size, walks_per_node, num_negative_samples
        )
        data, keys = view_of_edges(edge_index_dict, "edge_index_dict")
        self.metapath = parse_metapath(metapath, keys, self.walk_length)
        self.num_nodes_dict = {name: data._graph.types[name].count for name in data.node_types}
        names = sorted({end for key in self.metapath for end in key[::2]})
        counts = [self.num_nodes_dict[name] for name in names]
        for name, count in zip(names, counts, strict=True):
            _check_count(f"num_nodes_dict[{name!r}]", (num_nodes_dict or {}).get(name), name, count)
        self.start = dict(zip(names, accumulate(counts, initial=0), strict=False))
        self.end = dict(zip(names, accumulate(counts), strict=True))
        self.dummy_idx = sum(counts)
        route = Route(data, self.metapath, weight_attr, edge_mask, reverse_edge_types)
        self._set_up(route, self.dummy_idx + 1, sparse)

    def _offsets(self) -> list[int]:
        return [self.start[each.name] for each in self._route.node_types(self.walk_length)]

    @property
    def offset(self) -> Tensor:
        """For each place of a walk, the `start` of its node type."""
        return torch.tensor(self._offsets())

    def _walks_and_windows(self, **shared: Any) -> tuple[Walks, Windows]:
        return Walks(**shared), Windows(self.context_size, self._offsets(), self.dummy_idx)

    def forward(self, node_type: str, batch: Tensor | None = None) -> Tensor:
        """The embeddings of these nodes of one type, or of all its nodes."""
        rows = self.embedding.weight[self.start[node_type] : self.end[node_type]]
        return rows if batch is None else rows.index_select(0, batch)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dummy_idx}, {self.embedding_dim})"
