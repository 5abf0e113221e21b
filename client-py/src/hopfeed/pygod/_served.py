"""What the detectors share: PyGOD's passes over a graph, on the batches of a server."""

import time
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from pygod.detector import DeepDetector
from pygod.utils import logger
from scipy.stats import binom
from torch import Tensor

from .._base.arguments import whole_number
from .._base.errors import ArgumentError, first_few
from .._base.formats import to_numpy
from .._base.memory import free_bytes
from .._loaders.node_loader import NeighborLoader
from .._view.data import RemoteData, checked_view
from ._sizing import Workload

# With these, each node is still a seed once an epoch, in a batch of one subgraph with its `x`.
_LOADER_OPTIONS = (
    *("seed", "generator", "shuffle", "cluster_mix"),
    *("prefetch", "timeout", "transfer_dtype", "cache"),
    *("replace", "subgraph_type", "method", "layer_dependency"),
    *("weight_attr", "edge_mask", "mask_reverses"),
)
# What PyG's loader takes from torch's generator even if it draws nothing, in 64-bit numbers:
# torch's `DataLoader` a seed for each pass, and pyg-lib a supply for each batch.
_TAKEN_BY_A_PASS, _TAKEN_BY_A_BATCH = 1, 128


def _skip_draws(count: int) -> None:
    torch.empty(count, dtype=torch.int64, device="cpu").random_()


def _in_step_with_pyg(loader: NeighborLoader) -> Iterator[Any]:
    """Leaves dropout, noise and negatives the random numbers that they get under PyG's loader."""
    with torch.random.fork_rng(devices=[]):
        batches = iter(loader)
    _skip_draws(_TAKEN_BY_A_PASS)
    for batch in batches:
        _skip_draws(_TAKEN_BY_A_BATCH)
        yield batch


def _not_finite(batch: Any) -> ArgumentError:
    """One NaN would reach every weight, and no score is above a threshold of NaN."""
    if len(nodes := batch.n_id[~batch.x.isfinite().all(1)].sort().values):
        return ArgumentError(
            f"x is NaN or infinite at these node numbers of a batch: "
            f"{first_few(nodes[:5].tolist(), len(nodes))}; fill in those values"
        )
    return ArgumentError("the loss or a score is NaN or infinite; scale x down, or lower lr")


