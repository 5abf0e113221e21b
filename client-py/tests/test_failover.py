"""An epoch under faults is the quiet epoch: kills, freezes, restarts, overload and cut links."""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import psutil
import pyarrow.flight as flight
import pytest
from fault_support import calls_in_flight, connect, digests, loader_of, until_used
from hopfeed._transport import backends
from relays import Relay, Slow
from support import Server, eventually, python

# Batches of half a megabyte then take several messages.
CHUNKS = "--chunk-bytes=65536"


@pytest.fixture(scope="module")
def quiet(wide_store):
    with Server(wide_store) as server:
        return digests(loader_of(server.connect(), prefetch=0))


@pytest.fixture
def pair(start, wide_store):
    return start(wide_store, CHUNKS), start(wide_store, CHUNKS)


@pytest.fixture
def impatient(monkeypatch):
    """A frozen server is found out sooner, while the deadline stays far off."""
    monkeypatch.setattr(backends, "_FROZEN_SECONDS", 0.5)


def test_a_killed_replica_costs_no_batch(pair, quiet, caplog):
    loader = loader_of(until_used(connect(*pair), *pair))
    assert digests(loader, {5: pair[0].kill}) == quiet
    assert 1 <= loader.stats.failovers == loader.stats.retries <= 4
    assert f"asked again {loader.stats.retries} times" in str(loader.stats)
    assert pair[0].uri in caplog.text


def test_a_replica_that_dies_in_the_middle_of_a_batch(pair, quiet):
    with Relay(pair[0].port) as relay, ThreadPoolExecutor() as trainer:
        loader = loader_of(until_used(connect(relay, pair[1]), *pair))
        relay.delay, before = 0.2, len(pair[0].streams_started())
        epoch = trainer.submit(digests, loader)
        eventually(lambda: len(pair[0].streams_started()) > before)
        relay.budget = 100_000
        pair[0].kill()
        relay.delay = 0
        assert epoch.result() == quiet
    assert loader.stats.failovers


def test_a_frozen_replica_is_left_alone_until_it_thaws(pair, quiet, impatient):
    data = until_used(connect(*pair), *pair)
    loader = loader_of(data)
    assert digests(loader, {5: pair[0].freeze}) == quiet
    assert loader.stats.failovers
    # Only probes go to it now.
    later = loader_of(data)
    assert digests(later) == quiet
    assert later.stats.retries == 0
    pair[0].thaw()
    until_used(data, pair[0])


def test_connecting_and_preparing_pass_a_frozen_replica_by(pair, impatient):
    expected = digests(loader_of(pair[1].connect(), input_weight="y"))
    data = until_used(connect(*pair), *pair)
    pair[0].freeze()
    for view in (data, data, connect(*pair)):
        assert digests(loader_of(view, input_weight="y")) == expected


def test_a_slow_server_is_not_taken_for_a_frozen_one(wide_server, quiet, monkeypatch):
    monkeypatch.setattr(backends, "_FROZEN_SECONDS", 0.8)
    with Slow(wide_server, "get") as slow:
        slow.seconds = 1.9
        loader = loader_of(connect(slow), prefetch=0)
        assert digests([next(iter(loader))]) == quiet[:1]
    assert loader.stats.retries == 0


def test_a_replica_that_gives_signs_of_life_but_no_answer_is_left_at_the_deadline(pair, quiet):
    with Slow(pair[0], "get") as stuck:
        loader = loader_of(until_used(connect(stuck, pair[1]), *pair), timeout=1.5, prefetch=0)
        stuck.seconds = 60
        assert digests(loader) == quiet
    assert loader.stats.failovers == 1


def test_a_single_server_is_waited_for_through_a_restart(start, wide_store, quiet):
    first = start(wide_store)
    loader = loader_of(first.connect())
    with ThreadPoolExecutor() as trainer:
        epoch = trainer.submit(digests, loader, {5: first.kill})
        eventually(lambda: loader.stats.retries >= 6)
        start(wide_store, port=first.port)
        assert epoch.result() == quiet
    assert loader.stats.failovers == 0


def test_a_restart_between_epochs_goes_unnoticed(start, wide_store, wide_graph, quiet):
    first = start(wide_store)
    data = first.connect()
    assert digests(loader_of(data)) == quiet
    first.kill()
    start(wide_store, port=first.port)
    assert data.lookup([7]).tolist() == [7]
    assert digests(loader_of(data)) == quiet


def test_the_deadline_runs_only_while_the_trainer_waits(start, wide_store, quiet):
    first = start(wide_store)
    loader = loader_of(first.connect(), timeout=1, prefetch=1)
    first.kill()
    batches = iter(loader)
    time.sleep(1.3)
    second = start(wide_store, port=first.port)
    eventually(second.streams_ended)
    assert digests(batches) == quiet


def test_past_the_deadline_the_error_names_each_replica_and_the_epoch_can_go_on(
    pair, start, wide_store, quiet
):
    batches = iter(loader_of(until_used(connect(*pair), *pair), timeout=1.5, prefetch=0))
    for server in pair:
        server.kill()
    with pytest.raises(hopfeed.UnavailableError, match=f"{pair[0].uri}.*refused.*{pair[1].uri}"):
        next(batches)
    start(wide_store, port=pair[1].port)
    assert digests(batches) == quiet


