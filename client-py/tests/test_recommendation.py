"""`hopfeed.relbench.LinkNeighborLoader`, against the tables and against RelBench's own."""

import inspect
import json
from collections import Counter
from types import SimpleNamespace

import hopfeed
import numpy as np
import pytest
import torch
from hetero_support import contents
from hopfeed.relbench import LinkNeighborLoader
from support import check_batch, needs_pyg_lib, python
from task_support import (
    CUSTOMERS,
    NEXT,
    PRODUCTS,
    WHEN,
    WHO,
    check_past,
    dates,
    link_task,
    pyg_shop,
    subgraphs,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LINKS = {(a, b, t) for a, own, t in zip(WHO, NEXT, WHEN, strict=True) for b in own}


def loader_of(data, **options):
    return LinkNeighborLoader(data, [-1], link_task(data), **{"batch_size": 8, "seed": 1} | options)


def triples(steps):
    """For each step, its rows of (source, positive, negative, time)."""
    found = []
    for step in steps:
        seeds = [
            batch[key] for batch, key in zip(step, ("customer", "product", "product"), strict=True)
        ]
        for batch, own in zip(step, seeds, strict=True):
            check_past(batch, "customer" if own is seeds[0] else "product")
            assert own.input_id.tolist() == own.n_id[: own.batch_size].tolist()
            assert own.seed_time.tolist() == seeds[0].seed_time.tolist()
        columns = [*(own.input_id.tolist() for own in seeds), seeds[0].seed_time.tolist()]
        found.append(list(zip(*columns, strict=True)))
    assert {(a, b, t) for step in found for a, b, _, t in step} <= LINKS
    return found


def visited(steps):
    return Counter((row[0], row[3]) for step in steps for row in step)


def test_an_epoch_has_each_row_with_a_target_and_a_negative(shop):
    loader = loader_of(shop, shuffle=True)
    first, second = triples(loader), triples(loader)
    assert visited(first) == visited(second) == Counter(zip(WHO, WHEN, strict=True))
    assert first != second
    assert (len(loader), loader.stats.batches) == (12, 24)
    assert triples(loader_of(shop, shuffle=True, prefetch=0)) == first


def test_the_three_batches_share_a_cache_and_a_transform(data, graph):
    task = hopfeed.TaskTable(
        data, {"a": range(100), "b": range(100, 200)}, id="a", label="b", target_type="node"
    )
    options = {"batch_size": 16, "cache": 0.3, "transform": lambda batch: [batch]}
    loader = LinkNeighborLoader(data, [3, 3], task, **options)
    for [sources], [positives], [negatives] in loader:
        assert (positives.input_id == sources.input_id + 100).all()
        for batch in (sources, positives, negatives):
            check_batch(graph, batch)
    assert loader.stats.hit_rate > 0.3


def test_targets_and_negatives_are_uniform(shop):
    rows = {"who": [CUSTOMERS[0]] * 6000, "next": [PRODUCTS[[3, 5, 5, 7]]] * 6000}
    task = hopfeed.TaskTable(
        shop, rows, "customer", id="who", time=False, label="next", target_type="product"
    )
    [(_, *batches)] = LinkNeighborLoader(shop, [0], task, num_dst_nodes=10, batch_size=6000, seed=0)
    for batch, nodes in zip(batches, ([3, 5, 7], list(range(10))), strict=True):
        found, counts = np.unique(batch["product"].n_id, return_counts=True)
        assert found.tolist() == nodes
        assert np.abs(counts - counts.mean()).max() < 4 * np.sqrt(counts.mean())


@pytest.mark.parametrize("world_size", [1, 3])
def test_batches_of_one_time_are_full_and_leave_out_other_rows_each_epoch(shop, world_size):
    options = {"share_same_time": True, "world_size": world_size}
    loaders = [loader_of(shop, rank=rank, **options) for rank in range(world_size)]
    epochs = [[step for loader in loaders for step in triples(loader)] for _ in range(2)]
    for steps in epochs:
        assert len(steps) == world_size * len(loaders[0]) == (10 if world_size == 1 else 12)
        assert all(len({row[3] for row in step}) == 1 for step in steps)
        assert world_size > 1 or {len(step) for step in steps} == {8}
        assert visited(steps).total() == 80
        assert visited(steps) <= Counter(zip(WHO, WHEN, strict=True))
    assert visited(epochs[0]) != visited(epochs[1])
    assert [step[0][3] for step in epochs[0]] != [step[0][3] for step in epochs[1]]


@pytest.mark.parametrize("order", ["shuffle", "share_same_time"])
def test_a_checkpoint_resumes_with_the_same_triples(shop, order):
    loader, resumed = (loader_of(shop, seed=None, **{order: True}) for _ in range(2))
    list(loader)
    steps = iter(loader)
    next(steps)
    state = json.loads(json.dumps(loader.state_dict()))
    resumed.load_state_dict(state)
    assert [contents(step) for step in resumed] == [contents(step) for step in steps]
    with pytest.raises(hopfeed.ArgumentError, match="num_dst_nodes"):
        loader_of(shop, seed=None, num_dst_nodes=5, **{order: True}).load_state_dict(state)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"src_nodes": torch.tensor([0, 1])}, "src_nodes is a pair"),
        ({"dst_nodes": None}, "dst_nodes is a pair"),
        ({"dst_nodes": ("product", torch.eye(2))}, "sparse"),
        ({"dst_nodes": ("product", torch.eye(3).to_sparse())}, "each of 2 sources"),
        ({"dst_nodes": ("product", torch.eye(2, 1).to_sparse())}, r"no target to draw: \[1\]"),
        ({"dst_nodes": ("product", torch.ones(2, 21).to_sparse())}, "targets in dst_nodes"),
        ({"num_dst_nodes": 21}, "has 20 nodes"),
        ({"src_time": None}, "time_attr needs src_time"),
        ({"time_attr": None}, "src_time needs time_attr"),
        ({"src_time": WHEN}, "90 entries"),
        ({"share_same_time": True, "batch_size": 3}, "lower batch_size"),
        ({"share_same_time": True, "sampler": [0]}, "combined with sampler"),
        ({"fixed_shapes": True}, "no fixed_shapes"),
    ],
)
def test_bad_arguments_are_refused(shop, changed, message):
    arguments = {"src_nodes": ("customer", [0, 1]), "src_time": WHEN[:2], "time_attr": "time"}
    arguments["dst_nodes"] = ("product", torch.eye(2).to_sparse())
    assert len(list(LinkNeighborLoader(shop, [1], **arguments))) == 2
    with pytest.raises(hopfeed.Error, match=message):
        LinkNeighborLoader(shop, [1], **arguments | changed)


