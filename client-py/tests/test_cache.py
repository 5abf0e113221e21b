import contextlib
import gc
import os
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed._base.memory import _left_in_cgroups, free_bytes, parse_size
from hopfeed._batches import caching, row_cache
from hopfeed._loaders.plan import Plan
from support import Server, eventually
from transfer_support import FLOATS, GRAPH, LOADERS, QUANTIZED, bits, loader, quantized

ROW = 37 * 4


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(row_cache, "_READ_ROWS", 90)


def of_x(data, **options):
    return loader(data, **{"node_columns": ["x"], "edge_columns": []} | options)


@pytest.mark.parametrize("dtype", [None, *QUANTIZED])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_cache_changes_no_bit(connect, kind, dtype):
    graph = LOADERS[kind][0]
    dtypes = dict.fromkeys(FLOATS if graph == "plain" else ["x"], dtype)
    expected = bits(plain := loader(connect(graph), kind, transfer_dtype=dtypes))
    assert (
        bits(cached := loader(connect(graph), kind, transfer_dtype=dtypes, cache=0.1)) == expected
    )
    assert cached.stats.bytes == plain.stats.bytes - cached.stats.hit_bytes < plain.stats.bytes
    named = connect(graph).to("cpu", "x", "y", "brain")
    assert bits(loader(named, kind, transfer_dtype=dtypes, cache=0.3)) == expected


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("size", [ROW, 0.001, 0.5, 1.0, "1GB"])
def test_any_size_will_do_for_numpy_and_with_aggregates(connect, size, dtype):
    data, options = connect(format="numpy"), {"transfer_dtype": dtype, "aggregate": "mean"}
    cached = of_x(data, cache=size, **options)
    assert bits(cached) == bits(of_x(data, **options))
    assert (cached.stats.hit_rate == 1) == (size in (1.0, "1GB"))


