"""The loaders, walks and transforms that `subgraphs.py` races, in a peer's environment.

It reads a turn as a line of JSON, runs it, and answers with a line of JSON. What a library sets up
for a race is kept until the next race begins.
"""

import gc
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import count
from statistics import mean
from typing import Any

import torch
from contestant import endless, load
from trials import in_flow
from turns import Figures

# An epoch of GraphSAINT outlasts every turn.
STEPS = 100_000
# Our batches in flight arrive together, so a turn takes whole groups of this many.
OUR_GROUP = 6
LOADERS: dict[str, tuple[str, dict[str, Any]]] = {
    "cluster": ("ClusterLoader", {"batch_size": 32, "shuffle": True}),
    "random-nodes": ("RandomNodeLoader", {"num_parts": 40, "shuffle": True}),
    "saint-nodes": ("GraphSAINTNodeSampler", {"batch_size": 20_000, "num_steps": STEPS}),
    "saint-edges": ("GraphSAINTEdgeSampler", {"batch_size": 32, "num_steps": STEPS}),
    "saint-walks": (
        "GraphSAINTRandomWalkSampler",
        {"batch_size": 20_000, "walk_length": 3, "num_steps": STEPS},
    ),
    "shadow-5": ("ShaDowKHopSampler", {"depth": 2, "num_neighbors": 5}),
    "shadow-10": ("ShaDowKHopSampler", {"depth": 2, "num_neighbors": 10}),
}
ROOTS, PPR_ALPHA, PPR_EPS, PPR_NODES = 1024, 0.15, 1e-4, 32

WALKS, WALK_LENGTH = 32_768, 40
# torch-cluster's walks are the paper's only where q is at least 1 and at least p.
BIAS = {"p": 0.5, "q": 2.0}
METAPATH = [
    ("author", "writes", "paper"),
    ("paper", "has_topic", "field"),
    ("field", "rev_has_topic", "paper"),
    ("paper", "rev_writes", "author"),
]
# These are the settings of PyG's examples. No embedding is read, so it has one column.
NODE2VEC = {"walk_length": 20, "context_size": 10, "walks_per_node": 10}
METAPATH2VEC = {
    "walk_length": 50,
    "context_size": 7,
    "walks_per_node": 5,
    "num_negative_samples": 5,
}
WALK_BATCHES = {"batch_size": 128, "shuffle": True}


@dataclass(frozen=True)
class Turn:
    kind: str
    race: str
    library: str
    # Our store or server. For a peer it is the folder that holds our store and its parts.
    place: str
    # The folders of the generated graph and of the peers' arrays.
    graph: str
    arrays: str
    seconds: float
    workers: int = 0
    int32: bool = False

    @property
    def is_ours(self) -> bool:
        return self.library == "hopfeed"

    def view(self) -> Any:
        import hopfeed

        return (hopfeed.connect if "://" in self.place else hopfeed.open)(self.place, format="pyg")

    def array(self, name: str) -> torch.Tensor:
        return load(self.arrays, (name,))[0]

    def metapath_graph(self) -> tuple[dict[Any, torch.Tensor], dict[str, int]]:
        """A relation's out-edges are the in-edges of its reverse."""
        edges, nodes = {}, {}
        for step, (_, reverse, _) in zip(METAPATH, METAPATH[::-1], strict=True):
            degrees, targets = (
                self.array(f"{reverse}_offsets").diff(),
                self.array(f"{reverse}_sources"),
            )
            edges[step] = torch.stack([torch.repeat_interleave(degrees), targets.long()])
            nodes[step[0]] = len(degrees)
        return edges, nodes


def _cluster_data(turn: Turn, module: Any, data: Any) -> Any:
    if turn.is_ours:
        return module.ClusterData(data, int(data.cluster[:].max()) + 1)
    parts = load(turn.place, ("parts",))[0].long()
    with_our_parts = type("ClusterData", (module.ClusterData,), {"_metis": lambda *_: parts})
    return with_our_parts(data, int(parts.max()) + 1, save_dir=turn.place, log=False)


