"""History under slow and cut connections, replicas and restarts."""

import threading
import time

import hopfeed
import numpy as np
import pytest
from block_support import same
from fault_support import connect
from history_support import filled, of_another_rank, private
from hopfeed import BlockLoader, LostTableError
from hopfeed._transport import connection
from relays import Relay
from support import eventually

ALL = np.arange(500)


def loader_of(data, history, **options):
    return BlockLoader(data, [2], range(96), batch_size=16, history=[history], **options)


@pytest.fixture
def held_writes(monkeypatch):
    """Each write is held up until the event is set, or for 10 ms if it is."""
    released, write = threading.Event(), connection.PinnedConnection.write

    def held(*arguments):
        released.wait()
        time.sleep(0.01)
        return write(*arguments)

    monkeypatch.setattr(connection.PinnedConnection, "write", held)
    yield released
    released.set()


@pytest.mark.parametrize(
    ("options", "bound"), [({"staleness": 0}, 0), ({"staleness": 1}, 1), ({}, 3)]
)
def test_a_batch_is_no_staler_than_the_bound(data, held_writes, options, bound):
    held_writes.set()
    history, step = private(data, 1), 0
    loader = loader_of(data, history, **options)
    for _ in range(2):
        batches, first = iter(loader), step + 1
        # A write between making the iterator and using it counts too.
        history.write(ALL, np.full((500, 1), step := step + 1))
        for _, _, [block] in batches:
            [seen] = block.srcdata["history"].unique().tolist()
            assert max(step - bound, first) <= seen <= step
            # Rows and means are of one state.
            assert set(block.dstdata["history_mean"].unique().tolist()) <= {0, seen}
            history.write(ALL, np.full((500, 1), step := step + 1))


def test_the_trainer_does_not_wait_for_writes_that_its_batch_need_not_see(data, held_writes):
    history = private(data, 1)
    batches = iter(loader_of(data, history, staleness=2))
    next(batches)
    for _ in range(2):
        history.write(ALL, np.ones((500, 1)))
        assert not next(batches)[2][0].srcdata["history"].any()
    held_writes.set()
    assert next(batches)[2][0].srcdata["history"].all()


def test_a_dropped_table_is_not_joined_while_its_last_writes_travel(remote, held_writes):
    held_writes.set()
    for _ in range(3):
        history = of_another_rank(remote, 1, job="trials")
        assert not history[:].any()
        for _ in range(10):
            history.write(ALL, np.ones((500, 1)))
        del history


@pytest.mark.parametrize("was_applied", [True, False])
def test_a_retried_write_does_not_overwrite_a_newer_one(server, was_applied):
    with Relay(server.port) as relay:
        behind = private(hopfeed.connect(relay.uri, format="numpy"), 1, job=f"r{was_applied}")
        direct = of_another_rank(server.connect(), 1, job=f"r{was_applied}")._table
        # Reads would wait for this process's other holder.
        rows = lambda: direct._read(range(2))[:, 0].tolist()  # noqa: E731
        relay.budget, relay.passes_requests, before = 0, was_applied, relay.connections
        behind.write([0, 1], np.ones((2, 1)))
        eventually(lambda: relay.connections > before + 1 and rows() == [was_applied] * 2)
        direct.write([0], np.full((1, 1), 2.0))
        eventually(lambda: rows()[0] == 2)
        relay.budget, relay.passes_requests = None, True
        behind.flush()
        assert rows() == [2, 1]
        behind.close()


def test_writes_through_cuts_arrive_in_order(server):
    with Relay(server.port) as relay:
        history = private(hopfeed.connect(relay.uri, format="numpy"), 1)
        relay.budget, relay.next_budgets = 100, [*range(150, 700, 90), None]
        for step in range(40):
            history.write(ALL[step:], np.full((500 - step, 1), step))
        same(history[:][:, 0], np.minimum(ALL, 39).astype("f4"))
        assert relay.cuts > 3
        history.close()