@pytest.mark.parametrize(
    "options",
    [
        {"time_attr": "y"},
        {"weight_attr": "w", "edge_mask": GRAPH["edge_attr"][:, 0] > 0},
        {"input_weight": torch.arange(40.0)},
        {"input_nodes": "mask", "input_weight": "y", "num_samples": 50},
        {"input_nodes": None, "batch_size": 200, "rank": 1, "world_size": 2},
        {"batch_sampler": [[3, 1], [2]], "batch_size": 1, "shuffle": False},
        {"subgraph_type": "induced"},
        {"input_nodes": []},
        {"kind": "links", "time_attr": "y", "edge_label_time": torch.full((40,), 4)},
        {"kind": "links", "exclude": "self", "strict_negatives": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_it_combines_with_the_ways_to_sample(connect, options):
    data = connect()
    data.w = GRAPH["edge_attr"][:, 1].abs()
    if options.get("input_nodes") == "mask":
        options = options | {"input_nodes": data.train_mask}
    assert bits(of_x(data, cache=0.2, **options)) == bits(of_x(data, **options))


def test_the_fill_is_within_the_size_counted_apart_and_done_once(connect):
    cached = of_x(connect(), cache=0.2, transfer_dtype="int8")
    assert cached.stats.fill_bytes == 0
    for _ in range(2):
        # An edit of one batch must not reach the next.
        for batch in cached:
            assert batch.x.isfinite().all()
            batch.x.fill_(torch.inf)
        assert cached.stats.fill_bytes == 100 * (37 + 4)
    assert cached.stats.hit_bytes + cached.stats.missed_bytes == cached.stats.nodes * (37 + 4)
    assert cached.stats.hit_rate > 0.3
    assert cached.stats.fill_seconds > 0
    assert f"cache hits {cached.stats.hit_rate:.0%}" in str(cached.stats)
    sized = of_x(connect(), cache="10kB")
    next(iter(sized))
    assert sized.stats.fill_bytes == 10_000 // ROW * ROW


def test_it_follows_the_view(connect):
    data = connect()
    cached = of_x(data, cache=0.2)
    list(cached)
    data.x = data.double
    for batch in cached:
        assert torch.equal(batch.x, GRAPH["double"][batch.n_id])


def test_named_columns_are_kept_whole_once_for_a_connection(connect):
    data = connect().to("cpu", "x", "y")
    first, second = (of_x(data, node_columns=["x", "y"], seed=seed) for seed in (1, 2))
    for batch in (*first, *second):
        assert torch.equal(batch.x, GRAPH["x"][batch.n_id])
        assert torch.equal(batch.y, GRAPH["y"][batch.n_id])
    assert (first.stats.fill_bytes, second.stats.fill_bytes) == (500 * (ROW + 8), 0)
    assert second.stats.bytes == 4 * second.stats.nodes + 12 * second.stats.edges
    # Rows of another dtype are other rows.
    options = {"transfer_dtype": "int8", "aggregate": "sum"}
    assert bits(of_x(data, **options)) == bits(of_x(connect(), **options))
    list(without := of_x(data, cache=0))
    assert without.stats.hit_bytes == 0


@pytest.mark.parametrize("name", ["x", "double", "again"])
def test_a_column_with_several_names_is_kept_under_any(connect, name):
    data = connect()
    data.again = data.x = data.double
    kept = of_x(data.to("cpu", name), node_columns=["x", "double", "again"])
    for batch in kept:
        assert all(torch.equal(batch[each], GRAPH["double"][batch.n_id]) for each in ("x", name))
    assert (kept.stats.fill_bytes, kept.stats.hit_rate) == (500 * 2 * ROW, 1)


@pytest.mark.parametrize(
    ("groups", "limits", "left"),
    [
        # Slurm's limit is on the job, above the task's own group.
        ("0::/job/task", {"job/memory.max": 900, "job/task/memory.max": "max"}, [800]),
        ("0::/", {"memory.max": 700}, [600]),
        ("0::/unit", {"unit/memory.max": "max", "unit/memory.high": 400}, [300]),
        ("4:cpu,memory:/job", {"memory/job/memory.limit_in_bytes": 500}, [300]),
        ("5:cpu:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 500}, [300]),
        # Docker on cgroups 1 names a group that the container's mount lacks.
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 500}, [300]),
        ("0::/mine", {"other/memory.max": 900}, []),
    ],
)
def test_free_memory_heeds_the_limit_of_a_job_or_container(tmp_path, groups, limits, left):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{groups}\n")
    for name, limit in limits.items():
        path = tmp_path / "sys/fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
        path.with_name("memory.stat").write_text("anon 100\nfile 50\ntotal_rss 200\n")
    assert list(_left_in_cgroups(tmp_path)) == left


def memory_at(address, count):
    """None where nothing is mapped."""
    with open("/proc/self/mem", "rb", buffering=0) as memory, contextlib.suppress(OSError):
        return os.pread(memory.fileno(), count, address)


def test_a_loader_dropped_within_an_epoch_frees_its_cache_at_once(wide_server):
    with wide_server.view() as data:
        cached = hopfeed.NeighborLoader(data, [10, 10], batch_size=256, cache=0.2)
        next(iter(cached))
        [(address, row)] = [
            (each.rows.ctypes.data, each.rows[0].tobytes())
            for each in cached._caching._caches.values()
        ]
        assert memory_at(address, len(row)) == row
        gc.disable()
        try:
            del cached
            eventually(lambda: memory_at(address, len(row)) != row)
        finally:
            gc.enable()


@pytest.mark.parametrize(("free", "ranks", "filled"), [(4, 1, 500), (3.9, 1, 50), (4, 2, 50)])
def test_a_named_column_that_does_not_fit_is_left_to_the_cache(
    connect, monkeypatch, free, ranks, filled
):
    assert free_bytes(None) > 0
    monkeypatch.setattr(caching, "free_bytes", lambda device: free * 500 * ROW)
    cached = of_x(connect().to("cpu", "x"), cache=0.1, rank=0, world_size=ranks)
    next(iter(cached))
    assert cached.stats.fill_bytes == filled * ROW


def test_a_cache_larger_than_the_free_memory_is_refused(connect, monkeypatch):
    monkeypatch.setattr(caching, "free_bytes", lambda device: 99 * ROW)
    with pytest.raises(hopfeed.LimitError, match=f"{100 * ROW:,} bytes"):
        iter(of_x(connect(), cache=0.2))


def test_neither_a_pickle_nor_a_state_holds_it(connect):
    cached = of_x(connect().to("cpu", "y"), node_columns=["x", "y"], cache=1.0)
    next(iter(cached))
    state, pickled = cached.state_dict(), pickle.dumps(cached)
    assert len(pickled) < cached.stats.fill_bytes / 4
    plain, copy = of_x(connect(), node_columns=["x", "y"]), pickle.loads(pickled)
    for each in (plain, copy):
        each.load_state_dict(state)
    assert bits(copy) == bits(plain)
    assert copy.stats.missed_bytes == 0


def test_a_restarted_server_is_told_the_set_again(transfer_stores):
    with Server(transfer_stores[0]) as first:
        cached = of_x(first.connect(), cache=0.2)
        expected = bits(cached)
    filled = cached.stats.fill_bytes
    with Server(transfer_stores[0], port=first.port):
        cached.set_epoch(0)
        assert bits(cached) == expected
    assert cached.stats.fill_bytes == filled


def test_an_engine_that_leaves_out_other_rows_is_an_error(connect, monkeypatch):
    make = row_cache.NodeSet.__init__

    def with_other_nodes_sent(self, owner, nodes):
        make(self, owner, np.arange(owner.count))
        sent = self.uploaded
        make(self, owner, nodes)
        self.uploaded = sent

    monkeypatch.setattr(row_cache.NodeSet, "__init__", with_other_nodes_sent)
    with pytest.raises(hopfeed.ServerError, match="the cache lacks"):
        list(of_x(connect(), cache=0.2))


@pytest.mark.parametrize("dtype", [None, *QUANTIZED])
@pytest.mark.parametrize(
    "nodes",
    [[], [0], [499], [63, 64], range(64, 192), range(1, 500), np.arange(500) ** 2 % 499],
    ids=["none", "first", "last", "across words", "whole words", "all but one", "scattered"],
)
def test_the_rows_of_any_set_are_found_as_a_search_finds_them(connect, monkeypatch, nodes, dtype):
    nodes = np.unique(np.array(nodes, np.int64))
    monkeypatch.setattr(Plan, "_ask_hottest", lambda *_: {"node": nodes})
    cached = of_x(connect(), input_nodes=None, batch_size=170, cache=0.2, transfer_dtype=dtype)
    expected, hits = quantized(GRAPH["x"], dtype) if dtype else GRAPH["x"], 0
    for batch in cached:
        assert bits(batch.x) == bits(expected[batch.n_id])
        hits += np.isin(batch.n_id, nodes).sum()
    assert cached.stats.hit_bytes == hits * {None: ROW, "int8": 37 + 4, "int4": 19 + 4}.get(
        dtype, ROW // 2
    )


def test_sizes():
    sizes = ["2GB", "1.5 GiB", "512mb", "64k", "100", "GB", "2iB"]
    assert list(map(parse_size, sizes)) == [2e9, 3 << 29, 512e6, 64e3, 100, None, None]
