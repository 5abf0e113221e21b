"""The one GraphSAGE script behind the figures for accuracy, epochs and the GPU.

As a program, `training.py JSON` trains on PyG's loader or on ours, in a process of its own. It
reads a number of steps as a line of JSON, or null for the accuracy, and answers likewise.
"""

import json
import sys
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import hopfeed
import numpy as np
import torch
from contestant import endless, load
from hopfeed.nn import GraphSAGE
from processes import FANOUT
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler import NeighborSampler

TEST_NODES = 8192


@dataclass(frozen=True)
class Recipe:
    """Without dropout, so that two runs with one seed differ only by what the loader delivers."""

    fanout: list[int] = field(default_factory=FANOUT.copy)
    batch_size: int = 1024
    hidden: int = 256
    learning_rate: float = 0.01


def shaped_split(graph: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The training nodes of one of `make_graph.py`'s graphs, and some others to test on."""
    train, labels = (np.load(graph / f"{name}.npy") for name in ("train", "y"))
    others = np.setdiff1d(np.arange(len(labels)), train)
    test = np.random.default_rng(0).choice(others, TEST_NODES, replace=False)
    return torch.from_numpy(train), torch.from_numpy(test)


class Timeline:
    """Marks moments in the device's own order of work, without waiting for it."""

    def __init__(self, device: str) -> None:
        self._is_cuda = torch.device(device).type == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._is_cuda:
            cuda: Any = torch.cuda
            self._marks.append(cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        """The seconds from each mark to the next."""
        pairs = zip(self._marks, self._marks[1:], strict=False)
        if not self._is_cuda:
            return [end - start for start, end in pairs]
        self._marks[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]


class Training:
    def __init__(
        self,
        data: Any,
        split: tuple[Any, Any],
        recipe: Recipe,
        options: dict[str, Any],
        seed: int = 0,
        device: str = "cpu",
        order: dict[str, Any] | None = None,
    ) -> None:
        """`order` has the arguments that order the training seeds. By default they are shuffled."""
        torch.manual_seed(seed)
        if isinstance(data, hopfeed.RemoteData):
            loader_class: Any = hopfeed.NeighborLoader
            options = options | {"seed": seed, "device": device, "node_columns": ["x", "y"]}
            classes = data.num_classes
        else:
            loader_class = NeighborLoader
            options = options | {"neighbor_sampler": NeighborSampler(data, recipe.fanout)}
            classes = int(data.y.max()) + 1
        options |= {"num_neighbors": recipe.fanout, "batch_size": recipe.batch_size}
        sizes = (data.num_features, recipe.hidden, len(recipe.fanout), classes)
        self._model, self._device = GraphSAGE(*sizes).to(device), device
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=recipe.learning_rate)
        loader = loader_class(data, input_nodes=split[0], **(order or {"shuffle": True}), **options)
        self._test_loader = partial(loader_class, data, input_nodes=split[1], **options)
        self._batches = endless(loader)
        self.loader, self.steps_per_epoch = loader, len(loader)

    def hold(self, batches: int) -> None:
        """From now on it goes round these batches, so that a step has no loader to wait for."""
        self._batches = cycle(list(islice(self._batches, batches)))

    def _seed_outputs(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self._model(
            batch.x,
            batch.edge_index,
            x_agg=getattr(batch, "x_agg", None),
            num_sampled_nodes_per_hop=batch.num_sampled_nodes,
            num_sampled_edges_per_hop=batch.num_sampled_edges,
        )
        return logits[: batch.batch_size], batch.y[: batch.batch_size].view(-1).long()

    def train(self, steps: int) -> dict[str, float]:
        """Goes on where the last call stopped. The time between steps counts as waiting."""
        self._model.train()
        timeline = Timeline(self._device)
        timeline.mark()
        for _ in range(steps):
            batch = next(self._batches)
            timeline.mark()
            self._optimizer.zero_grad()
            torch.autograd.backward(cross_entropy(*self._seed_outputs(batch)))
            self._optimizer.step()
            timeline.mark()
        intervals = timeline.intervals()
        return {"seconds": sum(intervals), "waiting": sum(intervals[::2]) / sum(intervals)}

    def accuracy(self) -> float:
        self._model.eval()
        correct = total = 0
        with torch.no_grad():
            for batch in self._test_loader():
                logits, labels = self._seed_outputs(batch)
                correct += int((logits.argmax(dim=-1) == labels).sum())
                total += len(labels)
        return correct / total


def main() -> None:
    warnings.simplefilter("ignore")
    task = json.loads(sys.argv[1])
    torch.set_num_threads(task["threads"])
    if "uri" in task:
        data = hopfeed.connect(task["uri"], format="pyg")
    else:
        edge_index, x, y, _ = load(task["graph"])
        data = Data(x=x, y=y, edge_index=edge_index)
    recipe = Recipe(hidden=task["hidden"])
    training = Training(data, shaped_split(Path(task["graph"])), recipe, task["options"])
    print(json.dumps({"steps_per_epoch": training.steps_per_epoch}), flush=True)
    for steps in map(json.loads, sys.stdin):
        answer = training.train(steps) if steps else {"accuracy": training.accuracy()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