def subgraph_loader(turn: Turn) -> Any:
    name, options = LOADERS[turn.race]
    module = import_module("hopfeed" if turn.is_ours else "torch_geometric.loader")
    if turn.is_ours:
        data, options = turn.view(), options | {"node_columns": ["x", "y", "train_mask"]}
    else:
        from torch_geometric.data import Data

        x, y, train = load(turn.graph, ("x", "y", "train"))
        mask = torch.zeros(len(y), dtype=torch.bool).index_fill_(0, train, True)
        data = Data(x=x, y=y, train_mask=mask, edge_index=turn.array("edge_index"))
    if name == "ShaDowKHopSampler":
        options = options | {"node_idx": data.train_mask, "batch_size": ROOTS, "shuffle": True}
    source = _cluster_data(turn, module, data) if name == "ClusterLoader" else data
    return getattr(module, name)(source, **options)


def page_ranks(turn: Turn) -> Any:
    """Neither reads features. PyG returns all its scores, and is spared choosing the best."""
    if turn.is_ours:
        from hopfeed import NeighborLoader

        data = turn.view()
        options: dict[str, Any] = {"method": "ppr", "ppr_alpha": PPR_ALPHA, "ppr_eps": PPR_EPS}
        options |= {"batch_size": ROOTS, "shuffle": True, "node_columns": []}
        return NeighborLoader(data, [PPR_NODES], data.train_mask, **options)
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data
    from torch_geometric.utils import get_ppr

    nodes, [train] = len(turn.array("offsets")) - 1, load(turn.graph, ("train",))
    # With its CSR at hand, no call sorts the edges.
    edges = EdgeIndex(turn.array("edge_index"), sparse_size=(nodes, nodes), sort_order="row")
    edges.get_csr()
    roots = (train[torch.randint(len(train), (ROOTS,))] for _ in count())
    return (Data(edge_index=get_ppr(edges, PPR_ALPHA, PPR_EPS, each, nodes)[0]) for each in roots)


