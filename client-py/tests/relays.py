"""Proxies on loopback, which stand for a faulty network or a slow server."""

import contextlib
import itertools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Runs `_requests` and `_replies` for each connection, and gives each port its turn at one.

    A socket is closed only once no other thread uses it. Otherwise a thread that is just entering
    a call could reach the next socket that gets the same descriptor, which may be another proxy's.
    """

    def __init__(self, *ports):
        self.connections, self._ports = 0, itertools.cycle(ports)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.uri = f"grpc://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], next(self._ports)
                self.connections += 1
                threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, client, port):
        def one_way(job, source, target):
            with contextlib.suppress(OSError):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                job(source, target)
            hang_up(target)

        address = ("127.0.0.1", port)
        with client, contextlib.suppress(OSError), socket.create_connection(address) as server:
            way_in = (self._requests, client, server)
            requests = threading.Thread(target=one_way, args=way_in, daemon=True)
            requests.start()
            one_way(self._replies, server, client)
            requests.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        hang_up(self._listener)


class Relay(Proxy):
    """Can cut the replies after `budget` bytes, or slow them. With several ports it is a balancer.

    Each cut takes the next budget from `next_budgets`, while there is one.
    """

    def __init__(self, *ports):
        self.budget, self.delay, self.passes_requests = None, 0.0, True
        self.next_budgets, self.cuts = [], 0
        super().__init__(*ports)

    def _requests(self, client, server):
        while (data := client.recv(1 << 16)) and self.passes_requests:
            server.sendall(data)

    def _replies(self, server, client):
        while data := server.recv(1 << 16):
            if self.budget is not None:
                if len(data) > self.budget:
                    data, self.cuts = data[: self.budget], self.cuts + 1
                    if self.next_budgets:
                        self.budget = self.next_budgets.pop(0)
                    client.sendall(data)
                    return
                self.budget -= len(data)
            time.sleep(self.delay)
            client.sendall(data)


class Slow:
    """A gRPC proxy that holds up calls of some kinds, while it goes on giving signs of life.

    A kind is "get" or the name of an action. It has gRPC's default policy on pings.
    """

    def __init__(self, server, *held, port=0, seconds=0):
        self._grpc = grpc = pytest.importorskip("grpc", reason="grpcio is not installed")
        self.held, self.seconds, self.calls, self.released = held, seconds, [], threading.Event()
        unlimited = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._upstream = grpc.insecure_channel(f"127.0.0.1:{server.port}", unlimited)
        self._server = grpc.server(ThreadPoolExecutor(32), [self], options=unlimited)
        self.uri = f"grpc://127.0.0.1:{self._server.add_insecure_port(f'127.0.0.1:{port}')}"
        self._server.start()

    def service(self, call):
        def pass_on(message, context):
            # An action begins with the tag and the length of its name.
            kind = "get" if call.method.endswith("DoGet") else message[2 : 2 + message[1]].decode()
            self.calls.append(kind)
            self.released.wait(self.seconds if kind in self.held else 0)
            if not context.is_active():
                return
            try:
                yield from self._upstream.unary_stream(call.method)(message)
            except self._grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())

        return self._grpc.unary_stream_rpc_method_handler(pass_on)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(None).wait()
        self.released.set()
        self._upstream.close()
