"""`cache="auto"` on the host. `test_devices` has it on a GPU."""

import gc
import pickle

import pytest
import torch
from hopfeed._batches import auto_cache
from transfer_support import bits, loader

ROW = 37 * 4


@pytest.fixture
def data(transfer_server):
    return transfer_server.connect(graph="plain", format="torch")


@pytest.fixture(autouse=True)
def free(monkeypatch):
    """Room for 400 rows, less those that are cached."""
    gc.collect()
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    room = [400 * ROW]
    monkeypatch.setattr(
        auto_cache, "free_bytes", lambda _: room[0] - sum(c.rows.nbytes for c in auto_cache._caches)
    )
    return room


def of_x(data, **options):
    return loader(data, **{"node_columns": ["x"], "cache": "auto"} | options)


def rows_kept(cached):
    next(iter(cached))
    return cached.stats.fill_bytes / ROW


def test_it_changes_no_bit_and_is_filled_once(data, free):
    cached, plain = of_x(data), of_x(data, cache=None)
    assert bits(cached) == bits(plain)
    free[0] *= 2
    assert bits(cached) == bits(plain)
    assert cached.stats.fill_bytes == 100 * ROW
    assert cached.stats.hit_bytes > 0
    copy = pickle.loads(pickle.dumps(of_x(data)))
    assert rows_kept(copy) == 150


def test_loaders_together_leave_half_and_give_their_share_back(data):
    loaders = [of_x(data) for _ in range(3)]
    assert list(map(rows_kept, loaders)) == [100, 50, 25]
    del loaders
    gc.collect()
    assert rows_kept(of_x(data)) == 100


@pytest.mark.parametrize(("local", "kept"), [(None, 25), ("2", 50), ("1", 100)])
def test_the_ranks_of_a_machine_share_it(data, monkeypatch, local, kept):
    if local:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    assert rows_kept(of_x(data, rank=0, world_size=4)) == kept


@pytest.mark.parametrize(("gpus", "share"), [(4, 1), (2, 2), (3, 2), (1, 4)])
def test_only_the_ranks_of_one_gpu_share_that(monkeypatch, gpus, share):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert auto_cache.budget_on(torch.device("cuda:0"), 64) == 100 * ROW // share


def test_it_keeps_nothing_where_it_cannot_help(data, transfer_server, free, caplog):
    assert rows_kept(of_x(data, node_columns=["y"])) == 0
    assert rows_kept(of_x(data, device="meta")) == 0
    with transfer_server.open(graph="plain") as opened:
        assert rows_kept(of_x(opened)) == 0
    assert not caplog.text
    free[0] = 0
    assert rows_kept(of_x(data)) == 0
    assert "pass a size" in caplog.text