class Served(DeepDetector):  # type: ignore[misc]
    """Goes before one of PyGOD's detectors, which keeps its constructor and its `init_model`."""

    _loader_options: Mapping[str, Any] = MappingProxyType({})
    batch_size: int
    model: Any

    @property
    def _needs_seed_edges(self) -> bool:
        return False

    def _cells(self, seeds: float, nodes: float) -> float:
        return seeds * nodes if self._needs_seed_edges else 0

    def _compiled(self, layers: Callable[..., Any]) -> Callable[..., Any]:
        """Compiling `model` covers only its `forward`, and these call its parts."""
        return torch.compile(layers) if self.compile_model else layers

    def set_loader_options(self, **options: Any) -> Self:
        """Sets arguments of `hopfeed.NeighborLoader`, such as `seed`, for all later passes."""
        if refused := [name for name in options if name not in _LOADER_OPTIONS]:
            raise ArgumentError(
                f"a detector's loader cannot take {refused}; choose from {list(_LOADER_OPTIONS)}"
            )
        self._loader_options = {**self._loader_options, **options}
        return self

    def process_graph(self, data: RemoteData) -> None:
        """Only checks the graph. PyGOD makes its dense adjacency matrix here."""
        if not data._graph.is_plain:
            raise ArgumentError(
                "PyGOD's detectors need a plain graph, of one node type and one edge type, and "
                f"this one is heterogeneous, with {data.node_types} and {data.edge_types}; build a "
                "store from to_homogeneous()"
            )
        if "x" not in data:
            raise ArgumentError(
                f"PyGOD's detectors need the features x, and this graph has {data.keys()}; name "
                "a node column with data.x = data.NAME"
            )
        if len(shape := tuple(data.x.shape)) != 2 or 0 in shape:
            raise ArgumentError(f"x must be a matrix of nodes by features, and has shape {shape}")

    def _loader(self, data: Any) -> NeighborLoader:
        data = checked_view(data)
        self.process_graph(data)
        if not (batch_size := whole_number("batch_size", self.batch_size, 0)):
            batch_size, features = data.x.shape
            sizes = (batch_size, data.num_edges, features, self.hid_dim)
            workload = Workload(*sizes, self.num_neigh, self._cells)
            workload.check_whole(self.device, free_bytes(torch.device(self.device)))
        if self.kwargs.get("cached") and batch_size < data.num_nodes:
            raise ArgumentError(
                "with cached=True, a layer would use the first batch's edges for all; leave it out"
            )
        return NeighborLoader(
            data,
            self.num_neigh,
            batch_size=batch_size,
            node_columns=["x"],
            edge_columns=[],
            edge_ids=False,
            seed_edges=self._needs_seed_edges,
            format="pyg",
            device=self.device,
            **self._loader_options,
        )

    def _logged_label(self, label: Any, nodes: int) -> Tensor | None:
        """A lazy column is fetched only if the log will use it."""
        if label is not None and len(label) != nodes:
            raise ArgumentError(f"label needs a row for each of {nodes} nodes, not {len(label)}")
        if label is None or self.verbose < 2:
            return None
        return torch.tensor(to_numpy(label[:])).squeeze(-1)

    def _run_pass(
        self, loader: NeighborLoader, label: Tensor | None, optimizer: Any = None, epoch: int = 0
    ) -> Tensor:
        """Returns each node's score, and trains if there is an optimizer."""
        started, scores = time.time(), torch.zeros(loader.data.num_nodes)
        total = self.epoch_loss_in = 0.0
        for batch in _in_step_with_pyg(loader):
            seeds = batch.n_id[: batch.batch_size].cpu()
            batch.x = batch.x.to(scores.dtype)
            with torch.set_grad_enabled(optimizer is not None):
                loss, of_seeds = self.forward_model(batch)
            if not (loss.isfinite() and of_seeds.isfinite().all()):
                raise _not_finite(batch)
            scores[seeds] = of_seeds
            total += loss.item() * len(seeds)
            if self.save_emb:
                self.emb[seeds] = self.model.emb[: len(seeds)].detach().cpu()
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        mean = total / len(scores)
        losses = (self.epoch_loss_in / len(scores), mean) if self.gan else mean
        seconds = time.time() - started
        logger(epoch, losses, scores, label, seconds, self.verbose, train=optimizer is not None)
        return scores

    def _adam(self, part: torch.nn.Module) -> torch.optim.Adam:
        return torch.optim.Adam(part.parameters(), self.lr, weight_decay=self.weight_decay)

    def fit(self, data: Any, label: Any = None) -> Self:
        """As in PyGOD, with `data` from `hopfeed.connect` or `hopfeed.serve`."""
        loader = self._loader(data)
        label = self._logged_label(label, loader.data.num_nodes)
        before = self.__dict__.copy()
        try:
            self._train(loader, label)
        except ArgumentError:
            # Some bad input shows only in a batch.
            self.__dict__ = before
            raise
        return self

    def _train(self, loader: NeighborLoader, label: Tensor | None) -> None:
        # If this is cut short, an earlier fit's threshold must not judge the new model's scores.
        for name in ("threshold_", "label_"):
            self.__dict__.pop(name, None)
        self.num_nodes, self.in_dim = loader.data.x.shape
        self.batch_size = self.batch_size or self.num_nodes
        model = self.init_model(**self.kwargs).train()
        self.model = torch.compile(model) if self.compile_model else model
        optimizer = self._adam(model.outer if self.gan else model)
        if self.gan:
            self.opt_in = self._adam(model.inner)
        self.decision_score_ = torch.zeros(self.num_nodes)
        for epoch in range(self.epoch):
            self.decision_score_ = self._run_pass(loader, label, optimizer, epoch)
        self._process_decision_score()

    def decision_function(self, data: Any, label: Any = None) -> Tensor:
        """As in PyGOD. The graph may be another than the one that was fitted."""
        if self.model is None:
            raise ArgumentError("the detector has no model yet; call fit first")
        loader = self._loader(data)
        nodes, features = loader.data.x.shape
        if self.in_dim not in (None, features):
            raise ArgumentError(
                f"the detector was fitted on {self.in_dim} features, and x has {features}"
            )
        label = self._logged_label(label, nodes)
        if self.save_emb:
            self.emb = torch.zeros(nodes, self.hid_dim)
        self.model.eval()
        return self._run_pass(loader, label)

    def predict(
        self,
        data: Any = None,
        label: Any = None,
        return_pred: bool = True,
        return_score: bool = False,
        return_prob: bool = False,
        prob_method: str = "linear",
        return_conf: bool = False,
        return_emb: bool = False,
    ) -> Any:
        """As in PyGOD. Without `data`, it answers from the scores of the last epoch."""
        if not hasattr(self, "threshold_"):
            raise ArgumentError(
                "the detector has no threshold, since no fit has ended; call fit first"
            )
        if data is None:
            label = self._logged_label(label, len(self.decision_score_))
            if return_emb and not self.save_emb:
                raise ArgumentError("fit kept no embeddings; pass data, or fit with save_emb=True")
        wanted = (return_pred, return_score, return_prob, prob_method, return_conf, return_emb)
        return super().predict(data, label, *wanted)

    def _predict_conf(self, score: Tensor) -> Tensor:
        """Ranks scores by binary search, where PyGOD compares every pair."""
        fitted = self.decision_score_.sort().values
        count = len(fitted)
        ranks = torch.searchsorted(fitted, score, right=True).numpy()
        inliers = count - int(count * self.contamination)
        stays_inlier = torch.from_numpy(binom.cdf(inliers, count, (ranks + 1) / (count + 2)))
        return torch.where(score > self.threshold_, 1 - stays_inlier, stays_inlier).float()
