"""The example, end to end."""

import runpy
import subprocess
import sys

import hopfeed
import numpy as np
import pytest
from support import ROOT, Server, needs_pyg, needs_pyg_lib

pytestmark = needs_pyg
EXAMPLE = ROOT / "client-py/examples/train_sage.py"


def example(*arguments):
    return subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)


def mean_accuracy(data, loader_class, seeds):
    script = runpy.run_path(str(EXAMPLE))
    runs = [script["arguments"]().parse_args([f"--seed={seed}", "--device=cpu"]) for seed in seeds]
    accuracies = [script["run"](data, loader_class, args)[0] for args in runs]
    print(loader_class.__module__, np.mean(accuracies), accuracies)
    return np.mean(accuracies)


def test_the_example_learns_the_demo_graph_from_a_uri_or_its_own_server():
    with Server("--demo") as server:
        runs = [example(*source, "--epochs=1", "--device=cpu") for source in ([], [server.uri])]
    own, remote = (float(run.stdout.split("test accuracy:")[1]) for run in runs)
    # A node's own features alone give about 0.4.
    assert own == remote > 0.9
    assert "100%" in runs[0].stderr


def test_the_example_reports_a_missing_store_plainly(tmp_path):
    done = example(tmp_path / "absent")
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "hopfeed build" in done.stderr


def test_graphsage_learns_cora(cora):
    with hopfeed.serve(cora) as data:
        assert (data.num_nodes, data.num_edges) == (2708, 10556)
        assert (data.num_features, data.num_classes, data.train_mask.sum()) == (1433, 7, 140)
        assert mean_accuracy(data, hopfeed.NeighborLoader, range(3)) == pytest.approx(
            0.79, abs=0.025
        )


@needs_pyg_lib
def test_accuracy_on_cora_equals_that_of_pygs_loader(cora):
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader

    with hopfeed.serve(cora) as data:
        ours = mean_accuracy(data, hopfeed.NeighborLoader, range(8))
        source = Data(**{name: column[:] for name, column in data}, num_classes=7)
    assert ours == pytest.approx(mean_accuracy(source, NeighborLoader, range(8)), abs=0.02)
