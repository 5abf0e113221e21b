"""Shards give a single server's batches and columns, bit for bit, also while one is away."""

from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pytest
import torch
from fault_support import connect, digest, digests, loader_of, until_used
from hetero_support import CITES
from hopfeed import BlockLoader, LinkBlockLoader, LinkNeighborLoader, NeighborLoader
from inference_support import as_trained, assert_same
from sampling_support import EDGES, FOLLOWS, NODES, RATES, once
from shard_support import NAMES, SHARDS, Group, build_stores, copy_shards
from support import Server, eventually, needs_pyg
from transfer_support import NO_VENUES, QUANTIZED, bits

pytestmark = once

CHUNKS = "--chunk-bytes=2000"
TIMED = {"time_attr": "at", "input_time": "born"}
PAIRS = EDGES["edge_index"][:, :40]
STRICT = {"neg_sampling": "binary", "strict_negatives": True}
TRIPLETS = {"mode": "triplet", "amount": 2, "dst_weight": "fame"}
LINK_TIMES = {"time_attr": "at", "edge_label_time": "at", "time_strict": True}


def nodes(graph, fanouts=(3, 2), **options):
    return graph, NeighborLoader, fanouts, options


def links(graph, edge_label_index, **options):
    return graph, LinkNeighborLoader, (3, 2), {"edge_label_index": edge_label_index} | options


def blocks(graph, fanouts=(2, 3), **options):
    return graph, BlockLoader, fanouts, options


def link_blocks(graph, edge_label_index, **options):
    return graph, LinkBlockLoader, (2, 3), {"edge_label_index": edge_label_index} | options


