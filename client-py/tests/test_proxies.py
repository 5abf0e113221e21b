"""Through real proxies, for which a connection is not one server: nginx, gRPC's and pyarrow's."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import hopfeed
import numpy as np
import pyarrow.flight as flight
import pytest
from fault_support import connect, digests, loader_of
from relays import Slow
from shard_support import free_ports
from support import eventually

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    upstream replicas {{ {servers} }}
    server {{
        listen 127.0.0.1:{port} http2;
        {settings}
        location / {{ grpc_pass grpc://replicas; }}
    }}
}}
"""


@pytest.fixture
def nginx(tmp_path):
    """Starts a balancer of calls that ends with the test, and returns a view through it."""
    if not NGINX:
        pytest.skip("needs nginx")

    def start(*servers, settings="", **options):
        [port] = free_ports(1)
        listed = "".join(f"server 127.0.0.1:{each.port} max_fails=0;" for each in servers)
        file = tmp_path / f"{port}.conf"
        file.write_text(CONFIGURATION.format(servers=listed, port=port, settings=settings))
        command = [NGINX, "-e", "stderr", "-p", tmp_path, "-c", file]
        process = processes.enter_context(subprocess.Popen(command))
        processes.callback(process.kill)

        def is_listening():
            assert process.poll() is None
            with socket.socket() as trial:
                return trial.connect_ex(("127.0.0.1", port)) == 0

        eventually(is_listening)
        return hopfeed.connect(f"127.0.0.1:{port}", format="numpy", **options)

    with contextlib.ExitStack() as processes:
        yield start


@pytest.mark.parametrize(("count", "prefetch"), [(2, 0), (3, 0), (2, 4)])
@pytest.mark.parametrize("uses", [["cache"], ["weight_attr"], ["cache", "weight_attr"]], ids=str)
def test_each_server_behind_nginx_is_given_what_it_lacks(
    nginx, start, store, server, graph, uses, count, prefetch
):
    given = {"cache": 0.3, "weight_attr": np.abs(graph["edge_attr"][:, 0])}
    options = {name: given[name] for name in uses}
    servers = [start(store) for _ in range(count)]
    loader = loader_of(nginx(*servers), prefetch=prefetch, **options)
    assert digests(loader) == digests(loader_of(server.connect(), **options))
    assert loader.stats.retries == 0
    # One that still lacked a column would have it sent with every batch, and serve none.
    eventually(lambda: all(each.streams_ended() for each in servers))


def test_large_batches_pass_nginx_while_a_server_behind_it_dies(nginx, start, wide_store):
    servers = start(wide_store), start(wide_store)
    options = {"input_nodes": range(2400), "batch_size": 200}
    expected = digests(loader_of(servers[1].connect(), **options))
    # nginx ends a connection after this many calls.
    data = nginx(*servers, settings="keepalive_requests 3;")
    assert digests(loader_of(data, **options), {3: servers[0].kill}) == expected


def test_nginx_without_a_server_is_waited_for(nginx, start, store):
    server = start(store)
    loader = loader_of(nginx(server), prefetch=0, timeout=0.5)
    expected, batches = digests(loader_of(server.connect())), iter(loader)
    server.kill()
    with pytest.raises(hopfeed.UnavailableError, match="a proxy cannot reach the server"):
        next(batches)
    start(store, port=server.port)
    assert digests(batches) == expected


def test_a_refusal_keeps_its_reason_through_nginx(nginx, server):
    data = nginx(server)
    with pytest.raises(hopfeed.OutOfRangeError, match=r"^input_nodes out of range: \[500\]"):
        digests(loader_of(data, input_nodes=[500]))
    with pytest.raises(hopfeed.NotFoundError, match=r"^there is no graph"):
        hopfeed.connect(data.uri, "missing")


@pytest.mark.parametrize("large", ["seeds", "weights"])
def test_a_request_over_nginxs_limit_names_the_setting(nginx, wide_server, large):
    options = {
        "seeds": {"input_nodes": np.zeros(200_000, int), "batch_size": 200_000},
        "weights": {"weight_attr": np.linspace(1, 2, 200_000)},
    }[large]

    def nodes(data):
        loader = hopfeed.NeighborLoader(
            data, [1], seed=0, node_columns=[], edge_columns=[], **{"batch_size": 20_000} | options
        )
        return [batch.n_id.tolist() for batch in loader]

    data = nginx(wide_server, timeout=1000)
    with pytest.raises(hopfeed.LimitError, match="client_max_body_size"):
        nodes(data)
    assert data.lookup([7]).tolist() == [7]
    raised = nginx(wide_server, settings="client_max_body_size 128m;")
    assert nodes(raised) == nodes(wide_server.connect())


class FlightProxy(flight.FlightServerBase):
    """It decodes each batch and encodes it anew, after a pause."""

    def __init__(self, server, seconds=0):
        super().__init__("grpc://127.0.0.1:0")
        self.uri, self._upstream = f"grpc://127.0.0.1:{self.port}", flight.connect(server.uri)
        self._seconds = seconds

    def do_action(self, context, action):
        return list(self._upstream.do_action(action))

    def do_get(self, context, ticket):
        time.sleep(self._seconds)
        stream = self._upstream.do_get(ticket)
        chunks = [(chunk.data, chunk.app_metadata) for chunk in stream]
        return flight.GeneratorStream(stream.schema, iter(chunks))


def test_batches_that_a_flight_proxy_has_encoded_anew_are_the_same(server):
    with FlightProxy(server) as proxy, connect(proxy) as data:
        loader = loader_of(data)
        assert digests(loader) == digests(loader_of(server.connect()))
    assert loader.stats.retries == 0


@pytest.mark.parametrize("kind", ["pyarrow", "grpc"])
def test_a_long_silence_does_not_offend_a_proxy_that_limits_pings(server, kind, monkeypatch):
    # It is probed some ten times, and by default gRPC hangs up at the fourth ping.
    monkeypatch.setattr(hopfeed._transport.backends, "_FROZEN_SECONDS", 0.25)
    proxy = FlightProxy(server, 2.5) if kind == "pyarrow" else Slow(server, "get", seconds=2.5)
    with proxy, connect(proxy) as data:
        loader = loader_of(data, input_nodes=range(20))
        assert digests(loader) == digests(loader_of(server.connect(), input_nodes=range(20)))
    assert loader.stats.retries == 0
