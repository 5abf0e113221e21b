"""`train_vrgcn.py`: it learns, and it resumes from its checkpoint."""

import itertools
import runpy
import sys

import hopfeed
import numpy as np
import pytest
from fault_support import connect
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


def test_one_neighbour_learns_cora_as_well_as_all_do(cora):
    script = runpy.run_path(str(EXAMPLE))

    def accuracy(*flags):
        runs = ([*flags, f"--seed={seed}", "--epochs=12", "--device=cpu"] for seed in range(3))
        return np.mean([script["run"](data, script["arguments"]().parse_args(a)) for a in runs])

    with hopfeed.serve(cora, format="torch") as data:
        whole, ours = accuracy("--plain", "--fanout", "-1", "-1"), accuracy("--staleness=0")
    assert whole > 0.77
    assert ours > whole - 0.01
