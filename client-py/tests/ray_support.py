"""A Ray cluster of two nodes on loopback, and a graph that takes a build through every stage."""

import contextlib
import gzip
import os
import shlex
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BINARY

SPEC = """
[nodes.card]
file = "cards.csv.gz"
id = "card"
columns.x = "x.npz"
split = { train = 0.8, test = 0.2 }

[nodes.payment]
file = "payments/"
id = "payment"
time = "paid_at"
columns.y = { file = "labels.csv", id = "payment", column = "verdict", fill = -1 }

[nodes.merchant]

[edges."card/makes/payment"]
file = "payments/"
source = "card"
target = "payment"
reverse = true

[edges."payment/goes_to/merchant"]
file = "payments/"
source = "payment"
target = "merchant"
columns.amount = "amount"

[edges."card/shares/card"]
file = "shares.csv"
undirected = true
coalesce = true
drop_unknown = true
self_loops = "add"
"""


def write_payments(folder, cards=3000, payments=40_000):
    """Synthetic, with text ids, and one merchant that has most of the payments."""
    rng = np.random.default_rng(0)
    (folder / "payments").mkdir(parents=True)
    names = np.char.add("card-", rng.permutation(cards).astype(str))
    (folder / "cards.csv.gz").write_bytes(
        gzip.compress("".join(["card,age\n", *(f"{name},1\n" for name in names)]).encode())
    )
    np.savez_compressed(folder / "x.npz", x=rng.random((cards, 64), np.float32))
    ids = rng.permutation(payments) * 1_000_003
    merchants = rng.integers(500, size=payments) * (rng.random(payments) < 0.2)
    table = pa.table(
        {
            "payment": ids,
            "card": rng.choice(names, payments),
            "merchant": np.char.add("shop-", merchants.astype(str)),
            "paid_at": rng.integers(10**6, size=payments),
            "amount": rng.random(payments),
        }
    )
    for part, first in enumerate(range(0, payments, payments // 8)):
        pq.write_table(table.slice(first, payments // 8), folder / f"payments/{part}.parquet")
    labels = (f"{payment},{payment % 2}\n" for payment in ids[::-3])
    (folder / "labels.csv").write_text("".join(["payment,verdict\n", *labels]))
    pairs = (f"{one},{other}\n" for one, other in rng.choice(names, (5000, 2)))
    (folder / "shares.csv").write_text("".join(["src,dst\n", *pairs, "card-0,nobody\n"]))
    (folder / "graph.toml").write_text(SPEC)
    return folder / "graph.toml"


def files_of(store):
    return {path.name: path.read_bytes() for path in Path(store).iterdir()}


def programs(store):
    """The running `hopfeed` processes that build this store."""
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if str(store) in _arguments(process)[2:3]
    ]


def _arguments(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()
    return []


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def freeze_mid_task(store, but=(), node=None):
    """Stops a worker's program that has written something and not finished, if there is one."""
    for process in programs(store):
        with contextlib.suppress(psutil.Error):
            flag, _, assignment = "".join(process.cmdline()[-1:]).partition("=")
            is_wanted = flag == "--assignment" and assignment not in but
            is_wanted = is_wanted and node in (None, process.environ().get("NODE_NAME"))
            if is_wanted and process.io_counters().write_chars > 999:
                process.suspend()
                # The signal takes a moment, in which the task may finish.
                while process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    time.sleep(0.001)
                if Path(assignment).exists() and not has_ended(process):
                    return process, assignment
                process.resume()
    return None


class Cluster:
    """The nodes' `hopfeed` is a script that logs each call, and that a test may replace."""

    def __init__(self, folder, nodes):
        self.nodes = nodes
        self.program, self._log = folder / "hopfeed", folder / "calls"
        self.reset()

    def reset(self):
        self._log.write_text("")
        log, binary = shlex.quote(str(self._log)), shlex.quote(os.path.abspath(BINARY))
        self.replace_program(f'echo "$NODE_NAME $*" >> {log}\nexec {binary} "$@"')

    def replace_program(self, script):
        self.program.write_text(f"#!/bin/sh\n{script}\n")
        self.program.chmod(0o755)

    def attempts(self):
        """The node and the assignment of each."""
        calls = [line.partition(" --assignment=") for line in self._log.read_text().splitlines()]
        return [(start.split()[0], assignment) for start, _, assignment in calls if assignment]


@contextlib.contextmanager
def two_nodes():
    # Not pytest's folder, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On any system, this makes Ray use loopback and not look for an address of its own.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # A lost node is noticed in seconds.
        patch.setenv("RAY_health_check_initial_delay_ms", "0")
        patch.setenv("RAY_health_check_period_ms", "500")
        import ray
        from ray import cluster_utils

        # Even with the dashboard and the statistics off, this process of the head asks the clouds'
        # metadata services where it runs, and tells Ray's server that statistics are off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        cluster = Cluster(Path(folder), cluster_utils.Cluster(enable_token_auth=False))
        # Counting TPUs leads to a metadata service too.
        node = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "memory": 2 << 30}
        head = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
        try:
            with pytest.MonkeyPatch.context() as on_nodes:
                on_nodes.setenv("HOPFEED_BIN", str(cluster.program))
                for name, options in {"head": node | head, "second": node}.items():
                    on_nodes.setenv("NODE_NAME", name)
                    cluster.nodes.add_node(**options)
            patch.setenv("RAY_ADDRESS", cluster.nodes.address)
            ray.init(log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.nodes.shutdown()
