"""One loader under test, in a process of its own so that each can have its own torch.

Usage: `contestant.py PEER GRAPH_FOLDER` or `contestant.py hopfeed URI_OR_STORE`. It reads a
trial as a line of JSON, runs it, and answers with a line of JSON. Between trials it is idle.
"""

import gc
import json
import mmap
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from processes import FANOUT
from trials import TRIALS

# Makes batches that are finished tensors. Takes a batch size and one of the contestant's settings.
Batches = Callable[[int, dict[str, Any]], Iterator[Any]]


def load(
    folder: str, names: tuple[str, ...] = ("edge_index", "x", "y", "train")
) -> list[torch.Tensor]:
    return [torch.from_numpy(np.load(Path(folder, f"{name}.npy"))) for name in names]


def endless(loader: Any) -> Iterator[Any]:
    return chain.from_iterable(repeat(loader))


def pyg_batches(data: Any, sampler: Any, train: torch.Tensor) -> Batches:
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.sampler import NodeSamplerInput
    from torch_geometric.typing import WITH_PYG_LIB

    assert WITH_PYG_LIB, "the comparison is with PyG's compiled sampler"

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        if setting.get("sample_only"):
            for seeds in torch.split(train[torch.randperm(len(train))], batch_size):
                yield sampler.sample_from_nodes(NodeSamplerInput(None, seeds))
            return
        loader = NeighborLoader(
            data,
            FANOUT,
            train,
            neighbor_sampler=sampler,
            batch_size=batch_size,
            shuffle=True,
            num_workers=setting["workers"],
        )
        yield from ((batch.x, batch.y) for batch in endless(loader))

    return batches


def pyg(folder: str) -> Batches:
    from torch_geometric.data import Data
    from torch_geometric.sampler import NeighborSampler

    edge_index, x, y, train = load(folder)
    data = Data(x=x, y=y, edge_index=edge_index)
    return pyg_batches(data, NeighborSampler(data, FANOUT), train)


def pyg_memmap(folder: str) -> Batches:
    """The sampler is handed a ready 32-bit CSC, since it could not sort the edges under the cap."""
    from torch_geometric.data import Data
    from torch_geometric.sampler import NeighborSampler

    offsets, sources, y, train = load(folder, ("offsets", "sources", "y", "train"))
    x = np.load(Path(folder, "x.npy"), mmap_mode="r")
    data = Data(x=torch.from_numpy(x), y=y, edge_index=torch.empty(2, 0, dtype=torch.int64))
    sampler = NeighborSampler(data, FANOUT)
    sampler.colptr, sampler.row, sampler.perm = offsets, sources, None
    from_map = pyg_batches(data, sampler, train.long())

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        x.base.madvise(mmap.MADV_RANDOM if setting.get("random_access") else mmap.MADV_NORMAL)
        return from_map(batch_size, setting)

    return batches


def dgl_graph(edge_index: torch.Tensor, num_nodes: int) -> Any:
    import dgl

    graph = dgl.graph(tuple(edge_index), num_nodes=num_nodes).formats("csc")
    graph.create_formats_()
    return graph


def dgl(folder: str) -> Batches:
    from dgl.dataloading import DataLoader, NeighborSampler

    edge_index, x, y, train = load(folder)
    graph = dgl_graph(edge_index, len(x))
    graph.ndata["y"], as_float16 = y, cache(x.half)
    sampler = NeighborSampler(FANOUT[::-1], prefetch_node_feats=["x"], prefetch_labels=["y"])

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        graph.ndata["x"] = as_float16() if setting.get("float16") else x
        options = {"batch_size": batch_size, "shuffle": True, "num_workers": setting["workers"]}
        for _, _, blocks in endless(DataLoader(graph, train, sampler, **options)):
            yield blocks[0].srcdata["x"], blocks[-1].dstdata["y"]

    return batches


def dgl_history(folder: str) -> Batches:
    """For each of two layers, a block of two drawn in-edges a node and a block of all of them.

    That is what DGL's example of control variates builds. No row is gathered or averaged here.
    """
    from dgl import NID, in_subgraph, to_block

    edge_index, y, train = load(folder, ("edge_index", "y", "train"))
    graph = dgl_graph(edge_index, len(y))

    def layers(seeds: list[int]) -> list[Any]:
        nodes, blocks = torch.from_numpy(np.array(seeds)), []
        for _ in range(2):
            drawn = to_block(graph.sample_neighbors(nodes, 2), nodes)
            blocks.append((drawn, to_block(in_subgraph(graph, nodes), nodes)))
            nodes = drawn.srcdata[NID]
        return blocks

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        options = {"shuffle": True, "drop_last": True, "num_workers": setting["workers"]}
        seeds: Any = train.numpy()
        return endless(torch.utils.data.DataLoader(seeds, batch_size, collate_fn=layers, **options))

    return batches


def graphbolt(folder: str) -> Batches:
    import dgl.graphbolt as gb

    edge_index, x, y, train = load(folder)
    # With 32-bit ids, as GraphBolt's own data sets have them.
    offsets, sources, _ = dgl_graph(edge_index, len(x)).adj_tensors("csc")
    graph = gb.fused_csc_sampling_graph(offsets.int(), sources.int())
    features = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(x)})
    items = gb.ItemSet((train.int(), y[train]), names=("seeds", "labels"))

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        pipe = gb.ItemSampler(items, batch_size=batch_size, shuffle=True)
        pipe = pipe.sample_neighbor(graph, FANOUT[::-1])
        pipe = pipe.fetch_feature(features, node_feature_keys=["x"])
        for batch in gb.DataLoader(pipe, num_workers=setting["workers"]):
            yield batch.node_features["x"], batch.labels

    return batches


def hopfeed(place: str) -> Batches:
    from hopfeed import NeighborLoader, connect, open

    # As with a server, the store stays mapped from one trial to the next.
    opened = cache(lambda store: open(store, format="pyg"))

    def batches(batch_size: int, setting: dict[str, Any]) -> Iterator[Any]:
        uri, authority = setting.get("uri", place), setting.get("tls_ca")
        data = connect(uri, tls_ca=authority, format="pyg") if "://" in uri else opened(uri)
        loader = NeighborLoader(
            data,
            FANOUT,
            data.train_mask,
            batch_size=batch_size,
            shuffle=True,
            node_columns=["x", "y"],
            **setting.get("options", {}),
        )
        yield from ((batch.x, batch.y) for batch in endless(loader))

    return batches


def memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    warnings.simplefilter("ignore")
    name, place = sys.argv[1:]
    modules = {"pyg": ["torch_geometric"], "hopfeed": ["torch_geometric", "hopfeed"]}
    modules["pyg_memmap"] = modules["pyg"]
    for module in modules.get(name, ["dgl"]):
        __import__(module)
    after_imports, started = memory_mb("VmRSS"), time.perf_counter()
    makers = (pyg, pyg_memmap, dgl, dgl_history, graphbolt, hopfeed)
    loaders = {each.__name__: each for each in makers}
    batches = loaders[name](place)
    print(json.dumps({"setup_seconds": time.perf_counter() - started}), flush=True)

    for line in sys.stdin:
        trial = json.loads(line)
        kind, batch_size, setting = map(trial.pop, ("kind", "batch_size", "setting"))
        torch.set_num_threads(setting.get("threads", 1))
        stream = batches(batch_size, setting)
        answer = TRIALS[kind](stream, **trial)
        # DGL's iterators are in cycles, and keep their workers until they are collected.
        del stream
        gc.collect()
        answer["peak_mb_above_imports"] = memory_mb("VmHWM") - after_imports
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
