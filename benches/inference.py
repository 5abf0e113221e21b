"""Whole-graph inference by `hopfeed.infer`, beside PyG's `BasicGNN.inference`.

Each runs once, in a new process in PyG's environment, with the same seeded model. Before its clock
starts, PyG loads and sorts the graph, and tries its batch sizes and workers for the fastest.
Memory is the process's peak, and holds the result in both.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from options import positive, save, shaped_store
from processes import BENCHES, BINARY, memory_bytes, server, shaped_graph

ROWS_AT_ONCE = 1 << 16
TRIED_NODES = 1 << 14


def fastest_loader(model: Any, graph: Any, sampler: Any, task: dict[str, Any]) -> Any:
    """By the time that the first layer takes for some nodes. A worker gets a core of its own."""
    import torch
    from torch_geometric.loader import NeighborLoader

    cores = torch.get_num_threads()

    def loader(setting: tuple[int, int]) -> Any:
        size, workers = setting
        torch.set_num_threads(max(1, cores - workers))
        return NeighborLoader(
            graph, [-1], neighbor_sampler=sampler, batch_size=size, num_workers=workers
        )

    def seconds(setting: tuple[int, int]) -> float:
        batches = iter(loader(setting))
        next(batches)
        started, count = time.perf_counter(), 0
        while count < TRIED_NODES and (batch := next(batches, None)):
            model.inference_per_layer(0, graph.x[batch.n_id], batch.edge_index, batch.batch_size)
            count += batch.batch_size
        return (time.perf_counter() - started) / count

    return loader(min(itertools.product(task["batch_sizes"], task["workers"]), key=seconds))


def contestant(task: dict[str, Any]) -> dict[str, float]:
    import hopfeed
    import torch
    import torch_geometric as pyg

    def load(name: str) -> torch.Tensor:
        return torch.from_numpy(np.load(Path(task["folder"], f"{name}.npy")))

    torch.manual_seed(0)
    model = getattr(pyg.nn, task["model"])(*task["sizes"]).eval()
    # Its first use imports it.
    infer, setting = hopfeed.infer, {}
    imports, started = memory_bytes(os.getpid(), "VmRSS"), time.perf_counter()
    if "uri" in task:
        data = hopfeed.connect(task["uri"])
        ready = begun = time.perf_counter()
        values = infer(model, data, **task["options"]).values
    else:
        assert pyg.typing.WITH_PYG_LIB, "the comparison is with PyG's compiled sampler"
        graph = pyg.data.Data(x=load("x"), edge_index=load("edge_index"))
        sampler = pyg.sampler.NeighborSampler(graph, [-1])
        ready = time.perf_counter()
        loader = fastest_loader(model, graph, sampler, task)
        setting = {"batch_size": loader.batch_size, "workers": loader.num_workers}
        # On the CPU the last layer's rows stay views of their whole batches, which fill the memory.
        per_layer = model.inference_per_layer
        model.inference_per_layer = lambda *arguments: per_layer(*arguments).clone()
        begun = time.perf_counter()
        values = model.inference(loader)
    ended, peak = time.perf_counter(), memory_bytes(os.getpid(), "VmHWM")
    np.save(task["out"], values.numpy())
    return setting | {
        "setup_seconds": ready - started,
        "seconds": ended - begun,
        "trainer_mb": (peak - imports) / 1e6,
        "result_mb": values.nbytes / 1e6,
    }


def run(task: dict[str, Any], peers: Path, server_pid: int | None = None) -> dict[str, float]:
    """The server's heap has the tables that fit in its memory, and not the mapped store."""
    command = [str(peers / "pyg/bin/python"), __file__, "--task", json.dumps(task)]
    environment = os.environ | {"PYTHONPATH": str(BENCHES.parent / "client-py/src")}
    heap = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        while server_pid and process.poll() is None:
            heap = max(heap, memory_bytes(server_pid, "RssAnon"))
            time.sleep(0.05)
        output, _ = process.communicate()
    if process.returncode:
        raise SystemExit(f"{task} failed")
    figures = dict(json.loads(output))
    if server_pid:
        figures["server_heap_mb"] = heap / 1e6
        figures["server_mb"] = memory_bytes(server_pid, "VmHWM") / 1e6
    return figures