@pytest.mark.parametrize("ending", ["break", "close"])
def test_calls_that_nobody_wants_stop_asking(wide_server, ending):
    data = wide_server.connect()
    loader = loader_of(data)
    wide_server.kill()
    gc.collect()
    others = calls_in_flight()
    batches = iter(loader)
    assert calls_in_flight() > others
    if ending == "close":
        data.close()
    else:
        del batches
        gc.collect()
    eventually(lambda: calls_in_flight() <= others)


def test_a_rolling_restart_goes_unnoticed(pair, start, wide_store, quiet):
    data, servers = until_used(connect(*pair), *pair), list(pair)

    def roll():
        for index, old in enumerate(pair):
            old.process.terminate()
            assert old.process.wait() == 0
            servers[index] = new = start(wide_store, CHUNKS, port=old.port)
            eventually(new.streams_ended)

    with ThreadPoolExecutor() as operator:
        rolling = operator.submit(roll)
        while not rolling.done():
            assert digests(loader_of(data)) == quiet
        rolling.result()


def hog(server):
    """A call that stays in flight, since nobody reads its gigabyte."""
    client = flight.connect(server.uri)
    stream = client.do_get(flight.Ticket(json.dumps({"sample": {"seeds": {"ids": [0] * 500_000}}})))
    assert stream.schema
    return client, stream


def test_a_draining_replica_sends_its_calls_elsewhere(pair, quiet, caplog):
    loader = loader_of(until_used(connect(*pair), *pair))
    _client, stream = hog(pair[0])
    pair[0].process.terminate()
    eventually(lambda: any("draining" in line for line in pair[0].lines))
    assert digests(loader) == quiet
    assert loader.stats.failovers
    assert pair[0].process.poll() is None
    assert caplog.text == ""
    stream.cancel()


def test_an_overloaded_server_is_asked_ever_less_often(start, wide_store, quiet):
    server = start(wide_store, "--max-calls=1", "--client-share=1")
    loader = loader_of(server.connect(), prefetch=1)
    _client, stream = hog(server)
    with ThreadPoolExecutor() as trainer:
        started, epoch = time.monotonic(), trainer.submit(digests, loader)
        eventually(lambda: loader.stats.retries >= 5)
        # The least that five pauses add up to.
        assert time.monotonic() - started > 0.025 * 31
        stream.cancel()
        assert epoch.result() == quiet
    assert any("overloaded" in line for line in server.lines)


def test_trainers_that_overload_a_server_all_finish(start, wide_store, quiet):
    server = start(wide_store, "--max-calls=2", "--client-share=1")
    loaders = [loader_of(server.connect(), prefetch=4) for _ in range(3)]
    with ThreadPoolExecutor() as trainers:
        assert list(trainers.map(digests, loaders)) == [quiet] * 3
    assert sum(loader.stats.retries for loader in loaders)


def test_overload_that_lasts_is_an_error_in_the_servers_words(start, wide_store):
    server = start(wide_store, "--max-calls=1", "--client-share=1")
    loader = loader_of(server.connect(), timeout=1)
    _client, stream = hog(server)
    with pytest.raises(hopfeed.UnavailableError, match="overloaded"):
        next(iter(loader))
    stream.cancel()


def test_a_stream_that_the_server_aborted_as_stalled_is_asked_for_again(start, wide_store):
    server = start(wide_store, CHUNKS, "--stall-timeout=200ms")
    options = {"input_nodes": range(3000), "batch_size": 3000}
    expected = digests(loader_of(start(wide_store).connect(), **options))
    with Relay(server.port) as relay, ThreadPoolExecutor() as trainer:
        loader = loader_of(connect(relay), **options)
        relay.delay = 0.3
        epoch = trainer.submit(digests, loader)
        eventually(server.streams_ended)
        relay.delay = 0
        assert epoch.result() == expected
    assert loader.stats.retries


def test_a_link_cut_at_seeded_offsets_changes_no_batch(wide_server, quiet):
    rng = np.random.default_rng(0)
    # Evenly by magnitude, so that some fall in the handshake, the headers and the schema.
    offsets = [0, 9, *np.geomspace(1, 1e5, 1000)[rng.integers(0, 1000, 46)].astype(int).tolist()]
    with Relay(wide_server.port) as relay:
        loader = loader_of(connect(relay), prefetch=0)
        batches, found = iter(loader), []
        # Each batch is cut twice, which keeps the pauses short.
        for first, second in zip(offsets[::2], offsets[1::2], strict=True):
            relay.budget, relay.next_budgets = first, [second, None]
            found += digests([next(batches)])
    assert found == quiet
    assert relay.cuts == loader.stats.retries == len(offsets)


def test_a_script_can_end_while_it_asks_again(pair):
    code = """
import os, signal, sys, hopfeed
data = hopfeed.connect(sys.argv[1], format="numpy")
loader = hopfeed.NeighborLoader(data, [2], batch_size=50)
os.kill(int(sys.argv[2]), signal.SIGKILL)
os.kill(int(sys.argv[3]), signal.SIGSTOP)
batches = iter(loader)
print("done")
"""
    processes = (each.process.pid for each in pair)
    assert python(code, f"{pair[0].uri},{pair[1].uri}", *processes) == "done\n"


def test_a_scripts_own_server_is_not_waited_for(store):
    before = set(psutil.Process().children())
    with hopfeed.serve(store, format="numpy", timeout=1000) as data:
        [server] = set(psutil.Process().children()) - before
        server.kill()
        with pytest.raises(hopfeed.UnavailableError, match="no server answers"):
            next(iter(loader_of(data)))