def test_a_write_that_failed_stops_the_next_batch(store, start):
    server = start(store)
    with Relay(server.port) as relay:
        history = private(hopfeed.connect(relay.uri, format="numpy", timeout=0.5), 1)
        batches = iter(loader := loader_of(server.connect(), history))
        next(batches)
        relay.budget = 0
        history.write([0], np.ones((1, 1)))
        history._table.unfinished_writes()[0].ended.wait()
        relay.budget = None
        # A thread that scores meanwhile leaves the error for the trainer.
        for ask in (lambda: loader.sample([0]), lambda: next(batches)):
            with pytest.raises(hopfeed.UnavailableError, match="a write to the table 'h' failed"):
                ask()
        assert len(list(batches)) == 5
        history.close()


def test_a_checkpoint_is_loaded_after_a_write_that_failed(server):
    with Relay(server.port) as relay:
        history, rows = filled(hopfeed.connect(relay.uri, format="numpy", timeout=0.5))
        state = history.state_dict()
        relay.budget = 0
        history.write(ALL, -rows)
        history._table.unfinished_writes()[0].ended.wait()
        relay.budget = None
        history.load_state_dict(state)
        same(history[:], rows)
        history.close()


def test_all_choose_one_replica_and_the_loader_stays_there(store, start):
    servers = [start(store) for _ in range(3)]
    homes = set()
    for job in map(str, range(10)):
        tables = [private(connect(*servers[::way]), name=str(way), job=job) for way in (1, -1)]
        [home] = {each._table.connection.uri for each in tables}
        homes.add(home)
    assert len(homes) > 1

    # A table is joined where it is, whichever replica the job's key would choose.
    for server in servers:
        history, rows = filled(server.connect(), job=server.uri)
        history.flush()
        data = connect(*servers)
        with history, of_another_rank(data, job=server.uri) as joined:
            loader = loader_of(data, joined)
            for n_id, _, [block] in loader:
                same(block.srcdata["history"], rows[n_id])
            assert loader.stats.retries == 0


def test_no_second_table_is_made_while_the_first_ones_server_is_silent(store, start):
    home, other = start(store), start(store)
    data = connect(home, other, timeout=1)
    with private(home.connect(), job="silent"):
        home.freeze()
        with pytest.raises(hopfeed.DeadlineError, match=f"{home.uri} is silent"):
            of_another_rank(data, job="silent")
        home.thaw()


def test_a_job_resumes_at_another_replica(store, start):
    servers = {server.uri: server for server in (start(store), start(store))}
    data = connect(*servers.values(), timeout=0.5)
    history, rows = filled(data)
    loader, state = loader_of(data, history), history.state_dict()
    servers[history._table.connection.uri].kill()
    for use in (lambda: next(iter(loader)), lambda: history[0]):
        with pytest.raises(hopfeed.UnavailableError, match="load the History from a checkpoint"):
            use()
    history.load_state_dict(state)
    n_id, _, [block] = next(iter(loader))
    same(block.srcdata["history"], rows[n_id])


def test_a_balancer_gives_errors_and_never_zeros(store, start):
    with Relay(start(store).port, start(store).port) as balancer:
        data = hopfeed.connect(balancer.uri, format="numpy")
        with pytest.raises(LostTableError, match="balancer"):  # noqa: PT012
            history, rows = filled(data)
            for n_id, _, [block] in loader_of(data, history):
                same(block.srcdata["history"], rows[n_id])


def test_after_a_restart_every_use_says_that_the_table_is_lost(store, start):
    server = start(store)
    data = server.connect()
    history, rows = filled(data)
    loader = loader_of(data, history)
    history.flush()
    server.kill()
    start(store, port=server.port)
    history.write(ALL, rows)
    for use in (history.flush, history.state_dict, lambda: history[3], lambda: list(loader)):
        with pytest.raises(LostTableError, match="checkpoint"):
            use()
