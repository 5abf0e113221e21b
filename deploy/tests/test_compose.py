"""The services of deploy/compose.yaml, on free ports and under a project name of their own."""

import json
import os
import re

import base_images
import pytest
import yaml
from base_images import docker
from containers import NO_RESOLVER, docker_compose, inspect, logs, published
from programs import DEPLOY, ask_prometheus, attempt, eventually, fetch

PROJECT = f"hopfeed-test-{os.getpid()}"
PORTS = ("SAMPLER_1", "SAMPLER_1_HTTP", "SAMPLER_2", "SAMPLER_2_HTTP", "PROMETHEUS")
SAMPLERS = ("sampler-1", "sampler-2")


@pytest.fixture(scope="module")
def project(image, build_settings, tmp_path_factory):
    """The server's image has a new name here, so that `up` has to build it, from Docker's cache."""
    override = tmp_path_factory.mktemp("compose") / "override.yaml"
    trainer = {
        "volumes": [f"{base_images.SITE_PACKAGES}:/host-packages:ro"],
        "environment": {"OMP_NUM_THREADS": "1"},
    }
    services = {"trainer": trainer, "prometheus": {"dns": [NO_RESOLVER]}}
    override.write_text(yaml.safe_dump({"services": services}))
    settings = build_settings | {f"{name}_PORT": "0" for name in PORTS} | {"HOPFEED_IMAGE": PROJECT}

    def compose(*arguments, **variables):
        options = (f"--project-name={PROJECT}", f"--file={override}")
        return docker_compose(*options, *arguments, env=settings | variables, timeout=3600)

    yield compose
    attempt("docker", "rmi", "--no-prune", PROJECT, f"{PROJECT}-trainer")


@pytest.fixture
def compose(project):
    try:
        project("up", "--wait")
        yield project
    finally:
        print(project("logs"))
        project("--profile=*", "down", "--volumes", "--remove-orphans", "--timeout=0")


@pytest.fixture
def start_trainer(compose):
    """With the service's own command, and further flags."""
    compose("build", "trainer", PYTHON_IMAGE=base_images.python())
    service = json.loads(compose("config", "--format=json", "trainer"))["services"]["trainer"]
    command = ("run", "--detach", "trainer", *service["command"])
    return lambda *flags: compose(*command, *flags).split()[-1]


def batches_sent(sampler):
    metrics = fetch(f"http://{published(sampler, 9815)}/metrics")
    found = re.search(r'hopfeed_batches_total\{graph="demo"\} (\d+)', metrics)
    return int(found[1]) if found else 0


def while_training(trainer, condition):
    def holds():
        assert inspect(trainer)["State"]["Running"], logs(trainer)
        return condition()

    eventually(holds)


def digests(trainer):
    return re.findall(r"epoch \d+ digest: (\w{64})", docker("logs", trainer))


def outcome(trainer):
    assert docker("wait", trainer) == "0", logs(trainer)
    return digests(trainer), float(docker("logs", trainer).split("test accuracy:")[1])


def test_an_epoch_survives_a_killed_replica(compose, start_trainer):
    assert sorted(compose("ps", "--services").split()) == list(SAMPLERS)
    victim, survivor = (compose("ps", "--quiet", service) for service in SAMPLERS)
    # Small batches make the epoch last.
    flags = ("--epochs=1", "--batch-size=16")
    trainer = start_trainer(*flags)
    while_training(trainer, lambda: min(map(batches_sent, (victim, survivor))) >= 20)
    docker("kill", victim)
    assert digests(trainer) == [], "the kill came too late to test anything"
    disturbed = outcome(trainer)
    assert not inspect(victim)["State"]["Running"]

    # This starts the dead replica again.
    [digest], accuracy = outcome(start_trainer(*flags))
    assert disturbed == ([digest], accuracy)
    assert accuracy > 0.5, "chance is an eighth"


def test_training_outlasts_the_replacement_of_every_replica(compose, start_trainer):
    trainer = start_trainer("--epochs=1000")

    def wait_until_used(service):
        sampler = compose("ps", "--quiet", service)
        while_training(trainer, lambda: batches_sent(sampler) >= 20)
        return sampler

    for service in SAMPLERS:
        old = wait_until_used(service)
        compose("up", "--detach", "--no-deps", "--force-recreate", service)
        assert wait_until_used(service) != old
    epochs = len(digests(trainer)) + 1
    while_training(trainer, lambda: len(digests(trainer)) >= epochs)
    docker("stop", trainer)

    quiet, _ = outcome(start_trainer(f"--epochs={epochs}"))
    assert digests(trainer)[:epochs] == quiet
    assert len(set(quiet)) == epochs


def test_prometheus_sees_each_replica_and_its_death(compose):
    compose("up", "--detach", "prometheus", PROMETHEUS_IMAGE=base_images.prometheus())
    address = published(compose("ps", "--quiet", "prometheus"), 9090)

    def by_instance(metric):
        return {labels["instance"]: value for labels, value in ask_prometheus(address, metric)}

    both = {"sampler-1:9815": 1, "sampler-2:9815": 1}
    eventually(lambda: by_instance("hopfeed_serving") == both)
    compose("stop", "sampler-2")
    eventually(lambda: by_instance("up") == both | {"sampler-2:9815": 0})


def test_both_images_compile_in_the_same_stages():
    """Otherwise Docker's cache would not serve both, and the workspace would be compiled twice."""
    server, trainer = (
        (DEPLOY / name).read_text().split("\nFROM ")[1:-1]
        for name in ("Dockerfile", "trainer.Dockerfile")
    )
    assert server
    assert server == trainer


def test_by_default_every_port_is_on_loopback_and_every_mounted_file_exists():
    config = docker_compose("--profile=*", "config", "--format=json")
    services = json.loads(config)["services"].values()
    ports = [port for service in services for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    mounts = [mount for service in services for mount in service.get("volumes", [])]
    files = {mount["source"] for mount in mounts if mount["type"] == "bind"}
    # The store of the shards is the user's.
    assert files == set(map(str, [*(DEPLOY / "monitoring").iterdir(), DEPLOY / "store"]))
