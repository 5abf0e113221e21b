"""`seed_edges=True`, against a plain scan of the graph's edges."""

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed._batches import delivery
from sampling_support import (
    EDGES,
    FOLLOWS,
    MARKET,
    RATED,
    RATES,
    as_pairs,
    assert_refused,
    epoch,
    once,
)
from support import Server

pytestmark = once


def expected_pairs(edge_index, sources, seeds, targets):
    """Rows of the batch. As in `edge_index`, edges from a repeated seed point at its first row."""

    def rows(part, count):
        subgraphs = part.batch.tolist() if "batch" in part else [0] * count
        found = {}
        for row, node in enumerate(part.n_id[:count].tolist()):
            found.setdefault(node, {}).setdefault(subgraphs[row], []).append(row)
        return found

    starts, ends = rows(sources, seeds), rows(targets, len(targets.n_id))
    return sorted(
        (first, end)
        for source, target in as_pairs(edge_index)
        for subgraph, [first, *_] in starts.get(source, {}).items()
        for end in ends.get(target, {}).get(subgraph, [])
    )


def check(loader, edge_index, seeds=lambda batch: batch.batch_size):
    total = 0
    for batch in loader:
        found = batch.seed_edge_index
        assert found.dtype == batch.edge_index.dtype
        assert sorted(as_pairs(found)) == expected_pairs(edge_index, batch, seeds(batch), batch)
        total += found.shape[1]
    assert total


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"disjoint": True},
        {"replace": True},
        {"method": "labor"},
        {"subgraph_type": "induced"},
        {"subgraph_type": "bidirectional"},
        {"aggregate": "mean"},
    ],
    ids=str,
)
def test_every_edge_from_a_seed_comes_and_nothing_else_changes(server, graph, options):
    data = server.view()
    options = options | {"batch_size": 100, "shuffle": True, "seed": 0}
    loader = hopfeed.NeighborLoader(data, [3, 2], seed_edges=True, **options)
    check(loader, graph["edge_index"])
    loader.set_epoch(0)
    plain = hopfeed.NeighborLoader(data, [3, 2], **options)
    assert epoch(loader, without=["seed_edge_index"]) == epoch(plain)


@pytest.mark.parametrize("fanout", [[], [0], [-1, -1]], ids=str)
def test_any_fan_out(view, fanout):
    loader = hopfeed.NeighborLoader(view("random"), fanout, batch_size=13, seed_edges=True)
    check(loader, EDGES["edge_index"])


@pytest.mark.parametrize("disjoint", [False, True])
def test_repeated_seeds(view, disjoint):
    options = {"batch_size": 12, "disjoint": disjoint, "seed_edges": True}
    seeds = [*range(8), 3, 3, 0, 7]
    check(hopfeed.NeighborLoader(view("random"), [3, 3], seeds, **options), EDGES["edge_index"])


@pytest.mark.parametrize("rule", [{"edge_mask": "train"}, {"weight_attr": "stars"}], ids=str)
def test_only_eligible_edges_come(view, rule):
    loader = hopfeed.NeighborLoader(
        view("random"), [2], batch_size=13, seed_edges=True, mask_reverses=False, **rule
    )
    [column] = rule.values()
    check(loader, EDGES["edge_index"][:, EDGES[column] > 0])


@pytest.mark.parametrize("name", ["random", "by_time"])
def test_no_edge_is_later_than_its_seed(view, name):
    options = {"time_attr": "at", "batch_size": 13, "seed_edges": True}
    loader = hopfeed.NeighborLoader(view(name), [3, 3], None, np.full(40, 400), **options)
    check(loader, EDGES["edge_index"][:, EDGES["at"] <= 400])


def test_the_ends_of_links_are_seeds_and_excluded_links_stay_out(view):
    links, others = np.split(EDGES["edge_index"], [8], axis=1)
    options = {"batch_size": 8, "exclude": "self", "seed_edges": True}
    loader = hopfeed.LinkNeighborLoader(view("random"), [2], links, **options)
    check(loader, others, seeds=lambda batch: batch.num_sampled_nodes[0])


@pytest.mark.parametrize("disjoint", [False, True])
def test_each_edge_type_has_its_own(view, disjoint):
    options = {"batch_size": 7, "disjoint": disjoint, "seed_edges": True}
    stored = {key: each["edge_index"] for key, each in MARKET.items() if isinstance(key, tuple)}
    stored[RATED], seen = stored[RATES][::-1], set()
    for batch in hopfeed.NeighborLoader(view("market"), [2, 2], "user", **options):
        for key, edge_index in stored.items():
            sources, targets = batch[key[0]], batch[key[2]]
            expected = expected_pairs(edge_index, sources, sources.num_sampled_nodes[0], targets)
            assert sorted(as_pairs(batch[key].seed_edge_index)) == expected
            seen |= {key} if expected else set()
    assert seen == {RATES, FOLLOWS}


def test_a_hub_with_parallel_edges(tmp_path):
    spokes = np.random.default_rng(0).integers(0, 3000, 30_000)
    edge_index = np.hstack([[spokes, 0 * spokes], [0 * spokes, spokes]])
    hopfeed.build({"edge_index": edge_index, "num_nodes": 3000}, tmp_path / "hub", partitions=3)
    with Server(tmp_path / "hub", "--chunk-bytes=2000") as server:
        for seeds in ([0, 5], [5, 2999], range(2000)):
            options = {"batch_size": 2000, "seed_edges": True}
            check(hopfeed.NeighborLoader(server.view(), [4, 50], seeds, **options), edge_index)


@pytest.mark.parametrize("format", ["torch", "pyg"])
def test_they_take_the_path_to_a_device(view, format, monkeypatch):
    monkeypatch.setattr(delivery, "_is_staged", lambda device: device is not None)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": 13, "seed_edges": True, "device": device}
    batches = list(hopfeed.NeighborLoader(view("random", format), [2], **options))
    assert {batch.seed_edge_index.device.type for batch in batches} == {device}
    check([batch.to("cpu") for batch in batches], EDGES["edge_index"])


def test_blocks_refuse_them(view):
    def make():
        return hopfeed.BlockLoader(view("random"), [2], [0], seed_edges=True)

    assert_refused(make, hopfeed.ArgumentError, "no seed_edges")
