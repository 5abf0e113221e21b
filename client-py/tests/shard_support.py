"""Groups of shard processes, each of which has only its own files, and the graphs they serve."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import threading
import urllib.request

import hopfeed
import numpy as np
from sampling_support import SOURCES, plain
from support import BINARY, Server, build_types, cli, eventually, random_graph
from transfer_support import GRAPH, TYPED

SHARDS = 3
# So that the shards do not all hold equally many.
PARTITIONS = 5
# The kernel hands out higher ports by itself, also to other tests while a chosen one is unused.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(12_000, 30_000), 18_000))
NAMES = [f"user {number * 7919 % 1000}" for number in range(60)]
# A ring whose last node, the neighbour of the first, has a huge row and a negative weight.
FLAWED = plain(
    20,
    np.stack([np.roll(np.arange(20), 1), np.arange(20)]),
    {"x": np.array([[1, 1]] * 19 + [[1, 1e9]], np.float32)},
    badness=[1.0] * 19 + [-1.0],
)


def build_stores(folder):
    """Returns their folders."""
    stores = [folder / "plain", folder / "ballast", folder / "named"]
    hopfeed.build(GRAPH, folder / "plain", partitions=PARTITIONS)
    # Without it, the least `--hot-rows` would hold every row of the others.
    hopfeed.build(random_graph(width=2048), folder / "ballast", partitions=PARTITIONS)

    pairs = np.random.default_rng(0).choice(NAMES, (300, 2))
    (folder / "named.csv").write_text("src,dst\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    flags = ("--edges=named.csv", f"--partitions={PARTITIONS}")
    assert cli("build", "named", *flags, cwd=folder).returncode == 0

    chosen = ("random", "by_time", "undirected", "looped_gaps", "both_ways", "market", "star")
    sources = {name: SOURCES[name] for name in chosen}
    sources |= {"typed": TYPED | {"venue": {"count": 5}}, "flawed": FLAWED}
    for name, source in sources.items():
        stores.append(build_types(source, folder / name))
        hopfeed.build(folder / "graph.toml", stores[-1], partitions=PARTITIONS, overwrite=True)
    return stores


def copy_shards(stores, folder, *flags):
    """For each shard, the folders of its stores."""
    copies = [[folder / str(index) / store.name for store in stores] for index in range(SHARDS)]
    for index, own in enumerate(copies):
        for store, copy in zip(stores, own, strict=True):
            place = (f"--shard={index}", f"--shards={SHARDS}", f"--to={copy}")
            done = cli("shard", store, *place, *flags)
            assert done.returncode == 0, done.stderr
    return copies


def free_ports(count):
    def is_free(port):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return list(itertools.islice(filter(is_free, _PORTS), count))


class Shard(Server):
    """Unlike a lone server, it is not waited for: it prints its URI only once its peers are up."""

    def __init__(self, port, http_port, *arguments):
        self.port, self.uri, self._http = port, f"grpc://127.0.0.1:{port}", f"127.0.0.1:{http_port}"
        flags = [f"--listen=127.0.0.1:{port}", f"--http={self._http}", "--stop-with-stdin"]
        self.process = subprocess.Popen(
            [BINARY, "serve", *flags, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"HOPFEED_LOG": "hopfeed=debug"},
        )
        self.lines = []
        self._reader = threading.Thread(target=self.lines.extend, args=(self.process.stderr,))
        self._reader.start()

    def metric(self, name):
        """None until it listens."""
        assert self.process.poll() is None, "".join(self.lines[-20:])
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(f"http://{self._http}/metrics") as page:
            samples = dict(line.rsplit(" ", 1) for line in page.read().decode().splitlines())
            return float(samples[f"hopfeed_{name}"])


class Group(contextlib.ExitStack):
    def __init__(self, copies, *flags):
        super().__init__()
        self._copies, self._flags, self._ports = copies, flags, free_ports(2 * SHARDS)
        self.uris = [f"grpc://127.0.0.1:{port}" for port in self._ports[:SHARDS]]
        self.shards = [None] * SHARDS
        for index in range(SHARDS):
            self.start(index)

    def start(self, index):
        place = (f"--shard={index}", f"--peers={','.join(self.uris)}")
        shard = Shard(*self._ports[index::SHARDS], *self._copies[index], *place, *self._flags)
        self.shards[index] = self.enter_context(shard)

    def wait_for(self, metric):
        """Until it is above zero at every shard."""
        eventually(lambda: all(shard.metric(metric) for shard in self.shards))
        return self

    def peer_bytes(self, kind):
        return sum(shard.metric(f'peer_bytes_total{{kind="{kind}"}}') for shard in self.shards)