def _dgl_walk(turn: Turn) -> tuple[Callable[[torch.Tensor], Any], int]:
    import dgl
    from dgl.sampling import node2vec_random_walk, random_walk

    ids = torch.int32 if turn.int32 else torch.int64
    walk: Callable[..., Any]
    if turn.race == "metapath":
        edges, sizes = turn.metapath_graph()
        graph = dgl.heterograph({key: tuple(each.to(ids)) for key, each in edges.items()}, sizes)
        graph, nodes = graph.formats("csr"), sizes["author"]
        walk = partial(random_walk, metapath=METAPATH * (WALK_LENGTH // len(METAPATH)))
    else:
        ends, nodes = tuple(turn.array("edge_index").to(ids)), len(turn.array("offsets")) - 1
        graph = dgl.graph(ends, num_nodes=nodes, row_sorted=True, col_sorted=True).formats("csr")
        weight = "weight" if turn.race == "weighted" else None
        if weight:
            graph.edata[weight] = turn.array(weight)
        walk = partial(random_walk, length=WALK_LENGTH, prob=weight)
    if turn.race == "biased":
        walk = partial(node2vec_random_walk, walk_length=WALK_LENGTH, **BIAS)
    return lambda start: walk(graph, start.to(ids)), nodes


def walks(turn: Turn) -> Any:
    walk: Callable[..., Any]
    if turn.is_ours:
        from hopfeed import random_walk

        data = turn.view()
        options: dict[str, Any] = {
            "uniform": {},
            "weighted": {"weight_attr": "weight"},
            "biased": BIAS,
            "metapath": {"metapath": METAPATH},
        }
        nodes = (data["author"] if turn.race == "metapath" else data).num_nodes

        def walk(start: torch.Tensor) -> Any:
            return random_walk(data, start, WALK_LENGTH, stay=False, **options[turn.race])

    elif turn.library == "dgl":
        walk, nodes = _dgl_walk(turn)
    else:
        # Their operators take a ready CSR, where torch-cluster's function would make one each time.
        import_module(turn.library)
        ops = torch.ops.pyg if turn.library == "pyg_lib" else torch.ops.torch_cluster
        offsets, targets = turn.array("offsets"), turn.array("edge_index")[1]
        bias = BIAS.values() if turn.race == "biased" else (1.0, 1.0)
        nodes = len(offsets) - 1

        def walk(start: torch.Tensor) -> Any:
            return ops.random_walk(offsets, targets, start, WALK_LENGTH, *bias)

    tables = (walk(torch.randint(nodes, (WALKS,))) for _ in count())
    return (each[0] if isinstance(each, tuple) else each for each in tables)


def walk_loader(turn: Turn) -> Any:
    module = import_module(f"{turn.library}.nn")
    if turn.race == "metapath2vec":
        edges, sizes = (
            (turn.view().edge_index_dict, None) if turn.is_ours else turn.metapath_graph()
        )
        model = module.MetaPath2Vec(edges, 1, METAPATH, num_nodes_dict=sizes, **METAPATH2VEC)
    else:
        edge_index = turn.view().edge_index if turn.is_ours else turn.array("edge_index")
        model = module.Node2Vec(edge_index, 1, **NODE2VEC)
    return model.loader(**WALK_BATCHES)


def sizes_of(batch: Any) -> Figures:
    if isinstance(batch, torch.Tensor):
        # Counting the steps of every walk would weigh on the fastest contestant.
        return {"steps": float((batch[::64, 1:] >= 0).sum()) * 64}
    if isinstance(batch, list | tuple):
        return {"positive windows": len(batch[0]), "negative windows": len(batch[1])}
    edges = {"edges": batch.edge_index.shape[1]}
    return edges if batch.x is None else {"nodes": len(batch.x)} | edges


def timed(turn: Turn, batches: Any) -> Figures:
    if turn.workers:
        # PyG's loaders are all DataLoaders, so this gives them workers without a second set-up.
        batches = torch.utils.data.DataLoader(
            batches.dataset,
            batch_sampler=batches.batch_sampler,
            collate_fn=batches.collate_fn,
            num_workers=turn.workers,
            persistent_workers=True,
        )
    sizes: list[Figures] = []
    stream = map(sizes.append, map(sizes_of, endless(batches)))
    in_flight = OUR_GROUP if turn.is_ours else turn.workers or 1
    in_flow(stream, in_flight, turn.seconds / 4)
    taken, seconds = in_flow(stream, in_flight, turn.seconds)
    return {"ms": 1e3 * seconds / taken} | {key: mean(of[key] for of in sizes) for key in sizes[0]}


def first_use(turn: Turn) -> Figures:
    """Each turn opens the store anew, so that the engine has no index yet."""
    import hopfeed
    from torch_geometric.data import Data
    from torch_geometric.index import index2ptr
    from torch_geometric.utils import sort_edge_index

    module = import_module(f"{turn.library}.transforms")
    if turn.is_ours:
        data = turn.view()
    else:
        nodes = len(turn.array("offsets")) - 1
        data = Data(edge_index=load(turn.graph, ("edge_index",))[0], num_nodes=nodes)
        if turn.race == "out-edges":
            data.weight = turn.array("weight")
    started, result = time.perf_counter(), data
    if turn.race == "RandomLinkSplit":
        # Parallel edges are links of their own, so neither side pairs an edge with its reverse.
        result = module.RandomLinkSplit(0.01, 0.01, False, add_negative_train_samples=False)(data)[
            0
        ]
    elif turn.race != "out-edges":
        result = getattr(module, turn.race)()(data)
    elif turn.is_ours:
        hopfeed.random_walk(data, [0], 1, weight_attr="weight")
    else:
        index2ptr(sort_edge_index(data.edge_index, data.weight, nodes)[0][0], nodes)
    figures = {"ms": 1e3 * (time.perf_counter() - started), "edges": result.num_edges}
    if turn.is_ours:
        data.close()
    return figures


MAKERS = {each.__name__: each for each in (subgraph_loader, page_ranks, walks, walk_loader)}


def main() -> None:
    warnings.simplefilter("ignore")
    made: dict[Any, Any] = {}
    for message in map(json.loads, sys.stdin):
        answer: Figures = {}
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        if message is None:
            made.clear()
        elif (turn := Turn(**message)).kind == "first_use":
            answer = first_use(turn)
        else:
            if (key := (turn.library, turn.int32)) not in made:
                made[key] = MAKERS[turn.kind](turn)
            if turn.workers:
                torch.set_num_threads(1)
            answer = timed(turn, made[key])
        # Workers and requests in flight end with their iterator, which may be in a cycle.
        gc.collect()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
