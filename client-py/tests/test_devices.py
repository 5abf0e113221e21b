"""The path to another device. The CPU stands in for one, so all but `cuda.py` runs anywhere."""

import contextlib
import copy
import threading
from itertools import product
from types import SimpleNamespace

import hopfeed
import numpy as np
import pytest
import torch
from hopfeed._base import cuda
from hopfeed._batches import delivery, staging
from transfer_support import FLOATS, GRAPH, LOADERS, bits, loader

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def device(request, monkeypatch):
    """Loaders that are given no device still take the host's path."""
    monkeypatch.setattr(delivery, "_is_staged", lambda device: device is not None)
    return request.param


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*product(LOADERS, [None, "int8"]), ("nodes", "float16"), ("typed nodes", "bfloat16")],
)
def test_a_device_gets_the_bits_that_the_host_does(connect, device, kind, dtype):
    graph = LOADERS[kind][0]
    dtypes = dict.fromkeys(FLOATS if graph == "plain" else ["x"], dtype)
    options = {"transfer_dtype": dtypes, "aggregate": "mean" if dtype == "int8" else None}
    expected = bits(loader(connect(graph), kind, **options))
    assert bits(loader(connect(graph), kind, device=device, **options)) == expected
    named = connect(graph).to(device, "x", "y")
    assert bits(loader(named, kind, device=device, cache=0.2, **options)) == expected


def test_rows_and_ids_go_up_as_they_travelled(connect, device, monkeypatch):
    copied, up = [], staging._up
    monkeypatch.setattr(staging, "_up", lambda *a: (copied.append(a[0].nbytes), up(*a))[1])
    batches = loader(connect(), device=device, transfer_dtype="int8", aggregate="sum")
    for batch in batches:
        tensors = [each for each in vars(batch).values() if torch.is_tensor(each)]
        assert {each.device.type for each in tensors} == {device}
        assert batch.x_agg.hopfeed_aggregate == "sum"
    assert sum(copied) == batches.stats.bytes


def test_ids_from_two_to_the_31_stay_positive(device):
    ids = [0, 2**31, 2**32 - 1]
    assert staging._ids(np.array(ids, np.uint32), torch.device(device)).tolist() == ids


def test_each_attribute_may_have_its_own_device(connect, device):
    data = connect()
    data.again, data.mine, data.listed = data.x, torch.arange(500), list(range(500))
    data.of_edges = torch.arange(4000)
    expected = bits(loader(data, transfer_dtype="int8"))
    for names in (["x"], ["again"], ["n_id", "mine", "e_id"], []):
        moved = copy.copy(data).to(device, *names)
        assert bits(loader(moved, transfer_dtype="int8", cache=0.5)) == expected
        batch = next(iter(loader(moved)))
        assert batch.x.data_ptr() != batch.again.data_ptr()
        assert batch.x.is_cuda == (device == "cuda" and names in (["x"], []))


def test_a_cache_filled_in_inference_mode_serves_training(connect, device):
    batches = loader(connect(), device=device, cache=1.0)
    with torch.inference_mode():
        list(batches)
    weight = torch.ones(37, device=device, requires_grad=True)
    (next(iter(batches)).x * weight).sum().backward()


def test_kept_batches_are_not_overwritten(wide_server, wide_graph, device):
    data, x = wide_server.connect(format="torch"), torch.from_numpy(wide_graph["x"])
    for options in ({}, {"cache": 0.02, "transfer_dtype": "float16"}):
        batches = hopfeed.NeighborLoader(
            data, [4, 4], range(400), batch_size=40, device=device, **options
        )
        for batch in list(batches):
            rows = x[batch.n_id.cpu()]
            assert torch.equal(batch.x.cpu(), rows.half().float() if options else rows)


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_slow_step_reads_its_own_batch(wide_server, wide_graph, has_own_stream):
    """The host drops each batch long before the GPU gets to it."""
    data, x = wide_server.connect(format="torch"), torch.from_numpy(wide_graph["x"]).cuda()
    batches = hopfeed.NeighborLoader(data, [4, 4], range(2000), batch_size=40, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) if has_own_stream else contextlib.nullcontext():
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for batch in batches:
            torch.cuda._sleep(50_000_000)
            wrong += (batch.x != x[batch.n_id]).sum()
        assert wrong.item() == 0


@pytest.mark.cuda
@needs_gpu
def test_buffers_are_pinned_and_caches_are_on_the_gpu(connect):
    data = connect().to("cuda", "x")
    pinned = data._graph.connection.pinned_pool.empty("x", (1 << 20,), np.uint8)
    assert torch.from_numpy(pinned).is_pinned()
    batches = loader(data, device="cuda", cache=0.5)
    for batch in batches:
        assert torch.equal(batch.x.cpu(), GRAPH["x"][batch.n_id.cpu()])
    assert all(each.rows.is_cuda for each in batches._caching._caches.values())


def test_the_order_of_the_calls_to_cuda(connect, monkeypatch):
    """Against a mock, so it shows only what is asked of CUDA, and on which thread."""
    calls, recorded = [], set()

    def noting(name):
        return lambda *_: calls.append(
            (name, threading.current_thread() is threading.main_thread())
        )

    event = SimpleNamespace(record=noting("record"), synchronize=noting("synchronize"))
    trainers = SimpleNamespace(wait_event=noting("wait_event"))
    for name, mock in {
        "set_device": noting("set_device"),
        "set_stream": noting("set_stream"),
        "Event": lambda blocking: event,
        "current_stream": lambda device: trainers,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda each, _: recorded.add(id(each)))
    monkeypatch.setattr(cuda, "_side_stream", lambda device: None)
    monkeypatch.setattr(cuda, "is_cuda", lambda device: True)
    monkeypatch.setattr(delivery, "_is_staged", lambda device: True)
    batch = next(iter(loader(connect(), device="cpu", prefetch=0, rank=0, world_size=1)))
    ahead = ["set_device", "set_stream", "record", "synchronize", "record"]
    assert calls == [(name, False) for name in ahead] + [("wait_event", True)]
    assert {id(each) for each in vars(batch).values() if torch.is_tensor(each)} <= recorded
