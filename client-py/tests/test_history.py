"""`History` by itself: writes, reads, checkpoints, budgets and its end."""

import gc
import os
import pickle
import time

import hopfeed
import numpy as np
import pytest
import torch
from block_support import same
from history_support import filled, is_gone, of_another_rank, private, random_rows
from hopfeed import ArgumentError, LimitError, LostTableError, OutOfRangeError
from hopfeed._tables import files, table, writer
from support import eventually, with_engine


@pytest.fixture
def small_parts(monkeypatch):
    """So that these tables take many calls."""
    monkeypatch.setattr(writer, "_PUT_BYTES", 2000)
    monkeypatch.setattr(writer, "_MOST_QUEUED_BYTES", 4000)
    monkeypatch.setattr(files, "_PART_BYTES", 3000)
    monkeypatch.setattr(table, "_READ_BYTES", 2500)


def test_it_follows_a_plain_array_through_random_writes(data, small_parts):
    rng, twin = np.random.default_rng(0), np.zeros((500, 4), np.float32)
    with private(data) as history:
        same(history[:], twin)
        for step in range(60):
            ids = rng.integers(0, 500, rng.integers(0, 200))
            rows = random_rows((len(ids), 4), step)
            history.write(ids, rows)
            for node, row in zip(ids, rows, strict=True):
                twin[node] = row
            # It has its own copies.
            ids[:], rows[:] = 0, 9
            if step % 20 == 19:
                same(history[:], twin)
        mask = rng.random(500) < 0.3
        for key in (7, [3, 3, 1], slice(490, None), slice(None, None, -7), mask, slice(5, 2), []):
            same(history[key], twin[key])
        same(history[torch.tensor([4, 2])], twin[[4, 2]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_are_rounded_as_torch_does_and_survive_a_checkpoint(data, dtype, tmp_path):
    rows = (torch.from_numpy(random_rows((3, 500))) * 100).requires_grad_().T
    with private(data, 3, dtype=dtype) as history:
        history.write(torch.arange(500, dtype=torch.int32), rows)
        assert history[:].dtype == dtype
        assert torch.equal(history[:], rows.to(dtype))
        history.save(tmp_path / "h.npy")
        torch.save(history.state_dict(), tmp_path / "h.pt")
    same(np.load(tmp_path / "h.npy").astype("f4"), rows.detach().to(dtype).float())
    with private(data, 3, dtype=dtype) as first, private(data, 3, dtype=dtype) as second:
        first.load(tmp_path / "h.npy")
        second.load_state_dict(torch.load(tmp_path / "h.pt", weights_only=True))
        assert torch.equal(first[:], rows.to(dtype))
        assert torch.equal(second[:], rows.to(dtype))


ALL, ONES = np.arange(500), np.ones((500, 4))


def ending_in(value):
    return np.vstack([ONES[1:], [[1, 1, 1, value]]])


@pytest.mark.parametrize(
    ("ids", "rows", "error", "text"),
    [
        (ALL, np.ones((500, 5)), ArgumentError, r"shape \[500, 4\]"),
        (ALL, ONES[1:], ArgumentError, "for each node"),
        (ALL, ONES.astype(str), ArgumentError, "give numbers"),
        ([0, 1], [[1, 2, 3, 4], [1]], ArgumentError, "dense array"),
        (ALL + 1, ONES, OutOfRangeError, r"\[500\]"),
        (ALL[::-1] - 1, ONES, OutOfRangeError, r"\[-1\]"),
        (ALL * 1.0, ONES, ArgumentError, "their numbers"),
        (ALL > 3, ONES, ArgumentError, "their numbers"),
        (ALL, ending_in(np.nan), OutOfRangeError, "NaN"),
        (ALL, ending_in(1e6), OutOfRangeError, "too large for float16"),
    ],
)
def test_a_bad_write_is_refused_whole(data, small_parts, ids, rows, error, text):
    history, before = filled(data, dtype="float16")
    with pytest.raises(error, match=text):
        history.write(ids, rows)
    same(history[:], before.astype("f2"))


def test_bad_arguments_are_named(remote, view):
    for options, text in [
        ({"width": 0}, "width"),
        ({"name": ""}, "name"),
        ({"dtype": "int8"}, "dtype"),
        ({"lease": 0}, "lease"),
        ({"job": ""}, "job"),
    ]:
        with pytest.raises(ArgumentError, match=text):
            private(remote, **options)
    with pytest.raises(ArgumentError, match="pass node_type"):
        private(view("market"))
    with private(remote, job="bad") as history:
        with pytest.raises(ArgumentError, match="ask for the same"):
            of_another_rank(remote, 5, job="bad")
        with pytest.raises(OutOfRangeError):
            history[[500]]


def test_a_bad_checkpoint_changes_nothing(data, view, small_parts, tmp_path):
    history, before = filled(data)
    path = tmp_path / "h.npy"
    np.save(path, ONES)
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:20], b""):
        path.write_bytes(damaged)
        with pytest.raises(ArgumentError, match="not a whole"):
            history.load(path)
    for rows, text in [(ONES[1:], "shape"), (ONES.T, "shape"), (ending_in(np.inf), "infinity")]:
        np.save(path, rows)
        with pytest.raises(hopfeed.Error, match=text):
            history.load(path)
        with pytest.raises(hopfeed.Error, match=text):
            history.load_state_dict(history.state_dict() | {"rows": rows})
    with pytest.raises(ArgumentError, match="No such file"):
        history.load(tmp_path / "missing.npy")
    with pytest.raises(hopfeed.GraphChangedError):
        history.load_state_dict(private(view("random")).state_dict())
    same(history[:], before)

    np.save(path, np.asfortranarray(-before))
    history.load(path)
    same(history[:], -before)


