import re
import shutil
import subprocess

import hopfeed
import pytest
from bucket_support import bucket, proxy, s3  # noqa: F401
from fault_support import start  # noqa: F401
from history_support import remote_data  # noqa: F401
from new_rows_support import payments, payments_server  # noqa: F401
from sampling_support import SOURCES
from support import ROOT, Server, build_types, cli, public_graph, random_graph
from task_support import shop, shop_server  # noqa: F401
from transfer_support import connect, transfer_server, transfer_stores  # noqa: F401
from transform_support import served_view, transform_server, transform_stores  # noqa: F401
from walk_support import graph_of, walk_server, walk_stores  # noqa: F401


@pytest.fixture(scope="session")
def graph():
    return random_graph()


@pytest.fixture(scope="session")
def store(graph, tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "small"
    hopfeed.build(graph, path, partitions=3)
    return path


@pytest.fixture(scope="session")
def server(store):
    # Small chunks make even these batches take many messages.
    with Server(store, "--chunk-bytes=2000") as server:
        yield server


@pytest.fixture
def data(server):
    with server.view(format="torch") as data:
        yield data


@pytest.fixture(scope="session")
def wide_graph():
    """Its batches are megabytes, so they use the buffer pool and take a while to send."""
    return random_graph(nodes=20_000, edges=200_000, width=512)


@pytest.fixture(scope="session")
def wide_store(wide_graph, tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "wide"
    hopfeed.build(wide_graph, path)
    return path


@pytest.fixture
def wide_server(wide_store):
    with Server(wide_store, "--chunk-bytes=65536") as server:
        yield server


@pytest.fixture(scope="session")
def cora(tmp_path_factory):
    """A store of the Planetoid Cora graph (Yang, Cohen and Salakhutdinov, 2016)."""
    source = public_graph("cora")
    folder = tmp_path_factory.mktemp("cora")
    tables = [f"--edges={source / 'edges.csv'}", f"--nodes={source / 'nodes.csv'}"]
    columns = [
        f"--node-column=x={source / 'features.npy.gz'}",
        "--node-column=y=label",
        "--split=split",
    ]
    done = cli("build", "cora", *tables, *columns, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "cora"


@pytest.fixture(scope="session")
def acm(tmp_path_factory):
    """A store of the ACM graph (Wang, Liu, Han and Shi, 2021), by the spec in the docs."""
    source, folder = public_graph("acm"), tmp_path_factory.mktemp("acm")
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    spec = re.search(r"```toml\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.S)[1]
    (folder / "acm.toml").write_text(spec)
    hopfeed.build(folder / "acm.toml", folder / "acm")
    return folder / "acm"


@pytest.fixture(scope="session")
def sample_stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    return {name: build_types(source, folder / name) for name, source in SOURCES.items()}


@pytest.fixture(scope="session")
def sample_server(sample_stores):
    with Server(*sample_stores.values()) as server:
        yield server


@pytest.fixture
def view(sample_server):
    """Connects to one of the graphs in `sampling_support`."""
    return lambda name, format="numpy": sample_server.view(graph=name, format=format)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """A folder of NAME.crt and NAME.key. `ca` has signed all but `stranger` and `own_authority`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make certificates")
    folder = tmp_path_factory.mktemp("pki")
    signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext"
    for name, flags in {
        "ca": "",
        "stranger": "",
        "own_authority": "-addext subjectAltName=IP:127.0.0.1",
        "by_address": f"{signed} subjectAltName=IP:127.0.0.1",
        "by_name": f"{signed} subjectAltName=DNS:localhost",
        "client": f"{signed} extendedKeyUsage=clientAuth",
    }.items():
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        command = f"openssl req -x509 -subj /CN={name} {key} -out {name}.crt {flags}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder
