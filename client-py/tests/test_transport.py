"""Buffers, large batches, and what happens when the server, the link or the trainer falters."""

import json
import socket
import time
from itertools import islice

import hopfeed
import numpy as np
import psutil
import pyarrow.flight as flight
import pytest
import torch
from hopfeed import NeighborLoader
from relays import Relay
from support import Server, check_batch, contents, eventually, python


def wide_loader(data, **options):
    options = {"input_nodes": range(1200), "batch_size": 100, "seed": 0} | options
    return NeighborLoader(data, [3, 3], **options)


@pytest.fixture(params=["connect", "open"])
def wide_view(request, wide_store):
    if request.param == "open":
        return lambda format="numpy": hopfeed.open(wide_store, format=format)
    server = request.getfixturevalue("wide_server")
    return lambda format="numpy": server.connect(format=format)


def test_kept_batches_and_views_keep_their_values(wide_view, wide_graph):
    data = wide_view("torch")
    loader = wide_loader(data)
    batches = list(loader)
    views = [
        (batch.n_id[:5].clone(), view(batch.x))
        for view in (
            lambda x: x[:5],
            lambda x: x.numpy()[:5],
            lambda x: memoryview(x.numpy()[:5]),
            lambda x: torch.from_dlpack(x[:5]),
            lambda x: torch.empty(0).set_(x.untyped_storage(), 0, (5, 512)),
        )
        for batch in loader
    ]
    data.close()
    for batch in batches:
        check_batch(wide_graph, batch)
    for n_id, view in views:
        assert np.array_equal(view, wide_graph["x"][n_id])


def test_buffers_are_reused_even_while_other_tensors_are_kept(wide_view):
    data = wide_view()
    loaders = [wide_loader(data, prefetch=2) for _ in range(5)]
    kept = [(batch.x.ctypes.data, batch.y) for loader in loaders for batch in loader]
    addresses = {address for address, _ in kept}
    assert len(addresses) <= 5
    assert all(address % 64 == 0 for address in addresses)


def test_time_in_a_transform_counts_as_waiting(wide_view):
    def slow(batch):
        time.sleep(0.1)
        return batch

    loader = wide_loader(wide_view(), input_nodes=range(3), batch_size=1, transform=slow)
    assert len(list(loader)) == 3
    assert loader.stats.waiting_seconds >= 0.3


def test_only_as_many_batches_are_asked_for_as_there_is_room_for(wide_server):
    data = wide_server.connect()
    batches = iter(wide_loader(data, prefetch=2))
    next(batches)
    eventually(lambda: len(wide_server.streams_ended()) >= 3)
    data.y[0]
    eventually(lambda: any("bytes=8 " in line for line in wide_server.lines))
    assert ["complete=true" in line for line in wide_server.streams_ended()] == [True] * 4


def test_memory_levels_off_over_2000_epochs(wide_server):
    loader = wide_loader(wide_server.connect(), input_nodes=range(16), batch_size=8)
    processes = [psutil.Process(), psutil.Process(wide_server.process.pid)]

    def heaps_after(epochs):
        for epoch in range(epochs):
            # Every other epoch is abandoned with a call in flight.
            list(islice(loader, 1 + epoch % 2 * 2))
        return np.array([each.memory_info().rss - each.memory_info().shared for each in processes])

    early, late = heaps_after(400), heaps_after(1600)
    assert (late - early < 40e6).all(), late - early
    assert processes[1].num_fds() < 50


def test_600_000_explicit_seeds_make_one_batch(tmp_path):
    hopfeed.build({"edge_index": [[0], [1_599_999]]}, tmp_path / "g")
    seeds = np.arange(1_000_000, 1_600_000)
    with hopfeed.serve(tmp_path / "g", format="numpy") as data:
        [batch] = NeighborLoader(data, [1], seeds, batch_size=len(seeds))
    assert np.array_equal(batch.n_id, [*seeds, 0])


@pytest.mark.skipif(psutil.virtual_memory().available < 5e9, reason="needs 5 GB of free memory")
def test_a_batch_over_two_gibibytes_streams_in_chunks(tmp_path):
    row = np.arange(1 << 18, dtype=np.int32)
    hopfeed.build({"edge_index": [[1], [0]], "edge_attr": row[None]}, tmp_path / "g")
    with Server(tmp_path / "g") as server:
        [batch] = NeighborLoader(server.connect(), [2100], [0], replace=True)
        memory = psutil.Process(server.process.pid).memory_info()
        assert memory.rss - memory.shared < 300e6
        assert batch.edge_attr.nbytes > 1 << 31
        assert all(np.array_equal(each, row) for each in batch.edge_attr)
        with pytest.raises(hopfeed.LimitError, match=r"--max-batch-edges$"):
            list(NeighborLoader(server.connect(), [10**12], [0], replace=True))