LOADERS = {
    "every dtype": nodes("plain", input_nodes="val_mask"),
    "repeated seeds": nodes("random", input_nodes=[39, 0, 39, 20, 0]),
    "no hop": nodes("random", []),
    "all neighbours": nodes("random", [-1, -1]),
    "replacement": nodes("random", [9, 2], replace=True),
    "disjoint": nodes("random", disjoint=True),
    "a rank": nodes("random", rank=2, world_size=3),
    "seeds by weight": nodes("random", input_nodes="chosen", input_weight="fame"),
    "fewer nodes than partitions": nodes("star"),
    "gaps in the ids": nodes("looped_gaps"),
    "weights": nodes("random", weight_attr="w"),
    "zero weights": nodes("undirected", weight_attr="stars", replace=True),
    "a mask": nodes("random", edge_mask="train"),
    "a mask without its reverses": nodes("both_ways", edge_mask="train", mask_reverses=False),
    "time": nodes("random", **TIMED),
    "time in order": nodes("by_time", time_window=200, time_strict=True, **TIMED),
    "the latest": nodes("random", temporal_strategy="last", **TIMED),
    "the latest in order": nodes("by_time", temporal_strategy="last", weight_attr="w", **TIMED),
    "node time": nodes("random", time_attr="born"),
    "labor": nodes("random", method="labor"),
    "labor by weight": nodes("random", method="labor", layer_dependency=True, weight_attr="w"),
    "ranks": nodes("random", method="ppr", weight_attr="w", edge_mask="train", cache=0.2),
    "induced ranks in time": nodes("by_time", method="ppr", subgraph_type="induced", **TIMED),
    "ranks by type": blocks("market", input_nodes="item", method="ppr"),
    "ranks of links": links("random", PAIRS, method="ppr", exclude="reverse"),
    "induced": nodes("random", subgraph_type="induced", edge_mask="train"),
    "induced in time": nodes("by_time", subgraph_type="induced", **TIMED),
    "bidirectional": nodes("random", subgraph_type="bidirectional"),
    "seed edges": nodes("random", seed_edges=True),
    "supplied weights": nodes("random", weight_attr=torch.from_numpy(EDGES["w"] ** 2)),
    "a supplied mask": nodes("random", edge_mask=torch.from_numpy(EDGES["stars"] > 0)),
    "supplied times": nodes(
        "random", time_attr={"node": torch.from_numpy(600 - NODES["born"])}, input_time="born"
    ),
    **{dtype: nodes("plain", input_nodes="val_mask", transfer_dtype=dtype) for dtype in QUANTIZED},
    "a cache": nodes("plain", input_nodes="val_mask", cache=0.2),
    "a mean": nodes("plain", input_nodes="val_mask", aggregate="mean"),
    "a quantized sum behind a cache": nodes(
        "plain", input_nodes="val_mask", aggregate="sum", cache=0.2, transfer_dtype="int8"
    ),
    "types": nodes("market", input_nodes="item"),
    "seeds of two types": nodes("typed", input_nodes={"paper": range(30), "tag": [6, 0]}),
    "types with rules": nodes(
        "market",
        input_nodes="user",
        weight_attr="w",
        edge_mask="train",
        reverse_edge_types={"sells": None},
        **TIMED,
    ),
    "mirrored types": nodes("market", input_nodes="user", subgraph_type="bidirectional"),
    "means by type": nodes("typed", NO_VENUES, input_nodes="paper", aggregate="mean", cache=0.5),
    "given links": links("random", PAIRS, neg_sampling="binary", exclude="reverse"),
    "all links": links("undirected", None, edge_label="stars", exclude="self"),
    "a split of links": links("both_ways", "test", edge_mask="train"),
    "a supplied split of links": links("random", torch.from_numpy(EDGES["stars"] == 1)),
    "strict negatives": links("random", PAIRS, **STRICT),
    "strict negatives in time": links("by_time", "test", **STRICT, **LINK_TIMES),
    "triplets by weight": links("random", "test", neg_sampling=TRIPLETS, strict_negatives=True),
    "negatives by node time": links(
        "random", PAIRS, neg_sampling="binary", time_attr="born", edge_label_time=EDGES["at"][:40]
    ),
    "typed links": links("market", (RATES, "test"), edge_mask="train", exclude="reverse", **STRICT),
    "blocks": blocks("plain", input_nodes="val_mask", cache=0.2, transfer_dtype="float16"),
    "labor blocks": blocks("random", method="labor"),
    "blocks with a mean": blocks(
        "typed", NO_VENUES, input_nodes={"paper": range(30)}, aggregate="mean"
    ),
    "kept means": blocks("random", history=["x", "x"], edge_mask="train"),
    "means in time": blocks("by_time", history=["x", None], **TIMED),
    "link blocks": link_blocks("market", (FOLLOWS, "test"), exclude="reverse", **STRICT),
    "link blocks by id": link_blocks("typed", {CITES: torch.arange(59, 0, -2)}),
}

