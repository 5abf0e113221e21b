"""Shards as containers on private networks: compose.yaml's, and the chart's pods."""

import hashlib
import io
import json
import os
import secrets
import subprocess
import tarfile
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pytest
import yaml
from base_images import docker
from charts import VALUES, all_of
from containers import NO_RESOLVER, docker_compose, inspect, logs, published
from pods import Kubelet
from programs import BINARY, attempt, eventually, fetch, free_port, run

PROJECT = f"hopfeed-test-shards-{os.getpid()}"
NETWORK = f"{PROJECT}_default"
SHARDS = ("shard-0", "shard-1", "shard-2")
SECOND_REPLICAS = tuple(f"{shard}b" for shard in SHARDS)
TOKEN = secrets.token_hex(16)
USERS, ITEMS = 900, 600
RATES = ("user", "rates", "item")
SPEC = f"""
[nodes.user]
count = {USERS}
columns.x = "users.npy"
split = {{ train = 0.5, val = 0.5 }}

[nodes.item]
count = {ITEMS}
columns.x = "items.npy"

[edges."user/follows/user"]
file = "follows.npy"
columns.at = "follows_at.npy"

[edges."user/rates/item"]
file = "rates.npy"
columns.at = "rates_at.npy"
time = "at"
reverse = true
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("market"), np.random.default_rng(0)
    arrays = {
        "users": rng.standard_normal((USERS, 16), np.float32),
        "items": rng.standard_normal((ITEMS, 24), np.float32),
        "follows": rng.integers(0, USERS, (2, 6000)),
        "rates": np.stack([rng.integers(0, count, 6000) for count in (USERS, ITEMS)]),
        "follows_at": rng.integers(0, 1000, 6000),
        "rates_at": rng.integers(0, 1000, 6000),
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    (folder / "graph.toml").write_text(SPEC)
    run(BINARY, "build", "market", "--spec=graph.toml", "--partitions=6", cwd=folder)
    return folder / "market"


def loaders(data):
    common = {"batch_size": 64, "shuffle": True, "seed": 1}
    users = ("user", data["user"].train_mask)
    only_users = data.clone()
    del only_users["item"]
    links = (RATES, np.stack([np.arange(400), np.arange(400) + 100]))
    times = {"input_time": np.arange(ITEMS) + 200, "time_attr": "at"}
    return {
        "node": hopfeed.NeighborLoader(only_users, [5, 3], users, **common),
        "heterogeneous": hopfeed.NeighborLoader(data, [4, 3], users, **common),
        "link": hopfeed.LinkNeighborLoader(
            data, [3, 2], links, neg_sampling="binary", exclude="reverse", **common
        ),
        "temporal": hopfeed.NeighborLoader(data, [4, 3], "item", **times, **common),
    }


def digest(batch):
    parts = [batch[key] for key in batch.node_types + batch.edge_types]
    values = [(name, np.asarray(part[name]).tolist()) for part in parts for name in part.keys()]  # noqa: SIM118
    return hashlib.sha256(repr(values).encode()).hexdigest()


def digests(batches):
    return [digest(batch) for batch in batches]


@pytest.fixture(scope="module")
def expected(store):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOPFEED_BIN", str(BINARY))
        with hopfeed.serve(store, format="numpy") as data:
            return {name: digests(loader) for name, loader in loaders(data).items()}


def is_serving(uri):
    return attempt(BINARY, "health", uri).returncode == 0


def metric(shard, name):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    lines = fetch(f"http://{published(shard, 9815)}/metrics", headers=headers).splitlines()
    return float(dict(line.rsplit(" ", 1) for line in lines if line)[f"hopfeed_{name}"])


@pytest.fixture(scope="module")
def compose(light_image, store, tmp_path_factory):
    """The ports are fixed, so as to outlast a restart."""
    override = tmp_path_factory.mktemp("compose") / "override.yaml"
    changes = {"dns": [NO_RESOLVER], "environment": {"HOPFEED_PEER_TIMEOUT": "2s"}}
    services = SHARDS + SECOND_REPLICAS
    override.write_text(yaml.safe_dump({"services": dict.fromkeys(services, changes)}))
    names = [service.upper().replace("-", "_") for service in services]
    ports = {f"{name}{kind}_PORT": str(free_port()) for name in names for kind in ("", "_HTTP")}
    settings = ports | {"HOPFEED_IMAGE": light_image, "STORE": str(store)}
    override.with_name("token").write_text(TOKEN)
    settings["HOPFEED_TOKEN_FILE"] = str(override.with_name("token"))

    def compose(*arguments):
        options = (f"--project-name={PROJECT}", f"--file={override}", "--profile=shards")
        return docker_compose(*options, *arguments, env=settings)

    try:
        yield compose
    finally:
        print(compose("logs"))
        compose("down", "--volumes", "--timeout=0")


def started(compose, services):
    """The containers' URIs, by their names."""
    compose("up", "--detach", *services)
    names = [compose("ps", "--quiet", service) for service in services]
    return {name: f"grpc://{published(name, 8815)}" for name in names}