def difference(path: Path, reference: Path) -> float:
    """The largest of any value, as a share of the reference's largest value."""
    ours, theirs = (np.load(each, mmap_mode="r") for each in (path, reference))
    parts = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(ours), ROWS_AT_ONCE)]
    largest = np.max([np.abs(theirs[part]).max() for part in parts])
    return float(np.max([np.abs(ours[part] - theirs[part]).max() for part in parts]) / largest)


def race(args: argparse.Namespace, scratch: Path) -> dict[str, dict[str, float]]:
    store, folder = shaped_store(args), shaped_graph(args.shape, args.data / args.shape)
    width = np.load(folder / "x.npy", mmap_mode="r").shape[1]
    classes = int(np.load(folder / "y.npy").max()) + 1
    common = {"model": args.model, "sizes": [width, args.hidden, args.layers, classes]}
    reference, out = scratch / "pyg.npy", scratch / "hopfeed.npy"
    settings = {"batch_sizes": args.peer_batch_sizes, "workers": args.peer_workers}
    peer = settings | {"folder": str(folder), "out": str(reference)}
    results = {"PyG": run(common | peer, args.peers)}
    ours: dict[str, dict[str, Any]] = {"hopfeed": {}}
    if args.also_edges:
        ours["hopfeed, reduce_on_server=False"] = {"reduce_on_server": False}
    for name, options in ours.items():
        with server(store, args.hopfeed, ["--http=off"]) as (uri, pid):
            task = common | {"uri": uri, "options": options, "out": str(out)}
            results[name] = run(task, args.peers, pid) | {"difference": difference(out, reference)}
    return results


def report(results: dict[str, dict[str, float]]) -> str:
    # It needs matplotlib, which the contestants' environment lacks.
    from report import number, table

    rows = [
        [
            name,
            number(figures["setup_seconds"]),
            number(figures["seconds"]),
            f"{results['PyG']['seconds'] / figures['seconds']:.1f}x",
            "{trainer_mb:.0f} ({result_mb:.0f})".format(**figures),
            "{server_heap_mb:.0f} ({server_mb:.0f})".format(**figures) if name != "PyG" else "",
            f"{figures['difference']:.0e}" if name != "PyG" else "",
        ]
        for name, figures in results.items()
    ]
    memory = ["trainer MB above its imports (the result)", "server heap MB (resident)"]
    return table(["", "set-up s", "inference s", "speed", *memory, "largest difference"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder for graphs and stores")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' environments")
    parser.add_argument("--hopfeed", type=Path, default=BINARY, help="the server's binary")
    parser.add_argument("--shape", choices=["products", "arxiv"], default="products")
    # PyG's `inference` normalises a GCN by each batch's degrees, so its results would differ.
    parser.add_argument("--model", choices=["GraphSAGE", "GIN", "GAT"], default="GraphSAGE")
    parser.add_argument("--hidden", type=positive, default=64)
    parser.add_argument("--layers", type=positive, default=2)
    parser.add_argument("--peer-batch-sizes", type=positive, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--peer-workers", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--also-edges", action="store_true", help="also with edges travelling")
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        results = race(args, Path(scratch))
    save(args, "inference", results)
    print(f"Synthetic {args.shape}-shaped graph, {args.model}, {args.layers} x {args.hidden}\n")
    print(report(results))
    print("\nPyG: batch size {batch_size}, {workers} workers".format(**results["PyG"]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--task"]:
        print(json.dumps(contestant(json.loads(sys.argv[2]))))
    else:
        main()