def test_a_failed_save_leaves_the_earlier_file(store, start, tmp_path):
    server = start(store)
    history, rows = filled(server.connect(timeout=0.3))
    history.save(tmp_path / "h.npy")
    server.kill()
    with pytest.raises(hopfeed.UnavailableError):
        history.save(tmp_path / "h.npy")
    assert os.listdir(tmp_path) == ["h.npy"]
    same(np.load(tmp_path / "h.npy"), rows)


def test_tables_go_to_scratch_and_then_are_refused(store, tmp_path):
    sizes = {"table_memory": "1MiB", "scratch_size": "1MiB", "scratch": tmp_path}
    with with_engine(store, format="numpy", max_lease=90, **sizes) as data:
        (first, rows), (second, _) = filled(data, 400), filled(data, 400)
        assert (first.is_on_disk, second.is_on_disk) == (False, True)
        assert first._table.lease == 90
        with pytest.raises(LimitError, match="table-memory"):
            private(data, 400)
        same(first[:], rows)
        same(second[:], rows)
        first.close()
        assert not private(data, 400).is_on_disk


def test_a_write_past_the_servers_memory_is_reported_once_and_changes_nothing(store):
    with hopfeed.serve(store, format="numpy", memory="16MB") as data:
        history = private(data, 4096)
        history.write([3], np.ones((1, 4096)))
        history.write(ALL, np.full((500, 4096), 2.0))
        with pytest.raises(LimitError, match="a write to the table 'h' failed"):
            history.flush()
        assert history[:8][:, 0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_it_ends_with_its_last_holder(remote):
    history, rows = filled(remote, job="holders")
    joined, copy = of_another_rank(remote, job="holders"), pickle.loads(pickle.dumps(history))
    # One holder's reads wait for another's writes.
    same(joined[:], rows)
    history.close()
    joined.close()
    with pytest.raises(ArgumentError, match="closed"):
        history.write([0], rows[:1])
    same(copy[:], rows)
    pickled = pickle.dumps(copy)
    del copy
    gc.collect()
    eventually(lambda: is_gone(remote, "holders"))

    # Neither a new table of that name nor zeros may stand in for it.
    with of_another_rank(remote, job="holders"):
        late = pickle.loads(pickled)
        with pytest.raises(LostTableError, match="checkpoint"):
            late[0]


@pytest.mark.parametrize("job", [None, "folds"])
def test_each_history_of_a_name_is_a_new_table(remote, job):
    folds = []
    for fold in range(3):
        folds.append(hopfeed.History(remote, "fold", 4, job=job))
        assert not folds[-1][:].any()
        folds[-1].write(ALL, ONES * (fold + 1))
    assert [each[:].unique().tolist() for each in folds] == [[1], [2], [3]]


def test_its_lease_is_renewed_while_it_rests(data):
    history, rows = filled(data, lease=1.0)
    time.sleep(2.2)
    same(history[:], rows)