def test_a_link_that_is_always_cut_is_an_error_and_never_a_short_batch(wide_server):
    expected = contents(wide_loader(wide_server.connect()))
    with Relay(wide_server.port) as relay:
        loader = wide_loader(hopfeed.connect(relay.uri, format="numpy"), prefetch=0, timeout=1.5)
        batches = iter(loader)
        # Each try brings a few chunks, and that must not pass for progress forever.
        relay.budget, relay.next_budgets = 200_000, [200_000] * 100
        with pytest.raises(hopfeed.UnavailableError, match=r"1\.5 seconds of asking again"):
            next(batches)
        relay.budget = None
        assert contents(batches) == expected


def test_a_batch_without_edges_is_delivered_and_an_epoch_without_seeds_ends(server):
    [batch] = NeighborLoader(server.connect(), [0], [3, 4], batch_size=2)
    assert (batch.n_id.tolist(), batch.edge_index.shape) == ([3, 4], (2, 0))
    assert list(NeighborLoader(server.connect(), [2], np.zeros(500, bool))) == []


def test_10_000_unknown_seeds_are_a_short_error_and_the_connection_lives(server, graph):
    data = server.connect()
    with pytest.raises(
        hopfeed.OutOfRangeError, match=r"10000 in all, starting \[500, 501"
    ) as error:
        list(NeighborLoader(data, [2], range(500, 10_500), batch_size=10_000))
    assert len(str(error.value)) < 1000
    with pytest.raises(hopfeed.NotFoundError, match="10000 in all") as error:
        data.lookup(range(500, 10_500))
    assert len(str(error.value)) < 1000
    check_batch(graph, next(iter(NeighborLoader(data, [2]))))


def test_a_refusal_after_some_chunks_leaves_the_connection_usable(start, tmp_path):
    x = np.zeros((500, 8), np.float32)
    x[-1] = 1e9
    hopfeed.build({"edge_index": [[0], [499]], "x": x}, tmp_path / "g")
    with Relay(start(tmp_path / "g", "--chunk-bytes=200").port) as relay:
        data = hopfeed.connect(relay.uri, format="numpy")
        with pytest.raises(hopfeed.OutOfRangeError, match="float16"):
            list(NeighborLoader(data, [], batch_size=500, transfer_dtype="float16", prefetch=0))
        assert np.array_equal(data.x[:], x)
    assert relay.connections == 1


def test_one_connection_carries_more_than_its_window(start, wide_store, wide_graph):
    server = start(wide_store)
    data, process = server.connect(), psutil.Process(server.process.pid)

    def peers():
        return [each.raddr for each in process.net_connections() if each.raddr]

    loader = NeighborLoader(data, [], [0] * 1_100_000, batch_size=10_000, prefetch=0)
    before = peers()
    for batch in loader:
        assert np.array_equal(batch.x[-1], wide_graph["x"][0])
    assert loader.stats.bytes > 1 << 31
    assert (peers(), loader.stats.retries) == (before, 0)


@pytest.mark.parametrize("fault", ["no footer", "a chunk missing", "a chunk twice", "an error"])
def test_a_stream_that_is_not_whole_is_refused(wide_server, fault):
    upstream = flight.connect(wide_server.uri)

    class Faulty(flight.FlightServerBase):
        """Passes on the real server's stream, damaged."""

        def do_action(self, context, action):
            return upstream.do_action(action)

        def do_get(self, context, ticket):
            reader = upstream.do_get(ticket)
            chunks = [(chunk.data, chunk.app_metadata) for chunk in reader]

            def damaged():
                yield from chunks[:3]
                yield from {"a chunk missing": chunks[4:], "a chunk twice": chunks[2:]}.get(
                    fault, []
                )
                if fault == "an error":
                    yield from chunks[3:]
                    raise flight.FlightInternalError("after the footer")

            return flight.GeneratorStream(reader.schema, damaged())

    # The status INTERNAL is a proxy's lost connection, so it is tried again until the timeout.
    error, timeout = (
        (hopfeed.UnavailableError, 3) if fault == "an error" else (hopfeed.ServerError, 60)
    )
    with Faulty("grpc://127.0.0.1:0") as faulty:
        data = hopfeed.connect(f"127.0.0.1:{faulty.port}")
        with pytest.raises(error):
            next(iter(wide_loader(data, prefetch=0, timeout=timeout)))


