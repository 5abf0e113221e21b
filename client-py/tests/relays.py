"""Proxies on loopback, which stand for a faulty network."""

import contextlib
import itertools
import socket
import threading
import time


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
        self.budget, self.delay = None, 0.0
        self.next_budgets, self.cuts = [], 0
        super().__init__(*ports)

    def _requests(self, client, server):
        while data := client.recv(1 << 16):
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
