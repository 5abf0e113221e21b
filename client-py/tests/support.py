"""Graphs and server processes for the tests."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import hopfeed
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
BINARY = os.environ.setdefault("HOPFEED_BIN", str(ROOT / "target/debug/hopfeed"))

# With "open", the shared fixtures and `with_engine` have the engine in the tests' own process.
BACKEND = os.environ.get("HOPFEED_TEST_BACKEND") or "serve"
with_engine = {"serve": hopfeed.serve, "open": hopfeed.open}[BACKEND]

needs_pyg = pytest.mark.skipif(not find_spec("torch_geometric"), reason="PyG is not installed")
needs_pyg_lib = pytest.mark.skipif(
    not find_spec("pyg_lib"), reason="PyG's own loader needs pyg-lib: run `make test-peers`"
)


def random_graph(nodes=500, edges=4000, width=6, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "edge_index": rng.integers(0, nodes, (2, edges)),
        "x": rng.standard_normal((nodes, width), np.float32),
        "y": rng.integers(0, 5, nodes),
        "edge_attr": rng.standard_normal((edges, 2)),
        "train_mask": (train := rng.random(nodes) < 0.4),
        "val_mask": (rng.random(nodes) < 0.17) & ~train,
    }


def build_types(source, path):
    """By type, its arrays and its other keys of a spec. That needs no PyG."""
    path.parent.mkdir(exist_ok=True)
    lines = []
    for index, (key, values) in enumerate(source.items()):
        if isinstance(key, str):
            lines.append(f"[nodes.{key}]")
        else:
            lines += [f'[edges."{"/".join(key)}"]', 'layout = "columns"']
        for name, value in values.items():
            if isinstance(value, np.ndarray | list):
                np.save(path.parent / f"{index}{name}.npy", value)
                setting = "file" if name == "edge_index" else f"columns.{name}"
                lines.append(f'{setting} = "{index}{name}.npy"')
            else:
                lines.append(f"{name} = {json.dumps(value)}")
    (path.parent / "graph.toml").write_text("\n".join(lines))
    hopfeed.build(path.parent / "graph.toml", path, partitions=2)
    return path


def check_batch(graph, batch):
    """Every row and edge of the batch is the graph's own."""
    n_id, e_id = np.asarray(batch.n_id), np.asarray(batch.e_id)
    assert np.array_equal(n_id[np.asarray(batch.edge_index)], graph["edge_index"][:, e_id])
    assert np.array_equal(batch.edge_attr, graph["edge_attr"][e_id])
    assert np.array_equal(batch.x, graph["x"][n_id])
    assert np.array_equal(batch.y, graph["y"][n_id])
    assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (len(n_id), len(e_id))


def contents(batches, names=("n_id", "e_id", "edge_index", "x", "input_id")):
    return [[np.asarray(batch[name]).tobytes() for name in names] for batch in batches]


def cli(*arguments, cwd=None):
    return subprocess.run([BINARY, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def eventually(condition, seconds=30):
    """The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    """A `hopfeed serve` process, with its debug log in `lines`."""

    def __init__(self, *arguments, host="127.0.0.1", port=0):
        flags = [f"--listen={host}:{port}", "--http=off", "--stop-with-stdin"]
        self.process = subprocess.Popen(
            [BINARY, "serve", *flags, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"HOPFEED_LOG": "hopfeed=debug"},
        )
        self.uri = self.process.stdout.readline().strip()
        assert self.uri, self.process.stderr.read()
        self.port = int(self.uri.rpartition(":")[2])
        self.stores = {each.name: each for each in arguments if isinstance(each, Path)}
        self.lines = []
        self._reader = threading.Thread(target=self.lines.extend, args=(self.process.stderr,))
        self._reader.start()

    def connect(self, **options):
        return hopfeed.connect(self.uri, **{"format": "numpy"} | options)

    def open(self, graph=None, **options):
        """One of its stores, with the engine in this process."""
        [store] = [self.stores[graph]] if graph else self.stores.values()
        return hopfeed.open(store, **{"format": "numpy"} | options)

    def view(self, **options):
        """By the backend that this run tests."""
        return self.open(**options) if BACKEND == "open" else self.connect(**options)

    def streams_started(self):
        return [line for line in self.lines if "stream started" in line]

    def streams_ended(self):
        return [line for line in self.lines if "stream ended" in line]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self._reader.join()
        self.process.__exit__(*exception)


def public_graph(name):
    """The folder of a real graph. Skips the test without it."""
    folder = Path(os.environ.get("HOPFEED_TEST_DATA", ""), name).absolute()
    if not folder.is_dir():
        pytest.skip(f"needs {name} under HOPFEED_TEST_DATA; see docs/development.md")
    return folder


def unnumbered(manifest):
    """A manifest's JSON without what tells a build from the same one over an earlier store."""
    return json.dumps(json.loads(manifest) | {"version": None, "checksum": None})