@pytest.fixture(scope="module")
def group(compose):
    """It has one replica of each shard."""
    return started(compose, SHARDS)


@pytest.fixture
def shards(group):
    eventually(lambda: all(map(is_serving, group.values())))
    yield list(group)
    print(*map(logs, group), sep="\n")


@pytest.fixture
def data(group, shards):
    with hopfeed.connect(list(group.values()), token=TOKEN, format="numpy", timeout=120) as data:
        yield data


def test_each_container_has_only_its_own_partitions(shards, store):
    def files_of(shard):
        archive = subprocess.check_output(["docker", "cp", f"{shard}:/stores/graph/.", "-"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as folder:
            return {os.path.normpath(each.name) for each in folder if each.isfile()}

    manifest = json.loads((store / "manifest.json").read_text())
    types = manifest["node_types"] + manifest["edge_types"]
    by_partition = [column["parts"] for each in types for column in each["columns"]]
    by_partition += [each[name] for each in manifest["edge_types"] for name in ("offsets", "edges")]
    for index, shard in enumerate(shards):
        mounted = {mount["Destination"] for mount in inspect(shard)["Mounts"]}
        assert mounted == {"/stores", "/run/secrets/token"}
        files = files_of(shard)
        for parts in by_partition:
            held = [number for number, part in enumerate(parts) if part["path"] in files]
            assert held == [2 * index, 2 * index + 1]


def test_each_container_gives_the_batches_of_a_single_server(group, shards, expected):
    for shard, uri in group.items():
        with pytest.raises(hopfeed.AccessError):
            hopfeed.connect(uri)
        with hopfeed.connect(uri, token=TOKEN, format="numpy") as data:
            assert {name: digests(each) for name, each in loaders(data).items()} == expected
        assert all(
            metric(shard, f'peer_bytes_total{{kind="{kind}"}}') for kind in ("rows", "picks")
        )


def check_epochs_under(fault, repair, data, witness, expected):
    """Each loader is in mid-epoch at the fault, and is waiting for a batch at the repair."""
    epochs = {name: (each, iter(each)) for name, each in loaders(data).items()}
    found = {name: [digest(next(epoch))] for name, (_, epoch) in epochs.items()}
    with ThreadPoolExecutor(len(epochs)) as trainers:
        fault()
        try:
            rest = {name: trainers.submit(digests, epoch) for name, (_, epoch) in epochs.items()}
            eventually(lambda: metric(witness, "peers_down") and not metric(witness, "serving"))
            eventually(lambda: all(loader.stats.retries for loader, _ in epochs.values()))
            assert not any(each.done() for each in rest.values())
        finally:
            repair()
        assert {name: found[name] + rest[name].result() for name in epochs} == expected


@pytest.fixture
def replicas(compose, shards):
    """Two of each shard, which all know of each other."""
    try:
        both = started(compose, sorted(SHARDS + SECOND_REPLICAS))
        eventually(lambda: not any(metric(name, "peer_replicas_down") for name in both))
        yield both
    finally:
        print(compose("logs", *SECOND_REPLICAS))
        compose("rm", "--stop", "--force", *SECOND_REPLICAS)


def test_a_rolling_restart_of_all_replicas_changes_no_batch_and_fails_no_call(
    replicas, expected, caplog
):
    caplog.set_level("INFO", "hopfeed")
    is_over, epochs = threading.Event(), []

    def train(data):
        while not is_over.is_set():
            epochs.append({name: digests(each) for name, each in loaders(data).items()})

    with (
        hopfeed.connect(list(replicas.values()), token=TOKEN, format="numpy") as data,
        ThreadPoolExecutor() as trainer,
    ):
        training = trainer.submit(train, data)
        try:
            for name, uri in replicas.items():
                docker("restart", name)
                eventually(lambda uri=uri: is_serving(uri))
            sent = 'batches_total{graph="graph"}'
            eventually(lambda: training.done() or all(metric(name, sent) for name in replicas))
        finally:
            is_over.set()
        training.result()
    assert epochs == [expected] * len(epochs)
    # The trainer met the restarts, and was never told that a shard lacked a peer.
    assert "draining" in caplog.text
    assert "is down" not in caplog.text


def test_epochs_outlast_a_killed_and_restarted_container(shards, data, expected):
    witness, victim, _ = shards

    def kill():
        docker("kill", victim)

    check_epochs_under(kill, lambda: docker("start", victim), data, witness, expected)


def test_epochs_outlast_a_cut_from_which_a_container_returns_at_another_address(
    shards, data, expected, light_image
):
    witness, _, victim = shards
    squatter = f"{PROJECT}-squatter"

    def address():
        return inspect(victim)["NetworkSettings"]["Networks"][NETWORK]["IPAddress"]

    def reconnect():
        idle = ("--tmpfs=/tmp", light_image, "serve", "--demo", "--listen=127.0.0.1:0")
        docker("run", "--detach", f"--name={squatter}", f"--network={NETWORK}", *idle)
        docker("network", "connect", "--alias=shard-2", NETWORK, victim)

    def cut():
        docker("network", "disconnect", NETWORK, victim)

    before, started = address(), inspect(victim)["State"]["StartedAt"]
    try:
        check_epochs_under(cut, reconnect, data, witness, expected)
    finally:
        attempt("docker", "rm", "--force", squatter)
    assert address() != before
    assert inspect(victim)["State"]["StartedAt"] == started


@pytest.fixture
def network(engine):
    name = docker("network", "create", f"{PROJECT}-pods")
    yield name
    docker("network", "rm", name)


def test_the_charts_pods_copy_their_files_and_are_ready_together(
    light_image, network, stores, credentials, tmp_path
):
    specs = [each["spec"]["template"]["spec"] for each in all_of("StatefulSet", VALUES["sharded"])]
    settings = {each["name"]: each["value"] for each in specs[0]["containers"][0]["env"]}
    # One replica of each shard is enough, and here it is not the same one.
    listed = enumerate(settings["HOPFEED_PEERS"].split(","))
    hosts = [urllib.parse.urlsplit(uris.split("|")[index]).hostname for index, uris in listed]
    access = {"token": "token", "tls_ca": "ca.crt"}
    access |= {"client_cert": "client.crt", "client_key": "client.key"}
    access = {argument: credentials / name for argument, name in access.items()}

    def start(index):
        place = (f"--network={network}", f"--network-alias={hosts[index]}", f"--dns={NO_RESOLVER}")
        return kubelet.start(specs[index], *place, index=index)

    with Kubelet(light_image, stores, credentials, tmp_path) as kubelet:
        first = start(0)
        eventually(lambda: first.passes("startup"))
        assert first.passes("liveness")
        assert not first.passes("readiness")
        pods = [first, start(1)]
        eventually(lambda: all(pod.passes("readiness") for pod in pods))
        for index, pod in enumerate(pods):
            copy = tmp_path / f"pod-{index}/shard/rings/large"
            run(BINARY, "verify", copy, f"--shard={index}", "--shards=2")
            assert attempt(BINARY, "verify", copy).returncode != 0, "it has the whole store"
            uri = f"grpc+tls://{pod.ports['grpc']}"
            with hopfeed.connect(uri, "large", format="numpy", **access) as ring:
                (batch,) = hopfeed.NeighborLoader(ring, [1] * 49, [49])
                assert batch.n_id.tolist() == list(reversed(range(50)))
