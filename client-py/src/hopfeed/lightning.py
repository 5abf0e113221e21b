"""Lightning data modules with the arguments of PyG's, whose batches come from a server."""

import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ._base.errors import ArgumentError
from ._loaders.link_loader import LinkNeighborLoader
from ._loaders.node_loader import NeighborLoader
from ._view.data import RemoteData, checked_view

__all__ = ["LightningLinkData", "LightningNodeData", "TrainerLoader"]


def _lightning_package() -> str:
    """The two packages refuse each other's objects, so the one that the script uses comes first."""
    names = ("lightning", "pytorch_lightning")
    usable = [name for name in names if name in sys.modules] or list(filter(find_spec, names))
    if not usable:
        raise ModuleNotFoundError(
            "hopfeed.lightning needs lightning or pytorch_lightning; install one with pip"
        )
    return usable[0]


_PACKAGE = _lightning_package()
if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule
else:
    LightningDataModule = import_module(_PACKAGE).LightningDataModule

# These choose the seeds of an epoch, and evaluation takes each seed once.
_TRAINING_ONLY = frozenset(
    {"batch_sampler", "drop_last", "input_weight", "num_samples", "pad", "sampler"}
) | {"shuffle", "cluster_mix"}


class TrainerLoader:
    """Makes any hopfeed loader follow the epochs and checkpoints of `trainer`.

    Lightning makes iterators that it never reads, and restores the epoch only after it has made
    the one that it does read. So nothing starts here before the first batch is asked for. With no
    trainer, every pass is epoch 0, which suits evaluation: scores can be compared.
    """

    def __init__(self, loader: Any, trainer: Any) -> None:
        self.loader, self._trainer = loader, trainer
        self._restored: dict[str, Any] | None = None

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # The epoch that Lightning tells samplers can be one ahead after a resume.
        epoch = self._trainer.current_epoch if self._trainer else 0
        # A new epoch needs no state, so there the batch size or the ranks may have changed.
        if self._restored and self._restored["epoch"] == epoch:
            self.loader.load_state_dict(self._restored)
        self._restored = None
        self.loader.set_epoch(epoch)
        yield from self.loader

    def state_dict(self) -> dict[str, Any]:
        return self._restored or dict(self.loader.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state


class _DataModule(LightningDataModule):
    """`inputs` has, for each split, the loader's arguments that name its seeds; the seeds first."""

    def __init__(
        self,
        loader_class: Callable[..., Any],
        data: Any,
        inputs: dict[str, dict[str, Any]],
        kwargs: dict[str, Any],
        eval_loader_kwargs: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        self.data, self._loader_class, self._inputs = data, loader_class, inputs
        self._seed: int | None = None
        self._is_restored = False
        overrides = eval_loader_kwargs or {}
        if given := {"rank", "world_size"} & {*kwargs, *overrides}:
            raise ArgumentError(f"the trainer sets {' and '.join(sorted(given))}; leave that out")
        if given := {*inputs["train"]} & {*kwargs, *overrides}:
            raise ArgumentError(f"{min(given)} differs by split; use input_train_* and its kin")
        shared = {name: value for name, value in kwargs.items() if name not in _TRAINING_ONLY}
        self.eval_loader_kwargs = shared | {"pad": False} | overrides
        has_order = any(
            kwargs.get(name) is not None for name in ("sampler", "batch_sampler", "input_weight")
        )
        self.loader_kwargs = {"shuffle": not has_order} | kwargs
        if kwargs.get("batch_sampler") is not None:
            # As in PyG, batch_size is then that of evaluation.
            self.loader_kwargs.pop("batch_size", None)

        for split, arguments in inputs.items():
            if next(iter(arguments.values())) is not None:
                # A fault in the test split should not wait for the end of training.
                self._loader(split)
            elif split in ("val", "test"):
                # This is how Lightning is told that there is no such split.
                setattr(self, f"{split}_dataloader", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer" and value is not None:
            packages = {each.__module__.partition(".")[0] for each in type(value).__mro__}
            if other := packages & {"lightning", "pytorch_lightning"} - {_PACKAGE}:
                raise ArgumentError(
                    f"the trainer is from {min(other)} and this data module from {_PACKAGE}; "
                    f"import {min(other)}, and not {_PACKAGE}, before hopfeed.lightning"
                )
            # Another trainer is another run. A state that was loaded for the first one stays.
            if value is not self.trainer and (self.trainer or not self._is_restored):
                self._seed, self._is_restored = None, False
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.loader_kwargs.items())
        return f"{type(self).__name__}(data={self.data!r}{options})"

    # Lightning's own makes every loader, and takes only torch's.
    __str__ = __repr__

    def _loader(self, split: str) -> Any:
        options = self.loader_kwargs if split == "train" else self.eval_loader_kwargs
        options = {"rank": 0, "world_size": 1} | options | self._inputs[split]
        if trainer := self.trainer:
            options |= {"rank": trainer.global_rank, "world_size": trainer.world_size}
            if trainer.strategy.root_device.type == "cuda":
                options.setdefault("device", trainer.strategy.root_device)
        if options.get("seed") is None and self._seed is not None:
            options |= {"seed": self._seed, "generator": None}
        return self._loader_class(self.data, **options)

    def _seeded_loader(self, split: str) -> Any:
        """Loaders without a seed of their own share one, which checkpoints keep."""
        # From `seed_everything`. Unlike a draw from torch's generator, all ranks agree on it.
        text = os.environ.get("PL_GLOBAL_SEED")
        if text and not self._is_restored and self.loader_kwargs.get("generator") is None:
            self._seed = int(text)
        loader = self._loader(split)
        if self._seed is None:
            self._seed = loader._seeding.fix()
        return loader

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves the loader's state too, but does not restore it between epochs."""
        return {"seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed = state_dict["seed"]
        self._is_restored = self._seed is not None

    def train_dataloader(self) -> TrainerLoader:
        return TrainerLoader(self._seeded_loader("train"), self.trainer)

    def val_dataloader(self) -> TrainerLoader:
        return TrainerLoader(self._seeded_loader("val"), None)

    def test_dataloader(self) -> TrainerLoader:
        return TrainerLoader(self._seeded_loader("test"), None)

    def predict_dataloader(self) -> TrainerLoader:
        return TrainerLoader(self._seeded_loader("pred"), None)


def _check_sampling(loader: str, sampler_name: str, sampler: Any) -> None:
    if loader not in ("neighbor", "link_neighbor"):
        raise ArgumentError(
            f"loader={loader!r} cannot be honoured, since batches are sampled on the server; leave "
            "it out, and for whole neighbourhoods pass num_neighbors=[-1, -1]"
        )
    if sampler is not None:
        raise ArgumentError(
            f"{sampler_name} cannot run on the server; pass num_neighbors and the sampler's other "
            "arguments to the data module"
        )


def _split_nodes(data: RemoteData, *splits: str) -> Any:
    """The nodes of the first of these splits that the view has, under any of PyG's names."""
    for name in (f"{split}_{kind}" for split in splits for kind in ("mask", "idx", "index")):
        holders = zip(data.node_types, data.node_stores, strict=True)
        found = {node_type: store[name] for node_type, store in holders if name in store}
        if len(found) > 1:
            raise ArgumentError(
                f"{list(found)} all have {name}; choose with "
                f"input_{splits[0]}_nodes=(TYPE, data[TYPE].{name})"
            )
        if found:
            return found.popitem()
    return None


class LightningNodeData(_DataModule):
    """PyG's `LightningNodeData` over `hopfeed.NeighborLoader`, which takes `kwargs`.

    A split that is not given is the view's ``train_mask``, ``val_mask`` (or ``valid_mask``),
    ``test_mask`` or ``pred_mask``, or the same with ``_idx`` or ``_index``. `eval_loader_kwargs`
    replace `kwargs` outside training. The trainer sets the rank, the epoch and the device.
    """

    def __init__(
        self,
        data: Any,
        input_train_nodes: Any = None,
        input_train_time: Any = None,
        input_val_nodes: Any = None,
        input_val_time: Any = None,
        input_test_nodes: Any = None,
        input_test_time: Any = None,
        input_pred_nodes: Any = None,
        input_pred_time: Any = None,
        loader: str = "neighbor",
        node_sampler: None = None,
        eval_loader_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _check_sampling(loader, "node_sampler", node_sampler)
        data = checked_view(data)

        def seeds(nodes: Any, time: Any, *splits: str) -> dict[str, Any]:
            nodes = _split_nodes(data, *splits) if nodes is None else nodes
            return {"input_nodes": nodes, "input_time": time}

        inputs = {
            "train": seeds(input_train_nodes, input_train_time, "train"),
            "val": seeds(input_val_nodes, input_val_time, "val", "valid"),
            "test": seeds(input_test_nodes, input_test_time, "test"),
            "pred": seeds(input_pred_nodes, input_pred_time, "pred"),
        }
        super().__init__(NeighborLoader, data, inputs, kwargs, eval_loader_kwargs)


class LightningLinkData(_DataModule):
    """PyG's `LightningLinkData` over `hopfeed.LinkNeighborLoader`, which takes `kwargs`.

    `eval_loader_kwargs` replace `kwargs` outside training. The trainer sets the rank, the epoch
    and the device.
    """

    def __init__(
        self,
        data: Any,
        input_train_edges: Any = None,
        input_train_labels: Any = None,
        input_train_time: Any = None,
        input_val_edges: Any = None,
        input_val_labels: Any = None,
        input_val_time: Any = None,
        input_test_edges: Any = None,
        input_test_labels: Any = None,
        input_test_time: Any = None,
        input_pred_edges: Any = None,
        input_pred_labels: Any = None,
        input_pred_time: Any = None,
        loader: str = "neighbor",
        link_sampler: None = None,
        eval_loader_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _check_sampling(loader, "link_sampler", link_sampler)

        def seeds(edges: Any, labels: Any, time: Any) -> dict[str, Any]:
            return {"edge_label_index": edges, "edge_label": labels, "edge_label_time": time}

        inputs = {
            "train": seeds(input_train_edges, input_train_labels, input_train_time),
            "val": seeds(input_val_edges, input_val_labels, input_val_time),
            "test": seeds(input_test_edges, input_test_labels, input_test_time),
            "pred": seeds(input_pred_edges, input_pred_labels, input_pred_time),
        }
        super().__init__(LinkNeighborLoader, checked_view(data), inputs, kwargs, eval_loader_kwargs)
