"""One peer's sampler on one thread, in a process of its own, for `modes.py`.

Usage: `mode_peers.py pyg|dgl|graphbolt`. It reads a trial as a line of JSON, runs it, and answers
with a line of JSON. Arrays are read into memory on first use, and kept.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mode_graphs import BATCH_SIZE, MAG_FANOUTS, MAG_NODES, MAG_SEED_TYPE, relation
from processes import FANOUT

WARM_UP = 2
# For each batch: its nodes and its edges.
Sizes = Iterator[tuple[int, int]]
MAG_TYPES = {tuple(name.split("/")): hops for name, hops in MAG_FANOUTS.items()}


@cache
def load(path: Path, dtype: str | None) -> torch.Tensor:
    # numpy asks for huge pages, as our store does. torch's own allocator would not.
    return torch.from_numpy(np.array(np.load(path, mmap_mode="r"), dtype))


@dataclass(frozen=True)
class Task:
    mode: str
    folder: str
    ids: str
    fused: bool = False

    def column(self, name: str) -> torch.Tensor:
        return load(Path(self.folder, f"{name}.npy"), None)

    def id_array(self, name: str) -> torch.Tensor:
        return load(Path(self.folder, f"{name}.npy"), self.ids)

    def csc(self, edge_type: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        prefix = f"{relation(edge_type)}_" if edge_type else ""
        return self.id_array(f"{prefix}offsets"), self.id_array(f"{prefix}sources")

    def num_nodes(self) -> int:
        return len(self.id_array("offsets")) - 1

    def mag_nodes(self) -> dict[str, int]:
        return dict(zip(MAG_NODES, self.column("type_offsets").diff().tolist(), strict=True))

    def seeds(self) -> Iterator[torch.Tensor]:
        """Full batches without end: of nodes, or of links as rows of (source, target)."""
        items = self.id_array("links" if self.mode == "link" else "train")
        while True:
            shuffled = items[torch.randperm(len(items))]
            yield from torch.split(shuffled, BATCH_SIZE)[: len(items) // BATCH_SIZE]

    def with_negatives(self, links: torch.Tensor) -> torch.Tensor:
        """DGL's and GraphBolt's usual negatives keep the source, which makes a smaller batch."""
        return torch.cat([links, torch.randint_like(links, self.num_nodes())])


def count(ids: torch.Tensor | dict[Any, torch.Tensor]) -> int:
    return sum(map(len, ids.values())) if isinstance(ids, dict) else len(ids)


def pyg_sampler(task: Task) -> Any:
    """Made over a graph without edges, and then given the CSC that it would have sorted."""
    from torch_geometric.data import Data, HeteroData
    from torch_geometric.sampler import NeighborSampler
    from torch_geometric.typing import WITH_PYG_LIB

    assert WITH_PYG_LIB, "the comparison is with PyG's compiled sampler"
    no_edges = torch.empty(2, 0, dtype=torch.int64)
    if task.mode == "heterogeneous":
        data = HeteroData()
        for node_type, num_nodes in task.mag_nodes().items():
            data[node_type].num_nodes = num_nodes
        for edge_type in MAG_TYPES:
            data[edge_type].edge_index = no_edges
        sampler = NeighborSampler(data, MAG_TYPES)
        for name in MAG_FANOUTS:
            key = name.replace("/", "__")
            sampler.colptr_dict[key], sampler.row_dict[key] = task.csc(name)
        return sampler
    sampler = NeighborSampler(Data(edge_index=no_edges, num_nodes=task.num_nodes()), FANOUT)
    sampler.colptr, sampler.row = task.csc()
    if task.mode == "weighted":
        sampler.edge_weight = task.column("weight")
    if task.mode == "temporal":
        sampler.edge_time = task.column("time")
    return sampler


def pyg(task: Task) -> Sizes:
    from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput

    sampler = pyg_sampler(task)
    seed_type = MAG_SEED_TYPE if task.mode == "heterogeneous" else None
    for seeds in task.seeds():
        if task.mode == "link":
            links = EdgeSamplerInput(None, *seeds.T)
            batch = sampler.sample_from_edges(links, NegativeSampling("binary", 1))
        else:
            times = task.column("seed_time")[seeds] if task.mode == "temporal" else None
            batch = sampler.sample_from_nodes(NodeSamplerInput(None, seeds, times, seed_type))
        yield count(batch.node), count(batch.row)


def dgl_graph(task: Task) -> Any:
    import dgl

    def adjacency(edge_type: str | None = None) -> Any:
        offsets, sources = task.csc(edge_type)
        # With no array of edge ids an edge's id is its position, which saves DGL a read.
        return "csc", (offsets, sources, sources[:0])

    if task.mode == "heterogeneous":
        edges = {tuple(name.split("/")): adjacency(name) for name in MAG_FANOUTS}
        return dgl.heterograph(edges, task.mag_nodes())
    graph = dgl.graph(adjacency(), num_nodes=task.num_nodes())
    if task.mode == "weighted":
        graph.edata["weight"] = task.column("weight")
    return graph


def dgl(task: Task) -> Sizes:
    from dgl.dataloading import LaborSampler, NeighborSampler, neighbor_sampler

    # DGL takes its fused path only where it sees several threads, but the path runs on one too.
    neighbor_sampler.get_num_threads = lambda: 2
    graph = dgl_graph(task)
    fanouts: list[Any] = FANOUT
    if task.mode == "heterogeneous":
        by_hop = zip(*MAG_TYPES.values(), strict=True)
        fanouts = [dict(zip(MAG_TYPES, hop, strict=True)) for hop in by_hop]
    if task.mode == "labor":
        sampler = LaborSampler(fanouts[::-1])
    else:
        weight = "weight" if task.mode == "weighted" else None
        sampler = NeighborSampler(fanouts[::-1], prob=weight, fused=task.fused)
        # DGL would make these tables 64-bit whatever the ids, and with 32-bit ids lose most nodes.
        tables = [
            torch.full([graph.num_nodes(each)], -1, dtype=graph.idtype) for each in graph.ntypes
        ]
        sampler.g, sampler.mapping = graph, {f"__mapping{os.getpid()}": tables}
    for seeds in task.seeds():
        if task.mode == "link":
            seeds, _ = torch.unique(task.with_negatives(seeds), return_inverse=True)
        typed = {MAG_SEED_TYPE: seeds} if task.mode == "heterogeneous" else seeds
        nodes, _, blocks = sampler.sample_blocks(graph, typed)
        yield count(nodes), sum(block.num_edges() for block in blocks)


def graphbolt_graph(task: Task) -> Any:
    import dgl.graphbolt as gb

    if task.mode == "heterogeneous":
        return gb.fused_csc_sampling_graph(
            *task.csc(),
            node_type_offset=task.id_array("type_offsets"),
            type_per_edge=task.column("types"),
            node_type_to_id={name: number for number, name in enumerate(MAG_NODES)},
            edge_type_to_id={":".join(name): number for number, name in enumerate(MAG_TYPES)},
        )
    names = {"weighted": ["weight"], "temporal": ["time"]}.get(task.mode, [])
    columns = {name: task.column(name) for name in names}
    return gb.fused_csc_sampling_graph(*task.csc(), edge_attributes=columns)


def graphbolt(task: Task) -> Sizes:
    import dgl.graphbolt as gb
    from torch.utils.data.datapipes.iter import IterableWrapper

    def minibatch(seeds: torch.Tensor) -> Any:
        if task.mode == "heterogeneous":
            return gb.MiniBatch(seeds={MAG_SEED_TYPE: seeds})
        batch = gb.MiniBatch(seeds=task.with_negatives(seeds) if task.mode == "link" else seeds)
        if task.mode == "temporal":
            batch.timestamp = task.column("seed_time")[seeds]
        return batch

    graph = graphbolt_graph(task)
    pipe = IterableWrapper(map(minibatch, task.seeds()), deepcopy=False)
    fanouts: list[Any] = FANOUT[::-1]
    if task.mode == "heterogeneous":
        fanouts = list(torch.tensor(list(MAG_FANOUTS.values())).T)[::-1]
    if task.mode == "labor":
        batches = gb.LayerNeighborSampler(pipe, graph, fanouts)
    elif task.mode == "temporal":
        batches = gb.TemporalNeighborSampler(pipe, graph, fanouts, edge_timestamp_attr_name="time")
    else:
        weight = "weight" if task.mode == "weighted" else None
        batches = gb.NeighborSampler(pipe, graph, fanouts, prob_name=weight)
    for batch in batches:
        layers = [layer.sampled_csc for layer in batch.sampled_subgraphs]
        typed = [layer.values() if isinstance(layer, dict) else [layer] for layer in layers]
        yield count(batch.input_nodes), sum(len(csc.indices) for each in typed for csc in each)


@cache
def warm_stream(peer: str, task: Task) -> Sizes:
    stream = {"pyg": pyg, "dgl": dgl, "graphbolt": graphbolt}[peer](task)
    for _ in range(WARM_UP):
        next(stream)
    return stream


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    [peer] = sys.argv[1:]
    for line in sys.stdin:
        trial = json.loads(line)
        stream = warm_stream(peer, Task(**trial["task"]))
        started, cpu_started = time.perf_counter(), time.process_time()
        sizes = [next(stream)]
        while (seconds := time.perf_counter() - started) < trial["seconds"]:
            sizes.append(next(stream))
        assert time.process_time() - cpu_started < 1.1 * seconds, f"{peer} used several threads"
        nodes, edges = np.mean(sizes, axis=0)
        answer = {"sample_ms": 1e3 * seconds / len(sizes), "nodes": nodes, "edges": edges}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