def test_the_module_imports_no_framework():
    code = "import sys, hopfeed.relbench; print({'relbench', 'torch', 'pandas'} & {*sys.modules})"
    assert python(code).strip() == "set()"


@needs_pyg_lib
@pytest.mark.parametrize("share_same_time", [False, True])
def test_it_gives_the_batches_of_relbenchs_loader(shop_server, share_same_time):
    pytest.importorskip("relbench")
    import pandas as pd
    from relbench.base import Table
    from relbench.modeling import graph, loader
    from torch_geometric.sampler import NodeSamplerInput

    names = [
        list(inspect.signature(each).parameters)[:-1]
        for each in (LinkNeighborLoader, loader.LinkNeighborLoader)
    ]
    assert names[0] == names[1]

    def table(sources, targets):
        columns = {"at": dates(WHEN).astype("M8[ns]"), "who": sources, "next": targets}
        return Table(pd.DataFrame(columns), {"next": "product", "who": "customer"}, time_col="at")

    task = SimpleNamespace(
        src_entity_col="who",
        src_entity_table="customer",
        dst_entity_col="next",
        dst_entity_table="product",
    )
    options = {"share_same_time": share_same_time, "shuffle": not share_same_time}
    options |= {"num_neighbors": [-1, -1], "time_attr": "time", "batch_size": 16, "num_workers": 0}
    given = graph.get_link_train_table_input(table(WHO, NEXT), task, 20)._asdict()
    theirs = loader.LinkNeighborLoader(data=pyg_shop(), **given, **options)
    with shop_server.view(format="pyg") as data:
        steps = list(LinkNeighborLoader(data=data, **given, **options, seed=3))
        by_ids = hopfeed.TaskTable(data, table(CUSTOMERS[WHO], [PRODUCTS[each] for each in NEXT]))
        by_table = LinkNeighborLoader(data, src_nodes=by_ids, **options, seed=3)
        assert list(map(contents, by_table)) == list(map(contents, steps))
    assert len(steps) == len(theirs)
    samplers = [theirs.src_loader, theirs.dst_loader, theirs.dst_loader]
    for step in steps:
        for batch, sampler in zip(step, samplers, strict=True):
            key = sampler.input_data.input_type
            seeds = batch[key]
            nodes = NodeSamplerInput(seeds.input_id, seeds.input_id, seeds.seed_time, key)
            expected = sampler.get_neighbors(nodes)
            assert subgraphs(batch) == subgraphs(expected)
            assert set(expected[key].keys()) <= set(seeds.keys())
            assert seeds.batch_size == expected[key].batch_size
