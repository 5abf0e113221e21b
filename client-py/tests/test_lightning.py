"""The data modules, under a real `Trainer`."""

import os
from unittest import mock

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import SOURCE, build
from support import contents

pl = pytest.importorskip("pytorch_lightning", reason="Lightning is not installed")
from hopfeed.lightning import LightningLinkData, LightningNodeData, TrainerLoader  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
OPTIONS = {"num_neighbors": [3, 2], "batch_size": 64, "seed": 5}


class Recorder(pl.LightningModule):
    """Keeps the batches of each stage, in a list for each pass."""

    def __init__(self, folder=None):
        super().__init__()
        self.weight, self.folder = torch.nn.Parameter(torch.ones(())), folder
        self.seen = {"train": {}, "val": {}, "test": {}}

    def record(self, stage, batch):
        self.seen[stage].setdefault(self.current_epoch, []).append(batch)
        return self.weight**2

    def training_step(self, batch):
        return self.record("train", batch)

    def validation_step(self, batch):
        self.record("val", batch)

    def test_step(self, batch):
        self.record("test", batch)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self):
        if self.folder:
            torch.save(self.seen, self.folder / f"{self.global_rank}.pt")

    def trained_on(self):
        return contents(batch for epoch in self.seen["train"].values() for batch in epoch)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning leaves its seed and its ranks in the environment."""
    with mock.patch.dict(os.environ):
        yield


def trainer(**options):
    off = ("logger", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps")
    checkpoints = {"enable_checkpointing": "callbacks" in options}
    return pl.Trainer(**{"accelerator": "cpu"} | dict.fromkeys(off, False) | checkpoints | options)


def fit(module, checkpoint=None, **options):
    model = Recorder()
    trainer(**{"max_epochs": 3} | options).fit(model, module, ckpt_path=checkpoint)
    return model


def seeds(batches):
    return sorted(seed for batch in batches for seed in batch.input_id[~batch.padding].tolist())


def rows(mask):
    return np.flatnonzero(mask).tolist()


def saver(folder, **when):
    return [pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)]


@pytest.mark.parametrize("reload", [0, 1])
def test_the_trainers_epochs_are_the_loaders(data, graph, reload):
    module = LightningNodeData(data, **OPTIONS)
    model = fit(module, reload_dataloaders_every_n_epochs=reload)
    loader = hopfeed.NeighborLoader(data, input_nodes=data.train_mask, shuffle=True, **OPTIONS)
    assert model.trained_on() == contents([*loader, *loader, *loader])
    first, *later = model.seen["val"].values()
    assert seeds(first) == rows(graph["val_mask"])
    assert list(map(contents, later)) == [contents(first)] * 2
    assert module.test_dataloader is None


def test_any_loader_can_follow_a_trainer(data):
    given, plain = (hopfeed.NeighborLoader(data, shuffle=True, **OPTIONS) for _ in range(2))
    model, own = Recorder(), trainer(max_epochs=2, limit_val_batches=0)
    own.fit(model, TrainerLoader(given, own))
    assert model.trained_on() == contents([*plain, *plain])


@pytest.mark.parametrize("until", [{}, {"max_epochs": -1, "max_steps": 9}], ids=str)
@pytest.mark.parametrize("when", [{}, {"every_n_train_steps": 1}], ids=str)
def test_every_checkpoint_resumes_with_the_same_batches(data, tmp_path, when, until):
    def module():
        return LightningNodeData(data, torch.arange(150), **OPTIONS | {"seed": None})

    whole = fit(module(), callbacks=saver(tmp_path, **when), **until)
    for step in range(1, 9) if when else (3, 6):
        resumed = fit(module(), tmp_path / f"step={step}.ckpt", **until)
        assert resumed.trained_on() == whole.trained_on()[step:], step
        assert contents(resumed.seen["val"][2]) == contents(whole.seen["val"][2])


def test_settings_may_change_only_between_epochs(data, graph, tmp_path):
    fit(LightningNodeData(data, **OPTIONS), callbacks=saver(tmp_path, every_n_train_steps=1))
    changed = LightningNodeData(data, **OPTIONS | {"batch_size": 50})
    with pytest.raises(hopfeed.ArgumentError, match="batch_size"):
        fit(changed, tmp_path / "step=1.ckpt")
    fit(LightningNodeData(data, **OPTIONS), max_epochs=1, callbacks=saver(tmp_path / "epochs"))
    epochs = fit(changed, next((tmp_path / "epochs").iterdir())).seen["train"]
    assert {epoch: seeds(batches) for epoch, batches in epochs.items()} == dict.fromkeys(
        [1, 2], rows(graph["train_mask"])
    )


def test_another_seed_is_refused_within_an_epoch_and_a_generator_gives_way(data, tmp_path):
    def module(seed):
        drawn = {"seed": None, "generator": torch.Generator().manual_seed(seed)}
        return LightningNodeData(data, **OPTIONS | drawn)

    whole = fit(module(1), max_epochs=1, callbacks=saver(tmp_path, every_n_train_steps=1))
    resumed = fit(module(2), tmp_path / "step=1.ckpt", max_epochs=1)
    assert resumed.trained_on() == whole.trained_on()[1:] != []
    with pytest.raises(hopfeed.ArgumentError, match="saved with seed="):
        fit(LightningNodeData(data, **OPTIONS), tmp_path / "step=1.ckpt")


@pytest.mark.parametrize("kind", [LightningNodeData, LightningLinkData])
def test_a_module_can_be_printed(data, kind):
    assert str(kind(data, **OPTIONS)).startswith(f"{kind.__name__}(data={data}, shuffle=True, num")


def test_seed_everything_chooses_the_shuffle(data):
    pl.seed_everything(5)
    unseeded, seeded = (LightningNodeData(data, **OPTIONS | {"seed": s}) for s in (None, 5))
    assert contents(unseeded.train_dataloader()) == contents(seeded.train_dataloader())


@pytest.mark.parametrize("seed_with", [pl.seed_everything, torch.manual_seed])
def test_a_modules_runs_do_not_depend_on_each_other(data, seed_with):
    def run(module, seed):
        seed_with(seed)
        return fit(module, max_epochs=1).trained_on()

    shared, fresh = (LightningNodeData(data, **OPTIONS | {"seed": None}) for _ in range(2))
    assert run(shared, 1) != run(shared, 2) == run(fresh, 2)


@pytest.mark.parametrize(
    "order",
    [
        {"drop_last": True},
        {"sampler": [0, 0, 1]},
        {"batch_sampler": [[0], [0, 1]]},
        {"input_weight": torch.ones(500), "num_samples": 9},
    ],
    ids=lambda order: next(iter(order)),
)
def test_evaluation_takes_each_seed_once_with_its_own_arguments(data, graph, order):
    data.test_idx = torch.arange(100, 0, -1)
    overrides = {"num_neighbors": [-1], "batch_size": 30}
    module = LightningNodeData(data, eval_loader_kwargs=overrides, **OPTIONS, **order)
    assert len(next(iter(module.train_dataloader())).num_sampled_edges) == 2
    model = Recorder()
    trainer().test(model, module)
    [batches] = model.seen["test"].values()
    assert [len(batch.num_sampled_edges) for batch in batches] == [1] * 4
    assert torch.equal(torch.cat([b.n_id[: b.batch_size] for b in batches]), data.test_idx)
    assert seeds(trainer().predict(model, module)) == list(range(500))


def test_splits_are_found_among_the_node_types(tmp_path):
    with hopfeed.serve(build(SOURCE, tmp_path / "papers")) as data:
        with pytest.raises(hopfeed.ArgumentError, match="input_train_nodes"):
            LightningNodeData(data, **OPTIONS)
        del data["paper"].train_mask
        data["paper"].valid_mask, data["paper"].val_mask = data["paper"].val_mask, None
        seen = fit(LightningNodeData(data, **OPTIONS), max_epochs=1).seen
    assert seeds(b["author"] for b in seen["train"][0]) == rows(SOURCE["author"]["train_mask"])
    assert seeds(b["paper"] for b in seen["val"][0]) == rows(SOURCE["paper"]["val_mask"])


def test_links_come_with_their_labels(data, graph):
    links, labels = torch.from_numpy(graph["edge_index"]), torch.arange(4000.0)
    given = [links[:, :150], labels[:150], None, links[:, 150:200], labels[150:200]]
    seen = fit(LightningLinkData(data, *given, exclude="self", **OPTIONS), max_epochs=2).seen
    for stage, wanted in [("train", range(150)), ("val", range(150, 200))]:
        for batches in seen[stage].values():
            assert sorted(torch.cat([b.edge_label for b in batches]).tolist()) == list(wanted)
            for batch in batches:
                ids = batch.edge_label.long()
                assert torch.equal(batch.n_id[batch.edge_label_index], links[:, ids])
                assert not torch.isin(ids, batch.e_id).any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loader": "full"}, "loader='full'"),
        ({"node_sampler": object()}, "node_sampler"),
        ({"world_size": 2}, "the trainer sets world_size"),
        ({"input_nodes": [0]}, "differs by split"),
        ({"eval_loader_kwargs": {"batch_sise": 1}}, "batch_sise"),
        ({"input_test_nodes": [500]}, "input_nodes"),
    ],
)
def test_bad_arguments_fail_when_the_module_is_made(data, options, cause):
    with pytest.raises(hopfeed.Error, match=cause):
        LightningNodeData(data, **OPTIONS, **options)


def test_a_trainer_of_the_other_package_is_named(data):
    other = type("Trainer", (), {"__module__": "lightning.pytorch.trainer.trainer"})
    with pytest.raises(hopfeed.ArgumentError, match="import lightning, and not pytorch_lightning"):
        LightningNodeData(data, **OPTIONS).trainer = other()


def test_two_processes_share_out_the_seeds(data, graph, tmp_path):
    data.val_mask = torch.arange(500) < 33
    module = LightningNodeData(data, num_neighbors=[2], batch_size=16)
    trainer(strategy="ddp_spawn", devices=2, max_epochs=2).fit(Recorder(tmp_path), module)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    for stage, mask in [("train", graph["train_mask"]), ("val", data.val_mask)]:
        for epoch in range(2):
            assert len(first[stage][epoch]) == len(second[stage][epoch])
            assert seeds(first[stage][epoch] + second[stage][epoch]) == rows(mask)
            assert not any(b.padding.any() for b in first[stage][epoch] + second[stage][epoch])
    assert seeds(first["train"][0]) != seeds(first["train"][1])
