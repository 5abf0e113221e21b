"""Test accuracy with int8 and int4, on dense features of real graphs. See `docs/benchmarks.md`.

Nothing is timed, so the machine need not be quiet.
"""

import argparse
import gzip
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import hopfeed
import numpy as np
import torch
from accuracy import cell
from numpy.typing import NDArray
from options import PLAIN, positive
from report import table
from training import Recipe, Training

WIDTH, STEPS = 100, 30
RECIPE = Recipe(fanout=[10, 10], batch_size=512, hidden=64)
TRAIN_SHARE = 0.4
OPTIONS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "int8": {"transfer_dtype": "int8"},
    "int4": {"transfer_dtype": "int4"},
    "int8, aggregate": {"transfer_dtype": "int8", "aggregate": "mean"},
    "int4, aggregate": {"transfer_dtype": "int4", "aggregate": "mean"},
}

Graph = dict[str, NDArray[Any]]


def _table(path: Path, *columns: int) -> NDArray[np.int64]:
    return np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=columns).T


def _embedded(path: Path) -> NDArray[np.float32]:
    """The leading principal components of bags of words, which are dense as embeddings are."""
    with gzip.open(path) as file:
        words = torch.from_numpy(np.load(file))
    torch.manual_seed(0)
    components = (words - words.mean(0)) @ torch.pca_lowrank(words, WIDTH)[2]
    dense: NDArray[np.float32] = (components / components.std()).numpy()
    return dense


def citations(folder: Path) -> Graph:
    x, y = _embedded(folder / "features.npy.gz"), _table(folder / "nodes.csv", 1)
    return {"x": x, "y": y, "edge_index": _table(folder / "edges.csv", 0, 1)}


def acm(folder: Path) -> Graph:
    """Papers and then authors. Only the authors' own features are there, so papers have zeros."""
    y, (papers, authors) = (
        _table(folder / "nodes_paper.csv", 1),
        _table(folder / "edges_paper_author.csv", 0, 1),
    )
    x, ends = _embedded(folder / "features_author.npy.gz"), np.stack([papers, authors + len(y)])
    return {
        "x": np.concatenate([np.zeros((len(y), WIDTH), np.float32), x]),
        "y": np.concatenate([y, np.full(len(x), -1)]),
        "edge_index": np.concatenate([ends, ends[::-1]], 1),
    }


def tabular(graph: Graph) -> Graph:
    """Each feature gets a unit and an origin of its own, as amounts, ages and years have."""
    random = np.random.default_rng(0)
    units, origins = 10 ** random.uniform(-3, 5, WIDTH), random.choice([0, 3, 100], WIDTH)
    return graph | {"x": ((graph["x"] + origins) * units).astype(np.float32)}


GRAPHS: dict[str, Callable[[Path], Graph]] = {
    "Cora": lambda data: citations(data / "cora"),
    "CiteSeer": lambda data: citations(data / "citeseer"),
    "ACM": lambda data: acm(data / "acm"),
    "Cora, tabular": lambda data: tabular(citations(data / "cora")),
}


def _standardising(x: NDArray[np.float32]) -> Callable[[Any], Any]:
    """As a model of tabular features would begin."""
    means, spreads = (torch.from_numpy(each) for each in (x.mean(0), x.std(0)))

    def transform(batch: Any) -> Any:
        for name in {"x", "x_agg"} & set(batch.keys()):
            batch[name] = (batch[name] - means) / spreads
        return batch

    return transform


def accuracies(name: str, args: argparse.Namespace) -> tuple[dict[str, list[float]], set[str]]:
    """For each option, those of all seeds. Also the options about which the loader has warned."""
    graph, results, warned = GRAPHS[name](args.real_data), {}, set()
    nodes = np.random.default_rng(0).permutation(np.flatnonzero(graph["y"] >= 0))
    train, test = np.split(nodes, [int(TRAIN_SHARE * len(nodes))])
    transform = _standardising(graph["x"]) if "tabular" in name else None
    with TemporaryDirectory() as folder:
        hopfeed.build(graph, Path(folder, "graph"))
        with hopfeed.open(Path(folder, "graph"), format="pyg") as data:
            for option, given in OPTIONS.items():
                runs, given = [], given | {"transform": transform}
                with warnings.catch_warnings(record=True, action="always") as caught:
                    for seed in range(args.seeds):
                        run = Training(data, (train, test), RECIPE, given, seed)
                        run.train(STEPS)
                        runs.append(100 * run.accuracy())
                if any("erases" in str(each.message) for each in caught or ()):
                    warned.add(option)
                results[option] = runs
                print(f"{name}, {option}: {mean(runs):.2f}", file=sys.stderr)
    return results, warned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--real-data", type=Path, default=os.environ.get("HOPFEED_TEST_DATA"))
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    parser.add_argument("--seeds", type=positive, default=8)
    args = parser.parse_args()
    if not args.real_data:
        parser.error("give the folder that holds cora, citeseer and acm")

    found = {name: accuracies(name, args) for name in args.graphs}
    results = {name: each for name, (each, _) in found.items()}
    (args.data / "quantized-accuracy.json").write_text(json.dumps(results, indent=1))
    rows = [
        [
            option,
            *(
                cell(each[option], each[PLAIN]) + ", with a warning" * (option in warned)
                for each, warned in found.values()
            ),
        ]
        for option in OPTIONS
    ]
    print(table(["loader", *found], rows))


if __name__ == "__main__":
    main()
