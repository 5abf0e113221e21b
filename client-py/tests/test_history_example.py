"""`train_vrgcn.py`: it learns, and it resumes from its checkpoint."""

import itertools
import runpy
import sys

import hopfeed
import pytest
import torch
from fault_support import connect
from history_support import close, private
from sampling_support import once
from support import ROOT

EXAMPLE = ROOT / "client-py/examples/train_vrgcn.py"

pytestmark = once


def test_it_learns_the_demo_graph(monkeypatch, capsys):
    flags = ["--epochs=3", "--batch-size=512", "--hidden=16", "--device=cpu"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *flags])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert float(capsys.readouterr().out.rpartition("test accuracy:")[2]) > 0.7


@pytest.mark.parametrize("is_restarted", [True, False])
def test_it_resumes_with_the_losses_of_an_unbroken_run(
    store, start, tmp_path, capsys, is_restarted
):
    """At the server that has restarted, or else at the other replica."""
    script = runpy.run_path(str(EXAMPLE))
    servers = {each.uri: each for each in (start(store) for _ in range(1 if is_restarted else 2))}
    data = connect(*servers.values(), format="torch", timeout=60 if is_restarted else 1)
    data.test_mask = data.val_mask

    def losses(epochs, *flags):
        flags = [f"--epochs={epochs}", "--staleness=0", "--device=cpu", *flags]
        script["run"](data, script["arguments"]().parse_args(flags))
        return [line for line in capsys.readouterr().out.splitlines() if "epoch" in line]

    expected, checkpoint = losses(4), f"--checkpoint={tmp_path / 'run.pt'}"
    assert losses(1, checkpoint) == expected[:1]

    write, steps = hopfeed.History.write, itertools.count()

    def write_with_a_fault(history, *rows):
        if next(steps) == 5:
            home = servers[history._table.connection.uri]
            home.kill()
            if is_restarted:
                start(store, port=home.port)
        write(history, *rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hopfeed.History, "write", write_with_a_fault)
        lost = "the history was lost; going on after epoch 2"
        assert losses(4, checkpoint) == [expected[1], lost, *expected[2:]]


def test_with_fixed_weights_one_neighbour_gives_the_output_of_all(data):
    """Each pass over the nodes makes the history of one more layer current."""
    script = runpy.run_path(str(EXAMPLE))
    flags = ["--fanout", "1", "1", "1", "--learning-rate=0", "--dropout=0", "--device=cpu"]
    data.train_mask = torch.ones(data.num_nodes, dtype=torch.bool)
    tables = [private(data, 64, name, job="fixed") for name in ("first", "second")]
    training = script["Training"](data, tables, script["arguments"]().parse_args(flags))

    def output(fanout, **options):
        loader = hopfeed.BlockLoader(data, [fanout] * 3, batch_size=data.num_nodes, **options)
        return training.model(next(iter(loader))[2])[-1].detach()

    whole = output(-1)
    assert (output(1, history=["x", *tables]) - whole).abs().max() > 0.01
    for _ in tables:
        training.epoch()
    close(output(1, history=["x", *tables]), whole.numpy())


def test_one_neighbour_learns_cora(cora):
    """Seeds differ by over a point, so the comparison with whole neighbourhoods is a benchmark."""
    script = runpy.run_path(str(EXAMPLE))
    with hopfeed.serve(cora, format="torch") as data:
        args = script["arguments"]().parse_args(["--staleness=0", "--device=cpu"])
        assert script["run"](data, args) > 0.75
