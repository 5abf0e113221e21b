"""The documented calls work where the server or the trainer has little memory."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hopfeed._base.memory import free_bytes
from support import Server, cli


def test_ids_and_edges_far_beyond_the_servers_memory_are_read(tmp_path):
    ids = [f"{node:0>200}x" for node in range(40_000)]
    (tmp_path / "nodes.csv").write_text("\n".join(["id", *ids]))
    edges = [f"{each},{ids[0]}" for each in ids]
    (tmp_path / "edges.csv").write_text("\n".join(["source,target", *edges]))
    built = cli("build", "g", "--nodes=nodes.csv", "--edges=edges.csv", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    numbers = np.arange(len(ids))

    def check(server):
        with server.connect() as data:
            assert data.original_ids(numbers).tolist() == ids
            assert np.array_equal(data.lookup(ids), numbers)
            assert np.array_equal(data.edge_index[:, :], [numbers, 0 * numbers])

    with Server(tmp_path / "g", "--memory=8MiB") as server, ThreadPoolExecutor() as threads:
        list(threads.map(check, [server] * 2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what counts against them")
@pytest.mark.parametrize(("limit", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_free_memory_heeds_a_ulimit(limit, counted):
    limit, left = getattr(resource, limit), 256 << 20
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (getattr(psutil.Process().memory_info(), counted) + left, before[1]))
    try:
        free = free_bytes(None)
    finally:
        resource.setrlimit(limit, before)
    assert free == pytest.approx(left, rel=0.1)