READS = {
    "rows": ("plain", lambda data: [data[name][[499, 0, 250, 0]] for name in ("x", "cube", "y")]),
    "a range": ("plain", lambda data: data.brain[90:420]),
    "a whole column": ("plain", lambda data: data.flags[:]),
    "a split": ("plain", lambda data: data.get_idx_split()["train"][:]),
    "edges by id": ("plain", lambda data: data.edge_index[:, [3999, 7, 2000, 7]]),
    "edge rows by id": ("plain", lambda data: data.edge_attr[[3999, 7, 2000, 7]]),
    "all edges": ("plain", lambda data: [data.edge_index[:], data.edge_attr[:]]),
    "edges with gaps": ("looped_gaps", lambda data: [data.edge_index[:], data.w[5:150]]),
    "edges by mask": ("undirected", lambda data: data.edge_index[:, data.test]),
    "types": ("market", lambda data: [data["item"].x[:], data["rev_rates"].edge_index[:]]),
    "lookup": ("named", lambda data: data.lookup(NAMES)),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return build_stores(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def single(stores):
    with Server(*stores) as server:
        yield server


@pytest.fixture(scope="module")
def copies(stores, tmp_path_factory):
    return copy_shards(stores, tmp_path_factory.mktemp("own"))


@pytest.fixture(scope="module")
def bare(copies):
    """Its shards hold nothing twice."""
    with Group(copies, CHUNKS) as group:
        yield group.wait_for("serving")


@pytest.fixture(scope="module")
def replicating(stores, tmp_path_factory):
    """Its shards hold all edges, and some of each other's rows."""
    copies = copy_shards(stores, tmp_path_factory.mktemp("topology"), "--topology")
    with Group(copies, "--hot-rows=1MiB") as group:
        yield group.wait_for("hot_row_bytes")


@pytest.fixture(scope="module")
def relay(copies):
    with Group(copies, "--relay") as group:
        yield group.wait_for("serving")


@pytest.fixture(params=["bare", "replicating"])
def group(request):
    return request.getfixturevalue(request.param)


def epoch(server, name):
    graph, make, fanouts, options = LOADERS[name]
    with server.connect(graph=graph, format="torch") as data:
        if isinstance(seeds := options.get("input_nodes"), str) and seeds not in data.node_types:
            options = options | {"input_nodes": data[seeds]}
        return bits(make(data, fanouts, batch_size=24, shuffle=True, seed=1, **options))


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_batches_of_a_single_server(single, group, name):
    shard = group.shards[list(LOADERS).index(name) % SHARDS]
    expected = epoch(single, name)
    assert expected
    assert epoch(shard, name) == expected


@pytest.mark.parametrize("name", READS)
def test_a_read_gives_the_values_of_a_single_server(single, group, name):
    graph, read = READS[name]
    expected = bits(read(single.connect(graph=graph, format="torch")))
    for shard in group.shards:
        with shard.connect(graph=graph, format="torch") as data:
            assert bits(read(data)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": 0.3},
        {"transfer_dtype": "int8", "cache": 0.3, "aggregate": "mean"},
        {"transfer_dtype": "int4", "dequantize": False},
        {"transfer_dtype": "int4", "cache": 0.3, "fixed_shapes": True},
    ],
)
def test_large_batches_come_from_the_owners_unless_the_shards_relay(single, bare, relay, options):
    def wide_epoch(server):
        with server.connect(graph="ballast", format="torch") as data:
            loader = NeighborLoader(data, [4, 4], batch_size=250, shuffle=True, seed=1, **options)
            return bits(loader), loader.stats

    expected, _ = wide_epoch(single)
    assert wide_epoch(bare.shards[1])[0] == expected
    eventually(lambda: wide_epoch(bare.shards[1])[1].relayed_bytes == 0)
    before = relay.peer_bytes("rows")
    assert wide_epoch(relay.shards[1])[0] == expected
    assert relay.peer_bytes("rows") - before > 100_000


def test_rows_from_the_owners_do_not_pass_between_shards(bare):
    def passed():
        before = bare.peer_bytes("rows")
        with bare.shards[0].connect(graph="ballast") as data:
            assert list(NeighborLoader(data, [4], batch_size=250, node_columns=["x"]))
        return bare.peer_bytes("rows") - before

    eventually(lambda: passed() < 100_000)


def test_original_ids_come_back_from_every_shard(bare):
    for shard in bare.shards:
        with shard.connect(graph="named") as data:
            assert list(data.original_ids(data.lookup(NAMES))) == NAMES


def test_replication_cuts_the_bytes_between_shards(bare, replicating):
    def cost(group):
        before = np.array([group.peer_bytes(kind) for kind in ("picks", "rows")])
        # So few rows are always relayed.
        with group.shards[0].connect(graph="plain") as data:
            assert list(NeighborLoader(data, [3, 2], batch_size=24, seed=1, node_columns=["x"]))
        return [group.peer_bytes(kind) for kind in ("picks", "rows")] - before

    (picks, rows), (fewer_picks, fewer_rows) = cost(bare), cost(replicating)
    assert picks > fewer_picks == 0
    assert rows > fewer_rows > 0


def test_a_fault_in_a_peers_part_is_the_requests_own_error(single, group):
    """It is not taken for a peer that is down, and asked for again until the deadline."""
    for server in (single, group.shards[0]):
        data = server.connect(graph="flawed")
        with pytest.raises(hopfeed.ArgumentError, match="badness"):
            list(NeighborLoader(data, [2], [0], weight_attr="badness"))
        with pytest.raises(hopfeed.OutOfRangeError, match="float16"):
            list(NeighborLoader(data, [2], [0], transfer_dtype="float16"))


def test_history_is_refused(bare):
    with pytest.raises(hopfeed.ArgumentError, match="shard"):
        hopfeed.History(bare.shards[1].connect(graph="plain"), "hidden", 4)


def inferred(server, family, **options):
    import torch_geometric.nn

    with server.connect(graph="random", format="torch") as data:
        make = getattr(torch_geometric.nn, family)
        model = as_trained(lambda: make(data.num_features, 8, 3, 4))
        return hopfeed.infer(model, data, batch_size=16, batch_edges=60, **options).values


@needs_pyg
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GraphSAGE", {}),
        ("GCN", {"edge_mask": "train", "input_nodes": [39, 0, 20]}),
        ("GCN", {"inputs": {"edge_weight": "w"}}),
        ("GAT", {}),
    ],
)
def test_inference_gives_the_results_of_a_single_server(single, group, family, options):
    assert_same(inferred(group.shards[1], family, **options), inferred(single, family, **options))


