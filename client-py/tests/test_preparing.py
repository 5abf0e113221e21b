"""A replica builds a loader's indexes while the others serve it."""

import time

import hopfeed
import numpy as np
import pytest
from fault_support import (
    calls_in_flight,
    connect,
    digests,
    loader_of,
    read_labels,
    until_used,
)
from relays import Slow
from shard_support import free_ports
from support import eventually, python

# Longer than `eventually` waits.
STUCK = 40
WEIGHTED = {"input_weight": "y", "input_nodes": None, "num_samples": 160, "prefetch": 0}


def weighted(data, **options):
    return loader_of(data, **WEIGHTED | options)


def give_next_turn(data, slow, to_it):
    """Replicas that are idle take turns."""

    def was_used():
        before = len(slow.calls)
        read_labels(data, 1)
        return len(slow.calls) > before

    eventually(lambda: was_used() != to_it)


def with_late_replica(server, **options):
    """A view of `server` and of a port at which nothing listens yet, and that port."""
    [port] = free_ports(1)
    return hopfeed.connect([server.uri, f"127.0.0.1:{port}"], format="numpy", **options), port


@pytest.fixture(scope="module")
def quiet(server):
    return digests(weighted(server.connect()))


@pytest.fixture
def pair(start, store):
    return start(store), start(store)


def test_a_new_replica_gets_no_batch_until_it_is_prepared(pair, graph):
    def loader(data):
        return loader_of(data, weight_attr=np.abs(graph["edge_attr"][:, 0]))

    expected = digests(loader(pair[0].connect()))
    data, port = with_late_replica(pair[0])
    first = loader(data)
    with Slow(pair[1], "prepare", port=port, seconds=STUCK) as slow:
        until_used(data, pair[1])
        give_next_turn(data, slow, False)
        slow.calls.clear()
        second = loader(data)
        assert digests(second) == expected
        eventually(lambda: "prepare" in slow.calls)
        assert slow.calls == ["prepare"]
        slow.released.set()

        def reaches_the_new_replica():
            first.set_epoch(0)
            assert digests(first) == expected
            return "get" in slow.calls

        eventually(reaches_the_new_replica)
        # The second has the weights, which the first found missing.
        assert slow.calls[:3] == ["prepare", "prepare", "get"]
    assert second.stats.retries == 0


def test_a_replica_that_does_no_work_is_rested_though_it_answers_probes(pair, quiet):
    with Slow(pair[1], "get", "prepare") as stuck:
        data = until_used(connect(pair[0], stuck), *pair)
        stuck.calls.clear()
        loader = weighted(data, timeout=1.5)
        eventually(lambda: list(weighted(data)) and "get" in stuck.calls)
        stuck.calls.clear()
        stuck.seconds = STUCK
        # Training steps leave time for a probe.
        assert digests(loader, dict.fromkeys(range(8), lambda: time.sleep(0.1))) == quiet
        # With several calls in flight, the other replica is no longer the less busy.
        assert digests(weighted(data, prefetch=8)) == quiet
        assert stuck.calls == ["get"]
    assert loader.stats.failovers == 1


def test_making_a_loader_leaves_a_stuck_replica_once_another_is_prepared(pair, quiet, caplog):
    with Slow(pair[0], "prepare") as stuck:
        data = until_used(connect(stuck, pair[1], timeout=1.5), *pair)
        give_next_turn(data, stuck, True)
        stuck.calls.clear()
        stuck.seconds = STUCK
        assert digests(weighted(data)) == quiet
        assert set(stuck.calls) == {"prepare"}
        assert caplog.text == ""


def test_a_batch_waits_with_no_deadline_where_no_replica_has_its_indexes(pair, quiet):
    data, port = with_late_replica(pair[0])
    loader = weighted(data, timeout=0.5)
    with Slow(pair[1], "prepare", port=port, seconds=1.5) as slow:
        pair[0].kill()
        assert digests(loader) == quiet
        assert slow.calls.count("prepare") == 1


def test_a_long_build_is_waited_for_between_batches_and_not_after_the_last(pair):
    with Slow(pair[1], "prepare") as stuck:
        others = calls_in_flight()
        data = until_used(connect(pair[0], stuck, timeout=1.5), *pair)
        give_next_turn(data, stuck, False)
        stuck.seconds = STUCK
        loader = weighted(data)
        eventually(lambda: "prepare" in stuck.calls)
        next(iter(loader))
        eventually(lambda: stuck.calls.count("prepare") >= 2)
        eventually(lambda: calls_in_flight() <= others)


def test_preparing_ends_with_the_connection(pair):
    with Slow(pair[1], "prepare") as stuck:
        others = calls_in_flight()
        data = until_used(connect(pair[0], stuck, timeout=1.5), *pair)
        give_next_turn(data, stuck, False)
        stuck.seconds = STUCK
        weighted(data)
        eventually(lambda: "prepare" in stuck.calls)
        data.close()
        eventually(lambda: calls_in_flight() <= others)
        assert stuck.calls.count("prepare") == 1


def test_a_script_can_end_while_a_replica_is_being_prepared(pair):
    code = """
import sys, hopfeed
data = hopfeed.connect(sys.argv[1], format="numpy")
loader = hopfeed.NeighborLoader(data, [2], batch_size=50, input_weight="y")
print(len(list(loader)))
"""
    with Slow(pair[1], "prepare", seconds=1000) as stuck:
        assert python(code, f"{pair[0].uri},{stuck.uri}") == "10\n"
        assert stuck.calls == ["describe", "prepare"]


def test_a_replica_with_no_room_for_the_indexes_is_passed_by(start, store, server, caplog):
    def loader(data):
        return weighted(data, weight_attr=np.ones(data.num_edges))

    expected = digests(loader(server.connect()))
    servers = start(store, "--index-memory=1MiB"), start(store)
    data = until_used(connect(*servers), *servers)
    assert [digests(loader(data)) for _ in range(2)] == [expected] * 2
    assert caplog.text == ""
    with pytest.raises(hopfeed.LimitError, match="--index-memory"):
        loader(servers[0].connect())