def test_a_slow_link_that_makes_progress_has_no_deadline(wide_server, wide_graph):
    with Relay(wide_server.port) as relay:
        data = hopfeed.connect(relay.uri, timeout=1, format="numpy")
        relay.delay = 0.06
        loader = wide_loader(data, input_nodes=range(100))
        check_batch(wide_graph, next(iter(loader)))
        assert loader.stats.waiting_seconds > 1


def test_a_paused_server_is_an_error_by_the_deadline_and_the_epoch_can_go_on(wide_server):
    expected = contents(wide_loader(wide_server.connect()))
    batches = iter(wide_loader(wide_server.connect(), timeout=1.5, prefetch=0))
    wide_server.freeze()
    with pytest.raises(hopfeed.DeadlineError, match=r"nothing for 1\.5 seconds"):
        next(batches)
    with pytest.raises(TimeoutError):
        wide_server.connect(timeout=0.3)
    wide_server.thaw()
    assert contents(batches) == expected


def test_preparing_ends_by_the_deadline_if_the_server_is_paused_or_gone(wide_server):
    data = wide_server.connect(timeout=1)
    wide_server.freeze()
    with pytest.raises(hopfeed.DeadlineError):
        NeighborLoader(data, [5], input_weight="y")
    wide_server.kill()
    with pytest.raises(hopfeed.UnavailableError):
        NeighborLoader(data, [5], input_weight="y")


def test_leaving_the_loop_stops_the_servers_work(wide_server):
    with Relay(wide_server.port) as relay:
        data = hopfeed.connect(relay.uri, format="numpy")
        # Over the slowed link, the second batch of 40 MB would take half a minute.
        seeds = list(range(20_000)) * 2
        loader = NeighborLoader(data, [], seeds, batch_size=20_000, prefetch=1)
        for _ in loader:
            relay.delay = 0.05
            eventually(lambda: len(wide_server.streams_started()) == 2)
            break
        eventually(lambda: len(wide_server.streams_ended()) == 2)
    assert "complete=false" in wide_server.streams_ended()[1]


def test_work_stops_in_the_middle_of_sampling(wide_server):
    sample = {"seeds": {"all": True}, "fanout": [4000], "replace": True, "edge_columns": {}}
    client = flight.connect(wide_server.uri)
    server = psutil.Process(wide_server.process.pid)
    idle = server.memory_info().rss
    reader = client.do_get(flight.Ticket(json.dumps({"sample": sample})))
    eventually(lambda: server.memory_info().rss > idle + 100e6)
    reader.cancel()
    eventually(lambda: any("abandoned" in line for line in wide_server.lines))
    assert wide_server.streams_started() == []


def test_a_reader_that_stops_reading_holds_up_nobody(wide_store, wide_graph):
    with Server(wide_store, "--threads=1") as server:
        sample = {"seeds": {"ids": [0] * 500_000}}
        clients = [flight.connect(server.uri) for _ in range(3)]
        stalled = [each.do_get(flight.Ticket(json.dumps({"sample": sample}))) for each in clients]
        for batch in wide_loader(server.connect()):
            check_batch(wide_graph, batch)
        memory = psutil.Process(server.process.pid).memory_info()
        assert memory.rss - memory.shared < 300e6, "each stalled batch is 1 GB"
        for reader in stalled:
            reader.cancel()


def test_a_script_can_end_with_calls_in_flight(wide_server):
    code = """
import sys, hopfeed
data = hopfeed.connect(sys.argv[1], format="numpy")
batches = iter(hopfeed.NeighborLoader(data, [9, 9], batch_size=500, prefetch=6))
print(next(batches).batch_size)
"""
    assert [python(code, wide_server.uri) for _ in range(3)] == ["500\n"] * 3


def test_no_server_listening():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        uri = f"grpc://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(hopfeed.UnavailableError, match=f"{uri}.*hopfeed serve"):
            hopfeed.connect(uri)


@pytest.mark.parametrize(
    "uri", ["stores/cora", "http://127.0.0.1:1", "127.0.0.1:port", "", [], "127.0.0.1:1,"]
)
def test_a_malformed_uri_is_refused(uri):
    with pytest.raises(hopfeed.ArgumentError, match="grpc://HOST:PORT"):
        hopfeed.connect(uri)