@pytest.fixture(scope="module")
def quiet(single):
    return digests(loader_of(single.connect(graph="plain")))


@pytest.fixture
def fragile(copies):
    """A group for one test to break."""
    with Group([own[:1] for own in copies], CHUNKS, "--peer-timeout=1s") as group:
        yield group.wait_for("serving")


@pytest.mark.parametrize("asked", [[0], [0, 1, 2]], ids=["a peer", "a shard that is asked"])
def test_an_epoch_goes_on_when_a_killed_shard_returns(fragile, quiet, asked):
    servers = [fragile.shards[index] for index in asked]
    loader = loader_of(until_used(connect(*servers), *servers))
    with ThreadPoolExecutor() as trainer:
        found = trainer.submit(digests, loader, {5: fragile.shards[1].kill})
        eventually(lambda: loader.stats.retries and fragile.shards[0].metric("peers_down"))
        assert not found.done()
        fragile.start(1)
        assert found.result() == quiet


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_an_epoch_goes_on_at_another_group(fragile, replicating, quiet, fault):
    servers = (fragile.shards[0], fragile.shards[1], replicating.shards[2])
    loader = loader_of(until_used(connect(*servers, graph="plain"), *servers))
    assert digests(loader, {5: getattr(fragile.shards[2], fault)}) == quiet
    eventually(lambda: fragile.shards[0].metric("serving") == 0)


@needs_pyg
def test_inference_loses_nothing_when_every_shard_restarts(single, fragile, monkeypatch):
    from torch_geometric.nn import GCN

    data, tables = fragile.shards[0].connect(format="torch"), hopfeed._inference.tables.Tables
    model = as_trained(lambda: GCN(data.num_features, 8, 3, 4))
    expected = hopfeed.infer(model, single.connect(graph="plain", format="torch")).values
    keep_only, waiting = tables.keep_only, list(range(SHARDS))

    def restart_one_after_a_pass(*arguments):
        keep_only(*arguments)
        if waiting:
            fragile.shards[waiting[-1]].kill()
            fragile.start(waiting.pop())

    monkeypatch.setattr(tables, "keep_only", restart_one_after_a_pass)
    assert_same(hopfeed.infer(model, data).values, expected)
    assert not waiting


def test_the_error_names_the_shard_that_stays_down(fragile, quiet):
    loader = loader_of(connect(fragile.shards[0]), timeout=2, prefetch=0)
    batches = iter(loader)
    fragile.shards[2].kill()
    with pytest.raises(hopfeed.UnavailableError, match="shard 2"):
        next(batches)
    fragile.start(2)
    fragile.wait_for("serving")
    assert digest(next(batches)) == quiet[0]
